"""publish, and from_pretrained(shared=True) for models that the raw copy will not do for."""

import gc
import json
import os
import shutil
import weakref

import pytest
from package import assert_same, built, eventually, holders, logits, need, run, save_model

weightfs = built()
torch = need("torch")
reference = need("safetensors.torch")
transformers = need("transformers")
Auto = transformers.AutoModelForCausalLM

DEVICES = ["cpu", *["cuda:0"] * torch.cuda.is_available()]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=["plain", "mounted"])
def served(request):
    """Gives the path under which a directory is shared."""
    return request.getfixturevalue("mount") if request.param == "mounted" else lambda path: path


@pytest.fixture
def checkpoint(source):
    reference.save_file({"w": torch.arange(24.0).reshape(4, 6)}, source / "model.safetensors")
    return source


def keys(path):
    return [copy["key"] for copy in weightfs.status(path)["resident"]]


def never():
    raise AssertionError("it was built again")


def test_tensors_keep_their_ties_and_strides(checkpoint, served, device):
    path = served(checkpoint)

    def build():
        w = weightfs.load(path, device)["w"] * 2
        odd = {"empty": w[:0].clone(), "f8": w.to(torch.float8_e4m3fn), "one": w[0, 1].long()}
        return {"w": w, "tied": w, "turned": w.t(), "part": w[1:, ::2]} | odd

    expected = build()
    for builder in build, never:
        found = weightfs.publish(path, "doubled", builder, device)
        assert_same({name: tensor.contiguous() for name, tensor in found.items()}, expected)
        assert [t.stride() for t in found.values()] == [t.stride() for t in expected.values()]
        assert found["w"] is found["tied"] and found["w"].device == torch.device(device)
        assert found["part"].data_ptr() == found["turned"].data_ptr() + 24
        if device == "cpu":
            found["w"].zero_()
    assert [key.split()[0] for key in keys(path)] == ["doubled"]
    assert weightfs.publish(path, "é" * 999, dict, device) == {}
    del found
    eventually(lambda: holders(path) == [])
    assert weightfs.evict(path) > 0
    with pytest.raises(AssertionError, match="built again"):
        weightfs.publish(path, "doubled", never, device)


@pytest.mark.parametrize(
    "result, words",
    [
        ({"x": 1}, "'x', which is no tensor on cpu"),
        ({"x": torch.ones(1, device="meta")}, "no tensor on cpu"),
        ({"x": torch.eye(2).to_sparse()}, "sparse"),
    ],
)
def test_a_build_that_fails_passes_the_duty_on(checkpoint, result, words):
    with pytest.raises(ValueError, match=words) as kept:
        weightfs.publish(checkpoint, "key", lambda: result)
    assert weightfs.publish(checkpoint, "key", lambda: {"x": torch.ones(1)})["x"] == 1, kept


def assert_shared(path, device, monkeypatch, **arguments):
    """Loads twice, the second time with no way to read a tensor. Returns both models."""
    own = Auto.from_pretrained(path, device_map=device, **arguments)
    first = weightfs.from_pretrained(Auto, path, device, shared=True, **arguments)
    with monkeypatch.context() as patch:
        patch.setattr("transformers.modeling_utils.convert_and_load_state_dict_in_model", never)
        second = weightfs.from_pretrained(Auto, path, device, shared=True, **arguments)
    for model in first, second:
        assert torch.equal(logits(model), logits(own))
        assert list(model.state_dict()) == list(own.state_dict())
        assert [type(p) for p in model.parameters()] == [type(p) for p in own.parameters()]
        assert not any(p.requires_grad for p in model.parameters())
        for buffer in model.buffers():
            buffer.add_(0)
        assert repr(model) == repr(own)
    return own, second


def test_experts_are_fused_once(source, served, device, monkeypatch, tmp_path):
    path = served(save_model(source, "mixtral"))
    path = path if path == source else path / "aligned"
    own, model = assert_shared(path, device, monkeypatch)
    assert [key.split()[0] for key in keys(path)] == ["MixtralForCausalLM"]
    model.save_pretrained(tmp_path / "saved")
    saved = (reference.load_file(top / "model.safetensors") for top in (tmp_path / "saved", source))
    assert_same(*saved)
    del own, model
    gc.collect()
    eventually(lambda: holders(path) == [])


def test_each_cast_has_its_copy_and_ties_survive(source, device, monkeypatch):
    save_model(source, "llama", tie_word_embeddings=True)
    for dtype in torch.bfloat16, torch.float16:
        _, model = assert_shared(source, device, monkeypatch, dtype=dtype)
        assert model.lm_head.weight is model.model.embed_tokens.weight
    weightfs.from_pretrained(Auto, source, device, shared=True)
    assert [key is None for key in keys(source)] == [True, False, False]


def test_each_quantisation_has_its_copy(source, device, monkeypatch):
    quantization = need("torchao.quantization")
    # As a torch.load leaves it that has failed.
    monkeypatch.setattr(torch.serialization._serialization_tls, "map_location", "meta")
    save_model(source, "llama", torch.bfloat16)
    for granularity in quantization.PerAxis(0), quantization.PerGroup(32):
        how = quantization.IntxWeightOnlyConfig(granularity=granularity)
        assert_shared(
            source, device, monkeypatch, quantization_config=transformers.TorchAoConfig(how)
        )
    assert len(keys(source)) == 2


def test_a_fine_tune_never_gets_its_bases_weights(source, tmp_path, monkeypatch):
    save_model(source, "mixtral")
    before = logits(weightfs.from_pretrained(Auto, source, shared=True))
    tuned = shutil.copytree(source, tmp_path / "tuned")
    tensors = reference.load_file(source / "model.safetensors")
    tensors = {name: tensor * 1.5 for name, tensor in tensors.items()}
    reference.save_file(tensors, tuned / "model.safetensors", {"format": "pt"})
    assert not torch.equal(logits(assert_shared(tuned, "cpu", monkeypatch)[1]), before)
    os.replace(tuned / "model.safetensors", source / "model.safetensors")
    assert not torch.equal(logits(assert_shared(source, "cpu", monkeypatch)[1]), before)


def test_arguments_that_choose_tensors_are_in_the_key(source, monkeypatch):
    save_model(source, "mixtral")
    swap = {
        "layers.0.self_attn.q": "layers.0.self_attn.o",
        "layers.0.self_attn.o": "layers.0.self_attn.q",
    }
    results = [
        logits(assert_shared(source, "cpu", monkeypatch, **arguments)[1])
        for arguments in ({}, {"num_hidden_layers": 1}, {"key_mapping": swap})
    ]
    assert len(keys(source)) == 3 and not torch.equal(*results[:2])


def test_tensors_that_are_made_anew_in_their_stored_shapes_are_published(source, monkeypatch):
    save_model(source, "llama")
    method = transformers.PreTrainedModel._load_pretrained_model

    def load_and_negate(model, state_dict, checkpoint_files, load_config):
        result = method(model, state_dict, checkpoint_files, load_config)
        for parameter in model.parameters():
            parameter.data = -parameter.data
        return result

    monkeypatch.setattr(
        transformers.PreTrainedModel, "_load_pretrained_model", staticmethod(load_and_negate)
    )
    model = weightfs.from_pretrained(Auto, source, shared=True)
    assert torch.equal(logits(model), logits(Auto.from_pretrained(source)))
    assert any(keys(source))


def test_what_cannot_be_shared_is_refused_unless_a_copy_is_allowed(source, monkeypatch):
    save_model(source, "mixtral")
    convert = transformers.modeling_utils.convert_and_load_state_dict_in_model

    def convert_and_keep_a_function(model, **named):
        model.kept = lambda: None
        return convert(model, **named)

    monkeypatch.setattr(transformers.modeling_utils, convert.__name__, convert_and_keep_a_function)
    with pytest.raises(ValueError, match=r"model.safetensors: it cannot be .*lambda.*allow_copy"):
        weightfs.from_pretrained(Auto, source, shared=True)
    model = weightfs.from_pretrained(Auto, source, shared=True, allow_copy=True)
    assert torch.equal(logits(model), logits(Auto.from_pretrained(source)))
    eventually(lambda: keys(source) == [None])


def test_a_large_new_head_is_refused_and_a_small_one_is_private(source):
    save_model(source, "mixtral")
    cls = transformers.AutoModelForSequenceClassification
    with pytest.raises(ValueError, match=r"\d+% of the model .* initialises .*allow_copy"):
        weightfs.from_pretrained(cls, source, shared=True, num_labels=9999)
    heads = []
    for _ in range(2):
        model, found = weightfs.from_pretrained(cls, source, shared=True, output_loading_info=True)
        heads.append(model.score.weight)
        assert set(found["missing_keys"]) == {"score.weight"}
    assert not torch.equal(*heads)


def test_each_model_of_a_pipeline_is_published(source, device, monkeypatch):
    diffusers = need("diffusers")
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(source)
    cls, cast = diffusers.DiffusionPipeline, {"dtype": torch.bfloat16}
    own = cls.from_pretrained(source, **cast).to(device)
    noise = torch.randn(1, 3, 8, 8).to(device, torch.bfloat16)
    for _ in range(2):
        pipeline = weightfs.from_pretrained(cls, source, device, shared=True, **cast)
        assert torch.equal(pipeline.unet(noise, 3).sample, own.unet(noise, 3).sample)
        monkeypatch.setattr("diffusers.models.modeling_utils._load_shard_file", never)
    assert [key.split()[0] for key in keys(source)] == ["UNet2DModel"]
    weightfs.from_pretrained(cls, source, device, shared=True, unet=own.unet)
    assert all(parameter.requires_grad for parameter in own.unet.parameters()), "the caller's own"


def test_random_values_that_loading_replaces_are_not_in_the_key(source):
    cls = need("diffusers").AutoencoderTiny
    sizes = {f"{half}_block_out_channels": [8] for half in ("encoder", "decoder")}
    cls(**sizes, num_encoder_blocks=[1], num_decoder_blocks=[1]).save_pretrained(source)
    arguments = {"torch_dtype": torch.float16, "low_cpu_mem_usage": False}
    for _ in range(2):
        model = weightfs.from_pretrained(cls, source, shared=True, **arguments)
        assert_same(model.state_dict(), cls.from_pretrained(source, **arguments).state_dict())
    assert len(list(filter(None, keys(source)))) == 1


class Scaled(transformers.LlamaForCausalLM):
    def __init__(self, config, scale=None, extra=None):
        super().__init__(config)
        self.scale = torch.tensor(scale, device="cpu")
        self.extra = extra


def test_each_argument_of_the_constructor_has_its_copy_or_is_refused(source):
    save_model(source, "llama")
    arguments = {"shared": True, "dtype": torch.float16}
    for scale in 2.0, 3.0, 2.0:
        assert weightfs.from_pretrained(Scaled, source, scale=scale, **arguments).scale == scale
    assert len(keys(source)) == 2
    with pytest.raises(ValueError, match=r"safetensors: .* model.extra cannot be comp.*allow_copy"):
        weightfs.from_pretrained(Scaled, source, scale=1, extra=weakref.ref(Scaled), **arguments)


def test_another_process_finds_the_same_key(source):
    save_model(source, "mixtral")
    expected = logits(weightfs.from_pretrained(Auto, source, shared=True, dtype=torch.float16))
    script = """
    import torch, transformers
    Auto = transformers.AutoModelForCausalLM
    model = weightfs.from_pretrained(Auto, sys.argv[1], shared=True, dtype=torch.float16)
    print(model(torch.tensor([[1, 5, 9, 100, 7]])).logits.tolist())
    """
    assert json.loads(run(script, source).stdout) == expected.tolist()
    assert weightfs.status()["counters"]["loads"] == 1
