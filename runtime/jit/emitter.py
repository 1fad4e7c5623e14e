"""Writes LLVM IR from Python: arithmetic on a `Value` emits an instruction, and `loop` and `when` emit control flow.

A kernel is a Python function that runs once, when it is compiled. Its own `for` and `if` therefore unroll and
specialise the code. An address is an int64, and need not be aligned.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from blobflow.runtime.ir.spec import DType

BOOL, INT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, (bool, np.int32, np.int64, np.float32, np.float64))
Operand: TypeAlias = "Value | int | float"
Mask: TypeAlias = "Value | None"  # the lanes to load or store; None for all

_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_writing = threading.local()


def builder() -> Any:
    return _writing.builder


def write_function(symbol: str, parameters: int, body: Callable[..., "Value | None"]) -> str:
    """Returns the IR of a C function of int64 parameters, which returns the int64 that `body` does, or 0."""
    function = ir.Function(ir.Module(), ir.FunctionType(_I64, [_I64] * parameters), symbol)
    function.attributes.add("nounwind")
    _writing.builder = ir.IRBuilder(function.append_basic_block())
    result = body(*(Value(argument, INT64) for argument in function.args))
    builder().ret(_I64(0) if result is None else result.ir)
    return str(function.module)


def type_of(dtype: DType, lanes: int = 1) -> Any:
    scalar = _FLOATS[dtype.itemsize] if dtype.kind == "f" else ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return scalar if lanes == 1 else ir.VectorType(scalar, lanes)


def constant(number: Any, dtype: DType = INT64, lanes: int = 1) -> "Value":
    scalar = type_of(dtype)(float(number) if dtype.kind == "f" else int(number))
    return Value(scalar if lanes == 1 else type_of(dtype, lanes)([scalar] * lanes), dtype, lanes)


def alike(*operands: Operand) -> list["Value"]:
    """Gives numbers the dtype of the first Value, and repeats scalars across the lanes of the vectors."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    dtype, lanes = values[0].dtype if values else INT64, max((value.lanes for value in values), default=1)
    return [x.splat(lanes) if isinstance(x, Value) else constant(x, dtype, lanes) for x in operands]


def _arithmetic(on_floats: str, on_integers: str, reflected: bool = False) -> Callable[["Value", Operand], "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        a, b = alike(other, self) if reflected else alike(self, other)
        return a.like(getattr(builder(), on_floats if a.dtype.kind == "f" else on_integers)(a.ir, b.ir))

    return method


def _comparison(relation: str) -> Callable[["Value", Any], "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        a, b = alike(self, other)
        on_floats = "fcmp_unordered" if relation == "!=" else "fcmp_ordered"
        name = on_floats if a.dtype.kind == "f" else "icmp_signed" if a.dtype.kind == "i" else "icmp_unsigned"
        return Value(getattr(builder(), name)(relation, a.ir, b.ir), BOOL, a.lanes)

    return method


class Value:
    """A scalar or a vector in a register. `//` and `%` are for integers that are not negative."""

    def __init__(self, value: Any, dtype: DType, lanes: int = 1) -> None:
        self._ir, self.dtype, self.lanes = value, dtype, lanes

    @property
    def ir(self) -> Any:
        return self._ir

    def like(self, value: Any) -> "Value":
        return Value(value, self.dtype, self.lanes)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", True)
    __floordiv__, __rfloordiv__ = _arithmetic("", "udiv"), _arithmetic("", "udiv", True)
    __mod__ = _arithmetic("", "urem")
    __and__, __or__ = _arithmetic("", "and_"), _arithmetic("", "or_")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __invert__(self) -> "Value":
        return self.like(builder().xor(self.ir, constant(-1 if self.dtype != BOOL else 1, self.dtype, self.lanes).ir))

    def __neg__(self) -> "Value":
        return self.like(builder().fneg(self.ir)) if self.dtype.kind == "f" else 0 - self

    def __divmod__(self, other: Operand) -> tuple["Value", "Value"]:
        return self // other, self % other

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only when the kernel runs: use `when` or `select`")

    def splat(self, lanes: int) -> "Value":
        if lanes == self.lanes:
            return self
        first = builder().insert_element(type_of(self.dtype, lanes)(ir.Undefined), self.ir, _I32(0))
        return Value(builder().shuffle_vector(first, first, type_of(INT32, lanes)(None)), self.dtype, lanes)

    def shuffled(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The vector of these lanes, where those of `other` are numbered after its own."""
        if len(lanes) == 1:
            return Value(builder().extract_element(self.ir, _I32(lanes[0])), self.dtype)
        numbers, second = ir.VectorType(_I32, len(lanes))(list(lanes)), self if other is None else other
        return Value(builder().shuffle_vector(self.ir, second.ir, numbers), self.dtype, len(lanes))

    def view(self, dtype: Any) -> "Value":
        """The same bits as another dtype."""
        dtype = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return Value(builder().bitcast(self.ir, type_of(dtype, lanes)), dtype, lanes)

    def astype(self, dtype: Any) -> "Value":
        """C's conversion. A float must fit the integer type."""
        source, target = self.dtype, np.dtype(dtype)
        if source == target:
            return self
        if target == BOOL:
            return self != 0
        grows = source == BOOL or target.itemsize > source.itemsize
        if target.kind == "f":
            name = ("fpext" if grows else "fptrunc") if source.kind == "f" else "uitofp"
            name = "sitofp" if source.kind == "i" else name
        else:
            name = "fptosi" if source.kind == "f" else "trunc" if not grows else "zext"
            name = "sext" if name == "zext" and source.kind == "i" else name
        return Value(getattr(builder(), name)(self.ir, type_of(target, self.lanes)), target, self.lanes)

    def reduced(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combines the lanes, by halves."""
        value = self
        while half := value.lanes // 2:
            value = combine(value.shuffled(range(half)), value.shuffled(range(half, 2 * half)))
        return value

    def any(self) -> "Value":
        if self.lanes == 1:
            return self
        bits = builder().bitcast(self.ir, ir.IntType(self.lanes))
        return Value(builder().icmp_unsigned("!=", bits, bits.type(0)), BOOL)


class Variable(Value):
    """A value that can be assigned, for what a loop or a branch changes."""

    def __init__(self, initial: Operand) -> None:
        (value,) = alike(initial)
        super().__init__(_allocated(type_of(value.dtype, value.lanes)), value.dtype, value.lanes)
        self.set(value)

    @property
    def ir(self) -> Any:
        return builder().load(self._ir)

    def get(self) -> Value:
        """Its present value, which later assignments leave alone."""
        return self.like(self.ir)

    def set(self, value: Operand) -> None:
        new = value.splat(self.lanes) if isinstance(value, Value) else constant(value, self.dtype, self.lanes)
        builder().store(new.ir, self._ir)


def _allocated(kind: Any) -> Any:
    block = builder().block
    builder().position_at_start(builder().function.entry_basic_block)
    space = builder().alloca(kind)
    builder().position_at_end(block)
    return space


def stack_space(size: int) -> Value:
    """The address of `size` bytes on the stack."""
    space = _allocated(ir.ArrayType(ir.IntType(8), size))
    space.align = 64
    return Value(builder().ptrtoint(space, _I64), INT64)


@contextlib.contextmanager
def when(condition: Value, likely: bool | None = None) -> Iterator[None]:
    with builder().if_then(condition.ir, likely):
        yield


def branches(condition: Value) -> Iterator[bool]:
    """Yields True and then False, while it emits the two branches of an if statement."""
    with builder().if_else(condition.ir) as both:
        for branch, holds in zip(both, (True, False), strict=True):
            with branch:
                yield holds


@contextlib.contextmanager
def while_loop(condition: Callable[[], Value]) -> Iterator[None]:
    body, done = builder().append_basic_block(), builder().append_basic_block()
    builder().cbranch(condition().ir, body, done)
    builder().position_at_end(body)
    yield
    builder().cbranch(condition().ir, body, done)
    builder().position_at_end(done)


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """Like `range`, but it emits a loop, and yields once."""
    index = Variable(start)
    with while_loop(lambda: index < stop):
        yield index.get()
        index.set(index + step)


def vectors(start: Operand, stop: Operand, lanes: int) -> Iterator[tuple[Value, Mask]]:
    """Emits a loop over whole vectors and then a masked one for the rest. Yields each one's first index and mask."""
    first, last = alike(start, stop)
    whole = last - (last - first) % lanes
    for index in loop(first, whole, lanes):
        yield index, None
    if lanes > 1:
        with when(whole < last):
            yield whole, first_lanes(last - whole, lanes)


def lane_numbers(lanes: int) -> Value:
    return Value(type_of(INT32, lanes)(list(range(lanes))), INT32, lanes)


def first_lanes(count: Value, lanes: int) -> Value:
    return lane_numbers(lanes) < minimum(count, lanes).astype(INT32)


def select(condition: Value, a: Operand, b: Operand) -> Value:
    x, y = alike(a, b)
    lanes = max(condition.lanes, x.lanes)
    return Value(builder().select(condition.ir, x.splat(lanes).ir, y.splat(lanes).ir), x.dtype, lanes)


def minimum(a: Value, b: Operand) -> Value:
    """A NaN in `a` stays."""
    return select(a > b, b, a)


def maximum(a: Value, b: Operand) -> Value:
    """A NaN in `a` stays."""
    return select(a < b, b, a)


def call_named(name: str, result: Any, *arguments: Any) -> Any:
    """Calls an LLVM intrinsic or a function of the C library, on LLVM values."""
    module, kind = builder().module, ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(module.globals.get(name) or ir.Function(module, kind, name), arguments)


def _suffix(value: Value) -> str:
    scalar = f"{'f' if value.dtype.kind == 'f' else 'i'}{8 * value.dtype.itemsize}"
    return scalar if value.lanes == 1 else f"v{value.lanes}{scalar}"


def intrinsic(name: str, *operands: Operand) -> Value:
    """Calls an intrinsic whose operands and result have one type, such as "sqrt" or "fmuladd"."""
    first, *_ = values = alike(*operands)
    kind = type_of(first.dtype, first.lanes)
    return first.like(call_named(f"llvm.{name}.{_suffix(first)}", kind, *(value.ir for value in values)))


def multiply_add(a: Operand, b: Operand, c: Operand) -> Value:
    return intrinsic("fmuladd", a, b, c)


def call(address: Value, *arguments: Operand) -> Value:
    """Calls a C function of int64 or pointer parameters."""
    function = builder().inttoptr(address.ir, ir.FunctionType(_I64, [_I64] * len(arguments)).as_pointer())
    return Value(builder().call(function, [value.ir for value in alike(*arguments)] if arguments else []), INT64)


def pointer(address: Value, kind: Any, offset: Operand = 0) -> Any:
    start = builder().inttoptr(address.ir, ir.IntType(8).as_pointer())
    return builder().bitcast(builder().gep(start, [alike(offset)[0].ir]), kind.as_pointer())


def load(address: Value, dtype: DType = INT64, lanes: int = 1, mask: Mask = None, offset: Operand = 0) -> Value:
    """Loads neighbouring elements. The lanes outside the mask are zero."""
    if dtype == BOOL:
        return load(address, np.dtype(np.uint8), lanes, mask, offset) != 0
    kind = type_of(dtype, lanes)
    if mask is None or lanes == 1:
        return Value(builder().load(pointer(address, kind, offset), align=1), dtype, lanes)
    zeros = Value(kind(None), dtype, lanes)
    arguments = pointer(address, kind, offset), _I32(1), mask.ir, zeros.ir
    return zeros.like(call_named(f"llvm.masked.load.{_suffix(zeros)}.p0", kind, *arguments))


def store(address: Value, value: Operand, mask: Mask = None, offset: Operand = 0) -> None:
    (value,) = alike(value)
    value = value.astype(np.uint8) if value.dtype == BOOL else value
    target = pointer(address, type_of(value.dtype, value.lanes), offset)
    if mask is None:
        builder().store(value.ir, target, align=1)
    else:
        call_named(f"llvm.masked.store.{_suffix(value)}.p0", ir.VoidType(), value.ir, target, _I32(1), mask.ir)


def store_past_cache(address: Value, value: Value) -> None:
    """Writes a whole cache line without first reading it. Other threads see it after a fence."""
    value = value.astype(np.uint8) if value.dtype == BOOL else value
    stored = builder().store(value.ir, pointer(address, value.ir.type), align=64)
    stored.set_metadata("nontemporal", builder().module.add_metadata([_I32(1)]))


def _lane_count(mask: Mask, lanes: int) -> Operand:
    return lanes if mask is None else mask.astype(INT32).reduced(Value.__add__).astype(INT64)


def load_strided(address: Value, stride: Value, dtype: DType, lanes: int, mask: Mask) -> Value:
    """Loads elements that are `stride` bytes apart, one by one: gather instructions are no faster."""
    vector = Variable(constant(0, dtype, lanes))
    for lane in map(constant, range(lanes)) if mask is None else loop(0, _lane_count(mask, lanes)):
        element = load(address + lane * stride, dtype)
        vector.set(vector.like(builder().insert_element(vector.ir, element.ir, lane.ir)) if lanes > 1 else element)
    return vector.get()


def store_strided(address: Value, stride: Value, value: Value, mask: Mask) -> None:
    for lane in map(constant, range(value.lanes)) if mask is None else loop(0, _lane_count(mask, value.lanes)):
        element = Value(builder().extract_element(value.ir, lane.ir), value.dtype) if value.lanes > 1 else value
        store(address + lane * stride, element)


def _spaced_mask(step: int, lanes: int, mask: Mask) -> Value:
    """For `lanes * step` neighbouring elements, whether each is one of the lanes."""
    is_lane = Value(type_of(BOOL, lanes * step)([int(i % step == 0) for i in range(lanes * step)]), BOOL, lanes * step)
    return is_lane if mask is None else is_lane & mask.shuffled([i // step for i in range(lanes * step)])


def load_spaced(address: Value, step: int, dtype: DType, lanes: int, mask: Mask) -> Value:
    """Loads every `step`-th element, by whole vectors and a shuffle. That pays for small steps."""
    if step == 1 or lanes == 1:
        return load(address, dtype, lanes, mask)
    return load(address, dtype, lanes * step, _spaced_mask(step, lanes, mask)).shuffled(range(0, lanes * step, step))


def store_spaced(address: Value, step: int, value: Value, mask: Mask) -> None:
    if step > 1 and value.lanes > 1:
        mask = _spaced_mask(step, value.lanes, mask)
        value = value.shuffled([i // step for i in range(mask.lanes)])
    store(address, value, mask)


def gather(addresses: Value, dtype: DType) -> Value:
    """Loads one element from each address of a vector."""
    vector = Variable(constant(0, dtype, addresses.lanes))
    for lane in range(addresses.lanes):
        element = load(addresses.shuffled([lane]), dtype)
        vector.set(vector.like(builder().insert_element(vector.ir, element.ir, _I32(lane))))
    return vector.get()


def joined(parts: Sequence[Value]) -> Value:
    """One vector with the lanes of all these, which are equally long. It fills several registers, at no cost."""
    lanes = sum(part.lanes for part in parts)
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[0]], strict=False)
        parts = [a.shuffled(range(2 * a.lanes), b) for a, b in pairs]
    return parts[0] if parts[0].lanes == lanes else parts[0].shuffled(range(lanes))


def split(whole: Value, lanes: int) -> list[Value]:
    """The inverse of `joined`."""
    starts = range(0, whole.lanes, lanes)
    return [whole] if whole.lanes == lanes else [whole.shuffled(range(start, start + lanes)) for start in starts]


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Transposes a square matrix of vectors, by interleaving its two halves once for each bit of its size."""
    size, result = len(rows), list(rows)
    halves = [[lane // 2 + start + lane % 2 * size for lane in range(size)] for start in (0, size // 2)]
    for _ in range(size.bit_length() - 1):
        result = [result[i].shuffled(half, result[i + size // 2]) for i in range(size // 2) for half in halves]
    return result


def prefetch(address: Value, locality: int = 3, offset: Operand = 0) -> None:
    """Starts to load a cache line: into the first level for locality 3, the second for 2. Any address is harmless."""
    target = pointer(address, ir.IntType(8), offset)
    call_named("llvm.prefetch.p0", ir.VoidType(), target, _I32(0), _I32(locality), _I32(1))


def atomic(operation: str, address: Value, value: Operand) -> Value:
    """Applies "add" or "xchg" to an int64 in memory, and returns what it held."""
    return Value(builder().atomic_rmw(operation, pointer(address, _I64), alike(value)[0].ir, "seq_cst"), INT64)


def atomic_load(address: Value) -> Value:
    return Value(builder().load_atomic(pointer(address, _I64), "seq_cst", 8), INT64)
