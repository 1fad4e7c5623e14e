import tempfile

import pytest


@pytest.fixture
def address(monkeypatch):
    """A Unix socket's, with a path that is short wherever the tests run. No token or proxy is set."""
    pytest.importorskip("grpc")
    for name in ("BLOBFLOW_TOKEN", "grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    with tempfile.TemporaryDirectory() as folder:
        yield f"unix:{folder}/feed"
