"""SIMD intrinsics for Numba: a float32 vector type sized for the host, and loads and stores by raw address.

An address is an int64, and need not be aligned.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from blobflow.runtime.jit.numba_internals import cgutils, cpu_features

_FEATURES = cpu_features()
IS_X86 = binding.get_process_triple().startswith("x86_64")
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4  # floats in one register
WIDENS_HALVES = "+f16c" in _FEATURES
REGISTERS = 16 if IS_X86 and LANES < 16 else 32
WIDTH = 2 * LANES  # floats in a Vector: two registers, which halves the loop overhead

I32, I64, F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()


class Lanes:
    """Emits LLVM instructions for float32 vectors of `count` lanes."""

    def __init__(self, builder: Any, count: int) -> None:
        self.builder, self.count, self.type = builder, count, ir.VectorType(F32, count)

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)

    def splat(self, value: Any) -> Any:
        first = self.builder.insert_element(ir.VectorType(value.type, self.count)(ir.Undefined), value, I32(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(I32, self.count)(None))

    def mask(self, count: Any) -> Any:
        numbers = ir.VectorType(I32, self.count)(list(range(self.count)))
        return self.builder.icmp_signed("<", numbers, self.splat(self.builder.trunc(count, I32)))

    def load(self, address: Any, mask: Any = None) -> Any:
        pointer = self.builder.inttoptr(address, self.type.as_pointer())
        if mask is None:
            return self.builder.load(pointer, align=1)
        return self.call(f"llvm.masked.load.v{self.count}f32.p0", self.type, pointer, I32(1), mask, self.type(None))

    def store(self, address: Any, value: Any, mask: Any = None) -> None:
        pointer = self.builder.inttoptr(address, self.type.as_pointer())
        if mask is None:
            self.builder.store(value, pointer, align=1)
        else:
            self.call(f"llvm.masked.store.v{self.count}f32.p0", ir.VoidType(), value, pointer, I32(1), mask)

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self.call(f"llvm.fmuladd.v{self.count}f32", self.type, a, b, c)

    def clamp(self, value: Any, low: Any, high: Any) -> Any:
        """Clamps to [low, high]. A NaN fails both comparisons, and so stays NaN."""
        value = self.builder.select(self.builder.fcmp_ordered("<", value, low), low, value)
        return self.builder.select(self.builder.fcmp_ordered(">", value, high), high, value)

    def whole_or_part(self, count: Any, whole: int, write: Callable[[bool], None]) -> None:
        """Emits `write(True)` for `count >= whole` and `write(False)` otherwise, since masked access is slow."""
        with self.builder.if_else(self.builder.icmp_signed(">=", count, I64(whole)), likely=True) as branches:
            for branch, is_whole in zip(branches, (True, False), strict=True):
                with branch:
                    write(is_whole)


class Vector(numba.types.Type):  # type: ignore[misc]
    pass


register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, ir.VectorType(F32, WIDTH)))
_VECTOR = Vector(f"float32x{WIDTH}")
_INT, _FLOAT = numba.int64, numba.float32


def instruction(signature: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates an IR emitter, which takes `Lanes` and LLVM values, as a Numba intrinsic with this signature."""

    def declare(write: Callable[..., Any]) -> Any:
        return intrinsic(functools.wraps(write)(lambda *_: (signature, _generator(write))))

    return declare


def _generator(write: Callable[..., Any]) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = write(Lanes(builder, WIDTH), *arguments)
        return context.get_dummy_value() if result is None else result

    return generate


def _arithmetic(function: Any, name: str) -> None:
    type_callable(function)(lambda context: lambda a, b: _VECTOR if a == b == _VECTOR else None)
    lower_builtin(function, Vector, Vector)(_generator(lambda lanes, a, b: getattr(lanes.builder, name)(a, b)))


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _arithmetic(getattr(operator, _name), _instruction)
    _arithmetic(getattr(operator, f"i{_name}"), _instruction)


@instruction(_VECTOR(_FLOAT))
def splat(lanes: Lanes, value: Any) -> Any:
    return lanes.splat(value)


@instruction(_VECTOR(_INT, _INT))
def load(lanes: Lanes, address: Any, count: Any) -> Any:
    """Loads the first `count` floats at the address, at most WIDTH. The other lanes are zero."""
    builder, result = lanes.builder, cgutils.alloca_once(lanes.builder, lanes.type)
    lanes.whole_or_part(
        count,
        WIDTH,
        lambda is_whole: builder.store(lanes.load(address, None if is_whole else lanes.mask(count)), result),
    )
    return builder.load(result)


@instruction(_VECTOR(_INT))
def load_halves(lanes: Lanes, address: Any) -> Any:
    """Loads WIDTH float16 values as float32. Needs WIDENS_HALVES, or LLVM would call a missing library function."""
    if not WIDENS_HALVES:
        return lanes.type(None)
    pointer = lanes.builder.inttoptr(address, ir.VectorType(ir.HalfType(), WIDTH).as_pointer())
    return lanes.builder.fpext(lanes.builder.load(pointer, align=1), lanes.type)


@instruction(numba.void(_INT, _INT, _VECTOR))
def store(lanes: Lanes, address: Any, count: Any, value: Any) -> None:
    lanes.whole_or_part(
        count, WIDTH, lambda is_whole: lanes.store(address, value, None if is_whole else lanes.mask(count))
    )


@instruction(_VECTOR(_VECTOR, _VECTOR, _VECTOR))
def multiply_add(lanes: Lanes, a: Any, b: Any, c: Any) -> Any:
    return lanes.multiply_add(a, b, c)


@instruction(_VECTOR(_VECTOR, _FLOAT, _FLOAT))
def clamp(lanes: Lanes, value: Any, low: Any, high: Any) -> Any:
    return lanes.clamp(value, lanes.splat(low), lanes.splat(high))


@instruction(_VECTOR(_VECTOR, _VECTOR))
def maximum(lanes: Lanes, a: Any, b: Any) -> Any:
    """The lane-wise maximum, which is NaN if either lane is."""
    builder = lanes.builder
    return builder.select(builder.fcmp_unordered("uno", b, b), b, builder.select(builder.fcmp_ordered(">", b, a), b, a))


@instruction(_VECTOR(_VECTOR, _VECTOR, _VECTOR))
def where_equal(lanes: Lanes, a: Any, b: Any, value: Any) -> Any:
    """The value where a == b, and 0 elsewhere."""
    return lanes.builder.select(lanes.builder.fcmp_ordered("==", a, b), value, value.type(None))


@instruction(_VECTOR(_VECTOR, _INT))
def leading(lanes: Lanes, value: Any, count: Any) -> Any:
    """Keeps the first `count` lanes, and zeroes the rest."""
    count = lanes.builder.select(lanes.builder.icmp_signed("<", count, I64(WIDTH)), count, I64(WIDTH))
    return lanes.builder.select(lanes.mask(count), value, value.type(None))


@instruction(_VECTOR(_VECTOR))
def square_root(lanes: Lanes, value: Any) -> Any:
    return lanes.call(f"llvm.sqrt.v{WIDTH}f32", lanes.type, value)


@instruction(_FLOAT(_VECTOR))
def total(lanes: Lanes, value: Any) -> Any:
    """The horizontal sum of the lanes."""
    builder, count = lanes.builder, WIDTH
    while count := count // 2:
        halves = (ir.VectorType(I32, count)(list(range(start, start + count))) for start in (0, count))
        value = builder.fadd(*(builder.shuffle_vector(value, value, half) for half in halves))
    return builder.extract_element(value, I32(0))


def _reader(kind: Any, machine_type: Any) -> Callable[..., Any]:
    def read(lanes: Lanes, address: Any) -> Any:
        return lanes.builder.load(lanes.builder.inttoptr(address, machine_type.as_pointer()), align=1)

    return instruction(kind(_INT))(read)


def _writer(kind: Any) -> Callable[..., Any]:
    def write(lanes: Lanes, address: Any, value: Any) -> None:
        lanes.builder.store(value, lanes.builder.inttoptr(address, value.type.as_pointer()), align=1)

    return instruction(numba.void(_INT, kind))(write)


float_at, int32_at, int_at = _reader(_FLOAT, F32), _reader(numba.int32, I32), _reader(_INT, I64)
put_float, put_int = _writer(_FLOAT), _writer(_INT)


def stack_space(size: int) -> Callable[[], int]:
    """Returns an intrinsic that reserves `size` bytes on its caller's stack, and returns their address."""

    def reserve(lanes: Lanes) -> Any:
        with lanes.builder.goto_entry_block():
            space = lanes.builder.alloca(ir.ArrayType(ir.IntType(8), size))
        space.align = 64
        return lanes.builder.ptrtoint(space, I64)

    return instruction(_INT())(reserve)
