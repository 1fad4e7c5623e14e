import numpy as np
import pytest

from support.cases import Case, check
from support.nets import op


def pad(**arguments):
    return op("PadImage", "x", "y", **arguments)


def resize(inputs="x", **arguments):
    return op("ResizeNearest", inputs, "y", **arguments)


def cells(rows, columns):
    return lambda x, *scales: x[:, :, rows][..., columns]


def framed(x):
    y = np.full((2, 4, 8, 4), 1.5)
    y[:, 1:, 2:5] = x
    return y


X = (2, 3, 3, 4)

CASES = {
    "pad constant NHWC": Case(pad(pads=[1, 2, 0, 3], value=1.5, order="NHWC"), [X], framed),
    "pad reflect": Case(pad(pads=[2, 0, 1, 1], mode="reflect"), [X], cells([2, 1, 0, 1, 2, 1], [0, 1, 2, 3, 2])),
    "pad edge": Case(pad(pad=1, mode="edge"), [X], cells([0, 0, 1, 2, 2], [0, 0, 1, 2, 3, 3])),
    "pad negative": Case(pad(pads=[-1, 1, 0, -2], mode="edge"), [X], cells([1, 2], [0, 0, 1])),
    "pad nothing": Case(pad(), [X], lambda x: x),
    "pad empty batch": Case(pad(pad=1, mode="reflect"), [(0, 3, 3, 4)], lambda x: np.empty((0, 3, 5, 6))),
    "pad reflect too far": Case(pad(pad=3, mode="reflect"), [X], raises="reflecting 3 cells .* X has 3"),
    "pad takes off too much": Case(pad(pad=-2), [X], raises="more than the 3 cells"),
    "pad without an edge": Case(pad(pad=1, mode="edge"), [(1, 1, 0, 2)], raises="no edge"),
    "pad bytes with 300": Case(pad(pad=1, value=300.0), [np.zeros(X, np.uint8)], raises="does not fit in uint8"),
    "pad unknown mode": Case(pad(mode="mirror"), [X], raises="mode must be one of"),
    "resize": Case(resize(height_scale=1.5, width_scale=0.5), [X], cells([0, 0, 1, 2], [0, 2])),
    "resize NHWC": Case(
        resize(height_scale=2.0, width_scale=3.0, order="NHWC"), [X], lambda x: x.repeat(2, 1).repeat(3, 2)
    ),
    "resize rounds in float32": Case(resize(width_scale=0.7), [(1, 1, 1, 10)], cells([0], [0, 1, 2, 4, 5, 7, 8])),
    "resize by an input": Case(
        resize("x s"), [X, np.array([2, 1], np.float32)], cells([0, 0, 1, 1, 2, 2], [0, 1, 2, 3])
    ),
    "resize to nothing": Case(resize(height_scale=0.1), [X], lambda x: np.empty((2, 3, 0, 4))),
    "resize by zero": Case(resize(height_scale=0.0), [X], raises="positive and finite, not 0.0"),
    "resize absurdly": Case(resize(height_scale=1e38), [X], raises="is too large"),
    "resize by three scales": Case(resize("x s"), [X, (3,)], raises="scales has 3 values"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_spatial(case, device):
    check(case, device)
