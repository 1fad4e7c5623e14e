"""A program's cached results of work on weights, such as packing."""

import itertools
import operator
from collections.abc import Hashable, MutableMapping, Sequence
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

from blobflow.runtime.ir.values import Checked

Entry: TypeAlias = tuple[Sequence[Checked], Sequence[Checked]]  # inputs, and the outputs for them

_numbers = itertools.count()


class WeakKey:
    """A key whose entry is dropped once nothing else refers to the key."""

    def __init__(self) -> None:
        self.number = next(_numbers)  # stands for it in the descriptions of other keys


class WeightCache:
    """Keeps results while their inputs are the same objects, which suffices because values are immutable.

    All segments share it, so that feeding a new weight releases everything computed from the old one.
    """

    def __init__(self) -> None:
        self._by_key: dict[Hashable, Entry] = {}
        self._by_weak_key: WeakKeyDictionary[WeakKey, Entry] = WeakKeyDictionary()
        self._weak_keys: WeakValueDictionary[Hashable, WeakKey] = WeakValueDictionary()
        self.by_step: WeakKeyDictionary[object, Entry] = WeakKeyDictionary()  # all that one step needs, at one look

    def weak_key(self, description: Hashable) -> WeakKey:
        """Returns the key for work that may be needed for only one shape, and so must go with that shape's steps."""
        return self._weak_keys.setdefault(description, WeakKey())

    def get(self, key: Hashable, inputs: Sequence[Checked]) -> Sequence[Checked] | None:
        last = self._entries(key).get(key)
        if last is None or (len(inputs) == len(last[0]) and all(map(operator.is_, inputs, last[0]))):
            return last and last[1]
        self._entries(key).pop(key, None)
        self.by_step.clear()
        return None

    def put(self, key: Hashable, inputs: Sequence[Checked], outputs: Sequence[Checked]) -> None:
        self._entries(key)[key] = inputs, outputs

    def _entries(self, key: Hashable) -> MutableMapping[Any, Entry]:
        return self._by_weak_key if type(key) is WeakKey else self._by_key
