"""An S3 server on loopback: SeaweedFS, whose `weed` must be on the PATH."""

import contextlib
import json
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from blobflow.tools.bench.harness import Skip, imported

BUCKET, _KEY, _SECRET = "data", "local", "local-secret"
_START_SECONDS = 120


def environment(port: int) -> dict[str, str]:
    """The variables with which a client uses the server at this port, and never looks for credentials elsewhere."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_METADATA_ENDPOINT": f"http://127.0.0.1:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "no_proxy": "127.0.0.1",
    }


def bucket_at(port: int) -> Any:
    """Returns obstore's store for the bucket."""
    endpoint = f"http://127.0.0.1:{port}"
    return imported("obstore.store", "obstore").S3Store(
        BUCKET,
        endpoint=endpoint,
        aws_endpoint_url_s3=endpoint,
        metadata_endpoint=endpoint,
        access_key_id=_KEY,
        secret_access_key=_SECRET,
        region="us-east-1",
        client_options={"allow_http": True},
    )


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def local_s3() -> Iterator[int]:
    """Runs a server that has one bucket and checks signatures, and yields its port."""
    if not (weed := shutil.which("weed")):
        raise Skip("SeaweedFS is not installed")
    imported("obstore", "obstore")
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    user = {"name": _KEY, "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}], "actions": ["Admin"]}
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "wb") as log:
        Path(folder, "s3.json").write_text(json.dumps({"identities": [user]}))
        command = [weed, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += [f"-dir={folder}", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-master.peers=none"]
        command += [f"-{part}.localSocket={folder}/{part}.sock" for part in ("s3", "filer")]
        command += ["-volume.max=64", "-volume.minFreeSpace=0", "-master.volumeSizeLimitMB=1024"]
        command += [f"-{name}={port}" for name, port in ports.items()]
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env={"HOME": folder})
        try:
            _wait_for(server, ports["s3.port"], Path(folder, "log"))
            yield ports["s3.port"]
        finally:
            server.kill()
            server.wait()
            for port in ports.values():  # it has no option for where these go
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()


def _wait_for(server: subprocess.Popen[bytes], port: int, log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection(("127.0.0.1", port)).close()
        except OSError:
            time.sleep(0.1)
        else:
            bucket_at(port).put("ready", b"!")  # which makes the bucket
            return
    raise RuntimeError(f"SeaweedFS did not start: {log.read_text()[-2000:]}")
