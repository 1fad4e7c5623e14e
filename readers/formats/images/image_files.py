"""Records that are an image file: its bytes as `image`, and its folder's number as `label`."""

from collections.abc import Collection
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING
from blobflow.readers.formats.images.image_folder import ImageFiles
from blobflow.readers.formats.parsing.base import Allocate, Fields, Parse, Parser, check_fields
from blobflow.readers.formats.parsing.named import NamedFormat, image_and_label, narrowed, one_string, shaped
from blobflow.readers.stores.store import RecordIndices, Store, picked
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array
from blobflow.runtime.transforms.sample_context import BadRecord


class ImageFileFormat(NamedFormat):
    def __init__(self, store: ImageFiles) -> None:
        self._store = store

    def decode(self, member: Any, field: Field) -> Array:
        return one_string(member) if isinstance(member, bytes) else shaped(narrowed(np.array([member]), field), field)

    def keys(self, fields: Fields) -> list[str]:
        return image_and_label(fields)

    def survey(self, store: Store, keys: Collection[str] | None) -> dict[str, Field | None]:
        label = {} if self._store.labels is None else {"label": Field("label", np.dtype(np.int32), ())}
        return {"image": Field("image", STRING, ()), **label}

    def parser(self, fields: Fields) -> Parser[RecordIndices]:
        store, known = self._store, self.survey(self._store, None)
        tables: list[Array | None] = []
        for key, field in zip(self.keys(fields), fields, strict=True):
            picked(store.name, known, [key])
            if key == "image":
                check_fields([Field(key, STRING, ())], [field])
                tables.append(None)
            else:
                assert store.labels is not None
                labels = narrowed(store.labels, field)
                check_fields([Field(key, labels.dtype, (1,) * len(field.dims))], [field])
                tables.append(labels.reshape(-1, *[1] * len(field.dims)))
        return ImageFileParser(store, fields, tables)


class ImageFileParser(Parser[RecordIndices]):
    """Reads each file straight into the batch's `bytes`. `tables` has, by field, the labels or None for the image."""

    def __init__(self, store: ImageFiles, fields: Fields, tables: list[Array | None]) -> None:
        super().__init__(fields)
        self._store, self._tables = store, tables

    def begin(self, records: RecordIndices, allocate: Allocate, in_place: Collection[int] = ()) -> Parse:
        from blobflow.readers.io.file_kernels import read
        from blobflow.readers.stores.bytes_kernels import blank_strings

        store, ids, sizes = self._store, records.ids, records.sizes
        reads = any(table is None for table in self._tables)
        images, targets = blank_strings(sizes * reads)
        names = store.names(ids)
        columns = [
            images if table is None else table.take(ids, 0, allocate((len(ids), *table.shape[1:]), table.dtype))
            for table in self._tables
        ]

        def fill(first: int, stop: int) -> None:
            while reads and (first := read(store.dir_fd, names, targets, sizes, first, stop)) < stop:
                try:
                    images[first] = store.value(int(ids[first]))
                except DataError as error:
                    raise BadRecord(first, error) from None
                first += 1

        return Parse(columns, fill)
