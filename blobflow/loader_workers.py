"""Streams in the worker processes of PyTorch's DataLoader."""

import sys

from blobflow.proto.errors import Unsupported


def refuse_shared_copy() -> None:
    """For a stream that a fork has copied. Every worker has the same copy, and would give the same records."""
    data = sys.modules.get("torch.utils.data")
    worker = data and data.get_worker_info()
    if worker and worker.num_workers > 1:
        raise Unsupported(
            f"the stream was opened before the DataLoader forked its {worker.num_workers} workers, "
            "so each of them would give every record",
            'loop over the stream itself, with output="torch": it has its own threads. Or open one in each worker, '
            "with num_shards and shard_id from torch.utils.data.get_worker_info()",
        )
