"""Matrix products."""

import math
from typing import Any

import numpy as np

from blobflow.operators.base import Caffe2Operator, Gradient, check_gradient, shaped
from blobflow.operators.common.summing import sum_to, summed, times
from blobflow.operators.math.variadic import one_shape
from blobflow.proto.errors import DataError, NetError, ShapeError
from blobflow.runtime.gradient import Backward, Gradients, refuses
from blobflow.runtime.ir.dims import Dim, Shape, axis_in, broadcast, conflict, product, shapes_conflict, show, unify
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, Operator, Port
from blobflow.runtime.op.cost import Cost, Specs, size_of
from blobflow.runtime.op.registry import register


def as_matrix(x: Array, axis: int) -> Array:
    """Flattens `x` to a matrix whose columns start at `axis`. Unlike a reshape with -1, it accepts empty arrays."""
    if axis == 1 and x.ndim == 2:
        return x
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def matrix_dims(shape: Shape, axis: int) -> tuple[Dim, Dim]:
    """The shape that `as_matrix` gives."""
    return product(shape[:axis]), product(shape[axis:])


@register
class FC(Caffe2Operator):
    """Y = X @ W.T + b, where X is flattened to a matrix at `axis` and W at `axis_w`."""

    inputs = (
        Port("X", FLOATS, rank=1, or_more=True),
        Port("W", like="X", rank=1, or_more=True),
        Port("b", like="X", rank=1),
    )
    outputs = (Port("Y", like="X"),)
    allocates = True
    axis: int = arg(default=1, doc="First dimension of X that holds features.")
    axis_w: int = arg(default=1, doc="First dimension of W that holds features.")

    def infer(self, x: Spec, w: Spec, b: Spec) -> Spec:
        axis, axis_w = axis_in(self.axis, len(x.shape)), axis_in(self.axis_w, len(w.shape), "axis_w")
        features, taken, width = product(x.shape[axis:]), product(w.shape[axis_w:]), product(w.shape[:axis_w])
        if conflict(features, taken):
            raise ShapeError(
                f"X has {features} features from axis={self.axis} on, but W takes {taken}",
                hint=f"W is laid out (outputs, features); give it shape {show((b.shape[0], features))}",
            )
        if conflict(width, b.shape[0]):
            raise ShapeError(f"W gives {width} outputs, but b has {b.shape[0]}")
        return Spec((*x.shape[:axis], unify(width, b.shape[0])), lod_level=x.lod_level if axis else 0)

    def channel_of(self, y: Spec) -> int:
        return len(y.shape) - 1

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        (x, w, _), (y,) = inputs, outputs
        return Cost(product((*x.shape[: self.axis], size_of(w))), size_of(y))

    def run(self, x: Array, w: Array, b: Array) -> Array:
        y: Array = times(as_matrix(x, self.axis), as_matrix(w, self.axis_w).T)
        y += b
        return y if self.axis == 1 else y.reshape(*x.shape[: self.axis], len(b))

    def gradient(self, g: Backward) -> Gradients:
        dw, db, *dx = g.gradient_op("FCGradient", *g.inputs[:2], g.dy, outputs=2 + g.wants(0))
        return dx[0] if dx else None, dw, db


@register
class FCTransposed(Caffe2Operator):
    """Y = X @ W + b: FC with a W of (features, outputs)."""

    inputs, outputs = FC.inputs, FC.outputs
    allocates = True
    axis: int = arg(default=1, doc="First dimension of X that holds features.")
    axis_w: int = arg(default=1, doc="First dimension of W that holds outputs.")

    def infer(self, x: Spec, w: Spec, b: Spec) -> Spec:
        split = axis_in(self.axis_w, len(w.shape), "axis_w")
        features, taken = product(x.shape[axis_in(self.axis, len(x.shape)) :]), product(w.shape[:split])
        if conflict(features, taken):
            raise ShapeError(f"X has {features} features from axis={self.axis} on, but W takes {taken}")
        return FC(axis=self.axis).infer(x, Spec((product(w.shape[split:]), taken)), b)

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        return FC(axis=self.axis).cost(inputs, outputs)

    def run(self, x: Array, w: Array, b: Array) -> Array:
        return FC(axis=self.axis).run(x, as_matrix(w, self.axis_w).T, b)

    def gradient(self, g: Backward) -> Gradients:
        if self.axis_w != 1:
            raise NetError("it has no gradient unless axis_w is 1")
        turned = g.add("Transpose", g.add("Flatten", g.inputs[1]))
        dw, db, dx = g.add_many("FCGradient", 3, g.x, turned, g.dy, axis=self.axis)
        return dx, g.add("ResizeLike", g.add("Transpose", dw), g.inputs[1]), db


@register
class FCGradient(Gradient[FC]):
    """dW = dY.T @ X, db = the sum of the rows of dY, and dX = dY @ W."""

    inputs = (*FC.inputs[:2], Port("dY", like="X"))
    outputs = (Port("dW", like="X"), Port("db", like="X"), Port("dX", like="X", optional=True))

    def check(self) -> None:
        super().check()
        self.set_trait("spares_last", len(self.site.outputs) == 3)

    def infer(self, x: Spec, w: Spec, dy: Spec) -> tuple[Spec, ...]:
        y = self.forward.infer(x, w, Spec((None,)))
        if conflict(product(y.shape), product(dy.shape)):  # as in Caffe2, only the size counts
            check_gradient(y, dY=dy)
        return shaped(w), Spec(y.shape[-1:]), shaped(x)

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        x, w, dy = inputs
        return Cost(product((len(outputs) - 1, *x.shape[: self.forward.axis], size_of(w))), size_of(dy))

    def run(self, x: Array, w: Array, dy: Array) -> tuple[Array, ...]:
        rows, weights = as_matrix(x, self.forward.axis), as_matrix(w, self.forward.axis_w)
        dy = dy.reshape(rows.shape[0], weights.shape[0])
        dw, db = times(dy.T, rows).reshape(w.shape), summed(dy, (0,))
        return (dw, db) if len(self.site.outputs) == 2 else (dw, db, times(dy, weights).reshape(x.shape))


class MatrixProduct(Caffe2Operator):
    outputs = (Port("Y", like="A"),)
    allocates = fusable = True
    trans_a: bool = arg(default=False, doc="Transpose A's matrices first.")
    trans_b: bool = arg(default=False, doc="Transpose B's matrices first.")

    def channel_of(self, y: Spec) -> int:
        return len(y.shape) - 1

    def outer_dims(self, a: Shape, b: Shape) -> tuple[Shape, Shape]:
        """Checks the inner dimensions of a product, and returns the outer one of each operand, or () for a vector."""
        a, b = a[::-1] if self.trans_a else a, b[::-1] if self.trans_b else b
        if conflict(a[-1], b[0]):
            raise ShapeError(
                f"A{'.T' * self.trans_a} is {show(a)} and B{'.T' * self.trans_b} is {show(b)}, "
                f"but {a[-1]} columns cannot multiply {b[0]} rows",
                "trans_a and trans_b transpose them",
            )
        return a[:-1], b[1:]


def _matrix_shape(shape: Shape, axis: int, name: str) -> Shape:
    return matrix_dims(shape, axis_in(axis, len(shape), name))


@register
class MatMul(MatrixProduct):
    """Y = A @ B, where each is flattened to a matrix at its axis. Y takes the shape of `like`, if that is given."""

    inputs = (
        Port("A", FLOATS, rank=1, or_more=True),
        Port("B", like="A", rank=1, or_more=True),
        Port("like", optional=True, anywhere=True),
    )
    axis_a: int = arg(default=1, doc="First dimension of A that counts toward its columns.")
    axis_b: int = arg(default=1, doc="First dimension of B that counts toward its columns.")

    def infer(self, a: Spec, b: Spec, like: Spec | None = None) -> Spec:
        rows, columns = self.outer_dims(
            _matrix_shape(a.shape, self.axis_a, "axis_a"), _matrix_shape(b.shape, self.axis_b, "axis_b")
        )
        if like is None:
            keeps_rows = self.axis_a % len(a.shape) == 1 and not self.trans_a
            return Spec(rows + columns, lod_level=a.lod_level if keeps_rows else 0)
        if conflict(product(rows + columns), product(like.shape)):
            raise ShapeError(f"the product has shape {show(rows + columns)}, which cannot become {show(like.shape)}")
        return Spec(like.shape)

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        rows, columns = _matrix_shape(inputs[0].shape, self.axis_a, "axis_a")
        return Cost(product((size_of(outputs[0]), rows if self.trans_a else columns)))

    def run(self, a: Array, b: Array, like: Array | None = None) -> Array:
        a, b = as_matrix(a, self.axis_a), as_matrix(b, self.axis_b)
        y: Array = times(a.T if self.trans_a else a, b.T if self.trans_b else b)
        return y if like is None else y.reshape(like.shape)

    def gradient(self, g: Backward) -> Gradients:
        a, b, *like = g.inputs
        dy = g.add("ResizeLike", g.dy, *g.gradient_op("MatMul", a, b)) if like else g.dy
        on_a, on_b = self.axis_a, self.axis_b
        if self.trans_a:
            da = g.add("MatMul", b, dy, a, axis_a=on_b, trans_a=self.trans_b, trans_b=True)
        else:
            da = g.add("MatMul", dy, b, a, axis_b=on_b, trans_b=not self.trans_b)
        if self.trans_b:
            return da, g.add("MatMul", dy, a, b, axis_b=on_a, trans_a=True, trans_b=self.trans_a)
        return da, g.add("MatMul", a, dy, b, axis_a=on_a, trans_a=not self.trans_a)


@register
class BatchMatMul(MatrixProduct):
    """Y = A @ B over the last two dimensions. A vector multiplies every matrix of the other input, and two
    vectors give one element."""

    inputs = (Port("A", FLOATS, rank=1, or_more=True), Port("B", like="A", rank=1, or_more=True))
    broadcast: bool = arg(default=False, doc="Broadcast the leading dimensions, which otherwise must be equal.")

    def infer(self, a: Spec, b: Spec) -> Spec:
        rows, columns = self.outer_dims(a.shape[-2:], b.shape[-2:])
        batches = a.shape[:-2], b.shape[:-2]
        if self.broadcast or not (rows and columns):
            return Spec(broadcast(*batches) + rows + columns or (1,))
        ones: tuple[Dim, ...] = (1,) * max(map(len, batches))
        first, second = (ones[len(batch) :] + batch for batch in batches)
        if shapes_conflict(first, second):
            raise ShapeError(
                f"A is a batch of {show(batches[0])} matrices, but B of {show(batches[1])}",
                "broadcast=1 stretches dimensions that are missing or 1",
            )
        return Spec((*map(unify, first, second), *rows, *columns))

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        return Cost(product((size_of(outputs[0]), inputs[0].shape[-2:][0 if self.trans_a else -1])))

    def run(self, a: Array, b: Array) -> Array:
        a = a.swapaxes(-1, -2) if self.trans_a and a.ndim > 1 else a
        b = b.swapaxes(-1, -2) if self.trans_b and b.ndim > 1 else b
        y: Array = times(a, b)
        return y if y.ndim else y.reshape(1)

    def gradient(self, g: Backward) -> Gradients:
        (a, b), (rank_a, rank_b) = g.inputs, (len(spec.shape or ()) for spec in g.specs)
        if self.broadcast or rank_a != rank_b or rank_a < 2:
            return g.gradient_op("BatchMatMulGradient", a, b, g.dy, outputs=2)
        if self.trans_a:
            da = g.add("BatchMatMul", b, g.dy, trans_a=self.trans_b, trans_b=True)
        else:
            da = g.add("BatchMatMul", g.dy, b, trans_b=not self.trans_b)
        if self.trans_b:
            return da, g.add("BatchMatMul", g.dy, a, trans_a=True, trans_b=self.trans_a)
        return da, g.add("BatchMatMul", a, g.dy, trans_a=not self.trans_a)


@register
class BatchMatMulGradient(Gradient[BatchMatMul]):
    """dA = dY @ B.T and dB = A.T @ dY, also for vectors and broadcast inputs, where two BatchMatMuls would not do."""

    inputs = (*BatchMatMul.inputs, Port("dY", like="A"))
    outputs = (Port("dA", like="A"), Port("dB", like="A"))

    def infer(self, a: Spec, b: Spec, dy: Spec) -> tuple[Spec, Spec]:
        check_gradient(self.forward.infer(a, b), dY=dy)
        return shaped(a), shaped(b)

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        return Cost(product((2, self.forward.cost(inputs[:2], inputs[2:]).multiply_adds)))

    def run(self, a: Array, b: Array, dy: Array) -> tuple[Array, Array]:
        def turned(x: Array, turn: bool = True) -> Array:
            return x.swapaxes(-1, -2) if turn else x

        # A vector is one row on the left, and one column on the right.
        turn_a, turn_b = self.forward.trans_a and a.ndim > 1, self.forward.trans_b or b.ndim == 1
        left, right = (turned(x if x.ndim > 1 else x[None], turn) for x, turn in ((a, turn_a), (b, turn_b)))
        batch: Any = broadcast(left.shape[:-2], right.shape[:-2])
        dy = dy.reshape(*batch, left.shape[-2], right.shape[-1])
        da, db = sum_to(times(dy, turned(right)), left.shape), sum_to(times(turned(left), dy), right.shape)
        return turned(da, turn_a).reshape(a.shape), turned(db, turn_b).reshape(b.shape)


class RowWise(Caffe2Operator):
    """The base of operators that give one number for each row of two tensors of the same shape."""

    inputs = (Port("A", FLOATS), Port("B", like="A"))
    outputs = (Port("Y", like="A"),)
    allocates = True

    def infer(self, a: Spec, b: Spec) -> Spec:
        return Spec(one_shape(a, b)[:1] or (1,), lod_level=a.lod_level)

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op(f"{type(self).__name__}Gradient", *g.inputs, g.dy, outputs=2)


class RowWiseGradient(Gradient[RowWise]):
    inputs = (*RowWise.inputs, Port("dY", like="A"))
    outputs = (Port("dA", like="A"), Port("dB", like="A"))

    def infer(self, a: Spec, b: Spec, dy: Spec) -> tuple[Spec, Spec]:
        check_gradient(self.forward.infer(a, b), dY=dy)
        return shaped(a), shaped(b)

    def by_row(self, dy: Array, a: Array) -> Array:
        return dy.reshape(a.shape[:1] + (1,) * (a.ndim - 1))


@register
class DotProduct(RowWise):
    """Y[i] = the sum of A[i] * B[i]."""

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        return Cost(size_of(inputs[0]))

    def run(self, a: Array, b: Array) -> Any:
        return summed(as_matrix(a * b, 1), (1,))


@register
class DotProductGradient(RowWiseGradient):
    """dA[i] = dY[i] * B[i], and dB[i] = dY[i] * A[i]."""

    def run(self, a: Array, b: Array, dy: Array) -> tuple[Any, Any]:
        return b * self.by_row(dy, a), a * self.by_row(dy, a)


@register
class MatrixInverse(Operator):
    """The inverse of each square matrix in X. A singular one is an error."""

    inputs = (Port("X", FLOATS[:2], rank=2, or_more=True),)
    outputs = (Port("Y", like="X"),)
    host_only = allocates = True

    def infer(self, x: Spec) -> Spec:
        if conflict(*x.shape[-2:]):
            raise ShapeError(f"X has matrices of shape {show(x.shape[-2:])}, which is not square")
        return x

    def run(self, x: Array) -> Array:
        try:
            return np.linalg.inv(x)
        except np.linalg.LinAlgError:
            raise DataError("X has a singular matrix") from None

    def gradient(self, g: Backward) -> Gradients:
        left = g.add("BatchMatMul", g.y, g.dy, trans_a=True)
        return g.add("Negative", g.add("BatchMatMul", left, g.y, trans_b=True))


@register
class Determinant(Operator):
    """The determinant of each square matrix in X."""

    inputs, outputs = MatrixInverse.inputs, MatrixInverse.outputs
    host_only = allocates = True
    gradient = refuses("it is implemented for inference only")

    def infer(self, x: Spec) -> Spec:
        return Spec(MatrixInverse().infer(x).shape[:-2])

    def run(self, x: Array) -> Array:
        return np.asarray(np.linalg.det(x))
