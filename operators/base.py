"""What the operator modules import."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any, ClassVar

from blobflow.runtime.devices import CPU
from blobflow.runtime.operator import Operator
from blobflow.runtime.spec import Spec
from blobflow.runtime.tuning import Kernel, Request

# In multiply-adds of a matrix product. Below this NumPy takes some tens of microseconds, and Numba a second to load.
LEAST_WORK = 1 << 20
ELEMENT_WORK = 16  # what NumPy spends on one element in one pass, in the same unit


class Caffe2Operator(Operator):
    """An operator that Caffe2 has. Arguments that it does not know are an error only where they look like one."""

    from_caffe2: ClassVar[bool] = True


def elements(spec: Spec) -> int:
    shape: Any = spec.shape
    return int(math.prod(shape))


def tuned_kernel(family: str, op: Operator, request: Request, work: int) -> Kernel | None:
    """What `choose(op, request)` gives in the family's module for the request's device.

    On the CPU little `work` is left to NumPy, unless an input shows that a tuned kernel has been loaded anyway.
    """
    on_cpu = request.device is CPU
    if on_cpu and work < LEAST_WORK and not any(form.channels_last for form in request.forms):
        return None
    choose = _chooser("tuned_cpu" if on_cpu else "tuned_gpu", family)
    return choose(op, request) if choose else None


@functools.cache
def _chooser(package: str, family: str) -> Callable[[Operator, Request], Kernel | None] | None:
    name = f"blobflow.operators.{package}.{family}_kernels"
    try:
        return importlib.import_module(name).choose  # type: ignore[no-any-return]
    except ModuleNotFoundError as error:
        if error.name not in (name, name.rpartition(".")[0]):
            raise
        return None
