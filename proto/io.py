"""Nets and plans as files, text or binary."""

import io
import os
import re
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from google.protobuf import unknown_fields
from google.protobuf.message import DecodeError

from blobflow.proto.errors import NetError, within
from blobflow.proto.file_types import CONTROL_BYTE, HEAD_BYTES, NET, by_signature, head_of, looks_like, wrong_type
from blobflow.proto.files import PathLike, read_message, write_whole
from blobflow.proto.limits import MAX_NESTING, check_limits
from blobflow.proto.net_pb2 import NetDef, PlanDef
from blobflow.proto.text import message_lines, parse_text, to_text

Source: TypeAlias = PathLike | bytes
D = TypeVar("D", NetDef, PlanDef)

TEXT_SUFFIXES = (".pbtxt", ".prototxt", ".txt", ".textproto", ".txtpb")
_NOT_IN_A_NAME = re.compile(r"""[{}<>"'\n]""")
_PLAN_FIELDS = ("network", "execution_step")
_LOCATED_BYTES = 1 << 24
_LARGE_BYTES = 1 << 20  # a larger file is not read if its start shows that it is something else
_FROM_BYTES = "<bytes>"  # the name in messages of a net that was not given as a file


@dataclass(frozen=True)
class _Origin:
    """Where a text net came from. Messages take no attributes, so recent origins are found by content."""

    name: str
    text: str
    nets: dict[int, tuple[str | int, ...]]


_origins: deque[_Origin] = deque(maxlen=16)


def load_net(source: Source) -> NetDef:
    """Reads a net, in protobuf's text or binary format.

    Parameters
    ----------
    source : str, path or bytes
        A file's path, or its contents as bytes.

    Examples
    --------
    >>> bf.load_net(b'op { type: "Relu"  input: "x"  output: "y" }').op[0].type
    'Relu'
    """
    return _load(source, NetDef)


def load_plan(source: Source) -> PlanDef:
    """Reads a plan, in protobuf's text or binary format.

    Parameters
    ----------
    source : str, path or bytes
        A file's path, or its contents as bytes.

    Examples
    --------
    >>> plan = bf.load_plan(b'network { name: "train" }  execution_step { network: "train"  num_iter: 3 }')
    >>> plan.execution_step[0].num_iter
    3
    """
    return _load(source, PlanDef)


def load_net_or_plan(source: Source) -> NetDef | PlanDef:
    name, data = _read(source)
    return _parse(name, data, PlanDef) if _is_plan(data) else _parse(name, data, NetDef)


def as_net(net: Any) -> NetDef:
    """Returns a NetDef unchanged, or the NetDef of a `bf.Net`."""
    if isinstance(net, NetDef):
        return net
    if not hasattr(net, "to_proto"):
        raise NetError(f"expected a net, not {type(net).__name__}", "open a file with load_net")
    built: NetDef = net.to_proto()
    return built


def net_from(source: Any) -> NetDef:
    """Like `as_net`, but it also opens a path or bytes."""
    return load_net(source) if isinstance(source, str | bytes | os.PathLike) else as_net(source)


def save_net(net: Any, path: PathLike) -> None:
    """Writes a net or a plan to a file, atomically.

    Parameters
    ----------
    net : Net, NetDef or PlanDef
        What to write.
    path : str or path
        The file is text if its name ends in .pbtxt, .prototxt or .txt, and binary otherwise.

    Examples
    --------
    >>> bf.save_net(bf.Net("empty"), "net.pbtxt")
    >>> bf.load_net("net.pbtxt").name
    'empty'
    """
    net = net if isinstance(net, PlanDef) else as_net(net)
    _within_limits(net, f"cannot write {path}")
    net = net if net.ByteSize() else type(net)(name="")  # an empty file is taken for a failed download
    data = to_text(net).encode() if Path(path).suffix.lower() in TEXT_SUFFIXES else net.SerializeToString()
    with write_whole(path) as file:
        file.write(data)


class Locator:
    """Finds the lines of a net, given its serialized form, if it was loaded from text and not edited since."""

    def __init__(self, serialized: bytes = b"") -> None:
        key = hash(serialized)
        self._origin = next((origin for origin in reversed(list(_origins)) if serialized and key in origin.nets), None)
        self._prefix = self._origin.nets[key] if self._origin else ()
        self._lines: dict[tuple[str | int, ...], int] | None = None

    def __call__(self, *path: str | int) -> str:
        """Returns a message's place, such as "cifar.pbtxt, line 12", or "". The first call scans the text."""
        if self._origin is None:
            return ""
        if self._lines is None:
            self._lines = message_lines(self._origin.text)
        return f"{self._origin.name}, line {self._lines[*self._prefix, *path]}"


def _read(source: Source) -> tuple[str, bytes]:
    if isinstance(source, bytes | bytearray | memoryview):
        return _FROM_BYTES, bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise NetError(f"expected a path or bytes, not {type(source).__name__}")
    if isinstance(source, str) and "\n" in source:
        raise NetError("a str is taken as a path, but this one has several lines", "pass a net's text as bytes")
    name = os.fspath(source)
    is_large = os.path.isfile(name) and os.path.getsize(name) > _LARGE_BYTES
    if is_large and not NET.starts(head := head_of(name)) and (found := looks_like(name, head)) not in (None, NET):
        raise wrong_type(NetError, name, found, "a net")
    return name, read_message(source)


def _load(source: Source, kind: type[D]) -> D:
    name, data = _read(source)
    try:
        return _parse(name, data, kind)
    except NetError:
        if kind is NetDef and looks_like(name, data[:HEAD_BYTES]) in (None, NET) and _is_plan(data):
            raise NetError(f"{name} holds a plan, not a net", "open it with load_plan") from None
        raise


def _decoded(data: bytes) -> str:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()


def _is_plan(data: bytes) -> bool:
    try:
        if CONTROL_BYTE.search(data):
            return _is_whole(PlanDef.FromString(data))
        return any(path[0] in _PLAN_FIELDS for path in message_lines(_decoded(data)))
    except (DecodeError, UnicodeDecodeError, IndexError):  # parsing it as a net says what is wrong
        return False


def _is_whole(message: NetDef | PlanDef) -> bool:
    """Whether binary data was of this type: the parser takes other messages too, and sets their fields aside."""
    if isinstance(message, PlanDef):
        return not len(unknown_fields.UnknownFieldSet(message)) and all(map(_is_whole, message.network))
    names = [message.name, message.type, *message.external_input, *message.external_output]
    return (
        all(isinstance(name, str) for name in names)  # invalid UTF-8 comes back as bytes
        and all(op.type and isinstance(op.type, str) for op in message.op)
        and bool(message.op or not len(unknown_fields.UnknownFieldSet(message)))
        and not CONTROL_BYTE.search(message.type.encode())
    )


def _from_binary(data: bytes, kind: type[D]) -> D | None:
    try:
        message = kind.FromString(data)
    except DecodeError:
        return None
    return message if _is_whole(message) else None


def _only_names(message: NetDef | PlanDef) -> bool:
    """Whether a message has names, all of plausible characters. Text may also parse as binary, as one long name."""
    names = [message.name, *getattr(message, "external_input", ()), *getattr(message, "external_output", ())]
    return any(names) and not _NOT_IN_A_NAME.search("".join(names))


def _parse(name: str, data: bytes, kind: type[D]) -> D:
    # Other frameworks' models are protobuf too, and some would parse as a net.
    if (found := by_signature(name, data[:HEAD_BYTES])) not in (None, NET):
        raise wrong_type(NetError, name, found, "a net")
    if control := CONTROL_BYTE.search(data):
        if (binary := _from_binary(data, kind)) is not None:
            return _within_limits(binary, name)
        _check_meant_as_net(name, data)
        line = data.count(b"\n", 0, control.start()) + 1
        raise NetError(
            f"{name} is neither a whole binary {kind.__name__} nor UTF-8 text, which cannot hold the control "
            f"character {control[0].decode()!r} of its line {line}",
            f"a binary file may be cut short, hold something else or be nested past the limit of {MAX_NESTING}; "
            "save a text file as UTF-8, not UTF-16",
        )
    if (binary := _from_binary(data, kind)) is not None and _only_names(binary):
        return binary
    try:
        text = _decoded(data)
        message = parse_text(text, kind, name)
    except UnicodeDecodeError as error:
        _check_meant_as_net(name, data)
        line = data.count(b"\n", 0, error.start) + 1
        raise NetError(f"{name}, line {line}: the text is not UTF-8", "save the file as UTF-8") from None
    except NetError:
        if name != _FROM_BYTES:  # text that a program passes is always meant as a net
            _check_meant_as_net(name, data)
        raise
    if not _within_limits(message, name).ListFields():
        raise NetError(f"{name} holds nothing but comments" if text.strip() else f"{name} is empty")
    if len(data) <= _LOCATED_BYTES:
        _origins.append(_Origin(name, text, _net_paths(message)))
    return message


def _check_meant_as_net(name: str, data: bytes) -> None:
    """For data that does not parse, raises an error that says what it is, unless it looks like a net."""
    head = data[:HEAD_BYTES]
    found = looks_like(name, head)
    if found is not NET and (found or not NET.starts(CONTROL_BYTE.sub(b"", head))):  # text with a stray control byte
        raise wrong_type(NetError, name, found, "a net") from None


def _within_limits(message: D, name: str) -> D:
    with within(name):
        check_limits(message)
    return message


def _net_paths(message: NetDef | PlanDef) -> dict[int, tuple[str | int, ...]]:
    """The path of every net in a message, nested ones included, by the hash of its content."""
    paths = {}
    pending: list[tuple[NetDef, tuple[str | int, ...]]]
    if isinstance(message, NetDef):
        pending = [(message, ())]
    else:
        pending = [(net, ("network", i)) for i, net in enumerate(message.network)]
    while pending:
        net, path = pending.pop()
        paths[hash(net.SerializeToString())] = path
        for i, op in enumerate(net.op):
            pending += [(a.n, (*path, "op", i, "arg", k, "n", 0)) for k, a in enumerate(op.arg) if a.HasField("n")]
    return paths
