"""Raw memory, for kernels that Numba compiles. An address is an int64, and need not be aligned."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir

from blobflow.runtime.jit.decorators import inlined
from blobflow.runtime.jit.numba_internals import cgutils, llvm_value

SCRATCH_BYTES = 2048
_BURST = 32  # records
_LINE = ir.VectorType(ir.IntType(64), 8)
_BYTE_POINTER = ir.IntType(8).as_pointer()


def _array_at(typing: Any, address: Any, count: Any, dtype: Any) -> Any:
    kind = numba.types.Array(dtype.instance_type, 1, "C", aligned=False)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, element = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
        size = context.get_constant(numba.intp, context.get_abi_sizeof(element))
        data = builder.inttoptr(arguments[0], element.as_pointer())
        context.populate_array(array, data=data, shape=[arguments[1]], strides=[size], itemsize=size, meminfo=None)
        return llvm_value(array)

    return kind(numba.int64, numba.int64, dtype), generate


def _store(typing: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[1], builder.inttoptr(arguments[0], arguments[1].type.as_pointer()), align=1)
        return context.get_dummy_value()

    return numba.void(numba.int64, value), generate


def _copy(typing: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, source = (builder.inttoptr(address, _BYTE_POINTER) for address in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)
        return context.get_dummy_value()

    return numba.void(numba.int64, numba.int64, numba.int64), generate


def _prefetch(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int32 = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], _BYTE_POINTER), int32(0), int32(2), int32(1)])
        return context.get_dummy_value()

    return numba.void(numba.int64), generate


def _load_byte(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.load_atomic(builder.inttoptr(arguments[0], _BYTE_POINTER), "monotonic", 1)  # which LLVM keeps
        return context.get_dummy_value()

    return numba.void(numba.int64), generate


def _word_at(typing: Any, data: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = builder.gep(context.make_array(data)(context, builder, arguments[0]).data, [arguments[1]])
        return builder.load(builder.bitcast(start, ir.IntType(64).as_pointer()), align=1)

    return numba.int64(data, numba.int64), generate


def _trailing_zeros(typing: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return numba.int64(numba.int64), generate


def _scratch(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        space = cgutils.alloca_once(builder, _LINE, size=SCRATCH_BYTES // 64)
        return builder.ptrtoint(space, ir.IntType(64))

    return numba.int64(), generate


def _stream_line(typing: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, source = (builder.inttoptr(address, _LINE.as_pointer()) for address in arguments)
        stored = builder.store(builder.load(source, align=1), target, align=64)
        stored.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
        return context.get_dummy_value()

    return numba.void(numba.int64, numba.int64), generate


def _fence(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return numba.void(), generate


array_at: Callable[[int, int, Any], Any] = numba.extending.intrinsic(_array_at)  # so that bounds can be checked
store: Callable[[int, Any], None] = numba.extending.intrinsic(_store)
copy: Callable[[int, int, int], None] = numba.extending.intrinsic(_copy)
word_at: Callable[[Any, int], int] = numba.extending.intrinsic(_word_at)  # eight bytes of an array, with no check
trailing_zeros: Callable[[int], int] = numba.extending.intrinsic(_trailing_zeros)
scratch: Callable[[], int] = numba.extending.intrinsic(_scratch)  # SCRATCH_BYTES on the caller's stack
fence: Callable[[], None] = numba.extending.intrinsic(_fence)
_store_line: Callable[[int, int], None] = numba.extending.intrinsic(_stream_line)
_touch: Callable[[int], None] = numba.extending.intrinsic(_load_byte)
_prefetch_line: Callable[[int], None] = numba.extending.intrinsic(_prefetch)


@inlined
def prefetch(address: int, size: int) -> None:
    """Starts loading bytes into the cache. Any address is harmless."""
    for offset in range(0, size, 64):
        _prefetch_line(address + offset)


@inlined
def load_ends(addresses: Any, sizes: Any, row: int, first: int, stop: int) -> None:
    """For a loop over the records `first` to `stop`: brings the two ends of those after `row` into the cache.

    Each shuffled record misses the TLB, and the processor overlaps those misses only if they come in a burst.
    They are real loads: on Zen 5, prefetch instructions took five times as long in about half of all processes.
    """
    if (row - first) % _BURST == 0:
        for later in range(row + _BURST * (row > first), min(row + 2 * _BURST, stop)):
            if sizes[later]:
                _touch(addresses[later])
                _touch(addresses[later] + sizes[later] - 1)


@inlined
def copy_past_cache(target: int, source: int, size: int) -> None:
    """Writes whole lines without first reading them, and evicts nothing. Other threads see them after a `fence`."""
    head = min(-target & 63, size)
    tail = size - (size - head & 63)
    if head:
        copy(target, source, head)
    for offset in range(head, tail, 64):
        _store_line(target + offset, source + offset)
    if tail < size:
        copy(target + tail, source + tail, size - tail)
