"""Which path a copy takes, the copy kernel, and the accounting of pinned source pages."""

import contextlib
import itertools
import os
import random
import runpy

import pytest
from rig import cuda, ioctls, library, paths
from rig.checks import copy_ranges, copy_whole, device_of
from rig.models import (
    Model,
    assert_same,
    cached_fraction,
    drop_cache,
    held_in_cache,
    image,
    warm_cache,
)
from rig.mount import eventually
from rig.paths import CHUNK, KIB, MAPPED_CHUNK, MIB, MIN_MAPPED

WORD = 16
# copy=auto with too few readers to begin by staging, on any machine.
FEW = "threads=2"


@pytest.mark.parametrize("extra", range(WORD))
def test_the_kernel_takes_every_head_tail_and_pair_of_alignments(bench, gpu, cached, extra):
    pairs = itertools.product(range(WORD), repeat=2)
    ranges = [(start, MIN_MAPPED + extra, to) for start, to in pairs]
    growth = copy_ranges(bench.shared("pin", "kernel"), cached.mixed, "long", gpu, ranges)
    assert growth.kernel_bytes == growth.mapped_bytes == len(ranges) * (MIN_MAPPED + extra)


@pytest.mark.parametrize("side", ["before", "after"])
def test_the_kernel_takes_slivers_beside_a_chunk_boundary(bench, gpu, cached, side):
    mount = bench.shared("pin", "kernel")
    edge = MAPPED_CHUNK - cached.mixed.entries(mount)["long"]["source_offset"]
    for slivers in range(1, WORD + 1), range(WORD + 1, 2 * WORD + 1):
        starts = [edge - n if side == "before" else edge + n - MIN_MAPPED for n in slivers]
        ranges = [(start, MIN_MAPPED, to) for start in starts for to in range(WORD)]
        growth = copy_ranges(mount, cached.mixed, "long", gpu, ranges)
        assert growth.kernel_bytes == len(ranges) * MIN_MAPPED


@pytest.mark.parametrize(
    "options, tuning",
    [
        ("copy=staged,threads=1", "staged_chunk=256K,streams=1"),
        ("copy=staged,threads=5", "staged_chunk=4M"),
        ("copy=mapped", "mapped_chunk=2M"),
        ("copy=mapped", "mapped_chunk=32M,kernel"),
    ],
)
def test_other_chunk_sizes_give_the_same_bytes(bench, gpu, cached, options, tuning):
    mount = bench.mount(options, tuning)
    for model in cached.mixed, cached.large:
        assert bool(copy_whole(mount, model, gpu).mapped_bytes) == (options == "copy=mapped")


def test_few_readers_get_a_larger_ring_if_theirs_holds_them_back(bench, gpu, cached):
    """Any processor is too fast for so small a ring. What has been used of one stays pinned."""
    mount = bench.mount("copy=staged,threads=2", "staged_chunk=128K,staged_ring=1M")
    copy_whole(mount, cached.aligned, gpu)
    assert mount.stats().staging == MIB // 2
    mount = bench.mount("copy=staged,threads=2", "staged_chunk=128K,staged_ring=16M")
    copy_whole(mount, cached.aligned, gpu)
    assert mount.stats().staging == 4 * MIB, "too few turns to judge by"


@pytest.mark.parametrize("options", [FEW, "copy=mapped"])
def test_cached_pages_are_mapped_and_released_soon_after(bench, gpu, cached, options):
    mount = bench.mount(options)
    growth = copy_whole(mount, cached.large, gpu)
    assert growth.mapped_bytes >= (CHUNK if options == FEW else 16 * CHUNK)
    assert growth.mapped_bytes + growth.staged_bytes == 16 * CHUNK
    assert growth.kernel_bytes == growth.mapped_bytes * gpu.uses_host_page_tables
    assert growth.direct_bytes == 0
    eventually(lambda: mount.stats().host.mapped == 0)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 14, reason="this needs 14 processors")
def test_on_ample_processors_a_copy_begins_by_staging(bench, gpu, cached):
    mount = bench.mount("verbose")
    growth = copy_whole(mount, cached.large, gpu)
    assert growth.staged_bytes and "mapping is slower here" in mount.log()


@pytest.mark.fake_driver
def test_the_caller_does_not_wait_for_the_release(bench, gpu, cached):
    mount = bench.mount("copy=mapped")
    with mount.fault("cuMemHostUnregister", delay=-1) as release:
        assert copy_whole(mount, cached.aligned, gpu).mapped_bytes == 3 * CHUNK
        eventually(release.hits)
        assert mount.stats().host.mapped
    eventually(lambda: mount.stats().host.mapped == 0)


@pytest.mark.parametrize("options", [FEW, "copy=mapped"])
def test_a_file_larger_than_host_limit_is_mapped_in_turns(bench, gpu, huge, options):
    limit = 8 * CHUNK
    mount = bench.mount(f"host_limit={limit},{options}", source=huge.path.parent)
    assert copy_whole(mount, huge, gpu).mapped_bytes > (0 if options == FEW else limit)
    assert mount.stats().host.mapped <= limit


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("options", ["", FEW, "copy=mapped,host_limit=16M", "pin,threads=3"])
def test_random_pieces_of_the_layout_arrive_whatever_the_path(bench, gpu, cached, options, seed):
    pick = random.Random(seed)
    model = pick.choice([cached.mixed, cached.large, cached.sharded])
    whole = memoryview(model.layout(bench.shared()))
    pieces, end, at = [], 0, 0
    for _ in range(40):
        at = at if at < len(whole) and pick.random() < 0.6 else pick.randrange(len(whole))
        length = min(pick.randrange(1 << pick.randrange(8, 24)), len(whole) - at)
        end += pick.choice([0, 0, 1, 4099])
        pieces.append((at, length, end))
        at, end = at + length, end + length
    with library.Checkpoint(model.path, options) as checkpoint, cuda.Memory(end + 1) as memory:
        checkpoint.copy(
            [library.Piece(library.LAYOUT, at, n, memory.address + to) for at, n, to in pieces]
        )
        expected = image(memory.size, *((to, whole[at : at + n]) for at, n, to in pieces))
        assert_same(memory.read(), expected)


@pytest.mark.fake_driver
def test_a_gpu_that_uses_host_page_tables_reads_the_mapping_unregistered(bench, gpu, cached):
    mount = bench.mount(env={"WFS_FAKE_PAGEABLE": "1"})
    copy_whole(mount, cached.mixed, gpu)
    with mount.fault("cuMemHostRegister_v2") as registrations:
        assert copy_whole(mount, cached.aligned, gpu).kernel_bytes == 3 * CHUNK
        assert registrations.hits() == 0


def make_cold(model, offset=0):
    drop_cache(model.path, offset)
    if cached_fraction(model.path) > offset / model.path.stat().st_size + 0.1:
        pytest.skip("this file system keeps its pages in memory")


@pytest.mark.parametrize("options", ["", "copy=mapped", "io=buffered"])
def test_uncached_pages_are_staged_and_read_directly(bench, gpu, tmp_path, options):
    model = Model(tmp_path, "cold", {"a": 4 * CHUNK + 3, "b": 5, "c": 4 * CHUNK})
    mount = bench.mount(options, source=tmp_path)
    size = len(model.layout(mount))
    make_cold(model)
    growth = copy_whole(mount, model, gpu)
    assert growth.staged_bytes > size * 0.8
    if options == "io=buffered":
        assert growth.direct_bytes == 0
    else:
        assert growth.direct_bytes > size * 0.8


def test_a_half_cached_file_takes_both_paths(bench, gpu, tmp_path):
    model = Model(tmp_path, "half", {"w": 8 * CHUNK})
    mount = bench.mount("copy=mapped", source=tmp_path)
    make_cold(model, 4 * CHUNK)
    growth = copy_whole(mount, model, gpu)
    # The window that holds the edge is staged whole.
    assert growth.mapped_bytes >= 2 * CHUNK
    assert growth.staged_bytes >= 3 * CHUNK


def test_io_direct_reads_even_cached_pages_directly(bench, gpu, cached):
    growth = copy_whole(bench.mount("copy=staged,io=direct"), cached.mixed, gpu)
    assert growth.direct_bytes >= 3 * CHUNK


def test_pinned_pages_stay_within_host_limit_and_make_way_for_a_resident_copy(bench, gpu, cached):
    limit = 6 * CHUNK
    mount = bench.mount(f"pin,host_limit={limit}")
    assert copy_whole(mount, cached.aligned, gpu).mapped_bytes == 3 * CHUNK
    host = mount.stats().host
    assert 3 * CHUNK <= host.mapped <= 4 * CHUNK
    assert (host.limit, host.active, host.headroom) == (limit, 0, limit - host.mapped)

    assert copy_whole(mount, cached.large, gpu).mapped_bytes
    assert limit - 8 * MIB < mount.stats().host.mapped <= limit
    with (
        library.Checkpoint(mount.checkpoint(cached.eights[0])) as checkpoint,
        checkpoint.attach("cpu"),
    ):
        host = mount.stats().host
        assert host.active >= 8 * MIB
        assert host.active + host.mapped <= limit


def test_a_host_limit_below_one_chunk_leaves_the_staged_path(bench, gpu, cached):
    mount = bench.mount("pin,host_limit=1K")
    assert copy_whole(mount, cached.aligned, gpu).staged_bytes == 3 * CHUNK


@pytest.mark.fake_driver
def test_a_pinned_file_is_registered_once(bench, gpu, cached):
    mount = bench.mount("pin")
    copy_whole(mount, cached.aligned, gpu)
    with mount.fault("cuMemHostRegister_v2") as registrations:
        assert copy_whole(mount, cached.aligned, gpu).mapped_bytes == 3 * CHUNK
        assert registrations.hits() == 0


@pytest.fixture(scope="module")
def huge_file(tmp_path_factory):
    """A file whose 32nd is a little over two of the smallest chunks."""
    sizes = {"a": 31 * MAPPED_CHUNK + 5, "b": 34 * MAPPED_CHUNK - 3}
    model = Model(tmp_path_factory.mktemp("huge"), "huge", sizes)
    with held_in_cache(model.path):
        yield model
    model.path.unlink()


@pytest.fixture
def huge(huge_file):
    warm_cache(huge_file.path)
    return huge_file


@pytest.mark.parametrize("tuning", ["", "kernel"])
def test_a_large_pinned_file_gives_the_same_bytes(bench, gpu, huge, tuning):
    mount = bench.mount("pin", tuning, source=huge.path.parent)
    assert copy_whole(mount, huge, gpu).mapped_bytes == sum(map(len, huge.tensors.values()))


@pytest.mark.fake_driver
def test_a_large_pinned_file_is_registered_in_larger_chunks(bench, gpu, huge):
    mount = bench.mount("pin", source=huge.path.parent)
    with mount.fault("cuMemHostRegister_v2") as registrations:
        copy_whole(mount, huge, gpu)
        assert 33 <= registrations.hits() <= 34  # and perhaps a ring, for the padding


@pytest.mark.fake_driver
@pytest.mark.parametrize("options", [f"verbose,{FEW}", "verbose,pin", "verbose,copy=mapped"])
def test_a_mapping_that_cannot_be_registered_is_staged(bench, gpu, cached, options):
    mount = bench.mount(options)
    with mount.fault("cuMemHostRegister_v2", error=cuda.NOT_SUPPORTED):
        assert copy_whole(mount, cached.aligned, gpu).staged_bytes == 3 * CHUNK
    assert mount.stats().host.mapped == 0
    assert "the file system or the driver refuses to map it" in mount.log()


@pytest.mark.fake_driver
def test_where_registering_is_slow_most_is_staged(bench, gpu, huge):
    mount = bench.mount(f"verbose,{FEW}", source=huge.path.parent)
    copy_whole(mount, huge, gpu)
    with mount.fault("cuMemHostRegister_v2", delay=300):
        growth = copy_whole(mount, huge, gpu)
    assert growth.staged_bytes > growth.mapped_bytes
    assert "mapping is slower here" in mount.log()


@pytest.mark.parametrize(
    "options, name, said",
    [
        ("copy=mapped", "aligned", "mapped 12.0 MiB, which took"),
        ("copy=staged", "aligned", "staged 12.0 MiB: copy= or io= says so"),
        ("host_limit=1K,copy=mapped", "aligned", "staged 12.0 MiB: host_limit= leaves no room"),
        (FEW, "small", ": its pieces are small"),
    ],
)
def test_verbose_says_which_path_was_taken_and_why(bench, gpu, cached, options, name, said):
    model = getattr(cached, name)
    mount = bench.mount(f"verbose,{options}")
    copy_whole(mount, model, gpu)
    assert f"{model.path}: " in mount.log() and said in mount.log()


def test_the_environment_can_make_any_program_verbose(bench, gpu, cached):
    for value in "1", "0", "":
        mount = bench.mount(env={"WEIGHTFS_VERBOSE": value})
        copy_whole(mount, cached.aligned, gpu)
        assert ("to a GPU in" in mount.log()) == (value == "1")


def test_a_quota_limits_the_processors_that_a_copy_counts_on(bench, gpu, cached, capfd):
    processors = runpy.run_path(str(paths.TOP / "tests/bench/processors.py"))
    with contextlib.ExitStack() as stack:
        try:
            members = stack.enter_context(processors["quota"](1.5))
        except OSError as error:
            pytest.skip(f"cannot make a cgroup with a quota: {error}")
        joining = ["sh", "-c", 'echo 0 >"$0" && exec "$@"', members]
        client = bench.client(gpu.name, joining, {"WEIGHTFS_VERBOSE": "1"})
        stack.callback(client.close)
        checksum = client.call("copy", cached.large.path)
    assert checksum == cached.large.checksum(bench.shared())
    assert "processors: 1\n" in capfd.readouterr().err


@pytest.mark.fake_driver
def test_many_small_tensors_make_few_copies(bench, gpu, cached):
    mount = bench.shared("copy=staged")
    with mount.fault("cuMemcpyHtoDAsync_v2") as copies:
        growth = copy_whole(mount, cached.small, gpu)
        assert 0 < copies.hits() <= growth.staged_bytes // (256 * KIB) + 1


def test_a_resident_copy_is_loaded_on_the_chosen_path(bench, gpu, cached):
    mount = bench.shared("copy=mapped")
    before = mount.stats().mapped_bytes
    with mount.open(cached.aligned) as node:
        node.attach(device_of(gpu), ioctls.ATTACH_KEEP)
    assert mount.stats().mapped_bytes - before == 3 * CHUNK
