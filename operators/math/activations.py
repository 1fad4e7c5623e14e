"""Activations."""

import math
from typing import Any

import numpy as np

from blobflow.operators.base import ForInference
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, Elementwise, Port
from blobflow.runtime.op.registry import register

# erfc(z) = (1 + a1 z + ... + a6 z^6) ** -16 to within 3e-7 (Abramowitz and Stegun, 7.1.28); here z = |x| / sqrt(2).
_ERFC = (0.0705230784, 0.0422820123, 0.0092705272, 0.0001520143, 0.0002765672, 0.0000430638)
_TAIL = tuple(a / math.sqrt(2) ** power for power, a in enumerate(_ERFC, 1))
_NO_TAIL = 12.0  # past this |x| the Gaussian tail is nil, and the 16th power would soon overflow


class Activation(ForInference, Elementwise):
    inputs = (Port("X", FLOATS),)
    outputs = (Port("Y", like="X"),)
    allocates = True


@register
class HardSwish(Activation):
    """Y = X * clip(X + 3, 0, 6) / 6."""

    def expression(self, x: Array) -> Any:
        return np.minimum(np.maximum(x + 3, 0), 6) * (1 / 6) * x


@register
class Gelu(Activation):
    """Y = X times the standard normal distribution function at X, which is computed to within 1e-6."""

    fast_gelu: bool = arg(default=False, doc="Use the approximation by tanh instead.")

    def expression(self, x: Array) -> Any:
        if x.dtype == np.float16:
            return self.expression(x.astype(np.float32)).astype(np.float16)
        if self.fast_gelu:
            return x * 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        # NumPy has no erf. This approximation uses only correctly rounded operations, so it can be fused.
        size = np.minimum(np.abs(x), _NO_TAIL)
        power = size * _TAIL[-1]
        for coefficient in _TAIL[-2::-1]:
            power = (power + coefficient) * size
        power = power + 1
        for _ in range(4):
            power = power * power
        return np.maximum(x, 0) - size * 0.5 / power
