"""Stand-ins for `./run gpu --rehearse`, which puts this folder on PYTHONPATH so that every process loads them at start.

blobflow gets the simulated GPU, and PyTorch runs on the CPU. PyTorch's CUDA-only calls go to mocks that check their
names and signatures, and nvImageCodec is replaced by libjpeg.
"""

import functools
import importlib.machinery
import sys
import types
from unittest import mock

from blobflow.runtime import devices
from blobflow.tools.bench import gpu_access
from support.simulated import SimulatedGpu


class CupyStream:
    ptr = 1

    def __init__(self, non_blocking):
        pass


class CupyEvent:
    def __init__(self, block, disable_timing):
        pass

    def record(self, stream):
        assert isinstance(stream, CupyStream)

    def synchronize(self):
        pass


@functools.cache
def cuda_torch(original=gpu_access.cuda_torch):
    torch = gpu_access.imported("torch", "PyTorch")
    torch.set_num_threads(1)  # the sizes are tiny, and idle threads spin
    torch.cuda.synchronize = lambda device=None: None
    torch.from_dlpack = lambda array: torch.from_numpy(array.get())
    torch.compile = functools.partial(torch.compile, backend="eager")  # traces the net, but builds no C++
    with mock.patch.object(torch.cuda, "is_available", return_value=True):
        return original()


def torch_graph(work, original=gpu_access.torch_graph):
    """A mocked graph replays nothing, so after one replay the work itself takes its place."""
    import torch

    mocks = {name: mock.create_autospec(getattr(torch.cuda, name)) for name in ("Stream", "CUDAGraph", "graph")}
    mocks["stream"] = mock.create_autospec(torch.cuda.stream)
    mocks["current_stream"] = mock.create_autospec(torch.cuda.current_stream, return_value=mocks["Stream"].return_value)
    mocks["graph"].return_value.__exit__.return_value = False
    with mock.patch.multiple(torch.cuda, **mocks):
        original(work)()
    return work


class Decoder:
    def __init__(self, device_id, max_num_cpu_threads, backends):
        pass

    def decode(self, sources, cuda_stream):
        import simplejpeg

        return [types.SimpleNamespace(cpu=functools.partial(simplejpeg.decode_jpeg, data)) for data in sources]


nvimgcodec = types.ModuleType("nvidia.nvimgcodec")
nvimgcodec.__spec__ = importlib.machinery.ModuleSpec(nvimgcodec.__name__, None)
nvimgcodec.Decoder = Decoder
nvimgcodec.Backend = lambda backend_kind, load_hint=1.0: backend_kind
nvimgcodec.BackendKind = types.SimpleNamespace(HW_GPU_ONLY="hardware", CPU_ONLY="cpu")

sys.modules[nvimgcodec.__name__] = nvimgcodec
devices.open_gpu = SimulatedGpu
gpu_access.cupy_cuda = lambda: types.SimpleNamespace(Stream=CupyStream, Event=CupyEvent)
gpu_access.TORCH_DEVICE, gpu_access.cuda_torch, gpu_access.torch_graph = "cpu", cuda_torch, torch_graph
