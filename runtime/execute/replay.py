"""Steps on one GPU that are launched as one CUDA graph.

A graph works on fixed addresses. Values never change, so an input that stays the same object is read where it is.
Any other is copied in, and every result is copied out: no value that a run can see lies in the graph's memory.
"""

import math
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.devices import Gpu
from blobflow.runtime.devices.gpu import CapturedGraph
from blobflow.runtime.execute.lowering import Runnable
from blobflow.runtime.execute.steps import Env
from blobflow.runtime.ir.values import Array, Value
from blobflow.runtime.memory.blobs import freeze
from blobflow.runtime.op.context import Context
from blobflow.runtime.threads.forks import module_lock, new_lock

LEAST_KERNELS = 2
_BYTES_PER_KERNEL = 8 << 20  # copying these takes a GPU about as long as starting a kernel takes the host
_REPLAYS_THAT_PAY = 100  # for a capture
_SHARE_OF_MEMORY = 0.25  # for all of a GPU's graphs

Place: TypeAlias = tuple[int, int | None]  # a value, and the position in it if it is a kernel's prepared arrays
Copies: TypeAlias = list[tuple[Array, Array]]  # targets and sources, to be queued together
Sightings: TypeAlias = dict[Place, weakref.ref[Array]]

_recordings: "weakref.WeakSet[_Recording]" = weakref.WeakSet()
_budgeting = module_lock()


class Part(NamedTuple):
    call: Call
    step: Runnable


def _arrays(gpu: Gpu, env: Any, values: Collection[int]) -> Iterator[tuple[Place, Array]]:
    for value in values:
        held = env[value]
        for position, item in enumerate(held) if type(held) is tuple else [(None, held)]:
            if gpu.owns(item):
                yield (value, position), item


def sightings(gpu: Gpu, env: Env, values: Collection[int]) -> Sightings:
    return {place: weakref.ref(array) for place, array in _arrays(gpu, env, values)}


def capture(
    gpu: Gpu, parts: Sequence[Part], inputs: Mapping[int, Value], context: Context
) -> tuple[CapturedGraph, Mapping[int, Value]]:
    """The graph of the steps, and the values that they leave."""
    env: Any = defaultdict(lambda: None, inputs)

    def work() -> None:
        for part in parts:
            part.step.run(env, context)

    return gpu.capture(work), env


class _Buffer:
    """Copies to and from an array in its order in memory, so that channels-last values stay so."""

    def __init__(self, gpu: Gpu, array: Array) -> None:
        self._gpu, self.array = gpu, array
        self._axes = None if array.flags.c_contiguous else np.argsort(array.strides)[::-1].tolist()
        self._back = self._axes and np.argsort(self._axes).tolist()
        self._ordered = array.transpose(self._axes) if self._axes else array
        self._source: Callable[[], Array | None] = lambda: None

    def load(self, source: Array, copies: Copies) -> None:
        if source is not self._source():
            copies.append((self._ordered, source.transpose(self._axes) if self._axes else source))
            self._source = weakref.ref(source)

    def copy(self, copies: Copies) -> Array:
        copy: Array = self._gpu.xp.empty(self._ordered.shape, self._ordered.dtype)
        copies.append((copy, self._ordered))
        return copy.transpose(self._back) if self._back else copy


def _result(gpu: Gpu, held: Value) -> Callable[[Copies], Value]:
    """Gives a run its own copy of what the graph has left. What is on the host follows from shapes alone."""
    if type(held) is tuple:
        items = [_result(gpu, item) for item in held]
        return lambda copies: tuple(item(copies) for item in items)
    return _Buffer(gpu, held).copy if gpu.owns(held) else lambda copies: freeze(held)


class _Recording:
    """Made and replayed inside `computing`."""

    def __init__(self, replay: "Replay", moving: Collection[Place], env: Env, context: Context) -> None:
        self.gpu = gpu = replay.device
        self.owner, self.replays, self.last_used = weakref.ref(replay), 0, time.monotonic()
        self._fixed, self._moving = [], []
        inputs = {value: env[value] for value in replay.inputs}
        for (value, at), array in _arrays(gpu, env, replay.inputs):
            if (value, at) in moving:
                buffer = _Buffer(gpu, _Buffer(gpu, array).copy([]))  # each replay fills it
                self._moving.append((value, at, buffer))
                held = inputs[value]
                inputs[value] = buffer.array if at is None else (*held[:at], buffer.array, *held[at + 1 :])
            else:
                self._fixed.append((value, at, weakref.ref(array)))
        self._graph, left = capture(gpu, replay.parts, inputs, context)
        self._results = [(value, _result(gpu, left[value])) for value in replay.outputs]
        self.nbytes = self._graph.nbytes + sum(buffer.array.nbytes for *_, buffer in self._moving)

    def fits(self, env: Env) -> bool:
        return all((env[value] if at is None else env[value][at]) is seen() for value, at, seen in self._fixed)

    def replay(self, env: Env) -> None:
        copies: Copies = []
        for value, at, buffer in self._moving:
            buffer.load(env[value] if at is None else env[value][at], copies)
        self.gpu.copy_all(copies)
        self._graph.launch()
        copies = []
        results = [(value, result(copies)) for value, result in self._results]
        self.gpu.copy_all(copies)
        for value, held in results:
            env[value] = held
        self.replays += 1
        self.last_used = time.monotonic()


class Replay:
    """It first runs its steps one by one, and watches which inputs change.

    A graph is dropped when an input that it reads in place is replaced, or to make room for others. Unless it has
    paid for itself by then, the next watch is twice as long, so that captures stay rare whatever the caller does.
    """

    def __init__(self, block: Block, gpu: Gpu, parts: Sequence[Part], seen: Sightings) -> None:
        self.device, self.parts = gpu, parts
        self.frees = [value for part in parts for value in part.step.frees]
        made = {value for part in parts for value in part.call.outputs}
        self.inputs = {value for part in parts for value in part.call.inputs} - made
        self.outputs = made.difference(self.frees)
        self._used_up = self.inputs.intersection(self.frees)
        specs: list[Any] = [block.specs[value] for value in self.outputs]
        copied_out = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs if spec)
        kernels = sum(part.call.allocates for part in parts)
        self._affordable_bytes = max(1, kernels) * _BYTES_PER_KERNEL - copied_out
        self.is_worthwhile = kernels >= LEAST_KERNELS and self._affordable_bytes >= 0
        self.recording: _Recording | None = None
        self._seen, self._moving = seen, set[Place]()
        self._watch = self._runs_left = 1
        self._lock = new_lock()  # the copies in, the launch and the copies out are queued as one

    def run(self, env: Env, context: Context) -> None:
        with self._lock, self.device.computing():
            replayed = self._replayed(env, context)
        if replayed:
            for value in self._used_up:
                env[value] = None
        else:
            for part in self.parts:
                part.step.run(env, context)

    def drop(self) -> None:
        recording, self.recording = self.recording, None
        self._watch = 1 if recording and recording.replays >= _REPLAYS_THAT_PAY else 2 * self._watch
        # The first of these runs has nothing to compare with: a weight that was fed once more may well stay.
        self._seen, self._moving, self._runs_left = {}, set(), self._watch + 1

    def _replayed(self, env: Env, context: Context) -> bool:
        recording = self.recording
        if recording and not recording.fits(env):
            self.drop()
            recording = None
        if recording := recording or self._watched(env, context):
            try:
                recording.replay(env)
                return True
            except MemoryError:  # the steps need less, or else say where it ran out
                self.drop()
        return False

    def _watched(self, env: Env, context: Context) -> _Recording | None:
        earlier, self._seen = self._seen, sightings(self.device, env, self.inputs)
        self._moving.update(place for place, now in self._seen.items() if earlier.get(place, now)() is not now())
        self._runs_left -= 1
        if self._runs_left > 0:
            return None
        arrays = _arrays(self.device, env, self.inputs)
        if sum(array.nbytes for place, array in arrays if place in self._moving) <= self._affordable_bytes:
            try:
                recording = self.recording = _Recording(self, self._moving, env, context)
            except Exception:  # memory is short, or another thread has synchronised the whole device
                pass
            else:
                _make_room(recording)
                return recording
        self.drop()
        return None


def _make_room(newest: _Recording) -> None:
    def drop_oldest() -> None:
        room = _SHARE_OF_MEMORY * newest.gpu.memory_bytes - newest.nbytes
        for other in sorted(_recordings, key=lambda recording: -recording.last_used):
            if other.gpu is newest.gpu:
                room -= other.nbytes
                if room < 0 and (owner := other.owner()) and owner.recording is other:
                    owner.drop()

    with _budgeting:
        drop_oldest()
        _recordings.add(newest)
