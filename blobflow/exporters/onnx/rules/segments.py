"""Operators on segments of rows, which lengths, ids or a LoD delimit."""

import math
from typing import Any

import numpy as np

from blobflow.exporters.onnx.registry import rule
from blobflow.exporters.onnx.tracing.control import Sequences
from blobflow.exporters.onnx.tracing.functions import concatenate, cumsum, flatnonzero, pad
from blobflow.exporters.onnx.tracing.tensor import Operand, arange, full, node, zeros
from blobflow.operators.common.arrays import per_row
from blobflow.operators.detection import batches
from blobflow.operators.sequence import sequences
from blobflow.operators.sparse import packing, scatter, segments, unsorted


def offsets_of(lengths: Operand) -> Operand:
    return concatenate([np.zeros(1, np.int64), cumsum(lengths)])


def lengths_of(x: Sequences) -> Operand:
    return x.lod[-1][1:] - x.lod[-1][:-1]


def scattered(table: Operand, ids: Operand, rows: Operand, reduction: str = "add") -> Operand:
    """Combines each row into the table's row of its id. Unlike ScatterND, runtimes do this safely for equal ids."""
    cells = np.broadcast_to(per_row(ids, rows.ndim), rows.shape)
    return node("ScatterElements", table, cells, rows, reduction=reduction, shape=table.shape)


def occurrences(ids: Operand, count: Any) -> Operand:
    return scattered(zeros(count, np.int64), ids, full(ids.shape, 1))


def segment_ids(lengths: Operand, rows: Any = None) -> Operand:
    rows = lengths.sum().item() if rows is None else rows
    return cumsum(occurrences(cumsum(lengths), rows + 1))[:rows].reshape(rows)


def positions(lengths: Operand, ids: Operand) -> Operand:
    """Each row's number within its segment."""
    return arange(ids.shape[0]) - offsets_of(lengths).take(ids, 0)


def _reduced(x: Operand, lengths: Operand, method: str) -> Operand:
    """An empty segment gives zeros."""
    ids, shape, counts = segment_ids(lengths, x.shape[0]), (lengths.shape[0], *x.shape[1:]), per_row(lengths, x.ndim)
    if method == "max":
        lowest = -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        return np.where(counts > 0, scattered(full(shape, lowest, x.dtype), ids, x, "max"), 0)
    sums, counts = scattered(zeros(shape, x.dtype), ids, x), np.maximum(counts, 1).astype(x.dtype)
    return sums if method == "sum" else sums / (np.sqrt(counts) if method == "sqrt" else counts)


def packed(x: Operand, lengths: Operand, width: Any = None, padding: Any = 0) -> tuple[Operand, Operand]:
    """Returns the segments as (segments, width, ...), and which cells of that hold a row."""
    cells = arange(concatenate([lengths, np.zeros(1, lengths.dtype)]).max().item() if width is None else width)
    inside = cells < lengths[:, None]
    rows = np.where(inside, offsets_of(lengths)[:-1, None] + cells, x.shape[0])
    return concatenate([x, full((1, *x.shape[1:]), padding, x.dtype)]).take(rows, 0), inside


def unpacked(x: Operand, inside: Operand) -> Operand:
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]).take(flatnonzero(inside), 0)


@rule(segments.LengthsReduction)
def _reduce_lengths(op: Any, x: Operand, lengths: Operand) -> Any:
    return _reduced(x, lengths, op.method)


@rule(segments.SparseLengthsReduction)
def _reduce_lookups(op: Any, table: Operand, *others: Operand) -> Any:
    rows = table.take(others[-2], 0)
    return _reduced(rows * per_row(others[0], rows.ndim) if len(others) > 2 else rows, others[-1], op.method)


@rule(segments.LengthsToSegmentIds)
def _segment_ids(op: Any, lengths: Operand) -> Any:
    return segment_ids(lengths)


@rule(segments.LengthsRangeFill)
def _positions(op: Any, lengths: Operand) -> Any:
    return positions(lengths, segment_ids(lengths))


@rule(packing.PackSegments)
def _pack(op: Any, lengths: Operand, x: Operand) -> Any:
    padding = -math.inf if op.pad_minf and x.dtype.kind == "f" else 0
    return packed(x, lengths, None if op.max_length < 0 else op.max_length, padding)


@rule(packing.UnpackSegments)
def _unpack(op: Any, lengths: Operand, x: Operand) -> Any:
    return unpacked(x, arange(x.shape[1]) < lengths[:, None])


def _enough_for(ids: Operand) -> Any:
    return concatenate([ids + 1, np.zeros(1, ids.dtype)]).max().item()


@rule(scatter.SparseToDense)
def _to_dense(op: Any, indices: Operand, values: Operand, like: Operand = None) -> Any:
    count = like.shape[0] if like is not None else op.output_first_dim or _enough_for(indices)
    return scattered(zeros((count, *values.shape[1:]), values.dtype), indices, values)


@rule(unsorted.UnsortedSegmentSum)
def _reduce_unsorted(op: Any, x: Operand, ids: Operand) -> Any:
    count = op.num_segments if op.num_segments >= 0 else _enough_for(ids)
    sums = scattered(zeros((count, *x.shape[1:]), x.dtype), ids, x)
    if isinstance(op, unsorted.UnsortedSegmentMean):
        return sums / per_row(np.maximum(occurrences(ids, count), 1).astype(x.dtype), x.ndim)
    return sums


@rule(sequences.SequencePool)
def _pool_sequences(op: Any, x: Sequences) -> Any:
    lengths, rows = lengths_of(x), x.data
    if op.method in ("first", "last"):
        picked = x.lod[-1][:-1] if op.method == "first" else x.lod[-1][1:] - 1
        y = concatenate([rows, zeros((1, *rows.shape[1:]), rows.dtype)]).take(picked, 0)
    else:
        y = _reduced(rows, lengths, op.method)
    y = np.where(per_row(lengths > 0, y.ndim), y, op.pad_value)
    return Sequences(y, x.lod[:-1]) if len(x.lod) > 1 else y


@rule(sequences.SequenceSoftmax)
def _softmax_of_sequences(op: Any, x: Sequences) -> Any:
    lengths = lengths_of(x)
    ids = segment_ids(lengths, x.data.shape[0])
    y = np.exp(x.data - _reduced(x.data, lengths, "max").take(ids, 0))
    return x.holding(y / _reduced(y, lengths, "sum").take(ids, 0))


@rule(sequences.SequenceWindows)
def _windows(op: Any, x: Sequences) -> Any:
    count, width = x.data.shape
    ids = segment_ids(lengths_of(x), count)[:, None]
    rows = arange(count)[:, None] + np.arange(op.start, op.start + op.length)
    rows = np.where((rows < x.lod[-1].take(ids, 0)) | (rows >= x.lod[-1].take(ids + 1, 0)), count, rows)
    return x.holding(pad(x.data, [(0, 1), (0, 0)]).take(rows, 0).reshape(count, op.length * width))


@rule(sequences.CopyLoD)
def _copy_lod(op: Any, x: Any, *like: Any) -> Any:
    rows = x.data if isinstance(x, Sequences) else x
    if not (isinstance(like[0], Sequences) and rows.ndim):
        return rows
    if len(like) == 1:
        return like[0].holding(rows)
    levels = zip(*(part.lod for part in like), strict=True)
    return Sequences(rows, tuple(offsets_of(concatenate([at[1:] - at[:-1] for at in level])) for level in levels))


@rule(batches.LoDToCounts)
def _counts(op: Any, x: Sequences) -> Any:
    return lengths_of(x)


@rule(batches.CountsToLoD)
def _with_lod(op: Any, x: Operand, counts: Operand) -> Any:
    return Sequences(x, (offsets_of(counts),))


@rule(batches.CountsToImages)
def _images(op: Any, x: Operand, counts: Operand) -> Any:
    return segment_ids(counts, x.shape[0])
