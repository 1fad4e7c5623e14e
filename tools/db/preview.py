"""`blobflow db preview`."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np

from blobflow.proto.errors import DataError, counted, named
from blobflow.proto.files import write_whole
from blobflow.proto.io import load_net
from blobflow.proto.tensors import STRING
from blobflow.readers.database import Database
from blobflow.readers.formats.parsing.base import PEEKED, Fields
from blobflow.readers.stores.store import picked
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, Ragged
from blobflow.runtime.system.urls import is_url
from blobflow.streaming.nets.sources import is_net
from blobflow.streaming.stream import Stream, stream
from blobflow.tools.db.opening import FieldOverrides, OpenedDataSet, locate, without_the_net
from blobflow.tools.db.pictures import as_colors, caption_of, image_in, label_in, picture_of
from blobflow.tools.db.sheet import sheet_as_png
from blobflow.tools.db.tracing import Origin, origin_of
from blobflow.tools.output.terminal import note, one_line, say
from blobflow.workspace.workspace import Workspace
from blobflow.write.write_db import check_apart, is_batched

_BATCH = 16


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
    raw_fields: Fields,
    root: Path,
) -> None:
    if size and image not in ("train", "eval"):
        raise click.UsageError("--size goes with --image train or --image eval")
    keywords: dict[str, Any] = {"shuffle": shuffle, "seed": seed}
    keywords |= {"image": image, "size": size, "image_field": image_field} if image else {}
    *first, source = sources
    with Workspace("cpu", root) as workspace, contextlib.ExitStack() as stack:
        if not db_type and is_net(source, root):
            for path in first:
                workspace.run(load_net(path))
            fields: list[Any] = [*load_net(source).external_output, *filter(None, [image_field, label_field])]
        elif first:
            raise click.UsageError("give one data set, or nets; put a glob in quotes")
        else:
            source = source if root == Path() or is_url(source) else str(root.absolute() / source)
            opened = OpenedDataSet(locate(source, db_type, ()), FieldOverrides(raw_fields=raw_fields), PEEKED)
            image_field, label_field = _shown_of(opened, image_field, label_field)
            fields = [_optional(f) if f.name == label_field else f for f in opened.fields]
            if raw_fields:
                fields = [{"name": field.name, "dtype": field.dtype, "dims": field.dims} for field in raw_fields]
            elif opened.format.by_name:  # what is wrong with other fields is not the preview's concern
                fields = [field for field in fields if field.name in (image_field, label_field)]
            keywords |= {"shuffle": shuffle is not False, "batch_size": min(count, _BATCH), "db_type": db_type or None}
            if image:
                gray = color == "gray" and image_field in opened.image_files
                keywords |= {"image_field": image_field, "color": "gray" if gray else None}
            stack.enter_context(without_the_net("blobflow db verify lists every bad record"))
        given = {name: value for name, value in keywords.items() if value is not None}
        batches = stream(source, fields=[*fields, "_source"], shard=None, workspace=workspace, **given)
        check_apart(batches, output)
        pictures, captions, name = _take(batches, count, image_field, label_field, source)
        is_files = batches.specs[name].dtype == STRING
        origin = Origin(color="rgb") if is_files else origin_of(batches.pipeline, name)
    pictures, how = as_colors(pictures, origin, origin.color or color)
    with write_whole(output) as file:
        file.write(sheet_as_png(pictures, captions))
    if how:
        note(one_line(f'"{name}" {how}'))
    say(one_line(f'{output}: {counted(len(pictures), "image")} from "{name}"'))


def _shown_of(opened: OpenedDataSet, image: str | None, label: str | None) -> tuple[str, str | None]:
    """Picks the image and label fields, from the first record that can be read."""
    store, specs = opened.store, {field.name: field.batched("N") for field in opened.fields}
    picked(store.name, specs, list(filter(None, [image, label])))
    record: dict[str, Array] = {}
    for i in range(min(len(store), PEEKED)):
        with contextlib.suppress(DataError):
            record = {name: array for name, array in opened.record(i).items() if name in specs}
            break
    image = image or image_in(record, specs, store.name)
    return image, label or label_in(record, image)


def _optional(label: Field) -> Field:
    return replace(label, default=(b"",)) if label.dtype == STRING else label


def _take(
    batches: Stream, count: int, name: str | None, label: str | None, source: str
) -> tuple[list[Array], list[list[str]], str]:
    """Returns up to `count` small HWC pictures, the caption lines of each, and the name of their blob."""
    pictures, captions, specs = list[Array](), list[list[str]](), batches.specs
    databases = [handle for handle in batches.pipeline.sources.values() if isinstance(handle, Database)]
    classes = batches.classes or next((list(database.format.classes) for database in databases), [])
    picked(source, specs, list(filter(None, [name, label])))
    for record in _records(batches):
        place = record.pop("_source").item().decode(errors="backslashreplace")
        name = name or image_in(record, specs, source)
        label = label or label_in(record, name)
        try:
            pictures.append(picture_of(record[name], specs[name].layout, name))
        except DataError as error:
            raise named(error, place) from None
        captions.append([caption_of(record[label], classes) if label else "", place.removeprefix(f"{source} at ")])
        if len(pictures) == count:
            break
    if name is None or not pictures:
        raise DataError(f"{source} delivers no records")
    return pictures, captions, name


def _records(batches: Stream) -> Iterator[dict[str, Array]]:
    """Yields each record of a stream. It leaves out padding, and blobs with no row for each record, such as a loss."""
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
