"""`blobflow run`: parses the options, and runs a net, a plan or a model."""

import contextlib
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_args

import click
import numpy as np

from blobflow.importers.imported_model import all_ops, unknown_types
from blobflow.importers.pruning import pruned, pruned_init
from blobflow.model.model import Model
from blobflow.proto import NetDef, PlanDef
from blobflow.proto.errors import EndOfData, NetError, counted, did_you_mean
from blobflow.proto.io import load_net_or_plan
from blobflow.runtime.execute.interpreter import look_up
from blobflow.runtime.ir.values import Value
from blobflow.runtime.op.tuning import Precision
from blobflow.runtime.system.urls import urls_in
from blobflow.runtime.threads.waiting import DeadlockDetector, run_in
from blobflow.tools.arguments import options
from blobflow.tools.arguments.inputs import check_spared, choose_device, load_feed, load_for, model_in
from blobflow.tools.output.progress import progress
from blobflow.tools.output.results import SUFFIXES, open_results
from blobflow.tools.output.terminal import note
from blobflow.tools.run.job import CheckpointedJob
from blobflow.tools.run.listening import exiting_on_sigterm, listening_options, take_listening_options
from blobflow.tools.run.loop import run_net, save_last, show_last
from blobflow.tools.run.profile_report import reported
from blobflow.tools.run.score.options import TakesLists, parse_scoring_options, scoring_options
from blobflow.workspace.workspace import Workspace

T = TypeVar("T")

_EVERY = 1000


@click.command(cls=TakesLists)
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
    type=options.FILE,
    metavar="FILE",
    help="Save the results as .csv, .jsonl or .npz, with the batches joined.",
)
@scoring_options
@listening_options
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
    help="On a GPU, tf32, fp16 and bf16 are faster and less exact.",
)
@click.option(
    "--profile", is_flag=True, help="Report the time of each operator, reader stage and wait, and write a trace."
)
@click.option(
    "--trace",
    type=options.FILE,
    default="blobflow-trace.json",
    show_default=True,
    help="Where --profile writes its Chrome trace.",
)
@options.net_options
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
    allow_url: Sequence[str],
    as_json: bool,
    **other_options: Any,
) -> None:
    """Run a net, a plan or a model, or score a data set with a model.

    \b
    blobflow run squeezenet/ --data photos/ --image eval --size 224 --top-k 5 -o out.csv
    blobflow run init.pbtxt train.pbtxt -n 100    (all but the last run once, to set up)
    blobflow run net.pbtxt --listen unix:feed.sock    (other processes feed its queues)
    """
    if output and output.suffix.lower() not in SUFFIXES:
        raise click.BadParameter(f"the name must end in one of {', '.join(SUFFIXES)}", param_hint="--output")
    listening = take_listening_options(other_options)
    scoring = parse_scoring_options(other_options)
    if listening and scoring:
        raise click.UsageError("--data and --listen are two sources of records: give one")
    if listening and checkpoint:
        raise click.UsageError("--checkpoint cannot go with --listen: a resumed job could not get the same records")
    if scoring and (checkpoint or iterations is not None):
        raise click.UsageError("--data scores every record once, so it takes neither --iterations nor --checkpoint")
    read = [*files, *feeds.values(), *filter(None, [scoring.data, scoring.classes] if scoring else [])]
    check_spared(output, "--output", read)
    check_spared(trace if profile else None, "--trace", read)
    if every and not checkpoint:
        raise click.UsageError("--every needs --checkpoint")
    arrays = {name: load_feed(path) for name, path in feeds.items()}
    device = choose_device(device)
    model = model_in(files, device, precision, fetch)
    if scoring and not model:
        if len(files) > 1:
            raise click.UsageError("--data needs one model: a folder, or the predict net of a pair")
        model = load_for(fetch, files[0], device, precision)
    setup = [] if model else [load_net_or_plan(file) for file in files]
    setup = _supported_part(setup, fetch)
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
        if listening:
            stack.enter_context(exiting_on_sigterm())
        if checkpoint and isinstance(main, NetDef):
            job = stack.enter_context(CheckpointedJob(checkpoint, every or _EVERY, [*setup, main], arrays, seed))
        urls = [*allow_url, *urls_in(scoring and scoring.data)]
        if listening and model:  # its net runs until the data ends like any other, but confined as a model is
            folder = Path(files[0]) if Path(files[0]).is_dir() else Path(files[0]).parent
            workspace = stack.enter_context(Workspace(device, folder, seed=seed, precision=precision, sealed=True))
            model.feed_into(workspace)
            main, model = model.net, None
        else:
            workspace = stack.enter_context(
                Workspace(device, root, allow_write=allow_write, allow_urls=urls, seed=seed, precision=precision)
            )
        results = stack.enter_context(open_results(output, job.output_folder if job else None)) if output else None
        if listening:
            listening.start(workspace, _nets_in([*setup, main]), files[-1])
        watched = partial(_watched, not listening)
        for earlier in [] if model else [*setup, None]:
            for name, array in arrays.items():  # fed again after each init net, which may have written a placeholder
                workspace.feed(name, array)
            if earlier is None:
                break
            watched(workspace.run, earlier)
        times = 1 if iterations is None else iterations
        with reported(trace, as_json) if profile else contextlib.nullcontext():
            if scoring and model:
                from blobflow.tools.run.score.scoring import score  # imported late, because it is slow to import

                score(model, workspace, scoring, arrays, fetch, results, as_json)
                last: dict[str, Value] = {}
            elif isinstance(main, Model):
                last = watched(_run_model, main, arrays, names, times)
            elif isinstance(main, PlanDef):
                last = watched(_run_plan, workspace, main, names, times)
            else:
                last = watched(run_net, workspace, main, names, iterations, results, job)
        if results:
            save_last(results, last, as_json)
        elif not scoring:
            show_last(last, bool(fetch), as_json)


def _watched(is_alone: bool, job: Callable[..., T], *arguments: Any) -> T:
    """Runs a job with deadlock detection. Without --listen, only the job's own threads can end a wait on a queue."""
    return run_in(DeadlockDetector(is_alone=is_alone), (), partial(job, *arguments))


def _nets_in(loaded: Sequence[Any]) -> list[NetDef]:
    return [net for item in loaded for net in (item.network if isinstance(item, PlanDef) else [item])]


def _supported_part(nets: list[Any], fetch: Sequence[str]) -> list[Any]:
    """Cuts nets that have an unknown operator down to what `fetch` needs."""
    if not (fetch and nets and all(isinstance(net, NetDef) for net in nets) and unknown_types(nets)):
        return nets
    main = pruned(nets[-1], fetch)
    return [*nets[:-2], *(pruned_init(init, main, fetch) for init in nets[-2:-1]), main]


def _check_files(files: Sequence[str], loaded: Sequence[Any], feeds: Collection[str], fetch: Sequence[str]) -> None:
    nets = _nets_in(loaded)
    if not any(net.op for net in nets):
        raise NetError(f"{files[-1]} has no operators")
    named = {*fetch, *(name for net in nets for op in all_ops(net) for name in (*op.input, *op.output))}
    for name in set(feeds) - named:
        raise NetError(f'--feed names "{name}", which no operator reads', did_you_mean(name, named))


def _run_model(model: Model, arrays: dict[str, Any], names: Sequence[str], iterations: int) -> dict[str, Value]:
    if not arrays and model.inputs:
        name = next(iter(model.inputs))
        raise NetError(f'no feed is given for the input "{name}"', f"give --data PATH, or --feed {name}=FILE.npy")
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
