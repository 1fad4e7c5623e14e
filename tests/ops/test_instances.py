"""bf.ops: operators called directly on arrays."""

import inspect
import pickle
import pydoc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blobflow as bf
from blobflow.ops import instance
from blobflow.runtime.op import registry
from support import databases
from support.images import encoded
from support.nets import host

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(4, 2, 3)


def on_host(result):
    return isinstance(result.data if isinstance(result, bf.TensorList) else result, np.ndarray)


def test_results_are_on_the_instances_device(device):
    scale, add = bf.ops.Scale(device=device, scale=2), bf.ops.Add(device=device)
    y = add(scale(X), 1)
    np.testing.assert_allclose(host(y), X * 2 + 1, rtol=1e-6)
    small = bf.ops.Add(device=device)(np.arange(3), 1)
    assert on_host(y) == on_host(small) == (device == "cpu") and host(small).tolist() == [1, 2, 3]


def test_results_are_the_callers_own_and_inputs_are_left_alone(device):
    x = X.copy()
    copy, fill = bf.ops.Copy(device=device), bf.ops.ConstantFill(device=device, shape=2, value=1.0)
    for _ in range(2):
        y, ones = copy(x), fill()
        assert host(ones).tolist() == [1, 1]
        x += 1
        np.testing.assert_allclose(host(y) + 1, x)
        (ones if device == "cpu" else getattr(ones, "memory", ones))[:] = 5


class TorchDevice:
    def __str__(self):
        return "cuda:1"


@pytest.mark.parametrize(
    "given, name",
    [("cpu", "cpu"), (None, "cpu"), ("gpu", "gpu:0"), ("cuda", "gpu:0"), ("gpu:3", "gpu:3"), (TorchDevice(), "gpu:1")],
)
def test_device_strings(given, name):
    relu = bf.ops.Relu(device=given)
    assert (relu.device, relu.backend) == (name, name[:3])


@pytest.mark.parametrize("given", ["cpu:0", "CPU", "mixed", "tpu", "", "gpu:x", "gpu:-1", "gpu:0:1", 0])
def test_unknown_devices(given):
    with pytest.raises(bf.DeviceError, match="unknown device"):
        bf.ops.Relu(device=given)


def test_a_missing_gpu_is_named_at_the_first_call():
    relu = bf.ops.Relu(name="far", device="gpu:999")
    with pytest.raises(bf.DeviceError, match='Relu "far": .*GPU 999'):
        relu(X)


def test_backends():
    assert [bf.ops.Read(device=device).backend for device in ("cpu", "gpu")] == ["cpu", "mixed"]
    with pytest.raises(bf.DeviceError, match='CreateDB runs only on the CPU, and not on device "gpu:1"'):
        bf.ops.CreateDB(device="cuda:1", db="a")


def test_gpu_data_is_refused_where_the_host_is_needed(simulated):
    there = bf.ops.Relu(device="gpu")(X)
    with pytest.raises(bf.DeviceError, match="X is on gpu:0, but Relu takes it on the host"):
        bf.ops.Relu()(there)
    with pytest.raises(bf.DeviceError, match="lengths is on gpu:0"):
        bf.ops.LengthsSum(device="gpu")(there, bf.ops.Copy(device="gpu")(np.int32([4])))
    assert simulated.downloads == 0
    np.testing.assert_array_equal(bf.ops.CopyGPUToCPU()(there), np.maximum(X, 0))


def test_shapes_of_gpu_data_need_no_copy(simulated):
    dense, ragged = bf.ops.Relu(device="gpu")(X), bf.ops.Relu(device="gpu")([X[0], X[1, :1]])
    uploads = simulated.uploads
    assert bf.ops.Shape()(dense).tolist() == [4, 2, 3]
    assert bf.ops.Shape(dtype=np.int32)(ragged).tolist() == [[2, 3], [1, 3]]
    assert bf.ops.Shape()([dense, dense[:1]]).tolist() == [[4, 2, 3], [1, 2, 3]]
    assert (simulated.uploads, simulated.downloads) == (uploads, 0)


BAD_KEYWORDS = {
    "unknown": ({"factor": 2}, TypeError, 'Scale "s": unknown argument "factor"'),
    "mistyped": ({"scale": "big"}, TypeError, "takes float, not 'big'"),
    "no batch": ({"max_batch_size": 0}, bf.NetError, "max_batch_size must be a whole number above 0"),
    "fraction": ({"max_batch_size": 1.5}, TypeError, "max_batch_size must be"),
    "seed": ({"seed": 1}, TypeError, 'unknown argument "seed"'),
}


@pytest.mark.parametrize("keywords, error, message", BAD_KEYWORDS.values(), ids=list(BAD_KEYWORDS))
def test_bad_keywords_are_refused_at_once(keywords, error, message):
    with pytest.raises(error, match=message) as caught:
        bf.ops.Scale(name="s", **keywords)
    assert isinstance(caught.value, bf.Error)


CHANGES = {
    "dtype": ([X.astype(np.float64), X], "HW", 'Add "foo": A has changed .*: its dtype was float32 and is now float64'),
    "rank": ([X, X[0]], "HW", "B has changed since the first call: its rank was 3 and is now 2"),
    "rank of a list": ([[X[0, 0]], X], "HW", "its rank was 3 and is now 2"),
    "layout": ([X, X], "WH", 'its layout was "HW" and is now "WH"'),
    "no layout": ([X, X], None, 'its layout was "HW" and is now ""'),
    "another's layout": ([X, X], {"A": "HW", "B": "HW"}, 'B has changed .* layout was ""'),
    "count": ([X], "HW", "given 1 input, but its first call had 2"),
    "batch": ([X[:1], np.concatenate([X, X])], "HW", "B is a batch of 8 samples, but max_batch_size is 4"),
    "list": ([[*X, X[0]], X[:1]], "HW", "A is a batch of 5 samples"),
    "batches differ": ([list(X), list(X[:3])], "HW", "do not broadcast|batch size"),
}


@pytest.mark.parametrize("inputs, layout, message", CHANGES.values(), ids=list(CHANGES))
def test_a_change_is_refused_and_spoils_nothing(inputs, layout, message, device):
    add = bf.ops.Add(4, "foo", device)
    add(X, X, layout="HW")
    with pytest.raises(bf.Error, match=message):
        add(*inputs, layout=layout)
    smaller = X[:2, :1, ::2]
    np.testing.assert_array_equal(host(add(smaller, smaller, layout=["HW"])), smaller * 2)


def test_a_failed_first_call_fixes_nothing():
    relu = bf.ops.Relu(max_batch_size=3)
    for bad, layout, message in [
        (X, None, "batch of 4 samples"),
        (np.array([b"a"]), None, "X is string"),
        (X[:1], "C", 'layout "C" does not fit'),
        ([], None, "empty list"),
    ]:
        with pytest.raises(bf.Error, match=message):
            relu(bad, layout=layout)
    assert relu(np.float64([-1, 1])).tolist() == [0, 1]


def test_only_batches_are_limited():
    unlimited = bf.ops.Relu()
    assert [len(unlimited(X[:n])) for n in (1, 4, 0)] == [1, 4, 0] and unlimited.max_batch_size is None
    assert bf.ops.Relu(1)(X, layout="HWC").shape == X.shape  # one sample
    assert bf.ops.FC(4)(X, b=np.ones(9, np.float32), W=np.ones((9, 6), np.float32)).shape == (4, 9)


def test_images_from_bytes_to_a_dense_batch(device):
    pixels = [databases.pixels(i, (4 + i, 6, 3)) for i in range(3)]
    files = [encoded(image, "PNG") for image in pixels]
    decode, crop = bf.ops.DecodeImage(3, device=device), bf.ops.CropMirrorNormalize(3, device=device, crop=(4, 6))
    assert (decode.backend, crop.backend) == (("cpu", "cpu") if device == "cpu" else ("mixed", "gpu"))
    images = decode(files)
    assert images.shapes.tolist() == [list(image.shape) for image in pixels] and on_host(images) == (device == "cpu")
    result = crop(images, mirror=[0, 1, 0], crop_pos_y=0.0)
    expected = [pixels[0], pixels[1][:4, ::-1], pixels[2][:4]]
    np.testing.assert_array_equal(host(result), np.transpose(expected, (0, 3, 1, 2)))
    with pytest.raises(bf.ShapeError, match="encoded is a batch of 6 samples"):
        decode(files * 2)
    with pytest.raises(bf.DataError, match="DecodeImage: sample 1: it is not an image"):
        decode([files[0], b"text"])
    with pytest.raises(bf.NetError, match="given 1 input, but its first call had 4"):
        crop(images)
    assert len(decode([])) == 0


def test_one_image_is_no_batch(device):
    image = databases.pixels(0, (4, 6, 3))
    decoded = bf.ops.DecodeImage(1, device=device, color="bgr")(encoded(image[..., ::-1], "PNG"))
    np.testing.assert_array_equal(host(bf.ops.Flip(1, device=device)(decoded)), image[:, ::-1])


def test_max_batch_size_is_the_default_batch_size():
    assert bf.ops.CoinFlip(5, probability=1)().tolist() == [1] * 5


def test_lists_of_arrays_are_ragged_batches(device):
    relu, samples = bf.ops.Relu(device=device), [X[0], X[1, :1], X[2, :0]]
    for _ in range(2):
        batch = relu(samples)
        assert isinstance(batch, bf.TensorList) and on_host(batch) == (device == "cpu")
        with bf.runtime.devices.device_of(batch.data).computing():
            assert [host(sample).tolist() for sample in batch] == [np.maximum(x, 0).tolist() for x in samples]
    assert len(relu(batch)) == 3 and len(relu([])) == 0 and relu(X).shape == X.shape


def test_a_list_is_stacked_for_an_operator_that_needs_one_shape():
    flatten = bf.ops.Flatten()
    np.testing.assert_array_equal(flatten(list(X)), X.reshape(4, 6))
    with pytest.raises(bf.ShapeError, match="Flatten: X is ragged"):
        flatten([X[0], X[1, :1]])
    with pytest.raises(bf.DataError, match="sample 1 of X is float64 of rank 2 on cpu, but sample 0 is float32"):
        flatten([X[0], X[1].astype(float)])


def test_lists_of_bytes_and_of_numbers():
    assert bf.ops.Gather()([b"a\0", b"", b"ccc"], [2, 0]).tolist() == [b"ccc", b"a\0"]
    assert [sample.tolist() for sample in bf.ops.Cast(to=np.int32)([b"ab", b"c"])] == [[97, 98], [99]]
    assert bf.ops.Sqrt()([4, 9]).dtype == np.float32


def test_lod_tensors_keep_their_offsets():
    y = bf.ops.Relu(2)(bf.LoDTensor.checked(X, [[0, 1, 4]]))
    assert [len(sequence) for sequence in y] == [1, 3]


def test_outputs_by_name(device):
    top = bf.ops.TopK(device=device, k=1, outputs=2)(np.float32([[1, 3, 2]]))
    values, indices = top
    assert top["values"] is top.values is values and dict(top)["indices"] is indices
    assert (host(values).tolist(), host(indices).tolist()) == ([[3]], [[1]])
    assert on_host(bf.ops.Reshape(device=device, shape=-1, outputs=2)(X).old_shape)
    assert bf.ops.Split(device=device, axis=2, split=(1, 2))(X).keys() == ("Y_0", "Y_1")


def test_random_numbers_follow_the_name_the_seed_and_the_call(device):
    def drawn(**keywords):
        fill = bf.ops.UniformFill(shape=4, **keywords)
        return host(fill()).tolist(), host(fill()).tolist()

    first, second = drawn(seed=1, device=device)
    assert first != second and (first, second) == drawn(seed=1)
    assert first not in (drawn(seed=2)[0], drawn(seed=1, name="other")[0])


def test_threads_share_one_set_up(monkeypatch):
    made, start = [], threading.Barrier(4)
    monkeypatch.setattr(instance, "Workspace", lambda device, **options: made.append(device) or bf.Workspace(device))
    scale = bf.ops.Scale(scale=3)
    assert not made

    def work(n):
        start.wait()
        return all(scale(np.full(1 + i % 7, n, np.float32)).tolist() == [3 * n] * (1 + i % 7) for i in range(150))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
    assert len(made) == 1


def test_an_instance_can_be_pickled():
    scale = bf.ops.Scale(4, "s", scale=2)
    scale(X)
    copy = pickle.loads(pickle.dumps(scale))
    assert repr(copy) == "Scale(max_batch_size=4, name='s', device='cpu', scale=2)" and copy(np.float64(2)) == 4


@pytest.fixture
def path(tmp_path):
    return databases.write(tmp_path / "a.minidb", 5)


def test_a_reader_iterates_and_names_its_fields(path, device):
    fields = {"image": (np.uint8, (3, 4, 4)), "label": np.int32}
    with bf.ops.Read(2, device=device, db=path, fields=fields) as reader:
        batches = list(reader)
        assert len(reader) == len(batches) == 3 and list(batches[0]) == ["image", "label"]
        assert databases.labels(batches) == databases.labels(reader) == [0, 1, 2, 3, 4]
    np.testing.assert_array_equal(host(batches[2]["image"]), [databases.pixels(4)])
    assert on_host(batches[0]["image"]) == (device == "cpu")


def test_a_reader_is_called_until_its_end_and_resumed(path):
    reader, resumed = (bf.ops.Read(db=path, batch_size=3, fields=["field1", "_source"]) for _ in range(2))
    assert reader()["field1"].tolist() == [0, 1, 2]
    resumed.load_state_dict(reader.state_dict())
    assert resumed()["_source"][0].endswith(b"at key 00000003")
    for _ in range(2):
        with pytest.raises(bf.EndOfData):
            resumed()


def test_a_reader_opens_its_data_at_first_use(tmp_path):
    reader = bf.ops.Read(name="late", db=tmp_path / "late.minidb")
    with pytest.raises(bf.DataError, match='Read "late": .*late.minidb'):
        iter(reader)
    databases.write(tmp_path / "late.minidb", 2)
    assert len(list(reader)) == 1


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"db": "a", "max_batch_size": 2, "batch_size": 3}, "batch_size is 3, but max_batch_size is 2"),
        ({"db": "a", "shufle": True}, 'did you mean "shuffle"'),
        ({"db": "a", "last_batch": "fill"}, "last_batch must be one of"),
        ({"batch_size": 2}, '"db" is required'),
    ],
)
def test_bad_keywords_of_a_reader(keywords, message):
    with pytest.raises(bf.NetError, match=message):
        bf.ops.Read(**keywords)


def test_caffe2s_reader_wraps_around(path):
    reader = bf.ops.TensorProtosDBInput(db=path, batch_size=3)
    assert [reader()["field1"].tolist() for _ in range(2)] == [[0, 1, 2], [3, 4, 0]]


def test_handles_pass_between_instances(path):
    reader, read = bf.ops.CreateReader(batch_size=4)(bf.ops.CreateDB(db=path)()), bf.ops.Read()
    assert [read(reader)["field1"].tolist() for _ in range(2)] == [[0, 1, 2, 3], [4]]
    with pytest.raises(bf.EndOfData):
        read(reader)
    with pytest.raises(bf.DTypeError, match="its kind was READER and is now TENSOR"):
        read(X)
    with pytest.raises(bf.NetError, match="no data of its own"):
        iter(read)


def test_every_operator_is_listed_and_documented():
    assert dir(bf.ops) == list(registry.registered()) and bf.ops.FC is bf.ops.FC
    assert all(name in repr(getattr(bf.ops, name)) for name in dir(bf.ops))
    assert str(inspect.signature(bf.ops.Scale)) == (
        "(max_batch_size=None, name=None, device='cpu', *, outputs=None, scale=1.0)"
    )
    assert "scale (float; default 1.0)" in pydoc.plain(pydoc.render_doc(bf.ops.Scale))
    assert "class Relu" in pydoc.plain(pydoc.render_doc(bf.ops))
    with pytest.raises(AttributeError, match='did you mean "Relu"') as caught:
        bf.ops.Rellu()
    assert isinstance(caught.value, bf.Error)


def test_layout_reaches_the_operator():
    assert bf.ops.GetProperty(key="layout")(X, layout="HW").tolist() == [b"HW"] * 4
    np.testing.assert_array_equal(bf.ops.Flip()(X, layout="CHW"), X[..., ::-1])


@pytest.mark.parametrize("values, cause", [([[1.0], [1.0, 2.0]], "equal lengths"), ([10**400], "does not fit")])
def test_values_that_make_no_array_are_refused(values, cause):
    with pytest.raises(bf.DTypeError, match=cause):
        bf.ops.GivenTensorFill(shape=[1], values=values)
