"""The gradients of matrix products."""

from blobflow.operators.base import Gradient, check_gradient, shaped
from blobflow.operators.linear import FC, RowWise, as_matrix
from blobflow.operators.summing import summed
from blobflow.runtime.dims import conflict, product
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.operator import Port
from blobflow.runtime.registry import register
from blobflow.runtime.spec import Spec
from blobflow.runtime.values import Array


def _fc_gradient(self: FC, g: Backward) -> Gradients:
    dw, db, *dx = g.twin("FCGradient", *g.inputs[:2], g.dy, outputs=2 + g.wants(0))
    return dx[0] if dx else None, dw, db


FC.gradient = _fc_gradient


@register
class FCGradient(Gradient[FC]):
    """dW = dY.T @ X, db = the sum of the rows of dY, and dX = dY @ W."""

    inputs = (*FC.inputs[:2], Port("dY", like="X"))
    outputs = (Port("dW", like="X"), Port("db", like="X"), Port("dX", like="X", optional=True))

    def infer(self, x: Spec, w: Spec, dy: Spec) -> tuple[Spec, ...]:
        y = self.forward.infer(x, w, Spec((None,)))
        if conflict(product(y.shape), product(dy.shape)):  # as in Caffe2, only the size counts
            check_gradient(y, dY=dy)
        return shaped(w), Spec(y.shape[-1:]), shaped(x)

    def run(self, x: Array, w: Array, dy: Array) -> tuple[Array, ...]:
        rows, weights = as_matrix(x, self.forward.axis), as_matrix(w, self.forward.axis_w)
        dy = dy.reshape(len(rows), len(weights))
        dw, db = (dy.T @ rows).reshape(w.shape), summed(dy, (0,))
        return (dw, db) if len(self.site.outputs) == 2 else (dw, db, (dy @ weights).reshape(x.shape))


class RowWiseGradient(Gradient[RowWise]):
    inputs = (*RowWise.inputs, Port("dY", like="A"))
    outputs = (Port("dA", like="A"), Port("dB", like="A"))

    def infer(self, a: Spec, b: Spec, dy: Spec) -> tuple[Spec, Spec]:
        check_gradient(self.forward.infer(a, b), dY=dy)
        return shaped(a), shaped(b)

    def by_row(self, dy: Array, a: Array) -> Array:
        return dy.reshape(a.shape[:1] + (1,) * (a.ndim - 1))
