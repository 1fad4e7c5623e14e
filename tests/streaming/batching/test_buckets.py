"""`bucket=` and `max_tokens=`. `test_properties.py` checks their coverage and resumption."""

import numpy as np
import pytest

import blobflow as bf

LENGTHS = np.random.default_rng(0).lognormal(3, 0.7, 3000).astype(int).clip(1, 300)
ROWS = [{"ids": np.ones(length, np.int32), "i": i} for i, length in enumerate(LENGTHS)]
PAD = {"pad": {"ids": 0}}


@pytest.mark.parametrize("source", [ROWS, lambda: iter(ROWS)], ids=["list", "generator"])
@pytest.mark.parametrize("keywords", [{"bucket": "ids", "batch_size": 16}, {"max_tokens": 512}])
def test_little_is_padding_and_batches_change_between_epochs(source, keywords):
    stream = bf.stream(source, shuffle=True, **PAD, **keywords)
    first, second = list(stream), list(stream)
    assert sum(batch["ids"].size for batch in first) < 1.1 * LENGTHS.sum()
    assert len(first) < 1.2 * LENGTHS.sum() / 512 or "bucket" in keywords
    assert abs(np.corrcoef([batch["ids"].shape[1] for batch in first], range(len(first)))[0, 1]) < 0.3
    groups = [{frozenset(batch["i"].tolist()) for batch in batches} for batches in (first, second)]
    assert len(groups[0] & groups[1]) < len(first) / 4


def test_the_lengths_may_come_from_map_or_from_a_number():
    texts = [{"text": "a " * length, "words": int(length)} for length in LENGTHS[:200]]

    def split(sample, rng):
        return {"ids": [1] * len(sample["text"].split())}

    for bucket in ("ids", "words"):
        masks = [batch["ids_mask"] for batch in bf.stream(texts, map=split, bucket=bucket, max_tokens=300, **PAD)]
        assert max(mask.size for mask in masks) <= 300 and sum(mask.sum() for mask in masks) == LENGTHS[:200].sum()


def test_max_tokens_counts_every_axis():
    rows = [{"mel": np.zeros((8, length), np.float32)} for length in LENGTHS[:200]]
    sizes = [batch["mel"].size for batch in bf.stream(rows, pad={"mel": 0}, max_tokens=4000)]
    assert 3000 < max(sizes) <= 4000


@pytest.mark.parametrize("as_generator", [False, True])
def test_a_record_that_is_too_long_is_an_error_or_skipped(as_generator):
    rows = [{"ids": [1] * (50 if i == 40 else 1 + i % 5)} for i in range(100)]
    source = (lambda: iter(rows)) if as_generator else rows
    with pytest.raises(bf.DataError, match='record 40: field "ids" has 50 elements, but max_tokens is 20'):
        list(bf.stream(source, max_tokens=20))
    batches = bf.stream(source, max_tokens=20, on_error="skip", **PAD)
    assert sum(len(batch["ids"]) for batch in batches) == 99 and len(batches.skipped) == 1


def test_lengths_that_change_at_random_are_refused():
    class Cropping:
        calls = 0

        def __len__(self):
            return 100

        def __getitem__(self, i):
            self.calls += 1
            return {"ids": [1] * (1 + self.calls % 7)}

    with pytest.raises(bf.DataError, match="changes from one call to the next"):
        list(bf.stream(Cropping(), bucket="ids"))


@pytest.mark.parametrize("change", [{"max_tokens": 600}, {"max_tokens": None}])
def test_a_state_for_other_buckets_is_refused(change):
    keywords = {"batch_size": 8, "max_tokens": 500}
    state = bf.stream(ROWS, **keywords).state_dict()
    with pytest.raises(bf.DataError, match="the state is for another"):
        bf.stream(ROWS, **keywords | change).load_state_dict(state)


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"bucket": "id"}, 'did you mean "ids"'),
        ({"bucket": True}, "the name of one field"),
        ({"bucket": "weight"}, "has no length"),
        ({"bucket": "ids", "batch_size": 0}, "a batch_size above 0"),
        ({"max_tokens": 9}, "set bucket to one of ids, tags"),
    ],
)
def test_mistakes_are_named(keywords, message):
    with pytest.raises(bf.NetError, match=message):
        bf.stream([{"ids": [1] * i, "tags": [1] * i, "weight": 0.5} for i in (1, 2)], **keywords)
