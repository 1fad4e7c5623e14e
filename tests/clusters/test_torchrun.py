"""examples/data_parallel.py as a real job of two processes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

from support.data_sets import example, saved

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "data_parallel.py"
# In batches of 32, one rank's 320 training records make 10 and the other's 321 make 11.
TRAIN, VALIDATION = range(641), range(1000, 1129)
# The last validation record is alone in its batch, and is what the padding would repeat.
BAD_TRAIN, BAD_VALIDATION = 200, 1128
DIGITS = load_digits()

KILLED_IN_STEP_19 = f"""
import itertools, os, runpy, signal, torch
from torch.optim.optimizer import register_optimizer_step_post_hook

steps = itertools.count(1)

def die(*_):
    if next(steps) == 19 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)

register_optimizer_step_post_hook(die)
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""


def write(path, numbers, bad):
    records = {i: example(image=DIGITS.data[i].tolist(), label=int(DIGITS.target[i])) for i in numbers}
    records[bad] = records[bad][:30] + b"damage" + records[bad][36:]
    return saved(path, b"".join(records.values()))


def torchrun(folder, script, checkpoint):
    """The ranks of its first run find no index."""
    command = [sys.executable, "-m", "support.loopback_torchrun", script, "train.tfrecord", "val.tfrecord", checkpoint]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as job:
        try:
            output = job.communicate()[0]
        finally:
            job.terminate()  # torchrun passes that on to its ranks
    return job.returncode, output


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    write(folder / "train.tfrecord", TRAIN, BAD_TRAIN)
    write(folder / "val.tfrecord", VALIDATION, BAD_VALIDATION)
    return folder


@pytest.fixture(scope="module")
def whole_run(folder):
    code, output = torchrun(folder, EXAMPLE, "whole.pt")
    assert code == 0, output
    return torch.load(folder / "whole.pt"), output


def test_an_uneven_job_finishes_and_names_what_it_skipped(whole_run):
    checkpoint, output = whole_run
    assert checkpoint["step"] == 3 * 11
    skipped = set(re.findall(r"skipped (\S+ at record \d+)", output))
    assert skipped == {"train.tfrecord at record 200", "val.tfrecord at record 128"}


def test_validation_counts_each_good_record_once(whole_run):
    checkpoint, output = whole_run
    w1, b1, w2, b2 = (weights.numpy().astype(np.float64) for weights in checkpoint["model"].values())
    good = [i for i in VALIDATION if i != BAD_VALIDATION]
    scores = np.maximum(DIGITS.data[good] / 16 @ w1.T + b1, 0) @ w2.T + b2
    right = np.count_nonzero(scores.argmax(1) == DIGITS.target[good])
    assert f"epoch 2: {right} of 128 right" in output and right > 100


def test_a_killed_job_resumes_to_the_same_bits(folder, whole_run):
    code, output = torchrun(folder, saved(folder / "killed.py", KILLED_IN_STEP_19.encode()), "resumed.pt")
    assert code != 0 and "SIGKILL" in output, output
    (position,) = torch.load(folder / "resumed.pt")["data"]["readers"].values()
    assert (position["epoch"], position["batch"]) == (1, 5)

    code, output = torchrun(folder, EXAMPLE, "resumed.pt")
    assert code == 0 and "epoch 0" not in output, output
    resumed, whole = torch.load(folder / "resumed.pt"), whole_run[0]
    assert resumed["step"] == whole["step"]
    assert all(torch.equal(resumed["model"][name], weights) for name, weights in whole["model"].items())
