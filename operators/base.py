"""Base classes and helpers for operators: Caffe2's operators and gradient operators."""

import dataclasses
import math
import typing
from typing import Any, ClassVar, Generic, Self, TypeVar

from blobflow.proto.errors import ShapeError
from blobflow.runtime.gradient import Backward, Gradients, refuses
from blobflow.runtime.ir.dims import check_rank, conflict, product, shapes_conflict, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.op.arguments import parameters
from blobflow.runtime.op.base import Operator, match_ports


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


def elements_of(vector: Spec) -> tuple[Any, ...] | None:
    """Returns a vector that has an element for each axis, with None for unknown ones, or None if its length is open."""
    if not isinstance(count := vector.shape[0], int):
        return None
    check_rank(count)
    return vector.value or (None,) * count


def elements(spec: Spec) -> int:
    shape: Any = spec.shape
    count: int = math.prod(shape)
    return count


def derived(operator: Operator, g: Backward) -> Gradients:
    """`gradient = derived`: the gradient follows from differentiating `run` (see operators/autodiff).

    Host inputs, which hold sizes and the like, get none.
    """
    ports = match_ports(operator.inputs, len(g.inputs), "input")
    wanted = [at for at, port in enumerate(ports) if g.wants(at) and not port.host]
    given = [at for at in range(len(operator.site.outputs)) if g.has_grad(at)]
    blobs = [*g.inputs, *map(g.grad, given)]
    if not wanted:
        return ()
    found = g.add_many("DerivedGradient", len(wanted), *blobs, forward=g.alone(), given=given, wanted=wanted)
    return [found[wanted.index(at)] if at in wanted else None for at in range(len(ports))]


class ExtensionOperator(Operator):
    """An operator that Caffe2 lacks, and whose gradient is derived. List it as the first base to override one."""

    from_caffe2 = False
    gradient = derived
