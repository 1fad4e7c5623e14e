"""Databases whose values are image files, and any store's raw keys and values."""

import io
import json
import pickle

import numpy as np
import pytest
from PIL import Image

import blobflow as bf
from blobflow.readers.formats.databases.lmdb_store import write_lmdb
from support.data_sets import example, framed, npy, rows, saved, tar
from support.databases import reading, record, write
from support.nets import net, op


def picture(i, kind="PNG"):
    Image.new("RGB", (4, 4), (i, 0, 0)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def lmdb_of(path, entries):
    write_lmdb(path, entries.items())
    return path


def scene_text(numbers, form=b"%b-%09d", **more):
    entries = {form % (b"image", i): picture(i) for i in numbers}
    entries |= {form % (b"label", i): f"é{i}".encode() for i in numbers}
    return entries | {key.replace("_", "-").encode(): value for key, value in more.items()}


@pytest.mark.parametrize("metadata", [{}, {b"__len__": pickle.dumps(4), b"num-samples": b"4"}], ids=["bare", "counted"])
def test_values_that_are_image_files(tmp_path, metadata):
    files = {
        b"cat-1": picture(1),
        b"cat-2": picture(2, "JPEG"),
        b"dog-1": picture(3, "WEBP"),
        b"dog-2": picture(4, "BMP"),
    }
    path = lmdb_of(tmp_path / "db", files | metadata)
    (batch,) = bf.stream(path)
    assert list(batch) == ["image"] and batch["image"].tolist() == list(files.values())
    assert rows(bf.stream(path, fields=["key", "image"]), "key") == list(files)
    assert next(iter(bf.stream(path, image="eval", size=4)))["image"].shape == (4, 3, 4, 4)


def test_a_value_that_is_no_image_is_a_bad_record(tmp_path):
    path = lmdb_of(tmp_path / "db", {b"%d" % i: picture(i) if i else b"junk" for i in range(5)})
    assert rows(bf.stream(path, image="decode", fields=["image", "_index"], on_error="skip"), "_index") == [1, 2, 3, 4]


@pytest.mark.parametrize("form", [b"%b-%09d", b"%b-%d"])
@pytest.mark.parametrize("numbers", [range(1, 101), [0, 2, 3, 11]], ids=["whole", "gaps"])
def test_images_with_labels_under_keys_of_their_own(tmp_path, form, numbers):
    path = lmdb_of(tmp_path / "db", scene_text(numbers, form, num_samples=b"%d" % len(numbers)))
    batches = list(bf.stream(path))
    assert list(batches[0]) == ["image", "label"] and rows(batches, "image") == list(map(picture, numbers))
    assert rows(batches, "label") == [f"é{i}" for i in numbers]
    assert rows(bf.stream(reading(path, fields="image label")), "label") == [f"é{i}".encode() for i in numbers]


def test_shards_of_them_shuffle_and_resume(tmp_path):
    for shard, numbers in enumerate([range(1, 8), range(20, 25)]):
        lmdb_of(tmp_path / f"{shard}.lmdb", scene_text(numbers))
    first, second = (bf.stream(tmp_path / "*.lmdb", shuffle=True, batch_size=5) for _ in range(2))
    batches = [next(iter(first))]
    second.load_state_dict(first.state_dict())
    batches += second
    want = {f"é{i}": picture(i) for i in [*range(1, 8), *range(20, 25)]}
    assert sorted(zip(rows(batches, "label"), rows(batches, "image"), strict=True)) == sorted(want.items())


def test_a_missing_label_does_not_shift_the_others(tmp_path):
    entries = scene_text(range(1, 5))
    del entries[b"label-000000002"]
    path = lmdb_of(tmp_path / "db", entries)
    with pytest.raises(bf.DataError, match='image-000000002: the record has no field "label"'):
        list(bf.stream(path))
    assert rows(bf.stream(path, fields=[{"name": "label", "default": ""}]), "label") == ["é1", "", "é3", "é4"]


def test_the_number_of_samples_is_verified(tmp_path):
    path = lmdb_of(tmp_path / "db", scene_text(range(1, 4), num_samples=b"4"))
    with pytest.raises(bf.DataError, match="has 3 samples, but its num-samples says 4"):
        bf.stream(path)
    assert len(rows(bf.stream(path, fields=["key", "value"]), "key")) == 7


FOREIGN = {
    "a Python pickle": pickle.dumps({"x": 1}),
    "MessagePack": b"\x81\xa1x\x01",
    "JSON": json.dumps({"x": 1}).encode(),
    "a .npy file": npy(np.arange(3)),
    "a tf.train.Example": example(x=1)[12:-4],
    "starts with b'": bytes(40),
}


@pytest.mark.parametrize("looks, value", FOREIGN.items(), ids=list(FOREIGN))
def test_unknown_records_are_described_with_a_hint_that_works(tmp_path, looks, value):
    path = lmdb_of(tmp_path / "db", {b"a": value, b"b": value})
    with pytest.raises(bf.DataError, match=looks) as raised:
        bf.stream(path)
    assert "damaged" not in str(raised.value) and 'fields=["key", "value"]' in raised.value.hint
    (batch,) = bf.stream(
        path, fields=["key", "value"], map=lambda s, rng: {"same": s["value"] == value, "key": s["key"]}
    )
    assert batch["same"].all() and batch["key"].tolist() == [b"a", b"b"]
    assert rows(bf.stream(path, fields=["value"]), "value") == [value] * 2


def test_any_store_gives_its_raw_keys_and_values(tmp_path):
    sample = tar([("a.cls", b"1")])
    for source, key, value in [
        (write(tmp_path / "a.minidb", 1), b"00000000", record(0)),
        (saved(tmp_path / "a.tfrecord", framed(b"\xffno Example")), b"0", b"\xffno Example"),
        ([saved(tmp_path / "b.tfrecord", example(x=1))], b"0", example(x=1)[12:-4]),
        (saved(tmp_path / "a.tar", sample), b"a", sample[:1024]),
        (saved(tmp_path / "photos" / "cat" / "a.jpg", b"file").parent.parent, b"cat/a.jpg", b"file"),
    ]:
        (batch,) = bf.stream(source, fields=["key", "value"])
        assert (batch["key"].tolist(), batch["value"].tolist()) == ([key], [value])


def test_a_raw_tfrecord_is_still_verified(tmp_path):
    path = saved(tmp_path / "a.tfrecord", example(x=1) + example(x=2)[:-1] + b"?")
    with pytest.raises(bf.DataError, match="record 1: .*checksum"):
        list(bf.stream(path, fields=["key", "value"]))


def test_the_records_own_key_and_value_come_first(tmp_path):
    bf.write_db({"key": [1], "value": [2]}, tmp_path / "a.lmdb")
    for path in (tmp_path / "a.lmdb", saved(tmp_path / "a.tfrecord", example(key=1, value=2))):
        assert rows(bf.stream(path, fields=["key", "value"]), "value") == [2]


def test_a_raw_database_in_a_net_is_saved_with_its_position(tmp_path):
    lmdb_of(tmp_path / "db", {b"a": b"1", b"b": b"2"})
    read, saving = net(op("Read", "db", "key value")), {"db": "saved", "db_type": "minidb"}
    with bf.Workspace(root=tmp_path) as ws:
        ws.run(net(op("CreateDB", "", "db", db="db", raw=1)))
        ws.run(read)
        ws.run(net(op("Save", "db", "", **saving)))
    with bf.Workspace(root=tmp_path) as ws:
        ws.run(net(op("Load", "", "db", **saving)))
        ws.run(read)
        assert (ws.fetch("key").item(), ws.fetch("value").item()) == (b"b", b"2")


@pytest.mark.parametrize("fields", [None, ["label"], ["value"]], ids=str)
def test_map_is_given_the_records_that_blobflow_cannot_decode(tmp_path, fields):
    path = lmdb_of(tmp_path / "db", {b"%d" % i: pickle.dumps({"label": i}) for i in range(3)})
    (batch,) = bf.stream(path, fields=fields, map=lambda record, rng: pickle.loads(record["value"]))
    assert list(batch) == ["label"] and batch["label"].tolist() == [0, 1, 2]


def test_no_cast_is_suggested_for_a_label_of_text(tmp_path):
    with pytest.raises(bf.DataError, match="has dtype string") as raised:
        list(bf.stream(lmdb_of(tmp_path / "db", scene_text([1])), fields=[{"name": "label", "dtype": "int64"}]))
    assert "Cast" not in raised.value.hint
