"""Packed blocks cross the link as they are, and a kernel verifies and decodes them."""

import errno
import json
import random
import struct
import subprocess
import zlib

import numpy as np
import pytest
import unpacker
from rig import cuda, ioctls, paths
from rig.checks import counting, device_of, refused
from rig.library import Checkpoint, Piece
from rig.models import assert_same, image
from rig.mount import Fault, eventually
from rig.paths import MIB

WIDTHS = {"BF16": 2, "F32": 4, "F16": 2, "F8_E4M3": 1, "F8_E5M2": 1, "U8": 1}
RING = 248 * MIB


def weights(dtype, count, seed=0):
    """Normal values, among which any bit pattern occurs."""
    chance = np.random.default_rng(seed)
    values = chance.standard_normal(count, np.float32) * 30
    words = values.astype("<f2") if dtype in ("F16", "F8_E5M2") else values
    data = words.view(np.uint8).reshape(count, -1)[:, -WIDTHS[dtype] :].copy()
    if dtype == "F8_E4M3":
        data = data & 0x80 | chance.integers(0x30, 0x48, data.shape, np.uint8)
    data[::61] = chance.integers(256, size=data[::61].shape, dtype=np.uint8)
    return data.tobytes()


def pack(directory, tensors, misalign=0):
    """Packs TENSORS, which gives each name a dtype and bytes."""
    entries, at = {}, 0
    for name, (dtype, data) in tensors.items():
        offsets = [at, at := at + len(data)]
        entries[name] = {"dtype": dtype, "shape": [len(data) // WIDTHS[dtype]]}
        entries[name]["data_offsets"] = offsets
    text = json.dumps(entries).encode()
    text += b" " * ((misalign - len(text)) % 8)
    plain = directory / "m.safetensors"
    with plain.open("wb") as file:
        file.writelines([struct.pack("<Q", len(text)), text, *(d for _, d in tensors.values())])
    subprocess.run([paths.CTL, "pack", plain, directory / "packed"], check=True)
    plain.unlink()
    return directory / "packed/m.safetensors.packed"


def on_the_host(checkpoint):
    whole = np.empty(checkpoint.size, np.uint8)
    checkpoint.copy_whole(whole.ctypes.data, to="host")
    return whole.tobytes()


def assert_arrives(path, options="", shift=0):
    with Checkpoint(path, options) as checkpoint, cuda.Memory(checkpoint.size + 99) as memory:
        checkpoint.copy_whole(memory.address + shift)
        assert_same(memory.read(), image(memory.size, (shift, on_the_host(checkpoint))))


@pytest.mark.parametrize("misalign", [0, 1, 6])
@pytest.mark.parametrize("dtype", WIDTHS)
def test_any_piece_of_any_type_arrives_at_any_address(gpu, tmp_path, capfd, dtype, misalign):
    data = weights(dtype, 1_300_001)
    path = pack(tmp_path, {"w": (dtype, data)}, misalign)
    kinds = {kind[0] for kind in unpacker.kinds_of(path.read_bytes())[:-1]}
    assert kinds == {0 if dtype == "U8" else WIDTHS[dtype]}
    chance = random.Random(misalign)
    lengths = [len(data), *(chance.choice([1, 3, 64, 4099, 65536, 200_001]) for _ in range(60))]
    placed, end = [], 0
    for length in lengths:
        to = end + chance.randrange(1, 17)
        placed.append((chance.randint(0, len(data) - length), length, to))
        end = to + length
    with Checkpoint(path, "verbose") as checkpoint, cuda.Memory(end + 99) as memory:
        checkpoint.copy([Piece(0, at, n, memory.address + to) for at, n, to in placed])
        parts = [(to, data[at : at + n]) for at, n, to in placed]
        assert_same(memory.read(), image(memory.size, *parts))
    assert "decoded on the GPU" in capfd.readouterr().err


@pytest.fixture
def mixed(tmp_path):
    chance = random.Random(0)
    dtypes = [chance.choice(list(WIDTHS)) for _ in range(300)]
    counts = [chance.choice([1, 33, 2048, 9001, 70001]) for _ in dtypes]
    pairs = enumerate(zip(dtypes, counts, strict=True))
    return pack(tmp_path, {f"t{i}": (t, weights(t, n, i)) for i, (t, n) in pairs})


@pytest.mark.parametrize("options", ["", "copy=staged", "copy=mapped", "pin", "io=direct"])
def test_many_tensors_and_their_gaps_arrive_on_every_path(gpu, mixed, options):
    assert_arrives(mixed, options)
    assert_arrives(mixed, options, shift=3)


@pytest.mark.seconds(120)
@pytest.mark.parametrize("options", ["copy=staged", "pin", "threads=3"])
def test_only_packed_bytes_travel_round_the_ring_and_a_stopped_copy_goes_on(
    bench, gpu, tmp_path, options
):
    data = weights("BF16", 5 * MIB + 1) * 40
    path = pack(tmp_path, {"w": ("BF16", data)})
    assert RING * 1.1 < path.stat().st_size < 0.72 * len(data)
    mount = bench.mount(options, source=path.parent)
    with (
        ioctls.Node(mount.path / "tensors/m.safetensors") as node,
        cuda.Memory(len(data)) as memory,
    ):
        with counting(mount) as growth:
            node.send(node.whole_request(device_of(gpu), memory))
        assert_same(memory.read(), data)
        assert 0.999 < (growth.staged_bytes + growth.mapped_bytes) / path.stat().st_size < 1
        memory.clear()
        request, stops = node.whole_request(device_of(gpu), memory), 0
        request.slice_ms = 1
        while True:
            try:
                node.send(request)
                break
            except InterruptedError:
                stops += 1
        assert stops or cuda.has_real_gpu()
        assert_same(memory.read(), data)


@pytest.mark.parametrize("seed", range(3))
def test_both_decoders_refuse_the_same_damage(gpu, tmp_path, seed):
    """A flipped bit is always refused. With the sums made good, some changes give other values."""
    path = pack(tmp_path, {"w": (["BF16", "F32", "F8_E5M2"][seed], weights("BF16", 600_000))})
    sound = path.read_bytes()
    offsets = unpacker.offsets_of(sound)[1]
    _, salt, table = unpacker.head_of(sound)
    chance, outcomes = random.Random(seed), set()
    for turn in range(40):
        number = chance.randrange(2, len(offsets) - 1)
        start, end = offsets[number : number + 2]
        damaged = bytearray(sound)
        places = [table + 8 * number + chance.randrange(3), chance.randrange(start, end)]
        at = chance.choice([start + chance.randrange(16, 32), *places[turn % 2 :]])
        damaged[at] ^= 1 << chance.randrange(8)
        if turn % 2:
            damaged[start : start + 16] = unpacker.sums_of(damaged[start:end], number, salt)
        path.write_bytes(damaged)
        with Checkpoint(path) as checkpoint, cuda.Memory(checkpoint.size + 99) as memory:
            try:
                expected = on_the_host(checkpoint)
            except OSError as error:
                with refused(errno.EIO, error.strerror, path.name):
                    checkpoint.copy_whole(memory.address)
                assert set(memory.read()[checkpoint.size :]) == {memory.GUARD}
                outcomes.add("refused")
                continue
            assert turn % 2
            checkpoint.copy_whole(memory.address)
            assert_same(memory.read(), image(memory.size, (0, expected)))
            outcomes.add("decoded")
    assert outcomes == {"refused", "decoded"}


def test_a_block_of_another_file_is_refused(gpu, tmp_path):
    """Values that differ in a low bit alone give blocks of the same sizes."""
    data = weights("BF16", 600_000)
    files = []
    for name, values in ("ours", data), ("theirs", bytes(np.frombuffer(data, "<u2") ^ 1)):
        (tmp_path / name).mkdir()
        files.append(pack(tmp_path / name, {"w": ("BF16", values)}))
    ours, theirs = (file.read_bytes() for file in files)
    assert unpacker.offsets_of(ours) == unpacker.offsets_of(theirs)
    start, end = unpacker.offsets_of(ours)[1][7:9]
    files[0].write_bytes(ours[:start] + theirs[start:end] + ours[end:])
    with (
        Checkpoint(files[0]) as checkpoint,
        cuda.Memory(checkpoint.size) as memory,
        refused(errno.EIO, "block 7 is damaged"),
    ):
        checkpoint.copy_whole(memory.address)


def test_version_1_is_decoded_on_the_gpu_too(gpu, tmp_path, capfd):
    path = pack(tmp_path, {"w": ("BF16", weights("BF16", 600_000))})
    path.write_bytes(unpacker.as_version_1(path.read_bytes()))
    assert_arrives(path, "verbose")
    assert "decoded on the GPU" in capfd.readouterr().err


@pytest.mark.fake_driver
@pytest.mark.parametrize("point", ["cuModuleLoadData", "cuMemAlloc_v2"])
def test_without_the_kernel_or_its_ring_the_processor_decodes(
    bench, gpu, control, mixed, capfd, point
):
    with Checkpoint(mixed) as checkpoint:
        expected = zlib.crc32(on_the_host(checkpoint))
    # This process may have loaded the kernel already.
    client = bench.client(gpu.name, env={"WEIGHTFS_VERBOSE": "1"})
    skipped = point == "cuMemAlloc_v2"  # the destination's
    with Fault(control, point, cuda.OUT_OF_MEMORY, skip=int(skipped)) as fault:
        assert client.call("copy", mixed) == expected
        assert fault.hits() == 1
    said = capfd.readouterr().err
    assert "to a GPU in" in said and "decoded on the GPU" not in said


@pytest.mark.fake_driver
def test_the_ring_is_freed_soon_after(gpu, mixed):
    with Checkpoint(mixed) as checkpoint, cuda.Memory(checkpoint.size) as memory:
        before = gpu.free_memory()
        checkpoint.copy_whole(memory.address)
        eventually(lambda: gpu.free_memory() >= before)
