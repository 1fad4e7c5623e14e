"""Symbolic sizes, and nets whose shapes change from run to run."""

import gc
import operator
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blobflow as bf
from blobflow.runtime.execute.program import Program
from blobflow.runtime.execute.weight_cache import WeightCache
from blobflow.runtime.ir.formula import Untraceable
from blobflow.runtime.ir.symbolic import SizeScope, ceil_div, larger, smaller
from blobflow.runtime.native.tracing import Trace
from support.native import assert_close, normal, results, run_in
from support.nets import net, op

FUNCTIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, ceil_div]
FUNCTIONS += [min, max, smaller, larger, lambda a, b: a if a == b else abs(b), lambda a, b: len(range(a % 5)) + b]
SIZES = st.tuples(st.integers(2, 9), st.integers(2, 9))


def computed(program, symbols):
    values = [*symbols, 1, 2, 6]
    for function, first, second in program:
        values.append(function(values[first % len(values)], values[second % len(values)]))
    return values


@settings(max_examples=400)
@given(
    st.lists(st.tuples(st.sampled_from(FUNCTIONS), st.integers(0, 20), st.integers(0, 20)), max_size=8), SIZES, SIZES
)
def test_sizes_that_pass_the_guards_give_what_integers_do(program, hints, others):
    scope = SizeScope()
    try:
        evaluate = scope.evaluator(computed(program, list(map(scope.symbol, hints))))
    except ZeroDivisionError:
        return
    assert evaluate(*hints).tolist() == computed(program, hints)
    assert evaluate(*others) is None or evaluate(*others).tolist() == computed(program, others)


def test_numpy_gets_a_size_only_under_a_guard():
    scope = SizeScope()
    size = scope.symbol(4)
    assert len(np.zeros(size)) == 4
    assert scope.evaluator([size])(4) == [4] and scope.evaluator([size])(5) is None


@pytest.fixture
def compilations(monkeypatch):
    counts, code = [], Program._lowered
    monkeypatch.setattr(Program, "_lowered", lambda *given, **named: counts.append(1) or code(*given, **named))
    return counts


def shape_of(blob, start, stop):
    return [op("Shape", blob, "dims"), op("Slice", "dims", "leading", starts=[start], ends=[stop])]


ATTENTION = [
    op("FC", "x qkv qkv_bias", "all", axis=2),
    *shape_of("x", 0, 2),
    op("GivenTensorInt64Fill", "", "trailing", shape=[3], values=[3, 4, 8]),
    op("Concat", "leading trailing", "by_head", axis=0),
    op("Reshape", "all by_head", "all"),
    op("Transpose", "all", "all", axes=[2, 0, 3, 1, 4]),
    op("Split", "all", "q k v", axis=0, add_axis=1),
    op("BatchMatMul", "q k", "scores", trans_b=1),
    op("Scale", "scores", "scores", scale=0.1),
    op("Softmax", "scores", "scores", axis=3),
    op("BatchMatMul", "scores v", "y"),
    op("Transpose", "y", "y", axes=[0, 2, 1, 3]),
    op("Reshape", "y", "y old_shape", shape=[0, 0, -1]),
    op("Add", "x y", "y"),
    op("LayerNorm", "y", "y", axis=2),
]
IMAGES = [
    op("Conv", "x stem", "y", kernel=3, pad=1, stride=2),
    op("Conv", "y dw", "y", kernel=3, pad=1, group=32),
    op("AveragePool", "y", "gate", global_pooling=1),
    op("Mul", "y gate", "y"),
    op("MaxPool", "y", "small", kernel=2, stride=2),
    op("ResizeNearest", "small", "large", height_scale=2.0, width_scale=2.0),
    op("ConvTranspose", "large up", "y", kernel=2, stride=2),
]
RECURRENT = [
    op("ReduceMean", "x", "h", axes=[0], keepdims=0),
    op("LSTM", "x gates gates gate_bias gate_bias h h", "y last_h last_c", reverse=1),
    op("Add", "y last_c", "y"),
]
WEIGHTS = normal(qkv=(96, 32), qkv_bias=96, stem=(32, 3, 3, 3), dw=(32, 1, 3, 3), up=(32, 5, 2, 2))
WEIGHTS |= {name: value / 4 for name, value in normal(gates=(128, 32), gate_bias=128).items()}
FAMILIES = {
    "attention": (ATTENTION, lambda n: (2 + n % 3, 40 + n, 32)),
    "images": (IMAGES, lambda n: (2, 3, 20, 40 + n)),
    "recurrent": (RECURRENT, lambda n: (40 + n, 3, 32)),
}


@pytest.mark.parametrize(("ops", "shape"), FAMILIES.values(), ids=list(FAMILIES))
def test_new_shapes_are_only_bound_and_give_the_bits_of_a_first_run(ops, shape, compilations, launches):
    with bf.Workspace() as ws:
        run_in(ws, net(), WEIGHTS, None)
        got = [run_in(ws, net(*ops), normal(x=shape(n)), ["y"]) for n in range(60)]
    assert len(compilations) <= 10 and not launches.declined
    for n in (0, 7, 30, 59):
        np.testing.assert_equal(got[n], results(ops, WEIGHTS | normal(x=shape(n))))
        assert_close(got[n], results(ops, WEIGHTS | normal(x=shape(n)), optimize=False))


@pytest.mark.parametrize("first", [20, 150])
def test_one_family_serves_short_and_long_sequences(first, compilations, launches):
    lengths = [first, first + 1, 9, 16, 17, 63, 64, 65, 127, 128, 129, 300]
    with bf.Workspace() as ws:
        run_in(ws, net(), WEIGHTS, None)
        compilations.clear()
        got = [run_in(ws, net(*ATTENTION), normal(x=(1, n, 32)), ["y"]) for n in lengths]
    assert len(compilations) == 2 and not launches.declined
    for n, result in zip(lengths, got, strict=True):
        np.testing.assert_equal(result, results(ATTENTION, WEIGHTS | normal(x=(1, n, 32))))


def test_a_shape_that_does_not_fit_is_reported_with_its_own_sizes():
    source = net(op("Tanh", "a", "t"), op("Add", "t b", "y"), op("Gather", "y ids", "y"))
    with bf.Workspace() as ws:
        for rows in (2, 3, 4):
            run_in(ws, source, normal(a=(rows, 2), b=(rows, 2)) | {"ids": np.int32([1])}, ["y"])
        with pytest.raises(bf.DataError, match=r"(?s)op 2 \(Gather\): index 9 .*float32 \(7, 2\)"):
            run_in(ws, source, normal(a=(7, 2), b=(7, 2)) | {"ids": np.int32([9])}, ["y"])
        with pytest.raises(bf.ShapeError, match=r"op 1 \(Add\): shapes \(5, 2\) and \(6, 2\)"):
            run_in(ws, source, normal(a=(5, 2), b=(6, 2)), ["y"])


def test_a_kernel_from_the_cache_is_not_bound_to_sizes_that_it_has_unrolled():
    ops = [op("Conv", "x w", "y", kernel=3, pad=1, group=5)]
    feeds = {members: normal(x=(1, 5 * members, 9, 9), w=(5 * members, members, 3, 3)) for members in (2, 4, 8)}
    results(ops, feeds[4])
    with bf.Workspace() as ws:
        for fed in feeds.values():
            assert_close(run_in(ws, net(*ops), fed, ["y"]), results(ops, fed, optimize=False))


def test_a_size_is_not_cut_to_the_dtype_of_a_narrow_tensor():
    trace, scope = Trace(), SizeScope()
    size = scope.symbol(200)
    assert (trace.tensor([True, False]) * size).dtype == np.int64
    with pytest.raises(Untraceable):
        trace.tensor([1, 2], np.int8) < size  # noqa: B015


def test_constants_that_were_computed_for_one_shape_go_with_its_segment(monkeypatch):
    monkeypatch.setattr("blobflow.runtime.execute.program._SEGMENTS_PER_CURSOR", 2)
    cached, put = [], WeightCache.put
    monkeypatch.setattr(WeightCache, "put", lambda *given: cached.append(weakref.ref(given[3][0])) or put(*given))
    ops = [op("ConstantFill", "x", "ones", value=1.0), op("MatMul", "x ones", "y", trans_b=1)]
    with bf.Workspace(without=["symbolic_shapes"]) as ws:
        for rows in range(20, 30):
            run_in(ws, net(*ops), normal(x=(rows, 3)), ["y"])
        gc.collect()
        assert len(cached) == 10 and sum(array() is not None for array in cached) <= 2


def test_an_empty_batch_of_images_keeps_its_own_channels():
    with bf.Workspace() as ws:
        for channels in (3, 4, 5):
            x = np.zeros((0, 6, 8, channels), np.uint8)
            assert run_in(ws, net(op("Flip", "x", "y")), {"x": x}, ["y"])["y"].shape == x.shape
