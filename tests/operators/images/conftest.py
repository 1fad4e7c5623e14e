import shutil

import pytest

from support import nvjpeg as stubbed_nvjpeg
from support.images import cuda_as_plain_cpp as cuda_as_plain_cpp


@pytest.fixture
def nvjpeg(monkeypatch):
    """Puts a stub in the place of nvJPEG, for the simulated GPU or the stubbed driver, and gives its state."""
    if not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    library = stubbed_nvjpeg.install(monkeypatch)
    yield library
    assert not library.errors
