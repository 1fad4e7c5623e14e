"""Seeds the global generators of `random`, NumPy and PyTorch, from which the user's Python draws."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from blobflow.runtime.transforms.sample_context import RngKey

_SALT = 0x5EED


def record_seeds(key: RngKey, salt: int = 0) -> list[int]:
    """Returns a seed for each of the key's records. `salt` tells apart the functions that see one record."""
    seeds: list[int] = key.bits(salt ^ _SALT, 1)[:, 0].tolist()
    return seeds


def seed_globals(seed: int) -> None:
    """Seeds the generators from 64 bits. NumPy and PyTorch take 32 each, and would agree if those were the same."""
    random.seed(seed)
    np.random.seed(seed >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def global_states() -> tuple[Any, ...]:
    torch = sys.modules.get("torch")
    return random.getstate(), np.random.get_state(legacy=False), torch and torch.default_generator.get_state()


def set_global_states(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    if states[2] is not None:
        sys.modules["torch"].default_generator.set_state(states[2])


@contextlib.contextmanager
def globals_preserved() -> Iterator[None]:
    """Puts the generators back afterwards, so that seeding them in the user's own process leaves no trace."""
    states = global_states()
    try:
        yield
    finally:
        set_global_states(states)
