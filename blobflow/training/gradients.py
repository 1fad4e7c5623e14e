"""`bf.add_gradients`: appends the backward pass to a net."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from blobflow.builder.net import Net
from blobflow.builder.protos import with_ops
from blobflow.proto import NetDef, OpDef
from blobflow.proto.errors import DTypeError, NetError, ShapeError, did_you_mean, raise_all
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import analyse_shapes
from blobflow.runtime.gradient import Refusal, Sparse, stops
from blobflow.runtime.ir.dims import conflict, show
from blobflow.runtime.ir.spec import UNKNOWN, Spec, may_be_float
from blobflow.runtime.op.arguments import ArgumentError
from blobflow.runtime.system.sandbox import PathSandbox
from blobflow.runtime.transforms.reading import Reading
from blobflow.training.backward import BackwardPass, policy


def add_gradients(net: NetDef | Net, loss: str, wrt: str | Iterable[str] | None = None) -> dict[str, Any]:
    """Appends the backward pass to a net, in place. An error leaves the net as it was.

    If the backward pass needs an optional output or a value that the net overwrites, the forward pass is changed to
    keep it. The gradient of an overwritten blob is that of its first value.

    Parameters
    ----------
    net : Net or NetDef
        The net to extend.
    loss : str
        The blob to differentiate, which must hold a single float.
    wrt : str or list of str, optional
        The blobs to compute gradients for, by default all.

    Returns
    -------
    dict
        The gradient's blob for each blob in `wrt` that a gradient reaches. An embedding table that the net only looks
        rows up in has a sparse gradient, which is an `(indices, values)` pair of blobs.

    Examples
    --------
    >>> net = bf.Net()
    >>> x = net.input("x", (2,))
    >>> gradients = bf.add_gradients(net, net.SumElements(x * x), wrt=x)
    >>> ws = bf.Workspace()
    >>> ws.feed(x, np.float32([1, 3]))
    >>> ws.run(net)
    >>> ws.fetch(gradients[x])
    array([2., 6.], dtype=float32)
    """
    if not isinstance(net, NetDef | Net):
        raise ArgumentError(f"net must be a NetDef or a Net, not {type(net).__name__}")
    proto = net.draft.as_written() if isinstance(net, Net) else net
    graph, specs = _analysed(proto, net)
    versions: dict[str, list[int]] = defaultdict(list)
    for value, name in enumerate(graph.names):
        versions[name].append(value)

    def values_of(name: str) -> list[int]:
        name = net[name].name if isinstance(net, Net) else name
        if not isinstance(name, str):
            raise ArgumentError(f"expected the name of a blob, not {type(name).__name__}")
        if name not in versions and name not in proto.external_input:
            raise NetError(f'net "{proto.name}" has no blob "{name}"', did_you_mean(name, versions))
        return versions.get(name, [])

    if not values_of(loss):
        raise NetError(f'no operator computes the loss "{loss}"')
    last = values_of(loss)[-1]
    _check_loss(graph, last, specs[last])
    several = isinstance(wrt, Iterable) and not isinstance(wrt, str)
    names: list[Any] = list(versions) if wrt is None else list(wrt) if several else [wrt]
    # For an input, only the fed value counts, so that an in-place StopGradient freezes it.
    candidates = [values_of(name)[: 1 if name in graph.inputs else None] for name in names]
    sources = required = [value for values in candidates for value in values]
    if wrt is None:  # a reader's outputs are not trained, so operators with no gradient may follow them
        required = [*graph.inputs.values(), *(v for node in graph.nodes if not node.inputs for v in node.outputs)]
    else:
        for values in filter(None, candidates):
            _check_float(graph, values[-1], specs[values[-1]])

    backward = BackwardPass(proto, graph, specs)
    backward.run(last, sources, required)
    reached = (next(filter(backward.reaches, values), None) for values in candidates)
    results = backward.finish(value for value in reached if value is not None)

    forward, positions = _keeping(proto, backward)
    whole = with_ops(proto, [*forward, *backward.ops])
    graph, specs = _analysed(whole, net)
    if isinstance(net, NetDef):
        net.CopyFrom(whole)
        return results
    net.draft.revise(forward, positions, dict(zip(graph.names, specs, strict=True)))
    for op in backward.ops:
        net.append(op)
    return {
        net[name]: net[found] if isinstance(found, str) else Sparse(net[found.indices], net[found.values])
        for name, found in results.items()
    }


def _analysed(net: NetDef, given: NetDef | Net) -> tuple[Graph, list[Spec]]:
    """Returns the net's graph and the Spec of each SSA value.

    A NetDef does not say where its paths start, so if the user has `given` one, data that cannot be opened from here
    is no error and its Specs stay unknown.
    """
    draft = given.draft if isinstance(given, Net) else None
    graph = Graph(net, draft.sandbox if draft else PathSandbox(Path.cwd()), net.SerializeToString()).checked()
    analysis = analyse_shapes(graph, draft.inputs if draft else {}, None, anything_may_exist=True)
    opening = [node for node in graph.nodes if node.op.makes_handle or isinstance(node.op, Reading)]
    if draft or all(node in analysis.placements for node in opening):
        raise_all(analysis.errors)
    return graph, [spec or UNKNOWN for spec in analysis.specs]


def _check_float(graph: Graph, value: int, spec: Spec) -> None:
    if may_be_float(spec):
        return
    node = next((node for node in graph.nodes if value in node.outputs), None)
    rule = policy(node) if node else stops
    problem = f'"{graph.names[value]}" is {spec}, and only floats have gradients'
    error = (
        NetError(f"it has no gradient: {rule.reason}", problem) if isinstance(rule, Refusal) else DTypeError(problem)
    )
    raise graph.located(error, node) if node else error


def _check_loss(graph: Graph, value: int, spec: Spec) -> None:
    _check_float(graph, value, spec)
    if any(conflict(dim, 1) for dim in spec.shape or ()):
        raise ShapeError(
            f'the loss "{graph.names[value]}" has shape {show(spec.shape)}, but must be a scalar',
            "reduce it with AveragedLoss or SumElements",
        )


def _keeping(net: NetDef, backward: BackwardPass) -> tuple[list[OpDef], Sequence[int]]:
    """Returns the forward pass, changed to save what the backward pass needs, and each old operator's new index."""
    graph = backward.graph
    ops: list[OpDef] = []
    positions = []
    latest = dict(graph.inputs)
    for node, op in zip(graph.nodes, net.op, strict=True):
        for value in node.outputs:
            name = graph.names[value]
            if (old := latest.get(name)) in backward.kept:  # values are immutable, so this copies no data
                ops.append(OpDef(type="CopyOnDeviceLike", input=[name, name], output=[backward.kept[old]]))
            latest[name] = value
        positions.append(len(ops))
        ops.append(deepcopy(op))
        ops[-1].output.extend(backward.more_outputs.get(node.index, ()))
    return ops, positions
