"""Times loads from a store on loopback, beside Run:ai's streamer, s5cmd and huggingface_hub.

The shaped store answers after 40 ms, with 50 MB/s a connection and 400 MB/s in all. A peer runs if
it is installed, at each of a few settings, and its best is shown. `mounted` needs rclone. Every run
starts with an empty cache, in a process of its own, and the imports are not timed. The exit status
is 1 if a target is missed.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import mmap
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("WEIGHTFS_BUILD", HERE.parents[1] / "build")).resolve()
sys.path.insert(0, str(BUILD / "src/python"))
import weightfs  # noqa: E402

CTL = BUILD / "src/ctl/weightfsctl"
DAEMON = BUILD / "src/fs/weightfs"
BANDWIDTH = 400e6
MIB = 1 << 20
TENSOR = 32 * MIB
SHARDS = 4
PATIENCE = 10  # seconds for one run
missed = []


@dataclasses.dataclass
class Run:
    seconds: float = float("inf")
    processor: float = 0
    memory: int = 0  # the most that was resident, beyond what was at the start
    reads: int = 0
    note: str = ""


def write_model(directory, shards, tensors, values):
    """Each tensor is VALUES, which are spread as a model's weights are."""
    directory.mkdir(parents=True)
    data = values.view(torch.uint8).numpy().tobytes()
    for shard in range(shards):
        header = {
            f"layers.{shard}.{n}": {
                "dtype": "BF16",
                "shape": list(values.shape),
                "data_offsets": [n * len(data), (n + 1) * len(data)],
            }
            for n in range(tensors)
        }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(directory / f"model-{shard + 1:05}-of-{shards:05}.safetensors", "wb") as file:
            file.writelines([len(text).to_bytes(8, "little"), text, *[data] * tensors])
            file.flush()
            os.fsync(file.fileno())


def usage():
    own, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(own[:2]) + sum(children[:2]), own.ru_maxrss << 10


def touch_memory(size):
    """A virtual machine may hand idle pages to its host, and then pay seconds a GiB to get them
    back. So every contender is given pages that have just been used."""
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        for at in range(0, size, mmap.PAGESIZE):
            memory[at] = 1


def command(*words):
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


class Bench:
    def __init__(self, top, arguments, size):
        self.top = top
        self.scratch = top / "scratch"
        self.device = arguments.device
        self.repeats = arguments.repeats
        self.touches = not arguments.idle_pages
        self.values = (torch.randn(TENSOR // 2 // 4096, 4096) / 50).bfloat16()
        tensors = max(round(size / SHARDS / TENSOR), 1)
        self.count = SHARDS * tensors
        self.size = self.count * TENSOR
        write_model(top / "store/plain", SHARDS, tensors, self.values)
        self.files = sorted(f"plain/{path.name}" for path in (top / "store/plain").iterdir())

    @contextlib.contextmanager
    def serving(self, kind):
        print(f"\n{self.size / 1e9:.2f} GB from the {kind} store, to {self.device}", flush=True)
        words = [sys.executable, HERE / "remote_store.py", self.top / "store", kind]
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as store:
            self.url = store.stdout.readline().decode().strip()
            self.is_shaped = kind != "unshaped"
            for name in list(os.environ):
                if name.startswith(("AWS_", "HF_")) or name.lower().endswith("_proxy"):
                    del os.environ[name]
            os.environ.update(
                AWS_ENDPOINT_URL=self.url,
                AWS_EC2_METADATA_DISABLED="true",
                AWS_ACCESS_KEY_ID="bench",
                AWS_SECRET_ACCESS_KEY="bench",
                AWS_REGION="us-east-1",
                HF_ENDPOINT=self.url,
                HF_HOME=str(self.scratch / "hub"),
                HF_HUB_DISABLE_PROGRESS_BARS="1",
                HF_HUB_DISABLE_TELEMETRY="1",
                HOME=str(self.scratch),
                XDG_CACHE_HOME=str(self.scratch / "cache"),
            )
            yield

    def count_reads(self):
        with urllib.request.urlopen(f"{self.url}/count") as answer:
            return int(answer.read())

    def child(self, prepare, settings, pipe):
        os.setpgid(0, 0)
        os.environ.update(settings)
        torch.set_num_threads(1)
        torch.zeros(1, device=self.device)
        work = prepare()
        pipe.send("ready")
        processor, memory = usage()
        start = time.perf_counter()
        tensors = work()
        if self.device != "cpu":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        run = Run(seconds, usage()[0] - processor, usage()[1] - memory)
        if tensors is not None:
            values = self.values.to(self.device).view(torch.int16)
            assert len(tensors) == self.count
            assert all(torch.equal(each.view(torch.int16), values) for each in tensors.values())
        pipe.send(run)

    def once(self, prepare, settings, patience):
        """prepare() gives the function to time, which returns the tensors or None."""
        self.scratch.mkdir(exist_ok=True)
        self.count_reads()
        if self.is_shaped and self.touches:
            touch_memory(3 * self.size)
        ours, theirs = multiprocessing.Pipe(duplex=False)
        fork = multiprocessing.get_context("fork")
        process = fork.Process(target=self.child, args=(prepare, settings, theirs))
        process.start()
        theirs.close()
        try:
            ours.recv()
            run = ours.recv() if ours.poll(patience) else Run(note=f"not done in {patience} s")
        except EOFError:
            run = Run(note="failed")
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
        run.reads = self.count_reads()
        shutil.rmtree(self.scratch)
        return run

    def row(self, name, prepare, choices=None, size=None, patience=PATIENCE):
        """The best of a peer's CHOICES of settings, or else the median of several runs."""
        runs = [self.once(prepare, each, patience) for each in choices or [{}] * self.repeats]
        runs.sort(key=lambda run: run.seconds)
        run = runs[0 if choices else len(runs) // 2]
        rate = (size or self.size) / run.seconds
        figures = f"{run.seconds:6.2f} s {rate / 1e9:6.2f} GB/s {run.processor:6.2f} s of CPU"
        if self.is_shaped:
            figures += f" {rate / BANDWIDTH:5.2f} of the bandwidth {run.reads:4} reads"
        print(f"  {name:28} {run.note or figures}", flush=True)
        return run

    def share(self, run):
        return self.size / run.seconds / BANDWIDTH

    def load(self, path="s3://bucket/plain"):
        return lambda: lambda: weightfs.load(path, device=self.device)

    def streamer(self):
        from runai_model_streamer import SafetensorsStreamer

        def work():
            with SafetensorsStreamer() as streamer:
                streamer.stream_files([f"s3://bucket/{name}" for name in self.files])
                return {name: each.to(self.device) for name, each in streamer.get_tensors()}

        return work

    def s5cmd(self):
        words = ["s5cmd", "--endpoint-url", self.url, "cp", "-c", os.environ["PARTS"], "-p", "8"]
        return lambda: command(*words, "s3://bucket/plain/*", f"{self.scratch}/")

    def hub(self):
        from huggingface_hub import snapshot_download

        def work():
            snapshot_download("org/model", allow_patterns="plain/*", max_workers=32)

        return work

    def peers(self, tries=None):
        """Their runs. s5cmd and huggingface_hub only download."""
        fixed = {
            "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
            "RUNAI_STREAMER_LOG_LEVEL": "ERROR",
        }
        workers = [fixed | {"RUNAI_STREAMER_CONCURRENCY": count} for count in ("32", "16", "8")]
        parts = [{"PARTS": count} for count in ("8", "32")]
        find = importlib.util.find_spec
        for name, is_there, prepare, choices in [
            ("Run:ai streamer", find("runai_model_streamer_s3"), self.streamer, workers),
            ("s5cmd", shutil.which("s5cmd"), self.s5cmd, parts),
            ("huggingface_hub", find("huggingface_hub"), self.hub, [{}]),
        ]:
            if is_there:
                yield self.row(name, prepare, choices[:tries])
            else:
                print(f"  {name:28} is not installed")


def target(name, value, least=0, most=float("inf")):
    is_met = least <= value <= most
    missed.extend([name] * (not is_met))
    goal = f"at least {least}" if least else f"at most {most}"
    print(f"{name}: {value:.2f} ({goal}){'' if is_met else ', MISSED'}", flush=True)


def ctl(*words):
    return lambda: lambda: command(CTL, *words)


@contextlib.contextmanager
def mounting(point, *words):
    point.mkdir()
    command(*words)
    try:
        yield point
    finally:
        command("fusermount3", "-uz", point)
        point.rmdir()


def shaped(bench):
    command(CTL, "pack", bench.top / "store/plain", bench.top / "store/packed")
    write_model(bench.top / "store/many", 100, 1, bench.values[:64])
    write_model(bench.top / "store/one", 1, 1, bench.values.repeat(8, 1))
    with bench.serving("shaped"):
        plain = bench.row("load", bench.load())
        packed = bench.row("load, packed", bench.load("s3://bucket/packed"))
        fetched = bench.row("fetch", ctl("fetch", "s3://bucket/plain"), [{}])
        from_hub = bench.row("fetch, from the Hub", ctl("fetch", "hf://org/model/plain"), [{}])
        listed = bench.row("ls of 100 shards", ctl("ls", "s3://bucket/many"), [{}], size=1)
        point = bench.top / "mount"
        with mounting(point, DAEMON, "s3://bucket/one", point):
            [tensor] = point.glob("tensors/**/layers.0.0")
            cat = lambda: lambda: command("cat", tensor)  # noqa: E731
            read = bench.row("cat through a mount", cat, [{}], 8 * TENSOR)
        best = min((run.seconds for run in bench.peers(2)), default=float("inf"))
    target("load, as a share of the bandwidth", bench.share(plain), 0.85)
    target("fetch, likewise", min(bench.share(fetched), bench.share(from_hub)), 0.85)
    print(f"against the peers: load {best / plain.seconds:.2f}, fetch {best / fetched.seconds:.2f}")
    target("packed, against unpacked", plain.seconds / packed.seconds, 1.35)
    target("seconds for ls", listed.seconds, most=1)
    target("cat, as a share of the bandwidth", 8 * TENSOR / read.seconds / BANDWIDTH, 0.7)
    tensors = bench.size if bench.device == "cpu" else 0
    target("MiB beyond the tensors", (plain.memory - tensors) / MIB, most=512)


def stalling(bench):
    with bench.serving("stalling"):
        loaded = bench.row("load", bench.load(), [{}])
        fetched = bench.row("fetch", ctl("fetch", "s3://bucket/plain"), [{}])
        list(bench.peers(1))
    target("load under stalls, as a share of the bandwidth", bench.share(loaded), 0.7)
    target("fetch, likewise", bench.share(fetched), 0.7)


def unshaped(bench):
    with bench.serving("unshaped"):
        loaded = bench.row("load", bench.load())
        bench.row("load, without the cache", bench.load(), [{"WEIGHTFS_CACHE_LIMIT": "0"}] * 2)
        best = min((run.seconds for run in bench.peers(2)), default=float("inf"))
    target("GB/s, on 16 cores", bench.size / loaded.seconds / 1e9, 5)
    target("against the best peer", best / loaded.seconds, 1)


def mounted(bench):
    if not shutil.which("rclone"):
        print("rclone is not installed")
        return
    point = bench.top / "rclone"
    with bench.serving("shaped"):
        remote = f":s3,provider=Other,list_version=2,endpoint='{bench.url}':bucket"
        with mounting(point, "rclone", "mount", "--daemon", "--read-only", remote, point):
            loaded = bench.row(
                "load over rclone mount", bench.load(point / "plain"), [{}], patience=30
            )
            copy = lambda: lambda: command("cp", point / bench.files[0], bench.scratch)  # noqa: E731
            copied = bench.row("cp of one shard", copy, [{}], bench.size / SHARDS, 30)
    target("load, against cp", copied.seconds * SHARDS / loaded.seconds, 1)


def main():
    parts = {part.__name__: part for part in (shaped, stalling, mounted, unshaped)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="for the store's files and the caches")
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--idle-pages", action="store_true", help="touch no memory before a run")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    with tempfile.TemporaryDirectory(dir=arguments.directory) as top:
        bench = Bench(Path(top).resolve(), arguments, arguments.gigabytes * 1e9)
        for name in arguments.only or parts:
            parts[name](bench)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
