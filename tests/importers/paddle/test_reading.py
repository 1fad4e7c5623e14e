import threading

import numpy as np
import pytest

import blobflow as bf
from support.nets import net, op
from support.paddle import DATA, Program, Recorded, described

QUEUE = "lod_tensor_blocking_queue_0"
WRAPPERS = {"batch": "batch_size", "shuffle": "buffer_size", "multi_pass": "pass_num", "double_buffer": "unused"}


def chained(folder, *wrappers, field=None, checked=True, **attributes):
    program, name = Program().reader("r", field or described([-1], "int64"), checked=checked), "r"
    for kind, size in wrappers:
        given = {WRAPPERS[kind]: size} if size else {}
        program.op(f"create_{kind}_reader", f"UnderlyingReader={name}", f"Out={name}r", **given)
        name += "r"
    return program.op("read", f"Reader={name}", "Out=x", **attributes).save(folder, "x")


def numbers(count):
    return (np.array([i]) for i in range(count))


def until(error, model):
    batches = []
    with pytest.raises(error):
        while True:
            batches.append(model.run({})["x"].tolist())
    return batches


def test_the_recorded_program_gives_its_record_and_then_the_end(device):
    case, model = Recorded(DATA / "read_op"), bf.load(DATA / "read_op")
    with bf.Workspace(device) as ws:
        model.feed_into(ws)
        for _ in range(2):  # each time with a new queue
            with ws.queue(QUEUE) as queue:
                queue.put(*case.inputs.values())
            case.assert_matches(ws.run(model.net, fetch=model.outputs))
            for _ in range(2):
                with pytest.raises(bf.EndOfData):
                    ws.run(model.net)
            model.feed_into(ws)


def test_feeds_for_the_fields_stand_in_for_a_record(device):
    case, model = Recorded(DATA / "read_op"), bf.load(DATA / "read_op", device)
    model.queue().fill([tuple(case.inputs.values())])
    for feeds in (case.inputs, case.inputs, {}, case.inputs):
        case.assert_matches(model.run(feeds))
    with pytest.raises(bf.EndOfData):
        model.run({})
    with pytest.raises(bf.NetError, match='no feed is given for the input "label"'):
        model.run({"image": case.inputs["image"]})
    with pytest.raises(bf.ShapeError, match='"image" is declared'):
        model.run(case.inputs | {"image": np.ones((4, 2, 3), "f")})


def test_a_fed_field_takes_a_lod(tmp_path):
    program = Program().reader("r", described([-1, 1], lod_level=1))
    program.op("create_batch_reader", "UnderlyingReader=r", "Out=b", batch_size=2).op("read", "Reader=b", "Out=x")
    model = bf.load(program.op("sequence_pool", "X=x", "Out=y", pooltype="SUM").save(tmp_path, "y"))
    assert model.run({"x": np.ones((3, 1), "f")}, {"x": [[0, 1, 1, 3]]})["y"].tolist() == [[1], [0], [2]]


def test_one_feed_cannot_stand_in_for_two_reads(tmp_path):
    program = Program().reader("r", described([-1])).op("read", "Reader=r", "Out=x").op("assign", "X=x", "Out=y")
    model = bf.load(program.op("read", "Reader=r", "Out=x").save(tmp_path, "x", "y"))
    with pytest.raises(bf.NetError, match='no input or parameter "x"'):
        model.run({"x": np.ones(1, "f")})


def test_the_reader_becomes_a_declaration():
    model = bf.load(DATA / "read_op")
    specs = bf.infer(model.net, model.params)
    assert [str(specs[name]) for name in ("image", "label")] == ["float32 (?, 6)", "int64 (?, 1)"]
    with pytest.raises(bf.NetError, match=QUEUE):
        model.queue("other")


def test_a_run_may_wait_before_the_queue_is_asked_for(tmp_path):
    model, results = bf.load(chained(tmp_path)), []
    thread = threading.Thread(target=lambda: results.extend(until(bf.EndOfData, model)))
    thread.start()
    model.queue().fill(numbers(200))
    thread.join()
    assert results == [[i] for i in range(200)]


@pytest.mark.parametrize(
    ("wrappers", "expected"),
    [
        ([("double_buffer", 0)], [[0], [1], [2]]),
        ([("batch", 2), ("double_buffer", 0)], [[0, 1], [2]]),
        ([("batch", 2), ("multi_pass", 2)], [[0, 1], [2], [0, 1], [2]]),
        ([("multi_pass", 3), ("batch", 4)], [[0, 1, 2, 0], [1, 2, 0, 1], [2]]),
        ([("multi_pass", 2), ("multi_pass", 2), ("batch", 2), ("batch", 9)], [[0, 1, 2] * 4]),
    ],
)
def test_readers_keep_their_meaning_in_any_order(tmp_path, device, wrappers, expected):
    model = bf.load(chained(tmp_path, *wrappers), device)
    model.queue().fill(numbers(3))
    assert until(bf.EndOfData, model) == expected
    assert until(bf.EndOfData, model) == []


def test_a_shuffle_stays_in_its_chunk_and_is_new_each_time(tmp_path):
    model = bf.load(chained(tmp_path, ("shuffle", 10), ("batch", 10), ("multi_pass", 2)))
    model.queue().fill(numbers(25))
    chunks = until(bf.EndOfData, model)
    assert list(map(sorted, chunks)) == [list(range(start, min(start + 10, 25))) for start in (0, 10, 20)] * 2
    assert len({tuple(i % 10 for i in chunk) for chunk in chunks if len(chunk) == 10}) == 4


def test_repeated_records_are_not_the_callers(tmp_path):
    model = bf.load(chained(tmp_path, ("multi_pass", 2)))
    model.queue().fill(numbers(1))
    model.run({})["x"][:] = 7
    assert until(bf.EndOfData, model) == [[0]]


def test_joining_appends_lods_of_several_levels(tmp_path, device):
    model = bf.load(chained(tmp_path, ("batch", 3), field=described([-1, 1], lod_level=2)))
    rows = np.arange(5, dtype="f").reshape(5, 1)
    with bf.Workspace(device) as ws:
        records = [bf.LoDTensor(rows[:3], [[0, 2, 2], [0, 1, 3]]), bf.LoDTensor(rows[3:], [[0, 2], [0, 0, 2]])]
        model.feed_into(ws)["queue"].fill(records)
        ws.run(model.net)
        assert ws.lod("x") == [[0, 2, 2, 4], [0, 1, 3, 3, 5]]
        np.testing.assert_array_equal(ws.fetch("x"), rows)


def test_a_record_with_bad_offsets_is_refused_at_once(tmp_path):
    with pytest.raises(bf.DataError, match="end at 2"):
        bf.load(chained(tmp_path)).queue().put(bf.LoDTensor(np.arange(2), [[0, 3]]))


def test_a_rejected_record_is_used_up_and_only_checked_dims_bind(tmp_path):
    records = [np.ones((1, 3), "f"), np.ones((1, 2)), np.ones((0, 2), "f")]
    model = bf.load(chained(tmp_path, field=described([-1, 2])))
    model.queue().fill(records)
    for message in (r"shape \(1, 3\)", "dtype float64"):
        with pytest.raises(bf.DataError, match=message):
            model.run({})
    assert model.run({})["x"].shape == (0, 2)
    model = bf.load(chained(tmp_path, field=described([-1, 2]), checked=False))
    model.queue().fill(records)
    assert model.run({})["x"].shape == (1, 3)


@pytest.mark.parametrize("wrappers", [[], [("batch", 2)]])
def test_without_throw_eof_exp_the_end_has_no_rows(tmp_path, wrappers):
    model = bf.load(chained(tmp_path, *wrappers, throw_eof_exp=False))
    model.queue().close()
    np.testing.assert_array_equal(model.run({})["x"], np.empty(0, np.int64), strict=True)


def test_outputs_must_match_the_fields(tmp_path):
    program = Program().reader("r", described([-1])).op("read", "Reader=r", "Out=x,y")
    with pytest.raises(bf.NetError, match="2 outputs, but its reader has 1"):
        bf.load(program.save(tmp_path, "x"))


@pytest.mark.parametrize("wrappers", [[], [("batch", 2)], [("shuffle", 9), ("multi_pass", 2)]])
def test_a_producers_error_comes_after_its_good_records(tmp_path, device, wrappers):
    def failing():
        yield from numbers(3)
        raise failure

    failure, model = KeyError("lost"), bf.load(chained(tmp_path, *wrappers, throw_eof_exp=False), device)
    model.queue().fill(failing())
    assert sorted(sum(until(KeyError, model), [])) == [0, 1, 2]
    for _ in range(2):
        with pytest.raises(KeyError) as caught:
            model.run({})
        assert caught.value is failure and len(failure.__notes__) == 1


@pytest.mark.parametrize(
    "taking",
    [
        [op("CreateReader", "queue", "reader", batch_size=4), op("Read", "reader", "x")],
        [op("DequeueBlobs", "queue", "x")],
        [op("SafeDequeueBlobs", "queue", "x done", num_records=2)],
    ],
)
def test_every_consumer_of_a_queue_gets_the_error(taking):
    with bf.Workspace() as ws:
        ws.run(net(op("CreateBlobsQueue", "", "queue")))
        with pytest.raises(ZeroDivisionError), ws.queue("queue") as queue:
            queue.put(np.array([5]))
            raise ZeroDivisionError
        queue.close()
        assert ws.run(net(*taking), fetch="x")["x"].item() == 5
        for consume in (lambda: ws.run(net(*taking)), queue.get):
            with pytest.raises(ZeroDivisionError):
                consume()


def test_an_interrupted_producer_does_not_look_like_the_end(tmp_path):
    model = bf.load(chained(tmp_path))
    with pytest.raises(KeyboardInterrupt), model.queue():
        raise KeyboardInterrupt
    with pytest.raises(bf.DataError, match="stopped by KeyboardInterrupt"):
        model.run({})
