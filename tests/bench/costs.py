#!/usr/bin/env python3
"""Measures the costs that could grow with a directory or with time, and how soon a stall lets go.

usage: costs.py DIRECTORY

It writes 200 MB there, and exits with 1 if a target is missed. WEIGHTFS_BUILD names the build.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("WEIGHTFS_BUILD", TOP / "build")).resolve()
CTL = BUILD / "src/ctl/weightfsctl"
sys.path.insert(0, str(TOP / "tests/support"))
from stwriter import tensor, write, write_shards  # noqa: E402


@contextlib.contextmanager
def mounted(path, *command, **options):
    path.mkdir()
    process = subprocess.Popen(command, **options)
    try:
        while not path.is_mount():
            time.sleep(0.01)
        yield process
    finally:
        subprocess.run(["fusermount3", "-uz", path], check=True)
        process.wait()


def weightfs(home, source, *options):
    return mounted(home / "mnt", BUILD / "src/fs/weightfs", source, home / "mnt", "-f", *options)


def faultyfs(home):
    path = home / "slow"
    return mounted(path, BUILD / "tests/faulty/faultyfs", path, cwd=home / "source")


def mib(process, field="VmRSS"):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) / 1024


def seconds(action):
    start = time.monotonic()
    action()
    return time.monotonic() - start


def control(*arguments):
    subprocess.run([CTL, *arguments], check=True, stdout=subprocess.DEVNULL)


def many(count):
    return dict.fromkeys((f"model.layers.{n}.mlp.weight" for n in range(count)), tensor())


def trainer(home):
    saved = write(home / "model.safetensors", many(20_000))
    with weightfs(home, home / "source", "-o", "refresh=0.01") as daemon:
        for step in range(100):
            (home / f"source/step-{step}").mkdir()
            shutil.copy(saved, home / f"source/step-{step}")
            shutil.rmtree(home / f"source/step-{step - 2}", ignore_errors=True)
            time.sleep(0.02)
            (home / f"mnt/tensors/step-{step}/{saved.name}/model.layers.0.mlp.weight").read_bytes()
        yield "100 checkpoints of 20,000 tensors, two kept: the daemon", mib(daemon), "MiB", 64


def siblings(home):
    library = ctypes.CDLL(BUILD / "src/lib/libweightfs.so")
    library.wfs_checkpoint_open.restype = library.wfs_engine_new.restype = ctypes.c_void_p
    engine = ctypes.c_void_p(library.wfs_engine_new(None, None))

    def open_one(path):
        checkpoint = library.wfs_checkpoint_open(engine, os.fsencode(path), None)
        assert checkpoint
        library.wfs_checkpoint_close(ctypes.c_void_p(checkpoint))

    for count in (5_000, 20_000):
        for n in range(count):
            write(home / f"source/{count}/f{n}.safetensors", {"w": tensor()})
    time.sleep(2)
    paths = [home / f"source/20000/f{n}.safetensors" for n in range(21)]
    first, *later = (seconds(lambda path=path: open_one(path)) * 1e3 for path in paths)
    yield "one file among 20,000: a process's first", first, "ms", 2
    yield "one file among 20,000: each further one", statistics.median(later), "ms", 2
    yield (
        "reading that directory's names alone",
        seconds(lambda: os.listdir(paths[0].parent)) * 1e3,
        "ms",
        None,
    )
    with weightfs(home, home / "source"):
        few, lots = (
            seconds(lambda n=n: control("check", home / f"mnt/tensors/{n}"))
            for n in (5_000, 20_000)
        )
    yield "check of 20,000 in a mount", lots, "s", None
    yield "the same, against 5,000", lots / few, "times", 6


def slow_shards(home):
    write_shards(home / "source", [{f"t{n}": tensor()} for n in range(200)])
    for shard in list((home / "source").glob("*.safetensors")):
        Path(f"{shard}.slow").touch()
    with faultyfs(home):
        taken = seconds(lambda: control("ls", home / "slow"))
    yield "200 shard headers at 20 ms a read", taken, "s", 2


def documents(home):
    write(home / "source/m.safetensors", many(100_000))
    path = home / "mnt/meta/m.safetensors.json"
    with weightfs(home, home / "source") as daemon, contextlib.ExitStack() as stack:
        before = mib(daemon)
        for _ in range(20):
            stack.enter_context(open(path, "rb"))
        copies = (mib(daemon) - before) / (path.stat().st_size / 2**20)
    yield "20 opens of the meta/ file of 100,000 tensors", copies, "copies", 1.5


def stalls(home):
    write(home / "source/sub/m.safetensors", many(1))
    switch = home / "source/sub/m.safetensors.stall"
    script = "import os, sys; os.listdir(sys.argv[1])"
    with faultyfs(home), weightfs(home, home / "slow"):
        switch.touch()
        try:
            for ending in (signal.SIGINT, signal.SIGKILL):
                command = [sys.executable, "-c", script, home / "mnt/tensors/sub/m.safetensors"]
                client = subprocess.Popen(command, stderr=subprocess.DEVNULL)
                time.sleep(1)
                client.send_signal(ending)
                yield (
                    f"a stalled client's end after {ending.name}",
                    seconds(lambda c=client: c.wait(5)),
                    "s",
                    2,
                )
        finally:
            switch.unlink()


def main():
    missed = False
    for measure in (trainer, siblings, slow_shards, documents, stalls):
        home = Path(sys.argv[1]).resolve() / measure.__name__
        (home / "source").mkdir(parents=True)
        for what, figure, unit, target in measure(home):
            misses = target is not None and figure >= target
            missed |= misses
            verdict = f"under {target}{': MISSED' * misses}" if target else ""
            print(f"| {what} | {figure:.3g} {unit} | {verdict} |", flush=True)
        shutil.rmtree(home)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main() if len(sys.argv) == 2 else __doc__)
