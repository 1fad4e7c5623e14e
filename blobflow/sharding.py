"""`bf.stream`'s `shard=`: each process of a job takes its own part of the data."""

import os
from collections.abc import Mapping
from typing import Any

from blobflow.proto import NetDef
from blobflow.proto.errors import NetError

# The variables for the number of processes and for this one's. torchrun may run inside Slurm, so it comes first.
_LAUNCHERS = (("WORLD_SIZE", "RANK"), ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"), ("SLURM_NTASKS", "SLURM_PROCID"))
_ARGUMENTS = ("num_shards", "shard_id")


class Unstated:
    """`shard=` was not given, which differs from None."""


def shard_arguments(shard: object, net: NetDef, keywords: Mapping[str, Any]) -> dict[str, int]:
    """The arguments that shard this net, if it needs any beyond its own and the keywords."""
    if shard is None:
        return {}
    if shard is not Unstated and not (isinstance(shard, str) and shard == "auto"):
        raise NetError(f'shard= must be "auto" or None, not {shard!r}', "or give num_shards= and shard_id=")
    given = [name for name in _ARGUMENTS if keywords.get(name) is not None]
    if shard is not Unstated:
        if given:
            raise NetError(f'shard="auto" sets {given[0]} itself, so give only one of the two')
        job = _job()
        return dict(zip(_ARGUMENTS, job[1:], strict=True)) if job else {}
    in_net = any(argument.name == "num_shards" for op in net.op for argument in op.arg)
    if not ("num_shards" in given or in_net) and (job := _job()) and job[1] > 1:
        raise NetError(
            f"this is one of {job[1]} processes ({job[0]} says so), and each would read the same records",
            'give shard="auto" to split the data between them, or shard=None for each to read all of it',
        )
    return {}


def _job() -> tuple[str, int, int] | None:
    for size, rank in _LAUNCHERS:
        if os.environ.get(size) and os.environ.get(rank):
            values = os.environ[size].strip(), os.environ[rank].strip()
            if not all(map(str.isdecimal, values)) or int(values[1]) >= int(values[0]):
                raise NetError(f"{rank}={values[1]} and {size}={values[0]} do not name one of some processes")
            return size, int(values[0]), int(values[1])
    return None
