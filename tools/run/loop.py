"""The loop of `blobflow run`: runs one net repeatedly, writes checkpoints, and prints or saves its results."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from blobflow.proto import NetDef
from blobflow.proto.errors import DataError, EndOfData, Unsupported, counted
from blobflow.proto.tensors import dtype_name, string_array
from blobflow.readers.batch import Rows
from blobflow.readers.file_reader import FileReader
from blobflow.readers.remote.reader import RemoteReader
from blobflow.runtime.devices import CPU, Gpu, get_device, move
from blobflow.runtime.execute.interpreter import look_up
from blobflow.runtime.ir.values import Checked, LoDTensor, Ragged, TensorList, Value
from blobflow.runtime.memory.blobs import host_copy, spec_of
from blobflow.runtime.transforms.reading import Reading
from blobflow.streaming.nets.prepare import valid_in_all
from blobflow.tools.arguments.inputs import check_spared
from blobflow.tools.output.lines import plain
from blobflow.tools.output.progress import progress
from blobflow.tools.output.results import Lines, Results
from blobflow.tools.output.tables import show_json
from blobflow.tools.output.terminal import note, say
from blobflow.tools.output.throughput import RunTimer, list_skipped
from blobflow.tools.run.job import CheckpointedJob
from blobflow.workspace.pipeline import Pipeline
from blobflow.workspace.workspace import Workspace

_LEFT_ALONE = (signal.SIG_IGN, None)  # a signal that is ignored, or handled outside Python, keeps its handler
_SAME_ROWS = "pick blobs that belong together with --fetch, or write an .npz"
_SHOWN_VALUES = 32  # a larger blob's values are printed only if `--fetch` names it


def run_net(
    workspace: Workspace,
    net: NetDef,
    names: Sequence[str],
    iterations: int | None,
    results: Results | None,
    job: CheckpointedJob | None,
) -> dict[str, Value]:
    """Returns the values of the last run. `iterations` includes the runs that the job has already made."""
    pipeline = Pipeline(workspace, net, names, to_the_end=iterations is None)
    if results:  # the files behind a net or a glob are known only once the databases are open
        check_spared(results.output, "--output", pipeline.paths_read())
    limit = 1 if iterations is None and not pipeline.ends else iterations
    expected = _expected_runs(pipeline, limit)
    joined = _ways_to_join(pipeline) if results else {}
    if isinstance(results, Lines) and joined:
        _check_rows(names, joined, results.suffix)
    padded = bool(joined) and any(reader.options.last_batch == "pad" for reader in pipeline.readers.values())
    last: dict[str, Value] = {}
    runs = records = 0
    if job:
        job.resume(workspace, results, joined)
        runs = job.runs
        if runs and (job.data_has_ended or (limit is not None and runs >= limit)):
            note(f"the job in {job.file} has finished, after {counted(runs, 'run')}")
            return {name: look_up(workspace.blobs, name) for name in names}
        if runs:
            note(f"resuming from {job.file}, after {counted(runs, 'run')}")
    earlier, ended = runs, False
    with (
        RunTimer(bool(pipeline.takers)) as timer,
        _signals_held(job is not None) as signals,
        progress(expected, earlier) as update,
    ):
        while not signals and (limit is None or runs < limit):
            try:
                values, taken = pipeline.step()
            except EndOfData:
                ended = True
                break
            last = dict(zip(names, values, strict=True))
            runs, records = runs + 1, records + (taken[0].real if taken else 0)
            if results and joined:
                _add(results, last, joined, taken if padded else ())
            if job and runs % job.every == 0:
                job.save(workspace, runs, last)
            timer.ran()
            update(runs, records, last)
        if job:
            job.save(workspace, runs, last, ended)
            if signals:
                note(f"saved {counted(runs, 'run')} in {job.file}: the same command goes on from there")
    device = get_device(workspace.device or "cpu")
    if isinstance(device, Gpu):
        device.synchronize()
    note(timer.summary(counted(runs - earlier, "run"), records if pipeline.takers else None))
    list_skipped(pipeline)
    if results and not runs and limit != 0:
        raise DataError("the data ended before the first run did, so there is nothing to save")
    return {name: look_up(workspace.blobs, name) for name in names} if earlier and not last else last


def _add(results: Results, values: Mapping[str, Value], joined: Mapping[str, str], padded: Sequence[Rows]) -> None:
    valid = valid_in_all(padded) if padded and "rows" in joined.values() else None
    if isinstance(results, Lines):
        results.add_rows(as_rows(values, "samples" in joined.values(), None if valid is None else int(valid.sum())))
        return
    for name, way in joined.items():
        results.add(name, values[name], way)
    if padded and "_valid" not in joined:
        results.add("_valid", padded[0].valid() if valid is None else valid, "rows")


def as_rows(values: Mapping[str, Value], one_row: bool, real: int | None = None) -> dict[str, Value]:
    """Converts blobs to host columns: one row each if `one_row`, else a row for each record, up to `real` rows."""
    columns = {}
    for name, value in values.items():
        value = string_array([value]).reshape(()) if isinstance(value, bytes) else move(value, CPU)
        columns[name] = value if isinstance(value, Ragged) or (value.ndim and not one_row) else value[np.newaxis]
    if len(set(map(len, columns.values()))) > 1:
        counts = ", ".join(f'"{name}" has {counted(len(value), "row")}' for name, value in columns.items())
        raise DataError(f"the blobs do not make one table: {counts}", _SAME_ROWS)
    return columns if real is None else {name: _first(value, real) for name, value in columns.items()}


def _first(value: Checked, count: int) -> Checked:
    return value.part(0, min(count, len(value))) if isinstance(value, LoDTensor | TensorList) else value[:count]


def _check_rows(names: Sequence[str], joined: Mapping[str, str], suffix: str) -> None:
    kinds = {"rows": "a row for each record", "samples": "one value for each run", None: "only a last value"}
    first = {kinds[joined.get(name)]: name for name in reversed(names)}
    if len(first) > 1:
        listed = ", and ".join(f'"{name}" has {kind}' for kind, name in first.items())
        raise DataError(f"a {suffix} file holds one table, but {listed}", _SAME_ROWS)


@contextlib.contextmanager
def _signals_held(hold: bool) -> Iterator[list[int]]:
    """Defers Ctrl-C and SIGTERM to the end of the block, since a run that is cut short cannot be checkpointed.

    It yields the list of the signals received. A second signal takes effect at once.
    """
    held: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if hold and threading.current_thread() is threading.main_thread() else ()
    usual = {number: handler for number in numbers if (handler := signal.getsignal(number)) not in _LEFT_ALONE}

    def release() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def defer(number: int, frame: object) -> None:
        held.append(number)
        release()
        with contextlib.suppress(OSError):  # not through sys.stderr, which the interrupted code may be using
            os.write(2, b"stopping after this run, with a checkpoint; interrupt again to stop at once\n")

    try:
        for number in usual:
            signal.signal(number, defer)
        yield held
    finally:
        release()
    for signalled in held:
        signal.raise_signal(signalled)


def _expected_runs(pipeline: Pipeline, limit: int | None) -> int | None:
    counts = [] if limit is None else [limit]
    # A progress bar is not worth downloading shards to count them.
    for reader in (each for each in pipeline.readers.values() if not isinstance(each, RemoteReader)):
        with contextlib.suppress(Unsupported):
            counts += [len(reader)] if isinstance(reader, FileReader) else []
    return min(counts, default=None)


def _ways_to_join(pipeline: Pipeline) -> dict[str, str]:
    """Returns "rows" (concatenate) or "samples" (stack) for each output that depends on the data.

    The other outputs, such as weights, are left out, and only their last value is saved.
    """
    graph, specs = pipeline.graph, pipeline.executor.analysis.specs
    from_data: set[int] = set()
    for node in graph.nodes:
        if node in pipeline.takers or not from_data.isdisjoint(node.inputs):
            from_data.update(node.outputs)
    batches = {
        node.op.batch(spec)
        for node in pipeline.takers
        if isinstance(node.op, Reading) and (spec := specs[node.inputs[0]])
    }
    ways = {}
    for value, spec in zip(pipeline.values, pipeline.specs, strict=True):
        if value in from_data and not graph.is_state(graph.names[value]):
            first: Any = "N" if spec.shape is None else spec.shape[0] if spec.shape else 0
            has_rows = batches != {0} and first != 0 and (first in batches or not isinstance(first, int))
            ways[graph.names[value]] = "rows" if has_rows else "samples"
    return ways


def save_last(results: Results, last: Mapping[str, Value], as_json: bool) -> None:
    """Saves the output file. A blob whose batches were not joined is saved with its value in `last`, the last run."""
    if not isinstance(results, Lines):
        for name, value in last.items():
            if name not in results:
                results.add(name, value, "whole")
    elif last and not results.begun:
        results.add_rows(as_rows(last, False))
    saved = results.save()
    if as_json:
        show_json(saved)
        return
    for part in saved:
        held = counted(part["rows"], "row") if "rows" in part else f"{part['dtype']} {part['shape']}"
        say(f"{part['name']}  {held}")


def show_last(values: Mapping[str, Value], asked: bool, as_json: bool) -> None:
    rows = []
    for name, value in values.items():
        held = host_copy(value)
        spec, shown = spec_of(held), held.data if isinstance(held, Ragged) else held
        wanted = isinstance(shown, bytes) or asked or shown.size <= _SHOWN_VALUES
        if as_json:
            dtype = "bytes" if spec.dtype is None else dtype_name(spec.dtype)
            rows.append({"name": name, "dtype": dtype, "shape": spec.shape, "value": plain(held) if wanted else None})
        elif isinstance(shown, bytes):
            say(f"{name}  {spec}  {shown[:200]!r}")
        elif wanted:
            text = np.array2string(shown, threshold=200, edgeitems=2, separator=", ")
            say(f"{name}  {spec}" + (f"\n{text}" if "\n" in text else f"  {text}"))
        else:
            say(f"{name}  {spec}")
    if as_json:
        show_json(rows)
