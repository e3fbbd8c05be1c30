"""The library and the service with a URL, and the resident copies of a mount of one."""

import errno
import json
import os
import subprocess
import sys
import zlib

import pytest
from rig import ioctls, library, paths
from rig.checks import device_of
from rig.models import Model, header
from rig.mount import PLAIN, eventually
from rig.paths import MIB
from sanitizers import PYTHON_PRELOAD

sys.path.append(str(paths.TOP / "tests/remote"))
from stores import Server

URL = "s3://bucket/m"
NAME = f"{URL}/model.safetensors"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Its model has two shards, and its `layout` is what a copy should hold."""
    started = Server()
    for name in list(os.environ):
        if name.startswith(("AWS_", "WEIGHTFS_CACHE")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", started.url)
    (tmp_path / "m").mkdir()
    started.model = Model(tmp_path / "m", "model", {"a": 3 * MIB}, {"b": MIB})
    started.files = {f"m/{path.name}": path.read_bytes() for path in (tmp_path / "m").iterdir()}
    started.layout = b"".join(started.model.tensors.values())
    yield started
    started.stop()


def stall(server):
    server.fail_reads(1000, lambda reply: setattr(reply, "stalls", True))


def test_a_url_is_copied_to_a_gpu(bench, server, gpu):
    assert bench.client(gpu.name).call("copy", URL) == zlib.crc32(server.layout)


def test_processes_that_attach_a_url_share_one_copy_and_one_download(
    bench, server, service, device
):
    *first, late = clients = [bench.client(device.name) for _ in range(5)]
    for client in first:
        client.send("attach", URL, device.name)
    for client in first:
        client.receive()
    late.call("attach", URL, device.name)
    assert server.bytes_asked == sum(map(len, server.files.values()))
    (copy,) = service.resident()
    assert copy["checkpoint"] == NAME
    assert len(copy["holders"]) == len(clients)
    assert late.call("checksum") == zlib.crc32(server.layout)


@pytest.mark.parametrize("limit", ["0", "2M"])
def test_a_url_is_resident_once_without_room_in_the_cache(bench, server, service, limit):
    clients = [bench.client(env={"WEIGHTFS_CACHE_LIMIT": limit}) for _ in range(2)]
    for client in clients:
        client.call("attach", URL, "cpu")
    assert len(service.resident()) == 1
    assert clients[1].call("checksum") == zlib.crc32(server.layout)

    server.files["m/model-00001-of-00002.safetensors"] = header({"a": 3 * MIB}, 1) + bytes(3 * MIB)
    clients[1].call("attach", URL, "cpu")
    assert clients[1].call("checksum") == zlib.crc32(bytes(3 * MIB) + server.layout[3 * MIB :])


def test_a_copy_is_published_under_a_url(bench, server, service, device):
    builder, other = bench.client(device.name), bench.client(device.name)
    assert builder.call("claim", URL, "key", device.name)
    builder.call("build", 7)
    assert not other.call("claim", URL, "key", device.name)
    assert other.call("values") == [7]


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_url_is_kept_and_evicted(server, service, is_gone):
    service.ctl("load", URL, "--device", "cpu")
    assert [copy["checkpoint"] for copy in service.resident(URL)] == [NAME]
    asked = server.bytes_asked
    if is_gone:
        server.files = {}
    service.ctl("evict", URL, env={"WEIGHTFS_CACHE_LIMIT": "0"})
    assert service.resident() == []
    assert server.bytes_asked == asked


def test_the_service_learns_no_password_and_no_query(server, service):
    server.files = {"one.safetensors": header({"a": 9}, 1) + bytes(9)}
    url = f"{server.url}/web/one.safetensors?signature=secret".replace("//", "//user:secret@")
    service.ctl("load", url, "--device", "cpu")
    status = json.dumps(service.status())
    assert "one.safetensors" in status
    assert "secret" not in status


def test_fetching_for_an_attach_reports_progress_and_can_be_stopped(server, service, monkeypatch):
    monkeypatch.setenv("WEIGHTFS_CACHE_LIMIT", "0")
    size = sum(map(len, server.files.values()))
    reports = []

    def progress(done, total):
        reports.append(total)
        return 0 < done < total

    with library.Checkpoint(URL) as checkpoint:
        server.fail_reads(1000, lambda reply: setattr(reply, "stall_after", MIB))
        with pytest.raises(OSError, match="stopped") as raised:
            checkpoint.attach("cpu", progress=progress)
    assert raised.value.errno == errno.ECANCELED
    assert reports[-1] == size


def test_opening_a_url_can_be_stopped(server, monkeypatch):
    monkeypatch.setenv("WEIGHTFS_CACHE_LIMIT", "0")
    stall(server)
    progress = library.Progress(lambda *_: len(server.reads))
    library.load().wfs_when_waiting(progress, None)
    try:
        with pytest.raises(OSError, match="stopped") as raised:
            library.Checkpoint(URL)
    finally:
        library.load().wfs_when_waiting(None, None)
    assert raised.value.errno == errno.ECANCELED


@pytest.mark.parametrize("limit", ["0", "1G"])
def test_a_mount_of_a_url_loads_one_copy_for_all(bench, server, service, device, limit):
    mount = bench.mount(PLAIN, source=URL, env={"WEIGHTFS_CACHE_LIMIT": limit})
    for client in [bench.client(device.name) for _ in range(2)]:
        client.call("attach", mount.checkpoint(server.model), device.name)
        assert client.call("checksum") == zlib.crc32(server.layout)
    assert mount.stats().loads == 1
    assert server.bytes_asked < len(server.layout) + MIB


def test_run_leaves_a_mount_of_a_url_to_the_driver(bench, server, gpu):
    tensor = bench.mount(source=URL).checkpoint(server.model) / "a"
    script = f"""if True:
        import zlib
        from rig import cuda, stock
        gpu = cuda.Gpu()
        print(zlib.crc32(stock.upload(stock.map_file("{tensor}"), {3 * MIB})))"""
    command = [paths.CTL, "run", "-v", "--", sys.executable, "-S", "-c", script]
    env = os.environ | {"LD_PRELOAD": os.environ.get(PYTHON_PRELOAD, "")}
    done = subprocess.run(
        command, cwd=paths.SUPPORT, env=env, capture_output=True, text=True, check=True
    )
    assert int(done.stdout) == zlib.crc32(server.model.tensors["a"])
    assert "the mount makes those bytes" in done.stderr


def test_an_eviction_stops_a_mounts_stalled_download(bench, server, device):
    mount = bench.mount(source=URL)
    asked = len(server.reads)
    stall(server)
    with mount.open(server.model) as node:
        with pytest.raises(InterruptedError):
            node.send(ioctls.Attach(node.header(), device.ioctl, slice_ms=1))
        eventually(lambda: len(server.reads) > asked)
        node.evict()
    eventually(lambda: mount.resident() == [])


@pytest.mark.fake_driver
def test_an_attach_that_is_interrupted_while_the_worker_starts_still_loads(bench, source, gpu):
    mount = bench.mount()
    with mount.open(source.mixed) as node:
        request = ioctls.Attach(node.header(), device_of(gpu), slice_ms=1)
        with mount.fault("cuInit", delay=-1), pytest.raises(InterruptedError):
            node.send(request)
    eventually(lambda: mount.stats().loads == 1)
