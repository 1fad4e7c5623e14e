"""Settles the dtype and rank of each input, which ONNX must state and Caffe2's files often do not."""

import itertools
from collections.abc import Mapping

import numpy as np

from blobflow.proto.errors import NetError, listed, raise_all
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import analyse
from blobflow.runtime.ir.spec import Kind, Spec

# In order of preference. Where the net accepts several, the first is taken.
_DTYPES = ("float32", "int64", "int32", "bool", "uint8", "float64", "float16", "int8", "int16", "uint16")
_FLOAT_RANKS, _INTEGER_RANKS, _STATE_RANKS = (2, 3, 4, 5, 1, 0, 6), (1, 2, 3, 4, 0, 5, 6), (3, 2, 1)


def completed(graph: Graph, params: Mapping[str, Spec], inputs: Mapping[str, Spec]) -> dict[str, Spec]:
    """Returns the inputs' specs, each with a dtype and a rank that the net accepts."""
    for name, spec in inputs.items():
        if spec.ragged or spec.kind not in (Kind.TENSOR, Kind.UNKNOWN):
            raise NetError(f'input "{name}" is {spec}, and the inputs of an ONNX model are dense tensors')
    raise_all(analyse(graph, {**params, **inputs}, "cpu").errors)
    specs, options = dict(inputs), {name: _options(graph, name, x) for name, x in inputs.items() if not x.is_known}

    def fits(choice: Mapping[str, Spec]) -> bool:
        return not analyse(graph, {**params, **specs, **choice}, "cpu").errors

    for name, own in options.items():
        # An operator checks its inputs only once it knows them all, so an earlier choice may have been wrong.
        earlier = ((other, spec) for other in options if specs[other].is_known for spec in options[other])
        revised = ({other: spec, name: own[0]} for other, spec in earlier)
        if (choice := next(filter(fits, itertools.chain(({name: spec} for spec in own), revised)), None)) is None:
            names = listed(f'"{other}"' for other in options)
            raise NetError(f"cannot tell the dtype and rank of {names}", "state them with inputs= or --shape")
        specs |= choice
    return specs


def _options(graph: Graph, name: str, spec: Spec) -> list[Spec]:
    options, is_state = [], _is_initial_state(graph, name)
    dtypes = ("float32", "int32", *_DTYPES) if _holds_counts(graph, name) else _DTYPES
    for dtype in map(np.dtype, dict.fromkeys(dtypes) if spec.dtype is None else [spec.dtype]):
        ranks = _STATE_RANKS if is_state else _FLOAT_RANKS if dtype.kind == "f" else _INTEGER_RANKS
        shapes = [(None,) * rank for rank in ranks] if spec.shape is None else [spec.shape]
        options += [spec.but(kind=Kind.TENSOR, dtype=dtype, shape=shape) for shape in shapes]
    return options


def _holds_counts(graph: Graph, name: str) -> bool:
    """Caffe2 takes lengths and labels only as int32, and ids usually as int64."""
    return any(
        port.name in ("lengths", "labels") or node.type in ("RecurrentNetwork", "BatchGather")
        for node in (graph.readers[graph.inputs[name]] if name in graph.inputs else ())
        for port, value in zip(node.input_ports, node.inputs, strict=False)
        if value == graph.inputs[name]
    )


def _is_initial_state(graph: Graph, name: str) -> bool:
    """Caffe2's tools give a recurrent network's first state as (1, batch, size), though it takes lower ranks too."""
    readers = [node.op for node in graph.readers[graph.inputs[name]]] if name in graph.inputs else []
    return any(op.site.inputs[at] == name for op in readers for at in getattr(op, "initial_recurrent_state_ids", ()))
