"""The folder for what can be made again: record indexes and generated kernels."""

import os
from pathlib import Path


def cache_path(*names: str) -> Path:
    """A path in the cache folder. Neither it nor its folders need exist, or be writable."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("BLOBFLOW_CACHE") or Path(base, "blobflow"), *names)


def make_parent(path: Path) -> None:
    """Makes the folders above a cache path. They are private: an index holds a data set's keys."""
    cache_path().mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o700, exist_ok=True)
