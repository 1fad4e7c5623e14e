"""Moves the operators that depend only on a reader into its workers.

Elementwise ones become one pass over each field. Per-sample ones become a routine; see routines.py.
"""

import heapq
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass, field

from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.compile.passes.placement import Placement
from blobflow.runtime.compile.passes.resolve import resolve_node
from blobflow.runtime.compile.passes.routines import RoutineFinder
from blobflow.runtime.compile.tracing import trace
from blobflow.runtime.ir.formula import Term, Tracer, Untraceable
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.op.base import Elementwise
from blobflow.runtime.transforms.routine import Routine
from blobflow.runtime.transforms.stage import Chain, Operand


@dataclass
class Stage:
    nodes: list[Node] = field(default_factory=list)  # the operators that it stands for, in order
    chains: list[Chain] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)  # values that the operands refer to
    outputs: list[int] = field(default_factory=list)  # the values of the chains' outputs, and then the routine's
    routine: Routine | None = None


@dataclass(frozen=True)
class Stager:
    graph: Graph
    override: str | None
    live: Container[Node]
    kept: Collection[int]
    invariant: Callable[[int], Spec | None]  # the spec of a value that exists by now and outlasts this run, else None

    def stage(self, read: Node, placement: Placement, batched: bool) -> Stage:
        stage = Stage()
        for index, (value, spec) in enumerate(zip(read.outputs, placement.outputs, strict=True)):
            if spec.kind is not Kind.TENSOR or not spec.is_known or spec.ragged or spec.lod_level:
                continue
            dims = spec.shape[1:] if batched else spec.shape
            if all(isinstance(dim, int) and dim > 0 for dim in dims) and spec.device == placement.device:
                self._follow(stage, index, value, spec, tuple(map(int, dims)))  # type: ignore[arg-type]
        finder = RoutineFinder(self.graph, self.override, self.invariant, stage.inputs)
        if nodes := finder.follow(read, placement, batched, self.live):
            stage.routine = finder.routine(read, batched, lambda value: self._needed(value, nodes))
            stage.nodes += nodes
            stage.outputs += stage.routine.outputs
        stage.nodes.sort(key=lambda node: node.index)
        return stage

    def _needed(self, value: int, inside: Container[Node]) -> bool:
        return value in self.kept or any(node in self.live and node not in inside for node in self.graph.readers[value])

    def _follow(self, stage: Stage, index: int, source: int, spec: Spec, dims: tuple[int, ...]) -> None:
        try:
            tracer = Tracer(spec.dtype)
        except Untraceable:
            return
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
                terms[node.outputs[0]] = self._trace(stage, node, inputs, terms, tracer, output, dims)  # type: ignore[arg-type]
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
            stage.chains.append(Chain(index, spec.dtype, dims, *formula, keeps_input=source in needed))
            stage.nodes += nodes
            stage.outputs += wanted

    def _trace(
        self,
        stage: Stage,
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
            if spec.ragged or spec.lod_level or any(dim != 1 for dim in shape[:extra]):  # it differs by record
                raise Untraceable
            if value not in stage.inputs:
                stage.inputs.append(value)
            return tracer.operand(Operand(stage.inputs.index(value), shape[extra:]), spec.dtype)

        return trace(node.op, [(value, known[value]) for value in node.inputs], output, term_for)
