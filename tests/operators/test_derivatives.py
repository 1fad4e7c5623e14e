"""Every operator states a gradient policy, and every gradient agrees with finite differences."""

import numpy as np
import pytest

import blobflow as bf
from blobflow.operators.base import derived
from blobflow.runtime.gradient import Refusal, stops
from blobflow.runtime.op.registry import registered
from blobflow.training.backward import stated_policy
from support.differences import check_differences, run
from support.nets import op

BUILT_IN = {name: kind for name, kind in registered().items() if kind.__module__.startswith("blobflow.operators.")}
M, IMAGES, LAST = (3, 4), (2, 4, 5, 6), (2, 5, 6, 4)


def positive(*shape):
    return np.random.default_rng(sum(shape)).uniform(0.2, 0.9, shape)


def ints(*values):
    return np.array(values, np.int32)


def case(type, *inputs, outputs=1, used=(0,), fixed=(), **arguments):
    """Inputs are arrays or shapes. The floats among them have gradients, but for those in `fixed`."""
    feeds = {f"x{i}": x for i, x in enumerate(inputs)}
    floats = [i for i, x in enumerate(inputs) if (isinstance(x, tuple) or x.dtype.kind == "f") and i not in fixed]
    made = op(type, " ".join(feeds), " ".join(f"y{i}" for i in range(outputs)), **arguments)
    return pytest.param(made, feeds, [f"y{i}" for i in used], [f"x{i}" for i in floats], id=type)


LABELS, LENGTHS, IDS = ints(1, 3, 0), ints(2, 0, 3), ints(4, 1, 1, 0, 4)
SOFT = positive(*M) / positive(*M).sum(axis=1, keepdims=True)
SAME = "Relu Sigmoid Tanh Softplus Elu LeakyRelu Exp Sqr Abs Negative Softmax MakeTwoClass AveragedLoss SumElements"
COPIES = "Copy Alias CopyCPUToGPU CopyFromCPUInput CopyGPUToCPU EnsureCPUOutput Flatten FlattenToVec Transpose"
TURNS = [{"trans_a": a, "trans_b": b} for a in (0, 1) for b in (0, 1)]
CASES = [
    *(case(type, (2, 3, 4)) for type in f"{SAME} {COPIES} NCHW2NHWC NHWC2NCHW".split()),
    *(case(type, positive(*M)) for type in ("Log", "Sqrt")),
    case("Relu", ()),
    case("LeakyRelu", M, alpha=-0.5),
    case("Elu", M, alpha=0.5),
    case("Clip", M, min=-0.5, max=0.75),
    case("Scale", M, scale=-2.5),
    case("Cast", M, to="double"),
    *(case("Pow", positive(*M), exponent=e) for e in (0.0, 1.0, -0.5, 3.0)),
    *(
        each
        for type in ("Add", "Sub", "Mul", "Div", "Pow")
        for each in (
            case(type, positive(*M), positive(*M)),
            case(type, positive(2, 1, 4), positive(3, 1)),
            case(type, positive(2, 3, 4), positive(3), broadcast=1, axis=1),
            case(type, positive(*M), positive(1), broadcast=1),
            case(type, positive(0, 4), positive(4)),
        )
    ),
    *(case(type, M, M, M) for type in ("Sum", "Max", "Min")),
    case("WeightedSum", M, (1,), M, (), fixed=(1, 3)),
    case("WeightedSum", M, (1,), M, (), grad_on_w=1),
    case("Where", positive(*M) > 0.5, M, M),
    case("Where", positive(3) > 0.5, M, M, broadcast_on_rows=1),
    *(
        case(f"Reduce{how}", (2, 3, 4), **arguments)
        for how in ("Sum", "Mean", "Max")
        for arguments in ({}, {"axes": [0, -1], "keepdims": 0}, {"axes": [1]})
    ),
    *(
        each
        for how in ("Sum", "Mean")
        for each in (
            case(f"ReduceFront{how}", (2, 3, 4), num_reduce_dim=2),
            case(f"ReduceBack{how}", (2, 3, 4), num_reduce_dim=2),
            case(f"ReduceFront{how}", (4, 3, 2), ints(2, 0, 3, 4, 1, 1)),
            case(f"ReduceBack{how}", M, LENGTHS),
        )
    ),
    case("SumElements", M, average=1),
    case("SumReduceLike", (2, 3, 4), (3,), axis=1, fixed=(1,)),
    case("TopK", (2, 5, 3), k=2, axis=1),
    case("TopK", M, k=6, outputs=3),
    *(case(type, M) for type in ("Expm1", "Erf", "Sin", "Cos", "Sinh", "Cosh", "LogSoftmax", "Trilu", "Sort")),
    *(case(type, M) for type in ("HardSigmoid", "Selu", "ThresholdedRelu", "Softsign", "Swish", "Mish")),
    *(case(type, positive(*M)) for type in ("Reciprocal", "Rsqrt", "Log1p", "Tan")),
    *(case(type, (2, 3, 2), axes=[1], keepdims=0) for type in ("ReduceMin", "ReduceL1", "ReduceL2")),
    case("CumSum", M, axis=0, exclusive=1),
    case("Mean", M, M),
    case("FCTransposed", (2, 3, 4), (4, 2), (2,), axis=2),
    case("MatrixInverse", positive(3, 3) + 2 * np.eye(3)),
    case("BooleanMask", M, np.array([True, False, True])),
    case("Max", (3, 1), (4,), broadcast=1),
    case("Where", positive(3, 1) > 0.5, (4,), (), broadcast=1),
    case("Conditional", positive(3) > 0.5, M, M),
    case("Einsum", (2, 3, 2), (2, 2, 3), equation="bij,bjk->bki"),
    case("Einsum", (2, 1, 2), (3, 2, 2), equation="...j,...jk->..."),
    case("Expand", (3, 1), ints(2, 1, 4)),
    case("NumpyTile", (2, 3), ints(2, 3)),
    case("Roll", M, ints(1, -1), axes=[0, 1]),
    case("SliceAxes", M, axes=[1, 0], starts=[-1, 1], ends=[0, 2], steps=[-2, 1], drop=[0]),
    case("SliceAssign", M, (2,), ints(0), ints(4), ints(2), axes=[1]),
    case("SqueezeOnes", (3, 1)),
    *(case("Embedding", (5, 2), ints([4, 1], [1, 0]), **padding) for padding in ({}, {"padding": [-1, 1]})),
    case("GatherND", (2, 3, 2), ints([1, 2], [1, -1])),
    case("ScatterND", M, ints([2], [2]), (2, 4), reduction="add"),
    case("GatherElements", M, ints([2, 0, 2], [2, 1, 0]), axis=0),
    case("Scatter", M, ints([3, 3]), (1, 2), reduction="add"),
    case("Scatter", M, ints([3, 0, 3], [1, 2, -1]), (2, 3)),
    case("ScatterND", M, ints([2], [0], [2]), (3, 4)),
    case("FFT", (5, 3, 2), axis=0),
    case("FFT", (3, 5, 1), length=4, inverse=1),
    *(case("FFT", (3, 5, 1), length=length, onesided=1) for length in (0, 4, 8)),
    *(case("FFT", (3, 4, 2), length=length, onesided=1, inverse=1) for length in (0, 5, 9)),
    *(case("Pad", M, ints(1, 2, 0, 1), mode=mode) for mode in ("constant", "wrap")),
    case("Im2Col", (1, 2, 3, 3), kernel=2, pad=1, stride=2),
    case("Col2Im", (1, 4, 4), (1, 1, 3, 3), kernel=2, fixed=(1,)),
    case("Reshape", M, shape=[2, -1]),
    case("Reshape", (0, 4), ints(0, 2, 2), outputs=2),
    case("ResizeLike", M, (2, 6), fixed=(1,)),
    case("CopyOnDeviceLike", M, (2,), fixed=(1,)),
    case("Squeeze", (1, 3, 1), dims=[0, 2]),
    case("ExpandDims", M, dims=[0, 3]),
    case("Transpose", (2, 3, 4), axes=[1, 2, 0]),
    case("Gather", (5, 2), ints([4, -1], [0, 4])),
    case("Gather", (2, 5, 3), ints([4, -1], [0, 4]), axis=1, wrap_indices=1),
    case("Gather", (2, 3, 5), IDS, axis=-1),
    case("BatchGather", (2, 5, 3), IDS),
    case("BatchGather", (2, 5, 3), ints([4, 4], [0, 2]), match_outer=1),
    case("Concat", M, (3, 2), M),
    case("Concat", M, M, axis=-1, add_axis=1, outputs=2),
    case("Split", (3, 6), split=[1, 3, 2], outputs=3, used=(0, 2)),
    case("Split", M, ints(1, 2), axis=0, outputs=2, used=(1,)),
    case("Split", M, axis=0, add_axis=1, outputs=3, used=(0, 1, 2)),
    case("Slice", M, starts=[1, 1], ends=[-1, 3]),
    case("Slice", M, ints(0, 2), ints(-1, -1)),
    case("Tile", M, tiles=3, axis=-1),
    case("Tile", M, ints(2), ints(0)),
    case("FC", M, (5, 4), (5,)),
    case("FC", (2, 3, 4), (1, 5, 2, 2), (5,), axis=2, axis_w=2),
    case("FC", (0, 4), (5, 4), (5,)),
    *(case("MatMul", (2, 2, 4), (4, 2, 2), axis_a=2, **turns) for turns in TURNS),
    case("MatMul", M, (4, 2), (6,), fixed=(2,)),
    *(case("BatchMatMul", (2, 3, 3), (2, 3, 3), **turns) for turns in TURNS),
    *(case("BatchMatMul", (2, 1, 3, 3), (4, 3, 3), broadcast=1, **turns) for turns in TURNS),
    *(case("BatchMatMul", a, b, **turns) for a, b in [((3,), (2, 3, 3)), ((2, 3, 3), (3,))] for turns in TURNS[::3]),
    case("BatchMatMul", (3,), (3,)),
    *(case(type, shape, shape) for type in ("DotProduct", "SquaredL2Distance") for shape in [(2, 3, 2), (3,)]),
    case("Softmax", (2, 3, 4), axis=-1),
    case("SoftmaxWithLoss", M, LABELS, outputs=2, used=(1,), scale=2.0),
    case("SoftmaxWithLoss", M, LABELS, outputs=2, used=(0, 1)),
    case("SoftmaxWithLoss", M, LABELS, outputs=2),
    *(
        case("SoftmaxWithLoss", M, LABELS, positive(3), outputs=2, used=(1,), fixed=(2,), average_by_batch_size=by)
        for by in (0, 1)
    ),
    case("SoftmaxWithLoss", M, SOFT, outputs=2, used=(1,), fixed=(1,), label_prob=1),
    case("LabelCrossEntropy", positive(*M), LABELS),
    case("LabelCrossEntropy", positive(4), ints(2)),
    case("CrossEntropy", positive(*M), SOFT, fixed=(1,)),
    *(
        case("SigmoidCrossEntropyWithLogits", M, positive(*M), fixed=(1,), **arguments)
        for arguments in ({}, {"log_D_trick": 1}, {"unjoined_lr_loss": 1})
    ),
    *(case("Dropout", M, outputs=2 - is_test, is_test=is_test, ratio=0.25) for is_test in (0, 1)),
    case("Conv", IMAGES, (3, 4, 3, 3), (3,), kernel=3, stride=2, pad=1),
    case("Conv", IMAGES, (6, 2, 2, 2), kernel=2, dilation=2, group=2, legacy_pad=2),
    case("Conv", IMAGES, (8, 1, 3, 3), (8,), kernel=3, group=4),
    case("Conv", (0, 4, 5, 6), (3, 4, 1, 1), (3,), kernel=1),
    case("Conv", IMAGES, (3, 4, 3, 3), (3,), kernel=3, no_gradient_to_input=1, fixed=(0,)),
    case("Conv1D", (2, 3, 7), (2, 3, 3), (2,), kernel=3, pads=[2, 0]),
    case("Conv2D", LAST, (3, 1, 1, 4), (3,), kernel=1, order="NHWC"),
    case("Conv3D", (1, 3, 4, 3, 2), (2, 2, 2, 2, 2), (2,), kernel=2, order="NHWC"),
    case(
        "Conv", (2, 4, 6, 4, 1), (1, 3, 3, 1, 1), kernels=[3, 3, 1], strides=[3, 3, 2], pads=[1] + [0] * 5, order="NHWC"
    ),
    case("ConvTranspose", IMAGES, (4, 3, 3, 3), (6,), kernel=3, stride=2, pad=1, adj=1, group=2),
    case("ConvTranspose", LAST, (4, 2, 2, 1), kernel=2, order="NHWC", group=4),
    *(
        each
        for type in ("MaxPool", "AveragePool")
        for each in (
            case(type, IMAGES, kernel=3, stride=2, pad=1),
            case(type, LAST, kernel=2, stride=2, legacy_pad=3, order="NHWC"),
            case(f"{type}1D", (2, 3, 7), kernel=3, pads=[2, 0]),
            case(f"{type}2D", IMAGES, global_pooling=1),
            case(f"{type}3D", (1, 2, 3, 4, 3), kernel=2),
        )
    ),
    case("AveragePool", IMAGES, kernel=3, pad=1, count_include_pad=1),
    *(
        each
        for x, order in ((IMAGES, "NCHW"), (LAST, "NHWC"))
        for each in (
            case("SpatialBN", x, (4,), (4,), (4,), positive(4), outputs=5, fixed=(3, 4), is_test=0, order=order),
            case("SpatialBN", x, (4,), (4, 1), (4,), positive(4), fixed=(3, 4), is_test=1, order=order),
            case("InstanceNorm", x, (4,), (4,), order=order),
            case("LRN", x, size=3 + (order == "NHWC"), alpha=0.5, beta=0.75, order=order),
            case("AffineChannel", x, (4,), (4,), fixed=(1, 2), order=order),
            case("AffineChannel", x, (4,), (4,), is_learnable=1, order=order),
            case("PRelu", x, (4,), order=order),
            case("PRelu", x, (1,), order=order),
            *(case("PadImage", x, pads=[2, -1, 4, 3], mode=m, order=order) for m in ("constant", "reflect", "edge")),
            case("ResizeNearest", x, height_scale=2.5, width_scale=0.7, order=order),
        )
    ),
    case("ResizeNearest", IMAGES, np.array([2, 1.5], np.float32), fixed=(1,)),
    case("ChannelShuffle", (2, 6, 2), group=2),
    case("LayerNorm", (2, 3, 4)),
    case("LayerNorm", (2, 3, 4), (3, 4), (12,), elementwise_affine=1, outputs=3),
    *(case(f"Lengths{how}", (5, 2), LENGTHS) for how in ("Sum", "Mean", "Max")),
    *(case(f"SparseLengths{how}", (6, 2, 2), IDS, LENGTHS) for how in ("Sum", "Mean")),
    case("SparseLengthsWeightedSum", (6, 2), (5,), IDS, LENGTHS, fixed=(1,)),
    case("SparseLengthsWeightedSum", (6, 2), (5,), IDS, LENGTHS, grad_on_weights=1),
    *(case("PackSegments", LENGTHS, (5, 2), max_length=length) for length in (-1, 2, 4)),
    case("UnpackSegments", LENGTHS, (3, 4, 2)),
    case("UnpackSegments", LENGTHS, (3, 2, 2), max_length=2),
    case("SparseToDense", IDS, (5, 2)),
    case("HardSwish", positive(*M) * 12 - 7),
    *(case("Gelu", M, fast_gelu=fast) for fast in (0, 1)),
    case("OverhangingMaxPool", IMAGES, kernel=2, stride=2, ceil_mode=1),
    case("OverhangingAveragePool", LAST, kernel=3, stride=2, legacy_pad=2, order="NHWC"),
    case("OverhangingAveragePool", IMAGES, kernel=3, stride=2, pad=1, ceil_mode=1, count_include_pad=1),
    *(case(f"Adaptive{how}Pool", IMAGES, output_size=size) for how in ("Average", "Max") for size in ([3, 3], [1, 1])),
    case("PadSame", IMAGES, kernels=[2, 3], strides=[1, 1]),
    case("CropSame", IMAGES, IMAGES, kernels=[2, 3], strides=[1, 1]),
    case("Interpolate", IMAGES, scale=[2.0, 1.5], method="nearest"),
    case("Interpolate", LAST, ints(7, 4), half_pixel=1, order="NHWC"),
    case("SliceAxes", (2, 3, 4), axes=[1, 2], starts=[-1, 1], ends=[0, 9], drop=[1]),
    case("SliceAxes", M, ints(1), ints(3), axes=[1]),
    *(case(type, positive(*M)) for type in ("Asinh", "Atanh")),
    case("Acosh", positive(*M) + 1),
    case("Atan2", M, (4,)),
    case("ReduceProd", np.array([[2.0, 0, 3], [0, 0, 1], [1, 2, 3]]), axes=[1]),
    *(case("GridSample", IMAGES, (2, 3, 2, 2), padding=padding) for padding in ("zeros", "reflection")),
    case("AffineGrid", (2, 2, 3), ints(2, 1, 3, 4)),
    case("DeformableConv", (1, 2, 4, 4), (3, 2, 2, 2), (1, 8, 3, 3), (1, 4, 3, 3)),
    case("SumSqrElements", M, average=1),
    case("LpNorm", M, p=1),
    case("UnsortedSegmentSum", (5, 2), IDS),
    case("UnsortedSegmentMean", (5, 2), IDS, num_segments=6),
    case("LSTMUnit", (1, 3, 2), (1, 3, 2), (1, 3, 8), LENGTHS, ints(1), outputs=2, used=(0, 1)),
    case("GRUUnit", (1, 3, 2), (1, 3, 6), ints(1), sequence_lengths=0),
    case("ElementwiseLinear", M, (4,), (4,)),
    case("SequenceMask", M, LENGTHS, mode="sequence", fill_val=0.0),
    *(case(type, (4, 3, 2), LENGTHS) for type in ("ReversePackedSegs", "VariableLengthSequencePadding")),
    case("SqueezeOnes", (1, 3, 1)),
    case("Embedding", (5, 2), IDS, padding=[1]),
    case("LSTM", (4, 3, 5), (8, 5), (8, 2), (8,), (8,), (3, 2), (3, 2), outputs=3, used=(0, 2)),
    case("LSTM", (4, 3, 5), (8, 5), (8, 2), (8,), (8,), (3, 2), (3, 2), LENGTHS, reverse=1),
    case("GRU", (4, 3, 5), (6, 5), (6, 2), (6,), (6,), (3, 2), LENGTHS, outputs=2, used=(0, 1)),
    case("RNN", (4, 3, 5), (2, 5), (2, 2), (2,), (2,), (3, 2), outputs=2, used=(1,), reverse=1, activation="relu"),
]


@pytest.mark.parametrize(("made", "feeds", "outputs", "wrt"), CASES)
def test_finite_differences(made, feeds, outputs, wrt, device):
    check_differences([made], feeds, outputs, wrt, device)


@pytest.mark.parametrize(("made", "feeds", "outputs", "wrt"), CASES)
def test_finite_differences_with_known_shapes(made, feeds, outputs, wrt):
    check_differences([made], feeds, outputs, wrt, "cpu", declared=True)


def test_every_operator_states_a_policy():
    assert [name for name, kind in BUILT_IN.items() if stated_policy(kind) is None] == []


def test_every_gradient_has_a_case():
    policies = {name: stated_policy(kind) for name, kind in BUILT_IN.items()}
    methods = {
        name for name, rule in policies.items() if rule not in (None, stops, derived) and not isinstance(rule, Refusal)
    }
    assert methods - {each.id for each in CASES} == set()


MISTAKES = [
    (op("ReluGradient", "a b", "y"), [M, (4,)], r"dY has shape \(4,\), but the forward pass gives \(3, 4\)"),
    (op("FCGradient", "a b c", "y z"), [M, (5, 4), M], r"gives \(3, 5\)"),
    (op("FCGradient", "a b c", "y z"), [M, (5, 3), M], "X has 4 features"),
    (op("ConvGradient", "a b c", "y z", kernel=3), [IMAGES, (3, 4, 3, 3), IMAGES], "dY has shape"),
    (op("ConvGradient", "a b c", "y z"), [IMAGES, (3, 4, 3, 3), IMAGES], "needs a kernel size"),
    (op("MaxPoolGradient", "a b c", "y", kernel=2), [IMAGES] * 3, "Y has shape"),
    (op("AddGradient", "a b c", "y z"), [(4,), M, (4,)], "dC has shape"),
    (op("LabelCrossEntropyGradient", "a b c", "y"), [M, ints(0, 4, 1), (3,)], "label 4 at position 1"),
    (op("SoftmaxWithLossGradient", "a b c d", "y"), [M, ints(0, 1, -1), M, ()], "label -1 at"),
    (op("BatchGatherGradient", "a b c", "y"), [M, ints(4), (3, 1)], "index 4 at position 0"),
    (op("LengthsIndicesInGradientSumGradient", "a b c", "y"), [M, LENGTHS, M], "add up to 5"),
    (op("TileGradient", "a", "y", tiles=3, axis=1), [M], "does not make 3 equal copies"),
    (op("PadImageGradient", "a", "y", pad=3), [IMAGES], "fewer than its padding"),
]


@pytest.mark.parametrize(("made", "inputs", "message"), MISTAKES, ids=[made.type for made, *_ in MISTAKES])
def test_inputs_that_do_not_fit(made, inputs, message, device):
    arrays = [np.ones(x, np.float32) if isinstance(x, tuple) else x for x in inputs]
    with pytest.raises(bf.Error, match=message):
        run(bf.NetDef(op=[made]), dict(zip(made.input, arrays, strict=True)), device)
