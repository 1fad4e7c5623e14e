"""States from another number of shards. `test_properties.py` checks that exactly the rest is dealt out."""

import itertools

import numpy as np
import pytest

import blobflow as bf

DATA = {"x": np.arange(101)}
ROWS = [{"x": i} for i in range(101)]


def shards(count, state=None, source=DATA, **keywords):
    streams = [bf.stream(source, shuffle=True, num_shards=count, shard_id=k, **keywords) for k in range(count)]
    for stream in streams if state else ():
        stream.load_state_dict(state)
    return streams


def read(streams, batches=None):
    return [x for stream in streams for batch in itertools.islice(stream, batches) for x in batch["x"].tolist()]


def test_the_batch_size_may_change_with_the_number_of_shards():
    seen = read(four := shards(4, batch_size=4), 3)
    assert sorted(seen + read(shards(2, four[0].state_dict(), batch_size=8))) == list(range(101))


@pytest.mark.parametrize("source, keywords", [(DATA, {"bucket": "x"}), (lambda: ({"x": i} for i in range(99)), {})])
def test_it_may_not_where_whole_batches_are_dealt(source, keywords):
    read(four := shards(4, None, source, batch_size=4, **keywords), 3)
    with pytest.raises(bf.DataError, match="another batch_size"):
        shards(2, four[0].state_dict(), source, batch_size=8, **keywords)


def test_records_keep_their_random_numbers():
    keywords = {"batch_size": 5, "map": lambda sample, rng: {"x": sample["x"] + rng.random()}}
    seen = read(three := shards(3, **keywords), 2)
    assert sorted(seen + read(shards(2, three[0].state_dict(), **keywords))) == sorted(read(shards(1, **keywords)))


def test_shards_that_have_drifted_apart_are_refused():
    first, _ = shards(2, batch_size=10, epochs=2)  # with 5 and 6 batches an epoch
    read([first], 7)
    with pytest.raises(bf.DataError, match="had 5 or 6 batches an epoch"):
        shards(3, first.state_dict(), batch_size=10, epochs=2)


@pytest.mark.parametrize(
    "stint", [[0, 4, "even", False, 1], [2, 4, "odd", False, 1], [1 << 30, 4, "even", False, 1], 3]
)
def test_a_damaged_history_is_refused(stint):
    read(four := shards(4, batch_size=4), 3)
    state = shards(2, four[0].state_dict(), batch_size=4)[0].state_dict()
    state["readers"]["reader"]["resharded"]["stints"] = [stint]
    with pytest.raises(bf.DataError, match="damaged|limit"):
        shards(2, state, batch_size=4)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("source, keywords", [(DATA, {}), (DATA, {"bucket": "x"}), (lambda: iter(ROWS), {})])
def test_a_state_may_be_loaded_before_the_job_starts(monkeypatch, ranks, source, keywords):
    keywords = keywords | {"batch_size": 4}
    seen = read(three := shards(3, None, source, last_batch="even", **keywords), 2)
    streams = [bf.stream(source, shuffle=True, shard="auto", **keywords) for _ in range(ranks)]
    for stream in streams:
        stream.load_state_dict(three[0].state_dict())
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    for rank, stream in enumerate(streams):
        monkeypatch.setenv("RANK", str(rank))
        seen += read([stream])
    assert sorted(seen) == list(range(101))
