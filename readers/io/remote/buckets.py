"""s3:// and gs://, through obstore, which finds the credentials, signs the requests and retries them."""

import contextlib
import importlib.util
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from blobflow.proto.errors import Error, Unsupported
from blobflow.readers.io.byte_source import Unreachable
from blobflow.readers.io.remote.aws_profiles import s3_options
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
from blobflow.runtime.system.urls import Url
from blobflow.runtime.threads.forks import module_lock

_HINTS = {
    "s3": "check AWS_PROFILE or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and AWS_REGION and AWS_ENDPOINT_URL. "
    "For a public bucket, set AWS_SKIP_SIGNATURE=true",
    "gs": "check GOOGLE_APPLICATION_CREDENTIALS. For a public bucket, set GOOGLE_SKIP_SIGNATURE=true",
}
_STALLS = 6  # the library retries a request for as long as so many stalls take

# Both are keyed by process. A forked child keeps its parent's entries, since freeing them would touch shared sockets.
_libraries: dict[int, Any] = {}
_stores: dict[tuple[object, ...], Any] = {}
_lock = module_lock()


def _library() -> Any:
    """Returns obstore's extension module."""
    if os.getpid() not in _libraries:
        may_be_forked = _libraries or "obstore" in sys.modules and multiprocessing.parent_process()
        try:
            from obstore import _obstore
        except ImportError:
            raise Unsupported("reading s3:// and gs:// needs obstore", INSTALL_HINT) from None
        _libraries[os.getpid()] = _second_copy(_obstore) if may_be_forked else _obstore
    return _libraries[os.getpid()]


def _second_copy(module: Any) -> Any:
    """Loads an extension module again. obstore starts its threads once, so after a fork its calls would never end."""
    submodules = {name: sys.modules[name] for name in list(sys.modules) if name.startswith("obstore.")}
    with tempfile.NamedTemporaryFile(prefix="blobflow-", suffix=".so") as file:
        shutil.copyfile(module.__file__, file.name)
        spec = importlib.util.spec_from_file_location("blobflow_forked._obstore", file.name)
        assert spec and spec.loader
        spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
    sys.modules.update(submodules)  # the copy has registered its own
    return copy


class Bucket(Client):
    def __init__(self, url: Url) -> None:
        super().__init__()
        names = [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]
        self._scheme, self._name, self._seconds = url.scheme, url.host, stall_seconds()
        self._settings = tuple((name, os.environ[name]) for name in names)  # a change of them makes a new store

    def _connected(self) -> tuple[Any, Any]:
        """Returns the library and this process's store for the bucket."""
        key = os.getpid(), self._scheme, self._name, self._seconds, self._settings
        with _lock:
            library = _library()
            if key not in _stores:
                _stores[key] = self._new_store(library._store)
            return library, _stores[key]

    def _new_store(self, stores: Any) -> Any:
        stall = timedelta(seconds=self._seconds)
        options: dict[str, Any] = {
            # Plain HTTP is used only if the user has set such an endpoint.
            "client_options": {"allow_http": True, "read_timeout": stall, "timeout": timedelta(days=1)},
            "retry_config": {"retry_timeout": _STALLS * stall},
        }
        if self._scheme == "gs":
            return stores.GCSStore(self._name, **options)
        return stores.S3Store(self._name, **options, **s3_options())

    @contextlib.contextmanager
    def _requesting(self, url: Url) -> Iterator[tuple[Any, Any]]:
        """Yields the library and the store, and translates the library's errors."""
        try:
            yield self._connected()
        except Exception as error:
            kind, cause = type(error).__name__, _cause(error)
            if (
                isinstance(error, Error)
                or not isinstance(error, OSError | ValueError)
                and "obstore" not in type(error).__module__
            ):
                raise
            if kind in ("FileNotFoundError", "NotFoundError") or "NoSuchBucket" in cause:
                raise Missing(f"{url} does not exist") from None
            if kind == "PreconditionError" or "precondition failure" in cause:  # the latter after a cut
                raise changed(url) from None
            if "body" in cause and "retries" not in cause:  # a cut reply, which the library does not always retry
                raise Transient(cause) from None
            raise Unreachable(f"cannot fetch {url}: {cause}", _HINTS[self._scheme]) from None

    def stat(self, url: Url) -> Stat:
        with self._requesting(url) as (library, store):
            return _stat_of(library.head(store, url.path))

    def get(self, url: Url, stat: Stat, start: int, stop: int) -> Iterator[Any]:
        options: dict[str, Any] = {"if_match": stat.tag} if stat.tag.startswith('"') else {}
        if stop - start < stat.size:
            options["range"] = start, stop
        with self._requesting(url) as (library, store):
            reply = library.get(store, url.path, options=options)
            if _stat_of(reply.meta) != stat:
                raise changed(url)
            yield from reply.stream(min_chunk_size=CHUNK_BYTES)

    def list(self, folder: Url, deep: bool) -> dict[str, Stat | None]:
        prefix = folder.path.rstrip("/") or None
        with self._requesting(folder) as (library, store):
            pages = (
                library.list(store, prefix, chunk_size=1000)
                if deep
                else [library.list_with_delimiter(store, prefix)["objects"]]
            )
            found = {each["path"]: _stat_of(each) for page in pages for each in page}
        # Consoles mark a folder with an empty object, whose final slash the library has dropped.
        folders = {path.rpartition("/")[0] for path in found} | {prefix}
        return {path: stat for path, stat in found.items() if stat.size or path not in folders}


def _stat_of(meta: Any) -> Stat:
    etag = (meta["e_tag"] or "").strip('"')
    return Stat(meta["size"], f'"{etag}"' if etag else str(int(meta["last_modified"].timestamp())))


def _cause(error: Exception) -> str:
    """The library's message without the server's reply, which may quote the request's credentials."""
    text = str(error)
    code, first = re.search(r"<Code>(\w{1,64})</Code>", text), re.split(r"[\n<{]", text, maxsplit=1)[0]
    first = re.sub(r"^Generic \w+ error: ", "", re.sub(r"(status code: \d{3}[A-Za-z ]*).*", r"\1", first))
    return first.rstrip(": ") + (f" ({code[1]})" if code else "")
