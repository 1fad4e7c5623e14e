"""Finds, at compile time, which read's records the rows of each value correspond to.

Shapes are inferred once more, with a distinct symbol for each read's batch dimension. A value whose first
dimension is still that symbol has the read's rows, so no operator needs a rule for this.
"""

import contextlib
from collections import Counter
from collections.abc import Sequence

from blobflow.proto.errors import Error, NetError
from blobflow.runtime.compile.graph import Broken, Graph, Node
from blobflow.runtime.compile.passes.infer_shape import infer_shape
from blobflow.runtime.compile.passes.var_type import var_type
from blobflow.runtime.ir.spec import UNKNOWN, Spec
from blobflow.runtime.op.base import Elementwise, Scoped
from blobflow.runtime.transforms.per_sample import PerSample
from blobflow.runtime.transforms.reading import Reading


def trace_rows(graph: Graph, known: Sequence[Spec | None]) -> list[tuple[int, Error]]:
    """Sets `rows_from` on the nodes that need it, and returns errors by node index. `known` has each value's spec."""
    specs = [spec or UNKNOWN for spec in known]
    reads = [node for node in graph.nodes if isinstance(node.op, Reading)]
    origin: dict[int, Node] = {}  # the read whose rows a value has
    lost_in: dict[int, Node] = {}  # for a value that no longer has them, the node that mixed the rows
    unbatched, errors = set(), []
    alike: Counter[object] = Counter()
    for node in graph.nodes:
        if isinstance(node.op, PerSample):  # identical operators must not get the same random numbers
            look = node.type, node.op.site.inputs, node.op.site.outputs
            node.op.set_trait("repeat", alike[look])
            alike[look] += 1
        if node.op.needs_rows:
            only = reads[0] if len(reads) == 1 and reads[0].index < node.index else None
            node.rows_from = next((origin[v] for v in _samples(node) if v in origin), None) if node.inputs else only
            if node.rows_from is None and node.op.needs_rows == "always":
                errors.append((node.index, graph.located(_no_rows(graph, node, lost_in), node)))
        if isinstance(node.op, Reading):
            if node.op.batch(specs[node.inputs[0]]) == 0:
                unbatched.add(node)
            for value in node.outputs:
                origin[value] = node
                specs[value] = specs[value] if node in unbatched else _named(specs[value], node)
            continue
        sources = set(filter(None, [node.rows_from, *map(origin.get, node.inputs)]))
        culprit = node if sources else next((lost_in[value] for value in node.inputs if value in lost_in), None)
        if culprit is None:
            continue
        for value, spec in zip(node.outputs, _inferred(node, specs), strict=True):
            reorders = node.op.picks_rows and node.inputs[0] in origin
            source = next(iter(sources)) if len(sources) == 1 and not reorders else None
            specs[value] = _named(spec, source) if source and _hides_name(node, spec, specs, source) else spec
            if source and (source in unbatched or _has_rows(specs[value], source, node)):
                origin[value] = source
            else:
                lost_in[value] = culprit
    return errors


def _samples(node: Node) -> Sequence[int]:
    return node.inputs if isinstance(node.op, PerSample) else node.inputs[:1]


def _name(read: Node) -> str:
    return f"rows{read.index}"


def _named(spec: Spec, read: Node) -> Spec:
    return spec.but(shape=(_name(read), *spec.shape[1:])) if spec.shape and not spec.lod_level else spec


def _hides_name(node: Node, output: Spec, specs: Sequence[Spec], read: Node) -> bool:
    """Whether an output has a row for each record, though `infer` may give another first dimension."""
    if isinstance(node.op, Elementwise) and output.shape:  # in a broadcast, a number wins over a symbol
        shapes = [specs[value].shape for value in node.inputs]
        return any(shape and len(shape) == len(output.shape) and shape[0] == _name(read) for shape in shapes)
    return not node.inputs or node.op.needs_rows == "always"


def _has_rows(spec: Spec, read: Node, node: Node) -> bool:
    if spec.shape is None:  # an undeclared queue; this is worked out again once its fields are known
        return not isinstance(node.op, Scoped)
    return (
        bool(spec.lod_level)
        or spec.shape[:1] == (_name(read),)
        or node.op.describes_input
        or isinstance(node.op, PerSample)
    )


def _inferred(node: Node, specs: Sequence[Spec]) -> Sequence[Spec]:
    inputs = [specs[value] for value in node.inputs]
    with contextlib.suppress(Error):  # the main shape analysis has reported it
        if not isinstance(node.op, Broken | Scoped):
            return infer_shape(node, inputs, var_type(node, inputs))
    return [UNKNOWN] * len(node.outputs)


def _no_rows(graph: Graph, node: Node, lost_in: dict[int, Node]) -> NetError:
    name, culprit = graph.names[node.inputs[0]], lost_in.get(node.inputs[0])
    if culprit is None:
        return NetError(f'"{name}" does not come from a Read in this net, so its rows have no records')
    return NetError(
        f'the rows of "{name}" are not those of one batch: op {culprit.index} ({culprit.type}) has mixed them',
        "ask about a blob from before that operator",
    )
