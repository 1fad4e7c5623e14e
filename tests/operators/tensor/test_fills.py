import numpy as np
import pytest

import blobflow as bf
from support.cases import Case, check
from support.nets import net, op


def constant(inputs="", **arguments):
    return op("ConstantFill", inputs, "y", **arguments)


def given(kind, values, **arguments):
    return op(f"GivenTensor{kind}Fill", "", "y", values=values, **{"shape": [2]} | arguments)


def span(dtype, bounds, want=None, raises=None):
    names = " ".join("abc"[: len(bounds)])
    return Case(op("Range", names, "y"), [np.array(bound, dtype) for bound in bounds], lambda *_: want, raises)


CASES = {
    "constant": Case(constant(shape=[1, 2], value=1.5), [], lambda: [[1.5, 1.5]]),
    "constant scalar": Case(constant(), [], lambda: 0),
    "constant strings": Case(constant(shape=[1], value=b"a", dtype=4), [], lambda: np.array([b"a"], object)),
    "like an input": Case(constant("x", extra_shape=[1], value=7), [(2,)], lambda x: [[7], [7]]),
    "input as shape": Case(constant("x", input_as_shape=1), [np.int64([2, 0, 3])], lambda x: np.zeros(x)),
    "value as an input": Case(constant("x v"), [(3,), (1,)], lambda x, v: [v[0]] * 3),
    "value of another dtype": Case(constant("x v"), [(3,), np.int32([1])], raises="value is int32, but Y is float32"),
    "several values": Case(constant("x v"), [(3,), (2,)], raises="must hold one element"),
    "input and shape": Case(constant("x", shape=[1]), [(2,)], raises="both an input and a shape"),
    "negative size": Case(constant("x", input_as_shape=1), [np.int64([-1])], raises="negative size"),
    "float for an integer": Case(constant(value=1.5, dtype=2), [], raises="given as f"),
    "impossible shape": Case(constant(shape=[2**40, 0, 2**40]), [], raises="too large"),
    "impossible shape input": Case(constant("x", input_as_shape=1), [np.int64([2**62])], raises="too large"),
    "impossible rank": Case(constant(shape=[1] * 70), [], raises="70 dimensions"),
    "given in C order": Case(given("", [1.0, 2.0, 3.0, 4.0], shape=[2, 2]), [], lambda: [[1, 2], [3, 4]]),
    "too few values": Case(given("", [1.0]), [], raises="calls for 2 values, but there are 1"),
    "integers for floats": Case(given("", [1, 2]), [], raises="given as ints"),
    "value does not fit": Case(given("Int16", [1, 40000]), [], raises="40000 does not fit in int16"),
    "two byte strings": Case(given("ByteStringToUInt8", [b"a", b"b"]), [], raises="exactly one"),
    "Range to a stop": span("int64", [3], [0, 1, 2]),
    "Range from a start": span("int32", [[-1], [1]], [-1, 0]),
    "Range down": span("int32", [5, 0, -2], [5, 3, 1]),
    "Range empty": span("int32", [5, 0], []),
    "Range of floats": span("float32", [0, 0.3, 0.1], [0, 0.1, 0.2]),
    "Range standing still": span("int32", [0, 1, 0], raises="step is 0"),
    "Range without end": span("float32", [np.inf], raises="cannot count from 0 to inf"),
    "Range to NaN": span("float32", [np.nan], raises="cannot count"),
    "Range of a vector": span("int32", [[1, 2]], raises="must hold one element"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_fills(case, device):
    check(case, device)


@pytest.mark.parametrize(
    ("fill", "dtype", "want"),
    [
        (constant(shape=[2], value=3), "int64", [3, 3]),
        (constant(shape=[2], value=1, dtype=5), "bool", [True, True]),
        (given("", [0.5, 2.0]), "float32", [0.5, 2]),
        (given("", [1, 2], dtype=10), "int64", [1, 2]),
        (given("Double", [0.5, 2.0]), "float64", [0.5, 2]),
        (given("Int16", [-3, 4]), "int16", [-3, 4]),
        (given("Int", [-3, 4], dtype=10), "int32", [-3, 4]),
        (given("Int64", [2**40, 4]), "int64", [2**40, 4]),
        (given("Bool", [1, 0]), "bool", [True, False]),
        (given("String", [b"a\0", b""]), "object", [b"a\0", b""]),
        (given("ByteStringToUInt8", [b"\xff\0"]), "uint8", [255, 0]),
    ],
)
def test_dtypes(fill, dtype, want, device):
    with bf.Workspace(device) as ws:
        ws.run(net(fill))
        assert (ws.fetch("y").dtype, ws.fetch("y").tolist()) == (dtype, want)


def test_a_range_up_to_a_dimension_keeps_its_name():
    counting = net(op("Shape", "x", "n", axes=[0]), op("Range", "n", "y"))
    assert bf.infer(counting, {"x": bf.Spec(("N", 3), "float32")})["y"].shape == ("N",)
