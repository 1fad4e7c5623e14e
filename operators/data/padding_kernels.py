"""PadBatch's kernel for sequences on the host. Importing this module imports Numba."""

from typing import Any

from blobflow.runtime.jit.decorators import jit
from blobflow.runtime.jit.memory_kernels import copy, prefetch

_AHEAD, _AHEAD_BYTES = 4, 1024  # samples, and the most of each that is prefetched


@jit
def pad_rows(addresses: Any, lengths: Any, batches: Any, filler: Any, out: Any, mask: Any) -> None:
    """Writes the samples at `addresses` as consecutive padded batches, to the flat `out` and `mask`.

    A row of `batches` has a batch's number of samples, its padded length, and the elements in one step of a sequence.
    """
    sample = at = mask_at = 0
    for batch in range(len(batches)):
        longest, step = batches[batch, 1], batches[batch, 2]
        for _ in range(batches[batch, 0]):
            if sample + _AHEAD < len(addresses):
                prefetch(addresses[sample + _AHEAD], min(lengths[sample + _AHEAD] * step * out.itemsize, _AHEAD_BYTES))
            length, row, flags = lengths[sample], out[at : at + longest * step], mask[mask_at : mask_at + longest]
            copy(row.ctypes.data, addresses[sample], length * step * out.itemsize)
            row[length * step :] = filler
            flags[:length] = True
            flags[length:] = False
            sample, at, mask_at = sample + 1, at + len(row), mask_at + longest
