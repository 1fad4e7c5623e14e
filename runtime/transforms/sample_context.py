"""The sample context, which gives a per-sample operator threads, memory, device copies and random numbers."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING
from blobflow.runtime.devices import CPU, Device, Gpu, device_of, move
from blobflow.runtime.devices.gpu import Stream
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array, Checked, Handle, Ragged
from blobflow.runtime.system.cgroups import cpu_quota
from blobflow.runtime.threads.pool import ThreadPool

PartFunction: TypeAlias = Callable[[Any], object]

_MOST_THREADS = 16  # beyond this, copying is bound by memory, not by cores
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def default_threads(processes: int = 1) -> int:
    """Each process's share of the cores that the affinity mask and a container's CPU quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(1, math.ceil(min(cores, cpu_quota())) // processes), _MOST_THREADS)


class BadRecord(Exception):
    """One row of a batch cannot be parsed or processed. Whoever catches it names the record, or skips it."""

    def __init__(self, row: int, error: Exception) -> None:
        super().__init__(row, error)
        self.row, self.error = row, error

    @property
    def reason(self) -> str:
        return self.error.message if isinstance(self.error, DataError) else f"{type(self.error).__name__}: {self.error}"


@dataclass(frozen=True)
class RngKey:
    """A counter-based RNG keyed by seed, epoch and record, so that batching and threads do not affect the numbers.

    A resumed run repeats them, so the formula must never change.
    """

    seed: int
    epoch: Any  # one number, or one for each row
    records: Any

    def __len__(self) -> int:
        return len(self.records)

    def bits(self, salt: int, count: int) -> Array:
        """`count` uint64 for each row. `salt` tells operators apart."""
        key = _mix(
            _mix(_operator_key(self.seed, salt) + np.asarray(self.epoch, np.uint64))
            + np.asarray(self.records, np.uint64)
        )
        return _mix(key[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)

    def uniform(self, salt: int, count: int) -> Array:
        """`count` numbers in [0, 1) for each row."""
        return (self.bits(salt, count) >> np.uint64(11)) * 2.0**-53


@functools.lru_cache(maxsize=1024)
def _operator_key(seed: int, salt: int) -> Array:
    return _mix(_mix(np.array([seed % (1 << 64)], np.uint64)) + np.uint64(salt))


def _mix(x: Array) -> Array:
    """A step of SplitMix64."""
    x = x + _GOLDEN
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    mixed: Array = x ^ x >> np.uint64(31)
    return mixed


class Deferred:
    """A batch that is described but not yet computed, so that the operators after it can do all in one pass."""

    device: Device

    def finish(self, context: "SampleContext") -> Checked:
        """Computes the batch, into memory that nothing else refers to."""
        raise NotImplementedError

    def scattered(self, context: "SampleContext") -> Checked:
        """Like `finish`, for a caller that takes samples by address, so that unchanged ones need not be copied."""
        return self.finish(context)


class SampleContext:
    """The context for one batch when the net itself runs the operator. Readers use a subclass."""

    bounds: Sequence[tuple[int, int]] = ()  # each batch's first row and the row after its last, if there are several

    def __init__(self, rng_key: RngKey) -> None:
        self.rng_key = rng_key

    def stream_on(self, gpu: Gpu) -> Stream:
        """The stream on which the operator must launch its kernels."""
        return gpu.compute_stream

    def each(self, job: PartFunction, parts: Sequence[Any]) -> None:
        """Calls `job` on each part, on several threads. If parts raise BadRecord, the lowest row's is raised."""
        failures = []

        def attempt(part: Any) -> None:
            try:
                job(part)
            except BadRecord as bad:
                failures.append(bad)

        if len(parts) == 1:
            job(parts[0])
        elif parts:
            self._share(attempt, list(parts))
        if failures:
            failures[:] = [min(failures, key=lambda bad: bad.row)]
            raise failures.pop()  # left in the list, it would be in a cycle with its own frames

    def _share(self, job: PartFunction, parts: list[Any]) -> None:
        pool = ThreadPool(default_threads(), "blobflow-samples")
        try:
            pool.share(job, parts, len(parts))
            pool.close()
        except BaseException:  # not `finally`, where an interrupt could stop the closing itself
            pool.close()
            raise

    def empty(self, device: Device, shape: tuple[int, ...], dtype: DType) -> Array:
        array: Array = device.xp.empty(shape, dtype)
        return array

    def on(self, device: Device, value: Checked) -> Checked:
        """Copies a value to a device. A Deferred that is already on that device stays deferred."""
        if isinstance(value, Deferred):
            return value if value.device is device else self.on(device, value.finish(self))
        if isinstance(value, Ragged):
            data = self.on(device, value.data)
            return value if data is value.data else value.holding(data)
        if isinstance(value, Handle) or value.dtype == STRING or device_of(value) is device:
            return value
        return self._copy(value, device)

    def _copy(self, array: Array, device: Device) -> Array:
        return device.upload(move(array, CPU))

    def finished(self, value: Checked) -> Checked:
        return value.finish(self) if isinstance(value, Deferred) else value


def runs(costs: Array, budget: float) -> list[range]:
    """Cuts rows into consecutive runs that each cost about `budget`."""
    starts = np.flatnonzero(np.diff((np.cumsum(costs) - costs) // budget, prepend=-1)).tolist()
    return list(map(range, starts, [*starts[1:], len(costs)]))
