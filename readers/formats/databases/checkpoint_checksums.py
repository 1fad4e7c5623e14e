"""What makes a cut or damaged checkpoint recognisable: each record's format version, number and checksum.

They are fields of the records' BlobProtos that Caffe2 does not know, and so ignores.
"""

import itertools
import zlib
from collections.abc import Iterable, Iterator

from google.protobuf.message import DecodeError

from blobflow.proto.errors import DataError, counted
from blobflow.proto.saved_pb2 import BlobProto
from blobflow.readers.stores.store import Store

FORMAT_VERSION = 1
_CHECKSUM_BYTES = 4
_CHECKSUM_TAG = BlobProto(checksum=0).SerializeToString()[:-_CHECKSUM_BYTES]
_VERSION_TAG = BlobProto(format_version=0).SerializeToString()[:-1]


def with_checksums(records: Iterable[tuple[bytes, bytes]]) -> Iterator[tuple[bytes, bytes]]:
    """Adds the fields to (key, serialized BlobProto) records."""
    for number, (record, following) in enumerate(itertools.pairwise(itertools.chain(records, [None]))):
        assert record is not None
        key, body = record
        head = BlobProto(format_version=FORMAT_VERSION, record=number, last_record=following is None)
        parts = [head.SerializeToString(), body, _CHECKSUM_TAG]
        yield key, b"".join([*parts, _checksum(key, *parts)])


def _checksum(*parts: bytes | memoryview) -> bytes:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES, "little")


def checked_records(store: Store) -> Iterator[tuple[bytes, BlobProto, int]]:
    """Each record's key, message and size. The store is known to be whole only once they have all been taken."""
    if not len(store):
        raise DataError(f"{store.name} holds no blobs: it is empty or cut short")
    numbers, last = [], None
    for i in range(len(store)):
        key, value = store.key(i), store.value(i)
        blob = parse_blob(store, i, value)
        # Either end of a record shows that it was checksummed, so damage to one cannot pass it off as Caffe2's.
        if value.startswith(_VERSION_TAG) or blob.HasField("checksum"):
            if blob.format_version > FORMAT_VERSION:
                raise DataError(
                    f"{store.name} has format version {blob.format_version}, "
                    f"and this blobflow reads up to version {FORMAT_VERSION}",
                    "upgrade blobflow; if no later one wrote it, it is damaged",
                )
            if _checksum(key, memoryview(value)[:-_CHECKSUM_BYTES]) != value[-_CHECKSUM_BYTES:]:
                if not value.startswith(_VERSION_TAG):  # a data set's checksum has the same number
                    raise _no_blob(store, i)
                raise DataError(f"{store.source(i)}: the record is damaged: its checksum does not match")
            numbers.append(blob.record)
            last = blob.record if blob.last_record else last
        elif not blob.type:
            raise _no_blob(store, i)
        yield key, blob, len(value)
    if numbers and last is None:
        raise DataError(f"{store.name} is cut short: it has {counted(len(store), 'record')}, and the last is missing")
    if last is not None and not (len(store) == last + 1 and sorted(numbers) == list(range(len(store)))):
        raise DataError(
            f"{store.name} is damaged: records are missing, doubled or from elsewhere. It was written with "
            f"{counted(last + 1, 'record')}, and has {len(set(numbers))} of them among its {len(store)}"
        )


def parse_blob(store: Store, i: int, value: bytes) -> BlobProto:
    try:
        return BlobProto.FromString(value)
    except DecodeError:
        raise _no_blob(store, i) from None


def _no_blob(store: Store, i: int) -> DataError:
    return DataError(
        f"{store.source(i)}: the record is damaged, or is not a saved blob",
        "Load takes what Save wrote; open a data set with CreateDB",
    )
