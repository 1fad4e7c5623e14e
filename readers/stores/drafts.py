"""Folders that appear whole or not at all."""

import contextlib
import ctypes
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from blobflow.proto.errors import DataError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def draft_folder(path: Path) -> Iterator[tuple[Path, Path]]:
    """An empty folder beside `path`, and where `path` really leads. What is left of the draft is removed."""
    target = Path(os.path.realpath(path))
    draft, owner = target.parent / f".{os.urandom(8).hex()}.partial", os.getpid()
    try:
        if target.exists() and not target.is_dir():
            raise DataError(f"cannot write {path}: it is a file, and this type of database is a folder")
        draft.mkdir()
        yield draft, target
    except OSError as error:
        raise DataError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if os.getpid() == owner:  # a forked child leaves its parent's draft alone
            shutil.rmtree(draft, ignore_errors=True)


def swap_in(draft: Path, target: Path) -> None:
    """Puts the draft in the target's place, and any earlier target in the draft's."""
    for file in draft.iterdir():
        with open(file, "rb") as opened:
            os.fsync(opened.fileno())
    if not target.exists():
        draft.rename(target)
        return
    shutil.copymode(target, draft)
    if not _exchange(draft, target):
        # A kill between these renames leaves the earlier folder whole, under a name that says what it is.
        earlier = target.rename(target.with_name(f"{target.name}.earlier-{os.urandom(4).hex()}"))
        try:
            draft.rename(target)
        except BaseException:
            earlier.rename(target)
            raise
        earlier.rename(draft)


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two folders in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and not rename(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE)
