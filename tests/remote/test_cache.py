"""What is fetched once stays, within the limit, and nothing that is not whole passes for whole."""

import os
import re
import signal
import subprocess
import zlib
from pathlib import Path

import pytest
from observe import open_files, strace

MIB = 1 << 20
BLOCK = 256 << 10


@pytest.fixture
def url(server, large):
    server.files["x"] = large
    return f"{server.url}/web/x"


def copies(cache):
    return [path for path in cache.glob("*") if path.suffix != ".used"]


def used(cache):
    return sum(path.stat().st_blocks * 512 for path in cache.glob("*"))


def test_a_header_costs_one_block_and_only_once(server, reader, url, large):
    for _ in range(2):
        started = reader(url)
        assert started("open") == f"{len(large)} remote"
        started.expect(large, 0, 8)
        started.expect(large, 8, 5000)
        started.close()
    assert [read.range for read in server.reads] == [(0, BLOCK)]


def test_a_whole_file_is_an_ordinary_private_file(server, reader, url, large, cache):
    reader(url).load(large).close()
    [copy] = copies(cache)
    assert copy.read_bytes() == large
    assert (cache.stat().st_mode & 0o777, copy.stat().st_mode & 0o777) == (0o700, 0o600)
    changed = copy.stat().st_ctime_ns
    server.requests.clear()
    second = reader(url)
    assert second("open") == f"{len(large)} whole"
    second.expect(large)
    assert len(server.requests) == 1
    assert not server.reads
    assert copy.stat().st_ctime_ns == changed


@pytest.mark.parametrize("limit", ["1G", "4M", "0"])
def test_a_descriptor_can_be_had_whether_or_not_the_cache_has_room(reader, url, large, limit):
    started = reader(url, WEIGHTFS_CACHE_LIMIT=limit)
    started("open")
    started("fetch")
    files = open_files(started.process.pid)
    assert any("memfd" in file for file in files) == (limit != "1G")
    started.expect(large)


def test_announced_ranges_are_fetched_in_their_order(server, reader, url, large, eventually):
    ranges = [(n * MIB, (n + 1) * MIB) for n in (9, 2, 14, 5)]
    started = reader(url, WEIGHTFS_CONNECTIONS="1")
    started("open")
    for start, end in ranges:
        started("announce", start, end - start)
    eventually(lambda: len(server.reads) == len(ranges))
    for start, end in ranges:
        started.expect(large, start, end)
    assert [read.range for read in server.reads] == ranges


def test_four_processes_fetch_each_byte_once(server, reader, url, large):
    server.fail_reads(100, lambda reply: setattr(reply, "pause", 0.003))
    readers = [reader(url) for _ in range(4)]
    for started in readers:
        started("open")
    for started in readers:
        started.send("announce", 0, len(large))
        started.send("read", 0, len(large))
    for started in readers:
        started.receive()
        assert int(started.receive()) == zlib.crc32(large)
    assert server.bytes_asked == len(large)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_fetchers_blocks_pass_on(server, reader, url, large, eventually, ending):
    server.fail_reads(100, lambda reply: setattr(reply, "stall_after", 0))
    first = reader(url)
    first("open")
    first("announce", 0, len(large))
    eventually(lambda: len(server.reads) >= 3)
    second = reader(url, WEIGHTFS_NETWORK_TIMEOUT="2" if ending == signal.SIGSTOP else "600")
    second("open")
    second.send("read", 0, len(large))
    first.process.send_signal(ending)
    server.fail_reads(0, None)
    try:
        assert int(second.receive()) == zlib.crc32(large)
    finally:
        first.process.kill()
        first.process.wait()


def tracing(log):
    return [*strace(log), "-s0", "-e", "trace=pwrite64,fdatasync"]


@pytest.mark.parametrize(("call", "size"), [("fdatasync", 17 * MIB), ("pwrite64", 160 * MIB)])
def test_a_reader_does_not_wait_for_the_caches_disk(
    server, reader, tmp_path, eventually, call, size
):
    """The call never returns. The larger file is more than may wait in memory to be written."""
    server.files["zeros"] = zeros = bytes(size)
    server.sha256 = lambda name: "1"
    log = tmp_path / "calls"
    stuck = [*tracing(log), "--seccomp-bpf", "-e", f"inject={call}:delay_enter=60s"]
    started = reader(f"{server.url}/web/zeros", before=stuck, WEIGHTFS_CONNECTIONS="1")
    pid = started.process.pid
    try:
        started.load(zeros)
        eventually(lambda: call in log.read_text())  # the reader may be done before the writer
        started.expect(zeros, 0, MIB)
        assert "DELAYED" not in log.read_text(), "the call has returned"
    finally:
        os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), signal.SIGKILL)
        started.process.kill()
        started.process.wait()


def test_a_block_is_recorded_only_after_it_is_flushed(reader, url, large, tmp_path):
    """The order of the calls is all that a power cut can see."""
    log = tmp_path / "calls"
    traced = tracing(log)
    started = reader(url, before=traced, WEIGHTFS_CONNECTIONS="1", ASAN_OPTIONS="detect_leaks=0")
    started.load(large).close()
    count = -(-len(large) // BLOCK)
    written, safe, recorded = set(), set(), set()
    for line in log.read_text().splitlines():
        if "fdatasync" in line:
            safe |= written
        elif found := re.search(r"pwrite64\(.*, (\d+), (\d+)", line):
            length, offset = map(int, found.groups())
            if offset < len(large):
                written |= set(range(offset // BLOCK, -(-(offset + length) // BLOCK)))
            else:
                recorded |= set(range(offset - count * BLOCK, offset - count * BLOCK + length))
                assert recorded <= safe
    assert len(recorded) == count


def test_bytes_without_a_record_are_not_believed(reader, url, large, cache):
    started = reader(url)
    started("open")
    started.expect(large, 0, 10)
    started.close()
    [partial] = copies(cache)
    with partial.open("r+b") as file:
        file.seek(BLOCK)
        file.write(b"\1" * (len(large) - BLOCK))
    reader(url).load(large)


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_copy_that_was_cut_is_fetched_again(reader, url, large, cache, is_whole):
    started = reader(url)
    started("open")
    started.expect(large, 0, None if is_whole else MIB)
    started.close()
    os.truncate(copies(cache)[0], 1000 if is_whole else len(large))
    reader(url).load(large)


def test_emptying_the_cache_during_a_load_leaves_no_false_copy(reader, url, large, cache):
    first = reader(url)
    first("open")
    for path in cache.glob("*"):
        path.unlink()
    second = reader(url)
    second("open")
    second.close()
    first.expect(large)
    first.close()
    assert [path.suffix for path in copies(cache)] == [".partial"]
    reader(url).load(large)


def test_the_least_recently_used_are_dropped(server, reader, small, cache):
    server.files = {name: name.encode() + small for name in "abc"}
    cache.mkdir(parents=True)
    (cache / "notes").write_text("not ours")

    def is_fetched(name):
        server.requests.clear()
        url = f"{server.url}/web/{name}"
        reader(url, WEIGHTFS_CACHE_LIMIT="2560K").load(server.files[name]).close()
        assert used(cache) <= 2560 << 10
        for path in cache.glob("*"):  # the clock of files is coarse
            if path.suffix == ".used":
                os.utime(path, (0, path.stat().st_mtime - 10))
        return bool(server.reads)

    assert [is_fetched(name) for name in "abacab"] == [True, True, False, True, False, True]
    assert (cache / "notes").exists()


def test_a_file_in_use_is_not_dropped(server, reader, url, small, large, cache):
    server.files["y"] = small
    reader(f"{server.url}/web/y").load(small).close()
    [copy] = copies(cache)
    reader(f"{server.url}/web/y")("open")
    reader(url, WEIGHTFS_CACHE_LIMIT="10M").load(large).close()
    assert copy.exists()
    assert used(cache) <= 10 * MIB


def test_without_a_cache_nothing_is_written_and_each_byte_travels_once(
    server, reader, url, large, cache
):
    reader(url, WEIGHTFS_CACHE_LIMIT="0").load(large).close()
    assert not cache.exists()
    assert server.bytes_asked == len(large)


def test_a_cache_that_cannot_be_made_is_done_without(reader, url, large):
    reader(url, XDG_CACHE_HOME="/dev/null").load(large)
    reader(url, before=["prlimit", "--fsize=100000"]).load(large)


def test_a_full_disk_makes_a_load_uncached(server, reader, url, large, tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True, check=False).returncode:
        pytest.skip("a small disk needs a mount namespace")
    (tmp_path / "cache").mkdir()
    script = 'mount -t tmpfs -o size=3m small "$XDG_CACHE_HOME" && exec "$@"'
    started = reader(url, before=[*unshare, "sh", "-c", script, "sh"], WEIGHTFS_CACHE_LIMIT="1G")
    started.load(large)
    assert server.bytes_asked == len(large)
    started.load(large)


def test_reading_ahead_stops_at_its_bound(server, reader, eventually):
    """Without a cache, what is announced and not read stays in memory."""
    server.files["zeros"] = zeros = bytes(300 * MIB)
    server.sha256 = lambda name: "1"
    started = reader(f"{server.url}/web/zeros", WEIGHTFS_CACHE_LIMIT="0")
    started("open")
    started("announce", 0, len(zeros))
    eventually(lambda: max((read.range[1] for read in server.reads), default=0) >= 256 * MIB)
    started.expect(zeros, 255 * MIB, 256 * MIB)
    assert max(read.range[1] for read in server.reads) == 256 * MIB
    started.expect(zeros)
    assert len({read.range[1] for read in server.reads}) == 38
