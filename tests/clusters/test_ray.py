"""Ray Data on a local instance gives what one process gives."""

import importlib.util
import os
import runpy
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import blobflow as bf
from blobflow.readers.formats.caffe2.tensor_protos import encode
from blobflow.tools.bench.loading.clusters.local_ray import local_ray
from support.data_sets import STREAMS, example, framed, saved
from support.databases import declare, reading, write
from support.images import encoded, picture
from support.nets import net, op

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")]

ROOT = Path(__file__).parents[2]
PADDLE = ROOT / "tests" / "data" / "paddle"
PHOTOS = STREAMS / "images" / "root"


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))  # for the workers
        usual = signal.getsignal(signal.SIGTERM)
        with local_ray(cpus=2) as ray:
            yield ray
        signal.signal(signal.SIGTERM, usual)  # Ray's own handler would keep later tests' forks from being terminated


@pytest.fixture
def Datasource(ray):
    from blobflow.ray import Datasource

    return Datasource


def plain(value):
    """With the dtype of every array of numbers."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return value.dtype.name, value.shape, value.tobytes()
    return value if isinstance(value, bytes | str) else [plain(item) for item in value]


def rows(batches):
    return [{name: plain(batch[name][i]) for name in batch} for batch in batches for i in range(len(batch["_index"]))]


def in_order(ray, source, *, blocks=3):
    dataset = ray.data.read_datasource(source, override_num_blocks=blocks)
    dataset.context.execution_options.preserve_order = True
    return dataset


def ragged_net(folder):
    records = [encode(np.arange(i % 4 * 2.0).reshape(-1, 2), np.full((i % 3, 2), i, np.int32)) for i in range(20)]
    var = declare('name: "x" dtype: DOUBLE dims: [-1, 2]', 'name: "y" dtype: INT32 dims: [2] lod_level: 1')
    made = reading(write(folder / "a.lmdb", records), op("Negative", "x", "x"), fields="x y", var=var, batch_size=3)
    bf.save_net(made, folder / "net.pbtxt")
    return folder / "net.pbtxt"


def npz(folder):
    np.savez(folder / "a.npz", x=np.arange(600, dtype=np.float16).reshape(200, 3), mask=np.arange(200) % 3 == 0)
    return folder / "a.npz"


SOURCES = {
    "tfrecord": (
        lambda _: STREAMS / "tfrecord" / "examples.tfrecord.gz",
        {"fields": ["label", "box", "raw", "tags", "tokens", {"name": "weight", "default": 1.0}]},
    ),
    "tar": (
        lambda _: STREAMS / "webdataset" / "shard-000.tar",
        {"fields": ["cls", {"name": "txt", "default": ""}, "jpg"]},
    ),
    "augmented": (lambda _: PHOTOS, {"fields": ["image", "label"], "image": "train", "size": 16, "shuffle": True}),
    "decoded": (lambda _: PHOTOS, {"fields": ["image"], "image": "decode"}),
    "net": (ragged_net, {"fields": ["x", "y"]}),
    "npz": (npz, {"fields": ["x", "mask"], "indices": range(199, 0, -1)}),
    "object": (
        lambda _: [{"text": "é" * i, "words": ["a", "b"], "n": i} for i in range(9)],
        {"fields": ["text", "words", "n"], "map": lambda sample, rng: sample | {"n": rng.random()}},
    ),
}


@pytest.mark.filterwarnings("ignore::blobflow.NetWarning")
@pytest.mark.parametrize(("make", "keywords"), SOURCES.values(), ids=SOURCES)
def test_every_source_gives_the_rows_of_its_stream(ray, Datasource, tmp_path, make, keywords):
    source, keywords = make(tmp_path), keywords | {"fields": [*keywords["fields"], "_source", "_index"]}
    expected = rows(bf.stream(source, **keywords))
    dataset = in_order(ray, Datasource(source, **keywords))
    assert rows(dataset.iter_batches(batch_size=5)) == expected
    assert dataset.count() == len(expected) > 0


def test_relative_paths_start_at_the_drivers_folder(ray, Datasource, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "a.minidb", 5).parent)
    dataset = in_order(ray, Datasource("a.minidb", fields=["_source", "field1"]))
    assert dataset.take_all()[4] == {"_source": b"a.minidb at key 00000004", "field1": 4}


def test_no_records_make_an_empty_data_set(ray, Datasource):
    assert ray.data.read_datasource(Datasource({"x": np.empty((0, 2))})).take_all() == []


def test_skipping_is_listed_and_limited_over_all_tasks(ray, Datasource, tmp_path):
    def damaged(bad):
        records = (framed(b"\xff") if i in bad else example(i=i) for i in range(300))
        return saved(tmp_path / f"{len(bad)}.tfrecord", b"".join(records))

    source = Datasource(path := damaged(range(100, 110)), on_error="skip")
    assert [row["i"] for row in in_order(ray, source).take_all()] == [*range(100), *range(110, 300)]
    assert source.skipped == [f"{path} at record {i}" for i in range(100, 110)] and source.skipped[0].reason
    with pytest.raises(bf.DataError, match="too many bad records to skip: 11 of 300"):
        in_order(ray, Datasource(damaged(range(20, 300, 26)), on_error="skip")).take_all()
    with pytest.raises(bf.DataError, match="10.tfrecord at record 100"):
        in_order(ray, Datasource(path)).take_all()


def test_a_worker_refuses_other_data_than_the_drivers(ray, Datasource, tmp_path):
    source = Datasource(write(tmp_path / "a.minidb", 5))
    write(tmp_path / "a.minidb", 6)
    with pytest.raises(bf.DataError, match="finds other data than the driver did"):
        in_order(ray, source).take_all()


def test_what_cannot_be_split_into_rows_is_refused_at_once(Datasource, tmp_path):
    path = write(tmp_path / "a.minidb", 5)
    with pytest.raises(bf.NetError, match="takes no num_shards="):
        Datasource(path, num_shards=2)
    with pytest.raises(bf.ShapeError, match='a row for each record .* "x" has 5, "size" has 4'):
        Datasource(reading(path, op("Shape", "x", "size"), outputs="x size"))


def test_scoring_gives_the_same_when_a_reader_and_a_model_are_killed(ray, Datasource, tmp_path):
    data, driver = {"image": np.random.default_rng(0).random((96, 1, 28, 28), np.float32)}, os.getpid()

    def die_once(name):
        if os.getpid() != driver and not (tmp_path / name).exists():
            (tmp_path / name).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    class Pictures:
        def __len__(self):
            return 96

        def __getitem__(self, i):
            if i == 50:
                die_once("reader")
            return {"pixels": data["image"][i]}

    class Mortal(bf.Model):
        def __call__(self, batch):
            if 70 in batch["_index"]:
                die_once("model")
            from blobflow.runtime.native.thread_pool import thread_count

            assert thread_count() == 1  # what Ray has granted
            return super().__call__(batch)

    pictures = ray.data.read_datasource(Datasource(Pictures(), fields=["pixels", "_index"]), override_num_blocks=4)
    scores = pictures.materialize().map_batches(
        Mortal, fn_constructor_args=(PADDLE / "lenet",), batch_size=8, compute=ray.data.ActorPoolStrategy(size=1)
    )
    got = rows(scores.iter_batches())
    assert (tmp_path / "reader").exists() and (tmp_path / "model").exists()
    expected = rows(map(bf.load(PADDLE / "lenet"), bf.stream(data, fields=["image", "_index"], batch_size=8)))
    assert sorted(got, key=repr) == sorted(expected, key=repr)


def test_a_loaded_model_scores_sequences(ray, Datasource):
    model, rng = bf.load(PADDLE / "lod_text_cnn"), np.random.default_rng(0)
    data = {"text": [rng.integers(0, 20, (n, 1)) for n in (3, 5, 4, 4, 9, 2)], "name": list("abcdef")}
    keywords = {"fields": ["text", "name", "_index"], "batch_size": 2}
    scores = in_order(ray, Datasource(data, **keywords)).map_batches(
        bf.Model,
        fn_constructor_args=(model,),
        fn_kwargs={"columns": {"words": "text"}},
        batch_size=2,
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    expected = rows(model(batch, {"words": "text"}) for batch in bf.stream(data, **keywords))
    assert rows(scores.iter_batches()) == expected


def test_the_example_scores_a_folder(ray, tmp_path, monkeypatch, capsys):
    from pyarrow import parquet

    for i in range(6):
        saved(tmp_path / "photos" / "ab"[i % 2] / f"{i}.jpg", b"broken" if i == 3 else encoded(picture(i)))
    averaging = net(op("AveragePool", "data", "mean", global_pooling=1), outputs="mean")
    averaging.external_input.append("data")
    (tmp_path / "model").mkdir()
    bf.save_net(averaging, tmp_path / "model" / "predict_net.pb")
    bf.save_net(net(op("ConstantFill", "", "data", shape=[1, 3, 8, 8])), tmp_path / "model" / "init_net.pb")
    monkeypatch.setattr(sys, "argv", ["", *(str(tmp_path / name) for name in ("model", "photos", "results"))])
    runpy.run_path(str(ROOT / "examples" / "score_with_ray.py"))

    assert "skipped b/3.jpg" in capsys.readouterr().out
    written = {row.pop("_source"): row for row in parquet.read_table(tmp_path / "results").to_pylist()}
    (batch,) = bf.stream(tmp_path / "photos", image="eval", fields=["image", "label", "_source"], on_error="skip")
    expected = bf.load(tmp_path / "model")(batch)
    assert sorted(written) == sorted(expected["_source"]) and len(written) == 5
    for source, label, mean in zip(expected["_source"], expected["label"], expected["mean"], strict=True):
        np.testing.assert_equal(written[source], {"label": label, "mean": mean})


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (bf.LoDTensor.checked(np.arange(6).reshape(3, 2), [[0, 2, 2], [0, 1, 3]]), [[[[0, 1]], [[2, 3], [4, 5]]], []]),
        (bf.TensorList.of([np.array([True, False]), np.array([], bool)]), [[True, False], []]),
        (bf.TensorList.of([np.eye(2, dtype=bool), np.ones((0, 2), bool)]), [[[True, False], [False, True]], []]),
        (bf.TensorList.of([np.array([[b"a\0"]], object), np.empty((0, 1), object)]), [[[b"a\0"]], []]),
        (bf.TensorList.of([np.empty(0, object)] * 2), [[], []]),
        (np.array([["a", ""], ["b", "é"]], object), [["a", ""], ["b", "é"]]),
        (np.array([b"a\0", b""], object), [b"a\0", b""]),
        (np.array(["caf\udce9", "a"], object), ["caf\udce9", "a"]),
        (np.empty((2, 0), np.float32), [[], []]),
    ],
)
def test_unusual_columns_come_back_from_arrow(ray, value, expected):
    from blobflow.ray.tasks import block_of

    def listed(item):
        return [listed(part) for part in item] if isinstance(item, np.ndarray | list) else item

    assert listed(ray.data.block.BlockAccessor.for_block(block_of({"a": value})).to_numpy()["a"]) == expected
