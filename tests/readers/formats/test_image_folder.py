import os
import shutil
import warnings

import numpy as np
import pytest

import blobflow as bf
from blobflow.readers.formats.images import listings
from blobflow.readers.formats.images.image_folder import open_image_folder
from blobflow.readers.io import index_cache
from blobflow.readers.io.byte_source import LocalFile
from support.data_sets import STREAMS, rows, saved
from support.databases import reading


def folder(root, *names):
    """Each file holds its own name."""
    for name in names:
        saved(root / name, os.fsencode(name))
    return root


def sources(stream):
    return [os.fsdecode(source) for source in rows(stream, "_source")]


def labelled(root):
    stream = bf.stream(root, fields=["label", "_source"])
    return list(zip(sources(stream), rows(stream, "label"), strict=True))


def test_the_order_and_labels_are_dalis_and_deeper_images_follow(device):
    want, root = np.load(STREAMS / "images" / "expected.npz"), STREAMS / "images" / "root"
    names = [*want["source_info"].tolist(), "cat2/deeper/nested.jpg"]
    with pytest.warns(bf.NetWarning) as caught:
        stream = bf.stream(root, device, fields=["image", "label", "_source"], batch_size=5)
        batches = list(stream) + list(stream)
    assert [str(warning.message).split()[-1] for warning in caught] == ["cat2/notes.txt", "top_level.jpg"]
    assert stream.classes == ["Bee", "ant", "cat10", "cat2"] and sources(batches) == names * 2
    assert rows(batches, "label") == [*want["label"].ravel().tolist(), 3] * 2
    assert rows(batches, "image") == [(root / name).read_bytes() for name in names] * 2


def test_any_depth_is_read_in_torchvisions_order(tmp_path):
    """Folders are sorted by their whole paths, in which a space and a hyphen come before the slash."""
    names = ["a/z.jpg", "a/b/1.jpg", "a/b c/0.jpg", "a/b-/0.jpg", "a/b/a/0.jpg", "a/b0/0.jpg"]
    others = ["a b/x/y/z/写.png", "a b/x/y/z/\udcc4.png"]
    root = folder(tmp_path / "root", *names, *others)
    (root / "a" / "linked").symlink_to(folder(tmp_path / "elsewhere", "0.jpg"))
    assert labelled(root) == [(name, 0) for name in [*names, "a/linked/0.jpg"]] + [(name, 1) for name in others]


def test_links_repeat_no_image_of_a_class_and_a_loop_is_no_class(tmp_path):
    root = folder(tmp_path / "root", "cat/v1/a.jpg", "dog/b.jpg")
    folder(tmp_path, "outside.jpg")
    links = {"cat/latest": "v1", "cat/v1/back": "..", "cat/up": "..", "dog/out": "../..", "dog/self": ".", "again": "."}
    for name, target in links.items():
        (root / name).symlink_to(target)
    assert labelled(root) == [("cat/v1/a.jpg", 0), ("dog/b.jpg", 1)]


def test_a_ladder_of_links_is_walked_once(tmp_path):
    for step in range(30):
        (tmp_path / f"{step}").mkdir()
        for name in "ab":
            (tmp_path / f"{step}" / name).symlink_to(f"../{step + 1}")
    folder(tmp_path, "30/x.jpg", "root/cat/y.jpg")
    (tmp_path / "root/cat/in").symlink_to("../../0")
    assert len(labelled(tmp_path / "root")) == 2


@pytest.mark.parametrize(
    "system",
    ["@eaDir", "__pycache__", "__MACOSX", ".ipynb_checkpoints", "lost+found", "$RECYCLE.BIN", "$Recycle.Bin"]
    + ["System Volume Information", "#recycle"],
)
def test_a_system_folder_is_no_class_and_holds_no_records(tmp_path, system):
    folder(tmp_path, "cat/a.jpg", "zebra/b.jpg", f"{system}/c.jpg", f"cat/{system}/a.jpg/thumbnail.jpg")
    with warnings.catch_warnings(action="error"):
        assert labelled(tmp_path) == [("cat/a.jpg", 0), ("zebra/b.jpg", 1)]
        for pattern in ("**/*.jpg", "*/*.jpg", "**"):
            assert sources(bf.stream(pattern, root=tmp_path, fields=["_source"])) == ["cat/a.jpg", "zebra/b.jpg"]
        assert len(rows(bf.stream(tmp_path / system / "*.jpg"), "image")) == 1


@pytest.mark.parametrize("name, target", [("bird", "unmounted"), ("001.Albatross", "gone"), ("loop", "loop")])
def test_a_dead_link_that_may_be_a_class_is_an_error(tmp_path, name, target):
    (folder(tmp_path, "cat/a.jpg") / "labels.csv").symlink_to("gone")
    assert bf.stream(tmp_path).classes == ["cat"]
    (tmp_path / name).symlink_to(target)
    with pytest.raises(bf.DataError, match=f"{name} may be a class, but is a link to {target}"):
        bf.stream(tmp_path)


def test_files_that_are_passed_over_in_a_class_are_counted(tmp_path):
    folder(tmp_path, "README.md", "a/0.jpg", "a/0.xml", "a/deep/1.XML", "b/1.jpg_large", "b/2", "b/.3.jpg")
    (tmp_path / "b" / "more").symlink_to("unmounted")
    with pytest.warns(bf.NetWarning, match="left out 6 files .*: 2 like a/0.xml, 2 like b/2, 1 like") as caught:
        assert labelled(tmp_path) == [("a/0.jpg", 0)]
    assert len(caught) == 1


@pytest.mark.parametrize(
    "names",
    [
        ["train/cat/a.jpg", "val/cat/b.jpg"],
        ["train/cat/a.jpg"],
        ["train/cat/a.jpg", "test/b.jpg", "annotations/a.xml"],
        ["Train2017/cat/a.jpg", "Val2017/cat/b.jpg"],
    ],
    ids=str,
)
def test_a_folder_of_splits_is_refused(tmp_path, names):
    folder(tmp_path / "x", *names)
    with pytest.raises(bf.DataError, match=f"holds splits(?s:.*)such as x/{names[0].partition('/')[0]}"):
        bf.stream("x", root=tmp_path)


@pytest.mark.parametrize(
    "names",
    [["car/x/a.jpg", "train/x/b.jpg"], ["bullet_train/x/a.jpg", "test_tube/x/b.jpg"], ["test/a.jpg", "train/b.jpg"]],
)
def test_a_class_may_be_named_like_a_split(tmp_path, names):
    assert labelled(folder(tmp_path, *names)) == [(names[0], 0), (names[1], 1)]


def test_a_cached_listing_follows_changes_at_any_depth_and_behind_links(tmp_path, monkeypatch):
    monkeypatch.setattr(index_cache, "_TICK_NS", 0)
    monkeypatch.setattr(listings, "_FEW", 1)
    root = folder(tmp_path / "root", "a/x/y/0.jpg", "b/1.jpg")
    (root / "b" / "more").symlink_to(tmp_path / "mount")
    for _ in range(2):
        with pytest.warns(bf.NetWarning, match="1 like b/more"):
            assert labelled(root) == [("a/x/y/0.jpg", 0), ("b/1.jpg", 1)]
    folder(tmp_path, "mount/2.jpg")
    assert labelled(root)[2:] == [("b/more/2.jpg", 1)]
    folder(root, "a/x/y/z/3.jpg")
    assert labelled(root)[1] == ("a/x/y/z/3.jpg", 0)
    shutil.rmtree(root / "a/x/y")
    assert labelled(root) == [("b/1.jpg", 1), ("b/more/2.jpg", 1)]


def test_the_fingerprint_of_a_folder_is_the_one_in_saved_states(tmp_path):
    folder(tmp_path, "a/1.jpg", "a/é.png", "b/2.jpg", "lost+found/x")
    assert open_image_folder(LocalFile(tmp_path, "")).fingerprint() == "d5f122f2aec0c9ae57d5055333d7accf"


def test_hidden_files_and_notes_beside_the_classes_are_passed_over_in_silence(tmp_path):
    images = ["b/X.PNG", "b/\udcff.jpg", "c/é.jpeg"]
    folder(tmp_path, *images, "LICENSE", "labels.csv", "a/Thumbs.db", "b/._X.PNG", "b/.DS_Store", "c/d.jpg/.keep")
    (tmp_path / "d").symlink_to("c")
    with warnings.catch_warnings(action="error"):
        stream = bf.stream(tmp_path)
    assert stream.classes == ["a", "b", "c", "d"] and rows(stream, "label") == [1, 1, 2, 3]
    assert rows(stream, "image") == [os.fsencode(name) for name in [*images, images[-1]]]
    assert rows(bf.stream(reading(tmp_path, fields="x y")), "y") == [1, 1, 2, 3]


@pytest.mark.parametrize("source", [".", "*.jpg", "*"])
def test_pictures_with_no_classes_have_no_label(tmp_path, source):
    stream = bf.stream(source, root=folder(tmp_path, "b.jpg", "a.jpg", "about.txt", "docs/.keep"))
    assert stream.classes == [] and [{k: v.tolist() for k, v in b.items()} for b in stream] == [
        {"image": [b"a.jpg", b"b.jpg"]}
    ]
    with pytest.raises(bf.DataError, match='no field "label"'):
        bf.stream(source, root=tmp_path, fields=["label"])


@pytest.mark.parametrize(
    "names, source, cause",
    [
        ([], ".", "folder with no images(?s:.*)it is empty"),
        (["x/0.tar"], "x", r"give a glob, such as x/\*.tar"),
        (["x/cat/a.wav"], "x", "no images or shards: its cat/a.wav looks like WAV audio"),
        (["cat/a.jpg", "dog/a.jpg"], "*", "matches several folders"),
    ],
)
def test_a_folder_that_is_no_data_set_is_explained(tmp_path, names, source, cause):
    with pytest.raises(bf.DataError, match=cause):
        bf.stream(source, root=folder(tmp_path, *names))


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.symlink_to("gone"), "No such file"),
        (os.mkfifo, "not a regular file"),
        (lambda path: (path.touch(), os.truncate(path, 1 << 31)), "the limit for an image"),
    ],
    ids=["empty", "broken link", "pipe", "huge"],
)
def test_a_file_that_cannot_be_read_is_named_and_loses_nothing_else(tmp_path, make, cause):
    make(folder(tmp_path, "cat/b.jpg", "dog/c.jpg") / "cat" / "a.jpg")
    with pytest.raises(bf.DataError, match=f"cat/a.jpg: .*{cause}"):
        list(bf.stream(tmp_path))
    stream = bf.stream(tmp_path, on_error="skip")
    assert rows(stream, "image") == [b"cat/b.jpg", b"dog/c.jpg"] and stream.skipped == ["cat/a.jpg"]
    assert stream.state_dict()["ended"]
    assert rows(bf.stream(tmp_path, fields=["label"]), "label") == [0, 0, 1]


def test_a_state_fits_a_copy_of_the_folder_and_no_other(tmp_path):
    state = bf.stream(folder(tmp_path / "one", "a/1.jpg", "b/2.jpg")).state_dict()
    bf.stream(folder(tmp_path / "copy", "a/1.jpg", "b/2.jpg")).load_state_dict(state)
    with pytest.raises(bf.DataError, match="another data set"):
        bf.stream(folder(tmp_path / "other", "a/1.jpg", "a/2.jpg")).load_state_dict(state)


@pytest.mark.parametrize("inner", ["", "cat/"])
@pytest.mark.parametrize("globbed", [False, True])
def test_gifs_are_read_and_undecodable_photos_are_counted(tmp_path, inner, globbed):
    folder(tmp_path, *(inner + name for name in ("a.GIF", "b.HEIC", "c.dng", "._d.heic")))
    with pytest.warns(bf.NetWarning, match=r"left out 2 files .*: 1 like \S*b\.HEIC"):
        stream = bf.stream(tmp_path / inner / "*" if globbed else tmp_path)
    assert rows(stream, "image") == [f"{inner}a.GIF".encode()]
