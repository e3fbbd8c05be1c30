"""Files and values that start as something else does."""

import io
import json
import struct
import zipfile

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from rawfiles import gguf_file, gguf_pair, gguf_string  # noqa: E402

STRING, FLOAT32 = 8, 6


def names(weightfsctl, path):
    return [t["name"] for t in json.loads(weightfsctl("ls", "--json", path).stdout)["tensors"]]


@pytest.mark.parametrize("name", ["features.npy.pt", "a.npy.b.pth"])
def test_torch_names_its_folder_after_a_file_with_npy_in_its_name(tmp_path, weightfsctl, name):
    torch.save({"w": torch.ones(2)}, tmp_path / name)
    assert names(weightfsctl, tmp_path / name) == ["w"]


def test_torchscript_whose_extra_file_is_an_array(tmp_path, weightfsctl):
    array = io.BytesIO()
    np.save(array, np.zeros(2000))
    torch.save({"w": torch.ones(2)}, tmp_path / "saved.pt")
    writer = torch._C.PyTorchFileWriter(str(tmp_path / "m.pt"))
    writer.write_record("extra/mean.npy", array.getvalue(), array.tell())
    with zipfile.ZipFile(tmp_path / "saved.pt") as saved:
        for record in ("data/0", "data.pkl"):
            data = saved.read(f"saved/{record}")
            writer.write_record(record, data, len(data))
    writer.write_end_of_file()
    assert names(weightfsctl, tmp_path / "m.pt") == ["w"]


def test_a_checkpoint_that_was_zipped_behind_arrays_is_told_of(tmp_path, weightfsctl):
    np.savez(tmp_path / "both.npz", a=np.ones(2))
    torch.save({"w": torch.ones(2)}, tmp_path / "m.pt")
    with (
        zipfile.ZipFile(tmp_path / "both.npz", "a") as both,
        zipfile.ZipFile(tmp_path / "m.pt") as saved,
    ):
        for name in saved.namelist():
            both.writestr(name, saved.read(name))
    assert "m/data.pkl is left out" in weightfsctl("ls", tmp_path / "both.npz").stderr


@pytest.mark.parametrize("count", [0, 1])
def test_a_zip_that_counts_too_few_members_is_refused(tmp_path, weightfsctl, count):
    path = tmp_path / "a.npz"
    np.savez(path, a=np.ones(2), b=np.ones(3))
    data = path.read_bytes()
    path.write_bytes(data[:-14] + struct.pack("<HH", count, count) + data[-10:])
    with np.load(path) as loaded:
        assert list(loaded) == ["a", "b"]
    assert f"counts {count} members, but has more" in weightfsctl("ls", path, status=1).stderr


@pytest.mark.parametrize(
    ("value", "is_float"),
    [("NaN", True), ("-Infinity", True), ("nano", False), ("info", False), ("1e999", False)],
)
def test_a_word_that_starts_as_nan_or_inf_is_no_float(tmp_path, weightfsctl, value, is_float):
    pairs = [
        gguf_pair("general.architecture", STRING, gguf_string("llama")),
        gguf_pair("eps", FLOAT32, struct.pack("<f", 1)),
    ]
    (tmp_path / "a.gguf").write_bytes(gguf_file([("t", [1], 0, 0)], pairs, bytes(4)))
    edit = tmp_path / "b.gguf.derive.json"
    steps = [{"add": "a.gguf"}, {"metadata": {"eps": value}}]
    edit.write_text(json.dumps({"version": 1, "steps": steps}))
    result = weightfsctl("export", edit, tmp_path / "c.gguf", status=0 if is_float else 1)
    if is_float:
        written = json.loads(weightfsctl("ls", "--json", tmp_path / "c.gguf").stdout)
        assert written["metadata"]["eps"] == value
    else:
        assert "does not fit the type" in result.stderr
