import gzip
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blobflow as bf
from blobflow.readers.formats.tfrecord.examples import ExampleFormat
from blobflow.runtime.ir.spec import Field
from support.data_sets import (
    EDITS,
    STREAMS,
    assert_agrees,
    assert_kernel_reads,
    chunk,
    edited,
    entry,
    example,
    framed,
    masked_crc,
    number,
    rows,
    saved,
    varint,
)
from support.databases import declare, reading
from support.nets import host, op

FOLDER = STREAMS / "tfrecord"


def numbered(count, first=0):
    return [example(label=i, text=b"record %d" % i) for i in range(first, first + count)]


@pytest.mark.parametrize("name", ["examples.tfrecord", "examples.tfrecord.gz"])
def test_it_reads_what_tensorflow_does(name, device):
    want = np.load(FOLDER / "expected.npz")
    fields = ["label", "ids", {"name": "box", "dims": [2, 2]}, {"name": "weight", "default": -1}]
    ragged = ["image/encoded", "raw", "tokens", "scores"]
    (batch,) = bf.stream(name, device, root=FOLDER, fields=[*fields, *ragged, "tags", "_source"])
    for key in ("label", "ids", "box", "weight"):
        got = host(batch[key])
        assert (got.dtype, got.shape, got.tobytes()) == (want[key].dtype, want[key].shape, want[key].tobytes())

    def expected(key):
        return [part.tobytes() for part in np.split(want[f"{key}/values"], want[f"{key}/offsets"][1:-1])]

    for key in ragged:
        assert [row if isinstance(row, bytes) else host(row).tobytes() for row in batch[key]] == expected(key)
    assert [tag for row in batch["tags"] for tag in row] == expected("tags")
    assert list(map(len, batch["tags"])) == want["tags/count"].tolist()
    assert batch["_source"][22] == f"{name} at record 22".encode()


def test_undeclared_it_takes_every_feature():
    (batch,) = bf.stream(FOLDER / "examples.tfrecord")
    assert list(batch) == ["box", "ids", "image/encoded", "label", "raw", "scores", "tags", "tokens", "weight"]
    assert rows([batch], "weight") == [[w] * (w != -1) for w in np.load(FOLDER / "expected.npz")["weight"].tolist()]
    assert isinstance(batch["tokens"], bf.TensorList) and batch["ids"].shape == (23, 3)


INTEGERS = st.one_of(st.integers(0, 300), st.integers(-(2**63), 2**63 - 1))


@st.composite
def features(draw, field, plain):
    count = draw(st.integers(0, 3)) * 2 if field.varies else int(np.prod(field.dims))
    if field.dtype == object:
        return chunk(1, b"".join(chunk(1, draw(st.binary(max_size=3))) for _ in range(count)))
    if field.dtype == np.uint8:
        return chunk(1, chunk(1, draw(st.binary(min_size=count, max_size=count))))
    floats = field.dtype == np.float32
    integers = st.integers(-(2**31), 2**31 - 1) if plain and field.dtype == np.int32 else INTEGERS
    values = [struct.pack("<f", draw(st.floats(width=32))) if floats else varint(draw(integers)) for _ in range(count)]
    packed = draw(st.sampled_from([0, count]) if plain and floats else st.integers(0, count))
    single = b"".join(varint(1 << 3 | (5 if floats else 0)) + value for value in values[packed:])
    return chunk(2 if floats else 3, (chunk(1, b"".join(values[:packed])) if packed else b"") + single)


@st.composite
def examples(draw, plain):
    kinds = st.tuples(
        st.sampled_from([object, np.uint8, np.float32, np.int64, np.int32]),
        st.sampled_from([(), (1,), (2, 2), (None,), (None, 2)]),
        st.booleans(),
    )
    fields = tuple(
        Field("é" * i + "x", np.dtype(dtype), dims, default=((b"d" if dtype is object else 7,) if default else None))
        for i, (dtype, dims, default) in enumerate(draw(st.lists(kinds, min_size=1, max_size=4)))
    )
    payloads = []
    for _ in range(draw(st.integers(1, 3))):
        entries = [entry("unasked", b"\xff\xff"), entry("", b"")]
        for field in fields:
            may_lack = field.default or field.varies or not plain
            for _ in range(draw(st.sampled_from([1, 1, 2, 0] if may_lack else [1, 1, 2]))):
                entries.append(entry(field.name, draw(features(field, plain))))
        entries, cut = draw(st.permutations(entries)), draw(st.integers(0, len(entries)))
        payloads.append(chunk(1, b"".join(entries[:cut])) + number(9, 1) + chunk(1, b"".join(entries[cut:])))
    return fields, payloads


@settings(max_examples=200)
@given(examples(plain=True))
def test_the_kernel_alone_reads_every_ordinary_form(case):
    assert_kernel_reads(ExampleFormat(), case[0], list(map(framed, case[1])))


@settings(max_examples=400)
@given(examples(plain=False), EDITS)
def test_it_accepts_and_refuses_what_the_library_does(case, edits):
    assert_agrees(ExampleFormat(), case[0], framed(edited(case[1][0], edits)))


def test_checksums_are_right_without_the_processors_instruction(tmp_path):
    code = (
        "import blobflow; from blobflow.readers.formats.tfrecord.store import payload_of\n"
        f"print(payload_of({framed(b'eleven byte')}))"
    )
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    root = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, env=environment, capture_output=True, text=True)
    assert done.stdout == "b'eleven byte'\n", done.stderr


@pytest.mark.parametrize("victim", [0, 2, 4])
def test_a_flipped_bit_anywhere_loses_one_record(tmp_path, victim):
    records = numbered(5)
    for at in range(len(records[victim])):
        data = bytearray(b"".join(records))
        data[sum(map(len, records[:victim])) + at] ^= 1 << at % 8
        path = saved(tmp_path / f"{at}.tfrecord", data)
        with pytest.raises(bf.DataError, match=f"{at}.tfrecord at record {victim}: .*checksum"):
            list(bf.stream(path, fields=["label"], prefetch=0))
        stream = bf.stream(path, on_error="skip", prefetch=0)
        assert rows(stream, "label") == [i for i in range(5) if i != victim]
        assert stream.skipped == [f"{path} at record {victim}"]


def test_long_records_of_any_length_are_verified_in_every_byte(tmp_path):
    records = [example(label=i, text=bytes([i]) * (130 + 37 * i % 200)) for i in range(8)]
    for victim, at in [(i % 8, i) for i in range(12, 170, 3)]:
        damaged = [edited(r, [(at, 1, bytes([r[at] ^ 16]))]) if i == victim else r for i, r in enumerate(records)]
        stream = bf.stream(saved(tmp_path / f"{at}", b"".join(damaged)), on_error="skip", prefetch=0)
        assert rows(stream, "label") == [i for i in range(8) if i != victim]
    assert_kernel_reads(ExampleFormat(), (Field("text", np.dtype(object), ()),), records)


def test_a_cut_anywhere_is_named_after_the_good_records(tmp_path):
    records = numbered(3)
    for lost in range(1, len(records[-1])):
        path = saved(tmp_path / f"{lost}.tfrecord", b"".join(records)[:-lost])
        loop = iter(bf.stream(path, batch_size=2, prefetch=0))
        assert rows([next(loop)], "label") == [0, 1]
        with pytest.raises(bf.DataError, match=f"{lost}.tfrecord at record 2: the file is cut short"):
            next(loop)
        assert rows(bf.stream(path, on_error="skip", prefetch=0), "label") == [0, 1]


@pytest.mark.parametrize("length", [2**40, 2**63 - 1, 2**64 - 1])
def test_a_claimed_length_is_not_believed(tmp_path, length):
    head = struct.pack("<Q", length)
    path = saved(tmp_path / "a.tfrecord", numbered(1)[0] + head + masked_crc(head) + bytes(30))
    with pytest.raises(bf.DataError, match="a.tfrecord at record 1"):
        list(bf.stream(path))


BAD = {
    "missing": (example(text=b""), 'no feature "label"(?s:.*)default'),
    "mistyped": (example(label=1.5, text=b""), '"label" has dtype float32, not int64'),
    "not an example": (framed(b"\xff"), "not a tf.train.Example"),
}


@pytest.mark.parametrize("at", [0, 3, 70])
@pytest.mark.parametrize("bad, cause", BAD.values(), ids=list(BAD))
def test_a_bad_record_is_named_even_if_it_is_the_first(tmp_path, bad, cause, at):
    path = saved(tmp_path / "a.tfrecord", b"".join(bad if i == at else r for i, r in enumerate(numbered(80))))
    with pytest.raises(bf.DataError, match=f"a.tfrecord at record {at}: .*{cause}"):
        list(bf.stream(path))
    assert rows(bf.stream(path, on_error="skip"), "label") == [i for i in range(80) if i != at]


def test_a_length_that_varies_late_is_an_error_that_gives_the_declaration(tmp_path):
    path = saved(tmp_path / "a.tfrecord", example(ids=[1, 2]) * 70 + example(ids=3))
    with pytest.raises(bf.DataError, match=r'record 70: field "ids" has 1 value(?s:.*)dims: \[-1\]'):
        list(bf.stream(path))
    assert rows(bf.stream(path, fields=[{"name": "ids", "dims": [-1]}]), "ids")[-2:] == [[1, 2], [3]]


def test_a_net_declares_features_by_name(tmp_path, device):
    records = [example(label=i, pixels=bytes([i] * 6), words=[5] * i, **({"w": 2.0} if i else {})) for i in range(3)]
    var = declare(
        'name: "pixels" dtype: UINT8 dims: [2, 3]',
        'name: "w" dtype: FLOAT default { f: nan }',
        'name: "label" dtype: INT32',
        'name: "words" dtype: INT64 lod_level: 1',
    )
    path, cast = saved(tmp_path / "data", b"".join(records)), op("Cast", "x", "x", to="float")
    (batch,) = bf.stream(reading(path, cast, fields="x w label words", var=var), device)
    assert rows([batch], "x")[2] == [[2.0] * 3] * 2 and host(batch["label"]).dtype == np.int32
    assert str(rows([batch], "w")) == "[nan, 2.0, 2.0]" and batch["words"].lod[0].tolist() == [0, 0, 1, 3]
    with pytest.raises(bf.NetError, match="another order"):
        bf.infer(reading(saved(tmp_path / "b", example(a=1, b=2)), fields="b a"))


@pytest.mark.parametrize(
    "field, cause",
    [
        ("lable", 'no feature "lable"(?s:.*)did you mean "label"'),
        ({"name": "label", "dtype": "int8"}, "record 1: .*holds 300, which does not fit int8"),
        ({"name": "rare", "default": 0}, 'has no feature "rare"(?s:.*)it has label'),
        ({"name": "label", "default": "a"}, 'default of field "label" does not fit'),
        ({"name": "label", "default": [1, 2]}, 'default of field "label" does not fit'),
        ({"name": "label", "dtype": "uint8", "dims": [10**5, 10**5]}, "record 0: .*has 1 value"),
        ({"name": "label", "shape": [1]}, "fields= cannot take"),
    ],
)
def test_a_wrong_declaration_is_explained(tmp_path, field, cause):
    with pytest.raises(bf.Error, match=cause):
        list(bf.stream(saved(tmp_path / "a.tfrecord", example(label=1) + example(label=300)), fields=[field]))


def test_gzip_has_every_ability_of_a_plain_file(tmp_path):
    noise = np.random.default_rng(0).bytes(40_000)
    records = [example(noise=noise, label=0)] * 70 + numbered(5, 1)
    plain = saved(tmp_path / "plain", b"".join(records))
    packed = saved(
        tmp_path / "packed", gzip.compress(plain.read_bytes()[:99], 1) + gzip.compress(plain.read_bytes()[99:], 1)
    )
    assert str(bf.infer(reading(packed, fields="label noise"))["label"]) == "int64 (N,)"
    a, b = (bf.stream(path, fields=["label"], shuffle=True, batch_size=8) for path in (plain, packed))
    b.load_state_dict(a.state_dict())
    assert len(b) == 10 and rows(a, "label") == rows(b, "label")


@pytest.mark.parametrize("lost, whole", [(3, 5), (8 + 9, 4), (8 + len(numbered(1)[0]), 4)])
def test_a_cut_gzip_gives_the_records_before_the_cut(tmp_path, lost, whole):
    data = gzip.compress(b"".join(numbered(5)), 0)
    path = saved(tmp_path / "cut.gz", data[:-lost])
    with pytest.raises(bf.DataError, match=f"cut.gz at record {whole}: the file is cut short"):
        list(bf.stream(path))
    assert rows(bf.stream(path, on_error="skip"), "label") == list(range(whole))
    with pytest.raises(bf.DataError, match="bad.gz: its compression is damaged"):
        bf.stream(saved(tmp_path / "bad.gz", data[:-8] + bytes(8)))


def test_shards_need_no_open_file_each(tmp_path):
    for i in range(120):
        saved(tmp_path / f"train-{i:05}-of-00120", b"".join(numbered(2 * (i % 2), i - 1)))
    before = len(os.listdir("/dev/fd"))
    (batch,) = stream = bf.stream("train-*", root=tmp_path, fields=["label", "_source"], batch_size=200)
    assert len(os.listdir("/dev/fd")) < before + 10 and len(stream) == 1
    assert batch["label"].tolist() == list(range(120)) and batch["_source"][3] == b"train-00003-of-00120 at record 1"
    saved(tmp_path / "train-index.txt", b"0 45\n")
    with pytest.raises(bf.DataError, match="matches files of different types"):
        bf.stream("train-*", root=tmp_path)


@pytest.mark.parametrize(
    "data, cause",
    [(b"", "holds no records"), (b"Some notes on the data", "not a TFRecord"), (b"\xfd7zXZ\0" * 9, "with xz")],
)
def test_what_is_no_tfrecord_is_named(tmp_path, data, cause):
    with pytest.raises(bf.DataError, match=f"a.tfrecord.*{cause}"):
        bf.stream(saved(tmp_path / "a.tfrecord", data))
