"""The columns of the table that drives the warp kernels: a row of int64 for each HWC image or CHW plane.

A row says to scale a window of its source to a size, and to write a part of the result, perhaps flipped. warp.cu has
the same columns and filters.
"""

SOURCE, PITCH, CHANNELS = 0, 1, 2  # the window's address, the elements in a source row, and those in a pixel
# Each of these is two columns: vertical, then horizontal.
WINDOW, SIZE, START, EXTENT, FLIP = 3, 5, 7, 9, 11
TARGET, ROW_STEP, PIXEL_STEP, CHANNEL_STEP = 13, 14, 15, 16  # an address, and strides in elements
FIRST_CHANNEL = 17  # the row of `norms` for the first channel
FILTER = 18  # one of the filters below
VERTICAL_FIRST = 19  # whether to filter along columns before rows, which decides how uint8 rounds and clips
COLUMNS = 20

# The last two pick one pixel: the nearest to the output's centre as Pillow does, or to its corner as PyTorch does.
ANTIALIASED, LINEAR, AREA, CUBIC, NEAREST, FLOOR = range(6)
