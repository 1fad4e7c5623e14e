"""TFRecords, tars and folders, written without the code that reads them."""

import functools
import io
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st

import blobflow as bf
from blobflow.readers.formats import registry
from blobflow.readers.stores.store import Ranges
from blobflow.runtime.transforms.sample_context import BadRecord
from support.nets import host

STREAMS = Path(__file__).parent.parent / "data" / "streams"


def varint(value):
    value &= 2**64 - 1
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def number(field, value):
    return varint(field << 3) + varint(value)


def chunk(field, data):
    return varint(field << 3 | 2) + varint(len(data)) + data


@functools.cache
def _crc_of_octet(crc):
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


def masked_crc(data):
    crc = 0xFFFFFFFF
    for octet in data:
        crc = crc >> 8 ^ _crc_of_octet(crc & 255 ^ octet)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def framed(payload):
    length = struct.pack("<Q", len(payload))
    return length + masked_crc(length) + payload + masked_crc(payload)


def feature(values):
    values = values if isinstance(values, list) else [values]
    if values and isinstance(values[0], bytes):
        return chunk(1, b"".join(chunk(1, value) for value in values))
    if values and isinstance(values[0], float):
        return chunk(2, chunk(1, np.array(values, np.float32).tobytes()))
    return chunk(3, chunk(1, b"".join(map(varint, values))))


def entry(name, encoded):
    return chunk(1, chunk(1, name.encode()) + chunk(2, encoded))


def example(**features):
    """A whole record, framing and all."""
    return framed(chunk(1, b"".join(entry(name, feature(values)) for name, values in features.items())))


def sequence_example(context, **lists):
    """A whole record. Each list has the values of a feature for each step."""
    features = b"".join(entry(name, feature(values)) for name, values in context.items())
    steps = {name: b"".join(chunk(1, feature(step)) for step in values) for name, values in lists.items()}
    return framed(chunk(1, features) + chunk(2, b"".join(map(entry, steps, steps.values()))))


def tar(members, format=tarfile.PAX_FORMAT):
    """Of (name, bytes) pairs. None in place of the bytes makes a folder, and (type, target's name) a link."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            if isinstance(data, tuple):
                info.type, info.linkname = data
                archive.addfile(info)
                continue
            info.type, info.size = (tarfile.DIRTYPE, 0) if data is None else (tarfile.REGTYPE, len(data))
            archive.addfile(info, io.BytesIO(data or b""))
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def saved(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def rows(batches, name):
    """One field of every record, as plain Python values."""
    values = []
    for batch in batches:
        column = batch[name]
        values += [host(row).tolist() for row in column] if isinstance(column, bf.TensorList) else host(column).tolist()
    return values


def parsed(format, fields, records):
    parse = format.parser(fields).begin(Ranges.of(records), np.empty)
    parse.fill(0, len(records))
    parse.finish()
    return parse.columns


def assert_same(columns, row, arrays):
    for column, want in zip(columns, arrays, strict=True):
        got = column[row] if isinstance(column, bf.TensorList) else column[row, ...]
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert list(got.flat) == list(want.flat) if want.dtype == object else got.tobytes() == want.tobytes()


def edited(message, edits):
    for place, removed, added in edits:
        at = place % (len(message) + 1)
        message = message[:at] + added + message[at + removed :]
    return message


def assert_agrees(format, fields, record):
    """The parser accepts and refuses what the format's plain reading does."""
    try:
        arrays = format.read(record, fields)
    except bf.DataError:
        with pytest.raises(BadRecord):
            parsed(format, fields, [record])
    else:
        assert_same(parsed(format, fields, [record]), 0, arrays)


def assert_kernel_reads(format, fields, records):
    expected = [format.read(record, fields) for record in records]
    format.read = lambda *_: pytest.fail("the kernel refused a record")
    columns = parsed(format, fields, records)
    for row, arrays in enumerate(expected):
        assert_same(columns, row, arrays)


EDITS = st.lists(st.tuples(st.integers(0), st.integers(0, 2), st.binary(max_size=2)), max_size=2)


def add_to_registry(entry, monkeypatch):
    monkeypatch.setattr(registry, "_FORMATS", (*registry._FORMATS, entry))
    monkeypatch.setitem(registry.FORMATS, entry.db_type, entry)
    monkeypatch.setattr("blobflow.operators.data.reading.DATA_SETS", sorted(registry.FORMATS))
