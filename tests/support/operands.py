"""Checkpoints that are made from others, and what weightfs(5) says that they give, in every bit."""

import json

import torch
from derivations import derive
from safetensors.torch import save_file

PREFIX = "base_model.model."


def save(directory, tensors, name="model.safetensors"):
    directory.mkdir(parents=True, exist_ok=True)
    save_file({n: t.contiguous().clone() for n, t in tensors.items()}, directory / name)


def save_adapter(directory, tensors, **settings):
    save(directory, {PREFIX + n: t for n, t in tensors.items()}, "adapter_model.safetensors")
    (directory / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | settings))


def summed(tensors, weights):
    exact = torch.float64 if tensors[0].dtype == torch.float64 else torch.float32
    terms = [
        t.to(exact) * torch.tensor(w, dtype=exact) for t, w in zip(tensors, weights, strict=True)
    ]
    return sum(terms[1:], terms[0]).to(tensors[0].dtype)


def merged(weights, left, right, scaling):
    product = torch.zeros(weights.shape)
    for column, row in zip(left.float().T, right.float(), strict=True):
        product += column[:, None] * row
    return (weights.float() + product * torch.tensor(scaling, dtype=torch.float32)).to(
        weights.dtype
    )


def stepped(tensor, share, seed=0):
    """TENSOR with that share of its values drawn anew."""
    generator = torch.manual_seed(seed)
    chosen = torch.rand(tensor.shape, generator=generator) < share
    return torch.where(
        chosen, torch.randn(tensor.shape, generator=generator).to(tensor.dtype), tensor
    )


def write_step(top, count=100_003):
    """Writes TOP/base and TOP/tuned, whose difference has each kind of block. Gives the latter."""
    generator = torch.manual_seed(7)
    base = {n: torch.randn(count, generator=generator).bfloat16() for n in ("frozen", "few", "all")}
    base["wide"] = torch.randn(count // 2, generator=generator)
    tuned = {n: stepped(base[n], share) for n, share in zip(base, (0, 0.01, 1, 0.002), strict=True)}
    tuned |= {"new": torch.arange(5), "empty": torch.ones(0)}
    save(top / "base", base)
    save(top / "tuned", tuned)
    return tuned


def write_combined(top, rows=37, columns=531):
    """Writes TOP/combined, which merges two adapters into an average, and gives its tensors."""
    generator = torch.manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    models = [
        {"q.weight": normal(rows, columns).bfloat16(), "e.weight": normal(columns, rows)}
        for _ in range(2)
    ]
    for name, model in zip(["first", "second"], models, strict=True):
        save(top / name, model | {"steps": torch.tensor([7])})
    a, b = normal(3, columns), normal(rows, 3).half()
    factors = {"q.lora_A.weight": a, "q.lora_B.weight": b}
    save_adapter(
        top / "adapter",
        factors | {"e.lora_embedding_A": a, "e.lora_embedding_B": b},
        r=3,
        lora_alpha=2,
        alpha_pattern={"[e-f]": 5},
    )
    adapter = "../adapter/adapter_model.safetensors"  # a web server lists no directory
    derive(
        top / "combined/model.safetensors",
        {
            "average": [f"../{name}/model.safetensors" for name in ("first", "second")],
            "weights": [1.3, -0.3],
        },
        {"merge": adapter},
        {"merge": adapter, "scale": 0.1},
    )
    q, e = (summed([model[name] for model in models], [1.3, -0.3]) for name in models[0])
    for scale in 1, 0.1:
        q, e = merged(q, b, a, 2 / 3 * scale), merged(e, a.T, b.T, 5 / 3 * scale)
    return {"q.weight": q, "e.weight": e, "steps": torch.tensor([7])}
