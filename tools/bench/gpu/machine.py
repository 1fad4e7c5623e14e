"""What a GPU run's figures depend on: the hardware, the driver, the libraries' versions and the commit."""

import contextlib
import ctypes.util
import datetime
import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path

from blobflow.runtime.transforms.sample_context import default_threads

# Without one of these a figure is missing, or comes from a slower fallback. Their names may end in a CUDA version.
_LIBRARIES = (
    *("numpy", "numba", "simplejpeg", "cupy", "nvmath-python", "nvidia-cublas", "nvidia-cudnn"),
    *("nvidia-cudnn-frontend", "nvidia-nvjpeg", "torch", "triton", "pillow", "nvidia-nvimgcodec", "nvidia-dali"),
)
_COMMAND_SECONDS = 10


def describe_machine() -> dict[str, str]:
    """Returns the machine's description without opening a GPU, so that a broken driver cannot hang the caller."""
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "commit": _output("git", "describe", "--always", "--dirty"),
        "GPU": _output("nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader"),
        "driver": _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "libnvcuvid, for hardware JPEG": ctypes.util.find_library("nvcuvid") or "not in the linker's cache",
        "CPU": _processor(),
        "cores": f"{os.cpu_count()}, of which blobflow uses {default_threads()}",
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        **_library_versions(),
    }


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_COMMAND_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return "unknown"
    return "; ".join(done.stdout.splitlines())


def _processor() -> str:
    with contextlib.suppress(OSError):
        if model := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return model[1]
    return platform.machine()


def _library_versions() -> dict[str, str]:
    versions: dict[str, str] = {}
    for package in importlib.metadata.distributions():  # the first of a name is the one that Python imports
        name = (package.name or "").lower().replace("_", "-")
        library = re.sub(r"-cu(da)?\d+x?$", "", name)
        versions.setdefault(library, package.version + (f" ({name})" if name != library else ""))
    return {library: versions.get(library, "not installed") for library in _LIBRARIES}
