"""The push-down pass: finds the operators after a read that the reader's workers can compute instead of the net.

Elementwise operators become one fusion group for each field. Per-sample operators become a list of calls.
"""

import heapq
import math
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass

from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.compile.passes.placement import Placement
from blobflow.runtime.compile.passes.resolve import resolve_node
from blobflow.runtime.compile.tracing import trace
from blobflow.runtime.devices import get_device
from blobflow.runtime.ir.formula import Term, Tracer, Untraceable
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.op.base import Elementwise
from blobflow.runtime.transforms.per_sample import PerSample
from blobflow.runtime.transforms.reading import FusionGroup, Operand, Pushdown, SampleCall


@dataclass(frozen=True)
class PushdownPass:
    graph: Graph
    override: str | None  # the device that the caller chose for the whole net
    live: Container[Node]
    kept: Collection[int]  # the values that are live-out of the net
    invariant: Callable[[int], Spec | None]  # the spec of a value that exists by now and outlasts this run, else None

    def run(self, read: Node, placement: Placement, batched: bool) -> tuple[list[Node], Pushdown]:
        """Returns the nodes that move into the reader of `read`, in the net's order, and their description."""
        pushdown, nodes = Pushdown(), []
        for index, (value, spec) in enumerate(zip(read.outputs, placement.outputs, strict=True)):
            if spec.kind is not Kind.TENSOR or not spec.is_known or spec.ragged or spec.lod_level:
                continue
            dims = spec.shape[1:] if batched else spec.shape
            if all(isinstance(dim, int) and dim > 0 for dim in dims) and spec.device == placement.device:
                nodes += self._fuse(pushdown, index, value, spec, tuple(map(int, dims)))  # type: ignore[arg-type]
        nodes += self._collect_calls(pushdown, read, placement, batched)
        return sorted(nodes, key=lambda node: node.index), pushdown

    def _needed(self, value: int, inside: Container[Node]) -> bool:
        """Whether a value is live-out of the nodes `inside`."""
        return value in self.kept or any(node in self.live and node not in inside for node in self.graph.readers[value])

    def _fuse(self, pushdown: Pushdown, index: int, source: int, spec: Spec, dims: tuple[int, ...]) -> list[Node]:
        """Adds the fusion group of field `index`, whose value is `source`, and returns the group's nodes."""
        try:
            tracer = Tracer(spec.dtype)
        except Untraceable:
            return []
        terms, specs, nodes = {source: tracer.input}, {source: spec}, []
        pending = [node.index for node in self.graph.readers[source]]
        while pending:
            node = self.graph.nodes[heapq.heappop(pending)]
            if node not in self.live or not isinstance(node.op, Elementwise) or node.outputs[0] in terms:
                continue
            inputs = [specs.get(value) or self.invariant(value) for value in node.inputs]
            if None in inputs:
                continue
            (output,) = resolve_node(self.graph, node, inputs, self.override).outputs
            if output.shape != spec.shape or output.device != spec.device:
                continue
            steps, operands = len(tracer.steps), len(tracer.operands)
            try:
                terms[node.outputs[0]] = self._trace(pushdown, node, inputs, terms, tracer, output, dims)  # type: ignore[arg-type]
            except Untraceable:
                del tracer.steps[steps:], tracer.operands[operands:]
                continue
            specs[node.outputs[0]] = output
            nodes.append(node)
            for reader in self.graph.readers[node.outputs[0]]:
                heapq.heappush(pending, reader.index)
        inside = set(nodes)
        needed = [value for value in terms if self._needed(value, inside)]
        if wanted := [value for value in needed if value != source]:
            formula = tuple(tracer.steps), tuple(tracer.operands), tuple(terms[value].step for value in wanted)
            pushdown.groups.append(FusionGroup(index, spec.dtype, dims, *formula, keeps_input=source in needed))
            pushdown.group_outputs += wanted
        return nodes if wanted else []

    def _trace(
        self,
        pushdown: Pushdown,
        node: Node,
        inputs: Sequence[Spec],
        terms: dict[int, Term],
        tracer: Tracer,
        output: Spec,
        dims: tuple[int, ...],
    ) -> Term:
        known = dict(zip(node.inputs, inputs, strict=True))

        def term_for(value: int, shape: tuple[int, ...]) -> Term:
            if value in terms:
                if shape != output.shape:
                    raise Untraceable
                return terms[value]
            spec, extra = known[value], len(shape) - len(dims)
            if spec.ragged or spec.lod_level or any(dim != 1 for dim in shape[:extra]):  # the operand differs by record
                raise Untraceable
            if value not in pushdown.operands:
                pushdown.operands.append(value)
            return tracer.operand(Operand(pushdown.operands.index(value), shape[extra:]), spec.dtype)

        return trace(node.op, [(value, known[value]) for value in node.inputs], output, term_for)

    def _collect_calls(self, pushdown: Pushdown, read: Node, placement: Placement, batched: bool) -> list[Node]:
        """Adds the per-sample operators that depend only on `read`, and returns their nodes."""
        specs = {  # of the values that differ by record
            value: spec
            for value, spec in zip(read.outputs, placement.outputs, strict=True)
            if spec.kind is Kind.TENSOR and spec.is_known and not spec.lod_level
        }
        nodes, devices = [], {"cpu", placement.device}
        for node in self.graph.per_sample_nodes:
            if not (isinstance(node.op, PerSample) and node.index > read.index and node in self.live):
                continue
            from_read = any(v in specs for v in node.inputs) if node.inputs else batched and node.rows_from is read
            if not from_read or node.op.mixes_samples or (inputs := self._call_inputs(node, specs)) is None:
                continue
            placed = resolve_node(self.graph, node, inputs, self.override)
            op = node.op.placed(device=get_device(placed.device), specs=tuple(inputs))
            if op.is_batch(*inputs) != batched or len(devices | {placed.device}) > 2:  # at most one GPU
                continue
            operands = [(port, v) for port, v in zip(node.input_ports, node.inputs, strict=True) if v not in specs]
            if any(port.variadic or not port.host for port, _ in operands):
                continue  # an invariant value is given as the samples themselves
            pushdown.operands += dict.fromkeys(value for _, value in operands if value not in pushdown.operands)
            targets = [
                None if port.anywhere else get_device(target or spec.device)
                for port, target, spec in zip(node.input_ports, placed.copies, inputs, strict=True)
            ]
            pushdown.calls.append(SampleCall(op, node.inputs, tuple(targets), node.outputs))
            nodes.append(node)
            devices.add(placed.device)
            specs.update(zip(node.outputs, placed.outputs, strict=True))
        self._connect_calls(pushdown, read, nodes, specs, batched)
        return nodes

    def _call_inputs(self, node: Node, specs: dict[int, Spec]) -> list[Spec] | None:
        """The specs of a per-sample node's inputs, or None if a reader could not supply them all."""
        inputs = []
        for value in node.inputs:
            spec = specs.get(value) or self.invariant(value)
            if not spec or (value in specs and not spec.is_known):
                return None
            # An operand is a handle or one number. A longer one may be meant for the rows of a particular batch.
            if value not in specs and spec.kind is Kind.TENSOR and not spec.has_at_most(1):
                return None
            inputs.append(spec)
        return inputs

    def _connect_calls(
        self, pushdown: Pushdown, read: Node, nodes: list[Node], specs: dict[int, Spec], batched: bool
    ) -> None:
        """Records which fields the calls read, and which of their results are live-out."""
        inputs = {value for node in nodes for value in node.inputs}
        fields = pushdown.field_values = {field: value for field, value in enumerate(read.outputs) if value in inputs}
        pushdown.field_types = {field: (specs[v].dtype, len(specs[v].shape) - batched) for field, v in fields.items()}
        pushdown.consumed = frozenset(field for field, value in fields.items() if not self._needed(value, nodes))
        outputs = [value for node in nodes for value in node.outputs if self._needed(value, nodes)]
        pushdown.call_outputs = {value: get_device(specs[value].device) for value in outputs}
        pushdown.call_bytes = sum(_record_bytes(specs[value], batched) for value in outputs)


def _record_bytes(spec: Spec, batched: bool) -> int:
    dims = (spec.shape or ())[batched:]
    return math.prod(dim for dim in dims if isinstance(dim, int)) * (spec.dtype.itemsize if spec.dtype else 1)
