"""Numba's decorator as blobflow uses it. Numba is slow to import, so import this module on first use only."""

import contextlib
import fcntl
import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock

from blobflow.runtime.forks import hold_over_forks, is_importing
from blobflow.runtime.interrupts import start_thread
from blobflow.runtime.pool import Task
from blobflow.runtime.waiting import wait_until

F = TypeVar("F", bound=Callable[..., Any])

# Without Numba's reference counting (`_nrt`), passing an array to a helper costs no atomic operations.
# In return a kernel cannot allocate: its caller passes in every array.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}

hold_over_forks(global_compiler_lock._lock, ffi.lib._lock._lock)  # held while a kernel is compiled or loaded


def jit(function: F) -> F:
    """Compiles on first call, releases the GIL, and keeps the machine code on disk where there is a place for it."""
    # Numba notices changes to the function's own file only, and then reuses the old code's file name. Since it names
    # cache files after the function, the name gets a digest of every file that the code comes from.
    files = sorted({__file__, function.__code__.co_filename, *_helper_files(function)})
    function.__qualname__ += f"_{_digest(map(Path, files))}"
    try:
        compiled = numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # no writable cache folder
        compiled = numba.njit(**_OPTIONS)(function)
    else:
        cache = compiled._cache
        cache.save_overload = partial(_save_alone, cache.save_overload, cache.cache_path)
    compiled.compile = partial(_out_of_reach, compiled.compile)
    return cast(F, compiled)


def _out_of_reach(compiler: Callable[..., Any], *arguments: Any) -> Any:
    """Compiles where no signal lands: Ctrl-C would leave Numba's locks held, and hang the next thread that compiles."""
    holds_locks = global_compiler_lock._lock._is_owned() or is_importing(sys._getframe())
    if holds_locks or threading.get_ident() != threading.main_thread().ident:
        return compiler(*arguments)
    task = Task(partial(compiler, *arguments))
    thread = start_thread(task.run, "blobflow-compiler")
    wait_until(task.wait)
    thread.join()
    return task.result()


def _digest(files: Iterable[Path]) -> str:
    return f"{zlib.crc32(b''.join(file.read_bytes() for file in files if file.exists())):08x}"


def _save_alone(save: Callable[..., None], folder: str, *compiled: Any) -> None:
    """Two processes that save different signatures at once would pick one file, and later load each other's code."""
    with contextlib.suppress(OSError):  # a full disk costs only the next start
        lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            save(*compiled)
        finally:
            os.close(lock)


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
    function.__qualname__ = f"{function.__name__}_{_digest(files)}"
    try:
        return _out_of_reach(numba.cfunc(signature, cache=True, **_OPTIONS), function)
    except RuntimeError:  # no writable cache folder
        return _out_of_reach(numba.cfunc(signature, **_OPTIONS), function)
