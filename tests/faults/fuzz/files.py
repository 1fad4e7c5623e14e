"""Targets for the formats of whole files, each against a plain reading that is written here or is NumPy's."""

import gzip
import io
import struct
import warnings
import zlib
from unittest import mock

import numpy as np

from blobflow.readers.formats.databases import minidb
from blobflow.readers.formats.numpy import npy
from blobflow.readers.formats.numpy.arrays import open_npy
from blobflow.readers.formats.tfrecord import store as tfrecord
from blobflow.readers.formats.tfrecord.examples import ExampleFormat
from blobflow.readers.io.byte_source import LocalFile
from blobflow.runtime.ir.spec import Field
from support import data_sets
from support.data_sets import example, framed, masked_crc

from .choices import little, overwrite, overwritten, spoil_bytes, spoil_list
from .guards import GUARDED, refusal
from .records import any_shape, assert_parser_agrees


def written(path, data):
    path.unlink(missing_ok=True)  # a new file, for an earlier store may still map the old one
    path.write_bytes(data)
    return path


def minidb_record(key, value):
    return struct.pack("<ii", len(key), len(value)) + key + value


def minidb_records(data):
    """The whole ones, and whether they are all that there is."""
    file, records = io.BytesIO(data), []
    while len(head := file.read(8)) == 8:
        sizes = struct.unpack("<ii", head)
        if min(sizes) < 1 or sum(sizes) > len(data) - file.tell():
            return records, False
        records.append(tuple(map(file.read, sizes)))
    return records, not head


def fuzz_minidb(rng, folder):
    def spoil(rng, record):
        lie = overwritten(record, rng.choice([0, 4]), little(rng.number(len(record) - 9), 4))
        return lie if rng.one_in(2) else spoil_bytes(rng, record)

    records = [
        minidb_record(b"k" * rng.randint(1, 2), rng.noise(rng.choice([1, 8, 300]))) for _ in range(rng.randrange(12))
    ]
    data = b"".join(rng.several(lambda rng, items: spoil_list(rng, items, spoil), records))
    data, limit = spoil_bytes(rng, data) if rng.one_in(4) else data, rng.choice([None, None, None, 1, 5])
    expected, whole = minidb_records(data)
    sound = whole or len(expected) >= (limit or np.inf)
    # So few records would never reach the compiled walk.
    with mock.patch.multiple(minidb, _FEW=rng.choice([1, 2, 99]), _MANY=3), refusal("a.minidb") as refused:
        found = list(minidb.MiniDB(LocalFile(written(folder / "a.minidb", data), "a.minidb"), limit).items())
        assert found[:limit] == expected[:limit]
    assert bool(refused) != sound


def packed(rng, data):
    """The file, what it holds, and whether its compression is whole. None for what it holds if that is damaged."""
    if not rng.one_in(6):
        return data, data, True
    middle = rng.randrange(len(data) + 1)
    file = b"".join(gzip.compress(part, 1, mtime=0) for part in rng.choice([[data], [data[:middle], data[middle:]]]))
    file = file if rng.one_in(2) else file[:3] + spoil_bytes(rng, file[3:])
    held = bytearray()
    try:
        if len(file) > 3 and file[3] & 2:  # the header has a checksum, which `gzip` passes over
            zlib.decompressobj(31).decompress(file)
        with gzip.open(io.BytesIO(file)) as stream:
            while part := stream.read1():
                held += part
    except EOFError:
        return file, bytes(held), False
    except (OSError, zlib.error):
        return file, None, False
    return file, bytes(held), True


def _tfrecord_payloads(data):
    """Those before the first damage, and whether there is none."""
    payloads = []
    while data:
        payload = data[12 : 12 + int.from_bytes(data[:8], "little")]
        if not data.startswith(record := framed(payload)):
            break
        payloads.append(payload)
        data = data[len(record) :]
    return payloads, not data


def fuzz_tfrecord(rng, folder):
    def lie(rng, record):
        length = little(rng.number(len(record) - 16), 8)
        return length + masked_crc(length) + record[12:] if rng.one_in(2) else spoil_bytes(rng, record)

    records = [example(i=i, pad=rng.noise(rng.choice([0, 5, 60, 200]))) for i in range(rng.randint(1, 8))]
    moves_nothing = rng.one_in(2)
    if moves_nothing:
        data = rng.several(overwrite, b"".join(records))
    else:
        data = b"".join(rng.several(lambda rng, items: spoil_list(rng, items, lie), records))
    file, data, whole = packed(rng, data)
    with refusal("a.tfrecord") as refused:
        store = tfrecord.TFRecord(LocalFile(written(folder / "a.tfrecord", file), "a.tfrecord"), None)
        found = [store.value(i) for i in range(len(store))]
    assert bool(refused) == (data is None)
    if refused:
        return
    assert b"".join(found) == data
    format, fields = ExampleFormat(), (Field("i", np.dtype(np.int64), ()),)
    read = assert_parser_agrees(rng, format, fields, found, lambda record: format.read(record, fields))
    expected, sound = _tfrecord_payloads(data)
    assert list(map(tfrecord.payload_of, found[: len(expected)])) == expected
    assert (None not in read) == (sound and whole), "damage must show"
    delivered = [record for record, arrays in zip(found, read, strict=True) if arrays]
    assert set(delivered) <= set(records), "a record is misread"
    if moves_nothing and whole:
        assert delivered == [record for record in records if record in data], "damage loses a sound record"
    if limit := rng.choice([0, 0, 1, 3]):
        head = tfrecord.TFRecord(LocalFile(folder / "a.tfrecord", "a.tfrecord"), limit)
        assert [head.value(i) for i in range(len(head))][:limit] == found[:limit]


_DESCRIPTIONS = [
    "'<f4'", "'>i8'", "'|b1'", "'<U2'", "'|S3'", "'|S0'", "'<U0'", "'|V0'", "'|O'", "'<c8'", "'<M8[s]'", "'T'",
    "'2f4'", "'f4,i1'", "[]", "()", "('<f4', (2,))", "[('a', '<i4'), ('b', '<f4', (2,))]", "[('a', '|O')]",
    "[('', '|V4')]", "[('é', '<i2')]", "[(('t', 'a'), '<i4')]", "[('a', '<i4', (0,))]", "[('a', [('b', '<i4')])]",
    "'<U999999999'", "{}", "None", "[1]", "['a']",
]  # fmt: skip


def any_npy(rng, dtype="'<f4'"):
    """A .npy file, which is sound about half of the time."""
    shape = tuple(rng.number() if rng.one_in(12) else size for size in any_shape(rng))
    entries = [f"'descr': {rng.choice(_DESCRIPTIONS) if rng.one_in(2) else dtype}", f"'fortran_order': {rng.one_in(6)}"]
    text = f"{{{', '.join(entries)}, 'shape': {shape}, }}"
    if rng.one_in(4):
        at = rng.randrange(len(text))
        word = rng.choice([*"(),'\"{}[]:-+0L \n\0\\#é", "", "1.5", "True", "**9", "(" * 300, "-" * 5000])
        text = text[:at] + word + text[at + rng.randrange(2) :]
    version = rng.choice([1, 1, 1, 1, 2, 3, 4])
    header = text.encode("utf-8" if version == 3 else "latin-1") + b" " * rng.randrange(4) + b"\n"
    count = min(abs(int(np.prod(shape, dtype=object))), 800)
    data = npy.MAGIC + bytes([version, 0]) + little(len(header), 2 if version == 1 else 4) + header
    data += rng.noise(count * rng.choice([4, 4, 4, 8, 12]))
    return spoil_bytes(rng, data) if rng.one_in(6) else data


def fuzz_npy(rng, folder):
    data = any_npy(rng) if not rng.one_in(8) else spoil_bytes(rng, data_sets.npy(np.arange(6).reshape(2, 3)))
    with refusal():
        found = npy.array_in(GUARDED.holding(data))
        if found.dtype.names != () and found.itemsize and not (data[6] == 3 and b"L" in data):  # 2L is Python 2's
            with warnings.catch_warnings(action="ignore"):
                expected = np.load(io.BytesIO(data))
            assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    with refusal("a.npy"):
        store = open_npy(LocalFile(written(folder / "a.npy", data), "a.npy"), None, ())
        store.fingerprint()
