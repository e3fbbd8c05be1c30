"""What an operator sees of a service: its metrics and its log."""

import fcntl
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from rig.library import Checkpoint
from rig.models import Model
from rig.mount import PLAIN, eventually, has_ended
from rig.service import ask, request

ODD_NAME = 'a"b\\c\nweightfs_up 7 \x1b[2J é'
SECONDS = r"\d+\.\d{3} s"


def load(service, path, status=0):
    return service.ctl("load", path, "--device", "cpu", status=status)


def samples(service, *path):
    lines = service.ctl("status", "--prometheus", *path).splitlines()
    pairs = [line.rsplit(" ", 1) for line in lines if not line.startswith("#")]
    assert len(dict(pairs)) == len(pairs)
    return {name: float(value) for name, value in pairs}


def lines_in_log(service):
    """Without their times."""
    text = Path(service.status()["log"]).read_text()
    return [re.fullmatch(r"weightfs: [-\dT:]{19}Z (.*)", line)[1] for line in text.splitlines()]


def test_the_metrics_are_the_figures_of_the_status(service, source):
    assert samples(service)["weightfs_up"] == 0
    load(service, source.mixed.path)
    with Checkpoint(source.sharded.path) as checkpoint, checkpoint.attach("cpu"):
        found, status = samples(service), service.status()
        size = checkpoint.size
    with Checkpoint(source.mixed.path) as checkpoint:
        size += checkpoint.size
    assert (found["weightfs_up"], found["weightfs_loads_total"]) == (1, 2)
    assert found["weightfs_loaded_bytes_total"] == size
    for name, value in status["counters"].items():
        assert found[f"weightfs_{name}_total"] == value
    for name in "limit", "active", "headroom":
        assert found[f'weightfs_memory_{name}_bytes{{device="cpu"}}'] == status["devices"][0][name]
    assert found["weightfs_cache_files"] >= 0
    for copy in status["resident"]:
        labels = f'{{checkpoint="{copy["checkpoint"]}",device="cpu"}}'
        assert found["weightfs_resident_bytes" + labels] == copy["size"]
        assert found["weightfs_resident_holders" + labels] == (not copy["kept"])
        assert found["weightfs_resident_load_seconds" + labels] == copy["load_seconds"] > 0
    total = sum(copy["load_seconds"] for copy in status["resident"])
    assert found["weightfs_load_seconds_total"] == pytest.approx(total, abs=1e-5)
    service.ctl("status", "--prometheus", "--check")


@pytest.mark.parametrize("options", [PLAIN, "keep=600"])
def test_a_mount_has_the_time_of_its_own_loads(bench, service, source, options):
    mount = bench.mount(options)
    load(service, source.sharded.path)
    load(service, mount.checkpoint(source.mixed))
    (copy,) = service.resident(mount.path)
    found = samples(service, mount.path)
    labels = f'{{mountpoint="{mount.path}"}}'
    assert found["weightfs_loaded_bytes_total" + labels] == copy["loaded"]
    assert found["weightfs_load_seconds_total" + labels] == pytest.approx(
        copy["load_seconds"], abs=1e-5
    )
    assert (service.status(mount.path)["log"] is None) == (options != PLAIN)


@pytest.fixture
def oddly_named(service, tmp_path):
    """Two copies with one name, of which the older is held, and one that is published."""
    (tmp_path / ODD_NAME).mkdir()
    model = Model(tmp_path / ODD_NAME, "m", {"w": 100})
    with Checkpoint(model.path) as old, old.attach("cpu"), old.claim(ODD_NAME, "cpu"):
        os.unlink(model.path)
        load(service, Model(tmp_path / ODD_NAME, "m", {"w": 200}).path)
        yield model


def test_names_stay_text_and_no_series_comes_twice(service, oddly_named):
    escaped = 'a\\"b\\\\c\\\\x0aweightfs_up 7 \\\\x1b[2J é'
    path = str(oddly_named.path).replace(ODD_NAME, escaped)
    found = samples(service)
    sizes = [copy["size"] for copy in service.resident() if not copy["key"]]
    assert len(sizes) == 2 and found["weightfs_up"] == 1
    assert found[f'weightfs_resident_bytes{{checkpoint="{path}",device="cpu"}}'] == sum(sizes)
    assert [name for name in found if f'key="{escaped}' in name]
    assert all("\\x0aweightfs_up 7 \\x1b[2J é" in line for line in lines_in_log(service))


@pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus's promtool is not on PATH")
def test_promtool_accepts_the_metrics(service, oddly_named):
    text = service.ctl("status", "--prometheus")
    done = subprocess.run(
        ["promtool", "check", "metrics"], input=text, capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_a_service_on_demand_logs_to_the_file_that_status_names(service, source):
    assert service.status()["log"] is None
    with Checkpoint(source.sharded.path) as checkpoint, checkpoint.attach("cpu"):
        busy = service.ctl("evict", source.sharded.path, status=1).partition(": ")[2].strip()
    (copy,) = service.resident()
    name = copy["checkpoint"]
    with Checkpoint(source.mixed.path) as checkpoint:
        checkpoint.claim("key", "cpu").close()
    eventually(lambda: len(lines_in_log(service)) == 3)
    service.ctl("evict", "--all")
    expected = [
        rf"loaded 8.0 MiB onto cpu in {SECONDS}: {name}, from {source.path}/\S+ and 1 more, "
        rf"to be attached for pid {os.getpid()}",
        rf"failed after {SECONDS} to evict {name} for pid \d+: {re.escape(busy)}",
        rf"gave up loading .*: {source.mixed.path}, published as .*: its builder has given up",
        rf"evicted 8.0 MiB from cpu after \d+ s there: {name}: pid \d+ asked for that",
    ]
    for pattern, line in zip(expected, lines_in_log(service), strict=True):
        assert re.fullmatch(pattern, line)
    pid = service.status()["pid"]
    service.socket.unlink()
    eventually(lambda: has_ended(pid))
    log = Path(f"{service.socket}.log")
    assert f"log to {log}\n" in service.ctl("status") and log.stat().st_mode & 0o777 == 0o600


def test_a_mount_logs_why_it_evicts_and_fails(bench, service, source):
    mount = bench.mount("host_limit=10M")
    for model in source.eights[:2]:
        with Checkpoint(mount.checkpoint(model)) as checkpoint:
            checkpoint.attach("cpu").close()
    load(service, mount.checkpoint(source.large), status=1)
    service.ctl("evict", "--all", mount.path)
    first, second = (model.name for model in source.eights[:2])
    expected = [
        rf"loaded 8.0 MiB onto cpu in {SECONDS}: {first}, from {source.eights[0].path}, .* uid \d+",
        rf"evicted 8.0 MiB .*: {first}: it was idle, and another copy needed its memory",
        rf"loaded .*: {second}, .*",
        rf"failed after {SECONDS} in WFS_IOC_ATTACH for uid \d+: large.* does not fit on cpu: .*",
        rf"evicted .*: {second}: uid \d+ asked for that",
    ]
    for pattern, line in zip(expected, mount.log().splitlines(), strict=True):
        assert re.fullmatch(rf"weightfs: \S+Z {pattern}", line)


def test_a_service_by_hand_logs_to_stderr_and_never_waits_for_its_reader(service, source):
    process = service.serve("keep=0")
    with Checkpoint(source.hollow.path) as checkpoint:
        checkpoint.attach("cpu").close()
    assert process.stderr.readline().startswith(b"weightfs: loaded ")
    assert process.stderr.readline().endswith(b": it was idle for the time of keep=\n")
    with pytest.raises(OSError, match="protocol"):
        ask(service.socket, request(protocol=1), 0)
    assert process.stderr.readline().startswith(b"weightfs: refused pid %d: " % os.getpid())
    room = fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
    for _ in range(room // 500):
        with pytest.raises(OSError, match="no absolute path"):
            ask(service.socket, request(name=b"n" * 900), 0)
    process.stderr.read1(room)
    load(service, source.hollow.path)
    assert b"lines that were left out of this log: " in process.stderr.read1(room)
    assert service.status()["log"] is None


def test_the_log_is_bounded_and_a_flood_of_failures_is_left_out(service, source):
    load(service, source.hollow.path)
    for _ in range(400):
        with pytest.raises(OSError, match="no absolute path"):
            ask(service.socket, request(name=b"n" * 900), 0)
    service.ctl("evict", "--all")
    lines = lines_in_log(service)
    assert 60 << 10 < os.path.getsize(service.status()["log"]) < 132 << 10
    assert lines[0].startswith("failed") and lines[-1].startswith("evicted")
    assert any(line.startswith("lines that were left out") for line in lines)


@pytest.mark.parametrize("is_link", [False, True])
def test_a_file_that_has_the_logs_name_is_left_alone(service, source, tmp_path, is_link):
    service.socket.parent.mkdir(mode=0o755)
    other = Path(f"{service.socket}.log")
    content = "" if is_link else "epoch 1\n"
    if is_link:
        other.symlink_to(tmp_path / "target")
    other.write_text(content)
    load(service, source.hollow.path)
    assert (other.read_text(), service.status()["log"]) == (content, None)
