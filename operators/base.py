"""Base classes and helpers for operators: Caffe2's operators, gradient operators, and the choice of a tuned kernel."""

import dataclasses
import functools
import importlib
import math
import typing
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Self, TypeVar

from blobflow.proto.errors import ShapeError
from blobflow.runtime.devices import CPU
from blobflow.runtime.gradient import Backward, refuses
from blobflow.runtime.ir.dims import conflict, product, shapes_conflict, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.op.arguments import parameters
from blobflow.runtime.op.base import Operator
from blobflow.runtime.op.tuning import Kernel, KernelRequest

# The least work, in GEMM multiply-adds, for which the CPU uses a tuned kernel. Below it NumPy takes some tens of
# microseconds, whereas loading Numba takes a second.
LEAST_WORK = 1 << 20
ELEMENT_WORK = 16  # the cost of one NumPy pass over one element, in GEMM multiply-adds


class Caffe2Operator(Operator):
    """An operator that Caffe2 also has. An unknown argument is an error only if its name resembles a known one."""

    from_caffe2: ClassVar[bool] = True


F = TypeVar("F", bound=Operator)


class Gradient(Generic[F], Caffe2Operator):
    """The base of gradient operators.

    `Gradient[FC]` accepts all the arguments of FC, and holds an FC with their values as `self.forward`.
    """

    allocates = True
    gradient = refuses("gradients of gradients are not implemented")
    forward_type: ClassVar[type[Operator]]

    def __init_subclass__(cls) -> None:
        for kind in (kind for base in vars(cls).get("__orig_bases__", ()) for kind in typing.get_args(base)):
            if isinstance(kind, type):
                cls._take_arguments(kind)
        super().__init_subclass__()

    @classmethod
    def _take_arguments(cls, kind: Any) -> None:
        hints, own = typing.get_type_hints(kind), dict(vars(cls).get("__annotations__", {}))
        for field in dataclasses.fields(kind):
            if "doc" in field.metadata and field.name not in own:
                own[field.name] = hints[field.name]
                setattr(cls, field.name, dataclasses.field(default=field.default, metadata=field.metadata))
        cls.__annotations__, cls.forward_type = own, kind
        cls.ignored, cls.unsupported = (*cls.ignored, *kind.ignored), kind.unsupported

    def check(self) -> None:
        arguments = {name: getattr(self, name) for name in parameters(self.forward_type)}
        self.set_trait("_forward", self.forward_type(**arguments))

    @property
    def forward(self) -> F:
        forward: F = vars(self)["_forward"]
        return forward

    def placed(self, **site: Any) -> Self:
        placed = super().placed(**site)
        placed.set_trait("_forward", self.forward.placed(device=placed.site.device))
        return placed


def shaped(x: Spec) -> Spec:
    """The spec of x's gradient."""
    return Spec(x.shape, layout=x.layout, lod_level=x.lod_level)


def as_input(g: Backward, index: int, gradient: str, like: int) -> str:
    """Returns the blob `gradient`, which has the shape of input `like`, reshaped to the shape of input `index`."""
    alike = g.specs[index].is_concrete and g.specs[index].shape == g.specs[like].shape
    return gradient if alike else g.add("ResizeLike", gradient, g.inputs[index])


def check_gradient(y: Spec, **given: Spec) -> None:
    """Raises ShapeError unless each given spec has the shape of `y`, the forward operator's output.

    Tensors of one element match whatever their ranks.
    """
    for name, spec in given.items():
        single = product(y.shape) == 1 and not conflict(product(spec.shape), 1)
        if shapes_conflict(spec.shape, y.shape) and not single:
            raise ShapeError(f"{name} has shape {show(spec.shape)}, but the forward pass gives {show(y.shape)}")


def check_one_element(spec: Spec, name: str) -> None:
    if any(conflict(dim, 1) for dim in spec.shape):
        raise ShapeError(f"{name} has shape {show(spec.shape)}, but must hold one element")


def elements(spec: Spec) -> int:
    shape: Any = spec.shape
    return int(math.prod(shape))


def tuned_kernel(family: str, op: Operator, request: KernelRequest, work: int) -> Kernel | None:
    """Returns the optimised kernel for `op`, or None if the operator's own NumPy or CuPy `run` should be used.

    The choice is made by `choose(op, request)` in kernels/cpu/<family>_kernels.py or its counterpart in kernels/gpu.
    `work` estimates the cost in GEMM multiply-adds. On the CPU, work below LEAST_WORK is left to NumPy, unless an input
    is in the channels-last memory format, which shows that Numba has been loaded anyway.
    """
    on_cpu = request.device is CPU
    if on_cpu and work < LEAST_WORK and not any(form.channels_last for form in request.forms):
        return None
    choose = _chooser("cpu" if on_cpu else "gpu", family)
    return choose(op, request) if choose else None


@functools.cache
def _chooser(package: str, family: str) -> Callable[[Operator, KernelRequest], Kernel | None] | None:
    name = f"blobflow.operators.kernels.{package}.{family}_kernels"
    try:
        return importlib.import_module(name).choose  # type: ignore[no-any-return]
    except ModuleNotFoundError as error:
        if error.name not in (name, name.rpartition(".")[0]):
            raise
        return None


class ForInference(Operator):
    """An operator that Caffe2 lacks and that has no gradient. List it as the first base to override a gradient."""

    from_caffe2 = False
    gradient = refuses("it is implemented for inference only")
