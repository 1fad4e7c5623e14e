"""Copies with changes. Resolving a net makes thousands, and `dataclasses.replace` takes five times as long."""

from typing import Any, TypeVar

T = TypeVar("T")


def altered(original: T, /, **changes: Any) -> T:
    """A shallow copy, also of a frozen dataclass. It runs no `__init__` or `__post_init__`."""
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **changes)
    return copy
