"""The order of records that come one after another, in unknown number: a chain of generators.

    records -> shuffle buffer -> batches, by length if asked -> rounds of one batch for each shard

Every shard runs the whole chain and keeps its own batch of each round. The batches do not depend on the number of
shards, so a position is a count of rounds. Saved reader states rely on this exact order, so it must never change.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from blobflow.readers.sampling.buckets import Lengths, spans_of, split_into
from blobflow.readers.sampling.selection import derived_seed, permutation

R = TypeVar("R")  # a record

_DRAWS = 1024  # random numbers that are made at a time


def in_lists(items: Iterator[R], size: int) -> Iterator[list[R]]:
    while taken := list(itertools.islice(items, size)):
        yield taken


def shuffled(records: Iterator[R], buffer_size: int, seed: int, epoch: int) -> Iterator[R]:
    """Each record takes the place of a random one in the buffer, which is yielded."""
    buffer = list(itertools.islice(records, buffer_size))
    for record, place in zip(records, _places(buffer_size, seed, epoch), strict=False):
        record, buffer[place] = buffer[place], record
        yield record
    yield from map(buffer.__getitem__, permutation(len(buffer), seed, epoch, 0).tolist())


def _places(count: int, seed: int, epoch: int) -> Iterator[int]:
    from blobflow.readers.sampling.order_kernels import uniform

    shares = np.empty(_DRAWS)
    for first in itertools.count(0, _DRAWS):
        uniform(np.arange(first, first + _DRAWS), shares, derived_seed(seed, 1), epoch)
        yield from (shares * count).astype(np.int64).tolist()


def by_length(
    pools: Iterable[list[R]], lengths_of: Callable[[list[R]], Lengths], most: int, key: tuple[int, int] | None
) -> Iterator[list[R]]:
    """Sorts each pool and cuts it into batches of at most `most` records. `key` is the seed and epoch of a shuffle."""
    for number, pool in enumerate(pools):
        lengths = lengths_of(pool)
        ranked = list(map(pool.__getitem__, np.argsort(lengths.classes, kind="stable").tolist()))
        spans = spans_of(lengths.batch_sizes(lengths.classes, most))
        for first, stop in (spans[permutation(len(spans), *key, 2 + number)] if key else spans).tolist():
            yield ranked[first:stop]


def rounds(batches: Iterator[list[R]], shards: int, halves: bool) -> Iterator[list[list[R]]]:
    """Yields a batch for each shard. The last round may have fewer, unless batches are halved to fill it.

    Those come from the last two rounds, so with `halves` a round waits until the next is complete.
    """
    if not halves or shards == 1:
        yield from in_lists(batches, shards)
        return
    held: list[list[R]] = []
    for following in in_lists(batches, shards):
        if len(following) < shards:
            records = [record for batch in (*held, *following) for record in batch]
            spans = split_into(spans_of(list(map(len, (*held, *following)))), len(held) + shards)
            yield from in_lists((records[first:stop] for first, stop in spans.tolist()), shards)
            return
        if held:
            yield held
        held = following
    if held:
        yield held
