"""weightfsctl pack and unpack, and X.packed as X."""

import errno
import json
import os
import random
import resource
import struct
import subprocess
import zlib

import pytest
from derivations import derive, load
from package import MIB, assert_same, eventually, need, raw, sample

torch = need("torch")
import stwriter  # noqa: E402
import unpacker  # noqa: E402
from oracles import assert_reads_anywhere, load_npy, refusal, tensor_files  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

TYPES = {
    "BF16": torch.bfloat16, "F32": torch.float32, "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
}  # fmt: skip


def weights(dtype, count, seed=0):
    return (torch.randn(count, generator=torch.manual_seed(seed)) * 30).to(dtype)


def files_in(top):
    return {
        str(path.relative_to(top)): path.is_file() and path.read_bytes() for path in top.rglob("*")
    }


@pytest.fixture
def plain(tmp_path):
    (tmp_path / "plain").mkdir()
    return tmp_path / "plain"


@pytest.mark.parametrize("misalign", [0, 1, 6])
@pytest.mark.parametrize("dtype", TYPES)
def test_every_bit_pattern_survives_at_any_offset(
    plain, source, mount, weightfsctl, dtype, misalign
):
    values = weights(TYPES[dtype], 2_100_001)
    # All patterns of the top two bytes, few enough among the weights that each block is packed.
    odd = torch.arange(1 << 16).to(torch.int16).view(torch.uint8).reshape(-1, 2)
    places = values.view(torch.uint8)[: 32 << 16].view(-1, 32)
    places[:, 2:4], places[:, 0] = odd, odd[:, 0]
    tensors = {"w": stwriter.Tensor(dtype, tuple(values.shape), raw(values))}
    original = stwriter.write(plain / "m.safetensors", tensors, misalign=misalign).read_bytes()
    weightfsctl("pack", plain, source)
    packed = (source / "m.safetensors.packed").read_bytes()
    assert unpacker.unpack(packed) == original
    if dtype != "F8_E4M3":
        assert {kind[0] for kind in unpacker.kinds_of(packed)[:-1]} == {values.itemsize}
    mounted = mount(source)
    assert (mounted / "tensors/m.safetensors/w").read_bytes() == raw(values)
    assert_reads_anywhere(mounted / "tensors/m.safetensors/w", raw(values), reads=99)


def test_floats_shrink_and_nothing_grows(plain, source, weightfsctl):
    most = {"BF16": 0.71, "F32": 0.86, "F16": 0.9, "F8_E4M3": 0.92, "F8_E5M2": 0.8}
    for name, dtype in TYPES.items():
        save_file({"w": weights(dtype, MIB)}, plain / f"{name}.safetensors")
    for name, dtype in ("noise", "BF16"), ("integers", "I32"):
        stwriter.write(plain / f"{name}.safetensors", {"w": stwriter.tensor(dtype, (MIB,))})
    weightfsctl("pack", plain, source)
    for path in plain.iterdir():
        size = (source / f"{path.name}.packed").stat().st_size
        assert size <= most.get(path.stem, 1.001) * path.stat().st_size, path.name


@pytest.fixture
def tree(plain, tmp_path):
    """Shards of mixed tensors, and all else that a model's directory may hold."""
    rng = random.Random(0)
    shards = [{}, {}]
    for i in range(40):
        dtype = rng.choice([*TYPES, "U8"])
        values = weights(TYPES.get(dtype, torch.uint8), rng.choice([0, 1, 33, 9001, 70001]), i)
        shards[i % 2][f"t{i}"] = stwriter.Tensor(
            dtype, tuple(values.shape), raw(values) if len(values) else b""
        )
    stwriter.write_shards(plain, shards)
    stwriter.write_shards(plain / "numbered", shards, index=False)
    save_file(sample(), tmp_path / "blob")
    (plain / "linked.safetensors").symlink_to(tmp_path / "blob")
    with stwriter.write(plain / "sub/trailing.SFT", {}).open("ab") as file:
        file.write(b"more")
    (plain / "empty").mkdir()
    (plain / ".hidden").touch(0o600)
    (plain / "config.json").write_text("{}")
    return plain


def test_a_directory_comes_back_byte_for_byte(tree, source, tmp_path, weightfsctl):
    before = files_in(tree)
    report = json.loads(weightfsctl("pack", "--json", f"{tree}/", source).stdout)
    packed = files_in(source)
    assert set(packed) == {n + ".packed" * n.endswith(("tensors", "SFT")) for n in before}
    assert report["size"] == sum(len(data or b"") for data in packed.values())
    assert all(unpacker.unpack(d) == before[n[:-7]] for n, d in packed.items() if ".packed" in n)
    weightfsctl("unpack", source, tmp_path / "back")
    assert files_in(tmp_path / "back") == files_in(tree) == before
    assert (tmp_path / "back/.hidden").stat().st_mode & 0o777 == 0o600
    weightfsctl("pack", tree / "linked.safetensors", tmp_path / "one")
    name = "linked.safetensors.packed"
    assert files_in(tmp_path / "one") == {name: packed[name]}


def test_a_packed_file_is_its_original_everywhere(tree, source, mount, weightfsctl):
    derive(tree / "sub/e.safetensors", {"add": ".."}, {"cast": "t1*", "to": "F32"})
    weightfsctl("pack", tree, source)
    theirs, ours = mount(tree), mount(source)
    for view in "aligned", "tensors", "npy":
        assert files_in(ours / view) == files_in(theirs / view), view
    assert (ours / "aligned/linked.safetensors").read_bytes() == (
        tree / "linked.safetensors"
    ).read_bytes()
    meta = ours.meta("model.safetensors")
    assert all(map(os.path.isfile, meta["files"])) and meta["format"] == "safetensors"
    assert {tensor["source_offset"] for tensor in meta["tensors"]} == {None}
    expected = load(tree)
    shard = "model-00002-of-00002.safetensors"
    for top in source, source / "numbered", ours / "aligned":
        for name in "", "model.safetensors", shard, f"{shard}.packed":
            if top != ours / "aligned" or "packed" not in name:
                assert_same(load(top / name), expected)
    assert tensor_files(mount(source / f"{shard}.packed"), "model.safetensors") == tensor_files(
        theirs, "model.safetensors"
    )
    assert_same(load(source / "sub/e.safetensors"), load(tree / "sub/e.safetensors"))
    assert load_npy(ours, "linked.safetensors", "a.f32").tobytes() == raw(sample()["a.f32"])
    weightfsctl("check", source)
    weightfsctl("diff", tree, ours / "tensors/model.safetensors")


def test_where_both_exist_the_original_wins(plain, source, mount, weightfsctl, tmp_path):
    old, new = ({"w": weights(torch.bfloat16, 999, seed)} for seed in (0, 1))
    save_file(old, plain / "m.safetensors")
    weightfsctl("pack", plain, source)
    mounted = mount(source, "refresh=0.01")
    assert_same(load_file(mounted / "aligned/m.safetensors"), old)
    save_file(new, source / "m.safetensors")
    eventually(lambda: (mounted / "tensors/m.safetensors/w").read_bytes() == raw(new["w"]))
    assert os.listdir(mounted / "tensors") == ["m.safetensors"]
    assert_same(load(source), new)
    assert_same(load(source / "m.safetensors.packed"), old)
    for command in "pack", "unpack":
        assert "move one of them" in weightfsctl(command, source, tmp_path / "out", status=1).stderr
    (source / "m.safetensors").unlink()
    eventually(lambda: (mounted / "tensors/m.safetensors/w").read_bytes() == raw(old["w"]))


def test_a_flipped_bit_in_a_packed_file_gives_eio(plain, source, mount, weightfsctl, tmp_path):
    tensors = {"w": weights(torch.bfloat16, 70000), "x": weights(torch.int8, 70000)}
    save_file(tensors, plain / "m.safetensors")
    weightfsctl("pack", plain, tmp_path / "good")
    good = (tmp_path / "good/m.safetensors.packed").read_bytes()
    rng = random.Random(0)
    offsets = unpacker.offsets_of(good)[1]
    places = [
        *range(offsets[0] + 33),
        *(at - 1 for at in offsets),
        *rng.sample(range(len(good)), 60),
    ]
    damaged = [
        good[:at] + bytes([good[at] ^ 1 << rng.randrange(8)]) + good[at + 1 :] for at in places
    ]
    damaged += [good[:end] for end in (9, 40, 999, -1)] + [good + b"x"]
    damaged.append(good[: offsets[1]] + bytes(offsets[2] - offsets[1]) + good[offsets[2] :])
    for i, data in enumerate(damaged):
        (source / f"{i}.safetensors.packed").write_bytes(data)
    mounted = mount(source)
    for i in range(len(damaged)):
        with pytest.raises(OSError, match=f"{i}.safetensors.packed"):
            load(source / f"{i}.safetensors")
        with pytest.raises(OSError) as reading:
            (mounted / f"aligned/{i}.safetensors").read_bytes()
        assert reading.value.errno == errno.EIO
    last = source / f"{len(damaged) - 1}.safetensors.packed"
    assert "block 1 is damaged" in weightfsctl("unpack", last, tmp_path / "out", status=1).stderr
    for io in "buffered", "direct":
        weightfsctl("check", "-o", f"io={io}", tmp_path / "good")
        report = json.loads(
            weightfsctl("check", "--json", "-o", f"io={io}", source, status=1).stdout
        )
        assert [bool(found["error"]) for found in report["checkpoints"]] == [True] * len(damaged)
    assert not (tmp_path / "out").exists()
    last.write_bytes(good[:8] + b"\3" + good[9:])
    assert "its version is 3" in refusal(weightfsctl, last)
    head = good[:32] + struct.pack("<Q", 1 << 40) + good[40:72]
    last.write_bytes(head + struct.pack("<Q", zlib.crc32(head)) + good[80:])
    assert "the flags 0x10000000000" in refusal(weightfsctl, last)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int16])
def test_no_part_of_another_packed_file_passes(plain, source, weightfsctl, tmp_path, dtype):
    """The two differ in the lowest bits of three values, which leave a block's sums as they are."""
    values = weights(dtype, 140000)
    words = values.view(torch.int16)
    words[70000:70006:2] = 0x4008
    save_file({"w": values}, plain / "ours.safetensors")
    words[70000:70006:2] += torch.tensor([1, -2, 1])
    save_file({"w": values}, plain / "theirs.safetensors")
    good = tmp_path / "good"
    weightfsctl("pack", plain, good)
    ours, theirs = ((good / f"{n}.safetensors.packed").read_bytes() for n in ("ours", "theirs"))
    offsets = unpacker.offsets_of(ours)[1]
    assert offsets == unpacker.offsets_of(theirs)[1]
    parts = {
        "block": offsets[2:4],
        "head": (0, unpacker.head_of(ours)[2]),
        "table": (0, offsets[0]),
        "tail": (offsets[1], len(ours)),
    }
    for name, (start, end) in parts.items():
        mixed = source / f"{name}.safetensors.packed"
        mixed.write_bytes(ours[:start] + theirs[start:end] + ours[end:])
        result = weightfsctl("check", mixed, status=1)
        assert "its checksum is wrong" in result.stdout + result.stderr
        assert "is damaged" in weightfsctl("unpack", mixed, tmp_path / "out", status=1).stderr


def test_a_failure_leaves_nothing_and_names_its_cause(tree, tmp_path, build, weightfsctl):
    (tmp_path / "empty").mkdir()
    before = files_in(tmp_path)

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (99999, 99999))

    command = [build / "src/ctl/weightfsctl", "pack", tree, tmp_path / "out"]
    result = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True, check=False)
    assert result.returncode == 1 and "File too large" in result.stderr
    for words, cause in (
        (["pack", tree, tree], "not an empty directory"),
        (["pack", tree, tmp_path / "blob"], "not an empty directory"),
        (["pack", tree, tmp_path / "no/out"], "No such file"),
        (["pack", tmp_path / "no", tmp_path / "out"], "No such file"),
        (["pack", tmp_path / "empty", tmp_path / "out"], "no unpacked safetensors"),
        (["unpack", tree, tmp_path / "out"], "no packed file"),
    ):
        assert cause in weightfsctl(*words, status=1).stderr
    odd = tree / "z.safetensors"
    for make, cause in (
        (lambda: odd.symlink_to("nothing"), "a dangling link"),
        (lambda: odd.symlink_to("."), "a directory above it"),
        (lambda: os.mkfifo(odd), "neither a regular file"),
        (odd.touch, "an empty file"),
    ):
        make()
        message = weightfsctl("pack", tree, tmp_path / "out", status=1).stderr
        assert odd.name in message and cause in message
        odd.unlink()
    assert files_in(tmp_path) == before
