"""The operators of `image="train"` and `image="eval"`."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from blobflow.operators.images.base import MAX_SIDE
from blobflow.proto.errors import NetError
from blobflow.streaming.nets.transforms.image_writer import ImageWriter
from blobflow.streaming.nets.transforms.python_steps import dtype_name_of
from blobflow.streaming.nets.transforms.rules import FILTERS, mode_name

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def add_preset(writer: ImageWriter, given: Mapping[str, Any]) -> None:
    """Appends the crop, resize, flip and normalisation that `bf.stream`'s keywords ask for."""
    size = _size(given.get("size", 224))
    layout = _one_of("layout", given.get("layout", "CHW"), ("CHW", "HWC"))
    resampling: dict[str, Any] = {"for_mask": {"interp_type": "nearest"}}
    if "interpolation" in given:
        resampling["interp_type"] = FILTERS[_one_of("interpolation", mode_name(given["interpolation"]), [*FILTERS])]
    _set_values(writer, given)
    # The last operator flips and crops as it normalises, unless a mask or boxes have to follow.
    mirror: list[str] = []
    crop: dict[str, Any] = {}
    if given["image"] == "train":
        writer.move("RandomResizedCrop", random=True, size=size, **resampling)
        mirror = list(writer.net.add("CoinFlip", [writer.pixels.blob], [writer.net.unused("mirror")]).output)
        if writer.annotations:
            writer.move("Flip", [mirror.pop()])
    else:
        shorter = given.get("resize", round(max(size) * 256 / 224))
        if not isinstance(shorter, int | np.integer) or shorter < max(size):
            raise NetError(f"resize= must be a whole number, and at least size=, not {shorter!r}")
        writer.move("Resize", shorter=shorter, rounding="truncate", **resampling)
        if writer.annotations:
            writer.move("CenterCrop", size=size)
        else:
            crop = {"crop": size, "rounding": "even"}
    writer.compute(layout=layout, inputs=mirror, **crop)
    writer.finish()


def _set_values(writer: ImageWriter, given: Mapping[str, Any]) -> None:
    """Sets the dtype and normalisation that the last operator will apply."""
    pixels, dtype = writer.pixels, dtype_keyword(given, ("float32", "float16", "bfloat16", "uint8")) or "float32"
    floats = pixels.stored == "float32"
    if dtype != "uint8":
        writer.normalize(**pixel_statistics(given, pixels.channels, floats))
    elif stray := sorted(given.keys() & _IMAGENET.keys()):
        raise NetError(f'{stray[0]}= does nothing with dtype="uint8", whose pixels are not normalised')
    elif floats:
        writer.normalize(0, 1 / 255)
    writer.pixels = replace(writer.pixels, dtype=dtype)


def dtype_keyword(given: Mapping[str, Any], allowed: Sequence[str]) -> str | None:
    """Returns the name of `dtype=`, which may be a name or a dtype of NumPy's or PyTorch's."""
    if "dtype" not in given:
        return None
    name = dtype_name_of(given["dtype"])
    return _one_of("dtype", {"float": "float32"}.get(name, name), allowed)


def _one_of(keyword: str, value: Any, allowed: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        *others, last = (f'"{name}"' for name in allowed)
        raise NetError(f"{keyword}= must be {', '.join(others)} or {last}, not {reprlib.repr(value)}")
    return value


def _size(size: Any) -> tuple[int, int]:
    sides = list(size) if isinstance(size, list | tuple) else [size]
    if len(sides) not in (1, 2) or not all(isinstance(side, int | np.integer) and side > 0 for side in sides):
        raise NetError(f"size= must be a number of pixels, or (height, width), not {size!r}")
    if max(sides) > MAX_SIDE:
        raise NetError(f"size= must be at most {MAX_SIDE:,} pixels")
    return int(sides[0]), int(sides[-1])


def pixel_statistics(given: Mapping[str, Any], channels: int | None, floats: bool) -> dict[str, list[float]]:
    """Returns `mean` and `std` in the pixels' units.

    Users give them for pixels from 0 to 1, as in torchvision, so they are scaled by 255 unless the pixels are floats.
    """
    found = {}
    for keyword, imagenet in _IMAGENET.items():
        usual = np.mean(imagenet) if channels == 1 else imagenet[:: -1 if given.get("color") == "bgr" else 1]
        try:
            values = np.array(given.get(keyword, usual), float).reshape(-1)
        except (TypeError, ValueError, OverflowError):
            values = np.empty(0)
        if not (values.size and np.isfinite(values).all()):
            raise NetError(f"{keyword}= must be a number, or one for each channel, not {reprlib.repr(given[keyword])}")
        if not floats and (abs(values) > 1).any():
            raise NetError(f"{keyword}= is for pixels from 0 to 1, as in torchvision", "divide it by 255")
        found[keyword] = (values if floats else values * 255).tolist()
    return found
