"""The CPU's tuned kernels against the plain ones."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import blobflow as bf
from blobflow.operators.kernels.cpu import convolution, winograd
from blobflow.runtime.jit import llvm
from support.conformance import DATA, Recorded
from support.native import assert_close, normal, results, run_in, use_threads
from support.nets import net, op

ORDERS = st.sampled_from(["NCHW", "NHWC"])
CHANNELS = st.sampled_from([1, 2, 3, 8, 15, 16, 17, 32, 40, 48, 63, 64, 65, 100])  # around every vector's width
RARE_POOLS = [
    ([5, 6, 19], {"kernels": [2, 3, 2], "strides": [2, 1, 2], "pads": [1, 0, 1, 0, 2, 0], "order": "NCHW"}),
    ([5, 4, 3], {"kernels": [2, 3, 2], "strides": [3, 2, 1], "pads": [0] * 6, "order": "NHWC"}),
    ([70], {"kernels": [21], "strides": [19], "pads": [3, 4], "order": "NCHW"}),
    ([70], {"kernels": [30], "strides": [2], "pads": [7, 0], "order": "NCHW"}),
]
EPILOGUES = st.lists(st.sampled_from(["affine", "residual", "clamp"]), unique=True)


@pytest.fixture(autouse=True)
def tuned(monkeypatch, launches):
    """Has any amount of work compiled, and shared among three threads. It gives the types that have run natively."""
    use_threads(monkeypatch, 3)
    return launches.computed


def joined(order, batch, channels, sizes):
    return (batch, channels, *sizes) if order == "NCHW" else (batch, *sizes, channels)


def check(tuned, ops, feeds, kernel, fetch=("y",)):
    want = results(ops, feeds, fetch, optimize=False)
    tuned.clear()
    got = results(ops, feeds, fetch)
    assert tuned.issuperset(kernel.split("+"))
    assert_close(got, want)


def shape_of_y(head, feeds):
    try:
        return bf.infer(net(head), feeds)["y"].shape
    except bf.ShapeError:  # the window does not fit
        assume(False)


def check_with_epilogue(tuned, ops, feeds, axis, epilogue):
    shape = shape_of_y(ops[-1], feeds)
    feeds = feeds | normal(scale=shape[axis], shift=shape[axis], other=shape)
    parts = {
        "affine": [
            op("Mul", "y scale", "y", broadcast=1, axis=axis),
            op("Add", "y shift", "y", broadcast=1, axis=axis),
        ],
        "residual": [op("Sum", "other y", "y")],
        "clamp": [op("Clip", "y", "y", min=-2.0, max=6.0)],
    }
    tail = [part for name in parts if name in epilogue for part in parts[name]]
    check(tuned, [*ops, *tail], feeds, "+".join(part.type for part in (ops[-1], *tail)))


def channels_last(name="x", **arguments):
    """Changes nothing but the order in memory."""
    return op("MaxPool", name, name, kernel=1, **arguments)


@st.composite
def windows(draw, **extra):
    """The sizes of an image, and a window's arguments."""
    rank = draw(st.sampled_from([1, 2, 2, 2]))
    ranges = {"sizes": (1, 13), "kernels": (1, 4), "strides": (1, 3), "pads": (0, 3)} | extra
    drawn = {
        name: [draw(st.integers(*ends)) for _ in range(2 * rank if name == "pads" else rank)]
        for name, ends in ranges.items()
    }
    return drawn.pop("sizes"), drawn | {"order": draw(ORDERS)}


@settings(max_examples=250)
@given(
    window=windows(dilations=(1, 2)),
    batch=st.integers(1, 3),
    blocks=st.tuples(st.sampled_from([1, 1, 2, 3]), CHANNELS, CHANNELS)
    | st.builds(lambda group, size: (group, size, size), CHANNELS, st.sampled_from([1, 1, 2, 4, 8])),
    has_bias=st.booleans(),
    is_planar=st.booleans(),
    epilogue=EPILOGUES,
)
def test_conv(tuned, window, batch, blocks, has_bias, is_planar, epilogue):
    (sizes, arguments), (group, taken, given) = window, blocks
    order = arguments["order"]
    x, w = joined(order, batch, group * taken, sizes), joined(order, group * given, taken, arguments["kernels"])
    ops = [channels_last(order=order)] * (not is_planar)
    ops.append(op("Conv", "x w b" if has_bias else "x w", "y", group=group, **arguments))
    check_with_epilogue(tuned, ops, normal(x=x, w=w, b=w[0]), 1 if order == "NCHW" else len(x) - 1, epilogue)


@pytest.mark.parametrize(("taken", "given", "size"), [(600, 130, 5), (8, 300, 41), (70, 20, 23)])
def test_a_conv_with_many_chunks_and_items(tuned, taken, given, size):
    feeds = normal(x=(2, taken, size, size), w=(given, taken, 3, 3), b=given)
    check_with_epilogue(tuned, [op("Conv", "x w b", "y", kernel=3, pad=1)], feeds, 1, ["affine", "residual"])


@given(
    window=windows(sizes=(9, 31), kernels=(3, 3), strides=(1, 1)).filter(lambda window: len(window[0]) == 2),
    taken=st.sampled_from([64, 70, 130]),
    given=st.sampled_from([64, 90]),
    epilogue=EPILOGUES,
)
def test_winograd(tuned, monkeypatch, window, taken, given, epilogue):
    (sizes, arguments), used = window, []
    order = arguments["order"]
    feeds = normal(x=joined(order, 3, taken, sizes), w=joined(order, given, taken, (3, 3)), b=given)
    feeds["w"] /= np.sqrt(9 * taken)  # so that results are of the clamp's size
    with monkeypatch.context() as patch:
        patch.setattr(convolution, "winograd", lambda *given: used.append(1) or winograd.winograd(*given))
        check_with_epilogue(
            tuned, [op("Conv", "x w b", "y", **arguments)], feeds, 1 if order == "NCHW" else 3, epilogue
        )
    assert used


@pytest.mark.parametrize("channels", [32, 256])
def test_winograds_larger_blocks_round_nearly_as_well_as_a_plain_sum(monkeypatch, channels):
    feeds, conv = normal(x=(1, channels, 24, 24), w=(32, channels, 3, 3)), net(op("Conv", "x w", "y", kernel=3, pad=1))
    feeds["x"] = np.maximum(feeds["x"], 0)

    def computed(dtype, side):
        monkeypatch.setattr(convolution, "block_side", lambda *_, **__: side)
        with bf.Workspace(optimize=dtype == np.float32) as ws:
            for name, value in feeds.items():
                ws.feed(name, value.astype(dtype))
            return ws.run(conv, fetch=["y"])["y"]

    exact = computed(np.float64, None)
    plain, small, large = (np.linalg.norm(computed(np.float32, side) - exact) for side in (None, 2, 4))
    assert small < plain < large < 3 * plain


@given(channels=CHANNELS, epilogue=EPILOGUES)
def test_batch_norm_between_tuned_kernels(tuned, channels, epilogue):
    feeds = normal(x=(2, channels, 5, 7), a=channels, b=channels) | {"var": np.full(channels, 2, np.float32)}
    check_with_epilogue(tuned, [channels_last(), op("SpatialBN", "x a b a var", "y", is_test=1)], feeds, 1, epilogue)


@settings(max_examples=150)
@given(window=windows(adjs=(0, 1)), group=st.integers(1, 2), taken=CHANNELS, given=CHANNELS, epilogue=EPILOGUES)
def test_conv_transpose(tuned, window, group, taken, given, epilogue):
    sizes, arguments = window
    order = arguments["order"]
    x, w = joined(order, 2, group * taken, sizes), joined(order, group * taken, given, arguments["kernels"])
    ops, feeds = [op("ConvTranspose", "x w b", "y", group=group, **arguments)], normal(x=x, w=w, b=group * given)
    check_with_epilogue(tuned, ops, feeds, 1 if order == "NCHW" else len(x) - 1, epilogue)


@given(rows=st.integers(1, 30), features=CHANNELS | st.just(700), columns=CHANNELS, epilogue=EPILOGUES)
def test_fc(tuned, rows, features, columns, epilogue):
    feeds = normal(x=(rows, features, 1), w=(columns, features), b=columns)
    check_with_epilogue(tuned, [op("FC", "x w b", "y")], feeds, 1, epilogue)


@given(rows=st.integers(1, 30), columns=CHANNELS, epilogue=EPILOGUES)
def test_fc_over_several_chunks(tuned, rows, columns, epilogue):
    feeds = normal(x=(rows, 1700, 1), w=(columns, 1700), b=columns)
    if "clamp" in epilogue:  # it hides the size of the sums, which sets their rounding, so these are made exact
        feeds = {name: np.round(value * 16) / 16 for name, value in feeds.items()}
    check_with_epilogue(tuned, [op("FC", "x w b", "y")], feeds, 1, epilogue)


@settings(max_examples=150)
@given(
    window=windows(),
    channels=CHANNELS,
    kind=st.sampled_from([("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})]),
    legacy_pad=st.sampled_from([0, 2, 3]),
)
def test_pools(tuned, window, channels, kind, legacy_pad):
    sizes, arguments = window
    pads = [
        pad % kernel * (legacy_pad != 2)
        for pad, kernel in zip(arguments["pads"], arguments["kernels"] * 2, strict=True)
    ]
    pool = op(kind[0], "x", "y", **arguments | kind[1] | {"pads": pads, "legacy_pad": legacy_pad})
    feeds = normal(x=joined(arguments["order"], 2, channels, sizes))
    shape_of_y(pool, feeds)
    check(tuned, [pool], feeds, kind[0])


@settings(max_examples=60)
@given(
    window=windows(sizes=(1, 40)) | st.sampled_from(RARE_POOLS),
    channels=st.sampled_from([1, 3, 17]),
    kind=st.sampled_from(["MaxPool", "AveragePool"]),
    legacy_pad=st.sampled_from([0, 2, 3]),
    is_planar=st.booleans(),
)
def test_pool_gradients_change_no_bit(tuned, window, channels, kind, legacy_pad, is_planar):
    sizes, arguments = window
    pairs = zip(arguments["pads"], arguments["kernels"] * 2, strict=True)
    arguments = arguments | {"pads": [pad % k * (legacy_pad != 2) for pad, k in pairs], "legacy_pad": legacy_pad}
    rng, shape = np.random.default_rng(0), joined(arguments["order"], 2, channels, sizes)
    feeds = {"x": rng.choice(np.float32([0, 1, 2, 3, -np.inf, np.nan]), shape, p=[0.24] * 4 + [0.02] * 2)}
    forward = op(kind, "x", "y", **arguments)
    feeds |= normal(dy=shape_of_y(forward, feeds)) | results([forward], feeds, optimize=False)
    feeds["dy"].flat[::37] = np.inf
    ops = [*[op("Abs", "x", "x")] * (not is_planar), op(f"{kind}Gradient", "x y dy", "dx", **arguments)]
    ops.append(op("ReluGradient", "x dx", "z"))
    tuned.clear()
    np.testing.assert_equal(results(ops, feeds, ["dx", "z"]), results(ops, feeds, ["dx", "z"], optimize=False))
    assert f"{kind}Gradient" in tuned


@pytest.mark.parametrize("padding", [{"pad": 1}, {"legacy_pad": 2}])
def test_pool_gradients_on_changing_shapes(tuned, padding):
    pairs = [("MaxPool", "MaxPoolGradient", "x", "dx"), ("AveragePool", "AveragePoolGradient", "dx", "z")]
    window = {"kernel": 3, "stride": 2, **padding}
    ops = [made for a, b, x, dx in pairs for made in (op(a, x, "y", **window), op(b, f"{x} y y", dx, **window))]
    with bf.Workspace() as ws:
        for batch, height, width in [(2, 5, 9), (3, 7, 41), (4, 6, 40), (5, 9, 17), (1, 2, 1), (0, 5, 9), (3, 8, 66)]:
            feeds = normal(x=(batch, 9, height, width))
            assert_close(run_in(ws, net(*ops), feeds, ["z"]), results(ops, feeds, ["z"], optimize=False))
    assert tuned >= {"MaxPoolGradient", "AveragePoolGradient"}


@given(
    window=windows(pads=(-2, 4)),
    channels=CHANNELS,
    mode=st.sampled_from(["constant", "reflect", "edge"]),
    is_planar=st.booleans(),
)
def test_pad_image(tuned, window, channels, mode, is_planar):
    sizes, arguments = window
    order = arguments["order"]
    pad = op("PadImage", "x", "y", pads=arguments["pads"], order=order, mode=mode, value=0.5)
    feeds = normal(x=joined(order, 2, channels, sizes))
    assume(0 not in shape_of_y(pad, feeds))
    check(tuned, [*[channels_last(order=order)] * (not is_planar), pad], feeds, "PadImage")


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("channels", [1, 5, 32, 70])
@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "arguments"),
    [
        ("LRN", "x", "y", {"size": 5, "alpha": 0.3, "beta": 0.75}),
        ("LRN", "x", "y scale", {"size": 4, "alpha": 0.3, "beta": 0.5, "bias": 2.0}),
        ("InstanceNorm", "x a b", "y", {}),
        ("InstanceNorm", "x a b", "y mean inverse", {"epsilon": 0.1}),
        ("PRelu", "x a", "y", {}),
        ("PRelu", "x one", "y", {}),
        ("AveragePool", "x", "y", {"global_pooling": 1}),
    ],
)
def test_kernels_along_the_channels(tuned, kind, inputs, outputs, arguments, channels, order):
    feeds = normal(x=joined(order, 2, channels, (13, 21)), a=channels, b=channels, one=1)
    ops = [channels_last(order=order), op(kind, inputs, outputs, order=order, **arguments)]
    check(tuned, ops, feeds, kind, outputs.split())
    if kind != "AveragePool":
        check(tuned, ops[1:], feeds, kind, outputs.split())


@pytest.mark.parametrize("shape", [(1, 16), (3, 21), (4, 3, 32), (2, 3, 70), (2, 9000)])
@pytest.mark.parametrize("affine", [0, 1])
def test_layer_norm_and_its_gradient(tuned, shape, affine):
    feeds = normal(x=shape, dy=shape, a=shape[1:], b=shape[1:])
    feeds["x"] += 3
    outputs = "dx da db" if affine else "dx"
    forward = op("LayerNorm", "x a b", "y mean std", elementwise_affine=affine)
    backward = op("LayerNormGradient", "dy y mean std x a", outputs, elementwise_affine=affine)
    for kernel in (forward, backward):
        check(tuned, [forward, backward], feeds, kernel.type, kernel.output)


@pytest.mark.parametrize("way", ["NCHW", "NHWC", "channels last", "tiny", "flat", "3-D"])
@pytest.mark.parametrize("channels", [1, 5, 32, 70])
@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "read"),
    [
        ("SpatialBN", "x a b m v", "y m v mean inverse", "x a dy mean inverse"),
        ("InstanceNorm", "x a b", "y mean inverse", "x a b dy"),
        ("InstanceNorm", "x a b", "y mean inverse", "x a b dy mean inverse"),
    ],
)
def test_norms_in_training(tuned, kind, inputs, outputs, read, channels, way):
    order, sizes = (
        "NHWC" if way == "NHWC" else "NCHW",
        {"tiny": (2, 2), "flat": (), "3-D": (3, 4, 5)}.get(way, (13, 21)),
    )
    shape, arguments = joined(order, 3, channels, sizes), {"order": order, "is_test": 0, "epsilon": 0.1}
    feeds = normal(x=shape, dy=shape, a=channels, b=channels, m=channels, v=channels)
    feeds["x"] += 3
    ops = [op(kind, inputs, outputs, **arguments), op(f"{kind}Gradient", read, "dx da db", **arguments)]
    for kernel in ops:
        check(tuned, [channels_last()] * (way == "channels last") + ops, feeds, kernel.type, kernel.output)


@given(window=windows(dilations=(1, 2)), channels=CHANNELS.filter(lambda count: count > 1), outputs=st.integers(1, 3))
def test_the_gradient_of_a_depthwise_conv(tuned, window, channels, outputs):
    (sizes, arguments), names = window, ["dw", "db", "dx"] if outputs > 2 else ["dw", "dx"][:outputs]
    order, arguments = arguments["order"], arguments | {"group": channels}
    feeds = normal(x=joined(order, 2, channels, sizes), w=joined(order, channels, 1, arguments["kernels"]))
    feeds |= normal(dy=shape_of_y(op("Conv", "x w", "y", **arguments), feeds))
    gradient = op("ConvGradient", "x w dy", " ".join(names), no_bias=int(outputs < 3), **arguments)
    check(tuned, [gradient], feeds, "ConvGradient", names)


@pytest.mark.skipif(not llvm.HAS_FLOAT16, reason="the processor has no instruction for it")
@pytest.mark.parametrize("columns", [1, 7, 32, 45])
def test_segments_of_a_table_of_halves(tuned, columns):
    table = normal(table=(9, columns))["table"].astype(np.float16)
    feeds = {"table": table, "ids": np.int32([8, 0, 3, 8, 7]), "lengths": np.int32([1, 0, 4])}
    check(tuned, [op("SparseLengthsMean", "table ids lengths", "y")], feeds, "SparseLengthsMean")


@given(order=ORDERS, kernel=st.sampled_from([(1, 1), (2, 2), (2, 3)]), given=CHANNELS, epilogue=EPILOGUES)
def test_conv_transpose_with_windows_edge_to_edge(tuned, order, kernel, given, epilogue):
    feeds = normal(x=joined(order, 2, 5, (3, 7)), w=joined(order, 5, given, kernel), b=given)
    ops = [op("ConvTranspose", "x w b", "y", kernels=kernel, strides=kernel, order=order)]
    check_with_epilogue(tuned, ops, feeds, 1 if order == "NCHW" else 3, epilogue)


@given(channels=CHANNELS, stride=st.integers(1, 2), dilation=st.integers(1, 2), epilogue=EPILOGUES)
def test_depthwise_on_lines_of_many_windows(tuned, channels, stride, dilation, epilogue):
    ops = [op("Conv", "x w", "y", kernel=3, pad=2, stride=stride, dilation=dilation, group=channels)]
    check_with_epilogue(tuned, ops, normal(x=(2, channels, 4, 23), w=(channels, 1, 3, 3)), 1, epilogue)


@pytest.mark.parametrize(
    ("sizes", "kernels", "strides", "pads", "dilations"),
    [
        ([700], [33], [1], [16, 16], [1]),
        ([500], [75], [2], [70, 3], [2]),
        ([3, 90], [2, 40], [1, 3], [1, 0, 0, 20], [1, 1]),
        ([5, 6, 19], [3, 3, 3], [1, 2, 1], [1] * 6, [1] * 3),
        ([7, 4, 9], [3, 1, 2], [2, 1, 2], [2, 0, 1, 0, 0, 1], [2, 1, 1]),
    ],
)
def test_wide_and_volumetric_windows_slide(tuned, sizes, kernels, strides, pads, dilations):
    window, feeds = (
        {"kernels": kernels, "strides": strides, "pads": pads},
        normal(x=(2, 20, *sizes), w=(20, 1, *kernels)),
    )
    depthwise = op("Conv", "x w", "y", group=20, dilations=dilations, **window)
    check_with_epilogue(tuned, [depthwise], feeds, 1, ["affine", "clamp"])
    for kind in ("MaxPool", "AveragePool"):
        check(tuned, [op(kind, "x", "y", **window)], feeds, kind)


@pytest.mark.parametrize(("taken", "given"), [(1, 2), (1, 3), (1, 8), (1, 16), (2, 4), (2, 16), (4, 2), (4, 4)])
def test_narrow_groups_with_more_filters_than_channels(tuned, taken, given):
    feeds = normal(x=(2, 11 * taken, 5, 12), w=(11 * given, taken, 3, 3))
    check_with_epilogue(tuned, [op("Conv", "x w", "y", group=11, kernel=3, pad=1)], feeds, 1, ["affine"])


@pytest.mark.parametrize("pads", [[0] * 4, [2, 4, 2, 4], [4, 0, 1, 8]])
def test_a_large_max_pool_changes_no_bit(pads):
    ops, feeds = [op("MaxPool", "x", "y", kernels=[5, 9], pads=pads)], normal(x=(2, 20, 11, 13))
    feeds["x"][0, 3, 5, 6] = np.nan
    np.testing.assert_equal(results(ops, feeds), results(ops, feeds, optimize=False))


def test_a_conv_along_time_of_a_volume(tuned):
    conv = op("Conv", "x w", "y", kernels=[3, 1, 1], pads=[1, 0, 0] * 2)
    check(tuned, [conv], normal(x=(2, 100, 4, 7, 9), w=(50, 100, 3, 1, 1)), "Conv")


@given(channels=CHANNELS)
def test_a_factor_for_each_sample_and_channel(tuned, channels):
    feeds = normal(x=(3, channels, 9, 11), factors=(3, channels, 1, 1))
    check(tuned, [channels_last(), op("Mul", "x factors", "y")], feeds, "Mul")


@given(channels=st.lists(CHANNELS, min_size=1, max_size=12))
def test_concat(tuned, channels):
    feeds = normal(**{f"x{i}": (2, count, 7, 9) for i, count in enumerate(channels)})
    check(tuned, [channels_last("x0"), op("Concat", " ".join(feeds), "y sizes")], feeds, "Concat", ("y", "sizes"))


SEGMENT_INPUTS = {
    "LengthsSum": "rows lengths",
    "LengthsMean": "rows lengths",
    "LengthsMax": "rows lengths",
    "SparseLengthsSum": "table indices lengths",
    "SparseLengthsMean": "table indices lengths",
    "SparseLengthsWeightedSum": "table weights indices lengths",
}


@given(
    kind=st.sampled_from(list(SEGMENT_INPUTS)),
    lengths=st.lists(st.integers(0, 5) | st.just(600), min_size=1, max_size=40).filter(any),
    columns=CHANNELS,
    dtype=st.sampled_from([np.int32, np.int64]),
)
def test_segment_sums(tuned, kind, lengths, columns, dtype):
    feeds = normal(table=(50, columns), rows=(sum(lengths), columns), weights=sum(lengths))
    feeds |= {"lengths": np.int32(lengths), "indices": np.random.default_rng(0).integers(0, 50, sum(lengths), dtype)}
    check(tuned, [op(kind, SEGMENT_INPUTS[kind], "y")], feeds, kind)


@pytest.mark.parametrize(
    ("indices", "lengths", "message"),
    [([0, 9], [2], "index 9"), ([0, -1], [2], "index -1"), ([0, 1], [3, -1], "negative"), ([0, 1], [3], "add up to 3")],
)
def test_bad_segments_are_errors_and_leave_no_result(launches, indices, lengths, message):
    with bf.Workspace() as ws:
        for name, value in (normal(table=(9, 4)) | {"ids": np.int64(indices), "lengths": np.int32(lengths)}).items():
            ws.feed(name, value)
        with pytest.raises(bf.DataError, match=message):
            ws.run(net(op("SparseLengthsSum", "table ids lengths", "y")))
        assert launches.declined == 1 and "y" not in ws


@pytest.mark.parametrize(
    "ops",
    [
        [op("Conv", "x dense", "y", kernel=1), op("Clip", "y", "y", min=0.0, max=6.0)],
        [op("Conv", "x depthwise", "y", kernel=1, group=20), op("Relu", "y", "y")],
        [op("FC", "x matrix b", "y"), op("Relu", "y", "y")],
        [op("MaxPool", "x", "y", kernel=2)],
        [op("Conv", "wide filters", "y", kernel=3), op("Relu", "y", "y")],
    ],
    ids=["dense", "depthwise", "FC", "MaxPool", "Winograd"],
)
def test_nan_is_not_clamped_away(tuned, ops):
    feeds = normal(x=(2, 20, 4, 4), dense=(20, 20, 1, 1), depthwise=(20, 1, 1, 1), matrix=(20, 320), b=20)
    feeds |= normal(wide=(1, 64, 20, 20), filters=(64, 64, 3, 3))
    feeds["x"][0, 3, 1, 1] = feeds["wide"][0, 3, 5, 8] = np.nan
    assert np.isnan(results(ops, feeds)["y"]).any()
    assert_close(results(ops, feeds), results(ops, feeds, optimize=False))
    assert ops[0].type in tuned or "wide" in ops[0].input  # Winograd declines


@pytest.mark.parametrize(
    "path", sorted((DATA / "ops").glob("*.npz")) + sorted((DATA / "nets").glob("*.npz")), ids=lambda path: path.stem
)
def test_caffe2s_cases_with_every_kernel_tuned(path):
    case = Recorded.load(path)
    with bf.Workspace() as ws:
        case.prepare(ws)
        case.assert_matches(ws.run(case.net, case.meta.get("iterations", 1), fetch=case.outputs))


def test_lrn_with_an_exponent_that_is_left_to_numpy():
    ops, feeds = [channels_last(), op("LRN", "x", "y", size=4, alpha=0.3, beta=0.6)], normal(x=(2, 32, 13, 21))
    assert_close(results(ops, feeds), results(ops, feeds, optimize=False))
