"""A web server on loopback that can misbehave. It also stands in for Google Cloud Storage, and in front of S3."""

import hashlib
import http.client
import http.server
import re
import ssl
import tarfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.sax.saxutils import escape

import numpy as np

from support.data_sets import example, npy, tar
from support.nets import host

CHANGED_AT = "Mon, 01 Jan 2024 00:00:00 GMT"


class Server(http.server.ThreadingHTTPServer):
    """Serves `files` by path, or passes requests on to the port `upstream`.

    `fault(request)` may return a status to reply with, "cut", "stall", or a URL to redirect to.
    """

    request_queue_size = 128

    def __init__(self, upstream=None, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        if tls:
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tls["certificate"], tls["key"])
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
            self.url = f"https://localhost:{self.server_port}"
        self.files, self.requests, self.sent, self.error_headers = {}, [], [], {}
        self.fault = lambda request: None
        self.has_ranges = self.has_tags = self.has_lengths = True
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client may hang up at any time."""

    def fetched(self):
        """The path of each reply with some of a file."""
        return [path for path, _ in self.sent]

    def fail(self, *faults, path=""):
        """Gives the next downloads of paths that end so these faults, one each."""
        left = list(faults)

        def fault(request):
            if request.command == "GET" and request.key.endswith(path) and "list-type" not in request.path and left:
                return left.pop(0)

        self.fault = fault
        return left


@dataclass
class Place:
    """A folder at a URL. `put(key, data)` stores a file in it, and `server` sees the requests for them."""

    server: Server
    url: str
    put: Callable

    def shards(self, counts, suffix="tfrecord", size=8):
        """Stores shards of so many records, each with its number as `i`, and returns their glob."""
        first = 0
        for number, count in enumerate(counts):
            self.put(f"part-{number:02}.{suffix}", shard(range(first, first := first + count), suffix, size))
        return f"{self.url}/part-*.{suffix}"

    def shards_fetched(self):
        return {int(found[1]) for path in self.server.fetched() if (found := re.search(r"part-(\d+)", path))}


def payload(i, size):
    return bytes([i % 251]) * size


def shard(numbers, suffix="tfrecord", size=8):
    if suffix == "tar":
        members = [[(f"{i}.i.npy", npy(np.int64(i))), (f"{i}.bin", payload(i, size))] for i in numbers]
        return tar([member for pair in members for member in pair], tarfile.USTAR_FORMAT)
    return b"".join(example(i=i, bin=payload(i, size)) for i in numbers)


def numbers_in(batch):
    """The real records of a batch from `shard`, whose payloads it checks."""
    numbers = np.ravel(host(batch["i"] if "i" in batch else batch["i.npy"])).tolist()
    for i, data in zip(numbers, np.ravel(batch["bin"]), strict=True):
        assert data and data == payload(i, len(data))
    return np.array(numbers, int)[host(batch["_valid"])].tolist() if "_valid" in batch else numbers


def all_numbers(batches):
    return [i for batch in batches for i in numbers_in(batch)]


def _tag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server, self.key = self.server, unquote(urlsplit(self.path).path)[1:]
        server.requests.append((self.command, self.path, self.headers))
        fault = server.fault(self)
        if isinstance(fault, int):
            status, headers, body = fault, server.error_headers, b""
        elif fault and "/" in fault:
            status, headers, body = 302, {"Location": fault}, b""
        else:
            status, headers, body = self._upstream() if server.upstream else self._own()
        self.send_response(status)
        is_chunked = status == 200 and not server.has_lengths
        length = {"Transfer-Encoding": "chunked"} if is_chunked else {"Content-Length": len(body)}
        for name, value in (length | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if status in (200, 206) and "ETag" in headers or self.key in server.files and status == 200:
            server.sent.append((self.key, len(body)))
        body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body) if is_chunked else body
        self.close_connection = fault in ("cut", "stall")
        self.wfile.write(body[: len(body) // 2] if self.close_connection else body)
        if fault == "stall":
            server.closing.wait(60)

    do_HEAD = do_GET

    def _upstream(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        try:
            connection.request(self.command, self.path, headers=dict(self.headers))
            reply = connection.getresponse()
            kept = ("Content-Length", "Content-Range", "Content-Type", "ETag", "Last-Modified")
            return reply.status, {name: reply.headers[name] for name in kept if name in reply.headers}, reply.read()
        finally:
            connection.close()

    def _own(self):
        server, query = self.server, parse_qs(urlsplit(self.path).query)
        if "list-type" in query:
            return 200, {}, self._bucket_listing(query.get("prefix", [""])[0], "delimiter" in query)
        if (data := server.files.get(self.key + "".join(query.get("id", [])))) is None:
            return self._folder_page()
        headers = {"ETag": _tag(data), "Last-Modified": CHANGED_AT} if server.has_tags else {}
        if not server.has_ranges:
            return 200, headers, data
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return 200, headers | {"Accept-Ranges": "bytes"}, data
        if not (part := data[int(span[1]) : int(span[2]) + 1]):
            return 416, {}, b""
        return 206, headers | {"Content-Range": f"bytes {span[1]}-{int(span[1]) + len(part) - 1}/{len(data)}"}, part

    def _folder_page(self):
        below = (key.removeprefix(self.key) for key in self.server.files if key.startswith(self.key))
        names = {"".join(key.partition("/")[:2]) for key in below}
        if not names or self.key and not self.key.endswith("/"):
            return 404, {}, b""
        links = "".join(f'<a href="{quote(name)}">.</a>' for name in ["../", *names])
        return 200, {"Content-Type": "text/html"}, f"<html><title>Index of /</title>{links}</html>".encode()

    def _bucket_listing(self, prefix, is_flat):
        start = self.key.rstrip("/") + "/"
        entries = (
            f"<Contents><Key>{escape(key.removeprefix(start))}</Key><Size>{len(data)}</Size><ETag>{_tag(data)}</ETag>"
            "<LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
            for key, data in self.server.files.items()
            if key.startswith(start + prefix) and not (is_flat and "/" in key.removeprefix(start + prefix))
        )
        return f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode()
