import functools
import gc
import signal

import pytest
from hypothesis import HealthCheck, settings

import blobflow as bf
from blobflow.readers.formats.parsing import pieces
from blobflow.runtime import devices
from support import native, stubbed
from support.simulated import SimulatedGpu

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell starts its background jobs with SIGINT ignored, which the tests of Ctrl-C and their children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BLOBFLOW_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def parse_by_kernels(monkeypatch):
    """Otherwise Python would read the first records of each format, whichever test they belong to."""
    monkeypatch.setattr(pieces, "PLAIN_SECONDS", 0)


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Hides what earlier modules have imported and cached from the garbage collector, which many tests call."""
    gc.collect()
    gc.freeze()


@functools.cache
def why_no_gpu():
    try:
        devices.get_device("gpu:0")
    except bf.DeviceError as error:
        return error.message
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())


@pytest.fixture
def simulated(monkeypatch):
    """Puts a simulated GPU in the place of every real one, and gives the first."""
    monkeypatch.setattr(devices, "_gpus", {})
    monkeypatch.setattr(devices, "open_gpu", SimulatedGpu)
    return devices.get_device("gpu:0")


@pytest.fixture
def driver(monkeypatch):
    """Puts stubs in the place of CuPy and the CUDA driver, with two GPUs, and gives the driver's state."""
    with stubbed.installed(monkeypatch) as driver:
        yield driver


@pytest.fixture(params=["cpu", "simulated", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    """A device string for the CPU, a simulated GPU and a real one."""
    if request.param == "simulated":
        request.getfixturevalue("simulated")
    return "cpu" if request.param == "cpu" else "gpu"


@pytest.fixture
def launches(monkeypatch):
    """Has any amount of work on the CPU compiled at its first run, and records what the launches do."""
    return native.watch(monkeypatch)
