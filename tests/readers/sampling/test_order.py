"""Every record arrives exactly once an epoch, with its own label."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blobflow as bf
from blobflow.readers.loader.collate import Collator
from blobflow.readers.sampling.order import Epochs
from blobflow.runtime.devices import CPU
from support.databases import declare, drain, labels, pixels, reading, write
from support.nets import host, net, op

FIELDS = declare('name: "x" dtype: UINT8 dims: [3, 4, 4]', 'name: "label" dtype: INT32')


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    folder = tmp_path_factory.mktemp("order")
    return lambda count: path if (path := folder / f"{count}.minidb").exists() else write(path, count)


@given(
    count=st.integers(0, 90),
    batch_size=st.integers(1, 40),
    shards=st.integers(1, 5),
    threads=st.integers(1, 4),
    prefetch=st.sampled_from([None, 0, 1, 7]),
    seed=st.integers(-(2**63), 2**63 - 1),
    shuffle=st.booleans(),
    last_batch=st.sampled_from(["partial", "drop", "pad"]),
)
def test_each_epoch_delivers_every_record_once(
    database, device, monkeypatch, count, batch_size, shards, last_batch, threads, prefetch, seed, shuffle
):
    more = {"threads": threads, "seed": seed, "shuffle": shuffle} | ({} if prefetch is None else {"prefetch": prefetch})
    monkeypatch.setattr(Collator, "part_bytes", 200)  # so that threads share a batch
    epochs, lengths = [[], []], set()
    for shard in range(shards):
        options = dict(more, batch_size=batch_size, num_shards=shards, shard_id=shard, last_batch=last_batch)
        with bf.stream(reading(database(count), var=FIELDS, **options), device) as stream:
            lengths.add(len(stream))
            for seen in epochs:
                batches = list(stream)
                assert len(batches) == len(stream)
                for batch in batches:
                    ids = host(batch["label"])
                    assert np.array_equal(host(batch["x"]), [pixels(i) for i in ids])
                    assert len(ids) == batch_size or (last_batch == "partial" and batch is batches[-1] and len(ids))
                    seen += (ids[host(batch["_valid"])] if last_batch == "pad" else ids).tolist()
    assert last_batch == "partial" or len(lengths) == 1
    for seen in epochs:
        if last_batch == "drop":
            assert len(seen) == len(set(seen)) == count // shards // batch_size * batch_size * shards
        else:
            assert sorted(seen) == list(range(count))


def test_order_depends_on_seed_and_epoch_alone(database):
    def two_epochs(**options):
        with bf.stream(reading(database(80), shuffle=1, **options)) as stream:
            return labels(stream), labels(stream)

    first, second = two_epochs(batch_size=7, threads=1)
    assert first != second and first != sorted(first)
    assert two_epochs(batch_size=32, threads=4, prefetch=2) == (first, second)
    assert two_epochs(seed=1)[0] != first
    assert two_epochs(epochs=2)[0] == first + second


def test_the_permutation_is_the_one_that_saved_states_rely_on():
    assert Epochs(10, 10, shuffle=True, seed=7).records(3, 1)[0].tolist() == [0, 5, 7, 3, 6, 8, 9, 4, 2, 1]
    assert Epochs(10**7, 4, shuffle=True).records(1000, 1)[0].tolist() == [8894471, 306471, 7794751, 7636923]


def test_the_shuffle_favours_no_permutation():
    order = Epochs(4, 4, shuffle=True)
    counts = Counter(tuple(order.records(epoch, 1)[0].tolist()) for epoch in range(12000))
    chi_squared = sum((counts[p] - 500) ** 2 / 500 for p in itertools.permutations(range(4)))
    assert chi_squared < 50  # the 99.9th percentile for 23 degrees of freedom


def test_the_end_repeats_until_a_reset(database):
    step = reading(database(5), batch_size=3)
    with bf.Workspace() as ws:
        ws.run(step, 2)
        for _ in range(2):
            with pytest.raises(bf.EndOfData):
                ws.run(step)
        assert ws.fetch("label").tolist() == [3, 4]
        ws.reader("reader").reset()
        assert ws.run(step, fetch=["label"])["label"].tolist() == [0, 1, 2]


def test_without_throw_eof_exp_the_end_is_zero_rows(database, device):
    step = reading(database(2), op("Cast", "x", "y", to="float"))
    step.op[2].arg.add(name="throw_eof_exp", i=0)
    with bf.Workspace(device) as ws:
        ws.run(step, 3)
        assert [(ws.fetch(n).shape, ws.fetch(n).dtype) for n in ("y", "label")] == [
            ((0, 3, 4, 4), "float32"),
            ((0,), "int32"),
        ]
    assert labels(bf.stream(step, device)) == [0, 1]


def test_break_abandons_the_pass(database):
    with bf.stream(reading(database(20), batch_size=4, shuffle=1)) as stream:
        epochs = [labels(stream) for _ in range(3)]
        stream.set_epoch(1)
        earlier = iter(stream)
        assert labels([next(earlier)]) == epochs[1][:4]
        assert labels(stream) == epochs[2]
        with pytest.raises(bf.Error, match="ended by a newer one"):
            next(earlier)


def test_an_endless_reader_has_no_length(database):
    with bf.stream(reading(database(3), batch_size=2, epochs=0)) as stream:
        assert labels(itertools.islice(stream, 5)) == [0, 1, 2, 0, 1, 2, 0, 1]
        with pytest.raises(bf.Error, match="endless"):
            len(stream)


@pytest.mark.parametrize("taken", range(7))
def test_a_saved_state_resumes_exactly(database, taken):
    source = reading(database(10), batch_size=4, shuffle=1, epochs=2, seed=3)
    with bf.stream(source) as stream, bf.stream(source, seed=99) as resumed:
        list(stream)
        loop = iter(stream)
        list(itertools.islice(loop, taken))
        resumed.load_state_dict(json.loads(json.dumps(stream.state_dict())))
        resumed.set_epoch(2)
        assert labels(resumed) == labels(loop)
        finished = stream.state_dict()
        following = labels(stream)
        assert labels(resumed) == following
        resumed.load_state_dict(finished)
        assert labels(resumed) == following


def test_a_state_is_refused_where_it_would_mean_other_records(database, tmp_path):
    state = bf.stream(reading(database(10))).state_dict()
    bf.stream(reading(write(tmp_path / "copy.lmdb", 10))).load_state_dict(state)
    for source, cause in [
        (reading(database(11)), "another data set"),
        (
            reading(
                write(
                    tmp_path / "other.minidb",
                    [bf.TensorProtos(protos=[{"float_data": [1]}] * 2).SerializeToString()] * 10,
                )
            ),
            "another data set",
        ),
        (reading(database(10), batch_size=3), "another batch_size"),
        (reading(database(10), shuffle=1, num_shards=2), "another shuffle"),
    ]:
        with pytest.raises(bf.DataError, match=cause):
            bf.stream(source).load_state_dict(state)
    state["readers"]["reader"]["batch"] = "1"
    with pytest.raises(bf.DataError, match="damaged"):
        bf.stream(reading(database(10))).load_state_dict(state)


def test_a_sharded_database_deals_records_out(database):
    source = reading(database(7))
    source.op[0].arg.extend(op("", num_shards=3, shard_id=1).arg)
    assert labels(bf.stream(source)) == [1, 4]
    with pytest.raises(bf.NetError, match="both the database and its reader are sharded"):
        bf.stream(source, num_shards=2)


def test_operators_on_one_database_share_its_position(database):
    with bf.Workspace() as ws:
        ws.run(net(op("CreateDB", "", "db", db=database(7))))
        takers = [op("TensorProtosDBInput", "db", "x label", batch_size=n) for n in (2, 3)] + [
            op("Read", "db", "x label")
        ]
        assert [ws.run(net(taker), fetch=["label"])["label"].tolist() for taker in [*takers, takers[0]]] == [
            [0, 1],
            [2, 3, 4],
            5,
            [6, 0],
        ]
        with pytest.raises(bf.EndOfData):
            ws.run(net(takers[2]))


def test_handles_are_kept_only_by_a_net_that_reads_them(database):
    opening = op("CreateDB", "", "db", db=database(9))
    taking = op("TensorProtosDBInput", "db", "x label", batch_size=2)
    with bf.Workspace() as ws:
        ws.run(net(opening, taking), 3)
        assert ws.fetch("label").tolist() == [4, 5]
        ws.run(net(opening))
        ws.run(net(taking))
        assert ws.fetch("label").tolist() == [0, 1]
        ws.run(reading(database(9), batch_size=2), 2)
        ws.run(reading(database(9), batch_size=3))
        assert ws.fetch("label").tolist() == [0, 1, 2]


def test_row_fields_name_the_records(database):
    path = database(3)
    (batch,) = bf.stream(reading(path, batch_size=4, last_batch="pad"), fields=["_index", "label", "_source"])
    assert list(batch) == ["_index", "label", "_source", "_valid"]
    assert batch["_index"].tolist() == batch["label"].tolist() == [0, 1, 2, 2]
    assert batch["_valid"].tolist() == [True, True, True, False]
    assert batch["_source"][1] == f"{path} at key 00000001".encode()


def test_a_shorter_shards_state_is_taken_only_where_it_is_unambiguous(database):
    def shard(number):
        return bf.stream(reading(database(9), batch_size=2, num_shards=2, shard_id=number))

    shorter, states = shard(0), []
    for _ in shorter:
        states.append(shorter.state_dict())
    longer = shard(1)
    longer.load_state_dict(states[0])
    assert labels(longer) == [6, 7, 8]
    with pytest.raises(bf.DataError, match="a state for each shard"):
        longer.load_state_dict(states[1])
    longer.load_state_dict(shorter.state_dict())
    assert labels(longer) == [4, 5, 6, 7, 8]


def test_rows_given_back_to_a_database_out_of_turn_still_arrive(database):
    with bf.Workspace() as ws:
        ws.run(net(op("CreateDB", "", "db", db=database(3))))
        undo = []
        ws.blobs["db"].take(0, False, True, None, CPU, None, undo)
        step = net(op("Read", "db", "x label"))
        assert ws.run(step, fetch=["label"]) == {"label": 1}
        undo.pop()()
        assert [run["label"] for run in drain(ws, step, "label")] == [0, 2]


def test_nets_with_the_same_blob_names_keep_their_own_readers(database):
    nets = [reading(database(count), batch_size=1) for count in (4, 5)]
    nets[1].name = "other"
    with bf.Workspace() as ws:
        assert labels(ws.run(step, fetch=["label"]) for step in nets * 3) == [0, 0, 1, 1, 2, 2]


def test_a_wrong_declaration_in_one_net_does_not_break_the_reader(database):
    with bf.Workspace() as ws:
        ws.run(net(*reading(database(3)).op[:2]))
        with pytest.raises(bf.DataError, match="has dtype uint8, not float32"):
            ws.run(net(op("Read", "reader", "x label"), var=declare("dtype: FLOAT", "dtype: INT32")))
        step = net(op("Read", "reader", "x label"), outputs="label")
        assert labels(bf.stream(step, workspace=ws)) == labels(bf.stream(step, workspace=ws)) == [0, 1, 2]


def test_valid_covers_every_reader(database):
    both = reading(database(4), batch_size=4, last_batch="pad")
    both.op.extend(
        [
            op("CreateDB", "", "d", db=database(3)),
            op("CreateReader", "d", "r", batch_size=4, last_batch="pad"),
            op("Read", "r", "a b"),
        ]
    )
    assert [batch["_valid"].tolist() for batch in bf.stream(both)] == [[True, True, True, False]]
