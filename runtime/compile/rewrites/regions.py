"""Finds the runs of CPU operators whose plain kernels can be traced. Each becomes one native launch."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from blobflow.proto.errors import Error
from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.ir.formula import INEXACT, Untraceable, check_dtype
from blobflow.runtime.ir.symbolic import hint_of, is_symbolic
from blobflow.runtime.ir.values import Array
from blobflow.runtime.native.nodes import INPUT, KERNEL, SCAN, Node
from blobflow.runtime.native.tracing import Tensor, Trace
from blobflow.runtime.op.registry import is_built_in

_WORTH_COMPILING = 1 << 14  # elements; NumPy is as fast on fewer, unless there are several operators


class _NoContext:
    """Stands in for a run's context, which is not there while an operator is traced."""

    def __getattr__(self, name: str) -> Any:
        raise Untraceable


class Region:
    """Consecutive calls that are traced together, and become one launch."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self.trace = Trace(block.precision == "bf16")
        self.calls: list[Call] = []
        self.inputs: dict[int, Node] = {}  # every value from outside that the calls read
        self.values: dict[int, Node | Array] = {}  # what they write; an array where shape inference knows it
        self.owners: dict[int, Hashable] = {}  # for each value, the one that it may be a view of
        self.rounds_differently = False  # whether a result may differ from NumPy's in its last bits

    def take(self, call: Call) -> bool:
        """Traces a call into the region, if it can be."""
        block, trace, op = self._block, self.trace, call.node.op
        specs = [block.specs[value] for value in (*call.inputs, *call.outputs)]
        if not (call.placement and call.device == "cpu" and call.key is None and op.pure and is_built_in(op)):
            return False
        if not (call.outputs and block.is_dense(call) and all(s and s.device == "cpu" for s in specs)):
            return False
        if any(spec and spec.dtype.kind not in "biuf" for spec in specs):
            return False
        trace.source, checks, nodes = call.node, len(trace.checks), len(trace.nodes)
        inputs = {value: self._input(value) for value in call.inputs if value not in self.values}
        given = {**inputs, **{value: self.values[value] for value in call.inputs if value in self.values}}
        try:
            results = self._traced(call, given)
        except (Untraceable, Error, TypeError):  # an operator's own error is raised when it runs
            del trace.checks[checks:]
            return False
        self.calls.append(call)
        self.inputs |= inputs
        for value, result in zip(call.outputs, results, strict=True):
            self.values[value] = result
            self.owners[value] = value if op.allocates or not call.inputs else self.owner_of(call.inputs[0])
        self.rounds_differently |= not trace.is_exact or any(map(_is_inexact, trace.nodes[nodes:]))
        return True

    def owner_of(self, value: int) -> Hashable:
        return self.owners.get(value, value)

    def _input(self, value: int) -> Node:
        spec: Any = self._block.spec(value)
        node = self.trace.node(INPUT, (), value, spec.shape, spec.dtype).node
        if value in self._block.weights and not any(map(is_symbolic, spec.shape)):
            self.trace.invariant.add(node)
        if value in self._block.constants:
            self.trace.constants[node] = self._block.constants[value]
        return node

    def _traced(self, call: Call, given: dict[int, Node | Array]) -> Sequence[Node | Array]:
        block, trace = self._block, self.trace
        outputs = list(map(block.spec, call.outputs))
        if all(spec.value is not None for spec in outputs):
            return list(map(_known, outputs))
        arguments: list[Any] = [_NoContext()] * call.node.op.contextual
        for port, value in zip(call.node.input_ports, call.inputs, strict=True):
            spec, held = block.spec(value), given[value]
            if spec.value is not None and (port.host and port.by_value or port.anywhere):
                arguments.append(_known(spec))
            elif value in block.constants and block.constants[value].size == 1:
                arguments.append(trace.tensor(block.constants[value]))
            elif isinstance(held, Node) and (spec.value is None or len(spec.value) > 1):
                arguments.append(Tensor(trace, held))
            else:
                arguments.append(trace.tensor(_known(spec) if isinstance(held, Node) else held, spec.dtype))
        # A last output of known sizes, such as Reshape's old shape, is not asked for: it would specialise them.
        count = len(outputs) - (outputs[-1].value is not None and call.node.output_ports[-1].host)
        op, specs = call.node.op, tuple(map(block.spec, call.inputs))
        returned = op.placed(device=trace, specs=specs, outputs=op.site.outputs[:count]).run(*arguments)
        results: list[Node | Array] = []
        for spec, result in zip(outputs[:count], returned if type(returned) is tuple else (returned,), strict=False):
            check_dtype(spec.dtype)
            tensor = trace.tensor(result) if spec.value is None else None
            if tensor is not None and (tensor.shape, tensor.dtype) != (spec.shape, spec.dtype):
                raise Untraceable
            results.append(_known(spec) if tensor is None else tensor.node)
        return [*results, *map(_known, outputs[count:])]

    def is_worth_compiling(self) -> bool:
        """What rounds differently is native from the first run, so that a resumed job gives the same bits."""
        sizes = (node.shape for node in self.values.values() if isinstance(node, Node))
        is_large = len(self.calls) > 2 or any(hint_of(math.prod(shape)) >= _WORTH_COMPILING for shape in sizes)
        return self.rounds_differently or (self._block.hot and (is_large or self._block.has_shortcut))


def _is_inexact(node: Node) -> bool:
    return not node.attribute.is_exact if node.kind == KERNEL else node.kind in ("sum", SCAN, *INEXACT)


def _known(spec: Any) -> Array:
    """The elements that shape inference has found. Symbolic sizes stay objects."""
    return np.array(spec.value, object if any(map(is_symbolic, spec.value)) else spec.dtype).reshape(spec.shape)


def form_regions(block: Block) -> None:
    """Replaces each run of traceable calls that is worth compiling by one call, which carries their Region."""
    consumers, region = block.consumers(), Region(block)
    calls: list[Call] = []

    def close() -> None:
        if not region.is_worth_compiling():
            block.may_improve = True
            return calls.extend(region.calls)
        outputs = tuple(block.escaping(region.calls, consumers))
        calls.append(Call(region.calls[0].node, tuple(region.inputs), outputs, "cpu", region=region))

    for call in block.calls:
        if region.take(call):
            continue
        # A pure call that is independent of the region, such as a learning rate, moves ahead and does not end it.
        if region.calls and not (call.pure and not call.opaque and region.values.keys().isdisjoint(call.inputs)):
            close()
            region = Region(block)
        calls.append(call)
    if region.calls:
        close()
    block.calls = calls
