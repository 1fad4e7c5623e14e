"""A scatter-add of rows on the CPU, which sums in the same order as `np.add.at`."""

from blobflow.runtime.ir.values import Array
from blobflow.runtime.jit.decorators import jit


@jit
def add_rows(sums: Array, indices: Array, values: Array) -> None:
    """Adds (outer, count, inner) values to (outer, size, inner) sums. The indices have 1 or `outer` rows."""
    for block in range(len(values)):
        targets, rows, places = sums[block], values[block], indices[block % len(indices)]
        if values.shape[2] == 1:
            for i in range(len(places)):
                targets[places[i], 0] += rows[i, 0]
            continue
        for i in range(len(places)):
            target, row = targets[places[i]], rows[i]
            for j in range(len(row)):
                target[j] += row[j]
