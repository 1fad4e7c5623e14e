"""If and While, whose nets run on the blobs of the net around them, and Assert."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property

from blobflow.operators.base import Caffe2Operator
from blobflow.operators.control.subnets import MOST_LOOPS_DEEP, MOST_ROUNDS, check_condition, either, holds
from blobflow.proto import NetDef
from blobflow.proto.errors import DataError, raise_all
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import analyse
from blobflow.runtime.gradient import refuses, stops
from blobflow.runtime.ir.spec import UNKNOWN, Spec
from blobflow.runtime.ir.values import Array, Checked, Value
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, INDICES, Port, Scoped
from blobflow.runtime.op.context import Blobs, Context
from blobflow.runtime.op.cost import uncounted
from blobflow.runtime.op.registry import register


def _merge(blobs: dict[str, Spec], *outcomes: dict[str, Spec]) -> None:
    merged: dict[str, Spec] = {}
    for outcome in outcomes:
        for name, spec in outcome.items():
            merged[name] = either(merged.get(name, spec), spec)
    blobs.update(merged)


class ControlFlow(Caffe2Operator, Scoped):
    inputs = (Port("condition"), Port("others", kinds=(), optional=True, variadic=True, anywhere=True, ragged=True))
    outputs = (Port("results", kinds=(), optional=True, variadic=True),)
    gradient = refuses("gradients through nested nets are not implemented")
    cost = uncounted
    reads_what_it_writes = False

    def nets(self) -> Sequence[NetDef | None]:
        raise NotImplementedError

    @cached_property
    def _nets(self) -> list[NetDef]:
        """The two nested nets, which inherit this operator's device unless they name one. An absent net is empty."""
        nets = [NetDef() if net is None else net for net in self.nets()]
        return [self.site.inherit(net) for net in nets]

    @cached_property
    def _graphs(self) -> list[Graph]:
        return [Graph(net, self.site.sandbox, net.SerializeToString()) for net in self._nets]

    @cached_property
    def loops_deep(self) -> int:
        inner = [node.op for graph in self._graphs for node in graph.nodes if isinstance(node.op, ControlFlow)]
        return max((op.loops_deep for op in inner), default=0) + isinstance(self, While)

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
