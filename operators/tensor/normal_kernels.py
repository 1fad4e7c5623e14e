"""NumPy's float32 normal numbers, bit for bit: Marsaglia and Tsang's ziggurat on the PCG64 generator.

NumPy's own loop is several times slower, since it branches on each number's sign.
"""

import functools
import math

import numpy as np
from llvmlite import ir
from numpy.random import Generator

from blobflow.runtime.ir.values import Array
from blobflow.runtime.jit.emitter import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Value,
    Variable,
    branches,
    builder,
    call_named,
    constant,
    intrinsic,
    load,
    pointer,
    select,
    store,
    when,
    while_loop,
)
from blobflow.runtime.jit.llvm import IS_X86
from blobflow.runtime.native.host_kernel import HostKernel
from blobflow.runtime.native.tasks import Pointer

_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_LAYERS, _TAIL = 256, 3.6541528853610088  # the tail starts where the widest layer ends
_WIDE = ir.IntType(128)


def _density(x: float) -> float:
    return math.exp(-x * x / 2)


@functools.cache
def _ziggurat() -> Array:
    """For each layer: the scale of a 23-bit number, the least number that needs a test, and the density at its end."""
    area = _TAIL * _density(_TAIL) + math.sqrt(math.pi / 2) * math.erfc(_TAIL / math.sqrt(2))
    ends = [_TAIL]
    for _ in range(_LAYERS - 2):
        ends.insert(0, math.sqrt(-2 * math.log(area / ends[0] + _density(ends[0]))))
    widths = np.array([area / _density(_TAIL), *ends])
    inner = np.array([_TAIL, 0, *ends[:-1]])
    return np.array([widths / 2**23, np.rint(inner / widths * 2**23), [1, *map(_density, ends)]], np.float32)


class _Pcg64:
    """Emits the generator. Each step gives two 32-bit words, the low one first."""

    def __init__(self, words: Pointer) -> None:
        self._low, self._high = (Variable(load(words.at(i))) for i in range(2))
        self._increment = builder().load(pointer(words.at(2), _WIDE), align=8)
        self._spare = Variable(-1)  # the high word of the last step, until it is taken

    def word(self) -> Value:
        word, b = Variable(self._spare.get()), builder()
        self._spare.set(-1)
        with when(word < 0):
            state = b.or_(b.zext(self._low.ir, _WIDE), b.shl(b.zext(self._high.ir, _WIDE), _WIDE(64)))
            state = b.add(b.mul(state, _WIDE(_MULTIPLIER)), self._increment)
            low, high = (Value(b.trunc(b.lshr(state, _WIDE(shift)), word.ir.type), INT64) for shift in (0, 64))
            mixed = Value(b.xor(low.ir, high.ir), INT64)
            output = intrinsic("fshr", mixed, mixed, high >> 58)
            for variable, value in ((self._low, low), (self._high, high)):
                variable.set(value)
            word.set(output & 0xFFFFFFFF)
            self._spare.set((output >> 32) & 0xFFFFFFFF)
        return word.get()

    def uniform(self) -> Value:
        return (self.word() >> 8).astype(FLOAT32) * 2.0**-24


def _from_c(name: str, x: Value) -> Value:
    return x.like(call_named(name, x.ir.type, x.ir))


def _in_tail(generator: _Pcg64) -> Value:
    x, y = (Variable(constant(0, FLOAT32)) for _ in range(2))
    with while_loop(lambda: y + y <= x * x):
        x.set(_from_c("log1pf", -generator.uniform()) * (-1 / _TAIL))
        y.set(-_from_c("log1pf", -generator.uniform()))
    return x + _TAIL


@HostKernel
def _fill(state: Pointer, ziggurat: Pointer, moments: Pointer, y: Pointer) -> None:
    generator, count = _Pcg64(state), Variable(0)
    mean, std = (load(moments.at(i), FLOAT32) for i in range(2))
    with while_loop(lambda: count < y.shape[0]):
        word = generator.word()
        layer, size, sign = word & 0xFF, word >> 9, ((word & 0x100) << 23).astype(INT32)
        scale, limit, lower = (load(ziggurat.address + (layer + _LAYERS * row) * 4, FLOAT32) for row in range(3))
        x, step = Variable(((size.astype(FLOAT32) * scale).view(INT32) | sign).view(FLOAT32)), Variable(1)
        with when(size.astype(FLOAT32) >= limit, likely=False):
            for is_tail in branches(layer == 0):
                if is_tail:
                    far = _in_tail(generator)
                    x.set(select(size & 0x100 != 0, -far, far))
                    continue
                upper, wide = load(ziggurat.address + (layer - 1 + _LAYERS * 2) * 4, FLOAT32), x.astype(FLOAT64)
                height = (upper - lower) * generator.uniform() + lower
                step.set((height.astype(FLOAT64) < _from_c("exp", wide * -0.5 * wide)).astype(INT64))
        store(y.address + count * 4, x * std + mean)  # a number that is rejected is overwritten
        count.set(count + step)


def normal(rng: Generator, shape: tuple[int, ...], mean: float, std: float) -> Array:
    """Returns `rng.standard_normal(shape, np.float32) * std + mean` for an unused generator, which stays unused."""
    state, y = rng.bit_generator.state["state"], np.empty(shape, np.float32)
    words = np.frombuffer(b"".join(state[name].to_bytes(16, "little") for name in ("state", "inc")), np.int64)
    _fill(words, _ziggurat(), np.array([mean, std], np.float32), y.reshape(-1))
    return y


@functools.cache
def agrees_with_numpy() -> bool:
    """NumPy does not promise to keep its algorithm, and on other processors its compiler may fuse the arithmetic."""
    rng, count = np.random.default_rng(0), 1 << 14
    is_known = IS_X86 and isinstance(rng.bit_generator, np.random.PCG64)
    return is_known and np.array_equal(normal(rng, (count,), 0, 1), rng.standard_normal(count, np.float32))
