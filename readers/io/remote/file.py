"""A file at a URL as a byte source. It is fetched whole or in blocks, and always in the version that was first seen."""

import contextlib
import glob
import hashlib
import os
import posixpath
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import IO, Any, Self
from urllib.parse import quote, unquote

from blobflow.proto.errors import DataError, Error
from blobflow.proto.file_types import HEAD_BYTES
from blobflow.readers.io.byte_source import REQUESTS, ByteSource
from blobflow.readers.io.remote import cache
from blobflow.readers.io.remote.buckets import Bucket
from blobflow.readers.io.remote.client import Client, Missing, Stat, Transient, changed, retried
from blobflow.readers.io.remote.web import Web
from blobflow.readers.io.watch import Watch
from blobflow.runtime.system.sandbox import PathSandbox, is_hidden
from blobflow.runtime.system.urls import Url, UrlPolicy, is_url, matches_glob
from blobflow.runtime.threads.pool import ThreadPool, in_parallel
from blobflow.runtime.threads.waiting import check_cancelled

KEY_LENGTH = 32
_PART_BYTES, _PARTS_AT_ONCE = 16 << 20, 8  # one connection to a bucket gives about 100 MB/s
_LEAST_BLOCK, _MOST_BLOCK, _BLOCKS = 64 << 10, 4 << 20, 64  # a file has about so many blocks, within those sizes
_RUN_BYTES = 2 << 20  # the most that one request takes of consecutive blocks
_WHOLE = -1  # in place of a block's number
_MANY_NAMES = 64  # in braces, whose sizes one listing then gives sooner than a request for each


class Background:
    """The threads that download ahead. They end when the last object that has used them is freed."""

    _shared: "weakref.WeakValueDictionary[None, Background]" = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self._pool = ThreadPool(REQUESTS, "blobflow-fetch")
        weakref.finalize(self, self._pool.close)

    @classmethod
    def shared(cls) -> "Background":
        return cls._shared.get(None) or cls._shared.setdefault(None, cls())

    def start(self, method: Callable[[int], object], numbers: Iterable[int]) -> None:
        """Calls a method for each number, unless its object is freed first. Whoever needs a result meets its error."""

        def call(weak: weakref.WeakMethod[Any], number: int) -> None:
            with contextlib.suppress(Error):
                if alive := weak():
                    alive(number)

        weak = weakref.WeakMethod(method)
        for number in numbers:
            self._pool.submit(partial(call, weak, number))


class RemoteFile(ByteSource):
    is_remote = True

    def __init__(self, url: Url, policy: UrlPolicy, client: Client, stat: Stat | None = None) -> None:
        self.url, self.name, self._policy, self._client = url, str(url), policy, client
        self._stats = [stat] if stat else []  # the first counts, if several threads have asked at once
        self._asked: dict[int, range] = {}  # for each block that is on its way, the run with which it comes

    @classmethod
    def of(cls, name: str, sandbox: PathSandbox) -> Self:
        return cls._connected(sandbox.to_fetch(name), sandbox.url_policy)

    @classmethod
    def _connected(cls, url: Url, policy: UrlPolicy) -> Self:
        return cls(url, policy, Web(policy) if url.is_web else Bucket(url))

    def at(self, path: str, stat: Stat | None = None) -> "RemoteFile":
        """Returns another file of the same server. The caller answers for its being allowed."""
        return RemoteFile(replace(self.url, path=path), self._policy, self._client, stat)

    @property
    def file_name(self) -> str:
        return self.url.file_name

    @property
    def stat(self) -> Stat:
        if not self._stats:
            self._stats += in_parallel(partial(retried, self.url), [partial(self._client.stat, self.url)], 1)
        return self._stats[0]

    @property
    def size(self) -> int:
        return self.stat.size

    @property
    def version(self) -> str:
        return self.stat.tag

    @property
    def identity(self) -> str:
        """It has no secret. Without a tag nothing shows that an earlier download is current, so none is reused."""
        user = self.url.userinfo.partition(":")[0]
        facts = self.url.plain, self.url.unsigned_query, user, self.size, self.version or self._client.nonce
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:KEY_LENGTH]

    def listing(self, deep: bool) -> dict[str, Stat | None]:
        """Takes the URL as a folder, and lists the paths of its files that are not hidden, in order."""
        (found,) = in_parallel(partial(retried, self.url), [partial(self._client.list, self.url, deep)], 1)
        start = len(self.url.path.rstrip("/"))
        paths = (path for path in found if not any(map(is_hidden, self.decoded(path[start:]).split("/"))))
        return {path: found[path] for path in sorted(paths, key=self.decoded)}

    def decoded(self, path: str) -> str:
        return unquote(path) if self.url.is_web else path

    def matches(self) -> list["RemoteFile"]:
        """Returns the files that the URL's braces and glob stand for. Only a glob's are known to exist."""
        urls = self.url.without_braces()
        if urls == [self.url] and not self.url.is_glob:
            return [self]
        known: dict[str, Stat | None] = {}
        folders = {posixpath.dirname(url.path) for url in urls}
        if len(urls) > _MANY_NAMES and len(folders) == 1 and not (self.url.is_web or self.url.is_glob):
            with contextlib.suppress(DataError):  # the credentials may not allow a listing
                known = self.at(folders.pop()).listing(deep=False)
        named = [RemoteFile(url, self._policy, self._client, known.get(url.path)) for url in urls]
        files = {file.name: file for each in named for file in (each._globbed() if each.url.is_glob else [each])}
        if not files:
            raise DataError(f"no database matches {self.name}")
        return list(files.values())

    def _globbed(self) -> list["RemoteFile"]:
        parts = self.url.path.split("/")
        fixed = next(at for at, part in enumerate(parts) if glob.escape(part) != part)
        found = self.at("/".join(parts[:fixed])).listing(deep=fixed < len(parts) - 1 or parts[-1] == "**")
        pattern = self.decoded(self.url.path)
        return [self.at(path, stat) for path, stat in found.items() if matches_glob(self.decoded(path), pattern)]

    def expand(self) -> list[str]:
        return [file.name for file in self.matches()]

    def beside(self, name: str) -> "RemoteFile":
        """A file below this one's folder need not be allowed itself, if the user has named this one as their data."""
        if is_url(name):
            return self._connected(self._policy.resolve(name), self._policy)
        folder = posixpath.dirname(self.url.path)
        path = posixpath.normpath(posixpath.join(folder, quote(name) if self.url.is_web else name))
        url = replace(self.url, path=Url.of(replace(self.url, path=path).plain).path)
        is_below = not name.startswith("/") and (not folder or path.startswith(f"{folder}/"))
        if not (is_below and self._policy.is_given(self.url) or not name.startswith("/") and self._policy.allows(url)):
            raise DataError(f"{self.name} names {name}, which may not be read", "allow its URL with allow_urls=")
        return self.at(url.path)

    def head(self) -> bytes:
        try:
            size = min(HEAD_BYTES, self.size)
        except Missing:
            return b""
        with self._span("-head", 0, size) if self._is_read_in_blocks() else self.downloaded() as file:
            return file.read(size)

    def downloaded(self) -> IO[bytes]:
        """Opens the whole file in the cache, from which it is not evicted while it is open or mapped."""
        return self._span("", 0, self.size)

    def local_path(self) -> Path:
        with self.downloaded():
            return cache.folder() / self.identity

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[IO[bytes], Watch]]:
        with self.downloaded() as file:
            try:
                watch = Watch(cache.folder() / self.identity, self.name, file)
            except OSError as error:
                raise DataError(f"cannot read {self.name}: {error.strerror or error}") from error
            yield file, watch

    @property
    def _block_bytes(self) -> int:
        return min(max(_LEAST_BLOCK, 1 << (self.size // _BLOCKS).bit_length()), _MOST_BLOCK)

    def _is_read_in_blocks(self) -> bool:
        return self.stat.has_ranges and self.size > _LEAST_BLOCK and not os.path.exists(cache.folder() / self.identity)

    def _blocks_of(self, start: int, stop: int) -> range:
        return range(start // self._block_bytes, -(-min(stop, self.size) // self._block_bytes))

    def _bytes_of(self, blocks: range) -> range:
        return range(blocks.start * self._block_bytes, min(blocks.stop * self._block_bytes, self.size))

    def _block(self, number: int, fill: Callable[[cache.Draft], None] | None = None) -> IO[bytes]:
        span = self._bytes_of(range(number, number + 1))
        return self._span(f"-{number}", span.start, span.stop, fill)

    def _lacking(self, blocks: Iterable[int]) -> list[int]:
        start = f"{cache.folder() / self.identity}-"
        return [number for number in blocks if not os.path.exists(f"{start}{number}")]

    def _new_runs(self, blocks: Iterable[int]) -> list[range]:
        """Groups the blocks that are neither cached nor on their way into runs, and notes them as on their way."""
        runs: list[range] = []
        for number in self._lacking(number for number in blocks if number not in self._asked):
            if runs and runs[-1].stop == number and (len(runs[-1]) + 1) * self._block_bytes <= _RUN_BYTES:
                runs[-1] = range(runs[-1].start, number + 1)
            else:
                runs.append(range(number, number + 1))
        self._asked |= {number: run for run in runs for number in run}
        return runs

    def _fetch_run(self, member: int) -> None:
        """Downloads what is lacking of the run to which a block belongs, in one request."""
        run = self._asked.get(member, range(0))
        try:
            if lacking := self._lacking(run):
                self._block(lacking[0], partial(self._fill_run, range(lacking[0], lacking[-1] + 1))).close()
        finally:
            for number in run:
                self._asked.pop(number, None)

    def _fill_run(self, run: range, first: cache.Draft) -> None:
        """The first block is stored last, so whoever else wants the run waits for that block's lock."""
        span, size = self._bytes_of(run), self._block_bytes
        buffer = memoryview(bytearray(len(span)))

        def write(offset: int, data: Any) -> None:
            buffer[offset : offset + len(data)] = data

        self._copy(write, span.start, span)
        for at, number in enumerate(run[1:], 1):
            self._block(number, methodcaller("write", 0, buffer[at * size : (at + 1) * size])).close()
        first.write(0, buffer[:size])

    def read_range(self, start: int, stop: int) -> bytes:
        if (stop := min(stop, self.size)) <= start:
            return b""
        if stop - start == self.size or not self._is_read_in_blocks():
            with self.downloaded() as file:
                file.seek(start)
                return file.read(stop - start)
        tail = max(_LEAST_BLOCK, 1 << (self.size - start).bit_length())
        if tail < self.size % self._block_bytes:  # a footer, which is read of every file before the first batch
            with self._span(f"-tail{tail}", self.size - tail, self.size) as file:
                file.seek(start - self.size, os.SEEK_END)
                return file.read(stop - start)

        def piece(number: int) -> bytes:
            first = number * self._block_bytes
            with self._block(number) as file:
                return file.read(stop - first - file.seek(max(0, start - first)))

        self._new_runs(blocks := self._blocks_of(start, stop))
        runs = {self._asked.get(number): number for number in self._lacking(blocks)}
        in_parallel(self._fetch_run, list(runs.values()), REQUESTS)
        return b"".join(map(piece, blocks))

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        self._background = Background.shared()
        if not self._is_read_in_blocks():
            if not os.path.exists(cache.folder() / self.identity) and _WHOLE not in self._asked:
                self._asked[_WHOLE] = range(0)
                self._background.start(self._fetch_whole, [_WHOLE])
            return
        blocks = dict.fromkeys(number for span in ranges for number in self._blocks_of(*span))
        self._background.start(self._fetch_run, [run.start for run in self._new_runs(blocks)])

    def _fetch_whole(self, number: int) -> None:
        try:
            self.downloaded().close()
        finally:
            self._asked.pop(number, None)

    def _span(self, suffix: str, start: int, stop: int, fill: Callable[[cache.Draft], None] | None = None) -> IO[bytes]:
        def download(draft: cache.Draft) -> None:
            step = _PART_BYTES if self.stat.has_ranges else max(1, stop)
            parts = [range(at, min(at + step, stop)) for at in range(start, stop, step)]
            in_parallel(partial(self._copy, draft.write, start), parts, _PARTS_AT_ONCE)

        return cache.entry(self.identity + suffix, stop - start, self.name, fill or download)

    def _copy(self, write: Callable[[int, Any], object], origin: int, part: range) -> None:
        """Downloads a part, and writes it at offsets from byte `origin`. After a cut it asks only for the rest."""
        at = part.start

        def attempt() -> None:
            nonlocal at
            at = at if self.stat.has_ranges and at < part.stop else part.start
            for chunk in self._client.get(self.url, self.stat, at, part.stop):
                check_cancelled()
                write(at - origin, chunk)
                at += len(chunk)
            if at != part.stop:
                raise Transient("the reply was cut short")

        try:
            retried(self.url, attempt, lambda: at)
        except Missing:
            raise changed(self.url) from None
