"""Every interface takes the same values, and none changes one."""

from collections import deque

import numpy as np
import pytest

import blobflow as bf
from support.data_sets import rows


def fed(value):
    with bf.Workspace() as ws:
        ws.feed("x", value)
        return ws.fetch("x")


def queued(value):
    net = bf.NetDef(op=[bf.OpDef(type="CreateBlobsQueue", output=["q"])])
    with bf.Workspace() as ws:
        ws.run(net)
        ws.queue("q").put(value)
        return ws.queue("q").get()[0]


def only(source, **keywords):
    (batch,) = bf.stream(source, **keywords)
    return batch["x"]


def written(value):
    bf.write_db({"x": value}, "out.minidb")
    return only("out.minidb")


WAYS = {
    "feed": fed,
    "queue": queued,
    "column": lambda value: only({"x": value}),
    "row": lambda value: only({"x": [value]})[0],
    "data set": lambda value: only([{"x": value}])[0],
    "map": lambda value: only({"i": [0]}, map=lambda sample, rng: {"x": value})[0],
    "write_db": written,
    "ops": lambda value: bf.ops.Copy()(value),
}
KEPT = {
    "uint32": (np.array([1, 2**32 - 1], np.uint32), [1, 2**32 - 1]),
    "uint64": (np.array([1, 2**63 - 1], np.uint64), [1, 2**63 - 1]),
    "big-endian": (np.array([1, 2**53 + 1], ">i8"), [1, 2**53 + 1]),
    "large": ([-1, 2**53 + 1], [-1, 2**53 + 1]),
    "signed and unsigned": ([np.int64(-1), np.uint64(2**53 + 1)], [-1, 2**53 + 1]),
    "objects": (np.array([-1, 2**53 + 1], object), [-1, 2**53 + 1]),
    "nothing masked": (np.ma.masked_equal([1, 2], 9), [1, 2]),
}
REFUSED = {
    "past int64": ([2**63 + 5, 12], "does not fit"),
    "in a deque": (deque([2**63 + 5, 12]), "does not fit"),
    "None among numbers": ([1.5, None], "NoneType"),
    "past uint64": ([1, 2**64], "does not fit"),
    "uint64": (np.array([1, 2**63], np.uint64), "does not fit"),
    "rounded by floats": ([0.5, 2**53 + 1], "does not fit"),
    "masked": (np.ma.masked_equal([1.0, -999.0], -999), "masked"),
    "masked rows": ([np.ma.masked_equal([1.0, -999.0], -999)] * 2, "masked"),
    "a masked item": ([1.0, np.ma.masked], "masked"),
    "numbers among strings": ([1, "a"], "numbers or strings|record 1|sample 1"),
    "half a surrogate pair": (["\ud800"], "UTF-8"),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("way", WAYS.values(), ids=list(WAYS))
@pytest.mark.parametrize(("value", "expected"), KEPT.values(), ids=list(KEPT))
def test_integers_arrive_exactly(way, value, expected):
    result = way(value)
    assert (result.dtype, result.tolist()) == (np.int64, expected)


@pytest.mark.parametrize("way", WAYS.values(), ids=list(WAYS))
@pytest.mark.parametrize(("value", "message"), REFUSED.values(), ids=list(REFUSED))
def test_what_would_change_is_refused(way, value, message):
    with pytest.raises(bf.Error, match=message):
        way(value)


def test_null_integers_do_not_become_floats():
    pandas, pyarrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    for value in (pandas.Series([2**53 + 1, None], dtype="Int64"), pyarrow.array([2**53 + 1, None])):
        with pytest.raises(bf.DataError, match="missing values"):
            only({"x": value})
        assert only({"x": value[:1]}).tolist() == [2**53 + 1]


def test_a_late_large_integer_is_not_rounded_to_its_fields_floats():
    values = [0.5] * 501 + [2**53 + 1] + [0.5] * 500
    with pytest.raises(bf.DataError, match="record 501"):
        rows(bf.stream([{"x": value} for value in values]), "x")
    with pytest.raises(bf.DataError, match="record 501"):
        rows(bf.stream({"i": np.arange(1002)}, map=lambda sample, rng: {"x": values[sample["i"]]}), "x")
    with pytest.raises(bf.DataError, match="does not fit"):
        only({"x": [np.float32([1]), np.int64([2**53 + 1, 0])]})
    with pytest.raises(bf.DataError, match="record 501"):
        rows(bf.stream([{"x": 2**24 + 1 if i == 501 else np.float32(1)} for i in range(1002)]), "x")


def test_a_file_name_that_is_not_utf8_passes_through_a_stream_but_is_no_feed():
    assert only({"x": ["\udc80"]}, map=lambda sample, rng: sample).tolist() == ["\udc80"]
    with pytest.raises(bf.DataError, match='blob "x": .*UTF-8'):
        fed(["\udc80"])


def test_a_masked_argument_is_refused():
    with pytest.raises(bf.Error, match="masked"):
        bf.Net().GivenTensorFill(shape=[2], values=np.ma.masked_equal(np.float32([1, 9]), 9))


@pytest.mark.parametrize("value", [np.int64([2**40 + 1]), np.uint32([2**32 - 1]), np.float64([1.5]), 2**40, 1.5])
def test_a_constant_or_parameter_must_fit_its_stated_dtype(value):
    with pytest.raises(bf.Error, match="does not fit in int32"):
        bf.Net().constant(value, np.int32)
    with pytest.raises(bf.Error, match="does not fit in int32"):
        bf.Net().param("w", 1, value, dtype=np.int32)
