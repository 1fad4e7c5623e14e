"""Every example runs. Those of a page follow on from each other, in a folder with the files that they name."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from google.protobuf import text_format

import blobflow as bf
from blobflow.tools.bench.chart import chart
from blobflow.tools.bench.harness import Figure, against
from blobflow.tools.bench.loading.remote.local_s3 import environment
from support import data_sets, images
from support.command import ROOT, blobflow  # noqa: F401
from support.manual import PAGES, blocks, examples, own_registry  # noqa: F401
from support.servers import Server

# These take minutes or install packages. CI's own script runs the first two, and the others have tests of their own.
ELSEWHERE = ("./run ", "pip install ", "PYTHONPATH=tests python -m ", "python -m blobflow.tools.bench.chart ")
PADDLE = {"ch_PP-OCRv3_det": "db_detector", "sentiment": "lod_embedding_pool", "reading": "read_op"}


def classifier(folder):
    net, rng = bf.Net(), np.random.default_rng(0)
    filters = net.param("w", (7, 3, 1, 1), rng.standard_normal((7, 3, 1, 1), np.float32))
    pooled = net.AveragePool(net.Conv(net.input("data", (None, 3, None, None)), filters, kernel=1), global_pooling=1)
    scores = net.Softmax(net.Relu(pooled, name="pool10"), name="softmaxout")
    with bf.Workspace() as ws:
        ws.run(net.init)
        bf.extract_model(net, ws, inputs="data", outputs=scores).save(folder)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    for name in ("photos", "validation"):
        images.folder(folder / name, 9)
    for name in ("model", "squeezenet"):
        classifier(folder / name)
    for name, recorded in PADDLE.items():
        shutil.copytree(ROOT / "tests/data/paddle" / recorded, folder / name)
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("*.lmdb", "checkpoint"))
    shutil.copytree(ROOT / "tests/data/detection/shapes", folder / "shapes")
    shutil.copy(ROOT / "examples/cifar.pbtxt", folder)
    pixels, labels = np.zeros((16, 3, 32, 32), np.uint8), np.arange(16, dtype=np.int32) % 2
    bf.write_db({"field0": pixels, "field1": labels}, folder / "train.lmdb")
    np.save(folder / "images.npy", pixels.astype(np.float32))
    photo = {"image/encoded": images.encoded(images.picture(0))}
    records = [data_sets.example(label=i, tokens=[1] * i, weight=0.5, **photo) for i in range(4)]
    (folder / "train-0.tfrecord").write_bytes(b"".join(records))

    net = bf.Net("train", root=folder)
    image, label = net.read("train.lmdb", batch_size=8)
    scores = net.FC(net.Cast(image, to=np.float32), net.param("w", (2, 3072)), net.param("b", 2))
    net.output(net.SoftmaxWithLoss(scores, label, outputs=["p", "loss"]).loss)
    bf.save_net(bf.add_optimizer(net, "loss"), folder / "init.pbtxt")
    bf.save_net(net, folder / "train.pbtxt")
    plan = bf.PlanDef(network=[net.init], execution_step=[{"network": [net.init.name]}])
    (folder / "plan.pbtxt").write_text(text_format.MessageToString(plan))
    return folder


@pytest.fixture
def my_bucket(files, monkeypatch):
    pytest.importorskip("obstore")
    with Server() as server:
        server.files |= {f"my-bucket/train/{n}.tfrecord": (files / "train-0.tfrecord").read_bytes() for n in range(3)}
        for name, value in environment(server.server_port).items():
            monkeypatch.setenv(name, value)
        yield


def given():
    """What the pages call a user's own arrays."""
    image, label = np.zeros((2, 6), np.float32), np.zeros((2, 1), np.int64)
    return {
        "__name__": __name__,
        "bf": bf,
        "x": np.zeros((9, 4)),
        "y": np.arange(9),
        "train_indices": [0, 2, 3],
        "images": np.zeros((2, 3, 32, 32), np.float32),
        "pages": np.zeros((1, 3, 64, 64), np.float32),
        "ids": np.ones((8, 1), np.int64),
        "image": image,
        "label": label,
        "records": [(image, label)],
    }


def run_line(line, command, monkeypatch):
    program, *words = shlex.split(line, comments=True)
    if program == "cd":
        monkeypatch.chdir(*words)
    elif program == "python":
        monkeypatch.setattr(sys, "argv", words)
        runpy.run_path(words[0], run_name="__main__")
    else:
        assert program == "blobflow"
        target = words[-1] if ">" in words else None
        words = words[: -2 if target else None] + ["--help"] * (words[0] == "bench")  # only its options are tried
        status, out, errors = command(*words)
        assert status == 0, errors
        if target and words[0] != "bench":
            Path(target).write_text(out)


def run_net(code):
    net = bf.load_net(code.encode())
    fed = [var for var in net.var if var.dims]
    with bf.Workspace() as ws:
        for name, value in {"iter": np.array([2000]), "w": 1.0}.items():
            ws.feed(name, value)
        for var in fed:
            ws.feed(var.name, np.zeros(np.abs(var.dims), np.float32))
        ws.run(net)
        assert all(name in ws for op in net.op for name in op.output)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_a_pages_examples_run(page, files, tmp_path, blobflow, own_registry, monkeypatch, request):  # noqa: F811
    for package in ("torch", "torchvision", "timm"):
        if any(package in code for code in examples(page, "python")):
            pytest.importorskip(package)
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    if page == "docs/training.md":
        shutil.rmtree("train.lmdb")
        runpy.run_path("examples/digits/make_databases.py")
    if page == "docs/remote.md":
        request.getfixturevalue("my_bucket")
    names = given()
    for language, code in blocks(page):
        assert language in ("python", "sh", "protobuf", "toml", "text")  # test_user_operators.py tries the toml
        if language == "python":
            exec(compile(code, page, "exec"), names)
        elif language == "protobuf":
            if named := re.match(r"# (\w+\.pbtxt)\n", code):  # a file to save, which the page's later examples run
                Path(named[1]).write_text(code)
            else:
                run_net(code)
        elif language == "sh":
            for line in code.splitlines():
                if not line.startswith(ELSEWHERE):
                    run_line(line, blobflow, monkeypatch)


def test_the_error_on_the_nets_page_is_the_real_one(blobflow):  # noqa: F811
    (net,), (error,) = examples("docs/nets.md", "protobuf"), examples("docs/nets.md", "text")
    Path("mlp.pbtxt").write_text(net.replace("[10, 784]", "[784, 128]").replace("ints: 10", "ints: 128"))
    status, _, errors = blobflow("check", "mlp.pbtxt", "--device", "cpu")
    assert status == 1 and error in errors


def test_the_error_in_the_tutorial_is_the_real_one(blobflow):  # noqa: F811
    net, (error,) = examples("docs/tutorial.md", "protobuf")[0], examples("docs/tutorial.md", "text")
    exec(examples("docs/tutorial.md", "python")[0], {})
    Path("images.pbtxt").write_text(net.replace('input: "floats"', 'input: "flots"'))
    status, _, errors = blobflow("check", "images.pbtxt", "--device", "cpu")
    assert status == 1 and error in errors


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path


def test_the_readme_lists_every_page():
    assert {page for page in PAGES[1:] if f"]({page})" not in (ROOT / "README.md").read_text()} == set()


def test_the_readmes_chart_is_drawn_from_the_committed_figures():
    lines = (ROOT / "docs/streaming.jsonl").read_text().splitlines()
    assert chart([Figure(**json.loads(line)) for line in lines]) + "\n" == (ROOT / "docs/streaming.svg").read_text()


def test_the_chart_escapes_text_and_leaves_out_what_was_not_compared():
    ours, peer = Figure("<S>", "a & b", 300, "records/s"), Figure("<S>", "</text><script>", 100, "records/s")
    alone, skipped = Figure("T", "alone", 5, "records/s"), Figure("T", "absent", None)
    svg = ElementTree.fromstring(
        chart([peer, ours, against(ours, [peer], 2), skipped, alone, against(alone, [skipped], 2)])
    )
    texts = [element.text for element in svg.findall("{*}text")]
    assert texts[:-1] == ["<S>", "a & b", "300 records/s (3x)", "</text><script>", "100 records/s"]
    assert [bar.get("width") for bar in svg.findall("{*}rect")[1:]] == ["350", "117"]


def test_the_example_tells_start_up_from_the_steady_rate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for line in ("make_database.py . 300", "make_database.py . 5", "stream_cifar.py . 0"):
        run_line(f"python {shlex.quote(str(ROOT))}/examples/{line}", None, monkeypatch)
    wrote, batches, start_up, steady = capsys.readouterr().out.splitlines()
    assert wrote == "wrote 300 records to train.lmdb" and "x float32 (256, 3, 32, 32)" in batches
    assert start_up.startswith("start-up:") and steady.endswith("records/s, in epochs of 300 records (300 read)")
