"""Times packed files on the processor, beside the original, zstd and ZipNN.

usage: python tests/bench/packed.py DIRECTORY MODEL.safetensors

MODEL is a real BF16 model; the timings use its values four times over, in DIRECTORY. The peers need
`pip install zstandard zipnn`, and work from memory. Speeds count the original's bytes, and are the
best of 5. The exit status is 1 if a target is missed.
"""

import os
import resource
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import zstandard
from derive import CTL, missed, mounted, report, run, timed, weightfs
from safetensors.torch import load_file, save_file

RUNS = range(5)


def processor_seconds(*command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run(*command)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])


def sizes(top, model):
    run(CTL, "pack", model, top / "real")
    share = next((top / "real").iterdir()).stat().st_size / model.stat().st_size
    print(f"weightfs: {share:.4f} of the size (target 0.71)")
    missed.extend(["size"] * (share > 0.71))
    data = model.read_bytes()[-(model.stat().st_size // 4 * 2) :]
    vars(torch.jit).setdefault("script", lambda function: function)  # ZipNN 0.5 wants it
    znn = __import__("zipnn").ZipNN(bytearray_dtype="bfloat16", threads=1)
    peers = {
        "zstd -3": (zstandard.compress, zstandard.decompress),
        "ZipNN": (lambda data: znn.compress(bytearray(data)), znn.decompress),
    }
    for name, (compress, decompress) in peers.items():
        packed = compress(data)
        rate = len(data) / 1e9 / min(timed(decompress, packed) for _ in RUNS)
        print(f"{name}: {len(packed) / len(data):.4f} of the size, decodes {rate:.2f} GB/s a core")


def speeds(top, model):
    plain, packed = top / "plain", top / "packed"
    plain.mkdir()
    values = torch.cat([tensor.flatten() for tensor in load_file(model).values()])
    tensors = {"all": values.repeat(4)}
    save_file(tensors, plain / "m.safetensors")
    os.sync()
    size = (plain / "m.safetensors").stat().st_size / 1e9

    def pack():
        shutil.rmtree(packed, ignore_errors=True)
        return processor_seconds(CTL, "pack", plain, packed)

    def first_pass(source):
        with mounted(source) as mount:
            return run("cat", *(mount / "tensors/m.safetensors").iterdir())

    def cold(source):
        for path in source.iterdir():
            with path.open() as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return timed(weightfs.load, source)

    report("pack and read back: GB/s a core", size / min(pack() for _ in RUNS), 1, "")
    seconds = min(processor_seconds(CTL, "cat", packed, "all") for _ in RUNS)
    report("read, verify and decode: GB/s a core", size / seconds, 4, "")
    for title, measure, target in ("a first pass", first_pass, 0.8), ("load, cold", cold, 1.35):
        theirs, ours = map(
            min, zip(*((measure(plain), measure(packed)) for _ in RUNS), strict=True)
        )
        report(f"{title}, to the original's", theirs / ours, target, f"{size / ours:.2f} GB/s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as directory:
        sizes(Path(directory), Path(sys.argv[2]))
        speeds(Path(directory), Path(sys.argv[2]))
    sys.exit(bool(missed))
