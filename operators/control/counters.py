"""Counters and iteration numbers. They live on the host, and threads may share them."""

from functools import partial
from typing import Any, ClassVar

import numpy as np

from blobflow.operators.base import Caffe2Operator
from blobflow.proto.errors import DTypeError, NetError
from blobflow.runtime.devices import CPU, move
from blobflow.runtime.gradient import refuses, stops
from blobflow.runtime.ir.dims import conflict, product
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.ir.values import Array, Checked, Handle
from blobflow.runtime.memory.blobs import freeze, spec_of
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, INT64, Port, Scoped
from blobflow.runtime.op.context import Blobs, Context
from blobflow.runtime.op.registry import register
from blobflow.runtime.threads.forks import new_lock

COUNTER = Port("counter", kinds=(Kind.COUNTER,))
MUTEX = Port("mutex", kinds=(Kind.MUTEX,))


class Mutex(Handle):
    def __init__(self) -> None:
        super().__init__()
        self.lock = new_lock()

    @property
    def spec(self) -> Spec:
        return Spec(kind=Kind.MUTEX)

    @property
    def signature(self) -> Any:
        return type(self)


class Counter(Mutex):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    @property
    def spec(self) -> Spec:
        return Spec(kind=Kind.COUNTER)

    def add(self, step: int, context: Context) -> int:
        """Adds `step`, and returns the previous count. The change is undone if the net's run is rolled back."""
        with self.lock:
            before = self.count
            context.undo += (partial(self._take_back, before, before + step),)
            self.count = before + step
        return before

    def _take_back(self, before: int, after: int) -> None:
        with self.lock:
            if self.count == after:  # otherwise another thread has counted on from it
                self.count = before


class Counting(Caffe2Operator):
    inputs: ClassVar[tuple[Port, ...]] = (COUNTER,)
    pure = False
    host_only = True
    gradient = refuses("it works on a handle")

    def infer(self, *inputs: Spec) -> Spec:
        return (
            Spec((), kind=self.outputs[0].kinds[0]) if self.outputs[0].dtypes else Spec(kind=self.outputs[0].kinds[0])
        )


@register
class CreateMutex(Counting):
    """A lock, for AtomicIter."""

    inputs = ()
    outputs = (MUTEX,)

    def run(self) -> Mutex:
        return Mutex()


@register
class CreateCounter(Counting):
    """An int64 counter."""

    inputs = ()
    outputs = (COUNTER,)
    init_count: int = arg(default=0, ge=0, doc="The first count.")

    def run(self) -> Counter:
        return Counter(self.init_count)


@register
class CountUp(Counting):
    """Adds 1, and gives the count before."""

    outputs = (Port("previous", INT64),)
    contextual = True

    def run(self, context: Context, counter: Counter) -> Array:
        return np.array(counter.add(1, context), np.int64)


@register
class CountDown(Counting):
    """Subtracts 1, and gives whether the count was 0 or less before."""

    outputs = (Port("done", BOOL),)
    contextual = True

    def run(self, context: Context, counter: Counter) -> Array:
        return np.array(counter.add(-1, context) <= 0)


@register
class ResetCounter(Counting):
    """Sets the count, and gives the one before."""

    outputs = (Port("previous", INT64, optional=True),)
    init_count: int = arg(default=0, ge=0, doc="The new count.")

    def run(self, counter: Counter) -> Array:
        with counter.lock:
            previous, counter.count = counter.count, self.init_count
        return np.array(previous, np.int64)


@register
class CheckCounterDone(Counting):
    """Whether the count is 0 or less."""

    outputs = (Port("done", BOOL),)

    def run(self, counter: Counter) -> Array:
        return np.array(counter.count <= 0)


@register
class RetrieveCount(Counting):
    """The count."""

    outputs = (Port("count", INT64),)

    def run(self, counter: Counter) -> Array:
        return np.array(counter.count, np.int64)


def _check_iteration(spec: Spec) -> Spec:
    if spec.kind is Kind.UNKNOWN or not spec.is_known:
        return Spec((1,), np.int64)
    if spec.kind is not Kind.TENSOR or spec.dtype != np.int64 or conflict(product(spec.shape), 1):
        raise DTypeError(f"the iteration must be one int64, but is {spec}")
    return Spec(spec.shape, np.int64)


def _next_iteration(iteration: Checked) -> Array:
    return np.ones(1, np.int64) if iteration is None else np.asarray(move(iteration, CPU) + 1)


@register
class Iter(Caffe2Operator, Scoped):
    """Adds 1 to an iteration number. With no input, it counts in its output, which starts at 1 if it is missing."""

    inputs = (Port("iter", INT64, optional=True),)
    outputs = (Port("iter", INT64),)
    gradient = stops

    def infer(self, blobs: dict[str, Spec], given: Spec | None = None) -> None:
        name = self.site.outputs[0]
        blobs[name] = _check_iteration(given or blobs.get(name, Spec()))

    def run(self, context: Context, blobs: Blobs, given: Array | None = None) -> None:
        name = self.site.outputs[0]
        blobs[name] = _next_iteration(blobs.get(name) if given is None else given)


@register
class AtomicIter(Caffe2Operator):
    """Iter for nets that run side by side: no count is lost."""

    inputs = (MUTEX, Port("iter", INT64))
    outputs = (Port("iter", INT64),)
    pure = False
    contextual = True
    host_only = True
    publishes = True
    gradient = stops

    def check(self) -> None:
        if self.site.inputs[1] != self.site.outputs[0]:
            raise NetError("its output must be its second input")

    def infer(self, mutex: Spec, iteration: Spec) -> Spec:
        return _check_iteration(iteration)

    def run(self, context: Context, mutex: Mutex, iteration: Array) -> Array:
        name = self.site.outputs[0]
        with mutex.lock:
            # Another thread may have counted since this run began.
            if name not in self.site.fresh and context.blobs[name] is not iteration:
                latest: Checked = context.blobs[name]
                iteration = latest
                _check_iteration(spec_of(iteration))
            counted: Array = freeze(_next_iteration(iteration))
            context.blobs[name] = counted
        return counted
