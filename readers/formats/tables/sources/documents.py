"""Tables that are one JSON document: COCO's annotations, and an array of objects.

Such a file can only be parsed whole. The index cache keeps the table in Arrow's format, so that is done once.
"""

import codecs
import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from blobflow.proto.errors import DataError, Error
from blobflow.readers.formats.tables.sources.arrow import Batches, cause_of
from blobflow.readers.formats.tables.sources.arrow_types import arrow_array
from blobflow.readers.formats.tables.table import FILE_SUFFIX, digest_of_file
from blobflow.readers.io import index_cache
from blobflow.readers.io.byte_source import ByteSource
from blobflow.readers.io.index_cache import Index
from blobflow.readers.stores.store import reading
from blobflow.runtime.ir.values import Array, offsets_of

_CACHED_BYTES = 1 << 16  # a smaller table is parsed faster than a cache file is read
_MOST_CLASSES = 1 << 20
_COCO_FIELDS = ("image", "boxes", "labels")
_SPLIT = re.compile(r"(?:.*_)?(.*)")  # instances_train2017 describes the folder train2017


def _table_in(file: ByteSource, convert: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Returns the table that `convert` makes of the file's document, and the file's watch."""
    with file.open() as (_, watch):
        data = watch.data

    def build() -> Index:
        try:
            with reading(file.name):
                table = convert(_document(data))
        finally:
            watch.check()
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        return [np.frombuffer(sink.getvalue(), np.uint8)]

    stamp = index_cache.stamp_of(convert.__name__, [watch.status], digest_of_file(data))
    (stream,) = index_cache.cached(
        file.identity, stamp, build, lambda index: len(index[0]) > _CACHED_BYTES, lambda index: len(index) == 1
    )
    watch.rely_on(stream)
    return pa.ipc.open_stream(pa.py_buffer(stream)).read_all(), watch


def _document(data: Array) -> Any:
    try:
        return orjson.loads(data[3 * (data[:3].tobytes() == codecs.BOM_UTF8) :].data)
    except orjson.JSONDecodeError as error:
        raise DataError(f"it is damaged or cut short: {error}") from None


def _column(objects: Any, what: str, key: str, kind: Any = None, default: Any = None) -> Any:
    """Returns one member of each of a list of objects. Without a default, each must have it."""
    try:
        values = [item.get(key, default) for item in objects]
        # Given the type, Arrow would cut a fraction off. A cast refuses one.
        column = pa.array(values).cast(kind) if kind is not None and kind == pa.int64() else pa.array(values, kind)
    except (pa.ArrowException, AttributeError, TypeError, ValueError, OverflowError) as error:
        raise DataError(f'the "{key}" of its {what} cannot be read: {cause_of(error)}') from None
    if column.null_count:
        raise DataError(f'number {values.index(None)} of its {what} has no "{key}"')
    return column


def _coco_table(document: Any) -> Any:
    if not (isinstance(document, dict) and isinstance(images := document.get("images"), list)):
        raise DataError('it is not in COCO\'s format: it has no list of "images"')
    annotations = document.get("annotations") or []
    ids, owners = _column(images, "images", "id"), _column(annotations, "annotations", "image_id")
    numbers = dict(zip(ids.to_pylist(), range(len(ids)), strict=True))
    if len(numbers) < len(ids):
        raise DataError('two of its images have the same "id"')
    try:
        rows = np.fromiter(map(numbers.__getitem__, owners.to_pylist()), np.int64, len(owners))
    except KeyError as error:
        raise DataError(f"an annotation is for the image {error}, which it does not list") from None
    order = arrow_array(rows.argsort(kind="stable"))
    offsets = arrow_array(offsets_of(np.bincount(rows, minlength=len(ids))))
    stored = _column(annotations, "annotations", "bbox", pa.list_(pa.float64(), 4)).flatten()
    if stored.null_count:
        raise DataError('a "bbox" of its annotations holds a null')
    boxes = stored.to_numpy().reshape(-1, 4).copy()
    boxes[:, 2:] += boxes[:, :2]  # from a width and a height to the far corner
    lists = {
        "boxes": pa.FixedSizeListArray.from_arrays(arrow_array(boxes.astype(np.float32).reshape(-1)), 4),
        "labels": _column(annotations, "annotations", "category_id", pa.int64()),
        "iscrowd": _column(annotations, "annotations", "iscrowd", pa.int64(), 0),
        "area": _column(annotations, "annotations", "area", pa.float64(), np.nan),
    }
    columns = {"file_name": _column(images, "images", "file_name", pa.string()), "image_id": ids}
    columns |= {key: _column(images, "images", key, pa.int64(), 0) for key in ("width", "height")}
    columns |= {name: pa.LargeListArray.from_arrays(offsets, column.take(order)) for name, column in lists.items()}
    return pa.table(columns, metadata={"classes": json.dumps(_classes(document.get("categories") or []))})


def _classes(categories: Any) -> list[str]:
    """The names by category id. A number that is not used has an empty one."""
    ids = _column(categories, "categories", "id", pa.int64()).to_pylist()
    names = dict(zip(ids, (str(category.get("name", "")) for category in categories), strict=True))
    is_dense = names and min(names) >= 0 and max(names) < _MOST_CLASSES
    return [names.get(number, "") for number in range(max(names) + 1)] if is_dense else []


def _images_folder(file: ByteSource, first: str) -> str:
    """Returns the first of the usual folders that holds this image, from the annotations' own."""
    match = _SPLIT.fullmatch(PurePosixPath(file.file_name).stem)
    split = match[1] if match else ""
    below = ("", f"{split}/", "images/", f"images/{split}/", "data/")
    for folder in (parent + child for parent in ("", "../") for child in below):
        if file.open_folder and os.path.isfile(file.open_folder / (folder + first)):
            return folder
        if not file.open_folder and _exists(file, folder + first):
            return folder
    return ""


def _exists(file: ByteSource, path: str) -> bool:
    try:
        return bool(file.beside(path).head())
    except Error:
        return False


def open_coco(file: ByteSource) -> Batches:
    import pyarrow.compute as pc

    table, watch = _table_in(file, _coco_table)
    classes, names = json.loads(table.schema.metadata[b"classes"]), table.column("file_name")
    folder = _images_folder(file, names[0].as_py()) if len(table) else ""
    table = table.add_column(0, "image", pc.binary_join_element_wise(folder, names, "") if folder else names)
    store = Batches(file.name, table.schema, table.to_batches(), file)
    leaves = {name: replace(leaf, is_listed=name in _COCO_FIELDS) for name, leaf in store.leaves.items()}
    contents = leaves.pop("image" + FILE_SUFFIX)
    leaves["image"] = replace(contents, field=replace(contents.field, name="image"), is_listed=True)
    store.leaves, store.classes, store.watch = leaves, classes, watch
    return store


def _array_table(document: Any) -> Any:
    if not (isinstance(document, list) and all(isinstance(item, dict) for item in document)):
        raise DataError("it is not an array of objects")
    columns = {}
    for key in dict.fromkeys(key for item in document for key in item):
        try:
            columns[key] = pa.array([item.get(key) for item in document])
        except (pa.ArrowException, OverflowError) as error:
            raise DataError(
                f'the values of "{key}" are not of one type: {cause_of(error)}',
                "as JSON Lines, such rows are only bad records",
            ) from None
    return pa.table(columns)


def open_json_array(file: ByteSource) -> Batches:
    table, watch = _table_in(file, _array_table)
    store = Batches(file.name, table.schema, table.to_batches(), file)
    store.watch = watch
    return store
