"""A URL as the SOURCE of a mount."""

import errno
import json
import os
import random
import signal
import stat
import subprocess
from pathlib import Path

import numpy as np
import package
import pytest
from safetensors.numpy import save

MIB = 1 << 20
NAME = "model.safetensors"
INDEX = f"{NAME}.index.json"
TENSORS = f"tensors/{NAME}"


def checkpoint(**tensors):
    return save({name: np.frombuffer(value, np.uint8) for name, value in tensors.items()})


def spell(server, url):
    return server.url + url if url[0] == "/" else url


def tree(top):
    return {str(p.relative_to(top)): p.read_bytes() for p in top.rglob("*") if p.is_file()}


@pytest.fixture
def model(server, source, small):
    shards = {name: f"model-0000{n + 1}-of-00002.safetensors" for n, name in enumerate("ab")}
    files = {shards["a"]: checkpoint(a=small), shards["b"]: checkpoint(b=small[:999])}
    files[INDEX] = json.dumps({"weight_map": shards}).encode()
    files["config.json"] = b"{}"
    files["below/other.safetensors"] = checkpoint(c=b"other")
    (source / "below").mkdir()
    for name, content in files.items():
        (source / name).write_bytes(content)
        server.files[f"m/{name}"] = content
    return source


@pytest.fixture
def long(server, large):
    """Two tensors, of which the first is `large`."""
    server.files[NAME] = checkpoint(a=large, b=large[::-1])
    return f"s3://bucket/{NAME}"


@pytest.mark.parametrize(
    "url", ["hf://org/model/m", "s3://bucket/m/", f"s3://bucket/m/{INDEX}", f"/web/m/{INDEX}"]
)
def test_every_view_shows_what_it_shows_of_a_disk(server, mount, model, url):
    local = mount(model / INDEX if url.endswith(INDEX) else model)
    remote = mount(spell(server, url))
    views = sorted(os.listdir(local))
    assert sorted(os.listdir(remote)) == views
    for view in set(views) - {"meta"}:
        assert tree(remote / view) == tree(local / view)
    assert tree(remote / "meta").keys() == tree(local / "meta").keys()
    assert [tensor["name"] for tensor in remote.meta(NAME)["tensors"]] == ["a", "b"]
    assert remote.log == ""


def test_a_reader_in_order_is_fetched_ahead_of_but_only_within_its_tensor(
    server, mount, long, large, eventually
):
    mounted = mount(long)
    with open(mounted / TENSORS / "a", "rb", buffering=0) as file:
        start = file.read(2 * MIB)
        eventually(lambda: server.bytes_asked >= len(large))
        assert start + file.readall() == large
    assert server.bytes_asked < len(large) + MIB
    assert len(server.reads) < 20


def test_a_random_reader_fetches_little_more_than_it_reads(server, mount, long, large):
    mounted = mount(long)
    with open(mounted / TENSORS / "a", "rb", buffering=0) as file:
        for at in [0, *random.Random(3).sample(range(len(large) - 4096), 12)]:
            assert os.pread(file.fileno(), 4096, at) == large[at : at + 4096]
    assert server.bytes_asked < 4 * MIB


def test_a_packed_tensor_is_fetched_ahead_of_too(
    server, mount, weightfsctl, source, tmp_path, eventually
):
    values = np.random.default_rng(1).normal(size=4 * MIB).astype(np.float32)
    (source / NAME).write_bytes(save({"a": values}))
    weightfsctl("pack", source, tmp_path / "packed")
    packed = server.files[f"{NAME}.packed"] = (tmp_path / f"packed/{NAME}.packed").read_bytes()
    mounted = mount("s3://bucket")
    with open(mounted / TENSORS / "a", "rb", buffering=0) as file:
        start = file.read(2 * MIB)
        eventually(lambda: server.bytes_asked >= len(packed) - MIB)
        assert start + file.readall() == values.tobytes()


@pytest.mark.parametrize("url", ["s3://bucket", f"s3://bucket/{NAME}", f"/web/{NAME}"])
def test_a_replaced_object_fails_open_files_and_shows_after_refresh(
    server, mount, small, eventually, url
):
    server.files[NAME] = checkpoint(a=small)
    mounted = mount(spell(server, url), "refresh=0.05")
    path = mounted / TENSORS / "a"
    with open(path, "rb", buffering=0) as old:
        server.files[NAME] = checkpoint(a=small[::-1])
        with pytest.raises(OSError, match=os.strerror(errno.EIO)):
            os.pread(old.fileno(), 100, MIB - 100)
        eventually(lambda: path.stat().st_ctime_ns != os.fstat(old.fileno()).st_ctime_ns)
        assert path.read_bytes() == small[::-1]
        with pytest.raises(OSError, match=os.strerror(errno.EIO)):
            os.pread(old.fileno(), 100, MIB - 100)


def test_a_web_file_may_go_and_come_back(server, mount, eventually):
    server.files[NAME] = checkpoint(a=b"old")
    path = mount(f"{server.url}/web/{NAME}", "refresh=0.02") / TENSORS / "a"
    del server.files[NAME]
    eventually(lambda: not os.path.exists(path))
    server.files[NAME] = checkpoint(a=b"new")
    eventually(lambda: os.path.exists(path))
    assert path.read_bytes() == b"new"


def test_a_mount_of_the_hub_stays_at_its_commit(server, mount, model, small):
    mounted = mount("hf://org/model/m", "refresh=0")
    asked = len(server.requests)
    assert (mounted / TENSORS / "a").read_bytes() == small
    assert not [request for request in server.requests[asked:] if "/api/" in request.path]


@pytest.mark.parametrize("ended", ["reader", "daemon"])
def test_a_stalled_store_holds_neither_a_reader_nor_the_daemon(
    server, mount, long, eventually, ended
):
    mounted = mount(long)
    asked = len(server.reads)
    server.fail_reads(1000, lambda reply: setattr(reply, "stalls", True))
    command = ["cat", mounted / TENSORS / "b"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as cat:
        eventually(lambda: len(server.reads) > asked)
        if ended == "reader":
            cat.send_signal(signal.SIGINT)
            assert cat.wait(10) == -signal.SIGINT
        mounted.process.terminate()
        assert mounted.process.wait(10) == 0
        assert cat.wait(10) != 0
    assert mounted.log == ""


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("s3://bucket/absent", "s3://bucket/absent: "),
        ("s3://absent", "bucket"),
        ("hf://org/absent", "org/absent"),
        ("hf://org/model@absent", "revision"),
        ("/web/absent.gguf", "absent.gguf: "),
        ("/web/m/", "cannot be listed"),
        ("/web/m/config.json", "nothing was mounted"),
    ],
)
def test_a_wrong_url_fails_at_mounting(can_mount, server, build, model, tmp_path, url, cause):
    (tmp_path / "mnt").mkdir()
    command = [build / "src/fs/weightfs", spell(server, url), tmp_path / "mnt", "-f"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    assert result.returncode == 1
    assert cause in result.stderr


def test_a_mount_shows_no_password_and_no_query(server, mount, weightfsctl, small):
    server.files[NAME] = checkpoint(a=small)
    mounted = mount(f"{server.url}/web/{NAME}?signature=secret".replace("//", "//user:secret@"))
    path = mounted / TENSORS / "a"
    weightfsctl("load", mounted / TENSORS, "--device", "cpu")
    shown = [
        weightfsctl("status", "--json", mounted).stdout,
        json.dumps(mounted.meta(NAME)),
        str([os.getxattr(path, name) for name in os.listxattr(path)]),
        Path("/proc/mounts").read_text(),
        Path(f"/proc/{mounted.process.pid}/cmdline").read_text(),
    ]
    for text in shown:
        assert f"{server.url}/web/{NAME}" in text
        assert "secret" not in text
    assert all(request.query == {"signature": "secret"} for request in server.requests[:2])


def test_a_failed_read_logs_no_password_and_no_query(server, mount, long):
    mounted = mount(f"{server.url}/web/{NAME}?signature=secret".replace("//", "//user:secret@"))
    server.fail_reads(1000, lambda reply: setattr(reply, "status", 403))
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        (mounted / TENSORS / "b").read_bytes()
    assert NAME in mounted.log
    assert "secret" not in mounted.log


def test_only_allow_other_shares_a_url(mount, model):
    def modes(mounted):
        return {stat.S_IMODE(path.stat().st_mode) for path in mounted.path.rglob("*")}

    assert modes(mount("s3://bucket/m")) == {0o400, 0o500}
    if os.geteuid():
        pytest.skip("allow_other needs root, or a line in /etc/fuse.conf")
    assert modes(mount("s3://bucket/m", "allow_other")) == {0o444, 0o555}


def test_an_edit_in_a_mount_stays_below_the_url(server, mount, model):
    server.files["private.safetensors"] = checkpoint(private=b"private")
    for name, path in (("out", "../private.safetensors"), ("in", "below/other.safetensors")):
        edit = {"version": 1, "steps": [{"add": path}]}
        server.files[f"m/{name}.safetensors.derive.json"] = json.dumps(edit).encode()
    mounted = mount("s3://bucket/m")
    assert (mounted / "tensors/in.safetensors/c").read_bytes() == b"other"
    assert "outside the mount's SOURCE" in mounted.meta("out.safetensors")["error"]


def test_a_program_in_a_mount_contacts_no_host_that_the_mount_names(
    server, servers, mount, model, small, weightfsctl, build, monkeypatch
):
    mounted = mount("s3://bucket/m")
    programs = servers()
    programs.files = server.files
    monkeypatch.setenv("AWS_ENDPOINT_URL", programs.url)
    script = """
        for name, value in sorted(weightfs.load(sys.argv[1], "cpu", framework="numpy").items()):
            print(name, value.tobytes().hex())
        """
    printed = package.run(script, mounted / TENSORS).stdout.split()
    assert printed == ["a", small.hex(), "b", small[:999].hex()]
    weightfsctl("diff", mounted / f"aligned/{INDEX}", model / INDEX)
    assert programs.requests == []


def test_relative_settings_keep_their_meaning_in_a_mount_over_tls(
    servers, certificate, mount, monkeypatch, large
):
    path, context = certificate
    secure = servers(context)
    secure.files[NAME] = checkpoint(a=large)
    monkeypatch.chdir(Path(path).parent)
    mounted = mount(f"{secure.url}/web/{NAME}", env={"SSL_CERT_FILE": Path(path).name})
    assert (mounted / TENSORS / "a").read_bytes() == large
