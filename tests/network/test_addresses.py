"""Who can reach a server: socket files, loopback, TLS and tokens. Nothing here leaves the machine."""

import os
import socket
import stat
import traceback
from pathlib import Path
from unittest.mock import Mock

import pytest

import blobflow as bf
from blobflow.network import transport
from blobflow.network.addresses import parse_address
from support.network import self_signed, with_queue

grpc = pytest.importorskip("grpc")
TOKEN = "correct-horse-battery-staple"


@pytest.fixture
def ws(address):
    with with_queue() as ws:
        yield ws


@pytest.fixture
def path(address):
    return Path(address.removeprefix("unix:"))


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """Two certificates for localhost, each with its key."""
    return [self_signed(tmp_path_factory.mktemp("tls")) for _ in range(2)]


def passes(ws, address, **keywords):
    bf.connect(address, **keywords).queue("q").put(b"record")
    return ws.queue("q").get(0) == (b"record",)


def test_a_socket_is_private_from_the_start_and_is_removed(ws, address, path, monkeypatch):
    bind, modes = transport.ServerEndpoint.bind, []

    def watched(self, server, staged):
        bound = bind(self, server, staged)
        modes.append((path.exists(), stat.S_IMODE(Path(staged).parent.stat().st_mode)))
        return bound

    monkeypatch.setattr(transport.ServerEndpoint, "bind", watched)
    umask = os.umask(0)
    try:
        ws.listen(address)
    finally:
        os.umask(umask)
    assert modes == [(False, 0o700)] and stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(path.parent.iterdir()) == [path] and passes(ws, address)
    ws.close()
    assert not list(path.parent.iterdir())


def test_only_a_stale_socket_is_replaced(ws, address, path):
    path.write_text("a user's file")
    with pytest.raises(bf.NetError, match="not a socket"):
        ws.listen(address)
    assert path.read_text() == "a user's file"
    path.unlink()
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    ws.listen(address)
    with with_queue() as second, pytest.raises(bf.NetError, match="another server is listening"):
        second.listen(address)
    assert passes(ws, address)
    path.unlink()
    path.write_text("a later file")
    ws.close()
    assert list(path.parent.iterdir()) == [path]


def test_another_users_socket_is_neither_replaced_nor_used(ws, address, path, monkeypatch):
    with socket.socket(socket.AF_UNIX) as theirs:
        theirs.bind(str(path))
    if not os.geteuid():
        os.chown(path, 1, 1)
    monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    for call in (ws.listen, bf.connect):
        with pytest.raises(bf.NetError, match="belongs to another user"):
            call(address)


def test_paths_as_people_give_them(ws, address, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    os.mkdir("a %41 ?#é")
    for given in ("unix:feed", "unix:a %41 ?#é/b %41?", f"unix://{path}"):
        with with_queue() as own:
            assert passes(own, own.listen(given).address)
    for given, cause in [("unix:no/feed", "No such file"), ("unix:" + "x" * 200, "at most 10. bytes")]:
        with pytest.raises(bf.NetError, match=cause):
            ws.listen(given)


@pytest.mark.parametrize("text", ["", "unix:", "7000", ":7000", "localhost", "localhost:70000", "unix-abstract:x", 7])
def test_what_is_no_address(text):
    with pytest.raises(bf.NetError, match="unix:PATH"):
        parse_address(text)


def test_loopback_needs_no_token_and_a_port_is_not_shared(ws):
    address = ws.listen("localhost:0").address
    assert passes(ws, address) and passes(ws, address.replace("localhost", "127.0.0.1"))
    with with_queue() as second, pytest.raises(bf.NetError, match="in use"):
        second.listen(address)


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1", "localhost.invalid", "127.0.0.1.invalid", "0"])
def test_any_other_address_needs_tls_and_a_token(ws, tls, monkeypatch, host):
    for name in ("server", "insecure_channel", "secure_channel"):  # so that even a broken rule opens no socket
        monkeypatch.setattr(grpc, name, None)
    for keywords in ({}, {"token": TOKEN}, tls[0]):
        with pytest.raises(bf.NetError, match="needs TLS and a token"):
            ws.listen(f"{host}:7000", **keywords)
    with pytest.raises(bf.NetError, match="needs TLS and a token"):
        bf.connect(f"{host}:7000", ca=tls[0]["certificate"])
    monkeypatch.setattr(grpc, "secure_channel", Mock(side_effect=LookupError("it would use TLS")))
    with pytest.raises(LookupError, match="it would use TLS"):
        bf.connect(f"{host}:7000", token=TOKEN)


def test_tls_with_a_token(ws, tls, monkeypatch, capfd):
    address, ca = ws.listen("localhost:0", token=TOKEN, **tls[0]).address, tls[0]["certificate"]
    texts = [repr(bf.connect(address, token=TOKEN, ca=ca))]
    for given, keywords, cause in [
        (address, {"ca": ca}, "token is missing or wrong"),
        (address, {"ca": ca, "token": TOKEN + "x"}, "token is missing or wrong"),
        (address, {"ca": ca, "token": f"{TOKEN}\n{TOKEN}"}, "printable ASCII"),
        (address, {"ca": tls[1]["certificate"], "token": TOKEN}, "not trusted"),
        (address.replace("localhost", "127.0.0.1"), {"ca": ca, "token": TOKEN}, "not trusted"),
        (address, {"token": TOKEN}, "(?s)timed out.*give it as ca="),
        (f"me:{TOKEN}@{address}", {}, "no user or secret"),
    ]:
        with pytest.raises(bf.Error, match=cause) as raised:
            bf.connect(given, timeout=0, **keywords)
        texts += traceback.format_exception(raised.value)
    with grpc.secure_channel(address, grpc.ssl_channel_credentials(ca.read_bytes())) as channel:
        call = channel.stream_stream(transport.PRODUCE)(iter([b""]))
        assert call.code() == grpc.StatusCode.UNAUTHENTICATED
    monkeypatch.setenv("BLOBFLOW_TOKEN", TOKEN + "\n")
    assert passes(ws, address, ca=ca)
    assert TOKEN not in "".join([*texts, *capfd.readouterr()])


def test_bad_tls_files_are_named(ws, tls):
    certificate, key = tls[0].values()
    for keywords, cause in [
        ({"certificate": certificate}, "both a certificate and its key"),
        ({"certificate": certificate, "key": tls[1]["key"]}, "key.pem is not the key of"),
        ({"certificate": key, "key": certificate}, "holds no certificate"),
        ({"certificate": certificate, "key": "missing.pem"}, "cannot read the key missing.pem"),
        ({"certificate": certificate, "key": key.read_text()}, "not its contents$"),
    ]:
        with pytest.raises(bf.NetError, match=cause):
            ws.listen("localhost:0", **keywords)
