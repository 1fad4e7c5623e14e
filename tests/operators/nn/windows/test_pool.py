import numpy as np
import pytest

from support.cases import Case, check
from support.nets import op


def pooled(reduce, kernel, stride=1, pad=(0, 0), fill=np.nan):
    """Whole windows of a copy whose padding is NaN, which the reduction skips."""

    def reference(x):
        rank = x.ndim - 2
        padded = np.pad(x, [(0, 0)] * 2 + [pad] * rank, constant_values=fill)
        windows = np.lib.stride_tricks.sliding_window_view(padded, (kernel,) * rank, range(2, x.ndim))
        return reduce(windows[:, :, *[slice(None, None, stride)] * rank], axis=tuple(range(-rank, 0)))

    return reference


def largest(**arguments):
    return op("MaxPool", "x", "y", **arguments)


def average(**arguments):
    return op("AveragePool", "x", "y", **arguments)


X = (2, 3, 6, 8)
NEGATIVE = -np.arange(1, 17, dtype=np.float32).reshape(1, 1, 4, 4)

CASES = {
    "max with stride 1": Case(largest(kernel=3), [X], pooled(np.max, 3)),
    "max never takes padding": Case(largest(kernel=3, pad=2), [NEGATIVE], pooled(np.nanmax, 3, pad=(2, 2))),
    "max rounded up": Case(largest(kernel=3, stride=2, legacy_pad=3), [X], pooled(np.nanmax, 3, 2, (0, 1))),
    "max 1D": Case(op("MaxPool1D", "x", "y", kernel=2, stride=3), [(2, 3, 9)], pooled(np.max, 2, 3)),
    "max global": Case(largest(global_pooling=1, kernel=0, legacy_pad=3), [(2, 3, 4, 4)], pooled(np.max, 4)),
    "max empty batch": Case(largest(global_pooling=1), [(0, 3, 4, 4)], lambda x: np.empty((0, 3, 1, 1))),
    "average": Case(average(kernel=2, stride=2), [X], pooled(np.mean, 2, 2)),
    "average skips padding": Case(average(kernel=3, stride=2, pad=1), [X], pooled(np.nanmean, 3, 2, (1, 1))),
    "average counts padding": Case(
        average(kernel=3, pad=1, count_include_pad=1), [X], pooled(np.mean, 3, 1, (1, 1), 0)
    ),
    "average 3D": Case(
        op("AveragePool3D", "x", "y", kernels=[2] * 3, legacy_pad=2),
        [(1, 2, 3, 4, 2)],
        pooled(np.nanmean, 2, 1, (0, 1)),
    ),
    "average NHWC": Case(
        average(kernel=3, pad=1, order="NHWC"),
        [X],
        lambda x: np.moveaxis(pooled(np.nanmean, 3, 1, (1, 1))(np.moveaxis(x, 3, 1)), 1, 3),
    ),
    "average global NHWC": Case(
        average(global_pooling=1, order="NHWC"), [X], lambda x: np.einsum("nhwc->nc", x)[:, None, None] / 18
    ),
    "average of large float16": Case(
        average(kernel=2), [np.full((1, 1, 3, 3), 6e4, np.float16)], lambda x: x[..., 1:, 1:]
    ),
    "no kernel": Case(largest(), [X], raises="needs a kernel size"),
    "dilation": Case(largest(kernel=2, dilation=2), [X], raises="dilation must be 1, not 2"),
    "padding as large as the kernel": Case(largest(kernel=2, pad=2), [X], raises="padding of 2 must be smaller"),
    "small image": Case(average(kernel=7), [X], raises="spans 7 cells, but X has 6"),
    "global with a stride": Case(average(global_pooling=1, stride=2), [X], raises="no padding and no stride"),
    "global over nothing": Case(largest(global_pooling=1), [(2, 3, 0, 4)], raises="dimension of size 0"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_pool(case, device):
    check(case, device)
