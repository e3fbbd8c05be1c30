"""Nothing is left out silently, and one path has one answer."""

import json
import shutil
import warnings

import pytest
from package import assert_same, built, need

weightfs = built()
torch = need("torch")
np = need("numpy")
reference = need("safetensors.torch")


def meta(path, value, **options):
    torch.save({"w": torch.ones(2), "x": torch.empty(int(value), device="meta")}, path, **options)


def records(path, value):
    torch.save({"w": torch.ones(2), "stats": [np.full(3, value, "f4,f4")]}, path)


def two_arrays(path, value):
    with open(path, "wb") as file:
        np.save(file, np.ones(2))
        np.save(file, np.full(3, value))


def two_saves(path, value):
    with open(path, "wb") as file:
        for content in (1.0, value):
            torch.save({"w": torch.full((2,), content)}, file, _use_new_zipfile_serialization=False)


KINDS = {
    "meta": (meta, "no data: x"),
    "legacy": (lambda p, v: meta(p, v, _use_new_zipfile_serialization=False), "no data: x"),
    "key": (lambda p, v: torch.save({torch.tensor([v]): torch.ones(2)}, p), "keys"),
    "records": (records, "stats.0"),
    "two arrays": (two_arrays, "further arrays"),
    "two saves": (two_saves, "second checkpoint"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_not_served_is_named_everywhere(source, mount, weightfsctl, kind):
    write, words = KINDS[kind]
    write(source / "a.pt", 2.0)
    write(source / "b.pt", 3.0)
    shutil.copy(source / "a.pt", source / "same.pt")
    mounted = mount(source)
    assert words in "".join(mounted.meta("a.pt")["warnings"])
    for top in (source, mounted / "tensors"):
        assert words in weightfsctl("check", top / "a.pt").stdout
        assert words in weightfsctl("diff", top / "a.pt", top / "b.pt", status=1).stderr
        assert words in weightfsctl("diff", top / "a.pt", top / "same.pt", status=0).stderr
        result = weightfsctl("diff", "--json", top / "a.pt", top / "b.pt", status=1)
        found = json.loads(result.stdout)
        assert (found["complete"], found["differences"], len(found["warnings"])) == (False, [], 2)
        for function in (weightfs.load, weightfs.iterate):
            with pytest.warns(UserWarning, match=words) as caught:
                function(top / "a.pt")
            assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match=words):
        weightfs.attach(mounted / "tensors/a.pt")
    assert words in weightfsctl("load", mounted / "tensors/a.pt", "--device", "cpu").stderr


def test_a_whole_checkpoint_gives_no_warning(source, weightfsctl):
    tied = torch.nn.Parameter(torch.ones(4))
    state = {"a": tied, "b": tied, "view": tied.data[1:], "best": np.float64(0.5)}
    torch.save({"state_dict": state, "storage": torch.ones(2).untyped_storage()}, source / "m.pt")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(weightfs.load(source / "m.pt")) == 4
    assert json.loads(weightfsctl("diff", "--json", source, source).stdout)["complete"]


@pytest.mark.parametrize(
    "content",
    [
        {"w": torch.arange(3.0)},
        {"state_dict": {"w": torch.arange(3.0)}, "ema": {"w": torch.zeros(3)}},
    ],
)
def test_a_conversion_loads_as_safetensors_loads_it(source, mount, content):
    torch.save(content, source / "last.ckpt")
    mounted = mount(source)
    converted = mounted / "aligned/last.safetensors"
    assert_same(weightfs.load(converted), reference.load_file(converted))
    assert_same(weightfs.load(mounted / "aligned/last.ckpt"), weightfs.load(source / "last.ckpt"))
    assert weightfs.status(mounted)["counters"]["errors"] == 0


def test_describe_gives_what_meta_holds_for_a_damaged_checkpoint_too(source, mount):
    meta(source / "a.pt", 2.0)
    (source / "cut.pt").write_bytes((source / "a.pt").read_bytes()[:300])
    mounted = mount(source)
    assert "truncated" in mounted.meta("cut.pt")["error"]
    for name in ("a.pt", "cut.pt"):
        for top in (source, mounted / "tensors", mounted / "npy", mounted / "aligned"):
            assert weightfs.describe(top / name) == mounted.meta(name)
    with pytest.raises(FileNotFoundError):
        weightfs.describe(source / "none.pt")


def test_every_prefix_is_stripped(source, weightfsctl):
    one, two = torch.ones(1), torch.zeros(1)
    reference.save_file({"module._orig_mod.w": one, "_orig_mod.module.b": two}, source / "a.sft")
    reference.save_file({"model.w": one, "b": two}, source / "b.sft")
    prefixes = [f"--strip-prefix={prefix}." for prefix in ("_orig_mod", "module", "model")]
    result = weightfsctl("diff", "--json", source / "a.sft", source / "b.sft", *prefixes)
    assert json.loads(result.stdout)["equal"] == 2
    reference.save_file({"model.w": one, "module.w": two}, source / "c.sft")
    result = weightfsctl("diff", "--json", source / "c.sft", source / "c.sft", *prefixes)
    assert json.loads(result.stdout)["equal"] == 2


def test_a_hub_cache_shows_no_blobs_and_finding_its_model_is_no_error(source, mount, weightfsctl):
    blob = source / "blobs/ab/abcd"
    snapshot = source / "models--org--name/snapshots/1"
    for directory in (blob.parent, snapshot, source / "models--org--name/blobs"):
        directory.mkdir(parents=True)
    reference.save_file({"w": torch.ones(1)}, blob)
    (snapshot / "model.safetensors").symlink_to(blob)
    mounted = mount(source)
    for view in ("tensors", "npy", "aligned", "meta"):
        assert not list((mounted / view).rglob("blobs"))
    assert list(weightfs.load(mounted)) == ["w"]
    weightfsctl("check", mounted)
    assert weightfs.status(mounted)["counters"]["errors"] == 0
