"""A compiled part of a trace: its launch list, the arrays that it takes and gives, and how it is run."""

import math
import operator
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from blobflow.runtime import profile
from blobflow.runtime.ir.spec import DType, altered
from blobflow.runtime.ir.symbolic import hint_of, is_symbolic
from blobflow.runtime.ir.templates import Template
from blobflow.runtime.ir.values import Array
from blobflow.runtime.memory.buffer_pool import POOLED_BYTES
from blobflow.runtime.native.launch_list import link
from blobflow.runtime.native.memory import Memory, aligned_empty
from blobflow.runtime.native.nodes import ARRAY, Node, ancestors
from blobflow.runtime.native.scheduling.scheduler import Scheduler
from blobflow.runtime.native.scheduling.tiling import tile
from blobflow.runtime.native.thread_pool import (
    DONE,
    MISMATCH,
    PAUSED,
    STATE_BYTES,
    pause_at,
    thread_pool,
)
from blobflow.runtime.native.views import Buffer, Sizes, View, inverse


class Result(NamedTuple):
    node: Node
    key: Hashable  # for the pool of its memory; None for memory that is aligned and lasts
    owner: Hashable  # results and inputs may share memory only if this is equal
    is_contiguous: bool = True  # otherwise its axes may lie in any order


class _Output(NamedTuple):
    """A result as a view of an argument: that is reshaped to `shape`, and then transposed by `axes`."""

    argument: int  # among the inputs, and then the arrays that the launch allocates
    shape: Sizes | None
    axes: Sequence[int] | None


class Launch:
    """Computes `results` from `inputs`, whose values map to their owners, and from the arrays of the nodes `given`.

    Its sizes may be symbolic. It then runs only once it is `bound` to their values. `without` names the rewrites that
    are switched off.
    """

    def __init__(
        self,
        inputs: Mapping[Node, Hashable],
        given: Sequence[Node],
        results: Sequence[Result],
        checks: Collection[Node],
        memory: Memory,
        without: Collection[str],
    ) -> None:
        self._memory, self._pool = memory, thread_pool()
        needed = ancestors([*(result.node for result in results), *checks], {*inputs, *given})
        arrays = [node for node in needed if node.kind == ARRAY and node not in given]
        self._constants = [np.frombuffer(node.attribute, np.uint8) for node in arrays]
        views = {node: View.dense(node.shape, node.dtype) for node in (*inputs, *given, *arrays)}
        targets = {r.node: View.dense(r.node.shape, r.node.dtype) for r in results if r.is_contiguous}
        scheduler = Scheduler(views, [result.node for result in results], checks, targets)

        arguments: dict[Buffer, tuple[int, Hashable]] = {views[node].buffer: (-1, object()) for node in views}
        arguments |= {views[node].buffer: (i, owner) for i, (node, owner) in enumerate(inputs.items())}
        allocated: list[Buffer] = []
        self._allocations: list[tuple[Any, Sizes, DType]] = []
        outputs = []
        for result in results:
            view = scheduler.view_of(result.node)
            order = range(len(view.shape)) if result.is_contiguous else view.order()
            dense = View.dense(view.shape, view.dtype, order)
            is_whole = view.strides == dense.strides and view.buffer.size == dense.buffer.size
            if not is_whole or arguments.get(view.buffer, (0, result.owner))[1] != result.owner:
                scheduler.write(result.node, view := dense)
            shape, axes = view.transpose(order).shape, None if view.is_contiguous else inverse(order)
            is_new = view.buffer not in arguments
            if is_new:
                arguments[view.buffer] = len(inputs) + len(allocated), result.owner
                allocated.append(view.buffer)
                self._allocations.append((result.key, shape if axes else view.shape, view.dtype))
            shape = shape if axes else view.shape
            outputs.append(_Output(arguments[view.buffer][0], None if is_new else shape, axes))
        is_direct = all(output == (len(inputs) + i, None, None) for i, output in enumerate(outputs))
        self._outputs = None if is_direct else outputs

        jobs = scheduler.jobs if "tiling" in without else tile(scheduler.jobs, arguments, self._pool.threads)
        others = [*(views[node].buffer for node in (*given, *arrays)), *allocated]
        self._list = link(jobs, [views[node] for node in inputs], others, "buffers" not in without)
        self._inputs = [(node.shape, node.dtype) for node in inputs]
        self._symbolic = np.flatnonzero(list(map(is_symbolic, self._list.words)))
        self._words = np.array(list(map(hint_of, self._list.words)), np.int64)
        numbers = self._list.arena_bytes, self._list.work, self._inputs, self._allocations, self._outputs
        self._numbers = Template(numbers)
        if not self._numbers.sizes:
            self._settle(numbers)

    @property
    def allocates_results(self) -> bool:
        """Whether each result is a contiguous array of its own."""
        return self._outputs is None

    def sizes(self) -> list[Any]:
        """The symbolic sizes whose values `bound` takes."""
        return [self._list.words[i] for i in self._symbolic] + self._numbers.sizes

    def bound(self, values: Array) -> "Launch":
        bound = altered(self, _words=self._words.copy())
        bound._words[self._symbolic] = values[: len(self._symbolic)]
        bound._settle(self._numbers.filled(values[len(self._symbolic) :].tolist()))
        return bound

    def _settle(self, numbers: Any) -> None:
        self._arena_bytes, work, self._inputs, allocations, self._outputs = numbers
        self._threads = min(self._pool.threads, work // self._pool.work_per_thread)
        self._allocators = [partial(self._allocator(*each), *each[1:]) for each in allocations]

    def _allocator(self, key: Hashable, shape: Sizes, dtype: DType) -> Any:
        if key is None:
            return aligned_empty
        return self._memory.pools[key].take if math.prod(shape) * dtype.itemsize > POOLED_BYTES else np.empty

    def run(self, given: Sequence[Array], inputs: Sequence[Any], net: str | None = None) -> list[Array] | None:
        """Returns the results, or None if a kernel declines, or an input is not an array of its shape and dtype.

        With `net`, the active profile gets the time of each kernel.
        """
        pool, arenas = self._pool, self._memory.arenas
        results = [*map(operator.call, self._allocators)]
        if pool.started < self._threads:
            pool.start(self._threads)
        try:
            arena = arenas.pop()
        except IndexError:
            arena = self._new_arena()
        if len(arena) < self._arena_bytes:
            del arena
            arena = self._new_arena()
        arguments = (self._words, arena, *inputs, *given, *self._constants, *results)
        status = PAUSED if net is None else self._profile(net, arguments)
        while status == PAUSED:  # an interrupt lands here, and drops the arena with the state in it
            status = pool.launch(*arguments)
        arenas.append(arena)
        if status == DONE:
            return results if self._outputs is None else self._viewed([*inputs, *results])
        if status == MISMATCH and (plain := self._as_expected(inputs)):
            return self.run(given, plain, net)
        return None

    def _new_arena(self) -> Array:
        size = self._arena_bytes + self._arena_bytes // 4  # with room for a longer input
        arena = aligned_empty((size,), np.dtype(np.uint8))
        arena[:STATE_BYTES] = 0
        return arena

    def _as_expected(self, inputs: Sequence[Any]) -> list[Array] | None:
        """Makes the inputs contiguous, with NumPy's own dtype objects, if that is all that is wrong with them."""
        pairs = list(zip(inputs, self._inputs, strict=True))
        if all(type(x) is np.ndarray and (x.shape, x.dtype) == expected for x, expected in pairs):
            return [np.asarray(x, order="C").view(dtype.type) for x, (_, dtype) in pairs]
        return None

    def _viewed(self, arrays: Sequence[Array]) -> list[Array]:
        results = []
        for argument, shape, axes in self._outputs or ():
            array = arrays[argument] if shape is None else arrays[argument].reshape(shape)
            results.append(array.transpose(axes) if axes else array)
        return results

    def _run_until(self, end: int, arguments: Sequence[Any]) -> int:
        status = PAUSED
        while status == PAUSED and pause_at(arguments[1], end) < end:
            status = self._pool.launch(*arguments)
        return status

    def _profile(self, net: str, arguments: Sequence[Any]) -> int:
        """Runs the list in pieces, each with the entries of one group of fused operators."""
        ends: dict[int, str] = {}
        for end, sources in self._list.entries:
            nodes = sorted({node.index: node.type for node in sources}.items())
            label = f"{net} {nodes[0][0]} {'+'.join(dict.fromkeys(kind for _, kind in nodes))}".strip()
            if ends and next(reversed(ends.values())) == label:
                ends.popitem()
            ends[end] = label
        status = PAUSED
        for end, label in ends.items():
            with profile.span(profile.STEP, label):
                status = self._run_until(end, arguments) if status == PAUSED else status
        pause_at(arguments[1], 0)
        return status


def matcher(examples: Sequence[Array]) -> Callable[..., int]:
    """Returns a launch that only checks its inputs: it gives DONE for contiguous arrays like the examples.

    Python would take ten times as long to compare their shapes and dtypes.
    """
    views = [View.dense(array.shape, array.dtype) for array in examples]
    words = np.array(link([], views, [], reuses=False).words, np.int64)
    return partial(thread_pool().launch, words, np.zeros(STATE_BYTES, np.uint8))
