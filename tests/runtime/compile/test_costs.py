"""What compiling may cost: memory, work that grows with the net, and the compiler's time and files."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime.jit import llvm
from support.conformance import DATA, Recorded
from support.nets import net, op
from support.processes import in_new_process


def held_after(work):
    """The bytes that the work leaves allocated, and its peak."""
    tracemalloc.start()
    try:
        work()
        gc.collect()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


SHAPED = {
    "weights": [op("Conv", "x w", "y", kernel=1)],
    # The filter comes from the data, so what leads to it is remembered as the work on weights is.
    "computed filter": [
        op("SpatialBN", "x b b b b", "normal", is_test=1),
        op("ReduceMean", "normal", "gate", axes=[2, 3]),
        op("Mul", "w gate", "filter"),
        op("Conv", "x filter", "y", kernel=1),
    ],
}


@pytest.mark.parametrize("ops", SHAPED.values(), ids=list(SHAPED))
def test_a_thousand_shapes_leave_memory_bounded_and_compile_nothing(ops):
    source = net(*ops, op("Sigmoid", "y", "y"), op("Scale", "y", "y", scale=2.0))
    with bf.Workspace() as ws:
        ws.feed("w", np.ones((32, 32, 1, 1), np.float32))
        ws.feed("b", np.ones(32, np.float32))

        def run(widths):
            for width in widths:
                ws.feed("x", np.ones((1, 32, 1, width), np.float32))
                assert ws.run(source, fetch="y")["y"].shape == (1, 32, 1, width)

        run([2040, 2040, 2039, 2038])  # a sum changes its kernel at a power of two, which depends on the processor
        kernels = len(llvm._addresses)
        run(range(2030, 1230, -1))
        held, _ = held_after(lambda: run(range(1230, 1030, -1)))
    assert len(llvm._addresses) == kernels
    assert held < 100 * 32 * 1100 * 4  # half of one activation for each of the last shapes


def test_resnet50_at_batch_32_needs_a_third_of_the_interpreters_memory():
    case, peaks = Recorded.load(DATA / "nets" / "resnet50.npz"), {}
    for optimize in (True, False):
        with bf.Workspace(optimize=optimize) as ws:
            case.prepare(ws)
            ws.run(case.net, fetch=case.outputs)  # what is prepared from the weights is no activation
            ws.feed("data", np.ones((32, *ws.fetch("data").shape[1:]), np.float32))
            _, peaks[optimize] = held_after(lambda: ws.run(case.net, fetch=case.outputs))
    assert peaks[True] < peaks[False] / 3


def chain(length):
    layer = [op("FC", "y w b", "z"), op("Relu", "z", "z"), op("Tanh", "z", "z"), op("Add", "y z", "y")]
    return [op("Copy", "x", "y"), *layer * (length // len(layer))]


def fan(length):
    parts = [op("Scale", "x", f"part{i}", scale=0.5) for i in range(length)]
    return [*parts, op("Sum", " ".join(part.output[0] for part in parts), "y")]


@pytest.mark.slow
@pytest.mark.parametrize("ops", [chain, fan])
def test_ten_thousand_operators_take_ten_times_the_calls_of_a_thousand(ops):
    def calls(length):
        source, count = net(*ops(length)), 0

        def counted(*_):
            nonlocal count
            count += 1

        with bf.Workspace() as ws:
            for name, shape in {"x": (2, 4), "w": (4, 4), "b": 4}.items():
                ws.feed(name, np.zeros(shape, np.float32))
            sys.setprofile(counted)
            try:
                ws.run(source, iterations=2, fetch="y")  # the second run has the last rewrites
            finally:
                sys.setprofile(None)
        return count

    calls(4)  # for the imports
    assert calls(10_000) < 10.5 * calls(1000)


def test_an_init_net_and_one_run_of_a_long_expression_load_no_compiler():
    code = """
import sys, blobflow as bf
from support.nets import net, op
fills = [op(kind, "", kind, shape=[512, 512]) for kind in ("XavierFill", "GaussianFill", "ConstantFill")]
ws = bf.Workspace()
ws.run(net(*fills))
ws.run(net(op("Mul", "XavierFill GaussianFill", "y"), op("Relu", "y", "y"), op("Add", "y ConstantFill", "y")))
print(ws.fetch("y").shape, "llvmlite" in sys.modules)
"""
    assert in_new_process(["-c", code]) == "(512, 512) False\n"


def test_kernels_compile_where_nothing_can_be_written(tmp_path):
    """Permissions do not stop root, so the cache folders lie below a plain file."""
    code = """
import numpy as np, blobflow as bf
from support.nets import net, op
ws = bf.Workspace()
for name, shape in {"x": (8, 64), "w": (4096, 64), "b": 4096}.items():
    ws.feed(name, np.ones(shape, np.float32))
source = net(op("FC", "x w b", "y"), op("Sqr", "y", "y"), op("Scale", "y", "y", scale=2.0))
y = ws.run(source, iterations=3, fetch="y")["y"]
print(np.unique(y))
"""
    (tmp_path / "file").touch()
    caches = dict.fromkeys(["BLOBFLOW_CACHE", "NUMBA_CACHE_DIR"], str(tmp_path / "file" / "cache"))
    assert in_new_process(["-c", code], **caches) == "[8450.]\n"
