"""Interpolate (nearest and bilinear), channels-last."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.operators.kernels.cpu.job_kernels import Addresses, KernelJob
from blobflow.operators.kernels.cpu.layout import MOVE_WORK, Images, channels_last_format, has_images, is_planar
from blobflow.operators.kernels.cpu.vector_kernels import WIDTH, float_at, load, splat, store
from blobflow.operators.nn.interpolation import Interpolate
from blobflow.runtime.jit.decorators import inlined
from blobflow.runtime.op.tuning import Kernel, KernelRequest


class _Plan(NamedTuple):
    height: int  # of X
    width: int
    channels: int
    lines: int  # of Y
    cells: int
    blends: int


@inlined
def _blended(first: Any, second: Any, share: float) -> Any:
    return first * (splat(1) - splat(share)) + second * splat(share)


def _resize_line(plan: _Plan, arrays: Addresses, item: int) -> None:
    """Computes one line of Y. Takes X, Y, and the source coordinates of Y's lines followed by those of its cells."""
    channels, down = plan.channels, float_at(arrays[2] + 4 * (item % plan.lines))
    line, cell_bytes = int(down), 4 * channels
    x = arrays[0] + (item // plan.lines * plan.height + line) * plan.width * cell_bytes
    below = plan.width * cell_bytes if line + 1 < plan.height else 0
    for position in range(plan.cells):
        across = float_at(arrays[2] + 4 * (plan.lines + position))
        cell, y = int(across), arrays[1] + (item * plan.cells + position) * cell_bytes
        right = cell_bytes if cell + 1 < plan.width else 0
        for channel in range(0, channels, WIDTH):
            at, count = x + cell * cell_bytes + 4 * channel, channels - channel
            value = load(at, count)
            if plan.blends:
                upper = _blended(value, load(at + right, count), across - cell)
                lower = _blended(load(at + below, count), load(at + below + right, count), across - cell)
                value = _blended(upper, lower, down - line)
            store(y + 4 * channel, count, value)


class _Interpolate(Kernel):
    def __init__(self, op: Interpolate, x: Images, y: Images, scale: Sequence[Any]) -> None:
        self.takes = self.gives = channels_last_format(op)
        blends = op.method == "bilinear"
        positions = np.concatenate([op.positions(np, x[1 + i], y[1 + i], scale[i] if scale else None) for i in (0, 1)])
        self._positions = (positions if blends else np.floor(positions)).astype(np.float32)
        plan = _Plan(*x[1:], y.height, y.width, blends)
        self._job = KernelJob(_resize_line, plan, y.batch * y.height, MOVE_WORK * y.size * (1 + 3 * blends))

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Any]) -> None:
        self._job(inputs[0], outputs[0], self._positions)


def choose(op: Interpolate, request: KernelRequest) -> Kernel | None:
    if not has_images(request) or is_planar(op, request):
        return None
    image, *target = request.inputs
    x, y = Images.of(op, image), Images.of(op, request.outputs[0])
    if x == y or max(x.height, x.width) > 1 << 24:  # a plain copy, or coordinates that float32 cannot hold
        return None
    _, scale = op.geometry(image.shape, *((target[0].dtype, target[0].value) if target else ()))
    return _Interpolate(op, x, y, scale)
