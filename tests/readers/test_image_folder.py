import os
import warnings

import numpy as np
import pytest

import blobflow as bf
from support.data_sets import STREAMS, rows, saved
from support.databases import reading


def folder(root, *names):
    """Each file holds its own name."""
    for name in names:
        saved(root / name, os.fsencode(name))
    return root


def test_the_order_and_labels_are_dalis(device):
    want, root = np.load(STREAMS / "images" / "expected.npz"), STREAMS / "images" / "root"
    with pytest.warns(bf.NetWarning, match="left out 2 images") as caught:
        stream = bf.stream(root, device, fields=["image", "label", "_source"], batch_size=5)
        batches = list(stream) + list(stream)
    assert len(caught) == 1 and stream.classes == ["Bee", "ant", "cat10", "cat2"]
    assert [source.decode() for source in rows(batches, "_source")] == want["source_info"].tolist() * 2
    assert rows(batches, "label") == want["label"].ravel().tolist() * 2
    assert rows(batches, "image") == [(root / name).read_bytes() for name in want["source_info"]] * 2


def test_what_is_no_image_or_class_is_passed_over_in_silence(tmp_path):
    images = ["b/X.PNG", "b/\udcff.jpg", "c/é.jpeg"]
    folder(tmp_path, *images, "a/notes.txt", "b/._X.PNG", "b/.DS_Store", ".git/a.png", "__MACOSX/b/a.jpg", "c/d.jpg/e")
    (tmp_path / "d").symlink_to("c")
    with warnings.catch_warnings(action="error"):
        stream = bf.stream(tmp_path)
    assert stream.classes == ["a", "b", "c", "d"] and rows(stream, "label") == [1, 1, 2, 3]
    assert rows(stream, "image") == [os.fsencode(name) for name in [*images, images[-1]]]
    assert rows(bf.stream(reading(tmp_path, fields="x y")), "y") == [1, 1, 2, 3]


@pytest.mark.parametrize("source", [".", "*.jpg", "*"])
def test_pictures_with_no_classes_have_no_label(tmp_path, source):
    stream = bf.stream(source, root=folder(tmp_path, "b.jpg", "a.jpg", "about.txt", "docs/notes.txt"))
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
        (["x/train/cat/a.jpg"], "x", "only in deeper folders(?s:.*)such as x/train"),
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
    folder(tmp_path, *(inner + name for name in ("a.GIF", "b.HEIC", "c.dng", "._d.heic", "e.txt")))
    with pytest.warns(bf.NetWarning, match=r"left out 2 pictures of a format .* such as \S*b\.HEIC"):
        stream = bf.stream(tmp_path / inner / "*" if globbed else tmp_path)
    assert rows(stream, "image") == [f"{inner}a.GIF".encode()]
