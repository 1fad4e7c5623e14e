"""Walks the features of a TFRecord's Examples by name, without reading their values."""

from typing import Any

import numpy as np

from blobflow.readers.formats.parsing.wire_kernels import BYTES, byte, field
from blobflow.readers.formats.tfrecord.framing_kernels import FRAME, HEAD, SOUND, state
from blobflow.runtime.jit.decorators import inlined, jit
from blobflow.runtime.jit.memory_kernels import array_at

FEATURES, FEATURE_LISTS = 1, 2  # the fields of a SequenceExample
# The columns of `take_census`'s table: the hash of a feature's name, the first record that has values for it, the first
# record that has none, and the latest examined record that has some.
HASH, FIRST_WITH, FIRST_WITHOUT, _LATEST_WITH = range(4)
SLOTS = 1 << 12
_MOST_NAMES = SLOTS // 2
_BYTES_LIST_TAG = 0x0A


@inlined
def entry(data: Any, at: int, end: int) -> tuple[int, int, int, int, int]:
    """Parses the entry at offset `at` of an Example's map from names to features.

    Returns the start and end of the name, the start and end of the feature, and the offset of the next entry, which is
    -1 if this one is malformed.
    """
    number, wire, inner, at = field(data, at, end)
    if at < 0 or number != 1 or wire != BYTES:
        return 0, 0, 0, 0, -1
    key = key_end = feature = feature_end = 0
    while inner < at:
        part, wire, start, inner = field(data, inner, at)
        if inner < 0 or wire != BYTES:
            return 0, 0, 0, 0, -1
        if part == 1:
            key, key_end = start, inner
        elif part == 2:
            feature, feature_end = start, inner
    return key, key_end, feature, feature_end, at


@inlined
def _hash_filled(data: Any, hashes: Any) -> int:
    """Writes to `hashes` a non-negative hash of the name of each feature that has values in the Example `data`.

    Returns the number of hashes, or -1 if `data` is not an Example.
    """
    outer, count = 0, 0
    while outer < len(data):
        number, wire, at, outer = field(data, outer, len(data))
        if outer < 0:
            return -1
        while number <= FEATURE_LISTS and wire == BYTES and at < outer and count < len(hashes):
            key, key_end, start, end, at = entry(data, at, outer)
            if at < 0:
                return -1
            # An empty list is its tag and a length of 0, and one of numbers may also hold an empty packed run.
            is_empty_run = end - start == 4 and byte(data, start) != _BYTES_LIST_TAG and byte(data, start + 2) == 0x0A
            if end - start > 2 and not is_empty_run:
                value = number
                for i in range(key, key_end):
                    value = (value * 257 + byte(data, i)) & 0x3FFFFFFFFFFFFF
                hashes[count] = value
                count += 1
    return count


@inlined
def _slot(census: Any, value: int) -> int:
    """Returns the row of the hash table `census` that holds this hash, or else the free row where it belongs."""
    slot = value % (SLOTS - 3)
    while census[slot, HASH] >= 0 and census[slot, HASH] != value:
        slot = (slot + 1) % SLOTS
    return slot


@jit
def take_census(base: int, starts: Any, sizes: Any, census: Any, hashes: Any) -> None:
    """Finds, for each feature name in a TFRecord file, the first record that has values for it and the first without.

    The results go to `census`, a hash table of `SLOTS` rows that starts as all -1. `hashes` is scratch space. Only a
    record that would change the table has its checksum verified, and a damaged one is ignored.
    """
    first, names, universal = -1, 0, 0  # the last is the number of names that every record so far has
    for record in range(len(starts)):
        count = _hash_filled(array_at(base + starts[record] + HEAD, max(sizes[record] - FRAME, 0), np.uint8), hashes)
        is_new, shared = first < 0, 0
        for i in range(count):
            slot = _slot(census, hashes[i])
            is_new |= census[slot, HASH] < 0 and names < _MOST_NAMES
            shared += census[slot, HASH] >= 0 and census[slot, FIRST_WITHOUT] < 0
        if count < 0 or not (is_new or shared < universal) or state(base + starts[record], sizes[record]) != SOUND:
            continue
        for i in range(count):
            slot = _slot(census, hashes[i])
            if census[slot, HASH] < 0 and names < _MOST_NAMES:
                census[slot, HASH], census[slot, FIRST_WITH], census[slot, FIRST_WITHOUT] = hashes[i], record, first
                names += 1
            census[slot, _LATEST_WITH] = record
        first, universal = record if first < 0 else first, 0
        for slot in range(SLOTS):
            if census[slot, HASH] >= 0 and census[slot, FIRST_WITHOUT] < 0:
                if census[slot, _LATEST_WITH] == record:
                    universal += 1
                else:
                    census[slot, FIRST_WITHOUT] = record
