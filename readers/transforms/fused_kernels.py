"""A formula as a kernel for the host, which reads each record where it lies."""

from collections.abc import Sequence

import numpy as np

from blobflow.runtime.ir.formula import Formula
from blobflow.runtime.ir.values import Array
from blobflow.runtime.jit.emitter import (
    Mask,
    Value,
    branches,
    builder,
    first_lanes,
    load,
    loop,
    minimum,
    prefetch,
    select,
    store,
    store_past_cache,
    vectors,
    when,
)
from blobflow.runtime.native.formulas import Evaluator, Fusion
from blobflow.runtime.native.host_kernel import host_kernel
from blobflow.runtime.native.tasks import Pointer

_LINE = 64
_STREAMED_BYTES = 2 << 20  # results this large will not stay in the cache, and writing past it halves the traffic
_RUN = 256  # elements
_LONG_RECORD_BYTES, _AHEAD_BYTES = 16384, 8192


def apply(formula: Formula, x: Array, is_scattered: bool, operands: Sequence[Array], outputs: Sequence[Array]) -> None:
    """Computes the formula. If `is_scattered`, `x` has the address of each of a reader's records."""
    if outputs[0].size:
        starts = x if is_scattered else np.array([x.ctypes.data])
        table = np.array([(matrix.ctypes.data, *matrix.shape) for matrix in (*operands, *outputs)])
        streams = is_scattered and outputs[0].nbytes >= _STREAMED_BYTES
        host_kernel(_fused, formula)(starts, len(outputs[0]) // len(starts), table, streams)


def _fused(formula: Formula, starts: Pointer, height: Value, table: Pointer, streams: Value) -> None:
    """Before each run of columns, it prefetches the same run of a later record, so reading overlaps writing."""
    fusion, source = Fusion(formula.steps, formula.outputs), formula.steps[0].dtype
    operands = [step.dtype for step in formula.steps if step.name == "operand"]
    dtypes = [*operands, *(formula.steps[output].dtype for output in formula.outputs)]
    is_wide, first_output = [*formula.by_column, *[True] * len(formula.outputs)], len(operands)
    lanes = _LINE // dtypes[first_output].itemsize

    def compute(start: Value, rows: Sequence[Value], column: Value, mask: Mask, streams: bool = False) -> None:
        def read(k: int) -> Value:
            offset = column * dtypes[k].itemsize if is_wide[k] else 0
            return load(rows[k], dtypes[k], lanes if is_wide[k] else 1, mask, offset)

        evaluate = Evaluator(fusion, (), read, {0: load(start, source, lanes, mask, column * source.itemsize)})
        for k, output in enumerate(formula.outputs, first_output):
            target, value = rows[k] + column * dtypes[k].itemsize, evaluate(output).splat(lanes)
            store_past_cache(target, value) if streams and k == first_output else store(target, value, mask)

    matrices = [[load(table.at(k, i)) for i in range(3)] for k in range(len(dtypes))]
    records, columns = starts.shape[0], matrices[first_output][2]
    for record in loop(0, records):
        first, later = (load(starts.at(minimum(record + i, records - 1))) for i in (0, 2))
        ahead = select(height * columns * source.itemsize > _LONG_RECORD_BYTES, _AHEAD_BYTES, later - first)
        for line in loop(0, height):
            start, row = first + line * columns * source.itemsize, record * height + line
            rows = [
                address + (row % count if k < first_output else row) * width * dtypes[k].itemsize
                for k, (address, count, width) in enumerate(matrices)
            ]
            head = minimum((-rows[first_output] & _LINE - 1) // dtypes[first_output].itemsize, columns)
            with when(head > 0):  # the rest starts on a cache line
                compute(start, rows, head * 0, first_lanes(head, lanes))
            for run in loop(head, columns, _RUN):
                stop = minimum(run + _RUN, columns)
                for offset in loop(run * source.itemsize, stop * source.itemsize, _LINE):
                    prefetch(start + ahead, 2, offset)
                for column, mask in vectors(run, stop, lanes):
                    for past_cache in branches(streams != 0) if mask is None else [False]:
                        compute(start, rows, column, mask, past_cache)
    builder().fence("seq_cst")
