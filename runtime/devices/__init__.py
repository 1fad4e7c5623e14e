"""Devices by name, and copies between them."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from blobflow.proto.errors import DeviceError
from blobflow.proto.tensors import STRING
from blobflow.runtime.devices.base import Cpu, Device
from blobflow.runtime.devices.gpu import Gpu
from blobflow.runtime.ir.values import Array, Checked, Handle, Ragged, Value
from blobflow.runtime.system.launchers import local_rank
from blobflow.runtime.threads.forks import install_fork_hooks, module_lock

__all__ = [
    "CPU",
    "Device",
    "Gpu",
    "MemoryLease",
    "device_name",
    "device_of",
    "get_device",
    "gpu_holding",
    "hand_out",
    "move",
]

CPU = Cpu()
_DLPACK_CUDA = 2
_gpus: dict[str, Gpu] = {}
_opening = module_lock()


def device_name(device: object) -> str:
    """The full name, "cpu" or "gpu:N", of what a user asks for. Plain "gpu" is this process's own."""
    text = str(device)  # a torch.device prints as one of these
    if text == "auto":
        try:
            return get_device(device_name("gpu")).name
        except DeviceError:
            return "cpu"
    if match := re.fullmatch(r"(?:gpu|cuda)(?::([0-9]{1,4}))?", text):
        return f"gpu:{int(match[1] or _own_gpu())}"
    if text != "cpu":
        raise DeviceError(f"unknown device {device!r}", 'use "cpu", "gpu", "gpu:N" or "auto"')
    return text


def _own_gpu() -> int:
    """A job's processes take a machine's GPUs in turn. One that is shown a single GPU takes that."""
    rank = local_rank()
    return rank and rank % (gpu_count() or 1)


def gpu_count() -> int:
    try:
        from blobflow.runtime.devices.cuda import device_count
    except ImportError:
        return 0
    return device_count()


def get_device(name: str) -> Device:
    """The device with this full name."""
    if name == "cpu":
        return CPU
    install_fork_hooks()
    with _opening:
        if name not in _gpus:
            _gpus[name] = open_gpu(int(name.removeprefix("gpu:")))
        _gpus[name].refuse_inherited()
        return _gpus[name]


class MemoryLease:
    """Returns GPU memory to the driver once a workspace and its executors, which share one lease, have all gone.

    An object's attributes are dropped in the order in which they were set, so each holder sets its lease last.
    """

    def __init__(self) -> None:
        self.devices: set[str | None] = set()  # the names of the devices that the holders have used
        self._gpus: Mapping[str, Gpu] = _gpus  # a module's globals may be gone when a finalizer runs

    def cancel(self) -> None:
        """Leaves the memory in the pool, for the next workspace."""
        self._gpus = {}

    def release(self) -> None:
        for name, gpu in tuple(self._gpus.items()):
            if name in self.devices:
                gpu.release_memory()

    def __del__(self) -> None:
        self.release()


def open_gpu(ordinal: int) -> Gpu:
    try:
        from blobflow.runtime.devices.cuda import Cuda
    except ImportError as error:
        cause = "CuPy is not installed" if error.name == "cupy" else f"CuPy does not load: {error}"
        hint = f'install blobflow with its "{_gpu_extra()}" extra, or use device "cpu"'
        raise DeviceError(f"cannot use GPU {ordinal}: {cause}", hint) from None
    return Cuda(ordinal)


def _gpu_extra() -> str:
    """The extra whose CUDA matches that of the user's PyTorch. The wheels of two CUDA versions overwrite each other."""
    cuda = getattr(sys.modules.get("torch.version"), "cuda", None)
    return "gpu-cuda12" if str(cuda).startswith("12.") else "gpu"


def device_of(array: Array) -> Device:
    if isinstance(array, np.ndarray):
        return CPU
    for gpu in tuple(_gpus.values()):
        if gpu.owns(array):
            return gpu
    raise TypeError(f"{type(array).__name__} is not an array")


def gpu_holding(foreign: Any) -> Gpu | None:
    """The GPU that any library's array is on, if it is on one."""
    if isinstance(foreign, np.ndarray) or not hasattr(foreign, "__dlpack_device__"):
        return None
    kind, ordinal = foreign.__dlpack_device__()
    device = get_device(f"gpu:{ordinal}") if kind == _DLPACK_CUDA else CPU
    return device if isinstance(device, Gpu) else None


def move(value: Value | None, device: Device) -> Checked:
    """The value on a device. Strings and handles stay on the host."""
    if isinstance(value, Ragged):
        return value.holding(move(value.data, device))
    if value is None or isinstance(value, bytes | Handle) or value.dtype == STRING or device.is_symbolic:
        return value
    source = device_of(value)
    if source is device:
        return value
    host = source.download(value)
    return device.replica(host) if isinstance(device, Gpu) else host


def hand_out_on(device: Device, value: Checked, copy: bool) -> Checked:
    """`hand_out`, on this device."""
    if device is CPU and type(value) is np.ndarray:
        return hand_out(value, copy)
    if isinstance(value, Ragged):
        return value.holding(hand_out_on(device, value.data, copy))
    moved = move(value, device)
    # What was moved is new, but a GPU keeps the copy that it makes of a read-only array.
    return hand_out(moved, copy if moved is value else type(value) is np.ndarray and not value.flags.writeable)


def hand_out(value: Array | Ragged | bytes, copy: bool) -> Checked:
    """The value for a user to keep, on the device where it is. Copy one that anything else refers to."""
    if isinstance(value, np.ndarray):
        return value.copy() if copy or not (value.flags.writeable and value.flags.c_contiguous) else value
    if isinstance(value, Ragged):
        return value.holding(hand_out(value.data, copy))
    if isinstance(value, bytes):
        return value
    device = device_of(value)
    if copy:
        with device.computing():
            value = value.copy()
    return device.hand_out(value)
