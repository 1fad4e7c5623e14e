"""Small ONNX models, from ONNX's text syntax."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")


def parsed(text, opset=21, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>\n{text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def saved(path, text, opset=21, **weights):
    path.write_bytes(parsed(text, opset, **weights).SerializeToString())
    return path


def normal(*shape):
    return np.random.default_rng(len(shape) + sum(shape)).standard_normal(shape, np.float32)


def _image(body, opset=21, outputs="float[] y", **weights):
    return f"g (float[N, 4, H, W] x) => ({outputs}) {{ {body} }}", opset, weights


def _layer(kind, gates, options, inputs="b, lengths", outputs="y, h"):
    sides = 2 if "bidirectional" in options else 1
    lengths = "steps = Shape <end = 1> (x)  batch = Shape <start = 1, end = 2> (x)  ones = Expand(one, batch)"
    lengths += "  counts = CumSum(ones, zero)  capped = Min(counts, steps)  lengths = Cast <to = 6> (capped)"
    results = ", ".join(f"float[] {name}" for name in outputs.split(", "))
    weights = {"w": normal(sides, gates * 5, 4), "r": normal(sides, gates * 5, 5), "b": normal(sides, gates * 10)}
    weights |= {"p": normal(sides, 15), "one": np.int64(1), "zero": np.int64(0)}
    body = f"{lengths}  {outputs} = {kind} <hidden_size = 5, {options}> (x, w, r, {inputs})"
    return f"g (float[T, N, 4] x) => ({results}) {{ {body} }}", 21, weights


_POOL = "kernel_shape = [3, 2], strides = [2, 3]"
_W, _SCALES = normal(4, 2, 3, 3), np.float32([1, 1, 2, 3])
_SIZES = "s = Shape(x)  more = Constant <value_ints = [0, 0, 3, -2]> ()  sizes = Add(s, more)"
_QUANTIZED = "q, scale, zero = DynamicQuantizeLinear(x)"
_BYTES = np.random.default_rng(0).integers(-128, 128, (4, 4, 3, 3), np.int8)
# Models with free sizes, each as its text, its opset and its weights. ONNX's own cases fix all sizes.
FREE = {
    **{
        f"{kind} {options}": _image(f"y = {kind} <{_POOL}, {options}> (x)")
        for kind in ("MaxPool", "AveragePool", "LpPool")
        for options in ("ceil_mode = 1, pads = [1, 0, 1, 1]", "dilations = [1, 2], pads = [1, 1, 0, 1]")
    },
    "padded average": _image(
        f"y = AveragePool <{_POOL}, ceil_mode = 1, pads = [1, 1, 1, 1], count_include_pad = 1> (x)"
    ),
    "same average": _image('y = AveragePool <kernel_shape = [3, 4], strides = [2, 3], auto_pad = "SAME_LOWER"> (x)'),
    "indices": _image(f"y, i = MaxPool <{_POOL}, pads = [1, 0, 0, 1]> (x)", outputs="float[] y, int64[] i"),
    **{
        f"{kind} {pad}": _image(f'y = {kind} <group = 2, strides = [2, 3], auto_pad = "SAME_{pad}"> (x, w)', w=_W)
        for kind in ("Conv", "ConvTranspose")
        for pad in ("UPPER", "LOWER")
    },
    "dilated transpose": _image(
        "y = ConvTranspose <dilations = [2, 1], strides = [2, 2], output_padding = [1, 0], pads = [1, 0, 0, 2]>"
        " (x, w, b)",
        w=_W,
        b=normal(2),
    ),
    **{
        f"{mode} {coordinates} {target}": _image(
            f'{_SIZES}  y = Resize <mode = "{mode}", coordinate_transformation_mode = "{coordinates}"> (x, , {target})',
            scales=_SCALES,
        )
        for mode, coordinates in [("nearest", "half_pixel"), ("linear", "half_pixel"), ("cubic", "align_corners")]
        for target in ("scales", ", sizes")
    },
    "upsample": _image('y = Upsample <mode = "linear", scales = [1.0, 1.0, 2.0, 2.0]> (x)', 7),
    "resize 10": _image("y = Resize(x, scales)", 10, scales=np.float32([1, 1, 0.5, 0.5])),
    "softmax 11": _image("y = Softmax <axis = 2> (x)", 11),
    "attributes 9": _image(
        "a = Slice <starts = [1], ends = [-1], axes = [2]> (x)  b = Clip <min = -0.5> (a)"
        "  c = Pad <pads = [0, 0, 1, -1, 0, 0, 0, 2], value = 3.0> (b)  d = Unsqueeze <axes = [0]> (c)"
        "  y, i = TopK <k = 2> (d)",
        9,
    ),
    "dynamic quantization": _image(
        f"{_QUANTIZED}  y = ConvInteger <pads = [1, 1, 1, 1]> (q, w, zero)", outputs="int32[] y", w=_BYTES
    ),
    "lstm": _layer("LSTM", 4, 'direction = "bidirectional"', outputs="y, h, c"),
    "peepholes": _layer("LSTM", 4, 'direction = "bidirectional", clip = 0.7', "b, lengths, , , p"),
    "gru": _layer("GRU", 3, 'direction = "reverse", linear_before_reset = 1'),
    "gru that resets first": _layer(
        "GRU",
        3,
        'direction = "reverse", activations = ["HardSigmoid", "Relu"],'
        " activation_alpha = [0.3], activation_beta = [0.4]",
    ),
    "rnn": _layer("RNN", 1, 'activations = ["Relu"]', "b"),
    "loop": _image(
        """count = Shape <start = 2, end = 3> (x)  n = Squeeze(count)  less = Sub(n, seven)  other = Neg(x)
        y, z, rows = Loop(less, go, x, other)
        <body = b (int64 i, bool c, float[] p, float[] q) => (bool d, float[] r, float[] s, float[] row) {
            d = Identity(c)  r = Add(q, x)  s = Identity(p)  row = ReduceMax <keepdims = 0> (r)
        }>""",
        outputs="float[] y, float[] z, float[] rows",
        seven=np.int64(7),
        go=np.bool_(True),
    ),
    "branch": _image(
        """total = ReduceSum <keepdims = 0> (x)  c = Greater(total, zero)
        y = If(c) <then_branch = t () => (float[] a) { a = Conv <group = 2> (x, w) },
            else_branch = e () => (float[] b) { b = Identity(x) }>""",
        w=_W,
        zero=np.float32(0),
    ),
    "scan": _image(
        """start = ReduceSum <keepdims = 0> (x, last)
        y, z = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
            scan_output_axes = [1], body = b (float[] state, float[] row) => (float[] next, float[] out)
            { next = Sub(row, state)  out = Tanh(next) }>""",
        outputs="float[] y, float[] z",
        last=np.int64([3]),
    ),
    "sequences": _image(
        """parts = SplitToSequence <axis = 3, keepdims = 0> (x)  fewer = SequenceErase(parts, one)
        pair = SplitToSequence <axis = 1> (x, two)  z = SequenceAt(pair, one)
        y = ConcatFromSequence <axis = 1, new_axis = 1> (fewer)""",
        outputs="float[] y, float[] z",
        one=np.int64(1),
        two=np.int64(2),
    ),
    "functions": (
        """g (float[N, 4, H, W] x) => (float[] y) { a = own.twice <slope = 0.5> (x)  y = own.twice(a, x) }
        <domain: "own", opset_import: ["": 21, "own": 1]>
        twice <slope: float = 0.25> (x, floor) => (y) { a = own.once <s = @slope> (x, floor)  y = own.once(a) }
        <domain: "own", opset_import: ["": 21]>
        once <s> (x, unused) => (y) { y = LeakyRelu <alpha: float = @s> (x) }""",
        21,
        {},
    ),
}


def feeds_for(text, size):
    batch, height, width = [(1, 7, 9), (3, 12, 8), (2, 9, 13)][size]
    return {"x": normal(height, batch, 4) if "[T, N" in text else normal(batch, 4, height, width)}
