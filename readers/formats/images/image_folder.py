"""Image files: a folder for each class, or a plain list of pictures."""

import os
import re
import stat
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError, NetWarning, counted, listed
from blobflow.proto.file_types import by_suffix
from blobflow.readers.formats.images.listings import Names, PassedOver, in_classes, in_folder, is_note
from blobflow.readers.io import sigbus
from blobflow.readers.io.byte_source import ByteSource
from blobflow.readers.stores.store import Ids, RecordIndices, Store
from blobflow.runtime.ir.values import Array

MOST_BYTES = 1 << 30  # of one file
_SPLIT = re.compile(r"(?<![a-z])(train(ing|val)?|val(id|idation)?|test(ing)?|dev|eval)(?![a-z])", re.IGNORECASE)
_SHOWN_SUFFIXES = 4


class ImageFiles(Store):
    """A store whose records are image files, at paths relative to `root`. Without `labels`, there are no classes."""

    has_file_per_record = True

    def __init__(
        self, root: Path, name: str, files: Names, labels: Array | None = None, classes: Sequence[str] = ()
    ) -> None:
        self.name, self.labels, self.classes = name, labels, classes
        self._files = files
        try:
            self.dir_fd = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise DataError(f"cannot read {name}: {error.strerror}") from error
        weakref.finalize(self, os.close, self.dir_fd).atexit = False  # threads may still be reading

    def __len__(self) -> int:
        return len(self._files)

    def names(self, ids: Ids) -> Ids:
        """The address of each file's path."""
        return self._files.starts[ids] + self._files.text.ctypes.data

    def ranges(self, ids: Ids) -> RecordIndices:
        """Returns the records with their file sizes. A file that cannot be read has the size 0."""
        from blobflow.readers.io.file_kernels import measure

        sizes = np.empty(len(ids), np.int64)
        measure(self.dir_fd, self.names(ids), sizes)
        return RecordIndices(ids, np.where((sizes < 0) | (sizes > MOST_BYTES), 0, sizes))

    def check_unchanged(self, ids: Ids | None = None) -> None:
        if sigbus.is_lost(self._files.text.ctypes.data):
            raise DataError(f"cannot read {self.name}: its index changed while it was being read", "open it again")

    def read_ahead(self, ids: Ids) -> None:
        from blobflow.readers.io.file_kernels import prefetch_files

        if hasattr(os, "posix_fadvise"):
            prefetch_files(self.dir_fd, self.names(ids))

    def key(self, i: int) -> bytes:
        return self._files[i]

    def source(self, i: int) -> str:
        return os.fsdecode(self.key(i))

    def value(self, i: int) -> bytes:
        try:
            status = os.stat(self.key(i), dir_fd=self.dir_fd)
            if not stat.S_ISREG(status.st_mode):
                raise DataError("it is not a regular file")
            if status.st_size > MOST_BYTES:
                raise DataError(f"the file has {status.st_size} bytes, and the limit for an image is {MOST_BYTES}")
            with open(os.open(self.key(i), os.O_RDONLY, dir_fd=self.dir_fd), "rb") as file:
                data = file.read()
        except OSError as error:
            raise DataError(f"cannot read the file: {error.strerror}") from error
        if not data:
            raise DataError("the file is empty")
        return data

    def record(self, i: int) -> Mapping[str, Any]:
        return {"image": self.value(i)} | ({} if self.labels is None else {"label": self.labels[i]})

    def fingerprint(self) -> str:
        """Hashes every name and some sizes. It reads no contents, so an unreadable file does not make it fail."""
        labels = b"" if self.labels is None else self.labels.tobytes()
        return self.digest([self._files.text.tobytes(), labels, self.size_of(self.sample()).tobytes()])


def open_image_folder(folder: ByteSource, limit: int | None = None) -> ImageFiles:
    """Opens a folder that has a subfolder for each class. The order and the labels are those of torchvision."""
    path, name = folder.local_path(), folder.name
    if not path.is_dir():
        return ImageFiles(path.parent, name, Names.of([os.fsencode(path.name)]))
    try:
        top = in_folder(path, limit)
        _check_links(path, name, top.dead_links.all())
        inner = in_classes(path, top.folders.all(), limit)
        classes = list(map(os.fsdecode, top.folders.all()))
        if inner.images:
            check_splits(name, classes, partial(_holds_classes, path))
    except OSError as error:
        raise DataError(f"cannot read {name}: {os.fsdecode(error.filename)}: {error.strerror}") from error
    if not inner.images and not top.images:
        return ImageFiles(path, name, top.images)  # the caller says what the folder holds instead
    if limit is None:
        warn_of_passed_over(name, top.passed_over, inner.passed_over)
        if inner.images and top.images:
            beside = counted(len(top.images), "image")
            _warn(f"{name}: left out {beside} beside the class folders, such as {os.fsdecode(top.images[0])}")
    if not inner.images:
        return ImageFiles(path, name, top.images)
    return ImageFiles(path, name, inner.images, inner.labels, classes)


def check_splits(name: str, classes: Sequence[str], holds_classes: Callable[[str], bool]) -> None:
    """Refuses a folder like data/train/cat and data/val/cat, whose labels would be the splits.

    A class may be called `train`, so splits are names that differ only in such a word, as train2017 and val2017 do.
    `holds_classes` says whether a subfolder has images only in folders of its own.
    """
    alike = defaultdict(list)
    for folder in filter(_SPLIT.search, classes):
        alike[_SPLIT.sub("*", folder)].append(folder)
    for rest, splits in alike.items():
        for split in splits if len(splits) > 1 or (rest == "*" and len(classes) == 1) else ():
            if holds_classes(split):
                raise DataError(
                    f"{name} holds splits of a data set, not classes: {listed(splits)}",
                    f"give the folder that holds the class folders, such as {os.path.join(name, split)}. "
                    "If these are the classes, rename them",
                )


def _holds_classes(path: Path, folder: str) -> bool:
    return not in_folder(path / folder, limit=1).images and bool(in_classes(path, [os.fsencode(folder)], 1).images)


def _check_links(path: Path, name: str, dead_links: Sequence[bytes]) -> None:
    """Refuses a broken link that may be a class folder, since leaving it out would shift all later labels."""
    for link in map(os.fsdecode, dead_links):
        if not is_note(os.fsencode(link)) and not by_suffix(link):
            raise DataError(
                f"{os.path.join(name, link)} may be a class, but is a link to {os.readlink(path / link)}, "
                "which cannot be reached",
                "restore or mount what it leads to, or remove the link",
            )


def warn_of_passed_over(name: str, *parts: PassedOver) -> None:
    """Counts the files that were left out because they are not named like images."""
    counts, examples = Counter[str](), dict[str, str]()
    for part in parts:
        for example, count in zip(map(os.fsdecode, part.examples), part.counts, strict=True):
            counts[suffix := Path(example).suffix.lower()] += count
            examples.setdefault(suffix, example)
    if counts:
        shown = [f"{count:,} like {examples[suffix]}" for suffix, count in counts.most_common(_SHOWN_SUFFIXES)]
        shown += ["..."] * (len(counts) > _SHOWN_SUFFIXES)
        left_out = counted(counts.total(), "file")
        _warn(f"{name}: left out {left_out} not named like an image that blobflow decodes: {', '.join(shown)}")


def _warn(message: str) -> None:
    warnings.warn(message, NetWarning, stacklevel=1)
