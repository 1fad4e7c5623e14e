"""The table that drives the edit kernels. A job is a row of float64, and describes one pass over one image.

A pass computes each output pixel with a sampling rule, and then sends it through a list of colour rules.
"""

from enum import IntEnum
from typing import NamedTuple

from blobflow.runtime.ir.spec import DType


class Edit(IntEnum):
    NONE = 0
    # Sampling rules, which read the source image. Each starts a pass.
    COPY, PAD, NEAREST, LINEAR, CUBIC, SHARPEN, FILTER, MIX, ERASE = range(1, 10)
    # Colour rules that need statistics of the whole image. Each starts a pass too.
    CONTRAST, EQUALIZE, AUTOCONTRAST = range(10, 13)
    # Colour rules that join the pass before them.
    BRIGHTNESS, SATURATION, HUE, POSTERIZE, SOLARIZE, SOLARIZE_ADD = range(13, 19)


BORDERS = ("constant", "edge", "reflect", "symmetric")  # what lies outside an image, in numpy.pad's words

SOURCE, HEIGHT, WIDTH = 0, 1, 2  # an address, and the size of the image there
TARGET, ROWS, COLUMNS = 3, 4, 5  # the address and size of the rectangle that is written
PITCH, PLANE = 6, 7  # the pixels in a row, and in a plane, of the image that holds the rectangle
SAMPLING = 8  # the sampling rule
DATA = 9  # the address of the sampling rule's array, or of the statistics
FUNCTION = 10  # on the host, the address of the sampling rule's kernel
PARAMETERS, MOST_PARAMETERS = 11, 8  # of the sampling rule
FILL, MOST_FILLS = 19, 4  # raw values in the image's dtype, one for each channel. Later channels repeat the last.
COLOR_COUNT, COLORS, MOST_COLORS = 23, 24, 4  # pairs of a colour rule and its parameter
SIZE = COLORS + 2 * MOST_COLORS

LEVELS = 256  # the statistics are this many int32 for each channel
NOISE_LEVELS = 4096  # the length of the array from which ERASE draws noise


class PixelFormat(NamedTuple):
    """What a kernel is compiled for. `dtype` is uint8, float32, or for pixels that are only moved, a signed integer."""

    dtype: DType
    channels: int
    out_channels: int  # differs from `channels` only for a conversion to or from gray
    planar: bool

    @property
    def has_colors(self) -> bool:
        return self.dtype.itemsize == 1 and self.channels in (1, 3)
