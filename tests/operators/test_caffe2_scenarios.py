"""Databases, queues, plans and checkpoints against what real Caffe2 did with the same files."""

import json
import shutil

import numpy as np
import pytest

import blobflow as bf
from support.conformance import DATA

SCENARIOS = sorted(path.name for path in (DATA / "data").iterdir() if not path.name.startswith("hazard"))


def assert_expected(got, expected, key):
    if f"{key}#string" in expected:
        assert got == expected[f"{key}#string"].tobytes(), key
    elif f"{key}#bytes" in expected:
        assert got.dtype == object and b"".join(got.flat) == expected[f"{key}#bytes"].tobytes(), key
        assert np.array_equal(np.reshape([len(item) for item in got.flat], got.shape), expected[f"{key}#lengths"]), key
    else:
        want = expected[key]
        assert (got.dtype, got.shape) == (want.dtype, want.shape), key
        if key.endswith("/prob"):
            np.testing.assert_allclose(got, want, atol=1e-5, err_msg=key)
        else:
            np.testing.assert_array_equal(got, want, err_msg=key)


@pytest.mark.parametrize("optimize", [True, False], ids=["program", "interpreter"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, optimize, device, tmp_path):
    folder = shutil.copytree(DATA / "data" / name, tmp_path / name)
    expected = dict(np.load(folder / "expected.npz"))
    ws = bf.Workspace(device, folder, optimize=optimize)
    for index, step in enumerate(json.loads((folder / "case.json").read_text())["steps"]):
        for repetition in range(step.get("times", 1)):
            if step["do"] == "reset":
                ws.close()
                ws = bf.Workspace(device, folder, optimize=optimize)
            elif step["do"] == "feed":
                for blob, array in np.load(folder / step["file"]).items():
                    ws.feed(blob, array)
            else:
                ws.run((bf.load_plan if step["do"] == "plan" else bf.load_net)(folder / step["file"]))
            for blob in step.get("fetch", ()):
                assert_expected(ws.fetch(blob), expected, f"{index}/{repetition}/{blob}")
    assert ws.blobs
    ws.close()


def test_a_closed_queue_gives_every_record_once_and_then_ends(device):
    folder = DATA / "data" / "hazard_closed_queue_db"
    init, produce, close, read = (bf.load_net(folder / f"{n}.pbtxt") for n in ("init", "produce", "close", "read"))
    with bf.Workspace(device) as ws:
        ws.run(init)
        ws.run(produce, 15)
        ws.run(close)
        assert ws.run(read, fetch=["ids"])["ids"].tolist() == list(range(12))
        assert ws.run(read, fetch=["ids"])["ids"].tolist() == [12, 13, 14]
        for _ in range(2):
            with pytest.raises(bf.EndOfData):
                ws.run(read)


def test_rebuilding_the_reading_net_drops_nothing(device):
    folder = DATA / "data" / "hazard_run_once_skips"
    with bf.Workspace(device, folder) as ws:
        ws.run(bf.load_net(folder / "init.pbtxt"))
        for run in range(3):
            read = bf.load_net(folder / "read.pbtxt")
            read.name = f"read {run}"
            ws.run(read)
            assert ws.fetch("ids").tolist() == [3 * run, 3 * run + 1, 3 * run + 2]
