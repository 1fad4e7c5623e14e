"""HardSwish on the channels-last output of a tuned kernel. It uses all cores; a fused elementwise kernel uses one."""

from typing import NamedTuple

from blobflow.operators.base import elements
from blobflow.operators.kernels.cpu.job_kernels import Addresses, KernelJob, OneJob
from blobflow.operators.kernels.cpu.layout import CHANNELS_LAST, MOVE_WORK, ceil_div, has_images
from blobflow.operators.kernels.cpu.vector_kernels import WIDTH, clamp, load, splat, store
from blobflow.operators.math.activations import HardSwish
from blobflow.runtime.op.tuning import Kernel, KernelRequest

_ITEM_FLOATS = 1 << 12


class _Plan(NamedTuple):
    floats: int


def _hard_swish(plan: _Plan, arrays: Addresses, item: int) -> None:
    for i in range(item * _ITEM_FLOATS, min((item + 1) * _ITEM_FLOATS, plan.floats), WIDTH):
        x = load(arrays[0] + 4 * i, plan.floats - i)
        store(arrays[1] + 4 * i, plan.floats - i, clamp(x + splat(3), 0, 6) * splat(1 / 6) * x)


def choose(op: HardSwish, request: KernelRequest) -> Kernel | None:
    if not (has_images(request) and request.forms[0].channels_last):
        return None
    floats = elements(request.inputs[0])
    return OneJob(
        KernelJob(_hard_swish, _Plan(floats), ceil_div(floats, _ITEM_FLOATS), MOVE_WORK * floats), CHANNELS_LAST
    )
