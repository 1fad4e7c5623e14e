"""Every reader verifies the number of records in a database that blobflow wrote."""

import numpy as np
import pytest

import blobflow as bf
from blobflow.readers.formats.location import Location
from blobflow.readers.formats.registry import WRITERS
from blobflow.runtime.system.sandbox import PathSandbox
from support.data_sets import rows
from support.databases import reading
from support.nets import net, op


def rewritten(path, change):
    bf.write_db({"image": np.zeros((100, 2, 2), np.uint8), "label": np.arange(100, dtype=np.int32)}, path)
    WRITERS[path.suffix[1:]](path, change(list(Location(PathSandbox(), str(path)).open().items())))
    return path


def run(path, type, **arguments):
    with bf.Workspace() as ws:
        ws.run(net(op("CreateDB", "", "db", db=path), op(type, "db", "image label", **arguments)))


READERS = {
    "stream": lambda path: list(bf.stream(path)),
    "skip": lambda path: list(bf.stream(path, on_error="skip")),
    "CreateReader": lambda path: list(bf.stream(reading(path, fields="image label"))),
    "TensorProtosDBInput": lambda path: run(path, "TensorProtosDBInput", batch_size=2),
    "ImageInput": lambda path: run(path, "ImageInput", batch_size=2, scale=2, crop=2),
    "instance": lambda path: list(bf.ops.Read(db=path)),
}


@pytest.mark.parametrize("read", READERS.values(), ids=list(READERS))
def test_a_cut_between_records(tmp_path, read):
    with pytest.raises(bf.DataError, match="a.minidb: it is cut short: the records after the first 80 are missing"):
        read(rewritten(tmp_path / "a.minidb", lambda records: records[:80]))


@pytest.mark.parametrize("suffix", ["lmdb", "minidb"])
@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda records: records[1:], "written with 100 records, and has 99"),
        (lambda records: records[:50] + records[52:], "written with 100 records, and has 98"),
        (lambda records: [*records[:5], (b"0000000004+", records[4][1]), *records[5:]], "and has 101"),
        (lambda records: records[:1], "cut short"),
        (lambda records: [], "cut short"),
    ],
    ids=["first", "middle", "repeated", "cut", "empty"],
)
def test_one_shard_among_sound_ones(tmp_path, suffix, change, cause):
    for shard in range(3):
        rewritten(tmp_path / f"{shard}.{suffix}", change if shard == 1 else list)
    with pytest.raises(bf.DataError, match=f"1.{suffix}: .*{cause}"):
        bf.stream(tmp_path / f"*.{suffix}")


def test_the_hint_lets_a_program_remove_records(tmp_path):
    def first_ten(records):
        last = bf.TensorProtos.FromString(records[9][1])
        last.DiscardUnknownFields()
        return [*records[:9], (records[9][0], last.SerializeToString())]

    assert rows(bf.stream(rewritten(tmp_path / "a.lmdb", first_ten)), "label") == list(range(10))


def test_minidbs_that_cat_has_joined(tmp_path):
    path = rewritten(tmp_path / "a.minidb", lambda records: records * 2)
    assert rows(bf.stream(path), "label") == list(range(100)) * 2
    with pytest.raises(bf.DataError, match="cut short"):
        bf.stream(rewritten(tmp_path / "b.minidb", lambda records: records[:60] + records))
