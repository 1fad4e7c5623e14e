"""Cond and Loop. Their nets are functions, which see only their operands and give only their results.

A nested net's `external_input` names the operands in order, and its `external_output` the results. It is compiled once
for each family of shapes, and only what it returns is kept, so its operators fuse like those of any model.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from blobflow.operators.base import ExtensionOperator
from blobflow.operators.control.tensor_arrays import join_arrays
from blobflow.proto import NetDef
from blobflow.proto.errors import DTypeError, NetError, counted, raise_all
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import analyse
from blobflow.runtime.devices import CPU, move
from blobflow.runtime.ir.dims import conflict, product, unify
from blobflow.runtime.ir.spec import UNKNOWN, Kind, Spec
from blobflow.runtime.ir.symbolic import is_symbolic
from blobflow.runtime.ir.values import Checked
from blobflow.runtime.memory.blobs import spec_of
from blobflow.runtime.memory.bounded_cache import BoundedCache
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import Port, Scoped, Site
from blobflow.runtime.op.context import Context, Executor
from blobflow.runtime.op.cost import uncounted
from blobflow.runtime.op.registry import register

# Limits on the fixed-point shape analysis of loops, whose cost is the rounds to the power of the nesting depth. Past
# them, the shapes that a loop writes are unknown until it runs.
MOST_ROUNDS = 6
MOST_LOOPS_DEEP = 2
_CACHED_ANALYSES = 16


def check_condition(spec: Spec) -> None:
    if spec.is_known and (spec.kind is not Kind.TENSOR or spec.dtype != bool or conflict(product(spec.shape), 1)):
        raise DTypeError(f"the condition must be one bool, but is {spec}")


def holds(condition: Checked) -> bool:
    if type(condition) is np.ndarray and condition.size == 1 and isinstance(held := condition.item(), bool):
        return held
    if getattr(condition, "size", 0) != 1 or condition.dtype != bool:
        check_condition(spec_of(condition))
    return bool(move(condition, CPU).item())


def either(a: Spec, b: Spec) -> Spec:
    """Returns the most specific spec that describes both `a` and `b`."""
    if a == b and a.is_known == b.is_known:
        return a
    if a.kind is b.kind is Kind.ARRAY:
        return join_arrays(a, b)
    if not (a.kind is b.kind is Kind.TENSOR and a.dtype is not None and b.dtype is not None and a.dtype == b.dtype):
        return UNKNOWN
    if not (a.is_known and b.is_known) or (len(a.shape), a.ragged, a.lod_level) != (
        len(b.shape),
        b.ragged,
        b.lod_level,
    ):
        return Spec(dtype=a.dtype)
    return a.but(shape=[unify(x) if x == y else None for x, y in zip(a.shape, b.shape, strict=True)], value=None)


def _plain(spec: Spec) -> Spec:
    """Drops what holds only in the enclosing segment: its elements, its symbolic sizes and its device."""
    shape = spec.shape and [None if is_symbolic(size) else size for size in spec.shape]
    return spec.but(shape=shape, value=None, device="cpu")


class Subnet:
    """A nested net that is called with operands. The first `varying` of them are new at every call."""

    def __init__(self, role: str, net: NetDef, site: Site, operands: int, varying: int, results: int) -> None:
        self._parameters, self._results = list(net.external_input), list(net.external_output)
        if len(set(self._parameters)) != operands or len(self._parameters) != operands:
            raise NetError(f"{role} must have a distinct external_input for each of {counted(operands, 'operand')}")
        if len(self._results) != results:
            raise NetError(f"{role} has {len(self._results)} in external_output, but needs {results}")
        self.graph = graph = Graph(site.inherit(net), site.sandbox).checked()
        for name in {*graph.inputs, *self._results} - {*self._parameters}:
            if name in graph.inputs or name not in graph.written:
                raise NetError(f'{role} uses "{name}", which is neither its operand nor its own result')
        for node in graph.nodes:
            if node.op.takes_batches or node.op.makes_handle or isinstance(node.op, Scoped):
                raise NetError(f"{role} has a {node.type}, which needs a workspace", "use If or While around it")
        self._varying = self._parameters[:varying]
        graph.mark_varying(self._varying)
        self._analyses = BoundedCache[str, list[Spec]](_CACHED_ANALYSES)
        self._compiled: tuple[object, Executor] | None = None

    def result_specs(self, operands: Sequence[Spec]) -> list[Spec]:
        """Infers the results. A mistake makes them unknown, since the net may never run on such operands."""
        if (results := self._analyses.get(key := repr(operands))) is None:
            given = dict(zip(self._parameters, operands, strict=True))
            specs, written = analyse(self.graph, given, "cpu").specs, self.graph.written
            results = [_plain(specs[written[n]] or UNKNOWN) if n in written else given[n] for n in self._results]
            self._analyses.put(key, results)
        return results

    def function(self, context: Context, operands: Sequence[Checked]) -> Callable[[Sequence[Checked]], list[Checked]]:
        """Returns the net as a function of its varying operands. The others stay as they are in `operands`."""
        compiled, compiler = self._compiled, context.shared.compile_subnet
        if compiled is None or compiled[0] is not compiler:
            compiled = self._compiled = compiler, compiler(self.graph, self._results)
        nested = context.nested(dict(zip(self._parameters, operands, strict=True)))
        return compiled[1].function(nested, self._varying, self._results)


class _Calling(ExtensionOperator):
    inputs = (
        Port("condition", anywhere=True),
        Port("operands", kinds=(), optional=True, variadic=True, anywhere=True, ragged=True),
    )
    outputs = (Port("results", kinds=(), optional=True, variadic=True),)
    pure = False  # what it runs depends on values, so it cannot be folded, hoisted or captured
    contextual = True
    cost = uncounted

    @cached_property
    def subnets(self) -> Sequence[Subnet]:
        raise NotImplementedError

    @cached_property
    def loops_deep(self) -> int:
        inner = [node.op for subnet in self.subnets for node in subnet.graph.nodes if isinstance(node.op, _Calling)]
        return max((op.loops_deep for op in inner), default=0) + isinstance(self, Loop)

    def check(self) -> None:
        if self.site.inputs:
            raise_all([error for subnet in self.subnets for _, error in subnet.graph.errors])

    def _delivered(self, results: Sequence[Checked]) -> tuple[Checked, ...]:
        return tuple([move(result, self.site.device) for result in results])


@register
class Cond(_Calling):
    """The results of `then_net` on the operands if the condition is true, else those of `else_net`."""

    then_net: NetDef = arg(doc="The net for true. Its external inputs are the operands, and its outputs the results.")
    else_net: NetDef = arg(doc="The net for false, with as many inputs and outputs.")
    num_weights: int = arg(default=0, ge=0, doc="How many of the last operands seldom change, so that they are packed.")

    @cached_property
    def subnets(self) -> Sequence[Subnet]:
        operands, results = len(self.site.inputs) - 1, len(self.site.outputs)
        varying = max(operands - self.num_weights, 0)
        nets = {"else_net": self.else_net, "then_net": self.then_net}
        return [Subnet(role, net, self.site, operands, varying, results) for role, net in nets.items()]

    def infer(self, condition: Spec, *operands: Spec) -> list[Spec]:
        check_condition(condition)
        given = list(map(_plain, operands))
        return list(map(either, *(subnet.result_specs(given) for subnet in self.subnets)))

    def run(self, context: Context, condition: Checked, *operands: Checked) -> Any:
        return self._delivered(self.subnets[holds(condition)].function(context, operands)(operands))


@register
class Loop(_Calling):
    """Runs `body` while the condition is true. The results are the last values of as many of the first operands.

    The body takes all the operands. It gives the next condition, and then the next values of those that are carried.
    """

    body: NetDef = arg(doc="One iteration. Its external inputs are the operands.")

    @cached_property
    def subnets(self) -> Sequence[Subnet]:
        operands, carried = len(self.site.inputs) - 1, len(self.site.outputs)
        if carried > operands:
            raise NetError(f"it has {counted(carried, 'output')}, but only {counted(operands, 'operand')} to carry")
        return [Subnet("body", self.body, self.site, operands, carried, carried + 1)]

    def infer(self, condition: Spec, *operands: Spec) -> list[Spec]:
        check_condition(condition)
        count, given = len(self.site.outputs), list(map(_plain, operands))
        carried = given[:count]
        for _ in range(MOST_ROUNDS if self.loops_deep <= MOST_LOOPS_DEEP else 1):
            following, *results = self.subnets[0].result_specs([*carried, *given[count:]])
            check_condition(following)
            earlier, carried = carried, list(map(either, carried, results))
            if repr(carried) == repr(earlier):
                return carried
        return [UNKNOWN] * count

    def run(self, context: Context, condition: Checked, *operands: Checked) -> Any:
        body, values = self.subnets[0].function(context, operands), list(operands[: len(self.site.outputs)])
        while holds(condition):
            context.count_iteration(self)
            condition, *values = body(values)
        return self._delivered(values)
