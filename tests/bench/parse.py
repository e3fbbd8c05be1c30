"""Processor time and memory to read 10,000 to 1,000,000 tensors, within 1 GiB of addresses.

usage: python tests/bench/parse.py
"""

import io
import os
import resource
import struct
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(TOP / "tests/python"))

import numpy as np  # noqa: E402
import torch  # noqa: E402
from rawfiles import gguf_file  # noqa: E402

BUILD = Path(os.environ.get("WEIGHTFS_BUILD", TOP / "build"))


def names(count):
    return (f"model.layers.{i // 1000}.mlp.experts.{i % 1000}.weight" for i in range(count))


def write_gguf(path, count):
    table = [(name, [4, 2], 0, 32 * i) for i, name in enumerate(names(count))]
    path.write_bytes(gguf_file(table, data=struct.pack("<f", 1) * 8 * count))


def write_zip(path, count):
    torch.save({name: torch.ones(2, 4) for name in names(count)}, path)


def write_legacy(path, count):
    tensors = {name: torch.ones(2, 4) for name in names(count)}
    torch.save(tensors, path, _use_new_zipfile_serialization=False)


def write_npz(path, count):
    np.save(array := io.BytesIO(), np.ones((2, 4), np.float32))
    with zipfile.ZipFile(path, "w") as archive:
        for name in names(count):
            archive.writestr(f"{name}.npy", array.getvalue())


WRITERS = {"gguf": write_gguf, "zip": write_zip, "legacy": write_legacy, "npz": write_npz}


def measure(path):
    """GNU time reports the peak: a child of this process would inherit this one's."""
    command = ["/usr/bin/time", "-f", "%U %S %M", BUILD / "src/ctl/weightfsctl", "ls", path]
    result = subprocess.run(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30)),
    )
    if result.returncode:
        sys.exit(result.stderr.decode())
    user, system, peak = map(float, result.stderr.split())
    return user + system, peak / 1024


def main():
    print("format    tensors  seconds  peak MiB")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "m.bin")
        for name, write in WRITERS.items():
            for count in [10**4, 10**5, 10**6]:
                write(path, count)
                seconds, peak = measure(path)
                print(f"{name:7}{count:10}{seconds:9.2f}{peak:10.0f}", flush=True)


if __name__ == "__main__":
    main()
