"""What changes between a stream's loops: the user's data, the job, the process and the position."""

import itertools
import json
import os
import subprocess
import time

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime.memory.blobs import host_copy
from blobflow.runtime.system import launchers
from support.data_sets import rows
from support.databases import reading, write


def loop(batches, name="i"):
    return [batch[name].tolist() for batch in batches]


def shuffled(count=10, **keywords):
    return bf.stream({"i": np.arange(count)}, batch_size=2, shuffle=True, **keywords)


def resumed(stream, state):
    stream.load_state_dict(json.loads(json.dumps(state)))
    return stream


class Curriculum:
    stage, count = 0, 100

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        return {"i": i, "stage": self.stage}


def live_sources():
    data, array = Curriculum(), np.zeros(100, np.int64)
    return {
        "object": (data, {}, lambda stage: setattr(data, "stage", stage)),
        "array": ({"stage": array}, {}, array.fill),
        "map": (
            "a.npy",
            {"map": lambda sample, rng: {"stage": data.stage}},
            lambda stage: setattr(data, "stage", stage),
        ),
    }


@pytest.mark.parametrize("kind", list(live_sources()))
@pytest.mark.parametrize("style", ["loops", "break", "endless"])
def test_each_epoch_sees_the_users_changes(tmp_path, kind, style):
    np.save(tmp_path / "a.npy", np.arange(100))
    source, keywords, change = live_sources()[kind]
    stream = bf.stream(source, batch_size=25, epochs=int(style != "endless"), root=tmp_path, **keywords)
    endless = iter(stream)
    for stage in range(3):
        change(stage)
        batches = itertools.islice(endless if style == "endless" else stream, 3 if style == "break" else 4)
        assert {value for batch in loop(batches, "stage") for value in batch} == {stage}
        time.sleep(0.03)  # for a read-ahead to go wrong in


def test_each_epoch_sees_the_data_sets_length():
    stream = bf.stream(data := Curriculum(), batch_size=8, shuffle=True)
    for data.count in (20, 50, 0, 7):
        assert len(stream) == -(-data.count // 8)
        assert sorted(rows(stream, "i")) == list(range(data.count))


@pytest.mark.parametrize("source", ["arrays", "reader", "bare"])
def test_a_job_that_starts_after_the_stream_was_opened(monkeypatch, tmp_path, source):
    path = write(tmp_path / "db", 9)
    bare = bf.Net()
    bare.output(*bare.Read(bare.CreateDB(db=str(path)), outputs=["x", "label"]))
    sources = {"arrays": {"label": np.arange(9)}, "reader": reading(path), "bare": bare}
    keywords = {} if source == "bare" else {"batch_size": 4, "shuffle": True}
    streams = [bf.stream(sources[source], shard="auto", **keywords) for _ in range(2)]
    unstated = bf.stream(sources[source], **keywords)
    if keywords:
        for stream in streams:
            assert len(list(stream)) == 3  # as a sanity check before training does
    monkeypatch.setenv("WORLD_SIZE", "2")
    seen = []
    for rank, stream in enumerate(streams):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        assert not keywords or len(stream) == 2
        seen += [label for batch in stream for label in batch["label"].reshape(-1).tolist()]
        assert not keywords or stream.state_dict()["readers"]["reader"]["epoch"] == 2
    assert sorted(seen) == list(range(9))
    with pytest.raises(bf.NetError, match="one of 2 processes"):
        iter(unstated)


def test_a_late_job_deals_out_what_a_loaded_state_has_left(monkeypatch):
    next(running := iter(first := shuffled()))
    ranks = [resumed(shuffled(shard="auto"), first.state_dict()) for _ in range(2)]
    left, seen = sum(loop(running), []), []
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, stream in enumerate(ranks):
        monkeypatch.setenv("RANK", str(rank))
        seen += sum(loop(stream), [])
    assert seen == left


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"WORLD_SIZE": 2, "LOCAL_RANK": 1, "NODE_RANK": 0}, (2, 1)),
        ({"WORLD_SIZE": 4, "LOCAL_RANK": 1, "NODE_RANK": 1, "LOCAL_WORLD_SIZE": 2}, (4, 3)),
        ({"WORLD_SIZE": 4, "LOCAL_RANK": 1, "NODE_RANK": 1}, (4, None)),
        ({"WORLD_SIZE": 4, "LOCAL_RANK": 1, "SLURM_NTASKS": 4, "SLURM_PROCID": 3}, (4, 3)),
        ({"SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 0, "SLURM_PTY_PORT": 1}, None),
        ({"SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 2, "SLURM_PTY_PORT": 1}, (4, 2)),
        ({"SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 0, "SLURM_PTY_PORT": 1, "SLURM_TASK_PID": "self"}, (4, 0)),
    ],
    ids=str,
)
def test_what_launchers_say(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    job = launchers.current_job()
    assert (job and (job.size, job.rank)) == expected
    if expected == (4, None):
        stream = shuffled(shard="auto")
        with pytest.raises(bf.NetError, match="nothing says which"):
            iter(stream)


@pytest.mark.parametrize(("has_terminal", "size"), [(True, None), (False, 4)])
def test_a_slurm_task_is_a_lone_shell_only_on_a_terminal(monkeypatch, has_terminal, size):
    ours, terminal = os.openpty()
    with subprocess.Popen(["sleep", "60"], stdin=terminal if has_terminal else subprocess.DEVNULL) as task:
        for name, value in {"NTASKS": 4, "PROCID": 0, "PTY_PORT": 1, "TASK_PID": task.pid}.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        job = launchers.current_job()
        task.kill()
    os.close(ours), os.close(terminal)
    assert (job and job.size) == size


def data_loader(opened, workers, **keywords):
    data = pytest.importorskip("torch.utils.data")
    batches = type("Batches", (data.IterableDataset,), {"__iter__": lambda _: iter(opened())})()
    return data.DataLoader(batches, None, num_workers=workers, multiprocessing_context="fork", **keywords)


def test_a_data_loaders_workers_share_their_ranks_records(monkeypatch):
    def refusal():  # as data, since a DataLoader that raises takes ten seconds to stop its workers
        with pytest.raises(bf.NetError) as raised:
            shuffled()
        yield raised.value.message

    assert ["one of 2 DataLoader workers" in message for message in data_loader(refusal, 2)] == [True, True]
    monkeypatch.setenv("WORLD_SIZE", "2")
    ranks = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        ranks.append(loop(data_loader(lambda: shuffled(17, shard="auto"), 2)))
    assert len(ranks[0]) == len(ranks[1])
    assert sorted(i for batches in ranks for batch in batches for i in batch) == list(range(17))


@pytest.mark.parametrize(("workers", "persistent"), [(1, False), (2, False), (2, True)])
def test_a_stream_opened_before_the_workers_fork_has_a_new_shuffle_each_epoch(workers, persistent):
    stream = shuffled(12, shard="auto")
    loader = data_loader(lambda: stream, workers, persistent_workers=persistent)
    plain = shuffled(12)
    epochs = [sorted(loop(plain)) for _ in range(3)]
    assert [sorted(loop(loader)) for _ in range(3)] == epochs and epochs[0] != epochs[1]
    if not persistent:
        stream.set_epoch(1)
        assert sorted(loop(loader)) == epochs[1]


def test_seeding_pytorch_before_each_loop_does_not_repeat_the_workers_shuffle():
    stream, plain = shuffled(12, shard="auto"), shuffled(12)
    generator = pytest.importorskip("torch").Generator()
    loader = data_loader(lambda: stream, 2, generator=generator)
    for _ in range(3):
        generator.manual_seed(0)
        assert sorted(loop(loader)) == sorted(loop(plain))


def test_an_iterator_that_has_not_delivered_follows_a_change_of_position():
    """Lightning makes its iterator first, and then calls the hook in which the user sets the epoch."""
    plain, stream = shuffled(), shuffled()
    epochs = [loop(plain) for _ in range(3)]
    unused = iter(stream)
    stream.set_epoch(2)
    assert loop(unused) == epochs[2]
    next(running := iter(plain))
    unused = iter(stream)
    stream.load_state_dict(plain.state_dict())
    assert next(unused)["i"].tolist() == next(running)["i"].tolist()
    stream.set_epoch(0)
    with pytest.raises(bf.Error, match="change of position"):
        next(unused)


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("saved_after", [None, 2, 5], ids=["no state", "in mid-loop", "at the last batch"])
def test_a_trainer_that_sets_the_samplers_epoch_resumes_like_the_unbroken_run(saved_after, passes):
    """The calls are in Lightning's order. It resumes in its loop 1, whether the state is from that or from loop 0."""
    first, second = shuffled(epochs=passes), shuffled(epochs=passes)
    if saved_after != 5:
        loop(first)
    running = iter(first)
    if saved_after:
        list(itertools.islice(running, saved_after * passes))
        resumed(second, first.state_dict())
    early = iter(second)
    second.sampler.set_epoch(1)
    assert loop(early) == (loop(running) or loop(first))
    second.sampler.set_epoch(2)
    assert loop(second) == loop(first)


def test_the_samplers_epoch_never_takes_a_stream_back():
    plain, stream, endless = shuffled(), shuffled(), shuffled(epochs=0)
    epochs = [loop(plain) for _ in range(3)]
    stream.set_epoch(2)
    list(itertools.islice(endless, 10))
    for each in (stream, endless):
        each.sampler.set_epoch(1)
        assert loop(itertools.islice(each, 5)) == epochs[2]


def test_a_refused_state_changes_nothing():
    plain, stream = shuffled(), shuffled()
    for each in (plain, stream):
        list(itertools.islice(each, len(each)))
    with pytest.raises(bf.DataError, match="another data set"):
        stream.load_state_dict(shuffled(11).state_dict())
    assert loop(stream) == loop(plain)


def test_a_restored_position_waits_for_a_loop_that_delivers():
    next(running := iter(first := shuffled()))
    second = resumed(shuffled(), first.state_dict())
    iter(second), len(second), second.set_epoch(0), iter(second)
    assert loop(second) == loop(running)


def test_a_workspace_that_is_restored_moves_its_stream(tmp_path):
    with bf.Workspace() as ws:
        next(running := iter(stream := shuffled(workspace=ws)))
        ws.save(tmp_path / "saved")
        rest = loop(running)
        ws.restore(tmp_path / "saved")
        assert not stream.state_dict()["ended"] and loop(stream) == rest


def test_a_state_after_the_last_batch():
    first = shuffled()
    inside = [first.state_dict() for _ in first][-1]
    assert loop(second := resumed(shuffled(), inside)) == []  # the rest of the loop that was running
    assert loop(second) == loop(first)

    list(itertools.islice(first, len(first)))
    left = first.state_dict()
    assert resumed(shuffled(), left).state_dict() == left
    assert loop(resumed(shuffled(), left)) == loop(first)
    (second := resumed(shuffled(), left)).set_epoch(2)
    assert loop(second) == []


def test_a_state_is_refused_by_other_records_of_pytorch():
    torch = pytest.importorskip("torch")
    data = torch.utils.data
    whole, other = data.TensorDataset(torch.arange(100)), data.TensorDataset(torch.arange(100) + 1)
    even, odd = (data.Subset(whole, range(i, 100, 2)) for i in (0, 1))
    for one, another in [(even, odd), (whole, other), (even + odd, odd + even)]:
        state = bf.stream(one).state_dict()
        resumed(bf.stream(one), state)
        with pytest.raises(bf.DataError, match="another data set"):
            resumed(bf.stream(another), state)
        del state["readers"]["reader"]["structure"]  # as release 0.1.0 saved it
        resumed(bf.stream(one), state)


@pytest.mark.parametrize("kind", ["fill", "fill first", "dropout", "coin"])
def test_random_operators_follow_the_seed_shard_and_position(tmp_path, device, kind):
    np.save(tmp_path / "a.npy", np.ones((64, 40), np.float32))
    net = bf.Net()
    early = net.GaussianFill(shape=[40])
    net.read(tmp_path / "a.npy", batch_size=8)
    made = {
        "fill": lambda: net.UniformFill("field0"),
        "fill first": lambda: early,
        "dropout": lambda: net.Dropout("field0", is_test=False),
        "coin": lambda: net.CoinFlip(early),
    }
    net.output(u=made[kind]())

    def drawn(stream):
        return [host_copy(batch["u"]).tolist() for batch in stream]

    whole = drawn(stream := bf.stream(net, device))
    others = [stream, bf.stream(net, device, seed=1), bf.stream(net, device, num_shards=2, shard_id=1)]
    assert len({str(batch) for batches in (whole, *map(drawn, others)) for batch in batches}) == 8 + 8 + 8 + 4
    next(running := iter(first := bf.stream(net, device)))
    assert drawn(resumed(bf.stream(net, device), first.state_dict())) == whole[1:] == drawn(running)
