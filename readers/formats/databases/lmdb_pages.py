"""Finds an LMDB's records by walking its tree, a level at a time.

The library would die on a cut or damaged file, refuses one that the user's program has open, and takes a call for
each record. This reads only the tree's own pages, and trusts nothing in them. It knows the files of LMDB 0.9 and
1.0, as 64-bit machines write them.
"""

import struct
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError, listed
from blobflow.readers.io.index_cache import Index
from blobflow.readers.io.mapping import will_need
from blobflow.readers.stores.store import show_key
from blobflow.runtime.ir.values import Array, offsets_of

MAGIC = (0xBEEFC0DE).to_bytes(4, "little")
_HEADER_BYTES = {1: 16, 3: 24}  # of a page, by the format's version. It ends with its flags and two bounds.
# After a meta page's header: magic, version, page size; the unnamed database's flags, depth, count and root; the last
# page; and the number of the commit.
_META = struct.Struct("<4sI16xI44x4xHH24xQQQQ")
_BRANCH, _LEAF, _KINDS = 1, 2, 0x6F  # a page's flags
_NODE_BYTES = 8  # a size or page number in 4, flags in 2, and the key's size in 2
_OVERFLOW, _NAMED = 1, 2  # a node's flags: the value is in pages of its own; it is no record, but a named database
_SEVERAL_VALUES = 4  # a database's flag
_DEEPEST = 32
_BYTES_AT_ONCE = 1 << 20
_MANY_LEAVES = 16


def _damaged(cause: str) -> DataError:
    return DataError(f"it is damaged, cut short or not an LMDB: {cause}")


class Tree:
    """The unnamed database of the file in `data`. `commits` are the offsets of the two counts that a writer raises."""

    def __init__(self, data: Array) -> None:
        self._data = data
        head = data[:64].tobytes()
        self._header = head.find(MAGIC, 16, 28)
        if self._header < 0 or len(data) < self._header + _META.size:
            raise _damaged("it does not start with a whole meta page")
        _, version, self._page, *_ = _META.unpack_from(data.data, self._header)
        if _HEADER_BYTES.get(version) != self._header:
            raise _damaged(f"its format has version {version}, and only 1 and 3 are known")
        if self._page.bit_count() != 1 or not 512 <= self._page <= min(len(data) // 2, 1 << 16):
            raise _damaged(f"it has {len(data)} bytes, and pages of {self._page}")
        self._recent = version == 3
        self.commits = [page + self._header + _META.size - 8 for page in (0, self._page)]
        # The number that starts at each byte.
        self._u16, self._u32, self._i64 = (
            np.ndarray(len(data) - int(kind[2]) + 1, kind, data, strides=1) for kind in ("<u2", "<u4", "<i8")
        )

    def key(self, node: int) -> bytes:
        size = int.from_bytes(self._data[node + 6 : node + _NODE_BYTES].tobytes(), "little")
        return self._data[node + _NODE_BYTES : node + _NODE_BYTES + size].tobytes()

    def index(self, limit: int | None) -> Index:
        """The offset and size of each value, and the offset of its node, in key order."""
        size = len(self._data)
        metas = [_META.unpack_from(self._data.data, page + self._header) for page in (0, self._page)]
        if metas[0][:3] != metas[1][:3]:
            raise _damaged("its two meta pages disagree")
        flags, depth, entries, root, last_page, _ = max(metas, key=lambda meta: meta[-1])[3:]
        if flags & _SEVERAL_VALUES:
            raise DataError("it has several values for a key (dupsort), and a data set has one")
        # A sound file may lack free pages at its end, so a short one is walked in full to see what it has lost.
        whole = (last_page + 1) * self._page
        cut = DataError(f"it is cut short: it has {size} of {whole} bytes") if size < whole else None
        if cut and size % self._page:
            raise cut
        try:
            return self._walk(root, depth, entries, min(size, whole) // self._page, None if cut else limit)
        except DataError as error:
            raise cut or error from None

    def _walk(self, root: int, depth: int, entries: int, pages: int, limit: int | None) -> Index:
        if depth > _DEEPEST or entries > pages * self._page // _NODE_BYTES or (root >= pages) != (not depth):
            raise _damaged(f"its meta page claims {entries} records in {depth} levels from page {root}")
        used = np.zeros(pages, bool)
        level = np.array([root] if depth else [], np.int64)
        for _ in range(depth - 1):
            nodes = self._nodes(_claim(level, used), _BRANCH)[0]
            level = (self._i64[nodes] & (1 << 48) - 1)[:limit]
        _claim(level, used)
        count = entries if limit is None else min(entries, limit)
        index: list[Any] = [np.empty(count, kind) for kind in (np.int64, np.uint32, np.int64)]
        found, step, asked, named = 0, _BYTES_AT_ONCE // self._page, 0, list[int]()
        for first in range(0, len(level), step):
            if len(level) > _MANY_LEAVES:
                self._read_ahead(level[asked : first + 8 * step])
                asked = first + 8 * step
            arrays = self._values(*self._nodes(level[first : first + step], _LEAF), used)
            for whole, part in zip(index, arrays, strict=True):
                whole[found : found + len(part)] = part[: max(0, count - found)]
            found += len(arrays[0])
            named += arrays[2][self._u16[arrays[2] + 4] & _NAMED != 0].tolist()
        if found < count or found > entries:
            raise _damaged(f"it should hold {entries} records, but {found} were found")
        if named and len(named) == entries:
            names = listed([show_key(self.key(node)) for node in named[:21]])
            raise DataError(f"it holds only named databases ({names}), and a data set is in the unnamed one")
        return [array[~np.isin(index[2], named)] for array in index] if named else index

    def _read_ahead(self, leaves: Array) -> None:
        """Prefetches leaf pages. Otherwise each would fault in turn, and read the values around it too."""
        runs = np.flatnonzero((np.diff(leaves, prepend=0) != 1) | (leaves * self._page % (1 << 17) == 0))
        for page, count in zip(leaves[runs].tolist(), np.diff(runs, append=len(leaves)).tolist(), strict=True):
            will_need(self._data, page * self._page, count * self._page)

    def _nodes(self, pages: Array, kind: int) -> tuple[Array, Array]:
        """The offsets of the nodes in these pages, and for each the end of its page."""
        starts = pages * self._page
        tables, origin = starts + self._header, self._header * self._recent
        lower, upper = (self._u16[tables - back].astype(np.int64) + origin for back in (4, 2))
        sound = (self._i64[starts] == pages) & (self._u16[tables - 6] & _KINDS == kind)
        sound &= (lower > self._header) & (lower % 2 == 0) & (lower <= upper)
        counts = (lower - self._header) // 2
        sound &= counts * _NODE_BYTES <= self._page - upper
        if not sound.all():
            raise _damaged(f"page {pages[sound.argmin()]} is not the one that the tree expects")
        firsts = offsets_of(counts)
        slots = (tables - 2 * firsts[:-1]).repeat(counts) + np.arange(0, 2 * firsts[-1], 2)
        ends = (starts + self._page).repeat(counts)
        nodes = ends + (origin - self._page) + self._u16[slots]
        self._refuse((nodes < (starts + upper).repeat(counts)) | (nodes + _NODE_BYTES > ends), ends)
        return nodes, ends

    def _values(self, nodes: Array, ends: Array, used: Array) -> Index:
        sizes, flags, keys = self._u32[nodes], self._u16[nodes + 4], self._u16[nodes + 6].astype(np.int64)
        starts = nodes + _NODE_BYTES + keys + (keys & self._recent)
        apart = flags & _OVERFLOW != 0
        stops = starts + np.where(apart, 8, sizes)
        self._refuse((stops > ends) | (flags & _SEVERAL_VALUES != 0), ends)
        if (np.sort(stops)[:-1] > np.sort(nodes)[1:]).any():  # one would stand in the place of another
            raise _damaged("two of its records overlap")
        if apart.any():
            starts[apart] = _claim(self._i64[starts[apart]], used) * self._page + self._header
            self._refuse(starts + sizes > len(used) * self._page, ends)
        return starts, sizes, nodes

    def _refuse(self, wrong: Array, ends: Array) -> None:
        if wrong.any():
            raise _damaged(f"a record of page {ends[wrong.argmax()] // self._page - 1} lies outside its place")


def _claim(pages: Array, used: Array) -> Array:
    """Marks pages as used, and refuses one that comes twice: that would repeat records, or make the tree endless."""
    ranked = np.sort(pages)
    if len(ranked) and not 2 <= ranked[0] <= ranked[-1] < len(used):
        raise _damaged("it refers to a page outside the file")
    if used[ranked].any() or (ranked[1:] == ranked[:-1]).any():
        raise _damaged("it refers to one page twice")
    used[ranked] = True
    return pages
