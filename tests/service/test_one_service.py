"""A mount without options for a service leaves its copies to the user's."""

import errno
import os
import signal
import socket
import struct
import subprocess

import pytest
from rig import ioctls, paths
from rig.checks import refused
from rig.ioctls import ATTACH_KEEP, EVICT_ALL, RawLease
from rig.library import Checkpoint
from rig.models import Model, assert_same
from rig.mount import PLAIN, eventually, has_ended
from rig.paths import MIB
from rig.service import CLAIM, STATUS, request

WITH_TICKET, AS_MOUNT, ATTACH_TICKET = 0x200, 0x400, 0x80000000


@pytest.fixture
def plain(bench, service):
    return bench.mount(PLAIN)


def attach(path, device="cpu"):
    with Checkpoint(path) as checkpoint:
        return checkpoint.attach(device)


def claim(path, device="cpu"):
    with Checkpoint(path) as checkpoint:
        return checkpoint.claim("key", device)


def publish(path, device="cpu"):
    with claim(path, device) as lease:
        assert lease.note() is None
        lease.grow(4096, 4096)
        lease.fill(0, 4096, 7)
        lease.publish(b"made")


def test_a_file_is_resident_once_however_it_is_reached(service, plain, source, device):
    for model, order in zip(source.eights, (1, -1), strict=False):
        first, second = [plain.checkpoint(model), model.path][::order]
        with attach(first, device.name) as one, attach(second, device.name) as other:
            (copy,) = service.resident()
            assert copy["names"] == [str(first), str(second)]
            assert [holder["pid"] for holder in copy["holders"]] == [os.getpid()] * 2
            assert plain.resident() == [model.name]
            for lease in one, other:
                assert_same(lease.read(), model.tensors["w"])
        assert service.ctl("evict", first, "--json")["freed"] == 8 * MIB
    assert service.status()["counters"]["loads"] == 2
    stats = plain.stats()
    assert (stats.loads, stats.evictions, stats.resident) == (1, 2, 0)
    assert stats.staged_bytes + stats.mapped_bytes == (0 if device.name == "cpu" else 8 * MIB)


def test_what_is_published_one_way_is_found_the_other(service, plain, source, device):
    for model, order in zip(source.eights, (1, -1), strict=False):
        first, second = [plain.checkpoint(model), model.path][::order]
        publish(first, device.name)
        with claim(second, device.name) as lease:
            assert (lease.note(), set(lease.read(4096))) == (b"made", {7})
    assert len(service.resident()) == len(plain.resident()) == 2


def test_a_claim_just_after_a_chmod_stays_with_the_mounts_service(bench, service, tmp_path):
    model = Model(tmp_path, "model", {"w": 4096})
    mount = bench.mount("refresh=1000", source=tmp_path)
    publish(mount.checkpoint(model))
    model.path.chmod(0o600)
    with claim(mount.checkpoint(model)) as lease:
        assert lease.note() == b"made"
    assert service.resident() == []


def test_the_ioctls_token_is_traded_at_the_users_service(service, plain, source):
    with plain.open(source.eights[0]) as node:
        grant = node.attach(ioctls.CPU)
        assert grant.socket == bytes(service.socket)
        with RawLease(grant) as lease:
            assert_same(os.pread(lease.fd, lease.size, 0), source.eights[0].tensors["w"])
            assert plain.stats().leases == 1
            with refused(errno.EBUSY, os.getpid()):
                node.evict()
        with refused(errno.ENOKEY):
            RawLease(grant)


def test_a_ticket_is_no_token_and_a_mounts_counters_are_checked(service, plain, source):
    def outcome(packet, *fds):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.connect(str(service.socket))
            connection.send(packet)
            assert connection.recv(256)[:4] == bytes(4)
            if fds:
                socket.send_fds(connection, [b"\0"], fds)
            return struct.unpack_from("<32xi", connection.recv(2048))[0]

    with plain.open(source.mixed) as node:
        ticket, token = node.attach(ioctls.CPU, ATTACH_TICKET), node.attach(ioctls.CPU)
    with refused(errno.ENOKEY):
        RawLease(ticket)
    for grant, expected in (token, errno.ENOKEY), (ticket, 0), (ticket, errno.ENOKEY):
        name = b"/raw".ljust(4320, b"\0") + bytes(grant.token)
        assert outcome(request(CLAIM, flags=WITH_TICKET, name=name, key=b"key")) == expected

    packet = bytearray(request(STATUS, flags=AS_MOUNT))
    struct.pack_into("<Q", packet, 48, 2)  # a mount's volume
    with os.fdopen(os.memfd_create("unsealed"), "wb") as counters:
        counters.truncate(48)
        assert outcome(packet, counters.fileno()) == errno.EINVAL


def test_status_and_evict_all_concern_the_mounts_copies_alone(service, plain, source):
    mounted, both, direct = source.eights[:3]
    assert plain.status()["service"] == {"socket": str(service.socket), "pid": None, "error": None}
    pid = service.serve("host_limit=100M").pid
    for path in plain.checkpoint(mounted), plain.checkpoint(both), both.path, direct.path:
        service.ctl("load", path, "--device", "cpu")
    status = plain.status()
    assert (status["pid"], status["service"]["pid"]) == (plain.daemon.pid, pid)
    assert sorted(copy["names"] for copy in status["resident"]) == [[mounted.name], [both.name]]
    assert (status["devices"][0]["limit"], plain.stats().host.active) == (100 * MIB, 24 * MIB)
    with ioctls.Node(plain.path) as root:
        assert root.evict(flags=EVICT_ALL) == 8 * MIB
    assert plain.resident() == []
    assert {copy["checkpoint"] for copy in service.resident()} == {str(both.path), str(direct.path)}


def test_a_deleted_checkpoint_is_evicted_by_its_path_in_the_mount(bench, service, tmp_path):
    model = Model(tmp_path, "model", {"w": MIB})
    path = bench.mount(PLAIN, source=tmp_path).checkpoint(model)
    service.ctl("load", path, "--device", "cpu")
    model.path.unlink()
    assert service.ctl("evict", path, "--json")["freed"] == MIB


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_mounts_copies_end_with_it_unless_others_want_them(service, plain, source, ending):
    kept, held, both = source.eights[:3]
    for path in plain.checkpoint(kept), plain.checkpoint(both), both.path:
        service.ctl("load", path, "--device", "cpu")
    with attach(plain.checkpoint(held)) as lease:
        plain.daemon.send_signal(ending)
        plain.daemon.wait()
        assert len(service.resident()) == 2
        assert_same(lease.read(), held.tensors["w"])
    eventually(lambda: [copy["names"] for copy in service.resident()] == [[str(both.path)]])


def test_a_mount_outlives_the_service_and_keeps_its_counters(service, plain, source):
    for loads in 1, 2:
        with attach(plain.checkpoint(source.mixed)):
            assert plain.stats().loads == loads
        os.kill(pid := service.status()["pid"], signal.SIGKILL)
        eventually(lambda pid=pid: has_ended(pid))
        assert plain.resident() == []


@pytest.mark.parametrize(
    ("options", "env"),
    [("", {}), (PLAIN, {"CUDA_VISIBLE_DEVICES": "0"}), (PLAIN, {"WEIGHTFS_SOCKET": "/proc/no"})],
    ids=["a socket", "some GPUs", "no service can start"],
)
def test_a_mount_keeps_its_copies_itself_if_it_must(bench, service, source, options, env):
    mount = bench.mount(options, env=env)
    with mount.open(source.eights[0]) as node:
        node.attach(ioctls.CPU, ATTACH_KEEP)
    publish(mount.checkpoint(source.mixed))
    assert mount.resident() == [source.eights[0].name, source.mixed.name]
    assert (mount.status()["service"], service.status()["pid"]) == (None, None)
    assert ("keeps its resident copies itself" in mount.log()) == ("WEIGHTFS_SOCKET" in env)


def test_a_service_on_demand_is_not_slowed_as_its_starter_was(service, source):
    usual = os.sched_getaffinity(1)

    def slow_down():
        os.sched_setaffinity(0, {min(usual)})
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        os.nice(7)

    def hurries():
        os.nice(7)
        os.nice(-7)

    command = [paths.CTL, "load", source.mixed.path, "--device", "cpu"]
    subprocess.run(command, preexec_fn=slow_down, check=True)
    pid = service.status()["pid"]
    assert (os.sched_getaffinity(pid), os.sched_getscheduler(pid)) == (usual, os.SCHED_OTHER)
    try:
        subprocess.run(["true"], preexec_fn=hurries, check=True)
    except subprocess.SubprocessError:
        pytest.skip("no process may lower its niceness here")
    assert os.getpriority(os.PRIO_PROCESS, pid) == 0
