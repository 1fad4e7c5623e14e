"""A short, fixed series of the fuzzer's inputs, and proof that its guards see what they should."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from faults.fuzz.__main__ import TARGETS

from support.processes import in_new_process

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs /proc")

KERNELS = """
import sys
from pathlib import Path

from faults.fuzz import guards

if sys.argv[1] == "checked":
    guards.check_bounds(Path(sys.argv[2]))

import numpy as np

from blobflow.readers.formats.parsing.wire_kernels import byte
from blobflow.runtime.jit.decorators import jit
from blobflow.runtime.jit.memory_kernels import array_at, copy


@jit
def read(address, size, at):
    return byte(array_at(address, size, np.uint8), at)


@jit
def copied(target, source, size):
    copy(target, source, size)


data = np.arange(9, dtype=np.uint8)
try:
    print(read(data.ctypes.data, 8, 8), flush=True)
except IndexError:
    print("caught", flush=True)
if sys.argv[1] == "checked":
    guards.cap_memory()
    with np.testing.assert_raises(MemoryError):
        np.empty(1 << 30, np.uint8)
    guarded = guards.GUARDED.holding(bytes(8))
    copied(data.ctypes.data, guarded.ctypes.data, 8)
    print("in bounds", flush=True)
    copied(data.ctypes.data, guarded.ctypes.data, 9)
"""


def test_the_guards_catch_a_stray_read_and_leave_the_usual_cache_alone(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, (ROOT, ROOT / "tests")))

    def run(*arguments):
        command = [sys.executable, "kernels.py", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return done.stdout.splitlines(), done.returncode

    def usual_cache():
        return {file: file.read_bytes() for file in tmp_path.glob("__pycache__/*.nb?")}

    assert run("plain") == (["8"], 0)
    unchecked = usual_cache()
    assert run("checked", "apart") == (["caught", "in bounds"], -signal.SIGSEGV)
    assert unchecked and usual_cache() == unchecked and list(tmp_path.glob("apart/*/*.nbc"))


@pytest.mark.slow
def test_no_target_finds_a_fault():
    said = in_new_process(["-m", "faults.fuzz", "--inputs", "600"])
    assert said.count("600 inputs") == len(TARGETS)
