"""Generated safetensors checkpoints, and what a copy of each should hold."""

import contextlib
import ctypes
import json
import mmap
import os
import struct
import zlib

import numpy as np

GUARD = 0xA5
MAP_LOCKED = 0x2000


def header(sizes, remainder, dtype="U8"):
    """The start of a file of flat tensors, whose data begins REMAINDER past a page boundary."""
    entries, at = {}, 0
    for name, size in sizes.items():
        shape = [size * 8 // int(dtype.lstrip("BFU"))]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [at, at + size]}
        at += size
    text = json.dumps(entries).encode()
    text += b" " * ((remainder - 8 - len(text)) % mmap.PAGESIZE)
    return struct.pack("<Q", len(text)) + text


class Model:
    """A checkpoint of random tensors, with one dictionary of sizes for each of its files."""

    def __init__(self, directory, stem, *shards, remainder=1, seed=0, dtype="U8"):
        random = np.random.default_rng([seed, zlib.crc32(stem.encode())])
        self.name = f"{stem}.safetensors"
        self.tensors = {}
        for number, sizes in enumerate(shards, 1):
            shard = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
            self.path = directory / f"{stem}{shard}.safetensors"
            tensors = {name: random.bytes(size) for name, size in sizes.items()}
            draft = directory / ".draft"
            draft.write_bytes(header(sizes, remainder, dtype) + b"".join(tensors.values()))
            draft.rename(self.path)
            self.tensors.update(tensors)

    def entries(self, mount):
        return {tensor["name"]: tensor for tensor in mount.meta(self)["tensors"]}

    def layout(self, mount):
        with mount.open(self) as node:
            whole = bytearray(node.info().size)
        for name, entry in self.entries(mount).items():
            at = entry["layout_offset"]
            whole[at : at + entry["size"]] = self.tensors[name]
        return whole

    def checksum(self, mount):
        return zlib.crc32(self.layout(mount))


def image(size, *placements):
    """SIZE guard bytes, with each (offset, data) written over them."""
    whole = bytearray([GUARD]) * size
    for at, data in placements:
        assert at + len(data) <= size
        whole[at : at + len(data)] = data
    return whole


def assert_same(found, expected):
    """Says where two buffers differ, without printing them."""
    assert len(found) == len(expected)
    if found != expected:
        wrong = np.flatnonzero(np.frombuffer(found, np.uint8) != np.frombuffer(expected, np.uint8))
        raise AssertionError(f"{len(wrong)} bytes differ, from {wrong[0]} to {wrong[-1]}")


def cached_fraction(path):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
        pages = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        arguments = map(ctypes.c_void_p, (address, len(mapping), pages.ctypes.data))
        assert ctypes.CDLL(None).mincore(*arguments) == 0
        return float((pages & 1).mean())


def drop_cache(path, offset=0):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), offset, 0, os.POSIX_FADV_DONTNEED)


def warm_cache(path):
    if cached_fraction(path) == 1:
        return
    buffer = bytearray(8 << 20)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


@contextlib.contextmanager
def held_in_cache(*paths):
    """Keeps the files in the page cache, which some hosts drain even with memory to spare.

    Yields whether it could: that takes root, or a high `ulimit -l`.
    """
    with contextlib.ExitStack() as mappings:
        are_held = True
        for path in paths:
            with open(path, "rb") as file:
                # A fault on a page that is being written back looks like a wait for the disk.
                os.fsync(file.fileno())
                # Not mlock, which the sanitizers turn into nothing.
                flags = mmap.MAP_SHARED | MAP_LOCKED
                try:
                    mappings.enter_context(mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ))
                except (BlockingIOError, PermissionError):
                    are_held = False
        yield are_held
