"""What a native launch promises besides its results: accuracy of its functions, errors, profiles, Ctrl-C, precision."""

import os
import pickle
import signal
import threading
import time

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime import profile
from blobflow.runtime.jit import llvm
from blobflow.runtime.memory.buffer_pool import ResultPool
from blobflow.runtime.native.thread_pool import PAUSED, thread_pool
from support.native import assert_close, normal, results, run_in
from support.nets import net, op

FUNCTIONS = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Softplus": lambda x: np.logaddexp(x, 0),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_functions_are_within_four_units_in_the_last_place(kind, launches):
    every_exponent = np.arange(0, 1 << 32, 4099, dtype=np.uint32).view(np.float32)
    x = np.concatenate([every_exponent, np.float32([0, -0.0, 1, np.inf, -np.inf, 88.72, 88.73, -103.9, -104])])
    got = results([op(kind, "x", "y")], {"x": x})["y"]
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[kind](x.astype(np.float64))
        finite = np.isfinite(want := exact.astype(np.float32))
    np.testing.assert_array_equal(got[~finite], want[~finite])
    assert (np.abs(got[finite] - exact[finite]) <= 4 * np.spacing(np.abs(want[finite]))).all()
    assert kind in launches.computed


def model_of(width=64):
    built, ws = bf.Net(), bf.Workspace()
    w, b = (built.param(name, value.shape, value) for name, value in normal(w=(10, width), b=10).items())
    y = built.Softmax(built.FC(built.input("x", (None, width)), w, b), name="y")
    ws.run(built.init)
    return bf.extract_model(built, ws, "x", y)


def test_a_model_skips_its_executor_only_for_feeds_like_the_last():
    model, x = model_of(), normal(x=(4, 64))["x"]
    want = model.run({"x": x})["y"]
    assert model._shortcut
    for same in (x, np.asfortranarray(x), np.repeat(x, 2, 1)[:, ::2], pickle.loads(pickle.dumps(x)), x.astype(">f4")):
        np.testing.assert_array_equal(model.run({"x": same})["y"], want, strict=True)
    np.testing.assert_array_equal(model.run({"x": x[:3]})["y"], want[:3])
    assert not np.array_equal(model.run({"x": x[:3], "b": np.zeros(10, np.float32)})["y"], want[:3])
    for feeds, error in [({"x": x[:3].astype("f8")}, "is float64"), ({"z": x[:3]}, "no input"), ({"x": x[:3].T}, "64")]:
        with pytest.raises(bf.NetError, match=error):
            model.run(feeds)


def test_a_small_result_borrows_a_large_block_and_frees_the_rest_if_it_is_kept():
    pool, kept, floats = ResultPool(), [], np.dtype(np.float32)
    for number in range(5):
        pool.take((1 << 20,), floats).fill(-1)
        kept.append(pool.take((100_001,), floats))
        kept[-1].fill(number)
    assert all((array == number).all() for number, array in enumerate(kept))
    # Linux gives freed pages back as zeros.
    assert [np.frombuffer(array.base.base, floats)[500_000] for array in kept] == [0, 0, 0, 0, -1]


def test_a_bad_index_names_its_operator_and_the_next_run_is_right():
    source = net(op("Tanh", "x", "t"), op("Gather", "t ids", "rows"), op("Softmax", "rows", "y"))
    feeds = normal(x=(5, 3)) | {"ids": np.int64([4, -1])}
    with bf.Workspace() as ws:
        want = run_in(ws, source, feeds, ["y"])
        with pytest.raises(bf.DataError, match=r"op 1 \(Gather\): index 1099511627776 at position 1"):
            run_in(ws, source, {"ids": np.int64([0, 1 << 40])}, ["y"])
        np.testing.assert_equal(run_in(ws, source, feeds, ["y"]), want)


def test_a_users_operator_that_breaks_its_shape_rule_is_not_read_out_of_bounds():
    @bf.register
    class Shrinking(bf.Operator):
        inputs, outputs = (bf.Port("X"),), (bf.Port("Y", like="X"),)

        def infer(self, x):
            return x

        def run(self, x):
            return x[:1]

    assert results([op("Shrinking", "x", "y"), op("Tanh", "y", "y")], normal(x=1 << 16))["y"].shape == (1,)


def test_a_profile_times_each_kernel():
    ops = [op("FC", "x w b", "y"), op("Relu", "y", "y"), op("Softmax", "y", "y")]
    feeds = normal(x=(4, 64), w=(10, 64), b=10)
    with profile.profiling() as recorded:
        got = results(ops, feeds)
    assert [(name, total[0]) for (_, name), total in recorded.totals.items()] == [
        ("test 0 FC+Relu", 1),
        ("test 2 Softmax", 1),
    ]
    np.testing.assert_equal(got, results(ops, feeds))


def test_ctrl_c_ends_a_long_launch_between_two_of_its_calls(monkeypatch):
    """One product is too much for a call, so the launch must pause within it."""
    source, feeds = net(op("MatMul", "a a", "y")), normal(a=(3000, 3000))
    pool, outcomes = thread_pool(), []
    launch = pool.launch

    def interrupted(*arguments):
        outcomes.append(launch(*arguments))
        if outcomes.count(PAUSED) == 1 and outcomes[-1] == PAUSED:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(60)
        return outcomes[-1]

    monkeypatch.setattr(pool, "launch", interrupted)
    with bf.Workspace() as ws:
        with pytest.raises(KeyboardInterrupt):
            run_in(ws, source, feeds, ["y"])
        assert "y" not in ws
        assert_close({"y": ws.run(source, fetch=["y"])["y"][::97]}, {"y": feeds["a"][::97] @ feeds["a"]})


def test_workers_sleep_when_idle():
    results([op("MatMul", "a a", "y")], normal(a=(300, 300)))
    clocks = [time.pthread_getcpuclockid(t.ident) for t in threading.enumerate() if t.name == "blobflow-compute"]
    used = None
    while used != (used := list(map(time.clock_gettime, clocks))):  # or pytest's timeout ends it
        time.sleep(0.05)
    assert len(clocks) >= thread_pool().threads - 1


def in_bfloat16(x):
    bits = x.view(np.uint32)
    return ((bits + (bits >> 16 & 1) + 0x7FFF) & 0xFFFF0000).view(np.float32)


@pytest.mark.parametrize(
    ("head", "shapes"),
    [
        (op("FC", "x w b", "y"), {"x": (30, 600), "w": (70, 600)}),
        (op("Conv", "x w b", "y", kernel=3, pad=1), {"x": (2, 64, 9, 11), "w": (70, 64, 3, 3)}),
        (op("Conv", "x w b", "y", kernel=1, stride=2, group=2), {"x": (2, 76, 9, 11), "w": (70, 38, 1, 1)}),
        (op("FC", "x w b", "y"), {"x": (30, 301), "w": (70, 301)}),
        (op("Conv", "x w b", "y", kernel=7, stride=2, pad=3), {"x": (2, 3, 19, 22), "w": (70, 3, 7, 7)}),
        (op("Conv", "x w b", "y", kernel=5, stride=5), {"x": (2, 3, 10, 10), "w": (70, 3, 5, 5)}),
        (op("Conv", "x w b", "y", kernel=4, stride=4), {"x": (1, 3, 16, 12), "w": (70, 3, 4, 4)}),
        (op("BatchMatMul", "x w", "y"), {"x": (3, 21, 197), "w": (3, 197, 70)}),
        (op("BatchMatMul", "x w", "y", trans_b=1), {"x": (3, 21, 131), "w": (3, 70, 131)}),
    ],
)
def test_bf16_rounds_the_operands_of_products_and_sums_in_float32(head, shapes):
    feeds = normal(**shapes, b=70)
    rounded = {name: in_bfloat16(feeds[name]) for name in "xw" if llvm.HAS_BFLOAT16}
    assert_close(results([head], feeds, precision="bf16"), results([head], feeds | rounded, optimize=False))


@pytest.mark.parametrize("size", [(28, 28), (23, 18), (7, 49)])
@pytest.mark.parametrize("pad", [0, 1, 2])
def test_bf16_takes_large_images_through_winograd_in_float32(size, pad, launches):
    ops = [op("Conv", "x w b", "y", kernel=3, pad=pad), op("Relu", "y", "y")]
    feeds = normal(x=(2, 24, size[0] + 2 - 2 * pad, size[1]), w=(40, 24, 3, 3), b=40)
    assert_close(results(ops, feeds, precision="bf16"), results(ops, feeds, optimize=False))
    assert "Conv" in launches.computed


def test_an_infinity_next_to_a_window_stays_out_of_it_at_bf16():
    ops, feeds = [op("Conv", "x w", "y", kernel=5, stride=6)], normal(x=(1, 3, 24, 24), w=(16, 3, 5, 5))
    feeds["x"][..., 5] = np.inf
    assert np.isfinite(results(ops, feeds, precision="bf16")["y"]).all()


@pytest.mark.parametrize("shapes", [{"x": (30, 16), "w": (70, 16)}, {"x": (4, 600), "w": (70, 600)}])
def test_bf16_leaves_shallow_and_small_products_in_float32(shapes):
    ops, feeds = [op("FC", "x w b", "y")], normal(**shapes, b=70)
    np.testing.assert_equal(results(ops, feeds, precision="bf16"), results(ops, feeds))


def test_a_gpu_instance_that_computes_on_the_host_still_returns_gpu_arrays(simulated):
    add, small = bf.ops.Add(device="gpu"), np.int64([1, 2])
    assert not any(isinstance(add(small, small), np.ndarray) for _ in range(4))
