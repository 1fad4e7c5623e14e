"""Kernels for the host that the LLVM emitter writes, which compile in milliseconds where Numba takes seconds."""

import contextlib
import ctypes
import itertools
from collections.abc import Callable, Iterator

from blobflow.runtime.jit.emitter import INT64, Value, builder, call_named, constant, when
from blobflow.runtime.jit.kernel_cache import file_digest
from blobflow.runtime.native.tasks import compiled

_ALIGNMENT = 64


class HostKernel:
    """The C function of int64 parameters that `body` emits. A call releases the GIL.

    Its code may depend on `variant`, and on the source files in the folder of `body`.
    """

    def __init__(self, body: Callable[..., None], variant: object = None) -> None:
        count = body.__code__.co_argcount
        self.address = compiled(body, count, body, (variant, file_digest(__file__)))
        self._function = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * count)(self.address)

    def __call__(self, *arguments: int) -> None:
        if self._function(*arguments):
            raise MemoryError("there is no memory left for a kernel's intermediate results")


def _call_c(name: str, *arguments: Value) -> Value:
    return Value(call_named(name, arguments[0].ir.type, *(argument.ir for argument in arguments)), INT64)


@contextlib.contextmanager
def allocated(*sizes: Value) -> Iterator[list[Value]]:
    """Emits code that holds aligned heap blocks of these sizes. If they cannot be had, the kernel fails."""
    *offsets, total = itertools.accumulate(
        ((size + (_ALIGNMENT - 1)) & -_ALIGNMENT for size in sizes), initial=constant(0)
    )
    memory = _call_c("malloc", total + _ALIGNMENT)
    with when(memory == 0, likely=False):
        builder().ret(constant(1).ir)
    yield [((memory + (_ALIGNMENT - 1)) & -_ALIGNMENT) + offset for offset in offsets]
    _call_c("free", memory)
