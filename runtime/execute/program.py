"""The default executor: compiles the net once for each signature (the shapes and dtypes) of its inputs.

The net is cut into segments. A segment ends with an operator whose output shapes are known only after it runs, such as
a reader, whose last batch may be short. So every shape inside a segment is known. On a new signature, `_compile`
resolves the segment's operators into a `Block`, and `_code` rewrites it and lowers it to steps.

The sizes that change from one signature to the next become symbolic, so that later shapes are only bound.

Compilation is tiered. A segment becomes hot when its signature recurs, and is then compiled again with the costly
optimisations that change no bit: elementwise fusion and CUDA graphs. A family of shapes is fused from the start, so
its segments only gain their CUDA graphs.

In the body of a loop, the products that are the same in every iteration move to segments that only the first one runs.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter

import numpy as np

from blobflow.runtime import profile
from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.compile.passes.dataflow import constant_nodes, invariant_products, live_nodes
from blobflow.runtime.compile.passes.pushdown import PushdownPass
from blobflow.runtime.compile.passes.resolve import resolve_node
from blobflow.runtime.compile.rewrites import rewrite
from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.execute.capture import capture_runs
from blobflow.runtime.execute.interpreter import Interpreter, Settings
from blobflow.runtime.execute.lowering import lower
from blobflow.runtime.execute.read_step import ReadStep
from blobflow.runtime.execute.shape_families import ShapeFamily, varying_axes, with_symbols
from blobflow.runtime.execute.steps import Env, Runnable
from blobflow.runtime.execute.weight_cache import WeightCache
from blobflow.runtime.ir.spec import Spec, altered
from blobflow.runtime.ir.symbolic import SizeScope, has_symbols
from blobflow.runtime.ir.values import Checked, Value
from blobflow.runtime.memory.blobs import freeze, signature_of
from blobflow.runtime.memory.bounded_cache import BoundedCache
from blobflow.runtime.native.memory import Memory
from blobflow.runtime.op.base import Scoped
from blobflow.runtime.op.context import Context
from blobflow.runtime.op.registry import is_built_in
from blobflow.runtime.threads import gc_pause
from blobflow.runtime.threads.forks import new_lock
from blobflow.runtime.transforms.per_sample import PerSample
from blobflow.runtime.transforms.reading import Pushdown, Reading

_SEGMENTS_PER_CURSOR = 64
_FAMILIES_PER_CURSOR = 32
_MAX_RUNS_UNTIL_HOT = 32
_FREE_MISSES = 8
_MANY_READS = 12


@dataclass(eq=False)
class _Cursor:
    """A position in the net where a segment starts, with the segments compiled for it."""

    start: int
    staged: frozenset[Node]  # later operators that a reader has already computed
    reads: tuple[tuple[int, bool], ...] = ()  # (value, whether its elements count too) for each value in the signature
    # By signature. Those that are cheap to make again are evicted first: not yet hot, or only bound.
    segments: BoundedCache[Hashable, "_Segment"] = field(
        default_factory=lambda: BoundedCache(_SEGMENTS_PER_CURSOR, lambda s: s.runs_until_hot >= 0 or s.is_bound)
    )
    signatures: int = 0  # how many have been compiled here; the more, the longer a segment takes to become hot

    example: dict[int, Spec | None] | None = None  # the inputs of the last segment, if sizes may be symbolic in it
    varying: dict[int, set[int]] = field(default_factory=dict)  # the axes on which inputs have been seen to differ
    families: list[tuple[ShapeFamily, "_Segment"]] = field(default_factory=list)  # each with a segment to copy
    misses: int = 0  # new signatures since the last one that a family already served

    recent: "_Segment | None" = None  # the last to run

    def clear(self) -> None:
        self.segments.clear()
        self.recent = None
        self.families, self.example, self.varying = [], None, {}

    def runs_until_hot(self) -> int:
        """Counts a new signature, and returns how often it must recur."""
        self.signatures += 1
        return min(1 + (self.signatures - 1) // 4, _MAX_RUNS_UNTIL_HOT)

    def may_compile_family(self) -> bool:
        """Counts a miss. Where guards tie each family to one shape, a symbolic compilation only costs more."""
        self.misses += 1
        return self.misses <= _FREE_MISSES or self.misses.bit_count() == 1

    def signature(self, env: Env) -> tuple[Hashable, ...]:
        return _signature(self.reads, env)


def _signature(reads: Sequence[tuple[int, bool]], env: Env) -> tuple[Hashable, ...]:
    return tuple(
        [
            (held.shape, held.dtype)
            if type(held := env[value]) is np.ndarray and not by_value
            else signature_of(held, by_value)
            for value, by_value in reads
        ]
    )


@dataclass
class _Code:
    """A segment ready to run: its steps, and the length of the environment that they need."""

    steps: list[Runnable]
    slots: int
    may_improve: bool = False  # when it is compiled as hot


@dataclass
class _Segment:
    block: Block  # before the rewrites
    code: _Code
    following: _Cursor | None
    runs_until_hot: int  # -1 once the segment has been compiled as hot
    captured: Callable[[], list[Runnable]] | None = None  # makes the hot steps, if it was bound from a family
    is_bound: bool = False  # from a family, and never to be captured
    matches: Callable[[Env], bool] | None = None  # True only for its signature, and quicker than computing that


def _native_matcher(segment: _Segment, reads: Sequence[tuple[int, bool]], env: Env) -> Callable[[Env], bool]:
    arrays = {v: held for v, by_value in reads if type(held := env[v]) is np.ndarray and not by_value}
    if segment.block.uses_gpu or len(arrays) < 2 or all(step.label for step in segment.code.steps):
        return lambda env: False  # LLVM is slow to load, so it is used only where a launch has loaded it
    from blobflow.runtime.native.launch import matcher

    differ, pick, others = matcher([*arrays.values()]), itemgetter(*arrays), [r for r in reads if r[0] not in arrays]
    signature = _signature(others, env)
    return lambda env: not differ(*pick(env)) and _signature(others, env) == signature


class Program(Interpreter):
    """An executor that caches compiled segments. Threads may share it; only one compiles at a time."""

    def __init__(
        self, graph: Graph, settings: Settings, wanted: Collection[str] | None = None, store_wanted: bool = True
    ) -> None:
        super().__init__(graph, settings, wanted, store_wanted)
        self._repeats = not store_wanted  # a model or a stream, which is expected to run many times
        self._kept_values = set(self.kept.values())
        state = {value for name, value in self.kept.items() if name in graph.inputs}
        self._only_kept = self._kept_values - state if wanted is None else set()
        self._nodes: list[Node] | None = None  # the live nodes that are not constant; set by the first run
        self._hoisted = 0  # how many of those come first because they are the same in every iteration of a loop
        self._live: set[Node] = set()
        self._last_consumer: dict[int, Node] = {}
        self._invariant = {value for name, value in graph.inputs.items() if name not in graph.written}
        self._first = _Cursor(0, frozenset(), tuple((v, v in self._by_value) for v in graph.inputs.values()))
        self._cursors: dict[tuple[int, frozenset[Node]], _Cursor] = {}
        self._transforms: dict[Hashable, ReadStep.Binding] = {}
        self._weight_cache, self._memory = WeightCache(), Memory()
        self._compiling = new_lock()
        self.last_steps: Sequence[Runnable] = ()  # those of the last run, if it had only one segment

    def fix_weights(self, weights: Mapping[str, Value]) -> None:
        super().fix_weights(weights)
        self._first.reads = tuple((value, value in self._by_value) for _, value in self._inputs)

    def _execute(self, env: Env, context: Context) -> None:
        cursor: _Cursor | None = self._first
        while cursor is not None:
            recent, segment = cursor.recent, self._run_segment(cursor, env, context)
            lasts = segment is recent or not segment.is_bound  # a shortcut for changing shapes would only miss
            self.last_steps = segment.code.steps if lasts and cursor is self._first and not segment.following else ()
            cursor = segment.following

    def _run_segment(self, cursor: _Cursor, env: Env, context: Context) -> _Segment:
        segment = recent = cursor.recent
        if not (recent and recent.matches and recent.matches(env)):
            segment = cursor.segments.get(cursor.signature(env))
            if segment and segment is recent and not segment.matches and len(cursor.reads) >= _MANY_READS:
                segment.matches = _native_matcher(segment, cursor.reads, env)
        if segment is None:
            with self._compiling, gc_pause.paused_for(len(self.graph.nodes)):
                if segment := self._bind(cursor, env):
                    cursor.misses = 0
                else:
                    segment = self._compile(cursor, env, context)
        elif segment.runs_until_hot >= 0:
            self._warm(segment)
        cursor.recent = segment
        if self._constants and cursor is self._first:
            self._add_constants(env)
        self._run_code(segment.code, env, context)
        return segment

    def _repeater(self, fixed: Env, varying: Sequence[int], context: Context) -> Callable[[Env], None]:
        """Later calls skip the hoisted nodes, and while shapes repeat, they go straight to the steps of the last."""
        signature_in = partial(_signature, [(value, value in self._by_value) for value in varying])
        start, known, steps = self._first, None, list[Runnable]()

        def execute(env: Env) -> None:
            nonlocal start, known, steps
            if (signature := signature_in(env)) == known and not profile.active:
                for step in steps:
                    step.run(env, context)
                return
            cursor: _Cursor | None = start
            while cursor is not None:
                segment = self._run_segment(cursor, env, context)
                if segment.following and segment.following.start == self._hoisted:
                    start, fixed[:] = segment.following, env
                elif cursor is start and not segment.following and segment.runs_until_hot < 0:
                    code = segment.code
                    self._add_constants(fixed)
                    fixed.extend([None] * (code.slots - len(fixed)))
                    known, steps = signature, code.steps
                cursor = segment.following

        return execute

    def depends_only_on(self, values: Collection[int]) -> bool:
        """Whether the shapes and dtypes of these inputs are all that chooses the first segment."""
        return all(value in values and not by_value for value, by_value in self._first.reads)

    def _run_code(self, code: _Code, env: Env, context: Context) -> None:
        named = len(self.graph.names)
        if code.slots > named:
            env[named:] = [None] * (code.slots - named)
        if profile.active:
            profile.active.run(self.graph.name, code.steps, env, context)
        else:
            for step in code.steps:
                step.run(env, context)

    def _warm(self, segment: _Segment) -> None:
        """Counts a run of a segment that is not hot yet, and recompiles it as hot when the count runs out."""
        with self._compiling:
            segment.runs_until_hot -= 1
            if segment.runs_until_hot == 0:
                with gc_pause.paused_for(len(segment.block.calls)):
                    segment.runs_until_hot, segment.code, segment.matches = -1, self._hot_code(segment), None

    def _hot_code(self, segment: _Segment) -> _Code:
        if segment.captured is None:
            return self._code(segment.block, hot=True)
        return _Code(segment.captured(), segment.code.slots) if self._captures() else segment.code

    def _captures(self) -> bool:
        return "graphs" not in self.settings.without and not profile.active  # a profile times each operator

    def _code(self, source: Block, hot: bool) -> _Code:
        block, lowered = self._lowered(source, hot)
        steps = capture_runs(block, lowered) if hot and self._captures() else [step for _, step in lowered]
        return _Code(steps, block.slots, block.may_improve or block.uses_gpu)

    def _lowered(self, source: Block, hot: bool) -> tuple[Block, list[tuple[Call | None, Runnable]]]:
        """Rewrites a copy of `source`, and lowers it to steps."""
        calls = list(map(altered, source.calls))
        block = replace(source, calls=calls, specs=dict(source.specs), hot=hot, formats={}, refusals=[])
        with np.errstate(all="ignore"):
            rewrite(block)
        return block, lower(self.graph, block, self._weight_cache)

    def _prepare(self, env: list[Checked], context: Context) -> None:
        """Checks the whole net for new inputs. The first call also drops dead operators and folds constants."""
        layouts, without = self._layouts, self.settings.without
        self._check(env)
        if self._layouts != layouts:
            for cursor in (self._first, *self._cursors.values()):
                cursor.clear()
        if self._nodes is None:
            live = self.graph.nodes if "dead_values" in without else live_nodes(self.graph, self._kept_values)
            constants = set() if "constants" in without else set(constant_nodes(self.graph, self.analysis))
            folded = self._blank.copy()
            self.interpret([node for node in live if node in constants], folded, context, "cpu")
            blank = [freeze(value) for value in folded]
            numbers = [value for value, held in enumerate(folded) if held is not None and self._blank[value] is None]
            nodes = [node for node in live if node not in constants and node not in self._opened]
            self._invariant.update(numbers)
            if not self.settings.by_value and "weights" not in without:
                hoisted = invariant_products(nodes, self._invariant, self.analysis)
                self._invariant.update(value for node in hoisted for value in node.outputs)
                self._hoisted, nodes = len(hoisted), list(dict.fromkeys([*hoisted, *nodes]))
            self._live = set(nodes)
            self._last_consumer = {value: node for node in nodes for value in node.inputs}
            known = dict.fromkeys(numbers)
            self._blank, self._constants, self._nodes = blank, known, nodes  # together, whatever interrupts
        self._add_constants(env)

    def _add_constants(self, env: Env) -> None:
        """Puts the folded constants in an environment that was created before they were folded."""
        if self._constants and env[next(iter(self._constants))] is None:
            for value in self._constants:
                env[value] = self._blank[value]

    def _bind(self, cursor: _Cursor, env: Env) -> _Segment | None:
        """Returns the segment for the values in `env` if their shapes are of a family that has been compiled."""
        signature = cursor.signature(env)
        by_value = dict(zip((value for value, _ in cursor.reads), signature, strict=True))
        for family, segment in cursor.families:
            if binding := family.bind(by_value, partial(self._spec, env=env)):
                bound = altered(
                    segment, code=_Code(binding.steps, segment.code.slots), is_bound=not segment.code.may_improve
                )
                if segment.code.may_improve:
                    bound.runs_until_hot, bound.captured = cursor.runs_until_hot(), binding.captured
                cursor.segments.put(signature, bound)
                return bound
        return None

    def _compile(self, cursor: _Cursor, env: Env, context: Context) -> _Segment:
        """Compiles the segment at `cursor` for the values in `env`, and caches it under their signature."""
        if cursor is self._first:
            self._prepare(env, context)
        if (
            cursor.example
            and cursor.may_compile_family()
            and (segment := self._compile_family(cursor, cursor.example, env))
        ):
            return segment
        reads = dict(cursor.reads)
        block, following = self._block(cursor, env, {}, reads)
        # On a GPU, the plain kernels of a large net take longer to compile than the tuned ones do to plan.
        hot = self._repeats and not cursor.signatures and block.uses_gpu
        code, runs_until_hot = self._code(block, hot), cursor.runs_until_hot()
        segment = _Segment(block, code, following, runs_until_hot if code.may_improve and not hot else -1)
        if len(reads) != len(cursor.reads):
            cursor.clear()
            cursor.reads = tuple(reads.items())
        if "symbolic_shapes" not in block.without and all(map(_takes_any_shape, block.calls)):
            cursor.example = {value: self._spec(value, env) for value in reads}
        cursor.segments.put(cursor.signature(env), segment)
        return segment

    def _compile_family(self, cursor: _Cursor, example: Mapping[int, Spec | None], env: Env) -> _Segment | None:
        """Compiles the segment with symbols for the sizes that have varied. Returns None if there are none."""
        for value, spec in example.items():
            if axes := varying_axes(spec, self._spec(value, env)):
                cursor.varying[value] = cursor.varying.get(value, set()) | axes
        scope, reads = SizeScope(), dict(cursor.reads)
        specs = with_symbols(scope, {value: self._spec(value, env) for value in cursor.varying}, cursor.varying)
        if not any(has_symbols(spec.shape) for spec in specs.values()):
            return None
        block, following = self._block(cursor, env, dict(specs), reads)
        if len(reads) != len(cursor.reads) or not all(map(_takes_any_shape, block.calls)):
            return None
        rewritten, lowered = self._lowered(replace(block, is_symbolic=True), hot=True)
        segment = _Segment(block, _Code([], rewritten.slots, rewritten.uses_gpu), following, -1)
        fixed = {value: known for value, known in zip(reads, cursor.signature(env), strict=True) if value not in specs}
        family = ShapeFamily(scope, specs, fixed, rewritten, lowered)
        cursor.families = [(family, segment), *cursor.families[: _FAMILIES_PER_CURSOR - 1]]
        return self._bind(cursor, env)

    def _block(
        self, cursor: _Cursor, env: Env, specs: dict[int, Spec | None], reads: dict[int, bool]
    ) -> tuple[Block, _Cursor | None]:
        calls, following = self._resolve(cursor, env, specs, reads)
        inside, settings = {call.node for call in calls}, self.settings
        read_later = {v for v in specs if self._last_consumer.get(v, next(iter(inside), None)) not in inside}
        constants = {value: self._blank[value] for value in specs if type(self._blank[value]) is np.ndarray}
        block = Block(
            calls,
            specs,
            read_later | self._kept_values.intersection(specs),
            self._invariant,
            len(self.graph.names),
            settings.precision,
            False,
            settings.without,
            self._memory,
            constants,
            constants if self._has_all_weights else self._invariant,
            self._only_kept - read_later,
            self._has_all_weights,
        )
        return block, following

    def _resolve(
        self, cursor: _Cursor, env: Env, specs: dict[int, Spec | None], reads: dict[int, bool]
    ) -> tuple[list[Call], _Cursor | None]:
        """Returns the segment's calls, and the cursor of the next segment, or None at the end of the net.

        It fills `specs`, and adds to `reads` each value of `env` that the result depends on.
        """
        assert self._nodes is not None
        # The memo of the resolver would compare the symbols of two scopes.
        nodes, resolve = (
            self._nodes,
            partial(resolve_node, self.graph, override=self.override) if specs else self._resolver,
        )

        def spec(value: int) -> Spec | None:
            if value not in specs:
                specs[value] = self._spec(value, env)
                if self._blank[value] is None:
                    reads[value] = value in self._by_value
            return specs[value]

        pushdown_pass = PushdownPass(
            self.graph,
            self.override,
            self._live,
            self._kept_values,
            lambda v: spec(v) if v in self._invariant else None,
        )
        calls: list[Call] = []
        staged, position = cursor.staged, cursor.start
        while position < len(nodes):
            node = nodes[position]
            position += 1
            if node in staged:
                continue
            inputs = [spec(value) for value in node.inputs]
            placement = resolve(node, inputs)
            specs.update(zip(node.outputs, placement.outputs, strict=True))
            calls.append(Call(node, node.inputs, node.outputs, placement.device, placement))
            if isinstance(node.op, Reading) and inputs[0]:
                batched = node.op.batch(inputs[0]) != 0
                is_off = "staging" in self.settings.without
                pushed, pushdown = ([], Pushdown()) if is_off else pushdown_pass.run(node, placement, batched)
                staged |= frozenset(pushed)
                calls[-1].step = ReadStep(self.graph, node, inputs, placement, pushed, pushdown, self, self._transforms)
            if (
                node.op.takes_batches
                or isinstance(node.op, Scoped)
                or position == self._hoisted
                or not all(s.is_concrete for s in placement.outputs)
            ):
                break

        while position < len(nodes) and nodes[position] in staged:
            position += 1
        if position == len(nodes):
            return calls, None
        staged = frozenset(node for node in staged if node.index > nodes[position].index)
        return calls, self._cursors.setdefault((position, staged), _Cursor(position, staged))


def _takes_any_shape(call: Call) -> bool:
    """Whether a call may be compiled with symbolic sizes."""
    op = call.node.op
    if isinstance(op, PerSample) and call.placement and any(0 in (s.shape or ()) for s in call.placement.outputs):
        return False  # with no sample to look at, it takes sizes from its specs when it runs, and those are not bound
    return not call.opaque and is_built_in(op) and not op.takes_batches
