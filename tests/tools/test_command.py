import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import blobflow as bf
from blobflow.readers.formats.caffe2.tensor_protos import encode
from support import command
from support.command import COMMAND, ENVIRONMENT, ROOT
from support.conformance import DATA
from support.databases import declare, pixels, reading, record, write
from support.nets import net, op

blobflow = command.blobflow


def test_the_example_runs_to_its_end_and_saves_every_record(blobflow, tmp_path, device):
    write(tmp_path / "train.lmdb", [record(i, (3, 32, 32)) for i in range(600)])
    status, out, err = blobflow("run", ROOT / "examples/cifar.pbtxt", "--device", device, "-o", "out.npz")
    assert (status, out) == (0, "x  float32 (600, 3, 32, 32)\nlabel  int32 (600,)\n")
    assert "3 runs" in err and "600 records" in err and "records/s" in err
    saved = np.load("out.npz")
    assert sorted(saved["label"]) == list(range(600))
    np.testing.assert_allclose(saved["x"], [pixels(i, (3, 32, 32)) / 255 for i in saved["label"]], rtol=1e-6)


def test_check_shows_every_blob_and_every_copy_back(blobflow, tmp_path):
    write(tmp_path / "db", 3)
    source = reading("db", op("Cast", "x", "y", to="float"), op("CopyGPUToCPU", "y", "back"))
    status, out, _ = blobflow("check", source, "--device", "gpu")
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0 and rows[0] == "blob kind dtype shape device"
    assert rows[2] == "reader READER cpu field0: uint8 (3, 4, 4); field1: int32 ()"
    assert rows[5:] == [
        "y TENSOR float32 (N, 3, 4, 4) gpu:0",
        "back TENSOR float32 (N, 3, 4, 4) cpu",
        'copy to the host: "y", for op 4 (CopyGPUToCPU) of net "test"',
    ]


def test_feeds_fetches_and_several_nets(blobflow):
    np.save("step.npy", np.array([1.5, 2.0], np.float32))
    nets = (
        net(op("ConstantFill", "", "sum", shape=[2]), op("ConstantFill", "", "step")),
        net(op("Add", "sum step", "sum")),
    )
    status, out, err = blobflow("run", *nets, "--feed", "step=step.npy", "--iterations", 3, "--fetch", "sum")
    assert (status, out) == (0, "sum  float32 (2,)  [4.5, 6. ]\n") and err.startswith("device: ")
    assert "float32  (2,)" in blobflow("check", *nets, "--feed", "step=step.npy")[1]


def test_what_is_saved_of_scalars_weights_padding_and_ragged_fields(blobflow, tmp_path):
    write(
        tmp_path / "db",
        [encode(np.arange(i, dtype=np.int32), np.array(b"%d\0" % i * i, object), np.float32(i)) for i in range(3)],
    )
    var = declare("dtype: INT32 dims: [-1]", "dtype: STRING", "dtype: FLOAT")
    more = op("SumElements", "v", "loss"), op("Add", "w loss", "w")
    source = reading("db", *more, fields="r s v", outputs="r s loss w", var=var, batch_size=2, last_batch="pad")
    np.save("w.npy", np.float32(0))
    assert blobflow("run", source, "--feed", "w=w.npy", "-o", "out.npz")[0] == 0
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == {
        "r": [0, 0, 1, 0, 1],
        "r.shapes": [[0], [1], [2], [2]],
        "s": list(b"1\x002\x002\x002\x002\x00"),
        "s.lengths": [0, 2, 4, 4],
        "loss": [1, 4],
        "_valid": [True, True, True, False],
        "w": 5,
    }


def test_a_plan_and_a_model(blobflow, tmp_path):
    assert blobflow("run", DATA / "data/plan_steps/plan.pb", "--fetch", "never")[:2] == (0, "never  int64 (1,)  [0]\n")
    assert "all_ids" in blobflow("check", DATA / "data/plan_queue_db/plan.pbtxt")[1]
    folder = shutil.copytree(DATA / "data/mobile_export", tmp_path / "model")
    np.save("data.npy", np.load(folder / "inputs.npz")["data"])
    assert blobflow("run", folder, "--feed", "data=data.npy", "-o", "out.npz")[0] == 0
    np.testing.assert_allclose(np.load("out.npz")["prob"], np.load(folder / "expected.npz")["2/0/prob"], atol=1e-5)
    assert "conv_w" in blobflow("check", folder)[1]


def test_a_profile_has_each_operator_the_reader_and_a_trace(blobflow, tmp_path, device):
    write(tmp_path / "db", 50)
    source = reading("db", op("Cast", "x", "y", to="float"), op("Softmax", "y", "p"), batch_size=5, outputs="p")
    status, _, err = blobflow("run", source, "--profile", "--device", device)
    rows = [line.split() for line in err.splitlines()]
    assert status == 0 and ["test", "4", "Softmax", "10"] in [row[:4] for row in rows]
    assert "reader stage" in err and "the slower side" in err
    events = json.loads(Path("blobflow-trace.json").read_text())["traceEvents"]
    assert {event.get("cat") for event in events} >= {"step", "reader", "wait"}


CIFAR = (ROOT / "examples/cifar.pbtxt").read_text()


@pytest.mark.parametrize("verb", ["run", "check"])
@pytest.mark.parametrize(
    "old, new, causes",
    [
        ('type: "Read"', 'type "Read"', ["cifar.pbtxt, line 11: syntax error"]),
        ('"Scale"', '"Scael"', ["line 13", 'unknown operator "Scael"', 'did you mean "Scale"']),
        ('"batch_size"', '"batchsize"', ["line 9", 'did you mean "batch_size"']),
        ('["pixels", "label"]', '["pixels", "label", "more"]', ["line 11", "3 outputs", "2 fields"]),
        ("train.lmdb", "test.lmdb", ["line 8", "test.lmdb does not exist"]),
        ("train.lmdb", "cut.lmdb", ["cut.lmdb", "cut short"]),
        ("[3, 32, 32]", "[3, 32, 30]", ["at key 00000000", "ragged", "dims: [3, 32, -1]"]),
        ("INT32", "INT64", ["at key 00000000", "has dtype int32, not int64"]),
    ],
)
def test_bad_input_names_its_cause_and_place(blobflow, tmp_path, verb, old, new, causes):
    write(tmp_path / "train.lmdb", [record(i, (3, 32, 32)) for i in range(5)])
    os.truncate(shutil.copytree("train.lmdb", "cut.lmdb") + "/data.mdb", 12288)
    Path("cifar.pbtxt").write_text(CIFAR.replace(old, new))
    Path("out.npz").write_text("earlier")
    status, out, err = blobflow(verb, "cifar.pbtxt", *["-o", "out.npz"] * (verb == "run"))
    assert (status, out, Path("out.npz").read_text()) == (1, "", "earlier")
    assert all(cause in err for cause in causes) and "Traceback" not in err, err


def test_statuses(blobflow):
    source = net(op("ConstantFill", "", "x"))
    for usage in (
        ["--device", "tpu"],
        ["--feed", "x"],
        ["-o", "out.npz"],
        ["--fetch", "x", "-o", "out.xls"],
        ["-n", "-1"],
    ):
        assert blobflow("run", source, *usage)[0] == 2
    Path("text.npy").write_text("not an array")
    for bad in (["--device", "gpu:999"], ["--feed", "x=absent.npy"], ["--feed", "x=text.npy"], ["--fetch", "y"]):
        status, _, err = blobflow("run", source, *bad)
        assert status == 1 and "error: " in err and "Traceback" not in err
    assert "Traceback" in blobflow("run", "absent.pbtxt", "--debug")[2]
    assert blobflow("--version")[:2] == (0, f"blobflow, version {bf.__version__}\n")


QUEUE = net(op("CreateBlobsQueue", "", "q"), name="init")
PUT = net(op("ConstantFill", "", "seven", value=7), op("EnqueueBlobs", "q seven", "seven"), name="put")
TAKE = net(op("DequeueBlobs", "q", "x"), name="take", outputs="x")
READ = [op("CreateBlobsQueueDB", "q", "db", timeout_secs=999.0), op("CreateReader", "db", "r"), op("Read", "r", "x")]


def planned(*steps, **how):
    """The file of a plan whose steps are the substeps of one."""
    nets = [QUEUE, PUT, TAKE]
    plan = bf.PlanDef(network=nets, execution_step=[{"network": ["init"]}, {"substep": steps, **how}])
    Path("plan.pb").write_bytes(plan.SerializeToString())
    return ["plan.pb", "--fetch", "x"]


def model_on_a_queue():
    Path("model").mkdir()
    bf.save_net(QUEUE, "model/init_net.pb"), bf.save_net(TAKE, "model/predict_net.pb")
    return ["model"]


STUCK = {
    "a reader with a timeout": lambda: [net(*QUEUE.op, *READ, outputs="x")],
    "fed too little": lambda: [QUEUE, PUT, TAKE],
    "in the set-up": lambda: [QUEUE, TAKE, PUT],
    "full": lambda: [QUEUE, PUT, "-n", 2],
    "a plan": lambda: planned({"network": ["take"]}, num_concurrent_instances=2),
    "fed too late": lambda: planned({"network": ["take"]}, {"network": ["put"]}),
    "a model": model_on_a_queue,
}


@pytest.mark.parametrize("arguments", STUCK.values(), ids=list(STUCK))
def test_a_wait_on_a_queue_that_nothing_can_end_is_refused(blobflow, arguments):
    status, _, err = blobflow("run", *arguments())
    assert status == 1 and "would wait for ever" in err and 'queue "q"' in err


FED = {
    "by the set-up": lambda: [QUEUE, PUT, TAKE, "-n", 1],
    "by a sibling": lambda: planned(
        *({"network": [n], "num_iter": 9} for n in ("take", "put")), concurrent_substeps=True
    ),
    "on a timer": lambda: planned({"network": ["take", "take"]}, {"network": ["put"], "run_every_ms": 600}),
}


@pytest.mark.parametrize("arguments", FED.values(), ids=list(FED))
def test_a_queue_that_the_files_feed_is_read(blobflow, arguments):
    status, out, _ = blobflow("run", *arguments())
    assert status == 0 and "7" in out


def test_ctrl_c_ends_a_wait(tmp_path):
    nets = [net(op("CreateBlobsQueue", "", "q"), op("Print", "q"), name="init"), TAKE, PUT]
    slowly_fed = {"substep": [{"network": ["take"]}, {"network": ["put"], "run_every_ms": 10**7}]}
    waits = bf.PlanDef(network=nets, execution_step=[{"network": ["init"]}, slowly_fed])
    (tmp_path / "waits.pb").write_bytes(waits.SerializeToString())
    with subprocess.Popen(
        [*COMMAND, "run", "waits.pb", "--device", "cpu", "--fetch", "x", "-o", "out.npz"],
        cwd=tmp_path,
        env=os.environ | ENVIRONMENT,
        stderr=subprocess.PIPE,
    ) as process:
        assert process.stderr.readline().startswith(b"q QUEUE")
        time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, b"\ninterrupted\n")
    assert os.listdir(tmp_path) == ["waits.pb"]


def test_the_padding_of_any_reader_is_not_saved_as_records(blobflow, tmp_path):
    second = reading(write(tmp_path / "short", 3), fields="x2 label2", batch_size=4, last_batch="pad")
    for operator in second.op:
        for names in (operator.input, operator.output):
            names[:] = [f"{name}2" if name in ("db", "reader") else name for name in names]
    both = reading(write(tmp_path / "long", 4), *second.op, outputs="label label2", batch_size=4, last_batch="pad")
    assert blobflow("run", both, "-o", "out.csv")[0] == blobflow("run", both, "-o", "out.npz")[0] == 0
    assert Path("out.csv").read_text() == "label,label2\n0,0\n1,1\n2,2\n"
    assert np.load("out.npz")["_valid"].tolist() == [True, True, True, False]


def test_two_arrays_of_one_name_are_not_saved(blobflow):
    text = op("GivenTensorStringFill", "", "x", shape=[1], values=[b"a"])
    status, _, err = blobflow(
        "run", net(text, op("ConstantFill", "", "x.lengths"), outputs="x x.lengths"), "-o", "a.npz"
    )
    assert status == 1 and 'would be named "x.lengths"' in err and not Path("a.npz").exists()


def test_a_feed_with_a_broken_header_is_named(blobflow):
    Path("x.npy").write_bytes(b"\x93NUMPY\1\0\x0a\0{'descr':\n")
    status, _, err = blobflow("run", net(op("Relu", "x", "y")), "--feed", "x=x.npy")
    assert status == 1 and "cannot read x.npy: it is damaged" in err


def test_a_terminal_gets_a_progress_bar(tmp_path):
    bf.save_net(reading(write(tmp_path / "db", 50), batch_size=1, epochs=0), tmp_path / "endless.pb")
    assert "━".encode() in command.bar_shown("run", tmp_path / "endless.pb")


def test_the_queue_example():
    done = subprocess.run(
        [sys.executable, ROOT / "examples/from_a_queue.py"],
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    assert done.stdout == "(64, 3)\n(64, 3)\n(22, 3)\n", done.stderr


def test_bench_measures_and_skips_what_is_missing(tmp_path):
    arguments = ["bench", "s4", "--seconds", "0", "--scale", "0.01", "--json", "--caffe2-python", ""]
    done = subprocess.run(
        [*COMMAND, *arguments], env=os.environ | ENVIRONMENT, capture_output=True, text=True, check=True
    )
    peer, ours, *_ = map(json.loads, done.stdout.splitlines())
    assert peer["goal"].startswith("skipped: Caffe2 is not installed") and ours["value"] > 0
