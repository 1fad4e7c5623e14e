"""`blobflow run --listen`: serves the nets' queues to producers in other processes."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from blobflow.importers.imported_model import all_ops
from blobflow.network.addresses import parse_address
from blobflow.proto import NetDef
from blobflow.proto.errors import NetError, listed
from blobflow.tools.arguments import options
from blobflow.tools.output.terminal import note
from blobflow.workspace.workspace import Workspace

_OPTIONS = {
    "listen": click.option(
        "--listen",
        metavar="ADDRESS",
        help="Let other processes feed the queues, at unix:PATH or HOST:PORT. Any address but a Unix socket or "
        "loopback needs TLS, and a token in $BLOBFLOW_TOKEN.",
    ),
    "producers": click.option(
        "--producers",
        type=click.IntRange(1),
        metavar="N",
        help="End a queue's data only after this many producers have come and closed it.",
    ),
    "reconnect_timeout": click.option(
        "--reconnect-timeout",
        type=click.FloatRange(0),
        metavar="SECONDS",
        help="How long a producer may be disconnected before it counts as dead.  [default: 5]",
    ),
    "certificate": click.option("--tls-cert", "certificate", type=options.FILE, help="The certificate for --listen."),
    "key": click.option("--tls-key", "key", type=options.FILE, help="The certificate's private key."),
}


listening_options = options.together(*_OPTIONS.values())


@dataclass(frozen=True)
class Listening:
    address: str
    keywords: dict[str, Any]  # for `Workspace.listen`

    def start(self, workspace: Workspace, nets: Sequence[NetDef], last_file: str | Path) -> None:
        ops = (op for net in nets for op in all_ops(net) if op.type == "CreateBlobsQueue")
        queues = list(dict.fromkeys(name for op in ops for name in op.output))
        if not queues:
            raise NetError(f"--listen serves queues, but {last_file} has none", "make one with CreateBlobsQueue")
        listener = workspace.listen(self.address, queues=queues, **self.keywords)
        note(f"listening at {listener.address} for producers of " + listed(f'"{name}"' for name in queues))


@contextlib.contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM into SystemExit, so that producers learn that the server has stopped, and its socket is removed."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def take_listening_options(values: dict[str, Any]) -> Listening | None:
    """Removes these options from the command's values. Returns None without --listen."""
    given = {name: value for name in _OPTIONS if (value := values.pop(name)) is not None}
    if "listen" not in given:
        if given:
            raise click.UsageError("--producers, --reconnect-timeout, --tls-cert and --tls-key need --listen")
        return None
    try:
        parse_address(given["listen"])
    except NetError as error:
        raise click.BadParameter(f"{error.message}; {error.hint}", param_hint="--listen") from None
    return Listening(given.pop("listen"), given)
