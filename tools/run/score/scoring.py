"""Streams a data set through a model. The reader's threads decode ahead while the model runs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from blobflow.model.model import Model
from blobflow.proto.errors import DataError, Error, NetError, Unsupported, counted, did_you_mean
from blobflow.readers.file_reader import FileReader
from blobflow.readers.stores.store import picked
from blobflow.runtime.devices import get_device, move
from blobflow.runtime.memory.blobs import snapshot
from blobflow.runtime.workspace import Workspace
from blobflow.tools.arguments.inputs import check_spared
from blobflow.tools.output.progress import progress
from blobflow.tools.output.results import Results
from blobflow.tools.output.terminal import note
from blobflow.tools.output.throughput import RunTimer, list_skipped
from blobflow.tools.run.score import pixels
from blobflow.tools.run.score.data import Data
from blobflow.tools.run.score.fitting import Fitting, formats_of
from blobflow.tools.run.score.options import ScoringOptions
from blobflow.tools.run.score.printing import PrintedResults
from blobflow.tools.run.score.rows import Columns, softmax_blobs
from blobflow.tools.run.score.running import Runner, scored

_PIXEL_OPTIONS = ("image", "size", "resize", "color")


def score(
    model: Model,
    workspace: Workspace,
    options: ScoringOptions,
    feeds: Mapping[str, Any],
    fetch: Sequence[str],
    results: Results | None,
    as_json: bool,
) -> None:
    """Scores the data set. `feeds` are constant inputs. Without `results`, the rows are printed."""
    device = workspace.device or "cpu"
    data, fitting = Data(workspace, options), Fitting(model, feeds, workspace.sandbox)
    _fit_inputs(model, data, fitting, options, feeds)
    fed = [input_format.field for input_format in fitting.formats.values()]
    label, kept = data.label(options, fed), picked(data.name, data.fields, options.keep) if options.keep else []
    copied, outputs = [*kept, *([label] if label else [])], _outputs(model, fetch)
    batching = fitting.batching(outputs, bool(fetch), options.batch_size, device)
    if batching.exact:
        note(f"the model takes {counted(batching.size, 'record')} at a time")
    if left_out := [name for name in outputs if name not in batching.outputs]:
        note(f"left out {', '.join(left_out)}, with no row for each record; --fetch runs the records one by one")
    names = list(dict.fromkeys([*fed, *copied]))
    pipeline = data.open(names, batching.read)
    if results:  # the files behind a net or a glob are known only once the databases are open
        check_spared(results.output, "--output", pipeline.paths_read())
    (reader,) = pipeline.readers.values()
    if not isinstance(reader, FileReader):
        raise NetError(f"{data.name} reads a queue, which nothing here would fill")
    constants = {name: move(snapshot(value), get_device(device)) for name, value in feeds.items()}
    runner = Runner(model, fitting.formats, batching, constants)
    # A data set's classes name its own labels, and not those of another field that --label picks.
    own_label = data.label(dataclasses.replace(options, label=None), fed) in (label, None)
    classes = reader.store.classes or reader.format.classes if own_label else ()
    sink, columns, records = results or PrintedResults(as_json), None, 0
    try:
        with RunTimer(True) as timer, progress(_length(reader)) as update:
            for runs, (rows, fields, values) in enumerate(scored(pipeline, names, runner, copied), 1):
                columns = columns or Columns(values, softmax_blobs(model.net), options, classes, sink.suffix)
                sources = list(map(rows.source, rows.ids.tolist()))
                sink.add_rows(
                    columns.of(sources, fields.get(label or ""), {name: fields[name] for name in kept}, values)
                )
                records += len(sources)
                timer.ran()
                update(runs, records, {})
    except DataError as error:
        if not options.on_error and _names_a_record(error, reader, records, batching.read):
            data.reword(error)
            way_on = "--data takes such a net too" if " var" in error.hint else "--on-error skip leaves it out"
            error.hint = "; ".join(filter(None, [error.hint, way_on]))
        raise
    finally:
        skipped = list_skipped(pipeline)
    if columns is None:
        raise DataError(f"{data.name} has no record to score")
    summary = timer.summary(f"scored {counted(records, 'record')}", records)
    if isinstance(sink, PrintedResults):
        sink.finish()
    for line in [summary + (f"; skipped {skipped:,}" if skipped else ""), *columns.summary()]:
        note(line)


def _length(reader: FileReader) -> int | None:
    try:
        return len(reader)
    except Unsupported:  # as for shards at a URL that have not been fetched yet
        return None


def _names_a_record(error: Error, reader: FileReader, done: int, batch: int) -> bool:
    if reader.store.is_remote:  # its records are not numbered consecutively
        return False
    upcoming = range(done, min(len(reader.store), done + 2 * batch))
    return error.message.startswith(tuple(f"{reader.store.source(i)}: " for i in upcoming))


def _outputs(model: Model, fetch: Sequence[str]) -> list[str]:
    blobs = {name for op in model.net.op for name in op.output} | model.inputs.keys()
    for name in fetch:
        if name not in blobs:
            raise NetError(f'--fetch names "{name}", which the model does not compute', did_you_mean(name, blobs))
    return list(dict.fromkeys(fetch or model.outputs))


def _fit_inputs(model: Model, data: Data, fitting: Fitting, options: ScoringOptions, feeds: Mapping[str, Any]) -> None:
    """Chooses a field and a format for each input that `feeds` lacks, and prints the choice."""
    inputs = {name: spec for name, spec in model.inputs.items() if name not in feeds}
    if not inputs:
        raise NetError("the model has no input left for --data to feed")
    fields = data.match(inputs, options)
    pictures = [name for name in inputs if pixels.needs_preparing(data.fields[fields[name]], inputs[name], options)]
    for option in () if pictures else (option for option in _PIXEL_OPTIONS if getattr(options, option)):
        listed = "; ".join(f"{field}: {data.fields[field]}" for field in fields.values())
        raise NetError(f"--{option} is for image files, or for pixels that are resized, but the model reads {listed}")
    # --mean and --std are for the pictures, else for the bytes, else for the only input.
    of_bytes = [name for name in inputs if data.fields[fields[name]].dtype == np.uint8]
    scaled = [] if pictures else of_bytes or list(inputs)[: len(inputs) == 1]
    if (options.mean or options.std) and not (pictures or scaled):
        raise NetError("--mean and --std could be for any of the model's inputs, since none takes pixels")
    for name, field in fields.items():
        if name in pictures:
            if list(fields.values()).count(field) > 1:
                raise NetError(f'field "{field}" holds pictures, so it can feed only one input')
            how = pixels.prepare(data, field, model, name, fitting, options)
        else:
            formats = formats_of(field, data.fields[field], inputs[name])
            input_format, how = fitting.choose(name, formats, f"--input {name}=FIELD picks another field"), ""
            if name in scaled:
                fitting.formats[name], how = pixels.scaled(input_format, data.fields[field], name, options)
        note(f"input {name}, {fitting.formats[name].spec('N')}, from {field}" + (f": {how}" if how else ""))
