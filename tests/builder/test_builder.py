"""bf.Net: what it writes, and that each mistake is raised by the call that makes it."""

import pickle

import numpy as np
import pytest

import blobflow as bf
from blobflow.builder import draft as builder
from blobflow.proto.tensors import DATA_TYPES, STRING
from support import databases, nets
from support.nets import host

rng = np.random.default_rng(0)
X, W, B = (rng.standard_normal(shape).astype(np.float32) for shape in [(4, 3), (5, 3), (5,)])


def run(net, *fetch, device=None, **feeds):
    with bf.Workspace(device) as ws:
        for name, value in feeds.items():
            ws.feed(name, value)
        ws.run(net)
        results = [ws.fetch(name) for name in fetch]
    return results[0] if len(results) == 1 else results


def types(net):
    return [op.type for op in net.to_proto().op]


def test_a_net_runs_and_its_values_are_their_names(device):
    net = bf.Net("mlp", device)
    x = net.input("x", (None, 3))
    y = net.Scale(net.Relu(net.FC(x, W, B)), scale=2)
    assert (y.dtype, y.spec.shape, y.device) == (np.float32, ("N", 5), "cpu" if device == "cpu" else "gpu:0")
    with bf.Workspace() as ws:
        ws.feed(x, X)
        fetched = ws.run(net, fetch=y)
        np.testing.assert_allclose(ws.fetch(y), 2 * np.maximum(X @ W.T + B, 0), rtol=1e-5)
    assert list(fetched) == [y.name]
    assert [type(name) for name in pickle.loads(pickle.dumps(fetched))] == [str]


def test_a_net_goes_wherever_a_netdef_does(tmp_path):
    net = bf.Net()
    x, label = net.read(databases.write(tmp_path / "a.minidb", 5), batch_size=2)
    net.output(label=label, x=net.Cast(x, to=np.float32) / 255)
    assert bf.infer(net)["x"].shape == ("N", 3, 4, 4)
    assert databases.labels(bf.stream(net)) == [0, 1, 2, 3, 4]
    bf.save_net(net, tmp_path / "net.pbtxt")
    assert bf.load_net(tmp_path / "net.pbtxt") == net.to_proto()
    np.testing.assert_allclose(next(iter(bf.stream(tmp_path / "net.pbtxt")))["x"][1], databases.pixels(1) / 255, 1e-6)


def test_the_proto_is_kept_until_the_net_changes():
    net = bf.Net()
    x = net.input("x", (2,))
    first = net.to_proto()
    assert net.to_proto() is first
    net.output(net.Relu(x))
    assert not first.op and len(net.to_proto().op) == 1
    assert (list(net.to_proto().external_input), list(net.to_proto().external_output)) == (["x"], ["Relu_0"])


def test_checking_an_operator_looks_at_no_other(monkeypatch):
    sizes = []
    monkeypatch.setattr(
        builder, "Graph", lambda net, folder, real=builder.Graph: sizes.append(net) or real(net, folder)
    )
    net = bf.Net()
    y = net.input("x", (None, 3))
    for _ in range(100):
        y = net.Relu(y + net.input(f"b{len(sizes)}", (3,)))
    assert [len(proto.op) + len(proto.var) for proto in sizes] == [1] * 200


ARGUMENTS = {
    "int for float": ("Scale", {"scale": 2}, {"f": 2.0}),
    "NumPy scalar": ("Scale", {"scale": np.float16(0.5)}, {"f": 0.5}),
    "NumPy type": ("Cast", {"to": np.float64}, {"i": bf.TensorProto.DOUBLE}),
    "dtype": ("Cast", {"to": np.dtype("uint8")}, {"i": bf.TensorProto.UINT8}),
    "type's name": ("Cast", {"to": "float16"}, {"s": b"float16"}),
    "name where a number is read": ("ConstantFill", {"dtype": "int32"}, {"i": bf.TensorProto.INT32}),
    "one for a list": ("ReduceSum", {"axes": 1}, {"ints": [1]}),
    "array for a list": ("Transpose", {"axes": np.array([1, 0])}, {"ints": [1, 0]}),
    "range": ("Transpose", {"axes": range(2)}, {"ints": [0, 1]}),
    "empty list": ("ReduceSum", {"axes": []}, {}),
    "bool": ("ReduceSum", {"keepdims": False}, {"i": 0}),
    "tuning hint": ("Relu", {"order": "NCHW"}, {"s": b"NCHW"}),
}


@pytest.mark.parametrize("type, given, written", ARGUMENTS.values(), ids=list(ARGUMENTS))
def test_arguments_are_converted_by_the_schema(type, given, written):
    net = bf.Net()
    net.add(type, net.input("x", (2, 3)), **given)
    (argument,) = net.to_proto().op[0].arg
    assert argument == argument.__class__(name=next(iter(given)), **written)


def test_none_is_the_default_and_ints_fill_floats():
    net = bf.Net()
    y = net.Scale(net.GivenTensorFill(shape=(2, 2), values=[[1, 2], [3, 4]]), scale=None)
    assert run(net, y).tolist() == [[1.0, 2.0], [3.0, 4.0]]


MISTAKES = {
    "shape": (lambda n, x: n.FC(x, W.T, B), bf.ShapeError, r'net "m", op 1 \(FC\): X has 3 features'),
    "dtype": (lambda n, x: n.FC(x, W.astype(float), B), bf.DTypeError, "W is float64, but X is float32"),
    "operator": (lambda n, x: n.Rellu(x), AttributeError, 'did you mean "Relu"'),
    "argument": (lambda n, x: n.Scale(x, factor=2), TypeError, 'unknown argument "factor"'),
    "argument's type": (lambda n, x: n.Softmax(x, axis=1.5), TypeError, '"axis" takes int, not 1.5'),
    "argument's range": (lambda n, x: n.Flatten(x, axis=-1), bf.NetError, "axis must be at least 0"),
    "missing argument": (lambda n, x: n.Dropout(x), bf.NetError, '"is_test" is required'),
    "value as argument": (lambda n, x: n.Scale(x, scale=x), TypeError, 'no input "scale"'),
    "unholdable dtype": (lambda n, x: n.Cast(x, to=np.uint32), bf.NetError, "cannot hold uint32"),
    "too few inputs": (lambda n, x: n.FC(x, W), bf.NetError, "2 inputs, but needs 3"),
    "gap in inputs": (lambda n, x: n.FC(x, b=B), TypeError, '"b" cannot be given without "W"'),
    "input twice": (lambda n, x: n.Relu(x, X=x), TypeError, '"X" is given twice'),
    "unknown blob": (lambda n, x: n.Relu("xx"), bf.NetError, 'blob "xx" does not exist'),
    "other net": (lambda n, x: n.Relu(bf.Net("b").input("x")), bf.NetError, 'another net, "b"'),
    "taken name": (lambda n, x: n.Add(x, 1, name="x"), bf.NetError, 'already is a blob "x"'),
    "name twice": (lambda n, x: n.TopK(x, k=1, outputs=["a", "a"]), bf.NetError, '"a" twice'),
    "too many outputs": (lambda n, x: n.Relu(x, outputs=2), bf.NetError, "2 outputs, but needs 1"),
    "uncounted outputs": (lambda n, x: n.Split(x, axis=1), bf.NetError, "how many outputs"),
    "failed overwrite": (lambda n, x: n.Add(x, [1, 2], outputs=x), bf.ShapeError, "do not broadcast"),
    "number too fine": (lambda n, x: n.Add(np.arange(3), 0.5), bf.DTypeError, "0.5 does not fit in int64"),
    "number too large": (lambda n, x: n.Add(np.ones(3, np.uint8), 300), bf.DTypeError, "300 does not fit in uint8"),
    "not a constant": (lambda n, x: n.Add(x, {}), bf.DataError, "not dict"),
    "device": (lambda n, x: n.Relu(x, device="tpu"), bf.DeviceError, "unknown device 'tpu'"),
    "host-only": (lambda n, x: n.Shape(x, device="gpu"), bf.DeviceError, 'Shape runs only on the CPU.*"gpu:0"'),
    "input again": (lambda n, x: n.input("x"), bf.NetError, 'already is a blob "x"'),
    "input's layout": (lambda n, x: n.input("y", (1, 2), layout="HWC"), bf.NetError, "a letter for each"),
    "input's shape": (lambda n, x: n.input("y", (1.5,)), TypeError, "cannot have the dims"),
    "field": (lambda n, x: n.input("r", fields={"a": ()}), TypeError, "is not a field"),
    "abstract dtype": (lambda n, x: n.Cast(x, to=np.floating), TypeError, "is not a dtype"),
    "huge number": (lambda n, x: n.constant(2**70), bf.DTypeError, "does not fit in int64"),
    "output": (lambda n, x: n.output(y=x, z="nothing"), bf.NetError, '"nothing" does not exist'),
    "missing file": (lambda n, x: n.read("no such.minidb"), bf.DataError, "no such.minidb"),
    "reader's argument": (lambda n, x: n.read("a.minidb", shufle=1), TypeError, 'did you mean "shuffle"'),
    "no records": (lambda n, x: x.source_info(), bf.NetError, "does not come from a Read"),
    "property": (lambda n, x: x.property("colour"), bf.NetError, "key must be one of"),
    "pickling": (lambda n, x: pickle.dumps(n), TypeError, "to_proto"),
    "index": (lambda n, x: x[0], TypeError, "cannot be indexed"),
    "unpacking": (lambda n, x: [*x], TypeError, "cannot be unpacked"),
}


@pytest.mark.parametrize("call, error, message", MISTAKES.values(), ids=list(MISTAKES))
def test_a_mistake_is_raised_at_once_and_changes_nothing(call, error, message):
    def start():
        net = bf.Net("m")
        return net, net.Relu(net.input("data", (None, 3)), name="x")

    (net, x), (untouched, same) = start(), start()
    with pytest.raises(error, match=message) as caught:
        call(net, x)
    assert isinstance(caught.value, bf.Error)
    net.output(x * 2)
    untouched.output(same * 2)
    assert net.to_proto() == untouched.to_proto()
    assert {blob: blob.spec for blob in net} == {blob: blob.spec for blob in untouched}


@pytest.mark.parametrize("dtype", [dtype for dtype in DATA_TYPES if dtype != STRING], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 40)], ids=str)
def test_constants_are_exact_copies(dtype, shape, tmp_path):
    array = np.array(np.abs(rng.standard_normal(shape)) * 30).astype(dtype)
    net, kept = bf.Net(), array.copy()
    constant = net.constant(array)
    array[...] = 1
    bf.save_net(net, tmp_path / "net.pbtxt")
    np.testing.assert_array_equal(run(bf.load_net(tmp_path / "net.pbtxt"), constant), kept, strict=True)


def test_constants_of_extreme_numbers_and_of_strings():
    net = bf.Net()
    values = [np.array([1e-300, 1e300, np.inf]), np.array([-(2**63), 2**63 - 1]), [b"a\0", b""], b"one", [1.5, 2], True]
    results = run(net, *map(net.constant, values))
    assert [result.tolist() for result in results] == [np.asarray(value, object).tolist() for value in values]
    assert [result.dtype for result in results] == [np.float64, np.int64, STRING, STRING, np.float32, bool]


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32"])
def test_numbers_take_the_dtype_of_the_other_inputs(dtype, device):
    net = bf.Net(device=device)
    x = net.input("x", (3,), dtype)
    y = -(12 / (2 * x + 1) - [1, 2, 3]) * np.array(2, dtype) + (1 - np.ones(3, dtype) * x)
    np.testing.assert_array_equal(
        run(net, y, x=np.array([0, 1, 1], dtype)), np.array([-21, -4, -2], dtype), strict=True
    )
    assert ("a/" + x + "_grad", type(x + "")) == ("a/x_grad", str)


def test_inputs_by_their_ports_names():
    net = bf.Net()
    x = net.input("x", (4, 3))
    y = net.FC(x, b=B, W=W)
    by_input, by_argument = net.Reshape(y, shape=net.constant([2, 10])), net.Reshape(y, shape=[10, 2])
    like = net.Reshape(by_input, by_argument.shape())
    assert [value.spec.shape for value in (y, by_input, by_argument, like)] == [(4, 5), (2, 10), (10, 2), (10, 2)]
    np.testing.assert_allclose(run(net, like, x=X), (X @ W.T + B).reshape(10, 2), rtol=1e-5)


def test_inputs_that_stand_in_for_arguments(device):
    net = bf.Net(device=device)
    images = np.arange(8, dtype=np.uint8).reshape(2, 2, 2, 1)
    x = net.input("x", (None, 2, 2, 1), np.uint8)
    some = net.Flip(x, horizontal=[1, 0])
    upside_down = net.Flip(x, horizontal=False, vertical=net.CoinFlip(x, probability=1))
    some, upside_down = run(net, some, upside_down, x=images)
    np.testing.assert_array_equal(some, [images[0, :, ::-1], images[1]])
    np.testing.assert_array_equal(upside_down, images[:, ::-1])


def test_outputs_by_count_and_by_name():
    net = bf.Net()
    x = net.input("x", (4, 3))
    top = net.TopK(x, k=1, outputs=2, name="best")
    assert top == ("best", "best_indices") and top.indices is top["indices"] is top[1] is net["best_indices"]
    assert dict(net.TopK(x, k=1, outputs=["v", "i"])) == {"v": "v", "i": "i"}
    assert [part.spec.shape for part in net.Split(x, axis=1, split=[1, 2])] == [(4, 1), (4, 2)]
    assert net.Print(x) is None
    with pytest.raises(KeyError, match="the outputs are values, indices"):
        top["index"]


def test_generated_names_avoid_chosen_ones():
    net = bf.Net()
    x = net.input("Relu_0", (2,))
    y = net.Relu(x)
    assert y != x and run(net, x, y, Relu_0=np.float32([-1, 1]))[0].tolist() == [-1, 1]


def test_overwriting_a_blob_on_purpose():
    net = bf.Net()
    count = net.input("count", (), np.int64)
    assert net.Add(count, 2, outputs=count) is count
    with bf.Workspace() as ws:
        ws.feed(count, np.int64(1))
        ws.run(net, iterations=3)
        assert ws.fetch(count) == 7
    assert net.Cast(count, to="float", outputs=count).dtype == np.float32


def test_an_opdef_is_appended_as_written():
    net = bf.Net()
    x = net.input("x", (2,))
    assert net.append(nets.op("Scale", "x", "x", scale=3.0)) == [x]
    with pytest.raises(bf.NetError, match=r'op 1 \(Relu\): blob "y" does not exist'):
        net.append(nets.op("Relu", "y", "z"))
    assert run(net, x, x=np.float32([1, 2])).tolist() == [3, 6]


def test_a_net_as_an_argument():
    body = bf.Net("body")
    body.Scale(body.input("x", (2,)), scale=2, name="y")
    net = bf.Net()
    net.input("x", (2,))
    net.If(True, then_net=body)
    assert run(net, net["y"] + 1, x=np.float32([1, 2])).tolist() == [3, 5]


def test_declared_inputs_are_checked_when_fed():
    net = bf.Net()
    x = net.input("x", (None, 3, 2, 2), np.uint8, layout="CHW")
    y = net.NCHW2NHWC(net.Cast(x, to=np.float32))
    assert (x.layout, y.layout, y.dtype) == ("CHW", "HWC", np.float32)
    with pytest.raises(bf.DTypeError, match='"x" is declared as uint8'):
        run(net, y, x=np.zeros((1, 3, 2, 2), np.float32))


def test_ragged_and_lod_inputs():
    net = bf.Net()
    samples = net.input("samples", (None, None), ragged=True)
    assert net.Relu(net.input("words", (None, 4), lod_level=1)).spec.lod_level == 1
    assert samples.shape().spec.shape == ("N", 1)
    with pytest.raises(bf.ShapeError, match="X is ragged"):
        net.Softmax(samples)


FIELDS = [
    {"image": (np.uint8, (3, 4, 4), "CHW"), "label": np.int32},
    [bf.Field("image", np.uint8, (3, 4, 4), "CHW"), bf.Field("label", "int32", ())],
]


@pytest.mark.parametrize("fields", FIELDS, ids=["dict", "list"])
def test_a_reader_with_declared_fields(fields, tmp_path, device):
    net = bf.Net(device=device, root=tmp_path)
    batch = net.read("later.minidb", fields, batch_size=3, db_type="minidb")
    assert batch == ("image", "label") and (batch.image.layout, batch.image.spec.shape) == ("CHW", ("N", 3, 4, 4))
    net.output(*batch)
    databases.write(tmp_path / "later.minidb", 4)
    batches = list(bf.stream(net.to_proto(), root=tmp_path))
    assert databases.labels(batches) == [0, 1, 2, 3]
    np.testing.assert_array_equal(host(batches[1][batch.image]), [databases.pixels(3)])


def test_fields_declared_by_name_alone(tmp_path):
    batch = bf.Net().read(databases.write(tmp_path / "a.minidb", 1), ["image", "label"])
    assert (batch.image.dtype, batch.image.spec.shape, batch.label.dtype) == (np.uint8, ("N", 3, 4, 4), np.int32)


def test_two_readers_and_a_bare_database(tmp_path):
    path, net = databases.write(tmp_path / "a.minidb", 4), bf.Net()
    first, second = net.read(path, batch_size=2), net.read(path, batch_size=1)
    one = net.Read(net.CreateDB(db=path), outputs=["x", "y"])
    assert first.keys() == second.keys() == ("field0", "field1") and not set(first) & set(second)
    assert [value.tolist() for value in run(net, first[1], second[1], one.y)] == [[0, 1], [0], 0]
    with pytest.raises(bf.NetError, match="1 output, but the records have 2 fields"):
        net.read(path, outputs=["z"])


def test_a_queue_opened_by_one_net_and_read_by_another():
    fields = {"x": (np.uint8, (3, 4, 4)), "label": np.int32}
    opening, step = bf.Net(), bf.Net()
    queue = opening.CreateBlobsQueue(capacity=4, name="queue")
    reader = opening.CreateReader(opening.CreateBlobsQueueDB(queue), batch_size=2)
    with pytest.raises(bf.NetError, match="how many outputs"):
        opening.Read(reader)
    label = step.Read(step.input(reader.name, fields=fields)).label
    with bf.Workspace() as ws:
        ws.run(opening)
        ws.queue(queue).put([databases.record(i) for i in (7, 8)])
        assert ws.run(step, fetch=[label])[label].tolist() == [7, 8]


def test_operators_follow_their_inputs_unless_told(simulated):
    net = bf.Net()
    x = net.input("x", (4, 3))
    y = net.FC(net.Relu(x, device="cuda"), W, B)
    z = net.Relu(y.cpu())
    assert [value.device for value in (x, y, z, y.shape())] == ["cpu", "gpu:0", "cpu", "cpu"]
    assert {blob: spec.device for blob, spec in bf.infer(net).items()} == {blob: blob.device for blob in net}
    with bf.Workspace() as ws:
        ws.feed(x, X)
        ws.run(net)
        assert simulated.downloads == 1 and simulated.owns(ws.blobs[y])
        np.testing.assert_allclose(ws.fetch(z), np.maximum(np.maximum(X, 0) @ W.T + B, 0), rtol=1e-5)


MISPLACED = {
    "CPU operator": (lambda n, g: n.Relu(g, device="cpu"), "X is on gpu:0, but Relu takes it on the host"),
    "host-only operator": (lambda n, g: n.If(n.GT(g, 0), then_net=bf.Net()), "condition is on gpu:0, but If takes"),
    "mixed operator": (lambda n, g: n.DecodeImage(n.Cast(g, to="uint8")), "encoded is on gpu:0, but .* on the host"),
    "host input": (lambda n, g: n.LengthsSum(g, n.Cast(g, to="int32")), "lengths is on gpu:0, but .* on the host"),
    "another GPU": (lambda n, g: n.Add(g, g.gpu(1)), "B is on gpu:1, but Add takes it on gpu:0"),
    "strings": (lambda n, g: n.constant([b"a"]).gpu(), "stays on the host"),
    "handle": (lambda n, g: n.CreateCounter().gpu(), "COUNTER, which stays on the host"),
}


@pytest.mark.parametrize("call, message", MISPLACED.values(), ids=list(MISPLACED))
def test_a_value_on_the_wrong_device(call, message):
    net = bf.Net()
    with pytest.raises(bf.DeviceError, match=message):
        call(net, net.input("x", (None,)).gpu())


def test_constants_are_made_where_they_are_taken(simulated):
    net = bf.Net(device="gpu")
    y = net.LengthsSum(np.ones(100, np.float32), np.ones(100, np.int32))
    with bf.Workspace(optimize=False) as ws:
        ws.run(net)
        assert simulated.downloads == 0 and ws.fetch(y).sum() == 100


def test_no_copy_is_made_where_none_is_needed():
    net = bf.Net()
    x = net.input("x", (None,))
    assert x.cpu() is x and types(net) == []
    there = x.gpu()
    assert there is x.gpu() is there.gpu() and types(net) == ["CopyCPUToGPU"]
    assert there.cpu() is x and types(net) == []
    assert run(net, net.Relu(there.cpu()), x=np.float32([-1])) == [0]  # with no GPU
    y = net.Relu(there)
    assert y.cpu() is y.cpu() and y.cpu().gpu() is y
    net.output(y.cpu())
    assert types(net) == ["CopyCPUToGPU", "Relu", "Relu", "CopyGPUToCPU"]


def test_a_copy_is_not_reused_after_its_blob_is_overwritten(simulated):
    net = bf.Net()
    x = net.input("x", (1,))
    old = x.gpu()
    net.Add(x, 1, outputs=x)
    assert [value.tolist() for value in run(net, x.gpu(), old.cpu(), x=np.float32([1]))] == [[2], [1]]


def test_a_seed_decides_the_random_numbers():
    def drawn(seed):
        net = bf.Net()
        return run(net, net.UniformFill(shape=4, seed=seed)).tolist()

    assert drawn(1) == drawn(1) != drawn(2)


def test_operators_are_listed_and_documented():
    net = bf.Net()
    assert {"FC", "input"} <= set(dir(net)) and not hasattr(net, "Nothing")
    assert "Inputs: X, W, b" in net.FC.__doc__ and "axis (int; default 1)" in net.FC.__doc__


def test_small_integers_go_to_the_gpu_when_asked():
    assert bf.Net().input("labels", (4,), np.int32).gpu().device == "gpu:0"
