"""`bf.mix`."""

from collections import Counter

import numpy as np
import pytest
from PIL import Image

import blobflow as bf

SIZES = (2500, 300, 7)


def sources():
    return [{"x": 10_000 * number + np.arange(size)} for number, size in enumerate(SIZES)]


def epoch(batches):
    return np.concatenate([batch["x"] for batch in batches])


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
@pytest.mark.parametrize("weights", [[1, 1, 1], [0.2, 0.79, 0.01], [5, 0, 1]])
def test_epochs_have_the_shares_and_repeat_no_record_before_all_have_come(weights, shuffle):
    blocks = {"block_size": 16, "window_blocks": 4} if shuffle == "blocks" else {}
    batches = bf.stream(bf.mix(sources(), weights), shuffle=shuffle, **blocks)
    epochs, shares = [epoch(batches) for _ in range(4)], np.divide(weights, sum(weights))
    for records in epochs:
        assert np.abs(np.bincount(records // 10_000, minlength=3) - shares * sum(SIZES)).max() < 1
        assert np.abs(np.bincount(records[:500] // 10_000, minlength=3) / 500 - shares).max() < 0.08
    for records in (*epochs, np.concatenate(epochs)):
        for number, size in enumerate(SIZES):
            own = records[records // 10_000 == number].tolist()
            assert all(max(Counter(own[at : at + size]).values()) == 1 for at in range(0, len(own), size))


def test_a_tiny_weight_still_gets_a_record():
    assert np.bincount(epoch(bf.stream(bf.mix(sources(), [1, 1e-9, 0]))) // 10_000).tolist() == [sum(SIZES) - 1, 1]


def test_an_inner_mix_divides_its_share():
    first, *others = sources()
    counts = np.bincount(epoch(bf.stream(bf.mix([first, bf.mix(others, [3, 1])], [1, 1]))) // 10_000)
    assert np.abs(counts - np.array([4, 3, 1]) / 8 * sum(SIZES)).max() < 1


def test_formats_dtypes_and_lengths_may_differ(tmp_path):
    bf.write_db({"ids": np.full((2, 3), 1, np.int16), "extra": np.arange(2)}, path := tmp_path / "a.lmdb")
    mix = bf.mix([path, [{"ids": [70_000]}, {"ids": [2, 2]}]])
    (batch,) = bf.stream(mix, fields=["ids", "_source"], pad={"ids": 0})
    assert batch["ids"].tolist() == [[1, 1, 1], [70_000, 0, 0], [1, 1, 1], [2, 2, 0]]
    assert [b"a.lmdb" in source for source in batch["_source"]] == [True, False, True, False]
    assert bf.write_db(mix, tmp_path / "b.lmdb", fields=["ids"]) == 4


def test_labels_are_renumbered_for_all_the_classes(tmp_path):
    for folder in ("p/cat", "p/dog", "q/ant", "q/dog"):
        (tmp_path / folder).mkdir(parents=True)
        Image.new("RGB", (2, 2)).save(tmp_path / folder / "0.png")
    batches = bf.stream(bf.mix(["p", "q"]), root=tmp_path)
    assert batches.classes == ["ant", "cat", "dog"]
    assert [batches.classes[label] for label in next(iter(batches))["label"]] == ["cat", "ant", "dog", "dog"]


def test_a_bad_record_is_named_by_its_source():
    mix = bf.mix([{"x": np.arange(100)}, [{"x": None if i == 50 else i} for i in range(100)]])
    batches = bf.stream(mix, on_error="skip")
    assert len(epoch(batches)) == 199 and batches.skipped == ["the list at record 50"]


def test_a_state_for_other_weights_is_refused():
    state = bf.stream(bf.mix(sources(), [1, 1, 1])).state_dict()
    with pytest.raises(bf.DataError, match="other indices or weights"):
        bf.stream(bf.mix(sources(), [2, 1, 1])).load_state_dict(state)


@pytest.mark.parametrize(
    "parts, weights, keywords, message",
    [
        ("a.lmdb", None, {}, "needs a list of sources"),
        ([lambda: iter([1])], None, {}, "source 0 of the mix is a function"),
        (sources(), [1, 1], {}, "one for each source"),
        (sources(), [1, -1, 1], {}, "at least 0"),
        (sources(), None, {"indices": [0]}, "takes no indices"),
        ([{"x": [1], "y": [1]}, {"x": [1]}], None, {}, r"fields=\['x'\]"),
        ([{"x": [1]}, {"x": [1.5]}], None, {}, 'field "x" is int64'),
    ],
)
def test_mistakes_are_named(parts, weights, keywords, message):
    with pytest.raises(bf.Error, match=message):
        bf.stream(bf.mix(parts, weights), **keywords)
