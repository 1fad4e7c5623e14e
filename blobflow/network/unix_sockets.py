"""The file of a Unix socket: private to its user from the start, and replaced only if its server has gone."""

import contextlib
import errno
import fcntl
import os
import socket
import stat
import sys
import tempfile
import time
from collections.abc import Iterator

from blobflow.proto.errors import NetError
from blobflow.runtime.threads.waiting import wait_until

_MAX_PATH_BYTES = 107 if sys.platform == "linux" else 103
_LOCK_SECONDS = 5


def fits(path: str) -> bool:
    return len(os.fsencode(path)) <= _MAX_PATH_BYTES


def check_length(path: str) -> None:
    if not fits(path):
        raise NetError(
            f"the path of a Unix socket has at most {_MAX_PATH_BYTES} bytes, but {path} is longer",
            "choose a folder with a shorter path, or give a relative one",
        )


def check_owner(path: str) -> None:
    """Refuses another user's socket. In a shared folder, anybody can put one where a producer is going to connect."""
    with contextlib.suppress(OSError):  # connecting reports why the socket cannot be reached
        if os.geteuid() and os.stat(path).st_uid not in (os.geteuid(), 0):
            raise NetError(f"{path} belongs to another user", "choose a path in a folder of your own")


class SocketFile:
    """The name under which producers find a socket.

    A socket gets its mode from the umask, which all threads share, so it is bound in a private folder instead. It gets
    its name once it is private and accepts connections, so a socket that refuses one is certainly stale.
    """

    def __init__(self, path: str) -> None:
        check_length(path)
        self._folder, self._path = os.path.dirname(path), os.path.join(os.getcwd(), path)
        self._given = path
        self._published: os.stat_result | None = None

    @contextlib.contextmanager
    def staged(self) -> Iterator[str]:
        """Yields the path at which to start listening, and afterwards gives that socket its name."""
        try:
            with tempfile.TemporaryDirectory(prefix=".", dir=self._folder or ".") as private:
                staged = os.path.join(self._folder, os.path.basename(private), "s")  # relative if the name is
                check_length(staged)
                yield staged
                os.chmod(staged, 0o600)
                self._link(staged)
                self._published = os.lstat(staged)
        except OSError as error:
            raise NetError(f"cannot listen at unix:{self._given}: {error.strerror}") from None

    def remove(self) -> None:
        """Removes the name, unless it has become another file's. Call it before the socket stops listening."""
        with contextlib.suppress(OSError):
            if self._published and os.path.samestat(self._published, os.lstat(self._path)):
                os.unlink(self._path)

    def _link(self, staged: str) -> None:
        try:
            os.link(staged, self._path)  # unlike a rename, it replaces nothing
        except FileExistsError:
            with _locked(os.path.dirname(self._path)):  # or two servers could both take one stale socket's place
                with contextlib.suppress(FileNotFoundError):
                    self._check_stale()
                    os.unlink(self._path)
                os.link(staged, self._path)

    def _check_stale(self) -> None:
        found = os.lstat(self._path)
        if not stat.S_ISSOCK(found.st_mode):
            raise OSError(errno.EEXIST, "that is the name of a file that is not a socket")
        if found.st_uid != os.geteuid():
            raise OSError(errno.EEXIST, "that socket belongs to another user")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(self._given) not in (errno.ECONNREFUSED, errno.ENOENT):
                raise OSError(errno.EADDRINUSE, "another server is listening there")


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)

    def attempt(seconds: float) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(seconds)
            return False
        return True

    try:
        wait_until(attempt, _LOCK_SECONDS, f"the lock of {folder}, to replace a stale socket")
        yield
    finally:
        os.close(descriptor)
