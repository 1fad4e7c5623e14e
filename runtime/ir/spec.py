"""What is known about a value before it exists."""

import dataclasses
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeAlias, TypeVar

import numpy as np

from blobflow.proto.tensors import dtype_name
from blobflow.runtime.ir.dims import Dim, Shape, is_concrete, product, show
from blobflow.runtime.ir.symbolic import is_symbolic

T = TypeVar("T")
DType: TypeAlias = np.dtype[Any]
# Marks what callers of `bf.infer` may find to be None, but an operator's `infer` never does.
MaybeNone: TypeAlias = Any

SMALL = 64  # the most elements that inference carries along as a value


def altered(original: T, /, **changes: Any) -> T:
    """A shallow copy with changes, also of a frozen dataclass. It runs no `__init__` or `__post_init__`.

    Shape inference makes thousands of copies, and `dataclasses.replace` takes five times as long.
    """
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **changes)
    return copy


class Kind(StrEnum):
    TENSOR = "TENSOR"
    BYTES = "BYTES"  # one plain string
    ARRAY = "ARRAY"  # a list of tensors. Its spec has their dtype and shape, and a `batch` of 0 if it is surely empty
    READER = "READER"
    DB = "DB"
    QUEUE = "QUEUE"
    COUNTER = "COUNTER"
    MUTEX = "MUTEX"
    UNKNOWN = "UNKNOWN"  # only running can tell


@dataclass(frozen=True)
class Field:
    """One field of a record. A None in `dims` varies from record to record."""

    name: str
    dtype: DType | MaybeNone
    dims: tuple[int | None, ...]
    layout: str = ""
    lod_level: int = 0  # that many leading dims count sequences and rows
    default: tuple[int | float | bytes, ...] | None = None  # for a record that lacks it: one value for all, or each

    @property
    def varies(self) -> bool:
        return None in self.dims or self.lod_level > 0

    @property
    def is_bare(self) -> bool:
        """Declared by name alone, which leaves its dtype and dims to the data."""
        return self.dtype is None and not self.dims

    def batched(self, batch: Dim) -> "Spec":
        """What `Read` gives for this field. A batch of 0 is one record without a batch dimension."""
        if self.lod_level:
            return Spec((None, *self.dims[self.lod_level :]), self.dtype, lod_level=self.lod_level)
        if batch == 0:
            return Spec(self.dims, self.dtype, layout=self.layout)
        return Spec((batch, *self.dims), self.dtype, layout=self.layout, ragged=self.varies)

    def __str__(self) -> str:
        return f"{self.name}: {dtype_name(self.dtype)} {show(self.dims)}"


@dataclass(frozen=True)
class Spec:
    """A value's kind, dtype and shape. Each dimension is a number, a name such as "N", or None."""

    shape: Shape | MaybeNone = None
    dtype: DType | MaybeNone = None
    kind: Kind = Kind.TENSOR
    layout: str = ""  # a letter for each dimension of one sample
    lod_level: int = 0
    device: str = "cpu"
    ragged: bool = False  # a list of samples, which differ in the dimensions that are None
    value: tuple[Any, ...] | None = None  # a small tensor's elements, flat; integers may be dimensions' names

    # Of handles. For a reader, `batch` is the first dimension of what it gives, or 0 if it is unbatched.
    fields: tuple[Field, ...] | None = None
    batch: Dim = None
    source: Any = dataclasses.field(default=None, compare=False, repr=False)  # for the operators that take it

    def __post_init__(self) -> None:
        if self.shape is not None:
            object.__setattr__(self, "shape", tuple(map(_plain, self.shape)))
        if self.dtype is not None:
            object.__setattr__(self, "dtype", np.dtype(self.dtype))
        if type(self.kind) is not Kind:
            object.__setattr__(self, "kind", Kind(self.kind))

    def but(self, **changes: Any) -> "Spec":
        spec = altered(self, **changes)
        if "shape" in changes or "dtype" in changes or "kind" in changes:
            spec.__post_init__()
        return spec

    @property
    def is_known(self) -> bool:
        """Whether shape rules can run on it: the kind is known, and for a tensor the dtype and rank too."""
        if self.kind is Kind.TENSOR:
            return self.shape is not None and self.dtype is not None
        return self.kind is not Kind.UNKNOWN

    @property
    def is_concrete(self) -> bool:
        """Whether running can add nothing to it."""
        if self.kind is Kind.TENSOR:
            return self.is_known and is_concrete(self.shape[:1] if self.ragged else self.shape)
        return self.kind in (Kind.BYTES, Kind.ARRAY, Kind.COUNTER, Kind.MUTEX)

    @property
    def is_small(self) -> bool:
        return self.has_at_most(SMALL)

    def has_at_most(self, elements: int) -> bool:
        size = product(self.shape) if self.kind is Kind.TENSOR and self.is_known else None
        return isinstance(size, int) and size <= elements and is_concrete(self.shape)

    @property
    def notes(self) -> list[str]:
        notes = [self.layout, "ragged" if self.ragged else "", f"lod_level={self.lod_level}" if self.lod_level else ""]
        return list(filter(None, notes))

    def __str__(self) -> str:
        if self.kind is not Kind.TENSOR:
            return f"{self.kind} of {', '.join(map(str, self.fields))}" if self.fields else str(self.kind)
        return " ".join([dtype_name(self.dtype), show(self.shape), *self.notes])


def may_be_float(spec: Spec) -> bool:
    """Whether it is a float tensor, or may turn out to be one."""
    return spec.kind in (Kind.TENSOR, Kind.UNKNOWN) and (spec.dtype is None or spec.dtype.kind == "f")


def _plain(dim: Any) -> Dim:
    if dim is None or isinstance(dim, str):
        return dim
    return None if dim < 0 else dim if is_symbolic(dim) else int(dim)


UNKNOWN = Spec(kind=Kind.UNKNOWN)
