"""WebDataset: a tar in which files that follow each other and share a name up to its first dot are one sample."""

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.file_types import TAR
from blobflow.readers.formats.tar.links import Links
from blobflow.readers.io.index_cache import Index
from blobflow.readers.stores.framed_file import FramedFile, grown
from blobflow.readers.stores.store import Ids, Ranges, show_key
from blobflow.runtime.ir.values import Array

# What a sample's links may add to it is the larger of these: a number of bytes, and a multiple of the archive's size.
_MOST_LINKED_BYTES, _MOST_LINKED_ARCHIVES = 1 << 30, 4


class Tar(FramedFile):
    """A record is a sample's stretch of the archive, headers and all, with each link replaced by the file that it
    leads to. A link that leads to no file in the archive stays, and the record's format refuses it.

    After the records' offsets and sizes, the index has the end of each key, the keys, the three arrays of `Links`,
    and the number of links in samples.
    """

    file_type = TAR
    _cached_links: Links | None = None

    def build(self, limit: int | None) -> Index:
        index = super().build(limit)
        if limit and self.compression and len(index[4]) < index[7][0]:  # a target may lie past what was unpacked
            index = super().build(None)
            index = [*(array[:limit] for array in index[:3]), *index[3:]]
        return index

    def scan(self, limit: int | None) -> Index:
        from blobflow.readers.formats.tar.member_kernels import BLOCK, walk

        # Pages that are never written take no memory, so there is room for the most samples that could be there.
        room = limit + 3 if limit else len(self.data) // BLOCK + 4
        spans, keys = np.empty((room, 5), np.int64), np.empty(16 * room, np.uint8)
        while (result := walk(self.data.ctypes.data, len(self.data), self.cut, spans, keys))[1] == 1:
            keys = grown(keys)
        starts, ends, key_ends, members, link_counts = spans[: result[0]].T.copy()
        keys = keys[: key_ends[-1] if len(starts) else 0]
        if members.any() and not members.all():
            key_sizes, kept = np.diff(key_ends, prepend=0), _merge_damage(starts, ends, members, len(self.data))
            keys, key_ends = keys[kept.repeat(key_sizes)], key_sizes[kept].cumsum()
            starts, ends = starts[kept], ends[kept]
        starts, sizes, count = starts[:limit], (ends - starts)[:limit], link_counts[:limit].sum(keepdims=True)
        links = self._links_in(starts, sizes) if count[0] else [np.empty(0, np.int64)] * 3
        return [starts, sizes, key_ends[:limit], keys.copy(), *links, count]

    def _links_in(self, starts: Array, sizes: Array) -> Index:
        links = Links.in_archive(self.data)
        added, most = links.added_bytes(starts, sizes), max(_MOST_LINKED_BYTES, _MOST_LINKED_ARCHIVES * len(self.data))
        if added.max() > most:
            raise DataError(
                f"{self.name} at byte {starts[added.argmax()]}: the links of one sample lead to {added.max():,} bytes, "
                f"and the limit for this archive is {most:,}"
            )
        count = links.offsets.searchsorted(starts[-1] + sizes[-1], "right")
        return [links.offsets[:count], links.targets[:count], links.sizes[:count]]

    def has_valid_extras(self, index: Index) -> bool:
        if len(index) < 8 or len(index[2]) != len(index[0]) or len(index[7]) != 1:
            return False
        return not any(map(len, index[4:7])) or Links(*index[4:7]).lie_within(self.data_size(index))

    @property
    def links(self) -> int:
        return int(self.index[7][0])

    def follow_links(self, ranges: Ranges, rows: Ids, ids: Ids) -> None:
        starts, sizes = self.starts[ids], self.sizes[ids].astype(np.int64)
        if len(linked := np.flatnonzero(np.subtract(*self._links.within(starts, sizes)))):
            copies = self._links.followed(self.data, starts[linked], sizes[linked])
            ranges.addresses[rows[linked]], ranges.sizes[rows[linked]] = copies.addresses, copies.sizes
            ranges.owners += copies.owners

    @property
    def _links(self) -> Links:
        """The links in the current index. They are read again after `build` has replaced it."""
        if self._cached_links is None or self._cached_links.offsets is not self.index[4]:
            self._cached_links = Links(*self.index[4:7])
        return self._cached_links

    def size_of(self, ids: Ids) -> Array:
        sizes = super().size_of(ids)
        return sizes + self._links.added_bytes(self.starts[ids], sizes) if self.links else sizes

    def key(self, i: int) -> bytes:
        ends, keys = self.index[2:4]
        return keys[ends[i - 1] if i else 0 : ends[i]].tobytes()

    def source(self, i: int) -> str:
        if key := self.key(i):
            return f"{self.name}:{show_key(key)}"
        return f"{self.name} at byte {self.starts[i]}" + (f", after {show_key(self.key(i - 1))}" if i else "")


def _merge_damage(starts: Array, ends: Array, members: Array, size: int) -> Array:
    """Joins each damaged span with the samples beside it that lack members, and returns which spans remain.

    Otherwise one fault would be two bad records, or a default would stand in for a member that was lost.
    """
    often = np.bincount(members)[1:]
    usual = len(often) - int(often[::-1].argmax())
    kept, last = np.ones(len(starts), bool), -1
    for damaged in np.flatnonzero(members == 0).tolist():
        # An only sample has no other to show that it is whole.
        short = members[damaged - 1] < usual or often.sum() == 1 and ends[damaged] == size
        before = damaged - 1 > last and short and ends[damaged - 1] == starts[damaged]
        first, last = damaged - int(before), damaged
        held = members[first]
        while last + 1 < len(starts) and starts[last + 1] == ends[last] and 0 < members[last + 1] < usual:
            if last > damaged and held + members[last + 1] > usual:
                break
            last, held = last + 1, held + members[last + 1]
        named = first if before or last == damaged else damaged + 1
        # What is not whole blocks is known to be cut, so a sample that is cut between its members loses a byte.
        starts[named], ends[named] = starts[first], ends[last] - (before and starts[damaged] == size)
        kept[first : last + 1] = False
        kept[named] = True
    return kept
