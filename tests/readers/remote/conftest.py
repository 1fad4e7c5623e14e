import json
import os

import pytest

from blobflow.readers.io.remote import client
from blobflow.tools.bench.harness import Skip
from blobflow.tools.bench.loading.remote.local_s3 import BUCKET, bucket_at, environment, local_s3
from support.servers import Place, Server


@pytest.fixture(autouse=True)
def only_loopback(tmp_path, monkeypatch):
    """Gives each test an empty cache and quick retries, and none of the machine's credentials or proxies."""
    pytest.importorskip("urllib3")
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name, file in {"AWS_CONFIG_FILE": "config", "AWS_SHARED_CREDENTIALS_FILE": "credentials"}.items():
        monkeypatch.setenv(name, str(tmp_path / file))
    monkeypatch.setattr(client, "_FIRST_DELAY", 0.001)
    monkeypatch.chdir(tmp_path)
    # Compiled kernels stay in the session's cache.
    (downloads := tmp_path / "cache").mkdir()
    for module in ("io.remote.cache", "remote.counts"):
        monkeypatch.setattr(f"blobflow.readers.{module}.cache_path", downloads.joinpath)
    return downloads


@pytest.fixture(scope="session")
def s3_port():
    try:
        with local_s3() as port:
            yield port
    except Skip as reason:
        pytest.skip(str(reason))


@pytest.fixture
def web():
    with Server() as server:
        yield Place(server, server.url, server.files.__setitem__)


@pytest.fixture
def s3(s3_port, tmp_path, monkeypatch):
    """A folder of a real S3 server's bucket, behind a proxy that can misbehave."""
    bucket, folder = bucket_at(s3_port), tmp_path.name
    with Server(upstream=s3_port) as server:
        for name, value in environment(server.server_port).items():
            monkeypatch.setenv(name, value)
        yield Place(server, f"s3://{BUCKET}/{folder}", lambda key, data: bucket.put(f"{folder}/{key}", data))


@pytest.fixture
def gs(monkeypatch):
    """A stand-in for Google Cloud Storage, with an account that asks nobody for a token."""
    pytest.importorskip("obstore")
    with Server() as server:
        account = dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
        account |= {"gcs_base_url": server.url, "disable_oauth": True}
        monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
        monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, f"127.0.0.1:{server.server_port}")
        yield Place(server, "gs://data", lambda key, data: server.files.update({f"data/{key}": data}))


@pytest.fixture(params=["web", "s3", "gs"])
def place(request):
    return request.getfixturevalue(request.param)
