"""What keeps the processes of a job in step, with each rank played in this process."""

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime import devices, launchers
from support.data_sets import example, framed, rows, saved


def records(path, count, bad=()):
    return saved(path / "a.tfrecord", b"".join(framed(b"\xff") if i in bad else example(i=i) for i in range(count)))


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
    with pytest.raises(bf.DataError, match="too many bad records to skip: 13 of the 100 in shard 7.* at record 761"):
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
