"""A daemon in the foreground, with its mount and, for the fake driver, its injected faults."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import sanitizers

from . import ioctls, paths

# The options of a mount that leaves its copies to the user's service, since it is given no socket.
PLAIN = "defaults"


def eventually(condition, seconds=20):
    """Waits for something that must happen. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)
    return result


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


class Fault:
    """A rule for the fake driver; see fake_driver/faults.c."""

    UNTIL_REMOVED = -1

    def __init__(self, directory, point, error=0, skip=0, times=-1, delay=0):
        self.path = directory / point
        draft = directory / "draft"
        draft.write_text(f"{error} {skip} {times} {delay} 0\n")
        draft.rename(self.path)

    def hits(self):
        return int(self.path.read_text().split()[4])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.path.unlink()


class CannotMount(Exception):
    pass


class Mount:
    def __init__(self, source, options="", tuning="", env=None):
        # Short, because it holds a socket.
        self.home = Path(tempfile.mkdtemp(prefix="wfs-"))
        self.home.chmod(0o755)
        self.path, self.sockets, self.control = (self.home / n for n in ("mnt", "run", "control"))
        for directory in self.path, self.sockets, self.control:
            directory.mkdir()
        if options != PLAIN:
            options = ",".join(filter(None, [f"socket={self.sockets}", options]))
        tuning = tuning or os.environ.get("WEIGHTFS_TUNING", "")
        own = {"WFS_FAKE_CONTROL": str(self.control), "WEIGHTFS_TUNING": tuning}
        own["ASAN_OPTIONS"] = sanitizers.options_for_programs()
        with (self.home / "log").open("w") as log:
            self.daemon = subprocess.Popen(
                [paths.DAEMON, source, self.path, "-f", "-o", options],
                env={**os.environ, **own, **(env or {})},
                stderr=log,
            )
        eventually(lambda: self.daemon.poll() is not None or self.is_mounted())
        if self.daemon.poll() is not None:
            raise CannotMount(self.close())

    def is_mounted(self):
        return f" {self.path} " in Path("/proc/self/mounts").read_text()

    def unmount(self, lazily=False):
        if os.geteuid() == 0:
            command = ["umount", *["-l"] * lazily]
        else:
            command = [shutil.which("fusermount3") or "fusermount", "-uz" if lazily else "-u"]
        subprocess.run([*command, self.path], check=True)

    def close(self):
        """Ends the daemon, and returns what it and its workers printed."""
        self.daemon.terminate()
        try:
            self.daemon.wait(20)
        except subprocess.TimeoutExpired:
            self.daemon.kill()
            self.daemon.wait()
        if self.is_mounted():
            self.unmount(lazily=True)
        log = self.log()
        shutil.rmtree(self.home)
        return log

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def log(self):
        return (self.home / "log").read_text()

    def checkpoint(self, model):
        return self.path / "tensors" / model.name

    def open(self, model, tensor=""):
        return ioctls.Node(self.checkpoint(model) / tensor)

    def meta(self, model):
        return json.loads((self.path / "meta" / f"{model.name}.json").read_text())

    def stats(self, device=ioctls.ANY):
        with ioctls.Node(self.path) as root:
            return root.stats(device)

    def status(self):
        with ioctls.Node(self.path) as root:
            return root.status()

    def resident(self):
        return sorted(copy["checkpoint"] for copy in self.status()["resident"])

    def workers(self):
        return [device["worker"] for device in self.status()["devices"] if device["worker"]]

    def fault(self, point, **rule):
        return Fault(self.control, point, **rule)
