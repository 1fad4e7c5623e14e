"""Asks nvJPEG whether it supports each file, in Numba: ctypes would retake the GIL twice for each file."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir

from blobflow.runtime.jit.decorators import jit
from blobflow.runtime.jit.memory_kernels import array_at, scratch
from blobflow.runtime.jit.numba_internals import cgutils


def _call(typing: Any, function: Any, words: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = cgutils.unpack_tuple(builder, arguments[1])
        prototype = ir.FunctionType(ir.IntType(32), [value.type for value in values])
        return builder.call(builder.inttoptr(arguments[0], prototype.as_pointer()), values)

    return numba.int32(numba.int64, words), generate


# Calls the C function at an address, which takes a tuple's int64 as pointers or sizes, and returns an int.
call: Callable[[int, tuple[int, ...]], int] = numba.extending.intrinsic(_call)


@jit
def check_support(parse: int, ask: int, handle: int, header: int, files: Any, lengths: Any, supported: Any) -> None:
    """Fills `supported` with whether the hardware can decode each file.

    `parse` is the address of nvjpegJpegStreamParseHeader, and `ask` that of nvjpegDecodeBatchedSupported, which answers
    0 for yes.
    """
    answer_at = scratch()
    answer = array_at(answer_at, 1, np.int32)
    for i in range(len(files)):
        answer[0] = -1
        status = call(parse, (handle, files[i], lengths[i], header))
        status = status or call(ask, (handle, header, answer_at))
        supported[i] = status == 0 and answer[0] == 0
