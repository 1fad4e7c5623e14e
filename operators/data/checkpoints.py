"""Saving blobs to a database, and loading them again."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np
from google.protobuf.message import DecodeError

from blobflow.operators.base import Caffe2Operator
from blobflow.operators.data.saved.handles import cannot_save
from blobflow.operators.data.saved.reading import SavedBlobs
from blobflow.operators.data.saved.writing import CHUNK_SIZE, Encoding, save_blobs
from blobflow.proto.errors import DataError, DTypeError, NetError, ShapeError, counted, did_you_mean, listed
from blobflow.proto.saved_pb2 import BlobSerializationOptions, SerializationOptions
from blobflow.readers.database import Database
from blobflow.readers.formats.identification.db_types import folder_type
from blobflow.readers.formats.location import Location
from blobflow.readers.formats.registry import FORMATS, MARKERS, WRITERS, check_db_type
from blobflow.readers.stores.store import Store
from blobflow.runtime.gradient import stops
from blobflow.runtime.ir.dims import conflict, product, show
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.ir.values import Array, Checked, Handle, Value
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, INT64, Port, Scoped
from blobflow.runtime.op.context import Blobs, Context
from blobflow.runtime.op.registry import register

_CONVERSION = re.compile(r"%(?:%|(?P<format>[-+ 0]*[0-9]{0,3}(?:\.[0-9]{1,3})?)l{0,2}(?P<type>[diuoxX]))")


def _after(prefix: str, name: str) -> str:
    """What follows the first occurrence of the prefix, or the whole name."""
    return name.split(prefix, 1)[-1] if prefix else name


def _check_distinct(names: Iterable[str], problem: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise NetError(problem.format(name))


class UsesFiles(Caffe2Operator):
    pure = False
    host_only = True
    ignored: ClassVar[tuple[str, ...]] = ("db_options",)
    gradient = stops
    absolute_path: bool = arg(default=False, doc="Without it, even a path that starts with / is below the root.")

    def rooted(self, path: str) -> str:
        return path if self.absolute_path else path.lstrip("/")


@register
class Save(UsesFiles):
    """Writes its inputs to a database, which takes the place of any earlier one once it is complete."""

    inputs: ClassVar[tuple[Port, ...]] = (Port("blobs", kinds=(), variadic=True, anywhere=True, ragged=True),)
    contextual = True
    writes_files = True
    db: str = arg(doc="The path.")
    db_type: str = arg(doc="`minidb`, `lmdb` or `leveldb`.")
    strip_prefix: str = arg(default="", doc="Drops from each name everything up to and including this.")
    blob_name_overrides: tuple[str, ...] = arg(default=(), doc="A name to store each input under.")
    chunk_size: int = arg(default=-1, ge=-1, doc="The most elements in a record. -1 is 1,000,000, and 0 is no limit.")
    options: bytes = arg(default=b"", doc="A serialized SerializationOptions: chunk sizes and bfloat16, by name.")

    def check(self) -> None:
        check_db_type(self.db_type)
        if self.db_type.lower() not in WRITERS:
            raise NetError(f'blobs cannot be saved with db_type "{self.db_type}"', f"use {', '.join(WRITERS)}")
        if self.blob_name_overrides and self.strip_prefix:
            raise NetError("give strip_prefix or blob_name_overrides, not both")
        if len(self._names) != len(self.site.inputs):
            raise NetError(
                f"it has {counted(len(self.site.inputs), 'input')}, but {len(self._names)} blob_name_overrides"
            )
        for blob, name in zip(self.site.inputs, self._names, strict=True):
            if not name or re.search("[\ud800-\udfff]", name):
                raise NetError(f'blob "{blob}" would be saved as {name!r}, but a name is UTF-8 and not empty')
        _check_distinct(self._names, 'two blobs would be saved as "{}"')
        _ = self._encodings  # building them validates the options
        self.site.sandbox.check_write(self.rooted(self._path(0)))  # fail now, and not after hours of training

    def _path(self, iteration: int) -> str:
        return self.db

    @cached_property
    def _names(self) -> Sequence[str]:
        return self.blob_name_overrides or [_after(self.strip_prefix, name) for name in self.site.inputs]

    @cached_property
    def _encodings(self) -> list[tuple[re.Pattern[str], Encoding]]:
        try:
            rules = SerializationOptions.FromString(self.options).options
            patterns = [re.compile(rule.blob_name_regex or "(?s).*") for rule in rules]
        except DecodeError:
            raise NetError("options is not a serialized SerializationOptions") from None
        except (re.error, OverflowError, RecursionError) as error:
            raise NetError(f"options has a blob_name_regex that is not a regular expression: {error}") from None
        if any(rule.chunk_size < -1 or not isinstance(rule.blob_name_regex, str) for rule in rules):
            raise NetError("in options, a chunk_size must be at least -1 and a blob_name_regex UTF-8")
        sizes = [{0: CHUNK_SIZE, -1: None}.get(rule.chunk_size, rule.chunk_size) for rule in rules]
        return [
            (pattern, Encoding(size, rule.float_format == BlobSerializationOptions.FLOAT_BFLOAT16))
            for pattern, size, rule in zip(patterns, sizes, rules, strict=True)
        ]

    def _encoding(self, name: str) -> Encoding:
        # In the chunk_size argument, -1 and 0 have the opposite meanings from those in SerializationOptions.
        otherwise = Encoding({-1: CHUNK_SIZE, 0: None}.get(self.chunk_size, self.chunk_size))
        return next((encoding for pattern, encoding in self._encodings if pattern.fullmatch(name)), otherwise)

    def infer(self, *blobs: Spec) -> None:
        for name, spec in zip(self.site.inputs, blobs, strict=True):
            if spec.kind in (Kind.QUEUE, Kind.READER):
                raise cannot_save(name, spec.kind)

    def write(self, context: Context, db: str, blobs: Sequence[Value]) -> None:
        path = self.site.sandbox.to_write(self.rooted(db))
        if not os.path.isdir(path.parent):
            hint = "set absolute_path to 1 for a path outside the root" if self.rooted(db) != db else ""
            raise DataError(f"cannot write {db}: the folder {path.parent} does not exist", hint)
        save_blobs(path, self.db_type, dict(zip(self._names, blobs, strict=True)), self._encoding)
        context.settle()

    def run(self, context: Context, *blobs: Value) -> None:
        self.write(context, self.db, blobs)


@register
class Checkpoint(Save):
    """Saves its inputs, the iteration among them, whenever the iteration is a multiple of `every`."""

    inputs = (
        Port("iter", INT64, host=True, by_value=False),
        Port("blobs", kinds=(), optional=True, variadic=True, anywhere=True, ragged=True),
    )
    db: str = arg(doc="The path, as a printf pattern for the iteration, such as `at_%04d`.")
    every: int = arg(default=1, ge=1, doc="Iterations from one checkpoint to the next.")

    def check(self) -> None:
        numbers = [match for match in _CONVERSION.finditer(self.db) if match["type"]]
        if len(numbers) > 1 or "%" in _CONVERSION.sub("", self.db):
            raise NetError(
                f'db "{self.db}" is not a pattern for one whole number',
                "use one conversion such as %d or %06d, and %% for a percent sign",
            )
        super().check()

    def _path(self, iteration: int) -> str:
        return _CONVERSION.sub(lambda m: f"%{m['format']}{m['type']}" % iteration if m["type"] else "%", self.db)

    def infer(self, *blobs: Spec) -> None:
        if conflict(product(blobs[0].shape), 1):
            raise ShapeError(f"iter has shape {show(blobs[0].shape)}, but must hold one element")
        super().infer(*blobs)

    def run(self, context: Context, *blobs: Checked) -> None:
        iteration = blobs[0].item()
        if iteration % self.every == 0:
            self.write(context, self._path(iteration), blobs)


@register
class Snapshot(Checkpoint):
    """An older name of Checkpoint."""


@register
class Load(UsesFiles, Scoped):
    """Reads saved blobs from files, or from the databases that are its inputs. If it fails, no blob changes."""

    inputs = (Port("db", kinds=(Kind.DB,), optional=True, variadic=True),)
    outputs = (Port("blobs", kinds=(), optional=True, variadic=True),)
    ignored = ("db_options", "shape")
    db: str = arg(default="", doc="The path, where there is no input.")
    dbs: tuple[str, ...] = arg(default=(), doc="Several paths, in place of `db`.")
    db_type: str = arg(default="", doc="`minidb`, `lmdb` or `leveldb`. By default it is told from the path.")
    load_all: bool = arg(default=False, doc="Load every blob, and not only the outputs.")
    source_blob_names: tuple[str, ...] = arg(default=(), doc="The stored name of each output.")
    strip_prefix: str = arg(default="", doc="Drops from each stored name everything up to and including this.")
    add_prefix: str = arg(default="", doc="Then puts this before each stored name.")
    allow_incomplete: bool = arg(default=False, doc="An output that is not stored keeps its value, if it has one.")
    keep_device: bool = arg(default=False, doc="No effect: a blob goes to the device of the operators that read it.")

    def check(self) -> None:
        check_db_type(self.db_type)
        if not (self.site.inputs or self.db or self.dbs):
            raise NetError("it has nothing to load from", "give it db, dbs or an open database as its input")
        if not (self.site.outputs or self.load_all):
            raise NetError("it has no outputs, so it would load nothing", "name the blobs, or set load_all to 1")
        if self.source_blob_names and (self.load_all or self.strip_prefix):
            raise NetError("source_blob_names goes with neither load_all nor strip_prefix")
        if len(self._sources) != len(self.site.outputs):
            raise NetError(
                f"it has {counted(len(self.site.outputs), 'output')}, but {len(self._sources)} source_blob_names"
            )
        _check_distinct(self.dbs, "dbs lists {} twice")
        _check_distinct(self.site.outputs, 'it has the output "{}" twice')
        for location in self._locations():
            self.site.sandbox.check_read(location.name)

    @property
    def _sources(self) -> Sequence[str]:
        return self.source_blob_names or self.site.outputs

    def _locations(self) -> list[Location]:
        paths = () if self.site.inputs else self.dbs or (self.db,)
        return [Location(self.site.sandbox, self.rooted(path), self.db_type) for path in paths]

    def writes(self, net_blobs: Callable[[], Sequence[str]]) -> Sequence[str]:
        return net_blobs() if self.load_all else ()

    def infer(self, blobs: dict[str, Spec], *databases: Spec) -> None:
        blobs.clear()

    def preflight(self, *databases: Spec) -> None:
        for location in self._locations():
            location.open(limit=1)

    def _stores(self, databases: Sequence[Value]) -> list[Store]:
        """Returns a store for each file to load, since each file's checksums are verified separately."""
        stores, locations = [], self._locations()
        for name, database in zip(self.site.inputs, databases, strict=True):
            if not isinstance(database, Database):
                raise DTypeError(f'"{name}" is a DB on a queue, which holds no saved blobs')
            if len(database.store.shards()) > 1:
                locations.append(database.location)
            else:
                stores.append(database.store)
        return stores + [Location(at.sandbox, file, at.db_type).open() for at in locations for file in at.files()]

    def run(self, context: Context, blobs: Blobs, *databases: Value) -> None:
        checkpoints = [SavedBlobs(store) for store in self._stores(databases)]
        found: dict[str, list[tuple[SavedBlobs, str]]] = {}
        for saved in checkpoints:
            for stored in saved.names:
                found.setdefault(self.add_prefix + _after(self.strip_prefix, stored), []).append((saved, stored))
        sources = dict(zip(self.site.outputs, self._sources, strict=True))
        missing = [source for source in sources.values() if source not in found]
        if missing and not self.allow_incomplete:
            files = listed(saved.store.name for saved in checkpoints)
            raise DataError(
                f"no blob {_quoted(missing)} in {files}", did_you_mean(missing[0], found, f"there are {_quoted(found)}")
            )
        loaded = {}
        for name, source in ({name: name for name in found} if self.load_all else sources).items():
            places = found.get(source, [])
            if len(places) > 1:
                both = " and ".join(f'"{stored}" in {saved.store.name}' for saved, stored in places[:2])
                raise DataError(f'blob "{source}" is there twice: as {both}')
            for saved, stored in places:
                loaded[name] = saved.load(stored, self.site.sandbox)
        context.shared.handles.update(value for value in loaded.values() if isinstance(value, Handle))
        blobs.update(loaded)


def _quoted(names: Iterable[str]) -> str:
    return listed(f'"{name}"' for name in names)


@register
class DBExists(UsesFiles):
    """Whether there is a database at a path."""

    outputs = (Port("exists", BOOL),)
    db_name: str = arg(doc="The path.")
    db_type: str = arg(default="", doc="`lmdb`, `minidb`, `leveldb` or `protodb`. By default any.")

    def check(self) -> None:
        check_db_type(self.db_type)
        self.site.sandbox.to_read(self.rooted(self.db_name))

    def infer(self) -> Spec:
        return Spec(())

    def run(self) -> Array:
        path, db_type = self.site.sandbox.to_read(self.rooted(self.db_name)), self.db_type.lower()
        if os.path.isdir(path):
            return np.array(folder_type(path) in ([db_type] if db_type else MARKERS))
        return np.array(os.path.isfile(path) and not (db_type and FORMATS[db_type].file_type is None))
