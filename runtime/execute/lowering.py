"""Lowering: turns the calls of a rewritten block into steps that can be run."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, Self

from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.devices import CPU, Device, get_device
from blobflow.runtime.devices.storage import converted
from blobflow.runtime.execute.binding import Bindables
from blobflow.runtime.execute.steps import Env, Runnable, Step, explained
from blobflow.runtime.execute.weight_cache import WeightCache
from blobflow.runtime.ir.spec import Spec, altered
from blobflow.runtime.ir.symbolic import is_symbolic
from blobflow.runtime.ir.values import Array, Checked
from blobflow.runtime.memory.blobs import freeze
from blobflow.runtime.op.context import Context
from blobflow.runtime.op.tuning import PLAIN, MemoryFormat, in_net_order, memory_shape


def lower(graph: Graph, block: Block, cache: WeightCache) -> list[tuple[Call | None, Runnable]]:
    """Returns each step with its call. If any calls have cache keys, one first step, with no call, runs them all."""
    steps: list[tuple[Call | None, Runnable]] = [
        (c, _step(graph, block, cache, c)) for c in block.calls if c.key is None
    ]
    seen: set[int] = set()
    kept = {*block.live_out, *graph.inputs.values()}  # dropping an input frees nothing, since its blob holds it too
    for call, step in reversed(steps):
        assert call is not None
        values = dict.fromkeys((*call.inputs, *call.outputs))
        step.frees = [value for value in values if value not in seen and value not in kept]
        seen.update(values)
    if keyed := [(call, _step(graph, block, cache, call)) for call in block.calls if call.key is not None]:
        wanted = [value for call, _ in keyed for value in call.outputs if value in seen or value in block.live_out]
        steps.insert(0, (None, WeightSteps(keyed, wanted, cache)))
    return steps


def _step(graph: Graph, block: Block, cache: WeightCache, call: Call) -> Runnable:
    if call.region:
        from blobflow.runtime.execute.native_step import NativeStep  # it loads LLVM

        return NativeStep(graph.name, block, call, cache, partial(_step, graph, block, cache))
    if call.step is not None:
        return call.step  # type: ignore[no-any-return]
    if call.placement is None:
        return KernelStep(graph, block, call) if call.kernel else FunctionStep(graph, call)
    node = call.node if call.inputs == call.node.inputs else replace(call.node, inputs=call.inputs)
    specs = [block.specs[value] for value in call.inputs]
    if call.choice:
        return _SizedStep(graph, node, specs, call)
    return Step(graph, node, specs, call.placement, call.node)


class _SizedStep(Step):
    """Stands in for the step of an operator that has symbolic sizes among its arguments, until they are bound."""

    def __init__(self, graph: Graph, node: Node, specs: Sequence[Spec | None], call: Call) -> None:
        assert call.placement and call.choice
        super().__init__(graph, node, specs, call.placement, call.node)
        self._placement, self._choice = call.placement, call.choice

    def sizes(self) -> list[Any]:
        return self._choice.sizes()

    def bound(self, values: Array) -> Step:
        node = altered(self.node, op=self._choice.bound(values))
        step = Step(self.graph, node, self._specs, self._placement, self._as_written)
        step.frees = self.frees
        return step


class FunctionStep:
    """Runs a helper function that a rewrite has added, such as a copy, a cast or the preparation of weights."""

    def __init__(self, graph: Graph, call: Call) -> None:
        self._graph, self._call, self.device = graph, call, get_device(call.device)
        self.frees: Sequence[int] = ()
        self.label = f"{call.node.index} {'+'.join(dict.fromkeys(node.type for node in (call.node, *call.merged)))}"
        self.label += " (copy)" if call.is_copy else ""

    def sizes(self) -> list[Any]:
        return self._call.choice.sizes() if self._call.choice else []

    def bound(self, values: Array) -> Self:
        call = self._call
        return altered(self, _call=altered(call, function=call.choice.bound(values))) if call.choice else self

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
    """Runs a tuned kernel, and converts its inputs to the memory formats that it takes."""

    def __init__(self, graph: Graph, block: Block, call: Call) -> None:
        super().__init__(graph, call)
        assert call.kernel is not None
        self._kernel = kernel = call.kernel
        inputs = list(call.inputs)
        self._residual = _input_getter(block, inputs.pop(), kernel.takes, self.device) if call.residual else None
        self._prepared = inputs.pop() if call.prepared else None
        positions = [i for i in range(len(inputs) + len(kernel.weights)) if i not in kernel.weights]
        self._inputs = [
            _input_getter(block, value, kernel.takes if kernel.is_formatted(i) else PLAIN, self.device)
            for i, value in zip(positions, inputs, strict=True)
        ]
        self._outputs = [_output_getter(block, value, self.device.xp.empty) for value in call.outputs]
        self._shapes = [memory_shape(block.spec(value).shape, block.formats[value]) for value in call.outputs]

    def sizes(self) -> list[Any]:
        sizes = [*(size for shape in self._shapes for size in shape), *super().sizes()]
        return sizes if any(map(is_symbolic, sizes)) else []

    def bound(self, values: Array) -> Self:
        sizes, choice = iter(values.tolist()), self._call.choice
        shapes = [tuple(islice(sizes, len(shape))) for shape in self._shapes]
        kernel = choice.bound(values[sum(map(len, shapes)) :]) if choice else self._kernel
        return altered(self, _shapes=shapes, _kernel=kernel)

    def _compute(self, env: list[Checked]) -> None:
        outputs = [place(env, shape) for place, shape in zip(self._outputs, self._shapes)]  # noqa: B905 (it is slow)
        try:
            self._kernel.run(
                [read(env) for read in self._inputs],
                () if self._prepared is None else env[self._prepared],
                self._residual and self._residual(env),
                outputs,
            )
        except BaseException:
            for value in self._call.outputs:  # otherwise a failed run would store uninitialised memory
                env[value] = None
            raise


def _memory_axes(block: Block, value: int, memory_format: MemoryFormat) -> tuple[int, ...] | None:
    rank = len(block.spec(value).shape)
    return memory_shape(range(rank), memory_format) if memory_format.channels_last and rank > 2 else None


def _input_getter(block: Block, value: int, memory_format: MemoryFormat, device: Device) -> Callable[[Env], Array]:
    """Returns a function that gets `value` from an environment as a contiguous array in `memory_format`."""
    axes, storage = _memory_axes(block, value, memory_format), memory_format.storage
    is_narrow, dtype = memory_format.is_narrow, storage.dtype

    def read(env: list[Checked]) -> Array:
        array: Array = env[value].transpose(axes) if axes else env[value]
        if is_narrow and array.dtype != dtype:
            return converted(device, array, storage)
        return array if array.flags.c_contiguous else array.copy(order="C")

    return read


def _output_getter(block: Block, value: int, empty: Callable[..., Array]) -> Callable[[Env, tuple[int, ...]], Array]:
    """Returns a function that gets or allocates the array for the output `value`, with its axes in memory order."""
    spec, memory_format = block.spec(value), block.formats[value]
    axes = _memory_axes(block, value, memory_format)

    def place(env: list[Checked], shape: tuple[int, ...]) -> Array:
        array: Array | None = env[value]
        if array is not None:
            return array.transpose(axes) if axes else array
        new: Array = empty(shape, spec.dtype)
        env[value] = in_net_order(new, memory_format)
        return new

    return place


class WeightSteps:
    """Runs the calls that depend only on weights, unless their results are cached."""

    label = "weights"
    device: Device = CPU
    frees: Sequence[int] = ()

    def __init__(self, steps: Sequence[tuple[Call, Runnable]], wanted: Sequence[int], cache: WeightCache) -> None:
        self._steps, self._wanted, self._cache = steps, wanted, cache
        made = {value for call, _ in steps for value in call.outputs}
        self._sources = list({value: None for call, _ in steps for value in call.inputs if value not in made})

    @cached_property
    def _bindables(self) -> Bindables:
        return Bindables([step for _, step in self._steps])

    def sizes(self) -> list[Any]:
        return self._bindables.sizes

    def bound(self, values: Array) -> Self:
        return altered(
            self, _steps=list(zip((call for call, _ in self._steps), self._bindables.bound(values), strict=True))
        )

    def run(self, env: list[Checked], context: Context) -> None:
        sources, cache = [env[value] for value in self._sources], self._cache.by_step
        last = cache.get(self)
        if last is None or not all(map(operator.is_, sources, last[0])):
            self._refresh(env, context)
            last = cache[self] = sources, [env[value] for value in self._wanted]
        for value, result in zip(self._wanted, last[1], strict=True):
            env[value] = result

    def _refresh(self, env: list[Checked], context: Context) -> None:
        for call, step in self._steps:
            inputs = [env[value] for value in call.inputs]
            if (results := self._cache.get(call.key, inputs)) is None:
                step.run(env, context)
                self._cache.put(call.key, inputs, results := [freeze(env[value]) for value in call.outputs])
            for value, result in zip(call.outputs, results, strict=True):
                env[value] = result
