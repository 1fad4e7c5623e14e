"""Operators and whole nets against the results of real Caffe2."""

import pytest

import blobflow as bf
from blobflow.runtime.memory.blobs import spec_of
from support.cases import assert_describes
from support.conformance import DATA, PUBLIC, Recorded

GRADIENTS = sorted((DATA / "gradients").glob("*.npz"))
OPS = sorted((DATA / "ops").glob("*.npz")) + GRADIENTS
NETS = sorted((DATA / "nets").glob("*.npz")) + sorted((PUBLIC / "cases").glob("*.npz"))

# Outputs whose size follows from the numbers in a blob that is not a shape.
SIZED_BY_VALUES = ("LengthsRangeFill", "LengthsToSegmentIds", "PackSegments", "UnpackSegments", "SparseToDense")


def name_of(path):
    prefix = "public-" if PUBLIC in path.parents else "gradient-" if path.parent.name == "gradients" else ""
    return prefix + path.stem


@pytest.mark.parametrize("path", OPS + NETS, ids=name_of)
def test_results(path, device):
    case = Recorded.load(path)
    with bf.Workspace(device) as ws:
        case.prepare(ws)
        case.assert_matches(ws.run(case.net, case.meta.get("iterations", 1), fetch=case.outputs))


@pytest.mark.parametrize("path", GRADIENTS + [path for path in NETS if "_train_" in path.stem], ids=name_of)
def test_training_once_it_is_compiled(path, device):
    """Each round starts from the same state, so the later ones run tuned kernels and replay graphs."""
    case = Recorded.load(path)
    with bf.Workspace(device) as ws:
        for _ in range(2 if case.init_net else 5):
            case.prepare(ws)
            case.assert_matches(ws.run(case.net, case.meta.get("iterations", 1), fetch=case.outputs))


@pytest.mark.parametrize("path", OPS, ids=name_of)
def test_results_interpreted(path):
    case = Recorded.load(path)
    with bf.Workspace(optimize=False) as ws:
        case.prepare(ws)
        ws.run(case.net, case.meta.get("iterations", 1))
        case.assert_matches({name: ws.fetch(name) for name in case.outputs})


def input_specs(case):
    with bf.Workspace() as ws:
        case.prepare(ws)
        return {name: spec_of(value, with_value=True) for name, value in ws.blobs.items()}


@pytest.mark.parametrize("path", OPS + NETS, ids=name_of)
def test_inference_knows_every_dimension(path):
    case = Recorded.load(path)
    specs = bf.infer(case.net, input_specs(case))
    for name, want in case.outputs.items():
        assert_describes(specs[name], want, name)
        assert specs[name].shape == want.shape or path.stem.startswith(SIZED_BY_VALUES), name


@pytest.mark.parametrize("path", OPS + NETS, ids=name_of)
def test_inference_with_a_symbolic_batch(path):
    """The first dimension of the first input is "N". Where a result says "N" too, it must have that size."""
    case = Recorded.load(path)
    inputs = input_specs(case)
    batched = [] if "input_as_shape" in path.stem else [name for op in case.net.op for name in op.input]
    first = next((name for name in batched if name in inputs and inputs[name].shape), None)
    size = inputs[first].shape[0] if first else None
    if first:
        inputs[first] = inputs[first].but(shape=("N", *inputs[first].shape[1:]), value=None)
    specs = bf.infer(case.net, inputs)
    for name, want in case.outputs.items():
        assert_describes(specs[name], want, name)
        assert all(actual == size for dim, actual in zip(specs[name].shape, want.shape, strict=True) if dim == "N")
