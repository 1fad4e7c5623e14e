import numpy as np
import pytest

import blobflow as bf
from support.cases import Case, check
from support.nets import net, op

PRE, DE = "PackedInt8BGRANHWCToNCHWCStylizerPreprocess", "BRGNCHWCToPackedInt8BGRAStylizerDeprocess"
PIXELS = np.arange(48, dtype=np.uint8).reshape(2, 2, 3, 4)
MEAN = np.array([1, 2, 3], np.float32)

CASES = {
    "preprocess": Case(
        op(PRE, "x m", "y", noise_std=0.0),
        [PIXELS, MEAN],
        lambda x, m: np.stack([x[..., c] - m[c] for c in range(3)], 1),
    ),
    "preprocess without alpha": Case(
        op(PRE, "x m", "y"), [PIXELS[..., :3], MEAN], raises="3 channels, but needs the 4"
    ),
    "deprocess": Case(
        op(DE, "x m", "y"),
        [np.array([[[[-5, 0.9]], [[300, 7.5]], [[251.9, 252]]]], np.float32), MEAN],
        lambda x, m: [[[[0, 255, 254, 255], [1, 9, 255, 255]]]],
    ),
    "deprocess short mean": Case(op(DE, "x m", "y"), [(1, 3, 2, 2), (2,)], raises="mean has 2 values"),
}


def test_noise_is_on_by_default_and_repeats(device):
    with bf.Workspace(device) as ws:
        ws.feed("x", np.zeros((1, 2, 491, 4), np.uint8))
        ws.feed("m", np.zeros(3, np.float32))
        noise = ws.run(net(op(PRE, "x m", "y")), fetch=["y"])["y"][0, 0]
    assert 9 < noise.std() < 11
    np.testing.assert_array_equal(noise[0], noise[1])


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_stylizer(case, device):
    check(case, device)
