"""Several threads at once in the upload, the pins, the side context and publishing.

ThreadSanitizer runs these. It makes each byte that is copied many times dearer, so the checkpoints
and the chunks are small.
"""

import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from rig import cuda
from rig.checks import counting, device_of
from rig.library import Checkpoint
from rig.models import Model, assert_same
from rig.mount import eventually
from rig.paths import MIB
from test_unpacking import pack, weights

pytestmark = pytest.mark.seconds(120)

THREADS = 3
SIZE = 6 * MIB
TUNING = "side,staged_ring=4M,mapped_chunk=2M"
# The limit holds two of the three chunks, so that pins make way for each other.
PATHS = ["copy=staged", "copy=staged,io=direct", "copy=mapped", "pin", "pin,host_limit=4M"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    return types.SimpleNamespace(path=directory, model=Model(directory, "m", {"w": SIZE}))


@pytest.fixture(autouse=True)
def small_chunks(control, monkeypatch):
    monkeypatch.setenv("WEIGHTFS_TUNING", TUNING)


def at_once(work, gpu=None):
    """What WORK gives in each thread."""
    together = threading.Barrier(THREADS)

    def start(number):
        if gpu:
            gpu.enter()
        together.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(start, range(THREADS)))


def copy(checkpoint, expected):
    with cuda.Memory(checkpoint.size) as memory:
        checkpoint.copy_whole(memory.address)
        assert_same(memory.read(), expected)


@pytest.mark.parametrize("options", PATHS)
def test_threads_share_an_engine(gpu, source, options):
    with Checkpoint(source.model.path, f"{options},threads=2") as checkpoint:
        at_once(lambda _: copy(checkpoint, source.model.tensors["w"]), gpu)


def test_threads_share_the_kernel_that_unpacks(gpu, tmp_path):
    data = weights("BF16", MIB)
    with Checkpoint(pack(tmp_path, {"w": ("BF16", data)}), "threads=2") as checkpoint:
        at_once(lambda _: copy(checkpoint, data), gpu)


def test_engines_come_and_go_while_the_side_context_ends(gpu, source):
    def load(number):
        for pause in (0, 0.5 + number / 20):
            time.sleep(pause)
            with Checkpoint(source.model.path, "copy=mapped") as checkpoint:
                copy(checkpoint, source.model.tensors["w"])

    at_once(load, gpu)


@pytest.mark.parametrize("options", ["copy=staged", "pin,host_limit=4M"])
def test_threads_share_a_daemons_worker(bench, gpu, source, options):
    mount = bench.mount(f"{options},threads=2")

    def ask(_):
        with mount.open(source.model) as node, cuda.Memory(SIZE) as memory:
            node.send(node.whole_request(device_of(gpu), memory))
            assert_same(memory.read(), source.model.tensors["w"])

    with counting(mount) as growth:
        at_once(ask, gpu)
    assert growth.staged_bytes + growth.mapped_bytes == THREADS * SIZE


def test_threads_publish_attach_and_evict(request, service, source, device):
    gpu = None if device.name == "cpu" else request.getfixturevalue("gpu")

    def share(number):
        """Whether it was this thread that built the published copy."""
        with Checkpoint(source.model.path) as checkpoint:
            with checkpoint.claim("key", device.name) as lease:
                builds = lease.note() is None
                if builds:
                    lease.grow(MIB, MIB)
                    lease.fill(0, MIB, 7)
                    lease.publish(b"made")
                assert lease.read(MIB) == b"\7" * MIB
            with checkpoint.attach(device.name) as lease:
                assert_same(lease.read(), source.model.tensors["w"])
        return builds

    for _ in range(2):
        assert sum(at_once(share, gpu)) == 1
        eventually(lambda: not any(held["holders"] for held in service.resident()))
        service.ctl("evict", "--all")
        assert service.resident() == []
