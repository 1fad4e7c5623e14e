"""`bf.mix`: several data sets as one source, in given shares."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from blobflow.proto.errors import NetError
from blobflow.readers.database import Database
from blobflow.readers.formats.location import InMemory
from blobflow.readers.formats.mixture.sources import MixedFormat, Mixture, Source
from blobflow.readers.formats.objects.iterables import is_iterable_source
from blobflow.readers.sampling.selection import checked_weights
from blobflow.readers.stores.store import Store
from blobflow.runtime.ir.values import Array
from blobflow.runtime.system.sandbox import PathSandbox


@dataclass(frozen=True, eq=False)
class Mix:
    """What `bf.mix` returns. Its sources are opened by `bf.stream`."""

    sources: tuple[Any, ...]
    weights: Array | None

    def data_sets(self) -> Iterator[Any]:
        """Yields the sources, with those of an inner mix in its place."""
        for source in self.sources:
            yield from source.data_sets() if isinstance(source, Mix) else [source]

    def shares(self, lengths: Iterator[int]) -> tuple[Array, int]:
        """Takes the length of each of `data_sets`. Returns each one's share of an epoch, and their total length."""
        inner = [s.shares(lengths) if isinstance(s, Mix) else (np.ones(1), next(lengths)) for s in self.sources]
        counts = np.array([count for _, count in inner])
        weights = counts if self.weights is None else self.weights
        parts = [shares * (weight / weights.sum()) for (shares, _), weight in zip(inner, weights, strict=True)]
        return np.concatenate(parts), int(counts.sum())


def mix(sources: Sequence[Any], weights: Any = None) -> Mix:
    """Combines data sets into one source for `bf.stream`, which takes records from each in a given share.

    An epoch has as many records as all the sources together. No record of a source comes again before all of that
    source have come, and the next epoch goes on where this one has left each source.

    Parameters
    ----------
    sources : list
        Data sets with a length, as `bf.stream` takes them, in any formats. They need the same fields, or those that
        the stream's `fields=` picks. A source may be another mix.
    weights : list of float, optional
        Each source's share of the records. They need not add up to 1. By default they are the sources' lengths, so
        that every record comes once.

    Returns
    -------
    Mix
        A source for `bf.stream`.

    Examples
    --------
    >>> large, small = {"x": np.arange(6)}, {"x": np.array([100, 101])}
    >>> with bf.stream(bf.mix([large, small], weights=[1, 1])) as batches:
    ...     for epoch in range(2):
    ...         print([batch["x"].tolist() for batch in batches])
    [[0, 100, 1, 101, 2, 100, 3, 101]]
    [[4, 100, 5, 101, 0, 100, 1, 101]]
    """
    if not isinstance(sources, list | tuple) or not sources:
        given = "an empty one" if isinstance(sources, list | tuple) else f"a {type(sources).__name__}"
        raise NetError(f"mix() needs a list of sources, not {given}", "write bf.mix([a, b], weights=[3, 1])")
    for number, source in enumerate(sources):
        if isinstance(source, Iterator) or is_iterable_source(source):
            raise NetError(
                f"source {number} of the mix is a {type(source).__name__}, whose records have no numbers",
                "give a path or a data set with a length. bf.write_db stores a generator's records",
            )
    return Mix(tuple(sources), None if weights is None else checked_weights(weights, len(sources), "source"))


class MixedDatabase(Database):
    """The handle for a mix. `open_source` opens one of its data sets."""

    def __init__(self, mix: Mix, sandbox: PathSandbox, open_source: Callable[[Any], Source]) -> None:
        sources = list(map(open_source, mix.data_sets()))
        self.format = format = MixedFormat(sources)
        shares, _ = mix.shares(len(source.store) for source in sources)
        mixture = Mixture([source.store for source in sources], shares, format.classes)
        super().__init__(InMemory(sandbox, mixture.name, store=mixture), 1, 0, None)

    def _open_whole(self) -> Store:
        self._head, self._is_whole = self.location.open(), True
        return self._head
