"""How blobflow sets up cuBLAS and cuDNN, and what it does where they fail or do not support the GPU."""

import sys
import types
from unittest import mock

import numpy as np
import pytest

import blobflow as bf
from blobflow.operators.kernels.gpu import cudnn_plans
from blobflow.operators.kernels.gpu.per_operator import linear_kernels
from blobflow.operators.kernels.gpu.per_operator.linear_kernels import Matrices
from blobflow.operators.nn.windows.window import Window
from blobflow.runtime.devices import device_name, get_device
from support import stubbed
from support.nets import net, op

CUBLAS = "nvmath.bindings.cublas"


class cuBLASError(Exception):
    """Like nvmath's, it is no RuntimeError."""


@pytest.mark.parametrize("where", ["stubbed", pytest.param("real", marks=pytest.mark.gpu)])
def test_without_a_cublas_handle_the_plain_kernel_runs(where, request, monkeypatch):
    if where == "stubbed":
        request.getfixturevalue("driver")
        stubbed.module(monkeypatch, CUBLAS, cuBLASError=cuBLASError, create=None)
    bindings = pytest.importorskip(CUBLAS)
    monkeypatch.setattr(bindings, "create", mock.Mock(side_effect=bindings.cuBLASError(3)))  # ALLOC_FAILED
    monkeypatch.setattr(linear_kernels, "_cublas", linear_kernels._cublas.__wrapped__)  # without earlier handles
    a, b = np.ones((64, 128), np.float32), np.ones((128, 256), np.float32)
    with bf.Workspace("gpu") as ws:
        ws.feed("a", a), ws.feed("b", b)
        assert np.array_equal(ws.run(net(op("MatMul", "a b", "y")), fetch=["y"])["y"], a @ b)
    assert bindings.create.called


@pytest.mark.parametrize(("capability", "megabytes"), [("80", 4), ("89", 4), ("90", 32), ("100", 32)])
def test_cublas_gets_the_workspace_that_suits_the_gpu(driver, monkeypatch, capability, megabytes):
    driver.compute_capability = capability
    monkeypatch.setitem(sys.modules, CUBLAS, bindings := mock.Mock())
    gpu, matrix = get_device("gpu:0"), Matrices(1, 2, 2, False)
    with gpu.computing():
        x = gpu.xp.zeros((2, 2), np.float32)
        linear_kernels.multiplier(gpu, "float32")(x, x, x, matrix, matrix)
    assert bindings.set_workspace.call_args.args[2] == megabytes << 20 < driver.peak["device"]


class Graph(mock.MagicMock):
    """A cuDNN graph whose heuristics rank Winograd engines first. Their tags match no release's."""

    ENGINES = {"eng3": {"WINOGRAD"}, "eng4_k1=2": {"WINOGRAD_TILE_4x4"}, "eng5": {"TENSOR_CORE"}, "eng6": set()}

    def engine(self):
        barred = {note for call in self.deselect_numeric_notes.call_args_list for note in call.args[0]}
        return next(tag for tag, notes in self.ENGINES.items() if not notes & barred)


@pytest.fixture
def cudnn(driver, monkeypatch):
    notes = ["NONDETERMINISTIC", "REDUCED_PRECISION_REDUCTION", "FFT", "TENSOR_CORE", "DOWN_CONVERT_INPUTS", "WINOGRAD"]
    notes += [f"WINOGRAD_TILE_{size}x{size}" for size in (4, 6, 13)]
    library = mock.Mock(numerical_note=types.SimpleNamespace(**{note: note for note in notes}))
    library.pygraph, library.backend_version = lambda **options: Graph(), lambda: 91900
    monkeypatch.setitem(sys.modules, "cudnn", library)
    return library


def plan(precision="float32", to_filters=False):
    window = Window(
        image=(8, 8), kernel=(3, 3), strides=(1, 1), dilations=(1, 1), before=(1, 1), after=(1, 1), output=(8, 8)
    )
    problem = cudnn_plans.Problem(32, 64, 64, 1, window, False, False, precision, to_filters=to_filters)
    return cudnn_plans.plan_for(get_device("gpu:0"), problem)


@pytest.mark.parametrize(
    ("precision", "to_filters", "engine"),
    [("float32", True, "eng6"), ("float32", False, "eng3"), ("tf32", True, "eng3")],
)
def test_only_a_float32_filter_gradient_avoids_winograd(cudnn, precision, to_filters, engine):
    assert plan(precision, to_filters)._graph.engine() == engine


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(32, 64, 28, 28), (64, 128, 14, 14)])
def test_a_real_filter_gradient_is_true_float32(shape):
    pytest.importorskip("cudnn")
    rng, channels = np.random.default_rng(0), shape[1]
    shapes = {"x": shape, "w": (channels, channels, 3, 3), "dy": shape}
    feeds = {name: rng.standard_normal(size, np.float32) for name, size in shapes.items()}
    step, results = net(op("ConvGradient", "x w dy", "dw db", kernel=3, pad=1)), []
    for device, dtype in (("gpu", np.float32), ("cpu", np.float64)):
        with bf.Workspace(device) as ws:
            for name, value in feeds.items():
                ws.feed(name, value.astype(dtype))
            results.append(ws.run(step, fetch=["dw"])["dw"])
    np.testing.assert_allclose(*results, rtol=0, atol=1e-5 * np.abs(results[1]).max())


def test_a_v100_is_told_which_cudnn_it_needs(driver, cudnn):
    driver.compute_capability, driver.version = "70", 12090
    with pytest.warns(UserWarning, match=r"cuDNN 9.11 dropped V100 and Pascal.*nvidia-cudnn-cu12<9.11"):
        assert plan() is None


def test_a_v100_uses_an_older_cudnn(driver, cudnn):
    driver.compute_capability, driver.version, cudnn.backend_version = "70", 12090, lambda: 91002
    assert plan() is not None


def test_a_v100_is_told_that_it_needs_cuda_12(driver):
    driver.compute_capability = "70"
    with pytest.raises(bf.DeviceError, match=r"(?s)CUDA 13 has dropped V100.*capability 7.0.*gpu-cuda12"):
        bf.Workspace("gpu")
    assert device_name("auto") == "cpu" and not driver.contexts


@pytest.mark.parametrize(("torch_cuda", "extra"), [("12.8", "gpu-cuda12"), ("13.0", "gpu"), (None, "gpu")])
def test_the_hint_names_the_extra_that_suits_pytorch(driver, monkeypatch, torch_cuda, extra):
    monkeypatch.setitem(sys.modules, "cupy", None)
    stubbed.module(monkeypatch, "torch.version", cuda=torch_cuda)
    with pytest.raises(bf.DeviceError, match=f'(?s)CuPy is not installed.*"{extra}" extra'):
        bf.Workspace("gpu")
