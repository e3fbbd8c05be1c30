"""Every endpoint is on loopback, and no test sees the user's credentials, proxies or caches."""

import os
import random
import ssl
import subprocess
import time
import zlib

import pytest
from stores import Server

MIB = 1 << 20


class Refusal(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.errno = code


class Reader:
    """tests/remote/reader.c. An error is raised as a Refusal."""

    def __init__(self, command, env):
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | env
        )

    def send(self, *words):
        print(*words, file=self.process.stdin, flush=True)

    def receive(self):
        status, _, rest = self.process.stdout.readline().removesuffix("\n").partition(" ")
        if status == "error":
            code, _, message = rest.partition(" ")
            raise Refusal(int(code), message)
        assert status == "ok", f"the reader ended with {self.process.wait()}"
        return rest

    def __call__(self, *words):
        self.send(*words)
        return self.receive()

    def names(self):
        return sorted(self("list").split("\t")[:-1])

    def expect(self, content, start=0, end=None):
        """The open file has these bytes of `content`."""
        part = memoryview(content)[start:end]
        assert int(self("read", start, len(part))) == zlib.crc32(part)

    def load(self, content, name=""):
        assert self("open", name).split()[0] == str(len(content))
        self("announce", 0, len(content))
        self.expect(content)
        return self

    def refusal(self, *words):
        with pytest.raises(Refusal) as raised:
            self(*words)
        return raised.value

    def close(self):
        if self.process.returncode is None:
            self.process.stdin.close()
            try:
                assert self.process.wait(30) == 0
            finally:
                self.process.kill()


@pytest.fixture
def servers():
    started = []

    def start(tls=None):
        started.append(Server(tls))
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture
def server(servers):
    return servers()


@pytest.fixture
def outer_environment():
    return dict(os.environ)


@pytest.fixture(autouse=True)
def environment(outer_environment, monkeypatch, tmp_path, server):
    for name in outer_environment:
        is_ours = name.startswith(("AWS_", "HF_", "HUGGING", "TRANSFORMERS_", "WEIGHTFS_CACHE"))
        if is_ours or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("WEIGHTFS_NETWORK_TIMEOUT", "20")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache/weightfs/remote"


@pytest.fixture
def reader(build, request, server):
    """reader(url, VARIABLE=value) gives a Reader, whose `path` is what the URL became."""

    def start(url, before=(), **env):
        started = Reader([*before, build / "tests/remote/reader", url], env)
        request.addfinalizer(started.close)
        started.path = started.receive()
        return started

    return start


@pytest.fixture
def refusal(reader):
    """The Refusal that opening a file gives."""

    def refused(url, name="", **env):
        with pytest.raises(Refusal) as raised:
            reader(url, **env)("open", name)
        return raised.value

    return refused


@pytest.fixture(scope="session")
def large():
    """Three runs, of which the last ends within a block."""
    return random.Random(1).randbytes(17 * MIB + 12345)


@pytest.fixture(scope="session")
def small():
    return random.Random(2).randbytes(MIB + 77)


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """The path of a certificate for 127.0.0.1, and a server's context with it."""
    path = tmp_path_factory.mktemp("tls") / "certificate.pem"
    key = path.with_name("key.pem")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        [*command.split(), *names, "-keyout", key, "-out", path], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path, key)
    return str(path), context


@pytest.fixture(scope="session")
def eventually():
    def wait(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.005)

    return wait
