"""Numba's decorator as blobflow uses it. Numba is slow to import, so import this module on first use only."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])

# Without Numba's reference counting (`_nrt`), passing an array to a helper costs no atomic operations.
# In return a kernel cannot allocate: its caller passes in every array.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}


def jit(function: F) -> F:
    """Compiles on first call, releases the GIL, and keeps the machine code on disk where there is a place for it."""
    # Numba notices changes to the function's own file only, and its cache outlives an upgrade. Since it names
    # cache files after the function, the name gets a digest of the files that the helpers come from.
    files = {__file__, *_helper_files(function)} - {function.__code__.co_filename}
    function.__qualname__ += f"_{zlib.crc32(b''.join(Path(file).read_bytes() for file in sorted(files))):08x}"
    try:
        return cast(F, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # no writable cache folder
        return cast(F, numba.njit(**_OPTIONS)(function))


def _helper_files(function: Any) -> set[str]:
    files, pending = set(), [function]
    while pending:
        for value in list(pending.pop().__globals__.values()):
            if numba.extending.is_jitted(value) and (file := value.py_func.__code__.co_filename) not in files:
                files.add(file)
                pending.append(value.py_func)
    return files


def inlined(function: F) -> F:
    """For the small helpers of a `jit` function."""
    return cast(F, numba.njit(forceinline=True, **_OPTIONS)(function))


def native(function: Callable[..., None], signature: Any) -> Any:
    """Compiles a C function now, cached like `jit`. It may use the helpers and intrinsics of its own folder."""
    files = (Path(__file__), *sorted(Path(function.__code__.co_filename).parent.glob("*.py")))
    function.__qualname__ = f"{function.__name__}_{zlib.crc32(b''.join(file.read_bytes() for file in files)):08x}"
    try:
        return numba.cfunc(signature, cache=True, **_OPTIONS)(function)
    except RuntimeError:  # no writable cache folder
        return numba.cfunc(signature, **_OPTIONS)(function)
