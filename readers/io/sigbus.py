"""Keeps the process alive when a mapped file is truncated, or its disk fails.

Touching a page that can no longer be read raises SIGBUS. The handler (`sigbus_kernels.py`) counts a fault against the
mapping and maps zeros in its place. The read then goes on, and the check that follows every read refuses the result.
The handler can take no lock, so it finds the mapping in a table of slots, which this module writes a word at a time.
"""

import ctypes
import errno
import functools
import itertools
import os
import signal
import sys
from typing import Any

import numpy as np

CAUGHT = sys.platform == "linux" and os.uname().machine in ("x86_64", "aarch64")  # whose struct layouts are known
_SA_SIGINFO = 4
_SLOTS = 1 << 20  # the highest vm.max_map_count that distributions set; unused slots take no memory
_START, _SIZE, _FAULTS = range(3)  # the words of a slot

guarded: dict[int, int] = {}  # the slot of each mapping, by its address


class _Action(ctypes.Structure):
    """C's struct sigaction."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


@functools.cache
def libc() -> Any:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_ssize_t
    library.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    library.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
    library.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.calloc.restype, library.calloc.argtypes = ctypes.c_void_p, (ctypes.c_size_t, ctypes.c_size_t)
    return library


def _immortal(size: int) -> int:
    """Returns the address of zeroed memory that is never freed, since threads may still fault while Python exits."""
    if not (address := libc().calloc(size, 1)):
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
    return int(address)


class _Handler:
    """The native handler and the memory that it shares with Python.

    Finalizers call `release` at any point of any thread, so this takes no lock, and uses only atomic list operations.
    """

    def __init__(self) -> None:
        from blobflow.readers.io.sigbus_kernels import HANDLER, VARIABLES

        self.action = _Action(handler=HANDLER, flags=_SA_SIGINFO)
        self.previous = _Action.from_address(_immortal(ctypes.sizeof(_Action)))
        table = ctypes.c_int64 * (3 * _SLOTS)
        self.slots = np.ctypeslib.as_array(table.from_address(_immortal(ctypes.sizeof(table)))).reshape(_SLOTS, 3)
        self.variables = {name: ctypes.c_int64.from_address(address) for name, address in VARIABLES.items()}
        self.faults = self.variables["faults"]
        self.free_slots: list[int] = []
        self.used_slots: list[None] = []  # its length is at least the number of slots ever used
        self.new_slots = itertools.count()
        self.released_faults: list[None] = []  # its length is the number of faults in mappings that are now gone

    def take_slot(self) -> int:
        try:
            return self.free_slots.pop()
        except IndexError:
            self.used_slots.append(None)
            if (slot := next(self.new_slots)) >= _SLOTS:
                raise OSError(errno.ENOMEM, "too many files are mapped: use fewer shards") from None
            return slot


_handlers: list[_Handler] = []  # threads may race to make one, and all then use the first


def guard(address: int, size: int) -> None:
    """Protects a mapping until `release`."""
    if not CAUGHT:
        guarded[address] = -1
        return
    if not _handlers:
        _handlers.append(_Handler())
    handler = _handlers[0]
    handler.variables["slots"].value, handler.variables["slot_count"].value = handler.slots.ctypes.data, _SLOTS
    handler.variables["previous"].value = ctypes.addressof(handler.previous)
    guarded[address] = slot = handler.take_slot()
    handler.slots[slot, _START] = address
    handler.slots[slot, _SIZE] = size  # last, since it puts the slot in use
    arm()


def arm() -> None:
    """Installs the handler in front of any that was set since, as faulthandler and a DataLoader's worker do."""
    if CAUGHT and guarded:
        handler, before = _handlers[0], _Action()
        libc().sigaction(signal.SIGBUS, ctypes.byref(handler.action), ctypes.byref(before))
        if before.handler != handler.action.handler:
            ctypes.pointer(handler.previous)[0] = before


def release(address: int) -> None:
    slot = guarded.pop(address)
    if CAUGHT:
        handler = _handlers[0]
        faults = int(handler.slots[slot, _FAULTS])
        handler.slots[slot, _SIZE:] = 0
        handler.released_faults.extend([None] * faults)
        handler.free_slots.append(slot)


def any_lost() -> bool:
    """Whether any mapping that still exists has been replaced by zeros. Cheap enough to ask for every batch."""
    return bool(_handlers) and len(_handlers[0].released_faults) < _handlers[0].faults.value


def is_lost(address: int) -> bool:
    """Whether the mapping that holds this address has been replaced by zeros."""
    if not any_lost():
        return False
    slots = _handlers[0].slots[: len(_handlers[0].used_slots)]
    return any(start <= address < start + size for start, size, _ in slots[slots[:, _FAULTS] > 0].tolist())
