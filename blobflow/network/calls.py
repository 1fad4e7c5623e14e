"""One streaming gRPC call, made by this process or, on behalf of a forked one, by a relay process.

gRPC hangs or aborts in the child of a process that has used it, and `multiprocessing` forks by default on Linux. So
such a child runs this file as a new program, and passes it a socket for each call. The file imports nothing of
blobflow's, so that it starts quickly.
"""

import contextlib
import ctypes
import json
import os
import select
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

_SIZE = struct.Struct("<I")
_REPLY, _STATUS = b"r", b"s"  # the first byte of a frame from the relay
_PARENT_POLL_SECONDS = 0.1
_SEND_BUFFER_BYTES = 2 << 20  # the system may allow less


class CallOptions(NamedTuple):
    target: str
    channel_options: dict[str, Any]
    is_secure: bool
    roots: str | None  # the certificates to trust, in PEM format; None for the public ones
    authorization: str
    method: str
    timeout: float | None


class CallError(Exception):
    """A call has ended with a status other than OK."""

    def __init__(self, status: str, details: str) -> None:
        super().__init__(status, details)
        self.status, self.details = status, details


class DirectCall:
    """Sends serialized requests from a thread of gRPC's. Iterating yields the serialized replies."""

    def __init__(self, options: CallOptions, requests: Iterator[bytes]) -> None:
        import grpc

        self._grpc, settings = grpc, list(options.channel_options.items())
        if options.is_secure:
            credentials = grpc.ssl_channel_credentials(options.roots and options.roots.encode())
            self._channel = grpc.secure_channel(options.target, credentials, settings)
        else:
            self._channel = grpc.insecure_channel(options.target, settings)
        metadata = [("authorization", options.authorization)] if options.authorization else []
        self._target = options.target
        self._replies = self._channel.stream_stream(options.method)(requests, options.timeout, metadata)

    def __iter__(self) -> Iterator[bytes]:
        try:
            for number, reply in enumerate(self._replies):
                if not number and reply and self._target.startswith("unix:"):  # a ping's reply is empty
                    _widen_send_buffers(unquote_to_bytes(self._target.removeprefix("unix:")))
                yield reply
        except self._grpc.RpcError as error:
            raise CallError(error.code().name, error.details() or "") from None

    def cancel(self) -> None:
        """Ends the iteration. Any thread may call it."""
        self._replies.cancel()

    def close(self) -> None:
        self._channel.close()


def _widen_send_buffers(path: bytes) -> None:
    """Lets this process's connections to a Unix socket hold a whole request, and not wake both sides for each part.

    Unlike TCP's, such a buffer does not grow by itself, and gRPC has no setting for it. The C library is called because
    a Python socket would change the blocking mode of each descriptor that it wraps.
    """
    libc, size = ctypes.CDLL(None), ctypes.c_int(_SEND_BUFFER_BYTES)

    def peer_of(descriptor: int) -> bytes | None:
        address, length = ctypes.create_string_buffer(128), ctypes.c_int(128)
        return None if libc.getpeername(descriptor, address, ctypes.byref(length)) else address.raw

    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        probe.connect(path)
        server = peer_of(probe.fileno())  # the name that it was bound to, which may not be `path`
        for descriptor in map(int, os.listdir("/dev/fd")):
            if server and peer_of(descriptor) == server:
                libc.setsockopt(descriptor, socket.SOL_SOCKET, socket.SO_SNDBUF, ctypes.byref(size), 4)


class Relay:
    """A process that makes calls for this one, and exits with it."""

    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        command = [sys.executable, "-P", __file__, str(os.getpid())]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with theirs:  # in a session of its own, it does not get the terminal's Ctrl-C
            self.process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=environment, start_new_session=True
            )

    def open_socket(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(ConnectionError):  # if the relay has died, the call finds its socket closed
            socket.send_fds(self._control, [b"c"], [theirs.fileno()])
        ours.setblocking(True)
        return ours


class RelayedCall:
    """A DirectCall in a relay."""

    def __init__(self, options: CallOptions, requests: Iterator[bytes], relay: Relay) -> None:
        self._socket = relay.open_socket()
        frames = chain([json.dumps(options).encode()], requests)
        threading.Thread(target=_send, args=[self._socket, frames], name="blobflow-relayed", daemon=True).start()

    def __iter__(self) -> Iterator[bytes]:
        status, details = "UNAVAILABLE", "the relay process has ended"
        for frame in _receive(self._socket):
            if frame.startswith(_STATUS):
                status, details = json.loads(frame[1:])
                break
            yield frame[1:]
        if status != "OK":
            raise CallError(status, details)

    def cancel(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.cancel()
        self._socket.close()


def _send(connection: socket.socket, frames: Iterable[bytes]) -> None:
    with contextlib.suppress(OSError):
        for frame in frames:
            connection.sendall(_SIZE.pack(len(frame)))
            connection.sendall(frame)
        connection.shutdown(socket.SHUT_WR)


def _receive(connection: socket.socket) -> Iterator[bytes]:
    """Yields each whole frame until the connection ends."""
    with contextlib.suppress(OSError), connection.makefile("rb") as file:
        while len(header := file.read(_SIZE.size)) == _SIZE.size:
            (size,) = _SIZE.unpack(header)
            if len(frame := file.read(size)) < size:
                return
            yield frame


def _relay_call(connection: socket.socket) -> None:
    with connection:
        connection.setblocking(True)
        frames = _receive(connection)
        if options := next(frames, None):
            with contextlib.closing(DirectCall(CallOptions(*json.loads(options)), frames)) as call:
                _send(connection, _frames_of(call))


def _frames_of(call: DirectCall) -> Iterator[bytes]:
    status = ["OK", ""]
    try:
        yield from map(_REPLY.__add__, call)
    except CallError as error:
        status = [error.status, error.details]
    yield _STATUS + json.dumps(status).encode()


def _serve(parent: int) -> None:
    control = socket.socket(fileno=sys.stdin.fileno())
    while os.getppid() == parent:  # the parent's own forks keep the socket open, so its end does not tell
        if select.select([control], [], [], _PARENT_POLL_SECONDS)[0]:
            if not (descriptors := socket.recv_fds(control, 1, 1)[1]):
                break
            threading.Thread(target=_relay_call, args=[socket.socket(fileno=descriptors[0])]).start()
    os._exit(0)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
