"""The step `merge`, against peft's merge_and_unload."""

import copy
import dataclasses
import json
import random
import re

import pytest
from derivations import derive, load
from package import assert_same, need

torch = need("torch")
peft = need("peft")
import transformers  # noqa: E402
from operands import merged, save, save_adapter  # noqa: E402
from oracles import refusal  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
STEPS = {"add": "base"}, {"merge": "adapter"}
SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}


def llama(kind=transformers.LlamaForCausalLM, **settings):
    return kind(transformers.LlamaConfig(num_hidden_layers=2, **SIZES, **settings))


def biased():
    return llama(attention_bias=True)


def tied():
    return llama(tie_word_embeddings=True)


def gpt2():
    config = transformers.GPT2Config(vocab_size=40, n_embd=16, n_layer=1, n_head=2, n_positions=8)
    return transformers.GPT2LMHeadModel(config)


def convolutions():
    nn = torch.nn
    layers = nn.Conv1d(3, 5, 2), nn.Conv2d(5, 4, (3, 2)), nn.Conv2d(4, 4, 1), nn.Conv3d(2, 3, 2)
    return nn.Sequential(*layers, nn.BatchNorm2d(3))


def save_base(top, model):
    if isinstance(model, transformers.PreTrainedModel):
        return model.save_pretrained(top / "base")
    return save(top / "base", model.state_dict())


def train(top, model, **settings):
    """Saves an adapter for MODEL, and gives what peft makes of those files."""
    tuned = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**{"r": 4} | settings))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data = torch.randn_like(parameter) / 8
    tuned.save_pretrained(top / "adapter")
    return peft.PeftModel.from_pretrained(model, top / "adapter").merge_and_unload().state_dict()


def assert_as_peft(found, expected):
    """Within one rounding. In float32, the order of the product's sum shows too."""
    if "lm_head.weight" in expected and "lm_head.weight" not in found:
        embedding = next(t for n, t in expected.items() if re.search("embed_tokens|wte", n))
        assert torch.equal(expected.pop("lm_head.weight"), embedding)
    assert set(found) == set(expected)
    for name, tensor in expected.items():
        step = torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0
        torch.testing.assert_close(found[name], tensor, rtol=step, atol=2e-7, msg=name)


CASES = {
    "all-linear": (llama, {"target_modules": "all-linear", "lora_dropout": 0.1}),
    "rsLoRA": (llama, {"use_rslora": True, "r": 3, "lora_alpha": 5}),
    "patterns": (
        llama,
        {
            "target_modules": r".*\.(?:[qv]|up)_proj",
            "rank_pattern": {r"1\.self_attn.q_proj": 2, "q_proj": 7, "proj": 1},
            "alpha_pattern": {r"^model\.layers\.\d+\.mlp.*": 3, "^v_proj": 99},
        },
    ),
    "layers": (llama, {"layers_to_transform": 0, "exclude_modules": ["v_proj"]}),
    "named layers": (llama, {"layers_to_transform": [1], "layers_pattern": ["h", "layers"]}),
    "embeddings": (llama, {"target_modules": ["embed_tokens", "lm_head"]}),
    "a tied embedding": (tied, {"target_modules": ["embed_tokens"]}),
    "saved modules": (llama, {"modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
    "a saved head": (tied, {"modules_to_save": ["lm_head"]}),
    "saved and tied": (tied, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "biases": (biased, {"bias": "all"}),
    "a bias of B": (biased, {"lora_bias": True, "bias": "lora_only"}),
    "fan_in_fan_out": (gpt2, {"target_modules": ["c_attn", "c_proj", "wte"]}),
    "convolutions": (convolutions, {"target_modules": list("0123"), "modules_to_save": ["4"]}),
} | {s: (llama, {"init_lora_weights": s}) for s in ("gaussian", "orthogonal", "mica", "nora")}


@pytest.mark.parametrize("case", CASES)
def test_the_result_is_peft_s(source, case):
    torch.manual_seed(0)
    make, settings = CASES[case]
    dtypes = [torch.bfloat16, torch.float32, torch.float16]
    model = make().to(dtypes[list(CASES).index(case) % 3])
    save_base(source, model)
    expected = train(source, model, **settings)
    assert_as_peft(load(derive(source / "out", *STEPS)), expected)


def test_a_classifier_that_the_base_lacks_is_added(source):
    model = llama(transformers.LlamaForSequenceClassification).bfloat16()
    save(source / "base", {n: t for n, t in model.state_dict().items() if "score" not in n})
    expected = train(source, model, task_type="SEQ_CLS")
    assert_as_peft(load(derive(source / "out", *STEPS)), expected)


@pytest.mark.parametrize("saved", [None, ["embed_tokens", "lm_head"]])
def test_new_tokens_come_with_the_adapter(source, saved):
    save_base(source, llama())
    model = transformers.LlamaForCausalLM.from_pretrained(source / "base")
    model.resize_token_embeddings(44, mean_resizing=False)
    expected = train(source, model, modules_to_save=saved)
    assert_as_peft(load(derive(source / "out", *STEPS)), expected)


def test_a_tied_head_is_refused_until_it_has_a_tensor(source, weightfsctl):
    save_base(source, model := tied())
    train(source, copy.deepcopy(model), target_modules=["lm_head"])
    path = derive(source / "out", *STEPS)
    assert "no tensor lm_head.weight to merge it into; if that is tied" in refusal(
        weightfsctl, path
    )

    train(source, copy.deepcopy(model), target_modules=["embed_tokens"])
    torch.save(model.state_dict(), source / "both.bin")
    both = derive(source / "both", {"add": "both.bin"}, STEPS[1])
    assert "embed_tokens.weight is tied to lm_head.weight" in refusal(weightfsctl, both)

    expected = train(source, model, modules_to_save=["embed_tokens"])
    assert "from the head that is tied to it" in refusal(weightfsctl, path)
    head = {"add": "base", "match": "*embed_tokens*"}, {"rename": "*", "to": "lm_head.weight"}
    assert_as_peft(load(derive(source / "out", *head, *STEPS)), expected)


W = torch.arange(15.0).reshape(3, 5)
FACTORS = {"a.h.1.q.lora_A.weight": W[:2] / 3, "a.h.1.q.lora_B.weight": W[:, :2] / 7}
BASE = {"a.h.1.q.weight": W}
MERGED = {"a.h.1.q.weight": merged(W, W[:, :2] / 7, W[:2] / 3, 4)}


def small(top, base=BASE, factors=FACTORS, **settings):
    save(top / "base", base)
    save_adapter(top / "adapter", factors, **{"r": 2} | settings)
    return derive(top / "out", *STEPS)


def test_every_setting_of_peft_s_is_understood_or_refused_by_name(source, weightfsctl):
    """A new release of peft may bring a setting that needs a decision."""
    path = small(source)
    usual = {"peft_type": "LORA", "r": 2}
    accepted = set()
    for name in {field.name for field in dataclasses.fields(peft.LoraConfig)} - set(usual):
        (source / "adapter/adapter_config.json").write_text(json.dumps(usual | {name: [[1]]}))
        result = weightfsctl("ls", path, status=None)
        assert not result.returncode or f"setting {name}" in result.stderr
        accepted |= set() if result.returncode else {name}
    assert accepted == {
        *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
        *("lora_dropout", "runtime_config", "megatron_core", "qalora_group_size", "eva_config"),
        *("corda_config", "astra_config", "loftq_config", "lora_ga_config"),
    }


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "with the setting use_dora"),
        ({"from_the_future": 0}, "with the setting from_the_future"),
        ({"peft_type": "LOHA"}, "its peft_type is LOHA"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights is pissa_niter_4"),
        ({"lora_alpha": "16"}, "lora_alpha has a value of the wrong type"),
        ({"lora_alpha": None}, "lora_alpha has a value of the wrong type"),
        ({"LORA_ALPHA": 16}, "LORA_ALPHA should be in lower case"),
        ({"lora_alpha": 1e39}, "overflows"),
        ({"r": 3}, "its rank is 2, but r and rank_pattern give it 3"),
        ({"target_modules": ["k", ".q"]}, "the target_modules leave it out"),
        ({"exclude_modules": ".*q"}, "the exclude_modules leave it out"),
        ({"layers_to_transform": 0}, "the layers_to_transform leave it out"),
        ({"layers_to_transform": 1, "layers_pattern": "a"}, "the layers_to_transform leave it out"),
        ({"rank_pattern": {"q{,2}": 2}}, "q{,2} cannot be used: it has {,"),
        ({"rank_pattern": {"(q": 2}}, "(q cannot be used: missing closing parenthesis"),
        ({"target_modules": "(?:(?:(?:.*)*)*){99}(?!)"}, "limit exceeded"),
        ({"fan_in_fan_out": True}, "unless fan_in_fan_out is wrong"),
        ({"lora_bias": True}, "no tensor of floats base_model.model.a.h.1.q.lora_B.bias"),
        ({"factors": FACTORS | {"a.h.1.q.lora_B.bias": W[0] + 0}}, "lora_B.bias: no setting gives"),
        ({"factors": FACTORS | {"other.weight": W}}, "there is no tensor other.weight"),
        ({"factors": {"a.h.1.q.lora_A.weight": W}}, "q.lora_B.weight"),
        ({"factors": {"a.h.1.q.lora_B.weight": W}}, "lora_B.weight: no setting gives it a use"),
        ({"factors": {"a.h.1.q.weight": W.T}}, "its type or its shape does not fit"),
        ({"base": {"h.1.q.weight": W}}, "no tensor a.h.1.q.weight to merge it into"),
        ({"base": {"a.h.1.q.weight": W[:2]}}, "the shapes of the factors do not fit"),
        ({"base": {"a.h.1.q.weight": W.double()}}, "only floats of up to 32 bits"),
    ],
)
def test_what_is_not_understood_or_not_used_is_refused(source, weightfsctl, change, cause):
    assert cause in refusal(weightfsctl, small(source, **change))


def test_a_quantised_base_is_dequantised_first(source, weightfsctl):
    codes = (W / 2).to(torch.float8_e4m3fn)
    path = small(source, {"a.h.1.q.weight": codes, "a.h.1.q.weight_scale": torch.tensor(2.0)})
    assert "q.weight is quantised; `dequantize` it first" in refusal(weightfsctl, path)
    cast = derive(source / "out", STEPS[0], {"cast": "*", "to": "F32"}, STEPS[1])
    assert "q.weight is quantised" in refusal(weightfsctl, cast)
    steps = STEPS[0], {"dequantize": "*", "to": "F32"}, STEPS[1]
    assert_same(load(derive(source / "out", *steps)), MERGED)


def test_the_adapter_is_found_beside_a_model_and_needs_its_settings(source, weightfsctl):
    small(source)
    path = derive(source / "adapter/model.safetensors", {"add": "../base"}, {"merge": "."})
    config = source / "adapter/adapter_config.json"
    config.write_text("\ufeff" + config.read_text().replace(", ", ",\r\n"))
    assert_same(load(path), MERGED)
    assert "`add` the base first" in refusal(weightfsctl, derive(source / "e", STEPS[1]))
    config.unlink()
    assert "has no adapter_config.json" in refusal(weightfsctl, path)


def random_pattern(rng, depth=0):
    atoms = [*"ab1.", r"\.", r"\d", r"\W", "[ab]", "[^a]", "[0-9b-]"]
    parts = []
    for _ in range(rng.randint(1, 3)):
        atom = rng.choice(atoms)
        if depth < 2 and rng.random() < 0.3:
            inner = "|".join(random_pattern(rng, depth + 1) for _ in range(rng.randint(1, 2)))
            atom = f"({rng.choice(['', '?:', '?=', '?!'])}{inner})"
        repeat = rng.choice(["", "", "", "*", "+", "?", "*?", "{2}", "{1,2}", "{2,}"])
        parts.append(rng.choice([""] * 12 + ["^", "$", r"\b"]) + atom + repeat)
    return "".join(parts)


def test_patterns_match_as_in_python(source):
    rng = random.Random(0)
    names = {
        ".".join("".join(rng.choices("ab1", k=rng.randint(1, 3))) for _ in range(2))
        for _ in range(99)
    }
    base = {f"{name}.weight": torch.zeros(1, 1) for name in names}
    factors = {f"{name}.lora_{side}.weight": torch.ones(1, 1) for name in names for side in "AB"}
    for _ in range(12):
        alphas = {random_pattern(rng): number for number in range(6)}
        found = load(small(source, base, factors, r=1, alpha_pattern=alphas))
        for name in names:
            key = peft.utils.other.get_pattern_key(alphas, name)
            assert found[f"{name}.weight"].item() == alphas.get(key, 8), (name, alphas)
