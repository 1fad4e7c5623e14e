"""Puts numbers in the place of the symbolic sizes inside a structure, such as a spec or a kernel's arguments."""

import dataclasses
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Generic, TypeAlias, TypeVar

from blobflow.runtime.ir.spec import altered
from blobflow.runtime.ir.symbolic import hint_of, is_symbolic

T = TypeVar("T")
_Filler: TypeAlias = Callable[[Sequence[int]], Any]


class Template(Generic[T]):
    """A tree of tuples, lists and dataclasses, with the symbolic `sizes` that it holds.

    It is searched once, so that filling it in copies only the parts that hold a size.
    """

    def __init__(self, tree: T) -> None:
        self.sizes: list[Any] = []
        self._tree, self._fill = tree, self._filler(tree)

    def filled(self, values: Sequence[int]) -> T:
        """Returns the tree with these values for `sizes`."""
        return self._fill(values) if self._fill else self._tree

    def with_hints(self) -> T:
        return self.filled(list(map(hint_of, self.sizes)))

    def _filler(self, tree: Any) -> _Filler | None:
        """Returns a function that makes a concrete copy of the tree, or None if the tree is concrete."""
        if is_symbolic(tree):
            self.sizes.append(tree)
            return itemgetter(len(self.sizes) - 1)
        is_sequence = isinstance(tree, tuple | list)
        if is_sequence:
            parts: dict[Any, Any] = dict(enumerate(tree))
        elif dataclasses.is_dataclass(type(tree)):
            parts = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree) if field.compare}
        else:
            return None
        fillers = [(key, filler) for key, part in parts.items() if (filler := self._filler(part))]
        rebuild = getattr(tree, "_make", type(tree))  # a NamedTuple's own constructor takes no iterable

        def fill(values: Sequence[int]) -> Any:
            copy: Any = list(tree) if is_sequence else {}
            for key, filler in fillers:
                copy[key] = filler(values)
            return rebuild(copy) if is_sequence else altered(tree, **copy)

        return fill if fillers else None
