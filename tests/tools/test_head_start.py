"""`weightfsctl run` reads the program's model while the program starts.

What was read is taken from the report, or is tried again: a page may be evicted at any time.
"""

import contextlib
import ctypes
import functools
import json
import mmap
import os
import re
import select
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import sanitizers
import stwriter
from huggingface_hub import hf_hub_download
from rig import paths
from rig.models import cached_fraction, drop_cache, header, held_in_cache
from rig.mount import eventually
from rig.paths import MIB
from urls import HUB, store  # noqa: F401

AS_ROOT = pytest.mark.skipif(os.geteuid() != 0, reason="it takes a namespace")
CHUNK = 64 * MIB
RUN = [paths.CTL, "run"]
WAITS = ["sh", "-c", 'echo "$WEIGHTFS_RUN_STATS"; read -r _', "-"]


def weights(path, size=MIB):
    """A checkpoint of SIZE bytes in all that is not cached, and takes no room on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(header({path.name: size - mmap.PAGESIZE}, 0))
        file.truncate(size)
    drop_cache(path)
    if cached_fraction(path):
        pytest.skip("the temporary directory is in memory")
    return path


@contextlib.contextmanager
def program(*arguments, options=(), wrapper=(), cwd=None):
    """One that waits until the end of the block. Then its `log` is the report."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*wrapper, *RUN, "-v", *options, "--", *WAITS, *arguments]
    with subprocess.Popen(command, text=True, cwd=cwd, **pipes) as process:
        try:
            process.sidecar = Path("/proc", process.stdout.readline().split("/")[2])
            yield process
            process.log = process.communicate("\n", timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 0, process.log


def await_reading(process):
    """The sidecar leaves the working directory when it has read all that it will."""
    eventually(lambda: os.readlink(process.sidecar / "cwd") == "/")


def report(*arguments, **more):
    with program(*arguments, **more) as process:
        await_reading(process)
    return process.log


def mark_of(path):
    return f"weightfs-prefetch/{path.stat().st_dev:x}/{path.stat().st_ino:x}"


def chosen(log):
    """The MiB of the files that were chosen, all of which were read or cached."""
    found = re.search(r"read ahead (.+?) of (\S+) MiB in .* s, and (.+) was cached", log)
    if not found:
        assert "read nothing ahead: no argument names a model" in log
        return 0
    units = {"B": 2**-20, "KiB": 2**-10, "MiB": 1}
    parts = (float(part.split()[0]) * units[part.split()[1]] for part in (found[1], found[3]))
    assert sum(parts) == pytest.approx(float(found[2]), abs=0.11), log
    return float(found[2])


@pytest.fixture
def llama(tmp_path):
    """3 MiB in two shards, among what no loader would choose."""
    top = tmp_path / "llama"
    shards = [weights(top / f"model-0000{n}-of-00002.safetensors", n * MIB) for n in (1, 2)]
    index = {"weight_map": {shard.name: shard.name for shard in shards}}
    (top / "model.safetensors.index.json").write_text(json.dumps(index))
    for other in "original/model", "checkpoint-5/model", "model.fp16", "consolidated":
        weights(top / f"{other}.safetensors", 8 * MIB)
    return top


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """It has org/tiny, of 2 MiB."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--org--tiny"
    blob = weights(repository / "blobs/0a", 2 * MIB)
    for name in "refs", "snapshots/c1":
        (repository / name).mkdir(parents=True)
    (repository / "refs/main").write_text("c1")
    (repository / "snapshots/c1/model.safetensors").symlink_to(blob)
    weights(repository / "snapshots/c0/model.safetensors")


@pytest.mark.parametrize(
    ("arguments", "size"),
    [
        (["-x", "5", "llama"], 3),
        (["--weights=llama/"], 3),
        (["--model_args", "dtype=auto,pretrained=org/tiny,other=1"], 2),
        (["org/tiny", "llama", "./llama"], 5),
        (["llama/model.fp16.safetensors"], 8),
        (["llama/model-00002-of-00002.safetensors"], 3),
        ([".", "hub", "/", "", "=", "x" * 5000, "org/absent", "data.npy", "pipe.pt", "few"], 0),
    ],
)
def test_the_arguments_name_the_model(llama, hub_cache, tmp_path, arguments, size):
    top = tmp_path / "top"
    weights(top / "few/one.safetensors"), weights(top / "few/another.safetensors")
    (top / "llama").symlink_to(llama)
    np.save(top / "data.npy", np.zeros(MIB, np.uint8))
    os.mkfifo(top / "pipe.pt")
    (top / "hub").symlink_to(tmp_path / "hub")
    assert chosen(report(*arguments, cwd=top)) == size


def test_only_the_chosen_files_are_read_and_only_if_they_are_not_cached(llama):
    assert "read ahead 3.0 MiB of 3.0 MiB" in (log := report(llama))
    assert re.search(rf": {llama}\n.* s before the program ended", log)
    assert cached_fraction(llama / "original/model.safetensors") == 0
    shard = llama / "model-00002-of-00002.safetensors"
    eventually(lambda: report(llama) and cached_fraction(shard) == 1)
    with held_in_cache(shard) as is_held:
        if not is_held:
            pytest.skip("cannot lock the pages in the cache")
        assert re.search(r"and [23]\.\d MiB was cached", report(llama))


def test_a_pipeline_is_its_components_and_one_that_is_unclear_is_passed_over(tmp_path):
    names = ["unclear", "unet", "absent", "text_encoder"]
    (tmp_path / "model_index.json").write_text(json.dumps({n: ["some", "Class"] for n in names}))
    weights(tmp_path / "unet/diffusion_pytorch_model.safetensors", 2 * MIB)
    weights(tmp_path / "text_encoder/model.safetensors")
    for other in (
        "all",
        "unet/diffusion_pytorch_model.fp16",
        "unclear/a",
        "unclear/b",
        "spare/model",
    ):
        weights(tmp_path / f"{other}.safetensors", 8 * MIB)
    assert chosen(report(tmp_path)) == 3


def test_model_names_one_that_is_in_the_code_and_a_wrong_one_stops_nothing(llama, hub_cache):
    log = report(options=["--model", "absent", "--model", llama, "--model=org/tiny"])
    assert chosen(log) == 5 and re.search("cannot read ahead: .*absent: No such file", log)


def test_the_head_start_can_be_turned_off(llama, weightfsctl):
    for way in {"options": ["-o", "io=direct"]}, {"wrapper": ["env", "WEIGHTFS_NO_PREFETCH=1"]}:
        assert "ahead" not in report(llama, **way)
    assert cached_fraction(llama / "model-00002-of-00002.safetensors") == 0
    assert "io=direct" in weightfsctl("run", "-oio=direct", "--model=a", "true", status=2).stderr


def test_in_a_mount_the_files_behind_it_are_read(mount, source, weightfsctl, tmp_path):
    tensor = stwriter.Tensor("BF16", (4 * MIB,), b"\x80\x3f" * 4 * MIB)
    stwriter.write(tmp_path / "model.safetensors", {"w": tensor})
    weightfsctl("pack", tmp_path / "model.safetensors", source / "packed")
    size = (source / "packed/model.safetensors.packed").stat().st_size / MIB
    mounted = mount(source)
    for view in "aligned/packed", "tensors/packed/model.safetensors":
        assert chosen(report(options=["--model", mounted / view])) == round(size, 1) < 7


def test_only_model_fetches_and_the_hubs_library_waits_for_it(store, tmp_path, weightfsctl):  # noqa: F811
    content = weights(tmp_path / "repository/model.safetensors", 2 * MIB).read_bytes()
    store.show(tmp_path / "repository")
    assert chosen(report(HUB, "org/model", f"--model={HUB}")) == 0 and not store.requests
    assert "only hf://" in weightfsctl("run", "--model=s3://bucket", "true", status=2).stderr

    def fault(request, reply):
        """Our download goes on only once the library has asked about the file."""
        reply.stalls = request.is_read and "/cdn/" in request.path
        if request.method == "HEAD" and "/resolve/" in request.path:
            sha256 = store.sha256("model.safetensors")
            reply.headers |= {"X-Linked-Etag": sha256, "X-Linked-Size": len(content)}
            if "hf_hub" in request.headers.get("User-Agent", ""):
                reply.headers["Location"] = reply.headers["Location"].replace("/cdn/", "/twice/")
                threading.Timer(0.2, store.released.set).start()

    store.fault = fault
    cache = tmp_path / "cache/huggingface/hub"
    with program(options=["--model", HUB]) as process:
        eventually(lambda: list(cache.glob("*/blobs/*.weightfs.incomplete")))
        where = {"revision": store.commit, "cache_dir": cache, "endpoint": store.url}
        found = hf_hub_download("org/model", "model.safetensors", token=False, **where)
        await_reading(process)
    assert Path(found).read_bytes() == content
    assert "fetched 2." in process.log and chosen(process.log) == 2
    assert not [request for request in store.requests if "/twice/" in request.path]


def with_files(tmp_path, **files):
    """A wrapper, in which MEMINFO is the kernel's, and each other is a file of the root cgroup."""
    commands = ["mount -t tmpfs none /sys/fs/cgroup", "mkdir /sys/fs/cgroup/memory"]
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        if name == "meminfo":
            commands.append(f"mount --bind {tmp_path / name} /proc/meminfo")
        else:
            commands.append(f"cp {tmp_path / name} /sys/fs/cgroup/{name.replace('@', '/')}")
    return ["unshare", "--mount", "sh", "-ec", ";".join([*commands, 'exec "$@"']), "-"]


# Each leaves 344 MiB, of which three quarters are four chunks.
LIMITS = {
    "": {"meminfo": f"MemAvailable: {344 << 10} kB\n"},
    "0::": {
        "memory.max": f"{500 * MIB}\n",
        "memory.current": f"{456 * MIB}\n",
        "memory.stat": f"anon 5\ninactive_file {200 * MIB}\nactive_file {100 * MIB}\n",
    },
    ":memory:": {
        "memory@memory.limit_in_bytes": f"{500 * MIB}\n",
        "memory@memory.usage_in_bytes": f"{456 * MIB}\n",
        "memory@memory.stat": f"inactive_file 0\ntotal_inactive_file {300 * MIB}\n",
    },
}


def cached_chunks(path):
    """The numbers of those that have a cached page in their second quarter."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
        pages = np.zeros(len(mapping) // mmap.PAGESIZE, np.uint8)
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        arguments = map(ctypes.c_void_p, (address, len(mapping), pages.ctypes.data))
        assert ctypes.CDLL(None).mincore(*arguments) == 0
    chunks = (pages & 1).reshape(-1, 4, CHUNK // mmap.PAGESIZE // 4)
    return set(np.flatnonzero(chunks[:, 1].any(1)).tolist())


@AS_ROOT
@pytest.mark.parametrize("hierarchy", LIMITS)
def test_a_model_larger_than_the_memory_is_read_as_the_program_goes_on(tmp_path, hierarchy):
    if hierarchy not in Path("/proc/self/cgroup").read_text():
        pytest.skip("this machine lacks that kind of cgroup")
    path = weights(tmp_path / "model.safetensors", 8 * CHUNK)

    def chunks_read():
        return round(int((process.sidecar / "io").read_text().split()[1]) / CHUNK)

    def has_read(count, passed):
        """The program reads three quarters into each chunk that it has PASSED."""
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            for number in passed:
                os.pread(file.fileno(), 2 * MIB, number * CHUNK + 47 * MIB)
        return chunks_read() >= count

    with program(path, wrapper=with_files(tmp_path, **LIMITS[hierarchy])) as process:
        # Not quite in order, as loaders go. One chunk stays behind the program.
        for count, passed in (4, []), (5, [0, 2]), (6, [1]), (7, [4]), (8, [3]):
            eventually(functools.partial(has_read, count, passed))
            assert chunks_read() == count and len(cached_chunks(path)) <= 4
        await_reading(process)
    assert chosen(process.log) == 512 and "as the program went on" in process.log


@AS_ROOT
def test_when_the_program_grows_the_farthest_chunks_go_and_are_read_later(tmp_path):
    path = weights(tmp_path / "model.safetensors", 8 * CHUNK)

    def leave(mebibytes):
        with (tmp_path / "meminfo").open("r+") as file:
            file.write(f"MemAvailable: {mebibytes << 10} kB\n")

    with program(path, wrapper=with_files(tmp_path, **LIMITS[""])) as process:
        eventually(lambda: cached_chunks(path) == {0, 1, 2, 3})
        leave(100)
        eventually(lambda: cached_chunks(path) == {0, 1})
        leave(900)
        await_reading(process)
    assert cached_chunks(path) == set(range(8))
    assert "read ahead 512.0 MiB of 512.0 MiB" in process.log


def test_a_copy_does_not_read_past_the_cache_what_is_being_read_into_it(build, tmp_path):
    def cached_by_a_copy():
        drop_cache(path)
        command = [sys.executable, "-c", script, path]
        subprocess.run(command, env=os.environ | package, check=True)
        return cached_fraction(path)

    script = "import sys, weightfs; weightfs.load(sys.argv[1], framework='dlpack')"
    package = sanitizers.for_python(build) | {"PYTHONPATH": str(build / "src/python")}
    path = tmp_path / "model.safetensors"
    stwriter.write(path, {"w": stwriter.tensor(shape=(32 * MIB,))})
    if cached_by_a_copy() > 0.5:
        pytest.skip("this file system has no direct reads")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as mark:
        mark.bind(f"\0{mark_of(path)}")
        assert "being read ahead already" in report(path)
        eventually(lambda: cached_by_a_copy() > 0.5, 120)


def test_a_file_system_that_forgets_is_not_read_twice(faultyfs, source):
    weights(source / "model.safetensors", 16 * MIB)
    (source / "model.safetensors.log").touch()
    assert "forgets what was read" in report(faultyfs.path)
    reads = (source / "model.safetensors.log").read_text().splitlines()
    assert sum(int(line.split()[2]) for line in reads) < 2 * MIB


@pytest.mark.parametrize("options", [[], ["-v"], ["--model", "absent"]], ids=str)
def test_a_hung_mount_holds_up_neither_the_program_nor_its_pipes(faultyfs, source, options):
    weights(source / "model.safetensors")
    stall = source / "model.safetensors.stall"
    stall.touch()
    ours, theirs = os.pipe()
    script = f"import os; os.close({theirs}); os.close(1); input()"
    command = [*RUN, *options, sys.executable, "-Sc", script, faultyfs.path]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, pass_fds=[theirs], **pipes) as process, open(ours) as other:
        try:
            os.close(theirs)
            eventually(lambda: "+" in stall.read_text())
            for pipe in other, process.stdout:
                assert select.select([pipe], [], [], 60)[0] and not pipe.read()
            process.communicate(b"\n", timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0
    stall.unlink()


@AS_ROOT
@pytest.mark.parametrize("options", [[], ["-v"]], ids=str)
def test_the_reading_ends_with_the_program(tmp_path, options):
    path = weights(tmp_path / "model.safetensors")
    name = f"{mark_of(path)}\n"
    # With no memory, it marks the file and waits.
    wrapper = with_files(tmp_path, meminfo="MemAvailable: 4 kB\n")
    with subprocess.Popen([*wrapper, *RUN, *options, *WAITS, path], stdin=subprocess.PIPE) as child:
        try:
            eventually(lambda: name in Path("/proc/net/unix").read_text())
        finally:
            child.kill()
    eventually(lambda: name not in Path("/proc/net/unix").read_text())


PARENTS = {
    "plain": [],
    "subreaper": [
        sys.executable,
        "-Sc",
        "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)\n"
        "os.execvp(sys.argv[1], sys.argv[1:])",
    ],
    "init": pytest.param(["unshare", "--pid", "--fork", "--mount-proc"], marks=AS_ROOT),
}


@pytest.mark.parametrize("options", [[], ["-v"]], ids=str)
@pytest.mark.parametrize("wrapper", PARENTS.values(), ids=PARENTS)
def test_the_program_gets_no_child_descriptor_or_signal(tmp_path, wrapper, options):
    """It looks when the sidecar has written its warning, and without -v has closed its pipe."""
    script = """if True:
        import os, signal
        input()
        try:
            print(os.waitpid(-1, os.WNOHANG))
        except ChildProcessError:
            print(sorted(os.listdir("/proc/self/fd")), signal.sigpending())
    """
    blocked = ["env", "--block-signal=CHLD"]
    command = [*wrapper, *blocked, *RUN, *options, "--model", tmp_path / "absent", sys.executable]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    script = "import os; os.close(2); os.open('/dev/null', os.O_WRONLY)\n" + script
    with subprocess.Popen([*command, "-Sc", script], text=True, **pipes) as process:
        # unshare keeps the pipe itself.
        has_end = not options and "unshare" not in wrapper
        assert (
            "cannot read ahead" in (process.stderr.read if has_end else process.stderr.readline)()
        )
        assert process.communicate("\n", timeout=60)[0] == "['0', '1', '2', '3'] set()\n"
