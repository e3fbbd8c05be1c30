"""WFS_IOC_EXTENT says where a file's bytes are stored. It needs no GPU."""

import errno
import os
from pathlib import Path

import pytest
from rig import ioctls
from rig.checks import refused
from rig.models import Model


@pytest.mark.parametrize(
    "name, made",
    [
        ("aligned/odd.safetensors", 4096),
        ("tensors/odd.safetensors/b", 0),
        ("npy/odd.safetensors/b.npy", 4096),
    ],
)
def test_the_extents_of_a_file_are_its_bytes(bench, tmp_path, name, made):
    model = Model(tmp_path, "odd", {"a": 1004, "b": 8192, "c": 4096}, dtype="F32")
    path = bench.mount(source=tmp_path).path / name
    whole, status = path.read_bytes(), model.path.stat()
    with ioctls.Node(path) as node:
        first = node.send(ioctls.Extent())
        assert (first.source == b"", first.length if made else 0) == (bool(made), made)
        at = made
        while (extent := node.send(ioctls.Extent(offset=at + 7))).length:
            assert extent.offset == at
            stored = Path(os.fsdecode(extent.source)).read_bytes()[extent.source_offset :]
            assert stored[: extent.length] == whole[at : at + extent.length]
            assert (extent.source_device, extent.source_inode) == (status.st_dev, status.st_ino)
            assert extent.source_size == status.st_size
            assert extent.source_seconds * 10**9 + extent.source_nanoseconds == status.st_mtime_ns
            at += extent.length
        assert at == len(whole)
        assert node.send(ioctls.Extent(offset=2**64 - 1)).length == 0


def test_a_packed_source_is_named_only_to_one_who_asks_for_it(bench, service, tmp_path):
    model = Model(tmp_path, "odd", {"a": 1004, "b": 8192}, dtype="F32")
    service.ctl("pack", model.path, tmp_path / "packed")
    original = model.path.read_bytes()
    mount = bench.mount(source=tmp_path / "packed")
    with ioctls.Node(mount.path / "tensors/odd.safetensors/b") as node:
        assert node.send(ioctls.Extent()).source == b""
        extent = node.send(ioctls.Extent(ioctls.Header(flags=1)))
    assert extent.source.endswith(b"/odd.safetensors.packed")
    assert extent.original_size == len(original)
    assert original[extent.source_offset :][: extent.length] == model.tensors["b"]


def test_decoded_bytes_have_no_source_and_bad_requests_are_refused(bench, tmp_path):
    model = Model(tmp_path, "half", {"w": 1000}, dtype="BF16")
    mount = bench.mount(source=tmp_path)
    with ioctls.Node(mount.path / "npy/half.safetensors/w.npy") as node:
        extent = node.send(ioctls.Extent(offset=4096))
        assert (extent.length, extent.source) == (2000, b"")
        with refused(errno.ESTALE, "another version"):
            node.send(ioctls.Extent(ioctls.Header(version=1)))
    with mount.open(model) as node, refused(errno.EINVAL, "regular file"):
        node.send(ioctls.Extent())
