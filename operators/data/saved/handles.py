"""Counters, mutexes and open databases as BlobProtos."""

import bisect
from typing import Any

from google.protobuf.message import DecodeError

from blobflow.operators.control.counters import Counter, Mutex
from blobflow.operators.data.reading import CreateDB
from blobflow.proto import TensorProto, VarDef
from blobflow.proto.errors import DataError, DTypeError
from blobflow.proto.saved_pb2 import BlobProto, DBReaderProto
from blobflow.proto.tensors import DATA_TYPES
from blobflow.readers.database import Database
from blobflow.readers.formats.identification.db_types import type_of
from blobflow.readers.formats.location import Location
from blobflow.readers.formats.registry import MARKERS, container_of
from blobflow.readers.io.byte_source import byte_source
from blobflow.runtime.ir.spec import Kind
from blobflow.runtime.ir.values import Handle
from blobflow.runtime.op.declarations import declared_spec
from blobflow.runtime.system.sandbox import PathSandbox

COUNTER = "std::unique_ptr<Counter<int64_t>>"
MUTEX = "std::unique_ptr<std::mutex>"
DB_READER = "DBReader"

_INSTEAD = {
    Kind.READER: "keep its position with ws.reader(name).state_dict()",
    Kind.QUEUE: "dequeue its entries, and save those",
}


def cannot_save(name: str, kind: Kind) -> DTypeError:
    what = "DB on a queue" if kind is Kind.DB else kind
    return DTypeError(f'blob "{name}" is a {what}, which cannot be saved', _INSTEAD.get(kind, ""))


def handle_to_proto(name: str, handle: Handle) -> BlobProto:
    if isinstance(handle, Counter):
        count = TensorProto(name=name, dims=[1], data_type=TensorProto.INT64, int64_data=[handle.count])
        return BlobProto(name=name, type=COUNTER, tensor=count)
    if isinstance(handle, Mutex):
        return BlobProto(name=name, type=MUTEX, content=b"")
    if isinstance(handle, Database):
        return BlobProto(name=name, type=DB_READER, content=_describe(name, handle).SerializeToString())
    raise cannot_save(name, handle.spec.kind)


def handle_from_proto(blob: BlobProto, sandbox: PathSandbox) -> Handle:
    """Recreates a saved counter, mutex or database. A database's path is resolved in the sandbox."""
    if blob.type == COUNTER:
        if len(blob.tensor.int64_data) != 1:
            raise DataError("a counter must hold one int64")
        return Counter(blob.tensor.int64_data[0])
    if blob.type == MUTEX:
        return Mutex()
    if blob.type != DB_READER:
        raise DataError(f"its type is {blob.type}, which blobflow cannot load")
    try:
        return _reopen(DBReaderProto.FromString(blob.content), sandbox)
    except DecodeError:
        raise DataError("its content is not a DBReaderProto") from None


def _describe(name: str, database: Database) -> DBReaderProto:
    location, position = database.location, database.position
    try:
        saved = DBReaderProto(
            name=name,
            source=location.name,
            db_type=location.db_type or _type_at(location),
            position=position,
            num_shards=database.num_shards,
            shard_id=database.shard_id,
            fingerprint=database.fingerprint(),
            given_db_type=location.db_type,
        )
    except ValueError:
        raise DataError(f'blob "{name}" cannot be saved: the path {location.name!r} is not UTF-8') from None
    if _can_seek(saved, database) and database.rows:  # Caffe2 refuses a key for a database that cannot seek
        key = database.store.key(database.rows[position % len(database.rows)])
        if key.isascii():
            saved.key = key.decode()
    if database.raw:
        saved.raw = True
    if database.declared:
        saved.declared.name, saved.declared.kind = name, VarDef.DB
        for field in database.declared:
            dtype: Any = DATA_TYPES.get(field.dtype)
            dims = [-1 if dim is None else dim for dim in field.dims]
            saved.declared.field.add(
                name=field.name, dtype=dtype, dims=dims, layout=field.layout, lod_level=field.lod_level
            )
    return saved


def _type_at(location: Location) -> str:
    return location.remote.db_type if location.remote else type_of(byte_source(location.name, location.sandbox))


def _can_seek(saved: DBReaderProto, database: Database) -> bool:
    if database.location.remote:  # Caffe2 reads no URL
        return False
    store = database.store
    return saved.db_type.lower() in MARKERS and len(store.shards()) == 1 and container_of(store).has_sorted_keys


def _reopen(saved: DBReaderProto, sandbox: PathSandbox) -> Database:
    db_type = saved.given_db_type if saved.HasField("given_db_type") else saved.db_type
    if not (isinstance(saved.source, str) and isinstance(db_type, str)):  # invalid UTF-8 comes back as bytes
        raise DataError("its database's path or type is not UTF-8")
    maker = CreateDB(
        db=saved.source, db_type=db_type, num_shards=saved.num_shards, shard_id=saved.shard_id, raw=saved.raw
    )
    declared = declared_spec(saved.declared) if saved.HasField("declared") else None
    location = Location(sandbox, maker.db, maker.db_type)
    database = Database(location, maker.num_shards, maker.shard_id, declared.fields if declared else None, maker.raw)
    if saved.HasField("position"):
        if saved.fingerprint != database.fingerprint():
            raise DataError(
                f"{saved.source} no longer holds the records that it did when the position was saved",
                "load the other blobs by name, and open the database anew with CreateDB",
            )
        database.position = saved.position
    elif saved.key and _can_seek(saved, database):
        key = saved.key.encode() if isinstance(saved.key, str) else saved.key
        database.position = bisect.bisect_left(range(len(database.store)), key, key=database.store.key)
    # With this origin, a net that opens the same database reuses this handle, and so resumes at its position.
    database.origin = maker.origin((), declared)
    return database
