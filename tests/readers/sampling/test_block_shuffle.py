import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blobflow as bf
from blobflow.readers.sampling.blocks import Blocks
from blobflow.readers.sampling.order import Epochs
from support.data_sets import rows
from support.databases import labels, write
from support.nets import net, op


def blocks(count, **options):
    return bf.stream({"i": np.arange(count)}, shuffle="blocks", **options)


@settings(max_examples=150)
@given(
    count=st.integers(1, 300),
    size=st.integers(2, 20),
    shape=st.builds(Blocks, st.integers(1, 40), st.integers(1, 6)),
    shards=st.integers(1, 4),
    last_batch=st.sampled_from(["partial", "even", "pad", "drop"]),
    seed=st.integers(-(2**63), 2**63 - 1),
)
def test_each_record_comes_once_however_batches_are_grouped(count, size, shape, shards, last_batch, seed):
    seen = []
    for shard in range(shards):
        order = Epochs(count, size, True, seed, last_batch, shards, shard, blocks=shape)
        first, singly, grouped = 3 * order.batches, [], []
        for number in range(first, first + order.batches):
            ids, real = order.records(number, 1)
            singly += ids[:real].tolist()
            announced = {i for other in order.needs(number) for i in order.upcoming(other, 1).tolist()}
            assert last_batch == "drop" or announced >= set(ids[:real].tolist())
        while first < 4 * order.batches:
            ids, real = order.records(first, batches := order.run_length(first, 5))
            grouped, first = grouped + ids[:real].tolist(), first + batches
        assert singly == grouped
        seen += singly
    assert len(set(seen)) == len(seen) and (last_batch == "drop" or sorted(seen) == list(range(count)))


def test_the_order_never_changes():
    order = [5, 1, 2, 0, 6, 14, 16, 15, 7, 17, 12, 18, 19, 13, 11, 3, 8, 10, 9, 4]
    assert rows(blocks(20, block_size=3, window_blocks=2, seed=1), "i") == order


def test_a_window_is_whole_blocks_from_all_over_and_is_well_mixed():
    stream = blocks(64_000, block_size=50, window_blocks=128, batch_size=256)
    first, second = (np.array(rows(stream, "i")) for _ in range(2))
    for window in first.reshape(10, -1):
        assert np.count_nonzero(np.diff(np.sort(window)) != 1) <= 128
        assert abs(np.corrcoef(window, np.arange(len(window)))[0, 1]) < 0.06
    assert np.mean(abs(np.diff(first)) < 50) < 0.015  # neighbours share a block one time in 128
    # With the records sorted into ten classes, a batch still has about all of them.
    assert min(len(set(batch // 6400)) for batch in first.reshape(-1, 256)) >= 9
    assert len(set(first[:6400]) & set(second[:6400])) < 1500


def test_a_default_block_is_up_to_a_megabyte():
    stream = bf.stream({"x": np.zeros((9, 3000), np.uint8)}, shuffle="blocks")
    (state,) = stream.state_dict()["readers"].values()
    assert (state["shuffle"], state["block_size"], state["window_blocks"]) == ("blocks", 256, 256)
    assert Blocks.of(5 << 20, None, 256).size == 1


def test_it_resumes_and_refuses_a_state_of_other_blocks():
    options = {"block_size": 7, "window_blocks": 4, "batch_size": 10, "epochs": 2}
    loop = iter(stream := blocks(205, seed=3, **options))
    for _ in range(25):
        next(loop)
    state = json.loads(json.dumps(stream.state_dict()))
    (resumed := blocks(205, threads=1, **options)).load_state_dict(state)
    assert rows(resumed, "i") == rows(loop, "i")
    for name in ("block_size", "window_blocks"):
        with pytest.raises(bf.DataError, match=f"another {name}"):
            blocks(205, **options | {name: 5}).load_state_dict(state)
    with pytest.raises(bf.DataError, match="another shuffle"):
        bf.stream({"i": np.arange(205)}, shuffle=True, batch_size=10).load_state_dict(state)


def test_the_shards_of_a_database_take_whole_blocks(tmp_path):
    path, parts = write(tmp_path / "db", 90), []
    for shard in range(3):
        opening = op("CreateDB", "", "db", db=path, num_shards=3, shard_id=shard)
        reader = op("CreateReader", "db", "reader", shuffle="blocks", block_size=10)
        parts.append(labels(bf.stream(net(opening, reader, op("Read", "reader", "x label"), outputs="label"))))
        assert np.count_nonzero(np.diff(sorted(parts[-1])) != 1) <= 3
    assert sorted(sum(parts, [])) == list(range(90))


def test_it_takes_indices_and_says_what_it_cannot_take():
    assert sorted(rows(blocks(50, indices=range(1, 50, 2), block_size=4), "i")) == list(range(1, 50, 2))
    with pytest.raises(bf.Error, match="no blocks to shuffle"):
        blocks(5, weights=[1] * 5)
    with pytest.raises(bf.NetError, match='set shuffle to "blocks"'):
        bf.stream({"i": np.arange(5)}, shuffle=True, block_size=2)
