import csv
import io
import json
import os
import pty
import resource
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import blobflow as bf
from blobflow.readers.formats.caffe2.tensor_protos import encode
from blobflow.tools.bench.nets.architectures import write_pair
from support import command
from support.command import COMMAND, ENVIRONMENT
from support.conformance import DATA, PUBLIC, Recorded
from support.data_sets import example, tar
from support.databases import declare, reading, write
from support.images import encoded, picture
from support.nets import net, op

blobflow = command.blobflow
PADDLE = DATA.parent / "paddle"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TINTS = {"blue": (10, 20, 230), "green": (20, 230, 10), "red": (230, 10, 20)}
# Class 0 is the third channel, so an RGB model has the folders' order.
BY_COLOUR = {"w": np.eye(3, dtype=np.float32)[::-1].reshape(3, 3, 1, 1), "b": np.zeros(3, np.float32)}


def model(*ops, outputs="y", var="", name="test", **weights):
    return write_pair(Path("model"), net(*ops, outputs=outputs, var=var, name=name), weights or {"unused": np.ones(2)})


def colours(order="NCHW", var="", name="test"):
    """Gives (N, 3, 1, 1), or in NHWC (N, 1, 1, 3)."""
    return model(
        op("Conv", "data w b", "c", kernel=1, order=order),
        op("AveragePool", "c", "p", global_pooling=1, order=order),
        op("Softmax", "p", "y"),
        var=var,
        name=name,
        w=BY_COLOUR["w"].reshape((3, 3, 1, 1) if order == "NCHW" else (3, 1, 1, 3)),
        b=BY_COLOUR["b"],
    )


def linear(*before, features=4, classes=6, more=(), outputs="y", var=""):
    w = np.random.default_rng(0).standard_normal((classes, features), np.float32)
    ops = *before, op("FC", f"{before[-1].output[0] if before else 'x'} w b", "y"), *more
    return model(*ops, outputs=outputs, var=var, w=w, b=np.zeros(classes, np.float32)), w


def tinted(colour, i=0):
    return (picture(i, 40 + i, 50) // 8 + np.array(TINTS[colour]) * 7 // 8).astype(np.uint8)


def photos(each=2, folders=tuple(TINTS)):
    for name, colour in zip(folders, TINTS, strict=False):
        Path("photos", name).mkdir(parents=True)
        for i in range(each):
            Path("photos", name, f"{i}.png").write_bytes(encoded(tinted(colour, i), "PNG"))
    return "photos"


def vectors(count, features=4):
    return np.random.default_rng(count).standard_normal((count, features), np.float32)


def by_hand(path, size, mean=MEAN, std=STD, bgr=False):
    image = Image.open(path).convert("RGB")
    shorter = round(size * 256 / 224)
    width, height = (side * shorter // min(image.size) for side in image.size)
    top, left = round((height - size) / 2), round((width - size) / 2)
    pixels = np.asarray(image.resize((width, height), Image.BILINEAR))[top : top + size, left : left + size]
    return ((pixels[..., :: -1 if bgr else 1] / 255 - mean) / std).transpose(2, 0, 1).astype(np.float32)


def table(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def objects(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.split("\n")[:-1]]


@pytest.fixture
def score(blobflow):
    def call(model, data, *more, status=0, device="cpu"):
        code, out, err = blobflow("run", model, "--data", data, "--device", device, *more)
        assert code == status and "--debug" not in err, err
        return out, err

    return call


def test_a_folder_gives_the_same_rows_in_each_format_as_by_hand(score, device):
    folder, asked = colours(), [photos(), "--image", "eval", "--size", 28, "--top-k", 2, "--batch-size", 4]
    out, err = score(folder, *asked, "-o", "out.csv", device=device)
    assert out == "out.csv  6 rows\n" and "accuracy: top-1 100.00%, top-2 100.00% of 6 records" in err
    assert "shorter side to 32, centre 28x28, RGB, CHW, (x/255 - 0.485,0.456,0.406) / 0.229,0.224,0.225" in err
    text = Path("out.csv").read_text()
    assert text.startswith(
        "source,label,label_name,class_1,name_1,score_1,class_2,name_2,score_2\nblue/0.png,0,blue,0,"
    )
    rows = table(text)
    images = np.stack([by_hand(f"photos/{row['source']}", 28) for row in rows])
    want = np.sort(bf.load(folder).run({"data": images})["y"].reshape(6, 3))[:, :0:-1]
    scores = np.array([[row["score_1"], row["score_2"]] for row in rows], np.float32)
    np.testing.assert_allclose(scores, want, atol=1e-3)

    assert score(folder, *asked, device=device)[0] == text
    score(folder, *asked, "-o", "out.npz", device=device)
    score(folder, *asked, "-o", "out.jsonl", device=device)
    lines, saved = objects(Path("out.jsonl").read_text()), np.load("out.npz")
    assert objects(score(folder, *asked, "--json", device=device)[0]) == lines
    saved = dict(saved)
    saved["names"] = saved.pop("class_names")[saved["classes"]]
    assert set(saved) == set(lines[0]) and list(lines[0]) == [
        "source",
        "label",
        "label_name",
        "classes",
        "names",
        "scores",
    ]
    for name in saved:
        np.testing.assert_array_equal(saved[name], np.array([line[name] for line in lines], saved[name].dtype))
    assert saved["source"].tolist() == [row["source"] for row in rows] and (saved["scores"] == scores).all()


@pytest.mark.parametrize("device", ["simulated", pytest.param("real", marks=pytest.mark.gpu)], indirect=True)
def test_images_never_come_back_from_the_gpu(score, device, monkeypatch):
    gpu, moved = bf.runtime.devices.get_device("gpu:0"), []
    for way in ("upload", "download", "peek"):
        usual = getattr(gpu, way)
        monkeypatch.setattr(gpu, way, lambda x, way=way, usual=usual: moved.append((way, x.shape)) or usual(x))
    _, err = score(colours(), photos(4), "--size", 16, "--batch-size", 4, device=device)
    assert "top-1 100.00%" in err and moved.count(("download", (4, 3, 1, 1))) == 3
    assert all(np.prod(shape) < 16 * 16 for _, shape in moved), moved


def test_mean_and_std_are_on_the_streams_scale(score):
    folder, caffe = model(op("Copy", "data", "y")), {"mean": np.array([104, 117, 123]) / 255, "std": 1 / 255}
    (want,) = bf.stream(photos(), image="eval", size=8, color="bgr", **caffe)
    for mean in (["104/255,117/255,123/255"], ["104/255", "117/255", "123/255"]):
        asked = "--size", 8, "--color", "bgr", "--mean", *mean, "--std", "1/255", "-o", "out.npz"
        assert "from -123 to 151" in score(folder, "photos", *asked)[1]
        np.testing.assert_array_equal(np.load("out.npz")["y"], want["image"])
    assert "--mean 104/255,117/255,123/255" in score(folder, "photos", "--mean", "104,117,123", status=1)[1]
    assert "2 values" in score(folder, "photos", "--mean", ".1,.2", status=1)[1]
    score(folder, "photos", "--image", "whole", "--size", "6x20", "--mean", 0, "--std", "1/255", "-o", "out.npz")
    whole = np.asarray(Image.open("photos/blue/0.png").resize((20, 6), Image.BILINEAR)).transpose(2, 0, 1)
    np.testing.assert_allclose(np.load("out.npz")["y"][0], whole, atol=1.01)


def test_a_zoo_model_gets_no_default_pixels(score):
    folder = colours(name="squeezenet")
    _, err = score(folder, photos(), "--color", "bgr", "-o", "out.csv", status=1)
    assert "it needs --mean, --std" in err and "104/255" in err and not os.path.exists("out.csv")
    assert "top-1 33.33%" in score(folder, "photos", "--color", "bgr", "--mean", 0.5, "--std", 1)[1]


@pytest.mark.skipif(not PUBLIC.exists(), reason="the public models are not here")
def test_the_zoos_squeezenet(score):
    case = Recorded.load(PUBLIC / "cases/squeezenet.npz")
    folder = write_pair(Path("zoo"), case.net, {name: x for name, x in case.seeded.items() if name != "data"})
    assert "translated from Caffe" in score(folder, photos(1), status=1)[1]
    out, err = score(folder, "photos", "--color", "bgr", "--mean", 0.5, "--std", 0.25, "--json")
    images = np.stack([by_hand(f"photos/{name}/0.png", 224, 0.5, 0.25, bgr=True) for name in TINTS])
    want = bf.load(folder).run({"data": images})["softmaxout"].reshape(3, 1000)
    assert "no accuracy: the data has 3 folders and the model 1,000 classes" in err
    for line, row in zip(objects(out), want, strict=True):
        np.testing.assert_allclose(line["scores"], np.sort(row)[:-6:-1], rtol=0.02)
        np.testing.assert_allclose(line["scores"], row[line["classes"]], rtol=0.02)


def test_the_model_decides_layout_size_channels_and_dtype(score, device):
    var = 'var { name: "data" dtype: FLOAT dims: [-1, 12, 10, 3] }'
    _, err = score(colours("NHWC", var), photos(), device=device)
    assert "float32 (N, 12, 10, 3)" in err and "top-1 100.00%" in err
    assert "float32 (N, 9, 9, 3)" in score(colours("NHWC"), "photos", "--size", 9, device=device)[1]
    _, err = score(PADDLE / "lenet", "photos", device=device)
    assert "(N, 1, 28, 28)" in err and "GRAY" in err
    assert "it takes --size 28" in score(PADDLE / "lenet", "photos", "--size", 64, status=1)[1]
    score(model(op("Cast", "data", "y", to="float")), "photos", "--size", 8, "-o", "out.npz", device=device)
    np.testing.assert_allclose(np.load("out.npz")["y"][0], by_hand("photos/blue/0.png", 8, 0, 1 / 255), atol=1.01)


@pytest.mark.parametrize("shape", [(1, -1), (1, 4), (4, 4), (3, -1), (64, 4)])
def test_a_batch_size_in_a_reshape(score, device, shape):
    folder, w = linear(op("Reshape", "x", "flat old", shape=shape))
    np.save("x.npy", x := vectors(10))
    assert f"takes {shape[0]} record" in score(folder, "x.npy", "-o", "out.npz", device=device)[1]
    np.testing.assert_allclose(np.load("out.npz")["y"], x @ w.T, atol=1e-5)
    assert np.load("out.npz")["source"].tolist() == [f"x.npy at record {i}" for i in range(10)]


def test_an_input_with_no_batch_axis_takes_a_record_at_a_time(score):
    declared = 'var { name: "x" dtype: FLOAT dims: [3, -1, -1] }'
    model(op("ReduceMean", "x", "y", axes=[1, 2], keepdims=0), var=declared)
    np.save("x.npy", x := vectors(5, 3 * 4 * 6).reshape(5, 3, 4, 6))
    score("model", "x.npy", "-o", "out.npz")
    np.testing.assert_allclose(np.load("out.npz")["y"], x.mean(axis=(2, 3)), atol=1e-6)
    score("model", photos(1), "-o", "photos.npz")
    want = [by_hand(f"photos/{name}/0.png", 224).mean(axis=(1, 2)) for name in TINTS]
    np.testing.assert_allclose(np.load("photos.npz")["y"], want, atol=0.02)


def test_a_reshape_that_would_mix_records(score):
    folder = model(
        op("Reshape", "x", "a _", shape=[1, -1]), op("Softmax", "a", "b"), op("Reshape", "b", "y _", shape=[-1, 4])
    )
    np.save("x.npy", vectors(3))
    score(folder, "x.npy", "-o", "out.npz")
    np.testing.assert_allclose(np.load("out.npz")["y"].sum(axis=1), [1, 1, 1], atol=1e-6)


def test_images_in_a_tfrecord_a_tar_and_datums(score):
    files = [encoded(tinted(colour), "PNG") for colour in TINTS]
    features = [{"image/encoded": [file], "image/class/label": [i], "id": [b"=%d" % i]} for i, file in enumerate(files)]
    Path("a.tfrecord").write_bytes(b"".join(example(**one) for one in features))
    members = [
        (f"s{i}.{kind}", data) for i, file in enumerate(files) for kind, data in [("png", file), ("cls", b"%d" % i)]
    ]
    Path("a.tar").write_bytes(tar(members))
    folder = colours()
    out, err = score(folder, "a.tfrecord", "--size", 8, "--keep", "id")
    assert out.split("\n")[2].startswith("a.tfrecord at record 1,1,'=1,1,") and "top-1 100.00%" in err
    out, err = score(folder, "a.tar", "--size", 8)
    assert out.split("\n")[3].startswith("a.tar:s2,2,2,") and "top-1 100.00%" in err
    for name, more in [("datum_png_lmdb", []), ("datum_lmdb", ["--image", "eval"])]:
        path = next((DATA / "data" / name).rglob("data.mdb")).parent
        with bf.stream(path, image="eval", size=8, fields=["image", "label", "_source"], batch_size=1000) as stream:
            (batch,) = stream
        score(folder, path, "--size", 8, *more, "-o", "out.npz")
        saved = np.load("out.npz")
        np.testing.assert_allclose(saved["y"], bf.load(folder).run({"data": batch["image"]})["y"], atol=1e-6)
        assert (saved["label"] == batch["label"]).all() and saved["source"][-1] == batch["_source"][-1].decode()


def test_raw_bytes_need_their_scale(score, device):
    images = np.stack([tinted(colour)[:5, :6] for colour in TINTS])
    write(Path("db.lmdb"), [encode(image, np.array(i, np.int32)) for i, image in enumerate(images)])
    folder = colours()
    assert "--mean 0 --std 1/255 feeds 0 to 255" in score(folder, "db.lmdb", status=1)[1]
    score(folder, "db.lmdb", "--mean", ".1,.2,.3", "--std", 0.5, "-o", "out.npz", device=device)
    fed = ((images / 255 - [0.1, 0.2, 0.3]) / 0.5).transpose(0, 3, 1, 2).astype(np.float32)
    np.testing.assert_allclose(np.load("out.npz")["y"], bf.load(folder).run({"data": fed})["y"], atol=1e-5)
    assert np.load("out.npz")["label"].tolist() == [0, 1, 2]


def test_several_inputs_and_outputs(score, device):
    more = op("ArgMax", "y", "label", keepdims=0), op("SumElements", "y", "loss")
    folder, w = linear(op("Sub", "a b2", "d"), op("Mul", "d gain", "x"), more=more, outputs="y label loss")
    a, b, want = vectors(5), np.arange(20).reshape(5, 4), None
    np.savez("d.npz", other=b, a=a.astype(np.float64), spare=b, label=np.arange(5))
    np.save("gain.npy", np.float32([2]))
    asked = folder, "d.npz", "--feed", "gain=gain.npy"
    assert "--input b2=FIELD" in score(*asked, status=1)[1]
    out, err = score(*asked, "--input", "b2=other", device=device)
    rows, want = table(out), (a - b) * 2 @ w.T
    assert list(rows[0]) == ["source", "label", *(f"y_{i}" for i in range(6)), "label_"] and "left out loss" in err
    np.testing.assert_allclose([[float(row[f"y_{i}"]) for i in range(6)] for row in rows], want, atol=1e-4)
    assert [int(row["label_"]) for row in rows] == want.argmax(1).tolist()
    lines = objects(score(*asked, "--input", "b2=other", "--fetch", "loss", "--json", device=device)[0])
    np.testing.assert_allclose([line["loss"] for line in lines], want.sum(1), atol=1e-3)


def test_two_heads_and_integers_that_do_not_fit(score):
    folder, w = linear(more=[op("Negative", "y", "z")], outputs="y z")
    np.save("x.npy", x := vectors(3))
    rows = table(score(folder, "x.npy", "--top-k", 1)[0])
    assert [[int(row[f"{head}.class_1"]) for row in rows] for head in "yz"] == [
        (x @ w.T).argmax(1).tolist(),
        (x @ w.T).argmin(1).tolist(),
    ]
    np.save("ids.npy", np.array([1, 1 << 32]))
    folder = model(op("Copy", "x", "y"), var='var { name: "x" dtype: INT32 dims: [-1] }')
    assert "holds 4294967296, but the model takes int32" in score(folder, "ids.npy", status=1)[1]


@pytest.mark.parametrize("name", ["lod_embedding_pool", "lod_text_cnn"])
def test_sequences_for_a_paddle_model(score, device, name):
    sequences = [[1, 2, 3], [4], [5, 6, 7, 8, 9], [2, 2]]
    Path("a.tfrecord").write_bytes(b"".join(example(words=words) for words in sequences))
    lines = objects(score(PADDLE / name, "a.tfrecord", "--top-k", 0, "--json", device=device)[0])
    for line, words in zip(lines, sequences, strict=True):
        for output, want in bf.load(PADDLE / name).run({"words": np.c_[words]}, {"words": [[0, len(words)]]}).items():
            np.testing.assert_allclose(np.ravel(line[output]), want.ravel(), atol=1e-5)


def test_records_of_different_shapes_and_a_net_as_the_data(score, device):
    write(Path("db"), [encode(np.arange(i, dtype=np.float32)) for i in (2, 1, 3)])
    folder = model(op("Negative", "x", "y"))
    ragged = reading("db", fields="x", var=declare("dtype: FLOAT dims: [-1]"))
    assert [row["y"] for row in table(score(folder, ragged, device=device)[0])][:2] == ["[-0.0,-1.0]", "[-0.0]"]
    write(Path("db"), [encode(np.float32([i]), np.array(i, np.int32)) for i in range(3)])
    source = reading("db", op("Scale", "x", "x", scale=2.0), shuffle=1, epochs=0, batch_size=2, last_batch="drop")
    assert score(folder, source, device=device)[0].split("\n")[2:] == [
        "db at key 00000001,1,-2.0",
        "db at key 00000002,2,-4.0",
        "",
    ]


def test_odd_names_stay_text(score):
    names = [
        b"=1+1",
        b"+a",
        b"-a",
        b"@a",
        b"\ta",
        b"\ra",
        b" =a",
        b"'=a",
        b'a,"b"\nc',
        b"a;=b",
        b"caf\xe9",
        "猫".encode(),
    ]
    os.mkdir("flat")
    for name in names:
        Path(os.fsdecode(b"flat/%b.png" % name)).write_bytes(encoded(tinted("red"), "PNG"))
    Path("names.txt").write_text("=cmd\nb, c\n@d\n")
    folder, files = colours(), sorted(name + b".png" for name in names)
    for ending in ("csv", "jsonl", "npz"):
        score(folder, "flat", "--size", 8, "--classes", "names.txt", "-o", f"out.{ending}")
    shown = [file.decode(errors="backslashreplace") for file in files]
    text = Path("out.csv").read_bytes().decode()
    assert [row["source"] for row in table(text)] == ["'" * (name[0] in "=+-@\t\r '") + name for name in shown]
    assert {row[f"name_{i}"] for row in table(text) for i in (1, 2, 3)} == {"'=cmd", "b, c", "'@d"}
    assert '"a;=b.png"' in text
    assert [line["source"] for line in objects(Path("out.jsonl").read_bytes().decode())] == shown
    assert list(map(os.fsencode, np.load("out.npz")["source"])) == files


def test_nan_shows_and_is_never_right(score):
    np.savez("d.npz", x=np.float32([[np.nan, 1], [-np.inf, np.inf]]), label=[0, 1])
    folder = model(op("Copy", "x", "y"))
    out, err = score(folder, "d.npz", "--top-k", 2)
    assert out.split("\n")[1:3] == ["d.npz at record 0,0,0,nan,1,1.0", "d.npz at record 1,1,1,inf,0,-inf"]
    assert "1 record hold NaN" in err and "top-1 50.00%" in err
    assert [line["y"] for line in objects(score(folder, "d.npz", "--json")[0])] == [[None, 1], [None, None]]


@pytest.mark.parametrize(
    "folders, names, labels, said",
    [
        (["a", "b"], None, [0, 1], "no accuracy: the data has 2 folders and the model 3 classes"),
        (["0", "1"], None, [0, 1], "top-1 100.00%"),
        (["2", "1"], None, [1, 2], "top-1 50.00%"),
        (["sky", "grass"], "Sky\nlawn, grass\nblood", [1, 0], "top-1 100.00%"),
        (["n00000009", "n00000001"], "n00000009 a, b\nn00000001 c\nn00000005 d", [1, 0], "top-1 100.00%"),
        (["sky", "grass", "rose"], "sky\ngrass\nblood", [0, 1, 2], 'no accuracy: the folder "rose"'),
    ],
)
def test_accuracy_only_where_labels_mean_the_models_classes(score, folders, names, labels, said):
    Path("names.txt").write_text(names or "")
    out, err = score(colours(), photos(1, folders), "--size", 8, *["--classes", "names.txt"] * bool(names))
    assert said in err and [int(row["label"]) for row in table(out)] == labels
    assert [row["label_name"] for row in table(out)] == sorted(folders)


def test_a_bad_record_fails_the_whole_or_is_listed(score, device):
    folder, asked = colours(), [photos(), "--size", 8, "--batch-size", 2, "-o", "out.csv"]
    Path("out.csv").write_text("earlier")
    for name in ("green/0.png", "green/1.png", "red/0.png"):
        Path("photos", name).write_bytes(b"no picture")
    _, err = score(folder, *asked, status=1, device=device)
    assert "green/0.png" in err and "--on-error skip" in err and Path("out.csv").read_text() == "earlier"
    _, err = score(folder, *asked, "--on-error", "skip", device=device)
    rows = table(Path("out.csv").read_text())
    assert [(row["source"], row["label"], row["class_1"]) for row in rows][1:] == [
        ("blue/1.png", "0", "0"),
        ("red/1.png", "2", "2"),
    ]
    assert (
        "skipped 3" in err and "skipped green/1.png: " in err and sorted(os.listdir()) == ["model", "out.csv", "photos"]
    )


@pytest.mark.parametrize(
    "more, status, cause",
    [
        (["-n", 1], 2, "every record once"),
        (["--std", 0], 2, "above 0"),
        (["--mean", "a"], 2, "not numbers"),
        (["--size", "1x2x3"], 2, "HEIGHTxWIDTH"),
        (["--size", 8], 1, "--size is for image files"),
        (["--input", "z=field0"], 1, '--input names "z"'),
        (["--input", "x=nope"], 1, 'no field "nope"'),
        (["--label", "nope"], 1, 'no field "nope"'),
        (["--fetch", "yy"], 1, 'did you mean "y"'),
        (["--classes", "absent.txt"], 1, "cannot read absent.txt"),
        (["-o", "absent/out.csv"], 1, "cannot write absent/out.csv"),
    ],
)
def test_mistakes_are_named(score, more, status, cause):
    np.save("x.npy", vectors(3))
    assert cause in score(linear()[0], "x.npy", *more, status=status)[1]


def test_data_that_does_not_fit(score, blobflow):
    np.save("wide.npy", vectors(3, 5))
    np.save("none.npy", vectors(0))
    folder, _ = linear()
    assert "X has 5 features" in score(folder, "wide.npy", status=1)[1]
    assert "none.npy has no record" in score(folder, "none.npy", "-o", "out.csv", status=1)[1]
    np.savez("d.npz", x=vectors(3))
    assert "replace d.npz" in score(folder, "d.npz", "-o", "./d.npz", status=2)[1]
    assert "--top-k goes with --data" in blobflow("run", folder, "--top-k", 0)[2]


def started(tmp_path, count, *more, **options):
    np.save("x.npy", vectors(count))
    words = [*COMMAND, "run", linear()[0], "--data", "x.npy", "--device", "cpu", *more]
    return subprocess.Popen(words, env=os.environ | ENVIRONMENT, stderr=subprocess.PIPE, **options)


def test_ctrl_c_and_a_full_disk_leave_the_earlier_file(score, tmp_path):
    Path("out.csv").write_text("earlier")
    with started(tmp_path, 1_000_000, "--batch-size", "1", "-o", "out.csv") as process:
        assert process.stderr.readline().startswith(b"input x")
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    np.save("x.npy", vectors(5000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        for name in ("out.csv", "out.npz"):
            assert f"error: cannot write {name}: File too large" in score("model", "x.npy", "-o", name, status=1)[1]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(os.listdir()) == ["model", "out.csv", "x.npy"] and Path("out.csv").read_text() == "earlier"


def test_a_terminal_gets_a_table(blobflow, tmp_path):
    ours, theirs = pty.openpty()
    with started(tmp_path, 2, "--top-k", "1", stdout=theirs) as process:
        assert process.wait() == 0
    lines = os.read(ours, 4096).decode().splitlines()
    os.close(ours), os.close(theirs)
    assert lines[0] == "source             class 1  score 1" and len(set(map(len, lines))) == 1 and len(lines) == 3


def test_a_database_scores_as_the_folder_that_it_was_made_from(score):
    folder, data = colours(), photos(folders=("zebra", "ant"))
    Path("names.txt").write_text("zebra\nant\nbee\n")
    bf.write_db(data, "photos.lmdb")
    for source in (data, "photos.lmdb"):
        out, err = score(folder, source, "--size", 28, "--classes", "names.txt")
        assert [(row["label"], row["label_name"]) for row in table(out)] == [("1", "ant")] * 2 + [("0", "zebra")] * 2
        assert "top-1 100.00%" in err


def test_class_names_go_only_to_the_labels_that_have_them(score):
    folder, _ = linear(classes=300)
    arrays = {"x": vectors(3), "label": np.array([1, -1, 7], np.int8), "other": np.arange(3)}
    bf.write_db(arrays, "a.lmdb", classes=["c5", "c299"])
    Path("names.txt").write_text("\n".join(f"c{i}" for i in range(300)))
    out, err = score(folder, "a.lmdb", "--classes", "names.txt")
    assert [(row["label"], row["label_name"]) for row in table(out)] == [("299", "c299"), ("-1", ""), ("-1", "")]
    assert "no accuracy" in err
    out, _ = score(folder, "a.lmdb", "--classes", "names.txt", "--label", "other")
    assert [row["label_name"] for row in table(out)] == ["c0", "c1", "c2"]


def test_an_output_never_replaces_what_is_read(score, blobflow):
    folder, _ = linear()
    np.savez("part1.npz", x=vectors(3))
    Path("names.csv").write_text("\n".join("abcdef"))
    source = reading("part1.npz", fields="x")
    bf.save_net(source, "read.pbtxt")
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    for words in (
        ["run", folder, "--data", "part*.npz", "-o", "part1.npz"],
        ["run", folder, "--data", "read.pbtxt", "-o", "part1.npz"],
        ["run", folder, "--data", "part1.npz", "--classes", "names.csv", "-o", "names.csv"],
        ["run", "read.pbtxt", "-o", "part1.npz"],
        ["run", "read.pbtxt", "--profile", "--trace", "read.pbtxt"],
        ["inspect", "read.pbtxt", "--dot", "read.pbtxt"],
    ):
        status, _, err = blobflow(*words)
        assert status == 2 and "which is being read" in err
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


def test_a_csv_has_no_two_columns_of_one_name(score):
    folder, _ = linear()
    np.savez("d.npz", x=vectors(3), score=vectors(3))
    out, err = score(folder, "d.npz", "--keep", "score", "--top-k", 1, status=1)
    assert not out and 'two columns of the CSV would be named "score_1"' in err
