"""The checkpoints that gpu.py loads. They hold random bytes, and are kept for the next run."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from rig import models
from rig.paths import KIB, MIB

BLOCK = 32 * MIB


def dense_sizes(layers):
    """The bytes of a bf16 Llama of width 3072: 6.4 GB in 254 tensors at 28 layers."""
    width, narrow, inner = 3072, 1024, 8192
    rows = {"q": width, "k": narrow, "v": narrow, "o": width, "gate": inner, "up": inner}
    rows |= {"down": inner, "norm1": 1, "norm2": 1}
    sizes = {"embedding": 128256 * layers // 28 * width * 2, "norm": width * 2}
    for layer in range(layers):
        sizes |= {f"{layer}.{name}": count * width * 2 for name, count in rows.items()}
    return sizes


class Workload:
    def __init__(self, directory, stem, sizes, remainder):
        self.name = f"{stem}.safetensors"
        self.path = directory / self.name
        self.header = models.header(sizes, remainder)
        self.size = sum(sizes.values())

    def exists(self):
        return self.path.exists() and self.path.stat().st_size == len(self.header) + self.size

    def generate(self):
        draft = self.path.with_name(f".{self.name}.draft")
        with draft.open("wb") as file, ThreadPoolExecutor(4) as pool:

            def write_block(at):
                length = min(BLOCK, self.size - at)
                block = np.random.SFC64(at).random_raw(length // 8)
                assert os.pwrite(file.fileno(), block, len(self.header) + at) == length

            os.pwrite(file.fileno(), self.header, 0)
            list(pool.map(write_block, range(0, self.size, BLOCK)))
            # Writing back would otherwise compete with what is timed.
            os.fsync(file.fileno())
        draft.rename(self.path)

    def warm(self):
        models.warm_cache(self.path)


def prepare(directory, names, scale):
    """Generates those of NAMES that are missing."""
    directory.mkdir(parents=True, exist_ok=True)
    dense = dense_sizes(max(1, round(28 * scale)))
    recipes = {
        "aligned": (dense, 0),
        "misaligned": (dense, 1),
        "small": ({f"t{i}": 48 * KIB for i in range(round(40_000 * scale))}, 8),
        # A third of the size, because a disk is slow.
        "cold": (dense_sizes(max(1, round(9 * scale))), 8),
    }
    workloads = {name: Workload(directory, name, *recipes[name]) for name in names}
    with ThreadPoolExecutor() as pool:
        list(pool.map(Workload.generate, [w for w in workloads.values() if not w.exists()]))
    return workloads
