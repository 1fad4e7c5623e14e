"""Files of bare records, and arrays that are read only when they are sliced."""

import json

import numpy as np
import pytest

import blobflow as bf
from support import command
from support.data_sets import rows, saved

blobflow = command.blobflow
TOKENS = [{"name": "tokens", "dtype": "uint16", "dims": [4]}]


def test_raw_records_are_laid_out_as_the_fields_declare(tmp_path, device):
    data = np.random.default_rng(0).integers(0, 256, (5, 13), np.uint8)
    saved(tmp_path / "0.bin", data[:2].tobytes())
    saved(tmp_path / "1.bin", data[2:].tobytes())
    fields = [{"name": "label", "dtype": "uint8"}, {"name": "x", "dtype": "int16", "dims": [3, 2]}]
    stream = bf.stream("*.bin", device, root=tmp_path, db_type="raw", fields=fields, batch_size=2)
    assert len(stream) == 3 and rows(stream, "label") == data[:, 0].tolist()
    assert rows(stream, "x") == data[:, 1:].copy().view("<i2").reshape(5, 3, 2).tolist()


def test_raw_records_in_a_net_and_in_a_mix(tmp_path):
    path = saved(tmp_path / "tokens.bin", np.arange(8, dtype="<u2").tobytes())
    net = bf.stream(path, db_type="raw", fields=TOKENS).net
    assert rows(bf.stream(net), "tokens") == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert len(rows(bf.stream(bf.mix([path, path]), db_type="raw", fields=TOKENS), "tokens")) == 4


@pytest.mark.parametrize(
    "fields, cause",
    [
        (TOKENS, "cut short, or has other fields: it has 1 record of 8 bytes, and 2 bytes more"),
        (None, "only a declaration can tell their fields"),
        (["tokens"], "needs a dtype of numbers and a fixed size"),
        ([{"name": "tokens", "dtype": "uint8", "dims": [-1]}], "needs a dtype of numbers and a fixed size"),
    ],
)
def test_raw_records_need_a_layout_that_fits(tmp_path, fields, cause):
    with pytest.raises(bf.DataError, match=cause):
        bf.stream(saved(tmp_path / "a.bin", bytes(10)), db_type="raw", fields=fields)


@pytest.mark.parametrize("dtype", ["uint32", np.uint32, np.dtype("<u4")])
def test_raw_uint32_is_given_as_int64(dtype, tmp_path, device):
    values = np.array([[0, 70_000], [2**31, 2**32 - 1]], "<u4")
    path, fields = saved(tmp_path / "a.bin", values.tobytes()), [{"name": "ids", "dtype": dtype, "dims": [2]}]
    stream = bf.stream(path, device, db_type="raw", fields=fields)
    assert stream.specs["ids"].dtype == np.int64
    assert rows(stream, "ids") == rows(bf.stream(stream.net), "ids") == values.tolist()
    mapped = bf.stream(bf.mix([path]), db_type="raw", fields=fields, map=lambda sample, rng: {"y": sample["ids"] + 1})
    assert rows(mapped, "y") == [[1, 70_001], [2**31 + 1, 2**32]]


def test_the_commands_read_raw_records_by_a_layout(tmp_path, blobflow):
    data = np.zeros(3, [("label", "u1"), ("ids", "<u4", 2), ("image", "u1", (3, 4, 4))])
    data["label"], data["ids"] = [4, 5, 6], [[1, 2], [3, 2**32 - 1], [5, 6]]
    saved(tmp_path / "0.bin", data[:1].tobytes())
    saved(tmp_path / "1.bin", data[1:].tobytes())
    layout = ["--raw-field", "label=uint8", "--raw-field", "ids=uint32:2", "--raw-field", "image=uint8:3x4x4"]

    def db(name, *more):
        status, out, errors = blobflow("db", name, tmp_path / "*.bin", "--db-type", "raw", *layout, *more)
        assert status == 0, errors
        return out

    info = json.loads(db("info", "--json", "--field", "ids"))
    assert info["records"] == 3 and [(field["name"], field["dtype"]) for field in info["fields"]] == [("ids", "int64")]
    assert rows(bf.stream(info["net"].encode(), shuffle=False), "ids") == data["ids"].tolist()
    assert [row["fields"]["ids"] for row in json.loads(db("head", "--json"))] == data["ids"].tolist()
    assert "is sound: 3 records" in db("verify") and "3 images" in db("preview", "-o", tmp_path / "a.png")
    db("convert", tmp_path / "a.lmdb", "--field", "ids", "--field", "label")
    assert all(rows(bf.stream(tmp_path / "a.lmdb"), name) == data[name].tolist() for name in ("ids", "label"))


@pytest.mark.parametrize(
    "options, cause",
    [
        (["--db-type", "raw", "--raw-field", "x=uint8:5"], "is cut short, or has other fields"),
        (["--db-type", "raw", "--raw-field", "x=uint8:-1"], "-1 is not in the range"),
        (["--db-type", "raw", "--raw-field", "x=unit8"], "unknown data type"),
        (["--db-type", "raw", "--raw-field", "x=string"], "needs a dtype of numbers"),
        (["--db-type", "raw", "--raw-field", "x=uint8", "--raw-field", "x=int8"], "two fields have one name"),
        (["--raw-field", "x=uint8"], "--raw-field goes with --db-type raw"),
    ],
)
def test_the_commands_refuse_a_wrong_layout(options, cause, tmp_path, blobflow):
    np.save(tmp_path / "a.npy", np.zeros(8, np.uint8))
    status, _, errors = blobflow("db", "info", tmp_path / "a.npy", *options)
    assert status and cause in errors


def test_the_commands_cannot_guess_a_raw_layout(tmp_path, blobflow):
    for command_name in ("info", "head", "verify"):
        status, out, errors = blobflow("db", command_name, saved(tmp_path / "a.bin", bytes(8)), "--db-type", "raw")
        assert status == 1 and "only a declaration can tell" in out + errors


class Lazy:
    """Like a Zarr array of 32 GB, whose row i is full of i."""

    shape, dtype, chunks = (1 << 20, 4096), np.dtype(np.int64), (16, 4096)

    def __init__(self):
        self.rows_read = 0

    def __array__(self, dtype=None, copy=None):
        pytest.fail("the whole array was loaded")

    def __getitem__(self, rows):
        numbers = np.arange(*rows.indices(self.shape[0]))
        self.rows_read += len(numbers)
        return numbers[:, None].repeat(self.shape[1], 1)


def test_a_lazy_array_is_never_loaded_whole():
    with bf.stream({"x": (lazy := Lazy())}, fields=["x", "_index"], shuffle=True, buffer_mb=32, prefetch=0) as stream:
        batch = next(iter(stream))
    assert (batch["x"] == batch["_index"][:, None]).all() and np.ptp(batch["_index"]) > 1 << 19
    assert lazy.rows_read < 2000


def test_hdf5_has_a_field_for_each_array(tmp_path):
    h5py = pytest.importorskip("h5py")
    pixels = np.random.default_rng(0).integers(0, 256, (10, 4, 4, 3), np.uint8)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("train/image", data=pixels, chunks=(3, 4, 4, 3), compression="gzip")
        file["train/about"] = np.array([(i, i / 2) for i in range(10)], [("label", ">i4"), ("weight", "f4")])
        file["test/image"], file["version"] = pixels[:2], 3
    with pytest.raises(bf.DataError, match="(?s)differ in length: test/image has 2 rows.*fields="):
        bf.stream(path)
    stream = bf.stream(path, fields=["train/image", "train/about.label"])
    assert rows(stream, "train/image") == pixels.tolist() and rows(stream, "train/about.label") == list(range(10))
    with h5py.File(path) as file:
        assert rows(bf.stream(file["train"]), "about.weight") == [i / 2 for i in range(10)]
        stream = bf.stream({"x": file["test/image"], "y": ["a", "b"]})
        assert rows(stream, "x") == pixels[:2].tolist() and rows(stream, "y") == ["a", "b"]


def test_few_of_many_hdf5_shards_stay_open(tmp_path):
    h5py = pytest.importorskip("h5py")
    for i in range(20):
        with h5py.File(tmp_path / f"{i:02}.h5", "w") as file:
            file["x"] = np.arange(3 * i, 3 * i + 3)
    with bf.stream(tmp_path / "*.h5", shuffle=True) as stream:
        assert sorted(rows(stream, "x")) == list(range(60))
        assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE) <= 8


def test_a_zarr_group_has_a_field_for_each_array(tmp_path):
    group = pytest.importorskip("zarr").open_group(tmp_path / "a.zarr", mode="w")
    group["x"], group["y"] = np.arange(6.0).reshape(3, 2), np.arange(3)
    stream = bf.stream(group)
    assert rows(stream, "x") == [[0, 1], [2, 3], [4, 5]] and rows(stream, "y") == [0, 1, 2]
