"""The runner behind `./run gpu`. CI rehearses the steps themselves, with `./run gpu --rehearse`."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import simplejpeg
from click.testing import CliRunner

from blobflow.tools.bench.gpu import command as gpu_command
from blobflow.tools.bench.gpu.steps import BenchmarkStep, run_steps
from blobflow.tools.bench.harness import Figure, Skip, WrongResult, against, at_least, attempt, best_of
from blobflow.tools.bench.photos import Photos, check_tint
from blobflow.tools.bench.summary import figure_table

ROOT = Path(__file__).parents[2]
LONG = 200  # seconds, which no step here should need
RECORD = """echo '{"target": "T", "what": "%s", "value": 1.5}' >> "$BLOBFLOW_BENCH_FIGURES"\n"""


def shell(name, script, limit=LONG):
    return BenchmarkStep(name, ["sh", "-c", script], limit)


def outcomes_of(folder, *steps, seconds=LONG, show=lambda figure: None):
    return list(run_steps(steps, folder, time.monotonic() + seconds, show))


def saved(folder):
    return [json.loads(line)["what"] for line in (folder / "figures.jsonl").read_text().splitlines()]


def test_a_step_that_hangs_is_stopped_with_its_children(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    held = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    hangs = shell("hangs", RECORD % "before" + f"trap '' ABRT; sleep {LONG} > {pipe} & wait", limit=1)
    first, second = outcomes_of(tmp_path, hangs, shell("next", RECORD % "after"))
    assert (first.failure, second.failure) == ("stopped at its limit of 1 s", "")
    assert saved(tmp_path) == ["before", "after"]
    os.set_blocking(held, True)
    assert os.read(held, 1) == b""  # it returns once the child that holds the other end is gone
    os.close(held)


def test_a_crash_keeps_the_figures_and_the_log(tmp_path):
    crashes = shell("crashes", RECORD % "before" + "echo last words; kill -KILL $$")
    first, second, third = outcomes_of(tmp_path, crashes, shell("exits", "exit 3"), shell("next", RECORD % "after"))
    assert first.failure.startswith("crashed") and first.figures == [Figure("T", "before", 1.5)]
    assert (second.failure, third.failure) == ("exited with status 3", "")
    assert saved(tmp_path) == ["before", "after"] and [figure.what for figure in third.figures] == ["after"]
    assert "==== crashes\nlast words\n" in (tmp_path / "log.txt").read_text()


def test_the_deadline_stops_one_step_and_leaves_out_the_rest(tmp_path):
    first, second = outcomes_of(tmp_path, shell("slow", f"sleep {LONG}"), shell("late", RECORD % "late"), seconds=0.5)
    assert (first.failure, second.failure) == ("stopped at the deadline", "not run: the deadline had passed")
    assert saved(tmp_path) == []


def test_a_figure_is_shown_while_its_step_runs_and_ctrl_c_ends_the_run(tmp_path):
    steps = shell("slow", RECORD % "early" + f"sleep {LONG}"), shell("late", RECORD % "late")
    first, second = outcomes_of(tmp_path, *steps, show=lambda figure: signal.default_int_handler(signal.SIGINT, None))
    assert (first.failure, second.failure) == ("interrupted", "not run: interrupted")
    assert saved(tmp_path) == ["early"]


def test_named_steps_run_alone_and_a_second_run_adds_to_the_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_command, "describe_machine", lambda: {"GPU": "none"})
    monkeypatch.setattr(
        gpu_command, "_step_command", lambda name, *_: ["sh", "-c", RECORD % name + f"test {name} != s3"]
    )
    passed = CliRunner().invoke(gpu_command.gpu, ["n7", "S2", "--out", str(tmp_path)])
    failed = CliRunner().invoke(gpu_command.gpu, ["s3", "n5", "--out", str(tmp_path)])
    assert (passed.exit_code, failed.exit_code) == (0, 1) and "failed: s3." in failed.output
    assert saved(tmp_path) == ["n7", "s2", "s3", "n5"]
    summary = (tmp_path / "summary.txt").read_text()
    assert all(f"T  {name} " in summary for name in saved(tmp_path)) and "FAILED: exited with status 1" in summary


def test_without_a_gpu_the_steps_fail_and_say_why(tmp_path):
    environment = os.environ | {"PYTHON": sys.executable, "VENV": str(tmp_path / "venv"), "CUDA_VISIBLE_DEVICES": ""}
    command = [ROOT / "run", "gpu", "tests", "s2", "--out", tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "failed: tests, s2." in done.stderr
    assert (tmp_path / "summary.txt").read_text().count("FAILED: cannot use") == 2
    assert json.loads((tmp_path / "machine.json").read_text())["simplejpeg"] == simplejpeg.__version__
    assert not (tmp_path / "venv").exists()


@pytest.mark.parametrize(
    "error, goal, failed",
    [(Skip("absent"), "skipped: absent", False), (WrongResult("off"), "FAILED: WrongResult: off", True)],
)
def test_a_contender_that_raises_gives_a_figure_with_no_value(error, goal, failed):
    def measure():
        raise error

    for figure in attempt("T", "peer", "ms", measure), best_of("T", "peer", "ms", [("a", lambda: 1), ("b", measure)]):
        assert (figure.value, figure.goal, figure.failed) == (None, goal, failed)


def test_the_table_puts_each_figure_beside_its_best_peer():
    rate, loader = at_least(Figure("S", "stream", 900, "records/s"), 1000), Figure("S", "loader", 300, "records/s")
    net, slow, fast = Figure("N", "net", 1, "ms"), Figure("N", "slow", 4, "ms"), Figure("N", "fast", 2, "ms")
    absent = Figure("N", "absent", None, goal="skipped: not installed")
    figures = [Figure("tests", "passed", 1), Figure("tests", "passed", 2), rate, loader, against(rate, [loader], None)]
    figures += [net, slow, fast, absent, against(net, [slow, fast, absent], 2), against(net, [absent], 2)]
    assert [" ".join(line.split()) for line in figure_table(figures)[1:]] == [
        "tests passed 2",
        "S stream 900 records/s loader 300 records/s 3x at least 1,000: MISSED",
        "N slow 4 ms",
        "N absent skipped: not installed",
        "N net 1 ms fast 2 ms 2x at least 2x: met",
    ]


def test_no_two_photos_are_alike(tmp_path, monkeypatch):
    files = [(Path(path).read_bytes(), label) for path, label in Photos.in_folder(tmp_path, 18).files()]
    for data, label in files:
        check_tint(simplejpeg.decode_jpeg(data), label)
    heights, widths = zip(*(simplejpeg.decode_jpeg_header(data)[:2] for data, _ in files), strict=True)
    assert min(len(set(heights)), len(set(widths))) > 12

    monkeypatch.setattr("blobflow.tools.bench.photos._jpeg", lambda scenes, i: files[0][0])
    padded = [Path(path).read_bytes() for path, _ in Photos.in_folder(tmp_path, 9).files()]
    assert len(set(map(len, padded))) == 9
    assert (simplejpeg.decode_jpeg(padded[-1]) == simplejpeg.decode_jpeg(files[0][0])).all()
