"""Each record comes once an epoch over all ranks, and a state resumes exactly, whatever the cache holds."""

import itertools
import json
import random
import shutil
import threading
from collections import Counter

import pytest

import blobflow as bf
from support.servers import all_numbers, numbers_in


class Case:
    def __init__(self, place, seed, cache):
        self.rng = rng = random.Random(seed)
        counts = [
            rng.choice([0, 1, rng.randrange(2, 9), rng.randrange(9, 25)]) for _ in range(rng.choice([2, 3, 7, 12]))
        ]
        counts[rng.randrange(len(counts))] += 1
        self.count, self._cache = sum(counts), cache
        self.url = place.shards(counts, rng.choice(["tfrecord", "tar"]))
        self.keywords = {
            "batch_size": rng.randint(1, 7),
            "shuffle": rng.choice([False, True, True, "blocks"]),
            "seed": rng.randrange(99),
            "last_batch": rng.choice(["partial", "even", "drop", "pad"]),
            "prefetch": rng.choice([None, 0, 3]),
        }
        print(counts, self.url, self.keywords)

    def stream(self, ranks, rank, state=None, device=None):
        """Opens a rank's stream, half of the time as on a machine that has downloaded and counted nothing."""
        if self.rng.random() < 0.5:
            shutil.rmtree(self._cache / "counts", ignore_errors=True)
        stream = bf.stream(self.url, device, num_shards=ranks, shard_id=rank, **self.keywords)
        if state:
            stream.load_state_dict(json.loads(json.dumps(state)))
        return stream

    def check(self, seen, ranks):
        """Checks that `seen` is one epoch. Its last `ranks` lists of batches are those of ranks that ran together."""
        came = Counter(i for rank in seen for batch in rank for i in batch)
        assert not came - Counter(range(self.count))
        most_missing = ranks * self.keywords["batch_size"] - 1 if self.keywords["last_batch"] == "drop" else 0
        assert self.count - came.total() <= most_missing
        if self.keywords["last_batch"] != "partial":
            assert len(set(map(len, seen[-ranks:]))) == 1


def check_resuming(case, device=None):
    ranks, epochs, states = case.rng.randint(1, 4), [[], []], []
    for rank in range(ranks):
        with case.stream(ranks, rank, device=device) as stream:
            for epoch, seen in enumerate(epochs):
                length = len(stream) if case.rng.random() < 0.3 else None
                seen.append([])
                for batch in stream:
                    seen[-1].append(numbers_in(batch))
                    states.append((rank, epoch, len(seen[-1]), stream.state_dict()))
                assert length in (None, len(seen[-1]))
    for seen in epochs:
        case.check(seen, ranks)
    for rank, epoch, taken, state in case.rng.sample(states, min(3, len(states))):
        with case.stream(ranks, rank, state, device) as resumed:
            assert list(map(numbers_in, resumed)) == epochs[epoch][rank][taken:]
            assert epoch or list(map(numbers_in, resumed)) == epochs[1][rank]


def check_resharding(case):
    rng, seen, state, ranks = case.rng, [], None, 0
    for _ in range(rng.randint(1, 2)):
        ranks, steps = rng.choice([n for n in range(1, 5) if n != ranks]), rng.randint(0, 4)
        streams = [case.stream(ranks, rank, state) for rank in range(ranks)]
        loops = list(map(iter, streams))
        parts = [list(map(numbers_in, itertools.islice(loop, steps))) for loop in loops]
        seen += parts
        # A rank that has run out of batches is no longer in step.
        states = [s.state_dict() for s, p in zip(streams, parts, strict=True) if len(p) == max(map(len, parts))]
        state = rng.choice([each for each in states if not each["readers"]["reader"]["epoch"]] or states)
        for stream in streams:
            stream.close()
        if state["ended"]:
            return case.check(seen, ranks)
    ranks = rng.choice([n for n in range(1, 5) if n != ranks])
    for rank in range(ranks):
        with case.stream(ranks, rank, state) as stream:
            seen.append(list(map(numbers_in, stream)))
    case.check(seen, ranks)


SEEDS = [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 40))]


@pytest.mark.parametrize("seed", SEEDS)
def test_each_record_comes_once_and_a_state_resumes_exactly(web, seed, only_loopback):
    check_resuming(Case(web, seed, only_loopback))


@pytest.mark.parametrize("seed", SEEDS)
def test_other_ranks_are_dealt_exactly_what_was_left(web, seed, only_loopback):
    check_resharding(Case(web, 1000 + seed, only_loopback))


def test_the_same_holds_on_every_device(web, device, only_loopback):
    check_resuming(Case(web, 5, only_loopback), device)


def test_the_same_holds_while_a_server_fails_at_random(place, only_loopback):
    chance = random.Random(0)
    place.server.fault = lambda request: chance.choice([503, "cut", *[None] * 14])
    check_resuming(Case(place, 3, only_loopback))


def test_without_a_shuffle_the_order_is_that_of_the_files(web):
    with bf.stream(web.shards([3, 0, 5, 1]), batch_size=2, fields=["i", "bin", "_index", "_source"]) as stream:
        batches = list(stream)
    assert all_numbers(batches) == [i for batch in batches for i in batch["_index"]] == list(range(9))
    assert batches[-1]["_source"][0].decode().startswith(f"{web.url}/part-03.tfrecord")


def test_a_shuffle_mixes_files_and_differs_in_each_epoch(web):
    with bf.stream(web.shards([20] * 16), batch_size=32, shuffle="blocks", window_blocks=8) as stream:
        first, second = all_numbers(stream), all_numbers(stream)
    assert len({i // 20 for i in first[:64]}) == 8 and first != second and sorted(first) == sorted(second)


def test_the_first_batch_does_not_wait_for_the_last_files(place):
    url = place.shards([10] * 40)
    place.server.fault = lambda request: "stall" if request.command == "GET" and "part-2" in request.key else None
    with bf.stream(url, batch_size=5) as stream:
        assert numbers_in(next(iter(stream))) == list(range(5))


def test_files_are_fetched_at_once_and_ahead_of_their_turn(web):

    url, together = web.shards([10] * 3), threading.Barrier(2)

    def fault(request):
        if request.command == "GET" and request.key in ("part-01.tfrecord", "part-02.tfrecord"):
            together.wait(30)

    web.server.fault = fault
    with bf.stream(url, batch_size=5, prefetch=0) as stream:
        assert all_numbers(stream) == list(range(30)) and not together.broken


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_rank_fetches_about_its_share(place, shuffle):
    url = place.shards([10] * 24)
    with bf.stream(url, batch_size=5, shuffle=shuffle, num_shards=4, shard_id=2) as stream:
        own = {i // 10 for i in all_numbers(stream)}
    assert len(own) == 6 and place.shards_fetched() <= own | {0}  # the first file shows the fields


def test_a_state_spares_another_machine_the_counting(web, only_loopback):
    """As a task of Ray Data needs, which starts from the driver's first state and goes to its own batches."""
    url = web.shards([10] * 12)
    with bf.stream(url, batch_size=5) as stream:
        assert len(stream) == 24
        state = stream.state_dict()
    for folder in only_loopback.iterdir():
        shutil.rmtree(folder)
    web.server.sent.clear()
    with bf.stream(url, batch_size=5) as other:
        other.load_state_dict(state)
        other.workspace.reader("reader").seek(20)
        assert len(other) == 24 and all_numbers(other) == list(range(100, 120))
    assert web.shards_fetched() == {0, 10, 11}


def test_a_resumed_rank_does_not_fetch_what_it_had_read(web, only_loopback):
    url = web.shards([10] * 12)
    with bf.stream(url, batch_size=5) as stream:
        state = [stream.state_dict() for _ in stream][19]
    for folder in only_loopback.iterdir():
        shutil.rmtree(folder)
    web.server.sent.clear()
    with bf.stream(url, batch_size=5) as resumed:
        resumed.load_state_dict(state)
        assert all_numbers(resumed) == list(range(100, 120))
    assert web.shards_fetched() == {0, 10, 11}
