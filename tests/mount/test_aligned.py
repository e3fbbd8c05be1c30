"""The aligned view, as the unmodified libraries that it is for see it."""

import json
import os
import random
import shutil
import subprocess

import pytest

torch = pytest.importorskip("torch")
import stwriter  # noqa: E402
from oracles import safetensors_header  # noqa: E402
from safetensors import SafetensorError, deserialize, safe_open  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


def as_reference_reads(path):
    return {
        name: stwriter.Tensor(t["dtype"], tuple(t["shape"]), bytes(t["data"]))
        for name, t in deserialize(path.read_bytes())
    }


def conversions(directory):
    return sorted(name for name in os.listdir(directory) if ".safetensors" in name)


def assert_same_tensors(actual, expected):
    torch.testing.assert_close(actual, dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(3))
def test_a_misaligned_file_is_rewritten_with_each_tensor_as_aligned_as_its_size(
    source, mount, seed
):
    rng = random.Random(seed)
    shapes = [(), (0,), (3,), (5, 8), (1024,), (7, 4096)]
    dtypes = [name for name, bits in stwriter.BITS.items() if bits >= 8]
    tensors = {
        f"t{i}\n": stwriter.tensor(rng.choice(dtypes), rng.choice(shapes), i) for i in range(60)
    }
    stwriter.write(source / "m.safetensors", tensors, {"format": "pt", "é": '"'})
    path = mount(source) / "aligned/m.safetensors"
    assert as_reference_reads(path) == tensors
    header, start = safetensors_header(path)
    assert header.pop("__metadata__") == {"format": "pt", "é": '"'}
    assert start % 4096 == 0
    for first, end in (entry["data_offsets"] for entry in header.values()):
        size = (end - first) | 4096
        assert first % (size & -size) == 0


def entry(first):
    return {"dtype": "U8", "shape": [4], "data_offsets": [first, first + 4]}


HARMLESS = {
    "trailing bytes": ({"w": entry(0)}, b"abcd----"),
    "a hole": ({"w": entry(4)}, b"----abcd"),
    "NUL padding": (json.dumps({"w": entry(0)}) + "\0\0", b"abcd"),
    "metadata that is not strings": ({"__metadata__": {"step": [1]}, "w": entry(0)}, b"abcd"),
}


@pytest.mark.parametrize("flaw", HARMLESS)
def test_a_file_that_the_reference_refuses_for_a_harmless_reason_is_mended(source, mount, flaw):
    with pytest.raises(SafetensorError):
        as_reference_reads(stwriter.write_raw(source / "m.safetensors", *HARMLESS[flaw]))
    path = mount(source) / "aligned/m.safetensors"
    assert as_reference_reads(path) == {"w": ("U8", (4,), b"abcd")}
    with safe_open(path, "pt") as file:
        assert file.metadata() == ({"step": "[1]"} if "metadata" in flaw else None)


def test_every_other_file_appears_unchanged(source, mount):
    save_file({"w": torch.ones(3)}, source / "good.safetensors")
    (source / "broken.safetensors").write_bytes((source / "good.safetensors").read_bytes()[:-1])
    torch.save({"w": torch.ones(3)}, source / "pytorch_model.bin")
    (source / "config.json").write_text("{}")
    subprocess.run(["diff", "-r", source, mount(source) / "aligned"], check=True)


def test_pytorch_model_bin_is_the_only_one_to_gain_a_conversion(source, mount):
    shared = torch.arange(6.0).reshape(2, 3)
    tensors = {"model.flag": torch.ones(3, dtype=torch.bool), "model.w": shared, "tied": shared.t()}
    torch.save(tensors, source / "pytorch_model.bin")
    torch.save(tensors, source / "other.pt")
    aligned = mount(source) / "aligned"
    assert conversions(aligned) == ["model.safetensors"]
    assert_same_tensors(load_file(aligned / "model.safetensors"), tensors)
    assert (aligned / "pytorch_model.bin").read_bytes() == (
        source / "pytorch_model.bin"
    ).read_bytes()


def test_training_state_and_unreadable_checkpoints_gain_no_conversion(source, mount):
    layer = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(layer.parameters())
    layer.weight.sum().backward()
    optimizer.step()
    torch.save(layer.state_dict(), source / "net.v1.pth")
    torch.save(optimizer.state_dict(), source / "adam.pt")
    for name in ["optimizer.pt", "scheduler.pt", "rng_state_0.pth"]:
        torch.save({"t": torch.ones(1)}, source / name)
    torch.save({"no": "tensors"}, source / "notes.pt")
    (source / "half.pt").write_bytes((source / "net.v1.pth").read_bytes()[:500])
    assert conversions(mount(source) / "aligned") == ["net.v1.safetensors"]


@pytest.mark.parametrize("key", ["state_dict", "model", "module"])
def test_a_conversion_holds_just_the_one_subtree_and_meta_says_so(source, mount, key):
    weights = {"a.w": torch.ones(2)}
    torch.save({key: weights, f"{key}.not": torch.zeros(1), "step": 1}, source / "one.ckpt")
    torch.save({"model": weights, "state_dict": weights}, source / "two.ckpt")
    mounted = mount(source)
    assert_same_tensors(load_file(mounted / "aligned/one.safetensors"), weights)
    assert f"under {key}, without that prefix" in mounted.meta("one.ckpt")["warnings"][0]
    assert sorted(load_file(mounted / "aligned/two.safetensors")) == ["model.a.w", "state_dict.a.w"]


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def model(transformers):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 99}
    config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def assert_loads_like(directory, original):
    loaded, report = type(original).from_pretrained(
        directory, use_safetensors=True, output_loading_info=True
    )
    assert not report["missing_keys"]
    tokens = torch.arange(12)[None]
    assert torch.equal(loaded(tokens).logits, original(tokens).logits)


@pytest.mark.parametrize("stored", ["pickle", "misaligned"])
def test_transformers_gives_a_real_models_logits_from_aligned(
    source, mount, hub_model, transformers, stored
):
    snapshot = hub_model("distilbert/distilgpt2")
    original = transformers.AutoModelForCausalLM.from_pretrained(snapshot)
    shutil.copy(snapshot / "config.json", source)
    if stored == "pickle":
        torch.save(original.state_dict(), source / "pytorch_model.bin")
    else:
        header, start = safetensors_header(snapshot / "model.safetensors")
        text = json.dumps(header)
        data = (snapshot / "model.safetensors").read_bytes()[start:]
        stwriter.write_raw(source / "model.safetensors", text + " " * (1 - len(text) % 2), data)
    aligned = mount(source) / "aligned"
    assert safetensors_header(aligned / "model.safetensors")[1] % 4096 == 0
    assert_loads_like(aligned, original)


def test_transformers_loads_the_conversions_of_shards(source, mount, model):
    model.config.save_pretrained(source)
    state = model.state_dict()
    files = {name: f"pytorch_model-0000{i % 3 + 1}-of-00003.bin" for i, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({n: t for n, t in state.items() if files[n] == file}, source / file)
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    aligned = mount(source) / "aligned"
    shards = [f"model-0000{i}-of-00003.safetensors" for i in (1, 2, 3)]
    assert conversions(aligned) == [*shards, "model.safetensors.index.json"]
    assert_loads_like(aligned, model)


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_a_trainer_checkpoint_directory_loads(source, mount, model, transformers, weights):
    arguments = transformers.TrainingArguments(
        source, max_steps=1, save_steps=1, report_to=[], use_cpu=True, disable_tqdm=True
    )
    data = [{"input_ids": list(range(8)), "labels": list(range(8))}] * 8
    transformers.Trainer(model, arguments, train_dataset=data).train()
    saved = source / "checkpoint-1"
    assert (saved / "optimizer.pt").exists()
    if weights == "pytorch_model.bin":  # as Trainer wrote them before version 5
        (saved / "model.safetensors").unlink()
        torch.save(model.state_dict(), saved / weights)
    mounted = mount(source)
    assert conversions(mounted / "aligned/checkpoint-1") == ["model.safetensors"]
    assert_loads_like(mounted / "aligned/checkpoint-1", model.eval())
    for name in os.listdir(mounted / "tensors/checkpoint-1"):
        assert mounted.meta(f"checkpoint-1/{name}")["error"] is None


def test_a_lightning_checkpoint_loads_into_its_model(source, mount):
    lightning = pytest.importorskip("lightning")

    class Net(lightning.LightningModule):
        def __init__(self, width=4):
            super().__init__()
            self.save_hyperparameters()
            self.model = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.BatchNorm1d(width))

        def training_step(self, batch):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trained, fresh = Net(), Net()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", **quiet)
    trainer.fit(trained, torch.utils.data.DataLoader(torch.randn(8, 3), batch_size=4))
    trainer.save_checkpoint(source / "last.ckpt")
    fresh.load_state_dict(load_file(mount(source) / "aligned/last.safetensors"))
    assert_same_tensors(dict(fresh.state_dict()), trained.state_dict())


def test_diff_r_across_formats_names_only_the_tensor_that_differs(source, mount, model):
    state = model.state_dict()
    save_file(state, source / "model.safetensors")
    state = {n: t.t().contiguous().t() for n, t in state.items()}
    state["model.norm.weight"] = state["model.norm.weight"] + 1
    torch.save(state, source / "pytorch_model.bin")
    command = ["diff", "-r", "model.safetensors", "pytorch_model.bin"]
    output = subprocess.run(command, cwd=mount(source) / "tensors", capture_output=True, text=True)
    [line] = output.stdout.splitlines()
    assert "model.norm.weight" in line


def test_no_conversion_lacks_a_tensor_of_the_model(source, mount):
    w, odd = torch.ones(2), torch.ones(2, dtype=torch.complex128)
    torch.save({"w": w, "odd": odd}, source / "inside.pt")
    torch.save({"model": {"w": w}, "odd": odd}, source / "outside.pt")
    mounted = mount(source)
    assert [name for name in os.listdir(mounted / "aligned") if ".pt" not in name] == [
        "outside.safetensors"
    ]
    assert "is not converted" in mounted.meta("inside.pt")["warnings"][0]
