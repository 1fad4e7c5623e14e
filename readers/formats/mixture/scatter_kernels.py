"""Interleaves the ragged columns of a mix's sources. Importing this module imports Numba."""

from typing import Any

from blobflow.runtime.jit.decorators import jit


@jit
def scatter(values: Any, starts: Any, sizes: Any, out: Any) -> None:
    """Copies consecutive runs of `values`, of these sizes, to their starts in `out`."""
    at = 0
    for row in range(len(sizes)):
        source, target = values[at : at + sizes[row]], out[starts[row] : starts[row] + sizes[row]]
        for i in range(len(source)):
            target[i] = source[i]
        at += sizes[row]
