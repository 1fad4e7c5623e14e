"""The augmenting operators with their randomness free: distributions, masks and boxes, and running in a reader."""

import collections

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import blobflow as bf
from blobflow.readers.formats.caffe2.tensor_protos import encode
from support.databases import reading, write
from support.images import encoded, levels, picture, run
from support.nets import host, op

IMAGE = picture(3, 20, 30) // 2 + 30
PILLOW = Image.fromarray(IMAGE)


def copies(count, image=IMAGE):
    return np.broadcast_to(image, (count, *image.shape)).copy()


def shares(batch, *images):
    """The share of a batch that equals each image."""
    counts = collections.Counter(sample.tobytes() for sample in batch)
    return np.array([counts[np.asarray(image).tobytes()] for image in images]) / len(batch)


def shifted(*matrix):
    return PILLOW.transform(PILLOW.size, Image.AFFINE, matrix)


def test_rand_augment_draws_operations_and_signs_evenly():
    got = run("cpu", [op("RandAugment", "x", "x", num_ops=1, magnitude=15)], "x", x=copies(4000))
    plain = [PILLOW, ImageOps.autocontrast(PILLOW), ImageOps.equalize(PILLOW), ImageOps.posterize(PILLOW, 6)]
    signed = []
    for sign in (-1, 1):
        kinds = ImageEnhance.Brightness, ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Sharpness
        signed += [kind(PILLOW).enhance(1 + float(np.float32(0.45)) * sign) for kind in kinds]
        signed += [PILLOW.rotate(15 * sign), shifted(1, 0.15 * sign, 0, 0, 1, 0), shifted(1, 0, 0, 0.15 * sign, 1, 0)]
        signed += [shifted(1, 0, 6 * sign, 0, 1, 0), shifted(1, 0, 0, 0, 1, 4 * sign)]
    found = shares(got, *plain, ImageOps.solarize(PILLOW, 127.5), *signed)
    assert found.sum() == pytest.approx(1) and np.abs(found * 14 - ([1] * 5 + [0.5] * 18)).max() < 0.2


def test_timms_weights_draw_no_operation_twice():
    arguments = {"operations": ["Invert", "Identity", "PosterizeOriginal"], "weights": [2.0, 1.0, 1.0], "magnitude": 5}
    got = run("cpu", [op("RandAugment", "x", "x", style="timm", op_probability=1, **arguments)], "x", x=copies(2000))
    found = shares(got, ~IMAGE, IMAGE & 252, ~IMAGE & 252, ~(IMAGE & 252))
    assert np.abs(found - [5 / 12, 2 / 12, 3 / 12, 2 / 12]).max() < 0.03


@pytest.mark.parametrize("std, mean, spread", [(1.0, 5, 1), (np.inf, 2.5, 5 / 12**0.5)])
def test_timms_magnitudes_are_noisy(std, mean, spread):
    policy = op(
        "RandAugment", "x", "x", style="timm", operations=["SolarizeAdd"], num_ops=1, magnitude=5, magnitude_std=std
    )
    added = run("cpu", [policy], "x", x=np.zeros((4000, 1, 1, 3), np.uint8))[:, 0, 0, 0]
    magnitudes = (added[added > 0] + 0.5) / 11
    assert abs(len(magnitudes) / 4000 - 0.5) < 0.03
    assert abs(magnitudes.mean() - mean) < 0.1 and abs(magnitudes.std() - spread) < 0.07


def test_auto_augment_takes_a_sub_policy_in_order():
    policy = op("AutoAugment", "x", "x", policy=["Posterize 0.6 9, Invert 1 0", "Equalize 0.2 0"])
    found = shares(run("cpu", [policy], "x", x=copies(2000)), ~(IMAGE & 240), ~IMAGE, ImageOps.equalize(PILLOW), IMAGE)
    assert np.abs(found - [0.3, 0.2, 0.1, 0.4]).max() < 0.03


def test_color_jitter_takes_its_steps_in_any_order():
    def jittered(*kinds):
        return kinds[1](kinds[0](PILLOW).enhance(1.75)).enhance(1.75)

    kinds = ImageEnhance.Brightness, ImageEnhance.Contrast
    got = run(
        "cpu", [op("ColorJitter", "x", "x", brightness=1.75, contrast=1.75, probability=0.8)], "x", x=copies(2000)
    )
    assert np.abs(shares(got, jittered(*kinds), jittered(*kinds[::-1]), IMAGE) - [0.4, 0.4, 0.2]).max() < 0.03


def test_a_random_crop_takes_every_position_alike():
    wide = np.pad(IMAGE, [(1, 1), (1, 1), (0, 0)])
    got = run("cpu", [op("RandomCrop", "x", "x", size=[20, 30], padding=1)], "x", x=copies(2000))
    assert (
        np.abs(shares(got, *(wide[y : y + 20, x : x + 30] for y in range(3) for x in range(3))) - 1 / 9).max() < 0.025
    )


def test_choices_and_uniform_numbers():
    ops = [
        op("RandomChoice", "x", "on", weights=[0.5, 0.5]),
        op("RandomChoice", "x on", "a b", weights=[1.0, 3.0]),
        op("Uniform", "x", "u", range=[2, 4]),
    ]
    on, a, b, u = run("cpu", ops, "on", "a", "b", "u", x=np.zeros(4000))
    assert np.array_equal(a + b, on) and abs(a.mean() - 0.125) < 0.02 and abs(b.mean() - 0.375) < 0.02
    assert np.abs(np.quantile(u, [0, 0.25, 0.5, 1]) - [2, 2.5, 3, 4]).max() < 0.06


def test_erasing_fills_one_rectangle_of_a_copy(device):
    x, name = np.full((300, 3, 24, 40), 9, np.float32), {"input_layout": "CHW", "probability": 0.8, "seed": 1}
    ops = [
        op("RandomErasing", "x", mode, mode=mode, fill_values=[1, 2, 3], **name) for mode in ("const", "rand", "pixel")
    ]
    same, const, rand, pixel = run(device, ops, "x", "const", "rand", "pixel", x=x)
    erased = const[:, 0] == 1
    assert np.array_equal(same, x) and np.array_equal(const, np.where(erased[:, None], [[[1]], [[2]], [[3]]], x))
    assert np.array_equal(erased, erased.any(axis=1)[:, None] & erased.any(axis=2)[..., None])
    areas = erased.mean(axis=(1, 2))
    assert abs((areas > 0).mean() - 0.8) < 0.06 and abs(areas[areas > 0].mean() - 0.17) < 0.02
    noise = pixel.transpose(1, 0, 2, 3)[:, erased]
    assert abs(noise.mean()) < 0.02 and np.abs(np.cov([*noise, np.roll(noise[0], 1)]) - np.eye(4)).max() < 0.03
    assert all(len(set(image[0][where])) <= 1 for image, where in zip(rand, erased, strict=True))
    assert np.array_equal(rand[:, 2] != 9, erased)


@pytest.mark.parametrize("type", ["MixUp", "CutMix"])
@pytest.mark.parametrize("style, mode", [("torchvision", "batch"), ("timm", "elem")])
def test_mixed_labels_say_how_the_images_were_mixed(device, type, style, mode):
    labels = np.arange(200)
    x = np.broadcast_to(labels[:, None, None, None], (200, 3, 10, 18)).astype(np.float32)
    mix = op(type, "x l", "x l", num_classes=200, style=style, mode=mode, alpha=2, input_layout="CHW")
    images, mixed = run(device, [mix], "x", "l", x=x, l=labels)
    own, partners = mixed[labels, labels], labels[::-1] if style == "timm" else labels - 1
    assert np.allclose(own + mixed[labels, partners], 1) and np.allclose(
        images.mean(axis=(1, 2, 3)), mixed @ labels, 1e-4
    )
    assert (len(set(own)) == 1) == (mode == "batch") and own.min() < 1
    if (type, mode) == ("MixUp", "elem"):
        assert abs(own.mean() - 0.5) < 0.05 and abs(own.var() - 1 / 20) < 0.012


MOVES = [
    ("Resize", {"size": [50, 44], "interp_type": "nearest"}),
    ("RandomResizedCrop", {"size": 48, "random_area": [0.5, 1], "interp_type": "nearest", "style": "torchvision"}),
    ("Flip", {"vertical": 1}),
    (
        "CropMirrorNormalize",
        {"crop": [50, 44], "mirror": 1, "out_of_bounds_policy": "pad", "output_layout": "", "dtype": "uint8"},
    ),
    ("CenterCrop", {"size": [30, 70]}),
    ("PadBorder", {"padding": [1, 2, 3, 4]}),
    ("RandomCrop", {"size": [44, 40], "padding": 1, "pad_if_needed": 1}),
    ("RandomAffine", {"degrees": [-20, 20], "translate": 0.05, "scale": [0.8, 1], "shear_x": [-9, 9]}),
    ("RandomPerspective", {"distortion_scale": 0.3, "probability": 0.7}),
]


@pytest.mark.parametrize("type, arguments", MOVES, ids=[type for type, _ in MOVES])
def test_boxes_follow_their_pixels(device, type, arguments):
    x = np.zeros((8, 40, 60, 3), np.uint8)
    x[:, 12:26, 15:41] = 255
    boxes = [np.array([[15, 12, 41, 26], [-90, -90, -80, -80]][: i % 3], np.int32).reshape(-1, 4) for i in range(8)]
    ops = [op(type, "x", "x g", **arguments), op("MoveBoxes", "b g", "b")]
    for i, (image, moved) in enumerate(zip(*run(device, ops, "x", "b", x=x, b=boxes), strict=True)):
        assert moved.shape == (i % 3, 4) and not (moved[1:, 2:] - moved[1:, :2]).prod(axis=1).any()
        y, x = np.nonzero(image[..., 0])
        assert np.abs(moved[:1] - [x.min(), y.min(), x.max() + 1, y.max() + 1]).max(initial=0) < 1.3


def test_a_mask_with_the_same_seed_follows_its_image(device):
    ops = [
        op(type, name, name, seed=7, input_layout=layout, **arguments)
        for type, arguments in MOVES
        if type.startswith("Random")
        for name, layout in (("x", "HWC"), ("m", "HW"))
    ]
    x, m = run(device, ops, "x", "m", x=copies(5), m=copies(5)[..., 0].astype(np.int64) << 33)
    assert np.array_equal(m >> 33, x[..., 0]) and shares(x, x[0]) == 0.2


RECIPE = [
    op("DecodeImage", "x", "x"),
    op("RandomResizedCrop", "x", "x", size=24, interp_type="random", style="torchvision"),
    op("CoinFlip", "", "coin"),
    op("Flip", "x coin", "x"),
    op("RandAugment", "x", "x", style="timm", magnitude_std=0.5, interp_type="cubic", op_probability=1),
    op("CropMirrorNormalize", "x", "x", mean=128, std=64),
    op("RandomErasing", "x", "x", mode="pixel", probability=0.5),
]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    records = [encode(np.array(encoded(picture(i), "PNG"), object), np.array(i, np.int32)) for i in range(40)]
    return write(tmp_path_factory.mktemp("photos") / "db", records)


def epoch(path, device, *more, optimize=True, **arguments):
    with bf.Workspace(device, optimize=optimize) as ws:
        batches = list(bf.stream(reading(path, *RECIPE, *more, **arguments), workspace=ws))
        return [np.concatenate([host(batch[name]) for batch in batches]) for name in ("x", "label")]


def test_a_recipe_follows_the_record_on_every_device(photos, device):
    want, _ = epoch(photos, device, optimize=False, batch_size=40)
    got, order = epoch(photos, device, batch_size=7, shuffle=1)
    assert np.array_equal(got, want[order])
    # A level of difference in the resize can cross a later threshold, so a few pixels may be far apart.
    assert (np.abs(epoch(photos, "cpu")[0] - want) * 64 > 2).mean() < 1e-3


def test_policies_agree_between_devices(device):
    ops = [op("TrivialAugment", "x", "x", interp_type="random"), op("ColorJitter", "x", "x", hue=[-0.5, 0.5])]
    ops.append(op("RandAugment", "x", "x", style="timm", operations=["GaussianBlur", "Desaturate", "TranslateXRel"]))
    assert levels(run(device, ops, "x", x=copies(100)), run("cpu", ops, "x", x=copies(100))) == 0


def test_a_batch_takes_a_few_launches_whatever_it_drew(photos, simulated, cuda_as_plain_cpp):
    if not simulated.runs_cuda:
        pytest.skip("needs a C++ compiler")
    assert len(list(bf.stream(reading(photos, *RECIPE, batch_size=40, prefetch=0), "gpu"))) == 1
    passes = ["measure", "tabulate", "edit"] * 2
    assert cuda_as_plain_cpp == ["warp_uint8_uint8", *passes, "warp_uint8_float32", "edit"] and not simulated.downloads


def test_mixing_stays_inside_each_batch(photos):
    _, mixed = epoch(photos, "cpu", op("MixUp", "x label", "x label", num_classes=40), batch_size=8)
    rows = np.arange(40)
    assert np.allclose(mixed[rows, rows] + mixed[rows, rows // 8 * 8 + (rows - 1) % 8], 1)
    assert len(set(mixed[rows, rows])) == 5
