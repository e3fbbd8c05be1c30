#!/usr/bin/env python3
"""Times path-to-usable-torch-tensors for weightfs and its peers, each in fresh processes, in turn.

The clock starts after the imports and the CUDA context, and every byte is verified afterwards.
"""

import argparse
import contextlib
import functools
import gc
import importlib.metadata
import json
import math
import multiprocessing
import os
import platform
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import loaders_report
import torch
from loaders_data import Packed, Workload, pool
from loaders_peers import FIRST_TOKEN, LOADERS, PACKAGES, Task, weightfs_load
from processors import PERIOD, confinement

BUILD = Path(os.environ.get("WEIGHTFS_BUILD", Path(__file__).resolve().parents[2] / "build"))
CTL = BUILD / "src/ctl/weightfsctl"
PACKAGE = str(BUILD.resolve() / "src/python")
CASES = [
    "dense",
    "dense:4",
    "dense:2",
    "dense:quota2",
    "paged:4",
    "small",
    "million",
    "dense::cold",
    "packed",
    "packed:2",
    "packed::cold",
]
# Seconds after a load within which weightfs has released its pages, which counts as its CPU time.
SETTLING = 0.3
NEED_MOUNT = {"weightfs-mount", "weightfs-attach"}
LINK, DISK = loaders_report.LINK, loaders_report.DISK
DISK_READS = ["16", str(1 << 20)]  # threads, and the bytes of each read

# The libraries import it where it is installed. That starts CUDA, which a fork then cannot use.
sys.modules["torchao"] = None


def memory(field, pid="self"):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def synchronize(device):
    if device != "cpu":
        torch.cuda.synchronize(device)


def name_gpu(device):
    return {"gpu": None if device == "cpu" else torch.cuda.get_device_name(device)}


def measure_link(device, size):
    """How long SIZE bytes would take from pinned memory."""
    if device == "cpu":
        return {"error": "there is no GPU"}
    pinned = torch.ones(1 << 30, dtype=torch.uint8).pin_memory()
    there = torch.empty_like(pinned, device=device)
    seconds = []
    for _ in range(9):
        start = time.perf_counter()
        there.copy_(pinned, non_blocking=True)
        synchronize(device)
        seconds.append(time.perf_counter() - start)
    return {"seconds": statistics.median(seconds) * size / pinned.nbytes, "host_bytes": 0}


def measure_disk(workload):
    """Reads the files with O_DIRECT and throws the bytes away."""
    command = [BUILD / "tests/bench/gpu-baseline", "direct"]
    try:
        outputs = [subprocess.check_output([*command, f, *DISK_READS]) for f in workload.files]
    except (OSError, subprocess.CalledProcessError) as error:
        return {"error": str(error)}
    return {"seconds": sum(map(float, outputs)), "host_bytes": 0}


def measure_load(prepare, task, workload, confine):
    confine()
    load = prepare(task)
    torch.ones(1).to(task.device)
    synchronize(task.device)
    time.sleep(PERIOD / 1e6)  # for a fresh quota
    with contextlib.suppress(OSError):  # resets the peak; without that it can only be overstated
        Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    used = time.process_time()
    start = time.perf_counter()
    tensors = load()
    synchronize(task.device)
    seconds = time.perf_counter() - start
    peak = memory("VmHWM") - before
    time.sleep(SETTLING)
    used = time.process_time() - used
    workload.verify(tensors, task.device)
    return {"seconds": seconds, "host_bytes": peak, "cpu_seconds": used}


def processor_time(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def in_child(timeout, function, *arguments):
    """The result of FUNCTION in a fork of this process, which has no CUDA context; or an error."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def main():
        gc.freeze()  # a collection would copy every page of the parent's objects
        try:
            sender.send(function(*arguments))
        except Exception as error:
            traceback.print_exc()
            sender.send({"error": f"{type(error).__name__}: {error}".splitlines()[0][:300]})

    child = multiprocessing.get_context("fork").Process(target=main)
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(timeout) else {"error": f"over {timeout} s"}
    except EOFError:
        child.join()
        return {"error": f"it ended with status {child.exitcode}"}
    finally:
        child.kill()
        child.join()


@contextlib.contextmanager
def mounted(directory, options, confine=None):
    """The mountpoint, or None where mounting fails."""
    path = tempfile.mkdtemp(prefix="weightfs-loaders-")
    command = [BUILD / "src/fs/weightfs", directory, path, "-f", *(["-o", options] * bool(options))]
    daemon = subprocess.Popen(command, preexec_fn=confine)
    try:
        while daemon.poll() is None and not os.path.ismount(path):
            time.sleep(0.01)
        yield path if daemon.poll() is None else None
    finally:
        daemon.terminate()  # it unmounts as it ends
        daemon.wait()
        os.rmdir(path)


@contextlib.contextmanager
def program_environment():
    """Keeps Python's bytecode: where packages came without it, imports would take most of a run."""
    with tempfile.TemporaryDirectory(prefix="weightfs-bytecode-") as bytecode:
        yield os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [PACKAGE, os.environ.get("PYTHONPATH")])),
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": os.environ.get("PYTHONPYCACHEPREFIX", bytecode),
            "HF_HUB_OFFLINE": "1",
        }


def control(*arguments):
    command = [CTL, *arguments, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@contextlib.contextmanager
def own_service():
    """Within this, processes start a service of their own, which ends with it."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["WEIGHTFS_SOCKET"] = directory
        try:
            yield
        finally:
            if pid := control("status")["pid"]:
                os.kill(pid, signal.SIGTERM)
            del os.environ["WEIGHTFS_SOCKET"]


class Benchmark:
    def __init__(self, arguments):
        self.arguments = arguments
        self.mount = None
        self.start = time.monotonic()
        self.chance = random.Random(0)
        self.results = {
            "command": " ".join(sys.argv[1:]),
            "device": arguments.device,
            "processors": len(os.sched_getaffinity(0)),
            "kernel": platform.release(),
            "versions": {name: version(name) for name in PACKAGES},
            "loads": [],
            "first_token": [],
        } | in_child(arguments.timeout, name_gpu, arguments.device)
        if "error" in self.results:
            sys.exit(f"cannot use {arguments.device}: {self.results['error']}")

    def save(self):
        self.arguments.json.write_text(json.dumps(self.results, indent=1))

    def record(self, label, result):
        self.save()
        outcome = result.get("error") or f"{result['seconds']:.4f} s"
        print(f"[{time.monotonic() - self.start:4.0f} s] {label}: {outcome}", flush=True)

    def shuffled(self, items):
        return sorted(items, key=lambda _: self.chance.random())

    def obstacle(self, loader):
        if loader in NEED_MOUNT and not self.mount:
            return {"error": "mounting failed"}
        if time.monotonic() - self.start > self.arguments.deadline:
            return {"error": "past the deadline"}
        return None

    def daemon_time(self):
        status = control("status", self.mount)
        workers = [device["worker"] for device in status["devices"] if device["worker"]]
        return sum(map(processor_time, [status["pid"], *workers]))

    def load(self, row, prepare, workload, confine):
        loader, device = row["loader"], self.arguments.device
        if obstacle := self.obstacle(loader):
            return obstacle
        if loader == LINK:
            return in_child(self.arguments.timeout, measure_link, device, workload.size)
        try:
            workload.set_cached(row["cached"])
        except OSError as error:
            return {"error": str(error)}
        if loader == DISK:
            return measure_disk(workload)
        inside = self.mount and f"{self.mount}/tensors/{workload.directory.name}"
        cores = int(row["cores"].removeprefix("quota"))
        paths = workload.files, str(workload.directory), inside
        task = Task(*paths, device, row["cached"], workload.names, cores)
        before = loader in NEED_MOUNT and self.daemon_time()
        result = in_child(self.arguments.timeout, measure_load, prepare, task, workload, confine)
        if loader in NEED_MOUNT and "error" not in result:
            result["cpu_seconds"] += self.daemon_time() - before
        return result

    def contenders(self, cached):
        """For each loader, its settings."""
        loaders = {LINK if cached else DISK: {"": None}}
        loaders |= {n: LOADERS[n] for n in self.arguments.only if cached or n != "weightfs-attach"}
        for setting in self.arguments.sweep:
            options, _, tuning = setting.partition(";")
            swept = functools.partial(weightfs_load, options=options, tuning=tuning)
            loaders[f"weightfs {setting}"] = {"": swept}
        return loaders

    def compare(self, workload, case, confine):
        """The loaders take turns, so that a slow spell of the machine falls on all alike.

        Their order changes, so that none always follows the one that leaves the most to clear up.
        """
        loaders = self.contenders(case["cached"])
        if isinstance(workload, Packed):
            loaders = {n: s for n, s in loaders.items() if n.startswith(("weightfs", LINK, DISK))}
        rows = [case | {"loader": name, "setting": "", "runs": []} for name in loaders]
        self.results["loads"] += rows

        def run(row, setting):
            result = self.load(row, loaders[row["loader"]][setting], workload, confine)
            self.record(f"{loaders_report.title(row)}, {row['loader']} {setting}", result)
            return result

        for row in rows:
            settings = loaders[row["loader"]]
            # The first load has the daemon parse the checkpoint; the first attach loads it.
            if row["loader"] in NEED_MOUNT and case["cached"]:
                row["first"] = run(row, "")
            elif len(settings) > 1:
                trials = {name: run(row, name) for name in settings}
                row["setting"] = min(trials, key=lambda name: trials[name].get("seconds", math.inf))
                if self.arguments.quick_peers and "seconds" in trials[row["setting"]]:
                    row["runs"].append(trials[row["setting"]])
        repeated = [row for row in rows if not row["runs"]]
        for _ in range(self.arguments.runs if case["cached"] else self.arguments.cold_runs):
            for row in self.shuffled(row for row in repeated if "error" not in row):
                result = run(row, row["setting"])
                if "error" in result:
                    row |= result
                else:
                    row["runs"].append(result)

    def run_case(self, workload, cores, cached):
        """On a mount of its own, whose daemon has the same cores."""
        case = {"workload": workload.name, "cached": cached, "size": workload.size}
        case["cores"] = cores or str(self.results["processors"])
        with contextlib.ExitStack() as stack:
            try:
                confine = stack.enter_context(confinement(cores))
            except OSError as error:
                print(f"{loaders_report.title(case)} is left out: {error}")
                return
            directory, options = workload.directory.parent, self.arguments.options
            self.mount = stack.enter_context(mounted(directory, options, confine))
            self.compare(workload, case, confine)

    def first_token(self, workload, how, environment):
        if obstacle := self.obstacle(how):
            return obstacle
        path = f"{self.mount}/tensors/{workload.name}" if how in NEED_MOUNT else workload.directory
        try:
            workload.set_cached(True)
            if how == "weightfs-attach":
                control("load", path, "--device", self.arguments.device)
            start = time.monotonic()
            program = subprocess.run(
                [sys.executable, "-c", FIRST_TOKEN, path, self.arguments.device, how],
                capture_output=True,
                text=True,
                env=environment,
                timeout=4 * self.arguments.timeout,
                check=False,
            )
        except (OSError, subprocess.SubprocessError) as error:
            return {"error": str(error)[-300:]}
        if program.returncode:
            return {"error": program.stderr.strip()[-300:] or f"status {program.returncode}"}
        imported, loaded, answered, token = map(float, program.stdout.split()[-4:])
        times = {"imports": imported - start, "model": loaded - imported}
        return times | {"seconds": answered - start, "token": int(token)}

    def first_tokens(self, workload):
        with (
            program_environment() as environment,
            mounted(workload.directory.parent, self.arguments.options) as self.mount,
        ):
            # The first program also compiles transformers, and caches the GPU's libraries.
            self.first_token(workload, "weightfs", environment)
            for _ in range(self.arguments.token_runs):
                for how in self.shuffled(["transformers", "weightfs-mount", "weightfs-attach"]):
                    result = self.first_token(workload, how, environment)
                    self.results["first_token"].append({"how": how} | result)
                    self.record(f"first token, {how}", result)


def version(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("directory", type=Path, help="where the checkpoints are generated and kept (21 GB)")
    add("--runs", type=int, default=3, help="of each cached load (3)")
    add("--cold-runs", type=int, default=3, help="of each load from the disk (3)")
    add("--token-runs", type=int, default=3, help="of each first token (3; 0 for none)")
    add("--quick-peers", action="store_true", help="a peer's fastest trial is its only run")
    add("--only", nargs="+", choices=LOADERS, default=list(LOADERS), help="these loaders")
    add(
        "--cases",
        nargs="+",
        default=CASES,
        metavar="WORKLOAD[:CORES[:cold]]",
        help="dense, misaligned, paged, packed, small or million; on N cores or under quotaN",
    )
    add("--sweep", nargs="+", default=[], metavar="'OPTIONS;TUNING'", help="more settings to time")
    add("--timeout", type=float, default=30, help="seconds for one process (30)")
    add("--deadline", type=float, default=float("inf"), help="seconds after which nothing starts")
    add("--device", default="cuda:0")
    add("--scale", type=float, default=1, help="of the checkpoints, for a trial (1)")
    add("-o", dest="options", help="the mount's options")
    add("--json", type=Path, default=Path("loaders.json"), help="written as the results come")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    sys.path.insert(0, PACKAGE)
    directory = arguments.directory.resolve()
    pool()  # before forking, so that no child makes it again
    benchmark = Benchmark(arguments)

    @functools.lru_cache(1)
    def generated(name):
        scale = arguments.scale
        workload = (
            Packed(directory, scale, CTL) if name == "packed" else Workload(directory, name, scale)
        )
        workload.generate()
        return workload

    for case in arguments.cases:
        name, cores, state = (*case.split(":"), "", "")[:3]
        benchmark.run_case(generated(name), cores, cached=state != "cold")
    if arguments.token_runs:
        benchmark.first_tokens(generated("dense"))
    benchmark.save()
    print(loaders_report.tables(benchmark.results))


if __name__ == "__main__":
    main()
