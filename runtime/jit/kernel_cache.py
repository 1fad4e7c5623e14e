"""Compiled kernels on disk.

An entry is one file, named by a hash of its key, so processes that share a folder need no index and no lock. The
file starts with a SHA-256 of the key and the content. An entry that is cut, altered or under another's name fails
that check and counts as missing: the kernel is compiled again, and the entry replaced.
"""

import contextlib
import functools
import hashlib
import os
from pathlib import Path

from blobflow.proto.errors import DataError
from blobflow.proto.files import write_whole
from blobflow.runtime.system.cache_folder import cache_path, make_parent

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class KernelCache:
    """The entries of the function `name`, which is defined in the file `source`."""

    def __init__(self, name: str, source: Path) -> None:
        self._name, self._source = name, source

    def load(self, key: str) -> bytes | None:
        """The content that was saved under `key`, or None if no intact entry has it."""
        for path in self._paths(key):
            with contextlib.suppress(OSError):
                entry = path.read_bytes()
                if entry[:_CHECKSUM_BYTES] == _checksum(key, content := entry[_CHECKSUM_BYTES:]):
                    return content
        return None

    def save(self, key: str, content: bytes) -> None:
        """Writes to the first folder that takes the entry. If none does, the next process compiles again."""
        for path in self._paths(key):
            with contextlib.suppress(OSError, DataError):
                if path.parent == cache_path("kernels"):
                    make_parent(path)
                path.parent.mkdir(parents=True, exist_ok=True)
                with write_whole(path) as file:
                    file.write(_checksum(key, content) + content)
                return

    def _paths(self, key: str) -> list[Path]:
        """Where the entry may be: where Numba would put it, and else in blobflow's cache folder."""
        name = f"{self._name}.{hashlib.sha256(key.encode()).hexdigest()[:24]}.nbc"
        fallback = cache_path("kernels", name)
        if chosen := os.environ.get("NUMBA_CACHE_DIR"):
            return [Path(chosen, "blobflow", name), fallback]
        return [self._source.parent / "__pycache__" / name, fallback] if os.path.isfile(self._source) else [fallback]


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + b"\0" + content).digest()


@functools.cache
def file_digest(file: str) -> str:
    try:
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    except OSError:  # the source is unknown, so no other process's entry may match
        return os.urandom(16).hex()
