"""A small server on loopback that is a web server, a Hub and an S3 store, and has faults on demand.

tests/bench/remote_store.py makes the benchmark's store of it.
"""

import contextlib
import dataclasses
import hashlib
import http.server
import itertools
import json
import re
import threading
import time
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit
from xml.sax.saxutils import escape

COMMIT = "c0" * 20
REPOSITORY = "org/model"
CHUNK = 256 << 10


@dataclasses.dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes
    connection: int

    @property
    def range(self):
        """The first byte and the end, or None."""
        found = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        return found and (int(found[1]), int(found[2]) + 1)

    @property
    def is_read(self):
        """Whether it is for content, and is no probe of the first byte."""
        return self.range not in (None, (0, 1))


@dataclasses.dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = dataclasses.field(default_factory=dict)
    cut_after: int | None = None  # bytes of the body after which the connection is closed
    stall_after: int | None = None  # or falls silent, until the server is released
    stalls: bool = False  # before the headers
    pause: float = 0  # seconds before each chunk


@dataclasses.dataclass
class Shape:
    latency: float = 0.04
    per_connection: float = 50e6
    in_all: float = 400e6


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.number = next(self.server.connections)
        with contextlib.suppress(OSError):  # a client may hang up at any moment
            super().handle()

    def answer(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        request = Request(self.command, unquote(url.path), query, self.headers, body, self.number)
        server = self.server
        with server.lock:
            server.requests.append(request)
            reply = server.route(request)
            reply = server.fault(request, reply) or reply
        if reply.stalls:
            server.released.wait(60)
        if server.shape:
            time.sleep(server.shape.latency)
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.send_body(reply)

    do_GET = do_HEAD = do_POST = answer

    def send_body(self, reply):
        body = memoryview(reply.body)[: reply.cut_after]
        due = time.monotonic()
        for start in range(0, len(body), CHUNK):
            if reply.stall_after is not None and start >= reply.stall_after:
                self.server.released.wait(60)
            chunk = body[start : start + CHUNK]
            if self.server.shape:
                due = self.server.when_due(due, len(chunk))
            time.sleep(max(due - time.monotonic(), reply.pause))
            self.wfile.write(chunk)
        self.close_connection |= reply.cut_after is not None


class Server(http.server.ThreadingHTTPServer):
    """`files` are at /web/NAME, in the bucket "bucket", and in the repository org/model.

    `fault(request, reply)` may change the reply or return another. It runs under a lock.
    """

    request_queue_size = 256
    block_on_close = False

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.files = {}
        self.requests = []
        self.fault = lambda request, reply: None
        self.shape = None
        self.page_size = 1000
        self.commit = COMMIT
        self.cdn = self.url  # where the Hub sends its large files' readers
        self.signature = "first-signature"  # the only one that is valid
        self.lock = threading.Lock()
        self.released = threading.Event()
        self.connections = itertools.count()
        self._hashes = {}
        self._link_free = 0
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def stop(self):
        self.released.set()
        self.shutdown()
        self.server_close()

    @property
    def reads(self):
        return [request for request in self.requests if request.is_read]

    @property
    def bytes_asked(self):
        ranges = (read.range for read in self.reads if "/resolve/" not in read.path)
        return sum(end - first for first, end in ranges)

    def fail_reads(self, count, change):
        """Calls change(reply) for each of the next `count` reads."""
        left = iter(range(count))

        def fault(request, reply):
            return change(reply) if request.is_read and next(left, None) is not None else None

        self.fault = fault

    def when_due(self, last, length):
        with self.lock:
            self._link_free = max(self._link_free, time.monotonic() - 0.01)
            self._link_free += length / self.shape.in_all
            return max(self._link_free, last + length / self.shape.per_connection)

    def sha256(self, name):
        content = self.files[name]
        if self._hashes.get(name, [None])[0] is not content:
            self._hashes[name] = content, hashlib.sha256(content).hexdigest()
        return self._hashes[name][1]

    def route(self, request):
        routes = {
            "/web/(.*)": self.content,
            "/cdn/(.*)": self.signed_content,
            "/bucket/?": self.listing,
            "/bucket/(.+)": self.content,
            f"/api/models/{REPOSITORY}/revision/(.+)": self.revision,
            f"/api/models/{REPOSITORY}/tree/{self.commit}": self.tree,
            f"/{REPOSITORY}/resolve/{self.commit}/(.+)": self.resolve,
        }
        for pattern, route in routes.items():
            if found := re.fullmatch(pattern, request.path):
                return route(request, *found.groups())
        return Reply(404, s3_error("NoSuchBucket"), {"X-Error-Code": "RepoNotFound"})

    def content(self, request, name):
        if name not in self.files:
            return Reply(404, s3_error("NoSuchKey"))
        content = memoryview(self.files[name])
        headers = {"ETag": f'"{self.sha256(name)}"', "Accept-Ranges": "bytes"}
        if request.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            return Reply(412, s3_error("PreconditionFailed"))
        if not request.range:
            return Reply(200, content, headers)
        first, end = request.range[0], min(request.range[1], len(content))
        if first >= len(content):
            return Reply(416, s3_error("InvalidRange"))
        headers["Content-Range"] = f"bytes {first}-{end - 1}/{len(content)}"
        return Reply(206, content[first:end], headers)

    def signed_content(self, request, name):
        is_valid = request.query.get("signature") == self.signature
        return self.content(request, name) if is_valid else Reply(403)

    def listing(self, request):
        prefix = request.query["prefix"]
        below = (name[len(prefix) :] for name in self.files if name.startswith(prefix))
        keys = sorted({prefix + "".join(name.partition("/")[:2]) for name in below})
        start = int(request.query.get("continuation-token", "+/=0")[3:])
        end = start + self.page_size
        parts = []
        for key in keys[start:end]:
            spelt = quote_plus(key, "/")
            if key in self.files:
                parts.append(
                    f"<Contents><Key>{spelt}</Key><ETag>&quot;{self.sha256(key)}&quot;</ETag>"
                    f"<Size>{len(self.files[key])}</Size></Contents>"
                )
            else:
                parts.append(f"<CommonPrefixes><Prefix>{spelt}</Prefix></CommonPrefixes>")
        if end < len(keys):
            parts.append("<IsTruncated>true</IsTruncated>")
            parts.append(f"<NextContinuationToken>+/={end}</NextContinuationToken>")
        parts.append("<EncodingType>url</EncodingType>")
        return Reply(200, f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode())

    def revision(self, request, name):
        if name not in ("main", "refs/pr/7", "a/b"):
            return Reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        return Reply(200, json.dumps({"sha": self.commit}).encode())

    def is_large(self, name):
        return not name.endswith(".json")

    def tree(self, request):
        start = int(request.query.get("cursor", 0))
        end = start + self.page_size
        entries = []
        for name in sorted(self.files)[start:end]:
            size, sha256 = len(self.files[name]), self.sha256(name)
            entries.append({"type": "file", "path": name, "size": size, "oid": sha256[:40]})
            if self.is_large(name):
                entries[-1]["lfs"] = {"oid": sha256, "size": size, "pointerSize": 134}
        link = f'<{self.url}{request.path}?recursive=true&cursor={end}>; rel="next"'
        headers = {"Link": link if end < len(self.files) else None}
        return Reply(200, json.dumps(entries).encode(), headers)

    def resolve(self, request, name):
        if not self.is_large(name):
            return Reply(307, headers={"Location": f"/web/{quote(name)}"})
        location = f"{self.cdn}/cdn/{quote(name)}?signature={self.signature}"
        return Reply(302, headers={"Location": location, "X-Repo-Commit": self.commit})


def s3_error(code, **more):
    members = "".join(f"<{name}>{escape(text)}</{name}>" for name, text in more.items())
    return f"<Error><Code>{code}</Code>{members}</Error>".encode()
