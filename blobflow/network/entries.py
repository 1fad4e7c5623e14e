"""A queue's entries to and from the requests of `proto/queues.proto`, and the limits on those."""

import math
import operator
import struct
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError, Message

from blobflow.proto import TensorProto
from blobflow.proto.errors import DataError, named
from blobflow.proto.queues_pb2 import Blob, ProduceRequest
from blobflow.proto.queues_pb2 import Entry as EntryProto
from blobflow.proto.tensors import DATA_TYPES, DTYPES, STRING, shape_of
from blobflow.proto.wire import spans
from blobflow.readers.queues.packed import PackedStrings
from blobflow.readers.queues.queue import Entry, copied
from blobflow.runtime.devices import CPU, move
from blobflow.runtime.ir.values import Checked, LoDTensor, TensorList, Value
from blobflow.runtime.memory.blobs import freeze

MAX_MESSAGE_BYTES = 64 << 20
# Of everything but the blobs' data. Parsing makes an object of every two such bytes, so they are counted before it.
MAX_DESCRIPTION_BYTES = 1 << 20

# The buffers that, joined, are a serialized request with one entry; their total size; and how much of that is not
# data. Serialized requests, joined, are one with all their entries, so records are copied once on their way to gRPC.
Encoded: TypeAlias = tuple[list[Any], int, int]
# A blob's serialized form up to its data, the buffers of the data, and their size.
_EncodedBlob: TypeAlias = tuple[bytes, Sequence[Any], int]

_ENTRIES, _BLOBS, _DATA = ProduceRequest.ENTRIES_FIELD_NUMBER, EntryProto.BLOBS_FIELD_NUMBER, Blob.DATA_FIELD_NUMBER
_LENGTHS = Blob.LENGTHS_FIELD_NUMBER
_DTYPES = {number: DTYPES[number] for number in Blob.Type.values() if number != Blob.BYTES}
_NUMBER_TYPES = {dtype: number for number, dtype in _DTYPES.items() if dtype is not STRING}
_REQUEST_BYTES = 3 << 20  # how large requests are made, if large entries are waiting
_LARGE_ENTRY_BYTES = 64 << 10  # from here on, copying the data takes longer than finding it
_SMALLER = "put fewer records in an entry"


def encode_entry(blobs: Sequence[Any]) -> Encoded:
    """Converts blobs as `BlobsQueue.put` does. Later changes to them do not reach the result."""
    buffers: list[Any] = [b""]
    parts: Sequence[Any]
    described = data = 0
    for blob in blobs:
        if type(blob) is bytes:
            head, parts, size = _plain_head(Blob.BYTES, (), len(blob)), [blob], len(blob)
        elif type(blob) is list and blob and operator.countOf(map(type, blob), bytes) == len(blob):
            head, parts, size = _encode_strings(_description(Blob.STRING, (len(blob),)), blob)
        elif type(blob) in (np.ndarray, int) and (kind := _NUMBER_TYPES.get((array := np.asarray(blob)).dtype)):
            head, parts, size = _plain_head(kind, array.shape, array.nbytes), [array.tobytes()], array.nbytes
        else:
            head, parts, size = _encode_blob(copied(blob))
        buffers.append(head)
        buffers += parts
        described, data = described + len(head), data + size
    buffers[0] = _field_start(_ENTRIES, described + data)
    described += len(buffers[0])
    if described + data > MAX_MESSAGE_BYTES:
        raise DataError(
            f"the entry has {described + data:,} bytes, and the limit of a message is {MAX_MESSAGE_BYTES >> 20} MiB",
            _SMALLER,
        )
    if described > MAX_DESCRIPTION_BYTES:
        raise _overlong_description()
    return buffers, described + data, described


def _encode_blob(value: Value) -> _EncodedBlob:
    if isinstance(value, bytes):
        return _plain_head(Blob.BYTES, (), len(value)), [value], len(value)
    if isinstance(value, TensorList):
        raise DataError("a TensorList cannot be sent to another process", "put each of its samples as an entry")
    lod, array = (value.lod, value.data) if isinstance(value, LoDTensor) else ((), value)
    array = array if type(array) is np.ndarray else np.asarray(move(array, CPU), order="C")
    kind: Any = DATA_TYPES[array.dtype]
    if kind != Blob.STRING and not lod:
        return _plain_head(kind, array.shape, array.nbytes), [array], array.nbytes
    levels = [Blob.Offsets(offsets=level.tolist()) for level in lod]
    description = Blob(type=kind, dims=array.shape, lod=levels).SerializeToString()
    if kind == Blob.STRING:
        return _encode_strings(description, array.reshape(-1).tolist())
    return _head(description, array.nbytes), [array], array.nbytes


def _encode_strings(description: bytes, strings: Sequence[bytes]) -> _EncodedBlob:
    lengths = list(map(len, strings))
    size = sum(lengths)
    if size <= MAX_MESSAGE_BYTES:  # or `encode_entry` refuses it, and a length may not fit its field
        description += _field_start(_LENGTHS, 4 * len(lengths)) + struct.pack(f"<{len(lengths)}I", *lengths)
    return _head(description, size), strings, size


def _head(description: bytes, size: int) -> bytes:
    inner = description + _field_start(_DATA, size)
    return _field_start(_BLOBS, len(inner) + size) + inner


@lru_cache(1024)
def _description(kind: Any, shape: tuple[int, ...]) -> bytes:
    return Blob(type=kind, dims=shape).SerializeToString()


@lru_cache(1024)
def _plain_head(kind: Any, shape: tuple[int, ...], size: int) -> bytes:
    return _head(_description(kind, shape), size)


@lru_cache(1024)
def _field_start(number: int, size: int) -> bytes:
    """The tag and the length that precede a string or a message of `size` bytes."""
    start = [number << 3 | 2]
    while size >= 0x80:
        start.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*start, size])


def take_request(unsent: deque[Encoded], sent: deque[Encoded]) -> list[Any]:
    """Moves the entries of the next request from one queue to the other, and returns their buffers."""
    buffers: list[Any] = []
    count = size = described = 0
    while unsent:
        own, own_size, own_described = unsent[0]
        count, size, described = count + 1, size + own_size, described + own_described
        if size > MAX_DESCRIPTION_BYTES and count > 1:
            # The server takes a larger request apart in Python, which pays only for large entries.
            is_worthwhile = count * _LARGE_ENTRY_BYTES <= size <= _REQUEST_BYTES
            if not is_worthwhile or described > MAX_DESCRIPTION_BYTES:
                break
        sent.append(unsent.popleft())
        buffers += own
    return buffers


class ParsedRequest(NamedTuple):
    """A parsed request. If `data` is not None, it has each blob's data in order, and `fields` has none."""

    fields: ProduceRequest
    data: list[bytes | memoryview] | None = None


def parse_request(message: bytes) -> ParsedRequest:
    view = memoryview(message)
    try:
        if len(message) <= MAX_DESCRIPTION_BYTES:
            first = next(spans(view, 0, len(view)), None)
            if first is None or first.stop < _LARGE_ENTRY_BYTES:
                return ParsedRequest(ProduceRequest.FromString(message))
        return _Splitter(view).request()
    except DecodeError:
        raise DataError("the message is not a ProduceRequest") from None


class _Splitter:
    """Parses all of a request but its data, which protobuf would copy twice. It counts the rest before parsing it."""

    def __init__(self, message: memoryview) -> None:
        self._message, self._described = message, 0

    def request(self) -> ParsedRequest:
        request, data = ProduceRequest(), list[bytes | memoryview]()
        for entry_span in self._parse_except(_ENTRIES, request, 0, len(self._message)):
            entry = request.entries.add()
            for blob_span in self._parse_except(_BLOBS, entry, *entry_span):
                found = self._parse_except(_DATA, entry.blobs.add(), *blob_span)
                data.append(self._message[slice(*found[-1])] if found else b"")  # in protobuf, the last value counts
        return ParsedRequest(request, data)

    def _parse_except(self, number: int, into: Message, start: int, stop: int) -> list[tuple[int, int]]:
        """Parses the message between two offsets, but for one field. Returns the offsets of that field's values."""
        values, others = [], []
        for span in spans(self._message, start, stop):
            if span.sized and span.number == number:
                values.append((span.payload, span.stop))
                self._described += span.payload - span.start
            else:
                others.append(self._message[span.start : span.stop])
                self._described += span.stop - span.start
            if self._described > MAX_DESCRIPTION_BYTES:
                raise _overlong_description()
        if others:
            into.MergeFromString(b"".join(others))
        return values


def _overlong_description() -> DataError:
    return DataError(
        f"the shapes, lengths and offsets in a message have a limit of {MAX_DESCRIPTION_BYTES >> 20} MiB", _SMALLER
    )


def decode_entries(request: ParsedRequest) -> list[Entry]:
    entries: list[Entry] = []
    data = repeat(None) if request.data is None else iter(request.data)
    try:
        for entry in request.fields.entries:  # protobuf slices a short list sooner than it iterates over one
            entries.append(tuple(map(_decode_blob, entry.blobs[:], data)))
    except DataError as error:
        raise named(error, f"a blob of the request's entry {len(entries)}") from None
    return entries


def _decode_blob(blob: Any, data: bytes | memoryview | None) -> Checked:
    kind, data = blob.type, blob.data if data is None else data
    if not kind:
        if blob.dims or blob.lengths or blob.lod:
            raise DataError("it has dims, lengths or a lod, so its type cannot be BYTES")
        return bytes(data)
    dtype, shape, size = _layout(kind, *blob.dims[:])
    if dtype is STRING:
        sizes = np.array(blob.lengths, np.int64)
        if len(sizes) != math.prod(shape):
            raise DataError(f"its dims {list(shape)} call for {math.prod(shape)} lengths, but it has {len(sizes)}")
        if (size := int(sizes.sum())) != len(data):
            raise DataError(f"its lengths add up to {size} bytes, but it holds {len(data)}")
        if len(shape) == 1 and not blob.lod:
            return PackedStrings(data, sizes)
        array = PackedStrings(data, sizes).array().reshape(shape)
    elif size != len(data):
        raise DataError(f"its dims {list(shape)} call for {size} bytes of {dtype.name}, but it holds {len(data)}")
    elif kind == Blob.BOOL:
        array = freeze(np.ndarray(shape, np.uint8, data).astype(dtype))  # any byte but 0 is true
    else:
        array = np.ndarray(shape, dtype, bytes(data))  # a part of the message would not be aligned
    return LoDTensor.checked(array, [level.offsets[:] for level in blob.lod]) if blob.lod else array


@lru_cache(1024)
def _layout(kind: int, *dims: int) -> tuple[np.dtype[Any], tuple[int, ...], int]:
    """Checks a blob's type and dims. Returns its dtype, its shape, and the size of its data if it holds numbers."""
    if kind not in _DTYPES:
        raise DataError(f"its type {kind} is unknown")
    shape = shape_of(TensorProto(dims=dims))
    return _DTYPES[kind], shape, math.prod(shape) * _DTYPES[kind].itemsize
