"""`bf.stream`'s `shard=`: each process of a job, and each DataLoader worker, takes its own part of the data."""

import os
from typing import Any

from blobflow.proto import NetDef
from blobflow.proto.errors import NetError, Unsupported
from blobflow.runtime.system.launchers import DistributedJob, current_job
from blobflow.streaming.dataloader_workers import all_run_the_same_loop, current_worker
from blobflow.workspace.pipeline import with_arguments

_CHOOSE = 'give shard="auto" to split the data between them, or shard=None for each to read all of it'


class Unstated:
    """The default of `shard=`. Unlike None, it is an error in a distributed job."""


def check_shard(shard: object, keywords: dict[str, Any]) -> None:
    if shard is None or shard is Unstated:
        return
    if not (isinstance(shard, str) and shard == "auto"):
        raise NetError(f'shard= must be "auto" or None, not {shard!r}', "or give num_shards= and shard_id=")
    for name in ("num_shards", "shard_id"):
        if keywords.get(name) is not None:
            raise NetError(f'shard="auto" sets {name} itself, so give only one of the two')


class Sharding:
    """Works out this process's shard of a net.

    A stream asks before each loop, since a launcher such as Lightning may start the distributed job after the stream
    was opened.
    """

    def __init__(self, shard: object, net: NetDef) -> None:
        self._shard, self._net = shard, net
        readers = [op for op in net.op if op.type == "CreateReader"]
        stated = {argument.name: argument.i for op in readers for argument in op.arg}
        self._sharded_type = "CreateReader" if readers else "CreateDB"
        self._is_stated = any(argument.name == "num_shards" for op in net.op for argument in op.arg)
        self._can_even_out = bool(readers) and stated.get("batch_size") != 0 and "last_batch" not in stated
        self._job: DistributedJob | None = None
        self._opened_in = self._asked_in = os.getpid()

    def net_with(self, arguments: dict[str, Any]) -> NetDef:
        return with_arguments(self._net, {self._sharded_type: arguments})

    def arguments(self, is_reading: bool = False) -> dict[str, Any]:
        """Returns the reader arguments for this process's shard. With `is_reading`, an unknown rank is an error."""
        worker = current_worker()
        has_siblings = worker and worker.num_workers > 1
        if is_reading and has_siblings and self._opened_in != os.getpid() and self._shard != "auto":
            raise Unsupported(
                f"the stream was opened before the DataLoader forked its {worker.num_workers} workers, "
                "so each of them would give every record",
                'open it with shard="auto". Or loop over the stream itself: it has its own threads',
            )
        if self._shard is None:
            return {}
        job = self._known_job()
        ranks, workers = job.size if job else 1, worker.num_workers if worker and all_run_the_same_loop(worker) else 1
        # A rank with one batch more than the others would wait for ever in the gradients' all-reduce.
        in_step = {"last_batch": "even"} if ranks > 1 and self._can_even_out else {}
        if ranks * workers == 1 or (self._shard is Unstated and self._is_stated):
            return in_step
        if self._shard is Unstated:
            group = (
                f"{ranks} processes ({job.told_by} says so)" if job and ranks > 1 else f"{workers} DataLoader workers"
            )
            raise NetError(f"this is one of {group}, and each would read the same records", _CHOOSE)
        rank = job.rank if job else 0
        if rank is None and is_reading:
            raise NetError(
                f"this is one of {ranks} processes on several machines, and nothing says which",
                "set RANK, or initialize torch.distributed before the loop",
            )
        shard_id = (rank or 0) * workers + (worker.id if workers > 1 else 0)
        return {"num_shards": ranks * workers, "shard_id": shard_id, **in_step}

    def _known_job(self) -> DistributedJob | None:
        """Returns the best information so far on the job. Destroying the process group does not undo the sharding."""
        job, known = current_job(), self._job
        if job and (
            not known or job.size > known.size or job.certainty > known.certainty or self._asked_in != os.getpid()
        ):
            self._job = job
        self._asked_in = os.getpid()
        return self._job
