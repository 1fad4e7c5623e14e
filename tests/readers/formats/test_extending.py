"""A byte source, a format in row groups and a sequential one, each defined outside blobflow."""

import fnmatch
import functools
import gzip
import itertools
import json
import zlib

import numpy as np
import pytest
from click.testing import CliRunner

import blobflow as bf
from blobflow.proto.file_types import HEAD_BYTES, data_set_type
from blobflow.readers.formats import registry
from blobflow.readers.formats.parsing.base import Parse, Parser
from blobflow.readers.formats.parsing.named import NamedFormat
from blobflow.readers.io import byte_source, index_cache
from blobflow.readers.loader import loading
from blobflow.readers.stores import joined
from blobflow.readers.stores.store import ColumnStore, Ranges, Store
from blobflow.runtime.system.cache_folder import cache_path
from blobflow.tools import cli
from support.data_sets import add_to_registry, example, rows
from support.databases import write


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The objects behind bucket:// names, in a dict. Its `fetched` lists those that were copied to the disk."""

    class Bucket(dict):
        fetched = []

    class BucketObject(byte_source.ByteSource):
        def __init__(self, name, sandbox):
            self.name = name

        @property
        def identity(self):
            return self.name

        def expand(self):
            if not (names := sorted(fnmatch.filter(objects, self.name))):
                raise bf.DataError(f"{self.name} is not in the bucket")
            return names

        def head(self):
            return objects.get(self.name, b"")[:HEAD_BYTES]

        def local_path(self):
            if not (copy := tmp_path / f"copy-{zlib.crc32(self.name.encode())}").exists():
                objects.fetched.append(self.name)
                copy.write_bytes(objects[self.name])
            return copy

    objects = Bucket()
    monkeypatch.setitem(byte_source.SCHEMES, "bucket", BucketObject)
    return objects


def test_the_built_in_formats_are_read_from_another_byte_source(bucket, tmp_path):
    for shard in range(2):
        bucket[f"bucket://a/{shard}.gz"] = gzip.compress(b"".join(example(i=3 * shard + i) for i in range(3)))
    np.savez(tmp_path / "b.npz", i=np.arange(4))
    bucket["bucket://b"], bucket["bucket://c.pdf"] = (tmp_path / "b.npz").read_bytes(), b"%PDF-1.7"

    assert rows(bf.stream("bucket://a/*"), "i") == list(range(6))
    assert rows(bf.stream("bucket://b"), "i") == list(range(4))
    for command, expected in (("info", "npz"), ("verify", "is sound")):
        assert expected in CliRunner().invoke(cli.command, ["db", command, "bucket://b"]).output
    for name, error in (("c.pdf", "bucket://c.pdf looks like a PDF"), ("d", "is not in the bucket")):
        with pytest.raises(bf.DataError, match=error):
            bf.stream(f"bucket://{name}")
    assert sorted(bucket.fetched) == ["bucket://a/0.gz", "bucket://a/1.gz", "bucket://b"]


def test_another_byte_sources_index_is_cached(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("BLOBFLOW_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(index_cache, "_TICK_NS", 0)
    bucket["bucket://a"] = write(tmp_path / "a.minidb", 100).read_bytes()
    for _ in range(2):
        assert len(bf.stream("bucket://a", batch_size=1)) == 100
    assert len(list(cache_path().glob("indexes/*"))) == 1


class Groups(ColumnStore):
    """After a line that marks the format, each line is a row group: a JSON list of numbers."""

    record_bytes = 8
    decoded, announced = [], []

    def __init__(self, file, limit):
        with file.open() as (stream, self.watch):
            self.name, self._lines = file.name, stream.readlines()[1:]
        self._firsts = np.cumsum([0, *(line.count(b",") + 1 for line in self._lines)])
        self._group = functools.lru_cache(4)(self._decode)

    def _decode(self, number):
        self.decoded.append(number)
        return json.loads(self._lines[number])

    def __len__(self):
        return int(self._firsts[-1])

    def row_groups(self):
        return self._firsts

    def record(self, i):
        number = int(self._firsts.searchsorted(i, "right")) - 1
        return {"i": self._group(number)[i - self._firsts[number]]}

    def sample_digest(self, number, i):
        return b"%d" % i

    def read_ahead(self, ids):
        self.announced.append(len(ids))


class NumberFormat(NamedFormat):
    def __init__(self, store):
        self.store = store

    def decode(self, member, field):
        return np.array(member, np.int64)

    def parser(self, fields):
        return NumberParser(fields, self.store)


class NumberParser(Parser):
    def __init__(self, fields, store):
        super().__init__(fields)
        self._store = store

    def begin(self, records, allocate, in_place=()):
        column = allocate((len(records),), np.dtype(np.int64))
        is_bytes = isinstance(records, Ranges)
        column[:] = [
            int(records[row]) if is_bytes else self._store.record(records.ids[row])["i"] for row in range(len(records))
        ]
        return Parse([column], lambda first, stop: None)


def register(db_type, store, monkeypatch):
    file_type = data_set_type(db_type, db_type, db_type.encode() + b"\n", "")
    add_to_registry(
        registry.ContainerFormat(db_type, store, NumberFormat, registry.by_rows(store), file_type), monkeypatch
    )


@pytest.fixture
def groups(bucket, monkeypatch):
    """Twenty row groups of unequal sizes, in two files."""
    register("groups", Groups, monkeypatch)
    monkeypatch.setattr(Groups, "decoded", [])
    monkeypatch.setattr(Groups, "announced", [])
    ends = itertools.accumulate([9, 12, 10, 11, 8] * 4, initial=0)
    groups = [list(range(first, stop)) for first, stop in itertools.pairwise(ends)]
    for shard in range(2):
        bucket[f"bucket://{shard}"] = "\n".join(["groups", *map(json.dumps, groups[10 * shard :][:10])]).encode()
    return groups


def in_blocks(**options):
    return bf.stream("bucket://*", shuffle="blocks", window_blocks=2, batch_size=5, prefetch=0, **options)


def test_the_block_shuffle_follows_row_groups(groups):
    stream, orders = in_blocks(), []
    for _ in range(2):
        Groups.decoded.clear()
        orders.append(order := rows(stream, "i"))
        assert sorted(order) == list(range(200)) != order
        assert len(Groups.decoded) <= len(groups)  # each once at most, though a file keeps only four
        for group in groups:  # a window has 20 rows, and a group may lie across two
            assert np.ptp([order.index(i) // 20 for i in group]) <= 1
    assert orders[0] != orders[1]


def test_row_groups_are_sharded_resumed_and_picked_from(groups):
    whole = rows(in_blocks(), "i")
    next(iter(stream := in_blocks()))
    (resumed := in_blocks()).load_state_dict(stream.state_dict())
    assert rows(resumed, "i") == whole[5:]
    assert sorted(i for shard in range(3) for i in rows(in_blocks(num_shards=3, shard_id=shard), "i")) == list(
        range(200)
    )
    assert sorted(rows(in_blocks(indices=range(50, 90)), "i")) == list(range(50, 90))


def test_a_window_of_row_groups_is_announced_before_it_is_read(groups, monkeypatch):
    monkeypatch.setattr(loading, "LEAST_BYTES", 0)
    next(iter(in_blocks()))
    assert sum(Groups.announced) >= 20


class Packed(Store):
    """After a line that marks the format and one with the number of records, one zlib stream holds them all."""

    is_sequential = True
    held = set()

    def __init__(self, file, limit):
        with file.open() as (stream, _):
            self.name, (_, count, self._packed) = file.name, stream.read().split(b"\n", 2)
        self._count, self._records = int(count), None

    def __len__(self):
        return self._count

    @property
    def pending_bytes(self):
        return 0 if self._records else 1000

    def release_resources(self):
        self._records = None
        self.held.discard(self.name)

    def ranges(self, ids):
        self._records = self._records or zlib.decompress(self._packed).split()
        self.held.add(self.name)
        return Ranges.of([self._records[i] for i in ids])

    def record(self, i):
        return {"i": int(self.value(i))}


def test_sequential_shards_are_released_once_they_have_been_read(bucket, monkeypatch):
    register("packed", Packed, monkeypatch)
    monkeypatch.setattr(joined, "scratch_room", lambda: 1000)
    for shard in range(10):
        records = b" ".join(b"%d" % i for i in range(100 * shard, 100 * shard + 100))
        bucket[f"bucket://{shard}"] = b"packed\n100\n" + zlib.compress(records)
    assert rows(bf.stream("bucket://*", batch_size=50, prefetch=0), "i") == list(range(1000))
    assert len(Packed.held) <= 1
