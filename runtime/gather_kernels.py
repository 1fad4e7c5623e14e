"""The host's form of gather.cu."""

from typing import Any

from blobflow.runtime.jit import jit
from blobflow.runtime.memory_kernels import copy


@jit
def gather(table: Any) -> None:
    """Each row is a target address, a source address and a size in bytes."""
    for row in range(len(table)):
        copy(table[row, 0], table[row, 1], table[row, 2])
