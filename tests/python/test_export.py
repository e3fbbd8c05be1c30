"""weightfsctl export, and the GGUF that it and aligned/ write, against their libraries."""

import json
import os
import pty
import resource
import signal
import subprocess

import pytest
from derivations import derive
from package import MIB, assert_same, need, sample, write_sparse

torch, gguf = need("torch"), need("gguf")
import numpy as np  # noqa: E402
import test_gguf  # noqa: E402
from oracles import refusal  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

Value = gguf.GGUFValueType
TENSORS = {name: (name, test_gguf.random_blocks(name)) for name in ("Q4_K", "Q8_0", "IQ2_XS")}
TENSORS["plain"] = np.arange(30, dtype=np.float32).reshape(2, 3, 5)


def every_type(writer):
    writer.add_custom_alignment(128)
    for kind in Value:
        value = "é\0" if kind == Value.STRING else 0.1 if "FLOAT" in kind.name else 1
        if kind != Value.ARRAY:
            writer.add_key_value(kind.name, value, kind)
            writer.add_key_value(f"{kind.name}s", [value] * 3, Value.ARRAY, kind)
    writer.add_uint64("huge", 2**64 - 1)
    writer.add_float32("nan", float("nan"))


def fields(path):
    found = gguf.GGUFReader(path).fields
    return {k: (f.types, repr(f.contents())) for k, f in found.items() if "GGUF." not in k}


@pytest.fixture
def model(source):
    return test_gguf.write(source / "m.gguf", TENSORS, every_type)


def test_a_gguf_comes_out_as_it_went_in(model, source, mount, tmp_path, weightfsctl):
    derive(source / "same.gguf", {"add": "m.gguf"})
    assert (mount(source) / "aligned/same.gguf").read_bytes() == model.read_bytes()
    weightfsctl("export", model, tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_bytes() == model.read_bytes()


def test_edited_metadata_keeps_its_type_and_the_rest_stays(model, source, mount):
    edits = {"UINT8": 200, "FLOAT64": 2, "INT16s": [-5], "STRING": "{{ x }}\n", "BOOL": None}
    new = {"count": 3, "ratio": 0.5, "words": ["a", "b"], "flag": False}
    steps = {"metadata": edits | new}, {"dequantize": "Q8_0", "to": "F16"}, {"drop": "IQ*"}
    derive(source / "e.gguf", {"add": "m.gguf"}, *steps)
    path = mount(source) / "aligned/e.gguf"
    expected = fields(model)
    del expected["BOOL"], edits["BOOL"]
    expected |= {k: (expected[k][0], repr(v)) for k, v in (edits | {"FLOAT64": 2.0}).items()}
    kinds = [[Value.UINT32], [Value.FLOAT32], [Value.ARRAY, Value.STRING], [Value.BOOL]]
    expected |= {k: (t, repr(v)) for (k, v), t in zip(new.items(), kinds, strict=True)}
    assert list(fields(path).items()) == list(expected.items())
    tensors = test_gguf.read_back(model)
    halves = gguf.dequantize(TENSORS["Q8_0"][1], gguf.GGMLQuantizationType.Q8_0)
    halves = torch.from_numpy(halves).half().numpy()
    tensors["Q8_0"] = ("F16", list(halves.shape), halves.tobytes())
    del tensors["IQ2_XS"]
    assert test_gguf.read_back(path) == tensors


@pytest.mark.parametrize(
    ("name", "step", "cause"),
    [
        ("e.gguf", {"metadata": {"UINT8": 256}}, "step 2: metadata key UINT8: the value does not"),
        ("e.gguf", {"metadata": {"STRING": 1}}, "does not fit the type"),
        ("e.gguf", {"metadata": {"new": {"a": 1}}}, "GGUF holds only"),
        ("e.gguf", {"metadata": {"new": [1, "a"]}}, "GGUF holds only"),
        ("e.gguf", {"metadata": {"general.alignment": 48}}, "a power of two"),
        ("e.gguf", {"cast": "plain", "to": "F8_E4M3"}, "step 2: tensor plain is F8_E4M3, a type"),
        ("e.gguf", {"cast": "Q4_K", "to": "F16"}, "dequantize it"),
        ("e.safetensors", {"drop": "plain"}, "step 1: tensor Q4_K is Q4_K, a type that safet"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(model, source, weightfsctl, name, step, cause):
    assert cause in refusal(weightfsctl, derive(source / name, {"add": "m.gguf"}, step))


def test_a_big_endian_gguf_keeps_its_values_and_their_types(source, tmp_path, weightfsctl):
    tensors = {"plain": TENSORS["plain"]}
    little = test_gguf.write(source / "l.gguf", tensors, every_type)
    big = test_gguf.write(source / "b.gguf", tensors, every_type, endianess=gguf.GGUFEndian.BIG)
    weightfsctl("export", big, tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_bytes() == little.read_bytes()


def test_splits_are_written_and_joined_again(model, source, tmp_path, weightfsctl):
    result = weightfsctl("export", "--json", "--shard-size", "500", model, tmp_path / "s.gguf")
    files = json.loads(result.stdout)["files"]
    assert files == [str(tmp_path / f"s-0000{i}-of-00004.gguf") for i in (1, 2, 3, 4)]
    assert test_gguf.read_back(*files) == test_gguf.read_back(model)
    weightfsctl("export", files[0], source / "joined.gguf")
    assert (source / "joined.gguf").read_bytes() == model.read_bytes()


def test_any_checkpoint_becomes_safetensors_whole_or_in_shards(
    source, mount, weightfsctl, tmp_path
):
    tensors = sample() | {"big": torch.randn(999, 777, generator=torch.manual_seed(0)).T}
    torch.save(tensors, source / "m.pt")
    for number, path in enumerate([source / "m.pt", mount(source) / "tensors/m.pt"]):
        weightfsctl("export", path, tmp_path / f"{number}.safetensors")
        assert_same(load_file(tmp_path / f"{number}.safetensors"), tensors)
    weightfsctl("export", "--shard-size", "1K", source / "m.pt", tmp_path / "model.safetensors")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    shards = {file: load_file(tmp_path / file) for file in set(index["weight_map"].values())}
    assert all(len(s) == 1 or sum(t.nbytes for t in s.values()) <= 1024 for s in shards.values())
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in tensors.values())
    assert_same({n: shards[file][n] for n, file in index["weight_map"].items()}, tensors)


def test_nothing_is_overwritten_unasked_and_an_input_never(model, source, weightfsctl):
    def refused(*arguments):
        before = {path: path.read_bytes() for path in source.iterdir()}
        message = weightfsctl("export", *arguments, status=None)
        assert message.returncode and {p: p.read_bytes() for p in source.iterdir()} == before
        return message.stderr

    for name in "out.gguf", "s-00003-of-00004.gguf":
        (source / name).write_text("mine")
    assert "give --force" in refused(model, source / "out.gguf")
    assert "give --force" in refused("--shard-size", "500", model, source / "s.gguf")
    assert "never replaced" in refused("--force", model, model)
    assert "has to end in" in refused(model, source / "out.bin")
    assert "a type that safetensors lacks" in refused(model, source / "out.safetensors")
    assert "No such file" in refused(model, source / "no/out.gguf")
    weightfsctl("export", "--force", model, source / "out.gguf")
    assert (source / "out.gguf").read_bytes() == model.read_bytes()


@pytest.fixture
def export(build, source, tmp_path):
    """The command that writes two shards into an empty directory, and that directory."""
    (tmp_path / "out").mkdir()
    model = write_sparse(source / "m.safetensors", [MIB, 3 * MIB])
    command = [build / "src/ctl/weightfsctl", "export", "--shard-size", "1M", model]
    return [*command, tmp_path / "out/m.safetensors"], tmp_path / "out"


def test_a_full_disk_leaves_nothing(export, can_mount):
    command, out = export
    script = 'mount -t tmpfs -o size=2M none "$0" || exit 77; "$@"; echo "$?"; ls -A "$0"'
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    result = subprocess.run(
        [*unshare, "sh", "-c", script, out, *command], capture_output=True, text=True, check=False
    )
    if result.returncode:
        pytest.skip(f"cannot mount a small file system: {result.stderr}")
    assert result.stdout == "1\n"
    assert "m-00002-of-00002.safetensors: No space left on device" in result.stderr


def test_a_limit_on_file_sizes_leaves_nothing(export):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 * MIB, 2 * MIB))

    command, out = export
    result = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True, check=False)
    assert (result.returncode, os.listdir(out)) == (1, [])
    assert "File too large" in result.stderr


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_progress_shows_and_an_interruption_leaves_nothing(build, source, tmp_path, ending):
    out = tmp_path / "out"
    out.mkdir()
    # A stride of 0 makes a tensor that is slow to write.
    torch.save({"w": torch.ones(3, 1).expand(3, 1 << 26).T}, source / "m.pt")
    terminal, theirs = pty.openpty()
    command = [build / "src/ctl/weightfsctl", "export", source / "m.pt", out / "m.safetensors"]
    with subprocess.Popen(command, stderr=theirs) as process:
        os.close(theirs)
        assert b"%" in os.read(terminal, 999)
        process.send_signal(ending)
    os.close(terminal)
    assert (process.returncode, os.listdir(out)) == (-ending, [])
