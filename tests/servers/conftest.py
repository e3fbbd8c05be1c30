"""Small models, and a service of the tests' own."""

import os
import signal
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import pytest
import torch
import transformers
import weightfs
from safetensors.torch import load_file, save_file
from urls import store  # noqa: F401

SIZES = {
    "vocab_size": 1024,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


def save(directory, family, seed=0, shard="50MB", **more):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SIZES | more)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(directory, max_shard_size=shard)
    return directory


def save_fp8(directory):
    """Each projection in FP8, with one scale."""
    method = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    file = save(directory, "llama") / "model.safetensors"
    config = transformers.AutoConfig.from_pretrained(directory)
    config.quantization_config = method
    config.save_pretrained(directory)
    tensors = load_file(file)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        scale = tensors[f"{name}_scale"] = tensors[name].float().abs().max() / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
    save_file(tensors, file, {"format": "pt"})
    return directory


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    top = tmp_path_factory.mktemp("models")
    return types.SimpleNamespace(
        dense=save(top / "dense", "llama", shard="3MB"),
        tuned=save(top / "tuned", "llama", seed=1, shard="3MB"),
        tied=save(top / "tied", "llama", tie_word_embeddings=True),
        experts=save(top / "experts", "mixtral", num_local_experts=4),
        wide=save(top / "wide", "llama", vocab_size=32768, shard="1GB"),
        fp8=save_fp8(top / "fp8"),
    )


@pytest.fixture(scope="session")
def packed(models, tmp_path_factory):
    """The dense model, packed, under a mount's aligned/."""
    top, programs = tmp_path_factory.mktemp("packed"), Path(sys.executable).parent
    subprocess.run([programs / "weightfsctl", "pack", models.dense, top / "source"], check=True)
    (top / "mount").mkdir()
    if subprocess.run(
        [programs / "weightfs", top / "source", top / "mount"], check=False
    ).returncode:
        pytest.skip("cannot mount here")
    yield top / "mount/aligned"
    subprocess.run(["fusermount3", "-u", top / "mount"], check=True)


@pytest.fixture(autouse=True)
def service(monkeypatch):
    with tempfile.TemporaryDirectory() as directory:
        monkeypatch.setenv("WEIGHTFS_SOCKET", directory)
        yield
        if pid := weightfs.status()["pid"]:
            os.kill(pid, signal.SIGTERM)
