"""Drivers that are old, share the host's memory, or hang."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from rig import cuda, ioctls
from rig.checks import copy_whole, device_of
from rig.mount import eventually, has_ended

pytestmark = pytest.mark.fake_driver
UNSUPPORTED_PTX = 222


@pytest.mark.parametrize("point", ["cuModuleLoadData", "cuModuleGetFunction"])
def test_a_kernel_that_does_not_load_is_done_without(bench, gpu, cached, point):
    mount = bench.mount(env={"WFS_FAKE_PAGEABLE": "1"})
    with mount.fault(point, error=UNSUPPORTED_PTX) as fault:
        growth = copy_whole(mount, cached.large, gpu)
        assert fault.hits()
    assert growth.staged_bytes and not growth.kernel_bytes


def test_the_page_cache_takes_no_room_from_an_integrated_gpu(bench, gpu, source):
    mount = bench.mount(env={"WFS_FAKE_INTEGRATED": "1"})
    with mount.open(source.large) as node:
        assert node.attach(device_of(gpu), ioctls.ATTACH_KEEP).size > cuda.GRANULE


def test_a_hung_driver_blocks_neither_status_nor_the_end(bench, gpu, source):
    mount = bench.mount()
    copy_whole(mount, source.mixed, gpu)
    (worker,) = mount.workers()
    with mount.fault("cuMemGetInfo_v2", delay=-1) as hang:
        for _ in range(3):
            assert mount.status()["devices"][1]["headroom"] is None
        assert hang.hits() == 1
        mount.daemon.terminate()
        assert mount.daemon.wait() == 0
        eventually(lambda: has_ended(worker))


@pytest.mark.parametrize("point", ["cuInit", "transfer"])
def test_a_hung_driver_keeps_no_client_and_no_daemon(bench, gpu, source, point):
    mount = bench.mount("copy=staged")
    clients = [bench.client(gpu.name) for _ in range(2)]
    with mount.fault(point, delay=-1) as hang:
        for client in clients:
            client.send("copy_by_daemon", mount.checkpoint(source.large))
        eventually(hang.hits)
        clients[0].kill()
        assert clients[0].process.wait() == -signal.SIGKILL
        assert mount.status()["resident"] == []
        mount.daemon.terminate()
        assert mount.daemon.wait() == 0
    assert not mount.is_mounted()


def test_the_workers_of_several_gpus_start_together(bench, gpu):
    mount = bench.mount()
    devices = [device_of(gpu), device_of(cuda.Gpu(1))]
    with ThreadPoolExecutor() as pool:
        with mount.fault("cuInit", delay=-1) as hang:
            answers = [pool.submit(mount.stats, device) for device in devices]
            eventually(lambda: hang.hits() == len(devices))
        assert all(answer.result().gpu.headroom < 2**63 for answer in answers)


def test_stalled_copies_leave_a_ring_for_the_next(bench, gpu, source):
    mount = bench.mount()
    with mount.open(source.mixed) as node, cuda.Memory(node.info().size) as memory:
        requests = [node.whole_request(device_of(gpu), memory) for _ in range(40)]
        with ThreadPoolExecutor(len(requests)) as pool:
            with mount.fault("transfer", delay=-1) as hang:
                answers = [pool.submit(node.send, request) for request in requests]
                eventually(lambda: hang.hits() == len(requests))
            assert all(answer.result().done for answer in answers)
