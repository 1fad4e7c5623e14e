"""What keeps the processes of a job in step, with each rank played in this process."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blobflow as bf
from blobflow.runtime import devices
from blobflow.runtime.system import launchers
from support.data_sets import example, framed, rows, saved
from support.databases import reading
from support.images import encoded, picture


def records(path, count, bad=()):
    return saved(path / "a.tfrecord", b"".join(framed(b"\xff") if i in bad else example(i=i) for i in range(count)))


def ranks(monkeypatch, size, source, /, **keywords):
    monkeypatch.setenv("WORLD_SIZE", str(size))
    for rank in range(size):
        monkeypatch.setenv("RANK", str(rank))
        yield bf.stream(source, shard="auto", **keywords)


@given(
    count=st.integers(0, 40),
    batch_size=st.integers(1, 6),
    size=st.integers(2, 5),
    shuffle=st.booleans(),
    prefetch=st.sampled_from([None, 0]),
    stop=st.integers(0, 40),
)
def test_ranks_get_equally_many_batches_and_resume_from_one_state(monkeypatch, count, size, stop, **keywords):
    data = {"i": np.arange(count)}
    streams = list(ranks(monkeypatch, size, data, epochs=2, **keywords))
    whole = [[batch["i"].tolist() for batch in stream] for stream in streams]
    assert {*map(len, whole), *map(len, streams)} == {2 * -(-count // (size * keywords["batch_size"]))}
    assert sorted(i for rank in whole for batch in rank[: len(rank) // 2] for i in batch) == list(range(count))
    lengths = [len(batch) for rank in whole for batch in rank]
    assert all(length <= keywords["batch_size"] for length in lengths)
    assert all(lengths) or keywords["batch_size"] == 1 or count < size

    streams[0].set_epoch(0)
    list(itertools.islice(running := iter(streams[0]), min(stop, len(whole[0]))))
    state = streams[0].state_dict()
    del running
    for stream, batches in zip(streams, whole, strict=True):
        stream.load_state_dict(state)
        assert [batch["i"].tolist() for batch in stream] == batches[stop:]


def test_stated_shards_and_nets_keep_in_step_unless_last_batch_is_stated(monkeypatch, tmp_path):
    path = records(tmp_path, 9)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")

    def sizes(source, **keywords):
        return [len(batch["i"]) for batch in bf.stream(source, batch_size=4, **keywords)]

    assert sizes(path, num_shards=2) == sizes(reading(path, fields="i"), shard="auto") == [2, 2]
    assert sizes(reading(path, fields="i", num_shards=2)) == [2, 2]
    assert sizes(path, shard="auto", last_batch="partial") == [4]
    assert sizes(reading(path, fields="i", last_batch="partial"), shard="auto") == [4]
    assert len(list(bf.stream(path, shard="auto", batch_size=0))) == 4
    state = bf.stream(path, shard="auto", batch_size=4).state_dict()
    with pytest.raises(bf.DataError, match="another last_batch"):
        bf.stream(path, shard="auto", batch_size=4, last_batch="partial").load_state_dict(state)


@pytest.mark.parametrize("keywords", [{"image": "train", "size": 8}, {"image": "decode"}, {"cache": 1}], ids=str)
def test_a_rank_with_no_record_gets_an_empty_batch(monkeypatch, tmp_path, device, keywords):
    saved(tmp_path / "cat" / "a.jpg", encoded(picture(0)))
    streams = ranks(monkeypatch, 2, tmp_path, device=device, **keywords)
    assert [[(len(b["image"]), len(b["label"])) for b in stream] for stream in streams] == [[(0, 0)], [(1, 1)]]


def test_a_batch_that_skipping_empties_gives_pytorch_zero_gradients(tmp_path):
    torch = pytest.importorskip("torch")
    _, empty = bf.stream(records(tmp_path, 5, bad=[4]), batch_size=4, on_error="skip", output="torch")
    layer = torch.nn.Linear(1, 5)
    torch.nn.functional.cross_entropy(layer(empty["i"][:, None].float()), empty["i"]).backward()
    assert len(empty["i"]) == 0 and not layer.weight.grad.any() and not layer.bias.grad.any()


def test_padding_does_not_repeat_a_bad_record(tmp_path):
    stream = bf.stream(records(tmp_path, 11, bad=[10]), batch_size=8, last_batch="pad", on_error="skip")
    last = list(stream)[-1]
    assert last["i"].tolist() == [8] + [9] * 6 and last["_valid"].tolist() == [True] * 2 + [False] * 5


def test_a_bad_record_is_listed_by_its_own_shard_alone(tmp_path):
    options = {"batch_size": 2, "last_batch": "pad", "on_error": "skip", "num_shards": 4}
    path = records(tmp_path, 3, bad=[2])
    shards = [bf.stream(path, shard_id=shard, **options) for shard in range(4)]
    assert [sum(rows(shard, "_valid")) for shard in shards] == [0, 1, 1, 0]
    assert [len(shard.skipped) for shard in shards] == [0, 0, 0, 1]


def test_no_shuffle_takes_a_shard_past_the_limit_of_data_within_it(tmp_path):
    path = records(tmp_path, 2000, bad=range(70, 2000, 100))
    stream = bf.stream(path, batch_size=500, on_error="skip", shuffle=True, epochs=30, num_shards=4)
    assert len(list(stream)) == 30 and len(stream.skipped) == 20


def test_one_of_many_shards_notices_that_much_is_bad(tmp_path):
    stream = bf.stream(records(tmp_path, 3000, bad=range(1, 3000, 5)), on_error="skip", num_shards=30, shard_id=7)
    with pytest.raises(bf.DataError, match="shard 7 of .* too many bad records to skip: 13 of 100.* record 761"):
        list(stream)


@pytest.mark.parametrize("variable", ["LOCAL_RANK", "SLURM_LOCALID"])
@pytest.mark.parametrize(("visible", "own"), [(4, "gpu:3"), (2, "gpu:1"), (1, "gpu:0")])
def test_each_rank_takes_its_own_gpu(simulated, monkeypatch, variable, visible, own):
    monkeypatch.setenv(variable, "3")
    monkeypatch.setattr(devices, "gpu_count", lambda: visible)
    assert [devices.device_name(name) for name in ("gpu", "cuda", "auto", "gpu:0")] == [own, own, own, "gpu:0"]
    (batch,) = bf.stream({"x": np.ones(3, np.float32)}, "gpu")
    assert devices.device_of(batch["x"]).name == own


@pytest.mark.parametrize(("variable", "value"), [("LOCAL_WORLD_SIZE", "4"), ("SLURM_STEP_TASKS_PER_NODE", "4(x2),3")])
def test_both_launchers_tell_how_many_share_the_machine(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    assert launchers.local_processes() == 4


def test_a_batch_script_without_srun_reads_everything(monkeypatch):
    for name, value in {"ENVIRONMENT": "BATCH", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    assert len(rows(bf.stream({"i": np.arange(8)}, shard="auto"), "i")) == 8
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert rows(bf.stream({"i": np.arange(8)}, shard="auto"), "i") == [0, 1]


def test_a_process_group_without_a_launcher_is_a_job(monkeypatch):
    distributed = pytest.importorskip("torch.distributed")
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    monkeypatch.setattr(devices, "gpu_count", lambda: 2)
    distributed.init_process_group("fake", rank=3, world_size=4, store=fake.FakeStore())
    try:
        assert rows(bf.stream({"i": np.arange(8)}, shard="auto"), "i") == [6, 7]
        assert devices.device_name("gpu") == "gpu:1"
        with pytest.raises(bf.NetError, match=r"one of 4 processes \(torch.distributed says so"):
            bf.stream({"i": np.arange(8)})
    finally:
        distributed.destroy_process_group()
