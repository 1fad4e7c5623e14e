"""The GEMM microkernel, written as LLVM IR: it computes a tile of Y whose sums stay in registers.

Each step along K broadcasts one number from each of the tile's rows of X, and multiplies it by a row of packed
weights. A table gives each step's offset from a row's start, so a row may be any window of an image. The epilogue
(residual add, clamp) is applied before the tile is stored.
"""

import itertools
from functools import partial
from typing import Any, NamedTuple

import numba
from llvmlite import ir

from blobflow.operators.kernels.cpu.vector_kernels import F32, I32, I64, LANES, REGISTERS, Lanes, instruction
from blobflow.runtime.jit.numba_internals import cgutils


class Tile(NamedTuple):
    vectors: int  # registers across
    rows: int
    few_rows: int  # the height of the smaller tile that takes the leftover rows

    @property
    def width(self) -> int:
        return self.vectors * LANES


# The widest is the fastest. Sums, one row of weights and a broadcast number must fit in the registers.
TILES = (
    (Tile(4, 6, 2), Tile(3, 8, 3), Tile(2, 12, 4), Tile(1, 12, 4))
    if REGISTERS == 32
    else (Tile(2, 6, 2), Tile(1, 12, 4))
)


class _Arguments(NamedTuple):
    sources: Any  # a table of each row's address in X
    offsets: Any  # a table of each step's offset from there, in bytes
    steps: Any
    weights: Any
    ahead: Any  # weights needed later, of which each step prefetches one cache line
    start: Any  # the first row's initial sums
    start_step: Any  # the stride of `start` between rows
    targets: Any  # a table of each row's address in Y
    column: Any  # a byte offset that is added to each target
    residual: Any  # the residual's distance from Y in bytes, or 0 for none
    columns: Any  # how many columns are left in Y; stores are masked to them
    low: Any
    high: Any


_TYPES = [numba.int64] * 11 + [numba.float32] * 2


class _Writer(Lanes):
    """Emits the microkernel for one tile shape."""

    def __init__(self, function: Any, rows: int, vectors: int) -> None:
        super().__init__(ir.IRBuilder(function.append_basic_block()), LANES)
        self._given, self._rows, self._vectors = _Arguments(*function.args), range(rows), range(vectors)
        self._cells = list(itertools.product(self._rows, self._vectors))

    def write(self) -> None:
        builder, given = self.builder, self._given
        for row, vector in self._cells:  # prefetch Y and the residual, which have the whole loop to arrive
            if vector * LANES % 16 == 0:
                target = self._vector(self._target(row), vector)
                self._prefetch(target, 3)
                self._prefetch(builder.add(target, given.residual), 3)
        sums = {}
        for row, vector in self._cells:
            start = self.load(self._vector(self._step(given.start, given.start_step, I64(row)), vector))
            sums[row, vector] = cgutils.alloca_once_value(builder, start)
        self._multiply(sums)
        with builder.if_else(builder.icmp_signed("!=", given.residual, I64(0))) as branches:
            for branch, adds in zip(branches, (True, False), strict=True):
                with branch:
                    self.whole_or_part(given.columns, len(self._vectors) * LANES, partial(self._finish, sums, adds))
        builder.ret_void()

    def _multiply(self, sums: dict[tuple[int, int], Any]) -> None:
        builder, given = self.builder, self._given
        sources = [self._read(given.sources, I64(row), I64) for row in self._rows]
        sources = [builder.inttoptr(source, cgutils.voidptr_t) for source in sources]
        with cgutils.for_range(builder, given.steps) as loop:
            offset = self._read(given.offsets, loop.index, I64)
            packed = self._step(given.weights, I64(4 * LANES * len(self._vectors)), loop.index)
            weights = [self.load(self._vector(packed, vector)) for vector in self._vectors]
            self._prefetch(self._step(given.ahead, I64(64), loop.index), 2)
            for row, source in enumerate(sources):
                pointer = builder.bitcast(builder.gep(source, [offset]), F32.as_pointer())
                x = self.splat(builder.load(pointer, align=1))
                for vector, weight in enumerate(weights):
                    builder.store(self.multiply_add(x, weight, builder.load(sums[row, vector])), sums[row, vector])

    def _finish(self, sums: dict[tuple[int, int], Any], adds: bool, is_whole: bool) -> None:
        builder, given = self.builder, self._given
        low, high = self.splat(given.low), self.splat(given.high)
        for row in self._rows:
            start = self._target(row)
            for vector in self._vectors:
                mask = None if is_whole else self.mask(builder.sub(given.columns, I64(vector * LANES)))
                value, target = builder.load(sums[row, vector]), self._vector(start, vector)
                if adds:
                    value = builder.fadd(value, self.load(builder.add(target, given.residual), mask))
                self.store(target, self.clamp(value, low, high), mask)

    def _target(self, row: int) -> Any:
        return self.builder.add(self._read(self._given.targets, I64(row), I64), self._given.column)

    def _read(self, table: Any, index: Any, kind: Any) -> Any:
        return self.builder.load(self.builder.gep(self.builder.inttoptr(table, kind.as_pointer()), [index]))

    def _step(self, address: Any, size: Any, count: Any) -> Any:
        return self.builder.add(address, self.builder.mul(size, count))

    def _vector(self, address: Any, number: int) -> Any:
        return self.builder.add(address, I64(4 * LANES * number))

    def _prefetch(self, address: Any, locality: int) -> None:
        pointer = self.builder.inttoptr(address, cgutils.voidptr_t)
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(locality), I32(1))


@instruction(numba.void(numba.int64, numba.int64, numba.types.Tuple(_TYPES)))
def multiply_tile(lanes: Lanes, rows: Any, vectors: Any, given: Any) -> None:
    """Dispatches to the microkernel for `rows` by `vectors`, a shape in TILES. `given` is an `_Arguments`."""
    builder, arguments = lanes.builder, cgutils.unpack_tuple(lanes.builder, given)
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    done = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(rows, I64(8)), vectors), done)
    for tile in TILES:
        for height in (tile.rows, tile.few_rows):
            function = ir.Function(builder.module, kind, builder.module.get_unique_name("tile"))
            function.linkage = "internal"
            function.attributes.add("noinline")  # it needs every register
            _Writer(function, height, tile.vectors).write()
            case = builder.append_basic_block()
            switch.add_case(I64(height * 8 + tile.vectors), case)
            builder.position_at_end(case)
            builder.call(function, arguments)
            builder.branch(done)
    builder.position_at_end(done)
