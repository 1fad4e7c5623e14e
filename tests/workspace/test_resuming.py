"""`blobflow run --checkpoint`."""

import os
import random
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import blobflow as bf
from blobflow.operators.data.saved.checkpoint import Checkpoint
from blobflow.readers.formats.caffe2.tensor_protos import encode
from blobflow.tools.output import progress
from blobflow.tools.run.job import CheckpointedJob
from support import command
from support.command import COMMAND, ENVIRONMENT, bar_shown
from support.databases import declare, reading, write
from support.nets import net, op
from support.training import WEIGHTS, classifier

blobflow = command.blobflow

FILE, DRAFTS = Path("saved/checkpoint.minidb"), "saved/.*.partial/draft"
JOB = ["run", "init.pb", "train.pb", "--device", "cpu", "--checkpoint", "saved"]
FETCH = [f"--fetch={name}" for name in (*WEIGHTS, "loss", "label")]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "db", 50)
    save_job()


def save_job(**changes):
    step = classifier(**changes)
    bf.save_net(step.init, "init.pb")
    bf.save_net(step, "train.pb")


def arrays(path):
    with np.load(path) as saved:
        return {name: (array.shape, array.tobytes()) for name, array in saved.items()}


def saved_runs():
    return Checkpoint.read(FILE).state.job.runs if FILE.exists() else 0


def start(*arguments, **options):
    return subprocess.Popen([*COMMAND, *JOB, *map(str, arguments)], env=os.environ | ENVIRONMENT, **options)


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.01)


def test_killed_at_random_moments_it_ends_with_the_same_bits(blobflow):
    rng, writes_cut = random.Random(0), 0
    for kill in range(4):
        before = saved_runs()
        with start("--every", 3, *FETCH, "-o", "out.npz", stderr=subprocess.DEVNULL) as process:
            wait_for(lambda before=before: saved_runs() > before, process)
            time.sleep(rng.random() / 30)
            while kill % 2:  # these land inside a write
                process.send_signal(signal.SIGSTOP)
                os.waitpid(process.pid, os.WUNTRACED)
                if any(Path().glob(DRAFTS)):
                    break
                process.send_signal(signal.SIGCONT)
                time.sleep(rng.random() / 1000)
            process.kill()
        writes_cut += any(Path().glob(DRAFTS))
    total = saved_runs() + 10
    assert blobflow(*JOB, "-n", total, *FETCH, "-o", "out.npz")[0] == 0
    assert blobflow(*JOB[:-2], "-n", total, *FETCH, "-o", "straight.npz")[0] == 0
    assert arrays("out.npz") == arrays("straight.npz") and writes_cut >= 2
    assert sorted(os.listdir("saved")) == ["checkpoint.minidb", "lock", "output"]
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("number, status", [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
def test_a_signal_saves_the_run_that_it_interrupts(blobflow, number, status):
    noisy = bf.load_net("train.pb")
    noisy.op.append(op("Print", "loss", every_n=10**9))
    bf.save_net(noisy, "train.pb")
    with start("--every", 10**9, stderr=subprocess.PIPE) as process:
        assert process.stderr.readline().startswith(b"loss")
        process.send_signal(number)
        assert b"the same command goes on" in process.stderr.read() and process.wait() == status
    total = saved_runs() + 2
    assert total > 2 and blobflow(*JOB, "-n", total, *FETCH[:4])[1] == blobflow(*JOB[:-2], "-n", total, *FETCH[:4])[1]


def test_iterations_count_the_whole_job_and_a_finished_one_stays(blobflow, device):
    job = [*JOB, "--device", device, "--fetch", "iter", "--fetch", "loss"]
    assert blobflow(*job, "-n", 5, "--every", 2)[0] == 0 and saved_runs() == 5
    status, out, err = blobflow(*job, "-n", 12)
    assert status == 0 and "[12]" in out and "after 5 runs" in err and "7 runs in" in err
    written = FILE.stat()
    for iterations in (12, 3):
        status, again, err = blobflow(*job, "-n", iterations)
        assert (status, again) == (0, out) and "has finished, after 12 runs" in err
    assert os.path.samestat(FILE.stat(), written)
    ws = bf.Workspace()
    ws.restore("saved")
    assert ws.fetch("iter") == 12


def test_a_job_whose_data_has_ended_goes_on_only_with_more_epochs(blobflow):
    save_job(epochs=1)
    _, out, _ = blobflow(*JOB, "-n", 7)
    _, again, err = blobflow(*JOB)  # it has yet to find that the data has ended
    assert again == out and "0 runs in" in err
    assert "has finished, after 7 runs" in blobflow(*JOB)[2]
    os.rename("db", "moved")
    save_job(path="moved", epochs=3, threads=1)
    _, out, err = blobflow(*JOB, *FETCH)
    assert "14 runs in" in err and out == blobflow(*JOB[:-2], *FETCH)[1]


@pytest.mark.parametrize(
    "change, words, cause",
    [
        ({"hidden": 9}, [], "from another net"),
        ({"lr": 0.02}, [], "from another net"),
        ({"batch_size": 4}, [], "from another net"),
        ({"path": "other"}, [], "another data set"),
        ({}, ["--seed", 1], "has --seed 0, not 1"),
        ({}, ["-o", "out.npz"], "needs every batch of loss, but the 3 runs"),
    ],
)
def test_another_job_is_refused_and_the_checkpoint_stays(blobflow, tmp_path, change, words, cause):
    write(tmp_path / "other", 49)
    blobflow(*JOB, "-n", 3)
    before = FILE.read_bytes()
    save_job(**change)
    status, out, err = blobflow(*JOB, "-n", 6, *words)
    assert (status, out) == (1, "") and cause in err and str(FILE) in err
    assert FILE.read_bytes() == before and not os.path.exists("out.npz")


def test_a_damaged_checkpoint_is_not_overwritten(blobflow):
    blobflow(*JOB, "-n", 3)
    os.truncate(FILE, 1000)
    status, _, err = blobflow(*JOB, "-n", 6)
    assert status == 1 and "cut short" in err and FILE.stat().st_size == 1000


def test_a_bad_label_leaves_the_last_checkpoint(blobflow):
    save_job(classes=30, shuffle=False)
    status, _, err = blobflow(*JOB, "--every", 2)
    assert status == 1 and "label 30" in err and "SoftmaxWithLoss" in err and saved_runs() == 2


def test_ragged_output_is_whole_after_a_resume_or_refused(blobflow, tmp_path):
    records = [encode(np.arange(i), np.array(b"x" * i, object), np.arange(i, dtype=np.float32)) for i in range(7)]
    var = declare("dtype: INT64 dims: [-1]", "dtype: STRING", "dtype: FLOAT lod_level: 1")
    source = reading(write(tmp_path / "ragged", records), fields="r s v", var=var, batch_size=2, last_batch="pad")
    assert blobflow("run", source, "-o", "straight.npz")[0] == 0
    for words in (["-n", 1], ["-n", 3], [], []):
        assert blobflow("run", source, "--checkpoint", "saved", "-o", "out.npz", *words)[0] == 0
    assert arrays("out.npz") == arrays("straight.npz") and {"r.shapes", "v.lod0", "_valid"} < set(arrays("out.npz"))
    os.truncate("saved/output/0.data", 8)
    status, _, err = blobflow("run", source, "--checkpoint", "saved", "-o", "out.npz")
    assert status == 1 and "0.data, which held earlier batches, is missing or cut short" in err


def test_weights_can_be_saved_from_any_resumed_job(blobflow):
    blobflow(*JOB, "-n", 3, "-o", "losses.npz")
    assert blobflow(*JOB, "-n", 5, "--fetch", "w1", "-o", "out.npz")[:2] == (0, "w1  float32 (8, 48)\n")
    assert not os.path.exists("saved/output") and blobflow(*JOB, "-n", 7, "-o", "losses.npz")[0] == 1


def test_two_runs_cannot_share_a_folder(blobflow):
    with CheckpointedJob(Path("saved"), 1, [net()], {}, 0):
        status, _, err = blobflow(*JOB, "-n", 1)
    assert status == 1 and "another run is using" in err and not FILE.exists()
    assert blobflow(*JOB, "-n", 1)[0] == 0


def test_what_cannot_have_checkpoints(blobflow):
    bf.save_net(bf.PlanDef(network=[net(op("ConstantFill", "", "x"))]), "plan.pbtxt")
    for words in (
        ["plan.pbtxt", "--checkpoint", "saved"],
        ["init.pb", "--every", 2],
        ["init.pb", "--checkpoint", "db"],
    ):
        assert blobflow("run", *words)[0] == 2
    filled = net(op("CreateBlobsQueue", "", "q"), op("ConstantFill", "", "x"), op("EnqueueBlobs", "q x", "x"))
    status, _, err = blobflow("run", filled, net(op("DequeueBlobs", "q", "y")), "--checkpoint", "saved")
    assert status == 1 and 'queue "q" holds records' in err


def test_the_bar_shows_the_loss():
    assert b"loss " in bar_shown(*JOB)


def test_the_bar_reads_results_only_when_it_redraws(monkeypatch):
    moved, now = [], [0.0]
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr(progress.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(progress, "move", lambda value, device: moved.append(value) or value)
    with progress.progress(1000) as update:
        for run in range(1, 1000):
            now[0] = run / 1000
            update(run, 0, {"loss": np.float32(run), "rows": np.ones(3), "text": b"x"})
    assert len(moved) == 3
