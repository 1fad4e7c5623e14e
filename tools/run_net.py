"""The loop of `blobflow run`: one net, again and again."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from blobflow.pipeline import Pipeline
from blobflow.proto import NetDef
from blobflow.proto.errors import DataError, EndOfData, Unsupported, counted
from blobflow.readers.file_reader import FileReader
from blobflow.runtime.devices import Gpu, get_device
from blobflow.runtime.executors.interpreter import look_up
from blobflow.runtime.operator import Reading
from blobflow.runtime.values import Value
from blobflow.tools.job import Job
from blobflow.tools.results import Results
from blobflow.tools.terminal import note, progress
from blobflow.workspace import Workspace

_LEFT_ALONE = (signal.SIG_IGN, None)  # ignored, or handled outside Python


def run_net(
    workspace: Workspace,
    net: NetDef,
    names: Sequence[str],
    iterations: int | None,
    results: Results | None,
    job: Job | None,
) -> dict[str, Value]:
    """Returns the values of the last run. `iterations` includes the runs that the job has already made."""
    pipeline = Pipeline(workspace, net, names, to_the_end=iterations is None)
    limit = 1 if iterations is None and not pipeline.ends else iterations
    expected = _expected_runs(pipeline, limit)
    joined = _ways_to_join(pipeline) if results else {}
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
    earlier, ended, start = runs, False, time.perf_counter()
    with _signals_held(job is not None) as signals, progress(expected, earlier) as update:
        while not signals and (limit is None or runs < limit):
            try:
                values, taken = pipeline.step()
            except EndOfData:
                ended = True
                break
            last = dict(zip(names, values, strict=True))
            runs, records = runs + 1, records + (taken[0].real if taken else 0)
            if results:
                for name, way in joined.items():
                    results.add(name, last[name], way)
                if padded and taken:
                    results.add("_valid", taken[0].valid(), "rows")
            if job and runs % job.every == 0:
                job.save(workspace, runs, last)
            update(runs, records, last)
        if job:
            job.save(workspace, runs, last, ended)
            if signals:
                note(f"saved {counted(runs, 'run')} in {job.file}: the same command goes on from there")
    device = get_device(workspace.device or "cpu")
    if isinstance(device, Gpu):
        device.synchronize()
    seconds = time.perf_counter() - start
    read = f", {records:,} records, {records / seconds:,.0f} records/s" if pipeline.takers else ""
    note(f"{counted(runs - earlier, 'run')} in {seconds:.2f} s{read}")
    for reader in pipeline.readers.values():
        for record in reader.skipped:
            note(f"skipped {record}: {record.reason}")
    if results and not runs and limit != 0:
        raise DataError("the data ended before the first run did, so there is nothing to save")
    return {name: look_up(workspace.blobs, name) for name in names} if earlier and not last else last


@contextlib.contextmanager
def _signals_held(hold: bool) -> Iterator[list[int]]:
    """Lists Ctrl-C or SIGTERM, and lets it take effect only at the end: a run that is cut short cannot be saved.

    A second signal takes effect at once.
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
    for reader in pipeline.readers.values():
        with contextlib.suppress(Unsupported):
            counts += [len(reader)] if isinstance(reader, FileReader) else []
    return min(counts, default=None)


def _ways_to_join(pipeline: Pipeline) -> dict[str, str]:
    """How each output that follows from the data is saved. For the rest, such as weights, the last value counts."""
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
