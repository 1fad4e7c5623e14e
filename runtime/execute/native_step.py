"""The step that runs a region of CPU operators as one native launch."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from blobflow.runtime import profile
from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.compile.rewrites.regions import Region
from blobflow.runtime.devices import CPU, Device
from blobflow.runtime.execute.steps import Env, Runnable
from blobflow.runtime.execute.weight_cache import WeakKey, WeightCache
from blobflow.runtime.ir.spec import altered
from blobflow.runtime.ir.values import Array, Checked
from blobflow.runtime.memory.blobs import freeze
from blobflow.runtime.native.launch import Launch, Result
from blobflow.runtime.native.memory import Memory
from blobflow.runtime.native.nodes import ARRAY, FILL, INPUT, KERNEL, SCAN, VIEWS, Node, ancestors
from blobflow.runtime.op.context import Context


class NativeStep:
    """Runs a region as one launch.

    Where the launch declines, the plain operators run instead. They raise any error, under their own names.
    """

    device: Device = CPU
    label = None  # a profile has no line for the step, since the launch times each of its kernels
    frees: Sequence[int] = ()

    def __init__(
        self, net: str, block: Block, call: Call, cache: WeightCache, plain: Callable[[Call], Runnable]
    ) -> None:
        region: Region = call.region
        self._net, self._calls, self._plain = net, region.calls, plain
        self._known: list[tuple[int, Array]] = []
        results, consumed = [], block.consumers()
        for value in call.outputs:
            held = region.values[value]
            if isinstance(held, np.ndarray) and held.dtype != object:
                self._known.append((value, freeze(held)))
                continue
            region.trace.source = call.node
            node = held if isinstance(held, Node) else region.trace.tensor(held, block.spec(value).dtype).node
            results.append(Result(node, value, region.owner_of(value), value not in block.loose or value in consumed))
        self.outputs: list[Any] = [result.key for result in results]
        self.inputs = [value for value in region.inputs if value not in block.constants]
        roots = [*(result.node for result in results), *region.trace.checks]
        self._weights = _Weights(
            block, region, [] if "weights" in block.without else _hoisted(region, roots), roots, cache
        )
        inputs = {region.inputs[value]: value for value in self.inputs}
        without = {*block.without, "tiling"} if profile.active else block.without  # a profile times each kernel
        self.launch = Launch(inputs, self._weights.nodes, results, region.trace.checks, block.memory, without)

    def sizes(self) -> list[Any]:
        return self.launch.sizes()

    def bound(self, values: Array) -> "NativeStep":
        return altered(self, launch=self.launch.bound(values))

    def as_function(self) -> Callable[[Sequence[Any]], list[Array] | None] | None:
        """After a run: the launch as a function of its inputs, if it does all the work and its weights are fixed."""
        given = None if self._known else self._weights.fixed_arrays()
        return None if given is None else partial(self.launch.run, given)

    def run(self, env: Env, context: Context) -> None:
        try:
            given, inputs = self._weights.arrays(env), [*map(env.__getitem__, self.inputs)]
            results = None if given is None else self.launch.run(given, inputs, self._net if profile.active else None)
        except MemoryError:  # the operator that needs the memory reports it
            results = None
        if results is None:
            for call in self._calls:
                self._plain(call).run(env, context)
        else:
            for value, result in zip(self.outputs, results):  # noqa: B905 (the keyword is slow)
                env[value] = result
            for value, result in self._known:
                env[value] = result
        for value in self.frees:
            env[value] = None


def _hoisted(region: Region, roots: Sequence[Node]) -> list[Node]:
    """Returns the invariant nodes that are worth keeping from run to run: packed weights, and per-channel factors.

    The net does not mark its weights, and an invariant input may be data that is fed anew for each run. So unless it
    follows from constants, a node is kept only if a kernel reads it, or it is broadcast.
    """
    invariant, hoisted = region.trace.invariant, dict[Node, None]()
    for node in ancestors(roots):
        for position, source in enumerate(node.inputs if node not in invariant else ()):
            is_weight = node.kind in (KERNEL, SCAN) and position > 0
            while source in invariant and source.kind in VIEWS and source.kind != "contiguous":
                is_weight, source = is_weight or source.kind == "broadcast", source.inputs[0]
            if (
                (is_weight or source in region.trace.constants)
                and source in invariant
                and source.kind not in (INPUT, ARRAY, FILL)
            ):
                hoisted[source] = None
    return list(hoisted)


class _Weights:
    """The arrays that a launch takes besides its inputs: the hoisted nodes, and then the constants that it reads."""

    def __init__(
        self, block: Block, region: Region, hoisted: Sequence[Node], roots: Sequence[Node], cache: WeightCache
    ) -> None:
        self._cache, self._hoisted, self._memory = cache, hoisted, Memory()
        constants = [n for n in ancestors(roots, set(hoisted)) if n.kind == INPUT and n.attribute in block.constants]
        self.nodes = [*hoisted, *constants]
        self._constants = [np.asarray(block.constants[node.attribute], order="C") for node in constants]
        # A node's key follows from its structure, so that the segments for other shapes find the same results.
        self._keys: dict[Node, WeakKey] = {}
        self._leaves: dict[Node, tuple[int, ...]] = {}
        for node in ancestors(hoisted):
            structure = node.kind, node.attribute, node.shape, node.dtype, *(self._keys[x].number for x in node.inputs)
            self._keys[node] = cache.weak_key(structure)
            leaves = (value for source in node.inputs for value in self._leaves[source])
            self._leaves[node] = (node.attribute,) if node.kind == INPUT else tuple(dict.fromkeys(leaves))
        self._inputs = region.inputs
        self.sources = list({v: None for node in hoisted for v in self._leaves[node] if v not in block.constants})
        self._last: tuple[list[Node], list[int], Launch] | None = None

    def arrays(self, env: list[Checked]) -> Sequence[Array] | None:
        last = self._cache.by_step.get(self)
        if last is None or (self.sources and not all(map(operator.is_, map(env.__getitem__, self.sources), last[0]))):
            if (arrays := self._refreshed(env)) is None:
                return None
            last = self._cache.by_step[self] = [env[value] for value in self.sources], [*arrays, *self._constants]
        return last[1]

    def fixed_arrays(self) -> Sequence[Array] | None:
        """The arrays of the last run, if they follow from constants alone."""
        last = self._cache.by_step.get(self)
        return None if last is None or self.sources else last[1]

    def _refreshed(self, env: list[Checked]) -> list[Array] | None:
        """Returns the hoisted nodes' arrays. One launch computes those that the cache lacks."""
        sources = {node: [env[value] for value in self._leaves[node]] for node in self._hoisted}
        found: dict[Node, Any] = {node: self._cache.get(self._keys[node], sources[node]) for node in self._hoisted}
        if stale := [node for node in self._hoisted if found[node] is None]:
            if (last := self._last) is None or last[0] != stale:
                values = list({value: None for node in stale for value in self._leaves[node]})
                inputs, results = {self._inputs[v]: v for v in values}, [Result(node, None, node) for node in stale]
                last = self._last = stale, values, Launch(inputs, (), results, (), self._memory, ["tiling"])
            arrays = last[2].run((), [env[value] for value in last[1]])
            self._memory.arenas.clear()
            if arrays is None:
                return None
            for node, array in zip(stale, arrays, strict=True):
                found[node] = [array]
                self._cache.put(self._keys[node], sources[node], [array])
        return [found[node][0] for node in self._hoisted]
