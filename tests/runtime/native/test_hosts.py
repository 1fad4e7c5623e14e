"""Native kernels on other numbers of threads, in new and forked processes, and on other processors."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from blobflow.runtime.jit import llvm
from blobflow.runtime.native.thread_pool import thread_count
from support.native import normal, results, use_threads
from support.nets import op
from support.processes import in_new_process

LAYERS = [op("Conv", "x w", "y", kernel=3, pad=1), *[op("Conv", "y w", "y", kernel=3, pad=1), op("Tanh", "y", "y")] * 2]
LAYER_FEEDS = normal(x=(2, 70, 17, 17), w=(70, 70, 3, 3))


@pytest.fixture(autouse=True)
def three_threads(monkeypatch, launches):
    use_threads(monkeypatch, 3)


def test_no_bit_depends_on_the_threads(monkeypatch):
    want = results(LAYERS, LAYER_FEEDS)["y"]
    with ThreadPoolExecutor(8) as pool:
        assert all(np.array_equal(got["y"], want) for got in pool.map(results, [LAYERS] * 32, [LAYER_FEEDS] * 32))
    use_threads(monkeypatch, 1)
    assert np.array_equal(results(LAYERS, LAYER_FEEDS)["y"], want)


@pytest.mark.parametrize(("asked", "most"), [("1", 1), ("1,4", 1), ("0", 4), ("many", 4), ("900", 4), ("3", 3)])
def test_thread_count(monkeypatch, asked, most):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 4, 5}, raising=False)
    monkeypatch.setattr("blobflow.runtime.transforms.sample_context.cpu_quota", lambda: 64)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert thread_count() == most


def run_case(name):
    return f"""
import os, sys, threading, blobflow as bf
from support.conformance import DATA, Recorded
case, ws = Recorded.load(DATA / "nets" / "{name}.npz"), bf.Workspace()
case.prepare(ws)
def run():
    case.assert_matches(ws.run(case.net, fetch=case.outputs))
run()
"""


def test_a_net_does_not_load_numba():
    assert in_new_process(["-c", run_case("dlrm") + "run(); run(); print('numba' in sys.modules)"]) == "False\n"


def test_a_forked_child_gets_helpers_of_its_own():
    code = """
if not os.fork():
    run()
    from blobflow.runtime.native.thread_pool import thread_count
    os._exit((threading.active_count() > 1) != (thread_count() > 1))
print(os.wait()[1])
"""
    assert in_new_process(["-c", run_case("squeezenet") + code]) == "0\n"


@pytest.mark.skipif(not llvm.IS_X86, reason="these are x86's vectors")
@pytest.mark.parametrize(("cpu", "features"), [("x86-64", ""), ("haswell", "+avx,+avx2,+fma")], ids=["SSE2", "AVX2"])
def test_narrower_vectors(cpu, features):
    if features and llvm.LANES < 16:
        pytest.skip("this processor has nothing wider")
    code = "".join(map(run_case, ("mobilenet_v2", "alexnet", "style_transfer")))
    code += "from blobflow.runtime.jit.llvm import LANES; print(LANES)"
    assert in_new_process(["-c", code], NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features) == (
        "8\n" if features else "4\n"
    )


FOR_ARM = """
from llvmlite import binding
binding.initialize_all_targets(), binding.initialize_all_asmprinters()
binding.get_process_triple = lambda: "aarch64-unknown-linux-gnu"
from blobflow.runtime.jit import llvm
from blobflow.runtime.native.launch import Launch
assembly = dict[str, str]()

def function_address(name, identity, write):
    assembly[name] = llvm._machine().emit_assembly(llvm.optimized(write(name), llvm._machine()))
    return 1

llvm.function_address, Launch.run = function_address, lambda *arguments: None  # so the plain operators run
"""


def test_kernels_compile_to_neon_vectors():
    code = FOR_ARM + run_case("mobilenet_v2")
    code += "print(sorted(name for name, text in assembly.items() if 'fmla\\tv' in text and '.4s' in text))"
    found = in_new_process(["-c", code], NUMBA_CPU_NAME="neoverse-n1", NUMBA_CPU_FEATURES="+neon")
    assert "'multiply'" in found and "'slide'" in found
