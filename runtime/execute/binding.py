"""Binding: gives the steps that were compiled over symbolic sizes the values of those sizes."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from blobflow.runtime.ir.values import Array


@runtime_checkable
class Bindable(Protocol):
    """A step or a choice that needs the values of symbolic sizes. Other steps work on arrays of any shape."""

    def sizes(self) -> list[Any]: ...

    def bound(self, values: Array) -> Any:
        """Returns its form for these values of `sizes`. It may raise ChoiceChanged."""


class Bindables:
    """A list in which some items are Bindable, with the sizes of them all."""

    def __init__(self, items: Sequence[object]) -> None:
        self._items, self._shares = items, list[tuple[int, Bindable, slice]]()
        self.sizes: list[Any] = []
        for position, item in enumerate(items):
            if isinstance(item, Bindable) and (own := item.sizes()):
                self._shares.append((position, item, slice(len(self.sizes), len(self.sizes) + len(own))))
                self.sizes += own

    def bound(self, values: Array) -> list[Any]:
        items = list(self._items)
        for position, item, share in self._shares:
            items[position] = item.bound(values[share])
        return items
