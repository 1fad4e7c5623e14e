"""Numba's decorators as blobflow uses them. Numba is slow to import, so import this module on first use only."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from blobflow.runtime.jit import numba_internals
from blobflow.runtime.jit.kernel_cache import KernelCache, file_digest
from blobflow.runtime.threads import gc_pause
from blobflow.runtime.threads.forks import hold_over_forks
from blobflow.runtime.threads.pool import shielded

F = TypeVar("F", bound=Callable[..., Any])

hold_over_forks(*numba_internals.COMPILER_LOCKS)


def jit(function: F, nogil: bool = True) -> F:
    """Compiles on first call, releases the GIL, and keeps the machine code on disk where there is a place for it.

    Without `nogil` it keeps the GIL, for a kernel so brief that getting that back from another thread takes longer.
    """
    compiled = numba_internals.Kernel(function, _cache_for(function), nogil)
    compiled.compile = partial(_uninterrupted, compiled.compile)
    return cast(F, compiled)


def unrolled(function: F) -> F:
    """Like `jit`, for a kernel whose time is in very short loops, and for which no first batch waits."""
    vars(function)["unrolls"] = True
    return jit(function)


def inlined(function: F) -> F:
    """For the small helpers of a `jit` function. Python cannot call them."""
    return cast(F, numba_internals.Helper(function))


def _uninterrupted(compiler: Callable[..., Any], *arguments: Any) -> Any:
    """Compiles where no signal lands: Ctrl-C would leave Numba's locks held, and hang the next thread that compiles."""
    if numba_internals.is_compiling():
        return compiler(*arguments)
    with gc_pause.paused():
        return shielded(partial(compiler, *arguments))


def _cache_for(function: Any) -> KernelCache:
    """Renames the function after a digest of its source, so that its symbols and cache entries are its own.

    The digest covers the modules of the function and its helpers, with the numbers that they hold: Numba compiles
    those in, and some, such as the vector width, depend on the machine.
    """
    modules = _modules_used(function)
    files = [module["__file__"] for module in modules if "__file__" in module]
    numbers = [[item for item in module.items() if isinstance(item[1], int | float)] for module in modules]
    closure = [numba_internals.pickled(cell.cell_contents) for cell in function.__closure__ or ()]
    code = function.__module__, function.__code__.co_firstlineno, function.__code__.co_code
    facts = code, [*map(file_digest, files)], numbers, closure
    function.__qualname__ = f"{function.__name__}_{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"
    return KernelCache(function.__qualname__, Path(function.__code__.co_filename))


def _modules_used(function: Any) -> list[dict[str, Any]]:
    """The globals of the function's module, and of each module whose helpers or intrinsics it can reach."""
    modules = [function.__globals__]
    for module in modules:
        for helper in filter(None, map(numba_internals.python_function, list(module.values()))):
            if not any(helper.__globals__ is known for known in modules):
                modules.append(helper.__globals__)
    return modules
