"""A net writes only below its root, and a model reads only in its folder, whichever way it is run."""

import glob
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime.system.sandbox import PathSandbox
from support.command import blobflow  # noqa: F401
from support.nets import net, op

X = op("ConstantFill", "", "x", shape=[1], value=1, dtype=bf.TensorProto.INT64)


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The current folder, beside a folder "out" that holds databases and that several links lead to."""
    root, out = tmp_path / "root", tmp_path / "out"
    (root / "sub").mkdir(parents=True)
    out.mkdir()
    monkeypatch.chdir(root)
    with bf.Workspace(root=out) as ws:
        ws.run(net(X, *(op("Save", "x", db=kind, db_type=kind) for kind in ("minidb", "lmdb"))))
    (out / "a.png").write_bytes(b"private")
    (root / "link").symlink_to("../out")
    (root / "dangling").symlink_to("../out/new")
    (root / "dangling.log").symlink_to("../out/new")
    (root / "file").symlink_to(out / "minidb")
    (root / "loop").symlink_to("loop")
    # Written out, this link's path is longer than the system takes, and `realpath` stops following it.
    short = ""
    for letter in "abcdefghijklmnop":
        os.mkdir(short + "d" * 247)
        os.symlink("d" * 247, short + letter)
        short += letter + "/"
    os.symlink("../" * 16, short + "l" * 254)
    os.symlink(short + "l" * 254 + "/../out", "long")
    before = outside(root)
    yield root
    assert outside(root) == before


def outside(root):
    beside = [path for path in root.parent.iterdir() if path != root]
    return {path: path.is_file() and path.read_bytes() for top in beside for path in (top, *top.rglob("*"))}


ESCAPES = ["../out/new", "sub/../../new", "{out}/new", "link/new", "link/../new", "dangling", "loop/../link/new"]
ESCAPES += ["missing/../link/new", "long/new", "../rootless"]
REFUSED = "outside its|cannot follow"


def writers(name):
    return [
        [op("Save", "x", db=name, db_type="minidb", absolute_path=1)],
        [op("Save", "x", db=name, db_type="lmdb", absolute_path=1)],
        [op("Checkpoint", "x", db=name, db_type="leveldb", absolute_path=1)],
        [op("Copy", "x", name), op("Print", name, to_file=1)],
    ]


def in_branch(*ops):
    return [op("EQ", "x x", "true"), op("If", "true", then_net=net(), else_net=net(*ops))]


@pytest.mark.parametrize("name", ESCAPES)
def test_writes_outside_the_root_are_refused_before_anything_runs(root, name):
    for ops in writers(name.format(out=root.parent / "out")):
        plan = bf.PlanDef(network=[net(X, *ops)], execution_step=[{"network": ["test"]}])
        for runnable in (net(X, *ops), net(X, *in_branch(*ops)), plan):
            with bf.Workspace(root=root) as ws:
                with pytest.raises(bf.Error, match=REFUSED):
                    ws.run(runnable)
                assert "x" not in ws


@pytest.mark.parametrize("name", ["../out/new", "{out}/new", "link/new"])
def test_every_interface_refuses_them(root, name, blobflow):  # noqa: F811
    os.chdir(root)
    name = name.format(out=root.parent / "out")
    np.save("data.npy", np.arange(4))
    saving = {"db": name, "db_type": "minidb", "absolute_path": 1}
    built = bf.Net()
    built.output(x := built.read("data.npy"))
    built.Save(x, **saving)
    assert x in bf.infer(built)  # only a run knows what the user allows
    for attempt in (
        lambda: bf.Workspace().run(built),
        lambda: list(bf.stream(built)),
        lambda: bf.ops.Save(**saving)(np.ones(2)),
    ):
        with pytest.raises(bf.Error, match="outside its root"):
            attempt()
    for command in ("check", "run"):
        code, _, said = blobflow(command, built.to_proto(), "--device", "cpu")
        assert code == 1 and "outside its root" in said
    assert blobflow("check", built.to_proto(), "--device", "cpu", "--allow-write", "../out")[0] == 0


def test_a_link_that_appears_later_is_refused(root):
    saving = net(X, op("Save", "x", db="sub/db", db_type="minidb"))
    with bf.Workspace(root=root) as ws:
        ws.run(saving)
        os.unlink("sub/db")
        os.symlink("../../out/new", "sub/db")
        with pytest.raises(bf.Error, match="outside its root"):
            ws.run(saving)


def test_no_folder_or_draft_is_made_outside_on_the_way_back_in(root):
    with bf.Workspace(root=root) as ws:
        ws.run(net(X, op("Copy", "x", "../made/../root/x"), op("Print", "../made/../root/x", to_file=1)))
        assert (root / "x.log").exists()
        with pytest.raises(bf.Error, match="its root itself"):
            ws.run(net(X, op("Save", "x", db="sub/..", db_type="lmdb")))


def load_with(folder, ops, in_init):
    bf.save_net(net(X, *ops * in_init), folder / "init_net.pb")
    bf.save_net(net(*ops * (not in_init), op("Relu", "data", "y"), outputs="y"), folder / "predict_net.pb")
    return bf.load(folder)


@pytest.mark.parametrize("in_init", [False, True])
@pytest.mark.parametrize(
    "name",
    ["../out/minidb", "{out}/minidb", "link/minidb", "file", "long/minidb", "../out/../root/sub", "fil*", "li*/*db"]
    + ["**/minidb", "su*/../../out/minidb", "records", "pictures", "classes", "pictures/*.png", "indirect"],
)
def test_a_model_that_reads_outside_its_folder_does_not_load(root, name, in_init):
    for link, target in {"records/data.mdb": "lmdb/data.mdb", "pictures/a.png": "a.png", "classes/cat": "."}.items():
        Path(link).parent.mkdir()
        os.symlink(root.parent / "out" / target, link)
    os.mkdir("indirect")
    os.symlink("../pictures", "indirect/cat")
    name = name.format(out=root.parent / "out")
    for reader in (op("CreateDB", "", "db", db=name), op("Load", "", "w", db=name, absolute_path=1)):
        for ops in ([reader], in_branch(reader))[: 2 - in_init]:
            with pytest.raises(bf.Error, match=REFUSED):
                load_with(root, ops, in_init)


@pytest.mark.parametrize("ops", writers("inside"), ids=["minidb", "lmdb", "checkpoint", "print"])
def test_a_model_that_writes_does_not_load(root, ops):
    for placed, in_init in ((ops, True), (ops, False), (in_branch(*ops), False)):
        with pytest.raises(bf.Error, match="may not write"):
            load_with(root, placed, in_init)
    assert not list(root.glob("inside*"))


def test_a_saved_database_handle_is_held_to_the_models_folder(root):
    with bf.Workspace(root=root) as ws:
        ws.run(net(op("CreateDB", "", "db", db="../out/minidb"), op("Save", "db", db="handle", db_type="minidb")))
    with pytest.raises(bf.Error, match="outside its folder"):
        load_with(root, [op("Load", "", "db", db="handle")], True)


def test_links_within_a_models_folder_work(root):
    with bf.Workspace(root=root) as ws:
        ws.run(net(X, op("Save", "x", db="sub/weights", db_type="lmdb", blob_name_overrides=["w"])))
    os.symlink("sub", "latest")
    model = load_with(root, [op("Load", "", "w", db="latest/../latest/weights")], True)
    assert pickle.loads(pickle.dumps(model)).params["w"].tolist() == [1]


def test_a_models_own_files_may_be_links_but_are_never_quoted(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    load_with(blobs, [], True)
    for name in ("init_net.pb", "predict_net.pb"):
        (snapshot / name).symlink_to(blobs / name)
    assert list(bf.load(snapshot).outputs) == ["y"]
    for name in ("init_net.pb", "predict_net.pb"):
        (blobs / name).write_text("password hunter2\n")
        with pytest.raises(bf.Error, match="is a link to") as refusal:
            bf.load(snapshot)
        assert "password" not in str(refusal.value) and refusal.value.__context__ is None


@pytest.mark.parametrize("pattern", ["**/*.npy", "**/**/*.npy", "**/v*/**", "*/" * 30 + "../*/*.npy"])
def test_a_glob_gives_each_record_once_whatever_links_it_meets(tmp_path, pattern):
    for folder in ("data/v1", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    np.save(tmp_path / "data/v1/a.npy", np.arange(3))
    np.save(tmp_path / "elsewhere/b.npy", np.arange(3, 5))
    for name, target in {"again": ".", "once_more": ".", "latest": "v1", "v2": "../elsewhere"}.items():
        (tmp_path / "data" / name).symlink_to(target)
    found = PathSandbox(tmp_path / "data").matches(pattern)
    assert sorted(Path(name).name for name in found) == ["a.npy", "b.npy"]
    if "**" in pattern:
        assert found == ["v1/a.npy", "v2/b.npy"]
        ((values,),) = (batch.values() for batch in bf.stream(f"{tmp_path}/data/{pattern}"))
        assert values.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "pattern", ["*", "**", "*/*", "a/**", "**/x", "*/", "a/*/../x", "[ab]/.*", "a/[[]*/?", "**/b/*"]
)
def test_without_links_a_glob_is_pythons(tmp_path, pattern):
    for file in ("x", "a/x", "a/.x", "a/b/x", "a/[c]/x", ".hidden/x", "b/y"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    files = {os.path.normpath(name) for name in glob.glob(pattern, root_dir=tmp_path, recursive=True)} - {"a"}
    assert {os.path.normpath(name) for name in PathSandbox(tmp_path).matches(pattern)} - {"a"} == files
