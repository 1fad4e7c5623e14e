"""Copies by address on the host. `gather` is the host's form of gather.cu."""

from typing import Any

from blobflow.runtime.jit.decorators import jit
from blobflow.runtime.jit.memory_kernels import copy


@jit
def gather(table: Any) -> None:
    """Each row is a target address, a source address and a size in bytes."""
    for row in range(len(table)):
        copy(table[row, 0], table[row, 1], table[row, 2])


@jit
def gather_lines(table: Any) -> None:
    """Packs lines end to end. Each row is a target, a source, the source's pitch, a line's bytes, and the lines."""
    for row in range(len(table)):
        target, source, pitch, size, lines = table[row]
        for line in range(lines):
            copy(target + line * size, source + line * pitch, size)
