"""Image files: a folder for each class, or a plain list of pictures."""

import os
import stat
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError, NetWarning, counted
from blobflow.readers.stores import faults
from blobflow.readers.stores.base import Ids, Picks, Store
from blobflow.readers.stores.listings import SUFFIXES, Names, in_classes, in_folder, is_hidden
from blobflow.readers.stores.listings import is_image as is_image
from blobflow.runtime.values import Array

MOST_BYTES = 1 << 30  # of one file


class ImageFiles(Store):
    """The files with these paths from `root`. Without `labels`, there are no classes."""

    def __init__(
        self, root: Path, name: str, files: Names, labels: Array | None = None, classes: Sequence[str] = ()
    ) -> None:
        self.name, self.labels, self.classes = name, labels, classes
        self._files = files
        try:
            self.folder = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise DataError(f"cannot read {name}: {error.strerror}") from error
        weakref.finalize(self, os.close, self.folder).atexit = False  # threads may still be reading

    def __len__(self) -> int:
        return len(self._files)

    def names(self, ids: Ids) -> Ids:
        """The address of each file's path."""
        return self._files.starts[ids] + self._files.text.ctypes.data

    def ranges(self, ids: Ids) -> Picks:
        """A file that cannot be read has the size 0."""
        from blobflow.readers.stores.file_kernels import measure

        sizes = np.empty(len(ids), np.int64)
        measure(self.folder, self.names(ids), sizes)
        return Picks(ids, np.where((sizes < 0) | (sizes > MOST_BYTES), 0, sizes))

    def check_unchanged(self, ids: Ids | None = None) -> None:
        if faults.lost and faults.is_lost(self._files.text.ctypes.data):
            raise DataError(f"cannot read {self.name}: its index changed while it was being read", "open it again")

    def read_ahead(self, ids: Ids) -> None:
        from blobflow.readers.stores.file_kernels import will_need

        if hasattr(os, "posix_fadvise"):
            will_need(self.folder, self.names(ids))

    def key(self, i: int) -> bytes:
        return self._files[i]

    def source(self, i: int) -> str:
        return os.fsdecode(self.key(i))

    def value(self, i: int) -> bytes:
        try:
            status = os.stat(self.key(i), dir_fd=self.folder)
            if not stat.S_ISREG(status.st_mode):
                raise DataError("it is not a regular file")
            if status.st_size > MOST_BYTES:
                raise DataError(f"the file has {status.st_size} bytes, and the limit for an image is {MOST_BYTES}")
            with open(os.open(self.key(i), os.O_RDONLY, dir_fd=self.folder), "rb") as file:
                data = file.read()
        except OSError as error:
            raise DataError(f"cannot read the file: {error.strerror}") from error
        if not data:
            raise DataError("the file is empty")
        return data

    def record(self, i: int) -> Mapping[str, Any]:
        return {"image": self.value(i)} | ({} if self.labels is None else {"label": self.labels[i]})

    def fingerprint(self) -> str:
        """By every name and some sizes, so that a file that cannot be read does not prevent it."""
        labels = b"" if self.labels is None else self.labels.tobytes()
        return self.digest([self._files.text.tobytes(), labels, self.ranges(self.sample()).sizes.tobytes()])


def open_image_folder(path: Path, name: str, limit: int | None = None) -> ImageFiles:
    """Each folder in it is a class. Classes and files are in the order of their names' bytes, as in DALI."""
    if not path.is_dir():
        return ImageFiles(path.parent, name, Names.of([os.fsencode(path.name)]))
    root = os.fsencode(path)
    try:
        beside, classes, undecodable = in_folder(path, limit)
        files, deeper, more, labels = in_classes(path, classes, limit)
    except OSError as error:
        raise DataError(f"cannot read {name}: {os.fsdecode(error.filename)}: {error.strerror}") from error
    if limit is None or not (files or beside):
        warn_of_undecodable(name, undecodable + more)
    if not files and not beside:
        raise _no_images(root, name, next(_images_below(root, deeper), None))
    if limit is None and (left_out := (beside.all() if files else []) + list(_images_below(root, deeper))):
        warnings.warn(
            f"{name}: left out {counted(len(left_out), 'image')} in deeper folders or beside the class folders, "
            f"such as {os.fsdecode(left_out[0])}",
            NetWarning,
            stacklevel=1,
        )
    if not files:
        return ImageFiles(path, name, beside)
    return ImageFiles(path, name, files, labels, list(map(os.fsdecode, classes)))


def warn_of_undecodable(name: str, files: Sequence[bytes]) -> None:
    if files:
        warnings.warn(
            f"{name}: left out {counted(len(files), 'picture')} of a format that blobflow cannot decode, "
            f"such as {os.fsdecode(files[0])}",
            NetWarning,
            stacklevel=1,
        )


def _images_below(root: bytes, folders: Sequence[bytes]) -> Iterator[bytes]:
    for folder in folders:
        for parent, inner, names in os.walk(os.path.join(root, folder)):
            inner[:] = sorted(name for name in inner if not is_hidden(name))
            below = os.path.relpath(parent, root)
            yield from (os.path.join(below, name) for name in sorted(names) if is_image(name))


def _no_images(root: bytes, name: str, deeper: bytes | None) -> DataError:
    if deeper:
        inner = os.path.join(name, os.fsdecode(os.path.dirname(os.path.dirname(deeper))))
        return DataError(
            f"{name} holds images only in deeper folders, such as {os.fsdecode(deeper)}",
            f"give the folder that holds the class folders, such as {inner}",
        )
    others = sorted(os.fsdecode(other) for other in os.listdir(root) if not is_hidden(other))
    suffix = Path(others[0]).suffix if others else ""
    return DataError(
        f"{name} is a folder with no images; with no data.mdb it is not an LMDB, and with no CURRENT not a LevelDB",
        f"images end in {b', '.join(SUFFIXES).decode()}; for shards give a glob, such as "
        f"{os.path.join(name, f'*{suffix}')}"
        if others
        else "it is empty",
    )
