"""Compares the decoders with gguf and torch on one core, and times reads in any order.

usage: python tests/bench/decode.py [--large]

Times are processor time. Each side converts bytes in memory into new memory, on huge pages where
the system has them, and frees it. "from file" adds what npy/ also does: reading from the page
cache, 128 KiB of output at a time. --large adds tensors that overflow the cache. The exit status is
1 if a target is missed.
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # torch's switch for what NumPy and weightfs do anyway

import gguf
import numpy as np
import torch

BUILD = Path(os.environ.get("WEIGHTFS_BUILD", Path(__file__).resolve().parents[2] / "build"))
SIDE = 4096
RUNS = 9
LATTICES = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
TARGETS = dict.fromkeys(["Q4_K", "Q6_K", "Q8_0", *LATTICES, "NVFP4"], 5) | {"BF16": 1}
OTHERS = [kind.name for kind in gguf.quants._type_traits if kind.name not in TARGETS]


def ours(path, runs, mode):
    command = [BUILD / "tests/bench/bench-decode", path, "tensor", str(runs), mode]
    return float(subprocess.check_output(command))


def sample(name):
    """Blocks of random bits, with scales of an ordinary size."""
    kind = gguf.GGMLQuantizationType[name]
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (SIDE, SIDE // elements * size), np.uint8)
    blocks[:, 1::2] = blocks[:, 1::2] & 0x8F | 0x20
    if name == "MXFP4":
        blocks[:, ::size] = 120
    return kind, blocks


def compare(directory, name):
    kind, blocks = sample(name)
    writer = gguf.GGUFWriter(directory / "m.gguf", "bench")
    writer.add_tensor("tensor", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    if name == "BF16":
        reference = torch.from_numpy(blocks).view(torch.bfloat16).float
    else:
        reference = lambda: gguf.dequantize(blocks, kind)  # noqa: E731
    theirs = min(timeit.repeat(reference, timer=time.process_time, number=1, repeat=RUNS))
    memory, file = (ours(directory / "m.gguf", RUNS, mode) for mode in ("memory", "sequential"))
    rates = "".join(
        f"{SIDE * SIDE * 4 / seconds / 1e9:11.2f}" for seconds in (theirs, memory, file)
    )
    target = f"  (target {TARGETS[name]})" if name in TARGETS else ""
    print(f"{name:8}{rates}{theirs / memory:8.2f}{theirs / file:11.2f}{target}", flush=True)
    return theirs / memory >= TARGETS.get(name, 0)


def orders(directory, sides):
    print("\ntensor      MiB   ms a MiB: in order  4 KiB reads, scattered")
    for kind in ["strided", "deflated"]:
        for side in sides:
            array = np.random.default_rng(0).integers(0, 16, (side, side), np.int32)
            if kind == "strided":
                np.savez(directory / "m.npz", tensor=array.T)
            else:
                np.savez_compressed(directory / "m.npz", tensor=array)
            size = array.nbytes / 2**20
            runs = 3 if size < 100 else 1
            times = [
                ours(directory / "m.npz", runs, o) / size * 1e3 for o in ("sequential", "scattered")
            ]
            print(f"{kind:9}{size:6.0f}{times[0]:21.2f}{times[1]:24.2f}", flush=True)


def main():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        print(f"GB/s of float32, best of {RUNS}")
        print("dtype     reference   weightfs  from file   ratio  from file")
        met = [compare(Path(name), dtype) for dtype in [*TARGETS, *OTHERS]]
        orders(Path(name), [1000, 2000, 4000] + ([12000] if "--large" in sys.argv else []))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
