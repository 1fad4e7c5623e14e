"""Quantized operators against what Caffe2 and Paddle gave.

`PYTHONPATH=tests python tests/importers/test_quantized.py CAFFE2_PYTHON PADDLE_PYTHON` records their results again.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import blobflow as bf
from support import conformance
from support.native import normal
from support.nets import net, op
from support.paddle import Program

RECORDED = conformance.DATA.with_name("quantized.npz")
X = normal(x=(2, 7, 6, 8))["x"]
X_SCALE, W_SCALE, STEP = 0.03, 0.01, 0.05
Y = {"Y_scale": STEP, "Y_zero_point": 120}
SAME, SQUASHED = {"Y_scale": X_SCALE, "Y_zero_point": 110}, {"Y_scale": 1 / 256, "Y_zero_point": 0}
# Each has the operator's inputs, the shape of its weights, and its arguments. The last word may name an engine.
CAFFE2 = {
    "Int8Conv": ("q w b", (5, 3, 3, 8), {"kernel": 3, "pad": 1, **Y}),
    "Int8Conv DNNLOWP": ("q w b", (6, 2, 2, 4), {"kernel": 2, "stride": 2, "group": 2, **Y}),
    "Int8ConvRelu": ("q w b", (8, 3, 3, 1), {"kernel": 3, "pad": 1, "group": 8, **Y}),
    "Int8ConvTranspose": ("q w b", (8, 2, 2, 8), {"kernel": 2, "stride": 2, **Y}),
    "Int8FC": ("q w b", (9, 336), {"Y_scale": 0.2, "Y_zero_point": 120}),
    "Int8Add": ("q r", None, Y),
    "Int8AddRelu": ("q r", None, Y),
    "Int8SumRelu DNNLOWP": ("q r q", None, Y),
    "Int8Mul DNNLOWP": ("q r", None, Y),
    "Int8Relu": ("q", None, SAME),
    "Int8LeakyRelu": ("q", None, {"alpha": 0.2, **SAME}),
    "Int8Sigmoid": ("q", None, SQUASHED),
    "Int8Softmax": ("q", None, SQUASHED),
    "Int8MaxPool": ("q", None, {"kernel": 3, "stride": 2, "pad": 1, **SAME}),
    "Int8MaxPoolRelu": ("q", None, {"kernel": 2, **SAME}),
    "Int8AveragePool": ("q", None, {"kernel": 3, "pad": 1, **Y}),
    "Int8AveragePool DNNLOWP": ("q", None, {"kernel": 3, "pad": 1, **Y}),
    "Int8AveragePoolRelu": ("q", None, {"global_pooling": 1, **Y}),
    "Int8Concat": ("q q", None, SAME),
    "Int8Flatten": ("q", None, SAME),
    "Int8Reshape": ("q", None, {"shape": [2, -1, 4], **SAME}),
    "Int8Slice": ("q", None, {"starts": [0, 1, 0, 0], "ends": [-1, 4, -1, -1], **SAME}),
    "Int8Transpose": ("q", None, {"axes": [0, 3, 1, 2], **SAME}),
    "Int8ResizeNearest": ("q", None, {"width_scale": 2.0, "height_scale": 1.5, **SAME}),
    "Int8ChannelShuffle": ("q", None, {"group": 2, "kernel": 1, **SAME}),
}
MOVING = {"is_test": True, "moving_rate": 0.9}
# Each has its input slots, its output slots, and its attributes.
PADDLE = {
    "fake_quantize_abs_max": ("X=x", "Out=y OutScale=s", {}),
    "fake_quantize_abs_max 4 bits": ("X=x", "Out=y OutScale=s", {"bit_length": 4, "round_type": 0}),
    "fake_quantize_dequantize_abs_max": ("X=x", "Out=y OutScale=s", {}),
    "fake_channel_wise_quantize_abs_max": ("X=x", "Out=y OutScale=s", {"quant_axis": 1}),
    "fake_channel_wise_quantize_dequantize_abs_max": ("X=x", "Out=y OutScale=s", {}),
    "fake_quantize_range_abs_max halves": ("X=halves InScale=unit", "Out=y OutScale=s", {"is_test": True}),
    "fake_quantize_moving_average_abs_max": ("X=x InScale=one", "Out=y OutScale=s", {"bit_length": 12, **MOVING}),
    "fake_quantize_dequantize_moving_average_abs_max": ("X=x InScale=one", "Out=y OutScale=s", MOVING),
    "moving_average_abs_max_scale": ("X=x", "Out=y OutScale=s", MOVING),
    "fake_dequantize_max_abs": ("X=x Scale=one", "Out=y", {"max_range": 127.0}),
    "fake_channel_wise_dequantize_max_abs": ("X=x Scales=seven", "Out=y", {"quant_bits": [8], "quant_axis": 1}),
    "fake_channel_wise_dequantize_max_abs two": ("X=x Scales=seven,one", "Out=y", {"quant_bits": [8, 6]}),
    "quantize_linear": ("X=x Scale=one ZeroPoint=zero", "Y=y", {"quant_axis": -1}),
    "quantize_linear halves": ("X=halves Scale=unit ZeroPoint=zero", "Y=y", {"quant_axis": -1}),
    "quantize_linear by channel": ("X=x Scale=seven ZeroPoint=zero", "Y=y", {"quant_axis": 1, "round_type": 1}),
    "quantize_linear observing": ("X=x Scale=one ZeroPoint=zero", "Y=y", {"quant_axis": -1, "only_observer": True}),
    "dequantize_linear": ("X=x Scale=seven ZeroPoint=zero", "Y=y", {"quant_axis": 1}),
    "dequantize_linear observing": ("X=x Scale=one ZeroPoint=zero", "Y=y", {"quant_axis": -1, "only_observer": True}),
}


def write_caffe2(name, folder):
    (kind, *engine), (inputs, shape, arguments), rng = name.split(), CAFFE2[name], np.random.RandomState(0)
    fills = [op("ConstantFill", "", "unused", shape=[1])]
    if shape:
        w, b = rng.randint(0, 256, shape).astype("u1").tobytes(), rng.randint(-3000, 3000, shape[0]).tolist()
        fills.append(op("Int8GivenTensorFill", "", "w", shape=shape, values=w, Y_scale=W_SCALE, Y_zero_point=131))
        fills.append(op("Int8GivenIntTensorFill", "", "b", shape=shape[:1], values=b, Y_scale=X_SCALE * W_SCALE))
    tested = op(kind, inputs, "out shape" if kind == "Int8Reshape" else "out", order="NHWC", **arguments)
    tested.engine = "".join(engine)
    predict = net(
        op("Int8Quantize", "x", "q", **SAME),
        op("Sqr", "x", "squares"),
        op("Int8Quantize", "squares", "r", Y_scale=0.02, Y_zero_point=3),
        tested,
        op("Int8Dequantize", "out", "y"),
        outputs="y",
    )
    bf.save_net(net(*fills), folder / "init_net.pb")
    bf.save_net(predict, folder / "predict_net.pb")
    return folder


def write_paddle(name, folder):
    inputs, outputs, attributes = PADDLE[name]
    weights = {"one": [2.5], "unit": [127], "seven": np.linspace(1, 3, 7), "halves": np.arange(-260, 260) / 2}
    program = Program().feed("x", X.shape).var("y", [-1]).var("s", [-1]).weight("zero", np.zeros(1, "i4"))
    for weight, values in weights.items():
        program.weight(weight, np.float32(values))
    return program.op(name.split()[0], inputs, outputs, **attributes).save(folder, "y")


@pytest.mark.parametrize("name", CAFFE2)
def test_caffe2s_results_to_within_a_step(name, device, tmp_path):
    got, want = bf.load(write_caffe2(name, tmp_path), device).run({"x": X})["y"], np.load(RECORDED)[name]
    steps = np.abs(got - want) / CAFFE2[name][2]["Y_scale"]
    assert got.shape == want.shape and steps.max() < 1.01 and steps.mean() < 0.15


@pytest.mark.parametrize("name", PADDLE)
def test_paddles_results(name, device, tmp_path):
    (got,) = bf.load(write_paddle(name, tmp_path), device).run({"x": X}).values()
    np.testing.assert_allclose(got, np.load(RECORDED)[name], 1e-6, strict=True)


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ([op("Int8Relu", "x", "y")], r'op 0 \(Int8Relu\): its input "x" is not the result of an Int8 operator'),
        ([op("Int8Quantize", "x", "y", Y_scale=0.0)], "Y_scale is 0"),
        ([bf.OpDef(type="Int8Quantize", input=["x"], output=["y"], engine="DNNLOWP")], "choose one at each run"),
        ([op("Int8Quantize", "x", "q"), op("Int8Unknown", "q", "y")], "lacks: Int8Unknown"),
    ],
)
def test_what_cannot_be_translated_is_refused(ops, message, tmp_path):
    bf.save_net(net(op("ConstantFill", "", "unused")), tmp_path / "init_net.pb")
    bf.save_net(net(*ops), tmp_path / "predict_net.pb")
    with pytest.raises(bf.NetError, match=message):
        bf.load(tmp_path)


def test_a_quantized_model_is_saved_and_loaded_again(tmp_path):
    model = bf.load(write_caffe2("Int8Conv", tmp_path))
    model.save(tmp_path / "saved.minidb")
    np.testing.assert_equal(bf.load(tmp_path / "saved.minidb").run({"x": X}), model.run({"x": X}))


IN_CAFFE2 = """
from caffe2.python import workspace
def run(folder):
    workspace.FeedBlob("x", x)
    for name in ("init_net.pb", "predict_net.pb"):
        workspace.RunNetOnce(open(f"{folder}/{name}", "rb").read())
    return workspace.FetchBlob("y")
"""
IN_PADDLE = """
import paddle
paddle.enable_static()
def run(folder):
    executor = paddle.static.Executor(paddle.CPUPlace())
    program, _, fetch = paddle.static.load_inference_model(f"{folder}/model", executor)
    return executor.run(program, {"x": x}, fetch)[0]
"""

if __name__ == "__main__":
    results = {}
    runtimes = (CAFFE2, write_caffe2, IN_CAFFE2), (PADDLE, write_paddle, IN_PADDLE)
    for python, (cases, write, code) in zip(sys.argv[1:], runtimes, strict=True):
        with tempfile.TemporaryDirectory() as root:
            folders = [write(name, Path(tempfile.mkdtemp(dir=root))) for name in cases]
            np.save(f"{root}/x.npy", X)
            code += "import numpy, sys\nx = numpy.load('x.npy')\n"
            code += "for folder in sys.argv[1:]: numpy.save(f'{folder}/y.npy', run(folder))"
            subprocess.run([python, "-E", "-c", code, *folders], cwd=root, check=True)
            results |= {name: np.load(folder / "y.npy") for name, folder in zip(cases, folders, strict=True)}
    np.savez_compressed(RECORDED, **results)


def test_an_error_names_the_int8_operator(tmp_path):
    with pytest.raises(bf.ShapeError, match=r"\(Int8Conv, as Conv\)"):
        bf.load(write_caffe2("Int8Conv", tmp_path)).run({"x": X[..., :1]})
