"""Where a net's paths lead, and where it may read and write."""

import contextlib
import errno
import fnmatch
import glob
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from blobflow.proto.errors import DataError, NetError
from blobflow.runtime.system.urls import GivenUrl, Url, UrlPolicy, expand_braces, is_url

_LONGEST_PATH = 4096
# What operating systems, file servers and tools leave among a user's files, in lower case.
_SYSTEM_NAMES = {
    *("@eadir", "@recycle", "@recently-snapshot", "@tmp", "#recycle", "#snapshot", "~snapshot", "lost+found"),
    *("$recycle.bin", "recycler", "system volume information", "found.000", "thumbs.db", "desktop.ini"),
    *("__macosx", "network trash folder", "temporary items", "icon\r", "__pycache__"),
}


@dataclass(frozen=True)
class PathSandbox:
    root: Path = Path()
    writable: tuple[Path, ...] | None = None  # besides the root. None for a net that is only written or looked at
    sealed: bool = False  # for a loaded model: it reads only below the root, and writes nothing
    urls: tuple[str, ...] = field(default=(), repr=False)  # the prefixes of the URLs that may be read
    secrets: tuple[str, ...] = field(default=(), repr=False)  # whole URLs, of which only the public form is passed on

    @cached_property
    def url_policy(self) -> UrlPolicy:
        return UrlPolicy(self.urls, self.secrets)

    def allowing(self, urls: str | Iterable[str]) -> "PathSandbox":
        """Returns a sandbox that may also read these URLs, and those below them."""
        allowed = {(type(url), url) for url in self.urls}
        new = [url for url in ([urls] if isinstance(urls, str) else urls) if (type(url), url) not in allowed]
        for prefix in (url for url in new if not isinstance(url, GivenUrl)):
            Url.of(prefix)  # refuses a mistyped one now
        return replace(self, urls=(*self.urls, *new)) if new else self

    def to_fetch(self, name: str) -> Url:
        """Returns a URL that may be read, with its secrets."""
        if self.sealed:
            raise NetError(f"a model may not read URLs, but this one reads {name}")
        return self.url_policy.resolve(name)

    def to_read(self, name: str) -> Path:
        path = self._joined(name)
        if self.sealed:
            # Going out and coming back in would tell what exists out there.
            turns = [str(parent) for parent in Path(name).parents if parent.name == ".."]
            for step in (*turns, name):
                self._check_inside(step, name)
            # A database that is a folder is read through the files in it.
            for folder in self._folders_from([name]):
                for link in (entry for entry in _entries(self.root / folder) if entry.is_symlink()):
                    self._check_inside(os.path.join(folder, link.name))
        return path

    def to_write(self, name: str) -> Path:
        """The path has no links and no `..`, so that making its parents makes nothing elsewhere."""
        if self.sealed:
            raise NetError(f"a model may not write files, but this one writes {name}")
        path, root = _real(self._joined(name)), _real(self.root)
        if any(path.is_relative_to(_real(allowed)) for allowed in self.writable or ()):
            return path
        if not path.is_relative_to(root):
            raise NetError(
                f"the net may not write {name}, which is outside its root {self.root}",
                "allow that folder with Workspace(allow_write=[...]) or --allow-write",
            )
        if path == root:  # its draft would lie outside
            raise NetError(f"the net may not write {name}, which is its root itself", "name a file or folder in it")
        return path

    def check_read(self, name: str) -> None:
        """Refuses before anything runs what `to_read` would, of a path or of a glob's matches."""
        if is_url(name):
            if self.sealed or self.writable is not None:  # for a net that is only looked at, opening the URL decides
                self.to_fetch(name)
        elif not os.path.exists(self.to_read(name)) and self.sealed:
            self.matches(name)

    def check_write(self, name: str) -> None:
        """Refuses before anything runs what `to_write` would, if it is known by now what will be allowed."""
        if self.sealed or self.writable is not None:
            self.to_write(name)

    def matches(self, pattern: str) -> list[str]:
        """What a glob matches, in name order. What its braces list comes in their order, and all of it must exist."""
        plain = self._matches(pattern)
        if "{" not in pattern or (plain and os.path.lexists(self.root / plain[0])):  # a name may hold braces
            return plain
        names: list[str] = []
        start, rest = self._split_at_existing(pattern)
        for each in (listed := expand_braces(rest)):
            found = [name for name in self._matches(start + each) if os.path.lexists(self.root / name)]
            named = start + _split_at_wildcard(each)[0]
            if not found and len(listed) > 1 and not os.path.exists(self.root / named):
                raise DataError(f"{named} does not exist, but {pattern} lists it")
            names += found
        return list(dict.fromkeys(names))

    def would_match(self, pattern: str, names: Iterable[str]) -> list[str]:
        """Those of these paths that the pattern would match if they existed. They must lie beside its matches."""
        if not (names := list(names)):
            return []
        start, rest = self._split_at_existing(pattern)
        # A name that braces list in full is reported by `matches`.
        globs = {each for each in expand_braces(rest) if glob.escape(each) != each}
        globs = {each.replace("**/", folders) for each in globs for folders in ("", "*/")}
        globs |= {_with_literal_brackets(each) for each in globs}
        expression = "|".join(fnmatch.translate(os.path.normpath(glob.escape(start) + each)) for each in globs)
        matches = re.compile(expression).match
        return [name for name in names if globs and matches(os.path.normpath(name))]

    def _split_at_existing(self, pattern: str) -> tuple[str, str]:
        """Splits off the leading folders that exist under their literal names, whatever characters those hold."""
        at = 0
        for part in pattern.split("/")[:-1]:
            if part in ("*", "**") or not os.path.isdir(self.root / f"{pattern[:at]}{part}/"):
                break
            at += len(part) + 1
        return pattern[:at], pattern[at:]

    def _matches(self, pattern: str) -> list[str]:
        """A folder that several names lead to is entered once.

        `glob` alone would go round a loop of links, and give the same records again at every turn.
        """
        head, tail = _split_at_wildcard(pattern)
        names = [head]
        for at, part in enumerate(tail, 1):
            folders = list(self._folders_from(names, below=part == "**", hidden=False))
            names = folders if part == "**" and at < len(tail) else self._matches_in(folders, part)
        for name in names if self.sealed else ():
            self.to_read(name)
        return sorted(names, key=os.fsencode)

    def _matches_in(self, folders: list[str], part: str) -> list[str]:
        """Matches one part of a path. Names may hold a glob's characters, so the literal readings are tried first."""
        if part not in ("*", "**"):
            literal = (os.path.join(folder, part) for folder in folders)
            if names := [name for name in literal if name and os.path.lexists(self.root / name)]:
                return names
        for reading in dict.fromkeys(["*"] if part == "**" else [_with_literal_brackets(part), part]):
            patterns = (os.path.join(glob.escape(folder), reading) for folder in folders)
            found = (name for each in patterns for name in glob.glob(each, root_dir=self.root))
            if names := [name for name in found if not _is_system(name)]:
                return names
        return []

    def _folders_from(self, names: Iterable[str], below: bool = True, hidden: bool = True) -> Iterator[str]:
        """Each folder among and below these once, under a name without a link if it has one."""
        seen: set[str] = set()
        plain, links = list[str](), list[str]()
        for name in sorted(names, reverse=True):
            (links if os.path.islink(self.root / name) else plain).append(name)
        while plain or links:
            name = (plain or links).pop()
            self._check_inside(name)
            if not os.path.isdir(self.root / name) or (real := os.path.realpath(self.root / name)) in seen:
                continue
            seen.add(real)
            yield name
            for entry in _entries(self.root / name) if below else ():
                if (hidden or not is_hidden(entry.name)) and _is_folder(entry):
                    (links if entry.is_symlink() else plain).append(os.path.join(name, entry.name))

    def _check_inside(self, step: str, name: str = "") -> None:
        if self.sealed and not _real(self.root / step).is_relative_to(_real(self.root)):
            raise NetError(f"a model may not read {name or step}, which is outside its folder {self.root}")

    def _joined(self, name: str) -> Path:
        if not name or "\0" in name:
            raise NetError(f"{name!r} is not a path")
        if is_url(name):
            raise NetError(
                f"{name} is a URL, but this must be a path", "only data sets and saved blobs are read from URLs"
            )
        if len(name) > _LONGEST_PATH:
            raise NetError(f"{name[:60]!r}... is not a path: it has more than {_LONGEST_PATH} characters")
        return self.root / name


def is_pattern(name: str) -> bool:
    return glob.escape(name) != name or "{" in name


def is_hidden(name: str) -> bool:
    """Whether a file or folder is none of the user's data: it starts with a dot, or a system has put it there."""
    return name.startswith(".") or _is_system(name)


def _is_system(path: str) -> bool:
    return path.rpartition("/")[2].lower() in _SYSTEM_NAMES


def _split_at_wildcard(pattern: str) -> tuple[str, list[str]]:
    """The leading path that has no wildcard, and the parts after it."""
    head, tail = pattern, list[str]()
    while glob.escape(head) != head:
        head, last = os.path.split(head)
        tail.insert(0, last)
    return head, tail


def _with_literal_brackets(pattern: str) -> str:
    return pattern.replace("[", "[[]")


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """None of a folder that cannot be listed, as in a glob."""
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name, reverse=True)
    except OSError:
        return []


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # `is_dir` raises at a link to itself


def _real(path: Path) -> Path:
    """Where a path leads. `realpath` alone gives up in silence at a loop of links, and where a path grows too long."""
    real = os.path.realpath(path)
    try:
        for each in (path, real):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                os.path.realpath(each, strict=True)
        if os.path.realpath(real) != real:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
    except OSError as error:
        raise DataError(f"cannot follow the path {path}: {error.strerror}") from None
    return Path(real)
