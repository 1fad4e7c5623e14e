import os
import resource
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import blobflow as bf
from blobflow.proto.tensors import DATA_TYPES, STRING, from_array, string_array
from blobflow.readers.formats.caffe2.description import notes_in
from blobflow.readers.formats.caffe2.encoding import Encoder
from blobflow.readers.formats.databases.minidb import write_minidb
from blobflow.readers.formats.location import Location
from blobflow.runtime.system.sandbox import PathSandbox
from support.command import ENVIRONMENT
from support.databases import declare, labels, reading
from support.nets import net, op
from support.real_caffe2 import needs_caffe2, run_caffe2

NUMBERS = [dtype for dtype in DATA_TYPES if dtype != STRING]
both = pytest.mark.parametrize("name", ["a.lmdb", "a.minidb"])


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def items(name):
    return list(Location(PathSandbox(), name).open().items())


def read(source, **keywords):
    (batch,) = bf.stream(source, batch_size=1 << 16, **keywords)
    return batch


def numbered(count, first=0):
    return {"label": np.arange(first, first + count, dtype=np.int32)}


@st.composite
def columns(draw):
    dtype, rank = draw(st.sampled_from(list(DATA_TYPES))), draw(st.integers(0, 3))
    shapes = arrays.array_shapes(min_dims=rank, max_dims=rank, min_side=0, max_side=6)
    ragged = rank and draw(st.booleans())
    elements = st.binary(max_size=200) if dtype == STRING else None
    rows = draw(st.lists(shapes, min_size=3, max_size=3)) if ragged else [draw(shapes)] * 3
    samples = [draw(arrays.arrays(dtype, shape, elements=elements)) for shape in rows]
    return samples, bf.TensorList.of(samples) if ragged else np.stack(samples)


@given(st.lists(columns(), min_size=1, max_size=3))
def test_records_are_what_protobuf_would_write(drawn):
    fields = tuple(bf.Field(f"é{i}", rows[0].dtype, rows[0].shape) for i, (rows, _) in enumerate(drawn))
    for row, record in enumerate(Encoder(fields).encode([column for _, column in drawn])):
        expected = [from_array(rows[row]) for rows, _ in drawn]
        found = bf.TensorProtos.FromString(record).protos
        assert [t.SerializeToString() for t in found] == [t.SerializeToString() for t in expected]
        assert notes_in(record).HasField("checksum")


@both
def test_all_that_describes_a_field_comes_back(name):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 3, 2, 2), np.uint8)
    tokens = [[-1, 1 << 40]] * 11 + [[]]
    fields = [
        {"name": "image", "dims": [3, 2, 2], "layout": "CHW"},
        {"name": "label", "dtype": "int32"},
        {"name": "tokens", "dims": [-1]},
        {"name": "rows", "dtype": "float32", "dims": [2], "lod_level": 1},
        "title",
        "raw",
        {"name": "weight", "dtype": "float32", "default": 0.5},
    ]
    with bf.Writer(name, fields=fields, classes=["ant", "b\udcffe"]) as writer:
        for i in range(12):
            rows = np.ones((i, 2))
            writer.add({"label": i, "image": pixels[i], "tokens": tokens[i], "rows": rows, "title": "é", "raw": b"\0"})
    stream = bf.stream(name)
    (batch,) = stream
    assert list(batch) == ["image", "label", "tokens", "rows", "title", "raw", "weight"]
    assert stream.classes == ["ant", "b\udcffe"] and stream.specs["image"].layout == "CHW"
    assert (batch["image"] == pixels).all() and batch["label"].dtype == np.int32 and labels([batch]) == list(range(12))
    assert [row.tolist() for row in batch["tokens"]] == tokens
    assert isinstance(batch["rows"], bf.LoDTensor) and [len(rows) for rows in batch["rows"]] == list(range(12))
    assert (batch["title"][3], batch["raw"][3], batch["weight"][3]) == ("é", b"\0", 0.5)
    for number, keywords in enumerate([{}, {"batch_size": 5, "last_batch": "pad"}]):
        assert bf.write_db(name, f"{number}.minidb", **keywords) == 12
        assert items(f"{number}.minidb") == items(name)
    bf.write_db(name, "single.minidb", batch_size=0)
    assert [row.tolist() for row in read("single.minidb")["rows"]] == [row.tolist() for row in batch["rows"]]


@both
def test_records_and_batches_keep_their_order_as_the_map_grows(name):
    x, reused = np.zeros((5000, 4000), np.uint8), np.zeros(4000, np.uint8)
    with bf.Writer(name) as writer:
        for i in range(11):
            reused[:] = i
            writer.add({"x": reused, "label": np.int32(i)})
        writer.add_batch({"x": x, **numbered(5000, 11)})
        writer.add({"x": reused, "label": 5011})
        assert len(writer) == 5012 and not os.path.exists(name)
    batch = read(name)
    assert labels([batch]) == list(range(5012)) and batch["x"][:11, -1].tolist() == list(range(11))
    assert os.listdir() == [name]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"x": np.zeros(3, np.float32), "label": 1}, r'"x" has shape \(3,\), not \(2,\)\n.*"dims": \[-1\]'),
        ({"x": np.zeros((2, 1), np.float32), "label": 1}, "one rank"),
        ({"x": np.zeros(2), "label": 1}, "dtype float64, not float32"),
        ({"x": np.zeros(2, np.float32), "label": 1.5}, "dtype float64, not int32"),
        ({"x": np.zeros(2, np.float32), "label": 1 << 31}, "does not fit int32"),
        ({"x": np.zeros(2, np.float32), "label": None}, "not NoneType"),
        ({"x": np.zeros(2, np.float32)}, "has the fields x, but the database has x, label"),
        ({"x": np.zeros(2, np.float32), "label": 1, "y": 1}, "has the fields x, label, y"),
    ],
)
def test_what_does_not_fit_the_first_record_is_refused_and_loses_nothing(record, cause):
    with bf.Writer("a.minidb") as writer:
        writer.add({"x": np.zeros(2, np.float32), "label": np.int32(0)})
        with pytest.raises(bf.DataError, match=f"record 1 of a.minidb: .*(?s:.*){cause}"):
            writer.add(record)
        with pytest.raises(bf.DataError, match=f"from record 1 of a.minidb: .*(?s:.*){cause}"):
            writer.add_batch({name: [value, value] for name, value in record.items()})
        writer.add({"x": [1, 2], "label": 1})
    assert labels(bf.stream("a.minidb")) == [0, 1]


@pytest.mark.parametrize(
    ("source", "keywords", "cause"),
    [
        (iter([]), {}, "no records"),
        ({"x": [1, 2], "y": [1]}, {}, "x has 2 rows, y has 1 row"),
        ({"\udcff": [1]}, {}, "cannot be named"),
        (iter([{"x": 1}]), {}, "single int"),
        ([{"x": np.zeros(2), "y": np.zeros(2)}], {}, "records or batches"),
        ([{"x": []}], {"batched": False}, 'dtype of field "x"'),
        ([{"x": 1e9}], {"batched": False, "fields": {"name": "x", "dtype": "float16"}}, "does not fit float16"),
        ([{"x": bf.LoDTensor.checked(np.zeros(3), [[0, 2], [0, 1, 3]])}], {"batched": True}, "different lengths"),
        ([{"x": bf.TensorList(np.zeros(1), np.array([[9]]))}], {"batched": True}, "do not add up"),
        (numbered(2), {"epochs": 0}, "never ends"),
        (iter([numbered(2)]), {"shuffle": True}, "would go to bf.stream"),
        (numbered(2), {"db_type": "leveldb"}, "unknown db_type"),
        (3, {}, "cannot write a int"),
    ],
)
def test_bad_sources(source, keywords, cause):
    with pytest.raises(bf.Error, match=cause):
        bf.write_db(source, "a.lmdb", **keywords)
    assert os.listdir() == []


def test_every_kind_of_source(device):
    data, records = numbered(7), [{"label": np.int32(i)} for i in range(7)]
    bf.write_db(data, "first.minidb")
    sources = [
        (records, {}),
        (iter(records), {"batched": False}),
        (iter([numbered(0), numbered(3), numbered(4, 3)]), {}),
        (list(bf.stream(data, device, batch_size=2)), {"batched": True}),
        (bf.stream(data, device, batch_size=3, last_batch="pad", fields=["label", "_index"]), {}),
        (reading("first.minidb", fields="label"), {}),
    ]
    for source, keywords in sources:
        assert bf.write_db(source, "b.minidb", overwrite=True, **keywords) == 7
        assert items("b.minidb") == items("first.minidb")


def test_pytorch_loaders_and_data_sets():
    torch = pytest.importorskip("torch")
    data = torch.utils.data.TensorDataset(torch.rand(5, 2), torch.arange(5))
    bf.write_db(data, "a.minidb")
    bf.write_db(torch.utils.data.DataLoader(data, batch_size=2), "b.minidb")
    assert items("a.minidb") == items("b.minidb") and (read("a.minidb")["field0"] == data.tensors[0].numpy()).all()


def test_sources_go_into_the_keys_and_skipped_records_are_told():
    bf.write_db(iter([{"label": [1, 2], "_source": ["b.jpg", "a" * 600]}]), "a.lmdb")
    assert [key for key, _ in items("a.lmdb")] == [b"0000000000_b.jpg", b"0000000001_" + b"a" * 500]
    write_minidb("bad.minidb", [*items("a.lmdb"), (b"k", b"junk")])
    with pytest.warns(bf.NetWarning, match="lacks 1 bad record: bad.minidb at key k"):
        assert bf.write_db("bad.minidb", "b.lmdb", on_error="skip") == 2


@both
def test_an_earlier_database_stays_unless_asked_and_until_the_new_one_is_whole(name):
    bf.write_db(numbered(3), name)
    with pytest.raises(bf.DataError, match="already there"):
        bf.Writer(name)
    with pytest.raises(FileNotFoundError, match="mine"), bf.Writer(name, overwrite=True) as writer:
        writer.add_batch(numbered(9000))
        raise FileNotFoundError("mine")
    bf.Writer(name, overwrite=True).add_batch(numbered(5))  # and never closed
    assert labels(bf.stream(name)) == [0, 1, 2] and os.listdir() == [name]
    bf.write_db(numbered(2, 5), name, overwrite=True)
    assert labels(bf.stream(name)) == [5, 6]
    with pytest.raises(bf.DataError, match="already there"), bf.Writer(f"b{name}") as writer:
        writer.add_batch(numbered(1))
        bf.write_db(numbered(2), f"b{name}")
    assert labels(bf.stream(f"b{name}")) == [0, 1]
    with pytest.raises(bf.Closed):
        writer.add(numbered(1))


def test_the_source_and_other_folders_are_safe(tmp_path):
    bf.write_db(numbered(3), "a.lmdb")
    os.symlink("a.lmdb", "link.lmdb")
    before = items("a.lmdb")
    for source, target in [
        ("a.lmdb", "./a.lmdb"),
        ("a.lmdb", "link.lmdb"),
        ("a.lmdb/data.mdb", "a.lmdb"),
        ("a.lmdb", "a.lmdb/b.lmdb"),
        ("a*.lmdb", "a.lmdb"),
        (bf.stream(reading("link.lmdb", fields="label")), "a.lmdb"),
    ]:
        with pytest.raises(bf.DataError, match="would change the source"):
            bf.write_db(source, target, overwrite=True)
    with pytest.raises(bf.DataError, match="other things than an LMDB"):
        bf.write_db(numbered(1), tmp_path, db_type="lmdb", overwrite=True)
    assert items("a.lmdb") == before


@both
def test_a_full_disk_leaves_nothing_even_if_the_error_is_caught(name):
    bf.write_db({"x": np.zeros((2, 9), np.uint8)}, name)  # compiles what the other process cannot save
    script = f"""
import numpy as np, blobflow as bf
with bf.Writer({name!r}, overwrite=True) as writer:
    try:
        writer.add_batch(np.zeros((5000, 1000), np.uint8))
    except bf.DataError as error:
        print(error)
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | ENVIRONMENT,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)),
        capture_output=True,
        text=True,
    )
    assert done.stdout.startswith(f"cannot write {name}") and "has failed, and wrote nothing" in done.stderr
    assert os.listdir() == [name] and len(items(name)) == 2


def test_threads_may_share_a_writer():
    with bf.Writer("a.lmdb") as writer:
        work = [lambda i=i: [writer.add({"label": j}) for j in range(i, 10_000, 4)] for i in range(4)]
        threads = [threading.Thread(target=function) for function in work]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
    assert sorted(labels(bf.stream("a.lmdb"))) == list(range(10_000))


def test_shards_must_agree_and_a_declaration_goes_by_name():
    x, y = np.zeros(2, np.float32), np.ones(2, np.float32)
    bf.write_db({"x": x, "y": y}, "a0.minidb", classes=["ant"])
    bf.write_db({"y": y, "x": x}, "a1.minidb", classes=["ant"])
    bf.write_db({"x": x, "y": y}, "a2.minidb", classes=["bee"])
    with pytest.raises(bf.DataError, match="a0.minidb has the fields x, y, but a1.minidb has y, x"):
        bf.stream("a[01].minidb")
    with pytest.raises(bf.DataError, match="has the classes ant, but a2.minidb has bee"):
        bf.stream("a[02].minidb")
    swapped = declare('name: "y" dtype: FLOAT', 'name: "x" dtype: FLOAT')
    (batch,) = bf.stream(reading("a0.minidb", fields="y x", var=swapped))
    assert (batch["y"].tolist(), batch["x"].tolist()) == ([1, 1], [0, 0])
    bf.write_db({"t": [[1], [2]]}, "b0.minidb")
    bf.write_db({"t": [[3], [4, 5]]}, "b1.minidb")
    assert [row.tolist() for row in read("b?.minidb")["t"]] == [[1], [2], [3], [4, 5]]


def test_a_damaged_description_is_not_believed(tmp_path):
    bf.write_db(numbered(2), "a.minidb", classes=["cat"])
    (tmp_path / "b.minidb").write_bytes((tmp_path / "a.minidb").read_bytes().replace(b"cat", b"bat"))
    with pytest.warns(bf.NetWarning, match="class names"):
        stream = bf.stream("b.minidb", on_error="skip")
    assert stream.classes == [] and [batch["field0"].tolist() for batch in stream] == [[1]]


def test_caffe2s_operators_take_it():
    pixels = np.random.default_rng(0).integers(0, 256, (3, 4, 4, 3), np.uint8)
    bf.write_db({"image": pixels, **numbered(3)}, "a.lmdb", classes=["a", "b", "c"])
    with bf.Workspace() as ws:
        ws.run(net(op("CreateDB", "", "db", db="a.lmdb")))
        ws.run(net(op("ImageInput", "db", "x y", batch_size=3, crop=4, scale=4, is_test=1)))
        ws.run(net(op("TensorProtosDBInput", "db", "raw label", batch_size=3)))
        assert (ws.fetch("x") == pixels).all() and (ws.fetch("raw") == pixels).all()


@needs_caffe2
def test_real_caffe2_reads_every_dtype(tmp_path):
    rng = np.random.default_rng(0)
    dense = {dtype.name: rng.integers(-200, 200, (4, 2, 3)).astype(dtype) for dtype in NUMBERS}
    dense |= {f"one_{name}": array[:, 0, 0] for name, array in dense.items()}
    dense |= {f"no_{dtype.name}": np.empty((4, 0), dtype) for dtype in NUMBERS}
    np.savez("dense.npz", **dense)
    bf.write_db({**dense, "s": string_array([b"a\0", b"", b"\xff", b"d"])}, "dense.minidb", classes=["a"])
    bf.write_db({"tokens": [[1], [], [-2, 3]], "words": [["a"], ["b", "é"], []]}, "ragged.minidb")
    script = """
def reader(path, outputs, batch_size):
    workspace.RunOperatorOnce(core.CreateOperator("CreateDB", [], [path], db=path, db_type="minidb"))
    net = core.Net("read")
    net.TensorProtosDBInput([path], outputs, batch_size=batch_size)
    workspace.CreateNet(net)
    return net
dense = np.load("dense.npz")
workspace.RunNet(reader("dense.minidb", [*dense.files, "s"], 4))
for name in dense.files:
    found = workspace.FetchBlob(name)
    assert found.dtype == dense[name].dtype and np.array_equal(found, dense[name]), name
assert workspace.FetchBlob("s").tolist() == [b"a\\0", b"", b"\\xff", b"d"]
net = reader("ragged.minidb", ["tokens", "words"], 0)
for expected in [[[1], [b"a"]], [[], [b"b", "é".encode()]], [[-2, 3], []]]:
    workspace.RunNet(net)
    assert [workspace.FetchBlob(name).tolist() for name in ("tokens", "words")] == expected
"""
    run_caffe2(script, tmp_path)
