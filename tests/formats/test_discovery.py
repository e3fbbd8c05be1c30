"""Which files are checkpoints, which of them a PATH stands for, and what is said of the rest."""

import hashlib
import json
import os
import pickle
import tarfile

import pytest

torch = pytest.importorskip("torch")
onnx = pytest.importorskip("onnx")
import numpy as np  # noqa: E402
import stwriter  # noqa: E402
from oracles import refusal, tensor_files  # noqa: E402
from rawfiles import FOUR_FLOATS, gguf_file  # noqa: E402
from test_onnx import save, tensors_of  # noqa: E402
from writers import write_distributed, write_ollama  # noqa: E402


def write(path, name="w"):
    """One tensor, in the format that PATH calls for."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        stwriter.write(path, {name: stwriter.tensor("U8", (5000,))})
    elif path.suffix == ".onnx":
        save(path, tensors_of({name: np.ones(2)}))
    elif path.suffix in (".pkl", ".bin"):
        path.write_bytes(pickle.dumps({name: np.ones(2)}))
    elif path.name == ".metadata":
        write_distributed(path.parent, {name: (torch.ones(2), [([0], [2])])})
    else:
        torch.save({name: torch.ones(2)}, path)
    return path


def listed(weightfsctl, path, **options):
    return [
        t["name"]
        for t in json.loads(weightfsctl("ls", path, "--json", **options).stdout)["tensors"]
    ]


SECONDARY = [
    "m.onnx",
    "onnx/model.onnx",
    "x.pth.tar",
    "x.tar",
    "x.JIT",
    "x.pkl",
    "pytorch_model.bin",
    ".metadata",
    "step/.metadata",
]


@pytest.mark.parametrize(
    "primary", ["weights.safetensors", "weights.pt", "a/b/weights.safetensors"]
)
def test_a_path_names_its_model_whatever_secondary_checkpoints_lie_around(
    source, mount, weightfsctl, primary
):
    write(source / primary, "primary")
    for name in [*SECONDARY, "onnx/model_q4.onnx", "broken/m.onnx"]:
        write(source / name)
    os.truncate(source / "broken/m.onnx", 20)
    mounted = mount(source)
    for path in (source, mounted, mounted / "aligned"):
        assert listed(weightfsctl, path) == ["primary"]
    if primary == "weights.pt":
        assert [path.name for path in (mounted / "aligned").glob("*.safetensors")] == [
            "weights.safetensors"
        ]


def test_a_secondary_checkpoint_is_the_model_where_there_is_no_other(source, mount, weightfsctl):
    for number, name in enumerate(SECONDARY):
        write(source / str(number) / name, "it")
    write(source / "1/onnx/model_q4.onnx")
    for name in ("a.onnx", "b.onnx", "below/c.onnx"):
        write(source / "several" / name)
    mounted = mount(source)
    for top in (source, mounted / "tensors"):
        for number in range(len(SECONDARY)):
            assert listed(weightfsctl, top / str(number)) == ["it"]
        assert weightfsctl("stats", top / "several", status=1).stderr.endswith(
            "name one of a.onnx, b.onnx\n"
        )


def test_stray_files_are_no_checkpoints_and_fail_nothing(source, mount, weightfsctl):
    write(source / "m.safetensors")
    with tarfile.open(source / "images.tar", "w") as tar:
        tar.add(source / "m.safetensors", "pickle")
    strays = {
        "empty.tar": b"",
        "lfs.tar": b"version https://git-lfs",
        "x.jit": b"text",
        ".metadata": b"{}",
        "labels.pkl": pickle.dumps(["a"]),
        "old.pkl": pickle.dumps(np.ones(1), 0),
        "cut.pkl": b"\x80",
    }
    for name, data in strays.items():
        (source / name).write_bytes(data)
    mounted = mount(source)
    assert os.listdir(mounted / "tensors") == ["m.safetensors"]
    assert len(weightfsctl("check", source).stdout.splitlines()) == 1
    assert "protocol 0 or 1" in refusal(weightfsctl, source / "old.pkl")


UNREAD = {
    "tf_model.h5": (b"\x89HDF\r\n\x1a\n", "HDF5"),
    "m.keras": (b"PK\3\4", "Keras model"),
    "flax_model.msgpack": (b"\x81\xa1a", "Flax"),
    "_CHECKPOINT_METADATA": (b"{}", "Orbax"),
    "ckpt.data-00000-of-00001": (b"\1", "TensorFlow checkpoint"),
    "saved_model.pb": (b"\x08\x01\x12\x7f", "TensorFlow model"),
    "m.gguf.part1of2": (gguf_file([("w", [1000], 0, 0)]), "cat X.gguf.part"),
}


def test_a_format_that_is_not_read_is_named_with_the_way_out(source, mount, weightfsctl):
    for number, (name, (start, _)) in enumerate(UNREAD.items()):
        (source / str(number)).mkdir()
        (source / str(number) / name).write_bytes(start + b"\1" * 100)
    write(source / "m.safetensors")
    mounted = mount(source)
    for number, (name, (_, words)) in enumerate(UNREAD.items()):
        for path in (
            source / str(number) / name,
            source / str(number),
            mounted / "tensors" / str(number),
        ):
            message = weightfsctl("ls", path, status=1).stderr
            assert name in message
            assert words in message
    for top in (source, mounted):
        unread = json.loads(weightfsctl("check", top, "--json").stdout)["unread"]
        assert [os.path.basename(file["path"]) for file in unread] == list(UNREAD)
        assert weightfsctl("check", top).stdout.count(": not read: ") == len(UNREAD)
    (source / "0/tf_model.h5").rename(source / "misnamed.ckpt")
    assert "HDF5" in refusal(weightfsctl, source / "misnamed.ckpt")


@pytest.mark.parametrize("indexed", [True, False])
def test_every_missing_shard_is_named(source, weightfsctl, indexed):
    def lay_out(directory, total, present):
        names = [f"model-{n:05}-of-{total:05}.safetensors" for n in range(1, total + 1)]
        for n in present:
            write(directory / names[n - 1], names[n - 1])
        if indexed:
            (directory / "model.safetensors.index.json").write_text(
                json.dumps({"weight_map": {n: n for n in names}})
            )
        return names, weightfsctl("ls", directory, status=1).stderr

    names, message = lay_out(source / "few", 5, [2, 4])
    assert [name in message for name in names] == [True, False, True, False, True]
    _, message = lay_out(source / "many", 163, [1, 50, 52])
    assert "160 shards are missing" in message
    assert "model-N-of-00163.safetensors for N = 2-49, 51, 53-163" in message


def test_a_dangling_links_target_is_named(source, weightfsctl):
    (source / "m.safetensors").symlink_to("../blobs/gone")
    assert "target ../blobs/gone is missing" in refusal(weightfsctl, source / "m.safetensors")
    for n in (1, 2):
        (source / f"s-{n}-of-2.safetensors").symlink_to(f"../blobs/lost{n}")
    message = weightfsctl("ls", source / "s.safetensors", status=1).stderr
    assert "s-1-of-2.safetensors, s-2-of-2.safetensors" in message
    assert "../blobs/lost1" in message


def gguf(name):
    return gguf_file([(name, [4], 0, 0)], data=FOUR_FLOATS)


def test_ollamas_models_appear_by_blob_and_by_manifest(source, mount, weightfsctl):
    manifest = write_ollama(source, "tiny/1.5b", model=gguf("w"), template=b"{{ .Prompt }}")
    model = manifest.relative_to(source)
    assert listed(weightfsctl, source) == listed(weightfsctl, mount(source)) == ["w"]
    manifest.write_bytes(b"\xef\xbb\xbf" + manifest.read_bytes().replace(b"\n", b"\r\n"))
    write_ollama(source, "eyes/latest", model=gguf("text"), projector=gguf("vision"))
    write_ollama(source, "remote/cloud")
    mounted = mount(source, "refresh=0")
    blob = f"blobs/sha256-{hashlib.sha256(gguf('w')).hexdigest()}"
    assert (
        tensor_files(mounted, model)
        == tensor_files(mounted, blob)
        == {"w": ("F32", [4], FOUR_FLOATS)}
    )
    assert mounted.meta(model)["files"] == [str(source / blob), str(manifest)]
    assert len(os.listdir(mounted / "tensors/blobs")) == 3
    (warning,) = mounted.meta(model.parents[1] / "eyes/latest")["warnings"]
    assert hashlib.sha256(gguf("vision")).hexdigest() in warning
    assert listed(weightfsctl, manifest) == listed(weightfsctl, manifest.parent) == ["w"]
    assert len(json.loads(weightfsctl("check", source, "--json").stdout)["checkpoints"]) == 5
    (source / blob).unlink()
    assert f"{blob}: this shard is missing" in mounted.meta(model)["error"]
    manifest.write_text(
        json.dumps(
            {"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "../x"}]}
        )
    )
    assert "no SHA-256" in mounted.meta(model)["error"]


def cache_model(cache, repository, files, revision="abc"):
    """As huggingface_hub lays it out. Returns the snapshot."""
    top = cache / f"models--{repository.replace('/', '--')}"
    snapshot = top / "snapshots" / revision
    for directory in (top / "blobs", top / "refs"):
        directory.mkdir(parents=True, exist_ok=True)
    (top / "refs/main").write_text(revision)
    for name, tensor in files.items():
        path = write(snapshot / name, tensor)
        blob = top / "blobs" / hashlib.sha256(path.read_bytes()).hexdigest()
        path.rename(blob)
        path.symlink_to(os.path.relpath(blob, path.parent))
    return snapshot


def test_a_hub_id_in_the_cache_is_a_path_unless_a_file_has_that_name(
    source, tmp_path, weightfsctl, mount, monkeypatch
):
    cache = tmp_path / "home/hub"
    cache_model(cache, "org/name", {"model.safetensors": "old"}, "older")
    snapshot = cache_model(
        cache, "org/name", {"model.safetensors": "new", "vae/m.safetensors": "vae"}
    )
    cache_model(cache, "bare", {"m.onnx": "bare"})
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(cache.parent))
    monkeypatch.chdir(source)
    for path, name in {
        "org/name": "new",
        "org/name/vae": "vae",
        "bare": "bare",
        "bare/m.onnx": "bare",
    }.items():
        assert listed(weightfsctl, path) == [name]
    for command in (
        ["check"],
        ["stats"],
        ["diff", snapshot],
        ["status"],
        ["load", "--device", "cpu"],
        ["evict"],
    ):
        weightfsctl(*command, "org/name")
    assert list(tensor_files(mount("org/name"), "model.safetensors")) == ["new"]
    assert "org/other" in weightfsctl("ls", "org/other", status=1).stderr
    write(source / "org/name/m.safetensors", "local")
    assert listed(weightfsctl, "org/name") == ["local"]
    weightfsctl("ls", "org/name/vae", status=1)


def zero(path):
    with open(path, "r+b") as file:
        file.seek(-10, os.SEEK_END)
        file.write(bytes(10))


def test_hashes_find_a_blob_that_is_zeroed_inside(source, mount, weightfsctl):
    snapshot = cache_model(
        source / "hub", "org/name", {"model.safetensors": "w", "spiece.model": "x"}
    )
    blob = (snapshot / "model.safetensors").resolve()
    shared = source / "hub/blobs/ab" / ("ab" * 32)  # named by a hash of another kind
    shared.parent.mkdir(parents=True)
    blob.symlink_to(blob.rename(shared))
    manifest = write_ollama(source / "ollama", "tiny/latest", model=gguf("w"), license=b"x" * 20)
    mounted = mount(source, "refresh=0")
    found = json.loads(weightfsctl("check", source, "--hashes", "--json").stdout)
    assert [checkpoint["hashed"] for checkpoint in found["checkpoints"]] == [1, 1, 1]
    assert [file["error"] for file in found["files"]] == [None, None]
    for path in (shared, snapshot / "spiece.model", *(source / "ollama/blobs").iterdir()):
        zero(path)
    weightfsctl("check", source)
    assert weightfsctl("check", source, "--hashes", status=1).stdout.count("FAILED") == 5
    for path in (snapshot, snapshot / "model.safetensors", mounted / "tensors/hub"):
        assert blob.name in weightfsctl("check", path, "--hashes", status=1).stdout
    weightfsctl("check", manifest, "--hashes", status=1)
    plain = write(source / "plain/m.safetensors")
    assert "none to compare with" in weightfsctl("check", plain, "--hashes", status=1).stderr


def test_an_ollama_layer_that_is_skipped_is_named(source, weightfsctl):
    manifest = write_ollama(source, "a/b", model=gguf("w"), draft=gguf("d"), license=b"MIT")
    [warning] = json.loads(weightfsctl("ls", manifest, "--json").stdout)["warnings"]
    assert "the type draft is skipped" in warning
    assert hashlib.sha256(gguf("d")).hexdigest() in warning
    assert "license" not in warning
    alone = write_ollama(source, "a/c", draft=gguf("d"))
    assert "the type draft is skipped" in weightfsctl("ls", alone, status=1).stderr
