"""Keeps the process alive when a mapped file is cut, or its disk fails.

Touching a page that can no longer be read raises SIGBUS. The handler notes that the mapping is lost and puts zeros
in its place, so the read goes on, and the check that follows every read refuses the result. The signal comes in the
thread that was reading, between two of its own instructions, so it may call Python as any C function might.
"""

import ctypes
import functools
import mmap
import os
import signal
import sys
from typing import Any

CAUGHT = sys.platform == "linux" and os.uname().machine in ("x86_64", "aarch64")  # whose structs are known
_SA_SIGINFO, _MAP_FIXED = 4, 0x10

# Sizes by address. Single operations on a dict need no lock, which the handler could not take.
guarded: dict[int, int] = {}
lost: dict[int, int] = {}


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _Info(ctypes.Structure):
    _fields_ = (("number", ctypes.c_int), ("errno", ctypes.c_int), ("code", ctypes.c_int), ("address", ctypes.c_size_t))


@functools.cache
def libc() -> Any:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_ssize_t
    library.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    library.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
    library.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return library


_earlier = [_Action()]  # the handler that was there before, on top of the default


def _handle(number: int, info: Any, context: int) -> None:
    sent = info.contents.code <= 0  # by `kill`, so it has no address
    if not sent and (start := _holding(guarded, info.contents.address)):
        lost[start] = size = guarded[start]
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        if libc().mmap(start, size, mmap.PROT_READ, flags, -1, 0) == start:
            return
    # It is not ours, so it comes again, to whoever would have had it.
    libc().sigaction(number, ctypes.byref(_earlier.pop() if _earlier[1:] else _earlier[0]), None)
    if sent:
        os.kill(os.getpid(), number)


_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_Info), ctypes.c_void_p)(_handle)
_HANDLER = ctypes.cast(_CALLBACK, ctypes.c_void_p).value
_OURS = ctypes.pointer(_Action(handler=_HANDLER, flags=_SA_SIGINFO))


def _holding(mappings: dict[int, int], address: int) -> int:
    return next((start for start, size in mappings.copy().items() if start <= address < start + size), 0)


def guard(address: int, size: int) -> None:
    """Covers a mapping until `release`."""
    guarded[address] = size
    arm()


def arm() -> None:
    """Sets the handler in front of any that was set since, as faulthandler and a DataLoader's worker do."""
    if CAUGHT and guarded:
        before = _Action()
        libc().sigaction(signal.SIGBUS, _OURS, ctypes.byref(before))
        if before.handler != _HANDLER:
            _earlier[1:] = [before]


def release(address: int) -> None:
    del guarded[address]
    lost.pop(address, None)


def is_lost(address: int) -> bool:
    return bool(lost and _holding(lost, address))
