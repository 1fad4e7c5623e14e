"""Launches CUDA kernels that process a table of jobs, each of which refers to memory by address."""

import ctypes
import functools
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blobflow.runtime.devices import Device, Gpu
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array

_THREADS, _MOST_ACROSS, _MOST_JOBS = 256, 1024, 65535


def address_of(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


def locate_strings(strings: Sequence[bytes]) -> tuple[Array, Array]:
    """The address and the length of each string. The first array keeps the strings alive."""
    pointers: Any = (ctypes.c_char_p * len(strings))()
    pointers[:] = strings
    return np.frombuffer(pointers, np.int64), np.fromiter(map(len, strings), np.int64, len(strings))


def host_array_at(address: int, size: int, dtype: DType) -> Array:
    """A flat view of host memory, which the caller keeps alive."""
    interface = {"version": 3, "data": (address, False), "shape": (size,), "typestr": dtype.str}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def left_to_host(device: Device) -> bool:
    """Whether to run a kernel's host version instead of launching it on `device`.

    That is so for the CPU, and for a simulated GPU, whose queued work this first waits for.
    """
    if isinstance(device, Gpu):
        if device.runs_cuda:
            return False
        for stream in (device.copy_stream, device.compute_stream):
            device.finish(device.record(stream))
    return True


def launch(gpu: Device, source: Path | str, name: str, jobs: int, threads: int, *arguments: Array | int) -> None:
    """Queues `name(jobs, *arguments)` on the current stream, with a job along y and about `threads` along x.

    `source` is a file of CUDA C, or such text.
    """
    assert isinstance(gpu, Gpu)
    grid = min(int(threads) // _THREADS + 1, _MOST_ACROSS), min(jobs, _MOST_JOBS)
    typed = tuple(np.int64(item) if isinstance(item, int) else item for item in (jobs, *arguments))
    gpu.cuda_kernel(_text(source) if isinstance(source, Path) else source, name)(grid, (_THREADS,), typed)


@functools.cache
def _text(source: Path) -> str:
    return source.read_text()
