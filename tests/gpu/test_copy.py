"""WFS_IOC_GPU_COPY puts the right bytes in the right place on every path, and nothing elsewhere."""

import contextlib
import errno
import os
import random
from pathlib import Path

import pytest
from rig import cuda
from rig.checks import copy_ranges, copy_whole, counting, device_of, refused
from rig.ioctls import MAX_BUFFERS, MAX_PIECES, THIS, Piece
from rig.models import assert_same, image
from rig.mount import eventually, has_ended
from rig.paths import CHUNK, MIB, MIN_MAPPED, STAGED_CHUNKS

PATHS = {
    "staged": ("copy=staged", ""),
    "mapped": ("copy=mapped", ""),
    "pinned": ("pin", ""),
    "kernel": ("pin", "kernel"),
}


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


@pytest.fixture
def mount(bench, path, gpu, cached):
    return bench.shared(*PATHS[path])


def assert_path(path, gpu, growth, lengths):
    long = sum(length for length in lengths if length >= MIN_MAPPED)
    mapped = 0 if path == "staged" else long
    assert (growth.mapped_bytes, growth.staged_bytes) == (mapped, sum(lengths) - mapped)
    if not gpu.uses_host_page_tables:
        assert growth.kernel_bytes == (mapped if path == "kernel" else 0)


def test_lengths_around_every_chunk_boundary(mount, path, gpu, source):
    for boundary in (4096, *STAGED_CHUNKS, 2 * CHUNK, 3 * CHUNK):
        for length in boundary - 1, boundary, boundary + 1:
            growth = copy_ranges(mount, source.mixed, "long", gpu, [(3, length, 5)])
            assert_path(path, gpu, growth, [length])


def test_ranges_that_start_and_end_around_the_files_chunks(mount, path, gpu, source):
    edge = CHUNK - source.mixed.entries(mount)["long"]["source_offset"]
    steps = (-4097, -4096, -1, 0, 1, 4095, 4096)
    ranges = [(edge + step, MIN_MAPPED + 1, 1) for step in steps]
    ranges += [(edge + step - MIN_MAPPED, MIN_MAPPED, 0) for step in steps]
    growth = copy_ranges(mount, source.mixed, "long", gpu, ranges)
    assert_path(path, gpu, growth, [length for _, length, _ in ranges])


def test_a_full_batch_of_random_ranges(mount, path, gpu, source):
    pick = random.Random(1)
    size = len(source.mixed.tensors["long"])
    lengths = [pick.randrange(1 << pick.randrange(21)) for _ in range(MAX_PIECES)]
    ranges = [(pick.randrange(size - n + 1), n, pick.randrange(16)) for n in lengths]
    assert_path(path, gpu, copy_ranges(mount, source.mixed, "long", gpu, ranges), lengths)


@pytest.mark.parametrize("name", ["mixed", "aligned", "sharded", "small", "hollow", "large"])
def test_a_whole_checkpoint_has_zeros_between_its_tensors(mount, path, gpu, source, name):
    model = getattr(source, name)
    growth = copy_whole(mount, model, gpu)
    long = sum(len(data) for data in model.tensors.values() if len(data) >= MIN_MAPPED)
    # A window takes in the small neighbours of a long tensor, and may leave a sliver of it.
    assert growth.mapped_bytes == 0 if path == "staged" or not long else growth.mapped_bytes > 0
    assert path == "staged" or growth.mapped_bytes > long - MIN_MAPPED
    assert growth.mapped_bytes + growth.staged_bytes >= sum(map(len, model.tensors.values()))


def test_a_window_of_the_layout_may_start_in_a_gap(mount, gpu, source):
    expected = source.mixed.layout(mount)[1010:-3]
    with mount.open(source.mixed) as node, cuda.Memory(len(expected) + 100) as memory:
        piece = Piece(THIS, 0, 1010, len(expected), 7)
        node.send(node.copy_request(device_of(gpu), [memory.handle()], [piece]))
        assert_same(memory.read(), image(memory.size, (7, expected)))


def test_each_tensor_of_a_batch_may_have_a_buffer_of_its_own(mount, gpu, source):
    entries = list(source.mixed.entries(mount).values())
    entries += [entries[0]] * (MAX_BUFFERS - len(entries))
    with contextlib.ExitStack() as stack, mount.open(source.mixed) as node:
        buffers = [stack.enter_context(cuda.Memory(e["size"] + 20)) for e in entries]
        pieces = [Piece(e["index"], i, 0, e["size"], 9) for i, e in enumerate(entries)]
        request = node.copy_request(device_of(gpu), [b.handle() for b in buffers], pieces[::-1])
        assert node.send(request).done == sum(e["size"] for e in entries)
        for entry, buffer in zip(entries, buffers, strict=True):
            expected = source.mixed.tensors[entry["name"]]
            assert_same(buffer.read(), image(buffer.size, (9, expected)))


def test_an_empty_tensor_writes_nothing(mount, path, gpu, source):
    assert_path(path, gpu, copy_ranges(mount, source.mixed, "empty", gpu, [(0, 0, 3)]), [0])


def test_a_copy_may_end_on_the_last_byte_of_its_allocation(mount, gpu, source):
    data = source.mixed.tensors["mid"]
    with mount.open(source.mixed, "mid") as node, cuda.Memory(2 * MIB) as memory:
        piece = Piece(THIS, 0, 0, len(data), memory.size - len(data))
        node.send(node.copy_request(device_of(gpu), [memory.handle()], [piece]))
        assert_same(memory.read(), image(memory.size, (piece.to, data)))


def test_done_says_where_to_go_on(mount, gpu, source):
    expected = source.mixed.layout(mount)
    done = CHUNK + 13
    with mount.open(source.mixed) as node, cuda.Memory(len(expected)) as memory:
        request = node.whole_request(device_of(gpu), memory)
        request.done = done
        assert node.send(request).done == len(expected)
        assert_same(memory.read(), image(memory.size, (done, expected[done:])))


def test_four_client_processes_copy_at_once(bench, gpu, cached):
    clients = [bench.client(gpu.name) for _ in range(4)]
    models = [cached.large, cached.large, cached.mixed, cached.small]
    for client in clients:
        client.receive()
    for options in PATHS.values():
        mount = bench.shared(*options)
        with counting(mount) as growth:
            for client, model in zip(clients, models, strict=True):
                client.send("copy_by_daemon", mount.checkpoint(model))
            found = [client.receive() for client in clients]
        assert found == [model.checksum(mount) for model in models]
        assert growth.gpu_copies >= len(clients)


def test_the_handle_is_closed_before_the_reply(bench, gpu, source):
    mount = bench.shared()
    copy_whole(mount, source.large, gpu)
    with mount.open(source.mixed) as node, cuda.Memory(128 * MIB) as memory:
        node.send(node.whole_request(device_of(gpu), memory))
        while_allocated = gpu.free_memory()
    assert gpu.free_memory() - while_allocated > memory.size // 2


def test_only_the_worker_maps_libcuda(bench, gpu, source):
    mount = bench.shared()
    copy_whole(mount, source.mixed, gpu)
    with mount.open(source.mixed) as node:
        node.attach(device_of(gpu), flags=1)
    assert "libcuda" not in Path(f"/proc/{mount.daemon.pid}/maps").read_text()
    assert "libcuda" in Path(f"/proc/{mount.workers()[0]}/maps").read_text()


def test_staging_memory_is_bounded_whatever_the_threads(bench, gpu, source):
    mount = bench.mount("copy=staged,threads=256")
    copy_whole(mount, source.large, gpu)
    assert 0 < mount.stats().staging < 256 * MIB


def test_a_worker_starts_on_demand_and_ends_when_idle(bench, gpu, source):
    mount = bench.mount("keep=0.5")
    assert mount.workers() == []
    mount.stats(device_of(gpu))
    seen = mount.workers()
    eventually(lambda: mount.stats().workers == 0 and all(map(has_ended, seen)))
    assert mount.stats().staging == 0
    copy_whole(mount, source.mixed, gpu)


def test_each_gpu_has_a_worker_and_is_named_by_uuid(bench, gpu, source):
    if cuda.gpu_count() < 2:
        pytest.skip("this needs two GPUs")
    mount = bench.mount(env={"CUDA_VISIBLE_DEVICES": "1,0"})
    copy_whole(mount, source.mixed, gpu)
    copy_whole(mount, source.mixed, cuda.Gpu(1))
    assert len(set(mount.workers())) == 2


@pytest.mark.parametrize("request_name", ["copy", "attach"])
def test_without_a_gpu_files_work_and_requests_give_enodev(bench, source, request_name):
    mount = bench.mount(env={"CUDA_VISIBLE_DEVICES": ""})
    with refused(errno.ENODEV):
        bench.client().call("request", mount.checkpoint(source.mixed), request_name)
    assert (mount.checkpoint(source.mixed) / "odd").read_bytes() == source.mixed.tensors["odd"]
    assert mount.resident() == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
@pytest.mark.parametrize("request_name", ["copy", "attach", "evict"])
def test_other_users_need_gpu_other_and_never_evict(bench, source, request_name):
    stranger = bench.client()
    stranger.call("become", 65534)
    mount = bench.mount("allow_other")
    with refused(errno.EACCES):
        stranger.call("request", mount.checkpoint(source.mixed), request_name)
    mount = bench.mount("allow_other,gpu_other", env={"CUDA_VISIBLE_DEVICES": ""})
    with refused(errno.EACCES if request_name == "evict" else errno.ENODEV):
        stranger.call("request", mount.checkpoint(source.mixed), request_name)
