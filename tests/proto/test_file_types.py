"""A file of another format is named for what it is, and only a file of blobflow's formats can be called damaged."""

import bz2
import gzip
import io
import pickle
import random
import re
import sqlite3
import struct
import zipfile
import zlib

import numpy as np
import pytest

import blobflow as bf
from blobflow.proto.file_types import NET, by_signature
from blobflow.readers.formats.tfrecord.store import TFRecord
from blobflow.readers.io import index_cache
from blobflow.readers.io.byte_source import LocalFile
from support import command
from support.conformance import DATA
from support.data_sets import chunk, example, npy, number, rows, saved, tar
from support.databases import reading
from support.paddle import Program

blobflow = command.blobflow
BLAME = re.compile("damaged|cut short|UTF-8|syntax error")
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
HTML = b"\n<!DOCTYPE html>\n<html><head><title>404</title><style>op { }</style>"
NOISE = random.Random(0).randbytes(300)


def zipped(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, npy(np.arange(3)))
    return file.getvalue()


def sqlite():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table t (x)")
    data = connection.serialize()
    connection.close()
    return data


NODE = chunk(1, chunk(1, b"input") + chunk(2, b"Placeholder"))
# Each is known by its first bytes, whatever its name.
MARKED = [
    ("a.caffemodel", chunk(1, b"LeNet") + chunk(100, chunk(1, b"ip") + chunk(2, b"InnerProduct")), "Caffe model"),
    ("old.caffemodel", chunk(1, b"VGG") + chunk(2, chunk(2, b"x") + chunk(4, b"conv") + number(5, 4)), "Caffe model"),
    ("deploy.prototxt", b'name: "LeNet"\nlayer {\n  name: "data"\n}', "net of Caffe"),
    ("frozen.pb", NODE * 2, "TensorFlow graph"),
    ("graph.pbtxt", b'node {\n  op: "Const"\n}', "TensorFlow graph"),
    ("saved_model.pb", number(1, 1) + chunk(2, chunk(1, NOISE)), "SavedModel"),
    ("a.tflite", b"\x1c\0\0\0TFL3" + NOISE, "TensorFlow Lite"),
    ("a.pt", zipped("archive/data.pkl", "archive/data/0"), "PyTorch"),
    ("a.safetensors", struct.pack("<Q", 8) + b'{"w":{}}' + NOISE, "safetensors"),
    ("a.pkl", pickle.dumps({"w": 1}), "pickle"),
    ("a.db", sqlite(), "SQLite"),
    ("a.npy.gz", gzip.compress(npy(np.arange(3))), "npy file inside gzip"),
    ("a.tar.bz2", bz2.compress(tar([("a.cls", b"1")])), "bzip2"),
    ("a.zip", zipped("cat/a.jpg"), "zip"),
    ("a.wav", b"RIFF\xf8\0\0\0WAVEfmt " + NOISE, "WAV"),
    ("a.flac", b"fLaC\0\0\0\x22" + NOISE, "FLAC"),
    ("a.mp4", b"\0\0\0\x20ftypisom" + NOISE, "MP4"),
    ("a.bin", LFS, "Git LFS"),
    ("download", HTML, "HTML"),
]
NAMED = [
    ("a.json", b'{"layers": 3}', "JSON of an unknown layout"),
    ("a.pdparams", pickle.dumps({"w": 1}), "parameters of a Paddle model"),
    ("a.yaml", b"name: model\nlayers: 3\n", "YAML"),
    ("train.py", b"NET = b'op { }'\n", "Python code"),
    ("labels.txt", b"tench\ngoldfish\n", "plain text"),
    ("tokens.bin", np.arange(464, 4000, dtype="<u4").tobytes(), "no format that blobflow knows"),
    ("noise.pb", NOISE, "no format that blobflow knows"),
    ("noise.gz", gzip.compress(NOISE), "no format that blobflow knows"),
]

ONNX = number(1, 8) + chunk(2, b"pytorch") + chunk(7, NOISE)
READ = [
    ("a.onnx", ONNX, "an ONNX model", "bf.load opens it"),
    ("a.parquet", b"PAR1\x15\x04" + NOISE, "a Parquet table", "bf.stream reads"),
    ("a.arrow", b"ARROW1\0\0" + NOISE, "an Arrow table", "bf.stream reads"),
    ("a.h5", b"\x89HDF\r\n\x1a\n" + NOISE, "an HDF5 file", "bf.stream reads"),
    ("a.jsonl.gz", gzip.compress(b'{"a": 1}\n'), "JSON Lines", "bf.stream reads"),
    ("a.csv", b"id,name\n1,2\n", "a CSV table", "bf.stream reads"),
]


def refusal(call, *arguments, **keywords):
    with pytest.raises(bf.Error) as caught:
        call(*arguments, **keywords)
    assert not BLAME.search(str(caught.value)), caught.value
    return str(caught.value)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name, data, description", MARKED + NAMED, ids=[case[0] for case in MARKED + NAMED])
def test_a_foreign_file_is_named_for_what_it_is(tmp_path, name, data, description):
    saved(tmp_path / name, data)
    for call in (bf.stream, bf.load, bf.load_net, bf.load_plan, lambda name: bf.infer(reading(name))):
        message = refusal(call, name)
        assert name in message and description in message and "blobflow reads" in message


@pytest.mark.parametrize("data, description", [case[1:] for case in MARKED], ids=[case[0] for case in MARKED])
def test_neither_a_misleading_name_nor_a_db_type_makes_it_damaged(tmp_path, data, description):
    for name in ("a.tfrecord", "a.tar", "a.npy", "a.npz", "a.minidb", "a.lmdb", "a.pbtxt"):
        assert description in refusal(bf.stream, saved(tmp_path / name, data))
        assert description in refusal(bf.stream, "a.tfrecord", db_type=name[2:].replace("pbtxt", "protodb"))


@pytest.mark.parametrize("words", ["run", "check", "inspect", "convert {} b.pb", "db info", "db head", "db verify"])
def test_every_command_says_so(blobflow, tmp_path, words):
    for name, data, description in (MARKED[0], MARKED[10], NAMED[1]):
        saved(tmp_path / name, data)
        status, out, err = blobflow(*(words if "{}" in words else words + " {}").format(name).split())
        assert status == 1 and description in out + err and not BLAME.search(out + err)


@pytest.mark.parametrize("name", ["model.pdmodel", "model.pdiparams"])
def test_a_pointer_in_the_place_of_a_paddle_file(tmp_path, name):
    Program().feed("x", [-1, 3]).weight("w", np.ones((3, 2), "f")).op("mul", "X=x Y=w", "Out=y").save(tmp_path, "y")
    assert "is not a net: it looks like a Paddle program" in refusal(bf.load_net, "model.pdmodel")
    saved(tmp_path / name, LFS)
    assert re.search(f"{name} is not .*: it looks like a Git LFS pointer", refusal(bf.load, tmp_path))


def test_a_pointer_among_shards_is_not_skipped_as_one_record(tmp_path):
    saved(tmp_path / "0.tfrecord", example(i=0))
    saved(tmp_path / "1.tfrecord", LFS)
    assert "1.tfrecord is not a TFRecord file: it looks like a Git LFS" in refusal(
        bf.stream, "*.tfrecord", on_error="skip"
    )
    saved(tmp_path / "db" / "data.mdb", LFS)
    assert "db/data.mdb is not an LMDB: it looks like a Git LFS" in refusal(bf.stream, "db")


def test_one_of_blobflows_own_formats_in_the_wrong_place(tmp_path):
    np.save("a.npy", [1])
    saved(tmp_path / "net", bf.load_net(b'op { type: "Relu" input: "x" }').SerializeToString())
    saved(tmp_path / "folder" / "model.caffemodel", MARKED[0][1])
    assert "a.npy is not a model: it looks like a .npy file" in refusal(bf.load, "a.npy")
    assert "a.npy is not a net: it looks like a .npy file" in refusal(bf.load_net, "a.npy")
    assert 'set it to "npy"' in refusal(bf.stream, "a.npy", db_type="tar")
    assert "net is not a data set: it looks like a net" in refusal(bf.infer, reading("net"))
    assert "holds no model: its model.caffemodel looks like a Caffe model" in refusal(bf.load, "folder")


@pytest.mark.parametrize("name, data, description, advice", READ, ids=[case[0] for case in READ])
def test_a_model_or_a_table_in_the_wrong_place_is_told_what_opens_it(tmp_path, name, data, description, advice):
    saved(tmp_path / name, data)
    for call in (bf.load_net, bf.Workspace().restore, bf.stream if data is ONNX else bf.load):
        message = refusal(call, name)
        assert f"it looks like {description}" in message and advice in message and "does not read" not in message


def test_a_foreign_file_too_large_for_a_net_is_still_named(tmp_path):
    with open("a.avro", "wb") as file:
        file.write(b"Obj\x01")
        file.truncate(3 << 30)
    assert "Avro" in refusal(bf.stream, "a.avro")


def test_caffe2s_own_nets_and_plans_are_recognised_without_their_names():
    for path in [*(DATA / "data").glob("*/*.pb"), *(DATA / "data").glob("*/*.pbtxt")]:
        assert by_signature("", path.read_bytes()[:4096]) is NET, path


def test_data_sets_without_a_telling_start_or_name_still_open(tmp_path):
    assert rows(bf.stream(saved(tmp_path / "arrays", zipped("README", "x.npy"))), "x") == [0, 1, 2]
    value = bf.TensorProtos(protos=[{"data_type": "INT32", "int32_data": [7]}]).SerializeToString()
    assert rows(bf.stream(saved(tmp_path / "db", struct.pack("<iii", 4, len(value), 1) + value)), "field0") == [7]


RECORDS = b"".join(example(i=i) for i in range(5))


@pytest.mark.parametrize("level, window", [(0, 15), (1, 9), (6, 15), (9, 12)])
@pytest.mark.parametrize("name", ["a.tfrecord", "part-0"])
def test_a_zlib_tfrecord(tmp_path, name, level, window):
    assert rows(bf.stream(saved(tmp_path / name, zlib.compress(RECORDS, level, window))), "i") == list(range(5))


def test_zlib_shards_may_be_empty_joined_or_large(tmp_path):
    noise = random.Random(0).randbytes(50_000)
    large = example(i=9, x=noise * 2) * 30  # more than one piece, both packed and unpacked
    for name, data in {"0": zlib.compress(RECORDS) * 2, "1": zlib.compress(b""), "2": zlib.compress(large)}.items():
        saved(tmp_path / f"part.{name}", data)
    assert rows(bf.stream("part.*", fields=["i"]), "i") == [*range(5), *range(5), *[9] * 30]


def test_an_index_of_a_zlib_file_as_plain_records_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr(index_cache, "stamp_of", lambda *_: "settled")
    path = saved(tmp_path / "a.tfrecord", zlib.compress(RECORDS))
    with monkeypatch.context() as patch:
        patch.setattr(TFRecord, "compressions", ("gzip",))
        patch.setattr(TFRecord, "is_worth_caching", lambda *_: True)
        assert len(TFRecord(LocalFile(path, "a"))) == 1
    assert rows(bf.stream(path), "i") == list(range(5))


def test_a_zlib_tfrecord_that_is_cut_or_damaged_is_an_error(tmp_path):
    whole = zlib.compress(RECORDS)
    for data in [
        *(whole[:size] for size in range(1, len(whole))),
        whole[:-1] + bytes([whole[-1] ^ 1]),
        whole + b"more",
    ]:
        with pytest.raises(bf.DataError, match="a.tfrecord.*(cut short|damaged)"):
            list(bf.stream(saved(tmp_path / "a.tfrecord", data), prefetch=0))


def test_a_file_that_is_no_checkpoint_is_not_a_damaged_one(tmp_path):
    np.save("a.npy", [1])
    noise = saved(tmp_path / "noise", np.random.default_rng(0).bytes(300))
    assert "a.npy is not a checkpoint: it looks like a .npy file" in refusal(bf.Workspace().restore, "a.npy")
    assert "of no format that blobflow knows" in refusal(bf.Workspace().restore, noise)
    for name, data, description in MARKED:
        assert description in refusal(bf.Workspace().restore, saved(tmp_path / name, data))
