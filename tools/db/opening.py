"""A data set opened for a look, with the fields that its first records show."""

import contextlib
import dataclasses
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from blobflow.operators.images.codecs.headers import MAX_PIXELS, Header, read_header
from blobflow.operators.images.encoded import Encoded
from blobflow.proto.errors import DataError, NetError, Unsupported
from blobflow.proto.saved_pb2 import BlobProto
from blobflow.proto.tensors import STRING
from blobflow.readers.formats.images.listings import is_image
from blobflow.readers.formats.location import Location
from blobflow.readers.formats.numpy.raw import RawFormat
from blobflow.readers.formats.opening import open_records, wants_raw
from blobflow.readers.formats.parsing.base import PEEKED, Fields, common_dims, parsed_or_empty
from blobflow.readers.formats.registry import DATA_SETS, check_db_type, container_of, format_of
from blobflow.readers.stores.store import picked
from blobflow.runtime.devices import CPU
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array
from blobflow.runtime.system.sandbox import PathSandbox
from blobflow.runtime.system.urls import urls_in
from blobflow.runtime.transforms.sample_context import BadRecord


def locate(path: str, db_type: str, names: Sequence[str]) -> Location:
    check_db_type(db_type, DATA_SETS)
    return Location(PathSandbox().allowing(urls_in(path)), path, db_type, tuple(dict.fromkeys(names)))


@dataclass(frozen=True)
class FieldOverrides:
    """What the user says about fields, which their first records do not show."""

    ragged: Sequence[str] = ()
    defaults: Mapping[str, str] = dataclasses.field(default_factory=dict)  # as they were typed
    raw_fields: Fields = ()  # all the fields of raw records, each with the dtype in which it is stored


class OpenedDataSet:
    """A data set as `blobflow db` sees it: its store, record format and fields. `location.wanted` picks fields.

    With `limit`, the store may end after that many records. Unless `counted`, the caller checks the count of a
    database that blobflow wrote.
    """

    def __init__(
        self,
        location: Location,
        overrides: FieldOverrides | None = None,
        limit: int | None = None,
        counted: bool = True,
    ) -> None:
        self.location, self._overrides = location, overrides or FieldOverrides()
        self.raw = wants_raw(location, location.wanted)
        self.store = open_records(location, limit, self.raw, counted)
        if container_of(self.store).may_hold_blobs and len(self.store) and _is_saved_blob(self.store.value(0)):
            raise Unsupported(f"{location.name} holds the saved blobs of a model or a checkpoint, not a data set")
        self.format, self.raw_fields = format_of(self.store), self._overrides.raw_fields
        if self.raw_fields and not isinstance(self.format, RawFormat):
            raise Unsupported(f"{location.name} has fields of its own", "--raw-field goes with --db-type raw")
        if self.raw_fields:
            self.store, self.format = self.format.for_reader(self.store, self.raw_fields, 0)
        self.parts = self.store.shards()
        self.classes = list(self.store.classes or self.format.classes)

    @cached_property
    def parsed_fields(self) -> Fields:
        """The fields that a reader must declare: the wanted ones, or all if the format's fields go by position."""
        wanted, ragged, defaults = self.location.wanted, self._overrides.ragged, self._overrides.defaults
        if not defaults:
            declared = tuple(Field(name, None, ()) for name in wanted) if self.format.by_name else ()
            declared = () if self.raw_fields else declared
            fields = self.format.fields_in(self.store, declared or None, not self.format.by_name, False, spread=True)
        elif (found := self.format.fields_with_defaults(self.store, wanted, defaults)) is not None:
            fields = found
        else:
            raise Unsupported("--default is for records that may lack a field, and a TensorProtos has them all")
        if not self.format.has_schema:
            fields = self._usual()
        picked(self.store.name, [field.name for field in fields], [*wanted, *ragged, *defaults])
        return tuple(_overridden(field, field.name in ragged, defaults.get(field.name)) for field in fields)

    @property
    def fields(self) -> Fields:
        by_name = {field.name: field for field in self.parsed_fields}
        return tuple(by_name[name] for name in self.location.wanted or by_name)

    def _usual(self) -> Fields:
        """Infers the fields of plain TensorProtos. A size is ragged if several records differ; one alone is bad."""
        seen = []
        for i in range(min(len(self.store), PEEKED)):
            with contextlib.suppress(DataError):
                seen.append(self.format.describe(self.store.value(i)))
        kinds = [tuple((field.dtype, len(field.dims)) for field in fields) for fields in seen]
        kind = Counter(kinds).most_common(1)[0][0]
        seen = [fields for fields, other in zip(seen, kinds, strict=True) if other == kind]
        usual = []
        for column in zip(*seen, strict=True):
            dims, count = Counter(field.dims for field in column).most_common(1)[0]
            if len(column) - count > (len(column) > 3):
                dims = common_dims(column)
            usual.append(replace(column[0], dims=dims))
        return tuple(usual)

    def record(self, i: int) -> dict[str, Array]:
        """Decodes one record by its own fields, not the data set's. Raises DataError."""
        return self.format.decoded(self.store.record(i), self.location.wanted)

    @cached_property
    def image_files(self) -> list[str]:
        """The fields that hold encoded images, judged by their names or by most of the first records."""
        strings = [field.name for field in self.fields if field.dtype == STRING]
        if self.store.has_file_per_record or not strings:
            return strings
        images, others = Counter[str](), Counter[str]()
        for i in range(min(len(self.store), PEEKED)):
            with contextlib.suppress(DataError):
                for name, array in self.record(i).items():
                    if name in strings and array.size:
                        (images if header_of(array.flat[0]) else others)[name] += 1
        by_name = [name for name in strings if is_image(b"x.%b" % os.fsencode(name))]
        return [name for name in strings if name in by_name or images[name] >= max(others[name], 1)]


def _overridden(field: Field, ragged: bool, default: str | None) -> Field:
    if ragged and not field.lod_level:
        field = replace(field, dims=(None,) * len(field.dims) or (None,))
    if default is None:
        return field
    try:
        parse: Any = {"O": os.fsencode, "f": float}.get(field.dtype.kind, int)
        return replace(field, default=(parse(default),))
    except ValueError:
        raise NetError(f'field "{field.name}" holds {field.dtype}, so its --default cannot be {default!r}') from None


def _is_saved_blob(record: bytes) -> bool:
    blob = parsed_or_empty(BlobProto, record)
    return blob.type in ("Tensor", "DBReader") or str(blob.type).startswith("std::")


def header_of(string: Any) -> Header | None:
    try:
        return read_header(string, None) if isinstance(string, bytes) else None
    except DataError:
        return None


def decoded_image(file: bytes) -> Array:
    """RGB pixels, as DecodeImage gives them. Raises DataError."""
    try:
        encoded = Encoded([file], "rgb", MAX_PIXELS, CPU)
        pixels = np.empty(encoded.shapes[0], np.uint8)
        encoded.decode(0, pixels.reshape(-1))
    except BadRecord as bad:
        raise bad.error from None
    return pixels


def bytes_at(path: Path) -> int:
    """Returns the size of a file, or the total size of the files in a database's folder."""
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]) if file.is_file())


@contextlib.contextmanager
def without_the_net(hint: str) -> Iterator[None]:
    """Removes the net and operator from a DataError, since the user has not seen the generated net."""
    try:
        yield
    except DataError as error:
        if error.place:
            error.place, error.details, error.hint = "", [], error.hint or hint
        raise
