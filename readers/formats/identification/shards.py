"""Data sets of several files: finds a gap in their numbers, and suggests a glob for them."""

import fnmatch
import glob
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from blobflow.proto.errors import DataError
from blobflow.proto.file_types import WHAT_IS_READ
from blobflow.readers.formats.identification.db_types import file_type, known_type
from blobflow.readers.formats.images.listings import SUFFIXES, PassedOver, is_image
from blobflow.readers.formats.registry import FORMATS, UNMARKED_FOLDER
from blobflow.readers.formats.tables.partitions import PARTITION
from blobflow.readers.io.byte_source import LocalFile
from blobflow.runtime.system.sandbox import PathSandbox, is_hidden

_NUMBERED = re.compile(r"(.*\D|)(\d{1,9})([-_]of[-_](\d{1,9})(?!\d).*)", re.ASCII | re.DOTALL)
_MOST_SHARDS = 1_000_000  # a larger N in "-of-N" is no count of files
_MOST_SAMPLED = 200  # files whose type is looked up for a suggestion
_SEARCHED_FOLDERS = 50  # for something to say about a folder that has no images
_DIGITS = re.compile(r"[0-9]+")


class _Shard(NamedTuple):
    """A path such as train-00002-of-00004.tar, split around the shard's number."""

    before: str
    digits: str
    after: str
    total: int

    def renumbered(self, number: int) -> str:
        return f"{self.before}{number:0{len(self.digits)}}{self.after}"


def is_numbered(name: str) -> bool:
    """Whether a path is named like one of N shards."""
    return bool(_NUMBERED.fullmatch(name)) and not is_image(os.fsencode(os.path.basename(name)))


def table_parts(names: Iterable[str]) -> list[str]:
    """Returns the Parquet parts among the paths below a folder, if it is one table as Spark writes it, or else none.

    Beside its parts such a folder has only marks such as _SUCCESS, and folders of partitions such as year=2024.
    """
    parts = []
    for name in names:
        *folders, last = name.split("/")
        folders = list(itertools.dropwhile(PARTITION.fullmatch, folders))
        if not (folders[0] if folders else last).startswith((".", "_")):
            if folders or not last.endswith(".parquet"):
                return []
            parts.append(name)
    return sorted(parts)


def check_complete(sandbox: PathSandbox, pattern: str, names: Sequence[str]) -> None:
    """Raises DataError if the matches of a pattern are numbered "-of-N", and one that it would match is missing."""
    for shards in _series(names):
        by_number = {int(shard.digits): shard for shard in shards}
        sample, total = min(shards, key=lambda shard: len(shard.digits)), shards[0].total
        if not max(by_number) <= total <= _MOST_SHARDS:
            continue
        absent = [number for number in range(1, total) if number not in by_number]
        # Shards count from 0 or from 1. If neither end is there, either may be the missing one.
        if not any(end in by_number or os.path.lexists(sandbox.root / sample.renumbered(end)) for end in (0, total)):
            absent += [0, total]
        missing = sandbox.would_match(pattern, map(sample.renumbered, absent))
        if not (missing := [name for name in missing if not os.path.lexists(sandbox.root / name)]):
            continue
        which = " or ".join(missing) if missing == [sample.renumbered(0), sample.renumbered(total)] else missing[0]
        raise DataError(
            f"{which} is missing: {pattern} matches {len(by_number):,} of the {total:,} shards",
            f"to read only some shards, name them in braces, such as {_first_run(by_number)}",
        )


def _series(names: Iterable[str]) -> Iterator[list[_Shard]]:
    """Groups the numbered names. Folders have a series each, unless they hold different parts of one."""
    alike: dict[tuple[str, int], dict[str, list[_Shard]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        if "of" in name and is_numbered(name) and (match := _NUMBERED.fullmatch(name)):
            shard = _Shard(match[1], match[2], match[3], int(match[4]))
            parent, stem = os.path.split(shard.before)
            alike[stem, shard.total][parent].append(shard)
    for by_parent in alike.values():
        every = [shard for shards in by_parent.values() for shard in shards]
        yield from [every] if len({int(shard.digits) for shard in every}) == len(every) else by_parent.values()


def _first_run(by_number: dict[int, _Shard]) -> str:
    """A pattern for the first shards that follow each other without a gap."""
    first = last = by_number[min(by_number)]
    while (following := by_number.get(int(last.digits) + 1)) and following[::2] == first[::2]:
        last = following
    return f"{first.before}{{{first.digits}..{last.digits}}}{first.after}"


def suggested_glob(folder: Path) -> str | None:
    """A glob for the shards in a folder that matches none of its other files, or None if it has no shards."""
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        return None
    # One file stands for all that have its suffix, or without one its name, but for the digits.
    alike = defaultdict(list)
    for name in names:
        alike[_DIGITS.sub("0", _suffix(name) or name)].append(name)
    types: dict[str, str] = {}
    for group in sorted(alike.values(), key=len, reverse=True)[:_MOST_SAMPLED]:
        if (db_type := known_type(LocalFile(folder / group[0]))) and db_type != UNMARKED_FOLDER:
            types |= dict.fromkeys(group, db_type)
    if not types:
        return None
    # NumPy files are often the side files of other shards.
    counts = Counter(types.values())
    usual = max(counts, key=lambda db_type: (counts[db_type], not FORMATS[db_type].is_columnar))
    shards = [name for name in names if types.get(name) == usual]
    first = glob.escape(shards[0])
    globs = [_DIGITS.sub("*", f"*{glob.escape(_suffix(shards[0]))}"), _DIGITS.sub("*", first)]
    globs += [_DIGITS.sub("*[0-9]", first), first]
    matches = {each: set(fnmatch.filter(names, each)) for each in globs}
    best = max((each for each in globs if matches[each] <= set(shards)), key=lambda each: len(matches[each]))
    return re.sub(r"\*+", "*", best)


def _suffix(name: str) -> str:
    return "".join(Path(name).suffixes[-2 if name.endswith(".gz") else -1 :])


def no_images_error(path: Path, name: str) -> DataError:
    """Says what the folder holds instead: shards, for which a glob is needed, or files of another format."""
    files: list[str] = []
    for parent, folders, names in itertools.islice(os.walk(path), _SEARCHED_FOLDERS):
        folders[:] = sorted(folder for folder in folders if not is_hidden(folder))
        below = Path(parent).relative_to(path)
        if pattern := suggested_glob(Path(parent)):
            return DataError(
                f"{name} is a folder with no images", f"for its shards give a glob, such as {name / below / pattern}"
            )
        files += (str(below / file) for file in sorted(names) if not is_hidden(file))
    message = f"{name} is a folder with no images, and with neither the data.mdb of an LMDB nor a LevelDB's CURRENT"
    if not files:
        return DataError(message, "it is empty")
    example = os.fsdecode(PassedOver.of(map(os.fsencode, files)).examples[0])
    if found := file_type(LocalFile(path / example)):
        return DataError(
            f"{name} is a folder with no images or shards: its {example} looks like {found.description}",
            ". ".join(filter(None, [found.advice, WHAT_IS_READ])),
        )
    return DataError(message, f"it holds files such as {example}, and images end in {b', '.join(SUFFIXES).decode()}")
