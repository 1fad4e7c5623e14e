"""Small files that ask for much are refused with a clear error, in a process that has little memory to give."""

import gzip
import os
import re
import struct
import sys
import zipfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import blobflow as bf
from blobflow.operators.data.saved.checkpoint import Checkpoint
from blobflow.proto.limits import MAX_NESTING, MAX_OPERATORS
from blobflow.proto.paddle_pb2 import ProgramDesc
from blobflow.readers.io import mapping
from support.capped import outcomes
from support.nets import net, op

HUGE = 1 << 40
ONE = op("ConstantFill", "", "x", shape=[1, 1])
TRUE = op("GivenTensorBoolFill", "", "c", shape=[], values=[1])
TOO_LARGE, TOO_DEEP, TOO_MANY = "is too large: the limit", "limit (of|is) 24", "operators than the limit"


def run(*ops, fetch=None, **feeds):
    with bf.Workspace() as ws:
        for name, value in feeds.items():
            ws.feed(name, value)
        return ws.run(ops[0] if isinstance(ops[0], bf.NetDef | bf.PlanDef) else net(*ops), fetch=fetch)


def load(*init):
    Path("model").mkdir(exist_ok=True)
    bf.save_net(net(*init), "model/init_net.pb")
    bf.save_net(net(op("Relu", "data", "y")), "model/predict_net.pb")
    return bf.load("model")


def nested(depth, type="If", argument="then_net"):
    outer = inner = bf.NetDef()
    for _ in range(depth):
        inner.op.extend([ONE, op("Concat", "x x", "x sizes")])
        inner = inner.op.add(type=type, input=["c"]).arg.add(name=argument).n
    inner.op.append(op("Concat", "x x", "x sizes"))
    return outer


def steps(depth, **fields):
    plan = bf.PlanDef(network=[net(ONE)])
    step = plan.execution_step.add(**fields)
    for _ in range(depth - 1):
        step = step.substep.add(**fields)
    step.network.append("test")
    return plan


def paddle(count):
    program = ProgramDesc(blocks=[{"idx": 0, "parent_idx": -1, "ops": [{"type": "relu"}]}])
    program.blocks.add(idx=1, parent_idx=0).ops.extend([program.blocks[0].ops[0]] * count)
    Path("model.pdmodel").write_bytes(program.SerializeToString())
    return bf.load("model.pdmodel")


def restore(damage):
    np.save("data.npy", np.arange(10))
    with bf.Workspace() as ws:
        ws.run(net(op("CreateDB", "", "db", db="data.npy")))
        ws.save("saved")
    checkpoint = Checkpoint.read("saved")
    damage(checkpoint.state)
    checkpoint.write("saved")
    bf.Workspace().restore("saved")


def position(edit):
    return lambda: restore(lambda state: setattr(state.handles[0], "position", edit(state.handles[0].position)))


def chain_of_handles(state):
    for place in range(3000):
        state.handles.add(kind="DB", sources=[place])
    state.handles[-1].blobs.append("last")


def large_file():
    with open("large.pb", "wb") as file:
        file.truncate(1 << 33)
    bf.load_net("large.pb")


def zipped(compression, claimed=None):
    with zipfile.ZipFile("data.npz", "w", compression) as archive:
        archive.writestr("x.npy", bytes(100))
        archive.filelist[0].file_size = claimed or 100
    bf.stream("data.npz")


def gzip_of_zeros():
    Path("data.tfrecord.gz").write_bytes(gzip.compress(bytes(1 << 20)) * 4096)
    mapping.ALWAYS_UNPACKED_BYTES, mapping.MAX_RATIO = 1 << 20, 4  # so that the test need not write gigabytes
    list(bf.stream("data.tfrecord.gz"))


def png(side):
    chunks = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(bytes(99)), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def squared(times, x):
    ops = [op("MatMul", "x x", "x", trans_b=1), op("Reshape", "x", "x old", shape=[-1, 1])] * times
    return bf.infer(net(*ops), {"x": x})


def full_queue():
    with bf.Workspace() as ws:
        ws.run(net(op("CreateBlobsQueue", "", "q", capacity=1 << 62), op("CreateReader", "q", "r", batch_size=1 << 26)))
        ws.queue("q").put(np.ones(3))
        ws.queue("q").close()
        assert ws.run(net(op("Read", "r", "x")), fetch="x")["x"].shape == (1, 3)


def summed_constants():
    fills = [op("ConstantFill", "", "part", shape=[1 << 20], value=1.0), op("Add", "x part", "x")] * 400
    assert run(*fills, fetch="x", x=np.zeros(1 << 20, np.float32))["x"][0] == 400


def stream(**keywords):
    return list(bf.stream({"x": np.zeros((4, 1 << 12), np.float32)}, **keywords))


DEEP_TEXT = b'op { type: "If" arg { name: "then_net" n { '
LONG_SHAPE = {"x": np.ones(1), "s": bf.Spec((1 << 36,), np.int64)}
CASES = {
    "a net made in Python": (lambda: run(nested(3000)), TOO_DEEP),
    "one net too deep": (lambda: bf.infer(nested(MAX_NESTING + 1)), TOO_DEEP),
    "as an argument": (lambda: bf.ops.If(then_net=nested(40)), TOO_DEEP),
    "in the builder": (lambda: bf.Net().If(True, then_net=nested(40)), TOO_DEEP),
    "saved": (lambda: bf.save_net(nested(3000), "net.pbtxt"), TOO_DEEP),
    "binary": (lambda: bf.load_net(nested(40).SerializeToString()), TOO_DEEP),
    "text": (lambda: bf.load_net(DEEP_TEXT * 40 + b"}}}" * 40), TOO_DEEP),
    "text past the stack": (lambda: bf.load_net(DEEP_TEXT * 10_000), TOO_DEEP),
    "the deepest branches": (lambda: run(nested(MAX_NESTING), c=np.array(True)), None),
    "the deepest loops": (lambda: run(nested(MAX_NESTING, "While", "loop_net"), c=np.array(False)), None),
    "substeps": (lambda: run(steps(3000)), TOO_DEEP),
    "substeps in a file": (lambda: bf.load_plan(steps(50).SerializeToString()), TOO_DEEP),
    "the deepest substeps": (lambda: run(steps(MAX_NESTING)), None),
    "threads of threads": (lambda: run(steps(4, num_concurrent_instances=1000)), "more threads than the limit"),
    "operators in text": (lambda: bf.load_net(b'op { type: "Relu" }\n' * 2_000_000), TOO_MANY),
    "operators": (lambda: bf.infer(bf.NetDef(op=[ONE] * (MAX_OPERATORS + 1))), TOO_MANY),
    "operators in branches": (lambda: run(*[op("If", "c", then_net=net(*[ONE] * 1000))] * 201), TOO_MANY),
    "operators in a Paddle block": (lambda: paddle(MAX_OPERATORS), TOO_MANY),
    "writes": (
        lambda: bf.infer(net(*(op("Load", "", f"x{i}", db="db", load_all=1) for i in range(1500)))),
        "more often",
    ),
    "a long path": (lambda: run(op("CreateDB", "", "db", db="*/" * 100_000)), "more than 4096"),
    "epochs": (lambda: len(bf.stream({"x": np.ones(9)}, batch_size=1, epochs=1 << 62)), "must be at most"),
    "mistakes": (lambda: run(*(op("Relu", f"in{i}", f"out{i}") for i in range(5000))), "the first 100 mistakes"),
    "an endless string": (lambda: bf.load_net(b'name: "' + b'\\"' * 100_000), "syntax error"),
    "a long name": (lambda: run(op("Relu", "x", "ab" * 100_000), op("Relu", "ba" * 100_000, "y")), "does not exist"),
    "a large file": (large_file, "limit of 2 GiB"),
    "a fill": (lambda: bf.infer(net(op("ConstantFill", "", "x", shape=[HUGE]))), TOO_LARGE),
    "a fill past the memory": (lambda: run(op("ConstantFill", "", "x", shape=[1 << 32])), "out of memory"),
    "a fill by value": (lambda: run(op("ConstantFill", "s", "x", input_as_shape=1), s=np.array([HUGE])), TOO_LARGE),
    "a range": (lambda: run(op("Range", "n", "x"), n=np.array(HUGE)), "cannot count|" + TOO_LARGE),
    "Tile": (lambda: bf.infer(net(ONE, op("Tile", "x", "y", tiles=HUGE, axis=0))), TOO_LARGE),
    "Reshape": (lambda: run(op("Reshape", "x", "y old", shape=[0, HUGE]), x=np.ones((0, 1))), TOO_LARGE),
    "a long shape": (lambda: bf.infer(net(op("Reshape", "x s", "y old")), LONG_SHAPE), "the most is 32"),
    "a fill's": (lambda: bf.infer(net(op("ConstantFill", "s", "y", input_as_shape=1)), LONG_SHAPE), "the most is 32"),
    "a far axis": (lambda: run(op("Add", "x x", "y", broadcast=1, axis=HUGE), x=np.ones(2)), "does not match"),
    "squared sizes": (lambda: squared(40, np.ones((2, 1))), TOO_LARGE),
    "squared names": (lambda: squared(40, bf.Spec(("N", 1), np.float32)), None),
    "declared dims": (lambda: bf.infer(net(var=f'var {{ name: "x" dims: [{HUGE}] }}')), TOO_LARGE),
    "folded constants": (summed_constants, None),
    "an init net": (lambda: load(*[op("ConstantFill", "", "w", shape=[1 << 27])] * 9), "limit of 4 GiB"),
    "an init net that loops": (lambda: load(TRUE, op("While", "c", loop_net=net(ONE))), "may not run nested nets"),
    "an init net that waits": (lambda: load(op("CreateBlobsQueue", "", "q"), op("DequeueBlobs", "q", "x")), "or wait"),
    "batch_size": (lambda: stream(batch_size=HUGE), "must be at most"),
    "a short batch": (lambda: stream(batch_size=1 << 26), None),
    "a padded batch": (lambda: stream(batch_size=1 << 20, last_batch="pad"), "out of memory"),
    "a queue's capacity": (full_queue, None),
    "an image": (lambda: bf.ops.DecodeImage()([png(60_000)]), "pixels"),
    "a gzip": (gzip_of_zeros, "unpacks to more than the limit"),
    "an npz": (lambda: zipped(zipfile.ZIP_DEFLATED, HUGE), "unpacks to more than the limit"),
    "an npz in bzip2": (lambda: zipped(zipfile.ZIP_BZIP2), "not compressed as NumPy"),
    "a deep state": (position(lambda text: "[" * 100_000), "position is damaged"),
    "a state that lacks a key": (position(lambda text: text.replace("returned", "x")), "position is damaged"),
    "a long seed": (lambda: restore(lambda state: setattr(state, "seed", "9" * 5000)), "seed is damaged"),
    "a chain of handles": (lambda: restore(chain_of_handles), TOO_DEEP),
}


def attempts():
    return ((name, attempt) for name, (attempt, _) in CASES.items())


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return outcomes(attempts, tmp_path_factory.mktemp("limits"))


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="the cap is set from Linux's account of memory")
@pytest.mark.parametrize("name", CASES)
def test_under_a_memory_cap(results, name):
    cause = CASES[name][1]
    assert re.match(f"(?s)refused: .*({cause})" if cause else "ok", results[name]), results[name][:500]


def calls_made(job):
    count = 0

    def counter(*event):
        nonlocal count
        count += 1

    sys.setprofile(counter)
    try:
        job()
    finally:
        sys.setprofile(None)
    return count


def branches(count):
    ops = (op("If", "c", then_net=net(op("Relu", f"x{i}", f"x{i + 1}"))) for i in range(count))
    run(*ops, c=np.array(True), x0=np.ones(2, np.float32))


def inputs(count):
    bf.save_net(net(ONE), "init_net.pb")
    bf.save_net(net(*(op("Add", f"x in{i}", "x") for i in range(count))), "predict_net.pb")
    assert len(bf.load(".", inputs=[f"in{i}" for i in range(count)]).inputs) == count


def shifting_loop(count):
    body = net(*(op("Copy", f"x{i + 1}", f"x{i}") for i in range(count)))
    given = {f"x{i}": np.ones(1 + (i == count)) for i in range(count + 1)}
    assert bf.infer(net(TRUE, op("While", "c", loop_net=body)), given)["x0"].shape != (1,)


@pytest.mark.parametrize("job", [branches, inputs, shifting_loop])
def test_work_grows_with_the_net_and_no_faster(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job(2)
    small, large = (calls_made(partial(job, count)) for count in (20, 200))
    assert large < 11 * small
