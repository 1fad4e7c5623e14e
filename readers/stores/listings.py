"""The images in a folder and in its class folders. Long lists are cached, for as long as no folder's times move."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from blobflow.readers.stores import index_cache
from blobflow.readers.stores.index_cache import Index
from blobflow.runtime.values import Array, offsets_of

SUFFIXES = tuple(b".bmp .gif .jfif .jp2 .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm .tif .tiff .webp".split())
# Phones and cameras write these, and whoever has them in a folder takes them for its photos.
_UNDECODABLE = tuple(b".arw .avif .cr2 .cr3 .dng .heic .heif .jxl .nef .orf .raf .rw2".split())
_FEW = 2000  # so few files are listed in a few milliseconds


def is_image(name: bytes) -> bool:
    return name.lower().endswith(SUFFIXES) and not is_hidden(name)


def is_undecodable(name: bytes) -> bool:
    return name.lower().endswith(_UNDECODABLE) and not is_hidden(name)


def is_hidden(name: bytes) -> bool:
    return name.startswith(b".") or name == b"__MACOSX"


@dataclass(frozen=True)
class Names:
    """Paths end to end, each closed by a zero."""

    text: Array
    starts: Array

    @classmethod
    def of(cls, names: Sequence[bytes]) -> Self:
        sizes = np.fromiter(map(len, names), np.int64, len(names)) + 1
        return cls(np.frombuffer(b"\0".join([*names, b""]), np.uint8), offsets_of(sizes))

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        every = [cls.of([]), *parts]
        sizes = np.concatenate([np.diff(part.starts) for part in every])
        return cls(np.concatenate([part.text for part in every]), offsets_of(sizes))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, i: int) -> bytes:
        return self.text[self.starts[i] : self.starts[i + 1]].tobytes().partition(b"\0")[0]

    def all(self) -> list[bytes]:
        return self.text.tobytes().split(b"\0")[:-1]


def _listing(folder: bytes) -> tuple[list[bytes], list[bytes], list[bytes]]:
    images, folders, undecodable = [], [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                folders.append(entry.name)
            elif is_image(entry.name):
                images.append(entry.name)
            elif is_undecodable(entry.name):
                undecodable.append(entry.name)
    return sorted(images), sorted(name for name in folders if not is_hidden(name)), sorted(undecodable)


def in_folder(path: Path, limit: int | None) -> tuple[Names, list[bytes], list[bytes]]:
    """Its images, its folders, and its pictures that cannot be decoded."""

    def build() -> Index:
        images, folders, others = map(Names.of, _listing(os.fsencode(path)))
        return images.text, images.starts, folders.text, folders.starts, others.text, others.starts

    stamp = index_cache.stamp_of("folder", [path.stat()])
    index = index_cache.cached(path, stamp, build, None if limit else _is_long, lambda index: _is_sound(index, 6))
    return Names(*index[:2]), Names(*index[2:4]).all(), Names(*index[4:6]).all()


def in_classes(
    path: Path, classes: Sequence[bytes], limit: int | None
) -> tuple[Names, list[bytes], list[bytes], Array]:
    """What `in_folder` gives for these folders, as paths from `path`, and each image's class."""
    folders = [os.path.join(os.fsencode(path), name) for name in classes]

    def build() -> Index:
        parts, below, undecodable, count = [], list[bytes](), list[bytes](), 0
        for name, folder in zip(classes, folders, strict=True):
            images, inner, refused = _listing(folder)
            parts.append(Names.of([b"%b/%b" % (name, image) for image in images]))
            below += [os.path.join(name, each) for each in inner]
            undecodable += [os.path.join(name, each) for each in refused]
            if limit and (count := count + len(images)) >= limit:
                break
        files, deeper, others = Names.joined(parts), Names.of(below), Names.of(undecodable)
        labels = np.arange(len(parts), dtype=np.int32).repeat(list(map(len, parts)))
        return files.text, files.starts, deeper.text, deeper.starts, others.text, others.starts, labels

    stamp = None if limit else index_cache.stamp_of("classes", list(map(os.stat, folders)), b"/".join(classes))
    index = index_cache.cached(
        path / "*", stamp, build, _is_long, lambda index: _is_sound(index, 7) and len(index[6]) == len(index[1]) - 1
    )
    return Names(*index[:2]), Names(*index[2:4]).all(), Names(*index[4:6]).all(), index[6]


def _is_long(index: Index) -> bool:
    return len(index[1]) > _FEW


def _is_sound(index: Index, arrays: int) -> bool:
    """Kernels go by a cached listing, so whatever it is, each name must end inside its text."""
    if len(index) != arrays or index[1].dtype != np.int64 or not len(index[1]):
        return False
    text, starts = index[0], index[1][:-1]
    return not len(starts) or bool(0 <= starts.min() <= starts.max() < len(text) and text[-1] == 0)
