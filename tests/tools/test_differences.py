"""weightfsctl pack --base, and a difference as a checkpoint."""

import errno
import json
import random
import shutil
import struct
import zlib

import pytest
from derivations import derive, load
from package import assert_same, eventually, need, raw

torch = need("torch")
import stwriter  # noqa: E402
import unpacker  # noqa: E402
from operands import save, stepped, write_combined, write_step  # noqa: E402
from oracles import assert_reads_anywhere, load_npy  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from test_packed import files_in  # noqa: E402

NOTE = "weightfs-base.txt"
PACKED = "model.safetensors.packed"


@pytest.fixture
def pack(source, weightfsctl):
    def run(path, out, base, **options):
        return weightfsctl("pack", source / path, source / out, "--base", source / base, **options)

    return run


@pytest.fixture
def tuned(source, pack):
    """The tensors of source/step, which is the difference of source/tuned from source/base."""
    tensors = write_step(source)
    (source / "tuned/config.json").write_text("{}")
    assert f"so keep {source}/base/model.safetensors\n" in pack("tuned", "step", "base").stdout
    return tensors


def size_of(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.with_name("new").write_bytes(content)
    path.with_name("new").rename(path)


def test_every_file_comes_back(source, tuned, weightfsctl):
    assert (source / "step" / NOTE).read_text() == "../base/model.safetensors\n"
    weightfsctl("check", source / "step")
    weightfsctl("unpack", source / "step", source / "out")
    assert files_in(source / "out") == files_in(source / "tuned")
    base = {n: raw(t) for n, t in load_file(source / "base/model.safetensors").items()}
    found = unpacker.unpack_difference((source / "step" / PACKED).read_bytes(), base)
    assert found == (source / "tuned/model.safetensors").read_bytes()
    assert_same(load(source / "step" / PACKED), tuned)


def test_it_is_in_every_view_and_follows_its_base(source, tuned, mount):
    mounted = mount(source, "refresh=0.01")
    assert files_in(mounted / "aligned/step") == files_in(source / "tuned")
    for name in "frozen", "few", "all", "wide":
        assert_reads_anywhere(mounted / "tensors/step/model.safetensors" / name, raw(tuned[name]))
    assert load_npy(mounted, "step/model.safetensors", "few").tobytes() == raw(tuned["few"].float())

    def error():
        return mounted.meta("step/model.safetensors")["error"] or ""

    (source / "base").rename(source / "moved")
    eventually(lambda: "../base/model.safetensors: No such file" in error())
    with pytest.raises(OSError) as failure:
        (mounted / "aligned/step/model.safetensors").read_bytes()
    assert failure.value.errno == errno.EIO
    (source / "new").write_text("../moved")
    (source / "new").rename(source / "step" / NOTE)
    eventually(lambda: not error())
    assert_same(load_file(mounted / "aligned/step/model.safetensors"), tuned)


def test_a_mount_of_the_file_alone_or_with_the_base_outside(source, tuned, mount):
    save(source / "step/other", tuned)
    assert "outside the mount's SOURCE" in mount(source / "step").meta("model.safetensors")["error"]
    (source / "step/link").symlink_to("../base")
    (source / "step" / NOTE).write_text("link")
    for top in source / "step", source / "step" / PACKED:
        assert_same(load_file(mount(top) / "aligned/model.safetensors"), tuned)


def test_only_who_may_read_the_base_may_read_it(source, tuned, mount):
    (source / "base/model.safetensors").chmod(0o600)
    mounted = mount(source)
    for path in "aligned/step/model.safetensors", "tensors/step/model.safetensors/all":
        assert (mounted / path).stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("share", "most"), [(0, 0.001), (0.01, 0.02)])
def test_sizes(source, pack, share, most):
    values = torch.randn(4, 1 << 19, generator=torch.manual_seed(1)).bfloat16()
    save(source / "base", {str(i): row for i, row in enumerate(values)})
    save(source / "tuned", {str(i): stepped(row, share, i) for i, row in enumerate(values)})
    pack("tuned", "step", "base")
    assert size_of(source / "step") < most * size_of(source / "tuned")


@pytest.mark.parametrize("frozen", [1, 1000])
def test_a_base_that_saves_too_little_is_not_needed(source, pack, weightfsctl, frozen):
    values = torch.randn(100_000, generator=torch.manual_seed(1)).bfloat16()
    save(source / "base", {"w": values, "norm": values[:frozen]})
    save(source / "tuned", {"w": stepped(values, 1), "norm": values[:frozen]})
    assert "does not need it" in pack("tuned", "step", "base").stdout
    weightfsctl("pack", source / "tuned", source / "alone")
    assert files_in(source / "step") == files_in(source / "alone")


@pytest.mark.parametrize("seed", range(4))
def test_any_changes_to_any_file_survive(source, pack, weightfsctl, seed):
    rng = random.Random(seed)
    base = {"large": stwriter.tensor("U8", (300_000,))} | {
        str(i): stwriter.tensor(dtype, (rng.choice([0, 1, 255, 256, 32768, 70001]),), i)
        for i, dtype in enumerate(["BF16", "F32", "F8_E4M3", "I64", "F16", "U8"] * 2)
    }
    tuned = {}
    for name, tensor in rng.sample(sorted(base.items()), len(base)):
        data = bytearray(tensor.data)
        for at in range(len(data) - 1, -1, -rng.choice([1, 3, 255, 256, 511, 1021, 10**6])):
            data[at] ^= name != "large"
        tuned[name] = tensor._replace(data=bytes(data))
    stwriter.write_shards(source / "base", [dict(list(base.items())[i::3]) for i in range(3)])
    path = stwriter.write(source / "tuned/model.safetensors", tuned, misalign=seed)
    path.write_bytes(path.read_bytes() + b"trailing" * seed)
    pack("tuned", "step", "base")
    weightfsctl("unpack", source / "step", source / "out")
    assert files_in(source / "out") == files_in(source / "tuned")
    packed = (source / "step" / PACKED).read_bytes()
    assert (
        unpacker.unpack_difference(packed, {n: t.data for n, t in base.items()})
        == path.read_bytes()
    )


def test_shards_and_components_find_their_bases(source, pack, weightfsctl, mount):
    tensors = {n: stwriter.tensor("BF16", (20_000,), n) for n in "abc"}
    stwriter.write(source / "base/unet/model.safetensors", {n: tensors[n] for n in "ab"})
    stwriter.write_shards(source / "tuned/unet", [{n: t} for n, t in tensors.items()])
    stwriter.write(source / "tuned/vae/model.safetensors", tensors)
    report = json.loads(
        weightfsctl(
            "pack", source / "tuned", source / "step", "--base", source / "base", "--json"
        ).stdout
    )
    assert report["bases"] == [f"{source}/base/unet/model.safetensors"]
    assert list((source / "step").rglob(NOTE)) == [source / "step/unet" / NOTE]
    assert {n: raw(t) for n, t in load(source / "step/unet").items()} == {
        n: t.data for n, t in tensors.items()
    }
    assert (
        weightfsctl("cat", "--values", source / "step/unet", "b").stdout
        == weightfsctl("cat", "--values", source / "tuned/unet", "b").stdout
    )
    weightfsctl("unpack", source / "step", source / "out")
    assert files_in(source / "out") == files_in(source / "tuned")
    mounted = mount(source)
    assert files_in(mounted / "aligned/step") == files_in(mounted / "aligned/tuned")


def test_differences_nest_to_a_limit_and_are_edited(source, pack, weightfsctl):
    values = torch.randn(50_000, generator=torch.manual_seed(0)).bfloat16()
    save(source / "plain", {"w": values})
    weightfsctl("pack", source / "plain", source / "0")
    steps = [values]
    for n in range(1, 10):
        steps.append(stepped(steps[-1], 0.01, n))
        save(source / "plain", {"w": steps[n]})
        result = pack("plain", str(n), str(n - 1), status=int(n == 9))
    assert "deeper than the limit of 8" in result.stderr
    assert_same(load(source / "8"), {"w": steps[8]})
    edit = derive(source / "e", {"add": "7"}, {"cast": "*", "to": "F32"})
    assert_same(load(edit), {"w": steps[7].float()})
    (source / "1" / NOTE).write_text("../2")
    assert "which is a cycle" in weightfsctl("ls", source / "2", status=1).stderr


def test_the_base_may_move_and_change_its_form(source, tuned, weightfsctl):
    tensors = load_file(source / "base/model.safetensors")
    torch.save(tensors, source / "base.pt")
    weightfsctl("pack", source / "base", source / "packed")
    (source / "packed" / PACKED).rename(source / "step/base.safetensors.packed")
    shutil.rmtree(source / "base")
    for text in "base.safetensors", f"\ufeff {source}/base.pt \r\n\r\n":
        (source / "step" / NOTE).write_text(text)
        assert_same(load(source / "step"), tuned)


def test_a_cached_model_is_recorded_by_its_id(source, tmp_path, weightfsctl, monkeypatch):
    tuned = write_step(source)
    repository = tmp_path / "hub/models--org--name"
    shutil.copytree(source / "base", repository / "snapshots/0")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    weightfsctl("pack", source / "tuned", source / "step", "--base", "org/name")
    assert (source / "step" / NOTE).read_text() == "org/name/model.safetensors\n"
    assert_same(load(source / "step"), tuned)


def test_another_base_is_named_and_gives_no_byte(source, tuned, weightfsctl):
    base = source / "base/model.safetensors"
    flip(base, -1)
    for command in ("check",), ("unpack", source / "out"), ("export", source / "out.safetensors"):
        result = weightfsctl(command[0], source / "step", *command[1:], status=1)
        assert f"its base {base} is not the one" in result.stdout + result.stderr
    assert not list(source.glob("out*"))
    save(source / "base", {"frozen": tuned["frozen"]})
    assert f"its base {base} has no tensor" in weightfsctl("ls", source / "step", status=1).stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, f"into a file {NOTE} beside it"),
        ("", "should hold one line"),
        ("../base\n../tuned", "should hold one line"),
        ("../base".encode("utf-16").decode("latin-1"), "should hold one line"),
        ("../gone", "../gone: No such file"),
        ("s3://bucket/base", "cannot be a URL"),
        (".", f"into a file {NOTE} beside it"),
    ],
)
def test_a_base_that_is_not_there_is_told(source, tuned, weightfsctl, text, cause):
    (source / "step" / NOTE).unlink()
    if text is not None:
        (source / "step" / NOTE).write_text(text)
    assert cause in weightfsctl("ls", source / "step", status=1).stderr
    assert cause in weightfsctl("unpack", source / "step", source / "out", status=1).stderr


def test_pack_refuses_what_would_not_last(source, tuned, pack):
    assert "among what is to be packed" in pack("tuned", "out", "tuned", status=1).stderr
    assert "No such file" in pack("tuned", "out", "gone", status=1).stderr
    (source / "empty").mkdir()
    assert "holds no checkpoint" in pack("tuned", "out", "empty", status=1).stderr
    (source / "tuned" / NOTE).write_text("x")
    assert "unpack would not give it back" in pack("tuned", "out", "base", status=1).stderr


def test_damage_is_an_error_and_the_rest_is_recovered(source, tuned, weightfsctl):
    path = source / "step" / PACKED
    sound = path.read_bytes()
    salt, blocks = unpacker.blocks_of_difference(sound)
    number, (start, at, length, block) = next(
        (n, b) for n, b in enumerate(blocks) if b[3][16] == 128 and len(b[3]) > 32
    )
    place = sound.index(block)
    for spot in [33, 41, 81, 89, 97, 150, 161, place, place + 16, place + 25, place + 33]:
        flip(path, spot)
        weightfsctl("check", source / "step", status=1)
        path.write_bytes(sound)

    # With sound checksums: changes past the end, a width of 0, and a wrong length.
    for spot, forged in (32, b"\xfe" * (len(block) - 32)), (17, b"\0"), (20, b"\xff" * 4):
        changed = bytearray(block)
        changed[spot : spot + len(forged)] = forged
        changed[17] = 8 if spot == 32 else changed[17]
        changed[:16] = unpacker.sums_of(changed, number, salt)
        path.write_bytes(sound.replace(block, changed))
        assert f"block {number} is damaged" in weightfsctl("check", path, status=1).stdout

    result = weightfsctl("unpack", "--keep-going", "--json", path, source / "out", status=1)
    assert json.loads(result.stdout)["damaged"][0]["lost"] == [[start + at, start + at + length]]
    expected = bytearray((source / "tuned/model.safetensors").read_bytes())
    expected[start + at : start + at + length] = bytes(length)
    assert (source / "out/model.safetensors.damaged").read_bytes() == expected

    path.write_bytes(sound[:-8])
    assert "truncated" in weightfsctl("ls", path, status=1).stderr
    result = weightfsctl("unpack", "--keep-going", "--json", path, source / "cut", status=1)
    assert len(json.loads(result.stdout)["damaged"][0]["tensors"]) == 1


def test_segments_that_are_not_the_tensors_are_refused(source, tuned, weightfsctl):
    path = source / "step" / PACKED
    forged = bytearray(path.read_bytes())
    (count,) = struct.unpack_from("<Q", forged, 80)
    end = 88 + 8 * count
    forged[96:112] = forged[104:112] + forged[96:104]
    struct.pack_into("<Q", forged, end, zlib.crc32(forged[80:end]))
    salt, blocks = unpacker.blocks_of_difference(forged)
    header = blocks[0][3]
    path.write_bytes(forged.replace(header[:16], unpacker.sums_of(header, 0, salt)))
    assert "is none of its segments" in weightfsctl("ls", path, status=1).stderr


def test_a_quantised_difference_is_dequantised_and_an_adapter_may_be_one(source, pack):
    expected = write_combined(source, rows=2003)
    (source / "adapter").rename(source / "plain")
    shutil.copytree(source / "plain", source / "earlier")
    assert "so keep" in pack("plain", "adapter", "earlier").stdout
    assert_same(load(source / "combined"), expected)

    codes = torch.randn(300, 300).to(torch.float8_e4m3fn)
    for name, scale in ("base", 1.0), ("tuned", 2.0):
        save(source / name, {"w": codes, "w_scale": torch.tensor(scale)})
    assert "so keep" in pack("tuned", "step", "base").stdout
    edit = derive(source / "e", {"add": "step"}, {"dequantize": "*", "to": "F32"})
    assert_same(load(edit), {"w": codes.float() * 2})
