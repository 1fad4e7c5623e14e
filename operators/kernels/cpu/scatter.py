"""Scattering rows by index. Repeats of an index apply one after another, so each table is one thread's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from blobflow.operators.common.summing import add_at, put_at
from blobflow.operators.sparse.tables import is_copied_whole
from blobflow.operators.train.optimizers.base import updated_rows
from blobflow.runtime.ir.formula import Untraceable
from blobflow.runtime.ir.symbolic import ceil_div, hint_of, larger
from blobflow.runtime.jit.emitter import Value, load, loop, minimum
from blobflow.runtime.jit.llvm import LANES
from blobflow.runtime.native.formulas import Epilogue, Fusion, Producer, part_at, traced_rule
from blobflow.runtime.native.loop_nests import move_bytes
from blobflow.runtime.native.nodes import KERNEL
from blobflow.runtime.native.rows import RowLayout, update_rows
from blobflow.runtime.native.tasks import MOVE_WORK, Task
from blobflow.runtime.native.tracing import Tensor, implements
from blobflow.runtime.native.views import View

_ITEM_ELEMENTS = 1 << 15
_MANY_REPEATS = 8  # of the average row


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
    width = state[0].size // count
    # A row that recurs is read while its last store is pending, which is fast only for whole, aligned vectors.
    spare = -int(width) % LANES if width != 1 and hint_of(indices.size) >= _MANY_REPEATS * hint_of(count) else 0
    tables = [device.tensor(table).reshape(1, count, width).contiguous(2) for table in state]
    places, rows = device.tensor(indices).reshape(1, -1).contiguous(1), device.tensor(g).reshape(1, indices.size, -1)
    numbers = [device.tensor(x, g.dtype) for x in scalars]
    results = _scatter(rule, tables, len(tables), count, places, rows, numbers, spare)
    return [results[i, ..., :width].reshape(table.shape) for i, table in enumerate(state)]


def _scatter(
    rule: Callable[..., Any],
    tables: Sequence[Tensor],
    count: int,
    size: int,
    indices: Tensor,
    values: Tensor,
    scalars: Sequence[Tensor],
    spare: int = 0,
) -> Tensor:
    """Returns `count` tables of shape (outer, size, inner + spare), stacked. They start as `tables`, or as zeros.

    Given tables are contiguous. For each of the (outer, n) indices, their rows become `rule(*scalars, *rows, value)`.
    Spare columns need an `outer` of 1.
    """
    fusion, constants = traced_rule(rule, values.dtype, len(scalars) + count + 1)
    kernel = _Scatter(fusion, constants, len(tables))
    shape = (count, values.shape[0], size, values.shape[2] + spare)
    return values.tracer.node(KERNEL, (indices, values.contiguous(1), *tables, *scalars), kernel, shape, values.dtype)


@dataclass(frozen=True)
class _Scatter(Producer):
    rule: Fusion
    scalars: tuple[int, ...]  # of the rule
    tables: int  # among the inputs
    fuses = False

    def plan(self, inputs: Sequence[View], epilogue: Epilogue) -> Task:
        (indices, values, *others), (results,) = inputs, epilogue.views
        size = results.shape[2] * results.shape[3]
        together = larger(_ITEM_ELEMENTS // (size + 4 * values.shape[1] * values.shape[2]), 1)
        arguments = indices, values, others[: self.tables], others[self.tables :], self.scalars, results, together
        layout = RowLayout.of(values.shape[2], size * values.dtype.itemsize)
        variant = self.rule, int(results.shape[0]), layout._replace(is_padded=bool(results.shape[3] != values.shape[2]))
        work = MOVE_WORK * (results.size + values.size * len(self.rule.steps))
        return Task(_apply, variant, arguments, ceil_div(values.shape[0], together), work)


def _apply(frame: Value, first: Value, stop: Value, arguments: Any, variant: tuple[Fusion, int, RowLayout]) -> None:
    """An item is some neighbouring tables, which are filled together and then updated while they are in cache."""
    (indices, values, tables, numbers, scalars, results, together), (rule, count, layout) = arguments, variant
    given = [load(number.address, number.dtype) for number in numbers]
    size = results.shape[2] * results.shape[3] * values.dtype.itemsize
    for item in loop(first, stop):
        start, end = item * together, minimum((item + 1) * together, values.shape[0])
        for i in range(count):
            source = tables[i].at(start) if tables and not layout.is_padded else None
            move_bytes(results.at(i, start), source, (end - start) * size)
            for row in loop(0, results.shape[2]) if layout.is_padded else ():
                move_bytes(results.at(i, start, row), tables[i].at(start, row), values.shape[2] * values.dtype.itemsize)
        for outer in loop(start, end):
            updated = [part_at(results, i, outer) for i in range(count)]
            update_rows(rule, scalars, layout, given, part_at(indices, outer), part_at(values, outer), updated)
