"""A GPU's kernels for several operators at once, against the interpreter."""

import numpy as np
import pytest

import blobflow as bf
from blobflow.operators.kernels.gpu.per_operator import linear_kernels
from blobflow.runtime.devices import get_device
from blobflow.runtime.devices.cuda_source import cuda_source
from blobflow.runtime.devices.storage import Storage
from blobflow.runtime.execute.lowering import KernelStep
from support.emulated import EmulatedCublas, EmulatedGpu, emulate, emulate_attention
from support.layers import LAYER_NORM, encoder, spelled_norm
from support.nets import net, op

TOLERANCES = {"float32": 1e-5, "fp16": 3e-3, "bf16": 8 * 3e-3}  # of the largest element


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def kernels(request, monkeypatch):
    """The kernels that are lowered to steps, each with the number of operators that it computes."""
    if request.param == "emulated":
        emulate(monkeypatch, EmulatedCublas())
        emulate_attention(monkeypatch)
    found, init = {}, KernelStep.__init__

    def noting(step, graph, block, call):
        found[call.kernel] = 1 + len(call.merged)
        init(step, graph, block, call)

    monkeypatch.setattr(KernelStep, "__init__", noting)
    return found


def named(kernels):
    return {(type(kernel).__name__, count) for kernel, count in kernels.items()}


def compare(ops, shapes, precision="float32", fetch=("y",)):
    """Checks the plain, hot, captured and replayed runs, which must all give the same bits."""
    rng, source, results = np.random.default_rng(0), net(*ops), []
    feeds = {name: rng.standard_normal(x, np.float32) if isinstance(x, tuple) else x for name, x in shapes.items()}
    with bf.Workspace("gpu", precision=precision) as ours, bf.Workspace(optimize=False) as plain:
        for ws in (plain, *[ours] * 4):
            for name, value in feeds.items():
                ws.feed(name, value)
            results.append(ws.run(source, fetch=list(fetch)))
    for name, want in results[0].items():
        tolerance = TOLERANCES[precision] * np.abs(want[np.isfinite(want)]).max()
        np.testing.assert_allclose(results[1][name], want, rtol=0, atol=tolerance, strict=True)
        for later in results[2:]:
            np.testing.assert_array_equal(later[name], results[1][name])


def compiles(source):
    core = pytest.importorskip("cuda.core")
    return b".text." in core.Program(source, "c++", core.ProgramOptions(arch="sm_90")).compile("cubin").code


def test_inexact_functions_are_fused_from_the_first_run(device, monkeypatch):
    if device == "cpu":
        pytest.skip("tests/runtime/native has the CPU's fusion")
    gpu, formulas = get_device("gpu:0"), []
    monkeypatch.setattr(gpu, "fuse", lambda formula, fuse=gpu.fuse: formulas.append(formula) or fuse(formula))
    ops = [op("Sigmoid", "x", "s"), op("Mul", "s x", "swish"), op("Tanh", "swish", "t"), op("Elu", "t", "e")]
    ops += [op("Softplus", "e", "p"), op("Log", "p", "y")]
    x = np.array([0, -0.0, 1.5, -2.5, 100, -100, np.inf, -np.inf, np.nan], np.float32)
    compare(ops, {"x": x}, fetch=["s", "swish", "e", "y"])
    cold, hot = formulas
    assert cold == hot and {step.name for step in cold.steps} >= {"exp", "expm1", "log", "log1p", "tanh"}
    assert compiles(cuda_source(cold))


EXTREMES = np.array([[1, 2, 4], [np.inf, 0, 1], [-np.inf, 0, 1], [np.nan, 0, 1], [-np.inf] * 3], np.float32)
SWAP = {"axes": [0, 3, 2, 1]}
ROWS = {
    "layer norm": ([op("LayerNorm", "x", "y")], {"x": (3, 5, 700)}),
    "layer norm of one row": ([op("LayerNorm", "x", "y")], {"x": (1, 9)}),
    "layer norm of extremes": ([op("LayerNorm", "x", "y")], {"x": EXTREMES}),
    "residual and layer norm": (
        [op("Add", "x skip", "sum"), LAYER_NORM],
        {"x": (2, 3, 8), "skip": (3, 8), "scale": (8,), "bias": (8,)},
    ),
    "spelled out": (spelled_norm([-1]), {"x": (2, 3, 40), "scale": (40,)}),
    "over channels": (spelled_norm([1]), {"x": (2, 6, 5, 7), "scale": (6, 1, 1)}),
    "softmax along an inner axis": (
        [op("Transpose", "x", "t", **SWAP), op("Softmax", "t", "s", axis=-1), op("Transpose", "s", "y", **SWAP)],
        {"x": (2, 6, 5, 7)},
    ),
    "masked softmax": (
        [op("Scale", "x", "s", scale=0.3), op("Add", "s mask", "m"), op("Softmax", "m", "y", axis=-1)],
        {"x": (2, 3, 5, 7), "mask": (2, 1, 1, 7)},
    ),
    "softmax of extremes": ([op("Scale", "x", "s", scale=3e30), op("Softmax", "s", "y")], {"x": EXTREMES}),
    "below the peak": ([op("ReduceMax", "x", "peak", axes=[0]), op("Sub", "x peak", "y")], {"x": (4, 5)}),
}


@pytest.mark.parametrize("case", ROWS)
def test_a_normalisation_is_one_kernel(kernels, case):
    ops, shapes = ROWS[case]
    compare(ops, shapes)
    assert named(kernels) == {("RowKernel", len(ops))}
    assert compiles(next(iter(kernels)).program.source([Storage.BFLOAT16] * len(shapes)))


def test_a_value_that_is_fetched_ends_the_subgraph(kernels):
    compare(*ROWS["residual and layer norm"], fetch=["sum", "y"])
    assert ("RowKernel", 1) in named(kernels)
    compare(*ROWS["residual and layer norm"], fetch=["mean", "y"])


def test_layers_share_a_kernel_only_if_they_compute_the_same(kernels):
    ops = [op("LayerNorm", "x", "a"), op("LayerNorm", "z", "b"), op("LayerNorm", "z", "c", epsilon=1.0)]
    compare(ops, {"x": (3, 8), "z": (3, 8)}, fetch="abc")
    assert len(kernels) == 2 * 2  # cold, and again hot


def test_a_reduction_that_is_read_across_the_rows_is_not_fused(kernels):
    compare([op("ReduceSum", "x", "sums", axes=[1], keepdims=0), op("Sub", "x sums", "y")], {"x": (4, 4)})
    assert "RowKernel" not in dict(named(kernels))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(("batch", "masked"), [(2, True), (1, False)])
def test_attention_takes_in_its_transposes_scale_and_mask(kernels, precision, batch, masked):
    compare(*encoder(batch, masked=masked), precision)
    assert named(kernels) == {("_Linear", 2), ("_Attention", 13 + masked), ("RowKernel", 2)}


def test_attention_with_a_scale_after_the_product_and_a_spelled_softmax(kernels):
    ops = [op("Transpose", "k", "kt", axes=[0, 2, 1]), op("BatchMatMul", "q kt", "s")]
    ops += [op("ConstantFill", "", "root", shape=[1], value=4.0), op("Div", "s root", "d"), op("Add", "bias d", "m")]
    ops.insert(0, op("Negative", "mask", "bias"))
    ops += [op("ReduceMax", "m", "peak", axes=[2]), op("Sub", "m peak", "low"), op("Exp", "low", "e")]
    ops += [op("ReduceSum", "e", "total", axes=[2]), op("Div", "e total", "p"), op("BatchMatMul", "p v", "y")]
    compare(ops, {"q": (3, 8, 16), "k": (3, 24, 16), "v": (3, 24, 16), "mask": (8, 24)}, "fp16")
    assert named(kernels) == {("_Attention", 10), ("FusedElementwise", 1)}


@pytest.mark.parametrize(
    ("precision", "options"), [("float32", {}), ("fp16", {"features": 6}), ("fp16", {"softmax_axis": 2})]
)
def test_what_cudnn_cannot_take_runs_as_separate_kernels(kernels, precision, options):
    compare(*encoder(**options), precision)
    assert "_Attention" not in dict(named(kernels)) and "_Gemm" in dict(named(kernels))


def test_a_batch_that_exceeds_cudnns_grid_runs_as_separate_kernels(kernels):
    ops = [op("BatchMatMul", "q q", "s", trans_b=1), op("Softmax", "s", "p", axis=2), op("BatchMatMul", "p q", "y")]
    compare(ops, {"q": (1 << 16, 2, 8)}, "fp16")
    assert "_Attention" not in dict(named(kernels))
    compare(ops, {"q": (3, 2, 8)}, "fp16")
    assert "_Attention" in dict(named(kernels))


def test_a_new_shape_needs_no_new_source_and_prepares_no_weights(monkeypatch):
    emulate(monkeypatch, EmulatedCublas())
    sources, prepared, compile_, prepare = set(), [], EmulatedGpu.cuda_kernel, linear_kernels._Linear.prepare
    monkeypatch.setattr(EmulatedGpu, "cuda_kernel", lambda *given: sources.add(given[1]) or compile_(*given))
    monkeypatch.setattr(linear_kernels._Linear, "prepare", lambda *given: prepared.append(1) or prepare(*given))
    source, counts = net(*encoder()[0]), []
    with bf.Workspace("gpu", precision="fp16") as ws:
        for length in (16, 24, 7):
            for name, x in encoder(length=length)[1].items():
                if not counts or name in ("x", "mask"):
                    ws.feed(name, np.ones(x, np.float32) if isinstance(x, tuple) else x)
            assert ws.run(source, fetch=["y"])["y"].shape == (2, length, 16)
            counts.append((len(sources), len(prepared)))
    assert counts == [(len(sources), 3)] * 3
