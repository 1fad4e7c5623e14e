"""The int8 GEMM, and windows on bytes, against exact integer arithmetic."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blobflow as bf
from blobflow.operators.kernels.cpu.microkernel import BYTE_STORAGE
from blobflow.runtime.jit import llvm
from support.cases import Case, check
from support.native import results
from support.nets import op
from support.processes import in_new_process

BYTES = st.sampled_from([np.uint8, np.int8])


def drawn(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


@settings(max_examples=20)
@given(BYTES, BYTES, st.sampled_from([(1, 3, 1), (7, 64, 70), (33, 1301, 17)]), st.integers(0, 2), st.booleans())
def test_integer_products_are_exact(launches, left, right, sizes, zero_points, by_line):
    rng, (rows, depth, columns) = np.random.default_rng(0), sizes
    feeds = {"a": drawn(rng, left, rows, depth), "b": drawn(rng, right, depth, columns)}
    feeds |= {"za": drawn(rng, left, rows if by_line else 1), "zb": drawn(rng, right, columns if by_line else 1)}
    a, b, za, zb = (value.astype(np.int64) for value in feeds.values())
    want = (a - za[:, None] * (zero_points > 0)) @ (b - zb * (zero_points > 1))
    launches.computed.clear()
    got = results([op("MatMulInteger", " ".join(list(feeds)[: 2 + zero_points]), "y")], feeds)["y"]
    np.testing.assert_array_equal(got, want.astype(np.int32), strict=True)
    assert "MatMulInteger" in launches.computed


@settings(max_examples=25)
@given(
    dtypes=st.tuples(BYTES, BYTES),
    blocks=st.sampled_from([(1, 3, 20), (1, 600, 9), (2, 8, 5), (20, 1, 1), (5, 4, 4)]),
    window=st.sampled_from([{"kernel": 1}, {"kernel": 3, "pad": 1}, {"kernel": 2, "stride": 2, "pads": [1, 0, 0, 2]}]),
    by_channel=st.booleans(),
)
def test_a_convolution_of_dequantized_bytes_sums_exactly(dtypes, blocks, window, by_channel):
    """The scales are powers of two, so any rounding before the last would show."""
    rng, (group, taken, filters), kernel = np.random.default_rng(0), blocks, window["kernel"]
    count = group * filters if by_channel else 1
    feeds = {
        "q": drawn(rng, dtypes[0], 2, group * taken, 6, 5),
        "zq": drawn(rng, dtypes[0], 1),
        "sq": np.float32([0.5]),
    }
    feeds |= {"k": drawn(rng, dtypes[1], group * filters, taken, kernel, kernel), "zk": drawn(rng, dtypes[1], count)}
    feeds["sk"] = np.float32(2.0 ** rng.integers(-3, 3, count))
    ops = [op("DequantizeLinear", "q sq zq", "x"), op("DequantizeLinear", "k sk zk", "w", axis=0)]
    ops.append(op("Conv", "x w", "y", group=group, **window))
    wide = feeds | {name: feeds[name].astype(np.float64) for name in ("sq", "sk")}
    np.testing.assert_array_equal(results(ops, feeds)["y"], results(ops, wide, optimize=False)["y"].astype("f"))


@pytest.mark.skipif(not llvm.IS_X86, reason="it names an x86 processor")
def test_products_are_exact_without_vnni():
    """These values would saturate the 16-bit sums of the instruction that is usual there."""
    code = """
import numpy as np, blobflow as bf
a, b = np.full((7, 64), 255, np.uint8), np.tile(np.int8([127, -128]), (64, 20))
print((bf.ops.MatMulInteger()(a, b) == a.astype(int) @ b).all())
"""
    assert in_new_process(["-c", code], NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="") == "True\n"


def test_a_quantized_layer_is_one_kernel_from_bytes_to_bytes(launches):
    rng, built, ws = np.random.default_rng(0), bf.Net(), bf.Workspace()
    w, scale = built.param("w", (40, 32), drawn(rng, np.int8, 40, 32), dtype="int8"), built.constant(np.float32(0.25))
    x = built.DequantizeLinear(built.input("x", (None, 32), "uint8"), scale)
    y = built.Relu(built.FC(x, built.DequantizeLinear(w, scale), built.param("b", 40, 3.0)))
    y = built.QuantizeLinear(y, built.constant(np.float32(64)), name="y")
    ws.run(built.init)
    fed = drawn(rng, np.uint8, 5, 32)
    want = np.clip(np.rint((fed.astype(int) @ ws.fetch("w").T / 16 + 3) / 64), 0, 255)
    np.testing.assert_array_equal(bf.extract_model(built, ws, "x", y).run({"x": fed})["y"], want)
    widening = ["FC"] * (np.uint8 != BYTE_STORAGE)  # of a fed input, where there is no VNNI
    assert launches.kernels[:-1] == widening and len(launches.kernels) == 1 + len(widening)


EDGES, TWO = np.float32([-np.inf, -600, -5, -3, -1, 0.9999999, 1, 3, 5, 600, np.inf, np.nan]), np.float32([2])
CASES = {
    "ties go to even": Case(
        op("QuantizeLinear", "x s z", "y"),
        [EDGES, TWO, np.int8([3])],
        lambda *_: np.int8([-128, -128, 1, 1, 3, 3, 3, 5, 5, 127, 127, -128]),
    ),
    "ties go away": Case(
        op("QuantizeLinear", "x s", "y", to="int16", ties="away", min=-9, max=200),
        [EDGES, TWO],
        lambda *_: np.int16([-9, -9, -3, -2, -1, 0, 1, 2, 3, 200, 200, -9]),
    ),
    "along an axis": Case(
        op("DequantizeLinear", "x s z", "y", axis=0),
        [np.uint8([[0, 255], [7, 9]]), np.float32([1, 2]), np.uint8([200, 8])],
        lambda *_: np.float32([[-200, 55], [-2, 2]]),
    ),
    "a scale that does not fit": Case(op("QuantizeLinear", "x s", "y"), [(2, 3), (2,)], raises="scale does not fit"),
    "a wide type": Case(op("QuantizeLinear", "x s", "y", to="int32"), [(2,), (1,)], raises="to must be uint8"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
@pytest.mark.parametrize("is_native", [False, True])
def test_case(case, is_native, device, request):
    if is_native:
        request.getfixturevalue("launches")
    check(case, device)


@pytest.mark.parametrize(
    ("head", "left", "right"),
    [(op("MatMul", "x w", "y"), (2, 40000), (40000, 3)), (op("Conv", "x w", "y", kernel=3), *[(8, 4096, 3, 3)] * 2)],
)
def test_a_sum_too_long_for_int32_is_taken_in_floats(head, left, right):
    feeds = {"a": np.full(left, 255, np.uint8), "b": np.full(right, 255, np.uint8), "scale": np.float32(1 / 255)}
    got = results([op("DequantizeLinear", "a scale", "x"), op("DequantizeLinear", "b scale", "w"), head], feeds)["y"]
    np.testing.assert_allclose(got, np.prod(left[1:]), 1e-5)


def test_integers_are_found_behind_a_long_chain_of_views():
    rng = np.random.default_rng(0)
    feeds = {"a": drawn(rng, np.uint8, 4, 6), "b": drawn(rng, np.int8, 6, 3), "scale": np.float32(0.5)}
    ops = [op("DequantizeLinear", "a scale", "x"), op("DequantizeLinear", "b scale", "w")]
    ops += [op("Transpose", "x", "x"), op("Reshape", "x", "x old_shape", shape=[4, 6])] * 520
    ops.append(op("MatMul", "x w", "y"))
    np.testing.assert_equal(results(ops, feeds), results(ops, feeds, optimize=False))
