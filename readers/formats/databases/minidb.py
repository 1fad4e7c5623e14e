"""Caffe2's minidb: records end to end, each two little-endian int32 lengths, the key and the value."""

import contextlib
import functools
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.file_types import FileType
from blobflow.proto.files import PathLike, write_whole
from blobflow.readers.io.byte_source import ByteSource
from blobflow.readers.io.index_cache import Index
from blobflow.readers.stores.mapped_file import MappedFile

_HEADER = struct.Struct("<ii")
_FEW = 4096  # so few records are scanned in less time than importing Numba takes
_MANY = 1 << 18
_TRIED_RECORDS = 16


def _walk(data: Any, at: int, starts: Any, sizes: Any) -> tuple[int, int]:
    """Notes records from offset `at` until the arrays are full or one is not whole. Returns the count and offset."""
    count = 0
    while count < len(starts) and at + 8 <= len(data):
        key = data[at] + data[at + 1] * 0x100 + data[at + 2] * 0x10000 + data[at + 3] * 0x1000000
        value = data[at + 4] + data[at + 5] * 0x100 + data[at + 6] * 0x10000 + data[at + 7] * 0x1000000
        if not (0 < key < 1 << 31 and 0 < value < 1 << 31 and at + 8 + key + value <= len(data)):
            break
        starts[count], sizes[count] = at + 8 + key, value
        at += 8 + key + value
        count += 1
    return count, at


@functools.cache
def _compiled_walk() -> Callable[..., tuple[int, int]]:
    from blobflow.runtime.jit.decorators import jit

    return jit(_walk)


class MiniDB(MappedFile):
    def scan(self, limit: int | None) -> Index:
        found: list[tuple[Any, Any]] = []
        at = 0
        while True:
            room = limit or (_MANY if found else _FEW)
            starts, sizes = np.empty(room, np.int64), np.empty(room, np.uint32)
            walk, data = (_compiled_walk(), self.data) if found else (_walk, self.data.data)
            count, at = walk(data, at, starts, sizes)
            found.append((starts[:count], sizes[:count]))
            if count < room and at < len(self.data):
                raise self._damaged(at, sum(len(part) for part, _ in found))
            if count < room or limit:
                return [np.concatenate(arrays) for arrays in zip(*found, strict=True)]

    def _damaged(self, at: int, record: int) -> DataError:
        where = f"{self.name} at record {record} (byte {at})"
        hint = "" if record else "if it is not a minidb, set db_type"
        left = len(self.data) - at - _HEADER.size
        if left < 0:
            return DataError(f"{where}: the file is cut short inside the record's header", hint)
        key, value = _HEADER.unpack_from(self.data.data, at)
        if key <= 0 or value <= 0:
            return DataError(f"{where}: the file is damaged: the key and value have lengths {key} and {value}", hint)
        return DataError(
            f"{where}: the file is cut short: the record needs {key + value} bytes, and {left} are left", hint
        )

    def key(self, i: int) -> bytes:
        header = int(self.starts[i - 1]) + int(self.sizes[i - 1]) if i else 0
        return self.checked(self.data[header + _HEADER.size : self.starts[i]].tobytes())


def may_be_minidb(file: ByteSource, named: FileType | None) -> bool:
    """Whether a file with no signature starts with sound records. Keys need not be text, and nothing else marks one."""
    head = file.head()
    if not named and len(head) <= _HEADER.size and not any(head[1:4]):  # it is cut before its first key
        return True
    try:
        MiniDB(file, _TRIED_RECORDS)
    except DataError:
        return False
    return True


@contextlib.contextmanager
def new_minidb(path: PathLike) -> Iterator[Callable[[Iterable[tuple[bytes, bytes]]], None]]:
    """Gives a function that adds records. The file takes the place of any earlier one once it is complete."""
    with write_whole(path) as file:

        def add(records: Iterable[tuple[bytes, bytes]]) -> None:
            for key, value in records:
                if not (0 < len(key) < 1 << 31 and 0 < len(value) < 1 << 31):
                    raise DataError(f"cannot write {path}: a minidb's keys and values hold from 1 byte to 2 GB")
                file.write(_HEADER.pack(len(key), len(value)) + key)
                file.write(value)

        yield add


def write_minidb(path: PathLike, records: Iterable[tuple[bytes, bytes]]) -> None:
    with new_minidb(path) as add:
        add(records)
