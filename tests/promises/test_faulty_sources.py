"""Each test is a promise of docs/semantics.md, under the same name. See tests/faulty."""

import errno
import itertools
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from observe import PATIENCE, eventually, fails_with, read_elsewhere
from stwriter import tensor, write, write_raw, write_shards

STALLED = 32
W = tensor("U8", [300_001])


@pytest.fixture
def faulty(faultyfs, source):
    """`source` seen through faultyfs, with bad.safetensors and good.safetensors in it."""
    write(source / "bad.safetensors", {f"w{n}": W for n in range(STALLED)})
    write(source / "good.safetensors", {"w": W})
    return faultyfs.path


@pytest.fixture
def stall(source):
    """stall(action, count) runs action(0..count-1) and waits until that many reads hang."""
    switch = source / "bad.safetensors.stall"
    pool = ThreadPoolExecutor(STALLED)

    def start(action, count):
        switch.touch()
        futures = [pool.submit(action, n) for n in range(count)]
        eventually(lambda: switch.read_text().count("+") >= count)
        return futures

    start.end = lambda: switch.unlink(missing_ok=True)
    yield start
    start.end()
    pool.shutdown()


@pytest.mark.parametrize("io", ["auto", "direct"])
def test_short_reads_are_completed(source, faulty, mount, weightfsctl, io):
    (source / "bad.safetensors.short").touch()
    mounted = mount(faulty, f"io={io}")
    assert (mounted / "tensors/bad.safetensors/w7").read_bytes() == W.data
    weightfsctl("load", mounted / "tensors/bad.safetensors", "--device", "cpu")


def most_at_once(switch):
    return max(itertools.accumulate(1 if mark == "+" else -1 for mark in switch.read_text()))


def test_failure_reaches_only_its_reader(source, faulty, mount):
    mounted = mount(faulty)
    (source / "bad.safetensors.fail").touch()
    with fails_with(errno.EIO):
        (mounted / "tensors/bad.safetensors/w0").read_bytes()
    assert (mounted / "tensors/good.safetensors/w").read_bytes() == W.data
    (source / "bad.safetensors.fail").unlink()
    assert (mounted / "tensors/bad.safetensors/w0").read_bytes() == W.data


def test_failed_parse_is_tried_again(source, faulty, mount):
    (source / "bad.safetensors.fail").touch()
    mounted = mount(faulty, "refresh=0.05")
    assert "Input/output error" in mounted.meta("bad.safetensors")["error"]
    (source / "bad.safetensors.fail").unlink()
    eventually(lambda: (mounted / "tensors/bad.safetensors/w0").read_bytes() == W.data)
    eventually(lambda: mounted.meta("bad.safetensors")["error"] is None)


def test_stalled_reads_block_nobody_else(faulty, mount, stall):
    tensors = mount(faulty) / "tensors"
    futures = stall(lambda n: (tensors / f"bad.safetensors/w{n}").read_bytes(), STALLED)
    assert read_elsewhere(tensors / "good.safetensors/w") == W.data
    stall.end()
    assert all(future.result() == W.data for future in futures)


def test_stalled_parse_blocks_no_sibling(source, faulty, mount, stall, tmp_path):
    (tmp_path / "top").mkdir()
    (tmp_path / "top/deeper").symlink_to(faulty)
    tensors = mount(tmp_path / "top") / "tensors/deeper"
    [future] = stall(lambda _: os.listdir(tensors / "bad.safetensors"), 1)
    assert read_elsewhere(tensors / "good.safetensors/w") == W.data
    stall.end()
    assert len(future.result()) == STALLED


def test_stalled_lookup_blocks_no_sibling(faulty, mount, stall, tmp_path):
    (tmp_path / "top").mkdir()
    (tmp_path / "top/deeper").symlink_to(faulty)
    meta = mount(tmp_path / "top") / "meta/deeper"
    [future] = stall(lambda _: (meta / "bad.safetensors.json").stat(), 1)
    assert b'"error": null' in read_elsewhere(meta / "good.safetensors.json")
    stall.end()
    assert future.result().st_size


def test_load_keeps_reads_in_flight(source, faulty, mount, weightfsctl):
    size = 512 << 20
    header = {"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}
    path = write_raw(source / "big.safetensors", header)
    os.truncate(path, path.stat().st_size + size)
    mounted = mount(faulty)
    (source / "big.safetensors.slow").touch()
    weightfsctl("load", mounted / "tensors/big.safetensors", "--device", "cpu")
    assert most_at_once(source / "big.safetensors.slow") >= 8


def test_slow_shards_are_parsed_together(source, faultyfs, weightfsctl):
    (source / "set").mkdir()
    write_shards(source / "set", [{f"t{n}": tensor(seed=n)} for n in range(40)])
    expected = weightfsctl("ls", "--json", source / "set").stdout
    switch = source / "slow"
    switch.touch()
    for shard in list((source / "set").glob("*.safetensors")):
        os.link(switch, f"{shard}.slow")
    found = weightfsctl("ls", "--json", faultyfs.path / "set").stdout
    assert found.replace(str(faultyfs.path), str(source)) == expected
    assert most_at_once(switch) >= 8


@pytest.mark.parametrize("ending", ["unmount", "SIGTERM"])
def test_ending_with_requests_in_flight_is_clean(faulty, mount, stall, ending):
    mounted = mount(faulty)
    futures = stall(lambda n: (mounted / f"tensors/bad.safetensors/w{n}").read_bytes(), 4)
    if ending == "unmount":
        subprocess.run(["fusermount3", "-u", "-z", mounted], check=True)
    else:
        mounted.process.send_signal(signal.SIGTERM)
    stall.end()
    assert mounted.process.wait(PATIENCE) == 0, mounted.log
    for future in futures:
        assert isinstance(future.exception(), OSError) or future.result() == W.data
    assert os.listdir(mounted) == []


@pytest.mark.unsanitized("a sanitizer's library must be loaded before any other")
def test_an_unmount_that_overtakes_a_request_is_clean(source, mount, build):
    write(source / "good.safetensors", {"w": W})
    mounted = mount(source, env={"LD_PRELOAD": str(build / "tests/faulty/libabortread.so")})
    assert (mounted / "tensors/good.safetensors/w").read_bytes() == W.data
    subprocess.run(["fusermount3", "-u", "-z", mounted], check=True)
    assert mounted.process.wait(PATIENCE) == 0, mounted.log
    assert set(mounted.log.splitlines()) == {"abortread: now"}
