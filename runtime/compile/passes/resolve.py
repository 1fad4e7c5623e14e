"""Resolves operators: gives each output a dtype (var-type), a shape (infer-shape) and a device (placement).

The three passes run together, node by node, because each may need all three results for the node's inputs.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from blobflow.proto.errors import MAX_MISTAKES, Error, NetError, ShapeError, did_you_mean
from blobflow.runtime.compile.graph import Broken, Graph, Node
from blobflow.runtime.compile.passes.infer_shape import infer_shape
from blobflow.runtime.compile.passes.placement import Placement, place
from blobflow.runtime.compile.passes.rows import trace_rows
from blobflow.runtime.compile.passes.var_type import check_ports, var_type
from blobflow.runtime.ir.dims import shapes_conflict
from blobflow.runtime.ir.spec import UNKNOWN, Kind, Spec
from blobflow.runtime.op.base import Scoped
from blobflow.runtime.op.declarations import apply_declaration


def resolve_node(graph: Graph, node: Node, given: Sequence[Spec | None], override: str | None) -> Placement:
    """Returns one node's device and output specs. `given` holds its input specs, with None for a missing blob."""
    try:
        inputs = []
        for value, spec in zip(node.inputs[: len(node.input_ports)], given, strict=False):
            if spec is None:
                raise missing_blob(graph.names[value], graph.names[:value])
            inputs.append(_as_declared(graph, value, spec))
        if isinstance(node.op, Scoped):
            return _resolve_scoped(graph, node, inputs, given)
        outputs = infer_shape(node, inputs, var_type(node, inputs))
        outputs = [_as_declared(graph, value, spec) for value, spec in zip(node.outputs, outputs, strict=True)]
        return place(node, inputs, outputs, override)
    except Error as error:
        raise graph.located(error, node, given) from error.__cause__


class Resolver:
    """`resolve_node`, memoised on each pure node's last input specs.

    When one input of a net changes shape, only the nodes that the change reaches are inferred again.
    """

    def __init__(self, graph: Graph, override: str | None) -> None:
        self._graph, self._override = graph, override
        self._last: dict[Node, tuple[list[Spec | None], Placement]] = {}

    def __call__(self, node: Node, given: list[Spec | None]) -> Placement:
        # Only typed tensors are memoised: Spec equality ignores a handle's source, and NumPy takes the dtype None to
        # equal float64.
        if not (node.op.pure and all(spec and spec.kind is Kind.TENSOR and spec.dtype is not None for spec in given)):
            return resolve_node(self._graph, node, given, self._override)
        last = self._last.get(node)
        if last is None or last[0] != given:
            last = self._last[node] = given, resolve_node(self._graph, node, given, self._override)
        return last[1]


def missing_blob(name: str, known: Iterable[str]) -> NetError:
    hint = "feed it, or run the net that makes it first"
    return NetError(f'blob "{name}" does not exist', did_you_mean(name, set(known) - {name}, hint))


def _as_declared(graph: Graph, value: int, spec: Spec) -> Spec:
    declared = graph.declared_values.get(value)
    return spec if declared is None else apply_declaration(graph.names[value], declared, spec)


def _resolve_scoped(graph: Graph, node: Node, inputs: Sequence[Spec], given: Sequence[Spec | None]) -> Placement:
    check_ports(node, inputs)
    reached = list(zip(node.inputs, given, strict=True))[len(inputs) :]
    blobs = {graph.names[value]: spec for value, spec in reached if spec is not None}
    node.op.infer(blobs, *inputs)
    ports = zip(node.input_ports, inputs, strict=True)
    copies = tuple(None if spec.device == "cpu" or port.anywhere else "cpu" for port, spec in ports)
    return Placement("cpu", copies, tuple(blobs.get(graph.names[value], UNKNOWN) for value in node.outputs))


@dataclass
class Analysis:
    """The specs, placements and errors that can be determined without running the net."""

    specs: list[Spec | None]  # indexed by SSA value
    placements: dict[Node, Placement] = field(default_factory=dict)
    errors: list[Error] = field(default_factory=list)


def analyse(
    graph: Graph,
    inputs: Mapping[str, Spec | None],
    override: str | None,
    batches: Mapping[str, Spec] | None = None,
    resolver: Resolver | None = None,
) -> Analysis:
    """Resolves every node, and collects all independent errors.

    The outputs of a faulty node are unknown, so its consumers report nothing further. `override` is the device that
    the user chose. `batches` holds example specs for the outputs of readers and queues, to fill in the dimensions that
    those leave open.
    """
    analysis = Analysis([None] * len(graph.names))
    specs, errors, resolve = analysis.specs, list(graph.errors), resolver or Resolver(graph, override)
    for name, value in graph.inputs.items():
        specs[value] = inputs.get(name)
    for node in graph.nodes:
        outputs: Sequence[Spec] = [UNKNOWN] * len(node.outputs)
        if not isinstance(node.op, Broken) and len(errors) < MAX_MISTAKES:
            try:
                placement = resolve(node, [specs[value] for value in node.inputs])
                analysis.placements[node], outputs = placement, placement.outputs
                if batches and node.op.takes_batches:
                    named = zip((graph.names[value] for value in node.outputs), outputs, strict=True)
                    outputs = [_like_example(name, spec, batches.get(name)) for name, spec in named]
            except Error as error:
                errors.append((node.index, error))
                for value in node.inputs:
                    specs[value] = specs[value] or UNKNOWN  # a missing blob is reported once
        for value, spec in zip(node.outputs, outputs, strict=True):
            declared = graph.declared_values.get(value)
            specs[value] = declared if declared and spec.kind is Kind.UNKNOWN else spec
    if not errors and any(node.op.needs_rows for node in graph.nodes):
        errors = trace_rows(graph, specs)
    analysis.errors = [error for _, error in sorted(errors, key=lambda pair: pair[0])]
    return analysis


def _like_example(name: str, spec: Spec, example: Spec | None) -> Spec:
    if example is None:
        return spec
    if spec.shape is not None and shapes_conflict(spec.shape, example.shape):
        given = example.but(dtype=spec.dtype)
        raise ShapeError(f'"{name}" is delivered as {spec}, but is given as {given}')
    return spec.but(kind=Kind.TENSOR, shape=example.shape, dtype=spec.dtype or example.dtype, ragged=False)


def analyse_shapes(
    graph: Graph,
    inputs: Mapping[str, Spec],
    override: str | None,
    anything_may_exist: bool = False,
    batches: Mapping[str, Spec] | None = None,
) -> Analysis:
    """`analyse` without a workspace: an input that the net declares or lists as external need not be given."""
    assumed = dict.fromkeys(graph.inputs if anything_may_exist else graph.external_inputs, UNKNOWN)
    return analyse(graph, {**assumed, **graph.declared, **inputs}, override, batches)


def blob_specs(graph: Graph, analysis: Analysis) -> dict[str, Spec]:
    """Returns each blob's spec at the end of the net, in order of first use."""
    specs = {}
    for value, (name, spec) in enumerate(zip(graph.names, analysis.specs, strict=True)):
        if spec is not None:
            specs[name] = spec if analysis.errors else _as_declared(graph, value, spec)
    return specs
