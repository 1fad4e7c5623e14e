"""What a `map=` function draws and returns reaches the batch, whichever way each result is stored."""

import numpy as np
import pytest

import blobflow as bf
from blobflow.operators.data.mapping import _ReusedRng


def test_a_reused_generator_draws_what_one_with_that_state_would():
    states = np.random.default_rng(0).integers(0, 1 << 64, (3, 4), np.uint64)
    rng, bits = _ReusedRng(), np.random.SFC64()
    for memory in (rng.memory, rng):  # its own memory, and the way through NumPy's property
        for words, packed in zip(states, rng.packed(states), strict=True):
            memory[:] = packed
            bits.state = {**bits.state, "state": {"state": words}, "has_uint32": 0}
            # An odd number of float32 leaves half a word over, which the next record must not get.
            assert np.array_equal(rng.generator.random(3, np.float32), np.random.Generator(bits).random(3, np.float32))


def test_results_of_mixed_types_and_reused_buffers_fill_one_column():
    buffer = np.zeros(2)

    def function(sample, rng):
        buffer[:] = i = int(sample["i"])
        return {"x": [buffer, buffer.tolist(), buffer.astype(np.float32)][i % 3], "y": [np.int64(i), i][i % 2]}

    (batch,) = bf.stream({"i": np.arange(30)}, map=function, batch_size=30, threads=1)
    assert batch["x"].dtype == np.float64 and batch["x"].tolist() == [[i, i] for i in range(30)]
    assert batch["y"].dtype == np.int64 and batch["y"].tolist() == list(range(30))


def test_grouping_batches_changes_no_result_and_an_error_comes_after_the_good_batches():
    def function(sample, rng):
        return {"x": rng.random() + 1 / (int(sample["i"]) - 2901), "ids": np.arange(sample["i"] % 5)}

    def batches(**keywords):
        found = []
        with pytest.raises(ZeroDivisionError, match="2901"):
            for batch in bf.stream({"i": np.arange(3000)}, map=function, batch_size=4, pad={"ids": 0}, **keywords):
                found.append({name: value.tolist() for name, value in batch.items()})
        return found

    assert len(grouped := batches()) == 725 and grouped == batches(prefetch=0)
