"""`blobflow run --listen`, and the example of the whole path."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from google.protobuf import text_format

import blobflow as bf
from support.command import ROOT, blobflow  # noqa: F401
from support.network import PATIENCE
from support.processes import started

EXAMPLE = ROOT / "examples/producers"
QUEUE = 'op { type: "CreateBlobsQueue"  output: "q"  arg { name: "capacity"  i: 2 } }'
TAKE = 'op { type: "DequeueBlobs"  input: "q"  output: "x" }  external_output: "x"'


def net(*texts):
    return bf.load_net(" ".join(texts).encode())


def fed(command, address, entries, *arguments, queue="q", error=None):
    """Runs the command while a thread produces. Returns its result, and the producer's exception."""

    def produce():
        with bf.connect(address, PATIENCE).queue(queue) as remote:
            for entry in entries:
                remote.put(*entry)
            remote.close(error)

    with ThreadPoolExecutor(1) as pool:
        producer = pool.submit(produce)
        return *command("run", *arguments, "--listen", address, "--producers", 1), producer.exception()


def test_the_example(blobflow, address, device):  # noqa: F811
    script = (EXAMPLE / "produce.py").read_text()
    with started(script, address, "0", "2") as first, started(script, address, "1", "2") as second:
        options = ["--listen", address, "--producers", 2, "--device", device, "-o", "out.npz"]
        status, _, err = blobflow("run", EXAMPLE / "net.pbtxt", *options)
        assert (status, first.wait(PATIENCE), second.wait(PATIENCE)) == (0, 0, 0), err
    out = np.load("out.npz")
    assert sorted(out["id"]) == list(range(2000)) and f"listening at {address}" in err
    np.testing.assert_allclose(out["brightness"], out["id"] % 256 / 255, rtol=1e-4)
    assert not os.path.exists(address.removeprefix("unix:"))
    assert bf.infer(bf.load_net(EXAMPLE / "net.pbtxt"), device=device)["image"].device.startswith(device)


def test_the_refusal_of_an_unfed_queue_names_the_option(blobflow):  # noqa: F811
    status, _, err = blobflow("run", EXAMPLE / "net.pbtxt", "--device", "cpu")
    assert status == 1 and "would wait for ever" in err and "--listen" in err


def test_a_failed_producer_fails_the_command(blobflow, address):  # noqa: F811
    arguments = net(QUEUE), net(TAKE), "-o", "out.npz"
    status, _, err, _ = fed(blobflow, address, [[1.0]], *arguments, error=OSError("disk gone"))
    assert status == 1 and "failed: OSError: disk gone" in err and not os.path.exists("out.npz")


def test_a_command_that_has_enough_stops_its_producer(blobflow, address):  # noqa: F811
    status, out, _, error = fed(blobflow, address, zip(range(99)), net(QUEUE, TAKE), "-n", 5)
    assert (status, out.split()[-1]) == (0, "4") and isinstance(error, bf.Closed)


def test_sigterm_stops_the_server_in_order(address, tmp_path):
    bf.save_net(net(QUEUE, TAKE), path := tmp_path / "net.pbtxt")
    with started("from blobflow.tools.cli import main; main()", "run", str(path), "--listen", address) as server:
        queue = bf.connect(address, PATIENCE).queue("q")
        queue.put(1)
        server.terminate()
        assert server.wait(PATIENCE) == 143 and not os.path.exists(address.removeprefix("unix:"))
        with pytest.raises(bf.Closed, match="is closed"):
            queue.put(2)


def test_a_plan_is_fed(blobflow, address, tmp_path):  # noqa: F811
    plan = bf.PlanDef(network=[net('name: "n"', QUEUE, TAKE)], execution_step=[{"network": ["n"], "num_iter": 99}])
    (tmp_path / "plan.pbtxt").write_text(text_format.MessageToString(plan))
    status, out, _, error = fed(blobflow, address, zip(range(7)), "plan.pbtxt", "--fetch", "x")
    assert (status, out.split()[-1], error) == (0, "6", None)


def test_a_model_is_fed(blobflow, address):  # noqa: F811
    folder = ROOT / "tests/data/paddle/read_op"
    record = np.ones((2, 6), np.float32), np.zeros((2, 1), np.int64)
    model = bf.load(folder, "cpu")
    model.queue().put(*record)
    name, expected = next(iter(model.run({}).items()))
    arguments = folder, "--device", "cpu", "-o", "out.npz"
    status, _, err, error = fed(blobflow, address, [record] * 3, *arguments, queue="lod_tensor_blocking_queue_0")
    assert (status, error) == (0, None), err
    np.testing.assert_allclose(np.load("out.npz")[name].reshape(3, -1), [expected.reshape(-1)] * 3, rtol=1e-6)


@pytest.mark.parametrize(
    "text, options, status, cause",
    [
        (QUEUE, ["--listen", "7000"], 2, "unix:PATH"),
        (QUEUE, ["--producers", 2], 2, "need --listen"),
        (QUEUE, ["--listen", "unix:s", "--checkpoint", "job"], 2, "--checkpoint cannot go with --listen"),
        (QUEUE, ["--listen", "0.0.0.0:7000"], 1, "needs TLS and a token"),
        ('op { type: "ConstantFill"  output: "x" }', ["--listen", "unix:s"], 1, "has none"),
    ],
)
def test_refusals(blobflow, address, monkeypatch, text, options, status, cause):  # noqa: F811
    monkeypatch.setattr("grpc.server", None)  # so that even a broken rule opens no socket
    got, _, err = blobflow("run", net(text), *options)
    assert got == status and cause in err
