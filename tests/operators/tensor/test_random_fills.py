import math

import numpy as np
import pytest

import blobflow as bf
from support.cases import Case, check
from support.nets import net, op

SHAPE = [40, 10, 250]


def drawn(device, type, **arguments):
    with bf.Workspace(device) as ws:
        ws.run(net(op(type, "", "y", **arguments)))
        return ws.fetch("y")


def bounded(low, high, want):
    return Case(op("UniformIntFill", "x a b", "y"), [(2, 3), np.int32([low]), np.int32([high])], lambda *_: want)


CASES = {
    "no spread": Case(op("GaussianFill", "", "y", mean=2.0, std=0.0), [], lambda: 2),
    "one value": Case(op("UniformFill", "", "y", min=2.0, max=2.0), [], lambda: 2),
    "one integer": Case(op("UniformIntFill", "", "y", min=2, max=2), [], lambda: 2),
    "empty weights": Case(op("XavierFill", "x", "y"), [(0, 3)], lambda x: x),
    "bounds as inputs": bounded(4, 4, [[4] * 3] * 2),
    "crossed inputs": bounded(4, 3, np.empty((0, 3))),
    "crossed arguments": Case(op("UniformFill", "", "y", min=2.0), [], raises="min=2.0 is above max=1.0"),
    "one bound": Case(op("UniformFill", "x a", "y"), [(2,), ()], raises="not max"),
    "bounds twice": Case(op("UniformFill", "x a b", "y", max=3.0), [(2,), (), ()], raises="both as inputs and"),
    "long bound": Case(op("UniformFill", "x a b", "y"), [(2,), (), (2,)], raises="max has shape"),
    "bound too large": Case(op("UniformIntFill", "", "y", max=2**31), [], raises="max must be at most"),
    "negative spread": Case(op("GaussianFill", "", "y", std=-1.0), [], raises="std must be at least 0"),
    "MSRA of a vector": Case(op("MSRAFill", "", "y", shape=[3]), [], raises="1 dimension, but needs at least 2"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_random_fills(case, device):
    check(case, device)


@pytest.mark.parametrize(
    ("type", "arguments", "mean", "variance", "kurtosis"),
    [
        ("GaussianFill", {"mean": -1.0, "std": 3.0}, -1, 9, 3),
        ("UniformFill", {"min": -1.0, "max": 5.0}, 2, 3, 1.8),
        ("XavierFill", {}, 0, 1 / 2500, 1.8),
        ("MSRAFill", {}, 0, 2 / 10000, 3),
    ],
)
def test_moments(type, arguments, mean, variance, kurtosis, device):
    y = drawn(device, type, shape=SHAPE, **arguments)
    assert (y.dtype, list(y.shape)) == ("float32", SHAPE)
    standard = (y.astype(float) - mean) / math.sqrt(variance)
    for power, want in ((1, 0), (2, 1), (4, kurtosis)):
        terms = standard**power
        assert abs(terms.mean() - want) < 5 * terms.std() / math.sqrt(y.size)


def test_integers_include_both_bounds(device):
    y = drawn(device, "UniformIntFill", shape=[200], min=-1, max=2)
    assert (y.dtype, set(y.tolist())) == ("int32", {-1, 0, 1, 2})


def test_every_device_draws_the_same(device):
    np.testing.assert_array_equal(drawn(device, "GaussianFill", shape=[9]), drawn("cpu", "GaussianFill", shape=[9]))


def test_every_run_and_every_blob_draws_anew(device):
    fills = net(op("UniformFill", "", "a", shape=[4]), op("UniformFill", "", "b", shape=[4]))
    with bf.Workspace(device) as ws:
        draws = [y.tobytes() for _ in range(2) for y in ws.run(fills, fetch=["a", "b"]).values()]
    assert len(set(draws)) == 4
