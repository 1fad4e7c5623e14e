"""Copies by address on the host. `gather` is the host's form of gather.cu."""

import functools

import numpy as np

from blobflow.readers.transforms.host_kernels import HostKernel
from blobflow.readers.transforms.launch import address_of
from blobflow.runtime.ir.values import Array
from blobflow.runtime.jit.emitter import Value, load, loop
from blobflow.runtime.native.loop_nests import move_bytes

_COLUMNS = 5


def gather(table: Array) -> None:
    """Each row is a target address, a source address and a size in bytes."""
    lines = np.ones((len(table), _COLUMNS), np.int64)
    lines[:, [0, 1, 3]] = table
    gather_lines(lines)


def gather_lines(table: Array) -> None:
    """Packs lines end to end. Each row is a target, a source, the source's pitch, a line's bytes, and the lines."""
    table = np.ascontiguousarray(table, np.int64)
    _kernel()(address_of(table), len(table))


@functools.cache
def _kernel() -> HostKernel:
    def gather_lines(table: Value, count: Value) -> None:
        for row in loop(table, table + count * (8 * _COLUMNS), 8 * _COLUMNS):
            target, source, pitch, size, lines = (load(row, offset=8 * column) for column in range(_COLUMNS))
            for line in loop(0, lines):
                move_bytes(target + line * size, source + line * pitch, size)

    return HostKernel(gather_lines)
