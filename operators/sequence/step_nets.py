"""Caffe2's RecurrentNetwork, whose step is a net. The step's kernels are traced into one `scan`."""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from blobflow.operators.base import Caffe2Operator
from blobflow.operators.common.nesting import as_taken
from blobflow.operators.sequence.recurrent import scan
from blobflow.proto import NetDef
from blobflow.proto.errors import DTypeError, Error, NetError, ShapeError, raise_all
from blobflow.proto.io import load_net
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import analyse
from blobflow.runtime.gradient import refuses
from blobflow.runtime.ir.dims import Dim, Shape, conflict, product, show, total
from blobflow.runtime.ir.spec import UNKNOWN, Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, Port
from blobflow.runtime.op.cost import uncounted
from blobflow.runtime.op.registry import register


def _check_state(name: str, shape: Shape, batch: Dim, size: Dim) -> None:
    if conflict(product(shape), product((batch, size))):
        raise ShapeError(f'the step gives "{name}" the shape {show(shape)}, but its state is {show((1, batch, size))}')


@register
class RecurrentNetwork(Caffe2Operator):
    """Runs `step_net` once for each step of X, which is (steps, batch, ...).

    A state's history has its initial value, and then a row for each step. A link gives the step net row t + offset of
    an input or of a history, so the net reads a state at offset 0 and writes it at offset 1. It reads any other input
    by that input's name. The outputs are the aliases, and then a 0 in the place of Caffe2's step workspaces.
    """

    inputs = (Port("X", FLOATS, rank=2, or_more=True), Port("others", optional=True, variadic=True))
    outputs = (Port("aliases", like="X", variadic=True), Port("step_workspaces", like="X"))
    allocates = True
    cost = uncounted
    gradient = refuses("it is implemented for inference only")
    # These serve Caffe2's backward pass and its scheduler.
    ignored = (
        "backward_link_external", "backward_link_internal", "backward_link_offset", "backward_step_net",
        "enable_rnn_executor", "outputs_with_grads", "param", "param_grads", "recompute_blobs_on_backward",
        "rnn_executor.max_cuda_streams", "rnn_executor.num_threads", "rnn_executor_debug",
    )  # fmt: skip
    step_net: NetDef | bytes = arg(doc="One step. Old nets give it as text.")
    recurrent_states: tuple[str, ...] = arg(doc="The names of the states' histories.")
    initial_recurrent_state_ids: tuple[int, ...] = arg(
        ge=0, doc="The input that each state starts as: (size,), (batch, size) or (1, batch, size)."
    )
    link_internal: tuple[str, ...] = arg(doc="Each link's blob in the step net.")
    link_external: tuple[str, ...] = arg(doc="Each link's input or history.")
    link_offset: tuple[int, ...] = arg(ge=0, doc="Each link's offset.")
    link_window: tuple[int, ...] = arg(default=(), ge=1, le=1, doc="Must be 1: a link holds one row.")
    alias_src: tuple[str, ...] = arg(doc="The history that each alias is the end of.")
    alias_dst: tuple[str, ...] = arg(doc="The name of each alias, which is an output.")
    alias_offset: tuple[int, ...] = arg(doc="The row at which each alias starts. A negative one counts from the end.")
    timestep: str = arg(default="timestep", doc="The blob in which the step net finds t.")

    @cached_property
    def _graph(self) -> Graph:
        net = self.step_net if isinstance(self.step_net, NetDef) else load_net(self.step_net)
        return Graph(net, self.site.sandbox).checked()

    @cached_property
    def _links(self) -> dict[str, tuple[str, int]]:
        return dict(zip(self.link_internal, zip(self.link_external, self.link_offset, strict=True), strict=True))

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: at for at, name in enumerate(self.site.inputs)}

    @cached_property
    def _states(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.recurrent_states)}

    @cached_property
    def _sequences(self) -> dict[str, tuple[int, int]]:
        """For each blob that is linked to an input, the input's position and the offset."""
        linked = ((name, *link) for name, link in self._links.items())
        return {name: (self._positions[outer], offset) for name, outer, offset in linked if outer not in self._states}

    @cached_property
    def _results(self) -> list[int]:
        """The SSA value in which the step leaves each state."""
        written = {link: self._graph.written.get(name) for name, link in self._links.items()}
        for state in self.recurrent_states:
            if written.get((state, 1)) is None:
                raise NetError(f'the step net writes no blob that is linked to the state "{state}" at offset 1')
        return [value for state in self.recurrent_states if (value := written[state, 1]) is not None]

    def check(self) -> None:
        for names in (
            ("recurrent_states", "initial_recurrent_state_ids"),
            ("link_internal", "link_external", "link_offset"),
            ("alias_src", "alias_dst", "alias_offset"),
        ):
            if len({len(getattr(self, name)) for name in names}) > 1:
                raise NetError(f"{', '.join(names)} must have the same length")
        if not 0 <= max(self.initial_recurrent_state_ids, default=-1) < len(self.site.inputs):
            raise NetError(f"initial_recurrent_state_ids must name some of its {len(self.site.inputs)} inputs")
        if sorted(self.alias_dst) != sorted(self.site.outputs[:-1]):
            raise NetError("alias_dst must name its outputs, apart from the last")
        for name in set(self.alias_src) - self._states.keys():
            raise NetError(f'alias_src names "{name}", which is not among recurrent_states')
        self._check_step()

    def _check_step(self) -> None:
        graph = self._graph
        for name, (outer, offset) in self._links.items():
            if outer not in self._states and outer not in self._positions:
                raise NetError(f'"{name}" is linked to "{outer}", which is neither an input nor a state')
            if outer in self._states and offset > 1:
                raise NetError(f'"{name}" is linked to a state at offset {offset}, but only 0 and 1 are implemented')
            if name in (graph.inputs if outer in self._states and offset else graph.written):
                raise NetError(
                    f'the step net may only {"write" if name in graph.inputs and offset else "read"} "{name}"'
                )
        for name in graph.inputs.keys() - {self.timestep, *self._links, *self._positions}:
            raise NetError(f'the step net reads "{name}", which is neither linked nor among the inputs')
        for name in graph.written.keys() & self._positions.keys() - self._links.keys():
            raise NetError(f'the step net may only read "{name}"')
        for node in graph.nodes:
            if node.op.contextual or not node.op.pure:
                raise graph.located(NetError("a step net cannot draw random numbers or have other effects"), node)
        self.set_trait("host_only", any(node.op.host_only for node in graph.nodes))
        _ = self._results

    def _step_inputs(self, inputs: Sequence[Any], t: Any, rows: Sequence[Any], states: Sequence[Any]) -> dict[str, Any]:
        """Names the step net's inputs, which are arrays or specs."""
        blobs = dict(zip(self.site.inputs, inputs, strict=True)) | {self.timestep: t}
        blobs.update(zip(self._sequences, rows, strict=True))
        return blobs | {name: states[self._states[to]] for name, (to, _) in self._links.items() if to in self._states}

    def _step_specs(self, inputs: Sequence[Spec]) -> list[Spec]:
        """Checks the inputs, and returns the spec of each SSA value of the step."""
        x, rows, states = inputs[0], [], []
        steps, batch = x.shape[:2]
        for name, (at, offset) in self._sequences.items():
            count = (inputs[at].shape or [0])[0]
            if isinstance(count, int) and isinstance(steps, int) and count < steps + offset:
                raise ShapeError(f'"{name}" needs {steps + offset} rows of "{self.site.inputs[at]}", which has {count}')
            rows.append(Spec((1, *inputs[at].shape[1:]), inputs[at].dtype))
        for at in self.initial_recurrent_state_ids:
            shape, name = inputs[at].shape, self.site.inputs[at]
            if not 1 <= len(shape) <= 3 or any(map(conflict, shape[-2::-1], (batch, 1))):
                raise ShapeError(f'the initial state "{name}" has shape {show(shape)}, but needs (1, {batch}, size)')
            if inputs[at].dtype != x.dtype:
                raise DTypeError(f'the initial state "{name}" is {inputs[at].dtype}, but X is {x.dtype}')
            states.append(Spec((1, batch, shape[-1]), x.dtype))
        given = [Spec(spec.shape, spec.dtype, value=spec.value) for spec in inputs]
        analysis = analyse(self._graph, self._step_inputs(given, Spec((1,), np.int32), rows, states), "cpu")
        raise_all(analysis.errors)
        specs = [spec or UNKNOWN for spec in analysis.specs]
        for value, state in zip(self._results, states, strict=True):
            if specs[value].is_known:
                _check_state(self._graph.names[value], specs[value].shape, *state.shape[1:])
                if specs[value].dtype != x.dtype:
                    raise DTypeError(
                        f'the state "{self._graph.names[value]}" is {specs[value].dtype}, but X is {x.dtype}'
                    )
        return specs

    def _aliases(self) -> list[tuple[int, int]]:
        """The state and the offset of each output."""
        found = dict(zip(self.alias_dst, zip(self.alias_src, self.alias_offset, strict=True), strict=True))
        return [(self._states[found[name][0]], found[name][1]) for name in self.site.outputs[:-1]]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        self._step_specs(inputs)
        (steps, batch), outputs = inputs[0].shape[:2], []
        for state, offset in self._aliases():
            if isinstance(steps, int) and abs(offset) > steps + 1:
                raise ShapeError(f"alias_offset {offset} is outside a history of {steps + 1} rows")
            rows = -offset if offset < 0 else steps if offset == 1 else total((steps, 1 - offset))
            outputs.append(Spec((rows, batch, inputs[self.initial_recurrent_state_ids[state]].shape[-1])))
        return *outputs, Spec(())

    def run(self, *inputs: Array) -> tuple[Array, ...]:
        (steps, batch), xp = inputs[0].shape[:2], self.xp
        first = [inputs[at] for at in self.initial_recurrent_state_ids]
        # The states lie side by side in one matrix, since a scan's states must all have one shape.
        spans = [slice(*edges) for edges in itertools.pairwise([0, *itertools.accumulate(x.shape[-1] for x in first)])]
        known = [spec or UNKNOWN for spec in self.site.specs] or [UNKNOWN] * len(inputs)
        specs = [Spec(x.shape, x.dtype, value=spec.value) for x, spec in zip(inputs, known, strict=True)]
        evaluate = self._evaluator(self._step_specs(specs))

        def step(elements: Sequence[Array], packed: Sequence[Array]) -> Sequence[Array]:
            states = [packed[0][None, :, span] for span in spans]
            new = evaluate(self._step_inputs(inputs, elements[0], [row[None] for row in elements[1:]], states))
            for value, result, x in zip(self._results, new, first, strict=True):
                _check_state(self._graph.names[value], result.shape, batch, x.shape[-1])
            return [xp.concatenate([y.reshape(batch, x.shape[-1]) for y, x in zip(new, first, strict=True)], axis=1)]

        start = xp.concatenate([xp.broadcast_to(x, (1, batch, x.shape[-1]))[0] for x in first], axis=1)
        sequences = [inputs[at][offset : offset + steps] for at, offset in self._sequences.values()]
        history = scan(xp, step, False, [start], xp.arange(steps, dtype=np.int32).reshape(steps, 1), *sequences)[0]
        aliases = (history[offset:, :, spans[state]].copy() for state, offset in self._aliases())
        return *aliases, xp.zeros((), inputs[0].dtype)

    def _evaluator(self, specs: Sequence[Spec]) -> Callable[[dict[str, Any]], list[Array]]:
        """Returns the function from the step net's inputs to the next states."""
        graph, device = self._graph, self.site.device
        ops = [node.op.placed(device=device, specs=tuple(specs[v] for v in node.inputs)) for node in graph.nodes]

        def evaluate(blobs: dict[str, Any]) -> list[Array]:
            values = {value: blobs[name] for name, value in graph.inputs.items()}
            for node, op in zip(graph.nodes, ops, strict=True):
                taken = zip(node.input_ports, node.inputs, strict=True)
                try:
                    results = op.run(*(as_taken(port, values[v], specs[v], device) for port, v in taken))
                except Error as error:
                    raise graph.located(error, node) from error.__cause__
                values.update(zip(node.outputs, results if isinstance(results, tuple) else (results,), strict=False))
            return [values[value] for value in self._results]

        return evaluate
