"""Resize, RandomResizedCrop, Flip, CoinFlip and CropMirrorNormalize, on fed data."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import blobflow as bf
from blobflow.operators.images.resizing import RandomResizedCrop
from blobflow.operators.images.views import WARP_SOURCE
from blobflow.operators.images.warp import warp_table
from blobflow.readers.transforms.addressed import GATHER_SOURCE
from blobflow.runtime.transforms.sample_context import RngKey
from support.cases import Case, check
from support.images import CONFORMANCE, interpolated, levels, picture, resized, run
from support.nets import net, op

EXPECTED = np.load(CONFORMANCE / "expected.npz")
RECORDED = [EXPECTED[f"rgb/{i}"] for i in range(13)]
BATCH = np.stack([picture(i, 6, 8) for i in range(3)])
PLANES = BATCH.transpose(0, 3, 1, 2)
COINS = np.array([1, 0, 1], np.int32)
SIDES = st.integers(1, 70)


def test_resizing_the_recorded_images(device):
    ops = [op("Resize", "x", "fixed", size=[24, 30]), op("Resize", "x", "shorter", shorter=20)]
    fixed, shorter = run(device, ops, "fixed", "shorter", x=RECORDED)
    assert levels(fixed, EXPECTED["resize_pillow"]) <= 1
    for i, image in enumerate(shorter):
        assert levels(image, resized(RECORDED[i], *EXPECTED[f"resize_shorter/{i}"].shape[:2])) <= 1


def test_normalising_the_recorded_images(device):
    normalise = op(
        "CropMirrorNormalize", "x m px py", "y", crop=[16, 19], mean=EXPECTED["cmn_mean"], std=EXPECTED["cmn_std"]
    )
    py, px = EXPECTED["cmn_crop_pos"].T
    assert (
        levels(run(device, [normalise], "y", x=RECORDED, m=EXPECTED["cmn_mirror"], px=px, py=py), EXPECTED["cmn"])
        < 1e-6
    )


@given(before=st.tuples(SIDES, SIDES), after=st.tuples(SIDES, SIDES), channels=st.integers(1, 6), planar=st.booleans())
def test_any_resize_is_within_a_level_of_pillow(device, before, after, channels, planar):
    planes = np.random.default_rng(before).integers(0, 256, (channels, *before), np.uint8)
    want = np.stack([resized(plane, *after) for plane in planes], axis=0 if planar else 2)
    resize = op("Resize", "x", "y", size=after, input_layout="CHW" if planar else "HWC")
    assert levels(run(device, [resize], "y", x=planes if planar else planes.transpose(1, 2, 0)), want) <= 1


@pytest.mark.parametrize("size", [(13, 29), (50, 20), (121, 130)])
def test_the_other_filters(device, size):
    x = picture(0, 50, 61)

    def ours(x=x, **arguments):
        return run(device, [op("Resize", "x", "y", size=size, **arguments)], "y", x=x)

    assert levels(ours(antialias=False), interpolated(x, *size, area=False)) <= 1
    assert levels(ours(interp_type="area"), interpolated(x, *size, area=True)) <= 1
    rows, columns = ((2 * np.arange(out) + 1) * side // (2 * out) for side, out in zip(x.shape, size, strict=False))
    assert np.array_equal(ours(interp_type="nearest"), x[rows][:, columns])
    floats = x[..., 0].astype(np.float32) / 255
    assert levels(ours(floats), resized(floats, *size, Image.BILINEAR)) < 1e-5


@pytest.mark.parametrize(
    "arguments, shape",
    [
        ({"resize_shorter": 10}, (10, 17)),
        ({"shorter": 10, "rounding": "truncate"}, (10, 16)),
        ({"shorter": 10, "max_size": 15}, (9, 15)),
        ({"resize_longer": 10}, (6, 10)),
        ({"resize_x": 25}, (15, 25)),
        ({"resize_y": 60}, (60, 100)),
        ({"resize_y": 4, "resize_x": 5.0}, (4, 5)),
        ({"size": 7}, (7, 7)),
    ],
)
def test_the_ways_to_give_a_size(arguments, shape):
    x, resize = np.stack([picture(0, 30, 50)] * 2), op("Resize", "x", "y", **arguments)
    assert run("cpu", [resize], "y", x=x).shape == bf.infer(net(resize), {"x": x})["y"].shape == (2, *shape, 3)


def cmn(inputs="x", **arguments):
    return op("CropMirrorNormalize", inputs, "y", **arguments)


def where(coins, a, b):
    return np.where(coins[:, None, None, None], a, b)


CASES = {
    "flip": Case(op("Flip", "x", "y"), [BATCH], lambda x: x[:, :, ::-1]),
    "flip one image": Case(op("Flip", "x", "y", vertical=1), [BATCH[0]], lambda x: x[::-1, ::-1]),
    "flip nothing": Case(op("Flip", "x", "y", horizontal=0), [BATCH], lambda x: x),
    "flip a mask": Case(op("Flip", "x", "y"), [BATCH[0, ..., 0].astype(np.int64) << 40], lambda x: x[:, ::-1]),
    "flip planes": Case(op("Flip", "x", "y", input_layout="CHW"), [PLANES / 7], lambda x: x[..., ::-1]),
    "flip by sample": Case(
        op("Flip", "x h v", "y"), [BATCH, COINS, COINS == 0], lambda x, h, v: where(h, x[:, :, ::-1], x[:, ::-1])
    ),
    "flip no images": Case(op("Flip", "x", "y"), [BATCH[:0]], lambda x: x),
    "too few coins": Case(op("Flip", "x h", "y"), [BATCH, COINS[:2]], raises="horizontal has 2 values for 3 images"),
    "not images": Case(op("Flip", "x", "y"), [(5,)], raises="neither HWC nor a batch"),
    "defaults": Case(cmn(), [BATCH], lambda x: x.transpose(0, 3, 1, 2).astype(np.float32)),
    "formula": Case(
        cmn(mean=[1, 2, 3], std=[2.0, 4.0, 5.0], scale=3, shift=0.5, output_layout="HWC", mirror=1),
        [BATCH],
        lambda x: 3 * (x[:, :, ::-1] - [1.0, 2.0, 3.0]) / [2, 4, 5] + 0.5,
    ),
    "from planes": Case(
        cmn(mean=[1, 2, 3], input_layout="CHW", output_layout="HWC", crop_h=2, crop_w=3, crop_pos_y=1),
        [PLANES.astype(np.float32) / 3],
        lambda x: x.transpose(0, 2, 3, 1)[:, 4:, 3:6] - [1, 2, 3],
    ),
    "gray": Case(cmn(input_layout="HW", std=2), [BATCH[..., 0]], lambda x: x[:, None] / 2),
    "halves to even": Case(cmn(crop=[5, 3], rounding="even"), [BATCH], lambda x: PLANES[:, :, :5, 2:5] * 1.0),
    "half precision": Case(cmn(dtype="float16", std=4), [BATCH], lambda x: PLANES / 4),
    "bytes saturate": Case(cmn(dtype="uint8", mean=99, scale=3), [BATCH], lambda x: ((PLANES - 99.0) * 3).clip(0, 255)),
    "padding": Case(
        cmn("x m", crop=[4, 11], crop_pos_x=0, out_of_bounds_policy="pad", fill_values=-1, mean=1, output_layout=""),
        [BATCH, COINS],
        lambda x, m: where(m, (y := np.pad(x[:, 1:5], [(0, 0), (0, 0), (0, 3), (0, 0)]) - 1.0)[:, :, ::-1], y),
    ),
    "padding around": Case(
        cmn(crop=[8, 12], out_of_bounds_policy="pad"),
        [BATCH],
        lambda x: np.pad(PLANES, [(0, 0), (0, 0), (1, 1), (2, 2)]) * 1.0,
    ),
    "trimming": Case(
        cmn(crop=[4, 11], out_of_bounds_policy="trim_to_shape"), [BATCH], lambda x: PLANES[:, :, 1:5] * 1.0
    ),
    "a fourth channel": Case(
        cmn(pad_output=1, output_layout="HWC"), [BATCH], lambda x: np.pad(x, [(0, 0)] * 3 + [(0, 1)]) * 1.0
    ),
    "crop too large": Case(cmn(crop=7), [BATCH], raises="crop's H is 7, but the images' is 6"),
    "wrong channels": Case(cmn(mean=[1, 2, 3]), [PLANES], raises="8 channels.*\n(.*\n)*.*input_layout"),
    "position outside": Case(cmn("x m p", crop=2), [BATCH, COINS, COINS * 2.0], raises="sample 0: .* from 0 to 1"),
    "zero std": Case(cmn(std=[1, 0, 1]), [BATCH], raises="std must not be 0"),
    "no size": Case(op("Resize", "x", "y"), [BATCH], raises="exactly one of"),
    "two sizes": Case(op("Resize", "x", "y", size=2, shorter=2), [BATCH], raises="exactly one of"),
    "three sides": Case(op("Resize", "x", "y", size=[2, 2, 2]), [BATCH], raises="one number or two"),
    "no pixels": Case(op("Resize", "x", "y", size=2), [BATCH[:, :0]], raises="sample 0: the image has no pixels"),
    "backward range": Case(op("RandomResizedCrop", "x", "y", size=2, random_area=[1, 0]), [BATCH], raises="low, high"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_case(case, device):
    check(case, device)


def test_ragged_images_are_checked_one_by_one(device):
    with pytest.raises(bf.DataError, match="sample 1: the image is 6 high and 8 wide, too small"):
        run(device, [cmn(crop=9)], "y", x=[picture(0), BATCH[0]])
    with pytest.raises(bf.DataError, match="sample 1: it has 1 channels, and the first has 3"):
        run(device, [op("Resize", "x", "y", size=2)], "y", x=[BATCH[0], BATCH[0, ..., :1]])


def test_the_static_layout_is_honoured_and_passed_on(device):
    ops = [cmn(), op("Flip", "y", "z"), op("Resize", "z", "small", size=[3, 4])]
    assert np.array_equal(run(device, ops, "z", x=BATCH), PLANES[..., ::-1])
    assert str(bf.infer(net(*ops), {"x": BATCH})["small"]) == "float32 (3, 3, 3, 4) CHW"
    with pytest.raises(bf.ShapeError, match="layout WHC, but must have one of HWC, CHW, HW"):
        bf.infer(net(*ops), {"x": bf.Spec(BATCH.shape, np.uint8, layout="WHC")})


def windows(height, width, count=4000, **arguments):
    crop = RandomResizedCrop(size=1, **arguments)
    return crop.windows(RngKey(0, 0, np.arange(count)), np.tile([height, width], (count, 1)))


def test_windows_are_drawn_as_in_dali():
    corners, sizes = windows(375, 500)
    assert (corners >= 0).all() and (corners + sizes <= [375, 500]).all()
    assert abs(sizes.prod(axis=1).mean() / (375 * 500) - 0.43) < 0.02
    assert (sizes[:, 1] / sizes[:, 0]).min() >= 3 / 4 and (sizes[:, 1] / sizes[:, 0]).max() <= 4 / 3
    assert np.abs(((corners + sizes / 2) / [375, 500]).mean(axis=0) - 0.5).max() < 0.01
    corners, sizes = windows(20, 1000)
    assert (sizes == [20, 26]).all() and corners[:, 1].min() < 9 and corners[:, 1].max() > 965
    assert (windows(1, 1)[1] == 1).all()


def test_a_random_crop_is_a_window_resized_and_the_same_on_every_device(device):
    crop, images = op("RandomResizedCrop", "x", "y", size=[20, 24], seed=5), list(map(picture, range(9)))
    extents = np.array([image.shape[:2] for image in images])
    drawn = RandomResizedCrop(size=1, seed=5).windows(RngKey(0, 0, np.arange(9)), extents)
    for got, image, (y, x), (h, w) in zip(run(device, [crop], "y", x=images), images, *drawn, strict=True):
        assert levels(got, resized(image[y : y + h, x : x + w], 20, 24)) <= 1


def test_coins_differ_by_run_seed_and_operator():
    twice = net(
        op("CoinFlip", "", "c", batch_size=4000), op("Copy", "c", "first"), op("CoinFlip", "", "c", batch_size=4000)
    )
    workspaces = [bf.Workspace(seed=seed) for seed in (0, 0, 1)]
    a, again, other, later = (ws.run(twice, fetch=["first", "c"]) for ws in (*workspaces, workspaces[0]))
    assert np.array_equal(a["c"], again["c"])
    for coins in (a["first"], other["c"], later["c"]):
        assert abs((coins == a["c"]).mean() - 0.5) < 0.04
    assert abs(run("cpu", [op("CoinFlip", "x", "c", probability=0.1)], "c", x=np.zeros(4000)).mean() - 0.1) < 0.02


@pytest.mark.parametrize("source, kernel", [(WARP_SOURCE, b"warp_uint8_float32"), (GATHER_SOURCE, b"gather")])
def test_the_cuda_sources_compile_with_nvrtc(source, kernel):
    core = pytest.importorskip("cuda.core")
    assert kernel in core.Program(source.read_text(), "c++", core.ProgramOptions(arch="sm_90")).compile("cubin").code


def test_both_kernels_read_the_same_columns():
    columns = re.findall(r"\b([A-Z_]+) = (\d+)", WARP_SOURCE.read_text().split("};")[0])
    assert len(columns) == 16 and all(getattr(warp_table, name) == int(number) for name, number in columns)
