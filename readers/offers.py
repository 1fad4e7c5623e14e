"""The fast path out of a reader: it offers a whole transfer to one consumer, who accepts it batch by batch.

The reader's position moves only when a batch is accepted. Any other use of the reader withdraws the offer, and the
batches that were not accepted are still the next to come.
"""

from collections import deque
from typing import Any

from blobflow.readers.batch import Transfer


class Offer:
    """The batches of `transfer` that are on offer, starting at index `first`.

    A subclass's `accept` takes no lock. It checks the offer and moves the position in statements with no call between
    them, which neither Ctrl-C nor another thread can divide (`runtime/threads/interrupts.py`).
    """

    def __init__(self) -> None:
        self.transfer: Transfer | None = None
        self.first = 0
        self.is_open = True
        self.batches: deque[Any] = deque()  # as the consumer has prepared them

    def fill(self, batches: list[Any]) -> None:
        """Called by the consumer with the object that it will return for each offered batch."""
        if self.is_open:
            self.batches += batches

    def accept(self, batch: Any) -> bool:
        """Moves the reader past this batch. Returns False if the batch is no longer on offer as the next one."""
        raise NotImplementedError

    def withdraw(self) -> None:
        self.is_open = False
        self.batches.clear()
        self.transfer = None
