"""Each recipe as a user of torchvision, Albumentations or DALI would write it. blobflow takes torchvision's."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import blobflow as bf
from blobflow.tools.bench.harness import imported
from blobflow.tools.bench.loading.images.recipes.data import CIFAR_SIDE
from blobflow.tools.bench.photos import MEAN, SIZE, STD

_NORMAL = {"mean": (MEAN / 255).tolist(), "std": (STD / 255).tolist()}
# DINO's views, with six small ones: the side, the range of the area, and the probabilities of blur and solarization.
_VIEWS = [(SIZE, (0.4, 1.0), 1.0, 0.0), (SIZE, (0.4, 1.0), 0.1, 0.2), *[(96, (0.05, 0.4), 0.5, 0.0)] * 6]
_JITTER = (0.4, 0.4, 0.2, 0.1)
_SEGMENTATION_AREA = (0.25, 1.0)


@dataclass(frozen=True)
class Recipe:
    """`transforms` and `albumentations` give a transform for each view. `dali` takes `fn`, images and masks."""

    sides: tuple[int, ...]  # of its views
    batch_size: int
    transforms: Callable[[], list[Any]]
    albumentations: Callable[[], list[Any]] | None
    dali: Callable[..., list[Any]]


def _torchvision(module: str = "transforms") -> Any:
    imported("torchvision", "torchvision")
    return imported(f"torchvision.{module}", "torchvision")


def _compose(*steps: Any) -> Any:
    t = _torchvision()
    return t.Compose([*steps, t.ToTensor(), t.Normalize(**_NORMAL)])


def _albumentations() -> Any:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # it would ask PyPI for its latest version
    return imported("albumentations", "Albumentations")


def _albumentations_compose(*steps: Any) -> Any:
    a = _albumentations()
    return a.Compose([*steps, a.HorizontalFlip(), a.Normalize(**_NORMAL), a.ToTensorV2()])


def _dali_normalized(fn: Any, images: Any, **arguments: Any) -> Any:
    arguments.setdefault("mirror", fn.random.coin_flip())
    return fn.crop_mirror_normalize(images, mean=MEAN.tolist(), std=STD.tolist(), **arguments)


def _timm() -> list[Any]:
    imported("timm", "timm")
    transform = imported("timm.data", "timm").create_transform(
        SIZE,
        is_training=True,
        interpolation="bicubic",
        auto_augment="rand-m9-mstd0.5-inc1",
        re_prob=0.25,
        re_mode="pixel",
    )
    return [transform]


def timm_net(path: Any, batch_size: int) -> bf.Net:
    """The operators that timm's recipe is translated into, for a machine without timm."""
    net = bf.Net("timm")
    files, labels = net.read(path, batch_size=batch_size, shuffle=True)
    x = net.RandomResizedCrop(net.DecodeImage(files), size=SIZE, style="torchvision", interp_type="cubic")
    x = net.Flip(x, net.CoinFlip(files))
    x = net.RandAugment(x, style="timm", magnitude_std=0.5, interp_type="cubic", fill_values=MEAN.round().tolist())
    x = net.CropMirrorNormalize(x, mean=MEAN.tolist(), std=STD.tolist())
    x = net.RandomErasing(x, probability=0.25, mode="pixel", random_area=[0.02, 1 / 3])
    net.output(pixels=x, label=labels)
    return net


def _timm_dali(fn: Any, files: Any) -> list[Any]:
    """DALI's RandAugment applies both operations, where timm's applies each to half of the images. So it draws one."""
    from nvidia.dali import types
    from nvidia.dali.auto_aug.rand_augment import rand_augment

    x = fn.resize(fn.decoders.image_random_crop(files), size=[SIZE, SIZE], interp_type=types.INTERP_CUBIC)
    x = _dali_normalized(fn, rand_augment(x, n=1, m=27, shape=[SIZE, SIZE]))
    sides = fn.random.uniform(range=[0.15, 0.55], shape=[2]) * fn.random.coin_flip(probability=0.25)
    corner = fn.random.uniform(range=[0, 0.45], shape=[2])
    return [fn.erase(x, anchor=corner, shape=sides, axis_names="HW", normalized=True)]


def _cifar() -> list[Any]:
    t = _torchvision()
    return [_compose(t.RandomCrop(CIFAR_SIDE, padding=4), t.RandomHorizontalFlip())]


def _cifar_albumentations() -> list[Any]:
    a = _albumentations()
    return [_albumentations_compose(a.Pad(4), a.RandomCrop(CIFAR_SIDE, CIFAR_SIDE))]


def _cifar_dali(fn: Any, images: Any) -> list[Any]:
    padded = fn.crop(images, crop=[CIFAR_SIDE + 8] * 2, out_of_bounds_policy="pad")
    corner = {name: fn.random.uniform(range=[0, 1]) for name in ("crop_pos_x", "crop_pos_y")}
    return [_dali_normalized(fn, padded, crop=[CIFAR_SIDE] * 2, **corner)]


def _kernel_size(side: int) -> int:
    return side // 10 | 1


def _multi_crop() -> list[Any]:
    t = _torchvision()
    return [
        _compose(
            t.RandomResizedCrop(side, area, interpolation=t.InterpolationMode.BICUBIC),
            t.RandomHorizontalFlip(),
            t.RandomApply([t.ColorJitter(*_JITTER)], 0.8),
            t.RandomGrayscale(0.2),
            t.RandomApply([t.GaussianBlur(_kernel_size(side))], blur),
            t.RandomSolarize(128, solarize),
        )
        for side, area, blur, solarize in _VIEWS
    ]


def _multi_crop_albumentations() -> list[Any]:
    a, cubic = _albumentations(), imported("cv2", "OpenCV").INTER_CUBIC
    return [
        _albumentations_compose(
            a.RandomResizedCrop((side, side), area, interpolation=cubic),
            a.ColorJitter(*_JITTER, p=0.8),
            a.ToGray(p=0.2),
            a.GaussianBlur((_kernel_size(side),) * 2, (0.1, 2.0), p=blur),
            a.Solarize(p=solarize),
        )
        for side, area, blur, solarize in _VIEWS
    ]


def _multi_crop_dali(fn: Any, files: Any) -> list[Any]:
    from nvidia.dali import math, types

    def around(centre: float, width: float) -> Any:
        return fn.random.uniform(range=[centre - width, centre + width])

    def draws(probability: float) -> Any:
        return fn.random.coin_flip(probability=probability, dtype=types.BOOL)

    images, views = fn.decoders.image(files), []
    for side, area, blur, solarize in _VIEWS:
        x = fn.random_resized_crop(images, size=[side, side], random_area=area, interp_type=types.INTERP_CUBIC)
        if draws(0.8):
            b, c, s = [around(1, width) for width in _JITTER[:3]]
            x = fn.color_twist(x, brightness=b, contrast=c, saturation=s, hue=around(0, 360 * _JITTER[3]))
        if draws(0.2):
            x = fn.saturation(x, saturation=0)
        if draws(blur):
            x = fn.gaussian_blur(x, window_size=_kernel_size(side), sigma=around(1.05, 0.95))
        if draws(solarize):
            x = math.min(x, types.Constant(255, types.UINT8) - x)
        views.append(_dali_normalized(fn, x))
    return views


def _segmentation() -> list[Any]:
    t, floats = _torchvision("transforms.v2"), imported("torch", "PyTorch").float32
    steps = [t.RandomResizedCrop(SIZE, _SEGMENTATION_AREA), t.RandomHorizontalFlip()]
    return [t.Compose([*steps, t.ToImage(), t.ToDtype(floats, scale=True), t.Normalize(**_NORMAL)])]


def _segmentation_albumentations() -> list[Any]:
    return [_albumentations_compose(_albumentations().RandomResizedCrop((SIZE, SIZE), _SEGMENTATION_AREA))]


def _segmentation_dali(fn: Any, files: Any, mask_files: Any) -> list[Any]:
    from nvidia.dali import types

    window, mirror = {"random_area": _SEGMENTATION_AREA, "seed": 1}, fn.random.coin_flip()
    x = fn.resize(fn.decoders.image_random_crop(files, **window), size=[SIZE, SIZE])
    mask = fn.decoders.image_random_crop(mask_files, output_type=types.GRAY, **window)
    mask = fn.resize(mask, size=[SIZE, SIZE], interp_type=types.INTERP_NN, antialias=False)
    return [_dali_normalized(fn, x, mirror=mirror), fn.flip(mask, horizontal=mirror)]


def _crop_and_flip() -> list[Any]:
    t = _torchvision()
    return [_compose(t.RandomResizedCrop(SIZE), t.RandomHorizontalFlip())]


def _crop_and_flip_albumentations() -> list[Any]:
    """Shrinks by area, since OpenCV's linear filter would skip most of a large photo's pixels."""
    a = _albumentations()
    return [_albumentations_compose(a.RandomResizedCrop((SIZE, SIZE), area_for_downscale="image"))]


def _crop_and_flip_dali(fn: Any, files: Any) -> list[Any]:
    return [_dali_normalized(fn, fn.resize(fn.decoders.image_random_crop(files), size=[SIZE, SIZE]))]


TIMM = Recipe((SIZE,), 64, _timm, None, _timm_dali)
CIFAR = Recipe((CIFAR_SIDE,), 256, _cifar, _cifar_albumentations, _cifar_dali)
MULTI_CROP = Recipe(tuple(view[0] for view in _VIEWS), 16, _multi_crop, _multi_crop_albumentations, _multi_crop_dali)
SEGMENTATION = Recipe((SIZE,), 64, _segmentation, _segmentation_albumentations, _segmentation_dali)
LARGE = Recipe((SIZE,), 4, _crop_and_flip, _crop_and_flip_albumentations, _crop_and_flip_dali)
