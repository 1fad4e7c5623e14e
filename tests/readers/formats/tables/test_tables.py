"""A row is a record and a column a field, whatever holds the table."""

import datetime
import decimal
import json
import random
import sys

import numpy as np
import pytest

import blobflow as bf
from support import command
from support.data_sets import rows, saved
from support.nets import host
from support.tables import FILES, IN_MEMORY, numbered, pa, parquet, pq, records, source_of

blobflow = command.blobflow


@pytest.mark.parametrize("kind", FILES + IN_MEMORY)
def test_every_form_gives_the_same_records(kind, tmp_path):
    source = source_of(kind, table := numbered(40), tmp_path)
    assert records(bf.stream(source, batch_size=9)) == table.to_pylist()
    assert records(bf.stream(source, fields=["text"], indices=[31, 2])) == [{"text": "é 31"}, {"text": "é 2"}]
    (batch,) = bf.stream(source, fields=[{"name": "ids", "dtype": "int16", "dims": [-1]}])
    assert isinstance(batch["ids"], bf.TensorList) and batch["ids"].data.dtype == np.int16
    with pytest.raises(bf.DataError, match='(?s)no field "txet".*"text"'):
        bf.stream(source, fields=["txet"])


def test_batches_arrive_on_the_device(tmp_path, device):
    path = parquet(tmp_path / "a.parquet", table := numbered(20), 6)
    (batch,) = bf.stream(path, device, fields=["ids"], pad={"ids": 0})
    ids, mask = host(batch["ids"]), host(batch["ids_mask"])
    assert [row[kept].tolist() for row, kept in zip(ids, mask, strict=True)] == table["ids"].to_pylist()


@pytest.mark.parametrize("kind", ["parquet shards", "arrow", "jsonl", "hdf5"])
def test_the_commands_describe_verify_and_convert_a_table(kind, tmp_path, blobflow):
    path = source_of(kind, table := numbered(30), tmp_path)
    about = json.loads(blobflow("db", "info", path, "--json")[1])
    assert (about["db_type"], about["records"]) == (kind.split()[0], 30)
    assert {field["name"]: field["dims"] for field in about["fields"]} == {"i": [], "ids": [-1], "text": []}
    assert rows(bf.stream(bf.load_net(about["net"].encode()), shuffle=False), "i") == list(range(30))
    assert "'é 1'" in blobflow("db", "head", path)[1]
    assert "is sound: 30 records" in blobflow("db", "verify", path)[1]
    assert blobflow("db", "convert", path, "copy.lmdb")[0] == 0
    assert records(bf.stream("copy.lmdb")) == table.to_pylist()


TYPES = {
    "bool": (pa.array([True, False]), "bool", [True, False]),
    "uint32": (pa.array([1, 2**32 - 1], pa.uint32()), "int64", [1, 2**32 - 1]),
    "float16": (pa.array(np.array([0.5, 2], np.float16)), "float16", [0.5, 2]),
    "binary": (pa.array([b"\xff\0a", b""]), "object", [b"\xff\0a", b""]),
    "dictionary": (pa.array(["b", "a"]).dictionary_encode(), "object", ["b", "a"]),
    "decimal": (pa.array([decimal.Decimal("0.10"), decimal.Decimal("-7.25")]), "float64", [0.1, -7.25]),
    "date": (pa.array([datetime.date(1970, 1, 3), datetime.date(1969, 12, 31)]), "int32", [2, -1]),
    "fixed list": (pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)), "int8", [[1, 2], [3, 4]]),
    "nested list": (pa.array([[[1, 2], [3, 4]], [[5]]]), "int64", [[[1, 2], [3, 4]], [[5]]]),
    "list of text": (pa.array([["a", "", "bc"], []]), "object", [["a", "", "bc"], []]),
    "tensor": (
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12, dtype=np.uint8).reshape(2, 3, 2)),
        "uint8",
        np.arange(12).reshape(2, 3, 2).tolist(),
    ),
}


@pytest.mark.parametrize("column, dtype, expected", TYPES.values(), ids=list(TYPES))
def test_arrows_types(column, dtype, expected, tmp_path):
    sliced = pa.table({"x": pa.concat_arrays([column[1:], column])})[1:]
    for source in (sliced, parquet(tmp_path / "a.parquet", sliced)):
        (batch,) = bf.stream(source)
        assert batch["x"].dtype == dtype and rows([batch], "x") == expected


def test_structs_and_uneven_lists(tmp_path):
    table = {"a": [{"b": 1, "c": [2, 3]}, {"b": 4, "c": []}], "words": [[[1], [2, 3]], [[4]]]}
    path = parquet(tmp_path / "a.parquet", table)
    assert records(bf.stream(path, fields=["a.c", "words.values", "words.lengths"])) == [
        {"a.c": [2, 3], "words.values": [1, 2, 3], "words.lengths": [1, 2]},
        {"a.c": [], "words.values": [4], "words.lengths": [1]},
    ]
    with pytest.raises(bf.DataError, match='(?s)row 0: field "words" holds lists of different lengths.*words.values'):
        list(bf.stream(path))


@pytest.mark.parametrize("kind", ["parquet", "arrow", "jsonl", "pyarrow"])
def test_a_null_is_an_error_that_names_its_row_unless_there_is_a_default(kind, tmp_path):
    table = pa.table({"x": [*range(9), None, 10], "ids": [[1]] * 4 + [None] + [[2, None]] + [[3]] * 5})
    source = source_of(kind, table, tmp_path)
    batches = iter(bf.stream(source, fields=["x"], batch_size=4))
    assert rows([next(batches), next(batches)], "x") == list(range(8))
    with pytest.raises(bf.DataError, match='(?s)at row 9: .*field "x" is null.*default'):
        next(batches)
    assert rows(bf.stream(source, fields=[{"name": "x", "default": -1}]), "x")[8:] == [8, -1, 10]
    assert rows(bf.stream(source, fields=[{"name": "ids", "default": 7}]), "ids")[5] == [2, 7]
    skipping = bf.stream(source, on_error="skip")
    assert rows(skipping, "x") == [0, 1, 2, 3, 6, 7, 8, 10] and len(skipping.skipped) == 3


def test_a_number_that_does_not_fit_is_never_changed():
    with pytest.raises(bf.DataError, match='row 1: field "x" holds 300, which does not fit uint8'):
        list(bf.stream(pa.table({"x": [1, 300]}), fields=[{"name": "x", "dtype": "uint8"}]))
    with pytest.raises(bf.DataError, match="row 0: .*does not fit int64"):
        list(bf.stream(pa.table({"x": pa.array([2**63], pa.uint64())})))


def test_shards_may_widen_a_column_or_lack_one_with_a_default(tmp_path):
    parquet(tmp_path / "0.parquet", {"x": pa.array([1], pa.int8()), "y": ["a"]})
    parquet(tmp_path / "1.parquet", {"x": [1000]})
    fields = ["x", {"name": "y", "default": "none"}]
    assert records(bf.stream(tmp_path, fields=fields)) == [{"x": 1, "y": "a"}, {"x": 1000, "y": "none"}]
    with pytest.raises(bf.DataError, match='1.parquet has no column "y"'):
        bf.stream(tmp_path)
    parquet(tmp_path / "2.parquet", {"x": ["text"]})
    with pytest.raises(bf.DataError, match='column "x" is int8 in .*0.parquet, but string in .*2.parquet'):
        bf.stream(tmp_path, fields=["x"])


def test_folders_of_partitions_give_fields(tmp_path):
    table = pa.table({"x": [1, 2, 3], "year": [2023, 2024, 2024], "city": ["a/b", "c d", None]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["year", "city"])
    saved(tmp_path / "_temporary" / "0" / "part.parquet", b"")
    fields = ["x", "year", {"name": "city", "default": "?"}]
    assert sorted(tuple(record.values()) for record in records(bf.stream(tmp_path, fields=fields))) == [
        (1, 2023, "a/b"),
        (2, 2024, "c d"),
        (3, 2024, "?"),
    ]
    assert rows(bf.stream(tmp_path, fields=["year"]), "year") == [2023, 2024, 2024]
    assert records(bf.stream(tmp_path / "year=2023")) == table[:1].to_pylist()


def test_damage_in_a_column_that_is_not_asked_for_is_never_read(tmp_path):
    path = parquet(tmp_path / "a.parquet", numbered(2000), 10, write_page_checksum=True)
    chunk, data = pq.read_metadata(path).row_group(3).column(2), bytearray(path.read_bytes())
    data[chunk.dictionary_page_offset + chunk.total_compressed_size - 1] ^= 1
    path.write_bytes(data)
    assert rows(bf.stream(path, fields=["i", "ids"]), "i") == list(range(2000))
    with pytest.raises(bf.DataError, match="a.parquet at row 30: row group 3 cannot be decoded"):
        list(bf.stream(path))
    assert rows(bf.stream(path, on_error="skip"), "i") == [*range(30), *range(40, 2000)]


@pytest.mark.parametrize("kind", ["parquet", "arrow", "arrow stream", "feather", "jsonl.gz", "json", "hdf5"])
def test_a_cut_file_is_an_error(kind, tmp_path):
    whole = (path := source_of(kind, numbered(30), tmp_path)).read_bytes()
    for size in [len(whole) - 1, len(whole) - 8, *random.Random(0).sample(range(20, len(whole)), 12)]:
        with pytest.raises(bf.DataError, match=path.name):
            list(bf.stream(saved(tmp_path / str(size) / path.name, whole[:size]), prefetch=0))


@pytest.mark.filterwarnings("ignore:.*left out column")
@pytest.mark.parametrize("kind", ["parquet", "arrow", "arrow stream", "feather", "jsonl", "json"])
def test_a_changed_byte_gives_records_or_an_error_that_names_the_file(kind, tmp_path):
    whole, rng = (path := source_of(kind, numbered(12), tmp_path)).read_bytes(), random.Random(0)
    refused = 0
    for number in range(25):
        data = bytearray(whole)
        data[rng.randrange(len(data))] ^= rng.randrange(1, 256)
        try:
            assert len(records(bf.stream(saved(tmp_path / f"{number}{path.name}", data), prefetch=0))) == 12
        except bf.Error as error:
            assert path.name in str(error)
            refused += 1
    assert refused


def test_a_state_is_refused_by_another_table(tmp_path):
    state = bf.stream(parquet(tmp_path / "a.parquet", numbered(9))).state_dict()
    with pytest.raises(bf.DataError, match="another data set"):
        bf.stream(parquet(tmp_path / "b.parquet", numbered(9, first=1))).load_state_dict(state)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    path = parquet(tmp_path / "a.parquet", numbered(2))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(bf.DataError, match=r"(?s)a.parquet: pyarrow is not installed.*blobflow\[tables\]"):
        bf.stream(path)


def test_a_data_frame_is_read_by_position_with_its_named_index():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"x": [1.5, 2.5], "kind": pandas.Categorical(["b", "a"]), 7: list(np.ones((2, 1, 2)))})
    frame.index = pandas.Index([10, 5], name="id")
    assert records(bf.stream(frame)) == [
        {"id": 10, "x": 1.5, "kind": "b", "7": [[1, 1]]},
        {"id": 5, "x": 2.5, "kind": "a", "7": [[1, 1]]},
    ]


def test_a_hugging_face_data_set_keeps_its_classes_format_and_transform(tmp_path):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"x": [[0.5, 1], [2, 3]], "label": [1, 0]})
    data = data.cast_column("label", datasets.ClassLabel(names=["cat", "dog"]))
    assert bf.stream(data).classes == bf.stream(parquet(tmp_path / "a.parquet", data.data.table)).classes
    assert bf.stream(data).classes == ["cat", "dog"]
    (batch,) = bf.stream(data.with_format("numpy", columns=["x"]))
    assert list(batch) == ["x"] and batch["x"].dtype == np.float32 and batch["x"].tolist() == [[0.5, 1], [2, 3]]
    with pytest.raises(bf.DataError, match="holds splits of a data set: train"):
        bf.stream(datasets.DatasetDict(train=data))
    doubled = data.with_transform(lambda columns: {"y": [2 * label for label in columns["label"]]})
    assert rows(bf.stream(doubled), "y") == [2, 0]
