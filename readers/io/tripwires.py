"""Tells a write to a file from a chmod, chown or link, where its times cannot.

A writer that puts the mtime back leaves the same status as a chmod does. On Linux, a one-shot inotify watch tells
them apart: the kernel removes it at the first write, and asking for it again then gives a new number.
"""

import functools
import os
import weakref

from blobflow.readers.io.sigbus import libc

_IN_MODIFY, _IN_ONESHOT = 0x2, -1 << 31  # as C ints
_MOST_WATCHES = 1024  # all of a user's programs share one quota, which may be as low as 8,192


class _Inotify:
    """The process's one inotify instance. Its events are never read."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self.descriptor = libc().inotify_init1(os.O_CLOEXEC) if hasattr(libc(), "inotify_init1") else -1
        self.wires: weakref.WeakValueDictionary[int, Tripwire] = weakref.WeakValueDictionary()
        if self.descriptor >= 0:
            weakref.finalize(self, os.close, self.descriptor).atexit = False

    def wire(self, path: bytes) -> "Tripwire | None":
        """Returns the file's active tripwire, and adds one if it has none. Returns None if the system refuses."""
        if self.descriptor < 0 or self.process != os.getpid():  # a forked child must leave its parent's watches alone
            return None
        number = libc().inotify_add_watch(self.descriptor, path, _IN_MODIFY | _IN_ONESHOT)
        return None if number < 0 else self.wires.setdefault(number, Tripwire(self, number))


class Tripwire:
    """A one-shot inotify watch, which shows whether a file has been written. All readers of the file share one."""

    def __init__(self, inotify: _Inotify, number: int) -> None:
        self._inotify, self._number = inotify, number

    def is_tripped(self, path: bytes) -> bool:
        """Whether the file, which is now at `path`, is known to have been written."""
        return self._inotify.wire(path) not in (self, None)

    def __del__(self) -> None:
        try:
            inotify = self._inotify
            if inotify.process == os.getpid() and inotify.wires.get(self._number, self) is self:
                libc().inotify_rm_watch(inotify.descriptor, self._number)
        except Exception:  # at exit modules may be gone, contextlib too
            pass


@functools.cache
def _inotify(process: int) -> _Inotify:
    return _Inotify()


def lay_tripwire(path: bytes) -> Tripwire | None:
    """Starts watching a file for writes. Returns None without inotify, or if the process has too many watches."""
    inotify = _inotify(os.getpid())
    return inotify.wire(path) if len(inotify.wires) < _MOST_WATCHES else None
