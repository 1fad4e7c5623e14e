"""Scattering rows by index. Repeats of an index apply one after another, so each table is one thread's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from blobflow.operators.common.summing import add_at, put_at
from blobflow.operators.kernels.cpu.indexing import row_index
from blobflow.operators.sparse.tables import is_copied_whole
from blobflow.operators.train.optimizers.base import updated_rows
from blobflow.runtime.ir.formula import Instruction, Tracer, Untraceable
from blobflow.runtime.jit.emitter import Mask, Value, constant, load, loop, store, vectors
from blobflow.runtime.jit.llvm import LANES
from blobflow.runtime.native.formulas import OPERAND, Epilogue, Evaluator, Fusion, Producer
from blobflow.runtime.native.nodes import KERNEL
from blobflow.runtime.native.tasks import MOVE_WORK, Pointer, Task
from blobflow.runtime.native.tracing import Tensor, implements
from blobflow.runtime.native.views import View


@implements(add_at)
def _add_at(xp: Any, values: Any, indices: Any, size: int) -> Tensor:
    trace = (values if isinstance(values, Tensor) else indices).tracer
    values, (outer, count, _) = trace.tensor(values), values.shape
    if values.dtype.kind != "f":
        raise Untraceable
    places = trace.tensor(indices).reshape(-1, count).contiguous(1).broadcast_to((outer, count))
    return _scatter(lambda total, value: [total + value], (), 1, size, places, values, ())[0]


@implements(put_at)
def _put_at(xp: Any, table: Any, indices: Any, rows: Any, adds: bool = False) -> Tensor:
    trace = next(x for x in (table, indices, rows) if isinstance(x, Tensor)).tracer
    if table.dtype.kind == "b":
        raise Untraceable
    tables, places = [trace.tensor(table)[None].contiguous(2)], trace.tensor(indices)[None].contiguous(1)
    rule = (lambda old, new: [old + new]) if adds else (lambda old, new: [new])
    return _scatter(rule, tables, 1, table.shape[0], places, trace.tensor(rows)[None], ())[0, 0]


@implements(updated_rows)
def _updated_rows(
    device: Any,
    rule: Callable[..., Any],
    state: Sequence[Any],
    indices: Any,
    g: Any,
    scalars: Sequence[Any],
    extras: int,
) -> Sequence[Tensor]:
    """A large table is left to the plain kernel, which does not copy it."""
    count = state[0].shape[0]
    if extras or not is_copied_whole(state[0].size * g.dtype.itemsize, count, indices.size):
        raise Untraceable
    tables = [device.tensor(table).reshape(1, count, -1).contiguous(2) for table in state]
    places, rows = device.tensor(indices).reshape(1, -1).contiguous(1), device.tensor(g).reshape(1, indices.size, -1)
    results = _scatter(rule, tables, len(tables), count, places, rows, [device.tensor(x, g.dtype) for x in scalars])
    return [results[i].reshape(table.shape) for i, table in enumerate(state)]


def _scatter(
    rule: Callable[..., Any],
    tables: Sequence[Tensor],
    count: int,
    size: int,
    indices: Tensor,
    values: Tensor,
    scalars: Sequence[Tensor],
) -> Tensor:
    """Returns `count` tables of shape (outer, size, inner), stacked. They start as `tables`, or else as zeros.

    For each of the (outer, n) indices, their rows become `rule(*scalars, *rows, value)`.
    """
    tracer, trace, dtype = Tracer(values.dtype), values.tracer, values.dtype
    results = rule(*(tracer.operand(None, dtype) for _ in range(len(scalars) + count)), tracer.input)
    numbers = [trace.tensor(number) for number in tracer.operands[len(scalars) + count :]]
    steps = Instruction(OPERAND, dtype, (-1,)), *tracer.steps[1:]
    kernel = _Scatter(Fusion(steps, tuple(term.step for term in results[:count])), len(tables), len(scalars))
    shape = (count, values.shape[0], size, values.shape[2])
    return trace.node(KERNEL, (indices, values.contiguous(1), *tables, *scalars, *numbers), kernel, shape, dtype)


@dataclass(frozen=True)
class _Scatter(Producer):
    rule: Fusion  # its operands are the scalars, the tables' rows, further numbers, and last the value
    tables: int  # among the inputs
    scalars: int
    fuses = False

    def plan(self, inputs: Sequence[View], epilogue: Epilogue) -> Task:
        (indices, values, *others), (results,) = inputs, epilogue.views
        arguments = indices, values, others[: self.tables], others[self.tables :], results
        work = MOVE_WORK * (results.size + values.size * len(self.rule.steps))
        return Task(_apply, (self, 1 if values.shape[2] == 1 else LANES), arguments, values.shape[0], work)


def _apply(frame: Value, first: Value, stop: Value, arguments: Any, variant: tuple[_Scatter, int]) -> None:
    (indices, values, tables, numbers, results), (kernel, lanes) = arguments, variant
    dtype, (_, _, size, width), count = values.dtype, results.shape, len(kernel.rule.stored)
    scalars = [load(number.address, number.dtype) for number in numbers]

    def vector(row: Value, column: Value, mask: Mask, lanes: int) -> Value:
        return load(row + column * dtype.itemsize, dtype, lanes, mask)

    for outer in loop(first, stop):
        for i in range(count):
            for cell, mask in vectors(0, size * width, LANES):
                start = vector(tables[i].at(outer), cell, mask, LANES) if tables else constant(0, dtype, LANES)
                store(results.at(i, outer) + cell * dtype.itemsize, start, mask)
        places = Pointer(indices.at(outer), indices.dtype, indices.shape[1:], indices.strides[1:])
        for position in loop(0, indices.shape[1]):
            index = row_index(places, position, size)
            rows = [results.at(i, outer, index) for i in range(count)]
            for column, mask in vectors(0, width, lanes):
                *old, value = (vector(row, column, mask, lanes) for row in (*rows, values.at(outer, position)))
                operands = [*scalars[: kernel.scalars], *old, *scalars[kernel.scalars :], value]
                evaluate = Evaluator(kernel.rule, (), operands.__getitem__, {})
                for row, step in zip(rows, kernel.rule.stored, strict=True):
                    store(row + column * dtype.itemsize, evaluate(step), mask)
