"""LMDB: the unnamed database, in key order. The `lmdb` package finds the records, which are then read in place."""

import contextlib
import itertools
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.readers.stores.base import show_key
from blobflow.readers.stores.drafts import draft_folder
from blobflow.readers.stores.index_cache import Index
from blobflow.readers.stores.mapped import MappedFile

MAGIC = (0xBEEFC0DE).to_bytes(4, "little")
_RECORDS_PER_COMMIT = 1024
_FIRST_MAP_BYTES = 1 << 24


class LMDB(MappedFile):
    def __init__(self, path: Path, name: str, limit: int | None = None) -> None:
        if path.is_dir() and not (path / "data.mdb").exists():
            raise DataError(f"{name} is not an LMDB: the folder has no data.mdb")
        super().__init__(path / "data.mdb" if path.is_dir() else path, name, limit)

    def scan(self, limit: int | None) -> Index:
        if not len(self.data):
            raise DataError(f"cannot read {self.name}: it is cut short: its data file is empty")
        script = Path(__file__).with_name("lmdb_scan.py")
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}  # to find the same lmdb
        command = [sys.executable, "-P", str(script), str(self.path), str(limit or 0)]
        scan = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
        if scan.returncode:
            said = scan.stderr.decode(errors="replace").splitlines()
            cause = next((line for line in said if line.startswith("it is ")), said[-1] if said else "it is damaged")
            raise DataError(f"cannot read {self.name}: {cause}")
        count = int.from_bytes(scan.stdout[:8], sys.byteorder)
        parts = np.split(np.frombuffer(scan.stdout, np.uint8, offset=8), [8 * count, 12 * count, 20 * count])
        return [part.view(dtype) for part, dtype in zip(parts, (np.int64, np.uint32, np.int64, np.uint8), strict=True)]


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

    with draft_folder(path) as (draft, target):
        try:
            with lmdb.open(str(draft), map_size=_FIRST_MAP_BYTES, sync=False, lock=False) as env:
                yield add
                env.sync(True)
        except lmdb.Error as error:
            raise DataError(f"cannot write {path}: {error}") from error
        if target.exists():
            os.replace(draft / "data.mdb", target / "data.mdb")
            (target / "lock.mdb").unlink(missing_ok=True)  # it counts the earlier file's transactions
        else:
            draft.rename(target)


def write_lmdb(path: Path, records: Iterable[tuple[bytes, bytes]]) -> None:
    with new_lmdb(path) as add:
        add(records)
