"""Feature lists, optional features and raw numbers in TFRecords."""

import gzip

import numpy as np
import pytest
from hypothesis import given, settings

import blobflow as bf
from blobflow.readers.formats.tfrecord.examples import ExampleFormat
from blobflow.runtime.ir.spec import Field
from support.data_sets import (
    EDITS,
    assert_agrees,
    assert_kernel_reads,
    chunk,
    edited,
    entry,
    example,
    framed,
    rows,
    saved,
    sequence_example,
)
from support.databases import reading
from support.nets import net, op


@pytest.fixture
def file_of(tmp_path):
    return lambda *records: saved(tmp_path / "a.tfrecord", b"".join(records))


def clip(steps):
    return sequence_example(
        {"id": steps},
        ids=list(range(steps)),
        points=[[float(i), 0.5] for i in range(steps)],
        words=[b"w%d" % i for i in range(steps)],
        frames=[np.full(4, i, np.int16).tobytes() for i in range(steps)],
    )


CLIP_FIELDS = (
    Field("id", np.dtype(np.int64), ()),
    Field("ids", np.dtype(np.int32), (None,)),
    Field("points", np.dtype(np.float32), (None, None)),
    Field("words", np.dtype(object), (None,)),
    Field("frames", np.dtype(np.int16), (None, 2, 2)),
)


def test_a_feature_list_has_a_row_for_each_step(file_of):
    path = file_of(clip(0), clip(2), clip(2), example(id=0))
    (batch,) = bf.stream(path)
    assert list(batch) == ["frames", "id", "ids", "points", "words"]
    assert rows([batch], "ids") == [[], [0, 1], [0, 1], []]
    assert rows([batch], "points")[1] == [[0, 0.5], [1, 0.5]] and rows([batch], "words")[1] == [b"w0", b"w1"]
    declared = [{"name": "frames", "dtype": "int16", "dims": [-1, 2, 2]}]
    assert rows(bf.stream(path, fields=declared), "frames")[1] == [[[0, 0]] * 2, [[1, 1]] * 2]


def test_the_number_of_steps_may_always_vary(file_of):
    assert rows(bf.stream(file_of(*[clip(1)] * 70, clip(3))), "ids")[-2:] == [[0], [0, 1, 2]]


def test_the_kernel_alone_reads_feature_lists():
    assert_kernel_reads(ExampleFormat(), CLIP_FIELDS, [clip(3), clip(0), clip(1)])


@settings(max_examples=300)
@given(EDITS)
def test_it_accepts_and_refuses_the_lists_that_the_library_does(edits):
    assert_agrees(ExampleFormat(), CLIP_FIELDS, framed(edited(clip(2)[12:-4], edits)))


def test_steps_of_different_lengths_come_as_values_and_lengths(file_of):
    path = file_of(sequence_example({}, tags=[[1], [], [2, 3, 4]]), sequence_example({}, tags=[[5, 6]]))
    (batch,) = bf.stream(path)
    assert {name: rows([batch], name) for name in batch} == {
        "tags.lengths": [[1, 0, 3], [2]],
        "tags.values": [[1, 2, 3, 4], [5, 6]],
    }
    assert rows(bf.stream(path, fields=["tags.lengths"]), "tags.lengths") == [[1, 0, 3], [2]]
    with pytest.raises(bf.DataError, match='have from 0 to 3 values(?s:.*)"tags.values" and "tags.lengths"'):
        list(bf.stream(path, fields=[{"name": "tags", "dtype": "int64", "dims": [-1, 2]}]))


def test_a_list_with_the_name_of_a_feature_is_not_lost(file_of):
    (batch,) = bf.stream(file_of(sequence_example({"x": 7}, x=[1, 2])))
    assert {name: rows([batch], name) for name in batch} == {"x": [7], "x.lengths": [[1, 1]], "x.values": [[1, 2]]}


LACKING = {
    "absent": example(id=0),
    "no list": framed(chunk(1, entry("id", chunk(3, chunk(1, b"\0"))) + entry("tip", b""))),
    "empty list of another type": example(id=0, tip=[]),
}


@pytest.mark.parametrize("lacking", LACKING.values(), ids=list(LACKING))
@pytest.mark.parametrize("filled", [[0, 1], [1, 0], [1, 1, 1, 0], [0] * 9 + [1]], ids=str)
def test_an_optional_feature_is_ragged_whichever_record_comes_first(file_of, lacking, filled):
    path = file_of(*(example(id=0, tip=1.5) if each else lacking for each in filled))
    want = [[1.5] * each for each in filled]
    assert rows(bf.stream(path), "tip") == rows(bf.stream(path, fields=["tip"]), "tip") == want
    assert rows(bf.stream(reading(path, fields="id tip")), "tip") == want


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("first", [0, 1])
def test_a_feature_that_only_later_shards_have_or_lack(tmp_path, pack, first):
    for shard in (0, 1):
        saved(tmp_path / f"{shard}.tfrecord", pack((example(id=0, tip=9) if shard == first else example(id=0)) * 100))
    assert rows(bf.stream(tmp_path / "*.tfrecord"), "tip") == [[9] * (i // 100 == first) for i in range(200)]


@pytest.mark.parametrize("lacking", LACKING.values(), ids=list(LACKING))
@pytest.mark.parametrize("usual", [0, 1])
@pytest.mark.parametrize("odd", [0, 3, 1501, 2998])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_one_odd_record_anywhere_is_noticed(tmp_path, pack, odd, usual, lacking):
    filled = [usual ^ (i == odd) for i in range(3000)]
    forms = lacking, example(id=0, tip=9)
    for shard in range(3):
        saved(tmp_path / f"{shard}.tfrecord", pack(b"".join(forms[i] for i in filled[1000 * shard :][:1000])))
    if usual and lacking == LACKING["absent"]:
        with pytest.raises(bf.DataError, match=f'at record {odd % 1000}: .*no feature "tip"'):
            list(bf.stream(tmp_path / "*.tfrecord"))
        return
    (batch,) = bf.stream(tmp_path / "*.tfrecord", batch_size=3000)
    assert batch["tip"].shapes.ravel().tolist() == filled and batch["id"].shape == (3000,)


def test_a_reader_that_skips_takes_the_few_records_without_a_feature_for_bad(file_of):
    path = file_of(*[example(id=0, label=1) * 124 + example(id=0)] * 4)
    assert rows(bf.stream(path, on_error="skip"), "label") == [1] * 496


def test_a_feature_that_a_late_compressed_shard_begins_to_lack_is_optional(tmp_path):
    filled = [int(i < 2500 or i % 50 > 0) for i in range(3000)]
    for shard in range(3):
        records = (example(id=0, tip=9) if has else example(id=0) for has in filled[1000 * shard :][:1000])
        saved(tmp_path / f"{shard}.tfrecord", gzip.compress(b"".join(records)))
    (batch,) = bf.stream(tmp_path / "*.tfrecord", batch_size=3000)
    assert batch["tip"].shapes.ravel().tolist() == filled


def test_a_damaged_name_makes_no_feature_optional(file_of):
    sound = example(label=1)
    stream = bf.stream(file_of(sound * 1000, sound.replace(b"label", b"lobel"), sound * 1000))
    assert next(iter(stream))["label"].shape == (64,)


@pytest.mark.parametrize("extra", [clip(2), example(id=2, tip=1.5)], ids=["feature lists", "a rare feature"])
def test_a_net_needs_no_outputs_for_lists_and_rare_features(file_of, extra):
    path = file_of(*[example(id=0)] * 9, extra)
    assert rows(bf.stream(reading(path, fields="y", batch_size=3)), "y") == [0] * 9 + [2]
    with bf.Workspace() as ws:
        ws.run(net(op("CreateDB", "", "db", db=path), op("TensorProtosDBInput", "db", "y", batch_size=10)))
        assert ws.fetch("y").tolist() == [0] * 9 + [2]


def test_an_output_that_is_named_like_a_left_out_field_gets_no_other(file_of):
    with pytest.raises(bf.NetError, match='"ids" would get the field "id"'):
        bf.stream(reading(file_of(clip(2)), fields="ids"))


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int64", "int32", "int8", "uint16", "bool"])
def test_a_string_holds_raw_numbers_if_it_is_declared_so(file_of, dtype):
    arrays = [np.arange(2 * count).astype(dtype).reshape(-1, 2) for count in (3, 0, 1)]
    records = [example(x=array.tobytes()) for array in arrays]
    declared = [{"name": "x", "dtype": dtype, "dims": [-1, 2]}]
    assert rows(bf.stream(file_of(*records), fields=declared), "x") == [array.tolist() for array in arrays]
    if dtype != "bool":
        assert_kernel_reads(ExampleFormat(), (Field("x", np.dtype(dtype), (None, 2)),), records)


@pytest.mark.parametrize(
    "declared, cause",
    [
        ({"dtype": "float64", "dims": [-1]}, "a string of 12 bytes, which is not a whole number of float64"),
        ({"dtype": "float32", "dims": [2]}, "has 3 values"),
        ({"dtype": "float32"}, "has dtype string(?s:.*)declare their dims"),
        ({"dtype": "bool", "dims": [-1]}, "does not fit bool"),
    ],
)
def test_raw_numbers_must_fit_their_declaration(file_of, declared, cause):
    with pytest.raises(bf.DataError, match=cause):
        list(bf.stream(file_of(example(x=b"twelve bytes")), fields=[{"name": "x", **declared}]))


def test_a_string_among_lists_of_numbers_is_not_taken_for_raw_ones(file_of):
    with pytest.raises(bf.DataError, match='record 2: field "x" has dtype string, not int64'):
        list(bf.stream(file_of(example(x=[1]), example(x=[1, 2]), example(x=b"a string"))))
