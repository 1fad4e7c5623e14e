import numpy as np
import pytest

from blobflow.operators.nn.windows import im2col
from support.cases import Case, check
from support.nets import op


def conv(inputs="x w b", type="Conv", **arguments):
    return op(type, inputs, "y", **arguments)


def transpose(**arguments):
    return conv(type="ConvTranspose", **arguments)


def correlated(stride=1, pad=0, dilation=1, group=1):
    """Each output element on its own, from a padded copy."""

    def reference(x, w, b=None):
        x = np.pad(x.astype(np.float64), [(0, 0)] * 2 + [pad if isinstance(pad, tuple) else (pad, pad)] * (x.ndim - 2))
        spans = [(k - 1) * dilation + 1 for k in w.shape[2:]]
        y = np.zeros((len(x), len(w), *((n - span) // stride + 1 for n, span in zip(x.shape[2:], spans, strict=True))))
        for n, m, *at in np.ndindex(y.shape):
            first = m // (len(w) // group) * w.shape[1]
            cells = [slice(i * stride, i * stride + span, dilation) for i, span in zip(at, spans, strict=True)]
            y[n, m, *at] = np.sum(x[n, first : first + w.shape[1], *cells] * w[m]) + (0 if b is None else b[m])
        return y

    return reference


def spread(stride=1, pad=0, adj=0, group=1):
    """A plain convolution with flipped filters, over an X with zeros between its cells."""

    def reference(x, w, b):
        sparse = np.zeros((*x.shape[:2], *((n - 1) * stride + 1 for n in x.shape[2:])))
        sparse[..., ::stride, ::stride] = x
        flipped = np.concatenate([block.swapaxes(0, 1) for block in np.split(w[..., ::-1, ::-1], group)])
        margin = w.shape[-1] - 1 - pad
        return correlated(pad=(margin, margin + adj), group=group)(sparse, flipped, b)

    return reference


def nhwc(reference):
    return lambda x, w, b: np.moveaxis(reference(np.moveaxis(x, -1, 1), np.moveaxis(w, -1, 1), b), 1, -1)


X, W, B = (2, 4, 5, 6), (6, 4, 3, 3), (6,)
GROUPED = {"stride": 2, "pad": 2, "dilation": 2, "group": 2}
ONES = np.ones((1, 2, 50, 50), np.float16)

CASES = {
    "plain": Case(conv(kernel=3), [X, W, B], correlated()),
    "no bias": Case(conv(inputs="x w", kernel=3, pad=1), [X, W], correlated(pad=1)),
    "1D": Case(conv(type="Conv1D", kernels=[2], pads=[2, 0]), [(2, 4, 5), (6, 4, 2), B], correlated(pad=(2, 0))),
    "3D": Case(conv(type="Conv3D", kernels=[2, 1, 3]), [(1, 2, 3, 2, 4), (6, 2, 2, 1, 3), B], correlated()),
    "grouped": Case(conv(kernel=3, **GROUPED), [X, (6, 2, 3, 3), B], correlated(**GROUPED)),
    "grouped NHWC": Case(
        conv(kernel=3, order="NHWC", **GROUPED), [(2, 5, 6, 4), (6, 3, 3, 2), B], nhwc(correlated(**GROUPED))
    ),
    "depthwise": Case(conv(kernel=3, pad=1, group=4), [X, (8, 1, 3, 3), (8,)], correlated(pad=1, group=4)),
    "pointwise": Case(conv(kernel=1, group=2), [X, (6, 2, 1, 1), B], correlated(group=2)),
    "pointwise NHWC": Case(conv(kernel=1, order="NHWC"), [X, (6, 1, 1, 6), B], nhwc(correlated())),
    "pointwise strided": Case(conv(kernel=1, stride=2), [X, (6, 4, 1, 1), B], correlated(stride=2)),
    "same": Case(conv(kernel=2, legacy_pad=2), [X, (6, 4, 2, 2), B], correlated(pad=(0, 1))),
    "float16 sums past 2048": Case(
        conv(inputs="x w", kernel=50, group=2), [ONES, ONES.reshape(2, 1, 50, 50)], correlated(group=2)
    ),
    "empty batch": Case(conv(kernel=3), [(0, 4, 5, 6), W, B], correlated()),
    "no kernel": Case(conv(), [X, W, B], raises="needs a kernel size"),
    "other kernel": Case(conv(kernel=2), [X, W, B], raises=r"kernel is \(2, 2\), but W's is \(3, 3\)"),
    "short list": Case(conv(kernels=[3]), [X, W, B], raises="kernel has 1 value, but X has 2 spatial"),
    "other rank": Case(conv(kernel=3), [X, (6, 4, 3), B], raises="X has 4 dimensions, but W has 3"),
    "wrong channels": Case(conv(kernel=3, group=2), [X, W, B], raises="4 channels, but W takes 8 with group=2"),
    "uneven groups": Case(conv(kernel=3, group=4), [X, (6, 1, 3, 3), B], raises="6 filters, which group=4"),
    "short bias": Case(conv(kernel=3), [X, W, (5,)], raises="W gives 6 channels, but b has 5"),
    "small image": Case(conv(kernel=3, dilation=3), [X, W, B], raises="spans 7 cells, but X has 5"),
    "negative padding": Case(conv(kernel=3, pad=-1), [X, W, B], raises="at least 0, not -1"),
    "absurd padding": Case(conv(kernel=3, pad=2**31), [X, W, B], raises="is too large"),
    "padding twice": Case(conv(kernel=3, pad=1, legacy_pad=2), [X, W, B], raises="decides the padding"),
    "transposed": Case(transpose(kernel=3), [X, (4, 6, 3, 3), B], spread()),
    "transposed grouped": Case(
        transpose(kernel=3, stride=2, pad=1, adj=1, group=2), [X, (4, 3, 3, 3), B], spread(2, 1, 1, 2)
    ),
    "transposed NHWC": Case(
        transpose(kernel=2, stride=3, order="NHWC"), [(2, 3, 2, 4), (4, 2, 2, 6), B], nhwc(spread(3))
    ),
    "transposed empty batch": Case(transpose(kernel=3), [(0, 4, 2, 2), (4, 6, 3, 3), B], spread()),
    "transposed with Conv's W": Case(transpose(kernel=3), [X, W, B], raises="4 channels, but W takes 6"),
    "transposed large adj": Case(transpose(kernel=3, adj=2), [X, (4, 6, 3, 3), B], raises="adj=2 is larger"),
    "transposed to nothing": Case(transpose(kernel=3, pad=4), [X, (4, 6, 3, 3), B], raises="leaves no output"),
}

IN_PARTS = {
    "columns": (9000, Case(conv(kernel=3, pad=1), [(5, 4, 5, 6), W, B], correlated(pad=1))),
    "depthwise": (
        1000,
        Case(conv(kernel=3, pad=1, group=4), [(5, 4, 5, 6), (4, 1, 3, 3), (4,)], correlated(pad=1, group=4)),
    ),
    "transposed": (14000, Case(transpose(kernel=3), [(5, 4, 5, 6), (4, 6, 3, 3), B], spread())),
}


@pytest.mark.parametrize(("two_samples", "case"), IN_PARTS.values(), ids=list(IN_PARTS))
def test_a_batch_in_parts(two_samples, case, device, monkeypatch):
    monkeypatch.setattr(im2col, "COLUMN_BYTES", two_samples)
    check(case, device)


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_conv(case, device):
    check(case, device)
