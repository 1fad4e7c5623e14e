"""What release 0.1.0 wrote opens whole, and resumes where it stopped.

That release made every file in `data/released`, with the results in `expected.npz` and `states.json`. Never make them
again with a later one.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import blobflow as bf
from support.command import blobflow  # noqa: F401
from support.data_sets import rows

RELEASED = Path(__file__).parent / "data/released"
STATES, EXPECTED = json.loads((RELEASED / "states.json").read_text()), dict(np.load(RELEASED / "expected.npz"))


@pytest.fixture(autouse=True)
def among_the_files(tmp_path, monkeypatch):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_databases():
    assert rows(bf.stream("train.lmdb"), "x") == rows(bf.stream("all.minidb"), "x") == EXPECTED["x"].tolist()
    assert rows(bf.stream("all.minidb"), "name") == [f"é{i}" for i in range(24)]
    assert rows(bf.stream("all.minidb"), "tokens") == [list(range(i % 4)) for i in range(24)]


def opened(source):
    return bf.stream(source, batch_size=2, shuffle=True, fields=["_index"])


@pytest.mark.parametrize("source", [source for source in STATES if source != "nested"])
def test_a_streams_state(source):
    stream, saved = opened(source), STATES[source]
    stream.load_state_dict(saved["state"])
    assert [[batch["_index"].tolist() for batch in stream] for _ in range(2)] == [saved["rest"], saved["next"]]


def test_a_state_is_refused_where_the_records_now_differ():
    with pytest.raises(bf.DataError, match="(?s)its records is 5.*class folders are read to any depth"):
        opened("nested").load_state_dict(STATES["nested"]["state"])


def test_a_checkpoint():
    with bf.Workspace() as ws:
        ws.restore("checkpoint.minidb")
        ws.run(bf.load_net("train.pb"), 5)
        np.testing.assert_allclose(ws.fetch("w"), EXPECTED["w"], rtol=1e-5)


def test_the_commands_job(blobflow):  # noqa: F811
    words = "run init.pbtxt train.pb --iterations 13 --checkpoint job"
    status, _, errors = blobflow(*words.split())
    assert status == 0 and "after 8 runs" in errors
    with bf.Workspace() as ws:
        ws.restore("job")
        np.testing.assert_allclose(ws.fetch("w"), EXPECTED["w"], rtol=1e-5)


@pytest.mark.parametrize("path", ["saved_model", "converted.pbtxt"])
def test_a_model(path):
    np.testing.assert_allclose(bf.load(path).run({"x": EXPECTED["x"]})["scores"], EXPECTED["scores"], 1e-5, 1e-6)
