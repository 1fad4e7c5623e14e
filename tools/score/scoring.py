"""Streams a data set through a model. The reader's threads decode ahead while the model runs."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from blobflow.model import Model
from blobflow.pipeline import Pipeline
from blobflow.proto.errors import DataError, EndOfData, Error, NetError, counted, did_you_mean
from blobflow.proto.tensors import string_array
from blobflow.readers.batch import Rows
from blobflow.readers.file_reader import FileReader
from blobflow.readers.stores.base import picked
from blobflow.runtime.blobs import snapshot
from blobflow.runtime.devices import CPU, Gpu, device_of, get_device, move
from blobflow.runtime.values import Array, Ragged, TensorList, Value
from blobflow.runtime.workspace import Workspace
from blobflow.tools.output.pace import Pace
from blobflow.tools.output.results import Results
from blobflow.tools.output.terminal import note, progress
from blobflow.tools.run.loop import list_skipped
from blobflow.tools.score import pixels
from blobflow.tools.score.data import Data
from blobflow.tools.score.feeding import Form, forms_of
from blobflow.tools.score.fitting import Batching, Fitting
from blobflow.tools.score.printing import Printed
from blobflow.tools.score.request import Request
from blobflow.tools.score.rows import Columns, softmax_blobs

_PIXEL_OPTIONS = ("image", "size", "resize", "color")


def score(
    model: Model,
    workspace: Workspace,
    request: Request,
    feeds: Mapping[str, Any],
    fetch: Sequence[str],
    results: Results | None,
    as_json: bool,
) -> None:
    """`feeds` are the same for all records. Without `results`, the rows are printed."""
    device = workspace.device or "cpu"
    data, fitting = Data(workspace, request), Fitting(model, feeds, workspace.folder)
    _fit_inputs(model, data, fitting, request, feeds)
    fed = [form.field for form in fitting.forms.values()]
    label, kept = data.label(request, fed), picked(data.name, data.fields, request.keep) if request.keep else []
    copied, outputs = [*kept, *([label] if label else [])], _outputs(model, fetch)
    batching = fitting.batching(outputs, bool(fetch), request.batch_size, device)
    if batching.exact:
        note(f"the model takes {counted(batching.size, 'record')} at a time")
    if left_out := [name for name in outputs if name not in batching.outputs]:
        note(f"left out {', '.join(left_out)}, with no row for each record; --fetch runs the records one by one")
    names = list(dict.fromkeys([*fed, *copied]))
    pipeline = data.open(names, batching.read)
    (reader,) = pipeline.readers.values()
    if not isinstance(reader, FileReader):
        raise NetError(f"{data.name} reads a queue, which nothing here would fill")
    constants = {name: move(snapshot(value), get_device(device)) for name, value in feeds.items()}
    runner = _Runner(model, fitting.forms, batching, constants)
    sink, columns, records = results or Printed(as_json), None, 0
    try:
        with Pace(True) as pace, progress(len(reader)) as update:
            for runs, (rows, fields, values) in enumerate(_scored(pipeline, names, runner, copied), 1):
                columns = columns or Columns(
                    values, softmax_blobs(model.net), request, reader.store.classes, sink.suffix
                )
                sources = list(map(rows.source, rows.ids.tolist()))
                sink.add_rows(
                    columns.of(sources, fields.get(label or ""), {name: fields[name] for name in kept}, values)
                )
                records += len(sources)
                pace.ran()
                update(runs, records, {})
    except DataError as error:
        if not request.on_error and _names_a_record(error, reader, records, batching.read):
            data.reword(error)
            way_on = "--data takes such a net too" if " var" in error.hint else "--on-error skip leaves it out"
            error.hint = "; ".join(filter(None, [error.hint, way_on]))
        raise
    finally:
        skipped = list_skipped(pipeline)
    if columns is None:
        raise DataError(f"{data.name} has no record to score")
    summary = pace.summary(f"scored {counted(records, 'record')}", records)
    if isinstance(sink, Printed):
        sink.finish()
    for line in [summary + (f"; skipped {skipped:,}" if skipped else ""), *columns.summary()]:
        note(line)


def _names_a_record(error: Error, reader: FileReader, done: int, batch: int) -> bool:
    upcoming = range(done, min(len(reader.store), done + 2 * batch))
    return error.message.startswith(tuple(f"{reader.store.source(i)}: " for i in upcoming))


def _outputs(model: Model, fetch: Sequence[str]) -> list[str]:
    blobs = {name for op in model.net.op for name in op.output} | model.inputs.keys()
    for name in fetch:
        if name not in blobs:
            raise NetError(f'--fetch names "{name}", which the model does not compute', did_you_mean(name, blobs))
    return list(dict.fromkeys(fetch or model.outputs))


def _fit_inputs(model: Model, data: Data, fitting: Fitting, request: Request, feeds: Mapping[str, Any]) -> None:
    """Chooses a form for each input that `feeds` lacks, and says what it is."""
    inputs = {name: spec for name, spec in model.inputs.items() if name not in feeds}
    if not inputs:
        raise NetError("the model has no input left for --data to feed")
    fields = data.match(inputs, request)
    pictures = [name for name in inputs if pixels.needs_preparing(data.fields[fields[name]], inputs[name], request)]
    for option in () if pictures else (option for option in _PIXEL_OPTIONS if getattr(request, option)):
        listed = "; ".join(f"{field}: {data.fields[field]}" for field in fields.values())
        raise NetError(f"--{option} is for image files, or for pixels that are resized, but the model reads {listed}")
    # --mean and --std are for the pictures, else for the bytes, else for the only input.
    of_bytes = [name for name in inputs if data.fields[fields[name]].dtype == np.uint8]
    scaled = [] if pictures else of_bytes or list(inputs)[: len(inputs) == 1]
    if (request.mean or request.std) and not (pictures or scaled):
        raise NetError("--mean and --std could be for any of the model's inputs, since none takes pixels")
    for name, field in fields.items():
        if name in pictures:
            if list(fields.values()).count(field) > 1:
                raise NetError(f'field "{field}" holds pictures, so it can feed only one input')
            how = pixels.prepare(data, field, model, name, fitting, request)
        else:
            forms = forms_of(field, data.fields[field], inputs[name])
            form, how = fitting.choose(name, forms, f"--input {name}=FIELD picks another field"), ""
            if name in scaled:
                fitting.forms[name], how = pixels.scaled(form, data.fields[field], name, request)
        note(f"input {name}, {fitting.forms[name].spec('N')}, from {field}" + (f": {how}" if how else ""))


class _Runner:
    def __init__(self, model: Model, forms: Mapping[str, Form], batching: Batching, constants: dict[str, Any]) -> None:
        self._model, self._forms, self._batching, self._constants = model, forms, batching, constants

    def start(self, fields: Mapping[str, Value], rows: Rows) -> list[tuple[int, dict[str, Value]]]:
        """The outputs of each run, where they were computed, with the number of its records."""
        batching, count, runs = self._batching, len(rows.ids), []
        for form in self._forms.values():
            if len(fields[form.field]) != count:
                raise DataError(f'"{form.field}" has {len(fields[form.field])} rows for {counted(count, "record")}')
        for first in range(0, count, batching.size):
            stop = min(first + batching.size, count)
            size = batching.size if batching.exact else stop - first
            try:
                feeds = {name: form.feed(fields[form.field], first, stop, size) for name, form in self._forms.items()}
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
        """On the host, with a row for each record."""
        joined: dict[str, Value] = {}
        for name, has_rows in self._batching.outputs.items():
            parts = [(count, _as_array(move(outputs[name], CPU))) for count, outputs in runs]
            batches = [array[:count] if has_rows else array[np.newaxis] for count, array in parts]
            spec = self._batching.specs[name]
            steady = spec.shape is not None and all(isinstance(size, int) for size in spec.shape[has_rows:])
            if steady or not self._batching.exact:
                joined[name] = batches[0] if len(batches) == 1 else np.concatenate(batches)
            else:
                joined[name] = TensorList.of([sample for batch in batches for sample in batch])
        return joined


def _scored(
    pipeline: Pipeline, names: Sequence[str], runner: _Runner, copied: Sequence[str]
) -> Iterator[tuple[Rows, dict[str, Value], dict[str, Value]]]:
    """Each batch's records, fields to copy and outputs. The next batch is started first, to keep a GPU busy."""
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


def _as_array(value: Value) -> Array:
    """Ragged values and plain strings come only from a run on one record."""
    if isinstance(value, bytes):
        return string_array([value]).reshape(())
    array: Array = value[0] if isinstance(value, Ragged) else value
    return array


def _peeked(value: Value) -> Value:
    if isinstance(value, Ragged):
        return value.holding(_peeked(value.data))
    device = device_of(value)
    return device.peek(value) if isinstance(device, Gpu) else value
