"""Measures the processor's float32 peak with a loop of independent fused multiply-adds."""

import platform
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
from llvmlite import binding, ir
from numba.extending import intrinsic

from blobflow.runtime.jit.numba_internals import cgutils

_FEATURES = binding.get_host_cpu_features()
_LANES = 16 if _FEATURES.get("avx512f") else 8 if _FEATURES.get("avx") else 4
# Enough dependency chains to hide the instruction's latency, and few enough to stay in registers.
_CHAINS = 12 if platform.machine() in ("x86_64", "AMD64") else 24
_STEPS = 5_000_000  # about 10 ms


def _chains(typing_context: Any, steps: Any, factor: Any) -> Any:
    """Repeats `x = x * factor + factor` on each chain, and returns a sum so that the loop is not optimised away."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, first = ir.VectorType(ir.FloatType(), _LANES), ir.IntType(32)(0)
        name, kind = f"llvm.fmuladd.v{_LANES}f32", ir.FunctionType(vector, [vector] * 3)
        multiply_add = cgutils.get_or_insert_function(builder.module, kind, name)
        factors = vector(None)
        for lane in range(_LANES):
            factors = builder.insert_element(factors, arguments[1], first.type(lane))
        chains = [cgutils.alloca_once_value(builder, vector([float(start)] * _LANES)) for start in range(_CHAINS)]
        with cgutils.for_range(builder, arguments[0]):
            for chain in chains:
                builder.store(builder.call(multiply_add, [builder.load(chain), factors, factors]), chain)
        total = ir.FloatType()(0)
        for chain in chains:
            for lane in range(_LANES):
                total = builder.fadd(total, builder.extract_element(builder.load(chain), first.type(lane)))
        return total

    return numba.float32(numba.int64, numba.float32), generate


def peak_flops(threads: int, seconds: float) -> float:
    """Returns the FLOPs a second of `threads` threads together, as the best of the rounds that fit in `seconds`."""
    chains = intrinsic(_chains)
    loop = numba.njit("float32(int64, float32)", nogil=True)(lambda steps, factor: chains(steps, factor))
    times: list[float] = []
    with ThreadPoolExecutor(threads) as pool:
        while not times or sum(times) < seconds:
            start = time.perf_counter()
            list(pool.map(loop, [_STEPS] * threads, [0.5] * threads))
            times.append(time.perf_counter() - start)
    return 2 * _LANES * _CHAINS * _STEPS * threads / min(times)
