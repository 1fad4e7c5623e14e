"""Compiles LLVM IR to machine code for the host, through llvmlite, the binding on which Numba is built.

A net's kernels skip Numba's front end, which takes half a second to load and as long again for each kernel.
"""

import functools
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from blobflow.runtime.jit.kernel_cache import KernelCache
from blobflow.runtime.threads.forks import hold_over_forks
from blobflow.runtime.threads.pool import shielded

TRIPLE = binding.get_process_triple()
# Numba's settings choose the processor for these kernels too.
CPU_NAME = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
_HOST_FEATURES = "" if CPU_NAME == "generic" else binding.get_host_cpu_features().flatten()
FEATURES = os.environ.get("NUMBA_CPU_FEATURES", _HOST_FEATURES)
IS_X86 = TRIPLE.startswith("x86_64")


def has_feature(name: str) -> bool:
    return f"+{name}" in FEATURES.split(",")


LANES = 16 if has_feature("avx512f") else 8 if has_feature("avx") else 4  # floats in a vector register
REGISTERS = 16 if IS_X86 and LANES < 16 else 32
HAS_BFLOAT16 = has_feature("avx512bf16")
HAS_FLOAT16 = has_feature("f16c") or not IS_X86  # without it, LLVM would call a library function that may be missing

_lock = threading.RLock()
hold_over_forks(_lock, outermost=True)
_addresses: dict[str, int] = {}


@functools.cache
def _machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(TRIPLE)
    return target.create_target_machine(CPU_NAME, FEATURES, opt=2, codemodel="jitdefault", jit=True)


@functools.cache
def _engine() -> Any:
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
    engine.close = lambda: None  # the pool's threads may still run its code while the interpreter exits
    return engine


def optimized(source: str, machine: Any) -> Any:
    """Parses IR, and runs the few passes that it needs: kernels are written with their vectors and unrolling."""
    module = binding.parse_assembly(source, binding.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=1)))
    return module


def function_address(name: str, identity: str, write: Callable[[str], str]) -> int:
    """Returns the address of a function, from the disk cache or else compiled from the IR `write(symbol)`.

    `identity` must cover all that the IR depends on.
    """
    key = repr((identity, TRIPLE, CPU_NAME, FEATURES, llvmlite.__version__))
    symbol = f"{name}_{hashlib.sha256(key.encode()).hexdigest()[:24]}"

    def load() -> int:
        with _lock:
            if symbol not in _addresses:
                cache, engine = KernelCache(name, Path(__file__)), _engine()
                if (code := cache.load(key)) is None:
                    cache.save(key, code := _machine().emit_object(optimized(write(symbol), _machine())))
                engine.add_object_file(binding.ObjectFileRef.from_data(code))
                engine.finalize_object()
                _addresses[symbol] = engine.get_function_address(symbol)
            return _addresses[symbol]

    return shielded(load)
