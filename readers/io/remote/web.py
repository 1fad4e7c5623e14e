"""http:// and https://, through urllib3.

obstore has a client for these too, but it follows redirects itself, and so would read URLs that nobody has allowed.
"""

import contextlib
import email.utils
import functools
import html
import os
import re
import time
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import quote, unquote, urljoin

from blobflow.proto.errors import NetError, Unsupported
from blobflow.readers.io.byte_source import REQUESTS, Unreachable
from blobflow.readers.io.remote.client import (
    CHUNK_BYTES,
    INSTALL_HINT,
    Client,
    Missing,
    Stat,
    Transient,
    changed,
    stall_seconds,
)
from blobflow.runtime.system.urls import Url, UrlPolicy, is_url
from blobflow.runtime.threads.waiting import check_cancelled

_MOST_REDIRECTS, _MOST_DEPTH, _MOST_INDEX_BYTES = 10, 32, 256 << 20
_TRANSIENT = (408, 429, 500, 502, 503, 504)
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
# The folder pages of nginx, Apache and Python. Any other page may show only some of the files.
_INDEX_TITLE = re.compile(r"<title>\s*(Index of|Directory listing for) ", re.IGNORECASE)
_LINK = re.compile(r'href="(?:\./)?([^"?#/:]+/?)"', re.IGNORECASE)
_BRACES_HINT = "list the files in braces, such as train-{0000..0127}.tar"


def _urllib3() -> Any:
    try:
        import urllib3
    except ImportError:
        raise Unsupported("reading http:// and https:// needs urllib3", INSTALL_HINT) from None
    return urllib3


@functools.cache
def _connections(process: int, proxy: str | None) -> Any:
    urllib3 = _urllib3()
    options = {"maxsize": 4 * REQUESTS, "num_pools": 32}
    if not proxy:
        return urllib3.PoolManager(**options)
    address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    headers = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
    return urllib3.ProxyManager(address._replace(auth=None).url, proxy_headers=headers, **options)


class Web(Client):
    def __init__(self, policy: UrlPolicy) -> None:
        super().__init__()
        self._policy, self._seconds, self._proxies = policy, stall_seconds(), urllib.request.getproxies()

    def _sent(self, method: str, url: Url, headers: Mapping[str, str]) -> Any:
        proxy = self._proxies.get(url.scheme)
        connections = _connections(os.getpid(), None if proxy and urllib.request.proxy_bypass(url.host) else proxy)
        own = _urllib3().make_headers(
            accept_encoding="identity", user_agent="blobflow", basic_auth=unquote(url.userinfo) or None
        )
        return connections.urlopen(
            method,
            replace(url, userinfo="").full,
            headers={**own, **headers},
            timeout=self._seconds,
            retries=False,
            redirect=False,
            preload_content=False,
            decode_content=False,
        )

    def _redirected(self, first: Url, url: Url, location: str) -> Url:
        """Returns where a redirect leads. The password stays with its host."""
        if not is_url(name := urljoin(url.plain, location)) or not (target := Url.of(name)).is_web:
            raise Unreachable(f"{first} redirects to something that is not a web address")
        if (url.scheme, target.scheme) == ("https", "http"):
            raise Unreachable(f"{first} redirects to {target}, which is not encrypted")
        if not (self._policy.is_given(first) or self._policy.allows(target)):
            raise NetError(
                f"the net may not read {target}, to which {first} redirects",
                "allow it too, with allow_urls= or --allow-url",
            )
        is_same = (target.scheme, target.host) == (first.scheme, first.host)
        return replace(target, userinfo=first.userinfo) if is_same and not target.userinfo else target

    @contextlib.contextmanager
    def _reply(self, method: str, url: Url, headers: Mapping[str, str]) -> Iterator[tuple[Any, Url]]:
        """Yields the reply after any redirects, and the URL that gave it."""
        errors, at = _urllib3().exceptions, url
        for _ in range(_MOST_REDIRECTS + 1):
            try:
                with _released(self._sent(method, at, headers)) as reply:
                    if reply.status in _TRANSIENT:
                        seconds = _number(reply.headers.get("Retry-After")) or 0
                        raise Transient(f"the server replied {reply.status}", seconds)
                    if not (location := reply.get_redirect_location()):
                        yield reply, at
                        return
            except (errors.HTTPError, errors.HTTPWarning) as error:  # their texts may hold the query
                if isinstance(error, errors.SSLError) and "CERTIFICATE" in str(error):
                    hint = "to trust another authority, set SSL_CERT_FILE"
                    raise Unreachable(f"cannot fetch {url}: the server's certificate is not valid", hint) from None
                raise Transient(_cause(error, errors)) from None
            at = self._redirected(url, at, location)
        raise Unreachable(f"cannot fetch {url}: it redirects more than {_MOST_REDIRECTS} times")

    def stat(self, url: Url) -> Stat:
        stat, is_fresh = self._stat(url)
        if is_fresh:  # a time in whole seconds tells versions apart only once its second is over
            time.sleep(1)
            stat = self._stat(url)[0]
        return stat

    def _stat(self, url: Url) -> tuple[Stat, bool]:
        with self._reply("HEAD", url, {}) as (reply, at):
            if reply.status in (404, 410) or at.path.endswith("/") and _is_page(reply):
                raise Missing(f"{url} does not exist")
            if reply.status == 200 and (size := _number(reply.headers.get("Content-Length"))):
                return _described(reply, size, reply.headers.get("Accept-Ranges") == "bytes")
        # A signed URL allows only GET, and a reply that is made as it is sent has no length.
        with self._reply("GET", url, {"Range": "bytes=0-0"}) as (reply, _):
            if reply.status == 416:
                return _described(reply, 0, False)
            _check_status(url, reply)
            if reply.status == 206 and (span := _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))):
                reply.read(1)
                return _described(reply, int(span[2]), True)
            if reply.status == 200 and (size := _number(reply.headers.get("Content-Length"))) is not None:
                return _described(reply, size, False)
            if reply.status == 200 and reply.chunked:
                return _described(reply, sum(map(len, _body(reply))), False)
        raise Unreachable(f"cannot fetch {url}: the server does not say how long it is, so a cut would go unnoticed")

    def get(self, url: Url, stat: Stat, start: int, stop: int) -> Iterator[Any]:
        headers = {"Range": f"bytes={start}-{stop - 1}"} if stop - start < stat.size else {}
        with self._reply("GET", url, headers) as (reply, _):
            if reply.status in (412, 416):
                raise changed(url)
            _check_status(url, reply)
            at, size = 0, _number(reply.headers.get("Content-Length"))  # a server may ignore the range
            if reply.status == 206:
                if (
                    not (span := _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", "")))
                    or int(span[1]) > start
                ):
                    raise Transient("the server sent another range than was asked for")
                at, size = int(span[1]), int(span[2])
            if size not in (None, stat.size) or _tag(reply) != stat.tag:
                raise changed(url)
            for chunk in _body(reply):
                if at + len(chunk) > stat.size:
                    raise changed(url)
                yield memoryview(chunk)[max(0, start - at) : stop - at]
                if stat.size > (at := at + len(chunk)) >= stop:
                    return

    def list(self, folder: Url, deep: bool) -> dict[str, Stat | None]:
        path = folder.path.rstrip("/") + "/" * bool(folder.path)
        with self._reply("GET", replace(folder, path=path), {}) as (reply, _):
            if reply.status == 401:
                _check_status(folder, reply)
            page = reply.read(_MOST_INDEX_BYTES).decode(errors="replace") if _is_page(reply) else ""
        if not (_INDEX_TITLE.search(page) and "</html>" in page[-1024:].lower()) or path.count("/") > _MOST_DEPTH:
            raise Missing(f"the server does not list {replace(folder, path=path)}", _BRACES_HINT)
        found: dict[str, Stat | None] = {}
        for name in dict.fromkeys(unquote(html.unescape(link)) for link in _LINK.findall(page)):
            if name.startswith(".") or "/" in name[:-1] or "\\" in name:
                continue
            if not name.endswith("/"):
                found[path + quote(name)] = None
            elif deep:
                found |= self.list(replace(folder, path=path + quote(name)), deep)
        return found


@contextlib.contextmanager
def _released(reply: Any) -> Iterator[Any]:
    """Gives a reply's connection back to its pool, closed unless all of the reply has been read."""
    try:
        yield reply
    finally:
        if reply.length_remaining == 0:
            reply.drain_conn()
        else:
            reply.close()
        reply.release_conn()


def _body(reply: Any) -> Iterator[bytes]:
    for chunk in reply.stream(CHUNK_BYTES, decode_content=False):
        check_cancelled()
        yield chunk


def _check_status(url: Url, reply: Any) -> None:
    if reply.status in (404, 410):
        raise Missing(f"{url} does not exist")
    if reply.status not in (200, 206):
        hint = "check its password or signature, which may have expired" * (reply.status in (400, 401, 403))
        raise Unreachable(f"cannot fetch {url}: the server replied {reply.status}", hint)


def _cause(error: Exception, errors: Any) -> str:
    if isinstance(error, errors.NameResolutionError):
        return "its host is not known"
    if isinstance(error, errors.NewConnectionError | errors.ProxyError):
        return "no connection could be made"
    if isinstance(error, errors.SSLError):
        return "the TLS connection failed"
    return "the server stalled" if isinstance(error, errors.TimeoutError) else "the reply was cut short"


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 19 else None


def _is_page(reply: Any) -> bool:
    return bool(reply.status == 200 and reply.headers.get("Content-Type", "").startswith("text/html"))


def _tag(reply: Any) -> str:
    return str(reply.headers.get("ETag") or reply.headers.get("Last-Modified", ""))


def _described(reply: Any, size: int, has_ranges: bool) -> tuple[Stat, bool]:
    """Returns the version that a reply has, and whether its only tag is a time that has not yet passed."""
    tag = _tag(reply)
    changed_at, now = (email.utils.parsedate_tz(text) for text in (tag, reply.headers.get("Date", "")))
    is_fresh = bool(changed_at and now and changed_at[:6] >= now[:6])
    return Stat(size, tag, has_ranges and bool(tag)), is_fresh  # with no tag, two ranges could be of two versions
