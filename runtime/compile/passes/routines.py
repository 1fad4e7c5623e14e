"""Finds the per-sample operators that depend only on a reader, and so can run in its workers."""

import math
from collections.abc import Callable, Container

from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.compile.passes.placement import Placement
from blobflow.runtime.compile.passes.resolve import resolve_node
from blobflow.runtime.devices import get_device
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.transforms.per_sample import PerSample
from blobflow.runtime.transforms.routine import Routine, Source, Task


class RoutineFinder:
    """`invariant` gives the spec of a value that outlasts this run. `inputs` gains those that the routine takes."""

    def __init__(
        self, graph: Graph, override: str | None, invariant: Callable[[int], Spec | None], inputs: list[int]
    ) -> None:
        self._graph, self._override, self._invariant, self._inputs = graph, override, invariant, inputs
        self._specs: dict[int, Spec] = {}  # of the values that differ by record
        self._operands: dict[int, int] = {}
        self._devices = {"cpu"}
        self._tasks: dict[Node, Task] = {}

    def follow(self, read: Node, placement: Placement, batched: bool, live: Container[Node]) -> list[Node]:
        for value, spec in zip(read.outputs, placement.outputs, strict=True):
            if spec.kind is Kind.TENSOR and spec.is_known and not spec.lod_level:
                self._specs[value] = spec
        self._devices.add(placement.device)
        for node in self._graph.per_sample_nodes:
            if isinstance(node.op, PerSample) and node.index > read.index and node in live:
                from_read = any(value in self._specs for value in node.inputs)
                if from_read if node.inputs else batched and node.rows_from is read:
                    self._try(node, node.op, batched)
        return list(self._tasks)

    def _try(self, node: Node, op: PerSample, batched: bool) -> None:
        inputs = [spec for value in node.inputs if (spec := self._specs.get(value) or self._operand(value))]
        if len(inputs) < len(node.inputs) or not all(self._specs[v].is_known for v in node.inputs if v in self._specs):
            return
        placement = resolve_node(self._graph, node, inputs, self._override)
        op = op.placed(device=get_device(placement.device), specs=tuple(inputs))
        if op.is_batch(*inputs) != batched or len(self._devices | {placement.device}) > 2:  # at most one GPU
            return
        if any(
            port.variadic or not port.host
            for port, value in zip(node.input_ports, node.inputs, strict=True)
            if value not in self._specs
        ):
            return  # the same samples for every record
        for value in node.inputs:
            if value not in self._specs:
                self._inputs += [value] * (value not in self._inputs)
                self._operands[value] = self._inputs.index(value)
        devices = [
            None if port.anywhere else get_device(target or spec.device)
            for port, target, spec in zip(node.input_ports, placement.copies, inputs, strict=True)
        ]
        self._devices.add(placement.device)
        self._tasks[node] = Task(op, node.inputs, tuple(devices), node.outputs)
        self._specs.update(zip(node.outputs, placement.outputs, strict=True))

    def _operand(self, value: int) -> Spec | None:
        """A handle, or one number: anything longer may be meant for the rows of a particular batch."""
        spec = self._invariant(value)
        return spec if spec and (spec.kind is not Kind.TENSOR or spec.has_at_most(1)) else None

    def routine(self, read: Node, batched: bool, needed: Callable[[int], bool]) -> Routine:
        """`needed` tells the values that anything but these operators wants."""
        specs, tasks = self._specs, list(self._tasks.values())
        taken = {value for task in tasks for value in task.inputs}
        sources = {
            field: Source(value, specs[value].dtype, len(specs[value].shape) - batched)
            for field, value in enumerate(read.outputs)
            if value in taken
        }
        outputs = {v: get_device(specs[v].device) for task in tasks for v in task.outputs if needed(v)}
        withheld = frozenset(field for field, source in sources.items() if not needed(source.value))
        return Routine(
            tasks, sources, withheld, self._operands, outputs, sum(_bytes(specs[v], batched) for v in outputs)
        )


def _bytes(spec: Spec, batched: bool) -> int:
    dims = (spec.shape or ())[batched:]
    return math.prod(dim for dim in dims if isinstance(dim, int)) * (spec.dtype.itemsize if spec.dtype else 1)
