"""Adding rows into a tensor at indices, which may repeat. As for segments, the indices stay on the host."""

import numpy as np

from blobflow.operators.base import Caffe2Operator, check_one_element
from blobflow.operators.common.arrays import check_range, per_row
from blobflow.operators.common.summing import add_at, add_into
from blobflow.operators.sparse.lengths import reduce_segments
from blobflow.operators.sparse.tables import next_version
from blobflow.proto.errors import DTypeError, NetError, ShapeError
from blobflow.proto.tensors import dtype_name
from blobflow.runtime.devices import CPU, Device, move
from blobflow.runtime.gradient import Backward, Gradients, refuses
from blobflow.runtime.ir.dims import check_size, conflict, product, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, INDICES, NUMBERS, Port
from blobflow.runtime.op.cost import Cost, Specs, size_of
from blobflow.runtime.op.registry import register


def runs_of(indices: Array) -> tuple[Array, Array, Array]:
    """The positions that sort the indices stably, the distinct indices, and how often each occurs."""
    order = np.argsort(indices, kind="stable")
    ordered = indices[order]
    firsts = np.flatnonzero(np.diff(ordered, prepend=-1))
    return order, ordered[firsts], np.diff(firsts, append=len(indices))


def merge_rows(device: Device, indices: Array, rows: Array) -> tuple[Array, Array, Array]:
    """Sums the rows that share an index. Returns the distinct indices and their counts (on the host), and the sums."""
    if device is CPU and rows.dtype.kind == "f":
        distinct, places, counts = np.unique(indices, return_inverse=True, return_counts=True)
        sums = add_at(np, rows.reshape(1, len(rows), -1), places, len(distinct))
        return distinct, counts, sums.reshape(len(distinct), *rows.shape[1:])
    order, distinct, counts = runs_of(indices)
    return distinct, counts, reduce_segments(device, rows, counts, indices=order).astype(rows.dtype, copy=False)


def check_rows(name: str, rows: Spec, indices: Spec, p: Spec) -> None:
    """Raises ShapeError unless `rows` has one row of P's size for each index."""
    needed = (*indices.shape, *p.shape[1:])
    if conflict(product(rows.shape), product(needed)):
        raise ShapeError(f"{name} has shape {show(rows.shape)}, but a row of P for each index is {show(needed)}")


@register
class SparseToDense(Caffe2Operator):
    """Adds each row of `values` to zeros, at its index. Y has as many rows as `like`, or as the indices need."""

    inputs = (
        Port("indices", INDICES, rank=1, host=True, by_value=False),
        Port("values", NUMBERS, rank=1, or_more=True),
        Port("like", rank=1, or_more=True, optional=True, anywhere=True),
    )
    outputs = (Port("Y", like="values"),)
    allocates = True
    output_first_dim: int = arg(default=0, ge=0, doc="The number of rows, in place of `like`. 0 leaves it open.")

    def infer(self, indices: Spec, values: Spec, like: Spec | None = None) -> Spec:
        if like is not None and self.output_first_dim:
            raise NetError("it has both the input like and output_first_dim")
        if conflict(indices.shape[0], values.shape[0]):
            raise ShapeError(f"there are {indices.shape[0]} indices, but values has {values.shape[0]} rows")
        return Spec(((self.output_first_dim or None) if like is None else like.shape[0], *values.shape[1:]))

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        return Cost(others=size_of(inputs[1]))

    def run(self, indices: Array, values: Array, like: Array | None = None) -> Array:
        count = self.output_first_dim if like is None else len(like)
        if like is None and not count:
            count = int(indices.max(initial=-1)) + 1
        check_range(indices, 0, count, "index")
        check_size((count, *values.shape[1:]))
        if self.site.device is CPU and values.size and values.dtype.kind == "f":
            return add_at(np, values.reshape(1, len(values), -1), indices, count).reshape(count, *values.shape[1:])
        y: Array = self.xp.zeros((count, *values.shape[1:]), values.dtype)
        if values.size:
            distinct, _, sums = merge_rows(self.site.device, indices, values)
            y[move(distinct, self.site.device)] = sums
        return y

    def gradient(self, g: Backward) -> Gradients:
        return None, g.add("Gather", g.dy, g.inputs[0])


@register
class ScatterWeightedSum(Caffe2Operator):
    """P[indices] = weight * P[indices] + w1 * G1 + w2 * G2 + ..., where the terms are G1, w1, G2, w2, ...

    The rows of a repeated index add up, and its row of P is multiplied by `weight` at each repeat.
    """

    inputs = (
        Port("P", FLOATS, rank=1, or_more=True),
        Port("weight", FLOATS),
        Port("indices", INDICES, host=True, by_value=False),
        Port("terms", FLOATS, variadic=True),
    )
    outputs = (Port("P", like="P"),)
    allocates = True
    gradient = refuses("it updates parameters")

    def infer(self, p: Spec, weight: Spec, indices: Spec, *terms: Spec) -> Spec:
        if len(terms) % 2:
            raise NetError("its last term has no weight", "the inputs are P, weight, indices, G1, w1, G2, w2, ...")
        check_one_element(weight, "weight")
        for number, (g, w) in enumerate(zip(terms[::2], terms[1::2], strict=True), 1):
            if g.dtype != p.dtype:
                raise DTypeError(f"G{number} is {dtype_name(g.dtype)}, but P is {dtype_name(p.dtype)}")
            check_rows(f"G{number}", g, indices, p)
            check_one_element(w, f"w{number}")
        return p

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        return Cost(others=product((len(inputs) - 2, size_of(inputs[3]))))

    def run(self, p: Array, weight: Array, indices: Array, *terms: Array) -> Array:
        check_range(indices, 0, len(p), "index")
        (y, written), device = next_version(p, indices), self.site.device
        if not (indices.size and p.size):
            return y
        weight, *factors = (w.reshape(1).astype(p.dtype) for w in (weight, *terms[1::2]))
        first, *others = (g.reshape(indices.size, *p.shape[1:]) * w for g, w in zip(terms[::2], factors, strict=True))
        if device is CPU and p.dtype.kind == "f" and p.itemsize >= 4 and weight == 1:  # as in SGD; it needs no sort
            add_into(np, written.reshape(1, len(p), -1), sum(others, first).reshape(1, indices.size, -1), indices)
            return y
        distinct, counts, sums = merge_rows(device, indices.reshape(-1), sum(others, first))
        rows = move(distinct, device)
        written[rows] = p.take(rows, axis=0) * per_row(weight ** move(counts.astype(p.dtype), device), p.ndim) + sums
        return y
