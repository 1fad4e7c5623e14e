"""The ways that only large arrays on the host take, against those of small ones."""

import weakref

import numpy as np
import pytest

import blobflow as bf
from blobflow.operators.common import summing
from blobflow.operators.math import ranking
from blobflow.operators.sparse import tables
from blobflow.operators.train.optimizers import base as optimizers
from blobflow.runtime.jit.llvm import IS_X86
from blobflow.runtime.native.host_kernel import HostKernel
from support.native import normal, results, use_threads
from support.nets import net, op

RNG = np.random.default_rng(0)
ODD = RNG.choice(np.float32([0, -0.0, 1, 2, -3, np.inf, -np.inf, np.nan]), (90, 80))
IDS = RNG.integers(0, 70, 300, np.int32)
CASES = [
    *(
        (op(kind, "x0", "y", axes=axes), [(70, 3, 2)])
        for kind in ("ReduceMean", "ReduceMax")
        for axes in ([0], [-1], [1])
    ),
    (op("ReduceFrontSum", "x0", "y"), [(500, 3)]),
    (op("ReduceBackMean", "x0 x1", "y"), [(300, 70), IDS]),
    (op("ReduceBackSumGradient", "x0 x1 x2", "y"), [(300,), (300, 70), IDS]),
    *((op("Softmax", "x0", "y", axis=2), [(9, 11, size)]) for size in (3, 40)),
    *((op("SoftmaxGradient", "x0 x1", "y"), [(99, size)] * 2) for size in (3, 40)),
    (op("SoftmaxWithLoss", "x0 x1", "y loss"), [(300, 3), IDS % 3]),
    (op("Accuracy", "x0 x1", "y"), [(300, 3), IDS % 3]),
    (op("FC", "x0 x1 x2", "y"), [RNG.integers(-9, 9, shape).astype(np.float16) for shape in ((5, 70), (9, 70), 9)]),
    (op("DotProduct", "x0 x1", "y"), [(70, 4, 5)] * 2),
    (op("MaxGradient", "x0 x1 x2 x3", "y z"), [np.maximum(ODD, 1), ODD[::-1], ODD, np.ones_like(ODD)]),
    (op("PReluGradient", "x0 x1 x2 x3", "y z"), [ODD, ODD[::-1], ODD, (80,)]),
    *((op("TopK", "x0", "y z flat", k=k, axis=axis), [ODD]) for k in (1, 9) for axis in (0, 1)),
    (op("TopK", "x0", "y z", k=5), [np.where(ODD == 1, 1, np.float32(np.nan))[:, :40]]),
    (op("TopK", "x0", "y z", k=3, axis=1), [RNG.integers(-9, 9, (4, 50, 3), np.int32)]),
    (op("BatchGatherGradient", "x0 x1 x2", "y"), [(5, 70), IDS, (5, 300)]),
    (op("BatchGatherGradient", "x0 x1 x2", "y", match_outer=1), [(3, 70, 5), IDS.reshape(3, -1), (3, 100, 5)]),
    (op("SparseToDense", "x0 x1", "y"), [IDS, RNG.standard_normal((300, 4))]),
    (op("PadImageGradient", "x0", "y", pad=2, mode="reflect"), [(2, 3, 9, 11)]),
]


@pytest.mark.parametrize(("operator", "inputs"), CASES, ids=[case[0].type for case in CASES])
def test_the_way_for_large_arrays_gives_the_same(operator, inputs, monkeypatch):
    rng, results = np.random.default_rng(0), []
    arrays = [rng.standard_normal(x, np.float32) if isinstance(x, tuple) else x for x in inputs]
    for least in (1, 1 << 40):
        monkeypatch.setattr(summing, "_WORTH_COMPILING", least)
        monkeypatch.setattr(ranking, "_WORTH_PARTITIONING", least)
        with bf.Workspace(optimize=least == 1) as ws:
            for name, array in zip(operator.input, arrays, strict=True):
                ws.feed(name, array)
            results.append(ws.run(net(operator), fetch=operator.output))
            assert ws.blobs["y"].flags.c_contiguous or least != 1
    for name in operator.output:
        np.testing.assert_allclose(results[0][name], results[1][name], rtol=1e-5, atol=1e-5, strict=True)


LENGTHS = np.r_[0, RNG.integers(0, 5, 70), 70, 0, 3].astype(np.int32)
ROWS, BLOCK = RNG.standard_normal((LENGTHS.sum(), 2, 3), np.float32), RNG.integers(0, 99, (74, 71, 3), np.uint8)
CUT = np.minimum(LENGTHS, 3).sum()
RECURRING = [
    *((op("LengthsRangeFill", "x0", "y"), [x]) for x in (LENGTHS, LENGTHS * 0)),
    *((op("PackSegments", "x0 x1", "y mask", max_length=most), [LENGTHS, ROWS]) for most in (-1, 3, 99)),
    (op("PackSegments", "x0 x1", "y"), [LENGTHS.astype(np.int64), ROWS[:, 0, 0] > 0]),
    *((op("PackSegmentsGradient", "x0 x1 x2", "y", max_length=n), [LENGTHS, ROWS, (74, n, 2, 3)]) for n in (3, 70)),
    (op("UnpackSegments", "x0 x1", "y"), [LENGTHS, BLOCK]),
    (op("UnpackSegments", "x0 x1", "y"), [LENGTHS * 0, BLOCK]),
    (op("UnpackSegments", "x0 x1", "y", max_length=3), [LENGTHS, BLOCK[:, :3]]),
    (op("UnpackSegmentsGradient", "x0 x1 x2", "y", max_length=3), [LENGTHS, (74, 3, 5), (CUT, 5)]),
    *((op("TopK", "x0", "y z flat", k=k, axis=k % 2, largest=k % 3 > 0), [ODD]) for k in (1, 6, 9, 17, 32)),
    (op("TopK", "x0", "y z", k=5), [np.where(ODD == 1, 1, np.float32(np.nan))]),
    (op("TopK", "x0", "y z", k=5), [np.arange(5000, dtype="f").reshape(-1, 5)]),
    (op("TopK", "x0", "y z", k=8), [(3, 7, 1001)]),
    (op("GaussianFill", "", "y", shape=[1000, 301], mean=-0.3, std=1.7), []),
    (op("MSRAFill", "", "y", shape=[99, 7, 33]), []),
]


@pytest.mark.parametrize(("operator", "inputs"), RECURRING, ids=[case[0].type for case in RECURRING])
def test_the_kernel_of_an_operator_that_recurs_changes_no_bit(operator, inputs, monkeypatch):
    calls, call = [], HostKernel.__call__
    monkeypatch.setattr(HostKernel, "__call__", lambda *arguments: calls.append(1) or call(*arguments))
    with bf.Workspace() as compiled, bf.Workspace(optimize=False) as plain:
        for name, x in zip(operator.input, inputs, strict=True):
            for ws in (compiled, plain):
                ws.feed(name, normal(x=x)["x"] if isinstance(x, tuple) else x)
        for is_first in (True, False):
            want = plain.run(net(operator), fetch=operator.output)
            assert not calls
            got = compiled.run(net(operator), fetch=operator.output)
            assert [(y.dtype, y.shape, y.tobytes()) for y in got.values()] == [
                (y.dtype, y.shape, y.tobytes()) for y in want.values()
            ]
            assert bool(calls) != is_first or ("Fill" in operator.type and not IS_X86)


def test_an_instance_that_skips_its_executor_sees_new_values_and_reports_bad_ones():
    fill, lengths = bf.ops.LengthsRangeFill(), LENGTHS.copy()
    for length in (1, 2, 40, 0):
        lengths[5] = length
        for given in (lengths, lengths, lengths[::-1], lengths[:66]):
            assert fill(given).tolist() == [i for n in given for i in range(n)]
    fill(lengths)
    lengths[5] = -1
    with pytest.raises(bf.DataError, match=r"(?s)LengthsRangeFill.*length -1 at position 5"):
        fill(lengths)


def test_long_copies_and_zeros_among_threads(launches, monkeypatch):
    use_threads(monkeypatch, 3)
    feeds = normal(x=(3, 5, 9001), w=(3, 2, 9001)) | {"labels": IDS[:3] * 100, "p": np.ones((3, 7001), "f")}
    ops = [
        op("Concat", "x w", "both"),
        op("Split", "both", "a b", split=[3, 4]),
        op("ConstantFill", "x", "zeros"),
        op("Concat", "w zeros", "c"),
        op("LabelCrossEntropyGradient", "p labels p3", "dp"),
    ]
    feeds["p3"], names = np.float32([1, np.inf, -2]), ["both", "a", "b", "zeros", "c", "dp"]
    np.testing.assert_equal(results(ops, feeds, names), results(ops, feeds, names, optimize=False))
    assert launches.computed >= {"Concat", "Split", "LabelCrossEntropyGradient"}


def test_a_fed_array_has_numpys_own_dtype_object():
    """`np.add.at` takes twenty times as long on an equal one."""
    with bf.Workspace() as ws:
        for dtype in ("f4", ">f4", np.dtype("f4").newbyteorder("=")):
            ws.feed("x", np.ones(3, dtype))
            assert ws.blobs["x"].dtype is np.dtype(np.float32)


UPDATES = [
    op("SparseAdagrad", "p h ids g lr", "p h"),
    op("SparseAdam", "p m h ids g lr iter", "p m h"),
    op("ScatterWeightedSum", "p lr ids g lr", "p"),
]


@pytest.mark.parametrize("update", UPDATES, ids=[update.type for update in UPDATES])
def test_sparse_updates_reuse_only_memory_that_nothing_refers_to(update, monkeypatch):
    def train(least_bytes):
        monkeypatch.setattr(tables, "_LEAST_BYTES", least_bytes)
        rng, held, addresses = np.random.default_rng(0), [], []
        with bf.Workspace() as ws:
            for name in "pmh":
                ws.feed(name, rng.random((64, 3), np.float32))
            for step in range(60):
                ids = rng.integers(0, 64, rng.choice([0, 1, 9, 9, 9, 40]))
                feeds = {
                    "ids": ids,
                    "g": rng.random((len(ids), 3), np.float32),
                    "lr": np.float32([0.5]),
                    "iter": [step],
                }
                for name, value in feeds.items():
                    ws.feed(name, value)
                if step % 7 == 0:  # a view that outlives its version
                    held.append(ws.blobs["p"][1:])
                if step % 5 == 0:  # a second update from the same version
                    ws.run(net(op("ScatterWeightedSum", "p lr ids g lr", f"other{step}")))
                if step % 11 == 0:
                    with pytest.raises(bf.DataError):
                        ws.feed("bad", np.int64([99]))
                        ws.run(net(update, op("Gather", "p bad", "rows")))
                ws.run(net(update))
                addresses.append(weakref.ref(ws.blobs["p"].base.memory) if ws.blobs["p"].base else None)
                reused.append(bool(addresses[-1] and step > 1 and addresses[-3] and addresses[-3]() is addresses[-1]()))
            return held, {name: ws.fetch(name) for name in ws.blobs if name in ws}

    reused = []
    np.testing.assert_equal(train(0), train(1 << 40))
    assert sum(reused) > 10


@pytest.mark.parametrize(
    ("update", "dtype"),
    [
        (op("SparseAdagrad", "p h ids g lr", "p h", weight_decay=0.1), np.float32),
        (op("SparseAdam", "p m h ids g lr iter", "p m h step"), np.float32),
        (op("SparseAdam", "p m h ids g lr iter", "p m h", enableRAdam=1), np.float64),
    ],
)
def test_the_compiled_sparse_update_changes_no_bit(update, dtype, monkeypatch):
    rng, results = np.random.default_rng(0), []
    feeds = {name: rng.random((70, 2, 19)).astype(dtype) for name in "pmh"}
    feeds |= {
        "ids": IDS.reshape(3, -1),
        "g": rng.random((300, 38)).astype(dtype),
        "lr": np.float32([-0.1]),
        "iter": [2],
    }
    for least in (0, 1 << 40):
        monkeypatch.setattr(optimizers, "_WORTH_COMPILING", least)
        with bf.Workspace() as ws:
            for name, value in feeds.items():
                ws.feed(name, value)
            results.append(ws.run(net(update), 2, update.output))
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("width", [1, 16, 19])
def test_a_native_update_of_rows_that_recur_changes_no_bit(width, launches):
    feeds = {name: x * x for name, x in normal(p=(3, width), h=(3, width)).items()} | normal(g=(300, width), lr=1)
    update, feeds["ids"] = op("SparseAdagrad", "p h ids g lr", "p h", epsilon=0.0), IDS % 3
    np.testing.assert_equal(results([update], feeds, ["p", "h"]), results([update], feeds, ["p", "h"], optimize=False))
    assert launches.computed
