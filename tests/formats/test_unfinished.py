"""Files of the right size with the wrong bytes: unfinished downloads, holes, and a zip's CRCs."""

import errno
import json
import os
import struct
import subprocess
import zipfile

import numpy as np
import pytest
import stwriter

PIECE = 16384


@pytest.fixture
def whole(tmp_path):
    """The bytes of a model of five pieces, whose last tensor is zeros."""
    zeros = stwriter.Tensor("U8", (2 * PIECE,), bytes(2 * PIECE))
    tensors = {"w": stwriter.tensor("U8", (2 * PIECE,)), "zeros": zeros}
    return stwriter.write(tmp_path / "whole", tensors).read_bytes()


def aria2_control(size, bits):
    return struct.pack(">HIIIQQIBI", 1, 0, 0, PIECE, size, 0, 1, bits, 0)


def reserve(path, size):
    """Opens a new file that is one unwritten extent."""
    file = path.open("wb", buffering=0)
    os.posix_fallocate(file.fileno(), 0, size)
    kind = subprocess.check_output(["stat", "-fc", "%T", path], text=True).strip()
    if kind not in ("ext2/ext3", "xfs", "btrfs"):
        file.close()
        pytest.skip(f"{kind} may not tell of unwritten extents")
    return file


@pytest.mark.parametrize("suffix", [".aria2", ".st", ".lftp-pget-status"])
def test_a_control_file_makes_every_command_refuse(source, whole, weightfsctl, tmp_path, suffix):
    (source / "model.safetensors").write_bytes(whole[:PIECE].ljust(len(whole), b"\0"))
    (source / f"model.safetensors{suffix}").write_bytes(aria2_control(len(whole), 0x80))
    (tmp_path / "link.safetensors").symlink_to(source / "model.safetensors")
    for command in (
        ["check", source],
        ["load", source, "--device", "cpu"],
        ["pack", source, tmp_path / "packed"],
        ["ls", tmp_path / "link.safetensors"],
    ):
        result = weightfsctl(*command, status=1)
        assert "an unfinished download" in result.stdout + result.stderr
        assert f"model.safetensors{suffix}" in result.stdout + result.stderr


def test_a_control_file_that_has_every_piece_is_no_fault(source, whole, weightfsctl):
    (source / "model.safetensors").write_bytes(whole)
    for bits, status in {0xF8: 0, 0xF0: 1, 0xB8: 1}.items():
        (source / "model.safetensors.aria2").write_bytes(aria2_control(len(whole), bits))
        weightfsctl("check", source, status=status)


@pytest.mark.parametrize("state", ["fresh", "flushed", "read"])
def test_reserved_space_that_was_never_written_is_refused(source, whole, weightfsctl, state):
    path = source / "model.safetensors"
    with reserve(path, 64 * PIECE) as file:
        big = stwriter.write(source / "big", {"w": stwriter.tensor("U8", (64 * PIECE,))})
        file.write(big.read_bytes()[:PIECE])
        file.seek(60 * PIECE)
        file.write(big.read_bytes()[60 * PIECE :])
        if state == "flushed":
            os.fsync(file.fileno())
    if state == "read":
        path.read_bytes()
    assert f"from byte {PIECE} on was never written" in weightfsctl("ls", path, status=1).stderr


def test_a_whole_file_in_reserved_space_is_read_before_it_is_flushed(source, whole, weightfsctl):
    with reserve(source / "model.safetensors", len(whole)) as file:
        file.write(whole)
    assert "warning" not in weightfsctl("check", source).stdout


def test_a_mount_serves_a_download_once_it_has_finished(source, whole, mount):
    stwriter.write(source / "other.safetensors", {"x": stwriter.tensor()})
    (source / "model.safetensors").write_bytes(whole)
    (source / "model.safetensors.aria2").write_bytes(aria2_control(len(whole), 0x80))
    mounted = mount(source, "refresh=0")
    assert "an unfinished download" in mounted.meta("model.safetensors")["error"]
    for path in ("tensors/model.safetensors/w", "aligned/model.safetensors"):
        with pytest.raises(OSError, match=os.strerror(errno.EIO)):
            (mounted / path).read_bytes()
    (source / "model.safetensors.aria2").unlink()
    assert (mounted / "aligned/model.safetensors").read_bytes() == whole
    assert (mounted / "tensors/model.safetensors/zeros").read_bytes() == bytes(2 * PIECE)


def test_check_reports_holes(source, whole, weightfsctl):
    path = source / "model.safetensors"
    path.write_bytes(whole[:PIECE])
    os.truncate(path, len(whole))
    if path.stat().st_blocks * 512 >= len(whole):
        pytest.skip("this file system has no holes")
    [found] = json.loads(weightfsctl("check", source, "--json").stdout)["checkpoints"]
    [warning] = found["warnings"]
    assert f"48.1 KiB of it are holes, the first at byte {PIECE}" in warning


def flip(path, marker):
    data = bytearray(path.read_bytes())
    data[data.index(marker)] ^= 1
    path.write_bytes(data)


def test_check_names_the_member_whose_crc_is_wrong(source, mount, weightfsctl):
    np.savez(source / "model.npz", a=np.zeros(3), b=np.frombuffer(b"marker" * 99999, np.uint8))
    edit = {"version": 1, "steps": [{"add": "model.npz"}]}
    (source / "edit.safetensors.derive.json").write_text(json.dumps(edit))
    weightfsctl("check", source)
    flip(source / "model.npz", b"marker")
    with zipfile.ZipFile(source / "model.npz") as archive:
        assert archive.testzip() == "b.npy"
    for path in (source, mount(source)):
        found = json.loads(weightfsctl("check", path, "--json", status=1).stdout)["checkpoints"]
        assert ["zip member b.npy: its data is damaged" in c["error"] for c in found] == [True] * 2


def test_check_compares_torchs_crcs_unless_it_wrote_none(source, weightfsctl):
    torch = pytest.importorskip("torch")
    from writers import write_distributed

    w = torch.tensor(list(b"marker"), dtype=torch.uint8)
    write_distributed(source / "step", {"w": (w, [([0], [6])])})
    torch.save({"w": w}, source / "model.pt")
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": w}, source / "unchecked.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    weightfsctl("check", source)
    for name in ("step/__0_0.distcp", "model.pt"):
        flip(source / name, b"marker")
    assert "member model/data/0:" in weightfsctl("check", source / "model.pt", status=1).stdout
    assert "__0_0.distcp: zip member" in weightfsctl("check", source / "step", status=1).stdout
