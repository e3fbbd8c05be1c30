"""Interrupts, CUDA errors, and workers and daemons that end in the middle of a copy."""

import contextlib
import errno
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from rig import cuda, ioctls
from rig.checks import copy_whole, counting, device_of, refused
from rig.library import Checkpoint
from rig.models import Model, assert_same
from rig.mount import eventually, has_ended
from rig.paths import MIB, SMALL_STEPS

PATHS = ["copy=staged", "copy=mapped", "copy=auto"]


@contextlib.contextmanager
def whole_copy(mount, model, gpu):
    with mount.open(model) as node, cuda.Memory(node.info().size) as memory:
        yield node, node.whole_request(device_of(gpu), memory), memory


@contextlib.contextmanager
def signals():
    """Sends this thread a handled signal every millisecond."""
    previous = signal.signal(signal.SIGUSR1, lambda *_: None)
    target, stop = threading.get_ident(), threading.Event()

    def pester():
        while not stop.wait(0.001):
            signal.pthread_kill(target, signal.SIGUSR1)

    thread = threading.Thread(target=pester)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        signal.signal(signal.SIGUSR1, previous)


def slowed(mount):
    """On the fake driver, makes a copy of the large model last many watch periods."""
    return mount.fault("transfer", delay=15)


def send_until_done(node, request):
    """Returns the progress that each EINTR reported."""
    reports = []
    while True:
        try:
            node.send(request)
        except InterruptedError:
            reports.append(request.done)
        else:
            return reports


def alter(path, change):
    with open(path, "r+b") as file:
        if change == "truncated":
            file.truncate(MIB)
        else:
            file.seek(-MIB, os.SEEK_END)
            file.write(bytes(MIB))


def assert_well(mount, source, gpu):
    assert (mount.checkpoint(source.mixed) / "mid").read_bytes() == source.mixed.tensors["mid"]
    copy_whole(mount, source.mixed, gpu)


@pytest.mark.parametrize("options", PATHS)
@pytest.mark.parametrize("cause", ["signal", "slice"])
def test_an_interrupted_copy_reports_progress_and_resumes(bench, gpu, cached, options, cause):
    mount = bench.shared(options, SMALL_STEPS)
    with whole_copy(mount, cached.large, gpu) as (node, request, memory):
        request.slice_ms = cause == "slice"
        with slowed(mount), signals() if cause == "signal" else contextlib.nullcontext():
            reports = send_until_done(node, request)
        assert_same(memory.read(), cached.large.layout(mount))
    assert reports == sorted(reports)
    # A real GPU may finish before the daemon first looks for an interrupt.
    assert cuda.has_real_gpu() or any(0 < done < memory.size for done in reports)


@pytest.mark.fake_driver
@pytest.mark.parametrize("options", PATHS)
def test_after_eintr_what_is_done_has_arrived_and_nothing_is_in_flight(bench, gpu, cached, options):
    mount = bench.shared(options, SMALL_STEPS)
    with whole_copy(mount, cached.large, gpu) as (node, request, memory):
        request.slice_ms = 1
        with slowed(mount), refused(errno.EINTR):
            node.send(request)
        snapshot = memory.read()
        assert_same(snapshot[: request.done], cached.large.layout(mount)[: request.done])
        copy_whole(mount, cached.mixed, gpu)
        assert_same(memory.read(), snapshot)


def test_the_library_resumes_copies_and_attaches_after_signals(bench, gpu, source):
    mount = bench.shared("copy=staged", SMALL_STEPS)
    expected = source.large.layout(mount)
    with (
        Checkpoint(mount.checkpoint(source.large)) as checkpoint,
        cuda.Memory(checkpoint.size) as memory,
        slowed(mount),
        signals(),
    ):
        checkpoint.copy_whole(memory.address)
        assert_same(memory.read(), expected)
        with checkpoint.attach(gpu.name) as lease:
            assert_same(lease.read(), expected)


@pytest.mark.fake_driver
def test_a_load_goes_on_after_eintr(bench, gpu, source):
    mount = bench.shared()
    with mount.open(source.large) as node, counting(mount) as growth:
        request = ioctls.Attach(node.header(), device_of(gpu), slice_ms=1)
        with mount.fault("transfer", delay=-1), refused(errno.EINTR):
            node.send(request)
        eventually(lambda: [copy["state"] for copy in mount.status()["resident"]] == ["ready"])
        assert node.send(request).done == request.total == node.info().size
    assert growth.loads == 1


@pytest.mark.fake_driver
def test_stalled_copies_do_not_block_reads(bench, gpu, source):
    mount = bench.mount()
    with whole_copy(mount, source.mixed, gpu) as (node, request, _), ThreadPoolExecutor(24) as pool:
        with mount.fault("transfer", delay=-1) as stall:
            copies = [
                pool.submit(node.send, type(request).from_buffer_copy(request)) for _ in range(24)
            ]
            eventually(stall.hits)
            assert (mount.checkpoint(source.mixed) / "odd").read_bytes() == source.mixed.tensors[
                "odd"
            ]
            assert mount.stats().workers == 1
            assert not any(copy.done() for copy in copies)
        assert all(copy.result().done for copy in copies)


@pytest.mark.fake_driver
@pytest.mark.parametrize(
    "options, tuning, point, skip",
    [
        ("", "", "cuDevicePrimaryCtxRetain", 0),
        ("", "", "cuStreamCreate", 0),
        ("", "", "cuEventCreate", 1),
        ("", "", "cuMemGetAddressRange_v2", 0),
        ("", "", "cuMemcpyHtoDAsync_v2", 3),
        ("", "", "cuEventRecord", 3),
        ("copy=staged", "", "cuMemcpyHtoDAsync_v2", 3),
        ("copy=staged", "", "cuEventRecord", 3),
        ("copy=mapped", "", "cuMemcpyHtoDAsync_v2", 3),
        ("pin", "kernel", "cuLaunchKernel", 3),
    ],
)
def test_a_cuda_error_fails_one_copy_only(bench, gpu, cached, options, tuning, point, skip):
    mount = bench.mount(options, tuning)
    with (
        whole_copy(mount, cached.large, gpu) as (node, request, _),
        mount.fault(point, error=cuda.UNKNOWN, skip=skip),
        pytest.raises(OSError) as caught,
    ):
        node.send(request)
    assert "an error of the fake driver" in caught.value.strerror
    assert mount.stats().errors == 1
    assert_well(mount, cached, gpu)


@pytest.mark.fake_driver
@pytest.mark.parametrize(
    "point",
    [
        "cuMemCreate",
        "cuMemAddressReserve",
        "cuMemMap",
        "cuMemSetAccess",
        "cuMemExportToShareableHandle",
    ],
)
def test_a_load_that_runs_out_of_memory_leaves_nothing_behind(bench, gpu, source, point):
    mount = bench.shared()
    mount.stats(device_of(gpu))
    before = gpu.free_memory()
    with mount.open(source.mixed) as node:
        with mount.fault(point, error=cuda.OUT_OF_MEMORY), refused(errno.ENOMEM):
            node.attach(device_of(gpu))
        assert (mount.resident(), mount.stats(device_of(gpu)).gpu.active) == ([], 0)
        eventually(lambda: gpu.free_memory() >= before)
        ioctls.RawLease(node.attach(device_of(gpu))).close()


def assert_resident_copy_survives(mount, model, gpu):
    with (
        counting(mount) as growth,
        Checkpoint(mount.checkpoint(model)) as checkpoint,
        checkpoint.attach(gpu.name) as lease,
    ):
        assert_same(lease.read(), model.layout(mount))
    assert growth.loads == 0


@pytest.mark.fake_driver
@pytest.mark.parametrize("options", [*PATHS, "pin"])
def test_after_a_sticky_error_the_next_request_has_a_new_worker(bench, gpu, cached, options):
    mount = bench.mount(options)
    with mount.open(cached.aligned) as node:
        node.attach(device_of(gpu), ioctls.ATTACH_KEEP)
    (worker,) = mount.workers()
    with (
        whole_copy(mount, cached.large, gpu) as (node, request, _),
        mount.fault("transfer", error=cuda.ILLEGAL_ADDRESS, skip=5, times=1),
        refused(errno.EIO, "illegal memory access"),
    ):
        node.send(request)
    assert_well(mount, cached, gpu)
    assert mount.workers() != [worker]
    eventually(lambda: has_ended(worker))
    assert_resident_copy_survives(mount, cached.aligned, gpu)


def test_a_killed_worker_costs_no_resident_copy_and_no_request(bench, gpu, cached):
    mount = bench.mount("pin")
    with mount.open(cached.aligned) as node:
        node.attach(device_of(gpu), ioctls.ATTACH_KEEP)
    assert mount.stats().host.mapped
    (worker,) = mount.workers()
    os.kill(worker, signal.SIGKILL)
    eventually(lambda: has_ended(worker))
    assert_resident_copy_survives(mount, cached.aligned, gpu)
    eventually(lambda: mount.stats().host.mapped == 0)
    assert_well(mount, cached, gpu)


@pytest.mark.fake_driver
@pytest.mark.parametrize("during", ["copy", "load"])
def test_a_worker_killed_at_work_fails_that_request_only(bench, gpu, source, during):
    mount = bench.mount()
    with whole_copy(mount, source.large, gpu) as (node, request, _), ThreadPoolExecutor() as pool:
        if during == "load":
            request = ioctls.Attach(node.header(), device_of(gpu))
        with mount.fault("transfer", delay=-1) as stall:
            answer = pool.submit(node.send, request)
            eventually(stall.hits)
            os.kill(mount.workers()[0], signal.SIGKILL)
            with refused(errno.EIO, "worker"):
                answer.result()
    assert mount.resident() == []
    assert_well(mount, source, gpu)


@pytest.mark.fake_driver
@pytest.mark.parametrize("options", [*PATHS, "pin"])
@pytest.mark.parametrize("change", ["truncated", "rewritten"])
def test_a_source_that_changes_during_a_copy_fails_it(bench, gpu, tmp_path, options, change):
    model = Model(tmp_path, "model", {"w": 32 * MIB})
    mount = bench.mount(options, "staged_ring=8M", source=tmp_path)
    with whole_copy(mount, model, gpu) as (node, request, _), ThreadPoolExecutor() as pool:
        with mount.fault("transfer", delay=-1) as stall:
            answer = pool.submit(node.send, request)
            eventually(stall.hits)
            alter(model.path, change)
        with refused(errno.EIO, "changed"):
            answer.result()
    assert mount.stats().workers == 1


@pytest.mark.parametrize("options", ["", "copy=mapped"])
@pytest.mark.parametrize("change", ["truncated", "rewritten"])
def test_a_change_that_races_a_copy_gives_an_error_or_the_old_bytes(gpu, tmp_path, options, change):
    for delay in 0, 0.001, 0.003, 0.01, 0.03:
        model = Model(tmp_path, "model", {"w": 64 * MIB})
        os.utime(model.path, (1, 1))
        with Checkpoint(model.path, options) as checkpoint, cuda.Memory(64 * MIB) as memory:
            writer = threading.Timer(delay, alter, [model.path, change])
            writer.start()
            try:
                checkpoint.copy_whole(memory.address)
            except OSError as error:
                assert error.errno in (errno.EIO, errno.ESTALE) and "changed" in error.strerror
            else:
                assert_same(memory.read(), model.tensors["w"])
            writer.join()


@pytest.mark.parametrize("ending", ["SIGTERM", "unmount"])
def test_the_daemon_ends_cleanly_during_copies(bench, gpu, source, ending):
    mount = bench.mount()
    expected = source.large.layout(mount)
    stop = threading.Event()

    def copy_again_and_again(node, request):
        while not stop.is_set():
            request.done = 0
            node.send(request)

    with whole_copy(mount, source.large, gpu) as (node, request, memory):
        node.send(request)
        workers = mount.workers()
        with ThreadPoolExecutor() as pool, slowed(mount) as slow:
            copies = pool.submit(copy_again_and_again, node, request)
            eventually(lambda: slow.hits() or mount.stats().gpu_copies > 2)
            if ending == "SIGTERM":
                mount.daemon.terminate()
                assert isinstance(copies.exception(), OSError)
            else:
                mount.unmount(lazily=True)
                stop.set()
                copies.result()
        assert_same(memory.read(), expected)
    assert mount.daemon.wait() == 0
    assert not mount.is_mounted()
    eventually(lambda: all(map(has_ended, workers)))


@pytest.mark.fake_driver
def test_a_client_killed_during_a_copy_frees_its_memory(bench, gpu, source):
    mount = bench.shared("copy=staged")
    mount.stats(device_of(gpu))
    before = gpu.free_memory()
    client = bench.client(gpu.name)
    with slowed(mount) as slow:
        client.send("copy_by_daemon", mount.checkpoint(source.large))
        eventually(slow.hits)
        client.close()
    eventually(lambda: gpu.free_memory() >= before)
    assert_well(mount, source, gpu)
