"""Real jobs under Lightning, Hugging Face's Trainer and accelerate, on loopback."""

import importlib.util
import json
from pathlib import Path

import pytest

from support.processes import in_new_process

OFFLINE = dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "OMP_NUM_THREADS"), "1")
JOBS = {"lightning": ("lightning", 2), "trainer": ("transformers", 1), "accelerate": ("accelerate", 2)}


def check(ranks):
    """Each rank's runs are named for the step after which they resume. Run "0" is unbroken."""
    steps = len(ranks[0]["0"]) // 3
    epochs = [[i for runs in ranks for ids, _ in runs["0"][e * steps :][:steps] for i in ids] for e in range(3)]
    assert all(sorted(epoch) == list(range(24)) for epoch in epochs) and len(set(map(tuple, epochs))) == 3
    for runs in ranks:
        for name, run in runs.items():
            parts = 1 if name.endswith("records only") else 2  # the framework has put PyTorch's loader in its place
            assert [batch[:parts] for batch in run] == [batch[:parts] for batch in runs["0"][int(name[0]) :]], name


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_epochs_are_whole_and_resume(job, tmp_path):
    package, processes = JOBS[job]
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    launcher = ["-m", "support.loopback_torchrun"] if processes > 1 else []
    in_new_process([*launcher, Path(__file__).with_name("jobs.py"), job, tmp_path], **OFFLINE)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(processes)]
    if job == "accelerate":
        check([runs.pop("prepared") for runs in ranks])
    check(ranks)
