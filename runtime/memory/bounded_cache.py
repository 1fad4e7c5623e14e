"""A dict with a limit on its number of entries."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from blobflow.runtime.threads.forks import new_lock

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(OrderedDict[K, V]):
    """Evicts its oldest entry when full. Calling `move_to_end` on each hit makes it an LRU cache.

    Look-ups need no lock, but threads that change the cache must share one. If some entries satisfy `evict_first`,
    the oldest of those is evicted instead.
    """

    def __init__(self, limit: int, evict_first: Callable[[V], bool] = lambda _: True) -> None:
        super().__init__()
        self._limit, self._evict_first = limit, evict_first

    def put(self, key: K, value: V) -> None:
        if key not in self and len(self) >= self._limit:
            preferred = (old for old, held in self.items() if self._evict_first(held))
            del self[next(preferred, next(iter(self)))]
        self[key] = value


class Memo(Generic[K, V]):
    """Keeps the latest results of a slow function. Threads share it, and each result is computed once."""

    def __init__(self, limit: int) -> None:
        self._results, self._lock = BoundedCache[K, V](limit), new_lock()

    def get(self, key: K, compute: Callable[[], V]) -> V:
        if (found := self._results.get(key)) is None:
            with self._lock:
                if (found := self._results.get(key)) is None:
                    self._results.put(key, found := compute())
        return found
