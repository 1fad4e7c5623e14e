"""A GPU's segments are compiled once over symbolic sizes, and each later shape is only bound."""

import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import blobflow as bf
from blobflow.operators.kernels.gpu.subgraphs import attention_kernels
from blobflow.runtime.devices import get_device
from blobflow.runtime.execute import replay
from blobflow.runtime.execute.program import Program
from blobflow.runtime.execute.shape_families import ShapeFamily
from blobflow.training.gradients import add_gradients
from support.emulated import EmulatedCublas, emulate, emulate_attention
from support.layers import encoder, spelled_norm
from support.native import assert_close, normal, results, run_in
from support.nets import net, op

TOLERANCES = {"float32": 1e-4, "fp16": 2e-2}
CHANNELS = 8
WEIGHTS = normal(dw=(CHANNELS, 1, 3, 3), w=(CHANNELS, CHANNELS), bias=CHANNELS, scale=(CHANNELS, 1, 1))
WEIGHTS = {name: value / 3 for name, value in WEIGHTS.items()} | {"var": np.linspace(1, 2, CHANNELS, dtype=np.float32)}


@pytest.fixture(params=["simulated", "emulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    if request.param == "simulated":
        request.getfixturevalue("simulated")
    elif request.param == "emulated":
        emulate(monkeypatch, EmulatedCublas())
    return get_device("gpu:0")


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def with_attention(request, monkeypatch):
    if request.param == "emulated":
        emulate(monkeypatch, EmulatedCublas())
        emulate_attention(monkeypatch)


@pytest.fixture
def compilations(monkeypatch):
    counts, lowered = [], Program._lowered
    monkeypatch.setattr(Program, "_lowered", lambda *given, **named: counts.append(1) or lowered(*given, **named))
    return counts


def check_shapes(ops, weights, feeds, compilations, precision="float32", fetch=("y",)):
    """Runs all feeds in one workspace, and returns its compilations. The last three must give a first run's bits."""
    source = net(*ops)
    with bf.Workspace("gpu", precision=precision) as ws:
        run_in(ws, net(), weights, None)
        compilations.clear()
        got = [run_in(ws, source, each, list(fetch)) for each in feeds]
    count = len(compilations)
    for ours, each in zip(got[-3:], feeds[-3:], strict=True):
        np.testing.assert_equal(ours, results(ops, weights | each, fetch, device="gpu", precision=precision))
        assert_close(ours, results(ops, weights | each, fetch, optimize=False), TOLERANCES[precision])
    return count


def encoders(layers):
    """Returns the operators and weights of several layers, which share their weights."""
    ops, shapes = encoder()
    weights = {name: normal(x=x)["x"] if isinstance(x, tuple) else x for name, x in shapes.items()}
    return [op("Copy", "tokens", "x"), *[*ops, op("Copy", "y", "x")] * layers], weights


def sentences(length, batch=3):
    return normal(length, tokens=(batch, length, 16), mask=(batch, 1, 1, length))


# Each keeps the shape of "y", so any may follow any.
LAYERS = [
    [op("Conv", "y dw bias", "y", kernel=3, pad=1, group=CHANNELS)],
    [op("SpatialBN", "y var bias bias var", "y", is_test=1)],
    [op("Relu", "y", "y")],
    [op("Add", "y image", "y")],
    [op("Tanh", "y", "t"), op("Mul", "t scale", "y")],
    [op("MaxPool", "y", "y", kernel=3, pad=1)],
    [op("AveragePool", "y", "gate", global_pooling=1), op("Sub", "y gate", "y")],
    [op("Concat", "y image", "both", axis=3), op("MaxPool", "both", "y", kernels=[1, 2], strides=[1, 2])],
    [op("NCHW2NHWC", "y", "last"), op("FC", "last w bias", "last", axis=3), op("NHWC2NCHW", "last", "y")],
    [op("Shape", "y", "dims"), op("Softmax", "y", "y", axis=3), op("Flatten", "y", "y"), op("Reshape", "y dims", "y")],
    [op("Copy", "y", "x"), *spelled_norm([2, 3])],
    [op("LayerNorm", "y", "y", axis=2)],
]


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    layers=st.lists(st.sampled_from(LAYERS), min_size=2, max_size=6),
    shapes=st.lists(st.tuples(st.integers(1, 4), st.integers(3, 9)), min_size=5, max_size=5),
    precision=st.sampled_from(list(TOLERANCES)),
)
def test_random_nets_on_changing_shapes(gpu, compilations, layers, shapes, precision):
    ops = [op("Copy", "image", "y"), *(operator for layer in layers for operator in layer)]
    feeds = [normal(turn, image=(batch, CHANNELS, 5, width)) for turn, (batch, width) in enumerate(shapes)]
    check_shapes(ops, WEIGHTS, feeds, compilations, precision)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_every_layer_is_only_bound(gpu, compilations, precision):
    ops = [op("Copy", "image", "y"), *(operator for layer in LAYERS for operator in layer)]
    feeds = [normal(n, image=(20 + n, CHANNELS, 5, 11 + n)) for n in range(5)]
    assert check_shapes(ops, WEIGHTS, feeds, compilations, precision) == 2


@pytest.mark.parametrize("precision", TOLERANCES)
def test_attention_is_only_bound(with_attention, compilations, precision):
    feeds = [sentences(length, 3 + length % 5) for length in range(20, 26)]
    assert check_shapes(*encoders(2), feeds, compilations, precision) == 2


@pytest.mark.parametrize("first", [20, 21])
def test_a_library_may_decline_some_shapes(with_attention, compilations, monkeypatch, first):
    def plan_for(gpu, problem, plan_for=attention_kernels.plan_for):
        return None if problem.tensors[0].shape[2] % 2 else plan_for(gpu, problem)

    monkeypatch.setattr(attention_kernels, "plan_for", plan_for)
    assert check_shapes(*encoders(1), [sentences(first + n) for n in range(6)], compilations, "fp16") == 3


def test_gradients_are_only_bound(gpu, compilations):
    source = net(
        op("Conv", "x filters bias", "c", kernel=3),
        op("MaxPool", "c", "m", kernel=6),
        op("FC", "m w bias", "f"),
        op("SoftmaxWithLoss", "f labels", "p loss"),
    )
    fetch = ["loss", *add_gradients(source, "loss", ["filters", "w"]).values()]
    feeds = [normal(n, x=(n, 2, 8, 8)) | {"labels": np.arange(n, dtype=np.int32) % CHANNELS} for n in range(70, 75)]
    weights = WEIGHTS | {"filters": normal(x=(CHANNELS, 2, 3, 3))["x"] / 4}
    assert check_shapes(source.op, weights, feeds, compilations, fetch=fetch) == 2


def test_data_in_the_place_of_weights(gpu, compilations):
    ops = [op("MatMul", "a b", "c", trans_b=1), op("Scale", "c", "s", scale=0.5), op("Mul", "s factors", "y")]
    feeds = [normal(n, a=(4, 8), b=(n, 8), factors=n) for n in range(70, 75)]
    assert check_shapes(ops, {}, feeds, compilations, "fp16") == 2


def test_an_operators_parts_get_each_shapes_sizes(gpu, compilations):
    source = net(op("Dropout", "x", "d kept", ratio=0.5, is_test=0), op("SoftmaxWithLoss", "d labels", "p loss"))
    with bf.Workspace("gpu") as ws:
        for classes in (75, 74, 73, 72):
            feeds = {"x": np.ones((3, classes), np.float32), "labels": np.int32([0, 1, classes - 1])}
            got = run_in(ws, source, feeds, ["d", "kept", "loss"])
            np.testing.assert_array_equal(got["d"], 2 * feeds["x"] * got["kept"], strict=True)
        with pytest.raises(bf.DataError, match=r"label 71 .*outside \[0, 71\)"):
            run_in(
                ws, source, {"x": np.ones((3, 71), np.float32), "labels": np.int32([0, 1, 71])}, ["d", "kept", "loss"]
            )
    assert len(compilations) == 2


def test_a_bound_shape_that_recurs_is_replayed(with_attention, compilations, monkeypatch):
    replays, run = [], replay._Recording.replay
    monkeypatch.setattr(replay._Recording, "replay", lambda *given: replays.append(1) or run(*given))
    feeds = [sentences(length) for length in (20, 21, *[22, 23] * 4)]
    assert check_shapes(*encoders(1), feeds, compilations, "fp16") == 2
    assert len(replays) == 4


def test_sizes_that_are_always_specialised_are_rarely_compiled_as_symbols(simulated, monkeypatch):
    families, init = [], ShapeFamily.__init__

    def specialising(family, scope, specs, *more):
        families.append([int(size) for spec in specs.values() for size in spec.shape])
        init(family, scope, specs, *more)

    monkeypatch.setattr(ShapeFamily, "__init__", specialising)
    source = net(op("Negative", "x", "y"))
    with bf.Workspace("gpu") as ws:
        for size in range(100, 140):
            assert run_in(ws, source, {"x": np.ones(size, np.float32)}, ["y"])["y"].sum() == -size
    assert len(families) == 8 + 2


def python_calls(function, *arguments):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(1))
    try:
        return function(*arguments), len(calls)
    finally:
        sys.setprofile(None)


def test_binding_costs_a_few_python_calls_for_each_operator(monkeypatch):
    emulate(monkeypatch, EmulatedCublas())
    emulate_attention(monkeypatch)
    monkeypatch.setattr(attention_kernels, "plan_for", lambda gpu, problem: problem)
    monkeypatch.setattr(Program, "_run_code", lambda *given: None)
    ops, weights = encoders(5)
    source, counts = net(*ops), []
    with bf.Workspace("gpu", precision="fp16") as ws:
        run_in(ws, net(), weights, None)
        for length in (20, 21, 22):
            run_in(ws, net(), sentences(length), None)
            counts.append(python_calls(ws.executor(source, ["y"]).run, ws.context(dict(ws.blobs)))[1])
    assert counts[2] < 20 * len(ops) < counts[0] / 10
