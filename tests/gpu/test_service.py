"""The user's own service: how it starts and ends, and what it refuses."""

import ctypes
import errno
import os
import signal
import subprocess
import zlib
from pathlib import Path

import pytest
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
    process = Path(f"/proc/{service.status()['pid']}")
    links = [os.path.realpath(link) for link in [process / "cwd", *(process / "fd").iterdir()]]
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
