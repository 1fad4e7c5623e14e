"""`blobflow db preview`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from blobflow.preprocessing import IMAGE_NAMES
from blobflow.proto.errors import DataError, NetError, counted
from blobflow.proto.files import write_whole
from blobflow.proto.io import load_net
from blobflow.proto.tensors import STRING
from blobflow.readers.batch import named
from blobflow.readers.database import Database
from blobflow.readers.records.base import PEEKED
from blobflow.readers.stores.base import picked
from blobflow.runtime.spec import Spec
from blobflow.runtime.values import Array, Ragged
from blobflow.sources import is_net
from blobflow.streams import Stream, stream
from blobflow.tools.db.opening import LABEL_NAMES, Opened, decoded_image, header_of, locate
from blobflow.tools.db.sheet import sheet_as_png, shrunk
from blobflow.tools.db.tracing import Origin, origin_of
from blobflow.tools.terminal import note, one_line, say
from blobflow.workspace import Workspace
from blobflow.writing import check_apart, is_batched

_BATCH = 16
_DARK = 32  # whole numbers that stay below this are a mask's classes or few gray levels, and would look black


def write_preview(
    sources: Sequence[str],
    output: Path,
    count: int,
    image: str | None,
    size: tuple[int, int] | None,
    color: str | None,
    image_field: str | None,
    label_field: str | None,
    shuffle: bool | None,
    seed: int | None,
    db_type: str,
    root: Path,
) -> None:
    if size and image not in ("train", "eval"):
        raise click.UsageError("--size goes with --image train or --image eval")
    keywords: dict[str, Any] = {"shuffle": shuffle, "seed": seed}
    keywords |= {"image": image, "size": size, "image_field": image_field} if image else {}
    *first, source = sources
    with Workspace("cpu", root) as workspace:
        if not db_type and is_net(source, root):
            for path in first:
                workspace.run(load_net(path))
            fields: list[Any] = [*load_net(source).external_output, *filter(None, [image_field, label_field])]
        elif first:
            raise click.UsageError("give one data set, or nets; put a glob in quotes")
        else:
            source = source if root == Path() else str(root.absolute() / source)
            opened = Opened(locate(source, db_type, ()), limit=PEEKED)
            fields = list(opened.fields)
            keywords |= {"shuffle": shuffle is not False, "batch_size": min(count, _BATCH), "db_type": db_type or None}
            if image and not image_field and len(opened.image_files) == 1:
                keywords["image_field"] = opened.image_files[0]
            if image and color == "gray" and opened.image_files:
                keywords["color"] = color
        given = {name: value for name, value in keywords.items() if value is not None}
        batches = stream(source, fields=[*fields, "_source"], shard=None, workspace=workspace, **given)
        check_apart(batches, output)
        pictures, captions, name = _take(batches, count, image_field, label_field, source)
        is_files = batches.specs[name].dtype == STRING
        origin = Origin(color="rgb") if is_files else origin_of(batches.pipeline, name)
    pictures, how = _as_colors(pictures, origin, origin.color or color)
    with write_whole(output) as file:
        file.write(sheet_as_png(pictures, captions))
    if how:
        note(one_line(f'"{name}" {how}'))
    say(one_line(f'{output}: {counted(len(pictures), "image")} from "{name}"'))


def _take(
    batches: Stream, count: int, name: str | None, label: str | None, source: str
) -> tuple[list[Array], list[list[str]], str]:
    """Small HWC pictures, the lines under each, and the blob that they come from."""
    pictures, captions, specs = list[Array](), list[list[str]](), batches.specs
    databases = [handle for handle in batches.pipeline.sources.values() if isinstance(handle, Database)]
    classes = batches.classes or next((database.format.classes for database in databases), ())
    picked(source, specs, list(filter(None, [name, label])))
    for record in _records(batches):
        place = record.pop("_source").item().decode(errors="backslashreplace")
        name = name or _image_in(record, specs, source)
        label = label or _label_in(record, name)
        try:
            pictures.append(_picture(record[name], specs[name].layout, name))
        except DataError as error:
            raise named(error, place) from None
        captions.append([_caption(record[label], classes) if label else "", place.removeprefix(f"{source} at ")])
        if len(pictures) == count:
            break
    if name is None or not pictures:
        raise DataError(f"{source} delivers no records")
    return pictures, captions, name


def _records(batches: Stream) -> Iterator[dict[str, Array]]:
    """Blobs that have no row for each record, such as a loss, are passed over, and so is padding."""
    for batch in batches:
        rows, valid = len(batch["_source"]), batch.pop("_valid", None)
        if not is_batched(batches):
            batch = {
                name: value if isinstance(value, Ragged) or name == "_source" else [value]
                for name, value in batch.items()
            }
        columns = {
            name: v for name, v in batch.items() if (isinstance(v, Ragged | list) or np.ndim(v)) and len(v) == rows
        }
        for row in range(rows) if valid is None else np.flatnonzero(valid).tolist():
            values = {name: column[row] for name, column in columns.items()}
            yield {name: np.asarray(v, STRING if isinstance(v, str | bytes) else None) for name, v in values.items()}


def _layout(array: Array, stated: str) -> str:
    """Empty for what cannot be drawn."""
    if array.dtype == STRING or array.ndim not in (2, 3):
        return ""
    if sorted(stated := stated.removeprefix("N")) != sorted("HWC"[: array.ndim]):
        first = array.shape[0] in (1, 3, 4) and array.shape[-1] not in (1, 3)
        stated = "HW" if array.ndim == 2 else "CHW" if first else "HWC"
    return stated if "C" not in stated or array.shape[stated.index("C")] in (1, 3, 4) else ""


def _file_in(array: Array) -> Any:
    return array.item() if array.dtype == STRING and array.size == 1 else None


def _image_in(record: Mapping[str, Array], specs: Mapping[str, Spec], source: str) -> str:
    """Files and colour come before a plain matrix, and then the largest."""
    ranks = {
        name: (array.ndim != 2, array.size if array.dtype != STRING else np.inf)
        for name, array in record.items()
        if _layout(array, specs[name].layout) or header_of(_file_in(array)) or name in IMAGE_NAMES and _file_in(array)
    }
    if not ranks:
        found = "; ".join(f"{name}: {spec}" for name, spec in specs.items()) or "no external_output"
        raise NetError(f"{source} delivers no images: it has {found}", "name the blob that has them with --image-field")
    return max(ranks, key=lambda name: (name in IMAGE_NAMES, ranks[name]))


def _label_in(record: Mapping[str, Array], image: str) -> str | None:
    others = {name: array for name, array in record.items() if name != image}
    numbers = [name for name, array in others.items() if array.dtype.kind in "iu" and array.size == 1]
    usual = [name for name in (*LABEL_NAMES, "txt", "caption") if name in others]
    return next(iter(usual or (numbers if len(numbers) == 1 else ())), None)


def _picture(array: Array, stated: str, name: str) -> Array:
    if isinstance(file := _file_in(array), bytes):
        return shrunk(decoded_image(file))
    if not (layout := _layout(array, stated)) or not array.size:
        raise DataError(f'"{name}" has the shape {array.shape}, which is not that of an image with 1, 3 or 4 channels')
    pixels = np.atleast_3d(array.transpose([layout.index(letter) for letter in "HWC"[: array.ndim]]))[..., :3]
    return shrunk(np.ascontiguousarray(pixels, np.uint8 if array.dtype == np.uint8 else np.float32))


def _caption(label: Array, classes: Sequence[str]) -> str:
    def text(item: Any) -> str:
        if isinstance(item, int) and 0 <= item < len(classes):
            return f"{item} {classes[item]}"
        return (
            f"{item:.4g}"
            if isinstance(item, float)
            else item.decode(errors="replace")
            if isinstance(item, bytes)
            else str(item)
        )

    return ", ".join(map(text, label.flat[:16].tolist()))


def _as_colors(pictures: list[Array], origin: Origin, color: str | None) -> tuple[list[Array], str]:
    """As uint8 RGB, and what had to be guessed."""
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
    elif 0 < high.max() < _DARK and all(np.allclose(p, p[..., :1]) for p in values):
        how, white = f"has pixels up to {high.max():.4g} only, so that is drawn as white", np.full(3, high.max())
    step = -1 if color == "bgr" else 1
    scaled = [np.nan_to_num((picture - black) * (255 / (white - black))) for picture in values]
    return [np.rint(picture.clip(0, 255)).astype(np.uint8)[..., ::step] for picture in scaled], how
