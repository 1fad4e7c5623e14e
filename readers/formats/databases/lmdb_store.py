"""LMDB: the unnamed database, in key order. It is read in place, and written by the `lmdb` package."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from blobflow.proto.atomic import replace
from blobflow.proto.errors import DataError
from blobflow.proto.files import staged_folder
from blobflow.readers.formats.databases.lmdb_pages import MAGIC as MAGIC
from blobflow.readers.formats.databases.lmdb_pages import Tree
from blobflow.readers.io.byte_source import ByteSource, LocalFile
from blobflow.readers.io.index_cache import Index
from blobflow.readers.stores.mapped_file import MappedFile
from blobflow.readers.stores.store import reading, show_key

_RECORDS_PER_COMMIT = 1024
_FIRST_MAP_BYTES = 1 << 24


class LMDB(MappedFile):
    def __init__(self, file: ByteSource, limit: int | None = None) -> None:
        if (folder := file.folder) and not (folder / "data.mdb").exists():
            raise DataError(f"{file.name} is not an LMDB: the folder has no data.mdb")
        super().__init__(LocalFile(folder / "data.mdb", file.name) if folder else file, limit)

    def prepare(self, head: bytes) -> None:
        with reading(self.name):
            self._tree = Tree(self.data)
        # A writer reuses a page only after a commit has freed it, so until one comes, the records stay as they are.
        self.watch.mark(self._tree.commits)

    def scan(self, limit: int | None) -> Index:
        with reading(self.name):
            return self._tree.index(limit)

    def has_valid_extras(self, index: Index) -> bool:
        return len(index) == 3 and len(index[2]) == len(index[0])

    def key(self, i: int) -> bytes:
        return self.checked(self._tree.key(int(self.index[2][i])))


@contextlib.contextmanager
def new_lmdb(path: Path, ordered: bool = False) -> Iterator[Callable[[Iterable[tuple[bytes, bytes]]], None]]:
    """Gives a function that adds records. `ordered` promises rising keys, which saves time and room.

    The LMDB takes the place of any earlier one once it is complete. Other files in the folder stay.
    """
    import lmdb

    def add(records: Iterable[tuple[bytes, bytes]]) -> None:
        remaining = iter(records)
        while chunk := list(itertools.islice(remaining, _RECORDS_PER_COMMIT)):
            while not committed(chunk):
                env.set_mapsize(2 * env.info()["map_size"])

    def committed(chunk: list[tuple[bytes, bytes]]) -> bool:
        try:
            with env.begin(write=True) as transaction:
                for key, value in chunk:
                    if not transaction.put(key, value, overwrite=False, append=ordered):
                        raise DataError(f"cannot write {path}: the key {show_key(key)} is there twice")
        except lmdb.MapFullError:
            return False
        return True

    with staged_folder(path) as (staged, target):
        try:
            with lmdb.open(str(staged), map_size=_FIRST_MAP_BYTES, sync=False, lock=False) as env:
                yield add
                env.sync(True)
        except lmdb.Error as error:
            raise DataError(f"cannot write {path}: {error}") from error
        if target.exists():
            replace(staged / "data.mdb", target / "data.mdb")
            (target / "lock.mdb").unlink(missing_ok=True)  # it counts the earlier file's transactions
        else:
            replace(staged, target)


def write_lmdb(path: Path, records: Iterable[tuple[bytes, bytes]]) -> None:
    with new_lmdb(path) as add:
        add(records)
