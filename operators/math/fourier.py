"""The discrete Fourier transform."""

import numpy as np

from blobflow.operators.base import Gradient, check_gradient, shaped
from blobflow.operators.common.arrays import widened
from blobflow.proto.errors import ShapeError
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.dims import Dim, axis_in
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, Operator, Port
from blobflow.runtime.op.registry import register


@register
class FFT(Operator):
    """The Fourier transform along `axis`. The last axis holds a real number, or its real and imaginary parts."""

    inputs, outputs = (Port("X", FLOATS, rank=2, or_more=True),), (Port("Y", like="X"),)
    host_only = allocates = True
    axis: int = arg(default=-2, doc="The axis to transform.")
    length: int = arg(default=0, ge=0, doc="The signal is cut or padded with zeros to this length, unless it is 0.")
    inverse: bool = arg(default=False, doc="Go from the spectrum to the signal.")
    onesided: bool = arg(default=False, doc="The signal is real, and the spectrum lacks its mirrored half.")

    def _size(self, size: Dim) -> Dim:
        if not (self.length or isinstance(size, int)):
            return None
        half = self.onesided and self.inverse
        length = self.length or (2 * (size - 1) if half else size)  # type: ignore[operator]
        if not isinstance(length, int) or length < 1:
            raise ShapeError("the signal is empty")
        return length // 2 + 1 if self.onesided and not self.inverse else length

    def infer(self, x: Spec) -> Spec:
        axis, parts = axis_in(self.axis, len(x.shape)), x.shape[-1]
        allowed = (1, 2) if self.inverse or not self.onesided else (1,)
        if axis == len(x.shape) - 1 or (isinstance(parts, int) and parts not in allowed):
            raise ShapeError(f"the last axis of X must have size {' or '.join(map(str, allowed))}, and not be `axis`")
        last = 1 if self.onesided and self.inverse else 2
        return Spec((*x.shape[:axis], self._size(x.shape[axis]), *x.shape[axis + 1 : -1], last))

    def run(self, x: Array) -> Array:
        transform = getattr(np.fft, "i" * self.inverse + "r" * self.onesided + "fft")
        y = transform(_as_numbers(x), self.length or None, self.axis % x.ndim)
        return np.stack([y.real, y.imag] if y.dtype.kind == "c" else [y], -1).astype(x.dtype, order="C")

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("FFTGradient", g.x, g.dy)


def _as_numbers(x: Array) -> Array:
    wide = np.asarray(widened(x))
    return wide[..., 0] if x.shape[-1] == 1 else wide[..., 0] + 1j * wide[..., 1]


@register
class FFTGradient(Gradient[FFT]):
    """The adjoint transform of dY, in the shape of X."""

    inputs, outputs = (*FFT.inputs, Port("dY", like="X")), (Port("dX", like="X"),)
    host_only = True

    def infer(self, x: Spec, dy: Spec) -> Spec:
        check_gradient(self.forward.infer(x), dY=dy)
        return shaped(x)

    def run(self, x: Array, dy: Array) -> Array:
        op, axis = self.forward, self.forward.axis % x.ndim
        given = np.moveaxis(_as_numbers(dy), axis, -1)
        if not op.inverse:
            adjoint = np.fft.ifft(given, op.length or x.shape[axis], norm="forward")
        else:
            adjoint = (np.fft.rfft if op.onesided else np.fft.fft)(given, norm="forward")
            if op.onesided:  # these frequencies stand for their mirror images too
                adjoint[..., 1 : (given.shape[-1] + 1) // 2] *= 2
        dx, size = np.zeros(x.shape, x.dtype), min(x.shape[axis], adjoint.shape[-1])
        parts = np.stack([adjoint.real, adjoint.imag], -1)[..., :size, : x.shape[-1]]
        np.moveaxis(dx, axis, -2)[..., :size, :] = parts
        return dx
