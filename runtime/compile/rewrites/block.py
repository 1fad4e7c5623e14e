"""The IR that the rewrites edit: one segment of a net, as a list of calls on SSA values whose shapes are known."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from blobflow.runtime.compile.graph import Node
from blobflow.runtime.compile.passes.placement import Placement
from blobflow.runtime.compile.rewrites.choices import Choice
from blobflow.runtime.compile.tracing import trace
from blobflow.runtime.ir.formula import Term
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.native.memory import Memory
from blobflow.runtime.op.base import Elementwise, Scoped
from blobflow.runtime.op.tuning import Kernel, MemoryFormat, Precision

T = TypeVar("T")


@dataclass(eq=False)
class Call:
    """One instruction of a block: an operator of the net, a tuned `kernel`, a helper `function`, or a `region`.

    Exactly one of `placement`, `kernel`, `function` and `region` is set.
    """

    node: Node  # the operator that errors and profiles name for this call
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    device: str
    placement: Placement | None = None  # set if the call runs the operator's plain kernel
    step: Any = None  # a ready-made step, for an operator that needs more than a plain Step
    # `inputs` are the kernel's own, then the prepared weights if `prepared`, then the residual if `residual`.
    kernel: Kernel | None = None
    prepared: bool = False
    residual: bool = False
    function: Callable[..., Sequence[Any]] | None = None
    region: Any = None  # of CPU operators, which run as one native launch
    is_copy: bool = False  # `function` copies a value between devices
    # The call's key in the weight cache. If it is set, the call runs only when its inputs are not the same objects as
    # at the last run of any call with that key.
    key: Hashable = None
    merged: tuple[Node, ...] = ()  # further operators that were fused into this call
    # Gives the kernel, the function or the operator, if that depends on symbolic sizes.
    choice: Choice[Any] | None = None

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
    def opaque(self) -> bool:
        """Whether the rewrites must leave the call as it is."""
        return self.step is not None or (self.placement is not None and isinstance(self.node.op, Scoped))


@dataclass
class Block:
    """The calls of one segment, with what the rewrites know about its values.

    A block is `hot` once its input shapes have recurred, so that compiling for them pays. `formats` holds the memory
    format of each value that a rewrite has given one; the others are plain.
    """

    calls: list[Call]
    specs: dict[int, Spec | None]
    live_out: Collection[int]  # values that are kept, or read after the segment
    invariant: Collection[int]  # values that the net never writes, which may be the same objects at the next run
    slots: int  # the number of SSA values, including those that rewrites have added
    precision: Precision
    hot: bool
    without: Collection[str]  # the rewrites that are switched off
    memory: Memory
    constants: Mapping[int, Any]  # the invariant values that are the same at every run
    weights: Collection[int]  # the invariant values that are not known to be fed anew for each run
    loose: Collection[int]  # live-out values that are only kept, so that their axes may lie in any order
    has_shortcut: bool  # the caller can skip the executor if the whole block is one native launch
    formats: dict[int, MemoryFormat] = field(default_factory=dict)
    may_improve: bool = False  # a rewrite has left something for when the block is hot
    is_symbolic: bool = False  # some sizes are
    refusals: list[Choice[Any]] = field(default_factory=list)  # choices that gave None, and must for other shapes too

    def choose(self, question: partial[T]) -> tuple[T, Choice[T] | None]:
        """Returns the answer, and the choice to make again for each shape if the question holds symbolic sizes."""
        if not self.is_symbolic:
            return question(), None
        choice = Choice(question)
        if choice.sizes() and choice.answer is None:
            self.refusals.append(choice)
        return choice.answer, choice if choice.sizes() else None

    @property
    def uses_gpu(self) -> bool:
        return any(call.device != "cpu" for call in self.calls)

    def new_value(self, spec: Spec | None) -> int:
        self.specs[self.slots] = spec
        self.slots += 1
        return self.slots - 1

    def spec(self, value: int) -> Spec:
        spec = self.specs[value]
        assert spec is not None
        return spec

    def is_dense(self, call: Call) -> bool:
        """Whether all the call's inputs and outputs are dense, non-empty tensors of known shape, as kernels need."""
        specs = [self.specs[value] for value in (*call.inputs, *call.outputs)]
        return not call.opaque and all(
            s and s.kind is Kind.TENSOR and s.is_concrete and not (s.ragged or s.lod_level) and 0 not in s.shape
            for s in specs
        )

    def trace(self, call: Call, term_for: Callable[[int, tuple[int, ...]], Term]) -> Term:
        return trace(call.node.op, [(v, self.spec(v)) for v in call.inputs], self.spec(call.outputs[0]), term_for)

    def consumers(self) -> dict[int, list[Call]]:
        consumers: dict[int, list[Call]] = defaultdict(list)
        for call in self.calls:
            for value in call.inputs:
                consumers[value].append(call)
        return consumers

    def escaping(self, group: Sequence[Call], consumers: Mapping[int, Sequence[Call]]) -> list[int]:
        """Returns the outputs of a group of calls that are live-out, or that other calls read."""
        inside, made = set(group), (value for call in group for value in call.outputs)
        return [value for value in made if value in self.live_out or not inside.issuperset(consumers.get(value, ()))]

    def from_invariants(self) -> set[int]:
        """Returns the invariant values that the block reads, and those that it computes from them alone."""
        found: set[int] = set()
        for call in self.calls:
            found.update(value for value in call.inputs if value in self.invariant)
            if call.pure and not call.opaque and found.issuperset(call.inputs):
                found.update(call.outputs)
        return found
