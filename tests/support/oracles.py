"""What the reference libraries say a tensor is, and helpers to hold a mount to that."""

import json
import os
import random
import struct

import numpy as np


def tensor_files(mounted, checkpoint):
    """{name: (dtype, shape, bytes)} as the mount serves them."""
    meta = mounted.meta(checkpoint)
    assert meta["error"] is None
    directory = mounted / "tensors" / checkpoint
    assert sorted(os.listdir(directory)) == sorted(t["file"] for t in meta["tensors"])
    return {
        t["name"]: (t["dtype"], t["shape"], (directory / t["file"]).read_bytes())
        for t in meta["tensors"]
    }


def load_npy(mounted, checkpoint, name):
    return np.load(mounted / "npy" / checkpoint / f"{name}.npy")


def assert_same_floats(actual, expected):
    """Equal in every bit, except that one NaN is as good as another."""
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    nans = np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), nans)
    np.testing.assert_array_equal(actual.view(np.uint32)[~nans], expected.view(np.uint32)[~nans])


def assert_reads_anywhere(path, expected, seed=0, reads=40):
    """Reads at random offsets, past the page cache so that the daemon is asked for just those."""
    rng = random.Random(seed)
    fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
    try:
        for _ in range(reads):
            offset = rng.randrange(len(expected))
            length = rng.choice([1, 3, 130, 1025, 70001])
            assert os.pread(fd, length, offset) == expected[offset : offset + length], offset
    finally:
        os.close(fd)


def safetensors_header(path):
    """The header, and the offset at which the data starts."""
    with open(path, "rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        return json.loads(file.read(length)), 8 + length


def refusal(weightfsctl, path):
    """The message with which a checkpoint is refused. It names the file."""
    message = weightfsctl("ls", path, status=1).stderr
    assert path.name in message
    return message
