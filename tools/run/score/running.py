"""Runs a model on a reader's batches, split and padded to the batch size that the model accepts."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from blobflow.model.model import Model
from blobflow.proto.errors import DataError, EndOfData, Error, counted
from blobflow.proto.tensors import string_array
from blobflow.readers.batch import Rows
from blobflow.runtime.devices import CPU, Gpu, device_of, move
from blobflow.runtime.ir.values import Array, Checked, Ragged, TensorList, Value
from blobflow.tools.run.score.fitting import Batching, InputFormat
from blobflow.workspace.pipeline import Pipeline


class Runner:
    def __init__(
        self, model: Model, formats: Mapping[str, InputFormat], batching: Batching, constants: dict[str, Any]
    ) -> None:
        self._model, self._formats, self._batching, self._constants = model, formats, batching, constants

    def start(self, fields: Mapping[str, Checked], rows: Rows) -> list[tuple[int, dict[str, Checked]]]:
        """Launches the runs for one batch. Returns each run's record count and outputs, still on their device."""
        batching, count, runs = self._batching, len(rows.ids), []
        for input_format in self._formats.values():
            if len(fields[input_format.field]) != count:
                raise DataError(
                    f'"{input_format.field}" has {len(fields[input_format.field])} rows for {counted(count, "record")}'
                )
        for first in range(0, count, batching.size):
            stop = min(first + batching.size, count)
            size = batching.size if batching.exact else stop - first
            try:
                feeds = {
                    name: input_format.feed(fields[input_format.field], first, stop, size)
                    for name, input_format in self._formats.items()
                }
                outputs = self._model.run(self._constants | feeds, fetch=batching.outputs)
            except Error as error:
                span = " to ".join(dict.fromkeys(rows.source(int(rows.ids[i])) for i in (first, stop - 1)))
                more = "" if stop - first == 1 else "; --batch-size 1 finds the record"
                error.details = [*error.details, f"while scoring {span}{more}"]
                raise
            for name, has_rows in batching.outputs.items():
                if has_rows and outputs[name].shape[:1] != (size,):
                    raise DataError(f'"{name}" has no row for each record', "--fetch picks other outputs")
            runs.append((stop - first, outputs))
        return runs

    def collect(self, runs: list[tuple[int, dict[str, Value]]]) -> dict[str, Value]:
        """Copies the runs' outputs to the host, and joins them with a row for each record."""
        joined: dict[str, Value] = {}
        for name, has_rows in self._batching.outputs.items():
            parts = [(count, _as_array(move(outputs[name], CPU))) for count, outputs in runs]
            batches = [array[:count] if has_rows else array[np.newaxis] for count, array in parts]
            spec = self._batching.specs[name]
            is_fixed = spec.shape is not None and all(isinstance(size, int) for size in spec.shape[has_rows:])
            if is_fixed or not self._batching.exact:
                joined[name] = batches[0] if len(batches) == 1 else np.concatenate(batches)
            else:
                joined[name] = TensorList.of([sample for batch in batches for sample in batch])
        return joined


def scored(
    pipeline: Pipeline, names: Sequence[str], runner: Runner, copied: Sequence[str]
) -> Iterator[tuple[Rows, dict[str, Value], dict[str, Value]]]:
    """Yields each batch's records, copied fields and outputs. The next batch starts first, to keep a GPU busy."""
    done = None
    with contextlib.suppress(EndOfData):
        while True:
            try:
                values, (rows, *_) = pipeline.step()
                fields = dict(zip(names, values, strict=True))
                runs = runner.start(fields, rows)
            finally:
                if done:
                    yield done
            done = None
            if runs:
                done = rows, {name: _peeked(fields[name]) for name in copied}, runner.collect(runs)


def _as_array(value: Checked) -> Array:
    """Converts an output to an array. A ragged value or a plain string comes only from a run on one record."""
    if isinstance(value, bytes):
        return string_array([value]).reshape(())
    array: Array = value[0] if isinstance(value, Ragged) else value
    return array


def _peeked(value: Checked) -> Checked:
    if isinstance(value, Ragged):
        return value.holding(_peeked(value.data))
    device = device_of(value)
    return device.peek(value) if isinstance(device, Gpu) else value
