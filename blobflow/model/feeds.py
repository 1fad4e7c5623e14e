"""Converts and checks a model's feeds, whether they are given by name, as a batch's columns or as a queue's record."""

import dataclasses
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any

import numpy as np

from blobflow.importers.imported_model import ImportedModel
from blobflow.proto import NetDef
from blobflow.proto.errors import DTypeError, Error, NetError, ShapeError, did_you_mean
from blobflow.proto.tensors import DATA_TYPES, STRING, dtype_name
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import Analysis
from blobflow.runtime.ir.spec import UNKNOWN, Spec
from blobflow.runtime.ir.values import Checked, LoDTensor, Ragged, TensorList, offsets_of
from blobflow.runtime.memory.blobs import snapshot, spec_of


def held_feed(name: str, value: Any, lod: Sequence[Sequence[int]] | None) -> Checked:
    try:
        return snapshot(value, lod, wait=False)
    except Error as error:
        error.place = f'feed "{name}"'
        raise


def wrong_names(feeds: Any, needed: Collection[str], feedable: Container[str]) -> Error:
    inputs = ", ".join(f'"{name}"' for name in needed) or "none"
    if not isinstance(feeds, Mapping):
        return NetError(f"feeds must be a dict by name, not {type(feeds).__name__}", f"the inputs are {inputs}")
    for name in feeds:
        if name not in feedable:
            hint = did_you_mean(str(name), needed, f"its inputs are {inputs}")
            return NetError(f'the model has no input or parameter "{name}"', hint)
    missing = [f'"{name}"' for name in needed if name not in feeds]
    return NetError(
        f"no feed is given for the input{'s' * (len(missing) > 1)} {', '.join(missing)}",
        "if the init net holds its real value, name the true inputs with bf.load(..., inputs=[...])",
    )


def mistyped(feeds: Mapping[str, Any], specs: Mapping[str, Spec]) -> Error | None:
    """Returns an error for a feed of the wrong dtype, if there is one.

    It explains a failed run better than the error of the operator that received the feed.
    """
    for name, value in feeds.items():
        expected = specs.get(name, UNKNOWN).dtype
        given = spec_of(snapshot(value)).dtype
        if expected is not None and given is not None and given != expected:
            return DTypeError(
                f'feed "{name}" is {dtype_name(given)}, but the model takes {dtype_name(expected)}',
                "" if STRING in (given, expected) else f'convert it with astype("{expected}")',
            )
    return None


def input_columns(inputs: Mapping[str, Spec], batch: Any, given: Mapping[str, str]) -> dict[str, str]:
    """Maps each input to the column that feeds it: the one in `given`, or else the one of the same name.

    A model's only input also takes the column "image", or the batch's only column.
    """
    if not isinstance(batch, Mapping):
        raise NetError(f"a model takes a dict of columns, not a {type(batch).__name__}", 'use batch_format="numpy"')
    chosen = {name: name for name in inputs} | dict(given)
    if len(inputs) == 1 and not inputs.keys() & {*given, *batch}:
        data = ["image"] if "image" in batch else [name for name in batch if not name.startswith("_")]
        if len(data) == 1:
            chosen |= dict.fromkeys(inputs, data[0])
    for name, column in chosen.items():
        if column not in batch:
            how = f'name one of {", ".join(batch)} with columns={{"{name}": ...}}, which in Ray goes in fn_kwargs'
            raise NetError(
                f'the batch has no column "{column}" for the input "{name}"', did_you_mean(column, batch, how)
            )
    return chosen


def as_feed(name: str, column: Any, spec: Spec | None) -> Any:
    """Converts a column to a feed.

    Ray gives rows of different sizes, and sometimes rows of one size, as an array of arrays. Those are stacked, or
    become a LoD tensor if the input takes sequences.
    """
    levels = spec.lod_level if spec else 0
    nested = isinstance(column, np.ndarray) and column.dtype == object and len(column) > 0
    if levels and isinstance(column, TensorList):
        return column.as_lod(levels)
    if isinstance(column, Ragged) or not (levels or nested and isinstance(column.flat[0], np.ndarray)):
        return column
    lod = []
    try:
        for _ in range(levels):
            lod.append(offsets_of([len(row) for row in column]))
            column = np.concatenate(list(column))
        column = _stacked(column)
    except (TypeError, ValueError) as error:
        wanted = "sequences of like rows" if levels else "rows of one shape"
        raise ShapeError(f'the input "{name}" takes {wanted}, which its column does not hold: {error}') from None
    return LoDTensor(column, lod) if lod else column


def _stacked(rows: Any) -> Any:
    if rows.dtype == object and rows.size and isinstance(rows.flat[0], np.ndarray):
        return np.stack([_stacked(row) for row in rows])
    return rows


def with_results(batch: Mapping[str, Any], fed: Collection[str], results: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces the fed columns by the results. The other columns stay, to tie each result to its record."""
    kept, records = {name: batch[name] for name in batch if name not in fed}, len(next(iter(batch.values()), ()))
    for name in kept.keys() & results.keys():
        raise NetError(f'the output "{name}" would replace the column of that name', "rename or drop the column")
    return kept | {name: _as_column(name, result, records) for name, result in results.items()}


def _as_column(name: str, result: Any, records: int) -> Any:
    """Converts a result to a column. A ragged result becomes an object array with an item for each record."""
    if isinstance(result, Ragged) and len(result) == records:
        samples = (_as_column(name, s, len(s)) if isinstance(s, Ragged) else s for s in result)
        return np.fromiter(samples, object, records)
    shape = getattr(result, "shape", ())
    if shape[:1] != (records,):
        raise ShapeError(
            f'the output "{name}" has shape {shape}, and so no row for each of the {records} records',
            "pick the others with fetch=",
        )
    return result


def with_fed_records(imported: ImportedModel, graph: Graph, analysis: Analysis) -> ImportedModel | None:
    """Rewrites a model that reads a queue to take the record's fields as feeds.

    The net's readers and their `Read`s are removed, and the outputs of those become inputs. Returns None if another
    operator uses a reader, or if a field's blob is already in use.
    """
    handles = {node.outputs[0] for node in graph.nodes if node.keeps_handle}
    net, inputs, used = NetDef(), dict(imported.inputs), {*imported.inputs, *imported.params}
    net.CopyFrom(imported.net)
    del net.op[:], net.var[:]
    for node in graph.nodes:
        op = imported.net.op[node.index]
        if node.keeps_handle:
            continue
        if handles.isdisjoint(node.inputs):
            net.op.append(op)
        elif op.type == "Read" and used.isdisjoint(op.output):
            for name, spec in zip(op.output, analysis.placements[node].outputs, strict=True):
                inputs[name] = None
                dims = [size if isinstance(size, int) else -1 for size in spec.shape or ()]
                net.var.add(name=name, dtype=DATA_TYPES.get(spec.dtype), dims=dims, lod_level=spec.lod_level or None)
        else:
            return None
        used.update(op.input, op.output)
    replaced = {graph.names[value] for value in handles} | {var.name for var in net.var}
    net.var.extend(var for var in imported.net.var if var.name not in replaced)
    return dataclasses.replace(imported, net=net, inputs=inputs)
