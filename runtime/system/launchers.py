"""Where this process stands in a job of torchrun, Slurm, Lightning or torch.distributed."""

import contextlib
import os
import re
import sys
from enum import IntEnum
from typing import Any, NamedTuple

from blobflow.proto.errors import NetError

# In each of these torchrun comes first, since it may run inside Slurm.
_LOCAL_RANK = ("LOCAL_RANK", "SLURM_LOCALID")
_LOCAL_SIZE = ("LOCAL_WORLD_SIZE", "SLURM_STEP_TASKS_PER_NODE")  # the latter is like "4(x2),3"


class Certainty(IntEnum):
    """Where a rank comes from, from the least reliable source to the most."""

    LOCAL_RANK = 0
    RANK = 1
    PROCESS_GROUP = 2


class DistributedJob(NamedTuple):
    told_by: str
    size: int
    rank: int | None  # None if only a process group will tell
    certainty: Certainty = Certainty.RANK


def current_job() -> DistributedJob | None:
    """The process group's job, unless the launcher has started a larger one."""
    launched, group = _launched_job(), _process_group()
    return group if group and group.size >= (launched.size if launched else 2) else launched


def _process_group() -> DistributedJob | None:
    group = sys.modules.get("torch.distributed")
    if not (group and group.is_available() and group.is_initialized()):
        return None
    return DistributedJob("torch.distributed", group.get_world_size(), group.get_rank(), Certainty.PROCESS_GROUP)


def _launched_job() -> DistributedJob | None:
    if job := _job_in("WORLD_SIZE", "RANK"):
        return job
    slurm = _slurm_job()
    # Lightning's subprocesses have no RANK. Under srun it starts none, and Slurm's own rank is the one to take.
    local = _job_in("WORLD_SIZE", "LOCAL_RANK")
    if local is None or (slurm and slurm.size >= local.size):
        return slurm
    node, per_node = _leading_number(("GROUP_RANK", "NODE_RANK")), _leading_number(("LOCAL_WORLD_SIZE",))
    rank = node * per_node + (local.rank or 0)
    is_known = (per_node or not node) and rank < local.size
    return local._replace(rank=rank if is_known else None, certainty=Certainty.LOCAL_RANK)


def _slurm_job() -> DistributedJob | None:
    job = _job_in("SLURM_STEP_NUM_TASKS", "SLURM_PROCID")
    # sbatch's script is one process, whatever it may start.
    if job is None and os.environ.get("ENVIRONMENT") != "BATCH":
        job = _job_in("SLURM_NTASKS", "SLURM_PROCID")
    return None if job and job.rank == 0 and _is_in_interactive_shell() else job


def _is_in_interactive_shell() -> bool:
    """Whether this process was started from the shell of `srun --pty`, whose other tasks have no input and exit.

    A program that `srun --pty` runs directly has SLURM_PTY_PORT too, and so do the tasks of an srun in that shell.
    The former is itself the task, and the latter have no terminal.
    """
    if not os.environ.get("SLURM_PTY_PORT"):
        return False
    with contextlib.suppress(OSError, KeyError):
        task = f"/proc/{os.environ['SLURM_TASK_PID']}"
        has_terminal = os.readlink(f"{task}/fd/0").startswith("/dev/pts/")
        return has_terminal and not os.path.samefile(f"{task}/exe", "/proc/self/exe")
    return True


def _job_in(size: str, rank: str) -> DistributedJob | None:
    """The job that two environment variables describe, if both are set."""
    if not (os.environ.get(size) and os.environ.get(rank)):
        return None
    values = os.environ[size].strip(), os.environ[rank].strip()
    if not all(map(str.isdecimal, values)) or int(values[1]) >= int(values[0]):
        raise NetError(f"{rank}={values[1]} and {size}={values[0]} do not name one of some processes")
    return DistributedJob(size, int(values[0]), int(values[1]))


def local_rank() -> int:
    """This process's number among those of the job on this machine.

    Where the launcher does not know of the job, as after torch.multiprocessing.spawn, it is the rank in the whole job.
    """
    if group := _process_group():
        launched = _launched_job()
        if group.size > (launched.size if launched else 1):
            return group.rank or 0
    return _leading_number(_LOCAL_RANK)


def local_processes() -> int:
    """How many of the job's processes share this machine."""
    return _leading_number(_LOCAL_SIZE) or 1


def _leading_number(variables: tuple[str, ...]) -> int:
    matches = (re.match(r"[0-9]{1,4}", os.environ.get(name, "")) for name in variables)
    return next((int(match[0]) for match in matches if match), 0)


def job_store() -> Any:
    """Returns a new connection to the key-value store of torch.distributed's job, or None outside such a job."""
    if not _process_group():
        return None
    return sys.modules["torch.distributed"].distributed_c10d._get_default_store().clone()
