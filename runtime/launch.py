"""Starts CUDA kernels that work through a table of jobs, and so reach memory by address."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from blobflow.runtime.devices import Device
from blobflow.runtime.values import Array

OPTIONS = ("--fmad=false",)  # so that both devices round alike
_THREADS, _MOST_ACROSS, _MOST_JOBS = 256, 1024, 65535


def address_of(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


def launch(gpu: Device, source: Path, name: str, jobs: int, threads: int, *arguments: Array | int) -> None:
    """Queues `name(jobs, *arguments)` on the current stream, with a job along y and about `threads` along x."""
    grid = min(int(threads) // _THREADS + 1, _MOST_ACROSS), min(jobs, _MOST_JOBS)
    _kernel(gpu.xp, source, name)(grid, (_THREADS,), (jobs, *arguments))


@functools.lru_cache(maxsize=64)
def _kernel(xp: Any, source: Path, name: str) -> Any:
    return xp.RawKernel(source.read_text(), name, options=OPTIONS)
