"""An idle copy costs nobody memory, and a head start leaves none behind that nobody wanted."""

import os
import subprocess
import sys
import textwrap
import time

import pytest
from rig import cuda, paths, stock
from rig.models import Model
from rig.mount import eventually
from rig.paths import MIB
from sanitizers import PYTHON_PRELOAD

ALLOCATE = """
import ctypes, sys
from rig import cuda
from rig.stock import *
gpu, size, made = cuda.Gpu(int(sys.argv[2])), int(sys.argv[3]), ctypes.c_uint64()
wide = ctypes.c_size_t(size)
if sys.argv[1] == "linked":
    result = ctypes.CDLL(None).cuMemAlloc_v2(ctypes.byref(made), wide)
elif sys.argv[1] == "cuMemCreate":
    where = (ctypes.c_int * 8)(1, 0, 1, int(sys.argv[2]))
    result = cuda.load().cuMemCreate(ctypes.byref(made), wide, where, ctypes.c_uint64(0))
elif sys.argv[1] == "cuMemAllocAsync":
    result = cuda.load().cuMemAllocAsync(ctypes.byref(made), wide, None)
else:
    result = function("cuMemAlloc", PER_THREAD)(ctypes.addressof(made), size, 0, None)
print(result)
"""


@pytest.fixture
def small_gpus(gpu, monkeypatch):
    """Two of 128 MiB, on which no other test has anything."""
    monkeypatch.setenv("WFS_FAKE_MACHINE", os.urandom(8).hex())
    monkeypatch.setenv("WFS_FAKE_MEMORY", str(128 * MIB))


def python(script, *arguments, command=(), **settings):
    preloaded = f"LD_PRELOAD={os.environ.get(PYTHON_PRELOAD, '')}"
    program = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    return subprocess.Popen(
        ["env", preloaded, *command, *program],
        cwd=paths.SUPPORT,
        stdout=subprocess.PIPE,
        text=True,
        **settings,
    )


def leave_idle(model, device="cuda:0", command=()):
    script = """
    import sys
    from rig import library
    checkpoint = library.call("checkpoint_open", None, sys.argv[1].encode())
    library.call("attach", checkpoint, sys.argv[2].encode(), 0, None, None)
    """
    with python(script, model.path, device, command=command) as process:
        assert process.wait() == 0


def names(service):
    return sorted(os.path.basename(copy["checkpoint"]) for copy in service.resident())


def allocate(how, gpu, size, command=(paths.CTL, "run", "--")):
    return int(python(ALLOCATE, how, gpu, size, command=command).communicate()[0])


@pytest.mark.fake_driver
@pytest.mark.parametrize("how", ["found", "linked", "cuMemCreate", "cuMemAllocAsync"])
def test_an_idle_copy_goes_when_a_program_needs_its_room(small_gpus, service, tmp_path, how):
    idle, kept, elsewhere = (Model(tmp_path, name, {"w": 32 * MIB}) for name in "abc")
    leave_idle(idle, "cuda:1")
    leave_idle(elsewhere, "cuda:0")
    service.ctl("load", kept.path, "--device", "cuda:1")
    assert allocate(how, 1, 40 * MIB) == 0 and len(names(service)) == 3
    assert allocate("found", 1, 80 * MIB, command=()) == cuda.OUT_OF_MEMORY
    assert allocate(how, 1, 80 * MIB) == 0 and names(service) == [kept.name, elsewhere.name]
    assert allocate(how, 1, 100 * MIB) == cuda.OUT_OF_MEMORY


@pytest.mark.fake_driver
def test_without_a_service_an_allocation_fails_as_ever(small_gpus, service):
    assert allocate("found", 0, 200 * MIB) == cuda.OUT_OF_MEMORY
    assert service.processes() == []


@pytest.mark.fake_driver
def test_the_oldest_idle_copy_goes_when_free_memory_runs_low(small_gpus, service, tmp_path):
    older, newer = (Model(tmp_path, name, {"w": 24 * MIB}) for name in "ab")
    daemon = service.serve()
    leave_idle(older)
    leave_idle(newer)
    script = """
    import sys
    from rig import cuda
    gpu = cuda.Gpu()
    with cuda.Memory(70 << 20):
        sys.stdin.read()
    """
    time.sleep(2)  # for the service to see how much was free before
    with python(script, stdin=subprocess.PIPE):
        eventually(lambda: names(service) == [newer.name])
    daemon.terminate()
    assert "the GPU's free memory ran low" in daemon.stderr.read().decode()


@pytest.mark.fake_driver
def test_a_copy_outlasts_the_memory_of_its_last_holder(small_gpus, service, tmp_path):
    script = """
    import sys, time
    from rig import cuda, library
    gpu = cuda.Gpu()
    checkpoint = library.call("checkpoint_open", None, sys.argv[1].encode())
    lease = library.call("attach", checkpoint, b"cuda:0", 0, None, None)
    with cuda.Memory(94 << 20):
        library.load().wfs_lease_release(lease)
        time.sleep(3)
    """
    model = Model(tmp_path, "model", {"w": 24 * MIB})
    with python(script, model.path) as process:
        assert process.wait() == 0
    assert names(service) == [model.name]


def test_a_service_that_a_program_starts_is_not_under_its_run(gpu, service, source, capfd):
    leave_idle(source.aligned, command=(paths.CTL, "run", "-v", "--"))
    assert names(service) == [source.aligned.name]
    assert "no copy to a GPU was seen" in capfd.readouterr().err


@pytest.fixture
def starting(gpu, service, monkeypatch):
    """Starts a program that names models and never loads them. It ends with its stdin."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    started = []

    def start(*models):
        stock.settle()
        command = [paths.CTL, "run", "-v", "--share", "--", "sh", "-c", "cat", "sh"]
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([*command, *(m.path for m in models)], **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def are_ready(service, count):
    return [copy["state"] for copy in service.resident()] == ["ready"] * count


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_head_start_that_nobody_has_used_ends_with_its_program(
    starting, service, source, is_killed
):
    program = starting(source.sharded, source.aligned)
    eventually(lambda: are_ready(service, 2))
    leave_idle(source.aligned)
    if is_killed:
        program.kill()
    program.communicate()
    eventually(lambda: names(service) == [source.aligned.name])
    assert service.status()["counters"]["loads"] == 2


def test_a_head_start_gives_way_to_a_copy_that_is_made_from_it(starting, service, source):
    starting(source.aligned)
    eventually(lambda: are_ready(service, 1))
    script = """
    import sys
    from rig import library
    checkpoint = library.call("checkpoint_open", None, sys.argv[1].encode())
    lease = library.call("claim_copy", checkpoint, b"cast", b"cuda:0", 0, None, None)
    library.call("lease_grow", lease, 1, 1)
    library.call("publish", lease, b"note", 4)
    """
    with python(script, source.aligned.path) as process:
        assert process.wait() == 0
    assert [copy["key"] for copy in service.resident()] == ["cast"]
    starting(source.aligned, source.sharded)
    eventually(lambda: are_ready(service, 2))
    assert names(service) == [source.aligned.name, source.sharded.name], "none is made again"


def test_a_head_start_takes_no_other_copys_memory(starting, service, source):
    daemon = service.serve("gpu_limit=12M")
    leave_idle(source.eights[0])
    starting(source.eights[1])
    while b"does not fit" not in daemon.stderr.readline():
        pass
    assert names(service) == [source.eights[0].name]


@pytest.mark.fake_driver
def test_a_head_start_never_guesses_among_gpus(starting, service, source, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    def says_why(seconds):
        program = starting(source.aligned)
        time.sleep(seconds)  # nothing shows when its head start is over
        return "there are several" in program.communicate()[1]

    assert any(map(says_why, (0.2, 2, 20)))
    assert service.processes() == []
