"""Image padding, for PadImage and for convolutions. It also transposes a channels-first image to channels-last."""

from collections.abc import Sequence
from typing import NamedTuple

from blobflow.operators.kernels.cpu.job_kernels import Addresses, KernelJob, OneJob
from blobflow.operators.kernels.cpu.layout import MOVE_WORK, Images, channels_last_format, has_images, is_planar
from blobflow.operators.kernels.cpu.vector_kernels import WIDTH, float_at, load, put_float, splat, store
from blobflow.operators.nn.spatial import PadImage
from blobflow.operators.nn.window import per_dimension
from blobflow.runtime.jit.decorators import inlined
from blobflow.runtime.op.tuning import PLAIN, Kernel, KernelRequest

_MODES = ("constant", "reflect", "edge")
_CONSTANT, _REFLECT = 0, 1


class _Plan(NamedTuple):
    height: int  # of X
    width: int
    channels: int
    top: int
    left: int
    lines: int  # of Y
    cells: int
    planar: int
    mode: int
    value: float


@inlined
def _source(position: int, size: int, mode: int) -> int:
    """Returns the input coordinate that a padded position copies, or -1 for the constant."""
    if 0 <= position < size:
        return position
    if mode == _CONSTANT:
        return -1
    if mode == _REFLECT:
        return -position if position < 0 else 2 * size - 2 - position
    return 0 if position < 0 else size - 1


def _pad_line(plan: _Plan, arrays: Addresses, item: int) -> None:
    line, channels = _source(item % plan.lines - plan.top, plan.height, plan.mode), plan.channels
    plane = 4 * plan.height * plan.width
    x, y = arrays[0] + item // plan.lines * channels * plane, arrays[1] + 4 * item * plan.cells * channels
    position = 0
    while position < plan.cells:
        cell = _source(position - plan.left, plan.width, plan.mode)
        cells = min(plan.width - cell, plan.cells - position) if cell == position - plan.left >= 0 else 1
        floats, start = cells * channels, line * plan.width + cell
        if line < 0 or cell < 0:
            for i in range(0, floats, WIDTH):
                store(y + 4 * i, floats - i, splat(plan.value))
        elif plan.planar:
            for channel in range(channels):
                for i in range(cells):
                    put_float(y + 4 * (i * channels + channel), float_at(x + channel * plane + 4 * (start + i)))
        else:
            for i in range(0, floats, WIDTH):
                store(y + 4 * i, floats - i, load(x + 4 * (start * channels + i), floats - i))
        position, y = position + cells, y + 4 * floats


def padding(
    x: Images, y: Images, before: Sequence[int], planar: bool, mode: str = "constant", value: float = 0
) -> KernelJob:
    """Returns a job to call with X and Y. `planar` says that X is channels-first; Y is always channels-last."""
    plan = _Plan(*x[1:], before[0], before[1], y.height, y.width, planar, _MODES.index(mode), value)
    return KernelJob(_pad_line, plan, y.batch * y.height, MOVE_WORK * y.size * (4 if planar else 1))


def choose(op: PadImage, request: KernelRequest) -> Kernel | None:
    if not has_images(request):
        return None
    planar, rank = is_planar(op, request), len(request.inputs[0].shape) - 2
    x, y = Images.of(op, request.inputs[0]), Images.of(op, request.outputs[0])
    job = padding(x, y, (0, *per_dimension(op, "pad", rank, 0)[:rank])[-2:], planar, op.mode, op.value)
    return OneJob(job, channels_last_format(op), PLAIN if planar else None)
