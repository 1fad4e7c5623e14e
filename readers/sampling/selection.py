"""A reader's `indices` and `weights`: which records an epoch is made of."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from blobflow.proto.errors import DataError, counted
from blobflow.readers.stores.store import Ids
from blobflow.runtime.ir.values import Array
from blobflow.runtime.memory.coercion import as_array


@dataclass(frozen=True, eq=False)
class Selection:
    """An epoch has one row for each index. With weights, that many rows are sampled from them with replacement."""

    count: int
    indices: Ids | None
    cumulative: Array | None  # the weights' cumulative distribution, which ends at 1

    @classmethod
    def of(cls, records: int, indices: Any, weights: Any) -> Self:
        ids = None if indices is None else _indices(indices, records)
        count = records if ids is None else len(ids)
        return cls(count, ids, None if weights is None else _cumulative(weights, count, ids is not None))

    @property
    def scatters(self) -> bool:
        """Whether consecutive positions give distant records."""
        return True

    @property
    def is_fixed(self) -> bool:
        """Whether every epoch has the same records."""
        return self.cumulative is None

    @cached_property
    def fingerprint(self) -> str:
        parts = [
            b"-" if array is None else hashlib.sha256(array.data).digest() for array in (self.indices, self.cumulative)
        ]
        return hashlib.sha256(b"".join(parts)).hexdigest()[:32]

    @cached_property
    def _occurrences(self) -> Ids | None:
        """For each entry of `indices`, how many before it are the same. None if all differ."""
        if self.indices is None:
            return None
        order = np.argsort(self.indices, kind="stable")
        ranked, counts = self.indices[order], np.empty_like(order)
        counts[order] = np.arange(len(order)) - ranked.searchsorted(ranked)
        return counts if counts.any() else None

    def repeats(self, positions: Ids) -> Ids | None:
        """Numbers that tell apart the times that a record comes in one epoch. None if each comes once."""
        if self.cumulative is not None:
            return positions
        return None if self._occurrences is None else self._occurrences[positions]

    def records(self, positions: Ids, seed: int, epoch: int) -> Ids:
        if self.cumulative is not None:
            from blobflow.readers.sampling.order_kernels import uniform

            shares = np.empty(len(positions))
            uniform(positions, shares, seed, epoch)
            positions = self.cumulative.searchsorted(shares, "right")
        return positions if self.indices is None else self.indices[positions]


def _listed(given: Any, what: str, kinds: str) -> Array:
    array = np.arange(given.start, given.stop, given.step) if isinstance(given, range) else as_array(given)
    if array.ndim != 1 or array.size and array.dtype.kind not in kinds:
        raise DataError(f"{what}, not a {type(given).__name__} of {array.dtype} {array.shape}")
    return array


def _indices(given: Any, records: int) -> Ids:
    array = _listed(given, "indices must be a list of whole numbers, or a mask", "iub")
    if array.dtype == bool:
        if len(array) != records:
            raise DataError(f"indices is a mask of {len(array)}, but the data set has {counted(records, 'record')}")
        return np.flatnonzero(array)
    if (outside := array[(array < 0) | (array >= records)]).size:
        raise DataError(f"indices holds {outside[0]}, but the data set has {counted(records, 'record')}, from 0")
    return array.astype(np.int64)


def checked_weights(given: Any, count: int, what: str) -> Array:
    """Returns weights as floats, of which the largest is 1. There must be one for each `what`."""
    weights = _listed(given, "weights must be a list of numbers", "iubf").astype(np.float64)
    if len(weights) != count:
        raise DataError(f"weights needs one for each {what}, which is {count}, but has {len(weights)}")
    if (wrong := np.flatnonzero(~np.isfinite(weights) | (weights < 0))).size:
        raise DataError(f"weights must be finite and at least 0, but number {wrong[0]} is {weights[wrong[0]]}")
    if not weights.any():
        raise DataError("weights has none above 0, so there is nothing to draw")
    return weights / weights.max()  # type: ignore[no-any-return]


def _cumulative(given: Any, count: int, of_indices: bool) -> Array:
    cumulative = checked_weights(given, count, "entry of indices" if of_indices else "record").cumsum()
    return cumulative / cumulative[-1]  # type: ignore[no-any-return]


def permutation(count: int, seed: int, key: int, stream: int) -> Ids:
    """A random order of `count` things that, unlike NumPy's, is the same in every version. `stream` picks a seed."""
    from blobflow.readers.sampling.order_kernels import permute

    order = np.arange(count, dtype=np.int64)
    permute(order, np.empty_like(order), count, derived_seed(seed, stream), key)
    return order


def derived_seed(seed: int, stream: int) -> int:
    return (seed + (stream + 1) * 0xD1B54A32D192ED03) % (1 << 63)
