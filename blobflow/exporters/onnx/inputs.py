"""Settles the dtype and rank of each input, which ONNX must state and Caffe2's files often do not."""

from collections.abc import Mapping

import numpy as np

from blobflow.proto.errors import NetError, raise_all
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import analyse
from blobflow.runtime.ir.spec import Kind, Spec

# In order of preference. Where the net accepts several, the first is taken.
_DTYPES = tuple(map(np.dtype, "float32 int32 int64 bool uint8 float64 float16 int8 int16 uint16".split()))
_FLOAT_RANKS, _INTEGER_RANKS, _STATE_RANKS = (2, 3, 4, 5, 1, 0, 6), (1, 2, 3, 4, 0, 5, 6), (3, 2, 1)


def completed(graph: Graph, params: Mapping[str, Spec], inputs: Mapping[str, Spec]) -> dict[str, Spec]:
    """Returns the inputs' specs, each with a dtype and a rank that the net accepts."""
    specs = dict(inputs)

    def fit(name: str, options: list[Spec]) -> Spec:
        for option in options:
            if not analyse(graph, {**params, **specs, name: option}, "cpu").errors:
                return option
        raise NetError(f'cannot tell the dtype and shape of input "{name}"', "state them with inputs= or --shape")

    raise_all(analyse(graph, {**params, **specs}, "cpu").errors)
    for name, spec in specs.items():
        if spec.ragged or spec.kind not in (Kind.TENSOR, Kind.UNKNOWN):
            raise NetError(f'input "{name}" is {spec}, and the inputs of an ONNX model are dense tensors')
        if spec.dtype is None:
            specs[name] = fit(name, [spec.but(dtype=dtype, kind=Kind.TENSOR) for dtype in _DTYPES])
    for name, spec in specs.items():
        if spec.shape is None:
            ranks = _INTEGER_RANKS if spec.dtype.kind != "f" else _FLOAT_RANKS
            ranks = _STATE_RANKS if _is_initial_state(graph, name) else ranks
            specs[name] = fit(name, [spec.but(shape=(None,) * rank) for rank in ranks])
    return specs


def _is_initial_state(graph: Graph, name: str) -> bool:
    """Caffe2's tools give a recurrent network's first state as (1, batch, size), though it also takes fewer dimensions."""
    readers = graph.readers[graph.inputs[name]] if name in graph.inputs else ()
    return any(
        node.op.site.inputs[at] == name for node in readers for at in getattr(node.op, "initial_recurrent_state_ids", ())
    )
