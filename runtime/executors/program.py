"""The default executor: checks and placement are done once for each signature of the inputs, not at every run.

A net is cut into segments, each ending with an operator whose outputs only running can tell, such as a reader
with its short last batch. A segment is resolved for the concrete values that reach it, and cached by their
signature, so inside one every shape is known.
"""

import threading
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from blobflow.runtime.blobs import freeze, signature_of
from blobflow.runtime.context import Context
from blobflow.runtime.executors.interpreter import Interpreter
from blobflow.runtime.executors.staged import StagedRead
from blobflow.runtime.executors.steps import Env, Step
from blobflow.runtime.graph import Graph, Node
from blobflow.runtime.operator import Reading, Scoped
from blobflow.runtime.passes.constants import constant_nodes
from blobflow.runtime.passes.liveness import live_nodes
from blobflow.runtime.passes.resolve import resolve_node
from blobflow.runtime.passes.staging import Stager
from blobflow.runtime.spec import Spec

_SEGMENTS_PER_CURSOR = 64


@dataclass(eq=False)
class _Cursor:
    """A place in the net where a segment starts."""

    start: int
    staged: frozenset[Node]  # later operators that a reader has already computed
    reads: tuple[tuple[int, bool], ...] = ()  # the values that its segments depend on, and whether by their elements
    segments: dict[Hashable, "_Segment"] = field(default_factory=dict)

    def signature(self, env: Env) -> Hashable:
        return tuple([signature_of(env[value], by_value) for value, by_value in self.reads])


@dataclass
class _Segment:
    steps: list[Step]
    following: _Cursor | None


class Program(Interpreter):
    def __init__(
        self, graph: Graph, override: str | None, wanted: Collection[str] | None = None, store_wanted: bool = True
    ) -> None:
        super().__init__(graph, override, wanted, store_wanted)
        self._kept_values = set(self.kept.values())
        self._nodes: list[Node] | None = None  # those left once constants are folded
        self._live: set[Node] = set()
        self._last_reader: dict[int, Node] = {}
        self._steady = {value for name, value in graph.inputs.items() if name not in graph.written}
        self._first = _Cursor(0, frozenset(), tuple((v, v in self._by_value) for v in graph.inputs.values()))
        self._cursors: dict[tuple[int, frozenset[Node]], _Cursor] = {}
        self._bound_stages: dict[Hashable, StagedRead.Binding] = {}
        self._compiling = threading.Lock()

    def _execute(self, env: Env, context: Context) -> None:
        cursor: _Cursor | None = self._first
        while cursor is not None:
            segment = cursor.segments.get(cursor.signature(env))
            if segment is None:
                with self._compiling:
                    segment = self._compile(cursor, env, context)
            for step in segment.steps:
                step.run(env, context)
            cursor = segment.following

    def _prepare(self, env: Env, context: Context) -> None:
        layouts = self._layouts
        self._check(env)
        if self._layouts != layouts:
            for cursor in (self._first, *self._cursors.values()):
                cursor.segments = {}
        if self._nodes is None:
            live = live_nodes(self.graph, self._kept_values)
            constants = set(constant_nodes(self.graph, self.analysis))
            folded = self._blank.copy()
            self.interpret([node for node in live if node in constants], folded, context, "cpu")
            self._blank = [freeze(value) for value in folded]
            self._steady |= {value for value, held in enumerate(folded) if held is not None}
            self._nodes = [node for node in live if node not in constants and node not in self._opened]
            self._live = set(self._nodes)
            self._last_reader = {value: node for node in self._nodes for value in node.inputs}
        for value in self._steady:  # this run may have started before the constants were there
            if self._blank[value] is not None:
                env[value] = self._blank[value]

    def _compile(self, cursor: _Cursor, env: Env, context: Context) -> _Segment:
        if cursor is self._first:
            self._prepare(env, context)
        assert self._nodes is not None
        specs: dict[int, Spec | None] = {}
        reads = dict(cursor.reads)

        def spec(value: int) -> Spec | None:
            if value not in specs:
                specs[value] = self._spec(value, env)
                if self._blank[value] is None:
                    reads[value] = value in self._by_value
            return specs[value]

        stager = Stager(
            self.graph, self.override, self._live, self._kept_values, lambda v: spec(v) if v in self._steady else None
        )
        steps: list[Step] = []
        staged, position = cursor.staged, cursor.start
        while position < len(self._nodes):
            node = self._nodes[position]
            position += 1
            if node in staged:
                continue
            inputs = [spec(value) for value in node.inputs]
            placement = resolve_node(self.graph, node, inputs, self.override)
            specs.update(zip(node.outputs, placement.outputs, strict=True))
            if isinstance(node.op, Reading) and inputs[0]:
                stage = stager.stage(node, placement, node.op.batch(inputs[0]) != 0)
                staged |= frozenset(stage.nodes)
                steps.append(StagedRead(self.graph, node, inputs, placement, stage, self, self._bound_stages))
            else:
                steps.append(Step(self.graph, node, inputs, placement))
            steps[-1].frees = self._dead_after(node)
            if (
                node.op.takes_batches
                or isinstance(node.op, Scoped)
                or not all(s.is_concrete for s in placement.outputs)
            ):
                break

        while position < len(self._nodes) and self._nodes[position] in staged:
            position += 1
        following = None
        if position < len(self._nodes):
            staged = frozenset(node for node in staged if node.index > self._nodes[position].index)
            following = self._cursors.setdefault((position, staged), _Cursor(position, staged))
        if len(reads) != len(cursor.reads):
            cursor.segments, cursor.reads = {}, tuple(reads.items())
        if len(cursor.segments) >= _SEGMENTS_PER_CURSOR:
            del cursor.segments[next(iter(cursor.segments))]
        segment = cursor.segments[cursor.signature(env)] = _Segment(steps, following)
        return segment

    def _dead_after(self, node: Node) -> list[int]:
        return [
            value
            for value in (*node.inputs, *node.outputs)
            if self._last_reader.get(value, node) is node and value not in self._kept_values
        ]
