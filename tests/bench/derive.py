"""Times derived checkpoints beside their sources, their conversions on one core, and export.

usage: python tests/bench/derive.py DIRECTORY

It writes 5 GB in DIRECTORY, and mounts there. All is read from the page cache. Each figure is the
best of 7, or of 99 where it is milliseconds, and the sides take turns. The exit status is 1 if a
target is missed.
"""

import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import save_file

BUILD = Path(os.environ.get("WEIGHTFS_BUILD", Path(__file__).resolve().parents[2] / "build"))
sys.path.insert(0, str(BUILD / "src/python"))
import weightfs  # noqa: E402

CTL = BUILD / "src/ctl/weightfsctl"
EDIT = [{"drop": "l.0"}, {"rename": "l.*", "to": "layers.*"}, {"metadata": {"a": "b"}}]
SHAPE = (8192, 8192)
missed = []


def derive(path, base, *steps):
    text = json.dumps({"version": 1, "steps": [{"add": base.name}, *steps]})
    Path(f"{path}.derive.json").write_text(text)
    return path


def timed(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def run(*command):
    return timed(lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True))


def report(title, figure, target, beside):
    print(f"{title:52}{figure:7.2f}  (target {target:4})  {beside}", flush=True)
    if figure < target:
        missed.append(title)


def compare(title, measure, baseline, ours, target=0.9):
    rounds = [(measure(baseline), measure(ours)) for _ in range(7 if target > 0.8 else 99)]
    theirs, own = map(min, zip(*rounds, strict=True))
    report(title, theirs / own, target, f"{own:.4f} s beside {theirs:.4f}")


@contextmanager
def mounted(source):
    with tempfile.TemporaryDirectory() as path:
        run(BUILD / "src/fs/weightfs", source, path)
        try:
            yield Path(path)
        finally:
            run("fusermount3", "-u", path)


def readiness(top):
    size, count = 50_000_000, 2000
    header = {
        f"l.{i}": {"dtype": "F32", "shape": [size // 4], "data_offsets": [i * size, (i + 1) * size]}
        for i in range(count)
    }
    text = json.dumps(header).encode()
    base = top / "sparse.safetensors"
    base.write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(base, 8 + len(text) + size * count)
    edit = derive(top / "e.safetensors", base, *EDIT, {"cast": "*", "to": "BF16"})

    def first_bytes(path):
        start = time.perf_counter()
        with mounted(top) as mount, open(mount / "aligned" / path.name, "rb", 0) as file:
            file.read(8)
            return time.perf_counter() - start

    compare("100 GB: ls, to its source's", lambda path: run(CTL, "ls", path), base, edit, 0.8)
    compare("100 GB: mounting and opening under aligned/", first_bytes, base, edit, 0.8)


def untouched(top):
    base = top / "base.safetensors"
    values = torch.randn(SHAPE).bfloat16()
    save_file({f"l.{i}": values + i if i else values[:1] + 0 for i in range(9)}, base)
    edit = derive(top / "e.safetensors", base, *EDIT)
    os.sync()

    def read(path):
        with mounted(top) as mount:
            return run("cat", *(mount / "tensors" / path.name).iterdir())

    def write(command):
        (top / "out.safetensors").unlink(missing_ok=True)
        return run(*command, top / "out.safetensors")

    compare("untouched: reading a mount, to its source's", read, base, edit)
    compare("untouched: weightfs.load", lambda path: timed(weightfs.load, path), base, edit)
    compare("export, to cp", write, ["cp", "--reflink=never", base], [CTL, "export", edit])
    # It fails if it takes more.
    write(["prlimit", f"--data={256 << 20}", CTL, "export", edit])


def conversions(top):
    values = torch.randn(2, *SHAPE)
    fp8 = values.to(torch.float8_e4m3fn)
    cases = {
        "cast F32 to BF16": ({"w": values}, "BF16"),
        "cast F32 to F16": ({"w": values}, "F16"),
        "cast BF16 to F16": ({"w": values.bfloat16()}, "F16"),
        "cast F16 to BF16": ({"w": values.half()}, "BF16"),
        "cast BF16 to F32": ({"w": values.bfloat16()}, "F32"),
        "cast BF16 to F8_E4M3": ({"w": values.bfloat16()}, "F8_E4M3"),
        "dequantize FP8 by block": ({"w": fp8, "w_scale": torch.rand(2, 64, 64)}, "BF16"),
        "dequantize FP8 by channel": ({"w": fp8, "w_scale": torch.rand(2, 8192, 1)}, "BF16"),
        "dequantize FP8 by tensor": ({"w": fp8, "w_scale": torch.rand(())}, "BF16"),
    }
    for title, (tensors, to) in cases.items():
        save_file(tensors, top / "m.safetensors")
        os.sync()
        path = derive(top / "e", top / "m.safetensors", {title.split()[0]: "w", "to": to})
        core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
        seconds = min(run(*core, CTL, "cat", path, "w") for _ in range(7))
        size = max(tensors["w"].nbytes, values.numel() * {"F32": 4, "F8_E4M3": 1}.get(to, 2))
        report(f"{title}: GB/s of the wider side", size / 1e9 / seconds, 4, "on one core")


def main():
    for part in readiness, untouched, conversions:
        with tempfile.TemporaryDirectory(dir=sys.argv[1]) as directory:
            part(Path(directory))
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
