"""Fixtures for every pytest file: the built programs, mounts, the corpus and public models."""

import json
import os
import signal
import subprocess
import tempfile
import time
import types
from pathlib import Path

import pytest
import sanitizers

TOP = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("WEIGHTFS_BUILD", TOP / "build")).resolve()
PATIENCE = 30  # seconds; generous, since sanitizers and busy machines are slow

# A shell's background job inherits SIGINT as ignored, and so would the programs that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
# On a busy machine any request may seem slow and be made twice, and many tests count them.
os.environ["WEIGHTFS_NO_HEDGING"] = "1"


def pytest_runtest_setup(item):
    marker = item.get_closest_marker("unsanitized")
    if marker and sanitizers.runtime_of(BUILD):
        pytest.skip(f"not under a sanitizer: {marker.args[0]}")


def skip_or_fail(switch, reason):
    if os.environ.get(switch) == "1":
        pytest.fail(f"{reason}, and {switch} is set")
    pytest.skip(reason)


def is_mounted(path):
    """Asks the mount table, since a mount that is stalled or dead cannot answer for itself."""
    escaped = str(path).replace(" ", "\\040")
    return any(
        line.split()[1] == escaped for line in Path("/proc/mounts").read_text().split("\n")[:-1]
    )


class Mount:
    """A daemon in the foreground. `mount / "tensors"` is a path inside it."""

    def __init__(self, source, path, options, env, build):
        self.path = path
        self._log = path.with_suffix(".log")
        command = [build / "src/fs/weightfs", source, path, "-f"]
        if options:
            command += ["-o", ",".join(options)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log, env=os.environ | env)

    def __truediv__(self, name):
        return self.path / name

    def __fspath__(self):
        return str(self.path)

    __str__ = __fspath__

    @property
    def log(self):
        return self._log.read_text()

    def meta(self, checkpoint):
        return json.loads((self.path / "meta" / f"{checkpoint}.json").read_text())

    def wait_until_mounted(self):
        deadline = time.monotonic() + PATIENCE
        while not is_mounted(self.path):
            assert self.process.poll() is None, f"weightfs ended: {self.log}"
            assert time.monotonic() < deadline, f"weightfs did not mount: {self.log}"
            time.sleep(0.005)

    def unmount(self):
        """Ends the daemon, which must exit cleanly unless the test has already waited for it."""
        waited_for = self.process.returncode is not None
        if is_mounted(self.path):
            subprocess.run(["fusermount3", "-u", "-z", self.path], check=False)
        try:
            self.process.wait(1)
        except subprocess.TimeoutExpired:  # a descriptor or a mapping is still open
            self.process.send_signal(signal.SIGTERM)
            try:
                self.process.wait(PATIENCE)
            finally:
                self.process.kill()
        assert waited_for or self.process.returncode == 0, self.log


@pytest.fixture(scope="session")
def build():
    return BUILD


@pytest.fixture(scope="session")
def can_mount():
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except OSError as error:
        skip_or_fail("WEIGHTFS_MUST_MOUNT", f"cannot open /dev/fuse: {error.strerror}")
    if os.geteuid() == 0 and subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        skip_or_fail("WEIGHTFS_MUST_MOUNT", "root lacks the right to mount here")


@pytest.fixture(autouse=True)
def own_service(monkeypatch):
    """No test reaches the user's real service. One that a test starts ends with its socket."""
    with tempfile.TemporaryDirectory(prefix="wfs-run-") as runtime:
        monkeypatch.setenv("XDG_RUNTIME_DIR", runtime)
        monkeypatch.delenv("WEIGHTFS_SOCKET", raising=False)
        yield


@pytest.fixture
def source(tmp_path):
    """An empty directory for checkpoints."""
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def mount(can_mount, tmp_path_factory, request):
    """mount(source, "keep=1", "pin", env={...}) gives a Mount that lasts until the test ends."""

    def start(source, *options, env=None, at=None, build=BUILD):
        mounted = Mount(source, at or tmp_path_factory.mktemp("mnt"), options, env or {}, build)
        request.addfinalizer(mounted.unmount)
        mounted.wait_until_mounted()
        return mounted

    return start


@pytest.fixture
def faultyfs(can_mount, source, tmp_path):
    """`source` seen through tests/faulty/faultyfs.c: the `path` and the `process`."""
    path = tmp_path / "faulty"
    path.mkdir()
    process = subprocess.Popen([BUILD / "tests/faulty/faultyfs", path], cwd=source)
    while not is_mounted(path):
        assert process.poll() is None
        time.sleep(0.005)
    yield types.SimpleNamespace(path=path, process=process)
    process.send_signal(signal.SIGCONT)
    for switch in source.rglob("*.stall"):
        switch.unlink()
    subprocess.run(["fusermount3", "-u", "-z", path], check=True)
    process.wait(PATIENCE)


@pytest.fixture(scope="session")
def weightfsctl():
    """weightfsctl("ls", path, status=0) checks the exit status and gives the finished process."""

    def run(*arguments, status=0, env=None):
        result = subprocess.run(
            [BUILD / "src/ctl/weightfsctl", *map(str, arguments)],
            capture_output=True,
            text=True,
            env=os.environ | (env or {}),
            timeout=4 * PATIENCE,
            check=False,
        )
        assert status is None or result.returncode == status, result.stdout + result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def corpus():
    """The directory with files/ and expected.json."""
    path = Path(os.environ.get("WEIGHTFS_CORPUS", TOP.parent / "shared/corpus"))
    if not (path / "expected.json").exists():
        pytest.skip("no corpus; set WEIGHTFS_CORPUS")
    return path


@pytest.fixture(scope="session")
def hub_model():
    """hub_model("openai-community/gpt2") gives the snapshot's directory; see hub_models.py."""
    hub_models = pytest.importorskip("hub_models")

    def fetch(repository, files=hub_models.FILES):
        try:
            return hub_models.snapshot(repository, files)
        except OSError as error:
            return skip_or_fail("WEIGHTFS_MUST_DOWNLOAD", f"cannot download {repository}: {error}")

    return fetch
