"""`blobflow run`."""

import contextlib
import itertools
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, get_args

import click
import numpy as np

from blobflow.importers.parts import all_ops
from blobflow.model import Model
from blobflow.pipeline import Pipeline
from blobflow.proto import NetDef, PlanDef
from blobflow.proto.errors import DataError, EndOfData, NetError, Unsupported, counted, did_you_mean
from blobflow.proto.files import write_whole
from blobflow.proto.io import load_net_or_plan
from blobflow.readers.file_reader import FileReader
from blobflow.runtime.blobs import host_copy, spec_of
from blobflow.runtime.devices import Gpu, get_device
from blobflow.runtime.executors.interpreter import look_up
from blobflow.runtime.operator import Reading
from blobflow.runtime.tuning import Precision
from blobflow.runtime.values import Ragged, Value
from blobflow.runtime.workspace import Workspace
from blobflow.tools import options
from blobflow.tools.profile_report import reported
from blobflow.tools.results import Results
from blobflow.tools.terminal import note, progress, say

_SHOWN_VALUES = 32  # more are shown only when the blob was asked for by name


@click.command()
@options.files_argument
@options.device_option
@click.option(
    "--iterations", "-n", type=click.IntRange(0), help="The most runs. By default, until the data ends; else once."
)
@options.feed_option
@click.option(
    "--fetch",
    multiple=True,
    metavar="NAME",
    help="A blob to show or save. May be repeated. By default, the external outputs.",
)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.npz",
    help="Save the fetched blobs, with the batches joined.",
)
@click.option("--seed", type=click.IntRange(0), default=0, help="For random operators.")
@click.option(
    "--precision",
    type=click.Choice(get_args(Precision)),
    default="float32",
    help="On a GPU, tf32 and fp16 are faster and less exact.",
)
@click.option(
    "--profile", is_flag=True, help="Report the time of each operator, reader stage and wait, and write a trace."
)
@click.option(
    "--trace",
    type=click.Path(dir_okay=False, path_type=Path),
    default="blobflow-trace.json",
    show_default=True,
    help="Where --profile writes its Chrome trace.",
)
@options.root_option
@options.allow_write_option
@options.debug_option
def run(
    files: Sequence[str],
    device: str,
    iterations: int | None,
    feeds: dict[str, str],
    fetch: Sequence[str],
    output: Path | None,
    seed: int,
    precision: Precision,
    profile: bool,
    trace: Path,
    root: Path,
    allow_write: Sequence[Path],
) -> None:
    """Run a net, a plan or a model.

    Of several, all but the last run once, to set the workspace up: blobflow run init.pbtxt train.pbtxt -n 100
    """
    if output and output.suffix.lower() != ".npz":
        raise click.BadParameter("the name must end in .npz", param_hint="--output")
    arrays = {name: options.load_feed(path) for name, path in feeds.items()}
    device = options.choose_device(device)
    model = options.model_in(files, device, precision)
    *setup, main = [model] if model else map(load_net_or_plan, files)
    listed = main.outputs if isinstance(main, Model) else main.external_output if isinstance(main, NetDef) else ()
    names = list(dict.fromkeys(fetch or listed))
    if not model:
        _check_files(files, [*setup, main], arrays, names)
    if output and not names:
        raise click.UsageError("there is nothing to save: name blobs with --fetch, or in the net's external_output")
    with contextlib.ExitStack() as stack:
        workspace = stack.enter_context(
            Workspace(device, root, allow_write=allow_write, seed=seed, precision=precision)
        )
        file = stack.enter_context(write_whole(output)) if output else None  # now, so that a bad path fails early
        results = stack.enter_context(Results(output.parent)) if output else None
        for earlier in [] if model else [*setup, None]:
            for name, array in arrays.items():  # again after each net, which may have put a placeholder there
                workspace.feed(name, array)
            if earlier is not None:
                workspace.run(earlier)
        times = 1 if iterations is None else iterations
        with reported(trace) if profile else contextlib.nullcontext():
            if isinstance(main, Model):
                last = _run_model(main, arrays, names, times)
            elif isinstance(main, PlanDef):
                last = _run_plan(workspace, main, names, times)
            else:
                last = _run_net(workspace, main, names, iterations, results)
        if results and file:
            for name, value in last.items():
                if name not in results:
                    results.add(name, value, "whole")
            for line in results.write(file):
                say(line)
        else:
            for name, value in last.items():
                _show(name, value, bool(fetch))


def _check_files(files: Sequence[str], loaded: Sequence[Any], feeds: Collection[str], fetch: Sequence[str]) -> None:
    nets = [net for item in loaded for net in (item.network if isinstance(item, PlanDef) else [item])]
    if not any(net.op for net in nets):
        raise NetError(f"{files[-1]} has no operators")
    named = {*fetch, *(name for net in nets for op in all_ops(net) for name in (*op.input, *op.output))}
    for name in set(feeds) - named:
        raise NetError(f'--feed names "{name}", which no operator reads', did_you_mean(name, named))


def _run_model(model: Model, arrays: dict[str, Any], names: Sequence[str], iterations: int) -> dict[str, Value]:
    feeds, last = {name: np.array(array) for name, array in arrays.items()}, {}
    start = time.perf_counter()
    with progress(iterations) as update:
        for runs in range(1, iterations + 1):
            last = model.run(feeds, fetch=names)
            update(runs, 0)
    note(f"{counted(iterations, 'run')} in {time.perf_counter() - start:.2f} s")
    return last


def _run_plan(workspace: Workspace, plan: PlanDef, names: Sequence[str], iterations: int) -> dict[str, Value]:
    start = time.perf_counter()
    try:
        workspace.run(plan, iterations)
    except EndOfData as end:
        note(f"the plan stopped at the end of its data: {end.place}: {end.message}")
    note(f'ran plan "{plan.name}" in {time.perf_counter() - start:.2f} s')
    return {name: look_up(workspace.blobs, name) for name in names}


def _run_net(
    workspace: Workspace, net: NetDef, names: Sequence[str], iterations: int | None, results: Results | None
) -> dict[str, Value]:
    """Returns the values of the last run."""
    pipeline = Pipeline(workspace, net, names, to_the_end=iterations is None)
    limit = 1 if iterations is None and not pipeline.ends else iterations
    joined = _ways_to_join(pipeline) if results else {}
    padded = any(reader.options.last_batch == "pad" for reader in pipeline.readers.values())
    values: list[Value] = []
    runs = records = 0
    start = time.perf_counter()
    with progress(_expected_runs(pipeline, limit)) as update, contextlib.suppress(EndOfData):
        for _ in itertools.count() if limit is None else range(limit):
            values, taken = pipeline.step()
            runs, records = runs + 1, records + (taken[0].real if taken else 0)
            if results:
                for i, way in joined.items():
                    results.add(names[i], values[i], way)
                if padded and taken:
                    results.add("_valid", taken[0].valid(), "rows")
            update(runs, records)
    device = get_device(workspace.device or "cpu")
    if isinstance(device, Gpu):
        device.synchronize()
    seconds = time.perf_counter() - start
    read = f", {records:,} records, {records / seconds:,.0f} records/s" if pipeline.takers else ""
    note(f"{counted(runs, 'run')} in {seconds:.2f} s{read}")
    for reader in pipeline.readers.values():
        for record in reader.skipped:
            note(f"skipped {record}: {record.reason}")
    if results and not runs and limit != 0:
        raise DataError("the data ended before the first run did, so there is nothing to save")
    return dict(zip(names, values, strict=False))


def _expected_runs(pipeline: Pipeline, limit: int | None) -> int | None:
    counts = [] if limit is None else [limit]
    for reader in pipeline.readers.values():
        with contextlib.suppress(Unsupported):
            counts += [len(reader)] if isinstance(reader, FileReader) else []
    return min(counts, default=None)


def _ways_to_join(pipeline: Pipeline) -> dict[int, str]:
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
    for i, (value, spec) in enumerate(zip(pipeline.values, pipeline.specs, strict=True)):
        if value in from_data and not graph.is_state(graph.names[value]):
            first: Any = "N" if spec.shape is None else spec.shape[0] if spec.shape else 0
            has_rows = batches != {0} and first != 0 and (first in batches or not isinstance(first, int))
            ways[i] = "rows" if has_rows else "samples"
    return ways


def _show(name: str, value: Value, asked: bool) -> None:
    held = host_copy(value)
    line = f"{name}  {spec_of(held)}"
    shown = held.data if isinstance(held, Ragged) else held
    if isinstance(shown, bytes):
        line += f"  {shown[:200]!r}"
    elif asked or shown.size <= _SHOWN_VALUES:
        text = np.array2string(shown, threshold=200, edgeitems=2, separator=", ")
        line += f"\n{text}" if "\n" in text else f"  {text}"
    say(line)
