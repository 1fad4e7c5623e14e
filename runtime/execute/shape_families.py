"""Compile once, bind often: a segment that is compiled over symbolic sizes serves a whole family of shapes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from blobflow.runtime.execute.steps import Runnable
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.symbolic import SizeScope, hint_of, is_symbolic
from blobflow.runtime.ir.values import Array


@runtime_checkable
class Bindable(Protocol):
    """A step that needs the values of symbolic sizes. Other steps work on arrays of any shape."""

    def sizes(self) -> list[Any]: ...

    def bound(self, values: Array) -> Runnable: ...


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


class ShapeFamily:
    """Steps that were compiled for the symbolic `specs`, where the other inputs have the signatures in `fixed`."""

    def __init__(
        self, scope: SizeScope, specs: Mapping[int, Spec], fixed: Mapping[int, Hashable], steps: Sequence[Runnable]
    ) -> None:
        self._fixed, self._steps = fixed, steps
        # Symbols are numbered in the order in which they first appear, as `with_symbols` made them.
        hints = [*{hint_of(size): None for spec in specs.values() for size in spec.shape if is_symbolic(size)}]
        self._patterns = {
            value: (
                spec.but(shape=()),
                [(hints.index(hint_of(n)), None) if is_symbolic(n) else (-1, n) for n in spec.shape],
            )
            for value, spec in specs.items()
        }
        sizes = [step.sizes() if isinstance(step, Bindable) else None for step in steps]
        self._counts = [None if own is None else len(own) for own in sizes]
        self._evaluate = scope.evaluator(size for own in sizes for size in own or ())

    def bind(self, signatures: Mapping[int, Hashable], spec_of: Callable[[int], Spec | None]) -> list[Runnable] | None:
        """Returns the steps for these inputs, or None if they are not of the family."""
        if not self._fixed.items() <= signatures.items():
            return None
        symbols: dict[int, int] = {}
        for value, (shapeless, pattern) in self._patterns.items():
            spec: Any = spec_of(value)
            if spec is None or len(spec.shape or ()) != len(pattern) or spec.but(shape=()) != shapeless:
                return None
            for size, (symbol, number) in zip(spec.shape, pattern, strict=True):
                if size != (number if symbol < 0 else symbols.setdefault(symbol, size)):
                    return None
        if (values := self._evaluate(*symbols.values())) is None:
            return None
        steps, start = list[Any](self._steps), 0
        for i, count in enumerate(self._counts):
            if count is not None:
                steps[i], start = steps[i].bound(values[start : start + count]), start + count
        return steps
