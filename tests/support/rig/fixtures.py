"""Runs the tests on a real GPU if there is one, else on the fake driver, else without CUDA."""

import faulthandler
import os
import re
import shutil
import signal
import tempfile
import threading
import types
from pathlib import Path

import pytest
import sanitizers

from rig import checks, cuda, ioctls, paths
from rig.client import Client
from rig.models import Model, held_in_cache, warm_cache
from rig.mount import CannotMount, Mount, eventually
from rig.paths import CHUNK, KIB, MIB
from rig.service import Service

# The fake driver is built whenever CUDA support is.
WITH_CUDA = paths.FAKE_DRIVER.exists() or os.environ.get("WEIGHTFS_GPU") == "real"
REAL = WITH_CUDA and cuda.has_real_gpu()
FAKE_DRIVER = WITH_CUDA and not REAL
FAKE_MODULE_VERSION = paths.TOP / "tests/gpu/fake_driver/version"
FAKE_MACHINE = os.urandom(8).hex()
SECONDS_A_TEST = 45
# Without a GPU the processors do its work, often under a sanitizer and beside other suites.
SLOWNESS = 1 if REAL else 4
COMPLAINT = re.compile("fake libcuda:|Sanitizer|runtime error:")


def pytest_configure(config):
    sanitizers.restart_with_runtime(config, paths.BUILD)
    config.addinivalue_line("markers", "fake_driver: injects faults, so needs the fake driver")
    config.addinivalue_line("markers", "seconds(n): may take this long before it is stopped")


def pytest_report_header():
    return f"GPU: {'real' if REAL else 'the fake driver' if FAKE_DRIVER else 'none'}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("fake_driver") and not FAKE_DRIVER:
        pytest.skip("this needs the fake driver")


@pytest.fixture(scope="session")
def control(tmp_path_factory):
    """The fake driver's controls for this process and its clients; each mount has its own."""
    # Each folder that imports this fixture runs it, and a process has only one driver.
    directory = tmp_path_factory.getbasetemp() / "control"
    directory.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        # Or the tests' small copies would all be staged, and decoded by the processor.
        patch.setenv("WEIGHTFS_TUNING", "side", prepend=",")
        if FAKE_DRIVER:
            patch.setenv("WEIGHTFS_MODULE_VERSION_FILE", str(FAKE_MODULE_VERSION))
            patch.setenv("LD_LIBRARY_PATH", str(paths.FAKE_DRIVER.parent), prepend=":")
            patch.setenv("WFS_FAKE_MACHINE", FAKE_MACHINE)
            patch.setenv("WFS_FAKE_GPUS", "2")
            patch.setenv("WFS_FAKE_CONTROL", str(directory))
            patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
            cuda.load(str(paths.FAKE_DRIVER))
        yield directory


@pytest.fixture(scope="session")
def first_gpu(control):
    if not WITH_CUDA:
        pytest.skip("this build has no CUDA support")
    return cuda.Gpu()


@pytest.fixture
def gpu(first_gpu):
    first_gpu.enter()
    return first_gpu


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Each back end: its name for the library, its struct for ioctls, and its limit's option."""
    if request.param == "cpu":
        return types.SimpleNamespace(name="cpu", ioctl=ioctls.CPU, limit="host_limit", usage="host")
    gpu = request.getfixturevalue("gpu")
    ioctl = checks.device_of(gpu)
    return types.SimpleNamespace(name=gpu.name, ioctl=ioctl, limit="gpu_limit", usage="gpu")


@pytest.fixture(scope="session")
def source():
    """Checkpoints that no test changes, in a directory that any user can read."""
    directory = Path(tempfile.mkdtemp(prefix="wfs-source-"))
    directory.chmod(0o755)
    mixed = {"odd": 1001, "empty": 0, "long": 3 * CHUNK + 4099, "byte": 1, "mid": MIB + 7}
    models = types.SimpleNamespace(
        path=directory,
        mixed=Model(directory, "mixed", mixed),
        aligned=Model(directory, "aligned", {"w": 2 * CHUNK, "b": CHUNK}, remainder=0),
        sharded=Model(directory, "sharded", {"a": CHUNK + 5, "b": 3}, {"c": 0, "d": CHUNK - 5}),
        small=Model(directory, "small", {f"t{i}": 3 * KIB + i % 7 for i in range(2000)}),
        hollow=Model(directory, "hollow", {"empty": 0}),
        large=Model(directory, "large", {f"t{i}": 4 * CHUNK for i in range(4)}),
        eights=[Model(directory, f"eight{i}", {"w": 8 * MIB}) for i in range(8)],
    )
    with held_in_cache(*directory.iterdir()):
        yield models
    shutil.rmtree(directory)


@pytest.fixture
def service(control, monkeypatch):
    """The user's service, in a runtime directory that no other test has. None is running yet."""
    with tempfile.TemporaryDirectory(prefix="wfs-run-") as runtime:
        os.chmod(runtime, 0o755)
        monkeypatch.setenv("XDG_RUNTIME_DIR", runtime)
        monkeypatch.delenv("WEIGHTFS_SOCKET", raising=False)
        service = Service(Path(runtime))
        yield service
        service.close()


@pytest.fixture(scope="session")
def shared_mounts():
    mounts = {}
    yield mounts
    for mount in mounts.values():
        mount.close()


class Bench:
    """Starts what a test needs, and ends it afterwards."""

    def __init__(self, source, shared_mounts):
        self.source, self.shared_mounts = source, shared_mounts
        self.mounts, self.clients = [], []

    def start(self, *arguments):
        try:
            return Mount(*arguments)
        except CannotMount as error:
            if os.environ.get("WEIGHTFS_MUST_MOUNT") == "1" or "fuse" not in str(error).lower():
                raise
            pytest.skip(f"cannot mount here: {error}")

    def mount(self, options="", tuning="", source=None, env=None):
        self.mounts.append(self.start(source or self.source.path, options, tuning, env))
        return self.mounts[-1]

    def shared(self, options="", tuning=""):
        """A mount that other tests use too, since a real worker is slow to start."""
        if (options, tuning) not in self.shared_mounts:
            self.shared_mounts[options, tuning] = self.start(self.source.path, options, tuning)
        return self.shared_mounts[options, tuning]

    def client(self, *arguments, **keywords):
        client = Client(*arguments, **keywords)
        self.clients.append(client)
        return client

    def abort(self):
        """Only the end of its daemon frees a caller from a request that is never answered."""
        faulthandler.dump_traceback()
        for mount in [*self.mounts, *self.shared_mounts.values()]:
            mount.daemon.kill()
        for client in self.clients:
            client.kill()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)

    def close(self):
        """Returns what the daemons that it ends printed."""
        for client in self.clients:
            client.kill()
        for key, mount in list(self.shared_mounts.items()):
            if mount.daemon.poll() is None and not COMPLAINT.search(mount.log()):
                with ioctls.Node(mount.path) as root:
                    eventually(lambda: root.stats().leases == 0)
                    root.evict(flags=ioctls.EVICT_ALL)
            else:
                self.mounts.append(self.shared_mounts.pop(key))
        logs = "".join(mount.close() for mount in self.mounts)
        for client in self.clients:
            client.close()
        return logs


@pytest.fixture(autouse=True)
def bench(request, control, source, shared_mounts):
    bench = Bench(source, shared_mounts)
    marker = request.node.get_closest_marker("seconds")
    seconds = SLOWNESS * (marker.args[0] if marker else SECONDS_A_TEST)
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"still running after {seconds} s"))
    watchdog = threading.Timer(seconds, bench.abort)
    watchdog.start()
    try:
        yield bench
    finally:
        try:
            logs = bench.close()
        finally:
            watchdog.cancel()
    print(logs)
    assert not COMPLAINT.search(logs), logs
    if (violations := control / "violations").exists():
        text = violations.read_text()
        violations.unlink()
        pytest.fail(f"the driver was misused:\n{text}")


@pytest.fixture
def cached(source):
    """The source, with every page in the page cache even where they cannot be held there."""
    for path in source.path.iterdir():
        warm_cache(path)
    return source
