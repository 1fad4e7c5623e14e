"""exp, log, tanh and power on float32 vectors, to within a few units in the last place, and conversion to bfloat16."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from blobflow.runtime.jit.emitter import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Value,
    builder,
    call_named,
    constant,
    intrinsic,
    joined,
    maximum,
    minimum,
    multiply_add,
    select,
    split,
    type_of,
)
from blobflow.runtime.jit.llvm import HAS_BFLOAT16, LANES

BFLOAT16 = np.dtype(np.uint16)  # NumPy has no such type, so its bits are held as these

_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which lands in the low bits
_WIDE_ROUNDER = 1.5 * 2**52  # the same for float64
_WIDE_ROUNDER_BITS = int(np.float64(_WIDE_ROUNDER).view(np.int64))
_UNDERFLOW = -104.0
# A minimax fit of exp(r) for |r| <= ln 2 / 2.
_EXP = (
    1,
    1,
    0.499999934,
    0.166665205,
    0.0416683899,
    0.00836873828,
    0.00138145677,
)
_ROUGH_EXP2 = 1, 0.69511711, 0.22764354, 0.07706837  # a minimax fit of 2^f from 0 to 1, within 1e-4


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__


_BFLOAT = _BFloat()  # llvmlite lacks the type, but passes its name on


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule. The first coefficient is the constant term."""
    result = multiply_add(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        result = multiply_add(result, x, coefficient)
    return result


def _reduced(x: Value) -> tuple[Value, Value]:
    """Returns the whole number n, and r with |r| <= ln 2 / 2, where x = n ln 2 + r."""
    n = multiply_add(x, 1 / math.log(2), _ROUNDER) - _ROUNDER
    return n, multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))


def _power_of_two(n: Value) -> Value:
    return ((n + 127) << 23).view(FLOAT32)


def _as_integer(n: Value) -> Value:
    """Unlike a conversion, this is defined for a NaN too."""
    return (n + _ROUNDER).view(INT32) - int(np.float32(_ROUNDER).view(np.int32))


def exp(x: Value) -> Value:
    n, rest = _reduced(minimum(x, 89))
    return _scaled(_polynomial(rest, _EXP), n, x < _UNDERFLOW)


def rough_exp(x: Value) -> Value:
    """For x <= 0, to within a twentieth of bfloat16's precision."""
    exponent = x * (1 / math.log(2))
    n = intrinsic("floor", exponent)
    return _scaled(_polynomial(exponent - n, _ROUGH_EXP2), n, x < _UNDERFLOW)


def _by_registers(function: Callable[..., Value], *vectors: Value) -> Value:
    """Applies a function that needs one instruction's width to vectors that fill several registers."""
    return joined(list(map(function, *(split(vector, LANES) for vector in vectors))))


def _scaled(x: Value, n: Value, is_zero: Value) -> Value:
    """x 2^n, for x near 1. The lanes that are zero are kept out of the arithmetic, where underflow can be very slow."""
    if LANES == 16 < x.lanes:
        return _by_registers(_scaled, x, n, is_zero)
    if LANES == 16 == x.lanes:
        lanes, usual_rounding = builder().bitcast((~is_zero).ir, ir.IntType(16)), ir.IntType(32)(4)
        arguments = x.ir, n.ir, constant(0, FLOAT32, 16).ir, lanes, usual_rounding
        return x.like(call_named("llvm.x86.avx512.mask.scalef.ps.512", type_of(FLOAT32, 16), *arguments))
    # Two factors reach subnormals and inf. The low bits of `biased` are the sum of their exponent fields.
    biased = select(is_zero, 0, (n + (_ROUNDER + 2 * 127)).view(INT32))
    first = biased >> 1 << 23
    return select(is_zero, 0, x) * first.view(FLOAT32) * ((biased << 23) - first).view(FLOAT32)


def _moderate_expm1(x: Value) -> Value:
    n, rest = _reduced(x)
    scale = _power_of_two(_as_integer(n))
    return multiply_add(multiply_add(_polynomial(rest, _EXP[2:]), rest * rest, rest), scale, scale - 1)


def expm1(x: Value) -> Value:
    return select(x > 20, exp(x), select(x == 0, x, _moderate_expm1(minimum(maximum(x, -20), 20))))


def tanh(x: Value) -> Value:
    grown = _moderate_expm1(minimum(intrinsic("fabs", x), 10) * 2)
    return intrinsic("copysign", grown / (grown + 2), x)


def log(x: Value) -> Value:
    """With x = m 2^n and m near 1, log m = 2 atanh((m - 1) / (m + 1))."""
    is_subnormal = x < 2.0**-126
    bits = select(is_subnormal, x * 2.0**23, x).view(INT32)
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    f, n = (bits - (exponent << 23)).view(FLOAT32) - 1, select(is_subnormal, exponent - 23, exponent).astype(FLOAT32)
    s = f / (f + 2)
    log_m = multiply_add(s, s * s * _polynomial(s * s, [2 / 3, 2 / 5, 2 / 7, 2 / 9]) - f, f)
    result = multiply_add(n, _LN2_HIGH, multiply_add(n, _LN2_LOW, log_m))
    return select(x < 0, math.nan, select(x == 0, -math.inf, select(x < math.inf, result, x)))


def log1p(x: Value) -> Value:
    rounded = x + 1  # the quotient makes up for its rounding
    return select((rounded == 1) | (x == math.inf), x, log(rounded) * (x / (rounded - 1)))


def _wide_log2(x: Value) -> Value:
    """Of a positive, finite float64, to within 1e-10 of itself, by the series that `log` uses."""
    exponent = (x.view(INT64) - int(np.float64(math.sqrt(0.5)).view(np.int64))) >> 52
    m = (x.view(INT64) - (exponent << 52)).view(FLOAT64)
    s = (m - 1) / (m + 1)
    series = _polynomial(s * s, [2 / (2 * n + 1) / math.log(2) for n in range(6)])
    return multiply_add(s, series, (exponent + _WIDE_ROUNDER_BITS).view(FLOAT64) - _WIDE_ROUNDER)


def _wide_exp2(x: Value) -> Value:
    """Of a float64, to within 1e-8, wherever float32 can hold the result."""
    x = minimum(maximum(x, -200), 200)
    rounded = x + _WIDE_ROUNDER
    series = _polynomial(x - (rounded - _WIDE_ROUNDER), [math.log(2) ** n / math.factorial(n) for n in range(8)])
    return series * ((rounded.view(INT64) + 1023) << 52).view(FLOAT64)


def power(x: Value, y: Value) -> Value:
    """C's `powf`. It works in float64, since the exponent multiplies the logarithm's error."""
    size = intrinsic("fabs", x)
    is_ordinary = (size > 0) & (size < math.inf)
    logarithm = _wide_log2(size.astype(FLOAT64))
    logarithm = select(is_ordinary, logarithm, select(size == 0, -math.inf, size).astype(FLOAT64))
    result = _wide_exp2(logarithm * y.astype(FLOAT64)).astype(FLOAT32)
    is_whole = intrinsic("floor", y) == y
    result = select(is_whole & (intrinsic("floor", y * 0.5) * 2 != y), intrinsic("copysign", result, x), result)
    result = select(is_ordinary & (x < 0) & ~is_whole, math.nan, result)
    return select((y == 0) | (x == 1) | ((size == 1) & (intrinsic("fabs", y) == math.inf)), 1, result)


def to_bfloat16(x: Value) -> Value:
    """Rounds to the nearest, and ties to even. Like the processor's instruction, it takes subnormals for zero."""
    if HAS_BFLOAT16 and x.lanes > 16:
        return _by_registers(to_bfloat16, x)
    if HAS_BFLOAT16 and x.lanes == 16:
        rounded = call_named("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(_BFLOAT, 16), x.ir)
        return Value(builder().bitcast(rounded, type_of(BFLOAT16, 16)), BFLOAT16, 16)
    bits = select(intrinsic("fabs", x) < 2.0**-126, x * 0, x).view(INT32)
    return (select(x != x, bits | 1 << 22, bits + ((bits >> 16) & 1) + 0x7FFF) >> 16).astype(BFLOAT16)


def bfloat16_pair(first: Value, second: Value) -> Value:
    """Two rounded numbers in each int32, as `dot_bfloat16` takes them."""
    return to_bfloat16(first).astype(INT32) | (to_bfloat16(second).astype(INT32) << 16)


def dot_bfloat16(a: Value, b: Value, total: Value) -> Value:
    """Adds to each lane of `total` the two products of the bfloat16 pairs in that lane of `a` and of `b`."""
    pairs = (builder().bitcast(x.ir, ir.VectorType(_BFLOAT, 32)) for x in (a, b))
    return total.like(call_named("llvm.x86.avx512bf16.dpbf16ps.512", type_of(FLOAT32, 16), total.ir, *pairs))
