"""A bad copy request gets an errno and a message, writes nothing, and leaves the mount well."""

import ctypes
import errno
import os

import pytest
from rig import cuda, ioctls
from rig.checks import copy_whole, device_of, refused
from rig.ioctls import Piece
from rig.models import Model, assert_same, image
from rig.paths import MIB

SIZE = 2 * MIB


@pytest.fixture
def good(bench, gpu, source):
    """An open checkpoint, and a request that would work: two pieces of the tensor `mid`."""
    mount = bench.shared()
    index = source.mixed.entries(mount)["mid"]["index"]
    with mount.open(source.mixed) as node, cuda.Memory(SIZE) as memory:
        pieces = [Piece(index, 0, 0, 100, 0), Piece(index, 0, 0, 1000, 4096)]
        yield node, node.copy_request(device_of(gpu), [memory.handle()], pieces), memory
    copy_whole(mount, source.sharded, gpu)


FAULTS = {
    "flag": (errno.EINVAL, "header", "flags", 1 << 7),
    "reserved header": (errno.EINVAL, "header", "reserved", 1),
    "reserved device": (errno.EINVAL, "device", "reserved", 1),
    "reserved field": (errno.EINVAL, "request", "reserved", (0, 0, 0, 0, 0, 0, 1)),
    "cpu": (errno.EINVAL, "device", "type", 1),
    "device type": (errno.EINVAL, "device", "type", 9),
    "unknown uuid": (errno.ENODEV, "device", "uuid", (7,) * 16),
    "other version": (errno.ESTALE, "header", "version", 12345),
    "no version": (errno.ESTALE, "header", "version", 0),
    "too many pieces": (errno.EINVAL, "request", "piece_count", ioctls.MAX_PIECES + 1),
    "too many buffers": (errno.EINVAL, "request", "buffer_count", ioctls.MAX_BUFFERS + 1),
    "no buffer": (errno.EINVAL, "request", "buffer_count", 0),
    "done past the end": (errno.EINVAL, "request", "done", 1101),
    "tensor index": (errno.EINVAL, "piece", "tensor", 5),
    "buffer index": (errno.EINVAL, "piece", "buffer", 1),
    "one byte past the tensor": (errno.EINVAL, "piece", "offset", MIB + 7 - 999),
    "offset wraps": (errno.EINVAL, "piece", "offset", 2**64 - 1),
    "length wraps": (errno.EINVAL, "piece", "length", 2**64 - 1),
    "one byte past the allocation": (errno.EINVAL, "piece", "to", SIZE - 999),
    "destination wraps": (errno.EINVAL, "piece", "to", 2**64 - 500),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_field_is_refused(good, fault):
    node, request, memory = good
    code, part, field, value = FAULTS[fault]
    parts = {"header": request.header, "device": request.device, "piece": request.pieces[1]}
    setattr(parts.get(part, request), field, value)
    with refused(code):
        node.send(request)
    assert_same(memory.read(), image(SIZE))


@pytest.mark.parametrize("byte", [0x00, 0xFF, 0x42])
def test_a_bad_handle_is_refused(good, byte):
    node, request, memory = good
    request.buffers[0][:] = [byte] * 64
    with refused(errno.ENOTSUP):
        node.send(request)
    assert_same(memory.read(), image(SIZE))


def test_a_short_struct_is_refused(good):
    node, request, memory = good
    for size in ctypes.sizeof(request) - 8, ctypes.sizeof(ioctls.Header):
        request.header.message = b""
        with refused(errno.EINVAL):
            node.send(request, size)
    for size in 0, 8:
        with pytest.raises(OSError) as caught:
            node.send(request, size)
        assert caught.value.errno == errno.EINVAL
    assert_same(memory.read(), image(SIZE))


class LaterGpuCopy(ioctls.GpuCopy):
    _fields_ = (("tail", ctypes.c_uint8 * 64),)


def test_a_longer_struct_is_accepted_only_if_its_tail_is_zero(good, source):
    node, request, memory = good
    later = LaterGpuCopy.from_buffer_copy(bytes(request) + bytes(63) + b"\1")
    with refused(errno.E2BIG):
        node.send(later)
    assert_same(memory.read(), image(SIZE))
    node.send(LaterGpuCopy.from_buffer_copy(bytes(request) + bytes(64)))
    data = source.mixed.tensors["mid"]
    assert_same(memory.read(), image(SIZE, (0, data[:100]), (4096, data[:1000])))


@pytest.mark.parametrize(
    "path", ["", "meta/mixed.safetensors.json", "tensors/mixed.safetensors/odd"]
)
def test_only_a_checkpoint_takes_pieces_by_index(bench, good, path):
    _, request, memory = good
    with ioctls.Node(bench.shared().path / path) as node, refused(errno.EINVAL):
        node.send(request)
    assert_same(memory.read(), image(SIZE))


@pytest.mark.parametrize("options", ["copy=staged", "copy=mapped", "pin"])
def test_a_source_changed_in_place_gives_estale(bench, gpu, tmp_path, options):
    models = [Model(tmp_path, name, {"w": 9 * MIB}) for name in ("rewritten", "truncated")]
    mount = bench.mount(options, source=tmp_path)
    for model in models:
        copy_whole(mount, model, gpu)
        with mount.open(model) as node, cuda.Memory(9 * MIB) as memory:
            request = node.whole_request(device_of(gpu), memory)
            if model is models[0]:
                with model.path.open("r+b") as file:
                    os.pwrite(file.fileno(), b"new", MIB)
                os.utime(model.path, (1, 1))
            else:
                os.truncate(model.path, MIB)
            with refused(errno.ESTALE, model.name):
                node.send(request)
    assert mount.stats().workers == 1
