"""Exported models against blobflow's own results. sweep_onnx.py has the recorded cases."""

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime.op.base import Elementwise
from blobflow.runtime.op.registry import is_built_in, registered
from support import paddle
from support.exported import assert_same, exported_results, model_of, onnx, run_file
from support.nets import net, op

# Besides the Elementwise operators, these need no rule: their plain kernels are traced.
TRACED = """
Accuracy AffineChannel Alias AnchorGrid AveragedLoss BatchMatMul BatchPermutation BooleanMask BoxOverlaps
ChannelShuffle ClipBoxes Copy CopyCPUToGPU CopyFromCPUInput CopyGPUToCPU CrossEntropy DecodeBoxes DeformableConv
DotProduct ElementwiseLinear EncodeBoxes EnsureCPUOutput ExpandDims Flatten FlattenToVec GRUUnit HeatmapMaxKeypoint
LSTMUnit LabelCrossEntropy MakeTwoClass MatMul NCHW2NHWC NHWC2NCHW OneHot PadImage ResizeLike ReversePackedSegs
SequenceMask SigmoidCrossEntropyWithLogits SoftmaxWithLoss SquaredL2Distance Squeeze StopGradient Transpose
VariableLengthSequencePadding YoloBoxes ZerosLike
"""


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def convolutions(order="NCHW"):
    layers = net(
        op("Conv", "x w", "a", kernel=3, stride=2, legacy_pad=2, order=order),
        op("Relu", "a", "a"),
        op("Sigmoid", "a", "unused"),
        op("Scale", "w", "v", scale=2.0),
        op("Conv", "a v", "b", kernel=3, pad=1, order=order),
        op("MaxPool", "b", "y", kernel=3, stride=2, legacy_pad=3, order=order),
    )
    return model_of(layers, ["x"], ["y"], {"w": normal(3, 3, 3, 3)})


def node_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_every_operator_is_exported_or_deliberately_not():
    from blobflow.exporters.onnx import rules  # noqa: F401
    from blobflow.exporters.onnx.registry import refusal, rule_for

    kinds = {name: kind for name, kind in registered().items() if is_built_in(kind)}
    rest = [
        name for name, kind in kinds.items() if not (issubclass(kind, Elementwise) or rule_for(kind) or refusal(kind))
    ]
    assert rest == sorted(TRACED.split())


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_a_file_is_clean_and_runs_at_any_size(order, tmp_path):
    model, path = convolutions(order), tmp_path / "m.onnx"
    model.save(path)
    types = node_types(path)
    assert types.count("Conv") == 2 and "Relu" in types and "Sigmoid" not in types
    assert types.count("Transpose") == (2 if order == "NHWC" else 0)
    for batch, height, width in ((1, 9, 12), (3, 14, 7)):
        x = normal(batch, 3, height, width) if order == "NCHW" else normal(batch, height, width, 3)
        assert_same(run_file(path, {"x": x}), model.run({"x": x}).values())


@pytest.mark.parametrize("name", ["crnn_lstm", "lod_text_cnn", "read_op", "transformer_encoder"])
def test_a_paddle_model_gives_paddles_results(name, tmp_path):
    case = paddle.Recorded(paddle.DATA / name)
    results = exported_results(bf.load(paddle.DATA / name), case.inputs, tmp_path, case.lod, "own")
    assert_same(results, case.outputs, **case.tolerances)


def test_a_detector_runs_at_several_batch_sizes(tmp_path):
    model = bf.load(paddle.DATA.with_name("detection") / "shapes" / "model")
    model.save(tmp_path / "m.onnx")
    for batch in (1, 3):
        image = normal(batch, 3, 6, 6).repeat(16, 2).repeat(16, 3)
        feeds = {"image": image, "im_shape": np.full((batch, 2), 96, "f"), "scale_factor": np.ones((batch, 2), "f")}
        assert_same(run_file(tmp_path / "m.onnx", feeds), model.run(feeds).values(), atol=1e-3)


def test_caffe2s_loops_and_conditionals(tmp_path):
    branch = op("If", "big", "", then_net=net(op("Sqrt", "y", "y")), else_net=net(op("Scale", "y", "y", scale=3.0)))
    body = net(op("Add", "i one", "i"), op("SumElements", "y", "s"), op("GT", "s n", "big"), branch)
    loop = op("While", "go", "", loop_net=body, cond_net=net(op("LT", "i n", "go")))
    start = op("Abs", "x", "y"), op("Copy", "one", "i"), op("LT", "i n", "go")
    model = model_of(net(*start, loop), ["x", "n"], ["y"], {"one": np.ones((), "f")})
    for count in (0, 6):
        feeds = {"x": normal(2, 3), "n": np.array(count, "f")}
        assert_same(exported_results(model, feeds, tmp_path), model.run(feeds).values())


@pytest.mark.parametrize("axis", [0, -1])
def test_running_products(axis, tmp_path):
    model, x = model_of(net(op("CumProd", "x", "y", axis=axis)), ["x"], ["y"]), normal(2, 3, 4)
    assert_same(exported_results(model, {"x": x}, tmp_path), [x.cumprod(axis)])


def test_one_error_lists_all_that_has_no_translation(tmp_path):
    layers = net(op("MatrixInverse", "x", "a"), op("MatrixInverse", "a", "b"), op("Dropout", "b", "y m", is_test=0))
    with pytest.raises(bf.NetError, match=r"(?s)Dropout: .*trains.*MatrixInverse \(2 times\)"):
        model_of(layers, ["x"], ["y"]).save(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_large_weights_go_to_a_file_that_replaces_the_earlier_one(tmp_path, monkeypatch):
    monkeypatch.setattr("blobflow.exporters.onnx.files.MOST_BYTES", 1000)
    for factor, data in ((1, "m.onnx.data"), (2, "m.onnx.1.data")):
        model = model_of(net(op("MatMul", "x w", "y")), ["x"], ["y"], {"w": normal(30, 30) * factor})
        model.save(tmp_path / "m.onnx")
        assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", data]
        assert_same(run_file(tmp_path / "m.onnx", {"x": normal(2, 30)}), model.run({"x": normal(2, 30)}).values())


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    model = convolutions()
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(bf.DataError, match='"onnx" extra'):
        model.save(tmp_path / "m.onnx")


def test_the_command_converts_to_onnx(tmp_path):
    from blobflow.tools.convert.command import convert

    convert.main([str(paddle.DATA / "lenet"), str(tmp_path / "m.onnx"), "--shape=2,1,28,28"], standalone_mode=False)
    assert onnx.load(tmp_path / "m.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2
