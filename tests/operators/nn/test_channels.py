import numpy as np
import pytest

from support.cases import Case, check
from support.nets import op

IMAGES = (2, 6, 3, 4)


def leaky(x, slope):
    return np.where(x > 0, x, slope * x)


CASES = {
    "AffineChannel": Case(
        op("AffineChannel", "x s b", "y"),
        [IMAGES, (6,), (6,)],
        lambda x, s, b: np.einsum("nchw,c->nchw", x, s) + b[:, None, None],
    ),
    "AffineChannel NHWC": Case(
        op("AffineChannel", "x s b", "y", order="NHWC"), [IMAGES, (4,), (4,)], lambda x, s, b: x * s + b
    ),
    "AffineChannel wrong order": Case(
        op("AffineChannel", "x s b", "y"),
        [IMAGES, (4,), (4,)],
        raises="(?s)X has 6 channels, but scale has 4.*looks like NHWC",
    ),
    "unknown order": Case(
        op("AffineChannel", "x s b", "y", order="CHWN"), [IMAGES, (6,), (6,)], raises="order must be one of"
    ),
    "PRelu": Case(op("PRelu", "x s", "y"), [IMAGES, (6,)], lambda x, s: leaky(x, s[:, None, None])),
    "PRelu NHWC": Case(op("PRelu", "x s", "y", order="NHWC"), [IMAGES, (4,)], leaky),
    "PRelu shared": Case(op("PRelu", "x s", "y"), [(3, 5), (1,)], leaky),
    "PRelu too few slopes": Case(op("PRelu", "x s", "y"), [IMAGES, (2,)], raises="6 channels, but slope has 2"),
    "ChannelShuffle": Case(op("ChannelShuffle", "x", "y", group=2), [IMAGES], lambda x: x[:, [0, 3, 1, 4, 2, 5]]),
    "ChannelShuffle NHWC": Case(
        op("ChannelShuffle", "x", "y", group=2, order="NHWC"), [IMAGES], lambda x: x[..., [0, 2, 1, 3]]
    ),
    "ChannelShuffle one group": Case(op("ChannelShuffle", "x", "y"), [IMAGES], lambda x: x),
    "ChannelShuffle uneven": Case(op("ChannelShuffle", "x", "y", group=4), [IMAGES], raises="group=4 does not divide"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_channels(case, device):
    check(case, device)
