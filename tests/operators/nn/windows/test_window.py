import itertools

import numpy as np
import pytest

import blobflow as bf
from blobflow.operators.nn.windows.conv import Conv, ConvTranspose
from blobflow.operators.nn.windows.pool import MaxPool
from blobflow.operators.nn.windows.window import Window
from blobflow.proto.errors import NetWarning
from blobflow.runtime.ir.spec import Spec
from support.nets import net, op


def test_the_three_spellings_agree():
    expected = Window((8, 9), (3, 3), (2, 2), (2, 2), (1, 1), (1, 1), (3, 4))
    pairs = {f"{name}_{side}": size for name, size in (("kernel", 3), ("stride", 2), ("dilation", 2)) for side in "hw"}
    assert Conv(kernel=3, stride=2, dilation=2, pad=1).window((8, 9)) == expected
    assert Conv(**pairs, pad_t=1, pad_l=1, pad_b=1, pad_r=1).window((8, 9)) == expected
    assert Conv(kernels=(3, 3), strides=(2, 2), dilations=(2, 2), pads=(1, 1, 1, 1)).window((8, 9)) == expected


@pytest.mark.parametrize(
    ("arguments", "size", "before", "after", "output"),
    [
        ({"legacy_pad": 1}, 8, 0, 0, 3),
        ({"legacy_pad": 2}, 8, 0, 1, 4),
        ({"legacy_pad": 2}, 7, 1, 1, 4),
        ({"legacy_pad": 2, "kernel": 1, "stride": 3}, 6, -1, -1, 2),
        ({"legacy_pad": 3}, 8, 0, 1, 4),
        ({"legacy_pad": 3}, 2, 0, 1, 1),
        ({"legacy_pad": 3, "pad": 1}, 6, 1, 2, 4),
        ({"legacy_pad": 3, "pad": 1, "kernel": 2}, 5, 1, 1, 3),
    ],
)
def test_legacy_padding(arguments, size, before, after, output):
    window = MaxPool(**{"kernel": 3, "stride": 2} | arguments).window((size,))
    assert (window.before, window.after, window.output) == ((before,), (after,), (output,))


def test_a_transposed_window_is_that_of_its_convolution():
    transposed = ConvTranspose(kernel=3, stride=2, pad=1, adj=1).window((4, 5))
    assert transposed == Conv(kernel=3, stride=2, pad=1).window((8, 10))


def test_taps_cover_exactly_the_cells_inside_the_image():
    for size, kernel, stride, dilation, pad in itertools.product((5, 6), (1, 2, 3), (1, 2, 4), (1, 2), (0, 1, 5)):
        window = Conv(kernel=kernel, stride=stride, dilation=dilation, pad=pad).window((size,))
        windows = range(window.output[0])
        covered = {
            (tap.offset[0], *pair)
            for tap in window.taps()
            for pair in zip(windows[tap.windows[0]], range(size)[tap.cells[0]], strict=True)
        }
        every = {(k, i, i * stride + k * dilation - pad) for k in range(kernel) for i in windows}
        assert covered == {triple for triple in every if 0 <= triple[2] < size}


def test_a_spelling_without_effect_is_a_warning():
    with pytest.warns(NetWarning, match='"stride_h": it needs all of stride_h, stride_w'):
        assert Conv(kernel=1, stride_h=2).window((4, 4)).strides == (1, 1)
    with pytest.warns(NetWarning, match='"kernel": another spelling'):
        assert Conv(kernel=1, kernels=(2, 3)).window((4, 4)).kernel == (2, 3)


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        (op("Conv", "x w", "y", kernel=3, pad=1), ("N", 4, "H", 8)),
        (op("Conv", "x w", "y", kernel=3, legacy_pad=2), ("N", 4, "H", 8)),
        (op("Conv", "x w", "y", kernel=3), ("N", 4, None, 6)),
        (op("Conv", "x w", "y", kernel=3, pad=1, stride=2), ("N", 4, None, 4)),
        (op("ConvTranspose", "x w", "y", kernel=3, pad=1, stride=2, adj=1), ("N", 5, "2*H", 16)),
        (op("MaxPool", "x", "y", global_pooling=1), ("N", "C", 1, 1)),
        (op("PadImage", "x", "y", pads=[0, 1, 0, 2]), ("N", "C", "H", 11)),
        (op("ResizeNearest", "x", "y", height_scale=2.0, width_scale=0.5), ("N", "C", "2*H", 4)),
    ],
)
def test_named_dimensions(operator, expected):
    inputs = {"x": Spec(("N", "C", "H", 8), np.float32), "w": Spec((4, 5, 3, 3), np.float32)}
    assert bf.infer(net(operator), inputs)["y"].shape == expected
