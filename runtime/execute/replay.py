"""Captures steps on one GPU as a CUDA graph, and replays it.

A CUDA graph works on fixed addresses. Values are immutable, so an input that stays the same object from run to run is
read in place. Any other input is copied in, and every result is copied out, so no value that a run can see lies in the
graph's memory.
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
from blobflow.runtime.execute.steps import Env, Runnable
from blobflow.runtime.ir.values import Array, Checked, Value
from blobflow.runtime.memory.blobs import freeze
from blobflow.runtime.op.context import Context
from blobflow.runtime.threads.forks import module_lock, new_lock

LEAST_KERNELS = 2
_BYTES_PER_KERNEL = 8 << 20  # a GPU copies this much in about the time that the host launches a kernel
_REPLAYS_THAT_PAY = 100  # after this many replays, a capture has paid for itself
_SHARE_OF_MEMORY = 0.25  # of a GPU's memory, for all its CUDA graphs together

Place: TypeAlias = tuple[int, int | None]  # an SSA value, and an index if it is a tuple of prepared weights
Copies: TypeAlias = list[tuple[Array, Array]]  # targets and sources, to be queued together
InputRefs: TypeAlias = dict[Place, weakref.ref[Array]]

_recordings: "weakref.WeakSet[_Recording]" = weakref.WeakSet()
_budgeting = module_lock()


class GpuStep(NamedTuple):
    call: Call
    step: Runnable


def _arrays(gpu: Gpu, env: Any, values: Collection[int]) -> Iterator[tuple[Place, Array]]:
    for value in values:
        held = env[value]
        for position, item in enumerate(held) if type(held) is tuple else [(None, held)]:
            if gpu.owns(item):
                yield (value, position), item


def input_refs(gpu: Gpu, env: Env, values: Collection[int]) -> InputRefs:
    """Returns weak references to the GPU arrays in `values`, to tell later whether they have been replaced."""
    return {place: weakref.ref(array) for place, array in _arrays(gpu, env, values)}


def capture(
    gpu: Gpu, parts: Sequence[GpuStep], inputs: Mapping[int, Value], context: Context
) -> tuple[CapturedGraph, Mapping[int, Value]]:
    """Captures the steps. Returns the CUDA graph, and the values that the steps leave in its memory."""
    env: Any = defaultdict(lambda: None, inputs)

    def work() -> None:
        for part in parts:
            part.step.run(env, context)

    return gpu.capture(work), env


class _Buffer:
    """An array in a CUDA graph's memory. Copies to and from it keep its axis order, such as channels-last."""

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


def _result(gpu: Gpu, held: Checked) -> Callable[[Copies], Checked]:
    """Returns a function that copies a result out of the graph's memory. Host results are constant, and shared."""
    if type(held) is tuple:
        items = [_result(gpu, item) for item in held]
        return lambda copies: tuple(item(copies) for item in items)
    return _Buffer(gpu, held).copy if gpu.owns(held) else lambda copies: freeze(held)


class _Recording:
    """One captured CUDA graph, with its input and output buffers. Create and replay it inside `gpu.computing()`."""

    def __init__(self, replay: "Replay", changing: Collection[Place], env: list[Checked], context: Context) -> None:
        self.gpu = gpu = replay.device
        self.owner, self.replays, self.last_used = weakref.ref(replay), 0, time.monotonic()
        self._fixed, self._changing = [], []
        inputs = {value: env[value] for value in replay.inputs}
        for (value, at), array in _arrays(gpu, env, replay.inputs):
            if (value, at) in changing:
                buffer = _Buffer(gpu, _Buffer(gpu, array).copy([]))  # each replay fills it
                self._changing.append((value, at, buffer))
                held = inputs[value]
                inputs[value] = buffer.array if at is None else (*held[:at], buffer.array, *held[at + 1 :])
            else:
                self._fixed.append((value, at, weakref.ref(array)))
        self._graph, left = capture(gpu, replay.parts, inputs, context)
        self._results = [(value, _result(gpu, left[value])) for value in replay.outputs]
        self.nbytes = self._graph.nbytes + sum(buffer.array.nbytes for *_, buffer in self._changing)

    def fits(self, env: list[Checked]) -> bool:
        """Whether each input that the graph reads in place is still the array that it was captured with."""
        return all((env[value] if at is None else env[value][at]) is seen() for value, at, seen in self._fixed)

    def replay(self, env: list[Checked]) -> None:
        copies: Copies = []
        for value, at, buffer in self._changing:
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
    """Runs steps one by one while it watches which inputs change, and then captures them and replays the graph.

    The graph is dropped when an input that it reads in place is replaced, or to make room for other graphs. Unless it
    has paid for itself by then, the next watch lasts twice as many runs, so that captures stay rare whatever the
    caller does.
    """

    def __init__(self, block: Block, gpu: Gpu, parts: Sequence[GpuStep], seen: InputRefs) -> None:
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
        self._seen, self._changing = seen, set[Place]()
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
        # One extra run, since the first has nothing to compare with: a weight that was fed once more may stay fixed
        # from now on.
        self._seen, self._changing, self._runs_left = {}, set(), self._watch + 1

    def _replayed(self, env: Env, context: Context) -> bool:
        recording = self.recording
        if recording and not recording.fits(env):
            self.drop()
            recording = None
        if recording := recording or self._watched(env, context):
            try:
                recording.replay(env)
                return True
            except MemoryError:  # the separate steps need less memory, or else report which one ran out
                self.drop()
        return False

    def _watched(self, env: Env, context: Context) -> _Recording | None:
        """Notes which inputs have changed since the last run. Returns a new recording once the watch is over."""
        earlier, self._seen = self._seen, input_refs(self.device, env, self.inputs)
        self._changing.update(place for place, now in self._seen.items() if earlier.get(place, now)() is not now())
        self._runs_left -= 1
        if self._runs_left > 0:
            return None
        arrays = _arrays(self.device, env, self.inputs)
        if sum(array.nbytes for place, array in arrays if place in self._changing) <= self._affordable_bytes:
            try:
                recording = self.recording = _Recording(self, self._changing, env, context)
            except Exception:  # memory is short, or another thread has synchronised the whole device
                pass
            else:
                _make_room(recording)
                return recording
        self.drop()
        return None


def _make_room(newest: _Recording) -> None:
    """Registers `newest`, and drops the least recently used graphs on its GPU that exceed the memory budget."""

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
