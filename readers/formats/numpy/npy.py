"""NumPy's file format, read in place. Nothing is unpickled, and nothing allocated."""

import io
import math
import tokenize
import warnings

import numpy as np

from blobflow.proto.errors import DataError, counted
from blobflow.proto.file_types import HEAD_BYTES, looks_like
from blobflow.runtime.ir.values import Array
from blobflow.runtime.threads.forks import module_lock

MAGIC = b"\x93NUMPY"
_MOST_HEADER_BYTES = 1 << 17
# Python's parser reports a header that nests too deeply as a MemoryError.
_BAD_HEADER = (
    ValueError, TypeError, LookupError, OverflowError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError
)  # fmt: skip
# Shards are opened in threads, and neither `catch_warnings` nor Python 3.11's `ast`, which NumPy uses, is thread-safe.
_parsing = module_lock()


def array_in(data: Array) -> Array:
    """The array that the bytes of a .npy file hold."""
    head = io.BytesIO(data[:_MOST_HEADER_BYTES].tobytes())
    if not MAGIC.startswith(data[: len(MAGIC)].tobytes()):
        found = looks_like("", data[:HEAD_BYTES].tobytes())
        looks = f"it looks like {found.description}" if found else "it does not start like one"
        raise DataError(f"it is not a NumPy file of one array: {looks}", "write one array with np.save")
    try:
        version = np.lib.format.read_magic(head)
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise ValueError(f"its format has version {version[0]}.{version[1]}")
        read = np.lib.format.read_array_header_1_0 if version[0] == 1 else np.lib.format.read_array_header_2_0
        with _parsing, warnings.catch_warnings(action="ignore"):  # about files from Python 2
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
        if needed < left:
            raise _more_than_one_array(data[head.tell() + needed :], f"{dtype} {shape}")
        return np.ndarray(shape, dtype, data, head.tell(), order="F" if fortran else "C")
    except _BAD_HEADER as error:
        cause = str(error).partition("\n")[0] or "its header cannot be read"
        raise DataError(f"it is damaged or cut short: {cause}") from None


def _more_than_one_array(rest: Array, array: str) -> DataError:
    """Returns the error for bytes after a file's array. NumPy ignores them, which would lose records."""
    if rest[: len(MAGIC)].tobytes() == MAGIC:
        return DataError(
            f"it holds more arrays after its first, {array}, as from several calls of np.save on one open file",
            "call np.load on the open file once for each, and save them joined or to a file each",
        )
    return DataError(
        f"it has {counted(len(rest), 'byte')} after its array, {array}",
        "if they are not records, np.save(path, np.load(path)) drops them",
    )
