"""The base class of operators that take batches from a reader, and the work that the compiler hands to them.

The push-down pass describes the operators that a reader can compute as a `Pushdown`. The reading operator turns that
into a transform (`readers/transforms/transform.py`), which is opaque to the runtime.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from blobflow.runtime.devices import Device
from blobflow.runtime.gradient import stops
from blobflow.runtime.ir.dims import Dim
from blobflow.runtime.ir.formula import Instruction
from blobflow.runtime.ir.spec import DType, Spec
from blobflow.runtime.ir.values import Array, Value
from blobflow.runtime.op.base import Operator
from blobflow.runtime.op.context import Context
from blobflow.runtime.transforms.per_sample import PerSample

TransformT = TypeVar("TransformT")
# A batch's fields, and the transform's outputs, or None if the reader did not compute them for this batch.
ReadResult: TypeAlias = tuple[Sequence[Value], Sequence[Value] | None]


class Operand(NamedTuple):
    """A tensor that is the same for every record: `Pushdown.operands[position]`, reshaped to `shape`."""

    position: int
    shape: tuple[int, ...]


class FusionGroup(NamedTuple):
    """Elementwise operators on one field, which become a single kernel. `dtype` and `dims` are those of one record."""

    field: int
    dtype: DType
    dims: tuple[int, ...]
    steps: tuple[Instruction, ...]
    operands: tuple[Operand | Array, ...]
    outputs: tuple[int, ...]  # indices into `steps`
    keeps_input: bool  # the net needs the field itself too


class SampleCall(NamedTuple):
    """A per-sample operator that is placed on a device, with the values that it reads and writes."""

    op: PerSample
    inputs: tuple[int, ...]
    devices: tuple[Device | None, ...]  # where each input must be; None if it may be anywhere
    outputs: tuple[int, ...]


@dataclass
class Pushdown:
    """The operators after a read that depend only on its batch and on invariant values.

    A value is given by its SSA number in the graph, and a field by its position among the read's outputs.
    """

    operands: list[int] = field(default_factory=list)  # the invariant values that the operators read
    groups: list[FusionGroup] = field(default_factory=list)
    group_outputs: list[int] = field(default_factory=list)  # the live-out values of all groups, in order
    calls: list[SampleCall] = field(default_factory=list)  # in the net's order
    call_outputs: dict[int, Device] = field(default_factory=dict)  # the calls' live-out values, and where each goes
    call_bytes: int = 0  # the size of `call_outputs` for one record, counting an unknown dimension as 1
    field_values: dict[int, int] = field(default_factory=dict)  # the value of each field that a call reads
    field_types: dict[int, tuple[DType, int]] = field(default_factory=dict)  # its dtype, and the rank of one record
    consumed: frozenset[int] = frozenset()  # the fields that only the calls read

    @property
    def outputs(self) -> list[int]:
        """The values that the transform computes, in the order in which it returns them."""
        return [*self.group_outputs, *self.call_outputs]


class Reading(Generic[TransformT], Operator):
    """Takes batches from a reader, whose workers can also compute the operators that follow it."""

    pure = False
    contextual = True
    allocates = True
    takes_batches = True
    mixed = True
    gradient = stops

    def batch(self, source: Spec) -> Dim:
        """The first dimension of the outputs, or 0 if they hold a single unbatched record."""
        raise NotImplementedError

    def make_transform(self, pushdown: Pushdown, operands: Sequence[Value]) -> TransformT:
        """Builds what `take` passes to the reader. `operands` holds the current contents of `pushdown.operands`."""
        raise NotImplementedError

    def take(self, context: Context, source: Value, transform: TransformT | None) -> ReadResult:
        """Takes the next batch from `source`, and asks its workers to apply `transform` from now on."""
        raise NotImplementedError

    def run(self, context: Context, source: Value) -> tuple[Value, ...]:
        return tuple(self.take(context, source, None)[0])
