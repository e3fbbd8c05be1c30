"""Each test is a promise of docs/semantics.md, under the same name: what stalls, stalls alone.

No test times anything. What must not wait is given a generous limit, while the stall has none.
"""

import errno
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import sanitizers
from observe import PATIENCE, descriptors, eventually, read_elsewhere, threads
from stwriter import tensor, write, write_shards

W = tensor("U8", [300_001])


@pytest.fixture
def top(tmp_path):
    """A healthy directory with one checkpoint."""
    return write(tmp_path / "top/good.safetensors", {"w": W}).parent


@pytest.fixture
def client(build):
    """client("cat", path) starts a process, which the test need not end."""
    started = []

    def start(*command):
        env = os.environ | {"PYTHONPATH": str(build / "src/python")}
        if command[0] == sys.executable:
            env |= sanitizers.for_python(build)
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, env=env))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.stdout.close()


@pytest.fixture
def stalling(source, faultyfs, top, mount):
    """A mount whose bad.safetensors stalls at each read; `hits` counts those."""
    write(source / "bad.safetensors", {f"w{n}": W for n in range(70)})
    write(source / "deeper/bad.safetensors", {"w": W})
    (top / "bad.safetensors").symlink_to(faultyfs.path / "bad.safetensors")
    (top / "deeper").symlink_to(faultyfs.path / "deeper")
    mounted = mount(top)
    switch = source / "bad.safetensors.stall"
    switch.touch()
    os.link(switch, source / "deeper/bad.safetensors.stall")
    mounted.hits = lambda: switch.read_text().count("+")
    yield mounted
    for name in ("bad.safetensors.stall", "deeper/bad.safetensors.stall"):
        (source / name).unlink(missing_ok=True)


def assert_healthy(mounted, weightfsctl):
    assert read_elsewhere(mounted / "tensors/good.safetensors/w") == W.data
    assert b'"error": null' in read_elsewhere(mounted / "meta/good.safetensors.json")
    assert W.data in read_elsewhere(mounted / "aligned/good.safetensors")
    listing = subprocess.run(["ls", mounted / "tensors"], capture_output=True, timeout=PATIENCE)
    assert b"good.safetensors" in listing.stdout
    weightfsctl("load", mounted / "tensors/good.safetensors", "--device", "cpu")
    weightfsctl("check", mounted / "tensors/good.safetensors")
    weightfsctl("status", mounted)


@pytest.mark.parametrize("name", ["bad.safetensors", "folder", "README"])
def test_a_stalled_link_blocks_no_sibling(source, faultyfs, top, mount, weightfsctl, client, name):
    write(source / "bad.safetensors", {"w": W})
    write(source / "folder/bad.safetensors", {"w": W})
    (source / "README").write_bytes(W.data)
    mounted = mount(top, "refresh=0")
    faultyfs.process.send_signal(signal.SIGSTOP)
    (top / name).symlink_to(faultyfs.path / name)
    path = {"README": "aligned/README", "folder": "tensors/folder/bad.safetensors/w"}
    waiter = client("cat", mounted / path.get(name, "tensors/bad.safetensors/w"))
    assert_healthy(mounted, weightfsctl)
    assert waiter.poll() is None
    faultyfs.process.send_signal(signal.SIGCONT)
    assert waiter.communicate(timeout=PATIENCE)[0] == W.data


@pytest.mark.parametrize("name", ["model.safetensors.index.json", "model.bin"])
def test_stalled_content_blocks_no_sibling(source, faultyfs, mount, weightfsctl, client, name):
    write(source / "good.safetensors", {"w": W})
    write_shards(source, [{"a": tensor()}, {"w": W}])
    write(source / "model.bin", {"w": W})
    switch = source / f"{name}.stall"
    switch.touch()
    mounted = mount(faultyfs.path, "refresh=0.05")
    waiter = client("cat", mounted / "tensors" / name.removesuffix(".index.json") / "w")
    assert_healthy(mounted, weightfsctl)
    assert waiter.poll() is None
    assert switch.read_text() == "+"
    switch.unlink()
    assert waiter.communicate(timeout=PATIENCE)[0] == W.data


def test_a_stalled_pickle_blocks_no_file_beside_its_conversion(
    source, faultyfs, top, mount, client
):
    torch = pytest.importorskip("torch")
    (source / "m").mkdir()
    torch.save({"w": torch.frombuffer(bytearray(W.data), dtype=torch.uint8)}, source / "m/a.pt")
    (source / "m/config.json").write_text("{}")
    (source / "m/a.pt.stall").touch()
    (top / "m").symlink_to(faultyfs.path / "m")
    mounted = mount(top)
    waiter = client("cat", mounted / "aligned/m/a.safetensors")
    assert read_elsewhere(mounted / "aligned/m/config.json") == b"{}"
    assert waiter.poll() is None
    (source / "m/a.pt.stall").unlink()
    assert waiter.communicate(timeout=PATIENCE)[0].endswith(W.data)


def test_status_and_sigterm_work_when_all_of_source_stalls(faultyfs, mount, weightfsctl, client):
    mounted = mount(faultyfs.path, "refresh=0")
    faultyfs.process.send_signal(signal.SIGSTOP)
    waiter = client("ls", mounted / "tensors")
    status = json.loads(weightfsctl("status", "--json", mounted).stdout)
    assert status["source"] == str(faultyfs.path)
    mounted.process.terminate()
    # A request that the source took just as it stopped keeps the ended daemon from being reaped.
    state = Path(f"/proc/{mounted.process.pid}/stat")
    eventually(lambda: state.read_text().rpartition(")")[2].split()[0] == "Z")
    assert waiter.wait(PATIENCE) != 0
    faultyfs.process.send_signal(signal.SIGCONT)
    assert mounted.process.wait(PATIENCE) == 0


def test_any_number_of_clients_may_wait(stalling, weightfsctl, client):
    waiters = [client("ls", stalling / "tensors/deeper/bad.safetensors") for _ in range(300)]
    eventually(lambda: threads(stalling.process) > 300)
    assert_healthy(stalling, weightfsctl)
    for waiter in waiters:
        waiter.kill()
    assert {waiter.wait(PATIENCE) for waiter in waiters} == {-signal.SIGKILL}
    assert_healthy(stalling, weightfsctl)


WAITS = {
    "header": "os.listdir(tensors + '/deeper/bad.safetensors')",
    "lookup": "os.stat(tensors + '/deeper/bad.safetensors/w')",
    "read": "open(tensors + '/bad.safetensors/w0', 'rb').read()",
    "package, header": "weightfs.load(tensors + '/deeper', framework='dlpack')",
    "package, copy": "weightfs.load(tensors + '/bad.safetensors', framework='dlpack')",
    "package, attach": "weightfs.attach(tensors + '/bad.safetensors', framework='dlpack')",
}


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("wait", WAITS)
def test_a_waiting_client_can_be_ended(stalling, client, wait, ending):
    modules = "os, sys, weightfs" if "package" in wait else "os, sys"
    script = f"import {modules}; tensors = sys.argv[1]; {WAITS[wait]}"
    waiter = client(sys.executable, "-c", script, stalling / "tensors")
    eventually(stalling.hits)
    waiter.send_signal(ending)
    assert waiter.wait(PATIENCE) == -ending


def test_other_signals_interrupt_no_wait(source, stalling, client):
    script = """if True:
        import ctypes, signal, sys
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        opened = ctypes.CDLL(None).open(sys.argv[1].encode(), 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
        sys.exit(opened < 0)"""
    waiter = client(sys.executable, "-c", script, stalling / "tensors/deeper/bad.safetensors/w")
    eventually(stalling.hits)
    with pytest.raises(subprocess.TimeoutExpired):
        waiter.wait(1.5)
    (source / "deeper/bad.safetensors.stall").unlink()
    assert waiter.wait(PATIENCE) == 0


def test_killed_clients_leave_few_threads_behind(stalling, client):
    def kill_readers(numbers):
        readers = [client("cat", stalling / f"tensors/bad.safetensors/w{n}") for n in numbers]
        eventually(lambda: stalling.hits() >= len(numbers))
        with pytest.raises(subprocess.TimeoutExpired):
            readers[-1].wait(1)
        for reader in readers:
            reader.kill()
            reader.wait(PATIENCE)

    kill_readers(range(40))
    waiter = client("cat", stalling / "tensors/bad.safetensors/w40")
    with pytest.raises(subprocess.TimeoutExpired):
        waiter.wait(1.5)
    stuck = stalling.hits()
    kill_readers(range(41, 70))
    assert stalling.hits() == stuck


def test_evict_does_not_wait_for_a_stalled_load(source, stalling, weightfsctl, build, client):
    bad = stalling / "tensors/bad.safetensors"
    loader = client(build / "src/ctl/weightfsctl", "load", bad, "--device", "cpu")
    eventually(stalling.hits)
    loader.kill()
    loader.wait(PATIENCE)
    weightfsctl("load", stalling / "tensors/good.safetensors", "--device", "cpu")
    assert json.loads(weightfsctl("evict", "--all", "--json", stalling).stdout)["freed"]
    (source / "bad.safetensors.stall").unlink()
    eventually(lambda: not json.loads(weightfsctl("status", "--json", stalling).stdout)["resident"])


def test_sigterm_ends_a_daemon_whose_reads_stall(stalling, client):
    reader = client("cat", stalling / "tensors/bad.safetensors/w0")
    eventually(stalling.hits)
    stalling.process.terminate()
    assert stalling.process.wait(PATIENCE) == 0
    assert reader.wait(PATIENCE) != 0
    assert os.listdir(stalling) == []


def test_attach_without_descriptors_gives_an_error(top, mount, client):
    mounted = mount(top, "refresh=100")
    script = """if True:
        import sys, weightfs
        held = []
        try:
            while True:
                held.append(weightfs.attach(sys.argv[1], framework="dlpack"))
        except OSError as error:
            print(len(held), error.errno)"""
    room = descriptors(mounted.process) + 20
    resource.prlimit(mounted.process.pid, resource.RLIMIT_NOFILE, (room, room))
    output = client(sys.executable, "-c", script, mounted).communicate(timeout=PATIENCE)[0]
    held, code = map(int, output.split())
    assert held > 10 and code == errno.EMFILE


@pytest.mark.parametrize("socket", ["default", "given"])
def test_a_lazy_unmount_frees_the_mountpoint(top, mount, weightfsctl, tmp_path, socket):
    options = [f"socket={tmp_path}/leases"] if socket == "given" else []
    first = mount(top, *options)
    with open(first / "tensors/good.safetensors/w", "rb") as file:
        subprocess.run(["fusermount3", "-u", "-z", first], check=True)
        second = mount(top, *options, at=first.path)
        assert file.read() == W.data
    assert first.process.wait(PATIENCE) == 0
    assert os.path.exists(json.loads(weightfsctl("status", "--json", second).stdout)["socket"])


def test_a_live_mount_keeps_its_socket(top, mount, build, tmp_path):
    mount(top, f"socket={tmp_path}/leases")
    (tmp_path / "other").mkdir()
    command = [build / "src/fs/weightfs", top, tmp_path / "other", "-f", "-o"]
    result = subprocess.run(
        [*command, f"socket={tmp_path}/leases"], capture_output=True, timeout=PATIENCE
    )
    assert b"Address already in use" in result.stderr
