"""The records that `on_error: skip` has left out, and how many are too many."""

import math
from collections.abc import Sequence

from blobflow.proto.errors import DataError
from blobflow.readers.batch import Skipped

ALWAYS_SKIPPABLE = 10  # records; the limit is this or 1% of the data set, whichever is more


class SkipList:
    """The skipped records of one reader. Each counts once, however many epochs meet it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.records: dict[int, Skipped] = {}

    def add(self, records: Sequence[Skipped], out_of: int, is_sample: bool = False) -> None:
        """Adds records, and raises DataError if too many of `out_of` are now skipped.

        If `out_of` is only a sample of the data set, the limit is six standard deviations higher, so that chance alone
        stops no job.
        """
        self.records.update((record.number, record) for record in records)
        margin = 6 * math.sqrt(out_of / 100) if is_sample else 0
        if len(self.records) > max(ALWAYS_SKIPPABLE, out_of // 100 + margin):
            raise DataError(
                f"{self._name} has too many bad records to skip: {len(self.records)} of {out_of} so far. "
                f"The last is {records[-1]}: {records[-1].reason}",
                f"on_error: skip allows 1% of the records, or {ALWAYS_SKIPPABLE} if that is more",
            )
