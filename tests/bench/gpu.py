#!/usr/bin/env python3
"""Measures a daemon's copies to a GPU, and resident copies, against baselines from the same run."""

import argparse
import contextlib
import ctypes
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from statistics import median
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))

import gpu_data
from rig import cuda, ioctls, library, models, paths
from rig.checks import counting, device_of
from rig.client import Client
from rig.mount import Mount
from rig.paths import MIB
from rig.service import Service

BASELINE = paths.BUILD / "tests/bench/gpu-baseline"
GIGA = 1e9
# Threads and chunk sizes, among which the disk's best is looked for.
DIRECT_SHAPES = [(4, 16 * MIB), (8, 4 * MIB), (16, MIB), (16, 16 * MIB), (64, MIB)]
HOST_THREADS = 8
HOLDERS = 8
# Each step, with the checkpoints that it needs.
STEPS = {
    "cached": ["aligned", "misaligned", "small"],
    "host": ["misaligned"],
    "attach": ["misaligned"],
    "service": ["misaligned"],
    "registered": ["misaligned"],
    "sweep": ["misaligned", "small"],
    "cold": ["cold"],
}


def output(*command):
    return subprocess.run(map(str, command), check=True, stdout=subprocess.PIPE, text=True).stdout


def timed(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def destination(size):
    """In whole 2 MiB pages, as weightfs(5) advises and as PyTorch allocates."""
    return cuda.Memory(size + -size % (2 * MIB))


def cpu_seconds(pids):
    """What clock_getcpuclockid would give, which Python lacks."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


class LinkProbe:
    """Copies from pinned memory, timed by the GPU's clock, to be run in turns with a workload."""

    SIZE = 1024 * MIB

    def __init__(self, stack):
        self.events = [cuda.ask(ctypes.c_void_p, "cuEventCreate", 0) for _ in range(2)]
        if cuda.has_real_gpu():
            self.memory = stack.enter_context(cuda.Memory(self.SIZE))
            self.pinned = cuda.ask(ctypes.c_void_p, "cuMemHostAlloc", self.SIZE, 0)
            stack.callback(cuda.call, "cuMemFreeHost", self.pinned)
            ctypes.memset(self.pinned, 1, self.SIZE)

    def once(self):
        start, end = self.events
        cuda.call("cuEventRecord", start, None)
        cuda.call("cuMemcpyHtoDAsync_v2", self.memory.address, self.pinned, self.SIZE, None)
        cuda.call("cuEventRecord", end, None)
        cuda.call("cuEventSynchronize", end)
        return self.SIZE * 1e3 / cuda.ask(ctypes.c_float, "cuEventElapsedTime", start, end)

    def speed(self):
        """Bytes a second; None on the fake driver, which has no clock."""
        return median(self.once() for _ in range(3)) if cuda.has_real_gpu() else None


def spot_check(mount, workload, address):
    """Compares both ends of about 250 tensors with the file; `weightfsctl bench` checks all."""
    tensors = mount.meta(workload)["tensors"]
    with workload.path.open("rb") as file:
        for tensor in tensors[:: max(1, len(tensors) // 250)]:
            for at in 0, tensor["size"] - 4096:
                expected = os.pread(file.fileno(), 4096, tensor["source_offset"] + at)
                found = cuda.read(address + tensor["layout_offset"] + at, 4096)
                models.assert_same(found, expected)


class Benchmark:
    def __init__(self, arguments, workloads, stack):
        self.arguments, self.workloads, self.runs = arguments, workloads, arguments.runs
        self.gpu = cuda.Gpu()
        self.probe = LinkProbe(stack)
        self.link = self.probe.speed()
        self.results = {
            "gpu": self.gpu.model,
            "processors": len(os.sched_getaffinity(0)),
            "kernel": platform.release(),
            "runs": self.runs,
            "link_GBps": self.link and self.link / GIGA,
            "rows": [],
        }
        print(", ".join(f"{key} {value}" for key, value in self.results.items() if key != "rows"))

    def report(self, name, **figures):
        if not self.link:
            print(f"{name:34} ran; the fake driver yields no figure", flush=True)
            return
        self.results["rows"].append({"name": name, **figures})
        shown = {k: v for k, v in figures.items() if not isinstance(v, list)}
        cells = (f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in shown.items())
        print(f"{name:34}", "  ".join(cells), flush=True)
        if self.arguments.json:
            self.arguments.json.write_text(json.dumps(self.results, indent=1) + "\n")

    def report_speed(self, name, size, seconds, baseline, **more):
        """Gives the median of SECONDS as a speed, and as a ratio to the speed BASELINE."""
        speed = size / median(seconds)
        ratio = {"of_GBps": baseline / GIGA, "ratio": speed / baseline} if baseline else {}
        self.report(name, GBps=speed / GIGA, **ratio, **more, seconds=seconds)

    def mount(self, options="", tuning=""):
        return Mount(self.arguments.directory, options, tuning)

    @contextlib.contextmanager
    def copier(self, mount, workload):
        """A function that has the daemon copy the whole checkpoint, and its destination."""
        with mount.open(workload) as node, destination(node.info().size) as memory:
            yield lambda: node.send(node.whole_request(device_of(self.gpu), memory)), memory

    def baseline(self, mode, workload, threads, chunk):
        return float(output(BASELINE, mode, workload.path, threads, chunk))

    def step_cached(self):
        for name, target in ("aligned", 0.9), ("misaligned", 0.9), ("small", 0.8):
            with self.mount() as mount:
                self.repeat_copy(f"cached, {name}", mount, self.workloads[name], target=target)

    def step_cold(self):
        workload = self.workloads["cold"]

        def direct(shape):
            models.drop_cache(workload.path)
            return self.baseline("direct", workload, *shape)

        best = min(DIRECT_SHAPES, key=direct)
        with (
            self.mount() as mount,
            self.copier(mount, workload) as (copy, memory),
            counting(mount) as growth,
        ):

            def load():
                models.drop_cache(workload.path)
                return timed(copy)

            mount.stats(device_of(self.gpu))
            # In turns: a shared disk's speed drifts.
            pairs = [(direct(best), load()) for _ in range(self.runs)]
            spot_check(mount, workload, memory.address)
        directs, loads = map(list, zip(*pairs, strict=True))
        self.report_speed(
            "not cached",
            workload.size,
            loads,
            workload.size / median(directs),
            target=0.95,
            read_directly=growth.direct_bytes / growth.staged_bytes,
            disk_shape=f"{best[0]}x{best[1] // MIB}MiB",
        )

    def step_host(self):
        workload = self.workloads["misaligned"]
        workload.warm()
        # In turns, after a pair that warms up the machine's free pages.
        pairs = [
            [self.baseline(mode, workload, HOST_THREADS, 16 * MIB) for mode in ("pread", "ranges")]
            for _ in range(self.runs + 1)
        ]
        preads, ranges = map(list, zip(*pairs[1:], strict=True))
        size = workload.path.stat().st_size
        self.report_speed("read_ranges to host", size, ranges, size / median(preads), target=0.9)

    def step_attach(self):
        workload = self.workloads["misaligned"]
        workload.warm()
        with self.mount() as mount, contextlib.ExitStack() as stack:
            path = mount.checkpoint(workload)
            clients = [Client(self.gpu.name) for _ in range(HOLDERS)]
            for client in clients:
                stack.callback(client.close)
            for client in clients:
                client.receive()
            mount.stats(device_of(self.gpu))
            free = self.gpu.free_memory()
            with mount.open(workload) as node:
                load = timed(node.attach, device_of(self.gpu), ioctls.ATTACH_KEEP)
            firsts = [client.call("timed", "attach", path, self.gpu.name) for client in clients]
            (copy,) = mount.status()["resident"]
            self.report(
                "attach, first in a process",
                ms=median(firsts) * 1e3,
                target_ms=5,
                load_s=load,
                holders=len(copy["holders"]),
                copies_in_memory=(free - self.gpu.free_memory()) / copy["size"],
                seconds=firsts,
            )
            self.attach_again(mount, workload)

    def attach_again(self, mount, workload):
        seconds, openings = [], []
        for _ in range(self.runs):
            start = time.perf_counter()
            with library.Checkpoint(mount.checkpoint(workload)) as checkpoint:
                openings.append(time.perf_counter() - start)
                lease = checkpoint.attach(self.gpu.name)
            seconds.append(time.perf_counter() - start)
            with lease:
                spot_check(mount, workload, lease.address)
        self.report(
            "attach, again",
            ms=median(seconds) * 1e3,
            target_ms=5,
            of_which_opening_ms=median(openings) * 1e3,
            seconds=seconds,
        )

    def step_service(self):
        """Without a mount, in new processes that have a CUDA context and no service."""
        workload = self.workloads["misaligned"]
        workload.warm()
        loads, starts, attaches, copies = [], [], [], []
        for _ in range(self.runs):
            with tempfile.TemporaryDirectory() as runtime, contextlib.ExitStack() as stack:
                stack.enter_context(mock.patch.dict(os.environ, XDG_RUNTIME_DIR=runtime))
                stack.callback(Service(Path(runtime)).close)
                loader, first, *others = [
                    stack.enter_context(contextlib.closing(Client(self.gpu.name)))
                    for _ in range(HOLDERS + 1)
                ]
                for client in loader, first, *others:
                    client.receive()
                loads.append(loader.call("timed", "load", workload.path))
                free = self.gpu.free_memory()
                starts.append(first.call("timed", "attach", workload.path, self.gpu.name))
                attaches += [
                    c.call("timed", "attach", workload.path, self.gpu.name) for c in others
                ]
                copies.append((free - self.gpu.free_memory()) / workload.path.stat().st_size)
        self.report(
            "attach, with the service to start",
            more_than_load_s=median(starts) - median(loads),
            target_s=0.4,
            load_s=median(loads),
            seconds=starts,
        )
        self.report(
            "attach, from the service",
            ms=median(attaches) * 1e3,
            target_ms=5,
            holders=HOLDERS,
            copies_in_memory=max(copies),
            seconds=attaches,
        )

    def repeat_copy(self, name, mount, workload, **more):
        workload.warm()
        with self.copier(mount, workload) as (copy, memory):
            first = timed(copy)
            memory.clear()
            pids = [mount.daemon.pid, *mount.workers()]
            with counting(mount) as growth:
                before = cpu_seconds(pids)
                seconds, links = [], []
                for _ in range(self.runs):
                    seconds.append(timed(copy))
                    links.append(self.probe.speed())
                cores = (cpu_seconds(pids) - before) / sum(seconds)
            spot_check(mount, workload, memory.address)
        total = growth.mapped_bytes + growth.staged_bytes
        paths = {"mapped": growth.mapped_bytes / total, "by_kernel": growth.kernel_bytes / total}
        more |= {"cores": cores, "first_load_s": first, **paths}
        self.report_speed(name, total // self.runs, seconds, self.link and median(links), **more)

    def step_registered(self):
        workload = self.workloads["misaligned"]
        options = f"pin,host_limit={2 * workload.size}"
        with self.mount(options) as mount:
            self.repeat_copy("registered mapping", mount, workload, target=0.97)
        with self.mount(options, "kernel") as mount:
            self.repeat_copy("copy kernel", mount, workload)

    def step_sweep(self):
        for setting in self.arguments.sweep:
            options, _, tuning = setting.partition(";")
            with self.mount(options, tuning) as mount:
                for name in STEPS["sweep"]:
                    self.repeat_copy(f"{setting} {name}", mount, self.workloads[name])


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("directory", type=Path, help="for 17 GB of checkpoints, on the disk to be measured")
    add("--json", type=Path, metavar="FILE", help="write the figures here as they come")
    add("--only", nargs="+", choices=STEPS, metavar="STEP", help=f"of {', '.join(STEPS)}")
    add("--sweep", nargs="+", default=[], metavar="'OPTIONS;TUNING'", help="more settings to time")
    add("--runs", type=int, default=5, help="of which each figure is the median (5)")
    add("--scale", type=float, default=1, help="of the checkpoints' sizes (1)")
    arguments = parser.parse_args()
    arguments.directory = arguments.directory.resolve()
    return arguments


def main():
    arguments = parse_arguments()
    if not cuda.has_real_gpu():
        os.environ["LD_LIBRARY_PATH"] = str(paths.FAKE_DRIVER.parent)
        cuda.load(str(paths.FAKE_DRIVER))
    steps = [step for step in arguments.only or STEPS if step != "sweep"]
    steps += ["sweep"] * bool(arguments.sweep)
    needed = {name for step in steps for name in STEPS[step]}
    start = time.monotonic()
    workloads = gpu_data.prepare(arguments.directory, needed, arguments.scale)
    failed = []
    with contextlib.ExitStack() as stack:
        benchmark = Benchmark(arguments, workloads, stack)
        for step in steps:
            print(f"-- {step}, at {time.monotonic() - start:.0f} s", flush=True)
            try:
                getattr(benchmark, f"step_{step.replace('-', '_')}")()
            except Exception:
                traceback.print_exc()
                failed.append(step)
    print(f"-- done, at {time.monotonic() - start:.0f} s")
    return f"these steps failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
