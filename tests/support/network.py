"""What the tests of queues between processes share."""

import contextlib
import shlex
import shutil
import socket
import subprocess
import threading

import pytest

import blobflow as bf

PATIENCE = 60  # seconds for what must happen, on a busy machine too


def with_queue(capacity=100, num_blobs=1, name="q"):
    net, ws = bf.Net(), bf.Workspace()
    net.CreateBlobsQueue(capacity=capacity, num_blobs=num_blobs, name=name)
    ws.run(net)
    return ws


def self_signed(folder):
    """Makes a certificate for localhost, and its key."""
    if not shutil.which("openssl"):
        pytest.skip("it needs the openssl command")
    pair = {"certificate": folder / "cert.pem", "key": folder / "key.pem"}
    request = shlex.split("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost")
    files = ["-addext", "subjectAltName=DNS:localhost", "-keyout", pair["key"], "-out", pair["certificate"]]
    subprocess.run([*request, *files], check=True, capture_output=True)
    return pair


def described(blob):
    if isinstance(blob, bf.LoDTensor):
        return described(blob.data), [level.tolist() for level in blob.lod]
    return blob if isinstance(blob, bytes) else (blob.dtype, blob.shape, blob.tolist())


def drained(queue):
    """The first blob of each entry up to the end, and the exception that ended them."""
    blobs = []
    try:
        while True:
            blobs.append(queue.get(PATIENCE)[0])
    except bf.Error as error:
        return blobs, error


class Proxy(contextlib.ExitStack):
    """Forwards one Unix socket to another. `budget(is_request)` gives the bytes after which a connection is cut."""

    def __init__(self, address, budget):
        super().__init__()
        self.address, self.cuts, self._budget = f"{address}.proxy", 0, budget
        self._target = address.removeprefix("unix:")
        server = self.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(f"{self._target}.proxy")
        server.listen()
        self.callback(server.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, args=[server], daemon=True).start()

    def _accept(self, server):
        with contextlib.suppress(OSError):
            while True:
                near, far = self.enter_context(server.accept()[0]), self.enter_context(socket.socket(socket.AF_UNIX))
                far.connect(self._target)
                for pipe in ((near, far, self._budget(True)), (far, near, self._budget(False))):
                    threading.Thread(target=self._forward, args=pipe, daemon=True).start()

    def _forward(self, source, sink, left):
        with contextlib.suppress(OSError):
            while left and (data := source.recv(min(left, 1 << 16))):
                sink.sendall(data)
                left -= len(data)
        self.cuts += not left
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
