"""Opens or writes a database by its path and type."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from blobflow.proto.errors import DataError
from blobflow.readers.formats.identification.db_types import check_type, file_type, shard_types, type_of
from blobflow.readers.formats.identification.shards import check_complete, no_images_error, suggested_glob, table_parts
from blobflow.readers.formats.images.image_folder import ImageFiles, warn_of_passed_over
from blobflow.readers.formats.images.listings import Names, PassedOver, is_image, is_note
from blobflow.readers.formats.registry import BLOB_STORES, FORMATS, UNMARKED_FOLDER, joined
from blobflow.readers.formats.remote.file_set import RemoteSet
from blobflow.readers.formats.tables.partitions import PARTITION
from blobflow.readers.io.byte_source import ByteSource, byte_source
from blobflow.readers.stores.store import Store
from blobflow.runtime.system.sandbox import PathSandbox
from blobflow.runtime.system.urls import is_url, public_url
from blobflow.runtime.transforms.sample_context import default_threads

_FEW_SHARDS = 8  # so few may each keep files open, or stay unpacked from the start


@dataclass(frozen=True)
class Location:
    """A database that has not been opened. `name` may be a glob or a URL, whose secrets move to the sandbox."""

    sandbox: PathSandbox
    name: str
    db_type: str = ""
    wanted: tuple[str, ...] = ()  # of a NumPy file, the arrays to open. By default, all.
    listed: tuple[str, ...] = ()  # its files, if `name` only describes them

    def __post_init__(self) -> None:
        if secrets := tuple(name for name in (self.name, *self.listed) if public_url(name) != name):
            object.__setattr__(self, "sandbox", replace(self.sandbox, secrets=(*self.sandbox.secrets, *secrets)))
            object.__setattr__(self, "name", public_url(self.name))
            object.__setattr__(self, "listed", tuple(map(public_url, self.listed)))

    @property
    def remote(self) -> RemoteSet | None:
        """Its files, if URLs name them."""
        return self._remote if any(map(is_url, self.listed or [self.name])) else None

    @cached_property
    def _remote(self) -> RemoteSet:
        return RemoteSet.find(self.sandbox, self.name, self.listed or [self.name], self.db_type.lower(), self.wanted)

    def first_shard(self) -> "Location":
        """Of shards that must be downloaded to be counted, the first that has records. Otherwise all of the data."""
        if not (self.remote and self.remote.is_streamed):
            return self
        first = replace(self)
        vars(first)["_remote"] = self.remote.only(self.remote.first_with_records())
        return first

    def files(self) -> list[str]:
        if self.remote:
            return [self.name] if self.remote.db_type == UNMARKED_FOLDER else [file.name for file in self.remote.files]
        if self.listed:
            try:
                return [file for name in self.listed for file in Location(self.sandbox, name).files()]
            except DataError as error:
                error.hint += " " if error.hint.endswith("?") else ". " * bool(error.hint)
                error.hint += 'If the strings are the records, give {"path": [...]}'
                raise
        file = self._file(self.name)
        names = _table_parts(file) or file.expand()
        if names != [self.name]:
            check_complete(self.sandbox, self.name, names)
        return names

    def paths(self) -> list[Path]:
        return [self.sandbox.root / name for name in self.files() if not is_url(name)]

    def open(self, limit: int | None = None) -> Store:
        """Opens the files as one store. With `limit`, it may end after that many records, and no index is cached."""
        if self.remote:
            return self.remote.open(limit)
        names = self.files()
        picture = next((name for name in names if is_image(os.fsencode(os.path.basename(name)))), None)
        if names != [self.name] and picture and self._type(picture) == UNMARKED_FOLDER:
            return self._pictures(names, limit)
        types = self._types(names)
        open_one = partial(self._open, limit=limit, among_many=len(names) > _FEW_SHARDS)
        first = open_one(names[0], types[0])
        if len(names) == 1:
            return first
        if first.has_file_per_record:
            raise DataError(f"{self.name} matches several folders", "give the one folder that holds the class folders")
        parts = [first]
        if limit:
            for name, db_type in zip(names[1:], types[1:], strict=True):
                if sum(map(len, parts)) >= limit and not FORMATS[types[0]].is_columnar:  # any shard may be ragged
                    break
                parts.append(open_one(name, db_type))
        else:
            with ThreadPoolExecutor(default_threads()) as pool:  # each is scanned, and perhaps unpacked
                parts += pool.map(open_one, names[1:], types[1:])
        return joined(parts, self.name)

    def is_columnar(self) -> bool:
        return FORMATS[self.remote.db_type if self.remote else self._type(self.files()[0])].is_columnar

    def _file(self, name: str) -> ByteSource:
        return byte_source(name, self.sandbox)

    def _type(self, name: str) -> str:
        return self.db_type.lower() or type_of(self._file(name))

    def _types(self, names: Sequence[str]) -> list[str]:
        if self.db_type or len(names) == 1:
            return list(map(self._type, names))
        types = shard_types(list(map(self._file, names)))
        if len(set(types)) > 1 and set(types) - set(BLOB_STORES):
            raise self._mixed({db_type: names[types.index(db_type)] for db_type in dict.fromkeys(types)})
        return [db_type or self._type(name) for name, db_type in zip(names, types, strict=True)]

    def _mixed(self, examples: dict[str | None, str]) -> DataError:
        """Returns the error for files of mixed types. `examples` has one of each db_type; None is no data set."""
        described = []
        for db_type, name in examples.items():
            found = file_type(self._file(name))
            described.append(f"{name} is {found.description if found else db_type or 'of no known format'}")
        parent = Path(next(name for db_type, name in examples.items() if db_type)).parent
        pattern = None if self.listed else suggested_glob(self.sandbox.root / parent)
        return DataError(
            f"{self.name} matches files of different types: {', '.join(described)}",
            f"narrow the glob, such as to {parent / pattern}" if pattern else "give files of one type",
        )

    def _open(self, name: str, db_type: str, limit: int | None, among_many: bool) -> Store:
        file, open_store = self._file(name), FORMATS[db_type].open
        check_type(file, db_type)
        assert open_store
        store = open_store(file, limit, self.wanted)
        if store.has_file_per_record and not len(store):
            raise no_images_error(file.local_path(), name)
        if among_many:
            store.release_resources()
        return store

    def _pictures(self, names: Sequence[str], limit: int | None) -> Store:
        files = list(map(os.fsencode, names))
        if not self.listed:
            if limit is None:
                others = (file for file in files if not is_image(os.path.basename(file)) and not is_note(file))
                others = (file for file in others if not os.path.isdir(self.sandbox.root / os.fsdecode(file)))
                warn_of_passed_over(self.name, PassedOver.of(others))
            files = [file for file in files if is_image(os.path.basename(file))]
        return ImageFiles(self.sandbox.root, self.name, Names.of(files))


def _table_parts(file: ByteSource) -> list[str]:
    """Returns the Parquet files in a folder that holds nothing else."""
    if folder := file.folder:
        with contextlib.suppress(OSError):
            return [os.path.join(file.name, name) for name in table_parts(_through_partitions(folder))]
    return []


def _through_partitions(folder: Path) -> Iterator[str]:
    """Yields the names in a folder, with the paths below a partition's folder in its place."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if PARTITION.fullmatch(entry.name) and entry.is_dir():
                yield from (f"{entry.name}/{name}" for name in _through_partitions(folder / entry.name))
            else:
                yield entry.name


@dataclass(frozen=True)
class InMemory(Location):
    """The location of a store that is already open, such as a dict of arrays."""

    store: Store = field(kw_only=True)

    @property
    def remote(self) -> None:
        return None

    def paths(self) -> list[Path]:
        return []

    def open(self, limit: int | None = None) -> Store:
        return self.store
