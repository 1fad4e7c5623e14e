"""Random nets against the interpreter, and what is fused into one kernel."""

import os

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime.native.scheduling import bands
from support.native import assert_close, normal, results, run_in, use_threads
from support.nets import net, op

CHANNELS = 20
WEIGHTS = normal(k1=(CHANNELS, CHANNELS, 1, 1), k3=(CHANNELS, CHANNELS, 3, 3), dw=(CHANNELS, 1, 3, 3), c=CHANNELS)
WEIGHTS |= normal(1, m=(CHANNELS, CHANNELS), half=(CHANNELS, 2 * CHANNELS, 1, 1), up=(CHANNELS, CHANNELS, 2, 2))
WEIGHTS |= normal(2, fours=(CHANNELS, 4, 3, 3), few=(3, CHANNELS, 3, 3), back=(CHANNELS, 3, 3, 3))
WEIGHTS = {name: value / 8 for name, value in WEIGHTS.items()} | {"ids": np.int32(np.arange(CHANNELS) * 7 % 11)}


def random_part(rng, x, other, y):
    """Each keeps the shape, (N, C, H, W), so any may follow any."""
    axes = sorted(rng.choice(4, rng.integers(1, 4), replace=False).tolist())
    order = rng.permutation(4).tolist()
    back = np.argsort(order).tolist()
    unary = str(rng.choice(["Relu", "Tanh", "Sigmoid", "Gelu", "Abs", "Softplus", "Elu", "HardSwish", "Copy"]))
    parts = [
        [op(unary, x, y)],
        [op(str(rng.choice(["Add", "Sub", "Mul", "Max"])), f"{x} {other}", y)],
        [op("GT", f"{x} {other}", "mask"), op("Where", f"mask {x} {other}", y)],
        [op("Mul", f"{x} c", y, broadcast=1, axis=1)],
        [
            op(str(rng.choice(["ReduceMean", "ReduceMax"])), x, "t", axes=axes),
            op(unary, "t", "t"),
            op("Sub", f"{other} t", y),
        ],
        [op("Transpose", x, "t", axes=order), op(unary, "t", "t"), op("Transpose", "t", y, axes=back)],
        [
            op("Transpose", x, "t", axes=order),
            op("Softmax", "t", "t", axis=axes[0]),
            op("Transpose", "t", y, axes=back),
        ],
        [op("Transpose", x, "t", axes=order), op("ResizeLike", f"t {other}", y)],
        [op("Flatten", x, "t", axis=axes[0]), op(unary, "t", "t"), op("ResizeLike", f"t {other}", y)],
        [op("LayerNorm", x, y, axis=axes[0], epsilon=0.1)],
        [op("InstanceNorm", f"{x} c c", y, epsilon=0.1)],
        [op("Conv", f"{x} k1 c", y, kernel=1)],
        [op("Conv", f"{x} k3", y, kernel=3, pad=1)],
        [op("Conv", f"{x} dw c", y, kernel=3, pad=1, group=CHANNELS)],
        [op("Conv", f"{x} fours", y, kernel=3, pad=1, group=CHANNELS // 4)],
        [op("Conv", f"{x} few", "t", kernel=3, pad=1), op("Conv", "t back c", y, kernel=3, pad=1)],
        [op("ConvTranspose", f"{x} up", "t", kernel=2, stride=2), op("MaxPool", "t", y, kernel=2, stride=2)],
        [op("AveragePool", x, y, kernel=3, pad=1)],
        [op("NCHW2NHWC", x, "t"), op("FC", "t m c", "t", axis=3), op("NHWC2NCHW", "t", y)],
        [op("BatchMatMul", f"{x} {other}", "t", trans_b=1), op("Tanh", "t", "t"), op("BatchMatMul", f"t {x}", y)],
        [op("Concat", f"{x} {other}", "t"), op("Conv", "t half", y, kernel=1)],
        [op("Concat", f"{x} {other}", "t"), op("ChannelShuffle", "t", "t", group=2), op("Split", "t", f"rest {y}")],
        [op("Concat", f"{x} {other}", "t", axis=axes[0]), op("Split", "t", f"{y} rest", axis=axes[0])],
        [op("Gather", f"{x} ids", y, axis=1)],
        [op("PadImage", x, "t", pad=1, mode="edge"), op("Slice", "t", y, starts=[0, 0, 2, 0], ends=[-1, -1, -1, -3])],
    ]
    return parts[rng.integers(len(parts))]


@pytest.mark.parametrize("seed", range(int(os.environ.get("BLOBFLOW_RANDOM_NETS", 16))))
def test_random_nets_on_changing_shapes(seed, launches, monkeypatch):
    rng = np.random.default_rng(seed)
    use_threads(monkeypatch, 2)
    ops = [op("Copy", f"in_{name}", name) for name in "abd"]
    for _ in range(rng.integers(2, 9)):
        ops += random_part(rng, *rng.choice(list("abd"), 3).tolist())
    source, fetch = net(*ops), [["a", "b", "d"], None][seed % 4 == 0]
    with bf.Workspace() as compiled, bf.Workspace(optimize=False) as plain:
        for turn, (batch, height, width) in enumerate(
            [(2, 5, 9), (4, 5, 18), (0, 5, 9), (6, 5, 21), (1, 1, 3), (4, 5, 19)]
        ):
            feeds = WEIGHTS | normal(turn, **dict.fromkeys(["in_a", "in_b", "in_d"], (batch, CHANNELS, height, width)))
            if turn == 5:
                feeds["in_a"].flat[rng.integers(500, size=3)] = np.inf, -np.inf, np.nan
            try:
                run_in(plain, source, feeds, None)
            except bf.ShapeError:  # some operators refuse an empty batch
                continue
            run_in(compiled, source, feeds, fetch)
            assert_close(*({name: ws.fetch(name) for name in "abd"} for ws in (compiled, plain)), 1e-4)
    assert launches.computed and not launches.declined


def written_out_layer_norm(x):
    return [
        op("ReduceMean", x, "mean", axes=[2]),
        op("Sub", f"{x} mean", "centred"),
        op("Sqr", "centred", "squares"),
        op("ReduceMean", "squares", "variance", axes=[2]),
        op("Sqrt", "variance", "std"),
        op("Div", "centred std", "y"),
    ]


FUSED = {
    "epilogue": [
        op("Conv", "images k1", "y", kernel=1),
        op("SpatialBN", "y c c c v", "y", is_test=1),
        op("Gelu", "y", "y"),
    ],
    "swish": [op("FC", "rows m c", "y", axis=2), op("Sigmoid", "y", "gate"), op("Mul", "y gate", "y")],
    "layer norm": [op("Add", "rows rows", "sum"), *written_out_layer_norm("sum")],
    "softmax": [op("Exp", "rows", "e"), op("ReduceSum", "e", "sum", axes=[2]), op("Div", "e sum", "y")],
    "transposes": [
        op("Transpose", "half", "y", axes=[1, 2, 3, 0]),
        op("FC", "y m c", "y"),
        op("Tanh", "y", "y"),
    ],
}


@pytest.mark.parametrize("ops", FUSED.values(), ids=list(FUSED))
def test_one_kernel_computes_them_all(ops, launches):
    feeds = WEIGHTS | normal(images=(2, CHANNELS, 1, 1), rows=(3, 5, CHANNELS)) | {"v": np.ones(CHANNELS, np.float32)}
    assert_close(results(ops, feeds), results(ops, feeds, optimize=False))
    assert len(launches.kernels) == 1


def test_attention_runs_head_by_head_and_never_holds_all_its_scores(launches, monkeypatch):
    use_threads(monkeypatch, 2)
    ops = [op("BatchMatMul", "q k", "s", trans_b=1), op("Add", "s mask", "s"), op("Softmax", "s", "s", axis=3)]
    ops.append(op("BatchMatMul", "s v", "y"))
    feeds = normal(**dict.fromkeys("qkv", (1, 16, 200, 16)), mask=(200, 200))
    feeds["mask"][np.triu_indices(200, 1)] = -np.inf
    with bf.Workspace() as ws:
        got = run_in(ws, net(*ops), feeds, ["y"])
        (arena,) = ws.executor(net(*ops), ["y"])._memory.arenas
    assert launches.kernels == ["BatchMatMul+Add+Softmax+BatchMatMul"] and arena.nbytes < 16 * 200 * 200 * 4 / 2
    np.testing.assert_equal(got, results(ops, feeds, without=["tiling"]))
    assert_close(got, results(ops, feeds, optimize=False))


def test_attention_on_a_batch_runs_one_head_of_one_sample_at_a_time(launches, monkeypatch):
    use_threads(monkeypatch, 2)
    ops = [op("Transpose", name, name + "t", axes=[0, 2, 1, 3]) for name in "qkv"]
    ops += [op("BatchMatMul", "qt kt", "s", trans_b=1), op("Add", "s mask", "s"), op("Softmax", "s", "s", axis=3)]
    ops += [op("BatchMatMul", "s vt", "y"), op("Transpose", "y", "y", axes=[0, 2, 1, 3])]
    with bf.Workspace() as ws:
        for batch, length in [(3, 200), (5, 180), (2, 150), (7, 9)]:
            feeds = normal(**dict.fromkeys("qkv", (batch, length, 16, 8)), mask=(batch, 1, 1, length))
            got = run_in(ws, net(*ops), feeds, ["y"])
            (arena,) = ws.executor(net(*ops), ["y"])._memory.arenas
            assert arena.nbytes < 16 * 200 * 200 * 4
            np.testing.assert_equal(got, results(ops, feeds, without=["tiling"]))
            assert_close(got, results(ops, feeds, optimize=False))


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bf16", 2**-7)])
@pytest.mark.parametrize("drops_nan", [False, True])
@pytest.mark.parametrize("length", [20, 67, 300])
def test_attention_agrees_on_masked_rows_and_large_scores(precision, tolerance, drops_nan, length, launches):
    ops = [op("Softmax", "s", "p", axis=2)]
    ops += [op("NE", "p p", "lost"), op("Where", "lost zero p", "p")] * drops_nan + [op("BatchMatMul", "p v", "y")]
    feeds = normal(s=(2, 9, length), v=(2, length, 24))
    feeds["s"][0, 0], feeds["s"][0, 1, 3:], feeds["s"][0, 2, 1], feeds["s"][0, 3, 2] = -np.inf, -np.inf, np.nan, np.inf
    feeds["s"][1] *= 300
    ops.insert(0, op("ConstantFill", "", "zero", shape=[2, 9, length], value=0.0))
    assert_close(results(ops, feeds, precision=precision), results(ops, feeds, optimize=False), tolerance)
    assert "BatchMatMul" in launches.computed


def test_attention_at_bf16_gives_the_same_bits_once_its_length_has_varied():
    ops = [op("BatchMatMul", "q k", "s", trans_b=1), op("Softmax", "s", "s", axis=2), op("BatchMatMul", "s v", "y")]
    with bf.Workspace(precision="bf16") as ws:
        for length in (70, 75, 80, 91, 66):
            feeds = normal(**dict.fromkeys("qkv", (2, length, 32)))
            np.testing.assert_equal(run_in(ws, net(*ops), feeds, ["y"]), results(ops, feeds, precision="bf16"))
        assert len(ws.executor(net(*ops), ["y"])._first.families) == 1


def test_a_projection_between_the_products_of_attention_moves_ahead(launches, monkeypatch):
    use_threads(monkeypatch, 2)
    ops = [
        op("FC", "x w b", "v"),
        op("Reshape", "v", "v old", shape=[64, 4, 16]),
        op("Transpose", "v", "v", axes=[1, 0, 2]),
    ]
    ops += [op("BatchMatMul", "q k", "s", trans_b=1), op("Softmax", "s", "s", axis=2), op("BatchMatMul", "s v", "y")]
    feeds = normal(x=(64, 50), w=(64, 50), b=64, q=(4, 64, 16), k=(4, 64, 16))
    assert_close(results(ops, feeds), results(ops, feeds, optimize=False))
    assert "BatchMatMul+Softmax+BatchMatMul" in launches.kernels[-1]


@pytest.mark.parametrize(("dilation", "stride", "pad"), [(12, 1, 12), (7, 1, 7), (11, 2, 11), (9, 1, 14), (20, 1, 30)])
def test_a_wide_dilation_is_computed_in_bands_without_its_padding(dilation, stride, pad, launches):
    ops = [op("Conv", "x w b", "y", kernel=3, dilation=dilation, stride=stride, pad=pad)]
    feeds = normal(x=(3, 8, 16, 19), w=(20, 8, 3, 3), b=20)
    assert_close(results(ops, feeds), results(ops, feeds, optimize=False))
    assert "Conv" in launches.computed


def test_results_share_no_memory_with_feeds_or_each_other(launches):
    built = bf.Net()
    x = built.input("x", (2, 3))
    outputs = [built.Transpose(built.Transpose(x)), built.Tanh(x), built.Tanh(x), built.Flatten(x, axis=0)]
    model, fed = bf.extract_model(built, bf.Workspace(), "x", outputs), normal(x=(2, 3))
    for _ in range(3):
        arrays = [fed["x"], *model.run(fed).values()]
        assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (5, 1), (2, 3)])
@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_bands_change_no_bit(kernel, stride, precision, launches, monkeypatch):
    use_threads(monkeypatch, 2)
    monkeypatch.setattr(bands, "CACHED_BYTES", 1 << 15)
    ops = [
        op("Conv", "x wide", "y", kernel=1),
        op("Relu", "y", "y"),
        op("Conv", "y dw", "y", kernel=kernel, stride=stride, pad=kernel // 2, group=40),
        op("Conv", "y narrow", "y", kernel=1),
    ]
    weights = normal(wide=(40, 3, 1, 1), dw=(40, 1, kernel, kernel), narrow=(9, 40, 1, 1))
    with bf.Workspace(precision=precision) as ws:
        for size in [(37, 21), (41, 23), (58, 22), (33, 19)]:
            feeds = weights | normal(x=(1, 3, *size))
            got = run_in(ws, net(*ops), feeds, ["y"])
            assert "Conv+Relu+Conv+Conv" in launches.kernels
            np.testing.assert_equal(got, results(ops, feeds, precision=precision, without=["tiling"]))


def test_each_thread_takes_its_rows_through_a_small_net(launches, monkeypatch):
    use_threads(monkeypatch, 2)
    ops = [op("FC", "x m c", "y"), op("LayerNorm", "y", "y"), op("FC", "y m c", "y")]
    feeds = WEIGHTS | normal(x=(18, CHANNELS))
    got = results(ops, feeds)
    assert launches.kernels == ["FC+LayerNorm+FC"]
    np.testing.assert_equal(got, results(ops, feeds, without=["tiling"]))
