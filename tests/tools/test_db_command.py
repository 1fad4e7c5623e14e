import base64
import gzip
import json
import os
import pickle
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import blobflow as bf
from blobflow.readers.formats.caffe2.tensor_protos import encode
from blobflow.readers.formats.databases.lmdb_store import write_lmdb
from blobflow.readers.formats.databases.minidb import write_minidb
from blobflow.readers.formats.location import Location
from blobflow.readers.formats.registry import WRITERS
from blobflow.runtime.system.sandbox import PathSandbox
from support import databases, images
from support.command import COMMAND, ENVIRONMENT, blobflow  # noqa: F401
from support.data_sets import example, rows, sequence_example, tar
from support.databases import labels, reading
from support.nets import net, op
from support.real_caffe2 import needs_caffe2, run_caffe2

DATA = Path(__file__).parents[1] / "data"
COUNT = 12


@pytest.fixture
def db(blobflow):  # noqa: F811
    return lambda *arguments: blobflow("db", *arguments)


def as_json(result):
    assert result[0] == 0, result
    return json.loads(result[1])


def bad_ones(db, *arguments):
    code, out, _ = db("verify", *arguments, "--json")
    bad = json.loads(out)["bad"]
    assert code == bool(bad)
    return {problem["source"]: problem["cause"] for problem in bad}


def items(name):
    return list(Location(PathSandbox(), name).open().items())


def flip(path, needle):
    """Wherever it is: an LMDB keeps old copies of pages."""
    Path(path).write_bytes(Path(path).read_bytes().replace(needle, bytes([needle[0] ^ 1]) + needle[1:]))


def file_of(i):
    return images.encoded(images.picture(i), "PNG")


def make(name):
    """A small data set in the format that the name tells."""
    path, numbers = Path(name), np.arange(COUNT)
    records = [example(image=[file_of(i)], label=[i], tokens=list(range(i))) for i in range(COUNT)]
    if name == "photos":
        images.folder(path, COUNT)
    elif "tfrecord" in name:
        path.write_bytes((gzip.compress if name.endswith("gz") else bytes)(b"".join(records)))
    elif name == "a.tar":
        members = [
            [(f"{i}.png", file_of(i)), (f"{i}.cls", b"%d" % i), (f"{i}.txt", "é".encode())] for i in range(COUNT)
        ]
        path.write_bytes(tar(sum(members, [])))
    elif name == "a.npz":
        np.savez(path, x=np.stack(list(map(databases.pixels, numbers))), y=numbers.astype(">u4"))
    elif name == "a.npy":
        np.save(path, np.stack(list(map(databases.pixels, numbers))) / np.float32(255))
    elif name == "datums":
        shutil.copytree(DATA / "caffe2/data/datum_lmdb/train.lmdb", path)
    elif "*" in name:
        for shard in "01":
            databases.write(Path(name.replace("*", shard)), COUNT // 2)
    else:
        databases.write(path, COUNT)
    return name


SOURCES = ["photos", "a.tfrecord", "a.tfrecord.gz", "a.tar", "a.npz", "a.npy", "datums", "a.lmdb", "a*.minidb"]


@pytest.mark.parametrize("name", SOURCES)
def test_every_command_on_every_format(db, name):
    info = as_json(db("info", make(name), "--json"))
    batches = list(bf.stream(name))
    names, count = list(batches[0]), info["records"]
    assert count == (24 if name == "datums" else COUNT) and [field["name"] for field in info["fields"]] == names
    assert info["bytes"] == sum(file.stat().st_size for file in Path().rglob("*") if file.is_file())
    assert db("info", name)[1].endswith(f"{info['net']}\n") and db("info", name, "--net")[1] == f"{info['net']}\n"
    assert sum(len(batch[names[0]]) for batch in bf.stream(info["net"].encode())) == count
    assert [list(record["fields"]) for record in as_json(db("head", name, "-n", 2, "--from", 1, "--json"))] == [
        names
    ] * 2
    assert db("verify", name) == (0, f"{name} is sound: {count} records" + (
        f", {count} images decoded\n" if name in SOURCES[:4] else "\n"
    ), "")  # fmt: skip
    assert db("preview", name, "-o", "sheet.png", "-n", 5)[1].startswith("sheet.png: 5 images")
    for target in ("copy.lmdb", "copy.minidb"):
        assert db("convert", name, target)[1].startswith(f"{target}: {count} records")
        copies = list(bf.stream(target))
        assert all(rows(copies, field) == rows(batches, field) for field in names) and not bad_ones(db, target)
        assert as_json(db("info", target, "--json"))["fields"] == info["fields"]
        assert bf.stream(target).classes == info["classes"]


@pytest.mark.parametrize("path", ['a "b" \\ #[1]\n.minidb', "写真 \x1b[2J\u202e.minidb", "\udcff.minidb"])
def test_the_starter_net_runs_whatever_the_names(db, path):
    names = ["db", "reader", 'say "hi" } \\', "new\nline\x1b]0;x\x07", "é\u202e", "inputs", "#x"]
    bf.write_db({name: np.arange(3) + i for i, name in enumerate(names)}, path, classes=["\x1b[31m"])
    for command in ("info", "head", "verify"):
        assert db(command, path)[1].replace("\n", "").isprintable()
    out = db("info", path)[1]
    (batch,) = bf.stream(out[out.index("# A net") :].encode(), shuffle=False)
    assert {name: values[0] for name, values in batch.items()} == {name: i for i, name in enumerate(names)}


def test_fields_that_a_stream_cannot_name(db):
    Path("a.tar").write_bytes(tar([("0._source", b"a"), ("0.\udcff", b"b"), ("0.cls", b"7")]))
    (batch,) = bf.stream(db("info", "a.tar", "--net")[1].encode())
    assert {name: values[0] for name, values in batch.items()} == {"_source_": b"a", "cls": 7}
    assert "pick the others with --field" in db("convert", "a.tar", "a.lmdb")[2]
    assert db("convert", "a.tar", "a.lmdb", "--field", "cls")[0] == 0
    np.savez("a.npz", x=np.zeros(3), other=np.zeros(4))
    assert "with --field" in db("info", "a.npz")[2]
    assert len(next(iter(bf.stream(db("info", "a.npz", "--field", "x", "--net")[1].encode())))["x"]) == 3


def test_head_is_readable_and_goes_on_past_a_bad_record(db):
    record = {"image": file_of(0), "label": 1, "x": np.arange(12).reshape(3, 4), "text": "é" * 90, "raw": b"\xff"}
    bf.write_db([record], "a.minidb", classes=["ant", "bee"])
    write_minidb("b.minidb", [*items("a.minidb"), (b"bad", b"junk"), *items("a.minidb")])
    code, out, _ = db("head", "b.minidb")
    height, width = images.picture(0).shape[:2]
    assert code == 1 and out.count(f"PNG of {width} x {height} pixels") == 2 and "  1 (bee)\n" in out
    assert "int64 (3, 4)  [0, 1, 2, 3, 4, 5, 6, 7, ...]  from 0 to 11" in out and "é'... 180 B" in out
    assert "b.minidb at key bad\n  bad record: the record's 4 bytes" in out
    (fields,) = (record["fields"] for record in as_json(db("head", "a.minidb", "--json")))
    assert base64.b64decode(fields["image"]["base64"]) == file_of(0) and fields["text"] == record["text"]
    assert fields["x"] == record["x"].tolist()
    assert 'did you mean "label"' in db("head", "a.minidb", "--field", "lable")[2]


def test_verify_lists_every_bad_record(db):
    wrong = [b"junk", encode(np.zeros(2)), databases.record(0)[:-9]]
    records = [wrong[i % 3] if i % 4 == 0 else databases.record(i) for i in range(400)]
    records[5] = records[301] = databases.record(0, (3, 4, 5))
    databases.write(Path("a.lmdb"), records)
    bad = bad_ones(db, "a.lmdb")
    assert list(bad) == [f"a.lmdb at key {i:08}" for i in sorted([5, 301, *range(0, 400, 4)])]
    assert "has shape (3, 4, 5), not (3, 4, 4)" in bad["a.lmdb at key 00000301"]
    code, out, err = db("verify", "a.lmdb")
    assert (code, len(out.splitlines())) == (1, 103) and err.startswith("102 of 400 records are bad")
    assert len(bad_ones(db, "a.lmdb", "--ragged", "field0")) == 100
    databases.write(Path("b.minidb"), [b"junk"] * 70 + [databases.record(0), b"junk"])
    assert len(bad_ones(db, "b.minidb")) == 71


def test_verify_decodes_images_and_checks_checksums(db):
    jpeg = images.encoded(images.picture(1))
    images.folder(
        Path("photos"), 15, changed={0: b"", 1: jpeg[: len(jpeg) // 2], **dict.fromkeys(range(2, 14), b"text")}
    )
    assert list(bad_ones(db, "photos")) == [f"{i:03}/image.jpg" for i in range(14)]
    flip(make("a.tfrecord"), file_of(3)[-40:])
    assert "checksum" in bad_ones(db, "a.tfrecord").pop("a.tfrecord at record 3")
    flip(make("a.tar"), file_of(3)[100:140])
    assert list(bad_ones(db, "a.tar")) == ["a.tar:3"]
    flip(make("a.npz"), databases.pixels(3).tobytes())
    assert bad_ones(db, "a.npz") == {"a.npz": 'the array "x" is damaged: its checksum does not match'}
    assert db("convert", "a.npz", "a.lmdb", "--skip-bad")[0] == 1


def test_info_verifies_a_written_databases_count(db):
    bf.write_db({"x": np.arange(100)}, "a.minidb")
    write_minidb("a.minidb", items("a.minidb")[:80])
    code, _, err = db("info", "a.minidb")
    assert code == 1 and "the records after the first 80 are missing" in err


def test_unknown_records_and_their_raw_form(db):
    databases.write(Path("a.lmdb"), [pickle.dumps(i) for i in range(3)])
    for command in ("info", "head", "verify"):
        code, _, err = db(command, "a.lmdb")
        assert code == 1 and "a Python pickle" in err and "--field key --field value" in err
    raw = "--field", "key", "--field", "value"
    assert "00000002" in db("head", "a.lmdb", *raw)[1] and "3 records" in db("verify", "a.lmdb", *raw)[1]
    Path("read.pbtxt").write_text(db("info", "a.lmdb", "--net", *raw)[1])
    assert list(map(pickle.loads, rows(bf.stream("read.pbtxt", shuffle=False), "value"))) == [0, 1, 2]


def test_convert_keeps_image_values_mixed_images_and_feature_lists(db):
    jpeg, png = (images.encoded(images.picture(1), kind) for kind in ("JPEG", "PNG"))
    write_lmdb(Path("a.lmdb"), {b"image-01": jpeg, b"image-02": png, b"label-01": b"a", b"label-02": b"b"}.items())
    Path("a.tar").write_bytes(tar([("a.jpg", jpeg), ("b.png", png)]))
    Path("a.tfrecord").write_bytes(sequence_example({}, x=[[1], [2, 3]]))
    assert "2 records, 2 images decoded" in db("verify", "a.lmdb")[1]
    for source, name, want in [
        ("a.lmdb", "label", ["a", "b"]),
        ("a.tar", "jpg", [jpeg, png]),
        ("a.tfrecord", "x.lengths", [[1, 2]]),
    ]:
        assert db("convert", source, "b.minidb", "--overwrite")[0] == 0
        assert rows(bf.stream("b.minidb"), name) == want


def test_any_change_to_a_written_database_shows(db):
    bf.write_db({"x": np.arange(6, dtype=np.uint8).reshape(3, 2)}, "a.minidb")
    records = items("a.minidb")
    for i, (key, value) in enumerate(records):
        for at in range(len(value)):
            changed = key, value[:at] + bytes([value[at] ^ 4]) + value[at + 1 :]
            write_minidb("b.minidb", [*records[:i], changed, *records[i + 1 :]])
            assert list(bad_ones(db, "b.minidb")) == [f"b.minidb at key {i:010}"]
    for kept, cause in (([0, 1], "cut short"), ([0, 2], "written with 3 records, and has 2")):
        write_minidb("b.minidb", [records[i] for i in kept])
        assert cause in bad_ones(db, "b.minidb")["b.minidb"] and cause in db("convert", "b.minidb", "c.lmdb")[2]


def test_verify_names_the_records_of_a_damaged_leveldb(db):
    pytest.importorskip("plyvel")
    WRITERS["leveldb"](Path("a"), ((b"%03d" % i, databases.record(i) if i % 9 else b"junk") for i in range(300)))
    assert list(bad_ones(db, "a")) == [f"a at key {i:03}" for i in range(0, 300, 9)]


def test_a_shard_that_does_not_open_hides_nothing(db):
    os.truncate(databases.write(Path("a0.minidb"), 5), 100)
    databases.write(Path("a1.minidb"), [databases.record(0), b"junk"])
    assert list(bad_ones(db, "a?.minidb")) == ["a0.minidb", "a1.minidb at key 00000001"]
    assert db("head", "a0.minidb", "-n", 1)[0] == 0
    os.truncate("a0.minidb", 0)
    assert bad_ones(db, "a0.minidb") == {"a0.minidb": "it holds no records"}
    assert "no records in a0.minidb" in db("verify", "a?.minidb")[2]


def test_convert_drops_no_record_silently(db):
    images.folder(Path("photos"), 6, changed={2: b"", 4: b"text"})
    code, _, err = db("convert", "photos", "a.lmdb", "--size", 8)
    assert code == 1 and err.startswith("error: 002/image.jpg: the file is empty") and os.listdir() == ["photos"]
    code, out, err = db("convert", "photos", "a.lmdb", "--size", 8, "--skip-bad")
    assert out.startswith("a.lmdb: 4 records, without 2 that were bad") and labels(bf.stream("a.lmdb")) == [0, 1, 3, 5]
    assert [line.split(":")[0] for line in err.splitlines()] == ["left out 002/image.jpg", "left out 004/image.jpg"]
    flip("a.lmdb/data.mdb", next(iter(bf.stream("a.lmdb")))["image"][1].tobytes())
    assert "a.lmdb at key 0000000001_001/image.jpg: the record is damaged" in db("convert", "a.lmdb", "b.lmdb")[2]
    assert "left out a.lmdb at key 0000000001" in db("convert", "a.lmdb", "b.lmdb", "--skip-bad")[2]
    assert labels(bf.stream("b.lmdb")) == [0, 3, 5]


def test_convert_notices_a_field_that_one_record_in_thousands_has(db):
    Path("a.tar").write_bytes(tar([*((f"{i}.cls", b"1") for i in range(2100)), ("2099.RARE", b"2"), ("z.cls", b"1")]))
    for number, count in enumerate([5000, 1, 5000]):
        np.savez(f"a{number}.npz", label=np.ones(count), **({"rare": [2]} if count == 1 else {}))
    for source, record in (("a.tar", ":2099"), ("a?.npz", "a1.npz at record 0")):
        code, _, err = db("convert", source, "a.lmdb")
        assert code == 1 and f"{record} has rare, which other records lack" in err
    assert db("convert", "a.tar", "a.lmdb", "--default", "rare=")[0] == 0
    assert rows(bf.stream("a.lmdb"), "rare")[-3:] == [b"", b"2", b""]


def test_convert_keeps_a_feature_that_one_record_in_thousands_has(db):
    Path("a.tfrecord").write_bytes(example(id=0) * 4097 + example(id=0, tip=9) + example(id=0) * 1000)
    assert db("convert", "a.tfrecord", "a.lmdb")[0] == 0
    assert [len(tip) for batch in bf.stream("a.lmdb") for tip in batch["tip"]] == [i == 4097 for i in range(5098)]


def test_convert_picks_converts_and_shuffles_fields(db):
    records = [example(label=[i], tokens=[1] * (1 + i // 90), **({"w": [2.0]} if i == 70 else {})) for i in range(99)]
    Path("a.tfrecord").write_bytes(b"".join(records))
    assert "give its name to --ragged" in db("convert", "a.tfrecord", "a.lmdb", "--default", "w=0")[2]
    options = "--ragged tokens --default w=0.5 --dtype label=int32 --shuffle --seed 3"
    assert db("convert", "a.tfrecord", "a", "--to", "minidb", *options.split())[0] == 0
    (batch,) = bf.stream("a", batch_size=99)
    order = labels([batch])
    assert batch["label"].dtype == np.int32 and order != sorted(order) == list(range(99))
    assert [len(row) for row in batch["tokens"]] == [1 + i // 90 for i in order]
    assert batch["w"].tolist() == [2 if i == 70 else 0.5 for i in order]
    databases.write(Path("b.minidb"), [databases.record(i, (i + 1, 2)) for i in range(5)])  # as Caffe2's tools do
    assert db("convert", "b.minidb", "b.lmdb", "--field", "field1")[0] == 0
    assert [{k: v.tolist() for k, v in batch.items()} for batch in bf.stream("b.lmdb")] == [{"field1": [0, 1, 2, 3, 4]}]
    doubling = reading("b.lmdb", op("Add", "x x", "y"), fields="x", outputs="y")
    assert db("convert", doubling, "c.lmdb")[0] == 0 and rows(bf.stream("c.lmdb"), "y") == [0, 2, 4, 6, 8]


@pytest.mark.parametrize(
    ("options", "expected", "tolerance"),
    [
        ("--images raw", lambda x: x, 0),
        ("--images raw --color bgr", lambda x: x[..., ::-1], 0),
        ("--resize 20", lambda x: images.resized(x, 20, 30), 1),
        ("--size 20", lambda x: images.resized(x, 20, 30)[:, 5:25], 1),
        ("--size 10x20 --resize 40 --images png", lambda x: x[15:25, 20:40], 0),
        ("--images jpeg --quality 30", lambda x: images.decoded(images.encoded(x, quality=30)), 2),
    ],
)
def test_convert_recodes_images(db, options, expected, tolerance):
    pixels = images.picture(0, 40, 60)
    images.folder(Path("photos"), 1, changed={0: images.encoded(pixels, "PNG")})
    np.save("a.npy", pixels.transpose(2, 0, 1)[None])
    for source in ["photos", "a.npy"][: 1 if "--color" in options else 2]:
        assert db("convert", source, "a.lmdb", "--overwrite", *options.split())[0] == 0
        image = next(iter(next(iter(bf.stream("a.lmdb"))).values()))[0]
        image = images.decoded(image) if isinstance(image, bytes) else image
        np.testing.assert_allclose(image.astype(int), expected(pixels), atol=tolerance)


@needs_caffe2
def test_real_caffe2_reads_a_conversion(db, tmp_path):
    assert db("convert", make("a.tfrecord"), "a.minidb", "--size", 8, "--field", "image", "--field", "label")[0] == 0
    np.save("expected.npy", next(iter(bf.stream("a.minidb")))["image"])
    script = f"""
workspace.RunOperatorOnce(core.CreateOperator("CreateDB", [], ["db"], db="a.minidb", db_type="minidb"))
workspace.RunOperatorOnce(core.CreateOperator("TensorProtosDBInput", ["db"], ["x", "y"], batch_size={COUNT}))
assert np.array_equal(workspace.FetchBlob("x"), np.load("expected.npy"))
assert workspace.FetchBlob("y").tolist() == list(range({COUNT}))
"""
    run_caffe2(script, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("convert a.lmdb a.lmdb --overwrite", 1, "would change the source"),
        ("convert photos photos/a.lmdb", 1, "would change the source"),
        ("convert read.pbtxt a.lmdb --overwrite", 1, "would change the source"),
        ("convert read.pbtxt read.pbtxt --to minidb --overwrite", 1, "would change the source"),
        ("preview photos -o photos/000/a.png", 1, "would change the source"),
        ("convert photos a.lmdb", 1, "give --overwrite"),
        ("convert a.lmdb photos --to lmdb --overwrite", 1, "other things than an LMDB"),
        ("convert a.lmdb b.lmdb --dtype lable=int8", 1, 'no field "lable"'),
        ("convert a.lmdb b.lmdb --resize 9 --color bgr", 1, "holds pixels"),
        ("convert a.lmdb b", 2, "--to"),
        ("convert a.lmdb b.lmdb --dtype field1=int33", 2, "int32"),
        ("convert a.lmdb b.lmdb --quality 9", 2, "--images jpeg"),
        ("convert a.lmdb b.lmdb --size 0", 2, "0 is not in the range"),
        ("preview a.lmdb -o a.lmdb", 2, ".png"),
        ("preview a.lmdb -o a.png --image-field field1", 1, "not that of an image"),
        ("preview read.pbtxt -o a.png", 1, "delivers no images"),
        ("info a.lmbd", 1, 'did you mean "a.lmdb"'),
        ("info read.pbtxt", 1, "looks like a net"),
        ("verify saved.minidb", 1, "saved blobs"),
        ("verify a.lmdb --ragged x", 1, 'no field "x"'),
    ],
)
def test_mistakes_change_nothing(db, arguments, code, cause):
    make("a.lmdb"), images.folder(Path("photos"), 1)
    bf.save_net(reading("a.lmdb", outputs="label"), "read.pbtxt")
    shutil.copy(DATA / "caffe2/data/checkpoint_series/stored.minidb", "saved.minidb")
    before = {file: file.is_file() and file.read_bytes() for file in Path().rglob("*")}
    status, out, err = db(*arguments.split())
    assert (status, out) == (code, "") and cause in err
    assert {file: file.is_file() and file.read_bytes() for file in Path().rglob("*")} == before


def test_ctrl_c_leaves_nothing(tmp_path):
    databases.write(tmp_path / "a.minidb", 100)
    bf.save_net(reading("a.minidb", epochs=10**6), tmp_path / "long.pbtxt")
    command = [*COMMAND, "db", "convert", "long.pbtxt", "b.lmdb"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | ENVIRONMENT, stderr=subprocess.PIPE) as process:
        while process.poll() is None and not any(file.stat().st_size > 1e5 for file in tmp_path.glob(".*/*/data.mdb")):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1].strip() == b"interrupted" and process.returncode == 130
    assert sorted(os.listdir(tmp_path)) == ["a.minidb", "long.pbtxt"]


def first_picture(height, width):
    """A picture of 128 pixels is drawn as it is, inside the sheet's margin."""
    return np.asarray(Image.open("sheet.png"))[8 : 8 + height, 8 : 8 + width].astype(int)


NORMALISING = {"mean": [120.0, 110.0, 100.0], "std": [50.0, 60.0, 70.0]}


@pytest.mark.parametrize(
    "ops",
    [
        [],
        [op("DecodeImage", "x", "x", color="bgr")],
        [op("DecodeImage", "x", "x"), op("CropMirrorNormalize", "x", "x", crop=128, **NORMALISING)],
        [
            op("DecodeImage", "x", "x", color="bgr"),
            op("CropMirrorNormalize", "x", "x", crop=128, scale=2.0, shift=1.0, output_layout="HWC", **NORMALISING),
            op("Scale", "x", "x", scale=0.5),
            op("NHWC2NCHW", "x", "x"),
        ],
    ],
)
def test_preview_undoes_what_a_net_did(db, ops):
    pixels = images.picture(0, 128, 128) // 2 + 40  # stretching would not give this back
    images.folder(Path("photos"), 2, changed=dict.fromkeys([0, 1], images.encoded(pixels, "PNG")))
    for batch_size in (3, 0):
        last_batch = "pad" if batch_size and not any(o.type == "NHWC2NCHW" for o in ops) else "partial"
        source = reading("photos", *ops[: None if batch_size else 3], batch_size=batch_size, last_batch=last_batch)
        assert db("preview", source, "-o", "sheet.png") == (0, 'sheet.png: 2 images from "x"\n', "")
        assert (first_picture(128, 128) == pixels).all()


def test_preview_of_pixels_in_any_form(db):
    pixels = images.picture(0, 128, 100)
    pixels[0, :2] = [[0], [255]]
    gray = np.atleast_3d(pixels[..., 0])
    for stored, options, expected, says in [
        (pixels[..., ::-1], ["--color", "bgr"], pixels, ""),
        (pixels.transpose(2, 0, 1) / np.float16(255), [], pixels, ""),
        (np.dstack([pixels, gray]).astype(np.int64), [], pixels, ""),
        (gray[..., 0], [], gray, ""),
        ((pixels - [1, 90, 200]) / [3, 50, 9], [], pixels, "stretched"),
        (np.where(gray > 99, np.nan, gray), [], np.where(gray > 99, 0, gray), ""),
        (gray > 99, [], 255 * (gray > 99), ""),
        (gray // 16, [], gray // 16 * 17, "up to 15"),
    ]:
        np.save("a.npy", stored[None])
        code, _, err = db("preview", "a.npy", "-o", "sheet.png", *options)
        assert code == 0 and (says in err if says else not err) and (first_picture(128, 100) == expected).all()


def test_preview_minds_only_the_fields_that_it_shows(db):
    for label in ([], ["--label-field", "txt"]):  # which one sample lacks
        out = db("preview", DATA / "streams/webdataset/shard-000.tar", "-o", "sheet.png", *label)[1]
        assert out == 'sheet.png: 11 images from "jpg"\n'


def test_preview_of_caffe2s_nets_and_its_captions(db, monkeypatch):
    from blobflow.tools.db import preview

    drawn, draw = [], preview.sheet_as_png
    monkeypatch.setattr(preview, "sheet_as_png", lambda *arguments: drawn.append(arguments[1]) or draw(*arguments))
    pixels = images.picture(0, 128, 128)
    bf.write_db({"image": [pixels[..., ::-1]], "label": np.int32([1])}, "a.lmdb", classes=["ant", "bee"])
    step = net(
        op("ImageInput", "db", "data y", batch_size=2, crop=128, scale=128, mean=99.0, std=9.0), outputs="data y"
    )
    assert db("preview", net(op("CreateDB", "", "db", db="a.lmdb")), step, "-o", "sheet.png", "-n", 3)[0] == 0
    assert (first_picture(128, 128) == pixels).all() and drawn.pop() == [["1 bee", "a.lmdb at key 0000000000"]] * 3
    assert db("preview", make("photos"), "-o", "sheet.png", "--image", "eval", "--size", 128, "--no-shuffle")[0] == 0
    assert drawn.pop() == [[f"{i} {i:03}", f"{i:03}/image.jpg"] for i in range(COUNT)]
    expected = next(iter(bf.stream("photos", image="eval", size=128, mean=0, std=1)))["image"][0] * 255
    np.testing.assert_allclose(first_picture(128, 128), expected.transpose(1, 2, 0), atol=0.51)
