import math

import numpy as np
import pytest

import blobflow as bf
from support.cases import Case, check
from support.nets import net, op

EXTREMES = np.float32([-1000, -30, 0, 30, 1000])
POSITIVE = np.float32([0.25, 1, 7])


def each(type, x, function, **arguments):
    """The reference works on one Python number at a time."""
    return Case(op(type, "x", "y", **arguments), [x], np.vectorize(function, otypes=[float]))


CASES = {
    "Relu": each("Relu", (3, 4), lambda v: v if v > 0 else 0),
    "Relu NaN": each("Relu", np.float32([np.nan]), lambda v: math.nan),
    "Relu empty": each("Relu", (0, 4), float),
    "LeakyRelu": each("LeakyRelu", (3, 4), lambda v: v if v > 0 else v / 100),
    "LeakyRelu steep": each("LeakyRelu", (3, 4), lambda v: v if v > 0 else 3 * v, alpha=3.0),
    "LeakyRelu flat": each("LeakyRelu", np.float32([-1, np.inf]), lambda v: max(v, 0), alpha=0.0),
    "Elu": each("Elu", (3, 4), lambda v: v if v > 0 else (math.exp(v) - 1) / 2, alpha=0.5),
    "Elu extremes": each("Elu", EXTREMES, lambda v: max(v, -1)),
    "Sigmoid": each("Sigmoid", (3, 4), lambda v: (1 + math.tanh(v / 2)) / 2),
    "Sigmoid extremes": each("Sigmoid", EXTREMES, lambda v: (1 + math.tanh(v / 2)) / 2),
    "Tanh": each("Tanh", (3, 4), lambda v: math.sinh(v) / math.cosh(v)),
    "Softplus": each("Softplus", (3, 4), lambda v: math.log(1 + math.exp(v))),
    "Softplus extremes": each("Softplus", EXTREMES, lambda v: max(v, 0) if v else math.log(2)),
    "Exp": each("Exp", (), math.exp),
    "Log": each("Log", POSITIVE, math.log),
    "Log of 0 and below": each("Log", np.float32([0, -1]), lambda v: math.nan if v else -math.inf),
    "Sqrt": each("Sqrt", POSITIVE, math.sqrt),
    "Sqr": each("Sqr", (3, 4), lambda v: math.pow(v, 2)),
    "Abs": each("Abs", np.int32([-3, 0, 2]), math.fabs),
    "Negative": each("Negative", (3, 4), lambda v: 0 - v),
    "Not": each("Not", np.array([True, False]), lambda v: not v),
    "Clip": each("Clip", (3, 4), lambda v: sorted([-0.5, v, 0.25])[1], min=-0.5, max=0.25),
    "Clip one side": each("Clip", EXTREMES, lambda v: min(v, 2), max=2.0),
    "Clip crossed bounds": each("Clip", EXTREMES, lambda v: 1, min=3.0, max=1.0),
    "Scale": each("Scale", (3, 4), lambda v: v / 4, scale=0.25),
    "Cast truncates": each("Cast", np.float32([-1.7, 2.9]), math.trunc, to=2),
    "Cast wraps": each("Cast", np.float32([300, -1]), lambda v: v % 256, to="uint8"),
    "Cast to bool": each("Cast", np.float32([0, 0.1, -2]), bool, to=5),
    "Cast to strings": Case(op("Cast", "x", "y", to="string"), [(2,)], raises="not implemented"),
    "Cast to a misspelling": Case(op("Cast", "x", "y", to="flaot"), [(2,)], raises="unknown data type"),
    "Exp of integers": Case(op("Exp", "x", "y"), [np.int32([1])], raises="X is int32"),
    "Not of floats": Case(op("Not", "x", "y"), [(2,)], raises="X is float32, but must be bool"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_unary(case, device):
    check(case, device)


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("type", ["Relu", "LeakyRelu", "Elu", "Sigmoid", "Softplus", "Clip", "Scale"])
def test_constants_do_not_change_the_dtype(type, dtype, shape, device):
    with bf.Workspace(device) as ws:
        ws.feed("x", np.ones(shape, dtype))
        ws.run(net(op(type, "x", "y")))
        assert (ws.fetch("y").dtype, ws.fetch("y").shape) == (dtype, shape)
