"""Records caffe2_functions.json.xz. Run it with the Caffe2 of PyTorch 1.10.2."""

import json
import lzma
from pathlib import Path

import numpy as np
from caffe2.python import core, workspace

RNG = np.random.RandomState(0)
RECORDS = []


def packed(array):
    return array.dtype.name, array.shape, array.tobytes().hex()


def case(kind, *inputs, outputs="y", **arguments):
    """An input is an array, or a shape for a normal one."""
    arrays = [(RNG.standard_normal(x) * 2).astype("f") if isinstance(x, tuple) else x for x in inputs]
    feeds = {f"x{i}": x for i, x in enumerate(arrays)}
    op = core.CreateOperator(kind, list(feeds), outputs.split(), **arguments)
    op.ClearField("debug_info")
    for name, x in feeds.items():
        workspace.FeedBlob(name, x)
    workspace.RunOperatorOnce(op)
    results = [packed(workspace.FetchBlob(name)) for name in op.output]
    RECORDS.append({"op": op.SerializeToString().hex(), "feeds": list(map(packed, arrays)), "results": results})


def ints(*values, dtype="int64"):
    return np.array(values, dtype)


M, CUBE, IMAGES = (3, 4), (2, 3, 4), (1, 2, 5, 6)
EDGES = np.array([-30, -2.5, -1, -0.5, 0, 1e-4, 0.5, 1, 1.5, 2.5, 30], "f")
TOP, MASK = ints(7, -7, 0, 6), np.array([True, False, True])

for kind in [
    "Floor",
    "Ceil",
    "Sign",
    "Sin",
    "Cos",
    "Tan",
    "Sinh",
    "Cosh",
    "Atan",
    "Erf",
    "HardSigmoid",
    "Selu",
    "Softsign",
    "ThresholdedRelu",
    "Swish",
    "Mish",
]:
    case(kind, EDGES)
for kind in ["Asin", "Acos", "Reciprocal", "Rsqrt", "Log1p"]:
    case(kind, RNG.uniform(0.05, 0.95, 5).astype("f"))
case("IsNaN", np.array([np.nan, np.inf, 0], "f"))
case("HardSigmoid", EDGES, alpha=1 / 6, beta=0.25)
case("Selu", EDGES, alpha=0.5, scale=2.0)
case("ThresholdedRelu", EDGES, alpha=0.5)
for kind in ("BitwiseAnd", "BitwiseOr", "BitwiseXor"):
    case(kind, TOP, ints([5], [-2]))
case("Xor", MASK, MASK.reshape(3, 1))
for follows in (0, 1):
    case("Mod", TOP, divisor=3, sign_follow_divisor=follows)
    case("Mod", TOP.astype("i"), divisor=-3, sign_follow_divisor=follows)
case("Mean", M, M, M)
case("Conditional", MASK, M, M)
case("ATen", MASK.reshape(3, 1), M, (4,), operator="where")
case("ATen", ints([0, 2], [3, 0]), operator="nonzero")
for kind in ("ReduceMin", "ReduceL1", "ReduceL2"):
    case(kind, CUBE)
    case(kind, CUBE, axes=[0, 2], keepdims=0)
case("ArgMin", CUBE)
case("ArgMin", ints([2, 1, 1], [0, 5, 0], dtype="i"), axis=0, keepdims=0)
case("Expand", (3, 1), ints(2, 1, 4))
case("Expand", (2, 3, 1), ints(-1, 2))
case("NumpyTile", CUBE, ints(2, 1, 3))
case("Size", CUBE)
case("OneHot", ints(2, 0, 3), np.array(4))
case("Unique", ints(5, 1, 5, 3, dtype="i"), outputs="y z")
case("BooleanMask", M, MASK, outputs="y z")
case("ScatterAssign", M, ints(2, 0, 2, dtype="i"), M, outputs="x0")
case("ScatterAssign", ints(0, 0, 0), ints(1, dtype="i"), ints(-1), outputs="x0")
case("Scatter", M, ints([3, 0], [1, 1], [2, 3]), (3, 2), outputs="x0")
case("Scatter", M, ints([2, 0, 1, 1]), (1, 4), outputs="x0", axis=0)
case("FCTransposed", M, (4, 2), (2,))
case("FCTransposed", CUBE, (4, 2), (2,), axis=2)
case("LpPool", IMAGES, kernel=2, stride=2)
case("LpPool", IMAGES, kernel=3, pad=1, p=3.0)
for order, image, patches in (("NCHW", IMAGES, (1, 8, 3, 3)), ("NHWC", (1, 5, 6, 2), (1, 3, 3, 8))):
    window = {"kernel": 2, "stride": 2, "pad": 1, "dilation": 2, "order": order}
    case("Im2Col", image, **window)
    case("Col2Im", patches, image, **window)


def loop_body(inputs, outputs, *ops):
    body = core.Net("body").Proto()
    body.external_input.extend(inputs.split())
    body.external_output.extend(outputs.split())
    for kind, reads, writes, arguments in ops:
        body.op.extend([core.CreateOperator(kind, reads.split(), writes.split(), **arguments)])
        body.op[-1].ClearField("debug_info")
    return body


FIBONACCI = [
    ("Add", "a b", "sum", {}),
    ("Copy", "b", "old", {}),
    ("ConstantFill", "", "end", {"shape": [1], "value": 20.0}),
    ("LT", "sum end", "more", {}),
    ("ExpandDims", "i", "numbers", {"dims": [0]}),
    ("ExpandDims", "sum", "sums", {"dims": [0]}),
]
for trips, go, counts, tests in [(4, True, 1, 1), (9, True, 1, 0), (0, True, 0, 1), (3, False, 1, 1), (0, True, 1, 1)]:
    has_rows = go and (trips or not counts)  # a loop that never runs gives int32 rows, whatever its body
    body = loop_body("i go a b", "more old sum" + " numbers sums" * bool(has_rows), *FIBONACCI)
    given = np.array(trips), np.array(go), np.zeros(1, "f"), np.ones(1, "f")
    case(
        "ONNXWhile", *given, outputs="y z n s" if has_rows else "y z", body=body, has_trip_count=counts, has_cond=tests
    )
body = loop_body("i go h x3", "more next", ("MatMul", "h x3", "next", {}), ("Copy", "go", "more", {}))
as_emitted = {"has_trip_count": 1, "has_cond": 1, "disable_scopes": 1, "num_loop_carried_deps": 1}
case("ONNXWhile", np.array(3), np.array(True), M, (4, 4), body=body, **as_emitted)

Path(__file__).with_name("caffe2_functions.json.xz").write_bytes(lzma.compress(json.dumps(RECORDS).encode()))
