"""Differentiation of plain kernels: the pullbacks against finite differences, the refusals, and native gradients."""

import numpy as np
import pytest

import blobflow as bf
from blobflow.operators.autodiff.functions import vjp
from support.differences import blobs_of, with_loss
from support.native import assert_close, normal, run_in
from support.nets import op


def assigned(key, rows):
    def function(x):
        y = x * 2
        y[key] = np.tanh(x[rows])
        y *= x
        return y

    return function


FUNCTIONS = {
    "arithmetic": lambda x: (1 - x) / (2 + x * x) * x[0] - np.square(x) + (x * x + 1) ** x + np.abs(x) ** 1.5,
    "exponentials": lambda x: np.log1p(np.exp(x)) + np.log(np.sqrt(x * x + 1)) + np.expm1(-x) + np.sinh(x) * np.cosh(x),
    "angles": lambda x: np.arcsin(np.sin(x) / 2) + np.arccos(np.cos(x) / 2) + np.arctan(x) + np.tan(np.tanh(x)),
    "choices": lambda x: np.where(x > 0, np.floor(x) * x, x.clip(-0.5, None)) + np.minimum(x, x[::-1]),
    "products": lambda x: x @ x.T @ x[:, 0] + x[:, 1] @ (x @ x.swapaxes(0, 1)),
    "reductions": lambda x: x.mean(0) * x.max(axis=1, keepdims=True) + x.min() * x.cumsum(1),
    "joins": lambda x: np.concatenate([np.stack([x, x * x], -1).reshape(3, 8), np.ones((3, 1)), x.repeat(2, 1)], 1),
    "moves": lambda x: np.tril(np.roll(np.flip(x), 1, 0)) + np.moveaxis(np.tile(x, (2, 1, 1)), 0, -1)[..., 1],
    "padding": lambda x: np.pad(x, [(1, 0), (2, 1)], "reflect") * np.pad(x, [(0, 1), (3, 0)], constant_values=2),
    "lookups": lambda x: x[[0, 0, 2], [1, 1, 3]] * x.take(np.array([-1, 3, 0]), 1) + x.repeat([1, 0, 2], 0)[:, :3],
    "assignment": assigned(slice(1, None), 0),
    "assignment to one row twice": assigned([1, 1], slice(2)),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=list(FUNCTIONS))
def test_pullbacks(function):
    rng = np.random.default_rng(0)
    x, direction = rng.standard_normal((2, 3, 4))
    dy = rng.standard_normal(function(x).shape)
    (dx,) = vjp(np, lambda x: [function(x)], [x], [dy])
    slope = ((function(x + 1e-6 * direction) - function(x - 1e-6 * direction)) * dy).sum() / 2e-6
    assert (dx * direction).sum() == pytest.approx(slope, 1e-6)


def through_a_view(x):
    y = x.copy()
    row = y[0]
    row *= 2
    return y


@pytest.mark.parametrize(
    ("function", "cause"),
    [(np.sort, "sort"), (np.asarray, "the values of an array"), (through_a_view, "an assignment through a view")],
)
def test_what_cannot_be_followed_is_refused(function, cause):
    with pytest.raises(bf.Error, match=f"no gradient: its kernel uses {cause}"):
        vjp(np, lambda x: [function(x)], [np.ones((2, 2))], [np.ones((2, 2))])


def test_a_saturated_sigmoid_has_a_gradient_of_zero():
    with np.errstate(all="ignore"):
        (dx,) = vjp(np, lambda x: [1 / (1 + np.exp(-x))], [np.float32([-200, 200])], [np.ones(2, np.float32)])
    assert dx.tolist() == [0, 0]


IMAGE_LAYERS = [
    op("HardSwish", "x", "a"),
    op("Interpolate", "a size", "b"),
    op("OverhangingAveragePool", "b", "c", kernel=2, stride=2, ceil_mode=1),
    op("AdaptiveAveragePool", "c", "y", output_size=[3, 2]),
]
IMAGES = normal(x=(2, 3, 5, 4), weight=(2, 3, 3, 2)) | {"size": np.int32([7, 8])}
SEQUENCES = normal(x=(4, 3, 5), w=(8, 5), u=(8, 2), b=8, h=(3, 2), weight=(4, 3, 2)) | {"n": np.int32([4, 0, 2])}


@pytest.mark.parametrize(
    ("ops", "feeds"), [(IMAGE_LAYERS, IMAGES), ([op("LSTM", "x w u b b h h n", "y", reverse=1)], SEQUENCES)]
)
def test_gradients_are_native(ops, feeds, launches):
    net = with_loss(ops, {"y": "weight"})
    wrt = [name for name, x in feeds.items() if x.dtype.kind == "f" and name != "weight"]
    fetch = blobs_of(bf.add_gradients(net, "the_loss", wrt))
    with bf.Workspace() as native, bf.Workspace(optimize=False) as plain:
        assert_close(run_in(native, net, feeds, fetch), run_in(plain, net, feeds, fetch))
    gradients = [each.type for each in net.op if each.type.endswith("Gradient") and each.type != "LossGradient"]
    assert set(gradients) <= launches.computed
