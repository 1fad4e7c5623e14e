"""What is remembered of a store once its files are let go."""

import contextlib
from typing import NoReturn

from blobflow.proto.errors import Closed, DataError
from blobflow.readers.stores.base import Store


class Released(Store):
    """Enough for a closed stream to give its length, classes and state."""

    def __init__(self, store: Store) -> None:
        self.name, self.classes, self._count = store.name, store.classes, len(store)
        self._fingerprint: str | None = None
        with contextlib.suppress(DataError):
            store.check_unchanged()
            self._fingerprint = store.fingerprint()

    def __len__(self) -> int:
        return self._count

    def fingerprint(self) -> str:
        return self._fingerprint or self._refuse()

    def _refuse(self, *arguments: object) -> NoReturn:
        raise Closed(f"{self.name} is closed")

    ranges = key = _refuse
