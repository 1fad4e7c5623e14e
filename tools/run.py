"""`blobflow run`."""

import contextlib
import os
import tempfile
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, get_args

import click
import numpy as np

from blobflow.importers.parts import all_ops
from blobflow.model import Model
from blobflow.proto import NetDef, PlanDef
from blobflow.proto.errors import DataError, EndOfData, NetError, counted, did_you_mean
from blobflow.proto.files import write_whole
from blobflow.proto.io import load_net_or_plan
from blobflow.runtime.blobs import host_copy, spec_of
from blobflow.runtime.executors.interpreter import look_up
from blobflow.runtime.tuning import Precision
from blobflow.runtime.values import Ragged, Value
from blobflow.tools import options
from blobflow.tools.job import Job
from blobflow.tools.profile_report import reported
from blobflow.tools.results import Results
from blobflow.tools.run_net import run_net
from blobflow.tools.terminal import note, progress, say
from blobflow.workspace import Workspace

_SHOWN_VALUES = 32  # more are shown only when the blob was asked for by name
_EVERY = 1000


@click.command()
@options.files_argument
@options.device_option
@click.option(
    "--iterations",
    "-n",
    type=click.IntRange(0),
    help="The most runs, with those in the checkpoint. By default, until the data ends; else once.",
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
@click.option(
    "--checkpoint",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Save the job in this folder as it goes, and resume from what is there.",
)
@click.option(
    "--every", type=click.IntRange(1), metavar="N", help=f"Runs from one checkpoint to the next.  [default: {_EVERY}]"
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
    checkpoint: Path | None,
    every: int | None,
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
    if every and not checkpoint:
        raise click.UsageError("--every needs --checkpoint")
    arrays = {name: options.load_feed(path) for name, path in feeds.items()}
    device = options.choose_device(device)
    model = options.model_in(files, device, precision)
    setup = [] if model else [load_net_or_plan(file) for file in files]
    main = model or setup.pop()
    listed = main.outputs if isinstance(main, Model) else main.external_output if isinstance(main, NetDef) else ()
    names = list(dict.fromkeys(fetch or listed))
    if not model:
        _check_files(files, [*setup, main], arrays, names)
    if output and not names:
        raise click.UsageError("there is nothing to save: name blobs with --fetch, or in the net's external_output")
    if checkpoint and not isinstance(main, NetDef):
        raise click.UsageError(
            "--checkpoint needs a net as the last file: a model has no state, and a plan no place to go on from"
        )
    with contextlib.ExitStack() as stack:
        job = None
        if checkpoint and isinstance(main, NetDef):
            job = stack.enter_context(Job(checkpoint, every or _EVERY, [*setup, main], arrays, seed))
        workspace = stack.enter_context(
            Workspace(device, root, allow_write=allow_write, seed=seed, precision=precision)
        )
        results = None
        if output:
            _check_writable(output)
            results = stack.enter_context(Results(job.output_folder, lasting=True) if job else Results(output.parent))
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
                last = run_net(workspace, main, names, iterations, results, job)
        if results and output:
            for name, value in last.items():
                if name not in results:
                    results.add(name, value, "whole")
            with write_whole(output) as file:
                lines = results.write(file)
            for line in lines:
                say(line)
        else:
            for name, value in last.items():
                _show(name, value, bool(fetch))


def _check_writable(output: Path) -> None:
    """Before the work, and without a draft that a killed job would leave behind."""
    try:
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(output))).close()
    except OSError as error:
        raise DataError(f"cannot write {output}: {error.strerror}") from None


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
            update(runs, 0, last)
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
