"""Resident copies on both back ends: loading once, limits, expiry and eviction."""

import errno
import json
import mmap
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from rig import cuda, ioctls, library, paths
from rig.checks import counting, device_of, refused
from rig.ioctls import ATTACH_KEEP, EVICT_ALL, EVICT_SPARE_KEPT, RawLease
from rig.library import Checkpoint
from rig.models import Model, assert_same
from rig.mount import eventually
from rig.paths import MIB


def attach(mount, model, device, flags=0):
    with Checkpoint(mount.checkpoint(model)) as checkpoint:
        return checkpoint.attach(device.name, flags)


def touch(mount, model, device):
    """Leaves MODEL resident, most recently used, and not held."""
    leases = mount.stats().leases
    attach(mount, model, device).close()
    eventually(lambda: mount.stats().leases == leases)


def usage(mount, device):
    return getattr(mount.stats(device.ioctl if device.name != "cpu" else ioctls.ANY), device.usage)


def names(*models):
    return sorted(model.name for model in models)


def ctl(*arguments):
    return subprocess.run([paths.CTL, *arguments], capture_output=True, text=True, check=False)


@pytest.mark.parametrize("name", ["mixed", "sharded", "small", "hollow"])
def test_a_resident_copy_is_the_layout_and_is_loaded_once(bench, source, device, name):
    mount, model = bench.shared(), getattr(source, name)
    with counting(mount) as growth:
        for _ in range(2):
            with attach(mount, model, device) as lease:
                assert lease.address % mmap.PAGESIZE == 0
                assert_same(lease.read(), model.layout(mount))
    assert growth.loads == 1


def test_concurrent_attaches_load_once(bench, source, device):
    mount = bench.shared()
    with counting(mount) as growth, ThreadPoolExecutor(12) as pool:
        leases = list(pool.map(lambda _: attach(mount, source.large, device), range(12)))
    assert (growth.loads, mount.stats().leases) == (1, 12)
    expected = source.large.layout(mount)
    for lease in leases:
        with lease:
            assert_same(lease.read(), expected)


def test_status_shows_what_is_resident_and_who_holds_it(bench, source, device):
    mount = bench.shared()
    with attach(mount, source.eights[0], device):
        (copy,) = json.loads(ctl("status", mount.path, "--json").stdout)["resident"]
        assert source.eights[0].name in ctl("status", mount.path).stdout
    assert copy["checkpoint"] == source.eights[0].name
    assert copy["device"].startswith("cpu" if device.name == "cpu" else "GPU-")
    assert (copy["size"], copy["state"], copy["kept"]) == (8 * MIB, "ready", False)
    assert copy["holders"] == [{"pid": os.getpid(), "uid": os.getuid()}]


def test_a_held_copy_is_not_evicted(bench, source, device):
    mount = bench.shared()
    with mount.open(source.eights[0]) as node:
        with attach(mount, source.eights[0], device):
            with refused(errno.EBUSY, os.getpid()):
                node.evict()
            assert node.evict(flags=EVICT_ALL) == 0
        assert node.evict(device.ioctl) == 8 * MIB
    assert (mount.resident(), usage(mount, device).active) == ([], 0)


def test_room_is_made_least_recently_used_first(bench, source, device):
    mount = bench.mount(f"{device.limit}=28M")
    a, b, c, d, e = source.eights[:5]
    for model in a, b, c, a:
        touch(mount, model, device)
    found = usage(mount, device)
    assert (found.limit, found.active, found.headroom) == (28 * MIB, 24 * MIB, 4 * MIB)
    touch(mount, d, device)
    assert mount.resident() == names(a, c, d)
    with attach(mount, c, device):
        for model in a, d, e:
            touch(mount, model, device)
        assert mount.resident() == names(c, d, e)
    assert mount.stats().evictions == 2


def test_what_cannot_fit_is_refused_before_anything_is_loaded_or_evicted(bench, source, device):
    mount = bench.mount(f"{device.limit}=18M")
    held, idle = source.eights[:2]
    touch(mount, idle, device)
    with (
        attach(mount, held, device),
        counting(mount) as growth,
        refused(errno.ENOMEM, "12", "MiB", held.name, os.getpid()),
    ):
        attach(mount, source.aligned, device)
    assert (growth.loads, growth.evictions, growth.staged_bytes) == (0, 0, 0)
    assert mount.resident() == names(held, idle)
    touch(mount, source.aligned, device)
    assert mount.resident() == names(source.aligned)


@pytest.mark.fake_driver
def test_the_gpus_free_memory_limits_too(bench, gpu, source):
    env = {"WFS_FAKE_MEMORY": str(2048 * MIB), "WFS_FAKE_MACHINE": os.urandom(8).hex()}
    mount = bench.mount(env=env)
    with mount.open(source.eights[0]) as first, mount.open(source.large) as second:
        RawLease(first.attach(device_of(gpu))).close()
        other = os.memfd_create(f"gpu-{env['WFS_FAKE_MACHINE']}-0.")
        os.ftruncate(other, mount.stats(device_of(gpu)).gpu.headroom - 50 * MIB)
        with refused(errno.ENOMEM):
            second.attach(device_of(gpu))
        assert mount.resident() == names(source.eights[0])
        os.ftruncate(other, os.fstat(other).st_size - 10 * MIB)
        second.attach(device_of(gpu))
        assert mount.resident() == names(source.large)
        os.close(other)


def test_host_limit_is_at_most_a_quarter_of_the_memory_by_default(bench):
    memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    assert 0 < bench.shared().stats().host.limit <= memory // 4


def test_only_a_copy_that_is_neither_held_nor_kept_expires(bench, source, device):
    mount = bench.mount("keep=0.3")
    held, kept, idle = source.eights[:3]
    with mount.open(kept) as node:
        node.attach(device.ioctl, ATTACH_KEEP)
    with attach(mount, held, device) as lease:
        touch(mount, idle, device)
        eventually(lambda: mount.resident() == names(held, kept) and not mount.workers())
        assert_same(lease.read(), held.layout(mount))
    eventually(lambda: mount.resident() == names(kept))
    with counting(mount) as growth, attach(mount, kept, device) as lease:
        assert_same(lease.read(), kept.layout(mount))
    assert growth.loads == 0


def test_with_keep_0_an_attach_still_gets_its_copy(bench, source, device):
    mount = bench.mount("keep=0")
    with attach(mount, source.mixed, device) as lease:
        assert_same(lease.read(), source.mixed.layout(mount))
    eventually(lambda: mount.resident() == [])


def test_load_holds_until_evict(bench, source, device):
    mount = bench.mount(f"{device.limit}=20M")
    a, b, c = source.eights[:3]
    for model in a, b:
        assert ctl("load", mount.checkpoint(model), "--device", device.name).returncode == 0
    with refused(errno.ENOMEM, a.name):
        attach(mount, c, device)
    with ioctls.Node(mount.path) as root:
        assert root.evict(flags=EVICT_ALL | EVICT_SPARE_KEPT) == 0
    assert ctl("evict", mount.checkpoint(a)).returncode == 0
    touch(mount, c, device)
    assert mount.resident() == names(b, c)
    assert ctl("evict", "--all", mount.path).returncode == 0
    assert mount.resident() == []


def test_evict_takes_only_the_named_device(bench, gpu, source):
    mount = bench.shared()
    with mount.open(source.mixed) as node:
        node.attach(ioctls.CPU, ATTACH_KEEP)
        node.attach(device_of(gpu), ATTACH_KEEP)
        assert node.evict(device_of(gpu)) > 0
    assert [copy["device"] for copy in mount.status()["resident"]] == ["cpu"]


def test_new_clients_get_the_new_version_and_holders_keep_the_old(bench, device, tmp_path):
    old = Model(tmp_path, "model", {"w": MIB})
    mount = bench.mount("refresh=0", source=tmp_path)
    with attach(mount, old, device) as before:
        new = Model(tmp_path, "model", {"w": MIB}, seed=1)
        with attach(mount, new, device) as after:
            assert_same(after.read(), new.tensors["w"])
        assert_same(before.read(), old.tensors["w"])


def test_a_source_changed_in_place_is_not_made_resident(bench, device, tmp_path):
    model = Model(tmp_path, "model", {"w": 5 * MIB})
    mount = bench.mount(source=tmp_path)
    with mount.open(model) as node:
        request = ioctls.Attach(node.header(), device.ioctl)
        os.truncate(model.path, MIB)
        with refused(errno.ESTALE):
            node.send(request)
    assert (mount.resident(), usage(mount, device).active) == ([], 0)


def test_a_bad_attach_is_refused(bench, source):
    mount = bench.shared()
    with mount.open(source.mixed) as node:
        for code, request in (
            (errno.EINVAL, ioctls.Attach(node.header(flags=2), ioctls.CPU)),
            (errno.EINVAL, ioctls.Attach(node.header(), ioctls.ANY)),
            (errno.EINVAL, ioctls.Attach(node.header(), ioctls.CPU, reserved=(0, 0, 0, 1))),
            (errno.EINVAL, ioctls.Evict(node.header(flags=4), ioctls.CPU)),
            (errno.ESTALE, ioctls.Attach(ioctls.Header(version=1), ioctls.CPU)),
        ):
            with refused(code):
                node.send(request)
    with mount.open(source.mixed, "odd") as node, refused(errno.EINVAL):
        node.attach(ioctls.CPU)
    assert mount.resident() == []


def test_a_host_copy_is_sealed(bench, source):
    mount = bench.shared()
    with mount.open(source.mixed) as node, RawLease(node.attach(ioctls.CPU)) as lease:
        for change in (
            lambda: os.pwrite(lease.fd, b"x", 0),
            lambda: os.ftruncate(lease.fd, 0),
            lambda: os.ftruncate(lease.fd, 2 * lease.size),
            lambda: mmap.mmap(lease.fd, lease.size),
        ):
            with pytest.raises(PermissionError):
                change()


def test_a_copy_on_write_attach_changes_nobody_elses_bytes(bench, source):
    mount = bench.shared()
    with (
        Checkpoint(mount.checkpoint(source.mixed)) as checkpoint,
        checkpoint.attach("cpu", library.COPY_ON_WRITE) as own,
        checkpoint.attach("cpu") as other,
    ):
        own.write(7)
        assert own.read()[:4096] == bytes([7]) * 4096
        assert_same(other.read(), source.mixed.layout(mount))


def test_a_token_is_good_once(bench, source, device):
    with bench.shared().open(source.mixed) as node:
        grant = node.attach(device.ioctl)
        with RawLease(grant), refused(errno.ENOKEY):
            RawLease(grant)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_a_token_is_tied_to_its_user(bench, source):
    with bench.shared().open(source.mixed) as node:
        grant = node.attach(ioctls.CPU)
        os.seteuid(65534)
        try:
            with refused(errno.EACCES, "another user"):
                RawLease(grant)
        finally:
            os.seteuid(0)
        RawLease(grant).close()


def test_a_wrong_token_is_refused(bench, source):
    with bench.shared().open(source.mixed) as node:
        grant = node.attach(ioctls.CPU)
        grant.token[15] ^= 1
        with refused(errno.ENOKEY):
            RawLease(grant)
        grant.token[15] ^= 1
        RawLease(grant).close()


def test_a_token_is_void_after_an_evict(bench, source, device):
    with bench.shared().open(source.mixed) as node:
        grant = node.attach(device.ioctl)
        assert node.evict() == grant.size
        with refused(errno.ENOKEY):
            RawLease(grant)


def test_a_token_expires(bench, source):
    with bench.shared().open(source.mixed) as node:
        grant = node.attach(ioctls.CPU)
        time.sleep(5.2)
        with refused(errno.ENOKEY):
            RawLease(grant)


def test_silent_and_garbled_connections_block_nobody(bench, source):
    mount = bench.shared()
    with mount.open(source.mixed) as node:
        grant = node.attach(ioctls.CPU)
        connections = [ioctls.connect(grant) for _ in range(20)]
        connections[0].send(b"x")
        connections[1].send(bytes(5000))
        with RawLease(grant):
            assert mount.stats().leases == 1
        for connection in connections:
            connection.close()


def test_each_gpu_has_a_copy_of_its_own(bench, gpu, source):
    if cuda.gpu_count() < 2:
        pytest.skip("this needs two GPUs")
    mount = bench.mount()
    with Checkpoint(mount.checkpoint(source.mixed)) as checkpoint:
        for each in gpu, cuda.Gpu(1):
            each.enter()
            with checkpoint.attach(each.name) as lease:
                assert_same(lease.read(), source.mixed.layout(mount))
    assert len({copy["device"] for copy in mount.status()["resident"]}) == 2
