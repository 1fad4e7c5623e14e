import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blobflow as bf
from blobflow.proto import CaffeDatum
from blobflow.readers.formats.caffe2.datums import DatumFormat
from blobflow.runtime.ir.spec import Field
from support.conformance import DATA
from support.data_sets import EDITS, assert_agrees, assert_kernel_reads, chunk, edited, rows
from support.databases import declare, pixels, reading, write
from support.nets import host, net, op


def datum(image, label=0):
    if isinstance(image, bytes):
        return CaffeDatum(data=image, label=label, encoded=True).SerializeToString()
    values = {"data": image.tobytes()} if image.dtype == np.uint8 else {"float_data": image.ravel()}
    sizes = dict(zip(("channels", "height", "width"), image.shape, strict=True))
    return CaffeDatum(label=label, **sizes, **values).SerializeToString()


def test_caffes_own_database(device):
    want = np.load(DATA / "data" / "datum_lmdb" / "expected.npz")
    stream = bf.stream(DATA / "data" / "datum_lmdb" / "train.lmdb", device)
    (batch,) = stream
    np.testing.assert_array_equal(host(batch["image"]), want["datum/pixels"], strict=True)
    assert rows([batch], "label") == want["datum/label"].tolist()
    assert str(bf.infer(stream.net)["image"]) == "uint8 (N, 3, 28, 28) CHW"


@st.composite
def datums(draw):
    form, shape = (
        draw(st.sampled_from(["raw", "floats", "packed", "encoded"])),
        draw(st.tuples(*[st.integers(1, 3)] * 3)),
    )
    image = pixels(draw(st.integers(0, 9)), shape).astype(np.uint8 if form == "raw" else np.float32)
    record = datum(image.tobytes() if form == "encoded" else image, draw(st.integers(-(2**31), 2**31 - 1)))
    if form == "packed":
        message = CaffeDatum.FromString(record)
        message.ClearField("float_data")
        record = chunk(6, image.tobytes()) + message.SerializeToString()
    field = Field("image", image.dtype, draw(st.sampled_from([shape, (shape[0], None, None)])))
    label = Field("label", np.dtype(draw(st.sampled_from([np.int32, np.int64]))), ())
    return (Field("image", np.dtype(object), ()) if form == "encoded" else field, label), record


@given(datums())
def test_the_kernel_alone_reads_every_ordinary_form(case):
    assert_kernel_reads(DatumFormat(), case[0], [case[1]] * 2)


@settings(max_examples=500)
@given(datums(), EDITS)
def test_it_accepts_and_refuses_what_the_library_does(case, edits):
    assert_agrees(DatumFormat(), case[0], edited(case[1], edits))


def test_images_of_several_sizes_are_ragged(tmp_path):
    images = [pixels(i, (3, 2, 1 + i)) for i in range(3)]
    assert rows(bf.stream(write(tmp_path / "db", list(map(datum, images)))), "image") == [i.tolist() for i in images]


def test_a_full_declaration_may_rename_the_fields(tmp_path):
    var = declare('name: "data" dtype: STRING', 'name: "y" dtype: INT64 dims: [1]')
    (batch,) = bf.stream(reading(write(tmp_path / "db", [datum(b"png", 4)]), fields="data y", var=var))
    assert (batch["data"].tolist(), batch["y"].tolist()) == ([b"png"], [[4]])


def test_sizes_that_a_datum_claims_are_checked(tmp_path):
    huge = CaffeDatum(channels=3, height=2**30, width=2**30, data=b"x").SerializeToString()
    path = write(tmp_path / "db", [huge, datum(pixels(1), 1), datum(pixels(2), 2)])
    with pytest.raises(bf.DataError, match="db at key 00000000: .*but it holds 1 values"):
        list(bf.stream(path))
    assert rows(bf.stream(path, on_error="skip"), "label") == [1, 2]


def test_tensor_protos_db_input_refuses_datums(tmp_path):
    path = write(tmp_path / "db", [datum(pixels(0))])
    with pytest.raises(bf.DataError, match="Caffe Datum, not a TensorProtos(?s:.*)ImageInput"):
        bf.Workspace().run(net(op("CreateDB", "", "db", db=path), op("TensorProtosDBInput", "db", "x label")))


def with_targets(image, targets):
    return datum(image) + CaffeDatum(float_data=targets).SerializeToString()


@pytest.mark.parametrize("image", [pixels(0), b"a file"], ids=["pixels", "encoded"])
def test_float_data_beside_the_image_is_a_field(tmp_path, image):
    records = [with_targets(image, [i, 0.5]) for i in range(3)]
    path = write(tmp_path / "db", records)
    (batch,) = bf.stream(path)
    assert list(batch) == ["image", "label", "float_data"] and batch["float_data"].tolist() == [
        [i, 0.5] for i in range(3)
    ]
    assert rows(bf.stream(path, fields=["image", "float_data"]), "float_data")[2] == [2, 0.5]
    assert_kernel_reads(DatumFormat(), DatumFormat().describe(records[0]), records)


def test_a_net_needs_no_output_for_float_data(tmp_path, device):
    path = write(tmp_path / "db", [with_targets(pixels(i), [i]) for i in range(5)])
    both = reading(path, op("Cast", "data", "x", to="float"), fields="data y", outputs="x y", batch_size=2)
    assert rows(bf.stream(both, device), "x") == [pixels(i).tolist() for i in range(5)]
    assert rows(bf.stream(reading(path, fields="data y z")), "z") == [[i] for i in range(5)]


def test_float_data_that_only_some_datums_have_is_ragged(tmp_path):
    path = write(tmp_path / "db", [with_targets(pixels(0), targets) for targets in ([], [1], [2, 3])])
    assert rows(bf.stream(path), "float_data") == [[], [1], [2, 3]]


def test_image_input_does_not_take_float_data_for_a_box(tmp_path):
    path, ws = write(tmp_path / "db", [with_targets(pixels(0), [0, 0, 1, 1])]), bf.Workspace()
    arguments = {"batch_size": 1, "scale": 4, "crop": 4, "use_caffe_datum": 1}
    ws.run(net(op("CreateDB", "", "db", db=path), op("ImageInput", "db", "x label", **arguments)))
    np.testing.assert_array_equal(ws.fetch("x")[0], pixels(0).transpose(1, 2, 0))
