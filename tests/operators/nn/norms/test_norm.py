import numpy as np
import pytest

from support.cases import Case, check
from support.nets import op


def standardised(x, axes, epsilon=1e-5):
    x = x.astype(np.float64)
    std = np.sqrt(x.var(axes, keepdims=True) + epsilon)
    return (x - x.mean(axes, keepdims=True)) / std, x.mean(axes), std.squeeze(axes)


def trained(x, scale, bias, mean, var, *sums):
    """For channels that come last."""
    rows = x.reshape(-1, x.shape[-1]).astype(np.float64)
    y, batch_mean, std = standardised(rows, 0)
    running = mean + 0.1 * (batch_mean - mean), var + 0.1 * (rows.var(0, ddof=1) - var)
    return (y * scale + bias).reshape(x.shape), *running, batch_mean, 1 / std


def trained_nchw(x, *parameters):
    y, *statistics = trained(np.moveaxis(x, 1, -1), *parameters)
    return np.moveaxis(y, -1, 1), *statistics


def trained_on_both_halves(x, *parameters):
    y, *statistics = trained(BOTH_HALVES, *parameters)
    return y[:4], *statistics


def instance_norm(x, scale, bias):
    y, mean, std = standardised(x, (2, 3))
    return y * scale[:, None, None] + bias[:, None, None], mean, 1 / std


def layer_norm(axes):
    def reference(x, scale=1, bias=0):
        y, mean, std = standardised(x, axes)
        return y * scale + bias, mean[..., None], std[..., None]

    return reference


def lrn(axis, before, after):
    def reference(x):
        c = np.arange(x.shape[axis])
        near = (c[:, None] >= c - before) & (c[:, None] <= c + after)
        scale = 2 + 0.5 * np.moveaxis(np.moveaxis(x**2, axis, -1) @ near, -1, axis) / (before + after + 1)
        return x / scale**0.75, scale

    return reference


def spatial_bn(outputs="y m2 v2 bm bs", inputs="x s b m v", is_test=0, **arguments):
    return op("SpatialBN", inputs, outputs, is_test=is_test, **arguments)


X, C = (2, 3, 4, 5), (3,)
STATE = [C, C, C, np.array([0.5, 1, 2], np.float32)]
BOTH_HALVES = np.random.default_rng(1).standard_normal((8, 3)).astype(np.float32)
LARGE_BATCH = np.random.default_rng(2).random((400_000, 3), np.float32) + 3
LRN = {"alpha": 0.5, "beta": 0.75, "bias": 2.0}

CASES = {
    "SpatialBN test": Case(
        spatial_bn("y", is_test=1, order="NHWC"),
        [(2, 4, 3), *STATE],
        lambda x, s, b, m, v: (x - m) / (v + 1e-5) ** 0.5 * s + b,
    ),
    "SpatialBN train": Case(spatial_bn(), [X, *STATE], trained_nchw),
    "SpatialBN train a large batch": Case(spatial_bn(order="NHWC"), [LARGE_BATCH, *STATE], trained),
    "SpatialBN train from sums": Case(
        spatial_bn(inputs="x s b m v sums sumsq", num_batches=2),
        [BOTH_HALVES[:4], *STATE, BOTH_HALVES.sum(0), (BOTH_HALVES**2).sum(0)],
        trained_on_both_halves,
    ),
    "SpatialBN train on nothing": Case(
        spatial_bn(), [(0, 3, 2), *STATE], lambda x, s, b, m, v: (x, m, v, np.zeros(3), np.zeros(3))
    ),
    "SpatialBN train on one element": Case(
        spatial_bn(), [(1, 3), *STATE], lambda x, s, b, m, v: (b[None], 0.9 * m + 0.1 * x[0], 0.9 * v)
    ),
    "SpatialBN no mode": Case(op("SpatialBN", "x s b m v", "y"), [X, *STATE], raises='"is_test" is required'),
    "SpatialBN train one output": Case(spatial_bn("y"), [X, *STATE], raises="1 output, but with is_test=0 needs 5"),
    "SpatialBN no sums": Case(spatial_bn(num_batches=2), [X, *STATE], raises="needs the inputs sums and sumsq"),
    "SpatialBN short var": Case(spatial_bn(), [X, C, C, C, (2,)], raises="3 channels, but var has 2"),
    "InstanceNorm": Case(op("InstanceNorm", "x s b", "y m r"), [X, C, C], instance_norm),
    "InstanceNorm NHWC": Case(
        op("InstanceNorm", "x s b", "y", order="NHWC"),
        [X, (5,), (5,)],
        lambda x, s, b: standardised(x, (1, 2))[0] * s + b,
    ),
    "InstanceNorm empty batch": Case(op("InstanceNorm", "x s b", "y m r"), [(0, 3, 2, 2), C, C], instance_norm),
    "LayerNorm": Case(op("LayerNorm", "x", "y m s"), [X], layer_norm((1, 2, 3))),
    "LayerNorm affine": Case(
        op("LayerNorm", "x g b", "y m s", axis=-2, elementwise_affine=1), [X, (4, 5), (4, 5)], layer_norm((2, 3))
    ),
    "LayerNorm affine without inputs": Case(
        op("LayerNorm", "x", "y m s", elementwise_affine=1), [X], raises="needs the inputs scale"
    ),
    "LayerNorm short scale": Case(
        op("LayerNorm", "x g b", "y m s", elementwise_affine=1),
        [X, (5,), (5,)],
        raises="60 features .* but scale has 5",
    ),
    "LRN": Case(op("LRN", "x", "y s", size=3, **LRN), [(2, 6, 2, 2)], lrn(1, 1, 1)),
    "LRN even NHWC": Case(op("LRN", "x", "y", size=4, order="NHWC", **LRN), [X], lrn(3, 1, 2)),
    "LRN wider than the channels": Case(op("LRN", "x", "y", size=9, **LRN), [X], lrn(1, 4, 4)),
    "LRN no size": Case(op("LRN", "x", "y"), [X], raises='"size" is required'),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_norm(case, device):
    check(case, device)
