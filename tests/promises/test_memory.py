"""Each test is a promise of docs/semantics.md, under the same name."""

import errno
import itertools
import json
import os
import resource
from pathlib import Path

import pytest
from observe import eventually, fails_with, is_sanitized
from stwriter import tensor, write, write_raw, write_shards


@pytest.fixture(autouse=True)
def plain_allocator(build):
    if is_sanitized(build / "src/fs/weightfs"):
        pytest.skip("a sanitizer replaces the allocator")


def test_any_allocation_may_fail(source, build, weightfsctl):
    write_shards(source, [{"a/b": tensor(), "c": tensor("F32", [2])}, {"d": tensor()}])
    expected = json.loads(weightfsctl("ls", "--json", source).stdout)["tensors"]
    env = {"LD_PRELOAD": str(build / "tests/faulty/libfailmalloc.so")}
    for number in itertools.count(1):
        env["FAIL_ALLOCATION"] = str(number)
        result = weightfsctl("ls", "--json", source, env=env, status=None)
        if "failmalloc: now" not in result.stderr:
            break
        if result.returncode == 0:
            assert json.loads(result.stdout)["tensors"] == expected, number
        else:
            assert result.returncode > 0 and "memory" in result.stderr, (number, result.stderr)
    assert number > 20


def test_daemon_outlives_a_lack_of_memory(source, mount):
    small = tensor()
    write(source / "small.safetensors", {"w": small})
    # Larger than any heap that the allocator has reserved.
    write_raw(source / "deeper/large.safetensors", "{}".ljust(90_000_000))
    mounted = mount(source, "refresh=0.05")
    large = mounted / "tensors/deeper/large.safetensors"
    assert large.is_dir()
    pid = mounted.process.pid
    size = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.prlimit(pid, resource.RLIMIT_AS)
    resource.prlimit(pid, resource.RLIMIT_AS, (size + (32 << 20), before[1]))
    with fails_with(errno.EIO, errno.ENOMEM):
        os.listdir(large)
    assert "memory" in mounted.log
    assert (mounted / "tensors/small.safetensors/w").read_bytes() == small.data
    resource.prlimit(pid, resource.RLIMIT_AS, before)
    eventually(lambda: os.listdir(large) == [])
