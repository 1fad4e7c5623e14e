"""URLs: their parts, the form in which they may be shown or saved, and which of them a user has allowed."""

import fnmatch
import glob
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self, TypeAlias
from urllib.parse import unquote

from blobflow.proto import NetDef
from blobflow.proto.errors import NetError, without_secrets

URL_SCHEMES = ("s3", "gs", "http", "https")
_MOST_NAMES = 100_000  # that braces stand for
_LONGEST_URL = 16_384
_SCHEME = re.compile(rf"({'|'.join(URL_SCHEMES)})://", re.IGNORECASE)
_WEB = re.compile(r"(?:([^/?#\\]*)@)?([^/?#]*)/?([^?#]*)(?:\?([^#]*))?(?:#(.*))?", re.DOTALL)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*|")
_HOST = re.compile(r"(?:[a-z0-9._-]+|\[[0-9a-f:.]+\])(?::[0-9]{1,5})?|")
_DOT_SEGMENT = re.compile(r"(?:^|[/\\])\.\.?(?:$|[/\\;])")
# The parameters by which S3, Google Cloud Storage and CloudFront sign a URL. They do not say which object is meant.
_SIGNING = re.compile(r"(x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id)=", re.I)
_QUERY_MARK = "query-"

_Place: TypeAlias = tuple[str, str, str]  # a scheme, a host and a path


class GivenUrl(str):
    """A URL that the user has named as their data. Unlike a prefix it may be a pattern, and may redirect anywhere."""


def is_url(name: object) -> bool:
    return isinstance(name, str) and bool(_SCHEME.match(name))


def urls_in(*given: object) -> list[str]:
    """Returns the URLs among names, or lists of names, that the user has given as their data."""
    lists = (each if isinstance(each, list | tuple) else [each] for each in given)
    return [GivenUrl(name) for names in lists for name in names if is_url(name)]


def urls_to_open(arguments: Mapping[str, object]) -> list[str]:
    """Returns the URLs of the databases among the arguments that the user has given to an operator."""
    return urls_in(arguments.get("db"), arguments.get("dbs"))


def given_urls(net: object) -> tuple[str, ...]:
    """Returns the URLs that the user's own code has given to a `bf.Net`. A NetDef may be anybody's, and has none."""
    return getattr(net, "_given_urls", ())


@dataclass(frozen=True, repr=False)
class Url:
    """`host` is a bucket, or a host and any port. `path` has no leading slash, and is percent-encoded on the web."""

    scheme: str
    host: str
    path: str
    query: str = ""
    userinfo: str = ""

    @classmethod
    def of(cls, name: str) -> Self:
        """Raises NetError for a URL that is malformed, or whose path could lead out of a prefix."""
        scheme, _, rest = name.partition("://")
        if len(name) > _LONGEST_URL or not is_url(name):
            raise NetError(f"{without_secrets(name)[:200]!r} is not a URL of {', '.join(URL_SCHEMES)}")
        if (scheme := scheme.lower()) in ("s3", "gs"):
            url = cls(scheme, *rest.partition("/")[::2])
            if not _BUCKET.fullmatch(url.host):
                raise NetError(f"{name} does not start with a bucket's name", "credentials come from the environment")
        else:
            parts = _WEB.fullmatch(rest)
            assert parts
            userinfo, host, path, query, _ = parts.groups("")
            url = cls(scheme, host.lower().removesuffix(":80" if scheme == "http" else ":443"), path, query, userinfo)
            if not _HOST.fullmatch(url.host):
                raise NetError(f"{name} does not start with a host's name", "percent-encode a password's / ? and #")
        if _DOT_SEGMENT.search(unquote(unquote(url.path))) or re.search(r"[\x00-\x1f]", name):
            raise NetError(f"{url} may not have . or .. in its path, or a control character")
        return url

    @property
    def is_web(self) -> bool:
        return self.scheme.startswith("http")

    @property
    def plain(self) -> str:
        return f"{self.scheme}://{self.host}/{self.path}"

    @property
    def full(self) -> str:
        """The URL with its secrets."""
        user, query = self.userinfo and f"{self.userinfo}@", self.query and f"?{self.query}"
        return f"{self.scheme}://{user}{self.host}/{self.path}{query}"

    @property
    def unsigned_query(self) -> str:
        return "&".join(part for part in self.query.split("&") if not _SIGNING.match(part))

    @property
    def file_name(self) -> str:
        name = self.path.rstrip("/").rpartition("/")[2]
        return unquote(name) if self.is_web else name

    @property
    def is_glob(self) -> bool:
        return glob.escape(self.path) != self.path

    def __str__(self) -> str:
        """The URL without its secrets. A short digest stands for a query that may say which object is meant."""
        if not (query := self.unsigned_query):
            return self.plain
        return f"{self.plain}#{_QUERY_MARK}{hashlib.sha256(query.encode(errors='replace')).hexdigest()[:12]}"

    def without_braces(self) -> list["Url"]:
        if "{" not in self.path + self.query:
            return [self]
        bare = replace(self, userinfo="").full
        return [replace(Url.of(name), userinfo=self.userinfo) for name in expand_braces(bare)]


def expand_braces(pattern: str) -> list[str]:
    import bracex

    try:
        return bracex.expand(pattern, keep_escapes=True, limit=_MOST_NAMES)
    except (bracex.ExpansionLimitException, RecursionError):
        shown = without_secrets(pattern)[:200]
        raise NetError(f"the braces in {shown} are past the limit of {_MOST_NAMES:,} names") from None


def matches_glob(path: str, pattern: str) -> bool:
    """Whether a path matches a glob, in which only `**` crosses a slash."""
    parts, reached = path.split("/"), {0}
    for piece in pattern.split("/"):
        if piece == "**":
            reached = set(range(min(reached, default=len(parts) + 1), len(parts) + 1))
        else:
            ahead = (at for at in reached if at < len(parts))
            reached = {at + 1 for at in ahead if parts[at] == piece or fnmatch.fnmatchcase(parts[at], piece)}
    return len(parts) in reached


def public_url(name: str) -> str:
    """Returns a URL in the form that may be shown or saved. Any other name is unchanged."""
    if not (is_url(name) and ("@" in name or "?" in name)):
        return name
    try:
        return str(Url.of(name))
    except NetError:
        return without_secrets(name)


def public_net(net: NetDef) -> NetDef:
    """Returns a copy of a net whose URLs have no secrets, or the net itself if none has any."""

    def secrets(net: NetDef) -> Iterator[tuple[object, bytes]]:
        for argument in (argument for op in net.op for argument in op.arg if is_url(argument.s[:8].decode("latin-1"))):
            if (shown := public_url(argument.s.decode(errors="replace")).encode()) != argument.s:
                yield argument, shown

    if not any(secrets(net)):
        return net
    copy = NetDef.FromString(net.SerializeToString())
    for argument, shown in secrets(copy):
        argument.s = shown  # type: ignore[attr-defined]
    return copy


class UrlPolicy:
    """Decides which URLs may be read, and gives a URL back the secrets that were taken out of it.

    A prefix allows whole parts of a path: s3://a/b allows s3://a/b/c, but not s3://a/bc. One with a password or a query
    lends those to the URLs below it that have neither. `secrets` are URLs that only lend theirs.
    """

    def __init__(self, allowed: Iterable[str], secrets: Iterable[str]) -> None:
        self._prefixes: dict[_Place, Url] = {}
        self._given: set[_Place] = set()
        self._globs: list[Url] = []
        self._by_public: dict[str, Url] = {}
        for name in allowed:
            url = Url.of(name)
            self._by_public[str(url)] = url
            for each in url.without_braces():
                self._prefixes[each.scheme, each.host, each.path.rstrip("/")] = self._by_public[str(each)] = each
                if isinstance(name, GivenUrl):
                    self._given.add((each.scheme, each.host, each.path))
                    self._globs += [each] * each.is_glob
        self._by_public |= {str(each): each for url in map(Url.of, secrets) for each in (url, *url.without_braces())}

    def resolve(self, name: str) -> Url:
        """Returns the URL with its secrets. Raises NetError unless all that its braces stand for is allowed."""
        url = Url.of(name)
        if not (url.query or url.userinfo):
            is_marked = url.is_web and f"#{_QUERY_MARK}" in name
            if known := self._by_public.get(name if is_marked else url.plain):
                url = known
            elif is_marked:
                raise NetError(f"the query of {name} was not saved", "give the whole URL to allow_urls= or --allow-url")
            elif prefix := self._prefix_of(url):
                url = replace(url, query=prefix.query, userinfo=prefix.userinfo)
        for each in url.without_braces():
            if not each.host:
                raise NetError(f"{name} names no {'host' if url.is_web else 'bucket'}")
            if not self.allows(each):
                prefix_hint = f"{each.scheme}://{each.host}/"
                raise NetError(
                    f"the net may not read {each}",
                    f'allow it with allow_urls="{prefix_hint}" or --allow-url {prefix_hint}',
                )
        return url

    def allows(self, url: Url) -> bool:
        return self._prefix_of(url) is not None or self.is_given(url)

    def is_given(self, url: Url) -> bool:
        """Whether the user has named this very file as their data, or a pattern that matches it."""
        if (url.scheme, url.host, url.path) in self._given:
            return True
        globs = (each.path for each in self._globs if (each.scheme, each.host) == (url.scheme, url.host))
        return any(matches_glob(url.path, pattern) for pattern in globs)

    def _prefix_of(self, url: Url) -> Url | None:
        path = url.path.rstrip("/")
        while (found := self._prefixes.get((url.scheme, url.host, path))) is None and path:
            path = path.rpartition("/")[0]
        return found or self._prefixes.get((url.scheme, "", ""))
