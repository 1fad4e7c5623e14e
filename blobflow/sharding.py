"""`bf.stream`'s `shard=`: each process of a job takes its own part of the data."""

from collections.abc import Mapping
from typing import Any

from blobflow.proto import NetDef
from blobflow.proto.errors import NetError
from blobflow.runtime.launchers import Job, current_job

_ARGUMENTS = ("num_shards", "shard_id")


class Unstated:
    """`shard=` was not given, which differs from None."""


def shard_arguments(shard: object, net: NetDef, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that shard this net, if it needs any beyond its own and the keywords."""
    if shard is None:
        return {}
    if shard is not Unstated and not (isinstance(shard, str) and shard == "auto"):
        raise NetError(f'shard= must be "auto" or None, not {shard!r}', "or give num_shards= and shard_id=")
    given = [name for name in _ARGUMENTS if keywords.get(name) is not None]
    if shard is not Unstated:
        if given:
            raise NetError(f'shard="auto" sets {given[0]} itself, so give only one of the two')
        job = current_job()
        return {"num_shards": job.size, "shard_id": job.rank, **_in_step(job, net, keywords)} if job else {}
    in_net = any(argument.name == "num_shards" for op in net.op for argument in op.arg)
    job = current_job()
    if job is None or job.size == 1:
        return {}
    if not ("num_shards" in given or in_net):
        raise NetError(
            f"this is one of {job.size} processes ({job.told_by} says so), and each would read the same records",
            'give shard="auto" to split the data between them, or shard=None for each to read all of it',
        )
    return _in_step(job, net, keywords)


def _in_step(job: Job, net: NetDef, keywords: Mapping[str, Any]) -> dict[str, str]:
    """A process with one batch more than the others would wait for their gradients for ever."""
    readers = [op for op in net.op if op.type == "CreateReader"]
    stated = {argument.name: argument.i for op in readers for argument in op.arg} | dict(keywords)
    has_batches = (readers or not net.op) and stated.get("batch_size") != 0
    return {"last_batch": "even"} if job.size > 1 and has_batches and stated.get("last_batch") is None else {}
