"""Fetching ahead of a reader: when it happens, and that it changes no byte and keeps no daemon."""

import errno
import json
import mmap
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
import stwriter
from observe import strace
from package import MIB, eventually
from sanitizers import NO_LEAK_CHECK

SIZE = 48 * MIB
NAMES = ["c", "a", "e", "b", "d"]


@pytest.fixture
def start(mount, weightfsctl):
    """Mounts with fetchers, however few the processors. `served` is what the daemon has read."""

    def start(source):
        mounted = mount(source, env={"WEIGHTFS_TUNING": "fetchers=2"})

        def status():
            return json.loads(weightfsctl("status", "--json", mounted).stdout)

        eventually(lambda: "fetch ahead" in status()["read_path"])
        mounted.served = lambda: status()["counters"]["read_bytes"]
        return mounted

    return start


def write(path, sizes, seed=0):
    chance = random.Random(seed)
    tensors = {
        name: stwriter.Tensor("F32", (size // 4,), chance.randbytes(size))
        for name, size in sizes.items()
    }
    stwriter.write(path, tensors)
    return {name: tensor.data for name, tensor in tensors.items()}


@pytest.fixture
def data(source):
    return write(source / "model.safetensors", {"w": SIZE + 4})["w"]


def read_start(file, length):
    return b"".join(file.read(64 << 10) for _ in range(length >> 16))


@pytest.mark.parametrize(
    "name",
    ["tensors/model.safetensors/w", "npy/model.safetensors/w.npy", "aligned/model.safetensors"],
)
def test_a_reader_in_order_is_kept_ahead_of_and_each_byte_is_served_once(source, data, start, name):
    mounted = start(source)
    with open(mounted / name, "rb", buffering=0) as file:
        first = read_start(file, 6 * MIB)
        eventually(lambda: mounted.served() > 15 * MIB)
        assert mounted.served() <= 26 * MIB
        first += read_start(file, 20 * MIB)
        eventually(lambda: mounted.served() > 39 * MIB)
        whole = first + file.read()
    # A kernel that reclaims idle memory may drop a few pages before they are read.
    assert whole.endswith(data) and 0 <= mounted.served() - len(whole) < MIB // 4


@pytest.mark.parametrize("way", ["random", "strided", "direct", "header"])
def test_other_readers_get_nothing_fetched(source, data, start, way):
    mounted = start(source)
    path = mounted / "tensors/model.safetensors/w"
    if way in ("direct", "header"):
        flags = ["iflag=direct", "count=8"] if way == "direct" else ["count=1", "bs=100"]
        subprocess.run(["dd", f"if={path}", "of=/dev/null", "bs=1M", *flags], check=True)
        asked = 8 * MIB if way == "direct" else 2 * MIB
    else:
        places = list(range(0, SIZE, 8 * mmap.PAGESIZE))
        if way == "random":
            random.Random(0).shuffle(places)
        with open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            assert all(os.pread(file.fileno(), 4096, at) == data[at : at + 4096] for at in places)
        asked = len(places) * mmap.PAGESIZE
    time.sleep(0.1)
    assert mounted.served() <= asked


@pytest.mark.parametrize("order", ["position", "name", "inode"])
def test_a_walk_has_its_next_tensor_fetched(source, start, order):
    tensors = write(source / "model.safetensors", dict.fromkeys(NAMES, 2 * MIB) | {"norm": 64})
    mounted = start(source)
    keys = {"position": lambda e: 0, "name": lambda e: e.name, "inode": lambda e: e.inode()}
    entries = sorted(os.scandir(mounted / "tensors/model.safetensors"), key=keys[order])
    paths = [Path(entry) for entry in entries if entry.name != "norm"]
    for path in paths[:3]:
        assert path.read_bytes() == tensors[path.name]
    eventually(lambda: mounted.served() >= 8 * MIB - mmap.PAGESIZE)
    for path in paths[3:]:
        assert path.read_bytes() == tensors[path.name]
    # A kernel that reclaims idle memory may drop a few pages before they are read.
    assert 0 <= mounted.served() - 10 * MIB < MIB // 4


def test_looking_at_the_start_of_each_tensor_is_no_walk(source, start):
    write(source / "model.safetensors", dict.fromkeys(NAMES, 8 * MIB))
    mounted = start(source)
    for name in NAMES:
        with open(mounted / "tensors/model.safetensors" / name, "rb", buffering=0) as file:
            file.read(100)
    time.sleep(0.1)
    assert mounted.served() < 8 * MIB


def test_a_source_rewritten_under_the_fetchers_gives_old_bytes_and_then_an_error(
    source, data, start
):
    mounted = start(source)
    with open(mounted / "tensors/model.safetensors/w", "rb", buffering=0) as file:
        found = read_start(file, 6 * MIB)
        with open(source / "model.safetensors", "r+b") as rewritten:
            rewritten.seek(4096)
            rewritten.write(bytes(SIZE - 4096))
        with pytest.raises(OSError) as caught:
            while more := file.read(MIB):
                found += more
    assert caught.value.errno == errno.EIO and data.startswith(found)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_daemon_that_is_ended_while_it_fetches_ends_and_frees_its_reader(source, start, ending):
    write(source / "model.safetensors", {f"t{n}": 2 * MIB for n in range(20)})
    again_and_again = 'while cat "$0"/* >/dev/null; do :; done'
    for delay in 0.005, 0.01, 0.015, 0.02, 0.03:
        mounted = start(source)
        reader = subprocess.Popen(
            ["sh", "-c", again_and_again, mounted / "tensors/model.safetensors"]
        )
        time.sleep(delay)
        mounted.process.send_signal(ending)
        assert mounted.process.wait(20) == (0 if ending == signal.SIGTERM else -ending)
        reader.wait(20)


def test_a_request_may_be_as_large_as_the_largest_folio_that_fuse_makes(
    source, data, mount, weightfsctl
):
    mounted = mount(source)
    path = mounted / "tensors/model.safetensors/w"
    subprocess.run(
        ["dd", f"if={path}", "of=/dev/null", "bs=1M", "count=4", "iflag=direct"], check=True
    )
    assert json.loads(weightfsctl("status", "--json", mounted).stdout)["counters"]["reads"] == 4


def kernels_read_ahead(path):
    """The setting of the file system that PATH is in."""
    device = os.stat(path).st_dev
    setting = Path(f"/sys/class/bdi/{os.major(device)}:{os.minor(device)}/read_ahead_kb")
    if not os.access(setting, os.W_OK):
        pytest.skip("only root may set a read-ahead, and only where /sys can be written")
    return setting


def test_the_kernel_reads_further_ahead_in_roots_mount(source, data, start):
    assert kernels_read_ahead(start(source)).read_text() == "1024\n"


def test_after_an_early_unmount_what_was_beneath_is_not_taken_for_the_mount(
    source, faultyfs, build, tmp_path
):
    """The daemon's look at its new mount is held up, and a descriptor keeps the daemon alive."""
    (source / "point").mkdir()
    (source / "models/one").mkdir(parents=True)
    write(source / "models/one/model.safetensors", {"w": 4})
    point = faultyfs.path / "point"
    beneath = kernels_read_ahead(point)
    beneath.write_text("64")
    log = tmp_path / "calls"
    late = [*strace(log), "-D", "-P", point, "-e", "inject=statx:delay_enter=2s"]
    daemon = [build / "src/fs/weightfs", faultyfs.path / "models", point]
    env = os.environ | {"ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + NO_LEAK_CHECK}
    with subprocess.Popen([*late, *daemon], env=env) as starter:
        eventually(lambda: f" {point} " in Path("/proc/mounts").read_text())
        top = os.open(point, os.O_PATH)
        try:
            subprocess.run(["fusermount3", "-u", "-z", point], check=True)
            assert starter.wait(20) == 0
            (source / "models/one").rename(source / "models/two")
            eventually(lambda: os.listdir(f"/proc/self/fd/{top}/tensors") == ["two"])
        finally:
            os.close(top)
    assert "DELAYED" in log.read_text()
    assert beneath.read_text() == "64\n"
