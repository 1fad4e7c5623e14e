"""Parses the address of a server, and says whether it is reachable from other machines."""

import ipaddress
import os
import re
from dataclasses import dataclass

from blobflow.proto.errors import NetError

_FORMS = "give unix:PATH, or HOST:PORT such as localhost:7000 or [::1]:7000"
_HOST_AND_PORT = re.compile(r"([\w.-]{1,253}|\[[0-9a-f:.]{2,45}\]):(\d{1,5})", re.ASCII)


@dataclass(frozen=True)
class Address:
    """A Unix socket's path, or else a host and a port."""

    path: str = ""
    host: str = ""  # in brackets if it is an IPv6 address
    port: int = 0

    def __str__(self) -> str:
        return f"unix:{self.path}" if self.path else f"{self.host}:{self.port}"

    @property
    def numeric_host(self) -> str:
        """The host, with localhost fixed to one address, so that no resolver decides where plain text goes."""
        return "127.0.0.1" if self.host == "localhost" else self.host

    @property
    def is_local(self) -> bool:
        """Whether it is a Unix socket or loopback. No name is looked up, so any but localhost counts as remote."""
        try:
            return bool(self.path) or ipaddress.ip_address(self.numeric_host.strip("[]")).is_loopback
        except ValueError:
            return False


def parse_address(text: object) -> Address:
    if not isinstance(text, str):
        raise NetError(f"an address is a string, not a {type(text).__name__}", _FORMS)
    if text.startswith("unix:"):
        path = re.sub("^///", "/", text.removeprefix("unix:"))  # gRPC also writes unix:///tmp/name
        if path and "\0" not in path:
            return Address(os.path.expanduser(path))
    elif (match := _HOST_AND_PORT.fullmatch(text.strip().lower())) and int(match[2]) < 1 << 16:
        return Address(host=match[1], port=int(match[2]))
    if "@" in text:
        raise NetError("an address holds no user or secret", f"{_FORMS}, and put the token in $BLOBFLOW_TOKEN")
    raise NetError(f"{text!r:.200} is not an address", _FORMS)
