"""The steps of X.derive.json, against the same steps in Python and torch."""

import fnmatch
import json
import os
import random
import re
import shutil
import subprocess

import pytest
from derivations import derive, derived, load
from package import assert_same, eventually, need, raw, sample

torch = need("torch")
import numpy as np  # noqa: E402
import safetensors  # noqa: E402
import stwriter  # noqa: E402
from oracles import assert_reads_anywhere, load_npy, refusal  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402
from test_discovery import cache_model  # noqa: E402

FLOATS = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
}  # fmt: skip
ADD = {"add": "base"}


class Mistake(Exception):
    pass


def matching(tensors, pattern):
    if names := [name for name in tensors if fnmatch.fnmatchcase(name, pattern)]:
        return names
    raise Mistake


def renamed(name, pattern, to):
    pieces = [fnmatch.translate(piece)[:-2] for piece in pattern.split("*")]
    captures = iter(re.fullmatch("(.*)".join(pieces), name).groups())
    return re.sub(r"\*", lambda _: next(captures), to)


def take(step, tensors, files):
    if "add" in step:
        added = files[step["add"]]
        return tensors | {n: added[n] for n in matching(added, step.get("match", "*"))}
    names = matching(tensors, next(iter(step.values())))
    if "drop" in step:
        return {n: t for n, t in tensors.items() if n not in names}
    if "cast" in step:
        floats = [n for n in names if tensors[n].is_floating_point()]
        return tensors | {n: tensors[n].to(FLOATS[step["to"]]) for n in floats}
    new = {n: renamed(n, step["rename"], step["to"]) for n in names}
    result = {new.get(n, n): t for n, t in tensors.items()}
    if len(result) < len(tensors):
        raise Mistake
    return result


def random_pattern(rng, names):
    name = rng.choice(sorted(names) or ["none"])
    choices = [[c, c, c, "?", "*", "*", f"[{c}0-1]", "[!ab]"] for c in name]
    return re.sub(r"\*+", "*", "".join(map(rng.choice, choices)))


def random_step(rng, tensors, files):
    kind = rng.choice(["add", "drop", "rename", "rename", "cast", "cast"]) if tensors else "add"
    if kind == "add":
        file = rng.choice(sorted(files))
        return {"add": file} | rng.choice([{}, {"match": random_pattern(rng, files[file])}])
    pattern = random_pattern(rng, tensors)
    if kind == "rename":
        stars = rng.choice([pattern.count("*")] * 5 + [0])
        return {kind: pattern, "to": "*".join(rng.choices(["", "a.", "é", "1"], k=stars + 1)) + "x"}
    return {kind: pattern} | ({"to": rng.choice(sorted(FLOATS))} if kind == "cast" else {})


def random_tensors(rng):
    generator = torch.manual_seed(rng.randrange(1000))
    tensors = {}
    for _ in range(6):
        shape = [rng.choice([0, 1, 3, 7, 33, 40]) for _ in range(rng.randrange(4))]
        dtype = rng.choice([torch.float64, torch.float32, torch.float16, torch.int32])
        name = f"{rng.choice('abé')}.{rng.randrange(3)}.{rng.choice('wb')}"
        tensors[name] = (torch.randn(shape, generator=generator) * 9).to(dtype)
    return tensors


@pytest.mark.parametrize("seed", range(4))
def test_random_steps_agree_with_python(source, mount, weightfsctl, seed):
    rng = random.Random(seed)
    files = {name: random_tensors(rng) for name in ("a.safetensors", "b.pt", "c.npz")}
    save_file(files["a.safetensors"], source / "a.safetensors")
    transposed = {n: t.mT.contiguous().mT for n, t in files["b.pt"].items() if t.ndim > 1}
    torch.save(files["b.pt"] | transposed, source / "b.pt")
    np.savez_compressed(source / "c.npz", **{n: t.numpy() for n, t in files["c.npz"].items()})
    made, refused = {}, 0
    for number in range(40):
        tensors, steps, name = {}, [], f"d{number}.safetensors"
        try:
            for _ in range(rng.randint(1, 7)):
                steps.append(random_step(rng, tensors, files))
                tensors = take(steps[-1], tensors, files)
        except Mistake:
            assert f"step {len(steps)}: " in refusal(weightfsctl, derive(source / name, *steps))
            refused += 1
            continue
        path = derive(source / name, *steps)
        if tensors:
            assert_same(load(path), tensors)
        made[name] = tensors
        if tensors and len(files) < 6:
            files[name] = tensors
    assert refused > 2 and len(made) > 10
    mounted = mount(source)
    for name, tensors in made.items():
        path = mounted / "aligned" / name
        assert_same(load_file(path), tensors)
        assert_reads_anywhere(path, path.read_bytes(), reads=10)


def hard_values(dtype):
    """Every value of 8 or 16 bits, or else every tie between those, with its neighbours."""
    if dtype.itemsize < 4:
        bits = torch.arange(1 << 16, dtype=torch.int32)
        return bits.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)
    grids = [hard_values(other).double() for other in (torch.float16, torch.bfloat16)]
    exact = torch.cat([*grids, *((g[1:] + g[:-1]) / 2 for g in grids)]).to(dtype)
    noise = torch.randint(256, (1 << 20,), generator=torch.manual_seed(0), dtype=torch.uint8)
    near = [exact.nextafter(torch.tensor(end, dtype=dtype)) for end in (-np.inf, np.inf)]
    return torch.cat([exact, *near, noise.view(dtype)])


@pytest.mark.parametrize("to", FLOATS)
def test_casts_round_as_torch_does(source, mount, to):
    tensors = {name: hard_values(dtype) for name, dtype in FLOATS.items()}
    derived(source, tensors, {"cast": "*", "to": to})
    found = load_file(mount(source) / "aligned/out.safetensors")
    for name, tensor in tensors.items():
        expected = tensor.to(FLOATS[to])
        # The bits of torch's own NaN depend on the processor, and on its place in the tensor.
        nans = expected.double().isnan()
        assert torch.equal(found[name].double().isnan(), nans), name
        bits = [t.view(torch.uint8).reshape(len(t), -1)[~nans] for t in (found[name], expected)]
        assert torch.equal(*bits), name


def test_a_derivation_is_in_every_view_and_is_its_directory_s_model(source, mount):
    tensors = sample()
    (source / "base").mkdir()
    save_file(tensors, source / "base/model.safetensors")
    steps = {"add": "../base"}, {"cast": "a.*", "to": "float16"}, {"rename": "?.*", "to": "x.*"}
    derive(source / "edit/model.safetensors", *steps)
    expected = {
        re.sub("^[ab][.]", "x.", n): t.half() if n[:2] == "a." else t for n, t in tensors.items()
    }
    mounted = mount(source)
    name = "edit/model.safetensors"
    assert mounted.meta(name)["format"] == "derived"
    assert os.listdir(mounted / "aligned/edit") == ["model.safetensors"]
    assert (mounted / f"tensors/{name}/x.f32").read_bytes() == raw(expected["x.f32"])
    assert load_npy(mounted, name, "x.bf16").tobytes() == raw(expected["x.bf16"])
    assert_same(load_file(mounted / "aligned" / name), expected)
    for path in source / "edit", source / name, mounted / "tensors" / name:
        assert_same(load(path), expected)


def test_names_may_be_swapped_and_stars_escaped(source):
    one, two = torch.ones(1), torch.zeros(1)
    steps = {"rename": "a*", "to": "aa*"}, {"rename": r"b\*", "to": r"\*[c]?"}
    path = derived(source, {"a": one, "aa": two, "b*": one + 1, "bb": one + 2}, *steps)
    assert_same(load(path), {"aa": one, "aaa": two, "*[c]?": one + 1, "bb": one + 2})


def test_metadata_of_safetensors_is_text(source, mount):
    save_file({"w": torch.ones(1)}, source / "a.safetensors", {"kept": "é\n", "gone": "", "k": "1"})
    edits = {"gone": None, "k": "two\x7f😀", "n": 3, "absent": None}
    derive(source / "b.safetensors", {"add": "a.safetensors"}, {"metadata": edits})
    mounted = mount(source)
    found = safetensors.safe_open(mounted / "aligned/b.safetensors", "pt").metadata()
    assert found == {"kept": "é\n", "k": "two\x7f😀", "n": "3"}
    assert "step 2: there is no metadata key absent" in mounted.meta("b.safetensors")["warnings"][0]


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"Drop": "a"}, 'the key "Drop" is unknown'),
        ({"drop": "a", "to": "b"}, 'the key "to" is unknown beside "drop"'),
        ({"drop": "a", "cast": "b"}, "is unknown beside"),
        ({"drop": ["a"]}, '"drop" takes a string'),
        ("drop", "a step is an object"),
        ({"rename": "a"}, '"to" is missing'),
        ({"drop": "A"}, "the pattern A matches no tensor"),
        ({"add": "base", "match": "z*"}, "matches no tensor"),
        ({"dequantize": "z", "to": "F16"}, "matches no tensor"),
        ({"rename": "?", "to": "same"}, "two tensors would be called same"),
        ({"rename": "a", "to": "b"}, "two tensors would be called b"),
        ({"rename": "a", "to": "*"}, "more stars"),
        ({"rename": "a", "to": "__metadata__"}, "__metadata__"),
        ({"cast": "a", "to": "I8"}, "must be one of"),
        ({"cast": "c", "to": "F32"}, "tensor c is C64, which cannot be cast"),
        ({"drop": "*a" * 17}, "limit of 1024 bytes and 16 stars"),
        ({"metadata": "x"}, "takes an object"),
        ({"add": "missing.gguf"}, "missing.gguf: No such file"),
        ({"add": "base\\model.safetensors"}, "separated by /"),
        ({"add": ""}, "the path is empty"),
        ({"add": "out.safetensors"}, "a cycle"),
        ({"add": "out.safetensors.derive.json"}, "a cycle"),
    ],
)
def test_a_mistake_is_told_with_its_step(source, weightfsctl, step, cause):
    tensors = {"a": torch.ones(2), "b": torch.ones(2), "c": torch.ones(2, dtype=torch.complex64)}
    message = refusal(weightfsctl, derived(source, tensors, step, {"metadata": {}}))
    assert "step 2: " in message and cause in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 2, "later": 1}', "its version is 2"),
        ('{"steps": [{"add": "base"}]}', 'it should be {"version": 1'),
        ('{"version": 1, "steps": []}', "at least one step"),
        ('{"version": 1, "Steps": []}', 'the key "Steps" is unknown'),
        ('{"version": 1, "steps": [{"add": "a", "add": "b"}]}', "duplicate"),
        ('{"version": 1, "steps": [{"add": "base"},\n]}', "line 2"),
        ("", 'this edit is empty; it should hold steps, as in {"version": 1, "steps": [{"add"'),
        ("\ufeff \r\n", "this edit is empty"),
        (json.dumps({"version": 1, "steps": [ADD] * 4097}), "the limit of 4096"),
        (json.dumps({"version": 1, "steps": [ADD] * 2049}), "the limit of 2048"),
    ],
    ids=lambda text: text[:24],
)
def test_a_file_that_is_no_derivation_is_refused(source, weightfsctl, text, cause):
    path = derived(source, {"a": torch.ones(1)})
    path.write_text(text)
    message = refusal(weightfsctl, path)
    assert cause in message and "download" not in message


def test_a_byte_order_mark_line_ends_and_capitals_change_nothing(source):
    path = derived(source, {"a": torch.ones(1)}, {"cast": "a", "to": "bf16"})
    text = json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n")
    path.unlink()
    (source / "M.SAFETENSORS.Derive.JSON").write_text(text, encoding="utf-8-sig")
    assert_same(load(source / "M.SAFETENSORS"), {"a": torch.ones(1).bfloat16()})


def test_depth_and_chains_have_limits(source, weightfsctl):
    casts = [{"cast": "a", "to": to} for to in ("F16", "BF16") * 9]
    assert "limit of 16" in refusal(weightfsctl, derived(source, {"a": torch.ones(1)}, *casts))
    paths = [derive(source / f"d{i}", {"add": f"d{i - 1}" if i else "base"}) for i in range(9)]
    assert_same(load(paths[7]), {"a": torch.ones(1)})
    assert "limit of 8" in refusal(weightfsctl, paths[8])
    derive(source / "d0", {"add": "d2"})
    assert "a cycle" in refusal(weightfsctl, paths[1])


def bytes_read(build, path):
    """What `ls` reads of all files. A shell's count takes in that of a child that has ended."""
    script = '"$0" ls "$1" >/dev/null && grep rchar /proc/$$/io; :'
    command = ["sh", "-c", script, build / "src/ctl/weightfsctl", path]
    return int(subprocess.check_output(command).split()[1])


def test_a_checkpoint_is_read_once_however_often_it_is_added(build, source):
    if not os.path.exists("/proc/self/io"):
        pytest.skip("the kernel does not count the bytes that a process reads")
    tensors = {f"{i:0200}": stwriter.tensor() for i in range(2000)}
    stwriter.write_shards(source / "base", [tensors])
    spellings = ["base", "./base/", "base/model.safetensors", "base/../base"]
    for i in range(20):
        derive(source / f"inner{i}", {"add": spellings[i % 4], "match": f"*{i:04}"})
    steps = [{"add": spellings[i % 4], "match": f"*{i:04}"} for i in range(20, 100)]
    many = derive(source / "many", *steps, *({"add": f"inner{i}"} for i in range(20)))
    assert {n: raw(t) for n, t in load(many).items()} == {
        name: tensors[name].data for name in list(tensors)[:100]
    }
    assert bytes_read(build, many) < 4 * bytes_read(build, derive(source / "once", ADD))


def test_work_has_limits_that_ordinary_names_do_not_reach(source, weightfsctl):
    stwriter.write(source / "long.safetensors", {"a" * 1000 + "b" + "a" * 60000: stwriter.tensor()})
    steps = [{"cast": f"*{'a' * 1000}b*", "to": "F16"}] * 4000
    path = derive(source / "slow", {"add": "long.safetensors"}, *steps)
    assert "reads more bytes than the limit of 300000000" in refusal(weightfsctl, path)

    names = [f"model.layers.{i // 500}.mlp.experts.{i % 500}.up_proj.weight" for i in range(25000)]
    stwriter.write(source / "base/model.safetensors", dict.fromkeys(names, stwriter.tensor()))
    steps = [{"drop": f"*.experts.{i}.*"} for i in range(20)]
    listed = weightfsctl("ls", "--json", derive(source / "pruned", ADD, *steps)).stdout
    assert len(json.loads(listed)["tensors"]) == 24000
    path = derive(source / "endless", ADD, *[{"cast": "*", "to": "F16"}] * 4000)
    assert "step 1: the steps times the tensors are over" in refusal(weightfsctl, path)


def test_a_change_to_any_file_makes_a_new_version(source, mount):
    def one(value):
        return {"w": torch.tensor([value])}

    fp8 = {"w": torch.ones(1).to(torch.float8_e4m3fn), "w_scale": torch.tensor(2.0)}
    derived(source, fp8, {"dequantize": "*", "to": "F32"}, config={})
    derive(source / "top/m.safetensors", {"add": "../out.safetensors"})
    mounted = mount(source, "refresh=0.01")
    versions = [None]

    def becomes(value):
        eventually(lambda: mounted.meta("top/m.safetensors")["version"] not in versions)
        versions.append(mounted.meta("top/m.safetensors")["version"])
        assert_same(load_file(mounted / "aligned/top/m.safetensors"), one(value))

    becomes(2.0)
    (source / "new").write_text("{}")
    (source / "new").rename(source / "base/config.json")
    becomes(2.0)
    save_file(one(3.0), source / "new")
    (source / "new").rename(source / "base/model.safetensors")
    becomes(3.0)
    save_file(one(4.0), source / "other.safetensors")
    derive(source / "new", {"add": "other.safetensors"}).rename(
        source / "out.safetensors.derive.json"
    )
    becomes(4.0)
    (source / "other.safetensors").rename(source / "away")
    eventually(lambda: "No such file" in (mounted.meta("top/m.safetensors")["error"] or ""))
    (source / "away").rename(source / "other.safetensors")
    eventually(lambda: mounted.meta("top/m.safetensors")["error"] is None)


def test_a_mount_s_derivation_leaves_source_only_by_its_links(source, mount, tmp_path):
    tensors = {"w": stwriter.tensor()}
    for path in "outside/m", "outside/inner/m", "source/in/m":
        stwriter.write(tmp_path / f"{path}.safetensors", tensors)
    (source / "link").symlink_to(tmp_path / "outside/inner")
    (source / "file.safetensors").symlink_to(tmp_path / "outside/m.safetensors")
    allowed = ["link", "link/m.safetensors", "file.safetensors", str(source / "in"), "in/../in"]
    outside = ["../outside", "../nothing", str(tmp_path / "outside/m.safetensors"), "link/.."]
    outside += ["link/../m.safetensors", "link/../nothing/m.safetensors", "/"]
    for i, path in enumerate(allowed + outside):
        derive(source / f"d{i}", {"add": path})
    derive(source / "nested", {"add": f"d{len(allowed)}"})
    mounted = mount(source)
    for i in range(len(allowed)):
        assert (mounted / f"tensors/d{i}/w").read_bytes() == tensors["w"].data
    for i, path in enumerate(outside, len(allowed)):
        cause = "No such file" if "../nothing/" in path else "outside the mount's SOURCE"
        assert cause in mounted.meta(f"d{i}")["error"], path
    assert "outside the mount's SOURCE" in mounted.meta("nested")["error"]
    assert raw(load(source / f"d{len(allowed)}")["w"]) == tensors["w"].data


def test_add_takes_a_cached_hub_id_unless_a_file_has_the_name(source, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    cache_model(tmp_path / "hub", "org/m", {"model.safetensors": "one", "vae/v.safetensors": "two"})
    cache_model(tmp_path / "hub", "bare", {"model.safetensors": "two"})
    (tmp_path / "org/m").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    for name, expected in ("org/m", "one"), ("org/m/vae", "two"), ("bare", "two"):
        assert list(load(derive(source / "e", {"add": name}))) == [expected]
    for name, cause in ("org/x", "nor is it a model in the Hub's"), ("org/m/x", "x: No such file"):
        with pytest.raises(OSError, match=cause):
            load(derive(source / "e", {"add": name}))
    stwriter.write(source / "local.safetensors", {"local": stwriter.tensor()})
    derive(source / "org/m", {"add": "../local.safetensors"})
    assert list(load(derive(source / "e", {"add": "org/m"}))) == ["local"]


def test_a_mount_follows_a_hub_id_and_shows_others_only_a_cache_in_source(source, tmp_path, mount):
    outside, inside = ({"HF_HUB_CACHE": str(top / "hub")} for top in (tmp_path, source))
    snapshot = cache_model(tmp_path / "hub", "org/m", {"model.safetensors": "one"})
    stwriter.write(tmp_path / "secret.safetensors", {"w": stwriter.tensor()})
    derive(snapshot / "sub/out", {"add": str(tmp_path / "secret.safetensors")})
    stwriter.write(source / "sound.safetensors", {"w": stwriter.tensor()})
    paths = {"e": "org/m", "up": "org/m/../../../../secret.safetensors", "down": "org/m/sub/out"}
    for name, path in (paths | {"absent": "org/x"}).items():
        derive(source / name, {"add": path})
    mounted = mount(source, "refresh=0.01", env=outside)
    assert os.listdir(mounted / "tensors/e") == ["one"]
    assert "outside the mount's SOURCE" in mounted.meta("up")["error"]
    assert "outside the mount's SOURCE" in mounted.meta("down")["error"]
    cache_model(tmp_path / "hub", "org/m", {"model.safetensors": "two"}, revision="later")
    eventually(lambda: os.listdir(mounted / "tensors/e") == ["two"])
    if os.geteuid():
        pytest.skip("the rest needs allow_other, which only root is sure to have")
    shared = mount(source, "allow_other", env=outside)
    for name in "e", "absent":
        assert "nor is it a model in a Hub cache inside SOURCE" in shared.meta(name)["error"]
    cache_model(source / "hub", "org/m", {"model.safetensors": "one"})
    assert os.listdir(mount(source, "allow_other", env=inside) / "tensors/e") == ["one"]


def test_a_derivation_in_a_directory_takes_that_directory_s_shards(source):
    tensors = [{"a": stwriter.tensor(seed=1)}, {"b": stwriter.tensor(seed=2)}]
    stwriter.write_shards(source / "m", tensors)
    shutil.copytree(source / "m", source / "n")
    for name in "model.safetensors", "model.safetensors.index.json", "../n/", "../n":
        path = derive(source / "m/less.safetensors", {"add": name}, {"drop": "a"})
        assert {n: raw(t) for n, t in load(path).items()} == {"b": tensors[1]["b"].data}


@pytest.mark.parametrize("sharded", [False, True])
def test_a_derivation_takes_no_name_from_another_checkpoint(source, weightfsctl, sharded):
    tensors = {"a": stwriter.tensor(), "b": stwriter.tensor()}
    if sharded:
        stwriter.write_shards(source, [tensors])
    else:
        stwriter.write(source / "model.safetensors", tensors)
    path = derive(source / "model.safetensors", {"add": "model.safetensors"}, {"drop": "a"})
    assert list(load(source)) == list(load(source / "model.safetensors")) == ["a", "b"]
    assert list(load(path)) == ["b"]
    assert "the name model.safetensors is taken" in weightfsctl("check", source).stdout
