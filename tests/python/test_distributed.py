"""PyTorch's distributed checkpoints, against torch.distributed.checkpoint."""

import json
import os
import random

import pytest

torch = pytest.importorskip("torch")
import safetensors.torch  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from oracles import assert_reads_anywhere, assert_same_floats, load_npy, tensor_files  # noqa: E402
from test_pytorch import described  # noqa: E402
from writers import cut, write_distributed  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


def randomly_cut(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    tensors = {}
    for i in range(25):
        shape = [rng.randint(1, 9) for _ in range(rng.randint(0, 4))]
        dtype = rng.choice([torch.bfloat16, torch.float32, torch.uint8, torch.int64])
        tensor = (torch.rand(shape[::-1]) * 200).to(dtype).permute(tuple(range(len(shape)))[::-1])
        boxes = cut(shape, [sorted(rng.sample(range(n + 1), rng.randint(0, 2))) for n in shape])
        boxes = [box for box in boxes if all(box[1])]
        rng.shuffle(boxes)
        tensors[f"t{i}"] = tensor if i % 2 else tensor.contiguous(), boxes
    large = torch.randn(900, 700).bfloat16()
    tensors["columns"] = large, cut(large.shape, [[], [1, 300]])
    tensors["rows"] = large, cut(large.shape, [[1, 500], []])
    return tensors


def small(directory, **options):
    w = torch.arange(24.0).reshape(4, 6)
    return write_distributed(directory, {"w": (w, cut(w.shape, [[2], [3]]))}, ranks=4, **options)


@pytest.mark.parametrize("seed", range(2))
def test_each_tensor_is_whole_however_it_was_cut(source, mount, seed):
    tensors = randomly_cut(seed)
    write_distributed(source / "step-1", tensors)
    loaded = {name: torch.empty(t.shape, dtype=t.dtype) for name, (t, _) in tensors.items()}
    dcp.load(loaded, checkpoint_id=source / "step-1")
    mounted = mount(source)
    for name in ("columns", "rows"):
        assert_reads_anywhere(mounted / "tensors/step-1" / name, described(loaded)[name][2])
        assert_same_floats(load_npy(mounted, "step-1", name), loaded[name].float().numpy())
    assert tensor_files(mounted, "step-1") == described(loaded)
    converted = safetensors.torch.load_file(mounted / "aligned/step-1/step-1.safetensors")
    assert described(converted) == described(loaded)


def test_what_torch_saves_is_served_with_its_other_values(source, mount):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    extra = torch.rand(2)
    dcp.save(
        {"model": model.state_dict(), "step": 7, "extra": (extra,), "none": torch.ones(0, 2)},
        checkpoint_id=source / "run",
    )
    mounted = mount(source)
    expected = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    assert tensor_files(mounted, "run") == described(
        expected | {"extra.0": extra, "none": torch.ones(0, 2)}
    )
    meta = mounted.meta("run")
    assert (meta["format"], meta["metadata"], meta["warnings"]) == (
        "pytorch-distributed",
        {"step": 7},
        [],
    )


def test_every_path_to_it_names_one_version_of_it(source, mount, weightfsctl):
    step = small(source / "run/step")
    (step / "metadata.json").write_text("{}")
    above, at = mount(source), mount(step)
    paths = [
        source,
        step,
        step / ".metadata",
        step / "__1_0.distcp",
        above,
        above / "tensors/run/step",
        above / "aligned/run/step",
        at,
        at / "tensors/step",
    ]
    versions = {json.loads(weightfsctl("ls", path, "--json").stdout)["version"] for path in paths}
    assert versions == {above.meta("run/step")["version"]}
    for path in (source, step, above, at):
        assert len(json.loads(weightfsctl("check", path, "--json").stdout)["checkpoints"]) == 1

    def read_bytes():
        return json.loads(weightfsctl("status", above, "--json").stdout)["counters"]["read_bytes"]

    before = read_bytes()
    weightfsctl("diff", above, source)
    assert read_bytes() == before


def test_a_directory_with_other_checkpoints_stays_a_directory(source, mount, weightfsctl):
    step = small(source / "step")
    mounted = mount(source, "refresh=0")
    assert os.listdir(mounted / "tensors/step") == ["w"]
    torch.save({"other": torch.ones(1)}, step / "common.pt")
    assert sorted(os.listdir(mounted / "tensors/step")) == ["common.pt", "step"]
    assert list(tensor_files(mounted, "step/step")) == ["w"]
    for top in (source, mounted / "tensors"):
        assert "other" in weightfsctl("ls", top / "step").stdout
        assert "[4,6]" in weightfsctl("ls", top / "step/step").stdout


def test_a_tensor_has_only_the_rights_that_all_of_its_files_give(source, mount):
    (small(source / "step") / "__3_0.distcp").chmod(0o600)
    assert (mount(source) / "tensors/step/w").stat().st_mode & 0o777 == 0o600


def chunks(whole):
    return whole.state_dict_metadata["w"].chunks


def place(whole):
    return next(iter(whole.storage_data.values()))


REFUSED = {
    "do not fill it": lambda whole: chunks(whole).pop(),
    "is listed twice": lambda whole: chunks(whole).append(chunks(whole)[0]),
    "lies outside it": lambda whole: setattr(chunks(whole)[0], "offsets", torch.Size([3, 0])),
    "another dtype or shape": lambda whole: setattr(
        whole.state_dict_metadata["w"].properties, "dtype", torch.int32
    ),
    "has no place": lambda whole: whole.storage_data.popitem(),
    "__0_0.distcp: truncated": lambda whole: setattr(place(whole), "length", 10**6),
    '"../__0_0.distcp" is refused': lambda whole: setattr(
        place(whole), "relative_path", "../__0_0.distcp"
    ),
    "compressed by an extension": lambda whole: setattr(
        place(whole), "transform_descriptors", ["stream.zstd/1"]
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_damage_refuses_the_whole_checkpoint(source, mount, cause):
    small(source / "step", change=REFUSED[cause])
    assert cause in mount(source).meta("step")["error"]


def test_every_missing_file_is_named_until_it_arrives(source, mount):
    step = small(source / "step")
    mounted = mount(source, "refresh=0")
    for rank in (1, 3):
        (step / f"__{rank}_0.distcp").rename(source / str(rank))
    assert mounted.meta("step")["error"].endswith("__1_0.distcp, __3_0.distcp")
    for rank in (1, 3):
        (source / str(rank)).rename(step / f"__{rank}_0.distcp")
    assert list(tensor_files(mounted, "step")) == ["w"]
