"""A rewritten segment as steps."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.devices import CPU, Device, get_device
from blobflow.runtime.execute.steps import Env, Step, explained
from blobflow.runtime.ir.values import Array, Value
from blobflow.runtime.memory.blobs import freeze
from blobflow.runtime.op.context import Context
from blobflow.runtime.op.tuning import PLAIN, MemoryFormat, in_net_order, memory_shape

Remembered: TypeAlias = tuple[Sequence[Value], Sequence[Value]]  # inputs, and the outputs for them


class Folded:
    """A program's results of the work on weights. Kept in one place, so that new weights release all that is old."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, Remembered] = {}
        self.by_segment: WeakKeyDictionary[FoldedSteps, Remembered] = WeakKeyDictionary()


class Runnable(Protocol):
    label: str  # for profiles
    device: Device
    frees: Sequence[int]

    def run(self, env: Env, context: Context) -> None: ...


def lower(graph: Graph, block: Block, folded: Folded) -> list[tuple[Call | None, Runnable]]:
    """Each step with its call. The first may stand for all the calls that were folded."""
    steps: list[tuple[Call | None, Runnable]] = [(c, _step(graph, block, c)) for c in block.calls if c.key is None]
    seen: set[int] = set()
    for call, step in reversed(steps):
        assert call is not None
        values = dict.fromkeys((*call.inputs, *call.outputs))
        step.frees = [value for value in values if value not in seen and value not in block.live_out]
        seen.update(values)
    if keyed := [(call, _step(graph, block, call)) for call in block.calls if call.key is not None]:
        wanted = [value for call, _ in keyed for value in call.outputs if value in seen or value in block.live_out]
        steps.insert(0, (None, FoldedSteps(keyed, wanted, folded)))
    return steps


def _step(graph: Graph, block: Block, call: Call) -> Runnable:
    if call.step is not None:
        return call.step  # type: ignore[no-any-return]
    if call.placement is None:
        return KernelStep(graph, block, call) if call.kernel else FunctionStep(graph, call)
    node = call.node if call.inputs == call.node.inputs else replace(call.node, inputs=call.inputs)
    return Step(graph, node, [block.specs[value] for value in call.inputs], call.placement, call.node)


class FunctionStep:
    def __init__(self, graph: Graph, call: Call) -> None:
        self._graph, self._call, self.device = graph, call, get_device(call.device)
        self.frees: Sequence[int] = ()
        self.label = f"{call.node.index} {'+'.join(dict.fromkeys(node.type for node in (call.node, *call.merged)))}"
        self.label += " (copy)" if call.crosses else ""

    def run(self, env: Env, context: Context) -> None:
        try:
            if self.device is CPU:
                self._compute(env)
            else:
                with self.device.computing():
                    self._compute(env)
        except Exception as error:
            raise explained(error, self._graph, self._call.node, (), self.device) from error.__cause__
        for value in self.frees:
            env[value] = None

    def _compute(self, env: Env) -> None:
        call: Any = self._call
        for value, result in zip(call.outputs, call.function(*[env[value] for value in call.inputs]), strict=True):
            env[value] = result


class KernelStep(FunctionStep):
    """An output is written where the buffer plan has put it in the environment, or else in a new array."""

    def __init__(self, graph: Graph, block: Block, call: Call) -> None:
        super().__init__(graph, call)
        assert call.kernel is not None
        self._kernel = kernel = call.kernel
        inputs = list(call.inputs)
        self._residual = _reader(block, inputs.pop(), kernel.takes) if call.residual else None
        self._prepared = inputs.pop() if call.prepared else None
        positions = [i for i in range(len(inputs) + len(kernel.weights)) if i not in kernel.weights]
        self._inputs = [
            _reader(block, value, kernel.takes if kernel.formed is None or i in kernel.formed else PLAIN)
            for i, value in zip(positions, inputs, strict=True)
        ]
        self._outputs = [
            _writer(block, value, block.pools[call.node.index, i].take if self.device is CPU else self.device.xp.empty)
            for i, value in enumerate(call.outputs)
        ]

    def _compute(self, env: Env) -> None:
        outputs = [place(env) for place in self._outputs]
        try:
            self._kernel.run(
                [read(env) for read in self._inputs],
                () if self._prepared is None else env[self._prepared],
                self._residual and self._residual(env),
                outputs,
            )
        except BaseException:
            for value in self._call.outputs:  # or a failed run would store what was never written
                env[value] = None
            raise


def _memory_axes(block: Block, value: int, form: MemoryFormat) -> tuple[int, ...] | None:
    rank = len(block.spec(value).shape)
    return memory_shape(range(rank), form) if form.channels_last and rank > 2 else None


def _reader(block: Block, value: int, form: MemoryFormat) -> Callable[[Env], Array]:
    axes, half = _memory_axes(block, value, form), form.half

    def read(env: Env) -> Array:
        array: Array = env[value].transpose(axes) if axes else env[value]
        if half and array.dtype != np.float16:
            return array.astype(np.float16, order="C")
        return array if array.flags.c_contiguous else array.copy(order="C")

    return read


def _writer(block: Block, value: int, empty: Callable[..., Array]) -> Callable[[Env], Array]:
    spec, form = block.spec(value), block.forms[value]
    axes, shape = _memory_axes(block, value, form), memory_shape(spec.shape, form)

    def place(env: Env) -> Array:
        array: Array | None = env[value]
        if array is not None:
            return array.transpose(axes) if axes else array
        new: Array = empty(shape, spec.dtype)
        env[value] = in_net_order(new, form)
        return new

    return place


class FoldedSteps:
    """The work on weights. Values never change, so an input that is the same object is the same input."""

    label = "weights"
    device: Device = CPU
    frees: Sequence[int] = ()

    def __init__(self, steps: Sequence[tuple[Call, Runnable]], wanted: Sequence[int], folded: Folded) -> None:
        self._steps, self._wanted, self._folded = steps, wanted, folded
        made = {value for call, _ in steps for value in call.outputs}
        self._sources = list({value: None for call, _ in steps for value in call.inputs if value not in made})

    def run(self, env: Env, context: Context) -> None:
        sources, folded = [env[value] for value in self._sources], self._folded.by_segment
        last = folded.get(self)
        if last is None or not all(map(operator.is_, sources, last[0])):
            self._refresh(env, context)
            last = folded[self] = sources, [env[value] for value in self._wanted]
        for value, result in zip(self._wanted, last[1], strict=True):
            env[value] = result

    def _refresh(self, env: Env, context: Context) -> None:
        for call, step in self._steps:
            inputs, last = [env[value] for value in call.inputs], self._folded.by_key.get(call.key)
            if last is None or len(inputs) != len(last[0]) or not all(map(operator.is_, inputs, last[0])):
                if last is not None:
                    self._folded.by_segment.clear()
                step.run(env, context)
                last = self._folded.by_key[call.key] = inputs, [freeze(env[value]) for value in call.outputs]
            for value, result in zip(call.outputs, last[1], strict=True):
                env[value] = result
