"""Databases that are folders, which appear whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from blobflow.proto.atomic import staging_folder
from blobflow.proto.errors import DataError
from blobflow.proto.files import writing


@contextlib.contextmanager
def draft_folder(path: Path) -> Iterator[tuple[Path, Path]]:
    """An empty folder to `replace` the one at `path`, and where `path` really leads. What is left of it is removed."""
    target = Path(os.path.realpath(path))
    with writing(path):
        if target.exists() and not target.is_dir():
            raise DataError(f"cannot write {path}: it is a file, and this type of database is a folder")
        with staging_folder(target.parent) as staging:
            (draft := staging / "draft").mkdir()
            yield draft, target
