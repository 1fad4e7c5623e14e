"""What an operator with effects can reach during one run of a net."""

import threading
import zlib
from collections import Counter
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from weakref import WeakSet

import numpy as np

from blobflow.proto import NetDef
from blobflow.runtime.operator import Operator
from blobflow.runtime.values import Handle, Value

Blobs: TypeAlias = MutableMapping[str, Value]


@dataclass
class Shared:
    """The part of a workspace that outlives a run, besides its blobs."""

    executor: Callable[[NetDef], Any]
    seed: int = 0
    run_counts: Counter[str] = field(default_factory=Counter)
    handles: WeakSet[Handle] = field(default_factory=WeakSet)  # all that close() must close
    kept_handles: dict[tuple[str, str], Handle] = field(default_factory=dict)  # by operator type and blob
    lock: threading.Lock = field(default_factory=threading.Lock)


class Context:
    __slots__ = ("blobs", "shared", "taken", "undo")

    def __init__(self, shared: Shared, blobs: Blobs) -> None:
        self.shared = shared
        self.blobs = blobs  # as other threads see them: this run's writes arrive when it ends
        # Gives back the records that this run took, if it ends in a way that invites a retry.
        self.undo: list[Callable[[], Any]] = []
        self.taken: dict[object, Any] = {}  # the rows of each batch that this run has read, by its operator's key

    def settle(self) -> None:
        """Says that records taken so far have left the run, so that giving them back would repeat them."""
        self.undo.clear()

    def rows(self, op: Operator) -> Any:
        """The records behind the rows of an operator that `needs_rows`, or None."""
        return self.taken.get(op.site.rows_from)

    def run_net(self, net: NetDef, blobs: Blobs) -> None:
        outer, self.blobs = self.blobs, blobs
        try:
            self.shared.executor(net).run(self, outermost=False)
        finally:
            self.blobs = outer

    def count_run(self, op: Operator) -> int:
        """How often this operator has run before. Operators are told apart by their type and blobs."""
        name = _identity(op)
        with self.shared.lock:
            self.shared.run_counts[name] += 1
            return self.shared.run_counts[name] - 1

    def rng(self, op: Operator) -> np.random.Generator:
        """A host generator for this run of this operator, so that every device draws the same numbers."""
        seed = self.shared.seed if op.site.seed is None else op.site.seed
        return np.random.default_rng([seed, zlib.crc32(_identity(op).encode()), self.count_run(op)])


def _identity(op: Operator) -> str:
    return repr((type(op).__name__, op.site.inputs, op.site.outputs))
