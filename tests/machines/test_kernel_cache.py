"""The kernel cache never loads the wrong code, whatever happened to its files, and repairs itself."""

import contextlib
import resource
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from numba.core import event

from blobflow.runtime.jit.llvm import IS_X86, LANES
from support.processes import in_new_process

KERNELS = """
from blobflow.runtime.jit.decorators import jit

@jit
def scaled(x):
    return FACTOR * x

@jit
def task(out):
    out[0] = FACTOR
"""

DAMAGE = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "one bit": lambda data: data[: len(data) // 3] + bytes([data[len(data) // 3] ^ 1]) + data[len(data) // 3 + 1 :],
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("BLOBFLOW_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    Path("kernels.py").write_text(KERNELS)


@contextlib.contextmanager
def compilations():
    with event.install_recorder("numba:run_pass") as recorder:
        yield recorder.buffer


def run(factor=3):
    """Runs both kernels, as a new process would. Returns whether either had to be compiled."""
    module = sys.modules["cached_kernels"] = types.ModuleType("cached_kernels")
    module.__file__, module.FACTOR = str(Path("kernels.py").absolute()), factor
    exec(compile(KERNELS, module.__file__, "exec"), vars(module))
    with compilations() as passes:
        assert (module.scaled(5), module.scaled(0.5)) == (5 * factor, 0.5 * factor)
        module.task(out := np.zeros(1, np.int64))
    assert out[0] == factor
    return bool(passes)


def entries():
    return sorted(Path().rglob("*.nbc"))


def test_a_damaged_entry_is_compiled_again_and_replaced():
    assert run() and not run() and len(entries()) == 3
    for kind, damage in DAMAGE.items():
        for entry in entries():
            entry.write_bytes(damage(entry.read_bytes()))
        assert run() and not run(), kind


def test_an_entry_under_another_name_is_not_loaded():
    run()
    contents = [entry.read_bytes() for entry in entries()]
    for entry, content in zip(entries(), contents[1:] + contents[:1], strict=True):
        entry.write_bytes(content)
    assert run() and not run()


def test_a_full_disk_leaves_nothing_and_costs_only_the_next_start():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        assert run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path for path in Path().rglob("*") if path.is_file()] == [Path("kernels.py")]
    assert run() and not run()


def test_a_read_only_installation_uses_the_cache_folder_or_none():
    Path("__pycache__").touch()  # permissions do not stop root
    Path("cache").touch()
    assert run() and run()
    Path("cache").unlink()
    assert run() and not run()
    assert {entry.parent for entry in entries()} == {Path("cache/kernels")}


def test_a_constant_of_the_module_is_part_of_the_key():
    assert [run(3), run(4), run(3), run(4)] == [True, True, False, False]


@pytest.mark.skipif(not IS_X86 or LANES < 8, reason="it needs two of x86's vector widths")
def test_two_kinds_of_cpu_share_a_cache(tmp_path):
    Path("width.py").write_text("""
import ctypes
from blobflow.runtime.jit import emitter, llvm
from blobflow.runtime.jit.decorators import jit

@jit
def lanes():
    return llvm.LANES

written = []
write = lambda symbol: written.append(1) or emitter.write_function(symbol, 0, lambda: emitter.constant(llvm.LANES))
assert ctypes.CFUNCTYPE(ctypes.c_int64)(llvm.function_address("lanes", "", write))() == lanes()
assert len(written) == len(lanes.stats.cache_misses)
print(lanes(), len(written))
""")

    def on(name, features):
        cpu = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path / "shared")}
        return in_new_process([str(tmp_path / "width.py")], **cpu)

    assert [on("haswell", "+avx"), on("x86-64", ""), on("haswell", "+avx")] == ["8 1\n", "4 1\n", "8 0\n"]
