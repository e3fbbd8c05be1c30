"""weightfs.from_pretrained against the library's own, on the CPU and on a GPU if there is one."""

import argparse
import gc
import json
import multiprocessing
import shutil
import threading
import warnings
import weakref

import pytest
from package import built, need, raw, save_model

weightfs = built()
torch = need("torch")
transformers = need("transformers")
reference = need("safetensors.torch")
Auto = transformers.AutoModelForCausalLM

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.unsanitized("they spend their time in transformers"),
]


@pytest.fixture(params=["cpu", "cuda:0"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture
def supplied(monkeypatch):
    """The names of the tensors that weightfs has made, so that no test passes without it."""
    names = set()

    def watch(method):
        make = getattr(weightfs._load.frameworks.Torch, method)

        def watched(self, entries, *rest):
            names.update(entry.name for entry in (entries if method == "tensors" else [entries]))
            return make(self, entries, *rest)

        monkeypatch.setattr(weightfs._load.frameworks.Torch, method, watched)

    for method in "tensor", "tensors", "empty":
        watch(method)
    return names


def contents(tensor):
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        names, _ = tensor.__tensor_flatten__()
        return [contents(getattr(tensor, name)) for name in names]
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device, raw(tensor.contiguous())


def facts(model):
    """All that tells one loaded model from another."""
    if hasattr(model, "components"):
        parts = model.components.items()
        return {n: facts(part) for n, part in parts if isinstance(part, torch.nn.Module)}
    state = model.state_dict(keep_vars=True) | dict(model.named_buffers())
    first = {}
    generation = getattr(model, "generation_config", None)
    return {
        "class": type(model),
        "tensors": {name: contents(tensor) for name, tensor in state.items()},
        "ties": {name: first.setdefault(id(tensor), name) for name, tensor in state.items()},
        "trained": {name for name, tensor in state.items() if tensor.requires_grad},
        "generation": generation and generation.to_dict(),
    }


def own(cls, path, device, **arguments):
    torch.manual_seed(3)
    if device != "cpu":
        arguments["device_map"] = "cuda" if "Pipeline" in cls.__name__ else device
    return facts(cls.from_pretrained(str(path), **arguments))


def ours(cls, path, device, **arguments):
    torch.manual_seed(3)
    return facts(weightfs.from_pretrained(cls, path, device, **arguments))


@pytest.fixture
def compare(device, supplied):
    def both(cls, path, **arguments):
        expected = own(cls, path, device, **arguments)
        supplied.clear()
        assert ours(cls, path, device, **arguments) == expected
        assert supplied
        return expected

    return both


def other_weights(directory):
    """The tensors of the model in DIRECTORY, each with other values."""
    return {n: t + 1 for n, t in reference.load_file(directory / "model.safetensors").items()}


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


DECODER = {
    "vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
GROUPED = DECODER | {"num_key_value_heads": 2}
EXPERTS = GROUPED | {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
PAIRED = {
    "vocab_size": 96, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1,
    "encoder_attention_heads": 4, "decoder_attention_heads": 4, "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
VISION = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4,
    "image_size": 16, "patch_size": 8,
}  # fmt: skip
ARCHITECTURES = {
    "llama": ("CausalLM", GROUPED | {"tie_word_embeddings": True}),
    "mistral": ("CausalLM", GROUPED),
    "mixtral": ("CausalLM", GROUPED),
    "qwen2": ("CausalLM", GROUPED),
    "qwen3_moe": ("CausalLM", EXPERTS),
    "gemma2": ("CausalLM", GROUPED | {"head_dim": 8}),
    "phi3": ("CausalLM", GROUPED),
    "gpt_oss": ("CausalLM", GROUPED | {"head_dim": 8, "num_local_experts": 4}),
    "gpt2": ("CausalLM", DECODER),
    "gpt_neox": ("CausalLM", DECODER),
    "opt": ("CausalLM", DECODER | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "bloom": ("CausalLM", DECODER),
    "falcon": ("CausalLM", DECODER),
    "mamba": ("CausalLM", DECODER),
    "bert": ("MaskedLM", DECODER),
    "deberta-v2": ("SequenceClassification", DECODER | {"pooler_hidden_size": 32}),
    "t5": ("Seq2SeqLM", {"vocab_size": 96, "d_model": 32, "d_ff": 48, "num_layers": 1}),
    "bart": ("Seq2SeqLM", PAIRED),
    "whisper": ("SpeechSeq2Seq", PAIRED),
    "vit": ("ImageClassification", VISION),
    "resnet": ("ImageClassification", {"hidden_sizes": [8, 16], "depths": [1, 1]}),
    "llava": (
        "ImageTextToText",
        {
            "text_config": GROUPED | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
        },
    ),
}


def save_architecture(directory, family, **saving):
    task, sizes = ARCHITECTURES[family]
    cls = getattr(transformers, f"AutoModelFor{task}")
    torch.manual_seed(0)
    model = cls.from_config(transformers.AutoConfig.for_model(family, **sizes))
    model.save_pretrained(directory, **saving)
    return cls


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_an_architecture(source, compare, family):
    cls = save_architecture(source, family, max_shard_size="40KB")
    compare(cls, source)
    compare(cls, source, dtype=torch.float16)


def test_a_variant_a_subfolder_and_a_pickle_beside_the_default(source, compare):
    save_model(source, "llama")
    other = other_weights(source)
    reference.save_file(other, source / "model.tuned.safetensors", {"format": "pt"})
    torch.save(other, source / "pytorch_model.bin")
    (source / "sub").mkdir()
    shutil.copy(source / "config.json", source / "sub")
    shutil.copy(source / "model.tuned.safetensors", source / "sub/model.safetensors")
    default = compare(Auto, source)
    for choice in ({"variant": "tuned"}, {"subfolder": "sub"}, {"use_safetensors": False}):
        assert compare(Auto, source, **choice)["tensors"] != default["tensors"]
    edit_config(source, transformers_weights="model.tuned.safetensors")
    assert compare(Auto, source)["tensors"] != default["tensors"]


def test_a_revision(source, compare, device):
    repository = source / "models--org--name"
    old, new = (repository / "snapshots" / (digit * 40) for digit in "12")
    shutil.copytree(save_model(old, "llama"), new)
    reference.save_file(other_weights(old), new / "model.safetensors", {"format": "pt"})
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(new.name)
    (repository / "refs/v1").write_text(old.name)
    cached = {"cache_dir": source, "local_files_only": True}
    expected = compare(Auto, "org/name", revision="v1", **cached)
    assert compare(Auto, "org/name", **cached)["tensors"] != expected["tensors"]
    assert ours(Auto, repository, device, revision="v1") == expected
    with pytest.raises(FileNotFoundError, match="no revision 'v2'"):
        weightfs.from_pretrained(Auto, repository, revision="v2")
    with pytest.raises(ValueError, match="revision="):
        weightfs.from_pretrained(Auto, source, revision="v1")


@pytest.mark.parametrize("where", ["beside its base", "apart"])
def test_an_adapter(source, compare, where):
    peft = need("peft")
    base = save_model(source / "base", "llama")
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapter = source / "adapter" if where == "apart" else base
    peft.get_peft_model(Auto.from_pretrained(base), lora).save_pretrained(adapter)
    assert any("lora_A" in name for name in compare(Auto, adapter)["tensors"])


def test_generation_settings_in_the_config(source, compare):
    (save_model(source, "llama") / "generation_config.json").unlink()
    edit_config(source, num_beams=3, max_length=7)
    assert compare(Auto, source)["generation"]["num_beams"] == 3


def test_a_submodel_that_keeps_float32(source, compare):
    text = transformers.T5Config(**ARCHITECTURES["t5"][1])
    audio = transformers.EncodecConfig(hidden_size=8, num_filters=2, codebook_size=16)
    decoder = transformers.MusicgenDecoderConfig(**DECODER, ffn_dim=48)
    config = transformers.MusicgenConfig(text_encoder=text, audio_encoder=audio, decoder=decoder)
    cls = transformers.MusicgenForConditionalGeneration
    cls(config).save_pretrained(source)
    tensors = compare(cls, source, dtype=torch.float16)["tensors"]
    assert {dtype for name, (dtype, *_) in tensors.items() if "wo.weight" in name} == {
        torch.float32
    }


def test_fp8_scales_under_a_text_config(source, compare):
    cls = save_architecture(source, "llava")
    tensors = reference.load_file(source / "model.safetensors")
    for name in [n for n in tensors if "language_model" in n and n.endswith("_proj.weight")]:
        tensors[name] = (tensors[name] * 100).to(torch.float8_e4m3fn)
        rows, columns = tensors[name].shape
        tensors[f"{name}_scale_inv"] = torch.rand(rows // 16, columns // 16) / 100
    reference.save_file(tensors, source / "model.safetensors", {"format": "pt"})
    quantization = {
        "quant_method": "fp8",
        "weight_block_size": [16, 16],
        "modules_to_not_convert": ["vision_tower", "multi_modal_projector", "lm_head"],
    }
    text = json.loads((source / "config.json").read_text())["text_config"]
    edit_config(source, text_config=text | {"quantization_config": quantization})
    compare(cls, source, dtype=torch.bfloat16)


def test_torchao(source, compare, device):
    quantization = pytest.importorskip("torchao.quantization")
    config = transformers.TorchAoConfig(quantization.Int8WeightOnlyConfig(version=2))
    save_model(source / "dense", "llama", torch.bfloat16)
    compare(Auto, source / "dense", quantization_config=config)
    Auto.from_pretrained(source / "dense", quantization_config=config).save_pretrained(source / "q")
    expected = compare(Auto, source / "q")
    (source / "q/model.safetensors").rename(source / "q/int8.safetensors")
    assert ours(Auto, source / "q/int8.safetensors", device) == expected


def test_a_device_map(source, supplied, device, tmp_path):
    save_model(source, "llama")
    places = {"model": device, "lm_head": "disk"}
    tokens = torch.tensor([[1, 5, 9]], device=device)
    for arguments in ({"device_map": "auto"}, {"device_map": places, "offload_folder": tmp_path}):
        expected = Auto.from_pretrained(source, **arguments)
        supplied.clear()
        model = weightfs.from_pretrained(Auto, source, **arguments)
        assert supplied and model.device == expected.device
        tokens = tokens.to(model.device)
        assert torch.equal(model(tokens).logits, expected(tokens).logits)
    with pytest.raises(ValueError, match="not both"):
        weightfs.from_pretrained(Auto, source, "cuda", device_map="auto")


def test_diffusers_models_and_pipelines(source, compare, device):
    diffusers = need("diffusers")
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16), layers_per_block=1, cross_attention_dim=32, norm_num_groups=4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), attention_head_dim=4,
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )  # fmt: skip
    diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**DECODER)),
        tokenizer=None, unet=unet, scheduler=diffusers.DDIMScheduler(), safety_checker=None,
        feature_extractor=None, requires_safety_checker=False,
    ).save_pretrained(source)  # fmt: skip
    compare(diffusers.DiffusionPipeline, source, torch_dtype=torch.float16, tokenizer=None)
    expected = compare(diffusers.AutoModel, source, subfolder="unet")
    unet.save_pretrained(source / "sharded", max_shard_size="50KB")
    assert compare(type(unet), source / "sharded") == expected
    (source / "unet/diffusion_pytorch_model.safetensors").rename(source / "unet/ema.safetensors")
    assert ours(type(unet), source / "unet/ema.safetensors", device) == expected


def test_every_path_that_load_takes(source, mount, device, supplied):
    base = save_model(source / "base", "llama")
    (base / "generation_config.json").write_text('{"max_new_tokens": 3}')
    other = other_weights(base)
    shutil.copytree(base, source / "deep/er")
    reference.save_file(other, source / "deep/er/model.safetensors", {"format": "pt"})
    expected = own(Auto, source / "deep/er", device)

    names = sorted(other)
    for n, half in enumerate((names[:5], names[5:]), 1):
        reference.save_file({k: other[k] for k in half}, base / f"set-{n}-of-2.safetensors")
    reference.save_file(other, base / "tuned.safetensors")
    torch.save(other | {"args": argparse.Namespace()}, base / "tuned.pt")
    need("numpy").savez_compressed(base / "tuned.npz", **{n: t.numpy() for n, t in other.items()})
    for directory, name in (("alone", "weights.pt"), ("objects", "pytorch_model.bin")):
        shutil.copytree(
            base, source / directory, ignore=lambda _, all: [n for n in all if "json" not in n]
        )
        shutil.copy(base / "tuned.pt", source / directory / name)
    edit_config(base, transformers_weights="model.safetensors")

    paths = ["base/tuned.safetensors", "base/tuned.pt", "base/tuned.npz", "base/set.safetensors"]
    paths += ["alone", "objects", "deep", "deep/er/model.safetensors"]
    mounted = mount(source)
    found = [top / path for top in (source, mounted / "tensors") for path in paths]
    found += [base / "set-2-of-2.safetensors", mounted / "aligned/base/tuned.pt"]
    found += [mount(base / "tuned.safetensors"), mount(source / "deep/er")]
    for path in found:
        supplied.clear()
        assert ours(Auto, path, device) == expected, path
        assert supplied >= set(other), path
    assert weightfs.from_pretrained(Auto, base / "tuned.pt").name_or_path == str(base)
    for refused in ({"variant": "fp16"}, {"subfolder": "sub"}, {"use_safetensors": True}):
        with pytest.raises(ValueError, match=next(iter(refused))):
            weightfs.from_pretrained(Auto, base / "tuned.pt", **refused)


def test_a_config_from_elsewhere(source):
    base = save_model(source / "base", "llama")
    expected = own(Auto, base, "cpu")["tensors"]
    (source / "bare").mkdir()
    shutil.copy(base / "model.safetensors", source / "bare")
    shutil.copy(base / "model.safetensors", source / "bare/w.safetensors")
    for path in (source / "bare", source / "bare/w.safetensors"):
        for config in (base, transformers.AutoConfig.from_pretrained(base)):
            assert ours(Auto, path, "cpu", config=config)["tensors"] == expected


def test_the_libraries_are_left_as_they_were(source):
    before = dict(vars(transformers.modeling_utils))
    (save_model(source, "llama") / "model.safetensors").write_bytes(b"damaged")
    with pytest.raises(need("safetensors").SafetensorError):
        weightfs.from_pretrained(Auto, source)
    assert vars(transformers.modeling_utils) == before


def test_a_function_that_is_imported_during_a_load_keeps_nothing_of_it(source, monkeypatch):
    save_model(source, "llama")
    utilities, imported, supplies = transformers.modeling_utils, [], []
    convert = utilities.convert_and_load_state_dict_in_model

    def convert_and_import(**named):
        imported.append(utilities.safe_open)
        supplies.extend(weakref.ref(o) for o in gc.get_objects() if type(o).__name__ == "Supply")
        return convert(**named)

    monkeypatch.setattr(utilities, convert.__name__, convert_and_import)
    weightfs.from_pretrained(Auto, source)
    assert type(imported[0](source / "model.safetensors", "pt")) is need("safetensors").safe_open
    gc.collect()
    assert supplies and not any(supply() for supply in supplies)


def test_a_child_that_is_forked_during_another_threads_load_can_load(source):
    save_model(source, "llama")
    inside, forked = threading.Event(), threading.Event()

    class Stalling(Auto):
        from_pretrained = staticmethod(lambda _: inside.set() or forked.wait())

    class Quick(Auto):
        from_pretrained = staticmethod(lambda _: None)

    thread = threading.Thread(target=weightfs.from_pretrained, args=(Stalling, source))
    thread.start()
    inside.wait()
    child = multiprocessing.get_context("fork").Process(
        target=weightfs.from_pretrained, args=(Quick, source)
    )
    child.start()
    forked.set()
    thread.join()
    child.join(20)
    ended = child.exitcode
    child.kill()
    assert ended == 0


def test_a_private_function_that_is_missing_or_changed_is_named(source, monkeypatch):
    save_model(source, "llama")
    need("diffusers")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*weightfs")
        expected = ours(Auto, source, "cpu")
    with monkeypatch.context() as patch:
        patch.delattr("transformers.modeling_utils.load_state_dict")
        with pytest.warns(UserWarning, match=r"transformers \d.* has no .*load_state_dict.*faster"):
            assert ours(Auto, source, "cpu") == expected
    spawn = transformers.core_model_loading.spawn_materialize
    monkeypatch.setattr(
        transformers.core_model_loading, spawn.__name__, lambda *a, **k: spawn(*a, **k)
    )
    with pytest.warns(UserWarning, match="spawn_materialize.*faster"):
        assert ours(Auto, source, "cpu") == expected


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("diffusion_pytorch_model.safetensors", {"disable_mmap": True}),
        ("other.pt", {"disable_mmap": True}),
        ("pytorch_model.bin", {}),
    ],
)
def test_a_file_that_the_library_would_not_map_may_be_overwritten(
    source, monkeypatch, name, arguments
):
    if name.startswith("diffusion"):
        cls = need("diffusers").AutoencoderTiny
        cls().save_pretrained(source)
        expected = own(cls, source, "cpu")
    else:
        cls, file = Auto, save_model(source, "llama") / "model.safetensors"
        expected, tensors = own(cls, source, "cpu"), reference.load_file(file)
        torch.save(tensors, source / name)
        file.unlink()
    if not arguments:  # as the versions of torch that read its older format give the tensors
        read = {key: tensor.clone() for key, tensor in tensors.items()}
        monkeypatch.setattr(transformers.modeling_utils, "load_state_dict", lambda *_, **__: read)
    model = weightfs.from_pretrained(cls, source, **arguments)
    with open(source / name, "r+b") as stored:
        stored.write(bytes((source / name).stat().st_size))
    assert facts(model) == expected


def test_a_hub_model_by_its_id(hub_model, compare):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    hub_model(name, ("config.json", "generation_config.json", "model.safetensors"))
    compare(Auto, name, local_files_only=True)
