"""WebDataset: a tar in which files that follow each other and share a name up to its first dot are one sample."""

import numpy as np

from blobflow.readers.stores.base import show_key
from blobflow.readers.stores.framed import FramedFile, grown
from blobflow.readers.stores.index_cache import Index
from blobflow.runtime.values import Array


class Tar(FramedFile):
    """A record is a sample's stretch of the archive, headers and all."""

    @staticmethod
    def starts_like(head: bytes) -> bool:
        return head[257:263] in (b"ustar\0", b"ustar ")

    def scan(self, limit: int | None) -> Index:
        from blobflow.readers.stores.tar_kernels import BLOCK, walk

        # Pages that are never written take no memory, so there is room for the most samples that could be there.
        room = limit + 3 if limit else len(self.data) // BLOCK + 4
        spans, keys = np.empty((room, 4), np.int64), np.empty(16 * room, np.uint8)
        while (result := walk(self.data.ctypes.data, len(self.data), self.cut, spans, keys))[1] == 1:
            keys = grown(keys)
        starts, ends, key_ends, members = spans[: result[0]].T.copy()
        keys = keys[: key_ends[-1] if len(starts) else 0]
        if members.any() and not members.all():
            key_sizes, kept = np.diff(key_ends, prepend=0), _merge_damage(starts, ends, members, len(self.data))
            keys, starts, ends, key_ends = (
                keys[kept.repeat(key_sizes)],
                starts[kept],
                ends[kept],
                key_sizes[kept].cumsum(),
            )
        return [starts[:limit], (ends - starts)[:limit], key_ends[:limit], keys.copy()]

    def has_keys(self, index: Index) -> bool:
        return len(index) >= 4 and len(index[2]) == len(index[0])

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
