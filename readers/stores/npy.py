"""NumPy's file format, read in place. Nothing is unpickled, and nothing allocated."""

import io
import math
import tokenize
import warnings

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.runtime.values import Array

MAGIC = b"\x93NUMPY"
_MOST_HEADER_BYTES = 1 << 17
# Python's parser reports a header that nests too deeply as a MemoryError.
_BAD_HEADER = (
    ValueError, TypeError, LookupError, OverflowError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError
)  # fmt: skip


def array_in(data: Array) -> Array:
    """The array that the bytes of a .npy file hold."""
    head = io.BytesIO(data[:_MOST_HEADER_BYTES].tobytes())
    try:
        version = np.lib.format.read_magic(head)
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise ValueError(f"its format has version {version[0]}.{version[1]}")
        read = np.lib.format.read_array_header_1_0 if version[0] == 1 else np.lib.format.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):  # about files from Python 2
            shape, fortran, dtype = read(head)
        if version[0] == 3 and dtype.names:  # its header is UTF-8, and has been read as Latin-1
            dtype.names = tuple(name.encode("latin-1").decode() for name in dtype.names)
        if dtype.subdtype or min(shape, default=0) < 0:
            raise ValueError(f"no array is saved as {dtype} {shape}")
        if dtype.hasobject:
            raise DataError(
                "it holds pickled Python objects, which blobflow does not load",
                "save numbers or strings, or load it yourself and give bf.stream a dict",
            )
        needed, left = math.prod(shape) * dtype.itemsize, len(data) - head.tell()
        if needed > left:
            raise DataError(f"it is cut short: {dtype} {shape} takes {needed} bytes, and {left} are there")
        return np.ndarray(shape, dtype, data, head.tell(), order="F" if fortran else "C")
    except _BAD_HEADER as error:
        cause = str(error).partition("\n")[0] or "its header cannot be read"
        raise DataError(f"it is damaged or is not a NumPy file: {cause}") from None
