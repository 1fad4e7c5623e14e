"""Shape, GetProperty and SourceInfo."""

import numpy as np
import pytest

import blobflow as bf
from blobflow.readers.formats.caffe2.tensor_protos import encode
from support import databases
from support.cases import Case, check
from support.images import encoded
from support.nets import host, op

SHAPE_CASES = {
    "all": Case(op("Shape", "x", "y"), [(2, 0, 3)], lambda x: [2, 0, 3]),
    "scalar": Case(op("Shape", "x", "y"), [np.array(1.0)], lambda x: []),
    "strings": Case(op("Shape", "x", "y"), [np.array([b"ab", b""], object)], lambda x: [2]),
    "axes": Case(op("Shape", "x", "y", axes=[-1, 0]), [(2, 5, 3)], lambda x: [3, 2]),
    "bad axis": Case(op("Shape", "x", "y", axes=[2]), [(2, 5)], raises="axis=2 is out of range"),
    "uint32": Case(op("Shape", "x", "y", dtype="uint32"), [(2,)], raises="(?s)not uint32.*cannot hold uint32"),
    "uint8": Case(op("Shape", "x", "y", dtype=6), [(2,)], raises="must be int32, int64, float or double, not uint8"),
    "no type": Case(op("Shape", "x", "y", dtype=99), [(2,)], raises="must be int32, int64, float or double, not 99"),
}
FIELDS = {"x": (np.uint8, (3, 4, 4), "CHW"), "label": np.int32}


@pytest.mark.parametrize("case", SHAPE_CASES.values(), ids=list(SHAPE_CASES))
def test_shape(case, device):
    check(case, device)


@pytest.fixture
def path(tmp_path):
    return databases.write(tmp_path / "a.minidb", 7)


@pytest.fixture
def varied(tmp_path):
    """Record i has i + 1 rows."""
    records = [encode(np.full((i + 1, 2), i, np.float32), np.array(i, np.int32)) for i in range(5)]
    return databases.write(tmp_path / "varied.minidb", records)


def describe(net, value, **more):
    keys = {"source": "source_info", "index": "index", "valid": "valid", "layout": "layout"}
    net.output(**{name: value.property(key) for name, key in keys.items()}, short=value.source_info(), **more)


def batches(net, device=None, optimize=True):
    """The outputs of each batch as lists."""
    with bf.Workspace(device, optimize=optimize) as ws:
        return [
            {name: host(x).tolist() for name, x in batch.items()} for batch in bf.stream(net.to_proto(), workspace=ws)
        ]


def assert_describes(batch, path, records, layout=None, real=None):
    assert batch["index"] == records
    assert batch["source"] == batch["short"] == [f"{path} at key {i:08}".encode() for i in records]
    assert batch["valid"] == [i < (len(records) if real is None else real) for i in range(len(records))]
    assert len(batch["layout"]) == len(records)
    assert layout is None or batch["layout"] == [layout] * len(records)


@pytest.mark.parametrize("dtype", [None, np.int32, np.int64, np.float32, np.float64, "float"], ids=str)
def test_the_dtype_of_a_shape(dtype, path, device):
    net = bf.Net(device=device)
    shape = net.read(path, FIELDS, batch_size=4).x.shape(dtype, name="shape")
    net.output(shape)
    first, last = (batch["shape"] for batch in bf.stream(net.to_proto()))
    assert first.dtype == shape.dtype == {None: np.int64, "float": np.float32}.get(dtype, dtype)
    assert (first.tolist(), last.tolist(), shape.device) == ([4, 3, 4, 4], [3, 3, 4, 4], "cpu")


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64, "uint64"], ids=str)
def test_a_shape_cannot_be_unsigned(dtype):
    with pytest.raises(bf.NetError, match="a blob cannot hold uint"):
        bf.Net().input("x", (2,)).shape(dtype)


def ones(*shape):
    return np.ones(shape, np.float32)


PER_SAMPLE = {
    "nothing": (lambda n, x: x, b"CHW"),
    "staged": (lambda n, x: n.Relu(x * 2 - ones(3, 1, 1)), b"CHW"),
    "Transpose": (lambda n, x: n.NCHW2NHWC(x), b"HWC"),
    "FC": (lambda n, x: n.Softmax(n.FC(x, ones(5, 48), ones(5))), b""),
    "Conv": (lambda n, x: n.MaxPool(n.Conv(x, ones(2, 3, 1, 1), kernel=1), kernel=2), None),
    "Reshape, copied": (lambda n, x: n.Reshape(x, shape=(0, -1)), b""),
    "Reshape, inferred": (lambda n, x: n.Reshape(x, shape=(-1, 6, 8)), b""),
    "Reshape and back": (lambda n, x: n.Reshape(n.FlattenToVec(x), x.shape()), b""),
    "Flatten": (lambda n, x: n.ExpandDims(n.Flatten(x), dims=1), b""),
    "reduction": (lambda n, x: n.ReduceSum(x, axes=(1, 2, 3), keepdims=False), b""),
    "Concat": (lambda n, x: n.Concat(x, x * x, axis=1), None),
    "Slice": (lambda n, x: n.Slice(x, starts=(0, 1, 0, 0), ends=(-1, 2, -1, -1)), None),
    "Split": (lambda n, x: n.Split(x, axis=2, outputs=2)[1], None),
    "Dropout": (lambda n, x: n.Dropout(x, is_test=False), b"CHW"),
    "lookup": (lambda n, x: n.Gather(ones(7, 2), n["label"]), b""),
    "Gather of channels": (lambda n, x: n.Gather(x, [2, 1, 0], axis=1), None),
    "copy": (lambda n, x: x.cpu(), b"CHW"),
    "shape": (lambda n, x: x.shape(), b""),
    "index": (lambda n, x: n.Cast(x.property("index"), to="float") + 1, b""),
    "source": (lambda n, x: n.Copy(x.source_info()), b""),
    "masked": (lambda n, x: n.Mul(x, n.Cast(x.property("valid"), to="float"), broadcast=True, axis=0), b"CHW"),
    "index of a shape": (lambda n, x: x.shape().property("index") + 1, b""),
    "where valid": (lambda n, x: n.Where(n["label"].property("valid"), n["label"], -n["label"]), b""),
}


@pytest.mark.parametrize("last_batch", ["partial", "pad"])
@pytest.mark.parametrize("apply, layout", PER_SAMPLE.values(), ids=list(PER_SAMPLE))
def test_properties_survive_per_sample_operators(apply, layout, last_batch, path, device):
    net = bf.Net(device=device)
    x, label = net.read(path, FIELDS, batch_size=4, shuffle=True, last_batch=last_batch)
    describe(net, apply(net, net.Cast(x, to=np.float32)), label=label)
    first, last = batches(net)
    assert sorted(first["label"] + last["label"][:3]) == list(range(7)) != first["label"] + last["label"][:3]
    assert_describes(first, path, first["label"], layout)
    assert_describes(last, path, last["label"], layout, real=3)
    assert [first, last] == batches(net, optimize=False)


MIXING = {
    "ReduceSum": lambda n, x: n.ReduceSum(x, axes=0, keepdims=False),
    "Transpose": lambda n, x: n.Transpose(x, axes=(1, 0, 2, 3)),
    "Reshape": lambda n, x: n.Reshape(x, shape=(-1, 16)),
    "Concat": lambda n, x: n.Concat(x, x, axis=0),
    "Slice": lambda n, x: n.Slice(x, starts=(1, 0, 0, 0), ends=(-1, -1, -1, -1)),
    "Gather": lambda n, x: n.Gather(x, [3, 2, 1, 0]),
    "Tile": lambda n, x: n.Tile(x, tiles=2, axis=0),
}


@pytest.mark.parametrize("last_batch", ["partial", "drop"])
@pytest.mark.parametrize("type", MIXING)
def test_mixed_rows_are_an_error_at_check_time(type, last_batch, path):
    net = bf.Net()
    y = net.Relu(MIXING[type](net, net.Cast(net.read(path, batch_size=4, last_batch=last_batch)[0], to="float")))
    message = rf'rows of "{y}" are not those of one batch: op \d+ \({type}\) has mixed them'
    with pytest.raises(bf.NetError, match=message):
        y.source_info()
    written = bf.NetDef(op=[*net.to_proto().op, op("GetProperty", y, "valid", key="valid")])
    with pytest.raises(bf.NetError, match=message):
        bf.infer(written)
    with bf.Workspace() as ws:
        with pytest.raises(bf.NetError, match=message):
            ws.run(written)
        assert "reader" not in ws


@pytest.mark.parametrize("override", [False, True], ids=["by the net", "by the user"])
@pytest.mark.parametrize("optimize", [False, True], ids=["interpreted", "compiled"])
def test_metadata_never_copies_or_waits_for_gpu_data(override, optimize, varied, simulated, monkeypatch):
    net = bf.Net(device=None if override else "gpu")
    x, label = net.read(varied, {"x": (np.float32, (None, 2)), "label": np.int32}, batch_size=5, epochs=2)
    dense = net.Softmax(net.ExpandDims(net.Cast(label, to="float"), dims=1))
    describe(net, dense, ragged=net.Relu(x).shape(), dense=dense.shape(np.float32), label_shape=label.shape())
    waits = []
    finish = simulated.finish
    with bf.Workspace("gpu" if override else None, optimize=optimize) as ws:
        ws.run(net)  # setting a stage up waits once
        monkeypatch.setattr(simulated, "finish", lambda event: waits.append(event) or finish(event))
        ws.run(net)
        assert simulated.owns(ws.blobs[dense]) and simulated.owns(ws.blobs[x].data)
        assert all(type(ws.blobs[name]) is np.ndarray for name in net.to_proto().external_output)
        assert ws.fetch("ragged").tolist() == [[i + 1, 2] for i in range(5)]
    assert simulated.downloads == 0 and not [event for event in waits if event[0] == simulated.compute_stream]


def test_rows_beside_a_constant_of_the_batchs_size_and_rows_picked_by_themselves(path):
    net = bf.Net()
    _, label = net.read(path, FIELDS, batch_size=4, last_batch="drop")
    describe(net, label + [1, 2, 3, 4])
    assert_describes(batches(net)[0], path, [0, 1, 2, 3])
    with pytest.raises(bf.NetError, match=r"\(Gather\) has mixed them"):
        net.Gather(label, 3 - label).source_info()


def test_properties_survive_the_image_operators(tmp_path, device):
    files = [encoded(np.full((4 + i, 6, 3), i, np.uint8), "PNG") for i in range(3)]
    path = databases.write(tmp_path / "a.minidb", [encode(np.array(file, object)) for file in files])
    net = bf.Net(device=device)
    images = net.DecodeImage(net.read(path, batch_size=3))
    y = net.CropMirrorNormalize(net.RandomResizedCrop(images, size=2), mirror=net.CoinFlip())
    assert (images.layout, images.dtype, y.layout, y.dtype) == ("HWC", np.uint8, "CHW", np.float32)
    describe(net, y, shapes=images.shape(), of_decoded=images.property("index"))
    (batch,) = batches(net)
    assert_describes(batch, path, [0, 1, 2], b"CHW")
    assert (batch["shapes"], batch["of_decoded"]) == ([[4, 6, 3], [5, 6, 3], [6, 6, 3]], [0, 1, 2])


def test_skipped_records_leave_no_row(tmp_path, device):
    records = [b"\xff" if i in (1, 4, 5) else databases.record(i) for i in range(7)]
    path, net = databases.write(tmp_path / "a.minidb", records), bf.Net(device=device)
    x, _ = net.read(path, FIELDS, batch_size=2, on_error="skip", last_batch="pad")
    y = net.Cast(x, to="float") * 2
    describe(net, y, shape=y.shape(axes=0))
    for batch, expected in zip(batches(net), [[0], [2, 3], [], [6, 6]], strict=True):
        assert_describes(batch, path, expected, b"CHW", real=1 if 6 in expected else None)
        assert batch["shape"] == [len(expected)]


@pytest.mark.parametrize("through", ["reader", "database"])
def test_an_unbatched_record_is_one_row(through, path, device):
    net = bf.Net(device=device)
    source = net.CreateDB(db=path, fields=FIELDS)
    x, label = net.Read(net.CreateReader(source, batch_size=0) if through == "reader" else source)
    describe(net, net.FlattenToVec(net.Cast(x, to="float")), shape=x.shape(), of_scalar=label.property("index"))
    net.output(own=x.property("layout"))
    results = batches(net)
    for i, batch in enumerate(results):
        assert_describes(batch, path, [i], b"")
        assert (batch["shape"], batch["of_scalar"], batch["own"]) == ([3, 4, 4], [i], [b"CHW"])
    assert len(results) == 7


def test_a_ragged_batch_has_a_shape_for_each_sample(varied, device):
    net = bf.Net(device=device)
    x, _ = net.read(varied, {"x": (np.float32, (None, 2), "TC"), "label": np.int32}, batch_size=3)
    y = net.Relu(x + 1)
    assert (y.shape().spec.shape, y.layout) == (("N", 2), "TC")
    describe(net, y, shape=y.shape(), rows=y.shape(np.int32, axes=0), again=(y.shape() * 2).property("index"))
    for batch, records in zip(batches(net), [[0, 1, 2], [3, 4]], strict=True):
        assert_describes(batch, varied, records, b"TC")
        assert batch["shape"] == [[i + 1, 2] for i in records] and batch["rows"] == [[i + 1] for i in records]
        assert batch["again"] == records


def test_a_lod_batch_has_a_record_for_each_sequence(varied, device):
    net = bf.Net(device=device)
    x, _ = net.read(varied, {"x": (np.float32, (None, 2), "", 1), "label": np.int32}, batch_size=3)
    y = net.FC(net.Relu(x), ones(4, 2), ones(4))
    describe(net, y, shape=y.shape(), again=(y.property("index") + 1).property("index"))
    first, last = batches(net)
    assert last["again"] == [3, 4]
    assert_describes(first, varied, [0, 1, 2])
    assert_describes(last, varied, [3, 4])
    assert (first["shape"], last["shape"]) == ([6, 4], [9, 4])


@pytest.mark.parametrize("fields", [FIELDS, None], ids=["declared", "undeclared"])
def test_records_from_a_queue(fields, device):
    opening, net = bf.Net(), bf.Net(device=device)
    opening.CreateReader(opening.CreateBlobsQueueDB(opening.CreateBlobsQueue(name="q")), batch_size=2, name="reader")
    x, _ = net.Read(net.input("reader", kind="READER", fields=fields), outputs=2)
    describe(net, net.Flatten(net.Cast(x, to="float")))
    with bf.Workspace() as ws:
        ws.run(opening)
        ws.queue("q").put([databases.record(i) for i in range(3)])
        ws.queue("q").close()
        first, last = bf.stream(net.to_proto(), workspace=ws)
    assert (first["index"].tolist(), last["index"].tolist(), last["valid"].tolist()) == ([0, 1], [2], [True])
    assert b'"q"' in last["source"][0] and last["source"][0].endswith(b"2") and last["layout"].tolist() == [b""]


@pytest.mark.parametrize("batch_size", [0, 7])
def test_after_the_end_there_are_no_rows(batch_size, path, device):
    net = bf.Net(device=device)
    reader = net.CreateReader(net.CreateDB(db=path), batch_size=batch_size, fields=FIELDS)
    y = net.Cast(net.Read(reader, throw_eof_exp=False).x, to="float")
    describe(net, y, shape=y.shape(axes=0))
    with bf.Workspace() as ws:
        ws.run(net, iterations=7)
        batch = ws.run(net, fetch=net.to_proto().external_output)
    assert_describes({name: value.tolist() for name, value in batch.items()}, path, [])
    assert [batch[name].dtype for name in ("source", "index", "valid")] == [object, np.int64, bool]
    assert batch["shape"].tolist() == [0]


def test_two_readers_keep_their_own_records(path, varied, device):
    net = bf.Net(device=device)
    ours = net.read(path, batch_size=2, num_shards=2, shard_id=1, last_batch="drop")[1]
    theirs = net.read(varied, {"x": (np.float32, (None, 2)), "label": np.int32}, batch_size=2).label
    describe(net, ours + 0, ours=ours, theirs=(theirs + 0).source_info())
    batch = batches(net)[0]
    assert_describes(batch, path, batch["ours"])
    assert batch["ours"] != [0, 1] and batch["theirs"] == [f"{varied} at key {i:08}".encode() for i in (0, 1)]
    with pytest.raises(bf.NetError, match=r"\(Add\) has mixed them"):
        (ours + theirs).source_info()


def test_caffe2s_reader_names_the_records_that_it_wraps_around_to(path, device):
    net = bf.Net(device=device)
    describe(net, net.TensorProtosDBInput(net.CreateDB(db=path), batch_size=5)[0])
    with bf.Workspace() as ws:
        batch = ws.run(net, iterations=2, fetch=net.to_proto().external_output)
    assert_describes({name: value.tolist() for name, value in batch.items()}, path, [5, 6, 0, 1, 2])


@pytest.mark.parametrize(
    "shape, layout, expected",
    [((2, 3), "C", [b"C"] * 2), ((2, 3), "HW", [b"HW"]), ((2,), "", [b""] * 2), ((), "", [b""])],
)
def test_the_layout_of_a_fed_blob(shape, layout, expected, device):
    net = bf.Net()
    asked = net.Relu(net.input("x", shape, layout=layout)).property("layout")
    with bf.Workspace(device) as ws:
        ws.feed("x", ones(*shape))
        assert ws.run(net, fetch=asked)[asked].tolist() == expected
