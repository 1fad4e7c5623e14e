import collections
import os
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blobflow as bf
from blobflow.readers.formats.numpy.npy import array_in
from support.data_sets import npy, rows, saved
from support.databases import reading
from support.nets import host, op

X = np.arange(60, dtype=np.float32).reshape(10, 2, 3)
COLUMNS = {
    "plain": X,
    "fortran": np.asfortranarray(X),
    "strided": X[::-1, :, 1],
    "big endian": X.astype(">f4"),
    "broadcast": np.broadcast_to(X[0], X.shape),
    "wide": np.arange(10, dtype=np.uint32) + 2**31,
    "flags": X[:, 0, 0] > 20,
    "no columns": np.empty((10, 0)),
    "numbers": list(range(10)),
    "bytes": [b"%d\0" % i * i for i in range(10)],
    "text": ["é" * i for i in range(10)],
    "unicode": np.array([["é" * i, "a"] for i in range(10)]),
    "ragged": [np.full((i % 3, 2), i) for i in range(10)],
    "lists": [list(range(i % 4)) for i in range(10)],
    "words": [["a", "é"][: i % 3] for i in range(10)],
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_dict_gives_each_record_its_own_row(name, device):
    column = COLUMNS[name]
    batches = list(bf.stream({"x": column, "i": np.arange(10)}, device, batch_size=4, shuffle=True))
    order = rows(batches, "i")
    assert sorted(order) == list(range(10)) != order
    assert rows(batches, "x") == [column[i].tolist() if hasattr(column[i], "tolist") else column[i] for i in order]


def test_a_batch_is_no_view_of_the_source():
    (batch,) = bf.stream(X)
    assert list(batch) == ["field0"] and not np.shares_memory(batch["field0"], X)


@pytest.mark.parametrize(
    "source, cause",
    [
        ({}, "holds no arrays"),
        ({"x": X, "y": [1]}, "x has 10 rows, y has 1 row"),
        ({"x": 3}, 'field "x".*single int'),
        ({"x": X.astype(complex)}, "cannot hold complex128"),
        ({"x": [1, None]}, "record 1: .*not NoneType"),
        ({"x": [[1], [[2]]]}, "record 1 is"),
        ({"x": np.array([1, 2**63], np.uint64)}, "the dict at record 1: .*does not fit int64"),
        ({0: X}, "must be strings"),
        (iter([1]), "cannot stream a list_iterator(?s:.*)queue"),
        (None, "cannot stream a NoneType"),
        ([], "holds no records"),
    ],
)
def test_what_cannot_be_streamed_is_explained(source, cause):
    with pytest.raises(bf.Error, match=cause):
        list(bf.stream(source))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_opens_only_the_arrays_that_are_asked_for(tmp_path, save, device):
    save(path := tmp_path / "data.npz", x=X, y=list("abcdefghij"), test=X[:3], pickled=np.array([{}] * 10))
    (batch,) = bf.stream(path, device, fields=["y", "x"])
    assert list(batch) == ["y", "x"] and batch["y"][9] == "j" and np.array_equal(host(batch["x"]), X)
    for fields, cause in [(["x", "test"], "differ in length"), (None, "pickled Python"), (["tset"], 'mean "test"')]:
        with pytest.raises(bf.DataError, match=f"(?s)data.npz.*{cause}"):
            bf.stream(path, fields=fields)
    with pytest.raises(bf.DataError, match="cut.npz.*cut short"):
        bf.stream(saved(tmp_path / "cut.npz", path.read_bytes()[:-30]))


def test_npy_shards_are_read_in_place_by_a_net(tmp_path, device):
    for i, part in enumerate([X[:3], X[3:3], np.asfortranarray(X[3:])]):
        saved(tmp_path / f"{i}.npy", npy(part))
    source = reading("*.npy", op("Scale", "x", "x", scale=2.0), fields="x", shuffle=1)
    (batch,) = bf.stream(source, device, root=tmp_path, fields=["x", "_index", "_source"])
    assert np.array_equal(host(batch["x"]), 2 * X[batch["_index"]])
    assert batch["_source"][batch["_index"] == 4] == [b"2.npy at record 1"]
    saved(tmp_path / "3.npy", npy(X[:1].astype(np.float64)))
    with pytest.raises(bf.DataError, match="3.npy at record 0: .*float64, not float32"):
        list(bf.stream(source, root=tmp_path))


def test_a_structured_array_has_its_own_fields(tmp_path):
    table = np.array([(1, [2, 3]), (4, [5, 6])], [("id", "u1"), ("point", "f4", 2)])
    assert rows(bf.stream(saved(tmp_path / "a.npy", npy(table))), "point") == [[2, 3], [5, 6]]


def test_a_damaged_or_shrinking_npy_is_an_error(tmp_path):
    for data, cause in [(npy(X)[:-1], "cut short"), (npy(X)[:30], "damaged"), (npy(np.float32(1)), "single")]:
        with pytest.raises(bf.DataError, match=f"a.npy: .*{cause}"):
            bf.stream(saved(tmp_path / "a.npy", data))
    loop = iter(bf.stream(saved(tmp_path / "b.npy", npy(X)), batch_size=1, prefetch=0))
    next(loop)
    os.truncate(tmp_path / "b.npy", 0)
    with pytest.raises(bf.DataError, match="changed while it was being read"):
        next(loop)


class Samples:
    def __init__(self, make, count=100):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        assert type(i) is int
        return self.make(i)


Pair = collections.namedtuple("Pair", "x y")


@pytest.mark.parametrize(
    "make, last",
    [
        (lambda i: (X[0, 0] + i, i), {"field0": [99, 100, 101], "field1": 99}),
        (lambda i: [X[0, 0, :1], i], {"field0": [0], "field1": 99}),
        (lambda i: Pair(i / 2 if i % 7 else 1, str(i)), {"x": 49.5, "y": "99"}),
        (lambda i: {"a": b"\0", "b": {"c": i > 0, "d": [i] * (i % 4)}}, {"a": b"\0", "b.c": True, "b.d": [99] * 3}),
        (lambda i: np.full((1 + i % 2, 1), i), {"field0": [[99], [99]]}),
        (lambda i: [i, i], {"field0": [99, 99]}),
    ],
    ids=["tuple", "list", "named", "nested", "ragged", "numbers"],
)
def test_an_objects_samples_become_fields(make, last, device):
    batches = list(bf.stream(Samples(make), device))
    assert {name: rows(batches, name)[-1] for name in batches[0]} == last


def test_tensors_and_pictures_become_arrays():
    torch, image = pytest.importorskip("torch"), pytest.importorskip("PIL.Image")
    source = Samples(lambda i: (image.new("RGB", (2 + i, 2), (i, 0, 0)), torch.ones(2, requires_grad=True)), 3)
    source.classes = ["cat"]
    stream = bf.stream(source)
    (batch,) = stream
    assert batch["field0"][2].tolist() == [[[2, 0, 0]] * 4] * 2 and batch["field1"].tolist() == [[1, 1]] * 3
    assert stream.classes == ["cat"] and stream.net.var[0].field[0].layout == "HWC"
    assert next(iter(bf.stream(source, image="eval", size=2)))["field0"].shape == (3, 3, 2, 2)


def test_an_object_need_not_be_safe_for_threads():
    shared, busy = np.zeros(1), threading.Lock()

    def make(i):
        assert busy.acquire(blocking=False)
        shared[0] = i
        os.sched_yield()
        busy.release()
        return shared

    assert rows(bf.stream(Samples(make, 3000), batch_size=7), "field0") == [[i] for i in range(3000)]


def test_with_threads_an_object_is_called_from_several_at_once():
    both = threading.Barrier(2, timeout=60)
    source = Samples(int, 2)
    stream = bf.stream(source, batch_size=1, threads=2, prefetch=2)
    source.make = lambda i: i + 0 * both.wait()
    assert rows(stream, "field0") == [0, 1]
    both.abort()


@pytest.mark.parametrize("at", [0, 50])
@pytest.mark.parametrize(
    "bad, cause",
    [
        (lambda: 1 / 0, r"ZeroDivisionError: division by zero \(.*test_arrays.py, line"),
        (lambda: {"x": None}, "not NoneType"),
        (lambda: {"x": 0.5}, "float64, not int64"),
        (lambda: {"x": [1, 2]}, "has shape"),
        (lambda: {}, 'no field "x"'),
    ],
)
def test_a_bad_sample_is_named_and_loses_nothing_else(bad, cause, at):
    source = Samples(lambda i: bad() if i == at else {"x": i})
    if at == 0 and cause.startswith("float64"):  # among the first samples, a float makes the field one of floats
        assert rows(bf.stream(source), "x")[:2] == [0.5, 1]
        return
    with pytest.raises(bf.DataError, match=f"the Samples at record {at}: .*{cause}"):
        list(bf.stream(source))
    assert rows(bf.stream(source, on_error="skip"), "x") == [i for i in range(100) if i != at]


@pytest.mark.parametrize(
    "more, cause", [(npy(np.arange(2)), "more arrays after its first"), (bytes(8), "8 bytes after")]
)
def test_data_after_an_array_is_an_error(tmp_path, more, cause):
    data = npy(np.arange(4)) + more
    with pytest.raises(bf.DataError, match=f"a.npy.*{cause}"):
        bf.stream(saved(tmp_path / "a.npy", data))
    for compression in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(tmp_path / "a.npz", "w", compression) as archive:
            archive.writestr("x.npy", data)
        with pytest.raises(bf.DataError, match=f'field "x" of .*a.npz.*{cause}'):
            bf.stream(tmp_path / "a.npz")


def test_several_archives_in_one_npz_are_an_error(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(4))
    with pytest.raises(bf.DataError, match="holds several archives"):
        bf.stream(saved(tmp_path / "b.npz", (tmp_path / "a.npz").read_bytes() * 2))


def test_headers_are_parsed_one_at_a_time(monkeypatch):
    """Otherwise Python 3.11 may raise SystemError, and the filter that ignores NumPy's warning may stay for good."""
    read, inside, counts = np.lib.format.read_array_header_1_0, [], []

    def slowly(file):
        inside.append(file)
        time.sleep(0.005)
        counts.append(len(inside))
        inside.remove(file)
        return read(file)

    monkeypatch.setattr(np.lib.format, "read_array_header_1_0", slowly)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(array_in, [np.frombuffer(npy(np.arange(3)), np.uint8)] * 8))
    assert counts == [1] * 8
