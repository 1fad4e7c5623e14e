"""`./run gpu`: the GPU tests and benchmarks of a checkout, within a deadline."""

import json
import os
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from blobflow.tools.bench.gpu.machine import describe_machine
from blobflow.tools.bench.gpu.steps import LOG_FILE, BenchmarkStep, Outcome, run_steps
from blobflow.tools.bench.summary import figure_line, figure_table
from blobflow.tools.output.tables import aligned
from blobflow.tools.output.terminal import say

# Each step's time limit in seconds, most informative step first. All but "tests" are names of `blobflow bench`.
# The limits allow for a slow step, so they add up to more than the deadline.
LIMITS = {
    "tests": 180,
    "s7": 80,
    "s9": 60,
    "s2": 50,
    "s3": 60,
    "n6": 120,
    "n5": 60,
    "n7": 50,
    "decoders": 60,
    "transfers": 70,
    "n11": 200,
    "resnet": 150,
}
_ONLY_BY_NAME = ("resnet",)
_DEADLINE = 525  # leaves time to stop a step and delete the data within nine minutes
_REHEARSAL_TESTS = ("tests/operators/nn/test_softmax.py",)
_SUMMARY_FILE, _MACHINE_FILE = "summary.txt", "machine.json"
_POSITIVE = click.FloatRange(0, min_open=True)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.argument("names", nargs=-1, type=click.Choice(list(LIMITS), case_sensitive=False), metavar="[STEP]...")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for the results, which are added to any there.  [default: build/gpu/DATE-TIME]",
)
@click.option("--deadline", type=_POSITIVE, default=_DEADLINE, show_default=True, help="Seconds for the whole run.")
@click.option("--limit", type=_POSITIVE, help="Seconds for each step, in the place of its own limit.")
@click.option("--seconds", type=click.FloatRange(0), default=1.5, show_default=True, help="For each measurement.")
@click.option("--tests", "test_paths", multiple=True, metavar="PATH", help="Only the GPU tests of this file or folder.")
@click.option("--folder", type=click.Path(exists=True, file_okay=False), help="Where 6 GB of data go during the run.")
@click.option("--rehearse", is_flag=True, help="Use a simulated GPU and tiny sizes. The figures are meaningless.")
def gpu(
    names: Sequence[str],
    out: Path | None,
    deadline: float,
    limit: float | None,
    seconds: float,
    test_paths: Sequence[str],
    folder: str | None,
    rehearse: bool,
) -> None:
    """Run the GPU tests, then the GPU benchmarks beside their peers. Exits with 1 if a step fails."""
    end = time.monotonic() + deadline
    out = out or Path("build", "gpu", time.strftime("%Y%m%d-%H%M%S"))
    out.mkdir(parents=True, exist_ok=True)
    machine = describe_machine()
    (out / _MACHINE_FILE).write_text(json.dumps(machine, indent=2) + "\n")
    summary_path = out / _SUMMARY_FILE
    earlier_runs = summary_path.read_text() + "\n" if summary_path.exists() else ""
    say(f"results go to {out}")
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory(prefix="blobflow-bench-", dir=folder, ignore_cleanup_errors=True) as data:
        tests = test_paths or (_REHEARSAL_TESTS if rehearse else ())
        settings = [os.path.abspath(data), str(0 if rehearse else seconds), *["--rehearse"] * rehearse]
        chosen = dict.fromkeys(names) or [name for name in LIMITS if rehearse or name not in _ONLY_BY_NAME]
        limit = limit or (deadline if rehearse else None)  # the steps' own limits assume a GPU and many cores
        steps = [BenchmarkStep(name, _step_command(name, tests, settings), limit or LIMITS[name]) for name in chosen]
        for outcome in run_steps(steps, out, end, lambda figure: say(figure_line(figure))):
            outcomes.append(outcome)
            summary = _summary(machine, outcomes, rehearse)
            summary_path.write_text(f"{earlier_runs}{summary}\n")
            say(f"step {outcome.name}, {outcome.seconds:.0f} s: {outcome.failure or 'ok'}")
        say(f"\n{summary}")
    if failed := [outcome.name for outcome in outcomes if outcome.failure]:
        raise click.ClickException(f"failed: {', '.join(failed)}. Their output is in {out / LOG_FILE}")


gpu.help = f"{gpu.help}\n\nThe steps are {', '.join(LIMITS)}. {', '.join(_ONLY_BY_NAME)} runs only if it is named."


def _step_command(name: str, tests: Sequence[str], settings: Sequence[str]) -> list[str]:
    module, *arguments = ("tests", *tests) if name == "tests" else ("step", name, *settings)
    return [sys.executable, "-m", f"blobflow.tools.bench.gpu.{module}", *arguments]


def _summary(machine: Mapping[str, str], outcomes: Sequence[Outcome], rehearsal: bool) -> str:
    steps = [(o.name, f"{o.seconds:.0f} s", f"FAILED: {o.failure}" if o.failure else "ok") for o in outcomes]
    parts = [
        aligned(list(machine.items())),
        figure_table(*(outcome.figures for outcome in outcomes)),
        aligned([*steps, ("in all", f"{sum(outcome.seconds for outcome in outcomes):.0f} s", "")], right=[1]),
    ]
    if rehearsal:
        parts.append(["This was a rehearsal. Its figures are meaningless."])
    return "\n\n".join("\n".join(lines) for lines in parts)


def main() -> None:
    # Steps have their own sessions, so only this process can stop them when the job or its terminal is ended.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a step that hangs is aborted, and its core would take gigabytes
    gpu.main(prog_name="./run gpu")


if __name__ == "__main__":
    main()
