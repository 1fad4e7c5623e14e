"""Detection operators together: what runs natively, what is compiled, what is refused, and the example."""

import json
import runpy

import numpy as np
import pytest
from PIL import Image

import blobflow as bf
from blobflow.runtime.execute.program import Program
from support import native
from support.cases import Case, check
from support.command import ROOT
from support.nets import net, op
from support.paddle import Program as PaddleProgram

SHAPES = ROOT / "tests/data/detection/shapes"


def rois(count, images=2):
    rng = np.random.default_rng(count)
    starts = rng.uniform(-3, 8, (count, 2))
    return np.column_stack([rng.integers(images, size=count), starts, starts + rng.uniform(0, 9, (count, 2))]).astype(
        "f"
    )


NATIVE = {
    "RoIAlign": ({"pooled_h": 3, "pooled_w": 2}, [(2, 133, 7, 9), rois(9)]),
    "RoIPool": ({"pooled_h": 3, "pooled_w": 2}, [(2, 40, 7, 9), rois(9)]),
    "GridSample": ({"padding": "reflection"}, [(2, 19, 5, 4), (2, 3, 7, 2)]),
    "DeformableConv": ({"offset_group": 2}, [(2, 36, 6, 5), (5, 36, 2, 2), (2, 16, 5, 4), (2, 8, 5, 4)]),
    "DecodeBoxes": ({}, [(2, 21, 4), (21, 4), (4,)]),
    "BBoxTransform": ({}, [rois(9), (9, 8), np.array([[9, 12, 1.5], [7, 7, 1]], "f")]),
    "YoloBoxes": ({"classes": 3, "iou_weight": 0.4}, [(2, 18, 3, 5), np.full((2, 2), 40), (2, 2)]),
    "AnchorGrid": ({"clip": "all"}, [(3, 4), (4,), (1, 1, 5, 6), (1, 1, 20, 30)]),
}


@pytest.mark.parametrize("kind", NATIVE)
def test_an_operator_runs_natively_as_it_does_in_numpy(kind, launches, monkeypatch):
    native.use_threads(monkeypatch, 3)
    (arguments, inputs), rng = NATIVE[kind], np.random.default_rng(0)
    feeds = {f"x{i}": rng.standard_normal(x, "f") if isinstance(x, tuple) else x for i, x in enumerate(inputs)}
    ops = [op(kind, " ".join(feeds), "y z" if kind == "YoloBoxes" else "y", **arguments)]
    got, want = (native.results(ops, feeds, ops[0].output, optimize=optimize) for optimize in (True, False))
    native.assert_close(got, want)
    assert launches.computed == {kind} and not launches.declined


def test_a_new_number_of_detections_compiles_nothing(launches, monkeypatch):
    """A few small numbers choose other kernels, and are compiled once each."""
    compiled, lower = [], Program._lowered
    monkeypatch.setattr(Program, "_lowered", lambda *given, **hot: compiled.append(1) or lower(*given, **hot))
    source = net(
        op("BoxWithNMSLimit", "scores boxes", "kept_scores kept classes", cls_agnostic_bbox_reg=1),
        op("RoIAlign", "x kept", "pooled", pooled_h=2, pooled_w=2, spatial_scale=0.01),
        op("FC", "pooled w b", "y"),
    )
    feeds = native.normal(x=(1, 8, 5, 5), w=(3, 32), b=(3,))
    feeds["boxes"] = np.arange(80, dtype="f")[:, None] * 5 + np.array([0, 0, 3, 3], "f")
    with bf.Workspace() as ws, bf.Workspace(optimize=False) as plain:
        native.run_in(ws, net(), feeds, ()), native.run_in(plain, net(), feeds, ())

        def run(count):
            scores = {"scores": (np.arange(80) < count).astype("f")[:, None].repeat(2, 1)}
            got, want = (native.run_in(each, source, scores, ["y"]) for each in (ws, plain))
            assert got["y"].shape == (count, 3)
            native.assert_close(got, want)

        for count in [*range(10)] * 2:
            run(count)
        before = len(compiled)
        for count in np.random.default_rng(0).permutation(160) % 80:
            run(count)
    assert len(compiled) == before and {"RoIAlign", "FC"} <= launches.computed


X, FAR = (2, 3, 4, 4), np.array([[0, 0, 0, 1e9, 1]], "f")
REFUSED = {
    "no such image": Case(
        op("RoIAlign", "x r", "y"), [X, rois(9, 5)], raises=r"image . at position . is outside \[0, 2"
    ),
    "huge RoI": Case(op("RoIAlign", "x r", "y"), [X, FAR], raises="RoI 0 .* past the limit"),
    "RoI of NaN": Case(op("RoIPool", "x r", "y"), [X, np.array([[0, np.nan, 1, 0, 1]], "f")], raises="not finite"),
    "rotated RoIs": Case(op("RoIAlign", "x r", "y"), [X, (3, 6)], raises="needs 4 or 5 columns"),
    "upright boxes": Case(op("BoxWithNMSLimit", "s b", "x y z", rotated=1), [(3, 2), (3, 8)], raises=r"needs \(3, 10"),
    "angles": Case(
        op("GenerateProposals", "s d i a", "y z", angle_bound_hi=0),
        [X, (2, 15, 4, 4), (2, 3), (3, 5)],
        raises="90 degrees apart",
    ),
    "huge bins": Case(op("RoIAlignRotated", "x r", "y"), [X, np.float32([[0, 0, 300, 1, 0]])], raises="limit of 256"),
    "splits": Case(
        op("BoxWithNMSLimit", "s b n", "x y z"), [(3, 2), (3, 8), np.array([4, -1], "f")], raises="add up to the 3 rows"
    ),
    "counts": Case(op("CountsToImages", "x n", "y"), [(3, 4), np.array([1, 1])], raises="add up to the 3 rows"),
    "no LoD": Case(op("LoDToCounts", "x", "y"), [(3, 4)], raises="X has no LoD"),
    "scores": Case(op("MulticlassNMS", "b s", "y"), [(1, 5, 4), (1, 5, 2)], raises=r"needs \(1, 2, 4\)"),
    "offsets": Case(
        op("DeformableConv", "x w o", "y"), [X, (1, 3, 3, 3), (2, 9, 2, 2)], raises=r"needs \(2, 18, 2, 2\)"
    ),
    "levels": Case(op("DistributeFpnProposals", "r", "a b"), [(3, 5)], raises="its levels need 5"),
    "permutation": Case(op("BatchPermutation", "x i", "y"), [(2, 3), np.array([0, 2])], raises="index 2"),
}


@pytest.mark.parametrize("case", REFUSED.values(), ids=list(REFUSED))
def test_bad_input_is_refused(case, device):
    check(case, device)


def test_sampling_far_outside_or_at_nan_gives_zeros_and_ties_go_to_even_cells(device):
    x = np.array([[[np.inf, 1, 2, 3]]], "f")
    grid = np.array([np.nan, -1e30, np.inf, 0, 0.5], "f").reshape(1, 5, 1)
    check(Case(op("GridSample", "x g", "y", method="nearest"), [x, grid], lambda *_: [[[0, 0, 0, 2, 2]]]), device)


def test_too_many_priors_are_refused_before_they_are_made(tmp_path):
    sizes = {"variances": [1.0] * 4, "fixed_sizes": [4.0], "fixed_ratios": [1.0], "densities": [1 << 20]}
    program = PaddleProgram().feed("x", [1, 1, 2, 2])
    program.op("density_prior_box", "Input=x Image=x", "Boxes=y Variances=v", **sizes)
    with pytest.raises(bf.NetError, match="needs 1 to 16,384"):
        bf.load(program.save(tmp_path, "y"))


def test_the_example_finds_the_drawn_shapes(tmp_path):
    main = runpy.run_path(str(ROOT / "examples/detect_objects.py"))["main"]
    main(SHAPES / "model", SHAPES / "photos", tmp_path / "boxes.jsonl", tmp_path / "result.png")
    lines = list(map(json.loads, (tmp_path / "boxes.jsonl").read_text().splitlines()))
    truth = json.loads((SHAPES / "truth.json").read_text())
    assert [line["photo"] for line in lines] == list(truth)
    for line in lines:
        assert len(line["objects"]) == len(truth[line["photo"]])
        for kind, *box in truth[line["photo"]]:
            nearest = min(line["objects"], key=lambda found: abs(np.subtract(found["box"], box)).max())
            assert nearest["label"] == ("circle", "square", "triangle")[kind]
            np.testing.assert_allclose(nearest["box"], box, atol=8)
    with Image.open(tmp_path / "result.png") as picture:
        assert picture.size == (300 + 240 + 320 + 8, 240)


EMPTY = {
    "GridSample": ([(0, 2, 3, 3), (0, 4, 5, 2)], (0, 2, 4, 5)),
    "DeformableConv": ([(0, 2, 3, 3), (5, 2, 2, 2), (0, 8, 2, 2)], (0, 5, 2, 2)),
    "RoIPool": ([(1, 2, 3, 3), (0, 5)], (0, 2, 1, 1)),
    "PSRoIAveragePool": ([(1, 2, 3, 3), (0, 4)], (0, 2, 1, 1)),
    "DecodeBoxes": ([(0, 3, 4), (0, 1, 4)], (0, 3, 4)),
    "ClipBoxes": ([(0, 3, 4), (0, 3)], (0, 3, 4)),
    "BoxOverlaps": ([(3, 4), (0, 4)], (3, 0)),
    "CollectRegions": ([(0, 4), (0, 1), np.zeros((3, 2), "i")], (0, 4)),
}


@pytest.mark.parametrize("kind", EMPTY)
def test_no_rows(kind, device):
    (inputs, shape), arguments = EMPTY[kind], {"limit": 5} if kind == "CollectRegions" else {}
    names = " ".join(f"x{i}" for i in range(len(inputs)))
    check(Case(op(kind, names, "y", **arguments), inputs, lambda *_: np.empty(shape)), device)
