"""PadBatch's kernel for sequences on the host. Importing this module imports Numba."""

from typing import Any

from blobflow.runtime.jit.decorators import jit


@jit
def pad_rows(values: Any, offsets: Any, lengths: Any, batches: Any, filler: Any, out: Any, mask: Any) -> None:
    """Writes consecutive padded batches to the flat `out` and `mask`.

    A row of `batches` has a batch's number of samples, its padded length, and the elements in one step of a sequence.
    """
    sample = at = mask_at = 0
    for batch in range(len(batches)):
        longest, width = batches[batch, 1], batches[batch, 1] * batches[batch, 2]
        for _ in range(batches[batch, 0]):
            source, row = values[offsets[sample] : offsets[sample + 1]], out[at : at + width]
            for i in range(len(source)):
                row[i] = source[i]
            row[len(source) :] = filler
            mask[mask_at : mask_at + lengths[sample]] = True
            mask[mask_at + lengths[sample] : mask_at + longest] = False
            sample, at, mask_at = sample + 1, at + width, mask_at + longest
