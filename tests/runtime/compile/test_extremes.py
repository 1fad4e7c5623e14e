"""A compiled net gives what the interpreter does on infinities, on NaN and on integers that overflow."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

import blobflow as bf
from blobflow.readers.transforms import fused_kernels
from blobflow.runtime.devices.cuda_source import cuda_source
from blobflow.runtime.ir.formula import Formula, Tracer
from blobflow.training.gradients import add_gradients
from support.differences import with_loss
from support.emulated import emulate
from support.nets import net, op

CHANNELS, SIZE = 32, 10  # enough for Winograd


pytestmark = pytest.mark.usefixtures("launches")


def assert_agree(source, turns, device="cpu", fetch=("y",)):
    """Runs the net after each turn's feeds. An infinity or a NaN must be the same one in the same place."""
    with bf.Workspace(device) as compiled, bf.Workspace(optimize=False) as plain:
        for turn, feeds in enumerate(turns):
            for name, value in feeds.items():
                compiled.feed(name, value)
                plain.feed(name, value)
            got = compiled.run(source, fetch=fetch)
            for name, want in plain.run(source, fetch=fetch).items():
                message = f"{name} in turn {turn} of {[operator.type for operator in source.op]}"
                if want.dtype.kind == "f":
                    largest = np.abs(want[np.isfinite(want)]).max(initial=1)
                    np.testing.assert_allclose(got[name], want, 1e-4, 1e-4 * largest, err_msg=message, strict=True)
                else:
                    np.testing.assert_array_equal(got[name], want, message, strict=True)


def tensors(rng):
    c = CHANNELS
    shapes = {"x": (2, c, SIZE, SIZE), "skip": (2, c, SIZE, SIZE), "w3": (c, c, 3, 3), "w1": (c, c, 1, 1)}
    shapes |= {"dw": (c, 1, 3, 3), "dw2": (2 * c, 1, 3, 3), "halve": (c, 2 * c, 1, 1), "fc": (c, c)}
    made = {name: rng.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    made |= {name: rng.standard_normal(c, np.float32) for name in ("bias", "scale", "shift")}
    return made | {"var": rng.uniform(0.5, 2, c).astype("f")}


def spoilt(array, rng, values):
    """A copy with these values in random places."""
    copy = array.copy()
    copy.flat[rng.integers(copy.size, size=len(values))] = values
    return copy


def per_channel(kind, operand):
    return [op(kind, f"y {operand}", "y", broadcast=1, axis=1)]


HEADS = [
    [op("Conv", "y w3 bias", "y", kernel=3, pad=1)],
    [op("Conv", "y w3", "y", kernel=3, pad=2, dilation=2)],
    [op("Conv", "y w1 bias", "y", kernel=1)],
    [op("Conv", "y dw bias", "y", kernel=3, pad=1, group=CHANNELS)],
    [op("Conv", "y dw2", "y", kernel=3, pad=1, group=CHANNELS), op("Conv", "y halve", "y", kernel=1)],
    [op("ConvTranspose", "y w3 bias", "y", kernel=3, pad=1)],
    [op("NCHW2NHWC", "y", "y"), op("FC", "y fc bias", "y", axis=3), op("Div", "y var", "y"), op("NHWC2NCHW", "y", "y")],
    [op("MaxPool", "y", "y", kernel=3, pad=1)],
    [op("AveragePool", "y", "y", kernel=3, pad=1)],
    [op("InstanceNorm", "y scale shift", "y")],
    [op("PRelu", "y scale", "y")],
]
TAILS = [
    [op("SpatialBN", "y scale shift bias var", "y", is_test=1, epsilon=0.0)],
    per_channel("Mul", "scale"),
    per_channel("Div", "var"),
    per_channel("Add", "shift"),
    per_channel("Sub", "shift"),
    [op("Scale", "y", "y", scale=-0.5)],
    [op("Sum", "y skip", "y")],
    [op("Relu", "y", "y")],
    [op("Clip", "y", "y", min=-1.0, max=6.0)],
    [op("Max", "y skip", "y")],
    [op("Min", "skip y", "y")],
]


@pytest.mark.parametrize("seed", range(30))
def test_random_nets(seed):
    rng = np.random.default_rng(seed)
    parts = [table[rng.integers(len(table))] for _ in range(1 + seed % 2) for table in (HEADS, TAILS, TAILS)]
    source = net(op("Copy", "x", "y"), *(operator for part in parts for operator in part))
    clean, turns = tensors(rng), []
    for name in sorted(clean.keys() & {name for operator in source.op for name in operator.input}):
        turns.append(clean | {name: spoilt(clean[name], rng, rng.choice([np.inf, -np.inf, np.nan, 0], 2))})
    assert_agree(source, [*turns, clean])


X = (2, 4, 5, 6)
DIFFERENTIATED = {
    "conv": (op("Conv", "x w b", "y", kernel=3, pad=1), {"x": X, "w": (3, 4, 3, 3), "b": 3}),
    "depthwise": (op("Conv", "x w b", "y", kernel=3, pad=1, group=4), {"x": X, "w": (4, 1, 3, 3), "b": 4}),
    "max pool": (op("MaxPool", "x", "y", kernel=3, pad=1, stride=2), {"x": X}),
    "average pool": (op("AveragePool", "x", "y", kernel=3, pad=1), {"x": X}),
    "fc": (op("FC", "x w b", "y"), {"x": (9, 7), "w": (5, 7), "b": 5}),
    "batch norm": (op("SpatialBN", "x w b m v", "y m2 v2 mean std", is_test=0), {"x": X} | dict.fromkeys("wbmv", 4)),
    "instance norm": (op("InstanceNorm", "x w b", "y"), {"x": X, "w": 4, "b": 4}),
    "layer norm": (op("LayerNorm", "x w b", "y mean std", elementwise_affine=1), {"x": (3, 20), "w": 20, "b": 20}),
    "lrn": (op("LRN", "x", "y scale", size=3, alpha=0.5, beta=0.75), {"x": X}),
    "prelu": (op("PRelu", "x w", "y"), {"x": X, "w": 4}),
    "softmax": (op("Softmax", "x", "y"), {"x": (3, 20)}),
}


@pytest.mark.parametrize("where", ["cpu", "gpu"])
@pytest.mark.parametrize(("forward", "shapes"), DIFFERENTIATED.values(), ids=list(DIFFERENTIATED))
def test_gradients(forward, shapes, where, monkeypatch):
    if where == "gpu":
        emulate(monkeypatch)
    rng = np.random.default_rng(0)
    clean = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    clean["dy"] = rng.standard_normal(bf.infer(net(forward), clean)["y"].shape, np.float32)
    source = with_loss([forward], {"y": "dy"})
    fetch = ["y", *add_gradients(source, "the_loss", [name for name in "xwb" if name in shapes]).values()]
    extremes = [np.inf], [-np.inf], [np.nan], [np.inf, -np.inf]
    turns = [clean | {name: spoilt(clean[name], rng, values)} for name in clean for values in extremes]
    assert_agree(source, turns, where, fetch)


@pytest.mark.parametrize("scale", [np.inf, -np.inf, np.nan, 3e38, 0.0, 1e-44])
@pytest.mark.parametrize("head", HEADS[:4], ids=["winograd", "dilated", "pointwise", "depthwise"])
def test_an_extreme_number_as_a_scale(head, scale):
    feeds = tensors(np.random.default_rng(0))
    feeds["x"][0, 0, 4, 4] = np.inf
    assert_agree(net(op("Copy", "x", "y"), *head, op("Scale", "y", "y", scale=scale)), [feeds])


def test_finite_values_never_fall_back(launches):
    feeds = tensors(np.random.default_rng(0))
    feeds["scale"][:2], feeds["w3"][1] = (0, 1e-30), 1e-30  # as in the dead channels of a trained net
    assert_agree(net(op("Copy", "x", "y"), *HEADS[0], *TAILS[0], *HEADS[5], *TAILS[2]), [feeds])
    assert launches.computed and not launches.declined


@pytest.mark.parametrize("runs", [1, 2, 6])
def test_a_gpu_graph_follows_parameters_that_stop_and_start_being_finite(monkeypatch, runs):
    emulate(monkeypatch)
    rng = np.random.default_rng(0)
    feeds = tensors(rng)
    zeroed = feeds["var"] * (np.arange(CHANNELS) != 3)
    layer = [*HEADS[3], *TAILS[4], *TAILS[2], *TAILS[6], *TAILS[8]]
    turns = [feeds]
    for var in [feeds["var"] + 1, feeds["var"] + 2] * 4 + [zeroed, feeds["var"]] * 2:
        turns += [{"var": var}, *[{"x": tensors(rng)["x"]}] * (runs - 1)]
    assert_agree(net(op("Copy", "x", "y"), *layer, *layer), turns, "gpu")


def edges(dtype):
    if np.dtype(dtype).kind == "f":
        values = [
            0.0,
            -0.0,
            0.9,
            -1.5,
            300,
            -129,
            7e4,
            2.0**31,
            -(2.0**31),
            3e9,
            2.0**63,
            -1e30,
            np.inf,
            -np.inf,
            np.nan,
        ]
        return np.array(values, dtype)
    limits = np.iinfo(dtype)
    root = 1 << limits.bits // 2
    return np.array([0, 1, 2, root, root - 1, limits.max // 2 + 1, limits.max - 1, limits.max, limits.min], dtype)


def overflowing(a, b):
    """Results that a compiler would simplify wrongly if it assumed that nothing overflows."""
    if a.dtype.kind == "f":
        return [a.astype(bool), a.astype(np.uint8), a.astype(np.int32), a.astype(np.int64) > 0, 1 / np.maximum(a, 0)]
    return [a + 1 < a, (abs(a) < 0) != (-a < 0), (a * a).astype(bool), (a * b - b).astype(np.float64)]


def as_cpp(formula, folder):
    """The CUDA source's kernel, optimised as plain C++."""
    prelude = (
        "#include <math.h>\n#define __global__\nstruct { int x; } gridDim{1}, blockDim{1}, blockIdx{0}, threadIdx{0};"
    )
    command = ["g++", "-O2", "-shared", "-fPIC", "-x", "c++", "-", "-o", folder / "fused.so"]
    subprocess.run(command, input=f"{prelude}\n{cuda_source(formula)}", text=True, check=True)

    def launch(x, operands, outputs):
        arguments = [x, x.size, x.shape[1], *(item for p in operands for item in (p, len(p))), *outputs]
        ctypes.CDLL(folder / "fused.so").fused(
            *(ctypes.c_int64(a if isinstance(a, int) else a.ctypes.data) for a in arguments)
        )

    return launch


@pytest.mark.parametrize(
    ("language", "dtype"),
    [*(("llvm", d) for d in ("int8", "int32", "int64", "float32")), *(("c", d) for d in ("uint16", "int32", "int64"))],
)
def test_a_fused_kernel_overflows_as_numpy_does(language, dtype, tmp_path):
    if language == "c" and not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    a, b = (np.tile(grid.ravel(), (1, 2)) for grid in np.meshgrid(edges(dtype), edges(dtype)))
    tracer = Tracer(a.dtype)
    terms = overflowing(tracer.input, tracer.operand(b, b.dtype))
    operands = [np.atleast_2d(operand) for operand in tracer.operands]
    formula = Formula(tuple(tracer.steps), tuple(p.size > 1 for p in operands), tuple(term.step for term in terms))
    with np.errstate(all="ignore"):
        expected = overflowing(a, b)
    outputs = [np.empty_like(want) for want in expected]
    if language == "c":
        as_cpp(formula, tmp_path)(a, operands, outputs)
    else:
        fused_kernels.apply(formula, a, False, operands, outputs)
    for number, (got, want) in enumerate(zip(outputs, expected, strict=True)):
        np.testing.assert_array_equal(got, want, f"result {number}", strict=True)


CHAINS = {
    "int64": [op("Sqr", "x", "y"), op("Cast", "y", "y", to="bool")],
    "int32": [op("Add", "x x", "y"), op("Abs", "y", "y"), op("LT", "y x", "y")],
    "float32": [op("Cast", "x", "y", to="int32"), op("Negative", "y", "y"), op("Cast", "y", "y", to="double")],
}


@pytest.mark.parametrize("dtype", CHAINS)
def test_a_chain_overflows_in_the_same_way_once_it_is_fused(dtype):
    assert_agree(net(*CHAINS[dtype]), [{"x": np.resize(edges(dtype), 40_000)}] * 4)


@pytest.mark.parametrize("dtype", CHAINS)
def test_a_chain_overflows_in_the_same_way_in_a_readers_workers(dtype, tmp_path):
    x = np.resize(edges(dtype), (64, 4096))
    bf.write_db({"x": x}, tmp_path / "db.minidb")
    reading = (
        op("CreateDB", "", "db", db="db.minidb"),
        op("CreateReader", "db", "r", batch_size=8),
        op("Read", "r", "x"),
    )
    source = net(*reading, *CHAINS[dtype])
    with bf.Workspace(root=tmp_path) as compiled, bf.Workspace(root=tmp_path, optimize=False) as plain:
        for _ in range(8):
            np.testing.assert_array_equal(*(ws.run(source, fetch=["y"])["y"] for ws in (compiled, plain)), strict=True)
