"""Records that arrive end to end in one buffer, as from another process, and are parsed where they lie.

Making and freeing a `bytes` for each would take longer than parsing it.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from blobflow.proto.tensors import string_array
from blobflow.readers.stores.store import Ranges
from blobflow.runtime.ir.values import Array, Checked
from blobflow.runtime.memory.blobs import freeze


@dataclass(frozen=True, slots=True)
class PackedStrings:
    """Stands for a 1-D array of strings while that is in a queue. The sizes must add up to the length of the data."""

    data: bytes | memoryview
    sizes: Array  # int64

    def tolist(self) -> list[bytes]:
        return list(map(io.BytesIO(self.data).read, self.sizes.tolist()))

    def array(self) -> Checked:
        return freeze(string_array(self.tolist()))


def unpacked(entry: tuple[Checked, ...]) -> tuple[Checked, ...]:
    return tuple([blob.array() if type(blob) is PackedStrings else blob for blob in entry])


class PackedRecords:
    """The strings of several PackedStrings. It reads like a list of `bytes`, but makes those only on demand."""

    def __init__(self, addresses: Array, sizes: Array, owners: list[Any]) -> None:
        self._addresses, self._sizes, self._owners = addresses, sizes, owners

    @classmethod
    def of(cls, blobs: Sequence[PackedStrings]) -> "PackedRecords":
        sizes = np.concatenate([blob.sizes for blob in blobs])
        shifts, end = [], 0  # from a record's offset among all the data to its address
        for blob in blobs:
            shifts.append(np.frombuffer(blob.data, np.uint8).__array_interface__["data"][0] - end)
            end += len(blob.data)
        addresses = sizes.cumsum() - sizes + np.repeat(shifts, [len(blob.sizes) for blob in blobs])
        return cls(addresses, sizes, [blobs])

    def ranges(self) -> Ranges:
        return Ranges(self._addresses, self._sizes, self._owners)

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return PackedRecords(self._addresses[index], self._sizes[index], self._owners)
        return self.ranges()[index]

    def __iter__(self) -> Iterator[bytes]:
        if not len(self._sizes):
            return iter(())
        from blobflow.readers.stores.bytes_kernels import SPAN, strings_at

        spans = np.empty(len(self), SPAN)
        spans["address"], spans["size"] = self._addresses, self._sizes
        strings: list[bytes] = strings_at(spans).tolist()
        return iter(strings)

    def __radd__(self, earlier: list[bytes]) -> "PackedRecords":
        from blobflow.readers.stores.bytes_kernels import ranges_in_place

        first = ranges_in_place(earlier)
        addresses, sizes = np.append(first.addresses, self._addresses), np.append(first.sizes, self._sizes)
        return PackedRecords(addresses, sizes, [first, *self._owners])
