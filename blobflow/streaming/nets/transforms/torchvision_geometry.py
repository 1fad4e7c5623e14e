"""Rules for torchvision's resizes, crops, flips and warps."""

import sys
from typing import Any

from blobflow.streaming.nets.transforms.image_writer import ImageWriter
from blobflow.streaming.nets.transforms.rules import (
    filter_of,
    is_v2,
    levels_of,
    mode_name,
    numbers_of,
    require,
    require_pil,
    rule,
    whole_numbers,
)


def resampling(writer: ImageWriter, step: Any) -> dict[str, Any]:
    """Returns the arguments of `ImageWriter.move` that make a resize interpolate as the step does."""
    pixels, name = writer.pixels, mode_name(step.interpolation)
    kind = filter_of(step.interpolation)
    if pixels.python_type != "pil" and name == "nearest":
        kind = "nearest_floor"
    elif pixels.python_type != "pil" and kind != "nearest":
        require(getattr(step, "antialias", True))
        require(kind == "linear" or pixels.dtype == "uint8")  # floats would keep the overshoot that uint8 clips
    # torchvision resizes a Mask as a tensor, where "nearest" takes the pixel at the corner and not at the centre.
    for_mask = "nearest_floor" if is_v2(step) and name != "nearest-exact" else "nearest"
    return {"interp_type": kind, "for_mask": {"interp_type": for_mask}}


@rule("Resize", moves_pixels=True)
def _resize(writer: ImageWriter, step: Any) -> None:
    if step.size is None:
        size: dict[str, Any] = {"resize_longer": step.max_size, "rounding": "truncate"}
    else:
        require(step.max_size is None)  # torchvision then rounds twice, which can change a side by a pixel
        sides = whole_numbers(step.size, 1, 2)
        size = {"size": sides} if len(sides) == 2 else {"shorter": sides[0], "rounding": "truncate"}
    writer.move("Resize", **size, **resampling(writer, step))
    writer.has_fixed_size |= "size" in size


@rule("RandomResizedCrop", "timm.data.transforms.RandomResizedCropAndInterpolation", moves_pixels=True)
def _random_resized_crop(writer: ImageWriter, step: Any) -> None:
    writer.move(
        "RandomResizedCrop",
        random=True,
        size=whole_numbers(step.size, 2),
        random_area=numbers_of(step.scale, 2),
        random_aspect_ratio=numbers_of(step.ratio, 2),
        style="torchvision",
        **resampling(writer, step),
    )
    writer.has_fixed_size = True


def filling(writer: ImageWriter, step: Any) -> dict[str, Any]:
    """Returns the arguments of `ImageWriter.move` for what lies outside the image and outside the mask."""
    fill = getattr(step, "fill", 0)
    for_mask = fill if is_v2(step) else 0
    if isinstance(fill, dict):
        require(writer.pixels.python_type != "pil" or not any(_is_pil_class(key) for key in fill))
        types = sys.modules["torchvision.tv_tensors"]
        image_class = {"tv_image": types.Image, "tensor": sys.modules["torch"].Tensor}.get(writer.pixels.python_type)
        fill, for_mask = (fill.get(key, fill.get("others")) for key in (image_class, types.Mask))
    levels = levels_of(fill, writer.pixels.channels)
    if any(writer.pixels.mean) or writer.pixels.is_scaled and any(levels):
        writer.compute("float32")  # the fill is in the units of the scaled image
    mask_levels = levels_of(for_mask, 1) if writer.annotations.mask else None
    return {"fill_values": levels, "for_mask": {"fill_values": mask_levels}}


def _is_pil_class(key: Any) -> bool:
    """A fill for one of Pillow's classes applies only to images of exactly that class, which may be a file's."""
    return getattr(key, "__module__", "").startswith("PIL.")


@rule("CenterCrop", "timm.data.transforms.CenterCropOrPad", moves_pixels=True)
def _center_crop(writer: ImageWriter, step: Any) -> None:
    require(getattr(step, "padding_mode", "constant") == "constant")
    writer.move("CenterCrop", size=whole_numbers(step.size, 2), **filling(writer, step))
    writer.has_fixed_size = True


@rule("RandomCrop", moves_pixels=True)
def _random_crop(writer: ImageWriter, step: Any) -> None:
    padding = whole_numbers(step.padding or 0, 1, 2, 4)
    if is_v2(step) and len(padding) == 4:  # it holds left, right, top, bottom
        padding[1:3] = padding[2], padding[1]
    require(min(padding) >= 0)
    # v1 pads a second time if needed, and so mirrors its first padding.
    require(is_v2(step) or not (step.pad_if_needed and any(padding)) or step.padding_mode in ("constant", "edge"))
    writer.move(
        "RandomCrop",
        random=True,
        size=whole_numbers(step.size, 2),
        padding=padding,
        pad_if_needed=bool(step.pad_if_needed),
        padding_mode=step.padding_mode,
        **filling(writer, step),
    )
    writer.has_fixed_size = True


@rule("Pad", moves_pixels=True)
def _pad(writer: ImageWriter, step: Any) -> None:
    padding = whole_numbers(step.padding, 1, 2, 4)
    require(min(padding) >= 0)
    writer.move("PadBorder", padding=padding, padding_mode=step.padding_mode, **filling(writer, step))


def coin(writer: ImageWriter, probability: float) -> str:
    """Returns a blob that is 1 for that share of the enabled samples."""
    require(0 <= probability <= 1)
    return writer.choose([probability, 1 - probability], 1)[0]


@rule("RandomHorizontalFlip", moves_pixels=True)
def _horizontal_flip(writer: ImageWriter, step: Any) -> None:
    writer.move("Flip", [coin(writer, step.p)])


@rule("RandomVerticalFlip", moves_pixels=True)
def _vertical_flip(writer: ImageWriter, step: Any) -> None:
    writer.move("Flip", [coin(writer, 0), coin(writer, step.p)])


def _warp(writer: ImageWriter, step: Any, type: str, **arguments: Any) -> None:
    require_pil(writer)  # on a tensor, torchvision blends the edges with the fill
    fills = filling(writer, step)
    fills["for_mask"]["interp_type"] = "nearest"
    writer.move(type, writer.gate, random=True, interp_type=filter_of(step.interpolation), **fills, **arguments)


def _center_of(step: Any) -> list[float] | None:
    return None if step.center is None else numbers_of(step.center, 2)


@rule("RandomRotation", moves_pixels=True)
def _random_rotation(writer: ImageWriter, step: Any) -> None:
    require(not (step.expand and (writer.annotations or step.center)))  # torchvision sizes those in other ways
    low, high = numbers_of(step.degrees, 2)
    _warp(writer, step, "RandomAffine", degrees=[-high, -low], center=_center_of(step), expand=bool(step.expand))


@rule("RandomAffine", moves_pixels=True)
def _random_affine(writer: ImageWriter, step: Any) -> None:
    shear = numbers_of(step.shear or (0, 0), 2, 4)
    _warp(
        writer,
        step,
        "RandomAffine",
        degrees=numbers_of(step.degrees, 2),
        translate=numbers_of(step.translate or (0, 0), 2),
        scale=numbers_of(step.scale or (1, 1), 2),
        shear_x=shear[:2],
        shear_y=shear[2:] or None,
        center=_center_of(step),
    )


@rule("RandomPerspective", moves_pixels=True)
def _random_perspective(writer: ImageWriter, step: Any) -> None:
    _warp(writer, step, "RandomPerspective", distortion_scale=float(step.distortion_scale), probability=float(step.p))
