"""No call of ours waits for the program's kernels while it holds up the program's launches.

On a real GPU such a call hangs these programs. The fake driver reports it."""

import os
import subprocess
import sys
import textwrap

import pytest
from rig import cuda, paths, stock
from rig.fixtures import REAL
from rig.models import held_in_cache
from rig.mount import Fault
from rig.paths import MIB
from sanitizers import PYTHON_PRELOAD
from test_unpacking import pack, weights

PRELUDE = """
import os, sys, time, zlib
from rig import cuda, library, stock
from rig.spinner import Spinner
MIB = 1 << 20
gpu = cuda.Gpu()
spinner = Spinner()
path, options = sys.argv[1:]
checkpoint = library.Checkpoint(path, options)
memory = cuda.Memory(checkpoint.size)

def copy_repeatedly(size):
    length = min(checkpoint.size, 16 * MIB)
    piece = library.Piece(library.LAYOUT, 0, length, memory.address)
    checkpoint.copy([piece] * (size // length))
    checkpoint.copy_whole(memory.address)

def verify():
    import ctypes
    expected = ctypes.create_string_buffer(checkpoint.size)
    checkpoint.copy_whole(ctypes.addressof(expected), to="host")
    assert memory.read() == expected.raw

def await_condition(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
"""
# Long enough for the pages' release, and then for the side context's end to begin.
AFTER_RELEASE, AFTER_LINGER = 0.2, 0.7


def program(script, path, options="", tuning="side", wrapper=(), env=None):
    """What it says with WEIGHTFS_VERBOSE."""
    own = {"WEIGHTFS_TUNING": tuning, "WEIGHTFS_VERBOSE": "1"}
    command = [sys.executable, "-S", "-c", PRELUDE + textwrap.dedent(script), path, options]
    result = subprocess.run(
        ["env", f"LD_PRELOAD={os.environ.get(PYTHON_PRELOAD, '')}", *wrapper, *command],
        cwd=paths.SUPPORT,
        env=os.environ | own | (env or {}),
        capture_output=True,
        text=True,
        check=False,
        timeout=150,
    )
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    path = pack(tmp_path_factory.mktemp("packed"), {"w": ("BF16", weights("BF16", 8 * MIB))})
    with held_in_cache(path):
        yield path


def test_a_kernel_may_wait_for_a_launch_after_a_copy_under_run(gpu, cached):
    stock.settle()
    script = f"""
    address = stock.map_file(path)
    assert stock.function("cuMemcpyHtoDAsync")(memory.address, address, 32 * MIB, None) == 0
    spinner.spin_for({AFTER_LINGER})
    """
    assert "  mapped " in program(script, cached.large.path, wrapper=[paths.CTL, "run", "--"])


@pytest.mark.parametrize("tuning", ["side", "side,kernel"])
@pytest.mark.parametrize("options", ["copy=mapped", "copy=mapped,host_limit=16M", "pin"])
def test_a_kernel_may_wait_through_a_load_and_the_engines_end(gpu, cached, options, tuning):
    script = f"""
    with spinner:
        checkpoint.copy_whole(memory.address)
        time.sleep({AFTER_RELEASE})
        checkpoint.close()
    checkpoint = library.Checkpoint(path)
    verify()
    """
    assert "  mapped " in program(script, cached.large.path, options, tuning)


def test_a_kernel_may_wait_through_a_packed_load(gpu, packed):
    script = f"""
    with spinner:
        checkpoint.copy_whole(memory.address)
        time.sleep({AFTER_RELEASE})
    verify()
    """
    assert "decoded on the GPU" in program(script, packed)


def test_a_load_goes_on_while_the_side_contexts_end_waits_for_a_kernel(gpu, cached):
    script = f"""
    checkpoint.copy_whole(memory.address)
    memory.clear()
    with spinner:
        time.sleep({AFTER_LINGER + 0.3})
        checkpoint.copy_whole(memory.address)
    verify()
    """
    assert "could not be had" in program(script, cached.large.path, "copy=mapped")


def test_a_later_engine_takes_over_the_ring_of_one_that_was_freed(gpu, cached):
    script = """
    def resident():
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
    sizes = []
    with spinner:
        for _ in range(6):
            with library.Checkpoint(path, options) as other:
                other.copy_whole(memory.address)
            sizes.append(resident())
    assert sizes[-1] - sizes[1] < 32 * MIB, sizes
    verify()
    """
    assert "  staged " in program(script, cached.large.path, "copy=staged")


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_side_context_goes_soon_after_a_load_and_comes_again(gpu, cached, packed, is_packed):
    script = """
    for _ in range(2):
        before = gpu.free_memory()
        checkpoint.copy_whole(memory.address)
        assert gpu.free_memory() < before
        await_condition(lambda: gpu.free_memory() >= before - MIB)
        verify()
    """
    log = program(script, packed if is_packed else cached.large.path, "copy=mapped")
    assert log.count("  mapped ") == 2


@pytest.mark.fake_driver
@pytest.mark.parametrize("is_packed", [False, True])
def test_by_default_a_small_load_makes_no_context(control, gpu, cached, packed, is_packed):
    path = packed if is_packed else cached.large.path
    with Fault(control, "cuCtxCreate_v2") as made:
        log = program("checkpoint.copy_whole(memory.address); verify()", path, "threads=2", "")
        assert made.hits() == 0
    assert "would not repay" in log


@pytest.mark.parametrize("is_packed", [False, True])
def test_by_default_a_large_load_makes_one(gpu, cached, packed, is_packed):
    script = f"copy_repeatedly({(192 if is_packed else 512) * MIB}); verify()"
    log = program(script, packed if is_packed else cached.large.path, "threads=1", "")
    # A real one takes so long to make that these few bytes may all be staged meanwhile.
    is_coming = REAL and not is_packed and "which was being made" in log
    assert ("decoded on the GPU" if is_packed else "  mapped ") in log or is_coming


@pytest.mark.fake_driver
def test_with_processors_to_spare_a_load_is_staged_while_it_is_made(control, gpu, cached):
    with Fault(control, "cuCtxCreate_v2", delay=50):
        log = program("copy_repeatedly(1 << 30); verify()", cached.large.path, "threads=1", "")
    if "processors: 1\n" in log:
        pytest.skip("there is no processor to spare")
    assert "which was being made" in log and "  mapped " in log


@pytest.mark.fake_driver
@pytest.mark.parametrize("is_packed", [False, True])
def test_without_a_side_context_the_processor_does_all(control, gpu, cached, packed, is_packed):
    script = "checkpoint.copy_whole(memory.address); verify()"
    path = packed if is_packed else cached.large.path
    with Fault(control, "cuCtxCreate_v2", error=cuda.UNKNOWN) as refusal:
        logs = [program(script, path, "copy=mapped")]
        assert refusal.hits() == 1
        # Nor is one made where the program may need the room.
        logs.append(program(script, path, "copy=mapped", env={"WFS_FAKE_MEMORY": str(2048 * MIB)}))
        assert refusal.hits() == 1
    for log in logs:
        assert "could not be had" in log
        assert "  mapped " not in log and "decoded on the GPU" not in log


OPEN = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {}  Release Build  (me@a 9.1)\n"
PROPRIETARY = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {}  Sat Aug 19 01:15:15 UTC 2023\n"


@pytest.mark.parametrize(
    "text, is_mapped",
    [
        (PROPRIETARY.format("535.104.05"), False),
        (OPEN.format("565.77"), False),
        (PROPRIETARY.format("570.86.15"), True),
        (OPEN.format("1000.1"), True),
        ("NVRM version: unknown\nGCC version:  gcc version 600.2.0\n", False),
        (None, False),
    ],
)
def test_an_old_kernel_module_is_given_no_file_to_register(gpu, cached, tmp_path, text, is_mapped):
    version = tmp_path / "version"
    if text:
        version.write_text(text)
    env = {"WEIGHTFS_MODULE_VERSION_FILE": str(version)}
    script = "checkpoint.copy_whole(memory.address); verify()"
    log = program(script, cached.aligned.path, "copy=mapped", env=env)
    assert ("  mapped " in log, "not known to be 570" in log) == (is_mapped, not is_mapped)


@pytest.mark.fake_driver
def test_a_ring_that_cannot_be_pinned_is_said_once_without_being_asked(control, gpu, cached):
    script = "for _ in range(2): checkpoint.copy_whole(memory.address); verify()"
    with Fault(control, "cuMemHostRegister_v2", error=cuda.OUT_OF_MEMORY):
        log = program(script, cached.aligned.path, "copy=staged", env={"WEIGHTFS_VERBOSE": "0"})
    assert log.count("copies to the GPU will be several times slower") == 1
    assert "out of memory" in log
