"""Operators that read or write parts of a tensor."""

from typing import Any

import numpy as np

from blobflow.importers.onnx.rules import alike, one_of, rule, rules
from blobflow.importers.onnx.translations.shapes import on_all_axes
from blobflow.importers.onnx.values import END, OnnxWriter, Value
from blobflow.importers.writing.writer import NotTranslated
from blobflow.proto.errors import ShapeError

alike("GatherElements", "NonZero")


@rule("Slice")
def slice_of(net: OnnxWriter, x: Value, starts: Value, ends: Value, axes: Value | None, steps: Value | None) -> Value:
    steps = steps or net.value([1] * starts.count, np.int64)
    if axes and axes.constant is None:
        starts, ends, steps = (on_all_axes(x, axes, *pair) for pair in ((starts, 0), (ends, END), (steps, 1)))
        axes = None
    chosen = axes.required("axes") if axes else list(range(starts.count))
    if not chosen:
        return x
    if steps.constant is None:
        return x.apply("SliceAxes", starts, ends, steps, axes=chosen)
    if starts.constant is None or ends.constant is None:
        return x.apply("SliceAxes", starts, ends, axes=chosen, steps=steps)
    if set(zip(*(each.required("") for each in (starts, ends, steps)), strict=False)) == {(0, END, 1)}:
        return x
    return x.apply("SliceAxes", axes=chosen, starts=starts, ends=ends, steps=steps)


@rule("Gather")
def gather(net: OnnxWriter, x: Value, indices: Value, *, axis: int) -> Value:
    if indices.spec.shape == () and indices.dtype.kind == "i" and (index := indices.constant) is not None:
        return x.pick(axis, min(int(index), END - 1))  # a view, where a Gather would copy
    return x.take(indices, axis)


@rule("GatherND")
def gather_tuples(net: OnnxWriter, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if not 0 <= batch_dims < indices.rank:
        raise ShapeError(f"batch_dims={batch_dims} is out of range for indices of {indices.rank} dimensions")
    outer = [*indices.sizes[:-1], 1] if batch_dims else []
    batches = [net.arange(outer[axis]).along(axis, indices.rank).expand(outer) for axis in range(batch_dims)]
    return x.apply("GatherND", net.concat([*batches, indices.astype(np.int64)], -1))


def _scatter(
    kind: str, net: OnnxWriter, x: Value, indices: Value, updates: Value, *, reduction: str = "none", axis: int = 0
) -> Value:
    arguments = {"axis": axis} if kind == "Scatter" else {}
    if one_of("reduction", reduction, "none", "add", "mul", "max", "min", "mean") != "mean":
        return x.apply(kind, indices, updates, reduction=reduction, **arguments)
    ones = (net.full(each.apply("Shape"), 1, x.dtype) for each in (x, updates))
    counts = next(ones).apply(kind, indices, next(ones), reduction="add", **arguments)
    sums = x.apply(kind, indices, updates, reduction="add", **arguments)
    return sums / counts if x.dtype.kind == "f" else sums // counts


rules({"Scatter": "Scatter", "ScatterElements": "Scatter", "ScatterND": "ScatterND"}, _scatter)


@rule("TensorScatter")
def update_cache(net: OnnxWriter, x: Value, update: Value, starts: Value | None, *, axis: int, mode: str) -> Value:
    positions = net.arange(update.size(axis)).along(axis, x.rank)
    positions = positions + starts.along(0, x.rank) if starts else positions
    if one_of("mode", mode, "linear", "circular") == "circular":
        positions = positions % x.size(axis)
    return x.apply("Scatter", positions.expand(update.sizes), update, axis=axis)


@rule("Compress")
def compress(net: OnnxWriter, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    return (x.apply("FlattenToVec") if axis is None else x).take(condition.apply("NonZero").pick(0, 0), axis or 0)


@rule("Trilu")
def triangle(net: OnnxWriter, x: Value, k: Value | None, *, upper: int) -> Value:
    if k is None or k.constant is not None:
        return x.apply("Trilu", upper=bool(upper), k=k)
    # A causal mask after a cache of keys. As a comparison it compiles once for every k, and can be exported.
    diagonals, k = net.arange(x.size(-1)) - net.arange(x.size(-2)).along(0, 2), k.reshape()
    return (diagonals >= k if upper else diagonals <= k).where(x, 0)


@rule("ReverseSequence")
def reverse_sequence(net: OnnxWriter, x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    return reversed_within(x, lengths, batch_axis, time_axis)


def reversed_within(x: Value, lengths: Value, batch_axis: int, time_axis: int) -> Value:
    steps = x.net.arange(x.size(time_axis)).along(time_axis, x.rank)
    lengths = lengths.astype(np.int64).along(batch_axis, x.rank)
    return x.apply(
        "GatherElements", (steps < lengths).where(lengths - 1 - steps, steps).expand(x.sizes), axis=time_axis
    )


@rule("Unique")
def unique(net: OnnxWriter, x: Value, *, sorted: int, axis: int | None = None) -> Any:
    if axis is not None and x.rank != 1:
        raise NotTranslated(f"axis={axis}")
    y, *others = net.apply_many("Unique", 4, x)
    places, firsts, counts = (each.astype(np.int64) for each in others)
    if sorted:
        return y, firsts, places, counts
    firsts, order = net.apply_many("Sort", 2, firsts)
    return y.take(order, 0), firsts, net.apply_many("Sort", 2, order)[1].take(places, 0), counts.take(order, 0)
