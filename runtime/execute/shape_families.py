"""Compile once, bind often: a segment that is compiled over symbolic sizes serves a whole family of shapes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.compile.rewrites.choices import ChoiceChanged
from blobflow.runtime.execute.binding import Bindables
from blobflow.runtime.execute.capture import capture_runs
from blobflow.runtime.execute.steps import Runnable
from blobflow.runtime.ir.spec import Spec, altered
from blobflow.runtime.ir.symbolic import SizeScope, hint_of, is_symbolic
from blobflow.runtime.ir.templates import Template
from blobflow.runtime.ir.values import Array


class Binding(NamedTuple):
    """A family's steps for one shape."""

    steps: list[Runnable]
    captured: Callable[[], list[Runnable]]  # returns them grouped into CUDA graphs, for when the shape has recurred


def varying_axes(old: Spec | None, new: Spec | None) -> set[int]:
    if old is None or new is None or old.shape is None or new.shape is None or len(old.shape) != len(new.shape):
        return set()
    return {axis for axis, (a, b) in enumerate(zip(old.shape, new.shape, strict=True)) if a != b}


def with_symbols(scope: SizeScope, specs: Mapping[int, Any], varying: Mapping[int, set[int]]) -> dict[int, Spec]:
    """Returns the specs with a symbol on each varying axis. Equal sizes share one, and 0 and 1 stay numbers."""
    symbols: dict[int, Any] = {}

    def symbol(size: Any) -> Any:
        if size not in symbols:
            symbols[size] = scope.symbol(size) if isinstance(size, int) and size > 1 else size
        return symbols[size]

    return {
        value: spec.but(shape=[symbol(size) if i in varying[value] else size for i, size in enumerate(spec.shape)])
        for value, spec in specs.items()
        if spec and spec.shape and spec.value is None
    }


_apart_from_shape = attrgetter(*(field.name for field in fields(Spec) if field.compare and field.name != "shape"))


class ShapeFamily:
    """A rewritten block and its steps, for the symbolic `specs`. The other inputs have the signatures in `fixed`."""

    def __init__(
        self,
        scope: SizeScope,
        specs: Mapping[int, Spec],
        fixed: Mapping[int, Hashable],
        block: Block,
        lowered: Sequence[tuple[Call | None, Runnable]],
    ) -> None:
        self._fixed, self._block, self._calls = fixed, block, [call for call, _ in lowered]
        # Symbols are numbered in the order in which they first appear, as `with_symbols` made them.
        hints = [*{hint_of(size): None for spec in specs.values() for size in spec.shape if is_symbolic(size)}]
        self._patterns = {
            value: (
                _apart_from_shape(spec),
                [(hints.index(hint_of(n)), None) if is_symbolic(n) else (-1, n) for n in spec.shape],
            )
            for value, spec in specs.items()
        }
        self._bindables = Bindables([*block.refusals, *(step for _, step in lowered)])
        self._block_specs = Template(list(block.specs.items()) if block.uses_gpu else [])  # a capture needs them
        self._evaluate = scope.evaluator([*self._block_specs.sizes, *self._bindables.sizes])

    def bind(self, signatures: Mapping[int, Hashable], spec_of: Callable[[int], Spec | None]) -> Binding | None:
        """Returns the steps for these inputs, or None if they are not of the family."""
        if not self._fixed.items() <= signatures.items():
            return None
        symbols: dict[int, int] = {}
        for value, (shapeless, pattern) in self._patterns.items():
            spec: Any = spec_of(value)
            if spec is None or len(spec.shape or ()) != len(pattern) or _apart_from_shape(spec) != shapeless:
                return None
            for size, (symbol, number) in zip(spec.shape, pattern, strict=True):
                if size != (number if symbol < 0 else symbols.setdefault(symbol, size)):
                    return None
        if (values := self._evaluate(*symbols.values())) is None:
            return None
        try:
            steps = self._bindables.bound(values[len(self._block_specs.sizes) :])[len(self._block.refusals) :]
        except ChoiceChanged:
            return None
        return Binding(steps, partial(self._captured, steps, values))

    def _captured(self, steps: Sequence[Runnable], values: Array) -> list[Runnable]:
        block = altered(self._block, specs=dict(self._block_specs.filled(values.tolist())))
        return capture_runs(block, list(zip(self._calls, steps, strict=True)))
