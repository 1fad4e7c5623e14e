"""The augmenting operators against torchvision and timm themselves, where those are installed."""

import random
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from support.images import levels, picture, run
from support.nets import op

transforms = pytest.importorskip("torchvision.transforms")
auto_augment = pytest.importorskip("timm.data.auto_augment")
torch = pytest.importorskip("torch")

IMAGE = picture(5, 60, 83) // 4 * 3
PILLOW = Image.fromarray(IMAGE)
FILL = (124, 116, 104)
F, MODES = transforms.functional, {"nearest": 0, "linear": 2, "cubic": 3}


def ours(type, count=1, image=IMAGE, **arguments):
    return run("cpu", [op(type, "x", "x", **arguments)], "x", x=np.stack([image] * count))


def assert_same_images(got, wanted, most=1):
    """Each result is one of the wanted images, and each of those is among the results."""
    distances = np.array([[levels(image, np.asarray(want)) for want in wanted] for image in got])
    assert distances.min(axis=0).max() <= most and distances.min(axis=1).max() <= most


@pytest.mark.parametrize("name", sorted(set(auto_augment.NAME_TO_OP) - {"GaussianBlurRand"}))
def test_each_of_timms_operations(name):
    for magnitude, (mode, resample) in zip((0, 4.5, 9, 13), [*MODES.items(), ("nearest", 0)], strict=True):
        settings = {"img_mean": FILL, "interpolation": resample, "translate_const": 30, "magnitude_max": 15}
        theirs, wanted = auto_augment.AugmentOp(name, 1.0, magnitude, settings), []
        for coin in (0.0, 1.0):
            with mock.patch.object(random, "random", return_value=coin):
                wanted.append(theirs(PILLOW))
        arguments = {"fill_values": FILL, "interp_type": mode, "translate_const": 30, "magnitude_max": 15}
        assert_same_images(ours("AutoAugment", 12, style="timm", policy=[f"{name} 1 {magnitude}"], **arguments), wanted)


def torchvisions_results(policy, name, bins, *size):
    magnitudes, signed = policy._augmentation_space(bins, *size)[name]
    signs, apply = (1, -1)[: 1 + signed], transforms.autoaugment._apply_op
    return [
        [apply(PILLOW, name, sign * magnitude, policy.interpolation, list(FILL)) for sign in signs]
        for magnitude in magnitudes.reshape(-1).tolist()
    ]


@pytest.mark.parametrize("name", transforms.RandAugment()._augmentation_space(2, (1, 1)))
def test_each_of_torchvisions_operations(name):
    for magnitude, wanted in enumerate(torchvisions_results(transforms.RandAugment(), name, 31, IMAGE.shape[:2])):
        got = ours("RandAugment", 12, operations=[name], num_ops=1, magnitude=magnitude, fill_values=FILL)
        assert_same_images(got, wanted)  # a factor's last bit may differ from torch.linspace's


def test_trivial_augment_gives_torchvisions_images():
    policy = transforms.TrivialAugmentWide()
    results = [each for name in policy._augmentation_space(4) for each in torchvisions_results(policy, name, 4)]
    got = ours("TrivialAugment", 1500, num_magnitude_bins=4, fill_values=FILL)
    assert_same_images(
        {image.tobytes(): image for image in got}.values(), [image for each in results for image in each]
    )


@pytest.mark.parametrize("mode", MODES)
def test_an_affine_warp(mode):
    arguments = {"degrees": 21, "scale": 1.25, "shear_x": 9, "shear_y": -14, "center": [20, 31], "fill_values": FILL}
    want = F.affine(PILLOW, 21, [0, 0], 1.25, [9, -14], MODES[mode], list(FILL), [20, 31])
    assert_same_images(ours("RandomAffine", interp_type=mode, **arguments), [want])


def test_blur_and_centre_crops():
    assert_same_images(ours("GaussianBlur", kernel_size=[23, 3], sigma=1.8), [F.gaussian_blur(PILLOW, [23, 3], 1.8)])
    for size in ([55, 80], [63, 88], [61, 50]):
        assert_same_images(ours("CenterCrop", size=size), [F.center_crop(PILLOW, size)], 0)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_a_random_crop_that_is_padded_twice(mode):
    torch.manual_seed(0)
    small, crop = IMAGE[:5, :6], transforms.RandomCrop((9, 6), [1, 2, 0, 0], True, padding_mode=mode)
    got = ours("RandomCrop", 99, small, size=[9, 6], padding=[1, 2, 0, 0], pad_if_needed=1, padding_mode=mode)
    assert {image.tobytes() for image in got} == {crop(Image.fromarray(small)).tobytes() for _ in range(99)}


RAMPS = np.stack([*np.mgrid[1:25, 1:61] * 4, np.full((24, 60), 255)], axis=2).astype(np.uint8)
RANDOM = {
    "RandomResizedCrop": ({"size": 4, "style": "torchvision"}, transforms.RandomResizedCrop(4)),
    "RandomPerspective": ({"interp_type": "linear"}, transforms.RandomPerspective(p=1)),
    "RandomAffine": (
        {"degrees": [-10, 40], "translate": [0.1, 0.3], "scale": [0.5, 1.2], "shear_x": [0, 30]},
        transforms.RandomAffine((-10, 40), (0.1, 0.3), (0.5, 1.2), (0, 30)),
    ),
    "ColorJitter": (
        {"brightness": [0.6, 1.4], "contrast": [0.6, 1.4], "saturation": [0.6, 1.4], "hue": [-0.1, 0.1]},
        transforms.ColorJitter(0.4, 0.4, 0.4, 0.1),
    ),
    "RandomErasing": ({}, lambda x: F.to_pil_image(transforms.RandomErasing(1)(F.pil_to_tensor(x)))),
}


@pytest.mark.parametrize("type", RANDOM)
def test_free_parameters_give_the_same_mean_image(type):
    torch.manual_seed(0)
    (arguments, theirs), count = RANDOM[type], 1500
    got, want = ours(type, count, RAMPS, **arguments), np.stack([theirs(Image.fromarray(RAMPS)) for _ in range(count)])
    for moment in (1, 2):
        a, b = (got / 255) ** moment, (want / 255) ** moment
        assert (
            abs(a.mean(axis=0) - b.mean(axis=0)) <= 5 * np.sqrt((a.var(axis=0) + b.var(axis=0)) / count) + 1e-3
        ).all()
