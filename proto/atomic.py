"""Atomic replacement of a file or folder, which keeps its permissions and cleans up after killed writers.

The new version is written in a private staging folder beside its target, and renamed into place when it is complete.
The writer holds a lock on that folder, which the system releases however the process ends.
"""

import contextlib
import ctypes
import errno
import fcntl
import functools
import hashlib
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path

_STAGING = re.compile(r"\.blobflow-(?P<machine>[0-9a-f]{8})-[0-9a-f]{12}\.partial")
# Not every network file system shares locks, so another machine's staging folder must also be idle for this long.
_ABANDONED_SECONDS = 7 * 24 * 3600
_NAMES_PER_WRITE = 1000  # a larger folder is not listed at every write, or filling it would take quadratic time
_ACLS = "system.posix_acl_access", "system.posix_acl_default"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2

_writes_until_listing: dict[Path, int] = {}


@contextlib.contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """A new folder in `parent` that only this user can enter. It is removed at the end, or by a later writer there."""
    remove_abandoned(parent)
    owner = os.getpid()
    while True:
        folder = parent / f".blobflow-{_machine()}-{os.urandom(6).hex()}.partial"
        with contextlib.ExitStack() as stack:
            stack.callback(_remove_own, folder, owner)
            folder.mkdir(0o700)
            try:
                stack.enter_context(_locked(folder))
            except (BlockingIOError, FileNotFoundError):  # before it was locked, another writer took it for abandoned
                continue
            yield folder
            return


def remove_abandoned(parent: Path) -> None:
    """Removes the staging folders that dead writers have left in `parent`."""
    if writes := _writes_until_listing.pop(parent, 0):
        _writes_until_listing[parent] = writes - 1
        return
    try:
        names = os.listdir(parent)
    except OSError:
        return
    if len(names) > _NAMES_PER_WRITE:
        _writes_until_listing[parent] = len(names) // _NAMES_PER_WRITE
    for match in filter(None, map(_STAGING.fullmatch, names)):
        with contextlib.suppress(OSError):
            _remove_if_abandoned(parent / match[0], match["machine"] == _machine())


def _remove_if_abandoned(folder: Path, is_local: bool) -> None:
    is_idle = not is_local and _is_idle(folder)
    if is_local or is_idle:
        with _locked(folder) as has_lock:
            if not (has_lock or is_idle or _is_idle(folder)):
                return
            shutil.rmtree(folder, ignore_errors=True)
        folder.rmdir()  # NFS keeps an open file, and so its folder, until it is closed


def _is_idle(folder: Path) -> bool:
    return time.time() - max(path.lstat().st_mtime for path in (folder, *folder.rglob("*"))) > _ABANDONED_SECONDS


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Locks a folder, and yields False if its file system has no locks. Raises BlockingIOError if it is held."""

    def opener(name: str, flags: int) -> int:  # follows no link, since the folder may be another user's
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=descriptor)
        finally:
            os.close(descriptor)

    with open("lock", "ab", 0, opener=opener) as lock:  # NFS shares the locks of files, but not of folders
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            has_lock = True
        except BlockingIOError:
            raise
        except OSError:
            has_lock = False
        if not os.path.samestat(os.fstat(lock.fileno()), os.stat(folder / "lock")):
            raise FileNotFoundError(errno.ENOENT, "the holder of the lock has removed it")
        yield has_lock


def _remove_own(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child leaves its parent's staging folder alone
        shutil.rmtree(folder, ignore_errors=True)


@functools.cache
def _machine() -> str:
    """Names the running kernel. All its processes see each other's locks, whichever containers they are in."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:  # not Linux
        identity = os.fsencode(os.uname().nodename)
    return hashlib.sha256(identity).hexdigest()[:8]


def replace(staged: Path, target: Path) -> None:
    """Puts a complete file, or a folder of files, in the target's place and on the disk.

    The files in a folder get the permissions that all the earlier ones had, since their names may differ.
    """
    is_folder = staged.is_dir()
    earlier = [file for file in target.iterdir() if file.is_file()] if is_folder and target.exists() else []
    for file in staged.iterdir() if is_folder else ():
        _sync(file)
        copy_permissions(earlier, file)
    _sync(staged)
    copy_permissions([target], staged)
    if is_folder and target.exists():
        _exchange(staged, target)
    else:
        os.replace(staged, target)
    with contextlib.suppress(OSError):  # the folder need not be readable
        _sync(target.parent)


def copy_permissions(earlier: list[Path], staged: Path) -> None:
    """Gives the staged file the mode bits that the earlier files share, and the owner, group and ACL of the largest.

    Where the group cannot be kept, its own group gets no more than all others have.
    """
    statuses = {}
    for path in earlier:
        with contextlib.suppress(FileNotFoundError):
            statuses[path] = path.stat()
    if not statuses:
        return
    model, status = max(statuses.items(), key=lambda item: item[1].st_size)
    mode = 0o7777 if staged.is_dir() else 0o777
    for other in statuses.values():
        mode &= other.st_mode
    for owner in (status.st_uid, -1):
        with contextlib.suppress(OSError):
            os.chown(staged, owner, status.st_gid)
            break
    if staged.stat().st_gid != status.st_gid:
        mode &= ~0o070 | (mode & 0o007) << 3
    for acl in _ACLS if hasattr(os, "getxattr") else ():
        with contextlib.suppress(OSError):  # it may have inherited one that the earlier file lacks
            os.removexattr(staged, acl)
        with contextlib.suppress(OSError):
            os.setxattr(staged, acl, os.getxattr(model, acl))
    if stat.S_IMODE(staged.stat().st_mode) != mode:  # a file system without modes may refuse the call
        staged.chmod(mode)


def _sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # a staged file with the mode of a target that cannot be read
        return
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # not every file system syncs folders
            raise
    finally:
        os.close(descriptor)


def _exchange(staged: Path, target: Path) -> None:
    """Swaps two folders."""
    if _exchange_at_once(staged, target):
        return
    # A kill between these renames leaves the earlier folder whole, under a name that says what it is.
    earlier = target.rename(target.with_name(f"{target.name}.earlier-{os.urandom(4).hex()}"))
    try:
        staged.rename(target)
    except BaseException:
        earlier.rename(target)
        raise
    earlier.rename(staged)


def _exchange_at_once(a: Path, b: Path) -> bool:
    """Returns False where the system cannot swap folders in one step."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and not rename(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE)
