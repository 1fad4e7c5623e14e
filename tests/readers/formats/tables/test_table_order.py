"""Shuffling by row groups: each record once, exact resumption, good mixing, and memory within the budget."""

import itertools
import json
import os
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import blobflow as bf
from blobflow.readers.formats.tables.sources.parquet import ParquetFile
from support.command import ENVIRONMENT
from support.data_sets import rows, saved
from support.tables import FILES, IN_MEMORY, ids_of, numbered, pa, parquet, source_of

KINDS = [*FILES, *IN_MEMORY, "csv", "raw", "over budget", "huge row groups", "mix"]


def drawn_case(rng, kind, folder):
    """Returns a source, the stream's keywords, and the records of an epoch."""
    is_large = kind in ("over budget", "huge row groups", "mix")
    count = rng.randrange(1500, 2500) if is_large else rng.randrange(4, 90)
    keywords = {"batch_size": rng.randint(1, 7) * (23 if is_large else 1), "seed": rng.randrange(99)}
    keywords |= {"shuffle": rng.choice([is_large, True, "blocks"]), "prefetch": rng.choice([None, 0, 3])}
    keywords |= {"last_batch": rng.choice(["partial", "even", "pad"])}
    keywords |= {"window_blocks": rng.randint(1, 4)} if keywords["shuffle"] == "blocks" else {}
    table, epoch = numbered(count), list(range(count))
    if kind != "mix" and rng.random() < 0.3:
        epoch = keywords["indices"] = rng.choices(epoch, k=count // 2)
    if kind == "csv":
        return saved(folder / "a.csv", "\n".join(["i", *map(str, range(count))]).encode()), keywords, epoch
    if kind == "raw":
        keywords |= {"db_type": "raw", "fields": [{"name": "i", "dtype": "int64"}, "_valid"]}
        return saved(folder / "a.bin", np.arange(count).tobytes()), keywords, epoch
    keywords |= {"pad": {"ids": 0}} | rng.choice(
        [{}, {}, {"bucket": "ids"}, {"max_tokens": 17 * keywords["batch_size"]}]
    )
    if not is_large:
        return source_of(kind, table, folder, rng.randint(1, 20)), keywords, epoch
    table = table.append_column("wide", pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((count, 256))))
    keywords["buffer_mb"], group_rows = 1, 700 if kind == "huge row groups" else rng.randint(3, 30)
    if kind == "mix":
        return bf.mix([parquet(folder / "a.parquet", table[:1000], group_rows), table[1000:]]), keywords, epoch
    return parquet(folder / "a.parquet", table, group_rows), keywords, epoch


def read(batches):
    seen = []
    for batch in batches:
        if "ids" in batch:
            assert batch["ids_mask"].sum(1).tolist() == [len(ids_of(i)) for i in batch["i"].tolist()]
            assert np.array_equal(batch["ids"], batch["ids_mask"] * (batch["i"][:, None] + 1))
        seen.append(batch["i"][batch.get("_valid", ...)].tolist())
    return seen


def counted(batches):
    return Counter(itertools.chain.from_iterable(batches))


def check(kind, number, folder):
    rng = random.Random(f"{kind} {number}")
    (folder := folder / str(number)).mkdir()
    source, keywords, epoch = drawn_case(rng, kind, folder)
    print(len(epoch), keywords | {"indices": "indices" in keywords})

    def opened(shards, shard, state=None):
        stream = bf.stream(source, num_shards=shards, shard_id=shard, **keywords)
        if state:
            stream.load_state_dict(json.loads(json.dumps(state)))
        return stream

    shards, epochs = rng.randint(1, 3), []
    for shard in range(shards):
        with opened(shards, shard) as stream:
            steps = [(read([batch])[0], stream.state_dict()) for batch in stream]
            epochs.append(([batch for batch, _ in steps], read(stream)))
        for taken in rng.sample(range(len(steps)), min(1, len(steps))):
            with opened(shards, shard, steps[taken][1]) as resumed:
                assert (read(resumed), read(resumed)) == (epochs[-1][0][taken + 1 :], epochs[-1][1])
    for number in range(2):
        assert counted(batch for own in epochs for batch in own[number]) == Counter(epoch)
    if (fewest := min(len(first) for first, _ in epochs)) > 1:
        taken, others = rng.randrange(1, fewest), shards + rng.randint(1, 2)
        seen = [batch for first, _ in epochs for batch in first[:taken]]
        for shard in range(others):
            with opened(others, shard, steps[taken - 1][1]) as resumed:
                seen += read(resumed)
        assert counted(seen) == Counter(epoch)


@pytest.mark.parametrize("kind", KINDS)
def test_each_record_comes_once_and_a_state_resumes_on_any_shards(kind, tmp_path):
    for number in range(2):
        check(kind, number, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_many_more_cases(kind, tmp_path):
    for number in range(2, 9):
        check(kind, number, tmp_path)


@pytest.fixture
def decoded(monkeypatch):
    """Counts how often each row group of a Parquet file is decoded."""
    counts, read = Counter(), ParquetFile.read
    monkeypatch.setattr(
        ParquetFile, "read", lambda self, group, *rest: counts.update([group]) or read(self, group, *rest)
    )
    return counts


def sorted_by_label(path, group_rows, count=80_000):
    """About ten times a budget of 1 MiB."""
    wide = pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((count, 16)))
    columns = {"label": np.arange(count) * 10 // count, "kind": np.arange(count) % 7, "wide": wide}
    return parquet(path, columns, group_rows)


@pytest.mark.parametrize("group_rows", [50, 1000, 8000, 80_000])
def test_a_file_sorted_by_label_mixes_well_and_is_decoded_once(group_rows, tmp_path, decoded):
    path = sorted_by_label(tmp_path / "a.parquet", group_rows)
    with bf.stream(path, shuffle=True, buffer_mb=1, batch_size=100, prefetch=0) as stream:
        labels = np.array([batch["label"] for batch in stream])
    # A true shuffle puts all ten labels in nearly every batch, and 15 of the commonest.
    counts = np.array([np.bincount(batch, minlength=10) for batch in labels])
    assert (counts > 0).sum(1).mean() > 9.5 and counts.max(1).mean() < 20 and counts.max() < 40
    assert decoded.total() <= 1.05 * len(decoded)


@pytest.mark.parametrize(
    "keywords", [{}, {"bucket": "kind"}, {"shuffle": True, "bucket": "kind"}, {"shuffle": True, "epochs": 2}]
)
def test_other_orders_decode_a_row_group_once_in_each_pass(keywords, tmp_path, decoded):
    path = sorted_by_label(tmp_path / "a.parquet", 200)
    assert len(rows(bf.stream(path, buffer_mb=1, prefetch=0, **keywords), "label")) == 80_000 * keywords.get(
        "epochs", 1
    )
    assert decoded.total() <= 1.05 * 400 * (2 if keywords else 1)  # buckets take a pass for the lengths


def test_a_mix_decodes_a_row_group_about_once(tmp_path, decoded):
    source = bf.mix([sorted_by_label(tmp_path / f"{name}.parquet", 100, 20_000) for name in "ab"])
    assert len(rows(bf.stream(source, shuffle=True, buffer_mb=1, batch_size=256, prefetch=0), "label")) == 40_000
    assert decoded.total() <= 1.05 * 400


def test_a_shard_decodes_only_its_own_share(tmp_path, decoded):
    list(bf.stream(sorted_by_label(tmp_path / "a.parquet", 1000), shuffle=True, buffer_mb=1, num_shards=4, prefetch=0))
    assert decoded.total() <= 21


def test_a_state_needs_the_budget_that_decided_its_order(tmp_path):
    path = sorted_by_label(tmp_path / "a.parquet", 1000)
    state = bf.stream(path, shuffle=True, buffer_mb=1).state_dict()
    with pytest.raises(bf.DataError, match="buffer_mb"):
        bf.stream(path, shuffle=True, buffer_mb=2).load_state_dict(state)


def test_weights_draw_from_a_table_over_its_budget(tmp_path):
    path = sorted_by_label(tmp_path / "a.parquet", 1000)
    weights = np.arange(80_000) % 8000 < np.repeat([800, 7200, *[0] * 8], 8000)
    labels = Counter(rows(bf.stream(path, weights=weights, buffer_mb=1, batch_size=1000), "label"))
    assert labels.keys() == {0, 1} and 7500 < labels[0] < 8500


MEASURED = """
import sys, blobflow as bf
def resident():
    return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) >> 10
options = dict(shuffle=sys.argv[2] == "True", buffer_mb=32, batch_size=256, threads=2, prefetch=4)
list(bf.stream(sys.argv[1] + "/warm.parquet", **options))
before, stream = resident(), bf.stream(sys.argv[1] + "/large.parquet", **options)
print(*[max(resident() for _ in stream) - before for epoch in range(3)])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("shuffle, group_rows", [(False, 40_000), (True, 200), (True, 10_000)])
def test_ten_times_the_budget_streams_with_flat_memory(shuffle, group_rows, tmp_path):
    values = np.random.default_rng(0).integers(0, 30_000, 1000 * 1024, np.int32)
    ids = pa.ListArray.from_arrays(np.arange(1001, dtype=np.int32) * 1024, values)
    parquet(tmp_path / "warm.parquet", {"ids": ids}, 200)
    parquet(tmp_path / "large.parquet", {"ids": pa.chunked_array([ids] * 80)}, group_rows, use_dictionary=False)
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, tmp_path, str(shuffle)], env=os.environ | ENVIRONMENT, capture_output=True
    )
    first, *later = map(int, done.stdout.split() or pytest.fail(done.stderr.decode()))
    print(first, later)
    assert max(first, *later) < 3 * 32 and max(later) < first + 16
