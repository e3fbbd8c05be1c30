"""PyTorch's distributed checkpoints, against torch.distributed.checkpoint."""

import json
import os
import random
import shutil
import types

import pytest

torch = pytest.importorskip("torch")
import safetensors.torch  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from oracles import assert_reads_anywhere, assert_same_floats, load_npy, tensor_files  # noqa: E402
from test_pytorch import described  # noqa: E402
from torch.distributed.checkpoint import planner  # noqa: E402
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties  # noqa: E402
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
        assert "other" in weightfsctl("ls", top / "step/common.pt").stdout
        assert "[4,6]" in weightfsctl("ls", top / "step/step").stdout
        assert "[4,6]" in weightfsctl("ls", top / "step").stdout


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


def names(weightfsctl, path):
    return [t["name"] for t in json.loads(weightfsctl("ls", path, "--json").stdout)["tensors"]]


@pytest.mark.parametrize("side", ["common.pt", "meta.pt", "rng_state_0.pth"])
def test_a_trainers_side_file_never_stands_for_the_directory(source, mount, weightfsctl, side):
    step = small(source / "iter_0000100")
    torch.save({"iteration": 100, "rng": torch.ones(1)}, step / side)
    torch.save({"step": torch.ones(1)}, source / "latest_train_state.pt")
    mounted = mount(source, "refresh=0")
    paths = (step, source, mounted, mounted / "aligned/iter_0000100")
    for path in paths:
        assert names(weightfsctl, path) == ["w"]
    assert names(weightfsctl, step / side) == ["rng"]
    torch.save({"x": torch.ones(1)}, step / "unknown.pt")
    for path in paths:
        assert "several checkpoints" in weightfsctl("stats", path, status=1).stderr
    (step / "unknown.pt").unlink()
    (step / ".metadata").write_bytes(b"")
    for path in paths:
        assert ".metadata: an empty file" in weightfsctl("ls", path, status=1).stderr
    (step / ".metadata").unlink()
    for path in paths:
        assert "without its .metadata" in weightfsctl("ls", path, status=1).stderr


def test_training_state_gives_way_to_a_model_below_it(source, mount, weightfsctl):
    torch.save({"state": torch.ones(1)}, source / "scheduler.pt")
    assert names(weightfsctl, source) == names(weightfsctl, mount(source)) == ["state"]
    small(source / "fsdp/model_0")
    assert names(weightfsctl, source) == names(weightfsctl, mount(source)) == ["w"]


def test_megatrons_zarr_is_named(source, weightfsctl):
    torch.save({"iteration": 100}, source / "common.pt")
    (source / "metadata.json").write_text('{"sharded_backend": "zarr"}')
    assert "--ckpt-format torch_dist" in weightfsctl("ls", source, status=1).stderr


def write_ranks(directory, tensors, files=1):
    """Has torch's writer save TENSORS, as write_distributed takes them: box N is rank N's."""
    plans = [[] for _ in range(max(len(boxes) for _, boxes in tensors.values()))]
    data = {}
    for name, (tensor, boxes) in tensors.items():
        for plan, box in zip(plans, boxes, strict=False):
            chunk = dcp.ChunkStorageMetadata(*map(torch.Size, box))
            about = planner.TensorWriteData(chunk, TensorProperties(tensor.dtype), tensor.shape)
            index = MetadataIndex(name, chunk.offsets)
            plan.append(planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=about))
            data[index] = tensor[tuple(slice(a, a + n) for a, n in zip(*box, strict=True))]
    mapping = {name: i % files + 1 for i, name in enumerate(tensors)}
    writer = dcp.HuggingFaceStorageWriter(str(directory), mapping, save_distributed=True)
    resolver = types.SimpleNamespace(
        resolve_data=lambda item: data[item.index].contiguous().clone()
    )
    for plan in writer.prepare_global_plan([dcp.SavePlan(items) for items in plans]):
        writer.write_data(plan, resolver).wait()


def test_the_ranks_safetensors_are_joined_as_torch_joins_them(source, mount):
    tensors = randomly_cut(3)
    write_ranks(source, tensors, files=2)
    loaded = {name: torch.empty(t.shape, dtype=t.dtype) for name, (t, _) in tensors.items()}
    dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(str(source)))
    mounted = mount(source)
    assert os.listdir(mounted / "tensors") == ["model.safetensors"]
    assert tensor_files(mounted, "model.safetensors") == described(loaded)
    meta = mounted.meta("model.safetensors")
    assert meta["warnings"] == []
    assert "DCP_SHARDING_INFO" not in meta["metadata"]


def rank_file(directory, rank, number=1, total=1):
    return directory / f"shard-{rank:05}-model-{number:05}-of-{total:05}.safetensors"


def test_one_ranks_file_says_that_it_has_pieces(source, mount, weightfsctl, tmp_path):
    w = torch.arange(24.0).reshape(4, 6)
    write_ranks(source, {"w": (w, cut(w.shape, [[2], []]))})
    renamed = shutil.copy(rank_file(source, 2), tmp_path / "renamed.safetensors")
    for path in (rank_file(source, 1), rank_file(mount(source) / "aligned", 1), renamed):
        found = json.loads(weightfsctl("ls", path, "--json").stdout)
        assert [(t["shape"], t["part_of"]) for t in found["tensors"]] == [([2, 6], "sharded")]
        assert "one rank's pieces" in found["warnings"][0]
    rank_file(source, 2).unlink()
    assert "only the first rank's files" in weightfsctl("ls", source).stderr
    dcp.save({"w": w}, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "whole")))
    assert "warning" not in weightfsctl("check", tmp_path / "whole").stdout


def test_a_missing_rank_or_file_is_told(source, weightfsctl):
    w = torch.arange(6.0)
    write_ranks(source, {name: (w, cut([6], [[2, 4]])) for name in "ab"}, files=2)
    for rank in (1, 2, 3):
        rank_file(source, rank, 2, 2).unlink()
    assert "no rank has a file model-00002-of-00002" in weightfsctl("ls", source).stderr
    rank_file(source, 2, 1, 2).unlink()
    assert "do not fill it" in weightfsctl("ls", source, status=1).stderr


def test_replicas_have_to_agree_and_empty_pieces_add_nothing(source, mount, weightfsctl):
    w = torch.arange(6.0)
    halves = torch.arange(12, dtype=torch.uint8).reshape(2, 6).view(torch.float4_e2m1fn_x2)
    tensors = {
        "twice": (w, [([0], [6])] * 2),
        "uneven": (w, [([0], [6]), ([6], [0])]),
        "f4": (halves, cut([2, 6], [[], [2]])),
    }
    write_ranks(source, tensors)
    expected = described({"twice": w, "uneven": w}) | {"f4": ("F4", [2, 12], bytes(range(12)))}
    assert tensor_files(mount(source), "model.safetensors") == expected
    second = rank_file(source, 2)
    second.write_bytes(second.read_bytes().replace(w.numpy().tobytes(), bytes(24)))
    assert "other values for the same piece" in weightfsctl("ls", source, status=1).stderr
