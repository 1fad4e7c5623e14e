"""The table of container formats: how each is recognised, opened, parsed and written.

A container format, such as tar or LMDB, lays records out in files. Its `Store` finds them, and a `RecordFormat` turns
them into columns. To add a format, write those two classes in a folder of their own, and add an entry to `_FORMATS`.
Other code asks the entry or the store for what it needs to know, and never tests for one format's store class.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from blobflow.proto import file_types
from blobflow.proto.errors import NetError, did_you_mean
from blobflow.readers.formats.databases.entry_columns import EntryColumns
from blobflow.readers.formats.databases.leveldb_store import LevelDB, replace_leveldb
from blobflow.readers.formats.databases.lmdb_store import LMDB, new_lmdb, write_lmdb
from blobflow.readers.formats.databases.minidb import MiniDB, may_be_minidb, new_minidb, write_minidb
from blobflow.readers.formats.databases.protodb import ProtoDB
from blobflow.readers.formats.databases.recognising import database_format
from blobflow.readers.formats.databases.whole_values import WholeValueFormat
from blobflow.readers.formats.images.image_files import ImageFileFormat
from blobflow.readers.formats.images.image_folder import ImageFiles, open_image_folder
from blobflow.readers.formats.numpy.arrays import Arrays, open_npy, open_npz
from blobflow.readers.formats.numpy.raw import RawFile, RawFormat
from blobflow.readers.formats.numpy.rows import RowFormat
from blobflow.readers.formats.objects.python_samples import PythonSampleFormat
from blobflow.readers.formats.objects.store import Objects
from blobflow.readers.formats.parsing.base import RecordFormat
from blobflow.readers.formats.tables import opening as tables
from blobflow.readers.formats.tables.format import TableFormat
from blobflow.readers.formats.tables.table import JoinedTables, Table
from blobflow.readers.formats.tar.samples import TarSampleFormat, checked_sample
from blobflow.readers.formats.tar.store import Tar
from blobflow.readers.formats.tfrecord.examples import ExampleFormat
from blobflow.readers.formats.tfrecord.store import TFRecord, payload_of
from blobflow.readers.io.byte_source import ByteSource
from blobflow.readers.stores.joined import Joined, JoinedColumns, JoinedFiles
from blobflow.readers.stores.mapped_file import MappedFile
from blobflow.readers.stores.store import ColumnStore, Store

# Takes a file, how many records are enough (None: all), and the columns to open (none: all).
Opener: TypeAlias = Callable[[ByteSource, int | None, Sequence[str]], Store]
# Writes (key, value) pairs as a database, atomically.
DatabaseWriter: TypeAlias = Callable[[Path, Iterable[tuple[bytes, bytes]]], None]
# Starts an atomic write, and yields a function that adds pairs, whose keys must rise.
Appender: TypeAlias = Callable[[Path], AbstractContextManager[Callable[[Iterable[tuple[bytes, bytes]]], None]]]


@dataclass(frozen=True)
class ContainerFormat:
    db_type: str  # its name in CreateDB and --db-type; empty for a store that is not opened from a path
    store: type[Store]
    record_format: Callable[[Any], RecordFormat]  # takes a `store`, or a `Joined` of several
    open: Opener | None = None
    file_type: file_types.FileType | None = None  # recognises a file by its first bytes
    _: KW_ONLY
    marker: str = ""  # recognises a folder, which has a file of this name
    # Recognises a file that no signature fits by reading on. It also gets the type that the file's name suggests.
    probe: Callable[[ByteSource, file_types.FileType | None], bool] | None = None
    write: DatabaseWriter | None = None  # for Save
    append: Appender | None = None  # for `bf.Writer`
    payload: Callable[[bytes], bytes] | None = None  # verifies a raw value, and strips its framing
    has_raw_values: bool = True  # a record is a byte string, which fields=["key", "value"] can give undecoded
    has_sorted_keys: bool = False
    has_named_records: bool = False  # a key is a name that people know, which `blobflow db convert` keeps
    is_key_value: bool = False  # the values may be anything, such as image files or the records of `bf.Writer`
    may_hold_blobs: bool = False  # Load can read a model or a checkpoint from it
    reads_ranges: bool = False  # a remote file is read by ranges, and so is never downloaded whole

    @property
    def is_columnar(self) -> bool:
        """Whether the columns to read are chosen when a file is opened."""
        return issubclass(self.store, ColumnStore)


def by_rows(open_store: Callable[[ByteSource, int | None], Store]) -> Opener:
    """Adapts the constructor of a row-oriented store, which has no columns to choose."""
    return lambda file, limit, columns: open_store(file, limit)


def _database(db_type: str, store: Any, file_type: file_types.FileType | None, **traits: Any) -> ContainerFormat:
    return ContainerFormat(db_type, store, database_format, by_rows(store), file_type, may_hold_blobs=True, **traits)


def _table(file_type: file_types.FileType, open_table: Opener, **traits: Any) -> ContainerFormat:
    store: Any = Table  # abstract, and only ever used to recognise its subclasses
    return ContainerFormat(file_type.db_type, store, TableFormat, open_table, file_type, has_raw_values=False, **traits)


def _whole_values(view: EntryColumns) -> RecordFormat:
    return WholeValueFormat(view, container_of(view.base).payload)


_sorted_database = partial(_database, is_key_value=True, has_sorted_keys=True)

# Signatures and markers are tried in this order.
_FORMATS = (
    _sorted_database(
        "lmdb", LMDB, file_types.LMDB, marker="data.mdb", write=write_lmdb, append=partial(new_lmdb, ordered=True)
    ),
    _sorted_database("leveldb", LevelDB, None, marker="CURRENT", write=replace_leveldb),
    ContainerFormat(
        "tfrecord", TFRecord, lambda _: ExampleFormat(), by_rows(TFRecord), file_types.TFRECORD, payload=payload_of
    ),
    ContainerFormat(
        "tar", Tar, TarSampleFormat, by_rows(Tar), file_types.TAR, payload=checked_sample, has_named_records=True
    ),
    ContainerFormat("npy", Arrays, RowFormat, open_npy, file_types.NPY, has_raw_values=False),
    ContainerFormat("npz", Arrays, RowFormat, open_npz, file_types.NPZ, has_raw_values=False),
    ContainerFormat("raw", RawFile, RawFormat, RawFile, has_raw_values=False),
    _table(file_types.PARQUET, tables.open_parquet, reads_ranges=True),
    _table(file_types.ARROW, tables.open_arrow),
    _table(file_types.CSV, tables.open_csv),
    _table(file_types.JSON_LINES, tables.open_json_lines),
    _table(file_types.JSON_ARRAY, tables.open_json_array),
    _table(file_types.COCO, tables.open_coco),
    _table(file_types.HDF5, tables.open_hdf5),
    _database(
        "minidb",
        MiniDB,
        file_types.MINIDB,
        is_key_value=True,
        probe=may_be_minidb,
        write=write_minidb,
        append=new_minidb,
    ),
    _database("protodb", ProtoDB, file_types.PROTODB),
    ContainerFormat("images", ImageFiles, ImageFileFormat, by_rows(open_image_folder), has_named_records=True),
    ContainerFormat("", Objects, PythonSampleFormat, has_raw_values=False),
    ContainerFormat("", EntryColumns, _whole_values, has_named_records=True),
)

FORMATS = {format.db_type: format for format in _FORMATS if format.db_type}
DATA_SETS = sorted(FORMATS)
BLOB_STORES = [db_type for db_type in DATA_SETS if FORMATS[db_type].may_hold_blobs]
WRITERS = {db_type: write for db_type in DATA_SETS if (write := FORMATS[db_type].write)}
APPENDERS = {db_type: append for db_type in DATA_SETS if (append := FORMATS[db_type].append)}
# What has no mark of another format is opened as these: a folder or a picture, and any other file.
UNMARKED_FOLDER, UNMARKED_FILE = "images", "minidb"
MARKERS = {db_type: format.marker for db_type, format in FORMATS.items() if format.marker}


def container_of(store: Store) -> ContainerFormat:
    """Returns the entry for a store, or for the first shard of a joined one."""
    return next(format for format in _FORMATS if isinstance(store.shards()[0], format.store))


def joined(parts: Sequence[Any], name: str) -> Store:
    """Returns shards as one store, of the fastest kind that suits them all."""
    for kind, join in ((MappedFile, JoinedFiles), (Table, JoinedTables), (ColumnStore, JoinedColumns)):
        if all(isinstance(part, kind) for part in parts):
            return join(parts, name)
    return Joined(parts, name)


def format_of(store: Store) -> RecordFormat:
    """Returns the format of a store's records. Raises UnknownRecords if blobflow cannot decode them."""
    return container_of(store).record_format(store)


def check_db_type(db_type: str, known: Collection[str] = BLOB_STORES) -> None:
    if db_type and db_type.lower() not in known:
        raise NetError(f'unknown db_type "{db_type}"', did_you_mean(db_type, known, f"use {', '.join(known)}"))
