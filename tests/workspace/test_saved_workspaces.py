import os
import threading

import numpy as np
import pytest

import blobflow as bf
from blobflow.operators.data.saved import checkpoint
from support.conformance import DATA, Recorded
from support.databases import declare, reading, record, write
from support.nets import net, op
from support.training import classifier, weights


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "db", 50)


def labels(ws, step, runs=1):
    return [label for _ in range(runs) for label in ws.run(step, fetch="label")["label"].tolist()]


@pytest.mark.parametrize("before", ["nothing", "set-up", "set-up and runs", "the saving one"])
def test_training_goes_on_bit_for_bit(device, before):
    step = classifier()
    first = bf.Workspace(device, seed=7)
    first.run(step.init)
    first.run(step, 7)  # the last is a short batch
    first.save("saved")
    first.run(step, 9)
    expected = weights(first)

    ws = first if before == "the saving one" else bf.Workspace(device)
    if before.startswith("set-up"):
        ws.run(step.init)
        ws.run(step, 3 * before.endswith("runs"))
    ws.restore("saved")
    assert weights(ws) != expected
    ws.run(step, 9)
    assert weights(ws) == expected and ws.fetch("iter") == 16


def test_going_back_to_before_the_first_run_forgets_readers_counts_and_random_numbers():
    step = reading("db", op("Iter", "", "count"), op("UniformFill", "", "noise", shape=[3]), shuffle=1, batch_size=4)
    ws = bf.Workspace()
    ws.run(net(op("ConstantFill", "", "w")))
    ws.save("saved")
    repeats = []
    for _ in range(2):
        ws.run(net(op("UniformFill", "", "alone"), op("Iter", "", "visits")))
        ws.run(step, 3)
        repeats.append([ws.fetch(name).tolist() for name in ("label", "count", "noise", "alone", "visits")])
        ws.feed("fed", np.ones(1))
        ws.restore("saved")
        assert "label" not in ws and "fed" in ws
    assert repeats[0] == repeats[1]


def test_every_kind_of_blob_comes_back():
    ws = bf.Workspace()
    fed = {"half": np.float16([1.5]), "empty": np.zeros((0, 3), np.int8), "scalar": np.float64(2), "text": b"a\0"}
    for name, value in {**fed, "strings": [b"", b"x"], "a#%0": np.int32([4])}.items():
        ws.feed(name, value)
    ws.feed("words", np.arange(5), lod=[[0, 2, 5]])
    ws.run(net(op("CreateCounter", "", "counter", init_count=3), op("CreateMutex", "", "mutex")))
    ws.run(net(op("CountUp", "counter", "dropped"), op("Copy", "half", "kept")), fetch="kept")
    ws.save("saved")

    again = bf.Workspace()
    again.restore("saved")
    for name, value in fed.items():
        np.testing.assert_array_equal(again.fetch(name), value, strict=True)
    assert again.fetch("strings").tolist() == [b"", b"x"] and again.fetch("a#%0") == 4
    assert again.lod("words") == [[0, 2, 5]] and "mutex" in again
    assert again.run(net(op("CountUp", "counter", "count")), fetch="count")["count"] == 4
    with pytest.raises(bf.NetError, match="optimised away"):
        again.fetch("dropped")
    loaded = bf.Workspace().run(net(op("Load", "", "half", db="saved")), fetch="half")
    assert loaded["half"] == 1.5


OPEN = op("CreateDB", "", "db", db="db")
SOURCES = {
    "a reader from a set-up net": (
        net(OPEN, op("CreateReader", "db", "reader", batch_size=4, shuffle=1, seed=3, cache=1)),
        net(op("Read", "reader", "x label")),
    ),
    "a declared reader": (net(), reading("db", batch_size=4, var=declare("dtype: UINT8 dims: [3, 4, -1]", ""))),
    "a database": (net(OPEN), net(op("TensorProtosDBInput", "db", "x label", batch_size=12))),
    "a net's own shard": (
        net(),
        net(
            op("CreateDB", "", "db", db="db", num_shards=2, shard_id=1),
            op("TensorProtosDBInput", "db", "x label", batch_size=7),
        ),
    ),
    "handles whose blob is overwritten": (
        net(),
        net(op("CreateDB", "", "x", db="db"), op("CreateReader", "x", "x", batch_size=4), op("Read", "x", "x label")),
    ),
}


@pytest.mark.parametrize("set_up_first", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_reading_goes_on_from_the_saved_position(source, set_up_first):
    set_up, step = SOURCES[source]
    ws, again = bf.Workspace(), bf.Workspace()
    ws.run(set_up)
    start = labels(ws, step, 3)
    ws.save("saved")
    again.run(set_up, int(set_up_first))
    again.restore("saved")
    assert labels(again, step, 3) == labels(ws, step, 3) != start


@pytest.mark.parametrize("runs_before", [(), (0,), (1,), (1, 0), (0, 1)])
def test_two_nets_whose_readers_share_a_name(tmp_path, runs_before):
    steps = reading("db", batch_size=4), reading(write(tmp_path / "other", 49), batch_size=3)
    ws, again = bf.Workspace(), bf.Workspace()
    for step in steps:
        ws.run(step, 2)
    ws.save("saved")
    for number in runs_before:
        again.run(steps[number])
    again.restore("saved")
    again.save("saved")  # before the nets have taken their readers up
    again.restore("saved")
    assert [labels(again, step) for step in steps] == [[8, 9, 10, 11], [6, 7, 8]]


def test_a_reader_that_the_user_holds_is_moved():
    set_up, step = SOURCES["a reader from a set-up net"]
    ws = bf.Workspace()
    ws.run(set_up)
    ws.run(step)
    ws.save("saved")
    reader = ws.reader("reader")
    ws.run(step, 2)
    ws.restore("saved")
    assert reader is ws.reader("reader") and reader.state_dict()["batch"] == 1


def test_a_queue_is_saved_only_when_it_is_empty():
    ws = bf.Workspace()
    ws.run(
        net(
            op("CreateBlobsQueue", "", "queue", capacity=9),
            op("CreateBlobsQueueDB", "queue", "db"),
            op("CreateReader", "db", "reader", batch_size=2),
        )
    )
    step = net(op("Read", "reader", "x label"))
    ws.queue("queue").put([record(i) for i in range(4)])
    for expected in ([0, 1], [2, 3]):  # in the queue, and then in the reader's dequeue buffer
        with pytest.raises(bf.Error, match='queue "queue" holds records.*cannot be saved'):
            ws.save("saved")
        assert labels(ws, step) == expected and os.listdir() == ["db"]
    ws.save("saved")
    again = bf.Workspace()
    again.restore("saved")
    again.queue("queue").put([record(8), record(9)])
    with pytest.raises(bf.Error, match="holds records.*knows nothing"):
        again.restore("saved")
    assert labels(again, step) == [8, 9]


def test_a_reader_without_a_position_says_so():
    ws = bf.Workspace()
    ws.run(reading("db", op("CreateShufflingReader", "reader", "mixed", buffer_size=4), batch_size=0))
    with pytest.raises(bf.Unsupported, match='"mixed" is a READER that has no position'):
        ws.save("saved")
    assert os.listdir() == ["db"]


def renamed(step):
    text = str(step).replace('"w', '"v').replace('"b1', '"c1').replace('"b2', '"c2')
    return bf.load_net(text.encode())


OTHER_NETS = {
    "other shapes": (lambda: classifier(hidden=9).init, r'another net: its "b1" is float32 \(8,\)'),
    "other names": (lambda: renamed(classifier().init), 'another net: it has no "c1"'),
    "one more weight": (lambda: net(*classifier().init.op, op("ConstantFill", "", "w3")), 'it has no "w3"'),
    "nothing in common": (lambda: net(op("ConstantFill", "", "table")), 'another net: it has no "table"'),
    "another batch size": (lambda: reading("db", batch_size=3), 'blob "reader": .* another batch_size'),
    "other data": (lambda: reading("other"), 'blob "db": .* another data set'),
    "a queue": (lambda: net(op("CreateBlobsQueue", "", "db")), "has a DB where this one has a QUEUE"),
}


@pytest.mark.parametrize("other", OTHER_NETS)
def test_a_checkpoint_from_another_net_is_refused_and_nothing_changes(tmp_path, other):
    write(tmp_path / "other", 49)
    step, ws = classifier(), bf.Workspace()
    ws.run(step.init)
    ws.run(step, 2)
    ws.save("saved")
    saved = (tmp_path / "saved").read_bytes()

    make, cause = OTHER_NETS[other]
    ws = bf.Workspace(seed=5)
    ws.run(make())
    ws.save("before")
    with pytest.raises(bf.DataError, match=f"^saved.*{cause}"):
        ws.restore("saved")
    ws.save("after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()
    assert (tmp_path / "saved").read_bytes() == saved


def test_a_reader_that_had_been_moved_goes_back_when_a_later_one_fails(tmp_path):
    def two_readers(second):
        opening = [op("CreateDB", "", "db2", db=second), op("CreateReader", "db2", "reader2")]
        return reading("db", *opening, batch_size=4)

    write(tmp_path / "other", 49)
    ws, again = bf.Workspace(), bf.Workspace()
    ws.run(two_readers("db"), 5)
    ws.save("saved")
    again.run(two_readers("other"))
    with pytest.raises(bf.DataError, match="another data set"):
        again.restore("saved")
    assert labels(again, two_readers("other")) == [4, 5, 6, 7]


def test_state_that_grows_and_feeds_of_another_size_are_not_another_net():
    set_up, step = net(op("ConstantFill", "", "all", shape=[0])), net(op("Concat", "all x", "all sizes", axis=0))
    ws, again = bf.Workspace(), bf.Workspace()
    for workspace, size in ((ws, 2), (again, 3)):
        workspace.run(set_up)
        workspace.feed("x", np.ones(size, np.float32))
        workspace.run(step, 2)
    ws.save("saved")
    again.restore("saved")
    assert again.fetch("all").shape == (4,)


def test_stand_ins_for_feeds_and_results_are_not_weights():
    set_up = net(*(op("ConstantFill", "", name, shape=[1]) for name in ("data", "y", "w")))
    ws, again = bf.Workspace(), bf.Workspace()
    for workspace in (ws, again):
        workspace.run(set_up)
    ws.feed("data", np.ones(5, np.float32))
    ws.run(net(op("Add", "data w", "y")))
    ws.save("saved")
    again.restore("saved")
    assert again.fetch("y").shape == (5,)


@pytest.mark.parametrize("name", ["attention_train_adam", "dlrm_train_adagrad", "lenet_train_momentum"])
def test_caffe2s_training_nets_go_on_bit_for_bit(name):
    """A net's first run in a process is not compiled as its later ones are, and that must not show."""
    case, ws, again = Recorded.load(DATA / f"nets/{name}.npz"), bf.Workspace(), bf.Workspace()
    case.prepare(ws)
    ws.run(case.net, 3)
    ws.save("saved")
    again.restore("saved")
    for workspace in (ws, again):
        workspace.run(case.net, 3)
    assert [name for name in case.outputs if ws.fetch(name).tobytes() != again.fetch(name).tobytes()] == []


def test_damage_anywhere_is_noticed(tmp_path):
    ws = bf.Workspace()
    ws.run(reading("db", batch_size=1))
    ws.feed("w", np.float32([1, 2]))
    ws.save("saved")
    whole = (tmp_path / "saved").read_bytes()
    ws.feed("w", np.float32([3, 4]))
    for at in range(0, len(whole), 5):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            (tmp_path / "damaged").write_bytes(damaged)
            with pytest.raises(bf.DataError, match="damaged"):
                ws.restore("damaged")
    assert ws.fetch("w").tolist() == [3, 4]


def test_what_is_not_a_checkpoint(tmp_path, monkeypatch):
    ws = bf.Workspace()
    ws.run(net(op("ConstantFill", "", "w"), op("Save", "w", db="blobs", db_type="minidb")))
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "VERSION", 2)
        ws.save("later")
    causes = {"absent": "no checkpoint", ".": "no checkpoint", "db": "not a saved blob", None: "needs a path"}
    for path, cause in (causes | {"blobs": "not a saved workspace", "later": "version 2"}).items():
        with pytest.raises(bf.DataError, match=cause):
            ws.restore(path)
    os.mkfifo("pipe")
    for path in ("db/saved", "pipe"):
        with pytest.raises(bf.DataError, match=f"cannot write {path}"):
            ws.save(path)
    ws.close()
    for call in (ws.save, ws.restore):
        with pytest.raises(bf.Closed):
            call("later")


def test_of_writers_at_the_same_time_one_wins_whole(tmp_path):
    (tmp_path / "new").mkdir()
    done = []

    def save(number):
        ws = bf.Workspace()
        ws.feed("w", np.full(1000, number))
        for _ in range(5):
            ws.save("new")
        done.append(number)

    threads = [threading.Thread(target=save, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    ws = bf.Workspace()
    ws.restore("new")
    assert len(done) == 4 and len(set(ws.fetch("w"))) == 1 and os.listdir("new") == ["checkpoint.minidb"]
