"""Shuffling by row groups: each record once, exact resumption, good mixing, and memory within the budget."""

import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import blobflow as bf
from blobflow.readers.formats.tables import scratch
from blobflow.readers.formats.tables.sources.parquet.file import ParquetFile
from support.command import ENVIRONMENT
from support.data_sets import rows
from support.nets import host
from support.tables import FILES, IN_MEMORY, check_orders, ids_of, numbered, pa, parquet

KINDS = [*FILES, *IN_MEMORY, "csv", "raw", "over budget", "huge row groups", "mix"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_record_comes_once_and_a_state_resumes_on_any_shards(kind, tmp_path):
    for number in range(2):
        check_orders(kind, number, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_many_more_cases(kind, tmp_path):
    for number in range(2, 5):
        check_orders(kind, number, tmp_path)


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


@pytest.mark.parametrize("buffer_mb", [1, 64])
def test_a_shuffled_row_keeps_its_columns_together(buffer_mb, tmp_path, device):
    i = np.arange(30_000)
    columns = {name: (i % 101).astype(name) for name in ("int8", "uint16", "float32", "int64")} | {"flag": i % 3 == 0}
    columns |= {"triple": np.stack([i, -i, i], 1).astype(np.int32), "row": np.repeat(i[:, None], 20, 1)}
    table = {name: pa.FixedShapeTensorArray.from_numpy_ndarray(a) if a.ndim > 1 else a for name, a in columns.items()}
    table |= {"i": i, "rare": pa.array(i, mask=i == 7), "ids": [[n] * (n % 4) for n in i.tolist()]}
    columns["rare"], fields = np.where(i == 7, -1, i), [*columns, "i", "ids", {"name": "rare", "default": -1}]
    path, seen = parquet(tmp_path / "a.parquet", table, 4000), []
    for batch in bf.stream(
        path, device, fields=fields, shuffle=True, buffer_mb=buffer_mb, batch_size=999, pad={"ids": -1}
    ):
        own = host(batch["i"])
        assert all(np.array_equal(host(batch[name]), column[own]) for name, column in columns.items())
        assert np.array_equal(host(batch["ids"]), np.where(np.arange(3) < own[:, None] % 4, own[:, None], -1))
        seen += own.tolist()
    assert seen != sorted(seen) == i.tolist()


@pytest.mark.parametrize("keywords", [{}, {"pad": {"ids": 0}}])
def test_map_takes_a_ragged_column_that_it_may_change(keywords, tmp_path):
    def doubled(sample, rng):
        sample["ids"] *= 2
        return {"ids": sample["ids"], "total": sample["ids"].sum(), "i": sample["i"]}

    stream = bf.stream(parquet(tmp_path / "a.parquet", numbered(50), 7), map=doubled, shuffle=True, **keywords)
    for (batch,) in (stream, stream):
        assert batch["total"].tolist() == [2 * sum(ids_of(i)) for i in batch["i"].tolist()]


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


@pytest.mark.skipif(sys.platform != "linux", reason="it writes to /dev/full")
def test_a_full_temporary_folder_is_an_error(tmp_path, monkeypatch):
    class Full(scratch._Segment):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            with open("/dev/full", "wb") as full:
                os.dup2(full.fileno(), self.descriptor)

    monkeypatch.setattr(scratch, "_Segment", Full)
    with pytest.raises(bf.DataError, match="in a temporary file: No space left"):
        next(iter(bf.stream(sorted_by_label(tmp_path / "a.parquet", 8000), shuffle=True, buffer_mb=1)))


MEASURED = """
import sys, blobflow as bf
def resident():
    return int(open("/proc/self/status").read().split("VmRSS:")[1].split()[0]) >> 10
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
