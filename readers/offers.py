"""Ready batches that a reader offers to one consumer, who accepts them one by one at almost no cost.

The reader's position moves only when a batch is accepted. Any other use of the reader withdraws the offer, and the
batches that were not accepted are still the next to come.
"""

from collections import deque
from typing import Any

from blobflow.readers.batch import Transfer


class Offer:
    """The batches of `transfer` from number `first` in it on.

    A subclass's `accept` takes no lock. It checks the offer and moves the position in statements with no call between
    them, which neither Ctrl-C nor another thread can divide (`runtime/threads/interrupts.py`).
    """

    def __init__(self) -> None:
        self.transfer: Transfer | None = None
        self.first = 0
        self.is_open = True
        self.batches: deque[Any] = deque()  # in the consumer's own form

    def fill(self, batches: list[Any]) -> None:
        """For the consumer: sets what it has made of each batch."""
        if self.is_open:
            self.batches += batches

    def accept(self, batch: Any) -> bool:
        """Moves the reader past this batch. Returns False if it is no longer the first of `batches`."""
        raise NotImplementedError

    def withdraw(self) -> None:
        self.is_open = False
        self.batches.clear()
        self.transfer = None
