"""weightfsctl export, and the GGUF that it and aligned/ write, against their libraries."""

import json
import os
import pty
import resource
import signal
import stat
import subprocess

import pytest
from derivations import derive, derived, load
from package import MIB, assert_same, need, sample, write_sparse

torch, gguf = need("torch"), need("gguf")
import numpy as np  # noqa: E402
import stwriter  # noqa: E402
import test_gguf  # noqa: E402
from oracles import refusal  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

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


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("name", ["m.gguf", "m.safetensors"])
def test_force_leaves_nothing_of_an_older_set(source, tmp_path, weightfsctl, name):
    out = tmp_path / "out"
    out.mkdir()
    others = {f"{n}{name[1:]}": b"mine" for n in ("m2", "m.fp16", "mm-00001-of-00002")}
    for other, data in others.items():
        (out / other).write_bytes(data)
    for turn, size in enumerate(["64", "128", "1M", "64", "64", "1M"]):
        tensors = {f"t{i}": np.full(16, turn, np.float32) for i in range(4)}
        command = "--json", "--shard-size", size, test_gguf.write(source / "m.gguf", tensors)
        before = contents(out)
        if turn:
            assert "give --force" in weightfsctl("export", *command, out / name, status=1).stderr
            assert contents(out) == before
        files = json.loads(weightfsctl("export", "--force", *command, out / name).stdout)["files"]
        assert contents(out).keys() == {*map(os.path.basename, files), *others}
        assert_same(load(files[0]), {n: torch.from_numpy(t) for n, t in tensors.items()})


def test_force_removes_a_stale_index_but_no_input_and_no_packed_file(model, source, weightfsctl):
    one = stwriter.write(source / "one.safetensors", {"w": stwriter.tensor()})
    stwriter.write_shards(source, [{"a": stwriter.tensor()}, {"b": stwriter.tensor()}])
    weightfsctl("export", "--shard-size", "500", model, source / "s.gguf")
    (source / "p-00001-of-00002.safetensors.packed").write_text("mine")
    (source / "x.safetensors.index.json").write_text("stale")
    before = contents(source)
    for *arguments, name, cause in [
        (source / "model.safetensors", "model.safetensors", "never replaced"),
        ("--shard-size", "1500", source / "s.gguf", "s.gguf", "never replaced"),
        (one, "p.safetensors", "move it away first"),
    ]:
        assert cause in weightfsctl("export", "--force", *arguments, source / name, status=1).stderr
        assert contents(source) == before
    weightfsctl("export", "--force", one, source / "x.safetensors")
    weightfsctl("export", source / "s.gguf", source / "s.gguf")
    assert contents(source).keys() ^ before.keys() == {
        "x.safetensors.index.json",
        "x.safetensors",
        "s.gguf",
    }


def test_no_output_is_more_readable_than_a_source_or_what_it_replaces(source, weightfsctl, request):
    def modes(name, *options):
        result = weightfsctl("export", "--json", "--force", *options, edit, source / name)
        return {stat.S_IMODE(os.stat(file).st_mode) for file in json.loads(result.stdout)["files"]}

    umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(umask))
    stwriter.write_shards(source / "base", [{"a": stwriter.tensor()}, {"b": stwriter.tensor()}])
    shard = source / "base/model-00002-of-00002.safetensors"
    edit = derive(source / "edit", {"add": "base"})
    for given, made in (0o444, 0o644), (0o640, 0o640), (0o600, 0o600):
        shard.chmod(given)
        assert modes(f"{given}.safetensors", "--shard-size", "1") == {made}
    shard.chmod(0o644)
    assert modes(f"{0o600}.safetensors") == {0o600}
    assert modes(f"{0o600}.safetensors") == {0o600}
    if os.geteuid() == 0:
        shard.chmod(0o640)
        os.chown(shard, -1, os.getegid() + 1)
        assert modes("foreign.safetensors") == {0o600}


def test_no_tensors_are_no_export(source, weightfsctl):
    empty = stwriter.write(source / "empty.safetensors", {})
    for path in empty, derived(source, {"a": torch.ones(1)}, {"drop": "*"}):
        result = weightfsctl("export", path, source / "new.safetensors", status=1)
        assert "holds no tensors" in result.stderr
    assert not (source / "new.safetensors").exists()


@pytest.mark.parametrize(
    ("dtype", "value", "casts"),
    [
        (torch.bfloat16, 65536, ["F16"]),
        (torch.float32, -65520, ["F16", "F32"]),
        (torch.float32, 3.4e38, ["F64", "BF16", "F64"]),
        (torch.float64, 1e39, ["F32"]),
        (torch.float16, 256, ["F8_E4M3FNUZ"]),
    ],
)
def test_a_cast_that_overflows_fails_and_names_the_tensor(source, weightfsctl, dtype, value, casts):
    steps = [{"cast": "*", "to": to} for to in casts]
    tensors = {name: torch.ones(300_001, dtype=dtype) for name in ("big", "mask")}
    tensors["big"][0] = tensors["mask"][9] = -torch.inf
    tensors["mask"][-1] = torch.nan
    assert load(derived(source, tensors, *steps)).keys() == tensors.keys()
    tensors["big"][-1] = value
    command = "export", derived(source, tensors, *steps), source / "new.safetensors"
    assert f"tensor big holds {value:g}, which" in weightfsctl(*command, status=1).stderr
    assert not (source / "new.safetensors").exists()


def test_dequantising_into_too_narrow_a_type_fails_too(source, weightfsctl):
    weight = torch.full((4, 4), 448).to(torch.float8_e4m3fn)
    tensors = {"l.weight": weight, "l.weight_scale": torch.tensor(200.0)}
    path = derived(source, tensors, {"dequantize": "*", "to": "F16"})
    message = weightfsctl("export", path, source / "new.safetensors", status=1).stderr
    assert "tensor l.weight holds 89600, which" in message


ARCHITECTURE = {"metadata": {"general.architecture": "llama"}}


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"metadata": {"general.architecture": None}}, "no metadata key general.architecture"),
        ({"metadata": {"general.architecture": ""}}, "no metadata key general.architecture"),
        ({"metadata": {"": 1}}, "a metadata key is empty"),
        ({"metadata": {"k": [[1]]}}, "k is a list of lists"),
        ({"rename": "w", "to": "é" * 32}, "its name has 64 bytes"),
        ({"add": "odd.safetensors", "match": "five"}, "five has 5 dimensions"),
        ({"add": "odd.safetensors", "match": "none"}, "none has no rows"),
        ({"add": "odd.safetensors", "match": "n?l"}, "its name has a NUL"),
        ({"add": "odd.safetensors", "match": "blk.*"}, "blk.0.attn_q.bias is BF16, on which"),
        ({"cast": "*norm*", "to": "F16"}, "output_norm.weight is F16, on which llama.cpp aborts"),
    ],
)
def test_a_gguf_that_llama_cpp_would_not_take_is_not_made(source, mount, weightfsctl, step, cause):
    tensors = {"w": torch.ones(2, 2, 2, 2), "output_norm.weight": torch.ones(2)}
    save_file(tensors, source / "m.safetensors")
    odd = {"five": torch.ones(1, 1, 1, 1, 2), "none": torch.ones(0, 2), "n\0l": torch.ones(1)}
    save_file(odd | {"blk.0.attn_q.bias": torch.ones(2).bfloat16()}, source / "odd.safetensors")
    path = derive(source / "e.gguf", {"add": "m.safetensors"}, ARCHITECTURE, step)
    assert cause in weightfsctl("export", path, source / "new.gguf", status=1).stderr
    assert not (source / "new.gguf").exists()
    mounted = mount(source)
    assert cause in mounted.meta("e.gguf")["warnings"][0]
    assert (mounted / "tensors/e.gguf/output_norm.weight").read_bytes()
    with pytest.raises(OSError, match="Input/output error"):
        (mounted / "aligned/e.gguf").read_bytes()


@pytest.mark.parametrize(
    ("steps", "file_type", "matrix"),
    [
        ([{"cast": "*_norm*", "to": "F32"}], 7, "Q8_0"),
        ([{"dequantize": "*", "to": "F32"}], 0, "F32"),
        ([{"dequantize": "*", "to": "F32"}, {"cast": "*", "to": "BF16"}], 32, "BF16"),
        ([{"dequantize": "*", "to": "F32"}, {"cast": "*.weight", "to": "F16"}], 1, "F16"),
        ([{"metadata": {"general.file_type": 9}}, {"dequantize": "*", "to": "F16"}], 9, "F16"),
        ([{"add": "other.gguf"}], None, "Q4_K"),
    ],
)
def test_a_gguf_s_file_type_follows_its_matrices_and_its_norms_stay(
    source, weightfsctl, steps, file_type, matrix
):
    def blocks(kind):
        return {"blk.0.ffn_up.weight": (kind, np.zeros_like(TENSORS[kind][1]))}

    small = {
        "blk.0.attn_norm.weight": np.ones(4, np.float32),
        "blk.0.attn_q_norm.weight": np.ones((2, 4), np.float32),
        "blk.0.ffn_gate_inp.weight": np.ones((2, 4), np.float32),
        "blk.0.ssm_a": np.ones((2, 4), np.float32),
    }
    test_gguf.write(source / "m.gguf", blocks("Q8_0") | small, lambda w: w.add_file_type(7))
    test_gguf.write(source / "other.gguf", blocks("Q4_K"))
    weightfsctl("export", derive(source / "e.gguf", {"add": "m.gguf"}, *steps), source / "new.gguf")
    assert [t[0] for t in test_gguf.read_back(source / "new.gguf").values()] == [matrix] + [
        "F32"
    ] * 4
    expected = None if file_type is None else ([Value.UINT32], str(file_type))
    assert fields(source / "new.gguf").get("general.file_type") == expected


def test_the_types_that_a_gguf_came_with_are_trusted(source, weightfsctl):
    model = test_gguf.write(source / "m.gguf", {"v.blk.0.ln1.bias": np.ones(4, np.float16)})
    weightfsctl("export", derive(source / "e.gguf", {"add": "m.gguf"}), source / "new.gguf")
    assert (source / "new.gguf").read_bytes() == model.read_bytes()


def test_an_edit_takes_a_training_checkpoint_s_weights_as_aligned_names_them(source, mount):
    state = {"state_dict": sample(), "optimizer": {"exp_avg": torch.ones(3)}, "step": 7}
    torch.save(state, source / "last.ckpt")
    steps = {"add": "last.ckpt", "match": "state_dict.*"}, {"rename": "state_dict.*", "to": "*"}
    weights = load(derive(source / "weights", *steps))
    assert_same(weights, sample())
    assert_same(weights, load_file(mount(source) / "aligned/last.safetensors"))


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
