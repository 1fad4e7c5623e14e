"""What is remembered of a store once its files are let go."""

import contextlib
from typing import NoReturn

from blobflow.proto.errors import Closed, DataError
from blobflow.readers.stores.store import Ids, Store


class Released(Store):
    """Replaces the store of a closed stream. It keeps only the length, the classes and what a saved state needs."""

    def __init__(self, store: Store) -> None:
        self.name, self.classes, self._count = store.name, store.classes, len(store)
        self._fingerprint: str | None = None
        self._structure = store.structure()
        with contextlib.suppress(DataError):
            store.check_unchanged()
            self._fingerprint = store.fingerprint()

    def __len__(self) -> int:
        return self._count

    def fingerprint(self) -> str:
        if self._fingerprint is None:
            raise self._closed()
        return self._fingerprint

    def structure(self) -> str | None:
        return self._structure

    def ranges(self, ids: Ids) -> NoReturn:
        raise self._closed()

    def key(self, i: int) -> NoReturn:
        raise self._closed()

    def _closed(self) -> Closed:
        return Closed(f"{self.name} is closed")
