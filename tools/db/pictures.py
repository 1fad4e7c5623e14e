"""Finds the image and the label in a record, and makes them fit to be drawn."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError, NetError
from blobflow.proto.tensors import STRING
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.streaming.nets.preprocessing import IMAGE_NAMES, LABEL_NAMES
from blobflow.tools.db.opening import decoded_image, header_of
from blobflow.tools.db.sheet import shrunk
from blobflow.tools.db.tracing import Origin

# Values that stay below this are a mask's classes, few gray levels or a layer's output, and would look black.
_DARK = 32


def _layout(array: Array, stated: str) -> str:
    """Returns an array's image layout, such as "HWC", or "" if it cannot be drawn."""
    if array.dtype == STRING or array.ndim not in (2, 3):
        return ""
    if sorted(stated := stated.removeprefix("N")) != sorted("HWC"[: array.ndim]):
        first = array.shape[0] in (1, 3, 4) and array.shape[-1] not in (1, 3)
        stated = "HW" if array.ndim == 2 else "CHW" if first else "HWC"
    return stated if "C" not in stated or array.shape[stated.index("C")] in (1, 3, 4) else ""


def _file_in(array: Array) -> Any:
    return array.item() if array.dtype == STRING and array.size == 1 else None


def image_in(record: Mapping[str, Array], specs: Mapping[str, Spec], source: str) -> str:
    """Picks the field to draw. It prefers a usual name, then a file or colour image to a matrix, then the largest."""
    ranks = {
        name: (array.ndim != 2, array.size if array.dtype != STRING else np.inf)
        for name, array in record.items()
        if _layout(array, specs[name].layout) or header_of(_file_in(array)) or name in IMAGE_NAMES and _file_in(array)
    }
    if not ranks:
        found = "; ".join(f"{name}: {spec}" for name, spec in specs.items()) or "no external_output"
        raise NetError(f"{source} delivers no images: it has {found}", "name the blob that has them with --image-field")
    return max(ranks, key=lambda name: (name in IMAGE_NAMES, ranks[name]))


def label_in(record: Mapping[str, Array], image: str) -> str | None:
    others = {name: array for name, array in record.items() if name != image}
    numbers = [name for name, array in others.items() if array.dtype.kind in "iu" and array.size == 1]
    usual = [name for likely in (*LABEL_NAMES, "txt", "caption") for name in others if name.lower() == likely]
    return next(iter(usual or (numbers if len(numbers) == 1 else ())), None)


def picture_of(array: Array, stated: str, name: str) -> Array:
    if isinstance(file := _file_in(array), bytes):
        return shrunk(decoded_image(file))
    if not (layout := _layout(array, stated)) or not array.size:
        raise DataError(f'"{name}" has the shape {array.shape}, which is not that of an image with 1, 3 or 4 channels')
    pixels = np.atleast_3d(array.transpose([layout.index(letter) for letter in "HWC"[: array.ndim]]))[..., :3]
    return shrunk(np.ascontiguousarray(pixels, np.uint8 if array.dtype == np.uint8 else np.float32))


def caption_of(label: Array, classes: Sequence[str]) -> str:
    def text(item: Any) -> str:
        if isinstance(item, int) and 0 <= item < len(classes):
            return f"{item} {classes[item]}"
        if isinstance(item, bytes):
            return item.decode(errors="replace")
        return f"{item:.4g}" if isinstance(item, float) else str(item)

    return ", ".join(map(text, label.flat[:16].tolist()))


def as_colors(pictures: list[Array], origin: Origin, color: str | None) -> tuple[list[Array], str]:
    """Converts pictures to uint8 RGB. Also returns a note on any scaling that had to be guessed."""
    untouched = all(picture.dtype == np.uint8 for picture in pictures) and not origin.offset.any()
    exact = origin.known and all(len(origin.factor + origin.offset) in (1, p.shape[2]) for p in pictures)
    values = [p * origin.factor + origin.offset if exact else p.astype(np.float64) for p in pictures]
    values = [np.broadcast_to(picture, (*picture.shape[:2], 3)) for picture in values]
    finite = [np.ma.masked_invalid(picture).reshape(-1, 3) for picture in values]
    low = np.ma.stack([picture.min(axis=0) for picture in finite]).min(axis=0).filled(0)
    high = np.ma.stack([picture.max(axis=0) for picture in finite]).max(axis=0).filled(0)
    how, black, white = "", np.zeros(3), np.full(3, 255.0)
    if not (exact or untouched) and (low.min() < 0 or high.max() > 255):
        how = f"runs from {low.min():.4g} to {high.max():.4g}, so each channel is stretched from black to white"
        black, white = low, np.where(high > low, high, low + 1)
    elif not (exact or untouched) and high.max() <= 1:
        white = np.ones(3)
    elif 0 < high.max() < _DARK and (not (exact or untouched) or all(np.allclose(p, p[..., :1]) for p in values)):
        how, white = f"has pixels up to {high.max():.4g} only, so that is drawn as white", np.full(3, high.max())
    step = -1 if color == "bgr" else 1
    scaled = [np.nan_to_num((picture - black) * (255 / (white - black))) for picture in values]
    return [np.rint(picture.clip(0, 255)).astype(np.uint8)[..., ::step] for picture in scaled], how
