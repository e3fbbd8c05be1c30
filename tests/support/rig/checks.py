"""Assertions that several test files share."""

import contextlib
import errno
import types

import pytest

from . import cuda, ioctls, models

COUNTERS = "gpu_copies staged_bytes mapped_bytes kernel_bytes direct_bytes loads evictions errors"


@contextlib.contextmanager
def refused(code, *words):
    """The block fails with CODE and a message that holds WORDS."""
    with pytest.raises(OSError) as caught:
        yield caught
    assert errno.errorcode[caught.value.errno] == errno.errorcode[code], caught.value.strerror
    assert " " in caught.value.strerror, "there is no message"
    for word in words:
        assert str(word) in caught.value.strerror


@contextlib.contextmanager
def counting(mount):
    """Gives an object that, after the block, holds how much each counter grew."""
    growth = types.SimpleNamespace()
    before = mount.stats()
    yield growth
    after = mount.stats()
    for name in COUNTERS.split():
        setattr(growth, name, getattr(after, name) - getattr(before, name))


def device_of(gpu):
    return ioctls.Device.gpu(gpu.uuid)


def copy_whole(mount, model, gpu):
    """Copies a checkpoint by ioctl, checks every byte, and returns the counters' growth."""
    expected = model.layout(mount)
    with mount.open(model) as node, cuda.Memory(len(expected) + 4096) as memory:
        with counting(mount) as growth:
            node.send(node.whole_request(device_of(gpu), memory))
        models.assert_same(memory.read(), models.image(memory.size, (0, expected)))
    return growth


def copy_ranges(mount, model, name, gpu, ranges):
    """Copies each (offset, length, destination modulo 16) of a tensor, in one request, with guard
    bytes between them; checks every byte, and returns the counters' growth."""
    data = memoryview(model.tensors[name])
    pieces, end = [], 0
    for offset, length, alignment in ranges:
        pieces.append(ioctls.Piece(ioctls.THIS, 0, offset, length, end + 32 - end % 16 + alignment))
        end = pieces[-1].to + length
    with mount.open(model, name) as node, cuda.Memory(end + 4096) as memory:
        with counting(mount) as growth:
            node.send(node.copy_request(device_of(gpu), [memory.handle()], pieces))
        placements = [(p.to, data[p.offset : p.offset + p.length]) for p in pieces]
        models.assert_same(memory.read(), models.image(memory.size, *placements))
    return growth
