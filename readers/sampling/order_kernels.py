"""A shuffle that needs no table: any position's record follows from the seed and the epoch alone.

Saved reader states rely on this exact permutation, so it must never change.
"""

from typing import Any

import numpy as np

from blobflow.runtime.jit.decorators import inlined, jit

ROUNDS = 8
MIN_BITS = 8  # a Feistel network on fewer bits favours some permutations


@inlined
def _mix(x: Any) -> Any:
    """The finaliser of SplitMix64."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


@inlined
def _round_key(key: Any, i: int) -> Any:
    return _mix(key + np.uint64(i + 1) * np.uint64(0x9E3779B97F4A7C15))


@jit
def permute(positions: Any, scratch: Any, count: int, seed: int, epoch: int) -> None:
    """Replaces positions below `count` by their records: a Feistel network, with cycle walking to stay in range.

    `scratch` is as long as `positions`.
    """
    bits = MIN_BITS
    while 1 << bits < count:
        bits += 1
    low_bits = np.uint64(bits // 2)
    low_mask, high_mask = np.uint64((1 << bits // 2) - 1), np.uint64((1 << bits - bits // 2) - 1)
    key = _mix(_mix(np.uint64(seed)) + np.uint64(epoch))
    # Sweep repeatedly over the positions still out of range, so that their multiplications are pipelined.
    outside, left = scratch, len(positions)
    for k in range(left):
        outside[k] = k
    while left:
        sweep, left = left, 0
        for k in range(sweep):
            x = np.uint64(positions[outside[k]])
            high, low = x >> low_bits, x & low_mask
            for i in range(0, ROUNDS, 2):
                high ^= _mix(low + _round_key(key, i)) & high_mask
                low ^= _mix(high + _round_key(key, i + 1)) & low_mask
            record = np.int64(high << low_bits | low)
            positions[outside[k]] = record
            outside[left] = outside[k]
            left += int(record >= count)


@jit
def permute_each(positions: Any, scratch: Any, counts: Any, seed: int, keys: Any) -> None:
    """Like `permute`, where each position has its own count, and its own key in place of the epoch."""
    for k in range(len(positions)):
        permute(positions[k : k + 1], scratch, counts[k], seed, keys[k])


@jit
def uniform(positions: Any, shares: Any, seed: int, epoch: int) -> None:
    """Fills `shares` with a uniform random number in [0, 1) for each position."""
    key = _mix(_mix(_mix(np.uint64(seed)) + np.uint64(epoch)))
    for k in range(len(positions)):
        shares[k] = (_round_key(key, positions[k]) >> np.uint64(11)) / 2.0**53
