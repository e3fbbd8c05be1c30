"""NeMo's archives, and the archives and old pickles that are only named."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import subprocess
import tarfile
import zipfile

import pytest

torch = pytest.importorskip("torch")
import safetensors.torch  # noqa: E402
from oracles import tensor_files  # noqa: E402
from test_pytorch import described  # noqa: E402
from writers import cut, write_distributed  # noqa: E402

STATE = {"a.weight": torch.arange(24.0).reshape(4, 6).t(), "a.bias": torch.arange(3).bfloat16()}


def saved(**options):
    file = io.BytesIO()
    torch.save(STATE, file, **options)
    return file.getvalue()


def tarred(members, **options):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", **options) as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5
            tar.addfile(info, io.BytesIO(data))
    return file.getvalue()


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


@pytest.mark.parametrize("kind", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_a_nemo_archive_is_its_weights(source, mount, weightfsctl, kind):
    long = "./" + "d" * 90 + "/" + "model_weights.ckpt"
    for name, as_zip in {"new": True, "old": False}.items():
        weights = saved(_use_new_zipfile_serialization=as_zip)
        members = {"./model_config.yaml": b"a: 1", "./model_weights.ckpt": weights, long: b"x"}
        (source / f"{name}.nemo").write_bytes(tarred(members, format=kind))
    mounted = mount(source)
    for name in ("new", "old"):
        assert tensor_files(mounted, f"{name}.nemo") == described(STATE)
        [warning] = mounted.meta(f"{name}.nemo")["warnings"]
        assert f"its member {long[2:]} is left out" in warning
    converted = safetensors.torch.load_file(mounted / "aligned/new.safetensors")
    assert described(converted) == described(STATE)
    os.truncate(source / "new.nemo", 3500)
    assert "truncated" in weightfsctl("ls", source / "new.nemo", status=1).stderr


@pytest.mark.parametrize("kind", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_weights_are_found_behind_a_member_of_over_8_gib(source, weightfsctl, kind):
    large = tarfile.TarInfo("large")
    large.size = 9 << 30
    with (source / "m.nemo").open("wb") as file:
        file.write(large.tobuf(kind))
        file.seek(large.size, os.SEEK_CUR)
        file.write(tarred({"model_weights.ckpt": saved()}))
    (source / "m.pt").write_bytes(saved())
    assert "2 equal" in weightfsctl("diff", source / "m.nemo", source / "m.pt").stdout


@pytest.mark.parametrize("kind", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_link_in_a_tar_is_what_unpacking_leaves(source, tmp_path, weightfsctl, kind):
    first, stale = "./" + "d" * 120 + "/best", io.BytesIO()
    torch.save({"a.weight": torch.zeros(3)}, stale)

    def with_link(link_kind, target):
        members = {first: saved(), "model_weights.ckpt": stale.getvalue()}
        (source / "m.nemo").write_bytes(tarred(members, format=kind))
        link = tarfile.TarInfo("./model_weights.ckpt")
        link.type, link.linkname = link_kind, target
        with tarfile.open(source / "m.nemo", "a", format=kind) as tar:
            tar.addfile(link)
        return source / "m.nemo"

    subprocess.run(["tar", "-xf", with_link(tarfile.LNKTYPE, first), "-C", tmp_path], check=True)
    unpacked = tmp_path / "model_weights.ckpt"
    assert "2 equal" in weightfsctl("diff", source / "m.nemo", unpacked).stdout
    for link in (tarfile.LNKTYPE, "absent"), (tarfile.SYMTYPE, first):
        said = weightfsctl("ls", with_link(*link), status=1).stderr
        assert "m.nemo" in said and "model_weights.ckpt is a" in said and "link" in said


def test_a_distributed_checkpoint_in_a_nemo_archive_is_joined(source, tmp_path, mount):
    w = torch.arange(24.0).reshape(4, 6)
    write_distributed(tmp_path / "in/model_weights", {"w": (w, cut(w.shape, [[2], [3]]))})
    torch.save({"step": 1}, tmp_path / "in/model_weights/common.pt")
    with tarfile.open(source / "m.nemo", "w:") as tar:
        tar.add(tmp_path / "in", arcname=".")
    mounted = mount(source)
    assert tensor_files(mounted, "m.nemo") == described({"w": w})
    assert mounted.meta("m.nemo")["warnings"] == []


def old_pickle(protocol):
    return pickle.dumps({"text": "x" * 5000, "w": STATE["a.weight"].numpy()}, protocol)


NAMED = {
    "old.nemo": (lambda: gzip.compress(tarred({"model_weights.ckpt": saved()})), "tar -xf"),
    "ranks.nemo": (lambda: tarred({"mp_rank_00/model_weights.ckpt": saved()}), "for each rank"),
    "model.tar": (lambda: tarred({"model.pt": saved()}), "a tar archive"),
    "model.pth.tar": (lambda: tarred({"model.pt": saved()}), "a tar archive"),
    "tar.ckpt": (lambda: tarred({"model.pt": saved()}), "a tar archive"),
    "model.zip": (lambda: zipped({"model.pt": saved()}), "unzip"),
    "other.zip": (lambda: zipped({"model.safetensors": b"x"}), "unzip"),
    "model.pt.gz": (lambda: gzip.compress(saved()), "gzip -d"),
    "gzip.pt": (lambda: gzip.compress(saved()), "gzip -d"),
    "pytorch_model.bin": (lambda: gzip.compress(saved()), "gzip -d"),
    "model.bz2": (lambda: bz2.compress(saved()), "bzip2 -d"),
    "model.xz": (lambda: lzma.compress(saved()), "xz -d"),
    "0.pkl": (lambda: old_pickle(0), "protocol 0 or 1"),
    "1.pkl": (lambda: old_pickle(1), "protocol 0 or 1"),
    "0.pt": (lambda: saved(pickle_protocol=0), "protocol 0 or 1"),
    "legacy.pt": (
        lambda: saved(pickle_protocol=1, _use_new_zipfile_serialization=False),
        "protocol 0 or 1",
    ),
}


@pytest.mark.parametrize("name", NAMED)
def test_what_is_not_read_is_named_with_the_cure(source, weightfsctl, name):
    make, cure = NAMED[name]
    (source / name).write_bytes(make())
    for command in (["ls", source / name], ["ls", source], ["check", source]):
        result = weightfsctl(*command, status=1)
        assert cure in result.stdout + result.stderr
        assert "damaged" not in result.stdout + result.stderr


def test_a_zip_of_protocol_1_is_read(source, mount):
    (source / "m.pt").write_bytes(saved(pickle_protocol=1))
    assert tensor_files(mount(source), "m.pt") == described(STATE)


def test_a_second_checkpoint_in_a_zip_is_told(source, weightfsctl):
    with zipfile.ZipFile(io.BytesIO(saved())) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    both = {f"{folder}/{name}": data for folder in "ab" for name, data in records.items()}
    (source / "m.pt").write_bytes(zipped(both))
    [warning] = json.loads(weightfsctl("ls", source, "--json").stdout)["warnings"]
    assert "zip member b/data.pkl is left out" in warning


@pytest.mark.parametrize(
    ("files", "converted"),
    [
        (["model.ckpt", "vae.safetensors"], ["model.safetensors"]),
        (["model.ckpt", "vae.safetensors", "config.json"], ["model.safetensors"]),
        (["pytorch_model.bin", "adapter_model.safetensors", "config.json"], ["model.safetensors"]),
        (["sd15.ckpt", "sd15.safetensors", "sd21.ckpt"], ["sd21.safetensors"]),
        (["extra.pt", "model.safetensors"], []),
        (["extra.pt", "llama-4bit.safetensors", "config.json"], []),
        (["pytorch_model.bin", "model.fp16.safetensors"], []),
    ],
)
def test_only_related_safetensors_keep_a_pickle_from_converting(source, mount, files, converted):
    for name in files:
        if name.endswith(".safetensors"):
            safetensors.torch.save_file({"other": torch.ones(1)}, source / name)
        else:
            (source / name).write_bytes(saved())
    assert sorted(os.listdir(mount(source) / "aligned")) == sorted(files + converted)
