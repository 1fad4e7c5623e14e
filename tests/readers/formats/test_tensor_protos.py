"""The fast parser against the protobuf library, on messages built byte by byte."""

import math
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blobflow as bf
from blobflow.proto.tensors import DTYPES
from blobflow.readers.formats.caffe2 import tensor_protos
from blobflow.readers.formats.caffe2.tensor_protos import TensorProtosParser, decode, encode
from blobflow.readers.formats.databases.minidb import write_minidb
from blobflow.readers.formats.parsing.base import check_fields
from blobflow.readers.stores.store import Ranges
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.transforms.sample_context import BadRecord
from support.data_sets import EDITS, assert_same, chunk, edited, number, varint
from support.databases import declare, labels, reading, record, write
from support.nets import host, net, op

T = bf.TensorProto


UNKNOWN = st.sampled_from(
    [
        number(99, -1),
        chunk(16, b"\xff\x00"),
        varint(40 << 3 | 5) + b"abcd",
        varint(2000 << 3 | 1) + bytes(8),
        chunk(7, b"\xffname"),
    ]
    + [chunk(8, number(1, 1) + chunk(4, b"node")), chunk(11, number(1, 0) + number(2, 3))]
)
# Sound, but left to the library: a group, a type that does not exist, a known field of another wire type.
UNUSUAL = st.sampled_from(
    [varint(50 << 3 | 3) + number(1, 1) + varint(50 << 3 | 4), number(2, 77), number(5, 1), chunk(14, b"")]
)


@st.composite
def runs(draw, field, items, wire):
    """A repeated field, as any mix of packed runs and single values."""
    pieces = []
    while items:
        taken = draw(st.integers(0, len(items)))
        pieces.append(chunk(field, b"".join(items[:taken])) if taken else varint(field << 3 | wire) + items[0])
        items = items[taken or 1 :]
    return pieces


@st.composite
def tensors(draw, data_type, dims, extras):
    dtype, count = DTYPES[data_type], math.prod(dims)
    groups = [
        draw(runs(1, list(map(varint, dims)), 0)),
        [number(2, data_type)],
        *([e] for e in draw(st.lists(extras, max_size=2))),
    ]
    raw = draw(st.binary(min_size=count * dtype.itemsize, max_size=count * dtype.itemsize))
    forms = {T.FLOAT: ["own", "raw", "bfloat16"], T.STRING: ["strings"], T.BYTE: ["bytes", "raw"]}
    form = draw(st.sampled_from(forms.get(data_type, ["own", "raw"] + ["bytes"] * (dtype.itemsize < 4))))
    if form == "strings":
        groups.append([chunk(6, draw(st.binary(max_size=4))) for _ in range(count)])
    elif form == "bytes":
        groups.append([chunk(5, b"replaced")] * draw(st.booleans()) + [chunk(5, raw)])
    elif form != "own":
        groups += (
            [[number(12, 2)], [chunk(13, raw)]] if form == "raw" else [[number(15, 1)], [chunk(13, raw[: 2 * count])]]
        )
    elif data_type in (T.FLOAT, T.DOUBLE):
        values = [raw[i : i + dtype.itemsize] for i in range(0, len(raw), dtype.itemsize)]
        groups.append(draw(runs(3, values, 5) if data_type == T.FLOAT else runs(9, values, 1)))
    else:
        value = st.one_of(st.integers(0, 300), st.integers(-(2**63), 2**63 - 1), st.just(2**32))
        groups.append(draw(runs(10 if data_type == T.INT64 else 4, [varint(draw(value)) for _ in range(count)], 0)))
    turns = draw(st.permutations([i for i, group in enumerate(groups) for _ in group]))
    return b"".join(groups[i].pop(0) for i in turns)


@st.composite
def batches(draw, extras):
    """Fields, and some records that have them."""
    columns = draw(
        st.lists(
            st.tuples(st.sampled_from(list(DTYPES)), st.lists(st.sampled_from([None, 0, 1, 2, 3]), max_size=3)),
            min_size=1,
            max_size=3,
        )
    )
    records = []
    for _ in range(draw(st.integers(1, 3))):
        parts = []
        for data_type, dims in columns:
            shape = [draw(st.integers(0, 3)) if dim is None else dim for dim in dims]
            parts += [chunk(1, draw(tensors(data_type, shape, extras))), *draw(st.lists(UNKNOWN, max_size=1))]
        records.append(b"".join(parts))
    return tuple(Field(f"field{i}", DTYPES[t], tuple(dims)) for i, (t, dims) in enumerate(columns)), records


def fast(fields, records):
    parse = TensorProtosParser(fields).begin(Ranges.of(records), np.empty)
    parse.fill(0, len(records))
    parse.finish()
    return parse.columns


@settings(max_examples=300)
@given(batch=batches(UNKNOWN))
def test_the_kernel_alone_reads_every_ordinary_form(batch):
    fields, records = batch
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_protos, "decode", lambda record: pytest.fail("the kernel refused a record"))
        columns = fast(fields, records)
    for row, message in enumerate(records):
        assert_same(columns, row, decode(message)[1])


@settings(max_examples=500)
@given(
    batch=batches(UNKNOWN | UNUSUAL),
    edits=EDITS,
)
def test_it_accepts_and_refuses_what_the_library_does(batch, edits):
    fields, (message, *_) = batch
    message = edited(message, edits)
    try:
        found, arrays = decode(message)
        check_fields(found, fields)
    except bf.DataError:
        with pytest.raises(BadRecord):
            fast(fields, [message])
    else:
        assert_same(fast(fields, [message]), 0, arrays)


def test_payload_forms_mean_what_caffe2_says():
    def value(**tensor):
        return decode(bf.TensorProtos(protos=[tensor]).SerializeToString())[1][0].tolist()

    assert value(data_type=T.UINT8, int32_data=[300]) == 44
    assert value(data_type=T.FLOAT16, int32_data=[0x3C00]) == 1.0
    assert value(data_type=T.INT16, dims=[2], byte_data=struct.pack("<hh", -2, 258)) == [-2, 258]
    assert value(data_format=1, raw_data=b"\xc0\x3f") == 1.5
    with pytest.raises(bf.DataError, match="call for 1 values, but it holds 0"):
        value(raw_data=bytes(4))


@pytest.mark.parametrize("size", [777, 40_001])
def test_a_large_batch_is_copied_past_the_cache_at_any_alignment(size):
    rows = np.random.default_rng(0).integers(0, 256, (2_200_000 // size, size), np.uint8)
    (column,) = fast((Field("x", rows.dtype, (size,)),), [encode(row) for row in rows])
    assert np.array_equal(column, rows)


def sequences(count):
    return [encode(np.full((i % 4, 2), i, np.float32), np.array(i, np.int32)) for i in range(count)]


def test_a_ragged_field_keeps_each_shape(tmp_path, device):
    var = declare('name: "x" dtype: FLOAT dims: [-1, 2]', 'name: "label"')
    more = [
        op("Scale", "x", "x", scale=2.0),
        op("GivenTensorFill", "", "b", shape=[2], values=[0.0, 1.0]),
        op("Add", "x b", "x"),
        op("Shape", "x", "shapes"),
    ]
    source = reading(write(tmp_path / "db", sequences(7)), *more, var=var, batch_size=4, outputs="x label shapes")
    assert str(bf.infer(source)["x"]) == "float32 (N, ?, 2) ragged"
    for batch in bf.stream(source, device):
        ids = labels([batch])
        assert len(batch["x"]) == len(ids) and batch["shapes"].tolist() == [[i % 4, 2] for i in ids]
        assert [host(sample).tolist() for sample in batch["x"]] == [[[2 * i, 2 * i + 1]] * (i % 4) for i in ids]
    with pytest.raises(bf.ShapeError, match="X is ragged"):
        bf.infer(reading(tmp_path / "db", op("Softmax", "x", "y"), var=var))


@pytest.mark.parametrize("dims", ["[-1, 2]", "[2]"])
def test_a_lod_field_joins_its_rows(tmp_path, device, dims):
    var = declare(f'name: "x" dtype: FLOAT dims: {dims} lod_level: 1', 'name: "label" dtype: INT32')
    source = reading(write(tmp_path / "db", sequences(5)), op("Relu", "x", "y"), var=var, outputs="y")
    assert str(bf.infer(source)["y"]) == "float32 (?, 2) lod_level=1"
    with bf.Workspace(device) as ws:
        ws.run(source)
        assert ws.lod("y") == [[0, 0, 1, 3, 6, 6]] and ws.fetch("y")[:, 0].tolist() == [1, 2, 2, 3, 3, 3]
    (batch,) = bf.stream(source, device)
    assert len(batch["y"]) == 5 and host(batch["y"][2]).tolist() == [[2, 2], [2, 2]]


def test_two_lod_levels(tmp_path):
    records = [encode(np.arange(a * b, dtype=np.int64).reshape(a, b)) for a, b in [(2, 3), (0, 5), (1, 2)]]
    (batch,) = bf.stream(reading(write(tmp_path / "db", records), fields="x", var=declare("dtype: INT64 lod_level: 2")))
    assert [level.tolist() for level in batch["x"].lod] == [[0, 2, 2, 3], [0, 3, 6, 8]]
    assert batch["x"][0][1].tolist() == [3, 4, 5]


BAD = {
    "shape": (
        record(9, (3, 5, 4)),
        r'"field0" has shape \(3, 5, 4\), not \(3, 4, 4\)(?s:.*)ragged.*dims: \[3, -1, 4\]',
    ),
    "dtype": (encode(np.zeros((3, 4, 4), np.uint8), np.array(1.0, np.float32)), "has dtype float32, not int32"),
    "count": (encode(np.zeros((3, 4, 4), np.uint8)), "has 1 field, but the reader has 2"),
    "datum": (bf.proto.CaffeDatum(channels=1, height=1, width=1, data=b"x").SerializeToString(), "Caffe Datum"),
    "garbage": (b"\xff" * 9, "9 bytes are not a TensorProtos"),
    "huge": (bf.TensorProtos(protos=[{"dims": [1 << 30] * 2}]).SerializeToString(), "not a possible shape"),
}


@pytest.mark.parametrize("bad, cause", BAD.values(), ids=list(BAD))
def test_a_bad_record_is_named_after_the_good_batches_before_it(tmp_path, device, bad, cause):
    path = write(tmp_path / "db", [bad if i == 9 else record(i) for i in range(14)])
    loop = iter(bf.stream(reading(path, batch_size=4), device))
    assert labels([next(loop), next(loop)]) == list(range(8))
    for _ in range(2):  # its batch is not passed over
        with pytest.raises(bf.DataError, match=f"db at key 00000009: .*{cause}"):
            next(loop)
    skipping = bf.stream(reading(path, batch_size=4, on_error="skip"), device)
    assert [len(batch["label"]) for batch in skipping] == [4, 4, 3, 2]
    assert labels(skipping) == [i for i in range(14) if i != 9]
    assert skipping.skipped == [f"{path} at key 00000009"] and skipping.skipped[0].reason


@pytest.mark.parametrize("batch_size", [0, 1, 5])
def test_skipping_has_a_limit(tmp_path, batch_size):
    def count(bad):
        path = write(tmp_path / f"{bad}", [b"\xff" if i < bad else record(i) for i in range(1, 40)])
        return sum(batch["label"].size for batch in bf.stream(reading(path, batch_size=batch_size, on_error="skip")))

    assert count(11) == 29
    with pytest.raises(bf.DataError, match="too many bad records|are not a TensorProtos"):
        count(12)


def test_declared_sizes_are_not_allocated_on_trust(tmp_path):
    var = declare("dtype: UINT8 dims: [100000, 100000]", "dtype: INT32")
    with pytest.raises(bf.DataError, match=r"has shape \(3, 4, 4\)"):
        list(bf.stream(reading(write(tmp_path / "db", 3), var=var)))


def test_caffe2s_input_takes_each_batch_as_it_comes_but_not_a_mixed_one(tmp_path, device):
    path = write(tmp_path / "db", [record(i, (size,)) for i, size in enumerate([2, 2, 3, 3, 4, 5])])
    step = net(
        op("CreateDB", "", "db", db=path),
        op("TensorProtosDBInput", "db", "x label", batch_size=2),
        op("Cast", "x", "y", to=1),
    )
    with bf.Workspace(device) as ws:
        assert [ws.run(step, fetch=["y"])["y"].shape for _ in range(2)] == [(2, 2), (2, 3)]
        with pytest.raises(bf.DataError, match=r"key 00000005: .* has shape \(5,\), not \(4,\)"):
            ws.run(step)


@pytest.mark.parametrize("name", ["", "image"])
@pytest.mark.parametrize("odd", [{"dims": [5, 3, 2]}, {"data_type": bf.TensorProto.INT8}], ids=["shape", "dtype"])
def test_a_header_that_differs_from_the_last_only_in_meaning_is_noticed(tmp_path, name, odd):
    usual = {"dims": [2, 3, 5], "data_type": bf.TensorProto.UINT8, "byte_data": bytes(30), "name": name or None}
    records = [bf.TensorProtos(protos=[usual | odd if i == 70 else usual]).SerializeToString() for i in range(80)]
    assert len(set(map(len, records))) == 1
    write_minidb(tmp_path / "a.minidb", [(b"%d" % i, record) for i, record in enumerate(records)])
    with pytest.raises(bf.DataError, match="at key 70"):
        list(bf.stream(tmp_path / "a.minidb"))
