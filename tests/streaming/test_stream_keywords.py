import itertools
import json

import numpy as np
import pytest

import blobflow as bf
from blobflow.readers.sampling.selection import Selection
from support.data_sets import example, rows, saved
from support.databases import reading, write
from support.images import encoded
from support.nets import net, op

DATA = {"i": np.arange(20), "x": np.arange(40, dtype=np.float32).reshape(20, 2)}
VARIABLES = ["RANK", "WORLD_SIZE", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"]


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("name", ["train.lmdb", "train", "train.pb"])
def test_a_database_needs_no_net_and_the_written_one_runs_by_itself(tmp_path, name):
    stream = bf.stream(write(tmp_path / name, 5), batch_size=2, fields=["field1"])
    assert [op.type for op in stream.net.op] == ["CreateDB", "CreateReader", "Read"]
    assert [list(batch) for batch in stream] == [["field1"]] * 3
    for file in ("net.pbtxt", "net"):
        bf.save_net(stream.net, tmp_path / file)
        assert rows(bf.stream(str(tmp_path / file)), "field1") == list(range(5))


def test_a_missing_path_is_named(tmp_path):
    write(tmp_path / "train.lmdb", 1)
    with pytest.raises(bf.Error, match='trian.lmdb does not exist(?s:.*)did you mean "train.lmdb"'):
        bf.stream(tmp_path / "trian.lmdb")
    with pytest.raises(bf.Error, match="net.pbtxt"):
        bf.stream(tmp_path / "net.pbtxt")


def test_streams_share_a_workspace_whatever_their_fields_are_called():
    with bf.Workspace() as ws:
        a, b = bf.stream({"x": [1]}, workspace=ws), bf.stream({"x": [2], "reader_": [3]}, workspace=ws)
        assert rows(a, "x") + rows(b, "x") + rows(b, "reader_") == [1, 2, 3]


def test_fields_with_map_pick_what_is_read_or_else_its_results(tmp_path):
    def double(sample, rng):
        return {"y": sample["i"] * 2, "keys": len(sample)}

    (batch,) = bf.stream(DATA, map=double, fields=["i", "_index"])
    assert list(batch) == ["y", "keys", "_index"] and batch["keys"][0] == 1
    (batch,) = bf.stream(DATA, map=double, fields=["y"])
    assert list(batch) == ["y"] and batch["y"][3] == 6
    assert rows(bf.stream({"t": ["é"]}, map=lambda sample, rng: {"t": sample["t"].upper()}), "t") == ["É"]
    assert rows(bf.stream(reading(write(tmp_path / "db", 2), fields="x i"), map=double), "y") == [0, 2]


@pytest.mark.parametrize("indices", [[7, 3, 3, 19], range(2, 20, 5), np.arange(20) % 3 == 0, []], ids=str)
def test_indices_are_the_records_of_an_epoch(indices, device):
    want = np.arange(20)[np.array(indices, None if len(indices) else int)].tolist()
    stream = bf.stream(DATA, device, indices=indices, batch_size=3, fields=["i", "_index"])
    assert rows(stream, "i") == rows(stream, "_index") == want and len(stream) == -(-len(want) // 3)
    shards = [bf.stream(DATA, indices=indices, shuffle=True, num_shards=2, shard_id=k) for k in range(2)]
    assert sorted(rows(itertools.chain(*shards), "i")) == sorted(want)


def test_weights_draw_in_proportion_and_anew_each_epoch():
    weights = np.tile([0, 1, 3, 0], 5)
    drawn = np.array(rows(bf.stream(DATA, weights=weights, epochs=500), "i")).reshape(500, 20)
    counts = np.bincount(drawn.ravel(), minlength=20)
    assert not counts[weights == 0].any() and len({tuple(epoch) for epoch in drawn}) == 500
    assert ((counts - 500 * weights)[weights > 0] ** 2 / (500 * weights[weights > 0])).sum() < 28  # 99.9% for 9 degrees
    shards = [bf.stream(DATA, weights=weights, batch_size=3, threads=3, num_shards=2, shard_id=k) for k in range(2)]
    assert rows(itertools.chain(*shards), "i") == drawn[0].tolist()
    assert rows(bf.stream(DATA, indices=[5, 9], weights=[0, 1e-320]), "i") == [9, 9]


def test_the_draws_are_the_ones_that_saved_states_rely_on():
    assert Selection.of(100, None, np.ones(100)).records(np.arange(4), 7, 3).tolist() == [7, 76, 90, 29]


@pytest.mark.parametrize(
    "keywords, cause",
    [
        ({"indices": [20]}, "holds 20, but the data set has 20 records"),
        ({"indices": [-1]}, "holds -1"),
        ({"indices": [0.5]}, "whole numbers"),
        ({"indices": 3}, "whole numbers"),
        ({"indices": [True]}, "mask of 1"),
        ({"weights": [1]}, "one for each record, which is 20"),
        ({"weights": [0] * 20}, "none above 0"),
        ({"weights": [1, np.nan] * 10}, "number 1 is nan"),
        ({"weights": [-1] * 20}, "at least 0"),
        ({"indices": [], "epochs": 0}, "endless"),
        ({"fields": ["X"]}, 'did you mean "x"'),
        ({"fields": []}, "fields= is empty"),
        ({"output": "jax"}, "output= must be"),
        ({"shard": 1}, "shard= must be"),
        ({"shard": "auto", "num_shards": 2}, "only one of the two"),
        ({"indexes": [1]}, 'did you mean "indices"'),
        ({"batch_size": -1}, "batch_size must be at least 0"),
        ({"threads": "many"}, "threads"),
        ({"db": "other"}, "the source is a data set"),
    ],
    ids=str,
)
def test_a_wrong_keyword_is_explained(keywords, cause):
    with pytest.raises(bf.Error, match=cause):
        bf.stream(DATA, **keywords)


def test_a_state_resumes_only_the_same_selection():
    same = {"indices": range(10), "weights": range(10), "batch_size": 3}
    stream, resumed = bf.stream(DATA, **same), bf.stream(DATA, **same)
    loop = iter(stream)
    next(loop)
    state = json.loads(json.dumps(stream.state_dict()))
    resumed.load_state_dict(state)
    assert rows(resumed, "i") == rows(loop, "i")
    for change in ({"indices": range(1, 11)}, {"weights": range(1, 11)}, {"indices": None, "weights": None}):
        with pytest.raises(bf.DataError, match="other indices or weights"):
            bf.stream(DATA, **same | change).load_state_dict(state)
    with pytest.raises(bf.DataError, match="another data set"):
        bf.stream(DATA | {"i": np.zeros(20, int)}, **same).load_state_dict(state)


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": 1, "WORLD_SIZE": 4},
        {"SLURM_PROCID": 1, "SLURM_NTASKS": 4},
        {"SLURM_PROCID": 1, "SLURM_NTASKS": 8, "SLURM_STEP_NUM_TASKS": 4},
        {"RANK": 1, "WORLD_SIZE": 4, "SLURM_PROCID": 0, "SLURM_NTASKS": 2},
    ],
    ids=str,
)
def test_in_a_job_sharding_must_be_stated(monkeypatch, tmp_path, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    path = saved(tmp_path / "a.tfrecord", b"".join(example(i=i) for i in range(20)))
    for source in (DATA, path, reading(path, fields="i")):
        with pytest.raises(bf.NetError, match='one of 4 processes(?s:.*)shard="auto".*shard=None'):
            bf.stream(source)
        assert rows(bf.stream(source, shard="auto"), "i") == [5, 6, 7, 8, 9]
        assert rows(bf.stream(source, shard=None), "i") == list(range(20))
        assert rows(bf.stream(source, num_shards=10, shard_id=0), "i") == [0, 1]
    assert rows(bf.stream(reading(path, fields="i", num_shards=10)), "i") == [0, 1]
    bare = net(op("CreateDB", "", "db", db=path), op("Read", "db", "i"), outputs="i")
    assert [int(batch["i"]) for batch in bf.stream(bare, shard="auto")] == [1, 5, 9, 13, 17]


def test_one_process_needs_no_sharding(monkeypatch):
    assert len(rows(bf.stream(DATA, shard="auto"), "i")) == 20
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert len(rows(bf.stream(DATA), "i")) == 20
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(bf.NetError, match="RANK=1 and WORLD_SIZE=1"):
        bf.stream(DATA, shard="auto")


def test_torch_gets_tensors_and_int64_labels():
    torch = pytest.importorskip("torch")
    source = {"x": np.ones((3, 2), np.uint8), "y": np.arange(3, dtype=np.uint8), "t": list("abc"), "r": [[], [1.0], []]}
    (batch,) = bf.stream(source, output="torch", batch_size=4, last_batch="pad")
    assert [batch[name].dtype for name in ("x", "y", "_valid")] == [torch.uint8, torch.int64, torch.bool]
    assert batch["t"].tolist() == list("abcc") and torch.equal(batch["r"][1], torch.ones(1, dtype=torch.float64))
    assert [b["y"].shape for b in bf.stream(source, output="torch", batch_size=0)] == [()] * 3


def test_torch_takes_gpu_batches_through_dlpack(simulated, monkeypatch):
    torch = pytest.importorskip("torch")

    def from_dlpack(array):
        """Reads on a stream of its own, which only the hand-out's guard makes wait for the upload."""
        array.__dlpack__(stream=7)
        with simulated.using(7):
            return torch.from_numpy(array.get())

    monkeypatch.setattr(torch, "from_dlpack", from_dlpack)
    (batch,) = bf.stream(DATA | {"i": np.arange(20, dtype=np.int32)}, "gpu", output="torch")
    assert batch["x"].tolist() == DATA["x"].tolist() and torch.equal(batch["i"], torch.arange(20))


@pytest.mark.gpu
def test_torch_gets_cuda_tensors():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    (batch,) = bf.stream(DATA | {"i": np.arange(20, dtype=np.int32)}, "gpu", output="torch")
    assert batch["x"].is_cuda and batch["x"].tolist() == DATA["x"].tolist() and batch["i"].dtype == torch.int64


def test_a_torch_model_learns_from_a_folder_and_a_resumed_run_repeats_its_crops(tmp_path):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    for i in range(24):
        picture = rng.integers(0, 100, (20, 24, 3), np.uint8)
        picture[..., i % 2] += 150
        saved(tmp_path / "ab"[i % 2] / f"{i}.png", encoded(picture, "PNG"))
    keywords = {"image": "train", "size": 8, "batch_size": 8, "shuffle": True, "output": "torch"}
    stream = bf.stream(tmp_path, **keywords)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, len(stream.classes)))
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for batch in itertools.chain.from_iterable([stream] * 4):
        loss = torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 5

    loop, resumed = iter(stream), bf.stream(tmp_path, **keywords)
    next(loop)
    resumed.load_state_dict(json.loads(json.dumps(stream.state_dict())))
    assert [torch.equal(a["image"], b["image"]) for a, b in zip(loop, resumed, strict=True)] == [True, True]


def test_fields_takes_a_field_as_a_net_does():
    (batch,) = bf.stream({"i": np.arange(3), "j": np.arange(3)}, fields=[bf.Field("i", np.dtype(np.int32), ())])
    assert list(batch) == ["i"] and batch["i"].dtype == np.int32


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("function", [None, lambda sample, rng: sample | {"map_function": 0}])
def test_fields_may_have_the_names_of_handles(tmp_path, saved, function):
    data = {"db": np.arange(9), "reader": np.arange(9)}
    np.savez(tmp_path / "data.npz", **data)
    stream = bf.stream(tmp_path / "data.npz" if saved else data, batch_size=2, map=function)
    assert rows(stream, "db") == rows(stream, "reader") == list(range(9))


def test_a_field_is_not_replaced_by_the_streams_own():
    data = {"_index": np.arange(5, 8), "i": np.arange(3)}
    with pytest.raises(bf.NetError, match='a field is named "_index"'):
        bf.stream(data)
    with pytest.raises(bf.NetError, match='a field is named "_valid"'):
        bf.stream(data, fields=["i"], map=lambda sample, rng: sample | {"_valid": False})
    assert rows(bf.stream(data, fields=["i", "_index"]), "_index") == [0, 1, 2]


def test_a_shard_id_alone_does_not_state_the_sharding(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(bf.NetError, match="each would read the same records"):
        bf.stream(DATA, shard_id=0)
