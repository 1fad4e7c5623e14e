from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime import devices
from support.nets import net, op

RELU = net(op("Relu", "x", "y"))


def test_feeds_and_fetches_are_copies(device):
    with bf.Workspace(device) as ws:
        x = np.ones((4, 50), np.float32)
        ws.feed("x", x.T)
        x[:] = -1
        ws.run(RELU)
        first = ws.fetch("y")
        ws.fetch("y")[:] = 5
        assert (ws.fetch("y") == 1).all()
        ws.feed("x", x.T)
        ws.run(RELU)
        assert (first == 1).all() and first.shape == (50, 4) and (ws.fetch("y") == 0).all()


@pytest.mark.parametrize(
    "value, expected",
    [
        (b"plain\0", b"plain\0"),
        ([b"a\0", "é"], np.array([b"a\0", "é".encode()], object)),
        (np.array([["a"], ["b"]]), np.array([[b"a"], [b"b"]], object)),
        (np.array([1, 2], ">i4"), np.array([1, 2], np.int32)),
        (np.float32(2), np.array(2, np.float32)),
    ],
)
def test_what_can_be_fed(device, value, expected):
    with bf.Workspace(device) as ws:
        ws.feed("x", value)
        assert type(ws.fetch("x")) is type(expected)
        np.testing.assert_array_equal(ws.fetch("x"), expected, strict=True)


@pytest.mark.parametrize(
    "value, lod, cause",
    [
        (np.zeros(2, np.complex64), None, "cannot hold complex64"),
        (np.zeros(2, "f4,i4"), None, "cannot hold .*f0"),
        ([[1], [1, 2]], None, "cannot make an array"),
        (None, None, "not NoneType"),
        (np.zeros(5), [[2, 3]], "must start at 0"),
        (np.zeros(5), [0, 5], "a list of levels"),
    ],
)
def test_what_cannot_be_fed(value, lod, cause):
    with pytest.raises(bf.DataError, match=f'blob "x": .*{cause}'):
        bf.Workspace().feed("x", value, lod)


def test_fetch_keeps_what_is_asked_for_and_the_state():
    step = net(op("Add", "total x", "total"), op("Scale", "total", "half", scale=0.5), op("Relu", "half", "y"))
    with bf.Workspace() as ws:
        ws.feed("total", 0.0)
        ws.feed("x", 2.0)
        ws.run(step)
        assert ws.run(step, 2, fetch=["y"]) == {"y": 3.0} and ws.fetch("total") == 6
        for use in (lambda: ws.fetch("half"), lambda: ws.run(net(op("Relu", "half", "z")))):
            with pytest.raises(bf.NetError, match='"half" was optimised away'):
                use()
        with pytest.raises(bf.NetError, match='"totl" does not exist\n.*did you mean "total"'):
            ws.run(step, fetch=["totl"])
        assert ws.fetch("total") == 6


def test_an_edited_net_and_new_shapes_are_noticed(device):
    step = net(op("Scale", "x", "y", scale=2.0), op("Shape", "y", "shape"))
    with bf.Workspace(device) as ws:
        for scale, size in [(2.0, 3), (3.0, 3), (2.0, 100), (2.0, 3)]:
            step.op[0].arg[0].f = scale
            ws.feed("x", np.ones(size, np.float32))
            ws.run(step)
            assert ws.fetch("y").tolist() == [scale] * size and ws.fetch("shape").tolist() == [size]


def test_threads_share_a_workspace():
    with bf.Workspace() as ws:

        def work(name):
            step = net(op("Add", f"{name} one", name))
            ws.feed(name, 0)
            ws.run(step, 200)
            return ws.fetch(name)

        ws.feed("one", 1)
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(work, "abcd")) == [200] * 4


def test_device_options_are_followed_unless_overridden(simulated):
    text = b"""device_option { device_type: 1 }
        op { type: "Relu" input: "x" output: "a" }
        op { type: "Relu" input: "a" output: "b" device_option { device_id: 1 } }
        op { type: "Relu" input: "b" output: "c" device_option { device_type: 0 } }
        op { type: "Shape" input: "a" output: "d" }"""
    x = np.ones(3, np.float32)
    for device, places in [
        (None, "gpu:0 gpu:1 cpu cpu"),
        ("cpu", "cpu cpu cpu cpu"),
        ("cuda:1", "gpu:1 gpu:1 gpu:1 cpu"),
    ]:
        specs = bf.infer(text, {"x": x}, device=device)
        with bf.Workspace(device) as ws:
            ws.feed("x", x)
            ws.run(bf.load_net(text))
            assert (
                [specs[n].device for n in "abcd"]
                == [devices.device_of(ws.blobs[n]).name for n in "abcd"]
                == places.split()
            )
            assert ws.fetch("c").tolist() == [1, 1, 1]


def test_weights_cross_once_and_shapes_never_come_back(simulated):
    step = net(op("CopyCPUToGPU", "w", "there"), op("Shape", "there", "shape"), op("CopyGPUToCPU", "shape", "shape"))
    with bf.Workspace() as ws:
        ws.feed("w", np.ones(500, np.float32))
        ws.run(step, 5)
        assert (simulated.uploads, simulated.downloads) == (1, 0)
        ws.feed("w", np.zeros(500, np.float32))
        assert not ws.run(step, fetch=["there"])["there"].any()


def test_a_gpu_that_is_not_there_is_an_error_with_its_cause():
    with pytest.raises(bf.DeviceError, match="CuPy|gpu:999"):
        bf.Workspace("gpu:999")
    with bf.Workspace() as ws, pytest.raises(bf.DeviceError, match="CuPy|gpu:999"):
        ws.feed("x", 1.0)
        ws.run(bf.NetDef(op=RELU.op, device_option={"device_type": 1, "device_id": 999}))
    for name in ("tpu", "gpu:-1", "CPU", 0):
        with pytest.raises(bf.DeviceError, match="unknown device"):
            bf.Workspace(name)


def test_print(tmp_path, capsys, device):
    with bf.Workspace(device, tmp_path) as ws:
        ws.feed("a", np.arange(6, dtype=np.float32).reshape(2, 3))
        ws.run(net(op("Print", "a", limit=4, every_n=2)), 3)
        assert capsys.readouterr().err == "a float32 (2, 3): 0.0, 1.0, 2.0, 3.0\n" * 2
        ws.feed("b", b"text")
        ws.run(net(op("Print", "b", to_file=1)), 2)
        assert (tmp_path / "b.log").read_text() == "b BYTES: b'text'\n" * 2
        ws.feed("../c", 1)
        with pytest.raises(bf.NetError, match="outside its root"):
            ws.run(net(op("Print", "../c", to_file=1)))


def test_a_closed_workspace_says_so():
    with bf.Workspace() as ws:
        ws.feed("x", 1.0)
    with pytest.raises(bf.Closed):
        ws.run(RELU)
