"""What users have stored keeps opening. The samples beside this file are never edited."""

import hashlib
import shutil
from pathlib import Path

import pytest
from package import assert_same, need

torch = need("torch")
safetensors = pytest.importorskip("safetensors")
import unpacker  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402


def test_a_derivation_of_version_1(tmp_path, weightfsctl):
    top = shutil.copytree(Path(__file__).parent / "derived-1", tmp_path / "sample")
    values = torch.tensor([[1.0, -2.5], [0.375, 448.0]])
    base = {f"model.layers.{i}.w": values + i for i in range(2)} | {
        "visual.w": values * 9,
        "model.layers.steps": torch.tensor([7]),
        "model.head.weight": values.to(torch.float8_e4m3fn),
        "model.head.weight_scale": torch.tensor(0.5),
    }
    tuned = {f"model.layers.{i}.w": -values - i for i in range(2)}
    for name, tensors in ("base", base), ("tuned", tuned):
        (top / name).mkdir()
        save_file(tensors, top / name / "model.safetensors", {"from": name, "unwanted": "x"})
    out = tmp_path / "out.safetensors"
    weightfsctl("export", top, out)
    expected = {
        "layers.0.w": values.half(),
        "layers.1.w": (-values - 1).half(),
        "layers.steps": torch.tensor([7]),
        "head.weight": (values / 2).bfloat16(),
    }
    assert_same(load_file(out), expected)
    assert safetensors.safe_open(out, "pt").metadata() == {"from": "base", "note": "edited"}


@pytest.mark.parametrize("version", [1, 2])
def test_packed_files(tmp_path, weightfsctl, version):
    top = Path(__file__).parent / f"packed-{version}"
    weightfsctl("check", top)
    weightfsctl("unpack", top, tmp_path / "out")
    kinds = set()
    for digest, name in map(str.split, (top / "SHA256SUMS").read_text().splitlines()):
        packed = (top / f"{name}.packed").read_bytes()
        assert packed[8] == version
        for original in (tmp_path / "out" / name).read_bytes(), unpacker.unpack(packed):
            assert hashlib.sha256(original).hexdigest() == digest
        kinds.update(unpacker.kinds_of(packed))
    assert kinds == {(0, 0, 0), (1, 4, 0), (2, 0, 1), (2, 3, 0), (4, 0, 3)}


def test_an_original_keeps_its_digest(tmp_path, weightfsctl):
    """The digest names the content, on every processor and in every release."""
    top = Path(__file__).parent / "packed-2"
    weightfsctl("unpack", top, tmp_path / "plain")
    weightfsctl("pack", tmp_path / "plain", tmp_path / "again")
    stored, again = (
        {path.name: path.read_bytes()[40:72] for path in directory.glob("*.packed")}
        for directory in (top, tmp_path / "again")
    )
    assert stored == again and len(set(stored.values())) == 4


def test_a_difference(tmp_path, weightfsctl):
    top = Path(__file__).parent / "difference-2"
    weightfsctl("unpack", top / "step", tmp_path / "out")
    packed = (top / "step/model.safetensors.packed").read_bytes()
    base = safetensors.deserialize(unpacker.unpack((top / "base.safetensors.packed").read_bytes()))
    independent = unpacker.unpack_difference(packed, {name: t["data"] for name, t in base})
    for original in (tmp_path / "out/model.safetensors").read_bytes(), independent:
        assert hashlib.sha256(original).hexdigest() == (top / "SHA256SUMS").read_text().split()[0]
    kinds = {
        (*block[16:18], len(block) == 32) for *_, block in unpacker.blocks_of_difference(packed)[1]
    }
    assert kinds == {
        (0, 0, False),
        (2, 0, False),
        (128, 1, True),
        *((128, w, False) for w in (1, 2, 4)),
    }
