"""Where this process stands in a job of torchrun, Slurm or torch.distributed."""

import os
import re
import sys
from typing import NamedTuple

from blobflow.proto.errors import NetError

# In each of these torchrun comes first, since it may run inside Slurm.
_SIZE_AND_RANK = (("WORLD_SIZE", "RANK"), ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"), ("SLURM_NTASKS", "SLURM_PROCID"))
_LOCAL_RANK = ("LOCAL_RANK", "SLURM_LOCALID")
_LOCAL_SIZE = ("LOCAL_WORLD_SIZE", "SLURM_STEP_TASKS_PER_NODE")  # the latter is like "4(x2),3"
_GROUP = "torch.distributed"


class Job(NamedTuple):
    told_by: str
    size: int
    rank: int


def current_job() -> Job | None:
    """A process group that the launcher does not know of, as after torch.multiprocessing.spawn, comes first."""
    launched, group = _launched_job(), sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        size = group.get_world_size()
        if size > (launched.size if launched else 1):
            return Job(_GROUP, size, group.get_rank())
    return launched


def _launched_job() -> Job | None:
    for size, rank in _SIZE_AND_RANK:
        if size == "SLURM_NTASKS" and os.environ.get("ENVIRONMENT") == "BATCH":
            return None  # sbatch's script is one process, however many tasks it may start with srun
        if os.environ.get(size) and os.environ.get(rank):
            values = os.environ[size].strip(), os.environ[rank].strip()
            if not all(map(str.isdecimal, values)) or int(values[1]) >= int(values[0]):
                raise NetError(f"{rank}={values[1]} and {size}={values[0]} do not name one of some processes")
            return Job(size, int(values[0]), int(values[1]))
    return None


def local_rank() -> int:
    """This process's number among those of the job on this machine. A process group tells only that among all."""
    job = current_job() if "torch.distributed" in sys.modules else None
    return job.rank if job and job.told_by == _GROUP else _leading_number(_LOCAL_RANK)


def local_processes() -> int:
    """How many of the job's processes share this machine."""
    return _leading_number(_LOCAL_SIZE) or 1


def _leading_number(variables: tuple[str, ...]) -> int:
    matches = (re.match(r"[0-9]{1,4}", os.environ.get(name, "")) for name in variables)
    return next((int(match[0]) for match in matches if match), 0)
