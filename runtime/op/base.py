"""The base of all operators: ports, traits and rules."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, dataclass_transform

import numpy as np

from blobflow.proto import DeviceOption, NetDef
from blobflow.proto.errors import NetError, counted
from blobflow.proto.tensors import STRING
from blobflow.runtime.devices import CPU, Device
from blobflow.runtime.gradient import UNSTATED, Backward, Gradients
from blobflow.runtime.ir.dims import Shape, broadcast
from blobflow.runtime.ir.spec import DType, Kind, Spec, altered
from blobflow.runtime.ir.values import Array, Value
from blobflow.runtime.op.arguments import arg, parameters
from blobflow.runtime.op.cost import Cost, Specs
from blobflow.runtime.op.tuning import Kernel, KernelRequest, choosers
from blobflow.runtime.system.sandbox import PathSandbox
from blobflow.runtime.system.urls import public_url


def _dtypes(*names: str) -> tuple[DType, ...]:
    return tuple(map(np.dtype, names))


FLOATS = _dtypes("float32", "float64", "float16")
INDICES = _dtypes("int32", "int64")
INTEGERS = INDICES + _dtypes("int8", "uint8", "int16", "uint16")
NUMBERS = FLOATS + INTEGERS
FLOAT32, INT32, INT64, UINT8, BOOL = (_dtypes(name) for name in ("float32", "int32", "int64", "uint8", "bool"))
STRINGS = (STRING,)


@dataclass(frozen=True)
class Port:
    """An input or output. An output's dtype is that of the input it is `like`, or its only one of `dtypes`."""

    name: str
    dtypes: tuple[DType, ...] = ()  # empty: any
    _: KW_ONLY
    like: str = ""  # has the dtype of this input
    rank: int | None = None
    or_more: bool = False
    kinds: tuple[Kind, ...] = (Kind.TENSOR,)  # empty: any
    optional: bool = False  # may be left out, with all ports after it
    variadic: bool = False  # stands for one or more blobs; with `optional`, for none too
    host: bool = False  # lives on the host on every device
    by_value: bool = True  # of a small host input: `infer` needs its elements, so each new set of them is resolved anew
    anywhere: bool = False  # an input that is never copied: only its shape is read, or it is passed on as it is
    ragged: bool = False  # an input that the kernel takes whole as a TensorList or LoDTensor


def match_ports(ports: Sequence[Port], count: int, noun: str) -> tuple[Port, ...]:
    """The port of each of `count` blobs."""
    least = sum(not port.optional for port in ports)
    spread = next((i for i, port in enumerate(ports) if port.variadic), None)
    if count < least or (spread is None and count > len(ports)):
        wanted = f"at least {least}" if spread is not None else f"{least} to {len(ports)}"
        wanted = f"{least}" if spread is None and least == len(ports) else wanted
        names = ", ".join(port.name + "..." * port.variadic + "?" * port.optional for port in ports)
        raise NetError(
            f"it has {counted(count, noun)}, but needs {wanted}", f"its {noun}s are {names}" if names else ""
        )
    if spread is None or count <= spread:
        return tuple(ports[:count])
    return (*ports[:spread], *[ports[spread]] * (count - len(ports) + 1), *ports[spread + 1 :])


@dataclass(frozen=True)
class Site:
    """Where an operator stands in its net."""

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    declared: Mapping[str, Spec] = dataclasses.field(default_factory=dict)  # the net's vars
    sandbox: PathSandbox = dataclasses.field(default_factory=PathSandbox)
    seed: int | None = None  # from its device option
    device: Device = CPU
    fresh: frozenset[str] = frozenset()  # the inputs that its net has written, and the workspace does not yet hold
    key: object = dataclasses.field(default_factory=object)  # stays the same when the operator is placed
    specs: tuple[Spec | None, ...] = ()  # of its inputs, once placed: for what no array carries, such as layout
    rows_from: object = None  # the key of the operator that read its records
    option: DeviceOption | None = None  # its own device option over its net's

    def inherit(self, net: NetDef) -> NetDef:
        """A nested net, which runs where its operator does unless it says otherwise."""
        if self.option is None or not self.option.ListFields() or net.HasField("device_option"):
            return net
        inheriting = NetDef(device_option=self.option)
        inheriting.MergeFrom(net)
        return inheriting


@dataclass_transform(field_specifiers=(arg,), frozen_default=True, kw_only_default=True)
class _Frozen:
    def __init_subclass__(cls) -> None:
        dataclass(cls, frozen=True, kw_only=True, eq=False, repr=False)


class Operator(_Frozen):
    """An operator with its arguments. A subclass states its ports, and defines `infer` and `run`.

    `infer(*specs)` gives the outputs' shapes and raises ShapeError for inputs that do not fit. It is called
    once every input's dtype and rank is known, and again on concrete shapes before they are first run.
    `run(*arrays)` therefore checks only values. It never writes to an input, and is written against what
    NumPy and CuPy share, with `self.xp` to make new arrays. Both return one result or a tuple of them, and
    results beyond the outputs that the net asks for are dropped.

    Everything else is optional: the class attributes below are traits that the compiler reads, and the methods from
    `var_type` to `parts` are hooks that a subclass may override.
    """

    inputs: ClassVar[tuple[Port, ...]] = ()
    outputs: ClassVar[tuple[Port, ...]] = ()

    pure: ClassVar[bool] = True  # its outputs follow from its inputs alone, and it does nothing else
    contextual: ClassVar[bool] = False  # `run` takes a Context first
    host_only: ClassVar[bool] = False
    mixed: ClassVar[bool] = False  # on a GPU it takes host inputs and gives device outputs
    default_device: ClassVar[str] = "cpu"  # where it runs if neither the user nor the net says
    allocates: ClassVar[bool] = False  # its outputs never share memory with an input or with each other
    rearranges: ClassVar[bool] = False  # only moves elements about, so it can carry dimensions' names as values
    fusable: ClassVar[bool] = False  # `run` is ufuncs, views and reductions, which a GPU may fuse with its neighbours'
    spares_last: ClassVar[bool] = False  # without its last output it does less, and gives the others as they were
    makes_handle: ClassVar[bool] = False  # kept across runs if this net takes batches from it
    # Asks `context.rows(self)` which records the rows of its first input are; with no input, those of the net's Read.
    needs_rows: ClassVar[Literal["", "always", "if known"]] = ""
    describes_input: ClassVar[bool] = False  # its output belongs to its input's records, whatever its shape
    picks_rows: ClassVar[bool] = False  # of its first input, in any order
    writes_files: ClassVar[bool] = False
    publishes: ClassVar[bool] = False  # writes its output to the workspace itself, at once
    gives_entries: ClassVar[bool] = False  # to the queue that is its first input
    takes_batches: ClassVar[bool] = False  # from the handle that is its first input
    wraps: ClassVar[bool] = False  # takes them without end

    # Nets from Caffe2 are full of arguments that it ignores, so only likely mistakes are errors there.
    from_caffe2: ClassVar[bool] = False
    ignored: ClassVar[tuple[str, ...]] = ()  # real arguments that change no result
    unsupported: ClassVar[tuple[str, ...]] = ()  # real arguments that are an error unless zero or empty

    site: Site = dataclasses.field(default_factory=Site)

    # The policy for `add_gradients`: a method that adds the gradient operators, or `stops`, or `refuses(reason)`.
    gradient: ClassVar[Callable[[Any, Backward], Gradients]] = UNSTATED

    if TYPE_CHECKING:  # required, and each operator has its own signatures
        infer: ClassVar[Callable[..., Any]]
        run: ClassVar[Callable[..., Any]]

    def __post_init__(self) -> None:
        for name, parameter in parameters(type(self)).items():
            parameter.check(getattr(self, name))
        self.check()

    def check(self) -> None:
        """Raises NetError for arguments that do not go together, or with the site's inputs and outputs."""

    # A hook that takes `*inputs` gets one Spec for each input. The `Any`s let an override name its own parameters.

    def var_type(self, *inputs: Any, **_: Any) -> Sequence[Spec] | None:
        """Each output's kind and dtype, or None if the ports state them. The input specs may be wholly unknown."""
        return None

    def preflight(self, *inputs: Any, **_: Any) -> None:
        """Raises, for `blobflow check`, the errors that only the file system can reveal."""

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        """The arithmetic of one run, from specs of known rank. Without an override, `cost_of` makes an estimate."""
        raise NotImplementedError

    def tuned(self, request: KernelRequest) -> Kernel | None:
        """A GPU kernel that is faster than `run` for these shapes, or None to use `run`. See tuning.py."""
        return next(filter(None, (choose(self, request) for choose in choosers)), None)

    def channel_of(self, output: Spec, /) -> int:
        """The output's channel axis. An operator overrides this if its tuned kernels accept an epilogue."""
        raise NotImplementedError

    def decomposed(self, x: Spec, /) -> "tuple[Operator, Operator] | None":
        """Two operators that together compute the same, or None.

        The first takes the inputs after X. The second is an Elementwise on X and the first's outputs, and can be fused.
        """
        return None

    def parts(self, *inputs: Any, **_: Any) -> "Sequence[Part] | None":
        """Operators that together compute the same, with the host's work in parts of its own, or None."""
        return None

    @property
    def xp(self) -> Any:
        """NumPy or CuPy, whichever this operator runs on."""
        return self.site.device.xp

    def set_trait(self, name: str, value: object) -> None:
        """For `check`, where a trait depends on the arguments."""
        object.__setattr__(self, name, value)

    def placed(self, **site: Any) -> Self:
        return altered(self, site=altered(self.site, **site))

    def origin(self, inputs: Sequence[Value], declared: Spec | None) -> tuple[Any, ...]:
        """Equal for two runs that would make the same handle. Checkpoints hold it, so its URLs have no secrets."""
        values = [getattr(self, name) for name in parameters(type(self))]
        return type(self), [public_url(v) if isinstance(v, str) else v for v in values], declared, list(inputs)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={getattr(self, name)!r}" for name in parameters(type(self)))
        return f"{type(self).__name__}({arguments})"


def overrides(op: Operator, hook: Callable[..., object]) -> bool:
    """Whether the operator's class has its own version of a hook, such as `Operator.tuned`."""
    return getattr(type(op), hook.__name__) is not hook


@dataclass(frozen=True)
class Part:
    """A number stands for one of the whole operator's inputs and then outputs, and a string for a value in between."""

    op: Operator
    inputs: Sequence[int | str]
    outputs: Sequence[int | str] = ()


class Elementwise(Operator):
    """One expression of NumPy ufuncs, from which the plain kernel and the fused CPU and CUDA kernels derive."""

    fusable = True

    if TYPE_CHECKING:
        expression: ClassVar[Callable[..., Any]]

    def align(self, *shapes: Shape) -> Sequence[Shape]:
        """The inputs' shapes with ones added or removed, so that NumPy's broadcasting does the right thing."""
        return shapes

    def infer(self, *inputs: Spec) -> Spec:
        shape = broadcast(*self.align(*(spec.shape for spec in inputs)))
        layout = next((spec.layout for spec in inputs if spec.layout and len(spec.shape) == len(shape)), "")
        lod_level = inputs[0].lod_level if len(inputs[0].shape) == len(shape) else 0
        return Spec(shape, layout=layout, lod_level=lod_level, ragged=any(spec.ragged for spec in inputs))

    def run(self, *inputs: Array) -> Any:
        if len(inputs) == 1:
            return self.expression(inputs[0])
        shapes: Sequence[Any] = self.align(*(array.shape for array in inputs))
        return self.expression(*(array.reshape(shape) for array, shape in zip(inputs, shapes, strict=True)))


class Scoped(Operator):
    """Reaches blobs by name, beyond its listed inputs and outputs: it runs nested nets, or loads what a file holds.

    `infer(blobs, *inputs)` and `run(context, blobs, *inputs)` get a dict of those of its `reads` and `writes`
    that exist, and leave their results in it. What `run` adds under other names goes to the workspace.
    """

    pure = False
    contextual = True
    host_only = True
    reads_what_it_writes = True  # besides its `reads`

    def reads(self) -> Sequence[str]:
        return ()

    def writes(self, net_blobs: Callable[[], Sequence[str]]) -> Sequence[str]:
        """The blobs that it may write besides its outputs. `net_blobs()` lists all that its own net names."""
        return ()

    def takes_from(self) -> Collection[str]:
        """The handles that its nested nets take batches from."""
        return ()
