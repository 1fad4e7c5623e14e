"""If, While and ONNXWhile, whose nets run on the blobs of the net around them, and Assert."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np

from blobflow.operators.base import Caffe2Operator, check_one_element
from blobflow.operators.control.subnets import MOST_LOOPS_DEEP, MOST_ROUNDS, check_condition, either, holds
from blobflow.proto import NetDef
from blobflow.proto.errors import DataError, NetError, counted, raise_all
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import analyse
from blobflow.runtime.devices import CPU, move
from blobflow.runtime.gradient import refuses, stops
from blobflow.runtime.ir.spec import UNKNOWN, Spec
from blobflow.runtime.ir.values import Array, Checked, Value
from blobflow.runtime.memory.blobs import spec_of
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, INDICES, INT64, Port, Scoped
from blobflow.runtime.op.context import Blobs, Context
from blobflow.runtime.op.cost import uncounted
from blobflow.runtime.op.registry import register

_OTHERS = Port("others", kinds=(), optional=True, variadic=True, anywhere=True, ragged=True)


def _merge(blobs: dict[str, Spec], *outcomes: dict[str, Spec]) -> None:
    merged: dict[str, Spec] = {}
    for outcome in outcomes:
        for name, spec in outcome.items():
            merged[name] = either(merged.get(name, spec), spec)
    blobs.update(merged)


class ControlFlow(Caffe2Operator, Scoped):
    inputs: ClassVar[tuple[Port, ...]] = (Port("condition"), _OTHERS)
    outputs = (Port("results", kinds=(), optional=True, variadic=True),)
    gradient = refuses("gradients through nested nets are not implemented")
    cost = uncounted
    reads_what_it_writes = False

    def nets(self) -> Sequence[NetDef | None]:
        raise NotImplementedError

    @cached_property
    def _nets(self) -> list[NetDef]:
        """The nested nets, which inherit this operator's device unless they name one. An absent net is empty."""
        nets = [NetDef() if net is None else net for net in self.nets()]
        return [self.site.inherit(net) for net in nets]

    @cached_property
    def _graphs(self) -> list[Graph]:
        return [Graph(net, self.site.sandbox, net.SerializeToString()) for net in self._nets]

    @cached_property
    def loops_deep(self) -> int:
        inner = [node.op for graph in self._graphs for node in graph.nodes if isinstance(node.op, ControlFlow)]
        return max((op.loops_deep for op in inner), default=0) + isinstance(self, While | ONNXWhile)

    @cached_property
    def _has_effects(self) -> bool:
        ops = [node.op for graph in self._graphs for node in graph.nodes]
        return any(op._has_effects if isinstance(op, ControlFlow) else not op.pure for op in ops)

    def check(self) -> None:
        raise_all([error for graph in self._graphs for _, error in graph.errors])
        self.set_trait("wraps", all(node.op.wraps for graph in self._graphs for node, _ in graph.batch_sources()))

    def reads(self) -> Sequence[str]:
        return [self.site.inputs[0], *(name for graph in self._graphs for name in graph.inputs)]

    def writes(self, net_blobs: Callable[[], Sequence[str]]) -> Sequence[str]:
        unnamed = net_blobs() if any(graph.writes_unnamed for graph in self._graphs) else ()
        return [*unnamed, *(name for graph in self._graphs for name in graph.written)]

    def takes_from(self) -> Collection[str]:
        return self._sources

    @cached_property
    def _sources(self) -> set[str]:
        return {name for graph in self._graphs for name, value in graph.inputs.items() if graph.gives_batches(value)}

    def run(self, context: Context, blobs: Blobs, condition: Value, *others: Value) -> None:
        context.share(self, blobs, self._has_effects)
        self.run_nets(context, condition)
        context.read_back(blobs, [*self.site.outputs, *blobs, *self.writes(tuple)])

    def run_nets(self, context: Context, condition: Value) -> None:
        raise NotImplementedError

    def _after(self, which: int, blobs: dict[str, Spec], certain: bool) -> dict[str, Spec]:
        """Returns the blobs' specs after one nested net has run. Shape errors count only if it is `certain` to run."""
        graph = self._graphs[which]
        analysis = analyse(graph, blobs, None)
        if certain:
            raise_all(analysis.errors)
        return blobs | {name: analysis.specs[value] or UNKNOWN for name, value in graph.written.items()}


@register
class If(ControlFlow):
    """Runs `then_net` if its first input is true, else `else_net`."""

    then_net: NetDef = arg(doc="The net for true.")
    else_net: NetDef | None = arg(default=None, doc="The net for false.")

    def nets(self) -> Sequence[NetDef | None]:
        return self.then_net, self.else_net

    def infer(self, blobs: dict[str, Spec], condition: Spec, *others: Spec) -> None:
        check_condition(condition)
        _merge(blobs, *(self._after(which, blobs, certain=False) for which in (0, 1)))

    def run_nets(self, context: Context, condition: Value) -> None:
        context.run_net(self._nets[0 if holds(condition) else 1])


@register
class While(ControlFlow):
    """Runs `cond_net`, and then `loop_net` if its first input is true, until it is not."""

    loop_net: NetDef = arg(doc="The body.")
    cond_net: NetDef | None = arg(default=None, doc="Computes the condition before each round.")

    def nets(self) -> Sequence[NetDef | None]:
        return self.cond_net, self.loop_net

    def infer(self, blobs: dict[str, Spec], condition: Spec, *others: Spec) -> None:
        blobs.update(self._after(0, blobs, certain=True))
        check_condition(blobs[self.site.inputs[0]])
        # each round can only make specs less specific
        for _ in range(MOST_ROUNDS if self.loops_deep <= MOST_LOOPS_DEEP else 0):
            earlier = dict(blobs)
            _merge(blobs, earlier, self._after(0, self._after(1, earlier, certain=False), certain=False))
            if blobs == earlier:
                return
        blobs.update((name, UNKNOWN) for graph in self._graphs for name in graph.written)

    def run_nets(self, context: Context, condition: Checked) -> None:
        test, body = self._nets
        while True:
            context.run_net(test)
            if not holds(context.blobs[self.site.inputs[0]]):
                return
            context.count_iteration(self)
            context.run_net(body)


@register
class ONNXWhile(ControlFlow):
    """ONNX's Loop, as Caffe2's ONNX backend emits it.

    The body's external inputs are the iteration's number, the condition and the carried values. Its external outputs
    are the next condition, the next values, and rows. The results are the last values, and the rows joined at axis 0.
    """

    inputs = (Port("trip_count", INT64), Port("condition", BOOL + INDICES), _OTHERS)
    ignored = ("save_scopes", "__control_inputs")
    body: NetDef = arg(doc="One iteration. It may also read the blobs around it.")
    has_trip_count: bool = arg(default=False, doc="End after `trip_count` iterations.")
    has_cond: bool = arg(default=False, doc="End once the condition is false.")
    num_loop_carried_deps: int = arg(
        default=-1, ge=-1, doc="How many of the other inputs are carried. By default, all."
    )
    disable_scopes: bool = arg(default=False, doc="What the body writes stays in the workspace.")

    def nets(self) -> Sequence[NetDef | None]:
        return (self.body,)

    @property
    def carried(self) -> int:
        return len(self.site.inputs) - 2 if self.num_loop_carried_deps < 0 else self.num_loop_carried_deps

    @cached_property
    def _parameters(self) -> list[str]:
        return list(self.body.external_input[: 2 + self.carried])

    def check(self) -> None:
        super().check()
        if not self.site.inputs:
            return
        graph, results = self._graphs[0], len(self.body.external_output) - 1
        if min(len(self.site.inputs), len(self._parameters)) - 2 < self.carried or results < self.carried:
            raise NetError(f"it or its body has too few inputs or outputs to carry {counted(self.carried, 'value')}")
        if len(self.site.outputs) != results:
            raise NetError(f"it has {counted(len(self.site.outputs), 'output')}, but its body gives {results}")
        for name in set(self.body.external_output[1:]) - {*graph.written, *graph.inputs, *self._parameters}:
            raise NetError(f'its body gives "{name}", which it never writes')

    def reads(self) -> Sequence[str]:
        return [name for name in self._graphs[0].inputs if name not in self._parameters]

    def writes(self, net_blobs: Callable[[], Sequence[str]]) -> Sequence[str]:
        return [name for name in self._graphs[0].written if self.disable_scopes and name not in self._parameters]

    def infer(self, blobs: dict[str, Spec], trip_count: Spec, condition: Spec, *others: Spec) -> None:
        for name, spec in (("trip_count", trip_count), ("condition", condition)):
            if spec.is_known:
                check_one_element(spec, name)
        carried, given = (
            [spec.but(value=None) for spec in others[: self.carried]],
            (Spec((), np.int64), Spec((1,), condition.dtype)),
        )
        results = [UNKNOWN] * len(self.site.outputs)
        for _ in range(MOST_ROUNDS if self.loops_deep <= MOST_LOOPS_DEEP else 0):
            after = self._after(0, blobs | dict(zip(self._parameters, (*given, *carried), strict=True)), certain=False)
            following = [after[name] for name in self.body.external_output[1:]]
            earlier, carried = carried, list(map(either, carried, following))
            if repr(carried) == repr(earlier):
                rows = following[self.carried :]
                results = carried + [Spec((None, *x.shape[1:]), x.dtype) if x.is_known else UNKNOWN for x in rows]
                break
        blobs.update(dict.fromkeys(self.writes(tuple), UNKNOWN))
        blobs.update(zip(self.site.outputs, results, strict=True))

    def run(self, context: Context, blobs: Blobs, *inputs: Checked) -> None:
        context.share(self, blobs, self._has_effects)
        trip_count, condition, *others = inputs
        scope: Checked = {name: blobs[name] for name in self.reads() if name in blobs}
        (test, *names), values = self.body.external_output, others[: self.carried]
        rows: list[list[Array]] = [[] for _ in names[self.carried :]]
        number, limit = 0, trip_count.item() if self.has_trip_count else None
        while (limit is None or number < limit) and (not self.has_cond or condition.item()):
            context.count_iteration(self)
            scope.update(zip(self._parameters, (np.array(number), condition.reshape(1), *values), strict=True))
            context.nested(scope).run_net(self._nets[0])
            number, condition = number + 1, move(scope.get(test, condition), CPU)
            check_one_element(spec_of(condition), "the body's condition")
            values = [scope[name] for name in names[: self.carried]]
            for collected, name in zip(rows, names[self.carried :], strict=True):
                collected.append(np.atleast_1d(move(scope[name], CPU)))
                if collected[-1].shape != collected[0].shape:
                    raise DataError(f'"{name}" has changed from shape {collected[0].shape} to {collected[-1].shape}')
        blobs.update((name, scope[name]) for name in self.writes(tuple) if name in scope)
        joined = (np.concatenate(collected) if collected else np.empty(0, np.int32) for collected in rows)
        blobs.update(zip(self.site.outputs, (*values, *joined), strict=True))


@register
class Assert(Caffe2Operator):
    """Fails unless every element of X is true, or not zero."""

    inputs = (Port("X", BOOL + INDICES),)
    pure = False
    host_only = True
    gradient = stops
    error_msg: str = arg(default="", doc="What the error says.")

    def infer(self, x: Spec) -> None:
        pass

    def run(self, x: Array) -> None:
        if not x.all():
            raise DataError(f"assertion failed: {self.error_msg or 'an element of X is false'}")
