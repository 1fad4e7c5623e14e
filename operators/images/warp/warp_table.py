"""The table that tells the resampling kernels what to do: a row of int64 for each image, or plane of one.

A job scales a window of its source to a size, and writes a part of the result, perhaps flipped. warp.cu has the
same columns and filters.
"""

SOURCE, PITCH, CHANNELS = 0, 1, 2  # the window's address, the elements in a source row, and those in a pixel
# From here on a pair is vertical, then horizontal.
WINDOW, SIZE, START, EXTENT, FLIP = 3, 5, 7, 9, 11
TARGET, ROW_STEP, PIXEL_STEP, CHANNEL_STEP = 13, 14, 15, 16  # an address, and strides in elements
FIRST_CHANNEL = 17  # in the list of means
COLUMNS = 18

ANTIALIASED, LINEAR, AREA, NEAREST = range(4)
