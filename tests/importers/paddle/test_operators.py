import json
import lzma
import math

import numpy as np
import pytest

import blobflow as bf
from support.cases import Case, assert_describes, check
from support.conformance import unpacked
from support.nets import net, op
from support.paddle import DATA, Program

CASES = json.loads(lzma.decompress(DATA.with_name("paddle_operators.json.xz").read_bytes()))


@pytest.mark.parametrize("kind", sorted({case["type"] for case in CASES}))
def test_an_operator_gives_paddles_results(kind, device, tmp_path):
    for number, case in enumerate(case for case in CASES if case["type"] == kind):
        (tmp_path / "model.pdmodel").write_bytes(bytes.fromhex(case["program"]))
        model = bf.load(tmp_path)
        with bf.Workspace(device) as ws:
            for name, value in case["feeds"].items():
                ws.feed(name, unpacked(*value), case["lod"].get(name))
            for _ in range(3):
                results = ws.run(model.net, fetch=model.outputs)
                for (name, got), (want, lod) in zip(results.items(), case["results"], strict=True):
                    np.testing.assert_allclose(got, unpacked(*want), 1e-4, 5e-5, err_msg=f"case {number}", strict=True)
                    assert ws.lod(name) == lod and model.outputs[name].lod_level == len(lod)
                    if model.outputs[name].shape is not None:
                        assert_describes(model.outputs[name], got)


def gelu(x):
    return x * np.vectorize(math.erfc)(-x.astype(float) / math.sqrt(2)) / 2


TABLE, IDS = np.array([[np.nan], [1], [2]], "f"), np.array([2, 0, -1])
LSTM = op("LSTM", "x w u b d h c", "y")
GRU = op("GRU", "x w u b d h lengths", "y")
DIRECT = {
    "gelu": Case(op("Gelu", "x", "y"), [np.r_[-1e30, -12:12:9999j, 1e30].astype("f")], gelu, tolerance=2e-6),
    "half gelu": Case(op("Gelu", "x", "y"), [np.r_[-9:9:99j].astype("e")], gelu, tolerance=1e-3),
    "padding hides NaN": Case(op("Embedding", "w i", "y", padding=[0, -1]), [TABLE, IDS], lambda *_: [[2], [0], [0]]),
    "bad id": Case(op("Embedding", "w i", "y", padding=[0]), [TABLE, IDS], raises=r"id -1 at position 2 .* \[0, 3\)"),
    "no LoD": Case(op("SequencePool", "x", "y"), [(3, 2)], raises="X has no LoD"),
    "gates": Case(LSTM, [(5, 2, 4), (9, 4), (12, 3), (12,), (12,), (2, 3), (2, 3)], raises=r"W_input .* \(12, 4\)"),
    "long": Case(GRU, [(5, 1, 4), (9, 4), (9, 3), (9,), (9,), (1, 3), np.array([6])], raises="length 6"),
    "drop": Case(op("SliceAxes", "x", "y", axes=[0], starts=[0], ends=[2], drop=[0]), [(3,)], raises="cut to 2"),
    "no size": Case(
        op("Interpolate", "x", "y", scale=[0.1, 1.0]), [(1, 1, 4, 4)], raises=r"resize \(4, 4\) to \(0, 4\)"
    ),
    "no window": Case(op("OverhangingMaxPool", "x", "y", kernel=3, stride=2), [(1, 1, 1, 4)], raises="spans 3"),
    "rank": Case(op("AdaptiveAveragePool", "x", "y", output_size=[2]), [(1, 1, 4, 4)], raises="has 1 value"),
    "adaptive, channels last": Case(
        op("AdaptiveMaxPool", "x", "y", output_size=[2], order="NHWC"),
        [(2, 5, 3)],
        lambda x: np.stack([x[:, :3].max(1), x[:, 2:].max(1)], 1),
    ),
    "empty batch": Case(op("Interpolate", "x", "y", size=[3, 3]), [(0, 1, 2, 2)], lambda x: np.empty((0, 1, 3, 3))),
}


@pytest.mark.parametrize("case", DIRECT.values(), ids=list(DIRECT))
def test_edges(case, device):
    check(case, device)


@pytest.mark.parametrize("method", ["sum", "mean", "sqrt", "max", "first", "last"])
@pytest.mark.parametrize("count", [0, 2])
def test_pooling_no_rows_at_all(method, count, device):
    with bf.Workspace(device) as ws:
        ws.feed("x", np.empty((0, 3), "f"), [[0] * (count + 1)])
        result = ws.run(net(op("SequencePool", "x", "y", method=method, pad_value=7.0)), fetch="y")["y"]
    np.testing.assert_array_equal(result, np.full((count, 3), 7, "f"), strict=True)


def test_offsets_outlast_a_reshape_and_each_pool_takes_a_level(tmp_path, device):
    program = Program().feed("x", [-1, 2], lod_level=2)
    program.op("reshape2", "X=x", "Out=x", shape=[-1]).op("reshape2", "X=x", "Out=b", shape=[-1, 2])
    program.op("sequence_pool", "X=b", "Out=c", pooltype="SUM").op("sequence_pool", "X=c", "Out=d", pooltype="MAX")
    model = bf.load(program.op("sequence_pool", "X=x", "Out=wrong").save(tmp_path, "c", "d"), device)
    assert [spec.lod_level for spec in model.outputs.values()] == [1, 0]
    feeds = {"x": np.ones((5, 2), "f")}
    for lod, expected in (([[0, 1, 3], [0, 2, 2, 5]], [2, 3]), ([[0, 2, 2, 3], [0, 1, 4, 5]], [3, 0, 1])) * 2:
        assert model.run(feeds, {"x": lod})["d"][:, 0].tolist() == expected
    with pytest.raises(bf.DataError, match="end at row 5, but it has 10"):
        model.run(feeds, {"x": lod}, fetch=["wrong"])


def test_a_section_of_minus_one_takes_the_rest(tmp_path, device):
    program = Program().feed("x", [-1]).op("split", "X=x", "Out=a,b,c", sections=[2, -1, 1])
    model = bf.load(program.save(tmp_path, "a", "b", "c"), device)
    for size in (3, 6):
        parts = [part.tolist() for part in model.run({"x": np.arange(size, dtype="f")}).values()]
        assert parts == [[0, 1], list(range(2, size - 1)), [size - 1]]


def test_a_fill_takes_the_batch_size_of_its_input(tmp_path, device):
    program = Program().feed("x", [-1, 4])
    program.op("fill_constant_batch_size_like", "Input=x", "Out=y", shape=[1, -1], output_dim_idx=1, value=1.5)
    assert bf.load(program.save(tmp_path, "y"), device).run({"x": np.ones((3, 4), "f")})["y"].tolist() == [[1.5] * 3]


def test_output_size_chooses_among_the_sizes_of_a_transposed_convolution(tmp_path):
    program = Program().feed("x", [1, 1, 1, 2]).weight("w", np.ones((1, 1, 1, 1), "f"))
    program.op("conv2d_transpose", "Input=x Filter=w", "Output=y", strides=[2, 2], output_size=[1, 4])
    assert bf.load(program.save(tmp_path, "y")).run({"x": np.ones((1, 1, 1, 2), "f")})["y"].tolist() == [
        [[[1, 0, 1, 0]]]
    ]


@pytest.mark.parametrize(
    "last",
    [
        op("HardSwish", "c", "y"),
        op("Interpolate", "c", "y", method="nearest", scale=[2.3, 0.7]),
        op("Interpolate", "c", "y", method="nearest", size=[9, 50], align_corners=True),
        op("Interpolate", "c size", "y", half_pixel=True),
        op("Interpolate", "c", "y", scale=[1.5, 3.0]),
        op("OverhangingMaxPool", "c", "y", kernel=3, stride=2, ceil_mode=True),
        op("OverhangingMaxPool", "c", "y", kernel=1, stride=4, ceil_mode=True),
        op("OverhangingAveragePool", "c", "y", kernel=4, stride=3, legacy_pad=2),
        op("OverhangingAveragePool", "c", "y", kernel=4, stride=3, pad=1, ceil_mode=True, count_include_pad=True),
    ],
)
def test_tuned_kernels_agree_with_the_plain_ones(last, device):
    rng, results = np.random.default_rng(0), []
    feeds = {"x": rng.standard_normal((2, 64, 22, 23), "f"), "w": rng.standard_normal((37, 64, 1, 1), "f") / 4}
    for optimize in (False, True):
        with bf.Workspace(device, optimize=optimize) as ws:
            for name, value in (feeds | {"size": np.array([31, 7])}).items():
                ws.feed(name, value)
            results.append(ws.run(net(op("Conv", "x w", "c", kernel=1), last), 3, fetch="y")["y"])
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-5, strict=True)
