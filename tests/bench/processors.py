"""Confining a process to few processors, by its CPU mask or by a cgroup's quota."""

import contextlib
import os
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
PERIOD = 100_000  # microseconds, as containers have it


def own_group():
    """The directory of this process's cgroup, and whether it is of version 1."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    for _, controllers, path in lines:
        if "cpu" in controllers.split(","):
            return ROOT / "cpu" / path[1:], True
    return ROOT / lines[-1][2][1:], False


@contextlib.contextmanager
def quota(processors):
    """The file in which a process joins a new cgroup below this one's. OSError if it may not."""
    own, is_old = own_group()
    group = own / f"weightfs-{os.getpid()}"
    with contextlib.ExitStack() as stack:
        controls = own / "cgroup.subtree_control"
        if not is_old and "cpu" not in controls.read_text().split():
            controls.write_text("+cpu")
            stack.callback(controls.write_text, "-cpu")
        group.mkdir()
        stack.callback(group.rmdir)
        if is_old:
            (group / "cpu.cfs_period_us").write_text(str(PERIOD))
            (group / "cpu.cfs_quota_us").write_text(str(round(processors * PERIOD)))
        else:
            # Only such a group may lie below one that has processes of its own.
            (group / "cgroup.type").write_text("threaded")
            (group / "cpu.max").write_text(f"{round(processors * PERIOD)} {PERIOD}")
        yield group / "cgroup.procs"


@contextlib.contextmanager
def confinement(cores):
    """A function by which a process takes CORES: "4" of them, "quota2", or "" for all."""
    if cores.startswith("quota"):
        with quota(float(cores.removeprefix("quota"))) as members:
            yield lambda: members.write_text("0")
        return
    allowed = sorted(os.sched_getaffinity(0))
    if int(cores or 0) > len(allowed):
        raise OSError(f"there are only {len(allowed)} cores")
    yield lambda: os.sched_setaffinity(0, allowed[: int(cores or len(allowed))])
