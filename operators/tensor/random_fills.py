"""Random tensors. They are drawn on the host, so that a seed gives the same numbers on every device."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.random import Generator

from blobflow.operators.base import check_one_element
from blobflow.operators.common.arrays import is_hot
from blobflow.operators.tensor.fills import Fill
from blobflow.proto.errors import NetError, ShapeError, counted
from blobflow.runtime.devices import move
from blobflow.runtime.ir.spec import DType, Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOAT32, INT32, Port
from blobflow.runtime.op.context import Context
from blobflow.runtime.op.registry import register

_INT32 = np.iinfo(np.int32)
_WORTH_COMPILING = 1 << 14  # elements


def _uniform(rng: Generator, shape: tuple[int, ...], low: float, high: float) -> Array:
    y = rng.random(shape, np.float32)
    y *= high - low
    y += low
    return y


def _normal(op: Fill, rng: Generator, shape: tuple[int, ...], mean: float, std: float) -> Array:
    if is_hot(op, math.prod(shape), _WORTH_COMPILING):
        from blobflow.operators.tensor import normal_kernels  # it loads LLVM

        if normal_kernels.agrees_with_numpy():
            return normal_kernels.normal(rng, shape, mean, std)
    y = rng.standard_normal(shape, np.float32)
    y *= std
    y += mean
    return y


class RandomFill(Fill):
    pure = False
    contextual = True
    allocates = True

    if TYPE_CHECKING:  # takes a generator, the shape, and any inputs after the first
        draw: ClassVar[Callable[..., Array]]

    def run(self, context: Context, x: Array | None = None, *more: Array) -> Any:
        return move(self.draw(context.rng(self), self.filled_shape(x), *more), self.site.device)


@register
class GaussianFill(RandomFill):
    """Floats from a normal distribution."""

    mean: float = arg(default=0.0, doc="The mean.")
    std: float = arg(default=1.0, ge=0, doc="The standard deviation.")

    def draw(self, rng: Generator, shape: tuple[int, ...]) -> Array:
        return _normal(self, rng, shape, self.mean, self.std)


class WeightFill(RandomFill):
    """The base of weight initialisers, whose variance depends on the fan: the elements in a slice along one axis."""

    def fan_axis(self) -> int:
        raise NotImplementedError

    def infer(self, x: Spec | None = None) -> Spec:
        spec, axis = super().infer(x), self.fan_axis()
        if spec.shape is not None and len(spec.shape) <= axis:
            raise ShapeError(f"the shape has {counted(len(spec.shape), 'dimension')}, but needs at least {axis + 1}")
        return spec

    def fan(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // shape[self.fan_axis()] if all(shape) else 1


@register
class XavierFill(WeightFill):
    """Floats from a uniform distribution around 0, with variance shape[0] / size."""

    def fan_axis(self) -> int:
        return 0

    def draw(self, rng: Generator, shape: tuple[int, ...]) -> Array:
        bound = math.sqrt(3 / self.fan(shape))
        return _uniform(rng, shape, -bound, bound)


@register
class MSRAFill(WeightFill):
    """Floats from a normal distribution around 0, with variance 2 * shape[1] / size."""

    def fan_axis(self) -> int:
        return 1

    def draw(self, rng: Generator, shape: tuple[int, ...]) -> Array:
        return _normal(self, rng, shape, 0, math.sqrt(2 / self.fan(shape)))


def _bound_ports(dtypes: tuple[DType, ...]) -> tuple[Port, ...]:
    return tuple(Port(name, dtypes, optional=True, host=True) for name in ("min", "max"))


@register
class UniformFill(RandomFill):
    """Floats from a uniform distribution. Two more inputs may give the bounds; if those cross, Y has no rows."""

    inputs = Fill.inputs + _bound_ports(FLOAT32)
    min: float = arg(default=0.0, doc="The lower bound.")
    max: float = arg(default=1.0, doc="The upper bound.")

    def check(self) -> None:
        super().check()
        if len(self.site.inputs) == 2:
            raise NetError("it has min as an input, but not max")
        if len(self.site.inputs) == 3 and (self.min, self.max) != (0, 1):
            raise NetError("min and max are given both as inputs and as arguments")
        if not self.min <= self.max:
            raise NetError(f"min={self.min} is above max={self.max}")

    def infer(self, x: Spec | None = None, *bounds: Spec) -> Spec:
        for name, bound in zip(("min", "max"), bounds, strict=False):
            check_one_element(bound, name)
        spec = super().infer(x)
        if bounds and spec.shape == ():
            raise ShapeError("with its bounds as inputs, the shape needs at least one dimension")
        return spec.but(shape=(None, *spec.shape[1:])) if bounds and spec.shape else spec

    def between(self, rng: Generator, shape: tuple[int, ...], low: Any, high: Any) -> Array:
        return _uniform(rng, shape, low, high)

    def draw(self, rng: Generator, shape: tuple[int, ...], *bounds: Array) -> Array:
        low, high = [bound.item() for bound in bounds] or (self.min, self.max)
        if low > high:
            return np.empty((0, *shape[1:]), self.filled_dtype())
        return self.between(rng, shape, low, high)


@register
class UniformIntFill(UniformFill):
    """Integers from `min` to `max`, both included, with equal chances. The bounds may be inputs, as in UniformFill."""

    inputs = Fill.inputs + _bound_ports(INT32)
    min: int = arg(default=0, ge=_INT32.min, doc="The smallest value.")
    max: int = arg(default=1, le=_INT32.max, doc="The largest value.")

    def filled_dtype(self) -> DType:
        return INT32[0]

    def between(self, rng: Generator, shape: tuple[int, ...], low: Any, high: Any) -> Array:
        return rng.integers(low, high, shape, np.int32, endpoint=True)
