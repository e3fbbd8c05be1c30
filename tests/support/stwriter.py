"""Writes safetensors files, sound or not, with the standard library alone.

As a command: stwriter.py PATH [NAME[:DTYPE[:SHAPE]]...], where SHAPE is like 3,4 and the default is
U8:16. The bytes of a tensor depend only on its name, its size and $SEED.
"""

import json
import math
import os
import random
import struct
import sys
from pathlib import Path
from typing import NamedTuple

BITS = {
    name: bits
    for bits, names in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "I16 U16 F16 BF16",
        32: "I32 U32 F32",
        64: "C64 F64 I64 U64",
    }.items()
    for name in names.split()
}


class Tensor(NamedTuple):
    dtype: str
    shape: tuple
    data: bytes


def tensor(dtype="U8", shape=(16,), seed=0):
    """A tensor of seeded random bytes."""
    size = math.prod(shape) * BITS[dtype] // 8
    return Tensor(dtype, tuple(shape), random.Random(seed).randbytes(size))


def write_raw(path, header, data=b""):
    """Writes HEADER (text, bytes or anything JSON) behind its length, then DATA, unchecked."""
    if not isinstance(header, str | bytes):
        header = json.dumps(header)
    if isinstance(header, str):
        header = header.encode()
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)
    return path


def write(path, tensors, metadata=None, misalign=1):
    """Writes {name: Tensor} in order. The data starts MISALIGN bytes past a multiple of 8."""
    header = {} if metadata is None else {"__metadata__": metadata}
    end = 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
        end += len(data)
    text = json.dumps(header, separators=(",", ":"))
    text += " " * ((misalign - len(text)) % 8)
    return write_raw(path, text, b"".join(t.data for t in tensors.values()))


def write_shards(directory, shards, stem="model", index=True):
    """Writes a numbered file for each {name: Tensor} in SHARDS, and their index."""
    weight_map = {}
    for number, tensors in enumerate(shards, 1):
        name = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        write(Path(directory, name), tensors)
        weight_map |= dict.fromkeys(tensors, name)
    if index:
        text = json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2)
        Path(directory, f"{stem}.safetensors.index.json").write_text(text)


def _parse(argument):
    name, _, rest = argument.partition(":")
    dtype, colon, dimensions = rest.partition(":")
    shape = [int(n) for n in dimensions.split(",") if n] if colon else [16]
    return name, tensor(dtype or "U8", shape, os.environ.get("SEED", "") + name)


if __name__ == "__main__":
    write(sys.argv[1], dict(map(_parse, sys.argv[2:])))
