"""Generator functions and IterableDatasets as sources."""

import itertools
import random
import sqlite3
import threading
import weakref

import numpy as np
import pytest

import blobflow as bf
from blobflow.readers import iterables


def numbers(count=100):
    return lambda: ({"x": i} for i in range(count))


def values(batches):
    return [x for batch in batches for x in batch["x"].tolist()]


def test_each_loop_starts_it_again_and_it_has_no_length():
    with bf.stream(numbers(), batch_size=8) as batches:
        assert values(batches) == values(batches) == list(range(100))
        with pytest.raises(TypeError, match="has no length"):
            len(batches)


def test_opening_uses_up_no_record():
    pipe = iter(range(100))
    assert values(bf.stream(lambda: ({"x": i} for i in pipe))) == list(range(100))


def test_a_shuffle_is_new_in_each_epoch_and_stays_within_its_buffer():
    batches = bf.stream(numbers(500), shuffle=True, buffer_size=50)
    first, second = values(batches), values(batches)
    assert first != second and sorted(first) == sorted(second) == list(range(500))
    assert all(x < place + 50 for place, x in enumerate(first))


@pytest.mark.parametrize("wrap", [lambda row: {"x": row}, lambda row: (row,), lambda row: {"a": {"x": row}}])
@pytest.mark.parametrize("kind", ["list", "array", "tensor"])
def test_a_buffer_that_is_filled_again_is_copied(kind, wrap):
    row = pytest.importorskip("torch").zeros(2) if kind == "tensor" else {"list": [0, 0], "array": np.zeros(2)}[kind]

    def refilling():
        for row[0] in range(100):
            yield wrap(row)

    assert [x for batch in bf.stream(refilling) for rows in batch.values() for x in rows[:, 0]] == list(range(100))


def test_an_iterable_dataset_gives_its_own_epoch():
    class Rotated(pytest.importorskip("torch").utils.data.IterableDataset):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return ({"x": (i + self.epoch) % 3} for i in range(3))

    batches = bf.stream(dataset := Rotated())
    for epoch, expected in [(1, [1, 2, 0]), (2, [2, 0, 1])]:
        dataset.set_epoch(epoch)
        assert values(batches) == expected


def test_its_error_names_the_record_and_follows_the_batches_before_it():
    def failing():
        yield from numbers(70)()
        raise KeyError("lost")

    loop = iter(bf.stream(failing, batch_size=10, on_error="skip"))
    assert values(itertools.islice(loop, 7)) == list(range(70))
    for _ in range(2):  # a retry does not take it for the end
        with pytest.raises(bf.DataError, match="the generator failing at record 70: it raised KeyError: 'lost'"):
            next(loop)


def test_a_bad_record_can_be_skipped():
    batches = bf.stream(lambda: ({"x": None if i == 50 else i} for i in range(100)), on_error="skip")
    assert values(batches) == [i for i in range(100) if i != 50]
    assert batches.skipped == ["the generator <lambda> at record 50"]


def test_it_stays_on_one_thread_which_without_prefetch_is_the_callers():
    threads = set()

    def noting():
        for i in range(3000):
            threads.add(threading.get_ident())
            yield {"x": i}

    assert len(values(bf.stream(noting, threads=3, batch_size=4))) == 3000 and len(threads) == 1
    database = sqlite3.connect(":memory:")

    def rows():
        yield {"x": database.execute("select 7").fetchone()[0]}

    assert values(bf.stream(rows, prefetch=0)) == [7]
    with pytest.raises(bf.DataError, match="prefetch=0"):
        bf.stream(rows)


def test_closing_runs_its_cleanup():
    cleaned = threading.Event()

    def endless():
        try:
            yield from ({"x": i} for i in itertools.count())
        finally:
            cleaned.set()

    with bf.stream(endless) as batches:
        next(iter(batches))
    assert cleaned.wait(60)


@pytest.mark.parametrize("keywords", [{}, {"shuffle": True, "bucket": "x", "num_shards": 3, "shard_id": 1}])
def test_records_are_let_go_also_those_that_a_state_skips(keywords):
    class Copied(list):
        __hash__ = object.__hash__
        __eq__ = object.__eq__

        def copy(self):
            alive.add(copy := Copied(self))
            most[0] = max(most[0], len(alive))
            return copy

    alive, most, state = weakref.WeakSet(), [0], None
    for _ in range(2):
        batches = bf.stream(
            lambda: ({"x": Copied([i])} for i in range(3000)), batch_size=4, buffer_size=16, prefetch=0, **keywords
        )
        if state:
            batches.load_state_dict(state)
        assert len(list(itertools.islice(batches, 100))) == 100
        state = batches.state_dict()
    assert 0 < most[0] < 300


def test_a_buffer_that_exceeds_the_memory_is_refused(monkeypatch):
    monkeypatch.setattr(iterables, "free_bytes", lambda: 10 << 20)

    def large(count):
        return lambda: ({"x": np.zeros(100_000, np.uint8)} for _ in range(count))

    assert len(list(bf.stream(large(5), shuffle=True))) == 1
    with pytest.raises(bf.DataError, match="does not fit in memory.*\n.*\n.*buffer_size= to at most 26"):
        list(bf.stream(large(500), shuffle=True))


def test_one_that_does_not_repeat_itself_is_neither_resumed_nor_sharded():
    rng = random.Random(0)

    def unseeded():
        return ({"x": i} for i in rng.sample(range(100), 100))

    first, second = bf.stream(unseeded, batch_size=8), bf.stream(unseeded, batch_size=8)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(bf.DataError, match="begins with other records than when the state was saved"):
        list(second)
    with pytest.raises(bf.DataError, match="shards cannot share them"):
        list(bf.stream(unseeded, num_shards=2, shard_id=0))
    assert len(values(bf.stream(lambda: ({"x": i, "noise": rng.random()} for i in range(128)), num_shards=2))) == 64


def test_a_state_past_its_end_is_refused():
    longer, shorter = bf.stream(numbers(100), batch_size=10), bf.stream(numbers(50), batch_size=10)
    list(itertools.islice(longer, 8))
    shorter.load_state_dict(longer.state_dict())
    with pytest.raises(bf.DataError, match="ends before the state's position"):
        list(shorter)


def test_it_can_be_written(tmp_path):
    assert bf.write_db(numbers(), tmp_path / "a.lmdb") == 100
    assert values(bf.stream(tmp_path / "a.lmdb")) == list(range(100))


USED_UP = numbers()()


@pytest.mark.parametrize(
    "source, keywords, message",
    [
        (numbers()(), {}, "give the generator function and not what it returns"),
        (lambda: USED_UP, {"epochs": 2}, "the same iterator again"),
        (lambda path: (), {}, "a function without arguments"),
        (numbers(0), {}, "gives no records"),
        (numbers(), {"indices": [0]}, "no numbered records"),
        (numbers(), {"cache": 1}, "no numbered records"),
        (numbers(), {"shuffle": "blocks"}, "has no blocks"),
        (numbers(), {"map": lambda sample, rng: {"y": [1]}, "bucket": "y"}, "compute it in the generator"),
        (numbers(3), {"last_batch": "drop", "epochs": 0}, "too few records"),
    ],
)
def test_mistakes_are_named(source, keywords, message):
    with pytest.raises(bf.Error, match=message):
        list(bf.stream(source, **keywords))


def test_a_loaders_batches_are_not_taken_for_records():
    with pytest.raises(bf.NetError, match="give its dataset"):
        bf.stream(pytest.importorskip("torch").utils.data.DataLoader(range(10), 4))
