"""Targets for what says where records lie: the index cache, and an LMDB's tree."""

import functools
import gzip
import json
import time
from unittest import mock

import numpy as np

from blobflow.readers.formats.databases.lmdb_pages import Tree
from blobflow.readers.formats.databases.lmdb_store import LMDB, write_lmdb
from blobflow.readers.formats.databases.minidb import MiniDB
from blobflow.readers.formats.images import listings
from blobflow.readers.formats.images.image_folder import ImageFiles, open_image_folder
from blobflow.readers.formats.tar.store import Tar
from blobflow.readers.formats.tfrecord.store import TFRecord
from blobflow.readers.io import index_cache
from blobflow.readers.io.byte_source import LocalFile
from blobflow.runtime.system.cache_folder import cache_path
from support.data_sets import example, saved, tar

from .choices import little, overwrite, overwritten, spoil_bytes, spoil_json, spoil_list
from .files import minidb_record, written
from .guards import GUARDED, refusal

_RECORDS = 70  # enough to be worth caching
_PAGE = 4096


def _lmdb_records(count):
    return [(b"%08d" % i, bytes([i % 256]) * (5000 if i % 50 == 7 else 90)) for i in range(count)]


@functools.cache
def _lmdb(folder, count):
    write_lmdb(folder / f"{count}.lmdb", _lmdb_records(count))
    return folder / f"{count}.lmdb" / "data.mdb"


def _contents(store):
    ids = range(len(store))
    ranges = store.ranges(np.array(ids, np.int64))
    if isinstance(store, ImageFiles):
        return [(store.source(i), store.record(i), ranges.sizes[i]) for i in ids if ranges.sizes[i]]
    assert all(store.value(i) == ranges[i] for i in ids)
    return [(store.key(i), store.source(i), store.value(i)) for i in ids]


def _opener(folder, variant):
    records = b"".join(example(i=i) for i in range(_RECORDS))
    archive = tar([(f"{i}.cls", b"1") for i in range(_RECORDS)])
    files = [
        (MiniDB, b"".join(minidb_record(b"%d" % i, b"value") for i in range(_RECORDS))),
        (TFRecord, records),
        (TFRecord, gzip.compress(records)),
        (Tar, archive),
        (Tar, gzip.compress(archive)),
        (LMDB, _lmdb(folder, _RECORDS).read_bytes()),
    ]
    if variant < len(files):
        kind, data = files[variant]
        return functools.partial(kind, LocalFile(written(folder / f"data{variant}", data), "the data"), None)
    for i in range(6):
        saved(folder / "photos" / f"{i % 2}" / f"{i}.jpg", b"x" * (i + 1))
    return functools.partial(open_image_folder, LocalFile(folder / "photos", "the data"))


@functools.cache
def _cached(folder, variant):
    """A store's opener, its records, and its cache file as it was written."""
    opener, before = _opener(folder, variant), set(cache_path().glob("indexes/*"))
    while not (made := set(cache_path().glob("indexes/*")) - before):  # a file that has just been written is not cached
        time.sleep(0.03)
        with mock.patch.object(listings, "_FEW", 3):
            store = opener()
    (file,) = made
    return opener, _contents(store), file, file.read_bytes()


def _spoil_array(rng, array):
    if len(array) and not rng.one_in(3):
        array, at = array.copy(), rng.randrange(len(array))
        array[at : at + 1] = np.frombuffer(little(rng.number(int(array[at])), array.itemsize), array.dtype)
        return array
    return rng.choice(
        [array[: rng.randrange(len(array) + 1)], array.astype(rng.choice(["i8", "i4", "u4", "u1", "i2"]))]
    )


def fuzz_index_cache(rng, folder):
    opener, expected, file, whole = _cached(folder, rng.randrange(7))
    line, _, arrays = whole.partition(b"\n")
    header, forged = json.loads(line), rng.one_in(2)
    if forged:  # with a checksum that fits, so the records may differ, but nothing outside the file may be read
        index = [array.copy() for array in index_cache._load(written(file, whole), header["stamp"])]
        index_cache._save(file, header["stamp"], rng.several(lambda rng, x: spoil_list(rng, x, _spoil_array), index))
    elif rng.one_in(2):
        line = json.dumps(rng.several(spoil_json, header)).encode()
        written(file, line + b" " * (7 - len(line) % 8) + b"\n" + arrays)
    else:
        written(file, rng.several(spoil_bytes, whole))
    with refusal() as refused:
        assert _contents(opener()) == expected or forged, "a damaged index is used"
    assert forged or not refused


@functools.cache
def _lmdb_bytes(folder, count):
    return _lmdb(folder, count).read_bytes()


def _spoil_page(rng, data):
    """Mostly where a page has its structure: at its start, and in its last nodes."""
    page = rng.randrange(len(data) // _PAGE or 1) * _PAGE
    at = page + rng.choice([rng.randrange(32), rng.randrange(160), _PAGE - rng.randrange(1, 240)])
    match rng.randrange(8):
        case 0:
            return overwritten(data, page, data[rng.randrange(len(data) // _PAGE or 1) * _PAGE :][:_PAGE])
        case 1:
            return data[: rng.choice([page, at])]
        case 2 | 3 | 4:
            size = rng.choice([2, 2, 4, 8])
            at -= at % 2
            return overwritten(data, at, little(rng.number(int.from_bytes(data[at : at + size], "little")), size))
    return overwritten(data, at, overwrite(rng, data[at : at + 8]))


def fuzz_lmdb(rng, folder):
    """An LMDB has no checksums, so damage may change a record's bytes. It must not repeat one or leave the file."""
    count = rng.choice([0, 3, 120])
    whole = _lmdb_bytes(folder, count)
    data = rng.several(_spoil_page, whole)
    with refusal() as refused:
        tree = Tree(GUARDED.holding(data))
        starts, sizes, nodes = (array.tolist() for array in tree.index(rng.choice([None, None, 2])))
        assert all(0 <= start <= len(data) - size for start, size in zip(starts, sizes, strict=True))
        keys = list(map(tree.key, nodes))
        assert len(set(nodes)) == len(nodes), "a record is repeated"
        if whole.startswith(data):
            found = [(key, data[start : start + size]) for key, start, size in zip(keys, starts, sizes, strict=True)]
            assert found == _lmdb_records(count)[: len(found)] and len(found) in (count, 2)
    assert not (refused and data == whole)
