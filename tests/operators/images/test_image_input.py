"""ImageInput, against Caffe2's rules written out with NumPy."""

import numpy as np
import pytest

import blobflow as bf
from blobflow.proto import CaffeDatum, TensorProtos
from blobflow.readers.formats.caffe2.tensor_protos import encode
from support.databases import write
from support.images import encoded, interpolated, levels, picture
from support.nets import net, op

PICTURES = [picture(i) for i in range(4)]  # as BGR
FILES = [np.array([encoded(pixels[..., ::-1], "PNG")], object) for pixels in PICTURES]


def ints(*values):
    return np.array(values, np.int32)


def read(tmp_path, device, records, outputs="data label", **arguments):
    path = write(tmp_path / "db", [record if isinstance(record, bytes) else encode(*record) for record in records])
    step = op("ImageInput", "db", outputs, **{"batch_size": len(records), "crop": 20, "is_test": 1} | arguments)
    with bf.Workspace(device) as ws:
        source = net(op("CreateDB", "", "db", db=path), step)
        results, specs = ws.run(source, fetch=outputs.split()), bf.infer(source)
    assert all((specs[name].shape, specs[name].dtype) == (x.shape, x.dtype) for name, x in results.items())
    return list(results.values())


def without_dims(*arrays):
    """A record as Caffe2's own test writes it."""
    record = TensorProtos.FromString(encode(*arrays))
    for tensor in record.protos:
        tensor.ClearField("dims")
    return record.SerializeToString()


def labelled(images):
    return [(image, ints(i)) for i, image in enumerate(images)]


def centre(pixels, side=None, warp=False):
    if side:
        size = [side if warp else length * side // min(pixels.shape[:2]) for length in pixels.shape[:2]]
        pixels = interpolated(pixels, *size, area=True)
    top, left = ((length - 20) // 2 for length in pixels.shape[:2])
    return np.atleast_3d(pixels[top : top + 20, left : left + 20])


@pytest.mark.parametrize("images", [FILES, PICTURES], ids=["encoded", "raw"])
@pytest.mark.parametrize(
    "arguments, reference",
    [
        ({"scale": 23}, lambda x: centre(x, 23)),
        ({"scale": 23, "warp": 1, "mirror": 1, "color_jitter": 1}, lambda x: centre(x, 23, warp=True)),
        ({"minsize": 23}, centre),
        ({"minsize": 99}, lambda x: centre(x, 99)),
        ({"minsize": 23, "color": 0}, lambda x: centre(np.rint(x @ [0.114, 0.587, 0.299]))),
        (
            {"minsize": 23, "bounding_ymin": 1, "bounding_xmin": 2, "bounding_height": 30, "bounding_width": 35},
            lambda x: centre(x[1:31, 2:37]),
        ),
    ],
)
def test_test_mode(tmp_path, device, images, arguments, reference):
    data, label = read(tmp_path, device, labelled(images), **arguments)
    assert levels(data, np.stack(list(map(reference, PICTURES)))) <= 1 and label.tolist() == [0, 1, 2, 3]


def test_normalising_for_the_gpu_wrapping_and_gray_records(tmp_path, device):
    arguments = {"mean_per_channel": [1.0, 2.0, 3.0], "std_per_channel": [2.0, 4.0, 8.0], "output_type": "float16"}
    gray = [pixels[..., 0] for pixels in PICTURES]
    data, label = read(tmp_path, device, labelled(gray), minsize=20, use_gpu_transform=1, batch_size=6, **arguments)
    want = (np.stack([centre(gray[i % 4]) for i in range(6)]) - [1.0, 2.0, 3.0]) / [2, 4, 8]
    assert np.array_equal(data, want.transpose(0, 3, 1, 2)) and label.tolist() == [0, 1, 2, 3, 0, 1]
    assert data.dtype == np.float16


def test_training_takes_any_crop_and_mirrors_half(tmp_path, device):
    ramps = np.stack([*np.indices((22, 23))] * 2, axis=-1)[..., :3].astype(np.uint8)
    data, _ = read(tmp_path, device, labelled([ramps] * 400), minsize=20, is_test=0, mirror=1)
    assert set(map(tuple, data.min(axis=(1, 2))[:, :2])) == set(np.ndindex(3, 4))
    assert 160 < (data[:, 0, 0, 1] > data[:, 0, 1, 1]).sum() < 240


@pytest.mark.parametrize("arguments", [{"scale": 20, "random_scale": [20, 80]}, {"scale": 20, "scale_jitter_type": 1}])
def test_training_varies_the_scale(tmp_path, device, arguments):
    ramp = np.indices((80, 80), np.uint8)[0]
    data, _ = read(tmp_path, device, labelled([ramp] * 200), is_test=0, color=0, **arguments)
    heights = np.ptp(data, axis=(1, 2, 3))
    assert heights.min() < 28 and heights.max() > 70


def test_colour_jitter_and_lighting(tmp_path_factory, device):
    def jittered(pixels, **arguments):
        records = labelled([np.broadcast_to(np.uint8(pixels), (20, 20, 3))] * 300)
        return read(tmp_path_factory.mktemp("jitter"), device, records, minsize=20, is_test=0, **arguments)[0]

    brightness = jittered(100, color_jitter=1).reshape(300, -1) / 100  # flat gray has no saturation or contrast
    assert np.ptp(brightness, axis=1).max() < 1e-4 and 0.599 < brightness.min() < 0.62 < 1.38 < brightness.max() < 1.401
    coloured = jittered([50, 100, 200], color_jitter=1, img_brightness=0.0)[:, 0, 0]
    assert np.ptp(coloured @ [0.114, 0.587, 0.299]) < 1e-2 and np.ptp(coloured[:, 2]) > 60
    assert abs(jittered(100, color_lighting=1)[:, 0, 0].std(axis=0) - 255 * 0.1 * 0.2175 * 0.58).max() < 0.4


@pytest.mark.parametrize(
    "label_type, tensors, want",
    [
        (0, [[np.float32([0.5])], [np.float32([2])]], [0.5, 2]),
        (1, [[ints(0, 2)], [ints()]], [[1, 0, 1], [0, 0, 0]]),
        (2, [[ints(4, 5, 6)], [ints(7, 8, 9)]], [[4, 5, 6], [7, 8, 9]]),
        (3, [[ints(2), ints(7)], [ints(1, 0), ints(8, 9)]], [[0, 0, 7], [9, 8, 0]]),
        (3, [[ints(2), np.float32([0.5])], [ints(), np.float32([])]], [[0, 0, 0.5], [0, 0, 0]]),
        (3, [[np.float32([2]), ints(7)], [np.float32([1, 0]), ints(8, 9)]], [[0, 0, 7], [9, 8, 0]]),
        (5, [[np.float32([0.5, 1, 2])], [np.float32([3, 4, 5])]], [[0.5, 1, 2], [3, 4, 5]]),
        (4, [[ints(2), np.float32([0.5])], [ints(1), np.float32([1])]], [2, 1]),
    ],
)
@pytest.mark.parametrize("written", [encode, without_dims])
def test_labels_further_outputs_and_boxes(tmp_path, device, written, label_type, tensors, want):
    boxes = ints(3, 4, 20, 20), ints(0, 0, 999, 20)
    records = [written(FILES[i], *tensors[i], np.array([i, 7]), boxes[i]) for i in range(2)]
    arguments = {"label_type": label_type, "num_labels": 3, "output_sizes": [2], "minsize": 20}
    data, label, more = read(tmp_path, device, records, "data label more", **arguments)
    assert label.tolist() == want and more.tolist() == [[0, 7], [1, 7]]
    assert np.array_equal(data, [PICTURES[0][3:23, 4:24], centre(PICTURES[1])])


@pytest.mark.parametrize("written", [encode, without_dims])
@pytest.mark.parametrize("boxed", [0, 1])
def test_a_record_without_a_box_gets_the_operators(tmp_path, device, written, boxed):
    records = [written(FILES[i], ints(i), *[ints(3, 4, 20, 20)] * (i % 2 == boxed)) for i in range(4)]
    box = {"bounding_ymin": 1, "bounding_xmin": 2, "bounding_height": 20, "bounding_width": 20}
    data, label = read(tmp_path, device, records, minsize=20, color=3, **box)
    want = [x[3:23, 4:24] if i % 2 == boxed else x[1:21, 2:22] for i, x in enumerate(PICTURES)]
    assert np.array_equal(data, want) and label.tolist() == [0, 1, 2, 3]


def test_values_without_dims_are_counted_in_every_encoding(tmp_path):
    more = np.float32([0.5, 2]), np.float64([3, 4]), np.int64([-1, 2**40]), np.uint8([7, 200]), ints(-5, 300)
    records = [without_dims(FILES[0], ints(1), *more)] * 2
    _, _, *got = read(tmp_path, "cpu", records, "data label a b c d e", minsize=20, output_sizes=[2] * 5)
    assert [x.tolist() for x in got] == [[x.tolist()] * 2 for x in more]


@pytest.mark.parametrize("first", [0, 1])
def test_raw_gray_and_colour_records_may_be_mixed(tmp_path, device, first):
    images = [x[..., 0] if i % 2 == first else x for i, x in enumerate(PICTURES)]
    data, _ = read(tmp_path, device, labelled(images), minsize=20)
    assert np.array_equal(data, [np.broadcast_to(centre(x), (20, 20, 3)) for x in images])


def test_gray_takes_the_first_of_three_means_and_a_datum_may_be_weighted_single(tmp_path):
    statistics = {"mean_per_channel": [1.0, 2.0, 3.0], "std_per_channel": [2.0, 4.0, 8.0]}
    data, label = read(tmp_path, "cpu", [DATUM], scale=20, color=0, use_caffe_datum=1, label_type=4, **statistics)
    assert data.shape == (1, 20, 20, 1) and (data == -0.5).all() and label.tolist() == [0]


DATUM = CaffeDatum(channels=1, height=20, width=20, data=bytes(400)).SerializeToString()


@pytest.mark.parametrize(
    "records, arguments, message",
    [
        (labelled([FILES[0], np.array([b"junk"], object)]), {}, "db at key 00000001: it is not an image"),
        ([(FILES[0], ints(3))], {"label_type": 1, "num_labels": 3}, "key 00000000: a label is not from 0 to 2"),
        ([(FILES[0], ints(1, 2))], {}, "the label has 2 values, not 1"),
        ([(FILES[0], ints(1)), without_dims(FILES[0], ints(1, 2))], {}, "key 00000001: the label has 2 values"),
        ([(FILES[0], ints(1)), (FILES[0], ints(1), ints(1, 2))], {}, "key 00000001: the box has 2 values, not 4"),
        ([(FILES[0], ints(1)), (FILES[0],)], {}, "key 00000001: the record has 1 field"),
        ([(FILES[0], ints(1), ints(1, 2))], {"label_type": 3, "num_labels": 3}, "1 labels, but 2 weights"),
        ([(FILES[0], ints(1), np.ones(1))], {"label_type": 3, "num_labels": 3}, "weights must be int32 or float32"),
        ([without_dims(PICTURES[0], ints(1))], {}, "bytes of rank 2 or 3, not uint8 of rank 1"),
        (labelled([np.zeros((20, 20, 2), np.uint8)]), {}, "2 channels, not 1 or 3"),
        (labelled([np.zeros((20, 20, 3), np.float32)]), {}, "must be a string, or bytes"),
        ([(FILES[0],)], {}, "1 tensor, but it takes 2"),
        ([DATUM], {}, "set use_caffe_datum to 1"),
        (labelled(FILES), {"use_caffe_datum": 1}, "is not a Datum"),
        ([DATUM], {"minsize": 20}, "exactly one of scale and minsize"),
        ([DATUM], {"crop": 21}, "less than the crop"),
    ],
)
def test_mistakes(tmp_path, records, arguments, message):
    with pytest.raises(bf.Error, match=message):
        read(tmp_path, "cpu", records, **{"scale": 20} | arguments)


@pytest.mark.parametrize("written", [encode, without_dims])
def test_it_reads_a_queue_that_declares_nothing(device, written):
    with bf.Workspace(device) as ws:
        ws.run(net(op("CreateBlobsQueue", "", "queue", num_blobs=1), op("CreateBlobsQueueDB", "queue", "db")))
        ws.queue("queue").put([written(FILES[i], ints(i), *[ints(0, 0, 999, 9)] * (i % 2)) for i in range(4)])
        ws.run(net(op("ImageInput", "db", "data label", batch_size=4, crop=20, minsize=20, is_test=1)))
        assert np.array_equal(ws.fetch("data"), list(map(centre, PICTURES))) and ws.fetch("label").tolist() == [
            0,
            1,
            2,
            3,
        ]
