"""The checkpoint folder of `blobflow run --checkpoint`, from which a later process resumes the job."""

import contextlib
import fcntl
import hashlib
import json
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blobflow.importers.imported_model import all_ops
from blobflow.operators.data.saved.checkpoint import FILE_NAME, Checkpoint
from blobflow.proto import NetDef, PlanDef
from blobflow.proto.atomic import remove_abandoned
from blobflow.proto.errors import DataError, within
from blobflow.proto.saved_pb2 import JobProto
from blobflow.runtime.ir.values import Value
from blobflow.runtime.system.urls import public_net
from blobflow.tools.output.results import Results
from blobflow.workspace.workspace import Workspace

# Arguments that may change when a job is resumed. The readers themselves check that the data is the same.
_FREE_ARGUMENTS = {
    "CreateDB": ("db", "db_type"),
    "CreateReader": ("threads", "prefetch", "cache", "cache_mb"),
}
_START_AGAIN = "give --checkpoint another folder, or delete this one to start again"


class CheckpointedJob(contextlib.ExitStack):
    """Saves and resumes one job, and holds the folder's lock while it is open.

    The last of `files` is the net that runs repeatedly, and those before it are init nets.
    """

    def __init__(
        self, folder: Path, every: int, files: Sequence[NetDef | PlanDef], feeds: Mapping[str, Any], seed: int
    ) -> None:
        super().__init__()
        self.every, self.file, self.output_folder = every, folder / FILE_NAME, folder / "output"
        self._until_the_end = _digest(files, feeds)
        self._job = JobProto(nets=_digest(files, feeds, ["epochs"]), name=files[-1].name)
        self._saved: Checkpoint | None = None
        self._results: Results | None = None
        self._joined: list[str] = []
        with contextlib.ExitStack() as stack:
            stack.enter_context(_locked(folder))
            remove_abandoned(folder)
            if self.file.exists():
                self._saved = Checkpoint.read(self.file)
                self._check(self._saved, seed)
                self._job = self._saved.state.job
            self.enter_context(stack.pop_all())

    @property
    def runs(self) -> int:
        """The number of runs that the checkpoint holds."""
        return self._job.runs

    @property
    def data_has_ended(self) -> bool:
        return self._job.ended == self._until_the_end

    def resume(self, workspace: Workspace, results: Results | None, joined: Collection[str]) -> None:
        """Restores the checkpoint, if there is one, into a workspace whose init nets have run.

        `joined` names the blobs that are appended to `results` after each run.
        """
        self._results, self._joined = results, sorted(joined)
        saved, self._saved = self._saved, None
        if saved is None:
            workspace.to_checkpoint()  # fails now, not after hours, if a blob cannot be saved
            return
        earlier = json.loads(self._job.output or "{}")
        if joined and earlier.get("joined") != self._joined:
            kept = ", ".join(earlier.get("joined", ())) or "no blob"
            raise DataError(
                f"--output needs every batch of {', '.join(self._joined)}, but the {self.runs:,} runs in "
                f"{self.file} kept those of {kept}",
                f"fetch what they kept, or only weights; or {_START_AGAIN}",
            )
        if results and joined and earlier.get("suffix") != results.suffix:
            raise DataError(
                f"the {self.runs:,} runs in {self.file} kept their batches for a {earlier.get('suffix')} file",
                f"give --output that ending, or {_START_AGAIN}",
            )
        with within(self.file):
            workspace.restore_from(saved)
        if results and joined:
            results.resume_from(earlier["mark"])

    def save(self, workspace: Workspace, runs: int, last: Mapping[str, Value], data_has_ended: bool = False) -> None:
        """Writes a checkpoint. It includes the fetched blobs in `last`, so that a finished job can show them again."""
        if runs == self.runs and (data_has_ended == self.data_has_ended or not runs):
            return
        had_output = self._job.HasField("output")
        job = JobProto(nets=self._job.nets, name=self._job.name, runs=runs)
        if data_has_ended:
            job.ended = self._until_the_end
        if self._results and self._joined:
            job.output = json.dumps(
                {"joined": self._joined, "suffix": self._results.suffix, "mark": self._results.mark()}
            )
        elif runs == self.runs and had_output:
            job.output = self._job.output
        checkpoint = workspace.to_checkpoint()
        checkpoint.values = {**last, **checkpoint.values}
        checkpoint.state.job.CopyFrom(job)
        checkpoint.write(self.file)
        self._job = job
        if had_output and not job.output:  # the spools now lack some runs, so they are useless
            shutil.rmtree(self.output_folder, ignore_errors=True)

    def _check(self, saved: Checkpoint, seed: int) -> None:
        job = saved.state.job
        if not saved.state.HasField("job"):
            raise DataError(f"{self.file} was written by Workspace.save, not by this command", _START_AGAIN)
        if job.nets != self._job.nets:
            sign = f'"{job.name}"' if job.name != self._job.name else "its operators, set-up nets or feeds differ"
            raise DataError(f"the checkpoint {self.file} is from another net: {sign}", _START_AGAIN)
        if saved.state.seed != str(seed):
            raise DataError(
                f"the job in {self.file} has --seed {saved.state.seed}, not {seed}", f"use that seed, or {_START_AGAIN}"
            )


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder with flock, which the kernel releases however the process ends."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(open(folder / "lock", "ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DataError(
                f"another run is using the checkpoint folder {folder}", "wait for it, or give each run its own folder"
            ) from None
        except OSError as error:
            raise DataError(f"cannot keep checkpoints in {folder}: {error.strerror}") from None
        yield


def _digest(files: Sequence[NetDef | PlanDef], feeds: Mapping[str, Any], also_free: Sequence[str] = ()) -> str:
    """Hashes everything that decides the trained weights. External outputs and devices are left out."""
    digest = hashlib.sha256()

    def add(part: Any) -> None:
        digest.update(hashlib.sha256(part).digest())

    for file in files:
        for step in file.execution_step if isinstance(file, PlanDef) else ():
            add(step.SerializeToString())
        for net in file.network if isinstance(file, PlanDef) else [file]:
            add(b"net")
            for op in all_ops(public_net(net)):  # a URL may have been signed anew
                free = (*_FREE_ARGUMENTS[op.type], *also_free) if op.type in _FREE_ARGUMENTS else ()
                seeds = op.device_option.random_seed, net.device_option.random_seed
                add(json.dumps([op.type, list(op.input), list(op.output), seeds], default=repr).encode())
                for argument in sorted(op.arg, key=lambda argument: argument.name):
                    if argument.name not in free:
                        add(argument.SerializeToString())
    for name, array in sorted(feeds.items()):
        add(json.dumps([name, array.dtype.str, array.shape]).encode())
        add(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return digest.hexdigest()
