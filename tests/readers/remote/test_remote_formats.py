"""A URL works wherever a path does: for each format, each option of a stream, and the command."""

import contextlib
import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest

import blobflow as bf
from support import images
from support.command import blobflow  # noqa: F401
from support.data_sets import example, rows, saved, tar
from support.servers import all_numbers, shard


def write_tfrecords():
    for n in range(3):
        saved(Path(f"set/{n}.tfrecord.gz"), gzip.compress(shard(range(4 * n, 4 * n + 4))))
    return "set/*.tfrecord.gz"


def write_tars():
    for n in range(3):
        saved(Path(f"set/{n}/a b.tar"), shard(range(4 * n, 4 * n + 4), "tar"))
    return "set/{0..2}/a b.tar"


def write_lmdb():
    bf.write_db({"x": np.arange(24.0).reshape(12, 2)}, "set/a.lmdb")
    return "set/a.lmdb"


def write_written_shards():
    for n in range(3):
        bf.write_db({"x": np.arange(4) + 4 * n}, f"set/{n}.minidb")
    return "set/*.minidb"


def write_arrays():
    for n in range(3):
        np.savez(f"set/{n}.npz", x=np.arange(4) + 4 * n, y=np.full((4, 3), n, np.float32))
    return "set/*.npz"


def write_images():
    images.folder(Path("set/photos"), 9)
    return "set/photos/"


def tables():
    """Three shards of a table, whose text and lists differ in length."""
    pa = pytest.importorskip("pyarrow")
    for n, numbers in enumerate([range(5), range(5, 7), range(7, 12)]):
        yield n, pa.Table.from_pylist([{"i": i, "text": "a" * (i + 1), "ids": [i] * (1 + i % 3)} for i in numbers])


def write_parquet():
    for n, table in tables():
        pytest.importorskip("pyarrow.parquet").write_table(table, f"set/{n}.parquet", row_group_size=2)
    return "set"


def write_arrow():
    for n, table in tables():
        pytest.importorskip("pyarrow.feather").write_feather(table, f"set/{n}.arrow")
    return "set/*.arrow"


def write_csv():
    for n, table in tables():
        pytest.importorskip("pyarrow.csv").write_csv(table.drop(["ids"]), f"set/{n}.csv")
    return "set/*.csv"


def write_json_lines():
    for n, table in tables():
        Path(f"set/{n}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in table.to_pylist()))
    return "set/*.jsonl"


def write_hdf5():
    for n in range(3):
        with pytest.importorskip("h5py").File(f"set/{n}.h5", "w") as file:
            file["x"] = np.arange(4) + 4 * n
    return "set/*.h5"


WRITERS = [function for name, function in globals().items() if name.startswith("write_")]


def upload(place):
    for file in filter(Path.is_file, Path("set").rglob("*")):
        place.put(str(file), file.read_bytes())


def columns(source, **keywords):
    with bf.stream(source, batch_size=5, **keywords) as stream:
        batches = list(stream)
        return len(stream), stream.classes, {name: rows(batches, name) for name in batches[0]}


@pytest.mark.parametrize("write", WRITERS)
def test_a_format_reads_as_from_a_disk(place, write):
    os.mkdir("set")
    name = write()
    upload(place)
    url, expected = f"{place.url}/{name}", columns(name)
    assert columns(url) == expected
    ranks = [columns(url, shuffle=True, last_batch="even", num_shards=2, shard_id=rank)[2] for rank in range(2)]
    assert sorted(map(str, records(*ranks))) == sorted(map(str, records(expected[2])))


@pytest.mark.parametrize("write", WRITERS)
def test_a_mix_has_all_the_files_of_a_remote_source(web, write):
    os.mkdir("set")
    name = write()
    upload(web)
    assert columns(bf.mix([f"{web.url}/{name}", name])) == columns(bf.mix([name, name]))


def records(*tables):
    return [record for table in tables for record in zip(*table.values(), strict=True)]


def test_raw_records_are_counted_as_they_are_declared(web):
    for n in range(3):
        web.put(f"{n}.bin", np.arange(12 * n, 12 * n + 12, dtype=np.uint16).tobytes())
    for width in (4, 6):
        fields = [{"name": "ids", "dtype": "uint16", "dims": [width]}]
        read = columns(f"{web.url}/*.bin", db_type="raw", fields=fields, shuffle=True)[2]
        assert sorted(read["ids"]) == np.arange(36).reshape(-1, width).tolist()


def test_a_later_shard_of_another_type_is_not_misread(web):
    pytest.importorskip("pyarrow")
    web.put("0.csv", b"x,y\n1,2\n")
    web.put("1.csv", b"x,y\n1.5,2\n")
    with pytest.raises(bf.DataError, match="1.csv"):
        columns(f"{web.url}/*.csv")
    assert columns(f"{web.url}/*.csv", fields=[{"name": "x", "dtype": "float32"}])[2] == {"x": [1, 1.5]}


def test_only_the_asked_columns_of_a_ranks_row_groups_are_fetched(place):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    noise = [np.random.default_rng(i).bytes(4000) for i in range(2000)]
    parquet.write_table(pa.table({"i": range(2000), "noise": noise}), "a.parquet", row_group_size=250)
    place.put("a.parquet", data := Path("a.parquet").read_bytes())
    place.server.fail("cut", 503)
    assert columns(f"{place.url}/a.parquet", fields=["i"])[2] == {"i": list(range(2000))}
    assert sum(size for _, size in place.server.sent) < len(data) / 4
    read = columns(f"{place.url}/a.parquet", num_shards=4, shard_id=1, shuffle=True)[2]
    assert read["noise"] == [noise[i] for i in read["i"]] and len(set(read["i"])) == 500
    assert sum(size for _, size in place.server.sent) < len(data) * 0.6


def test_a_tables_paths_start_at_its_url_and_stay_below_it(place):
    pytest.importorskip("pyarrow")
    for key in ("set/photos/a b.png", "private.png"):
        place.put(key, images.encoded(images.picture(0)))
    place.put("set/good.csv", b"image,label\nphotos/a b.png,1\n")
    place.put("set/bad.csv", b"image,label\n../private.png,1\n")
    (batch,) = bf.stream(f"{place.url}/set/good.csv", image="eval", size=8)
    assert batch["image"].shape == (1, 3, 8, 8)
    with pytest.raises(bf.DataError, match="may not be read"):
        list(bf.stream(f"{place.url}/set/bad.csv", image="eval", size=8))


@pytest.mark.parametrize(
    "keywords",
    [
        {"indices": [11, 0, 5]},
        {"weights": range(12)},
        {"cache": 1, "shuffle": True},
        {"bucket": "ids", "pad": {"ids": 0}},
        {"pad": {"ids": 0}},
        {"fields": ["i"]},
        {"map": lambda sample, rng: {"n": np.ones(int(sample["i"].item()) + 1)}, "max_tokens": 30, "pad": {"n": 0}},
        {"map": lambda sample, rng: {"n": sample["i"] + 1}, "processes": 1},
    ],
    ids=lambda keywords: "-".join(keywords),
)
def test_an_option_works_as_on_a_disk(web, keywords):
    for n, numbers in enumerate([range(6), range(6, 7), range(7, 12)]):
        saved(Path(f"set/{n}.tfrecord"), b"".join(example(i=i, ids=[i] * (2 + i % 3)) for i in numbers))
    upload(web)
    assert columns(f"{web.url}/set/*.tfrecord", **keywords) == columns("set/*.tfrecord", **keywords)


def test_a_map_and_a_checkpoint_download_no_more_than_the_stream(web):
    with bf.stream(
        web.shards([10] * 40), batch_size=5, map=lambda sample, rng: sample, workspace=bf.Workspace()
    ) as stream:
        next(iter(stream))
        stream.workspace.save("checkpoint")
    assert 39 not in web.shards_fetched()


def test_lists_and_mixes_take_urls_beside_paths(web):
    url, local = web.shards([3, 3]), saved(Path("local.tfrecord"), shard(range(6, 9)))
    assert all_numbers(bf.stream([url, str(local)])) == list(range(9))
    assert sorted(all_numbers(bf.stream(bf.mix([url, local])))) == list(range(9))


def test_a_list_of_signed_urls_names_files(web):
    web.shards([3, 3])
    signed = [f"{web.url}/part-0{n}.tfrecord?X-Amz-Signature={n}" for n in range(2)]
    assert all_numbers(bf.stream(signed)) == list(range(6))


def test_other_urls_in_a_list_stay_records(web):
    urls = [f"{web.url}/page", f"{web.url}/../other"]
    assert [len(*batch.values()) for batch in bf.stream(urls)] == [2] and not web.server.requests


def test_a_bad_record_is_named_by_its_url_and_can_be_skipped(web):
    url = web.shards([4] * 3)
    web.put("part-01.tfrecord", shard([4, 5]) + example(i=1.5, bin=b"x") + shard([7]))
    with pytest.raises(bf.DataError, match=f"{web.url}/part-01.tfrecord"):
        list(bf.stream(url, shuffle=True))
    with bf.stream(url, on_error="skip", shuffle=True) as stream:
        assert sorted(all_numbers(stream)) == [*range(6), *range(7, 12)] and len(stream.skipped) == 1


def test_the_length_of_a_large_set_is_known_after_an_epoch(web, monkeypatch):
    monkeypatch.setattr("blobflow.readers.remote.order.COUNTED_BYTES", 100)
    url = web.shards([10] * 30)
    with bf.stream(url, batch_size=10) as stream:
        with pytest.raises(TypeError, match="not known until"):
            len(stream)
        assert len(list(stream)) == 30
    assert len(bf.stream(url, batch_size=10)) == 30


def test_a_forked_process_reads_a_bucket(s3):
    data = pytest.importorskip("torch.utils.data")
    stream = bf.stream(s3.shards([5] * 8), batch_size=5, shard="auto", fields=["i"])

    class Batches(data.IterableDataset):
        def __iter__(self):
            return iter(stream)

    loader = data.DataLoader(Batches(), batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert sorted(i for batch in loader for i in batch["i"].ravel().tolist()) == list(range(40))


def test_the_command_reads_urls(place, blobflow, monkeypatch):  # noqa: F811
    url = place.shards([4] * 5, "tar")
    status, out, errors = blobflow("db", "info", url, "--json")
    assert status == 0 and json.loads(out).items() >= {"records": 20, "files": 5, "db_type": "tar"}.items(), errors
    assert "is sound: 20 records" in blobflow("db", "verify", url)[1]
    assert "part-00.tar" in blobflow("db", "head", url)[1]
    status, _, errors = blobflow("db", "convert", url, "copy.lmdb")
    assert status == 0, errors
    assert all_numbers(bf.stream("copy.lmdb")) == list(range(20))


def test_a_short_run_fetches_little(web, blobflow):  # noqa: F811
    Path("net.pbtxt").write_text(blobflow("db", "info", web.shards([100], "tar"), "--net")[1])
    web.shards([100] * 20, "tar")
    assert blobflow("run", "net.pbtxt", "-n", 1, "--allow-url", web.url, "--device", "cpu")[0] == 0
    assert len(web.shards_fetched()) < 20


def test_info_estimates_the_records_of_a_large_set(web, blobflow, monkeypatch):  # noqa: F811
    monkeypatch.setattr("blobflow.readers.formats.remote.file_set.COUNTED_BYTES", 100)
    assert "about 20" in blobflow("db", "info", web.shards([4] * 5, "tar"))[1] and web.shards_fetched() == {0}


@pytest.mark.parametrize(
    ("folders", "are_splits"),
    [(["my_train/cat", "my_val/cat"], True), (["train/cat", "test"], True), (["train/steam", "car/red"], False)],
)
def test_splits_are_told_from_classes_as_on_a_disk(place, folders, are_splits):
    for folder in folders:
        saved(Path(f"set/{folder}/0.jpg"), picture := images.encoded(images.picture(0)))
        place.put(f"set/{folder}/0.jpg", picture)
    for name in ("set", f"{place.url}/set/"):
        with pytest.raises(bf.DataError, match="holds splits") if are_splits else contextlib.nullcontext():
            assert len(bf.stream(name, batch_size=1)) == 2


def test_a_model_scores_remote_images(web, blobflow, monkeypatch):  # noqa: F811
    monkeypatch.setattr("blobflow.readers.remote.order.COUNTED_BYTES", 100)
    for n in range(3):
        web.put(f"{n}.tar", tar([(f"{n}-{i}.jpg", images.encoded(images.picture(i))) for i in range(2)]))
    net = bf.Net()
    scores = net.AveragePool(net.input("data", (None, 3, 8, 8)), global_pooling=1, name="scores")
    with bf.Workspace() as ws:
        bf.extract_model(net, ws, inputs="data", outputs=scores).save("model")
    status, _, errors = blobflow("run", "model", "--data", f"{web.url}/*.tar", "--image", "eval", "--device", "cpu")
    assert status == 0 and "scored 6 records" in errors, errors
    assert blobflow("db", "preview", f"{web.url}/*.tar", "--output", "sheet.png")[0] == 0


def test_an_empty_compressed_shard_of_a_table_is_passed_over(web):
    pytest.importorskip("pyarrow")
    for n, text in enumerate([b'{"x": 1}\n', b"", b'{"x": 2}\n']):
        saved(Path(f"set/{n}.jsonl.gz"), gzip.compress(text))
    upload(web)
    assert columns("set/*.jsonl.gz")[2] == columns(f"{web.url}/set/*.jsonl.gz")[2] == {"x": [1, 2]}
