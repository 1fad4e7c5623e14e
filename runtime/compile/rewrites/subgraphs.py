"""Subgraph fusion on a GPU: replaces several operators by one kernel that is chosen by what they compute.

The operators' plain kernels are traced into the primitives of `native/nodes.py`, so a normalisation or an attention
looks the same whichever operators spell it. Such kernels round differently, so they are used from the first run.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from blobflow.proto.errors import Error
from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.devices import Gpu, get_device
from blobflow.runtime.ir.formula import Untraceable
from blobflow.runtime.ir.spec import DType, Spec
from blobflow.runtime.ir.symbolic import has_symbols, is_symbolic
from blobflow.runtime.ir.templates import Template
from blobflow.runtime.memory.bounded_cache import BoundedCache
from blobflow.runtime.native.nodes import FILL, INPUT, REDUCTIONS, VIEWS, Node
from blobflow.runtime.native.tracing import Tensor, Trace, broadcast_shape
from blobflow.runtime.op.base import Operator, Port
from blobflow.runtime.op.registry import is_built_in
from blobflow.runtime.op.tuning import PLAIN, KernelRequest, precision_on, subgraph_choosers
from blobflow.runtime.threads.forks import module_lock

MATMUL = "matmul"  # the kind of a node whose two inputs are batches of matrices, with its own batch axes
_MAX_CALLS = 32
# What `_Search._kinds` has found, for all nets and shapes. Each result is in a tuple, since it may be None.
_kinds_by_operator: BoundedCache[Hashable, tuple[set[str] | None]] = BoundedCache(1024)
_caching = module_lock()


@dataclass(frozen=True)
class Subgraph:
    """Operators with one result. The attribute of an INPUT node is its position among the request's inputs.

    Sizes may be symbolic, in shapes and as the attribute of a FILL node.
    """

    operators: Sequence[Operator]
    result: Node


class _UfuncTrace(Trace):
    """Records every ufunc as a node, where the CPU's trace would lower some of them to its own kernels."""

    primitives = {member.__name__ for member in vars(np).values() if isinstance(member, np.ufunc)}

    def tensor(self, value: Any, dtype: Any = None) -> Tensor:
        """A size in float32, such as a mean's divisor, is one node whether it is symbolic or a number."""
        if is_symbolic(value) and dtype == np.float32:
            return self.node(FILL, (), value, (), np.dtype(dtype))
        return super().tensor(value, dtype)

    def add(self, name: str, dtype: DType, *arguments: int) -> Tensor:
        if name != MATMUL:
            return super().add(name, dtype, *arguments)
        a, b = (Tensor(self, self.nodes[number]) for number in arguments)
        if min(a.ndim, b.ndim) < 2:
            raise Untraceable
        batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
        operands = [x.broadcast_to((*batch, *x.shape[-2:])) for x in (a, b)]
        return self.node(MATMUL, operands, None, (*batch, a.shape[-2], b.shape[-1]), dtype)


def fuse_subgraphs(block: Block) -> None:
    search = _Search(block)
    # Groups around products go first, since a softmax would otherwise be fused without them.
    for groups_ending_at in (search.around_products, search.around_reductions):
        for root in reversed(search.candidates):
            for group in groups_ending_at(root):
                if fused := search.fused(group):
                    search.replaced |= dict.fromkeys(group) | {root: fused}
                    break
    block.calls = [kept for call in block.calls if (kept := search.replaced.get(call, call))]


def _is_candidate(block: Block, call: Call) -> bool:
    op = call.node.op
    if not (call.placement and call.device != "cpu" and call.key is None and op.fusable and op.pure):
        return False
    gpu = get_device(call.device)
    return isinstance(gpu, Gpu) and gpu.runs_cuda and is_built_in(op) and block.is_dense(call)


class _Search:
    """Finds the groups of calls of which only the last one's first output is needed outside."""

    def __init__(self, block: Block) -> None:
        self._block, self._consumers = block, block.consumers()
        self.candidates = [call for call in block.calls if _is_candidate(block, call)]
        self.replaced: dict[Call, Call | None] = {}  # a group's last call by the fused one, and its others by None
        self._producers = {value: call for call in self.candidates for value in call.outputs}
        self._positions = {call: position for position, call in enumerate(self.candidates)}
        self._known_kinds: dict[Call, set[str] | None] = {}
        self._descriptions: dict[Call, Hashable] = {}
        self._fused: dict[Hashable, tuple[Call, list[int]] | None] = {}  # each with the numbers of its inputs
        self._after_reductions = self._dependent_on(REDUCTIONS, self.candidates)  # no other call can end a group

    def around_products(self, root: Call) -> Iterator[list[Call]]:
        """Yields groups of two products with a reduction between them, from the largest to the smallest."""
        if root not in self._after_reductions:
            return
        tail = self._grown(root, lambda call, kinds: kinds <= {*VIEWS, MATMUL}, stops_at={MATMUL})
        if not (tail and self._computes(tail[0], {MATMUL})):
            return
        producer = self._producers.get(tail[0].inputs[0])
        middle = self._grown(producer, lambda call, kinds: True, {MATMUL}, tail) if producer else []
        core = {*self._dependent_on({MATMUL}, middle), *tail}
        if any(self._computes(call, REDUCTIONS) for call in core):
            yield from self._widened(root, core, ({*VIEWS, "multiply", "divide"}, VIEWS, set()))

    def around_reductions(self, root: Call) -> Iterator[list[Call]]:
        """Yields groups with a reduction and no product, from the largest to the call by itself."""
        if root not in self._after_reductions:
            return
        group = self._grown(root, lambda call, kinds: MATMUL not in kinds)
        if core := self._dependent_on(REDUCTIONS, group):
            ahead = {kind for call in group for kind in self._kinds(call) or ()} - REDUCTIONS.keys()
            yield from self._widened(root, core, (ahead, ahead - {"transpose"}, set()))
            if len(core) > 1 and self._computes(root, REDUCTIONS):
                yield [root]

    def _widened(self, root: Call, core: Set[Call], choices: Iterable[Set[str]]) -> Iterator[list[Call]]:
        """Yields the core with the calls ahead of it that compute only some kinds of node, for each choice of those."""
        last = None
        for ahead in choices:
            group = self._grown(root, lambda call, kinds: call in core or kinds <= ahead)  # noqa: B023 (called at once)
            if group != last:
                yield (last := group)

    def _grown(
        self,
        root: Call,
        accepts: Callable[[Call, set[str]], bool],
        stops_at: Set[str] = frozenset(),
        after: Sequence[Call] = (),
    ) -> list[Call]:
        """Returns `root` and its accepted producers in order. The calls in `after` may read their outputs too."""
        group, waiting = list(after), {root}
        while waiting and len(group) < _MAX_CALLS:
            waiting.remove(call := max(waiting, key=self._positions.__getitem__))
            if call in self.replaced or not self._is_private(call.outputs if group else call.outputs[1:], group):
                continue
            if call.device == root.device and (kinds := self._kinds(call)) is not None and accepts(call, kinds):
                group.append(call)
                if kinds.isdisjoint(stops_at):
                    waiting.update(self._producers[value] for value in call.inputs if value in self._producers)
        return group[len(after) :][::-1]

    def _dependent_on(self, kinds: Iterable[str], group: Sequence[Call]) -> set[Call]:
        """Returns the calls of the group that compute one of these kinds of node, or follow from one that does."""
        found: set[Call] = set()
        for call in group:
            if self._computes(call, kinds) or any(self._producers.get(value) in found for value in call.inputs):
                found.add(call)
        return found

    def _computes(self, call: Call, kinds: Iterable[str]) -> bool:
        return not (self._kinds(call) or set()).isdisjoint(kinds)

    def _is_private(self, values: Sequence[int], group: Sequence[Call]) -> bool:
        return all(
            v not in self._block.live_out and all(c in group for c in self._consumers.get(v, ())) for v in values
        )

    def _kinds(self, call: Call) -> set[str] | None:
        """Returns the kinds of node that a call computes, or None if it cannot be traced.

        Reshapes and broadcasts are left out, since only they come and go with sizes other than 1.
        """
        if call not in self._known_kinds:
            specs: list[Any] = list(map(self._block.spec, call.inputs))
            traits = ((s.dtype, s.device, s.value is None, *[n == 1 for n in s.shape]) for s in specs)
            key = self._description(call), *traits
            if (known := _kinds_by_operator.get(key)) is None:
                traced = _traced(lambda value: Template(self._block.spec(value)).with_hints(), [call])
                nodes = traced[0].tracer.nodes if traced else []
                known = ({node.kind for node in nodes if node.inputs} - {"reshape", "broadcast"} if traced else None,)
                with _caching:
                    _kinds_by_operator.put(key, known)
            self._known_kinds[call] = known[0]
        return self._known_kinds[call]

    def _description(self, call: Call) -> Hashable:
        if call not in self._descriptions:
            self._descriptions[call] = repr(call.node.op), len(call.outputs)
        return self._descriptions[call]

    def fused(self, group: Sequence[Call]) -> Call | None:
        """Returns one call for the group if there is a kernel for it. A model's repeated layers share theirs."""
        numbers: dict[int, int] = {}
        wiring = [numbers.setdefault(v, len(numbers)) for call in group for v in (*call.inputs, *call.outputs)]
        values = list(numbers)
        key = *map(self._description, group), *wiring, *map(_key_of, map(self._block.spec, values))
        if key not in self._fused:
            found = _fused(self._block, group)
            self._fused[key] = (found, [numbers[value] for value in found.inputs]) if found else None
        if (known := self._fused[key]) is None:
            return None
        inputs, merged = tuple(values[number] for number in known[1]), tuple(call.node for call in group[1:])
        return replace(known[0], node=group[0].node, inputs=inputs, outputs=group[-1].outputs[:1], merged=merged)


def _key_of(spec: Spec) -> Hashable:
    """The text of its elements tells 0.0 from -0.0, and the elements themselves tell a symbol from its hint."""
    return spec.shape, spec.dtype, spec.device, repr(spec.value), *filter(is_symbolic, spec.value or ())


def _traced(spec_of: Callable[[int], Spec], group: Sequence[Call]) -> tuple[Tensor, list[int]] | None:
    """Returns the group's result and the values that it reads, or None if it cannot be traced."""
    trace, nodes, inputs = _UfuncTrace(), dict[int, Node](), list[int]()

    def argument(value: int, port: Port) -> Any:
        spec: Any = spec_of(value)
        is_known = spec.value is not None and all(isinstance(x, int | float) for x in spec.value)
        if is_known and port.host:
            dtype = object if port.by_value and has_symbols(spec.value) else spec.dtype
            return np.array(spec.value, dtype).reshape(spec.shape)
        if is_known and len(spec.value) == 1:
            return trace.tensor(spec.value[0], spec.dtype).reshape(spec.shape)
        if value not in nodes:
            if spec.device != group[0].device:
                raise Untraceable
            nodes[value] = trace.node(INPUT, (), len(inputs), spec.shape, spec.dtype).node
            inputs.append(value)
        return Tensor(trace, nodes[value])

    try:
        for call in group:
            op = call.node.op.placed(device=trace, specs=tuple(map(spec_of, call.inputs)))
            ends_in_sizes = len(call.outputs) > 1 and call.node.output_ports[-1].host
            if ends_in_sizes and spec_of(call.outputs[-1]).value is not None:
                op = op.placed(outputs=op.site.outputs[:-1])  # an array of sizes would specialise them
            given = [argument(value, port) for port, value in zip(call.node.input_ports, call.inputs, strict=True)]
            with np.errstate(all="ignore"):
                results = op.run(*given)
            for value, result in zip(call.outputs, results if type(results) is tuple else (results,), strict=False):
                nodes[value] = trace.tensor(result).node
    except (Untraceable, Error, TypeError):  # an operator's own error is raised when it runs
        return None
    return Tensor(trace, nodes[group[-1].outputs[0]]), inputs


def _fused(block: Block, group: Sequence[Call]) -> Call | None:
    """Returns the call of a kernel for the group, if there is one."""
    if (traced := _traced(block.spec, group)) is None:
        return None
    (result, inputs), outputs, device = traced, group[-1].outputs[:1], get_device(group[-1].device)
    specs, precision = list(map(block.spec, inputs)), precision_on(device, block.precision)
    request = KernelRequest(specs, [block.spec(outputs[0])], [PLAIN] * len(inputs), device, precision, block.hot)
    subgraph = Subgraph([call.node.op for call in group], result.node)
    recipe = next(filter(None, (choose(subgraph, request) for choose in subgraph_choosers)), None)
    kernel, choice = block.choose(recipe) if recipe else (None, None)
    if kernel is None:
        return None
    return Call(group[0].node, tuple(inputs), outputs, group[-1].device, kernel=kernel, choice=choice)
