"""Tensors that are made from several files have the same bytes on every path to a device."""

import json
import zlib

import pytest
from package import raw
from rig import cuda
from rig.library import Checkpoint
from rig.models import assert_same, image

pytest.importorskip("torch")
import operands
from derivations import derive


def assert_arrives(bench, gpu, top, name, expected):
    mount = bench.mount(source=top)
    meta = json.loads((mount.path / f"meta/{name}.json").read_text())
    parts = [(t["layout_offset"], raw(expected[t["name"]])) for t in meta["tensors"]]
    for path in (mount.path / "tensors" / name, top / name):
        with Checkpoint(path) as checkpoint, cuda.Memory(checkpoint.size) as memory:
            checkpoint.copy_whole(memory.address)
            assert_same(memory.read(), image(memory.size, (0, bytes(checkpoint.size)), *parts))
            client = bench.client(gpu.name)
            client.call("attach", path, gpu.name)
            assert client.call("checksum") == zlib.crc32(memory.read())


@pytest.mark.seconds(240)
def test_an_average_with_merged_adapters(bench, service, gpu, tmp_path):
    expected = operands.write_combined(tmp_path, rows=701)
    assert_arrives(bench, gpu, tmp_path, "combined/model.safetensors", expected)


@pytest.mark.seconds(240)
def test_edits_that_differ_only_in_a_number_are_different_copies(bench, service, gpu, tmp_path):
    operands.write_combined(tmp_path)
    clients = []
    for weight, scale in (1, 1), (2, 1), (1, 2):
        steps = {"average": ["first"], "weights": [weight]}, {"merge": "adapter", "scale": scale}
        clients.append(bench.client(gpu.name))
        clients[-1].call("attach", derive(tmp_path / f"{weight}{scale}", *steps), gpu.name)
    assert len({client.call("checksum") for client in clients}) == 3


@pytest.mark.seconds(240)
def test_a_difference_from_a_packed_base(bench, service, gpu, tmp_path):
    """The kernel, and the fake driver's stand-in for it, would fail on a block of changes."""
    expected = operands.write_step(tmp_path, 2_000_003)
    service.ctl("pack", tmp_path / "base", tmp_path / "packed")
    service.ctl("pack", tmp_path / "tuned", tmp_path / "step", "--base", tmp_path / "packed")
    assert (tmp_path / "step/weightfs-base.txt").exists()
    assert_arrives(bench, gpu, tmp_path, "step/model.safetensors", expected)
