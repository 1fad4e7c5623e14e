"""Tables at URLs keep the promises of local ones, with padding, buckets and other numbers of shards."""

from pathlib import Path

import pytest

import blobflow as bf
from support.tables import check_orders, pa, pq, records


def uploaded(place, folder, source):
    for file in filter(Path.is_file, folder.rglob("*")):
        place.put(str(file.relative_to(folder)), file.read_bytes())
    return f"{place.url}/{source.relative_to(folder)}"


@pytest.mark.parametrize("kind", ["parquet shards", "over budget", "huge row groups", "jsonl shards"])
@pytest.mark.parametrize("number", [0, *(pytest.param(number, marks=pytest.mark.slow) for number in range(1, 3))])
def test_each_record_comes_once_and_a_state_resumes_on_any_shards(web, tmp_path, kind, number):
    (folder := tmp_path / "set").mkdir()
    check_orders(kind, number, folder, lambda source: uploaded(web, folder, source))


def test_partitions_and_a_mix_with_a_local_table(web, tmp_path):
    table = pa.table({"x": [1, 2, 3], "year": [2023, 2024, 2024]})
    pq.write_to_dataset(table, tmp_path / "set/a", partition_cols=["year"])
    source = bf.mix([uploaded(web, tmp_path / "set", tmp_path / "set/a") + "/", table])
    assert sorted(records(bf.stream(source, shuffle=True)), key=str) == sorted(table.to_pylist() * 2, key=str)
