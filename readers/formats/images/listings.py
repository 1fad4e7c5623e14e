"""The images in a folder and below its class folders. Long lists are cached, for as long as no folder's times move."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from blobflow.readers.io import index_cache
from blobflow.readers.io.index_cache import Index
from blobflow.runtime.ir.values import Array, offsets_of
from blobflow.runtime.system.sandbox import is_hidden

SUFFIXES = tuple(
    b".avif .bmp .dib .gif .j2k .jfif .jp2 .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm .tif .tiff .webp".split()
)
_NOTE_SUFFIXES = tuple(
    b".cfg .csv .html .ini .ipynb .json .jsonl .log .md .py .rst .sh .tsv .txt .xml .yaml .yml".split()
)
_FEW = 2000  # so few files are listed in a few milliseconds


def is_image(name: bytes) -> bool:
    return name.lower().endswith(SUFFIXES) and not name.startswith(b".")


def is_note(name: bytes) -> bool:
    """Whether a file is of the kind that describes a data set, and that nobody would take for one of its records."""
    return name.lower().endswith(_NOTE_SUFFIXES) or os.path.basename(name).upper().startswith((b"README", b"LICEN"))


@dataclass(frozen=True)
class Names:
    """File paths in one buffer, each terminated by a zero byte, as kernels read them."""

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


class PassedOver(NamedTuple):
    """Files that are not images, by suffix: an example of each, and how many have it. The most frequent come first."""

    examples: Sequence[bytes] = ()
    counts: Sequence[int] = ()

    @classmethod
    def of(cls, paths: Iterable[bytes]) -> Self:
        examples, counts = dict[bytes, bytes](), Counter[bytes]()
        for path in paths:
            suffix = os.path.splitext(path)[1].lower()
            examples.setdefault(suffix, path)
            counts[suffix] += 1
        ranked = counts.most_common()
        return cls([examples[suffix] for suffix, _ in ranked], [count for _, count in ranked])


class Listing(NamedTuple):
    """The contents of a folder, as paths relative to it."""

    images: Names
    labels: Array  # of each image below the class folders. It is empty for the top folder
    folders: Names  # of the top folder
    dead_links: Names  # of the top folder, but for those that are named like images
    passed_over: PassedOver


class _Entries(NamedTuple):
    """The names in one folder, each list in order."""

    images: list[bytes]
    folders: list[bytes]
    others: list[bytes]
    links: list[bytes]  # the folders and others that are symbolic links


def _listing(folder: bytes) -> _Entries:
    found = _Entries([], [], [], [])
    with os.scandir(folder) as entries:
        for entry in entries:
            name, is_link = entry.name, entry.is_symlink()
            is_folder = os.path.isdir(entry) if is_link else entry.is_dir()  # `is_dir` raises at a link to itself
            if not is_folder and is_image(name):
                found.images.append(name)
            elif not is_hidden(os.fsdecode(name)):
                (found.folders if is_folder else found.others).append(name)
                if is_link:
                    found.links.append(name)
            elif not is_folder and not name.startswith(b"._") and name.lower().endswith(SUFFIXES):  # not macOS's own
                found.others.append(name)
    return _Entries(*map(_in_order, found))


def _in_order(names: list[bytes]) -> list[bytes]:
    """Sorts names as `str`, as torchvision does. That is byte order, unless a name is not valid UTF-8."""
    return sorted(names, key=None if b"".join(names).isascii() else os.fsdecode)


class _Walk:
    """Lists folders below `root`, and keeps a stamp of everything on which the result depends."""

    def __init__(self, root: bytes) -> None:
        self.root = root
        self.watched: list[bytes] = []
        self.stamps: list[str | None] = []

    def entries(self, folder: bytes) -> _Entries:
        """Lists a folder, without the links that would make the walk loop."""
        self._watch(folder)  # first, so that a change during the listing makes it stale
        found = _listing(os.path.join(self.root, folder))
        loops = set()
        holders = [self._real(folder), self._real(b"")] if found.links else []
        for link in found.links:
            self._watch(path := os.path.join(folder, link))  # its target may come or go while its folder stays the same
            target = self._real(path)
            if any(holder.startswith(target) for holder in holders):
                loops.add(link)
        return found._replace(folders=[name for name in found.folders if name not in loops])

    def below(self, top: bytes) -> Iterator[tuple[bytes, _Entries]]:
        """Yields each folder at or below `top` once, in path order, by its path without links if it has one."""
        found: dict[bytes, _Entries] = {}
        seen = set()
        plain, linked = [top], list[bytes]()
        while plain or linked:
            folder = (plain or linked).pop()
            status = os.stat(os.path.join(self.root, folder))
            if (identity := (status.st_dev, status.st_ino)) not in seen:
                seen.add(identity)
                found[folder] = entries = self.entries(folder)
                links = set(entries.links)
                for name in reversed(entries.folders):
                    (linked if name in links else plain).append(os.path.join(folder, name))
        return ((folder, found[folder]) for folder in _in_order(list(found)))

    def _real(self, path: bytes) -> bytes:
        """Where a path leads, with a slash at its end."""
        return os.path.join(os.path.realpath(os.path.join(self.root, path)), b"")

    def _watch(self, path: bytes) -> None:
        self.watched.append(path)
        self.stamps.append(_stamp(os.path.join(self.root, path)))


def in_folder(path: Path, limit: int | None) -> Listing:
    """Lists the folder's own entries. Files such as a README are not reported as passed over."""

    def build(walk: _Walk) -> Listing:
        images, folders, others, links = walk.entries(b"")
        dead = [link for link in links if not os.path.exists(os.path.join(walk.root, link))]
        passed_over = PassedOver.of(name for name in others if not is_note(name))
        return Listing(Names.of(images), np.empty(0, np.int32), Names.of(folders), Names.of(dead), passed_over)

    return _cached(path, path, b"", build, may_write=not limit)


def in_classes(path: Path, classes: Sequence[bytes], limit: int | None) -> Listing:
    """Lists the images at any depth in these class folders, in the order of torchvision's ImageFolder."""

    def build(walk: _Walk) -> Listing:
        parts, others, total = [], list[bytes](), 0
        for name in classes:
            images: list[bytes] = []
            for folder, entries in walk.below(name):
                images += [b"%b/%b" % (folder, image) for image in entries.images]
                others += [b"%b/%b" % (folder, other) for other in entries.others]
            parts.append(Names.of(images))
            if limit and (total := total + len(images)) >= limit:
                break
        labels = np.arange(len(parts), dtype=np.int32).repeat(list(map(len, parts)))
        return Listing(Names.joined(parts), labels, Names.of([]), Names.of([]), PassedOver.of(others))

    if limit or not classes:
        return build(_Walk(os.fsencode(path)))
    return _cached(path, path / "*", b"/".join(classes), build, may_write=True)


def _cached(path: Path, key: Path, classes: bytes, build: Callable[[_Walk], Listing], may_write: bool) -> Listing:
    """Returns a listing through the index cache. The entry names the walked folders, and hashes their times."""
    root = os.fsencode(path)

    def build_index() -> Index:
        walk = _Walk(root)
        images, labels, folders, dead_links, (examples, counts) = build(walk)
        lists = images, folders, dead_links, Names.of(examples), Names.of(walk.watched)
        arrays = [array for names in lists for array in (names.text, names.starts)]
        return [*arrays, labels, np.array(counts, np.int64), np.frombuffer(_digest(walk.stamps), np.uint8)]

    def is_worth_keeping(index: Index) -> bool:
        return len(index[1]) > _FEW and len(index[-1]) > 0

    def is_current(index: Index) -> bool:
        if not _is_valid(index, has_labels=bool(classes)):
            return False
        digest = _digest([_stamp(os.path.join(root, each)) for each in Names(*index[8:10]).all()])
        return bool(digest) and digest == index[-1].tobytes()

    stamp = index_cache.stamp_of("listing", [], classes)
    keeps = is_worth_keeping if may_write else None
    index = index_cache.cached(os.path.realpath(key), stamp, build_index, keeps, is_current)
    images, folders, dead_links, examples = (Names(*index[at : at + 2]) for at in range(0, 8, 2))
    return Listing(images, index[10], folders, dead_links, PassedOver(examples.all(), index[11].tolist()))


def _stamp(path: bytes) -> str | None:
    """Returns a folder's cache key, or None if it changed too recently for a further change to show."""
    try:
        return index_cache.stamp_of("folder", [os.stat(path)])
    except OSError:
        return "missing"


def _digest(stamps: list[str | None]) -> bytes:
    """Hashes the folders' cache keys. The result is empty if any key is None."""
    return b"" if None in stamps else hashlib.sha256(repr(stamps).encode()).digest()


def _is_valid(index: Index, has_labels: bool) -> bool:
    """Whether each name in a cached listing ends inside its buffer. Kernels read them without checking bounds."""
    if len(index) != 13 or index[1].dtype != np.int64 or not len(index[1]):
        return False
    text, starts = index[0], index[1][:-1]
    if len(index[10]) != len(starts) * has_labels or len(index[11]) != len(Names(*index[6:8]).all()):
        return False
    return not len(starts) or bool(0 <= starts.min() <= starts.max() < len(text) and text[-1] == 0)
