"""gRPC's settings for both sides, with the rule that only a local address may do without TLS and a token."""

import hmac
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import quote

from blobflow.network.addresses import Address, parse_address
from blobflow.network.calls import CallOptions, DirectCall, Relay, RelayedCall
from blobflow.network.entries import MAX_MESSAGE_BYTES
from blobflow.network.unix_sockets import check_length, check_owner, fits
from blobflow.proto.errors import NetError, Unsupported
from blobflow.proto.files import PathLike
from blobflow.proto.queues_pb2 import DESCRIPTOR
from blobflow.runtime.threads.forks import install_fork_hooks, module_lock

_SERVICE = DESCRIPTOR.services_by_name["Queues"].full_name
PING, PRODUCE = f"/{_SERVICE}/Ping", f"/{_SERVICE}/Produce"

_OPTIONS = {
    "grpc.enable_channelz": 0,
    "grpc.compression_enabled_algorithms_bitset": 1,  # none, so a small message cannot unpack to a large one
    "grpc.http2.max_frame_size": (1 << 24) - 1,
    "grpc.http2.max_pings_without_data": 0,
}
# Pings find a peer that has vanished without closing its connection. A producer gives up first, so that it has
# reconnected by the time the server would miss it.
_CLIENT_OPTIONS = _OPTIONS | {
    "grpc.keepalive_time_ms": 5_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.enable_retries": 0,
    "grpc.use_local_subchannel_pool": 1,  # a new channel connects at once, whatever happened to the last
    "grpc.service_config_disable_resolution": 1,
}
SERVER_OPTIONS = _OPTIONS | {
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.ping_timeout_ms": 20_000,
    "grpc.http2.min_ping_interval_without_data_ms": 1_000,
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.so_reuseport": 0,  # or a second server on the port would silently get some of the producers
    # A fixed window bounds what waits in the server for each producer.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 8 << 20,
    "grpc.experimental.tcp_read_chunk_size": 1 << 20,
    "grpc.experimental.tcp_min_read_chunk_size": 1 << 18,
}

_first_user = 0  # the process that first used gRPC. Its forked children need a relay
_relays: dict[int, Relay] = {}  # by the process that each serves
_relay_lock = module_lock()


def import_grpc() -> Any:
    global _first_user
    install_fork_hooks()
    _first_user = _first_user or os.getpid()
    try:
        import grpc
    except ImportError:
        raise Unsupported("queues between processes need grpcio", 'pip install "blobflow[grpc]"') from None
    return grpc


def keep_freed_pages() -> None:
    """Keeps glibc from giving each message's pages back to the system, and faulting them in again for the next.

    It holds on to freed memory up to twice the largest block that it has seen freed. This one is never touched.
    """
    bytes(30 << 20)


def check_seconds(name: str, seconds: object) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
        raise NetError(f"{name} must be a number of seconds from 0, not {seconds!r:.60}")


class ServerEndpoint:
    """Where a server listens, with its certificate and its token."""

    def __init__(self, address: str, token: str | None, certificate: PathLike | None, key: PathLike | None) -> None:
        self.address, self._authorization = parse_address(address), _authorization(token)
        if (certificate is None) != (key is None):
            raise NetError("TLS needs both a certificate and its key")
        if not self.address.is_local and not (certificate and self._authorization):
            _refuse(self.address, "give a certificate and its key (--tls-cert, --tls-key), and set $BLOBFLOW_TOKEN")
        self._pair = _key_pair(certificate, key) if certificate is not None and key is not None else None

    def bind(self, server: Any, staged_path: str = "") -> Address:
        """Binds a gRPC server, for a Unix socket at `staged_path`. Returns the address, with the port that it got."""
        address = self.address
        target = _unix_target(staged_path) if address.path else f"{address.numeric_host}:{address.port}"
        try:
            if self._pair:
                port = server.add_secure_port(target, import_grpc().ssl_server_credentials([self._pair]))
            else:
                port = server.add_insecure_port(target)
        except RuntimeError:  # which has no cause in it
            cause = "no socket can be made there" if address.path else "it is in use, or is not this machine's"
            raise NetError(f"cannot listen at {address}: {cause}") from None
        return address if address.path else replace(address, port=port)

    def admits(self, metadata: Iterable[tuple[str, Any]]) -> bool:
        given = str(dict(metadata).get("authorization", "")).encode(errors="replace")
        return not self._authorization or hmac.compare_digest(given, self._authorization.encode())


class ClientEndpoint:
    """Where a producer connects, with its token and the certificates that it trusts."""

    def __init__(self, address: str, token: str | None, ca: PathLike | None) -> None:
        self.address, self._authorization = parse_address(address), _authorization(token)
        if not self.address.is_local and not self._authorization:
            _refuse(self.address, "set $BLOBFLOW_TOKEN or give token=, and ca= if the certificate is your own")
        if not self.address.path and not self.address.port:
            raise NetError(f"{self.address} has no port", "the listener's `address` has the port that it got")
        self._roots = None if ca is None else _certificates(ca).decode(errors="replace")
        if path := self.address.path:
            check_length(path)
            absolute = os.path.join(os.getcwd(), path)  # a reconnection may come after a change of folder
            self._path = absolute if fits(absolute) else path

    def call(self, method: str, requests: Iterator[bytes], timeout: float | None = None) -> DirectCall | RelayedCall:
        """Starts a call on a connection of its own. The caller closes it."""
        import_grpc()
        address, is_secure = self.address, bool(self._roots) or not self.address.is_local
        settings: dict[str, Any] = {**_CLIENT_OPTIONS, "grpc.enable_http_proxy": int(not address.is_local)}
        if address.path:
            check_owner(self._path)
            target, settings["grpc.default_authority"] = _unix_target(self._path), "localhost"
        else:
            target, settings["grpc.default_authority"] = f"dns:///{address.numeric_host}:{address.port}", str(address)
        options = CallOptions(target, settings, is_secure, self._roots, self._authorization, method, timeout)
        if _first_user == os.getpid():
            return DirectCall(options, requests)
        return RelayedCall(options, requests, _own_relay())


def _own_relay() -> Relay:
    with _relay_lock:
        if os.getpid() not in _relays or _relays[os.getpid()].process.poll() is not None:
            _relays[os.getpid()] = Relay()
        return _relays[os.getpid()]


def _refuse(address: Address, hint: str) -> NoReturn:
    raise NetError(
        f"{address} is neither a Unix socket nor loopback, so it needs TLS and a token",
        f"{hint}; on one machine, use unix:PATH",
    )


def _unix_target(path: str) -> str:
    return f"unix:{quote(os.fsencode(re.sub('^/+', '/', path)))}"


def _authorization(token: str | None) -> str:
    """The value of the authorization header, or "" for none. gRPC would quote an invalid one in its error."""
    if token is None and not (token := os.environ.get("BLOBFLOW_TOKEN")):
        return ""
    if not (isinstance(token, str) and re.fullmatch(r"[!-~]{16,1024}", token.strip())):
        raise NetError(
            "a token is a string of 16 to 1,024 printable ASCII characters, without spaces",
            "make one with `openssl rand -hex 32`",
        )
    return f"Bearer {token.strip()}"


def _read(path: PathLike, what: str) -> bytes:
    if isinstance(path, bytes) or "-----BEGIN" in str(path):  # it may be a key, which no error must quote
        raise NetError(f"give the path of the {what}'s file, not its contents")
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise NetError(f"cannot read the {what} {path}: {error.strerror}") from None


def _certificates(path: PathLike) -> bytes:
    text = _read(path, "certificate")
    if b"-----BEGIN CERTIFICATE-----" not in text:
        raise NetError(f"{path} holds no certificate in PEM format")
    return text


def _key_pair(certificate: PathLike, key: PathLike) -> tuple[bytes, bytes]:
    """Reads both files, and checks them, since gRPC would only fail to bind."""
    import ssl

    pair = _read(key, "key"), _certificates(certificate)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise NetError(f"{key} is not the key of {certificate}, in PEM format and without a password") from None
    return pair
