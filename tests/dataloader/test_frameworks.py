"""Real jobs under Lightning, Hugging Face's Trainer and accelerate, on loopback."""

import importlib.util
import json
from pathlib import Path

import pytest

from support.processes import in_new_process

OFFLINE = dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "OMP_NUM_THREADS"), "1")
PACKAGES = {"lightning": "lightning", "accelerate": "accelerate", "trainer": "transformers"}


def check(ranks, what):
    """Each rank's runs are named for the step after which they resume. Run "0" is unbroken."""
    steps = len(ranks[0]["0"]) // 3
    epochs = [[i for runs in ranks for ids, _ in runs["0"][e * steps :][:steps] for i in ids] for e in range(3)]
    assert all(sorted(epoch) == list(range(24)) for epoch in epochs) and len(set(map(tuple, epochs))) == 3, what
    for runs in ranks:
        for name, run in runs.items():
            parts = 1 if name.endswith("records only") else 2  # the framework has put PyTorch's loader in its place
            expected = runs["0"][int(name[0]) :]
            assert [batch[:parts] for batch in run] == [batch[:parts] for batch in expected], (what, name)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_epochs_are_whole_and_resume(processes, tmp_path):
    """The jobs share their processes, since importing the frameworks takes most of the time."""
    jobs = [job for job in (PACKAGES if processes > 1 else ["trainer"]) if importlib.util.find_spec(PACKAGES[job])]
    if not jobs:
        pytest.skip("no framework is installed")
    launcher = ["-m", "support.loopback_torchrun"] if processes > 1 else []
    in_new_process([*launcher, Path(__file__).with_name("jobs.py"), tmp_path, *jobs], **OFFLINE)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(processes)]
    for job in jobs:
        for loader in ranks[0][job]:
            check([runs[job][loader] for runs in ranks], f"{job}, {loader}")
