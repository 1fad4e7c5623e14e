"""A segment as the rewrites see it: calls on values whose shapes are all known."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from blobflow.runtime.compile.graph import Node
from blobflow.runtime.compile.passes.placement import Placement
from blobflow.runtime.compile.tracing import trace
from blobflow.runtime.ir.formula import Term
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.memory.buffer_pool import BufferPool
from blobflow.runtime.op.base import Elementwise, Scoped
from blobflow.runtime.op.tuning import Kernel, MemoryFormat, Precision


@dataclass(eq=False)
class Call:
    """An operator as the net has it, or a `kernel` or a `function` that the rewrites have put in."""

    node: Node  # for errors and profiles, also of what stands in for it
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    device: str
    placement: Placement | None = None  # only of an operator
    step: Any = None  # of an operator that needs more than a plain Step
    kernel: Kernel | None = None  # its inputs are the kernel's, then what was prepared, then the residual
    prepared: bool = False
    residual: bool = False
    function: Callable[..., Sequence[Any]] | None = None
    crosses: bool = False  # the function copies between devices
    # With a key, it runs only when its inputs are other objects than at the last run of any call with that key.
    key: Hashable = None
    merged: tuple[Node, ...] = ()  # further operators that it computes

    @property
    def pure(self) -> bool:
        return self.placement is None or self.node.op.pure

    @property
    def allocates(self) -> bool:
        return self.kernel is not None or (self.placement is not None and self.node.op.allocates)

    @property
    def elementwise(self) -> bool:
        return self.placement is not None and isinstance(self.node.op, Elementwise) and self.node.op.pure

    @property
    def fixed(self) -> bool:
        """Whether it must be left as it is."""
        return self.step is not None or (self.placement is not None and isinstance(self.node.op, Scoped))


@dataclass
class Block:
    calls: list[Call]
    specs: dict[int, Spec | None]
    live_out: Collection[int]  # values that are kept, or read after the segment
    invariant: Collection[int]  # values that the net does not write, and so may be the same objects at the next run
    slots: int  # value numbers from here on are the segment's own
    precision: Precision
    hot: bool
    without: Collection[str]  # the rewrites that are switched off
    pools: Mapping[Hashable, BufferPool]  # the program's memory for kernels' outputs that no buffer plan holds
    forms: dict[int, MemoryFormat] = field(default_factory=dict)

    def new_value(self, spec: Spec | None) -> int:
        self.specs[self.slots] = spec
        self.slots += 1
        return self.slots - 1

    def spec(self, value: int) -> Spec:
        spec = self.specs[value]
        assert spec is not None
        return spec

    def is_dense(self, call: Call) -> bool:
        """Whether it has only tensors that a kernel can take."""
        specs = [self.specs[value] for value in (*call.inputs, *call.outputs)]
        return not call.fixed and all(
            s and s.kind is Kind.TENSOR and s.is_concrete and not (s.ragged or s.lod_level) and 0 not in s.shape
            for s in specs
        )

    def trace(self, call: Call, term_for: Callable[[int, tuple[int, ...]], Term]) -> Term:
        return trace(call.node.op, [(v, self.spec(v)) for v in call.inputs], self.spec(call.outputs[0]), term_for)

    def readers(self) -> dict[int, list[Call]]:
        readers: dict[int, list[Call]] = defaultdict(list)
        for call in self.calls:
            for value in call.inputs:
                readers[value].append(call)
        return readers

    def from_invariants(self) -> set[int]:
        """The values that follow from steady ones alone."""
        found: set[int] = set()
        for call in self.calls:
            found.update(value for value in call.inputs if value in self.invariant)
            if call.pure and not call.fixed and found.issuperset(call.inputs):
                found.update(call.outputs)
        return found
