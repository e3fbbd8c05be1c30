"""`weightfsctl run` accelerates a stock program's copies, and never changes a result."""

import ctypes
import errno
import mmap
import os
import re
import subprocess
import sys
import textwrap
import types

import pytest
from rig import cuda, library, paths, stock
from rig.checks import refused
from rig.models import Model, assert_same, cached_fraction, drop_cache
from rig.mount import Fault, eventually
from rig.paths import MIB
from sanitizers import PYTHON_PRELOAD

PRELUDE = """
import ctypes, mmap, os, shutil, sys, threading
from rig import cuda
from rig.stock import *
MIB = 1 << 20
gpu = cuda.Gpu()
path = sys.argv[1]
"""
DATA_START = mmap.PAGESIZE + 1  # in the file of a Model
AS_ROOT = pytest.mark.skipif(os.geteuid() != 0, reason="it takes a mount namespace")


def run(script, *arguments, wrapper=(), preload="", options=()):
    """How many copies were accelerated, and how many were left for each reason."""
    stock.settle()
    program = [sys.executable, "-S", "-c", PRELUDE + textwrap.dedent(script), *arguments]
    preloaded = f"LD_PRELOAD={os.environ.get(PYTHON_PRELOAD, '')} {preload}"
    result = subprocess.run(
        [*wrapper, "env", preloaded, paths.CTL, "run", "-v", *options, "--", *program],
        cwd=paths.SUPPORT,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    left = re.findall(r"left to the driver .* in (\d+) cop\w+: (.*)", result.stderr)
    return types.SimpleNamespace(
        accelerated=int(re.search(r"accelerated .* in (\d+) cop", result.stderr)[1]),
        left={reason: int(count) for count, reason in left},
        log=result.stderr,
    )


def assert_counts(found, accelerated, **left):
    """Each keyword is some words of a reason."""
    assert (found.accelerated, len(found.left)) == (accelerated, len(left)), found.log
    for words, count in left.items():
        assert [n for why, n in found.left.items() if words.replace("_", " ") in why] == [count]


@pytest.fixture
def model(gpu, tmp_path):
    return Model(tmp_path, "model", {"w": 8 * MIB})


@pytest.fixture
def other(tmp_path):
    return Model(tmp_path, "other", {"w": 8 * MIB})


def test_every_kind_of_copy_from_either_kind_of_mapping_is_accelerated(gpu, cached):
    script = """
    for flags in mmap.MAP_PRIVATE, mmap.MAP_SHARED:
        address = map_file(path, flags, offset=2 * mmap.PAGESIZE)
        for n, name in enumerate(["", "Async", "HtoD", "HtoDAsync"]):
            check(address + n * 15 * MIB + n, 3 * MIB + n, "cuMemcpy" + name)
    check(address + 5, 63 * MIB)
    with cuda.Memory(MIB) as memory:
        cuda.call("cuMemcpyHtoD_v2", memory.address, address, MIB)
        linked = ctypes.CDLL(None).cuMemcpyHtoD_v2
        assert linked(*map(ctypes.c_size_t, (memory.address, address + 1, MIB))) == 0
        assert memory.read() == ctypes.string_at(address + 1, MIB)
    """
    assert_counts(run(script, cached.large.path), 11)


def test_what_is_no_checkpoint_goes_to_the_driver(model, tmp_path):
    (tmp_path / "tokens.bin").write_bytes(model.tensors["w"])
    script = """
    check(map_file(path), MIB - 1)
    own = ctypes.create_string_buffer(b"x" * 2 * MIB)
    check(ctypes.addressof(own), 2 * MIB)
    check(map_file(sys.argv[2]), 2 * MIB)
    check(cuda.ask(ctypes.c_void_p, "cuMemHostAlloc", MIB, 0), MIB)
    shared = mmap.mmap(-1, MIB)
    check(ctypes.addressof(ctypes.c_char.from_buffer(shared)), MIB)
    """
    found = run(script, model.path, tmp_path / "tokens.bin")
    assert_counts(found, 0, under_1=1, itself=1, no_safetensors=1, pinned=1, shared_memory=1)


def test_pages_that_the_program_has_written_arrive_as_it_wrote_them(model):
    script = """
    address = map_file(path)
    check(address, 8 * MIB)
    ctypes.memset(address + 4 * MIB + 17, 0, 100)
    for start, length in (0, 8 * MIB), (0, 4 * MIB + 18), (4 * MIB + mmap.PAGESIZE - 1, 2 * MIB):
        check(address + start, length)
    check(address, 4 * MIB)
    check(address + 4 * MIB + mmap.PAGESIZE, 2 * MIB)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), 8 * MIB, mmap.PROT_READ) == 0
    check(address, 8 * MIB)
    """
    assert_counts(run(script, model.path), 3, itself=4)


@pytest.mark.parametrize(
    "change, accelerated",
    [
        ("os.unlink(path)", 1),
        ("os.rename(sys.argv[2], path)", 1),
        ("os.rename(sys.argv[2], path + ' (deleted)'); os.unlink(path)", 1),
        ("os.rename(path, path + '.moved'); os.rename(sys.argv[2], path)", 2),
    ],
)
def test_a_file_replaced_or_deleted_after_it_was_mapped_keeps_its_bytes(
    model, other, change, accelerated
):
    script = f"""
    address = map_file(path)
    expected = upload(address, 8 * MIB)
    assert expected == open(path, "rb").read(8 * MIB)
    {change}
    settle()
    assert upload(address, 8 * MIB) == expected
    """
    assert run(script, model.path, other.path).accelerated == accelerated


def test_a_file_written_again_in_place_gives_its_new_bytes_whatever_its_time_says(model, other):
    script = """
    address, before = map_file(path), os.stat(path)
    check(address, 8 * MIB)
    shutil.copyfile(sys.argv[2], path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for _ in range(2):
        assert upload(address, 8 * MIB) == open(sys.argv[2], "rb").read(8 * MIB)
        settle()
    """
    assert run(script, model.path, other.path).accelerated >= 2


def test_an_address_that_is_mapped_again_gives_what_is_there_now(model, other):
    script = """
    address = map_file(path, length=4 * MIB)
    check(address, 4 * MIB)
    check(map_file(sys.argv[2], length=4 * MIB, at=address), 4 * MIB)
    check(map_file(sys.argv[2], offset=mmap.PAGESIZE, length=4 * MIB, at=address), 4 * MIB)
    map_file(path, length=MIB, at=address + MIB)
    check(address, 4 * MIB)
    """
    assert_counts(run(script, model.path, other.path), 3, several_mappings=1)


def test_an_address_that_held_the_programs_own_bytes_is_accelerated_once_it_maps_a_file(model):
    script = """
    import time
    address = map_file(path, length=4 * MIB)
    for value in range(3):
        ctypes.memset(address, value, 4 * MIB)
        check(address, 4 * MIB)
    map_file(path, length=4 * MIB, at=address)
    check(address, 3 * MIB)
    time.sleep(0.11)
    check(address, 4 * MIB)
    """
    assert_counts(run(script, model.path), 2, itself=3)


@pytest.mark.parametrize(
    "stream, flags", [("stream()", 0), ("None", 0), ("None", stock.PER_THREAD)]
)
def test_a_copy_takes_its_place_on_the_callers_stream(model, stream, flags):
    script = f"""
    address, on = map_file(path), {stream}
    with cuda.Memory(64 * MIB) as memory:
        cuda.call("cuMemsetD8Async", memory.address, 1, 64 * MIB, on or {flags} or None)
        copy = function("cuMemcpyHtoDAsync", {flags})
        assert copy(memory.address + 56 * MIB, address, 8 * MIB, on) == 0
        cuda.call("cuMemsetD8Async", memory.address + 56 * MIB, 2, 10, on or {flags} or None)
        cuda.call("cuCtxSynchronize")
        copied = ctypes.string_at(address + 10, 8 * MIB - 10)
        assert memory.read() == b"\\1" * 56 * MIB + b"\\2" * 10 + copied
    """
    found = run(script, model.path)
    assert found.accelerated + found.left.get("the stream was busy", 0) == 1


def test_a_copy_into_a_graph_is_captured_and_not_made(model):
    script = """
    address, on = map_file(path), stream()
    with cuda.Memory(8 * MIB) as memory:
        cuda.call("cuStreamBeginCapture_v2", on, 0)
        assert function("cuMemcpyHtoDAsync")(memory.address, address, 8 * MIB, on) == 0
        cuda.call("cuStreamEndCapture", on, ctypes.byref(ctypes.c_void_p()))
        assert memory.read() == bytes([memory.GUARD]) * 8 * MIB
    """
    assert_counts(run(script, model.path), 0, graph=1)


def test_a_copy_that_the_driver_refuses_is_still_refused(model):
    script = """
    with cuda.Memory(2 * MIB) as memory:
        assert function("cuMemcpyHtoDAsync")(memory.address + 1, map_file(path), 2 * MIB, None)
        assert memory.read() == bytes([memory.GUARD]) * 2 * MIB
    """
    assert_counts(run(script, model.path), 0, passes_the_end=1)


def test_several_threads_copy_at_once(gpu, cached):
    script = """
    from concurrent.futures import ThreadPoolExecutor
    address = map_file(path)
    with ThreadPoolExecutor(4, initializer=gpu.enter) as pool:
        list(pool.map(lambda n: check(address + n * 2 * MIB + n, 3 * MIB), range(30)))
    """
    found = run(script, cached.large.path)
    assert found.accelerated + found.left.get("the stream was busy", 0) == 30 and found.accelerated


@pytest.mark.unsanitized("a forked child may find its allocator locked")
def test_children_that_fork_or_exec_are_accelerated_and_counted(model):
    script = f"""
    import subprocess
    check(map_file(path), 8 * MIB)
    if not os.fork():
        sys.exit(0)
    assert os.wait()[1] == 0
    child = '''
    from rig.stock import *
    address = map_file({str(model.path)!r})
    if not os.fork():
        cuda.Gpu()
        check(address, 1 << 20)
        os._exit(0)
    assert os.wait()[1] == 0
    '''
    subprocess.run([sys.executable, "-S", "-c", child], check=True)
    check(map_file(path), 8 * MIB)
    """
    assert_counts(run(script, model.path), 3)


def test_a_preload_that_is_set_already_stays_and_finds_what_follows_it(model):
    script = """
    check(map_file(path), 8 * MIB)
    assert ctypes.CDLL(None).getpriority(0, 0) == 100 + int(sys.argv[2])
    """
    neighbour = paths.BUILD / "tests/faulty/libneighbour.so"
    priority = str(os.getpriority(os.PRIO_PROCESS, 0))
    assert_counts(run(script, model.path, priority, preload=neighbour), 1)
    assert_counts(run(script, model.path, priority, preload=f"{paths.PRELOAD} {neighbour}"), 1)


def test_another_hooking_library_sees_every_call_that_it_would_have(model):
    """It follows us if it is in /etc/ld.so.preload."""
    script = """
    linked, found, address = ctypes.CDLL(None), ctypes.c_void_p(), map_file(path)
    linked.find_as_linked(b"cuMemAlloc", ctypes.byref(found))
    assert ctypes.CFUNCTYPE(ctypes.c_int)(found.value)() == cuda.OUT_OF_MEMORY
    assert ctypes.c_int.in_dll(linked, "limiter_allocations").value == 2, "and once more"
    check(address, 8 * MIB)
    with cuda.Memory(MIB) as memory:
        arguments = [*map(ctypes.c_size_t, (memory.address, address, 9))]
        assert [linked.copy_as_linked(*arguments) for _ in range(2)] == [0, 0]
    assert ctypes.c_int.in_dll(linked, "limiter_copies").value == 2
    """
    preload = f"{paths.PRELOAD} {paths.BUILD}/tests/faulty/liblimiter.so"
    assert_counts(run(script, model.path, preload=preload), 1, under_1=2)


def test_options_reach_the_engine_of_every_process(model):
    script = """
    import subprocess
    child = "from rig.stock import *; cuda.Gpu(); check(map_file(%r), 8 << 20)" % path
    subprocess.run([sys.executable, "-S", "-c", child], check=True)
    """
    found = run(script, model.path, options=["-o", "verbose", "-o", "copy=staged"])
    assert found.accelerated == 1 and "copy= or io= says so" in found.log


LOCKING = """
    import fcntl, struct, time
    def is_locked(file):
        asked = struct.pack("hhqqi", fcntl.F_WRLCK, 0, 0, 0, 0)
        return fcntl.fcntl(file, fcntl.F_OFD_GETLK, asked)[0] != fcntl.F_UNLCK
    def descriptors(name):
        count = 0
        for fd in os.listdir("/proc/self/fd"):
            try:
                count += os.readlink(f"/proc/self/fd/{fd}").startswith(name)
            except FileNotFoundError:  # it was closed meanwhile
                pass
        return count
    def unmap(address):
        assert ctypes.CDLL(None).munmap(ctypes.c_void_p(address), os.path.getsize(path)) == 0
    def wait_until_closed(name, left=0):
        deadline = time.monotonic() + 20
        while descriptors(name) > left:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    """


@pytest.mark.parametrize("options", ["io=auto", "io=direct"])
def test_the_programs_locks_outlast_its_copies_and_its_mappings(model, other, tmp_path, options):
    (tmp_path / "table.db").write_bytes(model.tensors["w"])
    drop_cache(model.path)
    script = f"""{LOCKING}
    mapped, database, unlocked = map(map_file, sys.argv[1:])
    locked = [open(name) for name in sys.argv[1:3]]
    for file in locked:
        fcntl.lockf(file, fcntl.LOCK_SH)
    for address in mapped, database, unlocked:
        check(address, 8 * MIB)
    unmap(mapped)
    unmap(unlocked)
    wait_until_closed(sys.argv[3])
    assert all(map(is_locked, locked))
    locked[0].close()
    wait_until_closed(path)
    """
    found = run(script, model.path, tmp_path / "table.db", other.path, options=["-o", options])
    assert_counts(found, 2, no_safetensors=1)


def test_a_locked_file_that_keeps_changing_costs_one_descriptor(model):
    script = f"""{LOCKING}
    address, file = map_file(path), open(path)
    fcntl.lockf(file, fcntl.LOCK_SH)
    for second in range(10):
        os.utime(path, (second, second))
        settle()
        check(address, MIB)
    assert is_locked(file) and descriptors(path) == 2
    """
    run(script, model.path, preload=paths.BUILD / "tests/faulty/libslowlocks.so")


@pytest.mark.unsanitized("a forked child may find its allocator locked")
def test_a_file_is_opened_once_and_kept_neither_deleted_nor_by_a_child(model):
    script = f"""{LOCKING}
    libc, address = ctypes.CDLL(None), map_file(path)
    watch, opened, closed = libc.inotify_init(), 0x20, 0x10
    libc.inotify_add_watch(watch, path.encode(), opened | closed)
    for n in range(4):
        check(address + n * MIB, 2 * MIB)
        time.sleep(0.06)
    assert [event[1] for event in struct.iter_unpack("iIII", os.read(watch, 4096))] == [opened]
    if not os.fork():
        os._exit(descriptors(path))
    assert os.wait()[1] == 0
    os.unlink(path)
    wait_until_closed(path)
    """
    assert_counts(run(script, model.path), 4)


def test_many_mapped_files_take_few_descriptors(gpu, tmp_path):
    models = [Model(tmp_path, f"shard{n}", {"w": MIB}) for n in range(24)]
    script = f"""{LOCKING}
    for name in sys.argv[1:]:
        check(map_file(name), MIB)
    wait_until_closed(os.path.dirname(path) + "/shard", left=16)
    """
    assert_counts(run(script, *(model.path for model in models)), 24)


def test_after_a_reset_of_the_gpu_the_driver_copies(model):
    script = """
    address = map_file(path)
    check(address, 8 * MIB)
    cuda.call("cuDevicePrimaryCtxReset_v2", 0)
    cuda.Gpu()
    check(address, 8 * MIB)
    """
    assert_counts(run(script, model.path), 1, reset=1)


def test_a_file_that_is_not_cached_is_accelerated_and_left_in_the_cache(model):
    drop_cache(model.path)
    script = f"""
    assert upload(map_file(path) + {DATA_START}, 8 * MIB) == open(path, "rb").read()[{DATA_START}:]
    """
    assert_counts(run(script, model.path), 1)
    drop_cache(model.path)
    run("upload(map_file(path), 8 * MIB)", model.path)
    assert cached_fraction(model.path) > 0.9


@pytest.mark.fake_driver
def test_tensor_by_tensor_each_part_of_the_file_is_registered_once(gpu, cached, control):
    script = """
    address = map_file(path)
    with cuda.Memory(4 * MIB) as memory:
        for n in 7, 3, 0, 15, 8, 9, 1, 2, 14:
            function("cuMemcpyHtoDAsync")(memory.address, address + n * 4 * MIB + 9, 4 * MIB, None)
    """
    with (
        Fault(control, "cuMemHostUnregister") as releases,
        Fault(control, "cuMemHostRegister_v2") as registrations,
    ):
        assert_counts(run(script, cached.large.path), 9)
        # On a busy machine, a pause between two copies may be long enough for a release.
        assert 3 <= registrations.hits() <= 3 + releases.hits() < 9


@pytest.mark.fake_driver
@pytest.mark.parametrize("point", ["cuStreamCreate", "cuEventCreate", "cuEventRecord"])
def test_where_the_engine_fails_the_driver_copies(model, control, point):
    with Fault(control, point, error=cuda.UNKNOWN):
        assert_counts(run("check(map_file(path), 8 * MIB)", model.path), 0, CUDA_failed=1)


@AS_ROOT
def test_a_mapping_that_a_write_has_left_in_an_overlays_lower_layer_keeps_its_bytes(
    model, other, tmp_path_factory
):
    top = tmp_path_factory.mktemp("overlay")
    mounting = f"""cd {top} && mount -t tmpfs none . && cd {top} && mkdir up work all &&
        mount -t overlay -o lowerdir={model.path.parent},upperdir=up,workdir=work none all &&
        cd {paths.SUPPORT} && exec "$@" """
    wrapper = ["unshare", "-m", "sh", "-c", mounting, "sh"]
    if subprocess.run([*wrapper, "true"], check=False).returncode:
        pytest.skip("this kernel cannot mount an overlay")
    script = """
    address = map_file(path)
    check(address, 8 * MIB)
    shutil.copyfile(sys.argv[2], path)
    settle()
    check(address, 8 * MIB)
    """
    found = run(script, top / "all" / model.name, other.path, wrapper=wrapper)
    assert (found.accelerated, len(found.left)) == (1, 1)


@pytest.fixture
def misaligned(gpu, tmp_path):
    """F32 tensors at odd offsets, which aligned/ also puts in another order."""
    return Model(tmp_path, "odd", {"a": 3 * MIB + 4, "b": 4 * MIB, "c": 4096}, dtype="F32")


TENSORS_OF = """
    import json, struct
    with open(path, "rb") as file:
        length = struct.unpack("<Q", file.read(8))[0]
        header = json.loads(file.read(length))
    address = map_file(path) + 8 + length
    def tensor(name):
        start, end = header[name]["data_offsets"]
        return upload(address + start, end - start)
    """


@pytest.mark.parametrize("name", ["misaligned", "model"])
def test_under_aligned_no_tensor_is_read_through_the_mount(bench, request, name):
    model = request.getfixturevalue(name)
    mount = bench.mount(source=model.path.parent)
    for tensor, data in model.tensors.items():
        (mount.home / tensor).write_bytes(data)
    script = f"""{TENSORS_OF}
    for name in header:
        assert tensor(name) == open(f"{mount.home}/{{name}}", "rb").read()
    """
    run(TENSORS_OF + "upload(address, MIB)", mount.path / "aligned" / model.name)
    for_the_header = mount.stats().read_bytes
    assert_counts(run(script, mount.path / "aligned" / model.name), len(model.tensors))
    assert mount.stats().read_bytes == for_the_header <= 2 * MIB


def test_under_aligned_a_packed_tensor_is_not_read_through_the_mount(bench, misaligned, tmp_path):
    subprocess.run([paths.CTL, "pack", misaligned.path, tmp_path / "packed"], check=True)
    mount = bench.mount(source=tmp_path / "packed")
    for tensor, data in misaligned.tensors.items():
        (mount.home / tensor).write_bytes(data)
    script = f"""{TENSORS_OF}
    for name in [*header, *header]:
        assert tensor(name) == open(f"{mount.home}/{{name}}", "rb").read()
    """
    assert_counts(run(script, mount.path / "aligned" / misaligned.name), 6)
    assert mount.stats().read_bytes <= 2 * MIB


def test_under_aligned_pieces_in_any_order_and_of_two_files_are_their_own(bench, misaligned, other):
    mount = bench.mount(source=misaligned.path.parent)
    script = """
    import random
    pick = random.Random(0)
    addresses = [map_file(name) for name in sys.argv[1:]]
    for _ in range(60):
        check(pick.choice(addresses) + pick.randrange(8192, 6 * MIB), MIB)
    """
    found = run(script, *(mount.path / "aligned" / model.name for model in (misaligned, other)))
    assert_counts(found, 60)


def test_under_aligned_a_copy_may_span_tensors_but_not_the_header(bench, misaligned):
    mount = bench.mount(source=misaligned.path.parent)
    script = """
    address = map_file(path)
    check(address + 4096, os.path.getsize(path) - 4096)
    check(address, 2 * MIB)
    """
    assert_counts(run(script, mount.path / "aligned" / misaligned.name), 1, mount_makes=1)


@pytest.mark.parametrize("refresh", [0, 100])
def test_under_aligned_a_replaced_source_leaves_the_mapping_its_bytes(
    bench, misaligned, tmp_path_factory, refresh
):
    sizes = {name: len(data) for name, data in misaligned.tensors.items()}
    newer = Model(tmp_path_factory.mktemp("newer"), "odd", sizes, seed=1, dtype="F32")
    mount = bench.mount(f"refresh={refresh}", source=misaligned.path.parent)
    script = f"""{TENSORS_OF}
    before = tensor("b")
    os.rename(sys.argv[2], sys.argv[3])
    settle()
    assert tensor("b") == before
    """
    found = run(script, mount.path / "aligned" / misaligned.name, newer.path, misaligned.path)
    assert (found.accelerated, len(found.left)) == (1, 1)


def test_under_aligned_locks_on_the_file_and_on_its_source_stay(bench, misaligned):
    mount = bench.mount(source=misaligned.path.parent)
    script = f"""{LOCKING}
    address = map_file(path)
    locked = [open(name) for name in sys.argv[1:]]
    for file in locked:
        fcntl.lockf(file, fcntl.LOCK_SH)
    for _ in range(2):
        upload(address + 4096, 2 * MIB)
    assert all(map(is_locked, locked))
    unmap(address)
    for file in locked:
        file.close()
        wait_until_closed(file.name)
    """
    assert_counts(run(script, mount.path / "aligned" / misaligned.name, misaligned.path), 2)


@AS_ROOT
def test_under_aligned_a_source_out_of_reach_is_read_through_the_mount(bench, misaligned):
    mount = bench.mount(source=misaligned.path.parent)
    hiding = 'mount -t tmpfs none "$0" && exec "$@"'
    wrapper = ["unshare", "-m", "sh", "-c", hiding, misaligned.path.parent]
    path = mount.path / "aligned" / misaligned.name
    found = run("check(map_file(path) + 4096, 2 * MIB)", path, wrapper=wrapper)
    assert_counts(found, 0, cannot_reach=1)


def test_the_function_copies_or_says_why_not(model):
    stock.settle()
    address = stock.map_file(model.path) + DATA_START
    engine = library.call("engine_new", None)
    with cuda.Memory(8 * MIB) as memory:
        library.call("copy_from_mapping", engine, memory.address, address, 8 * MIB, None)
        assert_same(memory.read(), model.tensors["w"])
        with refused(errno.ENOTSUP, "under 1 MiB"):
            library.call("copy_from_mapping", engine, memory.address, address, 100, None)
        host = ctypes.create_string_buffer(MIB)
        with refused(errno.EINVAL, "not GPU memory"):
            library.call("copy_from_mapping", engine, host, address, MIB, None)
    library.load().wfs_engine_unref(engine)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one processor reads nothing ahead")
@pytest.mark.parametrize(
    "options, least, most", [(None, 0.33, 0.7), (b"copy=mapped,io=direct", 0, 0.2)]
)
def test_what_follows_a_tensor_that_was_not_cached_is_read_ahead_as_far_as_io_allows(
    gpu, tmp_path, options, least, most
):
    model = Model(tmp_path, "long", {"w": 192 * MIB})
    drop_cache(model.path)
    stock.settle()
    address = stock.map_file(model.path) + DATA_START
    engine = library.call("engine_new", options)
    with cuda.Memory(8 * MIB) as memory:
        library.call("copy_from_mapping", engine, memory.address, address, 8 * MIB, None)
        assert_same(memory.read(), model.tensors["w"][: 8 * MIB])
    # The engine's end would stop the reading.
    eventually(lambda: least < cached_fraction(model.path))
    library.load().wfs_engine_unref(engine)
    assert cached_fraction(model.path) < most
