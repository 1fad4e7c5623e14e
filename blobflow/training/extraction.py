"""`bf.extract_model`: the part of a training net that predicts, with its weights."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from blobflow.builder.models import listed
from blobflow.builder.protos import tensor_var
from blobflow.builder.slices import slice_of
from blobflow.importers.imported_model import ImportedModel, all_ops
from blobflow.model.model import Model
from blobflow.operators.data.saved.checkpoint import Checkpoint
from blobflow.proto import NetDef, OpDef
from blobflow.proto.errors import DTypeError, NetError
from blobflow.proto.files import PathLike
from blobflow.proto.io import net_from
from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.compile.passes.resolve import analyse_shapes
from blobflow.runtime.ir.dims import is_concrete
from blobflow.runtime.ir.spec import UNKNOWN, Kind, Spec
from blobflow.runtime.ir.values import Checked, Handle, Value
from blobflow.runtime.memory.blobs import host_copy, spec_of
from blobflow.runtime.op import registry
from blobflow.runtime.op.arguments import parameters
from blobflow.runtime.op.context import Discarded
from blobflow.runtime.system.sandbox import PathSandbox
from blobflow.runtime.workspace import Workspace
from blobflow.workspace.pipeline import set_arguments


def extract_model(
    net: Any,
    weights: Workspace | PathLike,
    inputs: str | Iterable[str],
    outputs: str | Iterable[str],
    device: object = None,
) -> Model:
    """Extracts the part of a training net that predicts, with Dropout and SpatialBN in test mode.

    Parameters
    ----------
    net : Net, NetDef or path
        The training net.
    weights : Workspace or path
        The workspace that trained the net, or a checkpoint. The model takes a copy of the weights that it needs.
    inputs, outputs : str or list of str
        The blobs that the model is fed, and those that it returns. It keeps the operators between them.
    device : {"cpu", "gpu", "gpu:N", "auto"}, optional
        Where the model runs.

    Returns
    -------
    Model

    Examples
    --------
    >>> net = bf.Net()
    >>> y = net.Mul(net.input("x", (None, 2)), net.param("w", 2, 3.0), name="y")
    >>> init = bf.add_optimizer(net, net.SumElements(y))
    >>> ws = bf.Workspace()
    >>> ws.run(init)
    >>> model = bf.extract_model(net, ws, inputs="x", outputs="y")
    >>> [op.type for op in model.net.op], list(model.params)
    (['Mul'], ['w'])
    """
    net, inputs, outputs = net_from(net), listed(inputs), listed(outputs)
    if not outputs:
        raise NetError("a model needs an output")
    if isinstance(weights, Workspace):
        held, sandbox = dict(weights.context().blobs), weights.sandbox
        blobs = {name: value for name, value in held.items() if value is not Discarded}
    else:
        blobs, sandbox = Checkpoint.read(weights).values, PathSandbox(Path.cwd())
    training = Graph(net, sandbox, net.SerializeToString()).checked()
    specs = _specs(training, blobs, inputs)

    # Slice the training net first, to see which outputs are used. Test mode drops the others, so that neither labels
    # nor updated statistics count as needed.
    used = slice_of(training, outputs, inputs).needed
    testing = NetDef(op=[_in_test_mode(op, node, used) for op, node in zip(net.op, training.nodes, strict=True)])
    testing.name = net.name
    graph = Graph(testing, sandbox).checked()
    part = slice_of(graph, outputs, inputs)
    for node in part.nodes:
        if node.op.takes_batches:
            field = next(graph.names[value] for value in node.outputs if value in part.needed - {*part.reads.values()})
            raise NetError(
                f'the outputs need "{field}", which {node.type} reads', "name it in inputs, or a blob that follows it"
            )
    for name in inputs:
        if name not in part.reads:
            raise NetError(f'the outputs do not depend on the input "{name}"')

    predict = NetDef(name=net.name, op=[testing.op[node.index] for node in part.nodes], external_output=outputs)
    for name in part.reads.keys() - inputs:
        if not is_concrete(training.declared.get(name, UNKNOWN).shape or ()):  # a fed blob's last batch is not a weight
            raise NetError(f'the outputs need "{name}", which is fed', "name it in inputs")
    params = {name: _weight(name, blobs) for name in part.reads if name not in inputs}
    predict.external_input.extend([*inputs, *params])
    for op in all_ops(predict):  # clear devices, so that the model runs wherever it is loaded
        op.device_option.ClearField("device_type")
        op.device_option.ClearField("device_id")
        if op.type in ("CopyCPUToGPU", "CopyGPUToCPU"):
            op.type = "Copy"
    for name, spec in specs.items():
        if spec.kind is Kind.TENSOR and spec.shape and spec.dtype is not None and not spec.ragged:
            shape = (None, *spec.shape[1:])
            predict.var.append(tensor_var(name, shape, spec.dtype, spec.layout, spec.lod_level))
    return Model(ImportedModel(predict, params, dict.fromkeys(inputs), outputs, sandbox.root), device)


def _specs(graph: Graph, blobs: Mapping[str, Value], inputs: list[str]) -> dict[str, Spec]:
    """Returns the inputs' Specs as declarations and readers give them, ignoring the batch that was last fed."""
    known = {name: spec_of(value) for name, value in blobs.items() if name in graph.inputs and name not in inputs}
    specs = analyse_shapes(graph, known, None, anything_may_exist=True).specs
    values = {name: graph.inputs.get(name, graph.written.get(name)) for name in inputs}
    return {name: spec for name, value in values.items() if value is not None and (spec := specs[value])}


def _in_test_mode(written: OpDef, node: Node, used: set[int]) -> OpDef:
    op = deepcopy(written)
    if op.type == "SoftmaxWithLoss" and node.outputs[1] not in used:
        axis = [argument for argument in op.arg if argument.name == "axis"]
        return OpDef(type="Softmax", input=op.input[:1], output=op.output[:1], arg=axis)
    for inner in all_ops(holder := NetDef(op=[op])):
        kind = registry.find(inner.type)
        if "is_test" in parameters(kind) and not kind.takes_batches:
            set_arguments(inner, {"is_test": 1})
        if inner.type == "SpatialBN":
            del inner.input[5:], inner.output[1:]
        elif inner.type == "Dropout" and inner is holder.op[0] and used.isdisjoint(node.outputs[1:]):
            del inner.output[1:]
    return holder.op[0]


def _weight(name: str, blobs: Mapping[str, Checked]) -> Checked:
    if name not in blobs:
        raise NetError(
            f'the outputs need "{name}", which is neither among the inputs nor among the weights',
            "name it in inputs, or run the init net first",
        )
    if isinstance(blobs[name], Handle):
        raise DTypeError(f'the outputs need the {blobs[name].spec.kind} "{name}", which a model cannot hold')
    return host_copy(blobs[name])
