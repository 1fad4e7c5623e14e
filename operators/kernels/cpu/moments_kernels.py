"""Normalisation by mean and variance, and its gradient: InstanceNorm, LayerNorm, and SpatialBN in training.

A work item is a set of equally spaced, contiguous runs of floats. With channels first, all of an item's floats share
one mean. With channels last, a run is up to WIDTH channels of one pixel, and each lane has its own mean.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.operators.base import elements
from blobflow.operators.kernels.cpu.job_kernels import Addresses, KernelJob
from blobflow.operators.kernels.cpu.layout import MIN_RUN, MOVE_WORK, ceil_div, channels_last_format, is_planar
from blobflow.operators.kernels.cpu.vector_kernels import (
    WIDTH,
    float_at,
    leading,
    load,
    multiply_add,
    splat,
    square_root,
    store,
    total,
)
from blobflow.operators.nn.batch_norm import SpatialBN, SpatialBNGradient
from blobflow.operators.nn.norm import InstanceNorm, LayerNorm, LayerNormGradient
from blobflow.runtime.ir.values import Array
from blobflow.runtime.jit.decorators import inlined
from blobflow.runtime.op.tuning import PLAIN, Kernel, KernelRequest

_SUMMED_VECTORS = 128  # per partial sum; one long sum would lose precision


class _Plan(NamedTuple):
    means: int
    channels: int
    runs: int  # of an item
    length: int  # of a run with channels first; 0 with channels last
    step: int  # bytes from one run to the next
    by_feature: int  # whether scale and bias are per element of a run (LayerNorm), not per channel
    epsilon: float


@inlined
def _locate(plan: _Plan, item: int) -> tuple[int, int, int, int]:
    """Returns the item's byte offset in X, its runs' length, the index of its first mean, and its number of means."""
    if plan.length:
        return 4 * item * plan.length, plan.length, item, 1
    blocks = (plan.channels + WIDTH - 1) // WIDTH
    sample, channel = item // blocks, item % blocks * WIDTH
    count = min(WIDTH, plan.channels - channel)
    return sample * plan.runs * plan.step + 4 * channel, count, sample * plan.channels + channel, count


@inlined
def _each(plan: _Plan, address: int, count: int) -> Any:
    """Loads a per-mean value for each lane: one broadcast float with channels first, else `count` floats."""
    return splat(float_at(address)) if plan.length else load(address, count)


@inlined
def _sums(plan: _Plan, length: int, a: int, less_a: Any, b: int, less_b: Any, factors: int) -> tuple[Any, Any]:
    """Returns the sums of u = (a - less_a) * factors and of u * (b - less_b). The address `factors` is 0 for none."""
    first = second = first_part = second_part = splat(0)
    vectors = 0
    for run in range(plan.runs):
        for i in range(0, length, WIDTH):
            at, count = run * plan.step + 4 * i, length - i
            u = load(a + at, count) - less_a
            u = u * load(factors + 4 * i, count) if factors else u
            v = u * (load(b + at, count) - less_b)
            first_part += leading(u, count)
            second_part += leading(v, count)
            vectors += 1
            if vectors == _SUMMED_VECTORS:
                first, second, vectors = first + first_part, second + second_part, 0
                first_part = second_part = splat(0)
    first, second = first + first_part, second + second_part
    return (splat(total(first)), splat(total(second))) if plan.length else (first, second)


def _normalise(plan: _Plan, arrays: Addresses, item: int) -> None:
    """The forward pass. Takes X, scale, bias, Y, and an output for the means followed by the variances."""
    start, length, number, count = _locate(plan, item)
    x, y, channel = arrays[0] + start, arrays[3] + start, 4 * (number % plan.channels)
    size, zero = splat(plan.runs * max(plan.length, 1)), splat(0)
    mean = _sums(plan, length, x, zero, x, zero, 0)[0] / size
    variance = _sums(plan, length, x, mean, x, mean, 0)[1] / size
    store(arrays[4] + 4 * number, count, mean)
    store(arrays[4] + 4 * (plan.means + number), count, variance)
    factor, bias = splat(1) / square_root(variance + splat(plan.epsilon)), zero
    if arrays[1] and not plan.by_feature:
        factor, bias = factor * _each(plan, arrays[1] + channel, count), _each(plan, arrays[2] + channel, count)
    for run in range(plan.runs):
        for i in range(0, length, WIDTH):
            at, left = run * plan.step + 4 * i, length - i
            value = multiply_add(load(x + at, left) - mean, factor, bias)
            if plan.by_feature:
                value = multiply_add(value, load(arrays[1] + 4 * i, left), load(arrays[2] + 4 * i, left))
            store(y + at, left, value)


def _differentiate(plan: _Plan, arrays: Addresses, item: int) -> None:
    """The backward pass. Takes X, scale, dY, dX, and a table of four rows: mean, 1 / std, dscale, dbias."""
    start, length, number, count = _locate(plan, item)
    x, dy, dx, row = arrays[0] + start, arrays[2] + start, arrays[3] + start, 4 * plan.means
    table, size = arrays[4] + 4 * number, splat(plan.runs * max(plan.length, 1))
    mean, inverse = _each(plan, table, count), _each(plan, table + row, count)
    dbias, dscale = _sums(plan, length, dy, splat(0), x, mean, arrays[1] if plan.by_feature else 0)
    dscale *= inverse
    store(table + 2 * row, count, dscale)
    store(table + 3 * row, count, dbias)
    slope, shift, factor = dscale * inverse / size, dbias / size, inverse
    if arrays[1] and not plan.by_feature:
        factor *= _each(plan, arrays[1] + 4 * (number % plan.channels), count)
    for run in range(plan.runs):
        for i in range(0, length, WIDTH):
            at, left = run * plan.step + 4 * i, length - i
            value = load(dy + at, left) * load(arrays[1] + 4 * i, left) if plan.by_feature else load(dy + at, left)
            store(dx + at, left, (value - shift - (load(x + at, left) - mean) * slope) * factor)


class _Moments(Kernel):
    """The forward kernel, and the base of the gradients. `op` is the forward operator, and `x` the position of X."""

    def __init__(self, op: Any, x: int, request: KernelRequest, backward: bool) -> None:
        self._op, self._size = op, elements(request.inputs[x])
        shape: Any = request.inputs[x].shape
        if isinstance(op, LayerNorm):
            items = math.prod(shape[: op.axis])
            plan = _Plan(items, 1, 1, self._size // items, 0, op.elementwise_affine, op.epsilon)
        else:
            batch, channels, cells = shape[0], op.channels(shape), math.prod(op.sizes(shape))
            samples = batch if isinstance(op, InstanceNorm) else 1
            means, joined = samples * channels, batch // samples
            if is_planar(op, request) and cells >= MIN_RUN:
                items, plan = means, _Plan(means, channels, joined, cells, 4 * channels * cells, 0, op.epsilon)
            else:
                plan = _Plan(means, channels, joined * cells, 0, 4 * channels, 0, op.epsilon)
                items = samples * ceil_div(channels, WIDTH)
            self.takes = self.gives = PLAIN if plan.length else channels_last_format(op)
        self._means, work = plan.means, 4 * MOVE_WORK * self._size
        self._forward = (
            None if backward and not isinstance(op, InstanceNorm) else KernelJob(_normalise, plan, items, work)
        )
        self._backward = KernelJob(_differentiate, plan, items, work) if backward else None

    def normalise(self, x: Array, y: Array, scale: Array | None = None, bias: Array | None = None) -> Array:
        assert self._forward
        self._forward(x, scale, bias, y, moments := np.empty((2, self._means), np.float32))
        return moments

    def differentiate(self, x: Array, scale: Array | None, dy: Array, dx: Array, *statistics: Array) -> Array:
        """Fills `dx`, and returns dscale and dbias for each mean. `statistics` are the means and 1 / std."""
        assert self._backward
        table = np.empty((4, self._means), np.float32)
        table[0], table[1] = (statistic.reshape(-1) for statistic in statistics)
        self._backward(x, scale, dy, dx, table)
        return table[2:]

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        for output, result in zip(outputs[1:], self.compute(outputs[0], *inputs), strict=False):
            output[...] = result.reshape(output.shape)

    def compute(self, y: Array, *inputs: Array) -> Sequence[Array]:
        """Fills `y`, the first output, and returns the remaining, small outputs."""
        op, (x, *parameters) = self._op, inputs
        affine = not isinstance(op, LayerNorm) or op.elementwise_affine
        mean, variance = self.normalise(x, y, *parameters[: 2 * affine])
        if isinstance(op, SpatialBN):
            old_mean, old_variance = (parameter.reshape(-1) for parameter in parameters[2:4])
            return op.statistics(old_mean, old_variance, mean, variance, self._size // self._means)
        std = np.sqrt(variance + op.epsilon)
        return mean, std if isinstance(op, LayerNorm) else 1 / std


class _BatchGradient(_Moments):
    formed = (0, 2)

    def compute(self, y: Array, *inputs: Array) -> Any:
        return self.differentiate(inputs[0], inputs[1], inputs[2], y, *inputs[3:5])


class _InstanceGradient(_Moments):
    formed = (0, 3)

    def compute(self, y: Array, *inputs: Array) -> Any:
        x, scale, _, dy, *statistics = inputs
        if len(statistics) < 2:
            mean, variance = self.normalise(x, y)
            statistics = [mean, 1 / np.sqrt(variance + self._op.epsilon)]
        sums = self.differentiate(x, scale, dy, y, *statistics)
        return sums.reshape(2, len(x), -1).sum(axis=1, dtype=np.float64)


class _LayerGradient(_Moments):
    def compute(self, y: Array, *inputs: Array) -> Sequence[Array]:
        dy, _, mean, std, x, *parameters = inputs
        self.differentiate(x, parameters[0] if self._op.elementwise_affine else None, dy, y, mean, 1 / std)
        if not self._op.elementwise_affine:
            return ()
        dy, centred = dy.reshape(self._means, -1), x.reshape(self._means, -1) - mean.reshape(-1, 1)
        centred /= std.reshape(-1, 1)
        return np.einsum("ij,ij->j", centred, dy), dy.sum(axis=0)


def choose(op: Any, request: KernelRequest) -> Kernel | None:
    forward = getattr(op, "forward", op)
    if request.inputs[0].dtype != np.float32:
        return None
    if isinstance(forward, LayerNorm):
        shape: Any = request.inputs[0].shape
        if math.prod(shape[forward.axis :]) < MIN_RUN:
            return None
        return (
            _LayerGradient(forward, 4, request, True)
            if isinstance(op, LayerNormGradient)
            else _Moments(op, 0, request, False)
        )
    if isinstance(forward, SpatialBN) and (forward.is_test or forward.num_batches > 1):
        return None
    kind = _Moments if forward is op else _BatchGradient if isinstance(op, SpatialBNGradient) else _InstanceGradient
    return kind(forward, 0, request, forward is not op)
