"""Derived and packed checkpoints through the Python package."""

import shutil

import pytest
from derivations import derive
from package import assert_same, built, logits, need, save_model

torch, transformers, weightfs = need("torch"), need("transformers"), built()
AUTO = transformers.AutoModelForCausalLM


@pytest.mark.parametrize("form", ["derived", "packed", "packed shards"])
def test_a_model_loads_with_a_mount_and_without(source, mount, weightfsctl, tmp_path, form):
    model = AUTO.from_pretrained(save_model(source / "first", "llama")).bfloat16()
    model.save_pretrained(tmp_path / "plain", max_shard_size="60KB" if "shards" in form else "1GB")
    if form == "derived":
        derive(source / "m/model.safetensors", {"add": "../first"}, {"cast": "*", "to": "BF16"})
        shutil.copy(tmp_path / "plain/config.json", source / "m")
    else:
        weightfsctl("pack", tmp_path / "plain", source / "m")
    expected = logits(AUTO.from_pretrained(tmp_path / "plain"))
    aligned = mount(source) / "aligned/m"
    assert torch.equal(logits(AUTO.from_pretrained(aligned)), expected)
    for path in source / "m", aligned:
        assert torch.equal(logits(weightfs.from_pretrained(AUTO, path, device="cpu")), expected)
        for get in weightfs.load, weightfs.attach:
            assert_same(get(path, "cpu"), model.state_dict())
        assert_same(weightfs.load(path, options="io=direct"), model.state_dict())
        name = "lm_head.weight"
        part = weightfs.load(path, names=[name], slices={name: (1, 5, 9)})
        assert_same(part, {name: model.lm_head.weight[:, 5:9]})
