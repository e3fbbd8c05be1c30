"""The store of remote.py: a directory as a web server, a Hub and the S3 bucket "bucket".

usage: python remote_store.py DIRECTORY shaped|stalling|unshaped

It prints its URL, and serves until its input ends. /count gives the reads since it was last asked.
"""

import itertools
import json
import mmap
import os
import re
import sys
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "remote"))
import stores

STALL_EVERY = 20
MODIFIED = b"<LastModified>2020-01-01T00:00:00.000Z</LastModified><Size>"


class Handler(stores.Handler):
    def send_body(self, reply):
        """A file goes out by sendfile, which leaves the processors to the client."""
        if not hasattr(reply, "file"):
            self.wfile.write(reply.body)
            return
        at, end = reply.start, reply.start + len(reply.body)
        due = time.monotonic()
        while at < end:
            stop = end
            if self.server.shape:
                stop = min(end, at + stores.CHUNK)
                due = self.server.when_due(due, stop - at)
                time.sleep(max(due - time.monotonic(), 0))
            while at < stop:
                at += os.sendfile(self.connection.fileno(), reply.file, at, stop - at)


class Store(stores.Server):
    def __init__(self, directory, kind):
        super().__init__()
        self.RequestHandlerClass = Handler
        self.shape = None if kind == "unshaped" else stores.Shape()
        self.stalls = kind == "stalling"
        self.count = 0
        self.numbers = itertools.count(1)
        self.descriptors = {}
        for path in directory.rglob("*.safetensors*"):
            name = str(path.relative_to(directory))
            self.descriptors[name] = os.open(path, os.O_RDONLY)
            self.files[name] = mmap.mmap(self.descriptors[name], 0, prot=mmap.PROT_READ)
            self.sha256(name)

    def sha256(self, name):
        """Nothing checks the unshaped store's hashes, which would take longer than its run."""
        return super().sha256(name) if self.shape else name.encode().hex()[-64:].zfill(64)

    def route(self, request):
        self.requests.clear()
        if request.path == "/count":
            count, self.count = self.count, 0
            return stores.Reply(200, b"%d" % count)
        if found := re.fullmatch(r"bytes=(\d+)-", request.headers.get("Range", "")):
            request.headers.replace_header("Range", f"bytes={found[1]}-{1 << 60}")
        request.query.setdefault("prefix", "")
        return super().route(request)

    def content(self, request, name):
        reply = super().content(request, name)
        reply.headers["Last-Modified"] = "Wed, 01 Jan 2020 00:00:00 GMT"
        reply.headers["X-Repo-Commit"] = self.commit  # some clients follow the redirect first
        if reply.status < 300 and request.method == "GET":
            reply.file = self.descriptors[name]
            reply.start = request.range[0] if request.range else 0
            reply.stalls = self.stalls and next(self.numbers) % STALL_EVERY == 0
            self.count += 1
        return reply

    def listing(self, request):
        reply = super().listing(request)
        reply.body = reply.body.replace(b"<Size>", MODIFIED).replace(b"%2F", b"/")
        return reply

    def revision(self, request, name):
        siblings = [{"rfilename": name} for name in self.files]
        model = {"id": stores.REPOSITORY, "sha": self.commit, "siblings": siblings}
        return stores.Reply(200, json.dumps(model).encode())

    def resolve(self, request, name):
        reply = super().resolve(request, name)
        reply.headers["X-Linked-Etag"] = f'"{self.sha256(name)}"'
        reply.headers["X-Linked-Size"] = len(self.files[name])
        return reply


def main(directory, kind):
    store = Store(Path(directory), kind)
    print(store.url, flush=True)
    # One interpreter would limit the unshaped store, which needs no shared state.
    for _ in range(len(os.sched_getaffinity(0)) // 4 if kind == "unshaped" else 0):
        if os.fork() == 0:
            threading.Thread(target=store.serve_forever, daemon=True).start()
            break
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
