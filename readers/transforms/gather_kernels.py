"""Copies by address on the host. `gather` is the host's form of gather.cu."""

import numpy as np

from blobflow.runtime.ir.values import Array
from blobflow.runtime.jit.emitter import INT64, load, loop
from blobflow.runtime.native.host_kernel import HostKernel
from blobflow.runtime.native.loop_nests import move_bytes
from blobflow.runtime.native.tasks import Pointer

_COLUMNS = 5


def gather(table: Array) -> None:
    """Each row is a target address, a source address and a size in bytes."""
    lines = np.ones((len(table), _COLUMNS), np.int64)
    lines[:, [0, 1, 3]] = table
    gather_lines(lines)


@HostKernel
def gather_lines(table: Pointer) -> None:
    """Packs lines end to end. Each row is a target, a source, the source's pitch, a line's bytes, and the lines."""
    assert table.dtype == INT64
    for row in loop(0, table.shape[0]):
        target, source, pitch, size, lines = (load(table.at(row, column)) for column in range(_COLUMNS))
        for line in loop(0, lines):
            move_bytes(target + line * size, source + line * pitch, size)
