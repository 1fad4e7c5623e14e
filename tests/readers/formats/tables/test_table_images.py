"""Images in a table, at the paths that it holds, and with COCO's annotations."""

import json

import numpy as np
import pytest

import blobflow as bf
from support import command
from support.data_sets import rows, saved
from support.images import encoded, picture
from support.servers import Server
from support.tables import pa, parquet, records

blobflow = command.blobflow
PIXELS = [picture(i, 8 + i, 12) for i in range(3)]
FILES = [encoded(pixels, "PNG") for pixels in PIXELS]
EXPECTED = [pixels.tolist() for pixels in PIXELS]


@pytest.fixture
def folder(tmp_path):
    for i, file in enumerate(FILES):
        saved(tmp_path / "set" / "images" / f"{i}.png", file)
    return tmp_path / "set"


def test_a_column_of_bytes_or_of_bytes_and_paths(folder):
    mixed = [{"bytes": FILES[0], "path": "gone.png"}, {"path": "images/1.png"}, {"bytes": FILES[2]}]
    for column in (FILES, mixed):
        path = parquet(folder / "a.parquet", {"photo": column, "label": [0, 1, 2]})
        assert rows(bf.stream(path, image="decode"), "photo") == EXPECTED
        path.unlink()


def test_paths_start_at_the_tables_folder(folder):
    text = f"file,name\nimages/0.png,a\nimages\\1.png,b\n{folder}/images/2.png,c\n"
    path = saved(folder / "a.csv", text.encode())
    found = records(bf.stream(path, image="decode", image_field="file"))
    assert found == [{"file": pixels, "name": name} for pixels, name in zip(EXPECTED, "abc", strict=True)]
    assert rows(bf.stream(path), "file")[0] == "images/0.png"
    assert rows(bf.stream(path, fields=["file.bytes"]), "file.bytes") == FILES
    (batch,) = bf.stream(path, fields=["file"], image="train", size=4)
    assert batch["file"].shape == (3, 3, 4, 4)


def test_each_shard_and_each_source_of_a_mix_has_its_own_folder(tmp_path):
    for i, name in enumerate("ab"):
        saved(tmp_path / name / "x.png", FILES[i])
        saved(tmp_path / name / "list.csv", b"image\nx.png\n")
    for source in ("*/list.csv", bf.mix(["a/list.csv", "b/list.csv"])):
        assert rows(bf.stream(source, root=tmp_path, image="decode"), "image") == EXPECTED[:2]


def test_the_paths_of_a_table_in_memory_start_at_the_root_and_may_name_masks(folder):
    saved(folder / "mask.png", encoded(np.full((8, 12), 5, np.uint8), "PNG"))
    table = pa.table({"image": ["images/0.png"], "mask": ["mask.png"]})
    (batch,) = bf.stream(table, root=folder, image="eval", size=4, mask_field="mask")
    assert batch["image"].shape == (1, 3, 4, 4) and np.unique(batch["mask"]).tolist() == [5]


def test_a_missing_file_is_a_bad_record(folder):
    path = saved(folder / "a.csv", b"image,label\nimages/0.png,0\nimages/9.png,1\n")
    with pytest.raises(bf.DataError, match="a.csv at row 1: .*images/9.png"):
        list(bf.stream(path, image="decode"))
    assert rows(bf.stream(path, image="decode", on_error="skip"), "label") == [0]


def test_a_tables_paths_are_held_to_what_its_net_may_read(folder):
    saved(folder.parent / "private.png", FILES[0])
    with Server() as server:
        saved(folder / "a.csv", f"image\nimages/1.png\n../private.png\n{server.url}/a.png\n".encode())
        for sealed, expected in [(False, [FILES[1], FILES[0]]), (True, FILES[1:2])]:
            with bf.Workspace(root=folder, sealed=sealed) as ws:
                stream = bf.stream("a.csv", workspace=ws, fields=["image.bytes"], on_error="skip")
                assert rows(stream, "image.bytes") == expected
        assert not server.requests


def test_a_model_is_scored_on_a_table_of_paths(folder, blobflow):
    net = bf.Net()
    means = net.AveragePool(net.input("data", (None, 3, 4, 4)), global_pooling=1)
    with bf.Workspace() as ws:
        bf.extract_model(net, ws, inputs="data", outputs=means).save("model")
    saved(folder / "a.csv", b"file,label\nimages/0.png,0\nimages/1.png,1\nimages/2.png,1\n")
    for data, output in [(folder / "a.csv", "table.npz"), (folder / "images", "folder.npz")]:
        status, _, errors = blobflow("run", "model", "--data", data, "--image", "eval", "-o", output)
        assert status == 0, errors
    assert np.array_equal(np.load("table.npz")[str(means)], np.load("folder.npz")[str(means)])


def test_hugging_faces_images_are_decoded_by_blobflow(folder):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"image": [str(folder / f"images/{i}.png") for i in range(3)]})
    data = data.cast_column("image", datasets.Image())
    stream = bf.stream(data, image="decode")
    assert rows(stream, "image") == EXPECTED and "DecodeImage" in [op.type for op in stream.net.op]
    assert rows(bf.stream(data), "image") == EXPECTED


def coco(**changed):
    images = [{"id": 10 * i, "file_name": f"{i}.png", "width": 12, "height": 8 + i} for i in range(3)]
    annotations = [
        {"image_id": 20, "category_id": 3, "bbox": [1, 2, 3, 4]},
        {"image_id": 0, "category_id": 1, "bbox": [0, 0, 6, 4.5], "iscrowd": 1},
        {"image_id": 20, "category_id": 1, "bbox": [2, 2, 1, 1]},
    ]
    categories = [{"id": 3, "name": "dog"}, {"id": 1, "name": "cat"}]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories} | changed).encode()


def test_coco_gives_images_boxes_and_labels(folder):
    path = saved(folder / "annotations" / "instances.json", coco())
    stream = bf.stream(path)
    assert records(stream) == [
        {"image": FILES[0], "boxes": [[0, 0, 6, 4.5]], "labels": [1]},
        {"image": FILES[1], "boxes": [], "labels": []},
        {"image": FILES[2], "boxes": [[1, 2, 4, 6], [2, 2, 3, 3]], "labels": [3, 1]},
    ]
    assert stream.classes == ["", "cat", "", "dog"]
    assert rows(bf.stream(path, fields=["iscrowd"]), "iscrowd") == [[1], [], [0, 0]]
    (batch,) = bf.stream(path, image="eval", size=16, resize=16, box_field="boxes", indices=[0])
    assert batch["boxes"][0].tolist() == [[0, 0, 8, 9]]


def test_coco_with_a_long_preamble_is_recognised(folder):
    document = {"info": {"description": "long " * 2000}} | json.loads(coco())
    assert len(records(bf.stream(saved(folder / "a.json", json.dumps(document).encode())))) == 3


@pytest.mark.parametrize(
    "annotation, cause",
    [({"image_id": 7, "category_id": 1, "bbox": [0] * 4}, "image 7"), ({"image_id": 0, "category_id": 1}, "bbox")],
)
def test_a_bad_annotation_is_named(folder, annotation, cause):
    with pytest.raises(bf.DataError, match=f"a.json.*{cause}"):
        bf.stream(saved(folder / "a.json", coco(annotations=[annotation])))
