"""The gRPC server that `Workspace.listen` starts."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

from blobflow.network.service import Service
from blobflow.network.transport import SERVER_OPTIONS, ServerEndpoint, import_grpc, keep_freed_pages
from blobflow.network.unix_sockets import SocketFile
from blobflow.runtime.threads.interrupts import start_thread
from blobflow.runtime.threads.waiting import POLL_SECONDS

MAX_CALLS = 1024
_CANCELLATIONS, _STOP_SECONDS = 10, 1.0


class Listener:
    """A running server. `address` is where producers connect, with the port that it got if it was given 0."""

    def __init__(self, endpoint: ServerEndpoint, service: Service) -> None:
        self._service, self._process = service, os.getpid()
        keep_freed_pages()
        self._file = SocketFile(endpoint.address.path) if endpoint.address.path else None
        self._server = import_grpc().server(
            _ThreadPerCall(), [service], options=list(SERVER_OPTIONS.items()), maximum_concurrent_rpcs=MAX_CALLS
        )
        try:
            if self._file:
                with self._file.staged() as path:
                    self.address = str(endpoint.bind(self._server, path))
                    self._server.start()
            else:
                self.address = str(endpoint.bind(self._server))
                self._server.start()
            start_thread(self._supervise, "blobflow-listener")
        except BaseException:
            self.close()
            raise

    @property
    def is_closed(self) -> bool:
        return self._service.is_stopped

    def close(self) -> None:
        """Stops the server, and closes the queues that have had producers: with an error if those have not finished."""
        if self.is_closed or os.getpid() != self._process:  # a forked child leaves its parent's server alone
            return
        self._service.stop()
        if self._file:
            self._file.remove()
        # Before gRPC's own stop, after which a cancelled call looks like a broken connection.
        for _ in range(_CANCELLATIONS):
            if self._service.calls:
                time.sleep(POLL_SECONDS)  # for the last replies, which cancelling would discard
                self._service.cancel_idle_calls()
        self._server.stop(_STOP_SECONDS).wait(2 * _STOP_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Listener at {self.address}>"

    def _supervise(self) -> None:
        while not self.is_closed:
            self._service.review()
            time.sleep(POLL_SECONDS)


class _ThreadPerCall:
    """gRPC's executor. A ThreadPoolExecutor would keep the interpreter from exiting while a producer is connected."""

    def submit(self, function: Callable[..., Any], *arguments: Any) -> "Future[None]":
        future: Future[None] = Future()

        def run() -> None:
            try:
                function(*arguments)
            finally:
                future.set_result(None)

        start_thread(run, "blobflow-call")
        return future
