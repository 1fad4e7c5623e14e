"""Parquet's lists of numbers are decoded by a kernel, which gives what pyarrow does, and leaves the rest to it."""

import random

import numpy as np
import pytest

import blobflow as bf
from support.tables import pa, parquet, records

file = pytest.importorskip("blobflow.readers.formats.tables.sources.parquet.file")
lists = pytest.importorskip("blobflow.readers.formats.tables.sources.parquet.lists")
run_kernels = pytest.importorskip("blobflow.readers.formats.tables.sources.parquet.run_kernels")

DTYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "float32", "float64"]


@pytest.fixture
def left_to_arrow(monkeypatch):
    """Lets the kernel take pages of any size, and collects the names of the fields that pyarrow decodes."""
    names, batches = set(), file.ParquetFile._batches

    def noting(self, group, leaves, rows):
        names.update(leaf.field.name for leaf in leaves)
        return batches(self, group, leaves, rows)

    monkeypatch.setattr(lists, "LEAST_PAGE_LEVELS", 0)
    monkeypatch.setattr(file.ParquetFile, "_batches", noting)
    return names


def drawn_file(rng, path, count, longest, **options):
    dtype, numbers = np.dtype(rng.choice(DTYPES)), np.random.default_rng(rng.randrange(1000))
    words = numbers.integers(0, 256, rng.choice([1, 2, 40, 3000]) * 8, np.uint8).view(dtype)
    words = np.nan_to_num(words[: len(words) * dtype.itemsize // 8])
    item = pa.field("element", pa.from_numpy_dtype(dtype), rng.random() < 0.7)
    kind = rng.choice([pa.list_(item), pa.list_(item), pa.large_list(item), pa.list_(item, rng.randint(1, longest))])
    lengths = [getattr(kind, "list_size", rng.choice([0, 1, rng.randint(0, longest)])) for _ in range(count)]
    ids = [numbers.choice(words, length).repeat(rng.choice([1, 1, 20]))[:length].tolist() for length in lengths]
    table = pa.table({"i": range(count), "ids": ids}, pa.schema([("i", pa.int64()), ("ids", kind, rng.random() < 0.7)]))
    options = {
        "compression": rng.choice(["none", "snappy", "zstd"]),
        "data_page_version": rng.choice(["1.0", "2.0"]),
        "version": rng.choice(["1.0", "2.6"]),
        "use_dictionary": rng.random() < 0.7,
        "dictionary_pagesize_limit": rng.choice([200, 1 << 20]),  # past it, a writer goes on without the dictionary
        "data_page_size": rng.choice([100, 2000, 1 << 20]),
        "write_batch_size": rng.choice([7, 1024]),
        "write_page_checksum": rng.random() < 0.5,
        "write_statistics": rng.random() < 0.5,
    } | options
    print(table.schema, options)
    return parquet(path, table, rng.randint(count // 3, count), **options), table.to_pylist()


@pytest.mark.parametrize("seed", range(60))
def test_lists_are_read_as_they_were_written(seed, tmp_path, left_to_arrow, monkeypatch):
    rng = random.Random(seed)
    path, expected = drawn_file(rng, tmp_path / "a.parquet", rng.randint(3, 200), rng.choice([3, 300]))
    monkeypatch.setattr("blobflow.readers.formats.tables.chunks._CHUNK_BYTES", rng.choice([1, 5000, 1 << 20]))
    assert records(bf.stream(path, batch_size=50, prefetch=0)) == expected
    assert left_to_arrow == {"i"}


def test_a_tensor_column_keeps_its_shape(tmp_path, left_to_arrow):
    values = np.arange(60, dtype=np.float32).reshape(5, 3, 4)
    (batch,) = bf.stream(parquet(tmp_path / "a.parquet", {"x": pa.FixedShapeTensorArray.from_numpy_ndarray(values)}))
    assert np.array_equal(batch["x"], values) and not left_to_arrow


@pytest.mark.parametrize(
    "last, options",
    [
        (None, {}),
        ([1, None], {}),
        ([1], {"compression": "gzip"}),
        ([1], {"use_dictionary": False, "column_encoding": "DELTA_BINARY_PACKED"}),
    ],
)
def test_pyarrow_takes_over_where_the_kernel_stops(last, options, tmp_path, left_to_arrow, monkeypatch):
    ids = [[i] * 50 for i in range(300)]
    path = parquet(tmp_path / "a.parquet", {"ids": [*ids, last]}, data_page_size=100, write_batch_size=64, **options)
    monkeypatch.setattr("blobflow.readers.formats.tables.chunks._CHUNK_BYTES", 5000)
    *found, found_last = records(bf.stream(path, fields=[{"name": "ids", "default": 1}]))
    assert [record["ids"] for record in found] == ids and set(found_last["ids"]) <= {1}
    assert left_to_arrow == {"ids"}


@pytest.mark.parametrize("seed", range(8))
def test_a_changed_byte_is_never_misread_where_pages_have_checksums(seed, tmp_path, left_to_arrow):
    rng = random.Random(seed)
    path, expected = drawn_file(rng, tmp_path / "a.parquet", 30, 40, write_page_checksum=True)
    whole, failures = path.read_bytes(), 0
    for number in range(25):
        changed = bytearray(whole)
        changed[rng.randrange(4, len(whole) - 8 - int.from_bytes(whole[-8:-4], "little"))] ^= 1 << rng.randrange(8)
        (path := tmp_path / f"{number}.parquet").write_bytes(changed)
        try:
            found = records(bf.stream(path, fields=["ids"], prefetch=0))
        except bf.DataError as error:
            failures += path.name in str(error)
        else:
            assert found == [{"ids": record["ids"]} for record in expected]
    assert failures


@pytest.mark.parametrize("width", [0, 1, 7, 13, 28, 29, 32])
def test_the_kernel_reads_any_width_and_refuses_what_is_out_of_range(width):
    table = np.arange(min(1 << width, 5000), dtype=np.uint32) + 7
    numbers = np.random.default_rng(width).integers(0, len(table), 80)
    bits = (numbers[:, None] >> np.arange(width) & 1).astype(np.uint8)
    packed = bytes([10 << 1 | 1]) + np.packbits(bits, bitorder="little").tobytes()
    data = packed + bytes([9 << 1]) + int(numbers[0]).to_bytes(-(-width // 8), "little") + packed
    expected = np.concatenate([numbers, numbers[:1].repeat(9), numbers]) + 7

    def decoded(data, skipped, table):
        out = np.empty(len(expected) - skipped, np.uint32)
        return run_kernels.look_up(np.frombuffer(data, np.uint8), width, skipped, table, out) and out.tolist()

    for skipped in (0, 3, 85, 100):
        assert decoded(data, skipped, table) == expected[skipped:].tolist()
    assert not any(decoded(data[:size], 0, table) for size in range(len(data)))
    assert not decoded(data, 0, table[: numbers.max()])
