"""Ways to wait for, and to look at, what a mount does."""

import errno
import os
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

PATIENCE = 30  # seconds


def eventually(condition):
    """Waits until CONDITION gives something true rather than false or an OSError."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            if result := condition():
                return result
        except OSError:
            if time.monotonic() > deadline:
                raise
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def open_files(pid):
    """Where its descriptors lead, but for those that it closes meanwhile."""
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.append(os.readlink(link))
    return found


@contextmanager
def fails_with(*codes):
    with pytest.raises(OSError) as caught:
        yield
    assert caught.value.errno in codes, errno.errorcode[caught.value.errno]


def read_elsewhere(path):
    """Reads in another process, so that a read which hangs fails the test instead."""
    reader = subprocess.Popen(["cat", path], stdout=subprocess.PIPE)
    return reader.communicate(timeout=PATIENCE)[0]


def threads(process):
    return len(os.listdir(f"/proc/{process.pid}/task"))


def descriptors(process):
    return len(os.listdir(f"/proc/{process.pid}/fd"))


def resident_kib(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0])


def is_sanitized(program):
    data = Path(program).read_bytes()
    return b"__asan_init" in data or b"__tsan_init" in data


def strace(log):
    """The first words of a command whose threads and children are traced into LOG."""
    if subprocess.run(["sh", "-c", "strace true"], capture_output=True, check=False).returncode:
        pytest.skip("strace is missing, or may not trace")
    return ["strace", "-f", "-o", log]
