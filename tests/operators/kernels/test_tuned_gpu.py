"""Each tuned GPU kernel against the plain one: on a real GPU, and as plain C++ where it needs no library."""

import numpy as np
import pytest

import blobflow as bf
from blobflow.operators.kernels import gpu as tuned_gpu
from blobflow.operators.kernels.gpu import cudnn_plans, launching
from blobflow.operators.kernels.gpu.per_operator import linear_kernels
from blobflow.runtime.devices.storage import Storage, conversion_source, converted
from blobflow.runtime.execute.lowering import KernelStep
from support.emulated import EmulatedCublas, EmulatedGpu, emulate
from support.nets import net, op

# Of the largest element. TF32 and half both round to 11 bits, here a few times over. bfloat16 rounds to 8.
TOLERANCES = {"float32": 1e-5, "tf32": 3e-3, "fp16": 3e-3, "bf16": 8 * 3e-3}
RUNS = 4  # plain, tuned, captured and replayed


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    if request.param == "emulated":
        emulate(monkeypatch, EmulatedCublas())
    return request.param


@pytest.fixture
def tuned(monkeypatch):
    """The outputs of the operators that tuned kernels of this package have computed."""
    names, init = set(), KernelStep.__init__

    def noting(step, graph, block, call, *more):
        if type(call.kernel).__module__.startswith(tuned_gpu.__name__):
            names.update(graph.names[node.outputs[0]] for node in (call.node, *call.merged))
        init(step, graph, block, call, *more)

    monkeypatch.setattr(KernelStep, "__init__", noting)
    return names


def compare(ops, shapes, precision):
    """`shapes` holds arrays, or shapes for random ones. Those whose names start with "x" change at each run."""
    rng, source, fetch = np.random.default_rng(0), net(*ops), list(ops[-1].output)
    with bf.Workspace("gpu", precision=precision) as ours, bf.Workspace(optimize=False) as plain:
        for turn in range(RUNS):
            for name, shape in shapes.items():
                if not turn or name.startswith("x"):
                    value = rng.standard_normal(shape, np.float32) if isinstance(shape, tuple) else shape
                    if value.ndim > 1 and not name.startswith("x"):  # as in a trained net, sums stay near 1
                        value = value / value[0].size ** 0.5
                    ours.feed(name, value)
                    plain.feed(name, value)
            got = ours.run(source, fetch=fetch)
            for name, want in plain.run(source, fetch=fetch).items():
                tolerance = TOLERANCES[precision] * np.abs(want[np.isfinite(want)]).max()
                np.testing.assert_allclose(got[name], want, rtol=0, atol=tolerance, strict=True)


def after_depthwise(operator, channels, *sizes, **shapes):
    """Its input "d" arrives in the form that a convolution gives at each precision."""
    first = op("Conv", "x dw", "d", kernels=[1] * len(sizes), group=channels)
    return [first, operator], {"x": (2, channels, *sizes), "dw": (channels, 1, *[1] * len(sizes)), **shapes}


def with_epilogue(operator, y, axis=1, last=None, **shapes):
    ops = [
        operator,
        op("Mul", "c scale", "scaled", broadcast=1, axis=axis),
        op("Add", "scaled shift", "shifted", broadcast=1, axis=axis),
        op("Sum", "shifted x_skip", "sum"),
        last or op("Relu", "sum", "y"),
    ]
    return ops, {"scale": (y[axis],), "shift": (y[axis],), "x_skip": y, **shapes}


def alone(operator, **shapes):
    return [operator], shapes


CLIP = op("Clip", "sum", "y", min=-2.0, max=4.0)
LENGTHS, INDICES = np.array([2, 0, 3, 1], np.int32), np.array([4, 0, 8, 8, 1, 2])
DEPTHWISE = op("Conv", "x w b", "c", kernel=3, pad=1, group=16)
OWN = {
    "depthwise": with_epilogue(DEPTHWISE, (2, 16, 7, 6), x=(2, 16, 7, 6), w=(16, 1, 3, 3), b=(16,)),
    "depthwise clipped": with_epilogue(DEPTHWISE, (2, 16, 7, 6), last=CLIP, x=(2, 16, 7, 6), w=(16, 1, 3, 3), b=(16,)),
    "depthwise uneven": alone(
        op("Conv", "x w", "y", kernels=[2, 3], strides=[2, 1], dilations=[1, 2], pads=[0, 1, 1, 2], group=5),
        x=(2, 5, 9, 8),
        w=(5, 1, 2, 3),
    ),
    "depthwise NHWC": alone(op("Conv", "x w", "y", kernel=3, group=8, order="NHWC"), x=(2, 5, 6, 8), w=(8, 3, 3, 1)),
    "depthwise 1-D": alone(op("Conv", "x w", "y", kernels=[3], pads=[1, 1], group=8), x=(2, 8, 11), w=(8, 1, 3)),
    "max pool": after_depthwise(op("MaxPool", "d", "y", kernel=3, stride=2, pad=1), 16, 9, 8),
    "max pool as Caffe": after_depthwise(op("MaxPool", "d", "y", kernel=3, stride=2, legacy_pad=3), 3, 8, 8),
    "max pool NHWC": alone(op("MaxPool", "x", "y", kernel=2, order="NHWC"), x=(2, 5, 6, 8)),
    "average pool": after_depthwise(op("AveragePool", "d", "y", kernel=3, pad=1), 8, 5, 6),
    "average with padding": after_depthwise(op("AveragePool", "d", "y", kernel=3, pad=1, count_include_pad=1), 3, 5, 6),
    "average pool 1-D": after_depthwise(op("AveragePool", "d", "y", kernels=[4], strides=[3]), 8, 17),
    "global average": after_depthwise(op("AveragePool", "d", "y", global_pooling=1), 1100, 7, 7),
    "global max": after_depthwise(op("MaxPool", "d", "y", global_pooling=1), 11, 70, 71),
    "global max 3-D": alone(op("MaxPool", "x", "y", global_pooling=1), x=(2, 3, 4, 5, 6)),
    "LRN": after_depthwise(op("LRN", "d", "y", size=5, alpha=0.3, beta=0.75, bias=2.0), 12, 5, 4),
    "LRN with its scale": after_depthwise(op("LRN", "d", "y s", size=4, alpha=0.3, beta=0.5), 7, 5, 4),
    "LRN NHWC": alone(op("LRN", "x", "y", size=9, alpha=0.3, beta=0.75, order="NHWC"), x=(2, 5, 4, 3)),
    "instance norm": after_depthwise(op("InstanceNorm", "d s b", "y"), 11, 30, 31, s=(11,), b=(11,)),
    "instance norm NHWC": alone(op("InstanceNorm", "x s b", "y", order="NHWC"), x=(2, 5, 4, 3), s=(3,), b=(3,)),
    "softmax": alone(op("Softmax", "x", "y"), x=(3, 5001)),
    "softmax of short rows": alone(op("Softmax", "x", "y", axis=-1), x=(3, 50, 2)),
    "softmax of images": after_depthwise(op("Softmax", "d", "y"), 8, 3, 3),
    "concat of channels": after_depthwise(op("Concat", "d d", "y"), 8, 3, 5),
    "concat of mixed forms": after_depthwise(op("Concat", "d x2 d", "y"), 8, 3, 5, x2=(2, 3, 3, 5)),
    "concat of rows": after_depthwise(op("Concat", "d x2", "y", axis=2), 8, 3, 5, x2=(2, 8, 1, 5)),
    "stack": after_depthwise(op("Concat", "d x", "y", axis=1, add_axis=1), 8, 3, 5),
    **{
        f"{method} of segments": alone(op(f"Lengths{method}", "x lengths", "y"), x=(6, 3, 2), lengths=LENGTHS)
        for method in ("Sum", "Mean", "Max")
    },
    "sparse mean": alone(op("SparseLengthsMean", "x i lengths", "y"), x=(9, 5), i=INDICES, lengths=LENGTHS),
    "sparse weighted sum": alone(
        op("SparseLengthsWeightedSum", "t x i lengths", "y"), t=(9, 5), x=(6,), i=INDICES, lengths=LENGTHS
    ),
}

CONV = op("Conv", "x w b", "c", kernel=3, pad=1)
BY_CUDNN = {
    "conv": with_epilogue(CONV, (2, 32, 9, 8), x=(2, 16, 9, 8), w=(32, 16, 3, 3), b=(32,)),
    **{
        f"conv clipped to {bounds}": with_epilogue(
            CONV, (2, 32, 9, 8), last=op("Clip", "sum", "y", **bounds), x=(2, 16, 9, 8), w=(32, 16, 3, 3), b=(32,)
        )
        for bounds in ({"min": -2.0, "max": 4.0}, {"min": 0.0, "max": 4.0}, {"min": 1.0}, {"max": 4.0})
    },
    "conv of odd channels": with_epilogue(CONV, (2, 7, 9, 8), x=(2, 5, 9, 8), w=(7, 5, 3, 3), b=(7,)),
    "conv of pictures": alone(op("Conv", "x w", "y", kernel=7, stride=2, pad=3), x=(2, 3, 32, 32), w=(16, 3, 7, 7)),
    "conv after another": after_depthwise(op("Conv", "d w", "y", kernel=1), 6, 5, 5, w=(8, 6, 1, 1)),
    "conv NHWC": alone(op("Conv", "x w", "y", kernel=3, order="NHWC"), x=(2, 8, 9, 3), w=(8, 3, 3, 3)),
    "conv in groups": alone(op("Conv", "x w", "y", kernel=3, group=2, dilation=2), x=(2, 16, 9, 8), w=(32, 8, 3, 3)),
    "conv padded at the end": alone(
        op("Conv", "x w", "y", kernel=3, stride=2, legacy_pad=2), x=(2, 8, 8, 8), w=(8, 8, 3, 3)
    ),
    "conv 1-D": alone(op("Conv", "x w", "y", kernels=[3]), x=(2, 8, 12), w=(8, 8, 3)),
    "conv 3-D": alone(op("Conv", "x w", "y", kernels=[3, 2, 3]), x=(2, 8, 5, 6, 7), w=(8, 8, 3, 2, 3)),
    "conv with changing weights": alone(op("Conv", "x xw xb", "y", kernel=1), x=(2, 8, 5, 5), xw=(8, 8, 1, 1), xb=(8,)),
    "transposed conv": with_epilogue(
        op("ConvTranspose", "x w b", "c", kernel=3, stride=2, pad=1, adj=1),
        (2, 8, 10, 12),
        x=(2, 16, 5, 6),
        w=(16, 8, 3, 3),
        b=(8,),
    ),
}
BY_CUBLAS = {
    "FC": with_epilogue(op("FC", "x w b", "c"), (5, 24), x=(5, 4, 10), w=(24, 40), b=(24,)),
    "FC of sequences": with_epilogue(
        op("FC", "x w b", "c", axis=2), (2, 3, 7), axis=2, last=CLIP, x=(2, 3, 9), w=(7, 9), b=(7,)
    ),
    "FC of images": after_depthwise(op("FC", "d w b", "y"), 8, 3, 3, w=(5, 72), b=(5,)),
    "linear layer": with_epilogue(op("BatchMatMul", "x w", "c", broadcast=1), (2, 3, 8), axis=2, x=(2, 3, 9), w=(9, 8)),
    "linear layer transposed": with_epilogue(
        op("MatMul", "x w", "c", trans_a=1, trans_b=1), (5, 3), x=(7, 5), w=(3, 7)
    ),
    "product": alone(op("MatMul", "x b", "y"), x=(5, 7), b=(7, 3)),
    "product transposed": alone(op("MatMul", "x b", "y", trans_a=1, trans_b=1), x=(7, 5), b=(3, 7)),
    "batch product": alone(op("BatchMatMul", "x b", "y", trans_b=1), x=(2, 3, 5, 7), b=(2, 3, 4, 7)),
    "batch product of one": alone(op("BatchMatMul", "x b", "y", trans_a=1, broadcast=1), x=(7, 5), b=(3, 7, 4)),
}


def everything_in(ops):
    return {operator.output[0] for operator in ops}


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("case", OWN)
def test_our_own_kernels(gpu, tuned, case, precision):
    compare(*OWN[case], precision)
    assert tuned == everything_in(OWN[case][0])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("case", BY_CUDNN | BY_CUBLAS)
def test_library_kernels(tuned, case, precision):
    pytest.importorskip("cudnn" if case in BY_CUDNN else "nvmath")
    ops, shapes = (BY_CUDNN | BY_CUBLAS)[case]
    compare(ops, shapes, precision)
    assert tuned == everything_in(ops)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("case", BY_CUBLAS)
def test_products_on_an_emulated_cublas(tuned, monkeypatch, case, precision):
    emulate(monkeypatch, cublas := EmulatedCublas())
    compare(*BY_CUBLAS[case], precision)
    assert tuned == everything_in(BY_CUBLAS[case][0])
    narrow = {"fp16": np.float16, "bf16": np.uint16}.get(precision, np.float32)
    assert cublas.dtypes == {np.dtype(np.float32 if case.startswith("batch") else narrow)}


def test_bf16_is_float32_before_ampere(monkeypatch):
    emulate(monkeypatch, cublas := EmulatedCublas())
    monkeypatch.setattr(EmulatedGpu, "compute_capability", 75)
    monkeypatch.setitem(TOLERANCES, "bf16", TOLERANCES["float32"])
    compare(*BY_CUBLAS["FC"], "bf16")
    assert cublas.dtypes == {np.dtype(np.float32)}


def test_bfloat16_rounds_to_nearest_even_and_keeps_what_is_not_finite(gpu):
    x = np.array([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -np.inf, 2.0**127, 0], np.float32)
    x.view(np.uint32)[-1] = 0x7FFFFFFF  # the NaN that a GPU makes
    device = bf.runtime.devices.get_device("gpu:0")
    with device.computing():
        y = converted(device, converted(device, device.upload(x), Storage.BFLOAT16), Storage.FLOAT32)
    np.testing.assert_array_equal(device.download(y), [1, 1 + 2**-6, 1 + 2**-7, -np.inf, 2.0**127, np.nan])


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("case", ["depthwise", "linear layer"])
def test_a_scale_that_cannot_be_folded_runs_the_plain_operator(gpu, case, precision):
    ops, shapes = (OWN | BY_CUBLAS)[case]
    scale = np.ones(shapes["scale"], np.float32)
    scale[0] = np.nan
    compare(ops, shapes | {"scale": scale}, precision)


@pytest.mark.parametrize("case", ["conv", "FC"])
def test_without_the_libraries_the_plain_kernels_run(gpu, tuned, monkeypatch, case):
    monkeypatch.setattr(cudnn_plans, "_library", lambda gpu: None)
    monkeypatch.setattr(linear_kernels, "_cublas", lambda gpu: None)
    cudnn_plans.plan_for.cache_clear()
    compare(*(BY_CUDNN | BY_CUBLAS)[case], "float32")
    cudnn_plans.plan_for.cache_clear()
    assert not tuned


def test_the_simulated_gpu_gets_no_tuned_kernel(simulated, tuned):
    compare(*OWN["max pool"], "float32")
    assert not tuned


def test_a_view_that_starts_anywhere(gpu, tuned):
    ops = [op("Split", "x", "rest d", axis=0, split=[1, 160]), op("Reshape", "d", "r old", shape=[1, 4, 5, 8])]
    compare([*ops, op("MaxPool", "r", "y", kernel=2, order="NHWC")], {"x": (161,)}, "float32")
    assert tuned == {"y"}


@pytest.mark.parametrize("case", ["depthwise clipped", "max pool", "global max", "conv", "FC"])
def test_a_nan_is_not_lost(gpu, case):
    ops, shapes = (OWN | BY_CUDNN | BY_CUBLAS)[case]
    x = np.random.default_rng(1).standard_normal(shapes["x"], np.float32)
    x.flat[7] = np.nan
    compare(ops, shapes | {"x": x}, "float32")


def test_a_bad_index_is_still_an_error(gpu, tuned):
    ops, shapes = OWN["sparse mean"]
    with bf.Workspace("gpu") as ws:
        for name, value in (shapes | {"x": np.ones((9, 5), np.float32)}).items():
            ws.feed(name, value)
        ws.run(net(*ops), RUNS)
        ws.feed("i", INDICES + 1)
        with pytest.raises(bf.Error, match=r"index 9 at position 2 is outside \[0, 9\)"):
            ws.run(net(*ops))
    assert tuned == {"y"}


SOURCES = sorted(path.stem for path in launching.SOURCES.glob("*.cu") if path.stem != "common")


@pytest.mark.parametrize(
    "storage, lanes", [(storage, n) for storage in Storage for n in (1, 16 // storage.dtype.itemsize)]
)
@pytest.mark.parametrize("file", SOURCES)
def test_the_sources_compile_with_nvrtc(file, storage, lanes):
    core = pytest.importorskip("cuda.core")
    program = core.Program(launching.source(file, storage, lanes), "c++", core.ProgramOptions(arch="sm_90"))
    assert b".text." in program.compile("cubin").code


@pytest.mark.parametrize("types", [(Storage.FLOAT32, Storage.BFLOAT16), (Storage.BFLOAT16, Storage.FLOAT32)])
def test_the_conversions_compile_with_nvrtc(types):
    core = pytest.importorskip("cuda.core")
    program = core.Program(conversion_source(*types), "c++", core.ProgramOptions(arch="sm_80"))
    assert b".text.convert" in program.compile("cubin").code
