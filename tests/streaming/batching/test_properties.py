"""For every kind of source and option: each record once an epoch over all shards, and exact resumption."""

import itertools
import json
import random
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest

import blobflow as bf
from support.nets import host

KINDS = ["arrays", "indices", "weights", "blocks", "objects", "generator", "mix"]
BATCHINGS = ["plain", "bucket", "max_tokens"]
MAX_TOKENS = 40


def length_of(i):
    return 1 + i * 7919 % 17


def records(numbers):
    return [{"i": i, "ids": np.full(length_of(i), i + 1, np.int32)} for i in numbers]


def columns(numbers):
    return {name: [record[name] for record in records(numbers)] for name in ("i", "ids")}


@dataclass
class Case:
    source: object
    keywords: dict
    epoch: list | None  # the records of an epoch, unless chance decides them
    count: int

    @classmethod
    def drawn(cls, rng, kind, batching):
        count = rng.choice([2, 3, rng.randrange(4, 30), rng.randrange(30, 90)])
        keywords = {"shuffle": rng.random() < 0.7, "seed": rng.randrange(99), "pad": {"ids": 0}}
        keywords |= {"last_batch": rng.choice(["partial", "even", "drop", "pad"]), "prefetch": rng.choice([None, 0, 3])}
        keywords |= {} if batching == "max_tokens" and rng.random() < 0.5 else {"batch_size": rng.randint(1, 7)}
        keywords |= {"plain": {}, "bucket": {"bucket": "ids"}, "max_tokens": {"max_tokens": MAX_TOKENS}}[batching]
        source, epoch = columns(range(count)), list(range(count))
        if kind == "indices":
            epoch = keywords["indices"] = rng.choices(epoch, k=count + 3)
        elif kind == "weights":
            epoch, keywords["weights"] = None, [rng.random() for _ in range(count)]
        elif kind == "blocks":
            keywords |= {"shuffle": "blocks", "block_size": rng.randint(1, 5), "window_blocks": rng.randint(1, 4)}
        elif kind == "objects":
            source = records(epoch)
        elif kind == "generator":
            source, keywords["buffer_size"] = lambda: iter(records(range(count))), rng.choice([1, 5, 20, 4096])
        elif kind == "mix":
            cut, weights = rng.randrange(1, count), rng.choice([None, [1, 1], [1, 3]])
            source = bf.mix([columns(range(cut)), records(range(cut, count))], weights)
            keywords |= rng.choice([{}, {"shuffle": "blocks", "block_size": 2, "window_blocks": 2}])
            epoch = None if weights else epoch
        return cls(source, keywords, epoch, len(epoch) if epoch else count)

    def shards(self, count, device=None, state=None, **more):
        keywords = self.keywords | more
        streams = [bf.stream(self.source, device, num_shards=count, shard_id=k, **keywords) for k in range(count)]
        for stream in streams if state else ():
            stream.load_state_dict(json.loads(json.dumps(state)))
        return streams

    def read(self, batches):
        """Checks each batch, and returns the records of each."""
        seen = []
        for batch in batches:
            numbers, ids, mask = (host(batch[name]) for name in ("i", "ids", "ids_mask"))
            assert mask.sum(axis=1).tolist() == list(map(length_of, numbers.tolist()))
            assert np.array_equal(ids, mask * (numbers[:, None] + 1))
            assert ids.size <= self.keywords.get("max_tokens", ids.size)
            assert len(ids) <= self.keywords.get("batch_size", MAX_TOKENS)
            if self.keywords["last_batch"] in ("drop", "pad") and "max_tokens" not in self.keywords:
                assert len(ids) == self.keywords["batch_size"]
            seen.append((numbers[host(batch["_valid"])] if "_valid" in batch else numbers).tolist())
        return seen

    def whole_epoch(self, epoch):
        if self.epoch is not None:
            return Counter(self.epoch)
        plain = {name: value for name, value in self.keywords.items() if name not in ("bucket", "max_tokens")}
        with bf.stream(self.source, **plain | {"last_batch": "partial"}) as stream:
            stream.set_epoch(epoch)
            return Counter(i for batch in stream for i in batch["i"].tolist())

    def check(self, seen, epoch, shards):
        """Checks that `seen`, which has some shards' lists of batches, is one epoch."""
        came, whole = Counter(i for shard in seen for batch in shard for i in batch), self.whole_epoch(epoch)
        assert whole.total() == self.count and not came - whole
        missing = (whole - came).total()
        assert missing < 4 * self.keywords.get("batch_size", MAX_TOKENS) if self.drops else not missing
        if self.keywords["last_batch"] != "partial" or {"bucket", "max_tokens"} & self.keywords.keys():
            assert len(set(map(len, seen[-shards:]))) == 1

    @property
    def drops(self):
        return self.keywords["last_batch"] == "drop"


def cases(kind, batching, count, salt):
    for number in range(count):
        rng = random.Random(f"{kind} {batching} {number} {salt}")
        case = Case.drawn(rng, kind, batching)
        print(number, case.count, case.keywords)
        yield rng, case


def check_resuming(kind, batching, count, device=None):
    for rng, case in cases(kind, batching, count, "resuming"):
        shards, epochs, states = rng.randint(1, 3), [[], []], []
        for shard, stream in enumerate(case.shards(shards, device)):
            lengths = []
            for epoch, seen in enumerate(epochs):
                lengths.append(None if kind == "generator" else len(stream))
                seen.append([])
                for batch in stream:
                    seen[-1] += case.read([batch])
                    states.append((shard, epoch, len(seen[-1]), stream.state_dict()))
                assert lengths[-1] in (None, len(seen[-1]))
            assert lengths[0] == lengths[1] or case.epoch is None
        for epoch, seen in enumerate(epochs):
            case.check(seen, epoch, shards)
        for shard, epoch, taken, state in rng.sample(states, min(2, len(states))):
            keywords = case.keywords | {"seed": 1000, "prefetch": None, "num_shards": shards, "shard_id": shard}
            with bf.stream(case.source, device, **keywords) as resumed:
                resumed.load_state_dict(json.loads(json.dumps(state)))
                assert resumed.state_dict() == state
                assert case.read(resumed) == epochs[epoch][shard][taken:]
                assert epoch or case.read(resumed) == epochs[1][shard]


def check_resharding(kind, batching, count):
    for rng, case in cases(kind, batching, count, "resharding"):
        seen, state, shards = [], None, 0
        for stint in range(rng.randint(1, 3)):
            shards = rng.choice([n for n in range(1, 5) if n != shards or rng.random() < 0.2])
            streams = case.shards(shards, state=state)
            for stream in streams:
                stream.set_epoch(1)
            most = (
                max(len(list(stream)) for stream in case.shards(shards, state=state))
                if stint
                else case.count // shards // 7
            )
            loops, steps = list(map(iter, streams)), rng.randint(0, min(most, 6))
            parts = [case.read(itertools.islice(loop, steps)) for loop in loops]
            seen += parts
            # A shard that has run out of batches is no longer in step.
            state = rng.choice(
                [s for s, part in zip(streams, parts, strict=True) if len(part) == max(map(len, parts))]
            ).state_dict()
            if state["ended"]:
                break
        else:
            shards = rng.choice([n for n in range(1, 5) if n != shards])
            streams = case.shards(shards, state=state)
            case.check(seen + [case.read(stream) for stream in streams], 1, shards)
            fresh = case.shards(shards)[-1]
            fresh.set_epoch(2)
            assert case.read(streams[-1]) == case.read(fresh)


@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_record_comes_once_and_a_state_resumes_exactly(kind, batching):
    check_resuming(kind, batching, 3)


@pytest.mark.parametrize("kind", ["generator", "mix"])
def test_the_same_holds_on_every_device(kind, device):
    check_resuming(kind, "max_tokens", 1, device)


@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize("kind", KINDS)
def test_other_shards_are_dealt_exactly_what_was_left(kind, batching):
    check_resharding(kind, batching, 3)


@pytest.mark.slow
@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize("kind", KINDS)
def test_many_more_cases(kind, batching):
    check_resuming(kind, batching, 12)
    check_resharding(kind, batching, 12)
