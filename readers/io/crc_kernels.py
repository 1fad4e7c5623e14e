"""CRC-32C, with the processor's instruction where it has one."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir

from blobflow.runtime.jit.decorators import inlined
from blobflow.runtime.jit.memory_kernels import array_at, prefetch
from blobflow.runtime.jit.numba_internals import cgutils, cpu_features

_POLYNOMIAL = 0x82F63B78
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
# By the processor's feature and the width of the data: the intrinsic, and the types of the checksum and the data.
_INSTRUCTIONS = {
    ("+sse4.2", 8): ("llvm.x86.sse42.crc32.32.8", _I32, _I8),
    ("+sse4.2", 64): ("llvm.x86.sse42.crc32.64.64", _I64, _I64),
    ("+crc", 8): ("llvm.aarch64.crc32cb", _I32, _I32),
    ("+crc", 64): ("llvm.aarch64.crc32cx", _I32, _I64),
}


def _update(typing: Any, crc: Any, value: Any) -> Any:
    bits = value.bitwidth

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        features = cpu_features()
        for (feature, width), (name, crc_type, data_type) in _INSTRUCTIONS.items():
            if feature in features and width == bits:
                kind = ir.FunctionType(crc_type, [crc_type, data_type])
                operands = [builder.trunc(arguments[0], crc_type), builder.zext(arguments[1], data_type)]
                function = cgutils.get_or_insert_function(builder.module, kind, name)
                return builder.zext(builder.call(function, operands), _I64)
        state = builder.xor(arguments[0], builder.zext(arguments[1], _I64))
        for _ in range(bits):
            odd = builder.neg(builder.and_(state, _I64(1)))
            state = builder.xor(builder.lshr(state, _I64(1)), builder.and_(odd, _I64(_POLYNOMIAL)))
        return state

    return numba.int64(numba.int64, value), generate


update: Callable[[int, Any], int] = numba.extending.intrinsic(_update)


START = 0xFFFFFFFF


@inlined
def crc_finalize(crc: int, address: int, size: int) -> int:
    """Adds the last `size` bytes to a running CRC, and returns it masked as a TFRecord stores it."""
    for word in array_at(address, size >> 3, np.uint64):
        crc = update(crc, word)
    for octet in array_at(address + (size & -8), size & 7, np.uint8):
        crc = update(crc, octet)
    crc ^= 0xFFFFFFFF
    return (crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF


@inlined
def masked_crc(address: int, size: int) -> int:
    return crc_finalize(START, address, size)


@inlined
def crc_interleaved(a: int, b: int, c: int, size: int, later: tuple[int, int, int]) -> tuple[int, int, int]:
    """Returns the running CRCs of `size` bytes at three addresses. Interleaving hides the instruction's latency.

    `size` is a multiple of 64. As many bytes are prefetched from each address in `later`.
    """
    crc_a = crc_b = crc_c = START + 0
    for at in range(0, size, 64):
        for address in later:
            prefetch(address + at, 1)
        for word in range(at, at + 64, 8):
            crc_a = update(crc_a, array_at(a + word, 1, np.uint64)[0])
            crc_b = update(crc_b, array_at(b + word, 1, np.uint64)[0])
            crc_c = update(crc_c, array_at(c + word, 1, np.uint64)[0])
    return crc_a, crc_b, crc_c
