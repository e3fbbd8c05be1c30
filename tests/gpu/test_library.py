"""wfs_copy_to_gpu: in the caller's process, inside a mount or outside."""

import contextlib
import ctypes
import errno
import itertools
import json
import os
import subprocess

import pytest
from rig import cuda, library, paths
from rig.checks import counting, refused
from rig.ioctls import MAX_BUFFERS
from rig.library import Checkpoint, Piece
from rig.models import assert_same, image
from rig.mount import Fault
from rig.paths import MIB, SMALL_STEPS


def copy_and_check(path, expected, kind=cuda.Memory, options=""):
    with Checkpoint(path, options) as checkpoint, kind(len(expected) + 100) as memory:
        checkpoint.copy_whole(memory.address + 33)
        assert_same(memory.read(), image(memory.size, (33, expected)))


@pytest.fixture(params=["mounted", "unmounted"])
def path_of(request, bench):
    if request.param == "unmounted":
        return lambda model: model.path
    return bench.shared().checkpoint


@pytest.mark.parametrize("options", ["", "threads=3", "copy=staged", "pin"])
def test_inside_a_mount_the_library_copies_and_says_whose_options_count(
    bench, gpu, source, options, capfd
):
    mount = bench.shared(options)
    with counting(mount) as growth:
        copy_and_check(
            mount.checkpoint(source.mixed), source.mixed.layout(mount), options="verbose"
        )
    assert growth.gpu_copies == 0
    assert ("this process copies with its own" in capfd.readouterr().err) == bool(options)


@pytest.mark.skipif(os.geteuid() != 0, reason="hiding the source takes a mount namespace")
def test_a_client_that_cannot_reach_the_source_reads_through_the_mount(bench, gpu, source):
    mount = bench.shared()
    hiding = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', source.path]
    with counting(mount) as growth:
        checksum = bench.client(gpu.name, hiding).call("copy", mount.checkpoint(source.mixed))
    assert (checksum, growth.gpu_copies) == (source.mixed.checksum(mount), 0)


@pytest.mark.parametrize("options", ["", "copy=mapped", "pin", "io=direct,threads=3"])
def test_outside_a_mount_the_library_copies(bench, gpu, cached, options):
    for model in cached.mixed, cached.sharded, cached.small, cached.hollow:
        copy_and_check(model.path, model.layout(bench.shared()), options=options)


@pytest.mark.parametrize("kind", [cuda.PoolMemory, cuda.SegmentedMemory])
def test_memory_without_a_handle_is_filled_in_process(bench, gpu, source, path_of, kind):
    mount = bench.shared()
    with counting(mount) as growth:
        copy_and_check(path_of(source.mixed), source.mixed.layout(mount), kind)
    assert growth.gpu_copies == 0


def test_a_gpu_that_the_daemon_cannot_see_is_filled_in_process(bench, gpu, source):
    mount = bench.mount(env={"CUDA_VISIBLE_DEVICES": ""})
    copy_and_check(mount.checkpoint(source.mixed), source.mixed.layout(mount))


def test_more_pieces_and_buffers_than_one_request_holds(bench, gpu, source, path_of):
    entries = list(source.small.entries(bench.shared()).values())
    with contextlib.ExitStack() as stack, Checkpoint(path_of(source.small)) as checkpoint:
        buffers = [stack.enter_context(cuda.Memory(2 * MIB)) for _ in range(MAX_BUFFERS + 3)]
        pieces, placements = [], [[] for _ in buffers]
        for n, entry in enumerate(entries):
            which, at = n // 30, n % 30 * 4099
            pieces.append(Piece(entry["index"], 0, entry["size"], buffers[which].address + at))
            placements[which].append((at, source.small.tensors[entry["name"]]))
        checkpoint.copy(pieces)
        for buffer, placed in zip(buffers, placements, strict=True):
            assert_same(buffer.read(), image(buffer.size, *placed))


def test_a_bad_piece_is_refused_and_nothing_is_written(gpu, source, path_of):
    host = ctypes.create_string_buffer(100)
    with Checkpoint(path_of(source.aligned)) as checkpoint, cuda.Memory(2 * MIB) as memory:
        for piece in (
            Piece(2, 0, 1, memory.address),
            Piece(0, 2**64 - 1, 2, memory.address),
            Piece(0, 0, memory.size + 1, memory.address),
            Piece(0, 0, 100, ctypes.addressof(host)),
            Piece(0, 0, 100, 0),
        ):
            with refused(errno.EINVAL):
                checkpoint.copy([Piece(0, 0, 10, memory.address), piece])
        assert_same(memory.read(), image(memory.size))


def test_the_callers_context_is_left_as_it_was(gpu, source, path_of):
    with Checkpoint(path_of(source.mixed)) as checkpoint, cuda.Memory(checkpoint.size) as memory:
        for context in None, gpu.context:
            cuda.call("cuCtxSetCurrent", context)
            checkpoint.copy_whole(memory.address)
            assert cuda.ask(ctypes.c_void_p, "cuCtxGetCurrent") == context


@pytest.mark.fake_driver
def test_the_progress_callback_can_stop_a_copy(bench, gpu, source, control, monkeypatch):
    mount = bench.shared()
    with monkeypatch.context() as patch:
        patch.setenv("WEIGHTFS_TUNING", SMALL_STEPS)
        checkpoint = Checkpoint(mount.checkpoint(source.large))
    with checkpoint, cuda.Memory(checkpoint.size) as memory:
        with (
            Fault(control, "transfer", delay=100),
            refused(errno.ECANCELED),
        ):
            checkpoint.copy_whole(memory.address, lambda done, total: done > 0)
        assert memory.read()[-MIB:] == image(MIB)
        checkpoint.copy_whole(memory.address)
        assert_same(memory.read(), source.large.layout(bench.shared()))


def test_headroom_follows_the_limit_and_the_device(gpu):
    assert library.headroom(gpu.name, "gpu_limit=64M") == 64 * MIB
    with cuda.Memory(256 * MIB):
        lessened = library.headroom(gpu.name)
    assert library.headroom(gpu.name) > lessened > 0
    assert library.headroom("cuda:31") == library.HEADROOM_NONE


def test_without_a_gpu_there_is_no_headroom_and_no_attach(bench, source):
    client = bench.client(env={"CUDA_VISIBLE_DEVICES": ""})
    assert client.call("headroom", "cuda:0") == library.HEADROOM_NONE
    with refused(errno.ENODEV):
        client.call("attach", bench.shared().checkpoint(source.mixed), "cuda:0")


def test_bench_gives_figures_only_on_a_real_gpu(gpu, source, path_of):
    command = [paths.CTL, "bench", path_of(source.mixed), "--json", "--runs", "1"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    if cuda.has_real_gpu():
        assert json.loads(result.stdout)["ratio"] > 0
    else:
        assert "ratio" not in json.loads(result.stdout)


@pytest.mark.parametrize("options", ["", "copy=mapped", "io=direct"])
def test_allocations_that_touch_are_filled_one_by_one(bench, gpu, cached, options):
    expected = cached.large.layout(bench.shared())
    size = 2 * MIB
    with contextlib.ExitStack() as stack:
        buffers = [stack.enter_context(cuda.Memory(size)) for _ in range(12)]
        buffers.sort(key=lambda buffer: buffer.address)
        assert any(a.address + size == b.address for a, b in itertools.pairwise(buffers))
        for path in cached.large.path, bench.shared(options).checkpoint(cached.large):
            pieces = [
                Piece(library.LAYOUT, n * size, size, b.address) for n, b in enumerate(buffers)
            ]
            for buffer in buffers:
                buffer.clear()
            with Checkpoint(path, options) as checkpoint:
                checkpoint.copy(pieces)
            assert_same(b"".join(buffer.read() for buffer in buffers), expected[: 12 * size])


@pytest.mark.fake_driver
def test_a_gpu_without_virtual_memory_calls_is_still_filled(bench, gpu, source):
    mount = bench.mount()
    mount.fault("cuMemGetAllocationGranularity", error=cuda.NOT_SUPPORTED)
    copy_and_check(mount.checkpoint(source.mixed), source.mixed.layout(mount))
    with Checkpoint(mount.checkpoint(source.mixed)) as checkpoint, refused(errno.ENOTSUP, "shared"):
        checkpoint.attach(gpu.name)
