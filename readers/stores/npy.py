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


def array_in(data: Array) -> Array:
    """The array that the bytes of a .npy file hold."""
    head = io.BytesIO(data[:_MOST_HEADER_BYTES].tobytes())
    try:
        major = np.lib.format.read_magic(head)[0]
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):  # about files from Python 2
            shape, fortran, dtype = read(head)
        if dtype.hasobject:
            raise DataError(
                "it holds pickled Python objects, which blobflow does not load",
                "save numbers or strings, or load it yourself and give bf.stream a dict",
            )
        needed, left = math.prod(shape) * dtype.itemsize, len(data) - head.tell()
        if needed > left:
            raise DataError(f"it is cut short: {dtype} {shape} takes {needed} bytes, and {left} are there")
        return np.ndarray(shape, dtype, data, head.tell(), order="F" if fortran else "C")
    except (ValueError, TypeError, OverflowError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise DataError(f"it is damaged or is not a NumPy file: {str(error).splitlines()[0]}") from None
