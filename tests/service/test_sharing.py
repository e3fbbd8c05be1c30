"""Resident copies across processes: one copy for all, and clients and daemons that die."""

import errno
import os
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from rig import cuda, ioctls
from rig.checks import counting, device_of
from rig.mount import eventually, has_ended
from rig.paths import MIB


def test_eight_processes_hold_one_copy_and_a_write_faults_only_the_writer(bench, source, device):
    mount, model = bench.shared(), source.large
    clients = [bench.client(device.name) for _ in range(8)]
    expected, size = model.checksum(mount), len(model.layout(mount))
    # The worker's own memory is not what is measured.
    with mount.open(source.mixed) as node:
        node.attach(device.ioctl, ioctls.ATTACH_KEEP)
        node.evict()
    for client in clients:
        client.receive()
    free_memory = cuda.Gpu().free_memory if device.name != "cpu" else None
    before = free_memory and free_memory()

    with counting(mount) as growth:
        for client in clients:
            client.send("attach", mount.checkpoint(model), device.name)
        for client in clients:
            client.receive()
    (copy,) = mount.status()["resident"]
    assert growth.loads == 1
    assert {holder["pid"] for holder in copy["holders"]} == {c.process.pid for c in clients}
    if free_memory:
        assert size // 2 < before - free_memory() < 2 * size
    else:
        maps = [Path(f"/proc/{c.process.pid}/maps").read_text().splitlines() for c in clients]
        assert len({line.split()[4] for lines in maps for line in lines if "memfd:" in line}) == 1

    writer, *others = clients
    with pytest.raises(ChildProcessError if device.name == "cpu" else cuda.CudaError):
        writer.call("write")
    for client in others:
        client.send("checksum")
    assert [client.receive() for client in others] == [expected] * 7


@pytest.mark.parametrize("ending", ["unmount", "SIGTERM", "SIGKILL"])
def test_holders_go_on_after_the_daemon_has_gone(bench, source, device, ending):
    client, mount = bench.client(device.name), bench.mount()
    expected = source.mixed.checksum(mount)
    client.call("attach", mount.checkpoint(source.mixed), device.name)
    workers = mount.workers()
    if ending == "unmount":
        mount.unmount()
    else:
        mount.daemon.send_signal(getattr(signal, ending))
    assert mount.daemon.wait() == (-signal.SIGKILL if ending == "SIGKILL" else 0)
    eventually(lambda: all(map(has_ended, workers)))
    assert client.call("checksum") == expected


UNSHARE = ["unshare", "--mount", "--pid", "--net", "--kill-child", "--mount-proc"]
# Binds the mount and the socket's directory in at new paths, and hides the old ones and the source.
ISOLATE = """set -e
mount --bind "$1/mnt" "$3/models"
mount --bind "$1/run" "$3/sockets"
mount -t tmpfs none "$1"
mount -t tmpfs none "$2"
shift 3
exec "$@"
"""


def test_a_client_in_namespaces_of_its_own_attaches_and_copies(bench, source, device, tmp_path):
    if subprocess.run([*UNSHARE, "true"], capture_output=True, check=False).returncode:
        pytest.skip("namespaces cannot be made here")
    mount = bench.shared()
    for name in "models", "sockets":
        (tmp_path / name).mkdir()
    wrapper = [*UNSHARE, "sh", "-c", ISOLATE, "sh", mount.home, source.path, tmp_path]
    client = bench.client(device.name, wrapper, {"WEIGHTFS_SOCKET": str(tmp_path / "sockets")})
    assert client.call("pid") == 1
    assert not client.call("exists", source.mixed.path)
    assert not client.call("exists", mount.sockets)

    path = tmp_path / "models/tensors" / source.mixed.name
    client.call("attach", path, device.name)
    assert client.call("checksum") == source.mixed.checksum(mount)
    assert mount.stats().leases == 1
    if device.name != "cpu":
        assert client.call("copy", path) == source.mixed.checksum(mount)


def evicts(node):
    try:
        node.evict()
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return False
    return True


def attach_kill_and_evict(bench, mount, model, device, rounds):
    """Every other client is killed somewhere inside its attach, and the rest while they hold."""
    pick = random.Random(model.name)
    with mount.open(model) as node:
        for number in range(rounds):
            client = bench.client(device.name)
            client.receive()
            client.send("attach", mount.checkpoint(model), device.name)
            if number % 2:
                time.sleep(pick.uniform(0, 0.01))
            else:
                client.receive()
            client.close()
            eventually(lambda: evicts(node))


@pytest.mark.seconds(150)
def test_killed_clients_leave_no_lease_and_no_memory_behind(bench, source, device):
    on_hardware = device.name != "cpu" and cuda.has_real_gpu()
    rounds = int(os.environ.get("WEIGHTFS_KILL_ROUNDS", "200" if on_hardware else "24"))
    mount, lanes = bench.mount(), len(source.eights)
    descriptors = Path(f"/proc/{mount.daemon.pid}/fd")
    free_memory = cuda.Gpu().free_memory if device.name != "cpu" else lambda: 0

    def load(model):
        with mount.open(model) as node:
            node.attach(device.ioctl, ioctls.ATTACH_KEEP)
            node.evict()

    def lane(model):
        attach_kill_and_evict(bench, mount, model, device, rounds // lanes)

    with ThreadPoolExecutor(lanes) as pool:
        list(pool.map(load, source.eights))
        free_before, open_before = free_memory(), len(list(descriptors.iterdir()))
        list(pool.map(lane, source.eights))

    stats = mount.stats()
    assert stats.loads >= lanes + rounds // 2
    assert (stats.leases, stats.resident, stats.host.active) == (0, 0, 0)
    eventually(lambda: len(list(descriptors.iterdir())) <= open_before)
    # Less than one copy may go to the driver's own tables.
    eventually(lambda: free_before - free_memory() < 8 * MIB)
    print(f"free GPU memory: {free_before} before, {free_memory()} after {rounds} rounds")


@pytest.mark.fake_driver
def test_a_client_killed_during_a_load_leaves_nothing_behind(bench, gpu, source):
    mount, client = bench.mount(), bench.client(gpu.name)
    mount.stats(device_of(gpu))
    with mount.open(source.large) as node:
        with mount.fault("transfer", delay=-1) as stall:
            client.receive()
            before = gpu.free_memory()
            client.send("attach", mount.checkpoint(source.large), gpu.name)
            eventually(stall.hits)
            client.close()
            assert mount.status()["resident"][0]["state"] == "loading"
        eventually(lambda: evicts(node))
    eventually(lambda: mount.resident() == [] and gpu.free_memory() >= before)
    assert mount.stats().leases == 0
