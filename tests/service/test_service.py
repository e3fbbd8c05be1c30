"""The user's own service: how it starts and ends, and what it refuses."""

import ctypes
import errno
import os
import resource
import signal
import subprocess
import zlib

import pytest
from observe import open_files
from rig import paths
from rig.checks import refused
from rig.library import Checkpoint
from rig.models import Model
from rig.mount import eventually, has_ended
from rig.service import (
    CAST,
    CLAIM,
    EVICT,
    F32,
    PLAIN,
    SCALE,
    STATUS,
    ask,
    decoder,
    operand,
    request,
)


def checksum(path):
    with Checkpoint(path) as checkpoint:
        whole = ctypes.create_string_buffer(checkpoint.size)
        checkpoint.copy_whole(ctypes.addressof(whole), to="host")
    return zlib.crc32(whole)


def test_eight_who_race_start_one_service_and_hold_one_copy(bench, service, source, device):
    clients = [bench.client(device.name) for _ in range(8)]
    for client in clients:
        client.receive()
    for client in clients:
        client.send("attach", source.sharded.path, device.name)
    assert [client.call("checksum") for client in clients] == [checksum(source.sharded.path)] * 8
    status = service.status()
    assert service.processes() == [status["pid"]]
    assert (status["counters"]["loads"], len(status["resident"])) == (1, 1)
    assert service.holders() == sorted(client.process.pid for client in clients)
    assert service.status(source.path)["pid"] == status["pid"]
    assert str(clients[0].process.pid) in service.ctl("evict", source.sharded.path, status=1)
    for client in clients:
        client.close()
    assert service.ctl("evict", "--all", "--json")["freed"] == status["resident"][0]["size"]


def test_killing_the_service_harms_no_holder(bench, service, source, device):
    first, second = bench.client(device.name), bench.client(device.name)
    first.call("attach", source.mixed.path, device.name)
    status = service.status()
    os.kill(status["pid"], signal.SIGKILL)
    for pid in filter(None, [status["pid"], *(d["worker"] for d in status["devices"])]):
        eventually(lambda pid=pid: has_ended(pid))
    assert service.status()["pid"] is None
    second.call("attach", source.mixed.path, device.name)
    assert service.status()["pid"] not in (None, status["pid"])
    assert first.call("checksum") == second.call("checksum") == checksum(source.mixed.path)


def test_it_sees_gpus_that_its_starter_does_not(bench, service, source, gpu):
    service.ctl("load", source.hollow.path, "--device", "cpu", env={"CUDA_VISIBLE_DEVICES": ""})
    client = bench.client(gpu.name)
    client.call("attach", source.mixed.path, gpu.name)
    assert client.call("checksum") == checksum(source.mixed.path)


def test_it_ends_when_it_has_held_nothing_for_a_while(service, source):
    service.ctl("load", source.mixed.path, "--device", "cpu", env={"WEIGHTFS_TUNING": "linger=0.1"})
    pid = service.status()["pid"]
    with pytest.raises(AssertionError):
        eventually(lambda: has_ended(pid), 1)
    service.ctl("evict", source.mixed.path)
    eventually(lambda: service.status()["pid"] is None)  # being watched does not keep it
    eventually(lambda: has_ended(pid))
    assert not service.socket.exists()


def test_it_ends_when_its_socket_is_removed(service, source):
    service.ctl("load", source.mixed.path, "--device", "cpu")
    pid = service.status()["pid"]
    service.socket.unlink()
    eventually(lambda: has_ended(pid))


def test_it_keeps_nothing_of_its_starter(service, source, tmp_path):
    with (tmp_path / "inherited").open("w") as file:
        command = [paths.CTL, "load", source.mixed.path, "--device", "cpu"]
        subprocess.run(command, pass_fds=[file.fileno()], stdout=file, cwd=tmp_path, check=True)
    pid = service.status()["pid"]
    links = [os.readlink(f"/proc/{pid}/cwd"), *open_files(pid)]
    assert not [link for link in links if link.startswith((str(tmp_path), str(source.path)))]


def test_status_and_evict_start_none(service, source):
    assert "No service is running" in service.ctl("status")
    assert service.resident(source.path) == []
    assert "nothing to evict" in service.ctl("evict", source.mixed.path)
    assert "No such file" in service.ctl("evict", source.path / "absent", status=1)
    assert "takes one path" in service.ctl("evict", status=2)
    assert service.processes() == []


def test_by_hand_it_takes_options_and_replaces_only_an_empty_one(service, source):
    service.ctl("load", source.mixed.path, "--device", "cpu")
    second = subprocess.run([paths.DAEMON, "--serve"], capture_output=True, text=True, check=False)
    assert second.returncode == 1 and "in use" in second.stderr
    service.ctl("evict", "--all")
    process = service.serve("host_limit=1M")
    assert service.status()["pid"] == process.pid
    assert "host_limit=" in service.ctl("load", source.mixed.path, "--device", "cpu", status=1)
    process.terminate()
    assert process.wait() == 0 and not service.socket.exists()


@pytest.mark.parametrize("words", [["-o", "preload"], ["-o", "allow_other"], ["-o", "ro"], ["x"]])
def test_by_hand_it_refuses_what_is_for_a_mount(words):
    done = subprocess.run([paths.DAEMON, "--serve", *words], capture_output=True, check=False)
    assert done.returncode == 2 and words[-1].encode() in done.stderr


def test_a_sidecar_is_found_through_weightfs_socket(service, source, tmp_path):
    service.serve(f"socket={tmp_path}")
    env = {"WEIGHTFS_SOCKET": str(tmp_path)}
    service.ctl("load", source.mixed.path, "--device", "cpu", env=env)
    assert service.ctl("status", "--json", env=env)["pid"] == service.by_hand[0].pid
    assert service.status()["pid"] is None


def test_status_check_fails_unless_a_service_answers(service):
    assert str(service.socket) in service.ctl("status", "--check", status=1)
    process = service.serve()
    assert service.ctl("status", "--check", "--json")["pid"] == process.pid
    process.kill()
    process.wait()
    assert service.socket.exists()
    assert "no service" in service.ctl("status", "--check", status=1)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_client_waits_for_a_sidecar_that_restarts(service, source, monkeypatch, ending):
    first = service.serve()
    first.send_signal(ending)
    first.wait()
    monkeypatch.setenv("WEIGHTFS_SOCKET", str(service.socket.parent))

    def restart(*_):
        if len(service.by_hand) == 1 and not service.processes():
            service.serve("host_limit=1M")
        return False

    with Checkpoint(source.mixed.path) as checkpoint, refused(errno.ENOMEM, "host_limit="):
        checkpoint.attach("cpu", progress=restart)


def test_one_that_stands_in_for_a_service_by_hand_gives_way_to_it(bench, service, source):
    service.serve().terminate()
    service.by_hand[0].wait()
    client = bench.client()
    client.call("attach", source.mixed.path, "cpu")
    assert service.serve().pid == service.status()["pid"]
    assert client.call("checksum") == checksum(source.mixed.path)


def limits_of(pid):
    kinds = resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE, resource.RLIMIT_CPU
    return [resource.prlimit(pid, kind)[0] for kind in kinds]


@pytest.mark.parametrize("kind", ["soft", "hard"])
def test_it_has_not_its_starters_ulimits(service, source, kind):
    try_raising = ["prlimit", "--nofile=64", "prlimit", "--nofile=65", "prlimit", "--pid=1"]
    if kind == "hard" and subprocess.run(try_raising, capture_output=True, check=False).returncode:
        pytest.skip("only a privileged process can raise a hard limit")
    low = {"nofile": 64, "fsize": 4096, "cpu": 100}
    limits = [f"--{name}={value}{':' * (kind == 'soft')}" for name, value in low.items()]
    command = [paths.CTL, "load", source.mixed.path, "--device", "cpu"]
    subprocess.run(["prlimit", *limits, *command], check=True)
    assert not set(limits_of(service.status()["pid"])) & set(low.values())


@pytest.mark.parametrize(("limit", "option"), [("nofile", "-n"), ("fsize", "-f")])
def test_one_that_is_stuck_with_a_hard_limit_makes_way(service, tmp_path, limit, option):
    small = Model(tmp_path, "small", {"w": 9})
    large = Model(tmp_path, "large", *({f"t{i}": 1 << 16} for i in range(70)))
    service.ctl("load", small.path, "--device", "cpu")
    pid = service.status()["pid"]
    value = {"nofile": 64, "fsize": 2 << 20}[limit]
    subprocess.run(["prlimit", f"--pid={pid}", f"--{limit}={value}"], check=True)
    assert f"ulimit {option}" in service.ctl("load", large.path, "--device", "cpu", status=1)
    service.ctl("evict", small.path)
    service.ctl("load", large.path, "--device", "cpu")
    eventually(lambda: has_ended(pid))


@pytest.mark.parametrize("where", ["service", "mount"])
def test_idle_copies_give_up_their_descriptors(bench, service, tmp_path, where):
    models = [Model(tmp_path, f"m{i}", {"w": 9}) for i in range(50)]
    models.append(Model(tmp_path, "shards", *({f"t{i}": 9} for i in range(25))))
    mount = where == "mount" and bench.mount(source=tmp_path)
    pid = mount.daemon.pid if mount else service.serve().pid
    limit = len(os.listdir(f"/proc/{pid}/fd")) + 40
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, limit))
    for model in models:
        path = mount.checkpoint(model) if mount else model.path
        with Checkpoint(path) as checkpoint, checkpoint.attach("cpu") as lease:
            assert zlib.crc32(lease.read()) == checksum(model.path)


@pytest.mark.parametrize("names", ["a directory", "no socket", "the user's service"])
def test_weightfs_socket_does_not_hide_a_mounts(bench, service, source, monkeypatch, names):
    mount = bench.shared()
    if names == "the user's service":
        service.serve()
    service.socket.parent.mkdir(exist_ok=True)
    given = service.socket.parent if names == "a directory" else service.socket
    monkeypatch.setenv("WEIGHTFS_SOCKET", str(given))
    with (
        Checkpoint(mount.checkpoint(source.mixed)) as checkpoint,
        checkpoint.attach("cpu") as lease,
        checkpoint.claim("key", "cpu"),
    ):
        assert zlib.crc32(lease.read()) == checksum(source.mixed.path)
        assert {copy["key"] for copy in mount.status()["resident"]} == {None, "key"}
    assert service.resident() == []


@pytest.mark.parametrize("action", [("attach",), ("claim", "key")])
def test_a_mount_whose_socket_is_out_of_sight_is_not_passed_over(bench, service, source, action):
    mount = bench.mount()
    for socket in mount.sockets.iterdir():
        socket.unlink()
    service.serve()
    client = bench.client(env={"WEIGHTFS_SOCKET": str(service.socket)})
    with pytest.raises(OSError, match="cannot reach the daemon's socket"):
        client.call(action[0], mount.checkpoint(source.mixed), *action[1:], "cpu")
    assert service.resident() == []


def test_containers_with_other_models_at_one_path_keep_both(service, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True, check=False).returncode:
        pytest.skip("namespaces cannot be made here")
    inside = tmp_path / "models"
    for seed, name in enumerate(["a", "b", "models"]):
        (tmp_path / name).mkdir()
        Model(tmp_path / name, "model", {"w": 9}, seed=seed)
    service.serve()

    def contained(name, *arguments):
        bind = ["sh", "-c", 'mount --bind "$1" "$2" && shift 2 && exec "$@"', "sh"]
        command = [paths.CTL, *arguments, inside, "--device", "cpu"]
        subprocess.run(["unshare", "--mount", *bind, tmp_path / name, inside, *command], check=True)
        return [copy["kept"] for copy in service.resident()]

    contained("a", "load")
    assert contained("b", "load") == [True, True]
    Model(tmp_path / "a", "model", {"w": 9}, seed=3)
    assert contained("a", "load") == [True, True]
    assert contained("a", "evict") == [True]
    contained("a", "load")
    (tmp_path / "a/model.safetensors").unlink()
    assert contained("a", "evict") == [True]
    assert contained("b", "evict") == []


def test_a_service_that_cannot_start_says_why(service, source, tmp_path):
    (tmp_path / "file").write_text("precious")
    for name, words in ("file", "in use"), ("absent/socket", "No such file"):
        env = {"WEIGHTFS_SOCKET": str(tmp_path / name)}
        said = service.ctl("load", source.mixed.path, "--device", "cpu", env=env, status=1)
        assert name in said and words in said
    assert (tmp_path / "file").read_text() == "precious"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_other_users_are_refused_even_where_they_can_connect(bench, service, source):
    service.serve()
    client = bench.client(env={"WEIGHTFS_SOCKET": str(service.socket)})
    client.call("headroom", "cpu")
    client.call("become", 65534)
    for mode in 0o600, 0o666:
        service.socket.chmod(mode)
        with refused(errno.EACCES, "another user"):
            client.call("attach", source.mixed.path, "cpu")
    os.seteuid(65534)
    try:
        with refused(errno.EACCES, "uid 0"):
            ask(service.socket, request(STATUS))
    finally:
        os.seteuid(0)


def test_a_forked_child_keeps_a_lease_only_where_it_has_the_memory(bench, service, source, device):
    client = bench.client(device.name)
    client.call("attach", source.mixed.path, device.name)
    child = client.call("fork")
    try:
        client.call("release")
        assert bool(service.holders()) == (device.name == "cpu")
    finally:
        os.kill(child, signal.SIGKILL)
    eventually(lambda: not service.holders())


def test_a_killed_holders_child_keeps_no_lease_on_a_gpu(bench, service, source, gpu):
    client = bench.client(gpu.name)
    client.call("attach", source.mixed.path, gpu.name)
    child = client.call("fork")
    try:
        client.kill()
        eventually(lambda: not service.holders())
    finally:
        os.kill(child, signal.SIGKILL)


def test_hundreds_of_shards_pass_a_small_descriptor_limit(bench, service, tmp_path):
    model = Model(tmp_path, "many", *({f"t{i}": 100 + i} for i in range(300)))
    service.serve()
    client = bench.client(wrapper=["prlimit", "--nofile=128:128"])
    client.call("attach", model.path, "cpu")
    assert client.call("checksum") == checksum(model.path)


WHOLE = [(0, 16, 0, 0, PLAIN)]
DECODED = [(0, 16, 0, 0, 0)]


@pytest.fixture
def raw(service, tmp_path):
    """Asks for a layout of a file of the bytes 0 to 15."""
    service.serve("host_limit=16M")
    (tmp_path / "raw").write_bytes(bytes(range(16)))
    with (tmp_path / "raw").open("rb") as file:
        yield lambda head=None, **parts: ask(
            service.socket, head or request(), **{"fd": file.fileno(), "ranges": WHOLE} | parts
        )


def test_a_descriptor_is_the_proof_even_of_a_copy_that_is_resident(raw, tmp_path):
    assert raw() == bytes(range(16))
    stamp = os.stat(tmp_path / "raw")
    (tmp_path / "other").write_bytes(bytes(16))
    for name, flags, code in (
        ("raw", os.O_PATH, errno.EBADF),
        ("raw", os.O_WRONLY, errno.EBADF),
        (".", os.O_RDONLY, errno.EBADF),
        ("other", os.O_RDONLY, errno.EIO),
    ):
        fd = os.open(tmp_path / name, flags)
        with refused(code, "/raw"):
            raw(fd=fd, stamp=stamp)
        os.close(fd)
    with refused(errno.EBADF):
        raw(fd=None, stamp=stamp)


def test_another_layout_of_the_same_file_is_another_copy(raw):
    assert raw(ranges=[(0, 8, 0, 0, PLAIN)]) == bytes(range(8))
    assert raw(ranges=[(0, 8, 8, 0, PLAIN)]) == bytes(range(8, 16))
    transposed = raw(ranges=DECODED, decoders=[decoder(16, strides=[(2, 1), (8, 2)])])
    assert transposed == bytes([*range(0, 16, 2), *range(1, 16, 2)])
    assert raw(ranges=DECODED, decoders=[decoder(16, unit=2, word=2)])[:4] == b"\1\0\3\2"


def test_operands_are_assembled_and_checked(raw):
    def assemble(second, operation=(1, 0, 2)):
        first = operand(decoder(8), 8, 0, [(4, 4), (2, 1)])
        whole = decoder(16, operation=operation)
        return raw(ranges=DECODED, decoders=[whole], operands=[first, second])

    half, columns = decoder(8, offset=8), [(4, 4), (2, 1)]
    assert assemble(operand(half, 8, 2, columns))[:8] == bytes([0, 1, 8, 9, 2, 3, 10, 11])
    for unsound in (
        operand(half, 8, 3, columns),
        operand(half, 8, 2, columns, source=1),
        operand(half, 8, 2, [(4, 1), (2, 1)]),
        operand(half, 8, 2, [(4, 2**63), (2, 1)]),
        operand(half, 8, 2, [(2, 4), (2, 1)]),
        operand(decoder(8, offset=9), 8, 2, columns),
        operand(decoder(8, operation=(1, 1, 1)), 8, 0, [(8, 1)]),
    ):
        with refused(errno.EINVAL, "cannot be decoded"):
            assemble(unsound)
    for operation in (1, 1, 2), (99, 0, 2):
        with refused(errno.EINVAL, "cannot be decoded"):
            assemble(operand(half, 8, 2, columns), operation)


def test_casts_and_scalings_are_checked(raw):
    def convert(operation, *operands, scaling=(1, 2, 1, 2, 0, 0, 0, 0, F32), dtype=F32):
        whole = decoder(8, unit=4, dtype=dtype, operation=operation, scaling=scaling)
        return raw(ranges=[(0, 8, 0, 0, 0)], decoders=[whole], operands=operands)

    floats, short = (operand(decoder(size), size, 0, []) for size in (8, 4))
    assert convert((CAST, 0, 1), floats) == bytes(range(8))
    assert convert((SCALE, 0, 2), floats, short) == bytes(8)  # the products are too small
    itself = operand(decoder(8, unit=4, dtype=F32, operation=(CAST, 0, 1)), 8, 0, [])
    for unsound in (
        lambda: convert((CAST, 0, 1), short),
        lambda: convert((CAST, 0, 1), floats, dtype=0),
        lambda: convert((CAST, 0, 1), itself),
        lambda: convert((SCALE, 0, 1), floats),
        lambda: convert((SCALE, 0, 2), floats, short, scaling=(1, 2, 1, 0, 0, 0, 0, 0, F32)),
        lambda: convert((SCALE, 0, 2), floats, short, scaling=(1, 2, 1, 2, 1, 9, 0, 0, F32)),
    ):
        with refused(errno.EINVAL, "cannot be decoded"):
            unsound()
    with refused(errno.EIO, "too short"):
        convert((SCALE, 0, 2), short, short)


def test_every_part_of_a_request_is_checked(raw):
    for code, parts in (
        (errno.EPROTO, {"head": request(protocol=1)}),
        (errno.EINVAL, {"head": request(9)}),
        (errno.EINVAL, {"head": request(flags=1)}),
        (errno.EINVAL, {"head": request(EVICT, flags=4)}),
        (errno.EINVAL, {"head": request(device=0)}),
        (errno.EINVAL, {"head": request(device=3)}),
        (errno.EINVAL, {"head": request(name=b"/" * 4352)}),
        (errno.EINVAL, {"head": request(name=b"relative")}),
        (errno.EINVAL, {"head": request(key=b"key")}),
        (errno.EINVAL, {"head": request(CLAIM)}),
        (errno.EINVAL, {"head": request(CLAIM, key=b"k" * 288)}),
        (errno.EINVAL, {"ranges": [(0, 16, 1, 0, PLAIN)]}),
        (errno.EINVAL, {"ranges": [(0, 16, 0, 1, PLAIN)]}),
        (errno.EINVAL, {"ranges": DECODED}),
        (errno.EINVAL, {"ranges": WHOLE * 2}),
        (errno.EINVAL, {"length": 15}),
        (errno.EINVAL, {"length": 2**63}),
        (errno.ENOMEM, {"length": 2**63 - 1}),
    ):
        with refused(code):
            raw(**parts)
    for unsound in (
        decoder(17),
        decoder(15),
        decoder(16, offset=2**64 - 1),
        decoder(2**40, deflated=16),
        decoder(16, start=17),
        decoder(16, unit=0),
        decoder(16, coding=(4, 0, 0, 0, 0, 0)),
        decoder(16, coding=(2, 16, 0, 16, 0, 16)),
        decoder(16, coding=(1, 1, 0, 16, 1, 16)),
        decoder(16, coding=(9, 1, 0, 16, 0, 16)),
        decoder(16, unit=4, word=8),
        decoder(16, unit=3, dtype=1),
        decoder(16, dtype=999),
        decoder(16, bits=4),
        decoder(16, strides=[(16, 1)], rank=9),
        decoder(16, strides=[(16, 2)]),
        decoder(16, strides=[(0, 1)]),
        decoder(16, strides=[(2**32, 0), (2**32, 0)]),
    ):
        with refused(errno.EINVAL, "cannot be decoded"):
            raw(ranges=DECODED, decoders=[unsound])
    assert raw() == bytes(range(16))
