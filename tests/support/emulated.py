"""A simulated GPU that also runs CUDA sources, compiled as plain C++ for a grid of one thread."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from blobflow.operators.kernels.gpu import cudnn_plans
from blobflow.operators.kernels.gpu.per_operator import linear_kernels
from blobflow.runtime import devices
from support.simulated import SimulatedArray, SimulatedGpu

_PRELUDE = """
#include <math.h>
#include <string.h>
#define __global__
#define __device__
#define __shared__ static
#define __syncthreads()
static const struct { unsigned x, y; } gridDim{1, 1}, blockDim{1, 1}, blockIdx{0, 0}, threadIdx{0, 0};
"""


@functools.cache
def _compiled(source):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernels.so")
        command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=_PRELUDE + source, text=True, check=True)
        return ctypes.CDLL(library)


def _argument(value):
    if isinstance(value, SimulatedArray):
        return ctypes.c_void_p(value.data.ptr)
    return np.ctypeslib.as_ctypes_type(value.dtype)(value.item())


class EmulatedGpu(SimulatedGpu):
    runs_cuda = True
    compute_capability = 90

    def cuda_kernel(self, source, name):
        def launch(grid, block, arguments):
            function = getattr(_compiled(source), name)
            # The memory is held, since here a freed block may be unmapped before the work has run.
            held = [argument.memory for argument in arguments if isinstance(argument, SimulatedArray)]
            converted = list(map(_argument, arguments))
            self.enqueue(self.current, lambda: (function(*converted), held))

        return launch


def widened(memory):
    """A host array of any storage type as float32."""
    return (memory.astype(np.uint32) << 16).view(np.float32) if memory.dtype == np.uint16 else memory.astype(np.float32)


def store(memory, values):
    """Rounds values into a host array of any storage type."""
    if memory.dtype == np.uint16:
        bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
        values = np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    memory[...] = values.reshape(memory.shape)


class EmulatedCublas:
    def __init__(self):
        self.dtypes = set()  # of the operands and results so far

    def multiply(self, a, b, y, left, right, precision):
        gpu, (a, b, y) = y._gpu, (x.memory for x in (a, b, y))
        self.dtypes |= {a.dtype, b.dtype, y.dtype}

        def work():
            p, q = (widened(x).reshape(*each[:3]) for x, each in ((a, left), (b, right)))
            store(y, (p.swapaxes(1, 2) if left.transposed else p) @ (q.swapaxes(1, 2) if right.transposed else q))

        gpu.enqueue(gpu.current, work)


class AttentionGraph(mock.MagicMock):
    """A cuDNN graph of one attention, which it computes from the addresses, sizes and strides that it is given."""

    def tensor(self, dim, stride, data_type):
        tensor = types.SimpleNamespace(dim=dim, stride=stride, data_type=data_type)
        tensor.get_uid = lambda: id(tensor)
        for name in ("output", "data_type", "dim", "stride"):
            setattr(tensor, f"set_{name}", lambda value, name=name: (setattr(tensor, name, value), tensor)[1])
        return tensor

    def sdpa(self, q, k, v, generate_stats, attn_scale, bias):
        if q.dim[3] % 8:
            raise ValueError("hidden_dim should be multiple of 8")
        self.parts = q, k, v, bias, self.tensor(None, None, None), attn_scale
        assert q.stride[3] == k.stride[3] == v.stride[3] == 1 and (not bias or bias.dim[2:] == [q.dim[2], k.dim[2]])
        return self.parts[4], None

    def get_workspace_size(self):
        return 0

    def execute(self, addresses, workspace, handle):
        def array(x):
            size = 1 + sum((count - 1) * stride for count, stride in zip(x.dim, x.stride, strict=True))
            flat = np.frombuffer((ctypes.c_uint16 * size).from_address(addresses[id(x)]), x.data_type)
            return np.lib.stride_tricks.as_strided(flat, x.dim, [2 * stride for stride in x.stride])

        def work():
            q, k, v, bias = (widened(array(x)) if x else 0 for x in self.parts[:4])
            scores = q @ k.swapaxes(2, 3) * self.parts[5] + bias
            weights = np.exp(scores - scores.max(3, keepdims=True))
            store(array(self.parts[4]), weights / weights.sum(3, keepdims=True) @ v)

        gpu = devices.get_device("gpu:0")
        gpu.enqueue(gpu.current, work)


def emulate(monkeypatch, cublas=None):
    """Makes each GPU an emulated one, without cuDNN."""
    if not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    monkeypatch.setattr(devices, "_gpus", {})
    monkeypatch.setattr(devices, "open_gpu", EmulatedGpu)
    monkeypatch.setattr(cudnn_plans, "_library", lambda gpu: None)
    monkeypatch.setattr(linear_kernels, "_cublas", lambda gpu: cublas)


def emulate_attention(monkeypatch):
    """Gives the emulated GPU a cuDNN that has only attention."""
    types_ = types.SimpleNamespace(FLOAT=np.float32, HALF=np.float16, BFLOAT16=np.uint16)
    cudnn = mock.Mock(pygraph=lambda **_: AttentionGraph(), data_type=types_, cudnnGraphNotSupportedError=KeyError)
    monkeypatch.setattr(cudnn_plans, "_library", lambda gpu: (cudnn, None))
    vars(devices.get_device("gpu:0").xp)["cuda"] = mock.Mock()
