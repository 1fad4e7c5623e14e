"""ONNX's own node cases. Each gives the right values or is refused by name."""

import warnings

import numpy as np
import pytest

import blobflow as bf
from blobflow.proto.tensors import DATA_TYPES

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.slow
RANDOM = ("Bernoulli", "Multinomial", "Random")


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def is_in_scope(case):
    """In the default domain, with only dense tensors of blobflow's dtypes, and no randomness."""
    graph = case.model.graph
    types = [info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)]
    return (
        all(kind and onnx.helper.tensor_dtype_to_np_dtype(kind) in DATA_TYPES for kind in types)
        and not any(node.domain or node.op_type.startswith(RANDOM) for node in nodes_of(graph))
        and "training_dropout" not in case.name
    )


def as_array(value):
    array = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    return (
        np.vectorize(lambda text: text if isinstance(text, bytes) else text.encode(), "O")(array)
        if array.dtype.kind in "OU"
        else array
    )


def outcome(case, path):
    """Returns the refusal, or None if the values are right."""
    path.write_bytes(case.model.SerializeToString())
    try:
        model = bf.load(path, "cpu")
    except bf.NetError as error:
        return str(error)
    graph = case.model.graph
    for inputs, outputs in case.data_sets:
        results = model.run({info.name: as_array(x) for info, x in zip(graph.input, inputs, strict=True)})
        for info, wanted in zip(graph.output, map(as_array, outputs), strict=True):
            got = results[info.name]
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), case.name
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, case.rtol, case.atol, err_msg=case.name)
            else:
                np.testing.assert_array_equal(got, wanted, case.name)
    return None


def test_every_case_passes_or_is_refused_by_name(tmp_path):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = list(filter(is_in_scope, collect_testcases(None)))
    refused = [(case, message) for case in cases if (message := outcome(case, tmp_path / "m.onnx"))]
    for case, message in refused:
        assert any(node.op_type in message for node in nodes_of(case.model.graph)), case.name
    assert len(refused) < 0.04 * len(cases), [case.name for case, _ in refused]
