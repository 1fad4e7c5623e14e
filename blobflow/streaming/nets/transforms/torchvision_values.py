"""Rules for torchvision's conversions, colour changes, policies and erasing."""

import sys
from dataclasses import replace
from typing import Any

from blobflow.streaming.nets.transforms.image_writer import ImageWriter
from blobflow.streaming.nets.transforms.python_steps import dtype_name_of
from blobflow.streaming.nets.transforms.rules import (
    PRESETS,
    V1,
    V2,
    filter_of,
    is_v2,
    levels_of,
    numbers_of,
    require,
    require_pil,
    require_policy_input,
    rule,
    translate,
    whole_numbers,
)

_FLOATS = ("float32", "float16", "bfloat16")


@rule(f"{V2}.Identity", "torch.nn.Identity")
def _identity(writer: ImageWriter, step: Any) -> None:
    """Writes nothing."""


@rule("PILToTensor")
def pil_to_tensor(writer: ImageWriter, step: Any) -> None:
    require_pil(writer)
    writer.pixels = replace(writer.pixels, python_type="tensor")


@rule("ToTensor")
def to_tensor(writer: ImageWriter, step: Any) -> None:
    pil_to_tensor(writer, step)
    convert(writer, sys.modules["torch"].get_default_dtype(), scale=True)


@rule(f"{V2}.ToImage")
def _to_image(writer: ImageWriter, step: Any) -> None:
    writer.pixels = replace(writer.pixels, python_type="tv_image")


@rule(f"{V2}.ToPureTensor")
def _to_pure_tensor(writer: ImageWriter, step: Any) -> None:
    if writer.pixels.python_type == "tv_image":
        writer.pixels = replace(writer.pixels, python_type="tensor")


@rule("ToPILImage")
def _to_pil_image(writer: ImageWriter, step: Any) -> None:
    require(writer.pixels.python_type != "pil" and writer.pixels.dtype == "uint8" and step.mode is None)
    writer.pixels = replace(writer.pixels, python_type="pil")


@rule(f"{V2}.RGB")
def _rgb(writer: ImageWriter, step: Any) -> None:
    if writer.pixels.channels != 3:
        _set_channels(writer, 3)


def convert(writer: ImageWriter, dtype: Any, scale: bool) -> None:
    """Converts a tensor to floats. With `scale`, uint8 is taken to the range from 0 to 1."""
    pixels, name = writer.pixels, dtype_name_of(dtype)
    require(pixels.python_type != "pil" and (name in _FLOATS or name == pixels.dtype))
    if scale and pixels.dtype == "uint8" != name:
        writer.normalize(0, 255)
    writer.pixels = replace(writer.pixels, dtype=name)


@rule("ConvertImageDtype")
def _convert_image_dtype(writer: ImageWriter, step: Any) -> None:
    convert(writer, step.dtype, scale=True)


@rule(f"{V2}.ToDtype")
def _to_dtype(writer: ImageWriter, step: Any) -> None:
    if not isinstance(step.dtype, dict):
        convert(writer, step.dtype, step.scale)
        return
    types, tensor = sys.modules["torchvision.tv_tensors"], sys.modules["torch"].Tensor

    def dtype_for(kind: type) -> Any:
        require(kind in step.dtype or "others" in step.dtype)
        return step.dtype.get(kind, step.dtype.get("others"))

    if dtype := dtype_for(types.Image if writer.pixels.python_type == "tv_image" else tensor):
        convert(writer, dtype, step.scale)
    if writer.annotations.boxes:
        require(dtype_name_of(dtype_for(types.BoundingBoxes)) in ("None", "float32"))
    if writer.annotations.mask and (dtype := dtype_for(types.Mask)):
        require(dtype_name_of(dtype) in ("int32", "int64", "float32"))
        writer.annotations = replace(writer.annotations, mask_dtype=dtype_name_of(dtype))


@rule("Normalize")
def _normalize(writer: ImageWriter, step: Any) -> None:
    require(writer.pixels.dtype in _FLOATS)
    # A tensor of more dimensions may hold a number for each pixel.
    require(all(getattr(values, "ndim", 1) <= 1 for values in (step.mean, step.std)))
    mean, std = (numbers_of(values, 1, writer.pixels.channels or 1) for values in (step.mean, step.std))
    require(min(std) > 0)
    writer.normalize(mean, std)


@rule(f"{PRESETS}.ImageClassification", moves_pixels=True)
def _classification_preset(writer: ImageWriter, step: Any) -> None:
    v1 = sys.modules[V1]
    translate(writer, v1.Resize(step.resize_size, step.interpolation, antialias=step.antialias))
    translate(writer, v1.CenterCrop(step.crop_size))
    _detection_preset(writer, step)
    _normalize(writer, step)


@rule(f"{PRESETS}.ObjectDetection")
def _detection_preset(writer: ImageWriter, step: Any) -> None:
    if writer.pixels.python_type == "pil":
        pil_to_tensor(writer, step)
    convert(writer, "float32", scale=True)


def _recolor(writer: ImageWriter, type: str, step: Any, **arguments: Any) -> None:
    require(writer.pixels.dtype == "uint8")
    writer.recolor(type, getattr(step, "p", 1), **arguments)


@rule("ColorJitter")
def _color_jitter(writer: ImageWriter, step: Any) -> None:
    require_pil(writer)  # on a tensor, torchvision rounds in other places, and turns the hue in floats
    ranges = {name: getattr(step, name) for name in ("brightness", "contrast", "saturation", "hue")}
    _recolor(writer, "ColorJitter", step, **{name: numbers_of(pair, 2) for name, pair in ranges.items() if pair})


def _set_channels(writer: ImageWriter, count: int) -> None:
    require(count in (1, 3) and writer.pixels.dtype == "uint8")
    if writer.pixels.layout == "HW":
        writer.compute()  # it has no axis for the channels
    _recolor(writer, "Grayscale", None, num_output_channels=count)
    writer.pixels = replace(writer.pixels, channels=count)


@rule("Grayscale")
def _grayscale(writer: ImageWriter, step: Any) -> None:
    if (writer.pixels.channels, step.num_output_channels) != (1, 1):
        _set_channels(writer, step.num_output_channels)


@rule("RandomGrayscale", "RandomInvert", "RandomEqualize")
def _without_arguments(writer: ImageWriter, step: Any) -> None:
    _recolor(writer, type(step).__name__.removeprefix("Random"), step)


@rule("RandomAutocontrast")
def _autocontrast(writer: ImageWriter, step: Any) -> None:
    _recolor(writer, "AutoContrast", step)


@rule("RandomPosterize")
def _posterize(writer: ImageWriter, step: Any) -> None:
    _recolor(writer, "Posterize", step, bits=whole_numbers(step.bits, 1)[0])


@rule("RandomSolarize")
def _solarize(writer: ImageWriter, step: Any) -> None:
    _recolor(writer, "Solarize", step, threshold=numbers_of(step.threshold, 1)[0])


@rule("RandomAdjustSharpness")
def _sharpness(writer: ImageWriter, step: Any) -> None:
    require_pil(writer)  # on a tensor the blurred image is rounded in another way, which the factor magnifies
    _recolor(writer, "Sharpness", step, factor=numbers_of(step.sharpness_factor, 1)[0])


@rule("GaussianBlur")
def _gaussian_blur(writer: ImageWriter, step: Any) -> None:
    # A blur is linear, so it may come before a conversion or normalisation that is still to be written.
    writer.recolor("GaussianBlur", sigma=numbers_of(step.sigma, 2), kernel_size=whole_numbers(step.kernel_size, 2))


def _policy(writer: ImageWriter, type: str, step: Any, **arguments: Any) -> None:
    require_policy_input(writer)
    fill = levels_of(step.fill, writer.pixels.channels)
    writer.recolor(type, interp_type=filter_of(step.interpolation), fill_values=fill, **arguments)


@rule("RandAugment", moves_pixels=True)
def _rand_augment(writer: ImageWriter, step: Any) -> None:
    counts = {name: getattr(step, name) for name in ("num_ops", "magnitude", "num_magnitude_bins")}
    _policy(writer, "RandAugment", step, style="torchvision", **counts)


@rule("TrivialAugmentWide", moves_pixels=True)
def _trivial_augment(writer: ImageWriter, step: Any) -> None:
    _policy(writer, "TrivialAugment", step, num_magnitude_bins=step.num_magnitude_bins)


@rule("AutoAugment", moves_pixels=True)
def _auto_augment(writer: ImageWriter, step: Any) -> None:
    policy = [
        ", ".join(f"{name} {probability} {magnitude or 0}" for name, probability, magnitude in sub_policy)
        for sub_policy in (step._policies if is_v2(step) else step.policies)
    ]
    _policy(writer, "AutoAugment", step, style="torchvision", policy=policy)


def erase(writer: ImageWriter, probability: float, **arguments: Any) -> None:
    """Appends a RandomErasing, whose values are in the units of the converted and normalised tensor."""
    require(writer.pixels.python_type != "pil")
    require(writer.pixels.dtype in _FLOATS or arguments["mode"] == "const")  # noise in uint8 is left undefined
    writer.compute("uint8" if writer.pixels.dtype == "uint8" else "float32")
    writer.recolor("RandomErasing", probability, **arguments)


@rule("RandomErasing")
def _random_erasing(writer: ImageWriter, step: Any) -> None:
    channels, is_noise = writer.pixels.channels or 1, step.value is None or isinstance(step.value, str)
    fill: Any = None
    if not is_noise:
        is_bytes = writer.pixels.dtype == "uint8"
        fill = levels_of(step.value, channels) if is_bytes else numbers_of(step.value, 1, channels)
    erase(
        writer,
        step.p,
        random_area=numbers_of(step.scale, 2),
        random_aspect_ratio=numbers_of(step.ratio, 2),
        mode="pixel" if is_noise else "const",
        fill_values=fill,
    )
