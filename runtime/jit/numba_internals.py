"""All that blobflow uses of `numba.core`, which may change in any minor release of Numba.

To raise Numba's upper bound in setup.cfg, check this module against the new release and run the tests on it.
"""

import pickle
import sys
from collections.abc import Callable
from typing import Any

import llvmlite
import numba
import numpy as np
from llvmlite.binding import ffi
from numba.core import cgutils as cgutils  # for intrinsics
from numba.core import event as event  # for timing the compiler
from numba.core import registry, serialize, sigutils
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.extending import _Intrinsic
from numba.core.runtime import rtsys

from blobflow.runtime.jit.kernel_cache import KernelCache, file_digest

# Without Numba's reference counting (`_nrt`), passing an array to a helper costs no atomic operations.
# In return a kernel cannot allocate: its caller passes in every array.
OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}

COMPILER_LOCKS = global_compiler_lock._lock, ffi.lib._lock._lock  # held while a kernel is compiled or loaded

# Those of Numba's settings that change the machine code.
_SETTINGS = "BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT", "USING_SVML"


def is_compiling() -> bool:
    """Whether the calling thread holds Numba's compiler lock."""
    return bool(global_compiler_lock._lock._is_owned())


def cpu_features() -> list[str]:
    """The features that kernels are compiled for, such as "+avx2". Constants that depend on the CPU start here."""
    return str(_target()[2]).split(",")


def _target() -> tuple[str, ...]:
    """The platform, the CPU's model and its features."""
    return tuple(registry.cpu_target.target_context.codegen().magic_tuple())


def python_function(value: object) -> Any:
    """The function that defines a jitted function or an intrinsic. None for any other value."""
    if isinstance(value, _Intrinsic):
        return value._defn
    return getattr(value, "py_func", None) if numba.extending.is_jitted(value) else None


def llvm_value(struct: Any) -> Any:
    """The LLVM value of one of Numba's struct proxies, such as an array that an intrinsic has built."""
    return struct._getvalue()


def pickled(value: object) -> bytes:
    """Serializes a value. Unlike `pickle.dumps`, it accepts local functions and Numba's own objects."""
    return bytes(serialize.dumps(value))


def cached_dispatcher(function: Callable[..., Any], cache: KernelCache, nogil: bool) -> Any:
    """`numba.njit(function)`, with its machine code in `cache`."""
    dispatcher = numba.njit(**OPTIONS | {"nogil": nogil})(function)
    dispatcher._cache = _Overloads(cache)
    return dispatcher


class Helper(registry.CPUDispatcher):  # type: ignore[misc]
    """A function that only kernels call, and that LLVM inlines. Without Python's wrappers it compiles sooner."""

    def __init__(self, function: Callable[..., Any]) -> None:
        unwrapped = {"nopython": True, "forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
        super().__init__(function, targetoptions=OPTIONS | unwrapped)

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"only a kernel can call {self.py_func.__name__}")


class _Overloads(NullCache):  # type: ignore[misc]
    """Takes the place of Numba's cache, which has no checksums and numbers its files through a shared index.

    Two processes that save at once there, or one that finds the disk full, can leave the index pointing at the code
    for another signature or CPU.
    """

    def __init__(self, cache: KernelCache) -> None:
        self._cache = cache

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # `context.refresh()` would import every implementation, and SciPy with them
        content = self._cache.load(_key(signature))
        return None if content is None else CompileResult._rebuild(context, *pickle.loads(content))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # such code holds addresses of this process
            self._cache.save(_key(signature), pickled(result._reduce()))


def _key(signature: Any) -> str:
    """All that the machine code depends on, apart from the function's source."""
    arguments, result = sigutils.normalize_signature(signature)
    versions = sys.implementation.cache_tag, sys.abiflags, numba.__version__, llvmlite.__version__, np.__version__
    settings = [getattr(numba.config, name, None) for name in _SETTINGS]
    return repr(([*map(str, arguments)], str(result), _target(), versions, settings, file_digest(__file__)))
