"""What an operator with effects can reach during one run of a net."""

import hashlib
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias, final
from weakref import WeakSet

import numpy as np

from blobflow.proto import NetDef
from blobflow.proto.errors import DataError
from blobflow.proto.limits import MAX_ITERATIONS
from blobflow.runtime.ir.values import Checked, Handle, Value
from blobflow.runtime.op.base import Operator
from blobflow.runtime.threads.forks import new_lock
from blobflow.runtime.threads.interrupts import Undo
from blobflow.runtime.threads.waiting import check_cancelled


@final
class Discarded:
    """Stands in a blob that its last run did not keep, so that nobody is given an older value."""


Held: TypeAlias = Value | type[Discarded]
Blobs: TypeAlias = MutableMapping[str, Held]
Env: TypeAlias = list[Value | None]  # a run's environment, indexed by SSA value; None for a missing value


class Executor(Protocol):
    """What a Context needs of the executor of a net. `Interpreter` implements it."""

    stored_before: dict[object, int]

    @property
    def carries_state(self) -> bool: ...

    def run(self, context: "Context") -> object: ...

    def function(
        self, context: "Context", varying: Sequence[str], results: Sequence[str]
    ) -> Callable[[Sequence[Checked]], list[Checked]]: ...

    def commit(self, env: Env, found: Blobs, blobs: Blobs, instead: Blobs, part: slice, /) -> None: ...


# A run in progress: its executor, its values by SSA number, and the blobs that it overwrites as it found them.
# It is a plain tuple because every run makes one.
Frame: TypeAlias = tuple[Executor, Env, Blobs]


@dataclass
class Shared:
    """The part of a workspace that outlives a run, besides its blobs."""

    executor: Callable[[NetDef], Executor]
    compile_subnet: Callable[[Any, Collection[str]], Executor]  # from a Graph, and the blobs that it returns
    seed: int = 0
    run_counts: Counter[str] = field(default_factory=Counter)
    handles: WeakSet[Handle] = field(default_factory=WeakSet)  # all that close() must close
    kept_handles: dict[tuple[str, str], Handle] = field(default_factory=dict)  # by operator type and blob
    lock: "threading.RLock" = field(default_factory=new_lock)
    closed: bool = False

    def adopt(self, handle: Handle) -> None:
        with self.lock:
            self.handles.add(handle)
        if self.closed:  # by another thread, during the run that made it
            handle.close()


class StreamKey(NamedTuple):
    """What the random numbers of one run of a stream follow from, besides the workspace's or the operator's seed."""

    words: tuple[int, ...]  # the seed, shard and position of each reader
    run_counts: Counter[str] | None  # of this run alone; None if a queue, which has no position, is among the readers


class Context:
    __slots__ = ("blobs", "ended", "frame", "iterations", "settled", "shared", "stored", "stream_key", "taken", "undo")

    def __init__(self, shared: Shared, blobs: Blobs) -> None:
        self.shared = shared
        self.blobs = blobs  # as other threads see them: this run's writes arrive when it ends
        # Gives back the records that this run took, if it ends in a way that invites a retry.
        self.undo: Undo = []
        self.settled = False
        self.stored = 0  # how many of the executor's `stored` it has shared
        self.ended = False  # an operator has met the end of its data, and said so in an output instead of raising
        self.frame: Frame | None = None  # set by the executor while the net runs
        self.taken: dict[object, Any] = {}  # the rows of each batch that this run has read, by its operator's key
        self.stream_key: StreamKey | None = None
        self.iterations = [0]  # of the loops in this run, in a cell that the runs of its nested nets share

    def settle(self) -> None:
        """Says that records taken so far have left the run, so that giving them back would repeat them."""
        self.undo, self.settled = [], True

    @property
    def is_settled(self) -> bool:
        return self.settled and not self.undo

    def share(self, op: Operator, reached: Blobs, has_effects: bool) -> None:
        """Puts what this run has computed in the workspace now, for nested nets and other threads to see.

        Its records can still go back, unless the net has state or the nested ones have other effects than on blobs.
        """
        assert self.frame
        executor, env, found = self.frame
        start, self.stored = self.stored, executor.stored_before[op.site.key]
        executor.commit(env, found, self.blobs, reached, slice(start, self.stored))
        if has_effects or executor.carries_state:
            self.settle()

    def read_back(self, reached: Blobs, names: Iterable[str]) -> None:
        """Takes up what nested nets have left in the workspace."""
        assert self.frame
        _, _, found = self.frame
        for name in names:
            if not isinstance(value := self.blobs.get(name), type | None):  # neither missing nor discarded
                reached[name] = found[name] = value

    def rows(self, op: Operator) -> Any:
        """The records behind the rows of an operator that `needs_rows`, or None."""
        return self.taken.get(op.site.rows_from)

    def run_net(self, net: NetDef) -> None:
        """Runs a nested net on the workspace's blobs. It succeeds or fails as a run of its own."""
        self.shared.executor(net).run(self.nested(self.blobs))

    def nested(self, blobs: Blobs) -> "Context":
        """Returns the context for a run of a nested net on `blobs`."""
        nested = Context(self.shared, blobs)
        nested.taken, nested.stream_key, nested.iterations = self.taken, self.stream_key, self.iterations
        return nested

    def count_iteration(self, loop: Operator) -> None:
        """Raises if the run has been cancelled, or if it is a loaded model's and its loops have reached the limit."""
        check_cancelled()
        self.iterations[0] += 1
        if self.iterations[0] > MAX_ITERATIONS and loop.site.sandbox.sealed:
            raise DataError(
                f"the model's loops have not ended within the limit of {MAX_ITERATIONS:,} iterations in one run",
                "a Workspace runs its net without that limit: see Model.feed_into",
            )

    def count_run(self, op: Operator) -> int:
        """How often this operator has run before. Operators are told apart by their type and blobs."""
        name = _identity(op)
        with self.shared.lock:
            self.shared.run_counts[name] += 1
            return self.shared.run_counts[name] - 1

    def random_key(self, op: Operator, seed: int) -> tuple[int, int]:
        """The seed and the counter for this draw of this operator.

        In a stream they follow from the readers' positions, so a resumed stream repeats them and no two shards share
        them. Elsewhere the counter is the operator's run count, which a checkpoint holds.
        """
        if self.stream_key is None:
            return seed, self.count_run(op)
        words, counts = self.stream_key
        seed = int.from_bytes(hashlib.sha256(repr((int(seed), *words)).encode()).digest()[:8])
        if counts is None:
            return seed, self.count_run(op)
        counts[name := _identity(op)] += 1
        return seed, counts[name] - 1

    def rng(self, op: Operator) -> np.random.Generator:
        """A host generator for this run of this operator, so that every device draws the same numbers."""
        seed, counter = self.random_key(op, self.shared.seed if op.site.seed is None else op.site.seed)
        return np.random.default_rng([seed, zlib.crc32(_identity(op).encode()), counter])


def _identity(op: Operator) -> str:
    return repr((type(op).__name__, op.site.inputs, op.site.outputs))
