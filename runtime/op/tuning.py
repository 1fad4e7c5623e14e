"""The interface of the GPU's tuned kernels: second, faster forms of operators, which are tested against the first."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from blobflow.runtime.devices import Device, Gpu
from blobflow.runtime.devices.storage import Storage
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array

Precision: TypeAlias = Literal["float32", "tf32", "fp16", "bf16"]

_AMPERE = 80  # the first compute capability with bfloat16 products


def precision_on(device: Device, precision: Precision) -> Precision:
    """Returns the precision in which a GPU computes when it is asked for this one."""
    has_bfloat16 = isinstance(device, Gpu) and device.compute_capability >= _AMPERE
    return "float32" if precision == "bf16" and not has_bfloat16 else precision


def storage_for(precision: Precision) -> Storage:
    """Returns the storage type of the operands and results of products."""
    return {"fp16": Storage.FLOAT16, "bf16": Storage.BFLOAT16}.get(precision, Storage.FLOAT32)


@dataclass(frozen=True)
class MemoryFormat:
    """How a tensor lies in memory. Its shape and dtype, as the net sees them, stay what they are."""

    channels_last: bool = False  # axis 1 is the innermost
    storage: Storage = Storage.FLOAT32  # in which a float32 tensor is held

    @property
    def is_narrow(self) -> bool:
        return self.storage is not Storage.FLOAT32


PLAIN = MemoryFormat()


@dataclass(frozen=True)
class Epilogue:
    """What follows the operator and becomes part of its kernel, in this order."""

    affine: bool = False  # a scale and a shift for each channel, which `prepare` is given
    residual: bool = False  # adding a tensor of the output's shape
    low: float | None = None  # then a maximum with this
    high: float | None = None  # and a minimum with this


@dataclass(frozen=True)
class KernelRequest:
    """No tensor in it is empty, ragged or has a LoD. For an operator, every size is a number."""

    inputs: Sequence[Spec]
    outputs: Sequence[Spec]
    formats: Sequence[MemoryFormat]  # in which the inputs will arrive
    device: Device
    precision: Precision
    # Whether these shapes are known to come again, so that compiling for them pays. A kernel whose results differ
    # from the plain one's in the last bits must not depend on it: a resumed job's first run must equal a later one.
    hot: bool
    epilogue: Epilogue = Epilogue()  # only for an operator that defines `channel_of(output: Spec) -> int`
    invariant: Collection[int] = ()  # the positions of the inputs that may be the same objects at the next run


class Declined(Exception):
    """A kernel would not give the plain operator's infinities and NaNs for these values, so that operator must run."""


class Kernel(ABC):
    """Threads share it. It sees contiguous arrays in their order in memory: (N, H, W, C) for channels last."""

    takes: MemoryFormat = PLAIN  # for the inputs in `formatted_inputs`, and the residual. Others are plain
    gives: MemoryFormat = PLAIN
    formatted_inputs: Sequence[int] | None = (0,)  # those that come in the memory format `takes`. None: all
    widens = False  # it reads the inputs in `formatted_inputs` in whichever storage type they have
    plain_outputs: Sequence[int] = ()  # those that stay channels first, such as a filter's gradient
    weights: Sequence[int] = ()  # inputs that only `prepare` reads
    # Kernels for different shapes of one operator share what was prepared, if this is equal.
    prepared_as: Hashable = None

    def is_formatted(self, position: int) -> bool:
        return self.formatted_inputs is None or position in self.formatted_inputs

    def interface(self) -> tuple[Any, ...]:
        """Returns all that the rewrites rely on. A kernel for another shape may replace this one if that is equal."""
        formats = self.takes, self.gives, self.formatted_inputs, self.widens, self.plain_outputs
        return type(self), formats, self.weights, self.prepared_as

    def prepare(self, weights: Sequence[Array], scale: Array | None, shift: Array | None) -> tuple[Array, ...]:
        """New arrays for `run`, such as packed weights. Called again only when its arguments are other objects."""
        return ()

    @abstractmethod
    def run(
        self, inputs: Sequence[Any], prepared: tuple[Array, ...], residual: Array | None, outputs: Sequence[Array]
    ) -> None:
        """Fills the outputs, which overlap no input. The inputs in `weights` are left out."""


# Returns a Kernel or None. Its positional arguments may hold symbolic sizes, and it is called with numbers for them.
KernelRecipe: TypeAlias = partial[Any]

# Each returns a kernel for an operator, or None. `Operator.tuned` asks them.
choosers: list[Callable[[Any, KernelRequest], Kernel | None]] = []
# The same for a `Subgraph` of compile/rewrites/subgraphs.py, but they return a recipe, since its sizes may be symbolic.
subgraph_choosers: list[Callable[[Any, KernelRequest], KernelRecipe | None]] = []


def in_net_order(array: Array, memory_format: MemoryFormat) -> Array:
    is_moved = memory_format.channels_last and array.ndim > 2
    return array.transpose(0, array.ndim - 1, *range(1, array.ndim - 1)) if is_moved else array


def memory_shape(shape: Sequence[Any], memory_format: MemoryFormat) -> tuple[int, ...]:
    return (shape[0], *shape[2:], shape[1]) if memory_format.channels_last else tuple(shape)


def scaled(weights: Array, scale: Any) -> Array:
    """weights * scale, but no product underflows to zero, which would turn an infinite input into NaN."""
    product: Array = weights * scale
    underflows = (product == 0) & (weights != 0) & (scale != 0)
    return np.where(underflows, np.copysign(np.finfo(product.dtype).tiny, product), product)
