"""Each known step becomes operators, which give what torchvision or timm gives."""

import math

import numpy as np
import pytest

from support.images import encoded, picture
from support.transforms import assert_within, in_python, natively, streamed

torch = pytest.importorskip("torch")
v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
timm = pytest.importorskip("timm.data")

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")

PICTURES = [picture(0, 37, 52), picture(1, 45, 30), picture(2, 24, 24) // 2]
FILES = [encoded(pixels, "PNG") for pixels in PICTURES]
MODE, NORMAL = v1.InterpolationMode, ((0.5, 0.4, 0.3), (0.25, 0.5, 0.3))
LEVEL = 1 / 255 / 0.25  # one level, in the units of the normalised image

# Steps whose random numbers have no effect. Each takes v1 or v2.
FIXED = {
    "resize": lambda t: t.Resize(20),
    "resize bicubic": lambda t: t.Resize((41, 19), MODE.BICUBIC),
    "resize nearest": lambda t: t.Resize((21, 43), MODE.NEAREST),
    "centre crop": lambda t: t.CenterCrop((21, 33)),
    "fallback crop": lambda t: t.RandomResizedCrop(16, (1, 1), (3, 3)),
    "whole crop": lambda t: t.Compose([t.Resize((20, 20)), t.RandomCrop((26, 24), (1, 2, 3, 4), fill=(9, 8, 7))]),
    "pad": lambda t: t.Pad((1, 2, 3, 4), 200),
    "pad reflect": lambda t: t.Pad((3, 2), padding_mode="reflect"),
    "flips": lambda t: t.Compose([t.RandomHorizontalFlip(1), t.RandomVerticalFlip(0)]),
    "vertical flip": lambda t: t.RandomVerticalFlip(1),
    "rotation": lambda t: t.RandomRotation((20, 20), MODE.BILINEAR, fill=(1, 100, 200)),
    "rotation expanded": lambda t: t.RandomRotation((-33, -33), MODE.BICUBIC, expand=True),
    "rotation nearest": lambda t: t.RandomRotation((17, 17), center=(5, 9)),
    "affine": lambda t: t.RandomAffine((9, 9), None, (1.25, 1.25), (5, 5, -7, -7), MODE.BILINEAR, 77),
    "brightness": lambda t: t.ColorJitter(brightness=(1.25, 1.25)),
    "contrast": lambda t: t.ColorJitter(contrast=(0.5, 0.5)),
    "saturation": lambda t: t.ColorJitter(saturation=(1.75, 1.75)),
    "hue": lambda t: t.ColorJitter(hue=(-0.125, -0.125)),
    "grayscale": lambda t: t.Grayscale(),
    "grayscale 3": lambda t: t.Grayscale(3),
    "random grayscale": lambda t: t.RandomGrayscale(1),
    "invert": lambda t: t.RandomInvert(1),
    "equalize": lambda t: t.RandomEqualize(1),
    "autocontrast": lambda t: t.RandomAutocontrast(1),
    "posterize": lambda t: t.RandomPosterize(3, 1),
    "solarize": lambda t: t.RandomSolarize(100.5, 1),
    "sharpness": lambda t: t.RandomAdjustSharpness(2, 1),
    "blur": lambda t: t.GaussianBlur((3, 7), (1.5, 1.5)),
    "apply": lambda t: t.Compose([t.RandomApply([t.RandomInvert(1)], 1), t.RandomApply([t.Pad(2)], 0)]),
    "choice": lambda t: t.RandomChoice([t.Resize((9, 9)), t.CenterCrop(9), t.RandomInvert(1)], [0, 1, 0]),
}
ON_TENSORS = [name for name in FIXED if not name.startswith(("rot", "aff", "bri", "con", "sat", "hue", "sharp"))]


@pytest.mark.parametrize("t", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", FIXED)
def test_a_step_is_within_two_levels(name, t):
    assert_within(natively(FILES, FIXED[name](t)), in_python(PICTURES, FIXED[name](t)), 2)


@pytest.mark.parametrize("name", ON_TENSORS)
def test_a_step_on_a_uint8_tensor(name):
    transform = v2.Compose([v2.ToImage(), FIXED[name](v2)])
    assert_within(natively(FILES, transform), in_python(PICTURES, transform), 2)


@pytest.mark.parametrize("name", ["resize", "centre crop", "pad", "flips", "blur"])
def test_a_step_on_a_normalised_tensor(name):
    transform = v1.Compose([v1.ToTensor(), v1.Normalize(*NORMAL), FIXED[name](v1)])
    assert_within(natively(FILES, transform), in_python(PICTURES, transform), 2 * LEVEL)


@pytest.mark.parametrize("name", ["resize", "pad", "rotation nearest", "contrast", "hue", "grayscale 3", "blur"])
def test_a_step_on_gray_pixels(name):
    gray, transform = np.stack([picture(i, 28, 28)[..., 0] for i in range(2)]), FIXED[name](v1)
    assert_within(streamed(gray, transform)[0]["image"], in_python(gray, transform), 2)


CONVERSIONS = {
    "v1": [v1.ToTensor(), v1.Normalize(*NORMAL), v1.Normalize([0.1], [2])],
    "v1 bytes": [v1.PILToTensor(), v1.ToPILImage(), v1.PILToTensor()],
    "v1 half": [v1.PILToTensor(), v1.ConvertImageDtype(torch.float16)],
    "v2": [v2.RGB(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*NORMAL), v2.ToPureTensor()],
    "v2 unscaled": [v2.PILToTensor(), v2.ToDtype(torch.float32), v2.Identity()],
    "sequential": [v1.ToTensor(), torch.nn.Sequential(v1.Normalize(*NORMAL), torch.nn.Identity())],
    "timm": [timm.transforms.MaybePILToTensor(), timm.transforms.MaybeToTensor()],
}


@pytest.mark.parametrize("steps", CONVERSIONS.values(), ids=list(CONVERSIONS))
def test_conversions_become_one_operator(steps):
    samples, operators = streamed(FILES, v1.Compose(steps))
    assert operators == ["DecodeImage", "CropMirrorNormalize"]
    assert_within(samples["image"], in_python(PICTURES, v1.Compose(steps)), 1e-3)


def test_timms_validation_transform(device):
    transform = timm.create_transform(16, interpolation="bicubic", mean=NORMAL[0], std=NORMAL[1])
    assert_within(natively(FILES, transform, device), in_python(PICTURES, transform), 2 * LEVEL)


def test_the_transforms_of_torchvisions_weights():
    from torchvision.models import EfficientNet_B0_Weights, ResNet50_Weights
    from torchvision.models.detection import FCOS_ResNet50_FPN_Weights

    sizes = {"crop_size": 16, "resize_size": 19}
    for transform in (
        ResNet50_Weights.DEFAULT.transforms(**sizes),
        v1.Compose([v1.PILToTensor(), EfficientNet_B0_Weights.DEFAULT.transforms(**sizes)]),
        FCOS_ResNet50_FPN_Weights.DEFAULT.transforms(),
    ):
        assert_within(natively(FILES, transform), in_python(PICTURES, transform), 2 * LEVEL)


def timm_policy(text, **settings):
    settings = {"translate_const": 7, "img_mean": (120, 110, 100), "interpolation": 3, **settings}
    make = timm.rand_augment_transform if text.startswith("rand") else timm.auto_augment_transform
    return make(text, settings)


def assert_same_counts(ours, theirs):
    """A chi-squared test of two histograms, at about five standard deviations."""
    statistic, freedom = ((ours - theirs) ** 2 / (ours + theirs)).sum(), len(ours) - 1
    assert statistic < freedom + 5 * math.sqrt(2 * freedom) + 5


# Steps with few possible results.
DISCRETE = {
    "crop": v1.RandomCrop(12, 1, padding_mode="edge"),
    "crop if needed": v2.RandomCrop((13, 11), pad_if_needed=True),
    "flips": v2.Compose([v2.RandomHorizontalFlip(0.3), v2.RandomVerticalFlip(0.6)]),
    "nested": v1.RandomApply([v1.RandomChoice([v1.RandomInvert(0.8), v1.RandomHorizontalFlip()], [3, 1])], 0.7),
    "order": v1.RandomOrder([v1.RandomInvert(1), v1.RandomSolarize(99, 1), v1.RandomPosterize(2, 1)]),
    "crops": v2.RandomChoice([v2.CenterCrop(8), v2.Resize((8, 8))], [1, 3]),
    "translation": v1.RandomAffine(0, (0.1, 0.2)),
    "RandAugment v1": v1.RandAugment(1, 20, fill=50),
    "RandAugment v2": v2.RandAugment(1, interpolation=MODE.BILINEAR),
    "TrivialAugmentWide": v2.TrivialAugmentWide(2),
    "timm": timm_policy("rand-m7-n1-p0.9"),
    "timm increasing": timm_policy("rand-m9-n1-p1-inc1", interpolation=2),
}


@pytest.mark.parametrize("transform", DISCRETE.values(), ids=list(DISCRETE))
def test_a_random_step_has_the_same_results_equally_often(transform):
    images = np.stack([picture(3, 12, 12)] * 500)
    theirs = np.stack(in_python(images, transform)).reshape(len(images), -1).astype(np.int16)
    ours = np.stack(natively(images, transform, batch_size=500)).reshape(theirs.shape)
    results = np.unique(theirs, axis=0)
    distances = [abs(samples[:, None] - results).max(axis=2) for samples in (ours, theirs)]
    assert distances[0].min(axis=1).max() <= 2
    assert_same_counts(*(np.bincount(d.argmin(axis=1), minlength=len(results)) for d in distances))


def erasing(step):
    return v1.Compose([v1.ToTensor(), step])


CONTINUOUS = {
    "resized crop": v2.RandomResizedCrop(8, (0.3, 1), (0.5, 3)),
    "jitter": v1.ColorJitter(0.5, 0.4, 0.8, 0.2),
    "rotation": v1.RandomRotation((-10, 50), MODE.BILINEAR),
    "affine": v2.RandomAffine((0, 30), (0.3, 0.1), (0.6, 1.1), (0, 20, -30, 0), MODE.BILINEAR),
    "perspective": v1.RandomPerspective(0.6, 0.7),
    "blur": v2.GaussianBlur(5, (0.3, 2)),
    "AutoAugment v1": v1.AutoAugment(),
    "AutoAugment v2": v2.AutoAugment(v2.AutoAugmentPolicy.SVHN),
    "erasing": erasing(v1.RandomErasing(0.7, (0.1, 0.4), (0.2, 1), (5, 0, -3))),
    "erasing with noise": erasing(v2.RandomErasing(1, value="random")),
    "timm erasing": erasing(timm.random_erasing.RandomErasing(0.8, mode="rand", max_count=3)),
    "timm AutoAugment": timm_policy("originalr-mstd0.5"),
    "timm weighted": timm_policy("rand-m6-mstd101-tweights"),
    "timm recipe": timm.create_transform(
        12, is_training=True, interpolation="random", auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25, re_mode="pixel"
    ),
}


def features(samples):
    """The mean and contrast of each channel of each quarter, in whole levels or in hundredths."""
    x = np.stack(samples)
    x = np.moveaxis(x, 3, 1).astype(float) if x.dtype == np.uint8 else x * 100
    quarters = x.reshape(len(x), 3, 2, x.shape[2] // 2, 2, -1)
    return np.hstack([statistic(quarters, axis=(3, 5)).reshape(len(x), -1) for statistic in (np.mean, np.std)])


@pytest.mark.parametrize("transform", CONTINUOUS.values(), ids=list(CONTINUOUS))
def test_a_random_step_has_the_same_distribution(transform):
    """Kolmogorov and Smirnov's test on each feature, which may be off by half a level."""
    images = np.stack([picture(4, 16, 20)] * 500)
    ours, theirs = features(natively(images, transform, batch_size=500)), features(in_python(images, transform))
    for a, b in ((ours, theirs), (theirs, ours)):
        for column, other in zip(np.sort(a, axis=0).T, np.sort(b, axis=0).T, strict=True):
            excess = np.arange(1, len(a) + 1) - np.searchsorted(other, column + 0.5, "right")
            assert excess.max() / len(a) < 2.2 * math.sqrt(2 / len(a))
