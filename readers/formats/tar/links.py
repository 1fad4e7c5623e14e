"""The hard and symbolic links in a tar's samples, and the files of the archive that they lead to."""

import posixpath
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from blobflow.readers.stores.store import Ranges
from blobflow.runtime.ir.values import Array, offsets_of

_BLOCK = 512
_HARD, _SYMBOLIC = b"12"  # type flags
_PLAIN = b"07\0"
_LONGEST_CHAIN = 40  # of links to links, as on Linux


@dataclass(frozen=True)
class Links:
    """For each link that leads to a file: the offset at which its header ends, and the file's offset and size."""

    offsets: Array
    targets: Array
    sizes: Array

    @classmethod
    def in_archive(cls, data: Array) -> Self:
        """Resolves an archive's links. A hard link names an earlier member, and a symbolic link a relative path."""
        members, names, named_targets = _members(data)
        kinds = members[:, 0].tolist()
        rows: dict[bytes, int] = {}  # by name; as on unpacking, a later member replaces an earlier one
        leads_to: dict[int, int] = {}
        for row, name in enumerate(names):
            if kinds[row] == _HARD:
                leads_to[row] = leads_to.get(target := rows.get(_normal(named_targets[row]), -1), target)
            rows[_normal(name)] = row

        def file_of(row: int) -> int:
            for _ in range(_LONGEST_CHAIN):
                folder, row = posixpath.dirname(names[row]), leads_to.get(row, row)
                if row < 0 or kinds[row] in _PLAIN:
                    return row
                if kinds[row] != _SYMBOLIC:
                    break
                if (row := rows.get(_normal(posixpath.join(folder, named_targets[row])), -1)) < 0:
                    break
            return -1

        links = np.flatnonzero(members[:, 3])
        files = np.array([file_of(row) for row in links.tolist()], np.int64)
        links, files = links[files >= 0], files[files >= 0]
        return cls(members[links, 1], members[files, 1], members[files, 2])

    def lie_within(self, size: int) -> bool:
        """Whether the links are in order and their targets lie inside an archive of this size, as kernels assume."""
        arrays = self.offsets, self.targets, self.sizes
        if any(array.dtype != np.int64 or len(array) != len(self.offsets) for array in arrays):
            return False
        in_order = np.diff(self.offsets, prepend=0) >= _BLOCK
        return bool((in_order & (self.targets >= 0) & (self.sizes >= 0) & (self.sizes <= size - self.targets)).all())

    @cached_property
    def _added_before(self) -> Array:
        return offsets_of(self.sizes + -self.sizes % _BLOCK)

    def within(self, starts: Array, sizes: Array) -> tuple[Array, Array]:
        """For each of these stretches of the archive, the numbers of its first link and of the first link after it."""
        return self.offsets.searchsorted(starts, "right"), self.offsets.searchsorted(starts + sizes, "right")

    def added_bytes(self, starts: Array, sizes: Array) -> Array:
        """How much each of these stretches of the archive grows when its links are followed."""
        first, stop = self.within(starts, sizes)
        added: Array = self._added_before[stop] - self._added_before[first]
        return added

    def followed(self, data: Array, starts: Array, sizes: Array) -> Ranges:
        """Copies of these stretches, in which each link is a plain file with its target's bytes."""
        from blobflow.readers.formats.tar.link_kernels import copy_with_targets

        grown = sizes + self.added_bytes(starts, sizes)
        offsets = offsets_of(grown)
        copies = np.zeros(offsets[-1], np.uint8)
        copy_with_targets(data.ctypes.data, starts, starts + sizes, self.offsets, self.targets, self.sizes, copies)
        return Ranges(offsets[:-1] + copies.ctypes.data, grown, [copies])


def _members(data: Array) -> tuple[Array, list[bytes], list[bytes]]:
    """The table that `list_members` fills, each member's name, and the name that it links to."""
    from blobflow.readers.formats.tar.link_kernels import list_members

    members = np.empty((len(data) // _BLOCK, 4), np.int64)  # pages that are never written take no memory
    text = np.empty(64 * len(members), np.uint8)
    while (result := list_members(data.ctypes.data, len(data), members, text))[1] < 0:
        text = np.empty(4 * len(text), np.uint8)
    names = text[: result[1]].tobytes().split(b"\0")[:-1]
    return members[: result[0]], names[::2], names[1::2]


def _normal(path: bytes) -> bytes:
    """Normalises a member's path. tar removes the leading slash from names, but not from symbolic links' targets."""
    return posixpath.normpath(path).lstrip(b"/")
