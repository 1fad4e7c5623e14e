"""`bf.connect`: puts entries in the queues of a workspace in another process."""

import contextlib
import math
import os
import sys
import threading
import traceback
import weakref
from typing import Any, NoReturn, Self

from blobflow.network.entries import encode_entry
from blobflow.network.sender import Sender, wait_for_server
from blobflow.network.transport import ClientEndpoint, check_seconds
from blobflow.proto.errors import DataError, Error, NetError, Timeout, Unsupported, counted
from blobflow.proto.files import PathLike
from blobflow.proto.queues_pb2 import Close
from blobflow.runtime.threads.forks import new_lock, tell_of_forks

# A round trip costs more than most entries do, so a producer sends ahead of the replies. Up to here it does not, since
# a short one has little time to gain, and would lose all its entries if it were killed at once.
LOCKSTEP_ENTRIES, LOCKSTEP_BYTES = 1000, 4 << 20
_ERROR_CHARACTERS = 2000
_IN_EACH = "call bf.connect in each process"


def connect(
    address: str, timeout: float | None = 30.0, *, token: str | None = None, ca: PathLike | None = None
) -> "Connection":
    """Connects to the queues that `Workspace.listen` or `blobflow run --listen` serves.

    Parameters
    ----------
    address : str
        "unix:PATH" or "HOST:PORT". Any but a Unix socket or loopback is reached over TLS, and needs a token.
    timeout : float or None, default 30
        The seconds to wait for the server, at first and after a connection has broken. None waits for ever.
    token : str, optional
        The server's token. By default it is `$BLOBFLOW_TOKEN`.
    ca : path, optional
        A PEM file with the server's certificate, or its issuer's. It turns TLS on for a local address too. By default
        the public authorities are trusted.

    Returns
    -------
    Connection
        Its `queue(name)` has `put`, `close` and `with`, like `Workspace.queue(name)`.

    Examples
    --------
    >>> net = bf.Net()
    >>> _ = net.CreateBlobsQueue(capacity=4, name="queue")
    >>> with bf.Workspace() as ws:
    ...     ws.run(net)
    ...     listener = ws.listen("unix:feed.sock")
    ...     with bf.connect("unix:feed.sock").queue("queue") as queue:  # usually in another process
    ...         queue.put(np.arange(3))
    ...     ws.queue("queue").get()
    (array([0, 1, 2]),)
    """
    timeout = math.inf if timeout is None else timeout
    check_seconds("timeout", timeout)
    endpoint = ClientEndpoint(address, token, ca)
    wait_for_server(endpoint, timeout)
    return Connection(endpoint, timeout)


class Connection:
    """A server's queues. As a context manager, it closes those that it has opened."""

    def __init__(self, endpoint: ClientEndpoint, timeout: float) -> None:
        self._endpoint, self._timeout = endpoint, timeout
        self._queues: dict[str, RemoteQueue] = {}
        self._lock = new_lock()
        tell_of_forks(self)

    def queue(self, name: str) -> "RemoteQueue":
        """Becomes a producer of the queue in the blob `name`. A second call returns the same producer."""
        if not isinstance(name, str):
            raise NetError(f"a queue is named by a string, not by a {type(name).__name__}")
        with self._lock:
            if name not in self._queues:
                self._queues[name] = RemoteQueue(Sender(self._endpoint, name, self._timeout))
            return self._queues[name]

    def close(self) -> None:
        """Closes every queue that `queue` has returned."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with contextlib.ExitStack() as stack:
            for queue in list(self._queues.values()):
                stack.callback(queue.__exit__, kind, error, traceback)

    def __repr__(self) -> str:
        return f"<Connection to {self._endpoint.address}>"

    def after_fork(self) -> None:
        self._queues = {}

    def __reduce__(self) -> NoReturn:
        raise Unsupported("a connection cannot be sent to another process", _IN_EACH)


class RemoteQueue:
    """One producer of a queue in another process. Threads may share it.

    `with queue:` closes it at the end of the block, with the exception if there is one.
    """

    def __init__(self, sender: Sender) -> None:
        sender.start()
        self._sender, self._bytes_put = sender, 0
        self._is_closed = self._is_inherited = False
        self._finalizer = weakref.finalize(self, _leave, sender, os.getpid(), _uncaught())
        tell_of_forks(self)

    def put(self, *blobs: Any, timeout: float | None = None) -> None:
        """Adds a copy of the blobs as one entry, waiting for room.

        Each is an array, a LoDTensor, `bytes` or a list of `bytes`. After `bf.Timeout`, nothing has been put.
        The entry may still be on its way when this returns; `flush` and `close` wait for it.
        """
        sender = self._sender
        if self._is_inherited:
            self._refuse_inherited()
        if len(blobs) != sender.num_blobs:
            width = counted(sender.num_blobs, "blob")
            raise DataError(f"an entry of {sender.name} has {width} (num_blobs), not {len(blobs)}")
        entry = encode_entry(blobs)
        self._bytes_put += entry[1]
        number = sender.put(entry, timeout)
        if number <= LOCKSTEP_ENTRIES and self._bytes_put <= LOCKSTEP_BYTES:
            with contextlib.suppress(Timeout):  # the entry cannot be taken back, so it counts as put
                sender.wait_for(number, timeout)

    def flush(self, timeout: float | None = None) -> None:
        """Waits until every entry that has been put is in the queue."""
        if self._is_inherited:
            self._refuse_inherited()
        self._sender.wait_for(self._sender.count, timeout)

    def close(self, error: Exception | None = None) -> None:
        """Ends this producer's data, once its entries are in the queue. Raises `bf.Closed` if they cannot all be.

        The queue's data ends when all its producers have closed. With an error it ends now, and the consumer gets
        what is left and then a `bf.DataError` with that error's text.
        """
        if not isinstance(error, Exception | None):
            raise DataError(f"a queue is closed with an exception or with nothing, not with {error!r:.60}")
        self._close(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with contextlib.suppress(Error) if error else contextlib.nullcontext():  # the block's own error says more
            self._close(error)

    def __repr__(self) -> str:
        return f"<producer of {self._sender.name}>"

    def after_fork(self) -> None:
        self._is_inherited = True

    def __reduce__(self) -> NoReturn:
        raise Unsupported(f"a producer of {self._sender.name} cannot be sent to another process", _IN_EACH)

    def _close(self, error: BaseException | None) -> None:
        if self._is_closed or self._is_inherited:
            return
        self._sender.finish(Close(error=_described(error)))
        self._finalizer.detach()
        try:
            self._sender.join()
        except Error:
            self._is_closed = True
            raise
        self._is_closed = True

    def _refuse_inherited(self) -> None:
        raise Unsupported(f"{self._sender.name} was opened before this process was forked", _IN_EACH)


def _described(error: BaseException | None) -> str:
    text = "" if error is None else "".join(traceback.format_exception_only(error)).strip()
    return text[:_ERROR_CHARACTERS].encode(errors="backslashreplace").decode()


def _uncaught() -> BaseException | None:
    return getattr(sys, "last_value", None)


def _leave(sender: Sender, process: int, uncaught_before: BaseException | None) -> None:
    """Delivers the entries of a queue that is dropped, or still open at exit, without saying that they are all."""
    if os.getpid() != process:
        return
    crashed = not threading.main_thread().is_alive() and _uncaught() is not uncaught_before
    sender.finish(Close(error=_described(_uncaught())) if crashed else Close(leave_open=True))
    if not threading.current_thread().daemon:  # garbage collection may run on a thread that the sender needs
        sender.join_quietly()
