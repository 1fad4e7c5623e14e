"""Numba's decorator as blobflow uses it. Numba is slow to import, so import this module on first use only."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def jit(function: F) -> F:
    """Compiles on first call, releases the GIL, and keeps the machine code on disk where there is a place for it."""
    try:
        return cast(F, numba.njit(nogil=True, error_model="numpy", cache=True)(function))
    except RuntimeError:  # no writable cache folder
        return cast(F, numba.njit(nogil=True, error_model="numpy")(function))


def inlined(function: F) -> F:
    """For the small helpers of a `jit` function. Numba's cache sees changes to the caller's file only."""
    return cast(F, numba.njit(nogil=True, error_model="numpy", forceinline=True)(function))
