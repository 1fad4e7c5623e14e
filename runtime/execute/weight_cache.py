"""A program's cached results of work on weights, such as packing."""

import operator
from collections.abc import Hashable, Sequence
from typing import TypeAlias
from weakref import WeakKeyDictionary

from blobflow.runtime.ir.values import Value

Entry: TypeAlias = tuple[Sequence[Value], Sequence[Value]]  # inputs, and the outputs for them


class WeightCache:
    """Values are immutable, so it compares inputs by identity.

    All segments share it, so that feeding a new weight releases everything computed from the old one.
    """

    def __init__(self) -> None:
        self._by_key: dict[Hashable, Entry] = {}
        self.by_step: WeakKeyDictionary[object, Entry] = WeakKeyDictionary()  # all that one step needs, at one look
        self.numbers: dict[Hashable, int] = {}  # short keys for long descriptions

    def get(self, key: Hashable, inputs: Sequence[Value]) -> Sequence[Value] | None:
        last = self._by_key.get(key)
        if last is None or (len(inputs) == len(last[0]) and all(map(operator.is_, inputs, last[0]))):
            return last and last[1]
        self._by_key.pop(key, None)
        self.by_step.clear()
        return None

    def put(self, key: Hashable, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self._by_key[key] = inputs, outputs
