"""All that blobflow uses of `numba.core`, which may change in any minor release of Numba.

To raise Numba's upper bound in setup.cfg, check this module against the new release and run the tests on it.
"""

import copy
import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any

import llvmlite
import numba
import numpy as np
from llvmlite import binding
from numba.core import cgutils as cgutils  # for intrinsics
from numba.core import event as event  # for timing the compiler
from numba.core import registry, serialize, sigutils, types
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.extending import _Intrinsic
from numba.core.runtime import rtsys

from blobflow.runtime.jit.kernel_cache import KernelCache, file_digest

# Without Numba's reference counting (`_nrt`), passing an array to a helper costs no atomic operations.
# In return a kernel cannot allocate: its caller passes in every array.
OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "nopython": True, "no_cfunc_wrapper": True}

COMPILER_LOCKS = global_compiler_lock._lock, binding.ffi.lib._lock._lock  # held while a kernel is compiled or loaded

# They serve expressions on whole arrays, closures and comprehensions, of which kernels have none.
_IDLE_PASSES = "nopython_rewrites", "inline_closure_likes"

# Those of Numba's settings that change the machine code.
_SETTINGS = "BOUNDSCHECK", "OPT", "DEBUGINFO_DEFAULT", "USING_SVML"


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


class Kernel(registry.CPUDispatcher):  # type: ignore[misc]
    """`numba.njit(function)`, with its machine code in `cache`. Another kernel that calls it inlines it as a Helper."""

    def __init__(self, function: Callable[..., Any], cache: KernelCache, nogil: bool) -> None:
        self._helper = Helper(function)
        super().__init__(function, targetoptions=OPTIONS | {"nogil": nogil}, pipeline_class=_Compiler)
        self._cache = _Overloads(cache)

    @property
    def _numba_type_(self) -> Any:
        return self._helper._numba_type_


class Helper(registry.CPUDispatcher):  # type: ignore[misc]
    """A function that only kernels call, and that LLVM inlines. It is compiled to LLVM IR, and never to machine code.

    That saves time, and it is needed for right results. Numba links a callee's module as code generation has left it,
    and code generation rewrites the address `a + b` as an offset from the pointer `b`. If inlining then shows that `b`
    is 0, LLVM takes the access for one through a null pointer, and drops it.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        unwrapped = {"forceinline": True, "no_cpython_wrapper": True}
        super().__init__(function, targetoptions=OPTIONS | unwrapped, pipeline_class=_Compiler)

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"only a kernel can call {self.py_func.__name__}")

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        """Passes constants as plain values. Numba would compile the function again for each constant."""
        constants = types.IntegerLiteral, types.BooleanLiteral
        plain = [types.unliteral(kind) if isinstance(kind, constants) else kind for kind in arguments]
        return super().get_call_template(plain, keywords)

    def add_overload(self, result: Any) -> None:
        """Registers the IR for callers to link. Numba looks it up by its entry point, for which any object serves."""
        result = result._replace(entry_point=object(), type_annotation=None, metadata=None)
        self.targetctx.insert_user_function(result.entry_point, result.fndesc, [result.library])
        self.overloads[tuple(result.signature.args)] = result


class _KernelLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Optimizes once: Numba's two earlier rounds prune reference counts, which kernels do not have. Loops are
    unrolled only on request, since that takes a quarter of LLVM's time and gains most parsers nothing.
    """

    unrolls = False

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        options = binding.create_pipeline_tuning_options(speed_level=min(numba.config.OPT, 2))
        options.loop_unrolling, options.loop_interleaving = self.unrolls, False
        builder = binding.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _HelperLibrary(_KernelLibrary):
    """Holds a helper's IR, which is optimized as a part of each kernel that links it."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _with_memory(context: Any) -> Any:
    """Returns a copy of a typing context whose built-ins are `_remembering`. The user's Numba keeps the original."""

    def resolve_value_type(value: object) -> Any:
        kind = context.resolve_value_type(value)
        return _remembering(kind) if type(kind) is types.Function else kind

    own = copy.copy(context)
    own.resolve_value_type = resolve_value_type
    return own


@functools.cache
def _remembering(builtin: Any) -> Any:
    """Returns an equal type that resolves each signature once. Numba's tries all the overloads of `+` at each use."""
    signatures: dict[object, Any] = {}

    def get_call_type(context: Any, arguments: Any, keywords: Any) -> Any:
        if (key := (*arguments, *dict(keywords).items())) not in signatures:
            signatures[key] = found = builtin.get_call_type(context, arguments, keywords)
            if found is not None:  # the original's choice may later be replaced by one with the user's `fastmath`
                own._impl_keys[found.args] = builtin.get_impl_key(found)
        return signatures[key]

    own = object.__new__(types.Function)  # types are interned, so any other way would give the original
    vars(own).update(vars(builtin), get_call_type=get_call_type, _impl_keys={})
    return own


class _Compiler(Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> Any:
        state = self.state
        state.typingctx = state.targetctx.typing_context = _with_memory(state.typingctx)  # the target is a copy too
        state.flags.no_compile = state.flags.forceinline
        library = _HelperLibrary if state.flags.forceinline else _KernelLibrary
        state.library = library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.unrolls = vars(state.func_id.func).get("unrolls", False)
        state.library.enable_object_caching()
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [entry for entry in pipeline.passes if entry[0].name() not in _IDLE_PASSES]
        return [pipeline]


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
