"""Times weightfsctl stats beside safetensors with torch, on all cores, from the page cache.

usage: python tests/bench/stats.py

torch is given the cheapest calls that yield the same figures, and is not charged for its import.
The exit status is 1 if a ratio is under the target.
"""

import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import safetensors.torch
import torch

BUILD = Path(os.environ.get("WEIGHTFS_BUILD", Path(__file__).resolve().parents[2] / "build"))
TARGET = 3
# A dtype, the shape of each tensor, and how many.
CASES = [
    (torch.bfloat16, (4096, 4096), 32),
    (torch.float32, (4096, 4096), 16),
    (torch.bfloat16, (512, 512), 1000),
    (torch.float32, (768, 768), 250),
]


def with_torch(path):
    with safetensors.safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            values = file.get_tensor(name).float()
            least, greatest = torch.aminmax(values)
            torch.std_mean(values)
            for counted in (values, values.isnan(), values.isinf()):
                torch.count_nonzero(counted)
            torch.histc(values, 16, least, greatest)


def compare(path, dtype, shape, count):
    tensor = (torch.randn(shape) / 50).to(dtype)
    safetensors.torch.save_file({str(i): tensor.clone() for i in range(count)}, path)
    command = [BUILD / "src/ctl/weightfsctl", "stats", path]
    sides = lambda: with_torch(path), lambda: subprocess.check_output(command)
    theirs, ours = (min(timeit.repeat(side, number=1, repeat=3)) for side in sides)
    rates = "".join(f"{tensor.nbytes * count / 1e9 / seconds:10.2f}" for seconds in (theirs, ours))
    print(f"{dtype!s:15}{count:5} of {shape!s:13}{rates}{theirs / ours:7.1f}")
    return theirs / ours >= TARGET


def main():
    print(f"GB/s on {torch.get_num_threads()} cores, best of 3{'torch':>20}  weightfs  ratio")
    with tempfile.TemporaryDirectory() as directory:
        met = [compare(Path(directory, "m.safetensors"), *case) for case in CASES]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
