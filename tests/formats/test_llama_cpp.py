"""A real model that llama.cpp quantises and runs. Its programs must be on PATH."""

import json
import re
import shutil
import subprocess

import pytest

gguf = pytest.importorskip("gguf")
import numpy as np  # noqa: E402
from derivations import derive  # noqa: E402
from oracles import load_npy  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

pytestmark = pytest.mark.skipif(
    not (shutil.which("llama-quantize") and shutil.which("llama-simple")),
    reason="llama.cpp's programs are not on PATH",
)

NAMES = {
    "model.embed_tokens": "token_embd", "model.norm": "output_norm", "model.layers": "blk",
    "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output", "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}  # fmt: skip


def describe(writer, config, tokenizer):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


@pytest.fixture(scope="module")
def unquantised(hub_model, tmp_path_factory):
    files = ("config.json", "tokenizer.json", "model.safetensors")
    snapshot = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct", files)
    config, tokenizer = (json.loads((snapshot / name).read_text()) for name in files[:2])
    path = tmp_path_factory.mktemp("llama") / "f16.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    describe(writer, config, tokenizer["model"])
    head = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in load_file(snapshot / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
            tensor = tensor.reshape(-1, 2, head // 2, tensor.shape[1]).swapaxes(1, 2).flatten(0, 2)
        for theirs, ours in NAMES.items():
            name = name.replace(theirs, ours)
        writer.add_tensor(name, (tensor.half() if tensor.ndim > 1 else tensor.float()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def run(*command):
    return subprocess.run(
        command, check=True, capture_output=True, text=True, errors="replace"
    ).stdout


@pytest.mark.unsanitized("it spends its time in llama.cpp")
def test_a_quantised_model_dequantises_as_gguf_does_and_runs_from_aligned(
    unquantised, source, mount, weightfsctl
):
    # Only ffn_down has rows of whole 256-element blocks, so each layer's gets another type.
    wide = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]
    narrow = ["Q4_0", "Q4_1", "Q5_1", "IQ4_NL"]
    choices = [rf"blk\.{20 + i}\.ffn_down={kind}" for i, kind in enumerate(wide + narrow)]
    options = [word for choice in choices for word in ("--tensor-type", choice)]
    run("llama-quantize", *options, unquantised, source / "m.gguf", "Q4_K_M", "2")

    mounted, fresh = mount(source), mount(source)
    tensors = gguf.GGUFReader(source / "m.gguf").tensors
    assert {t.tensor_type.name for t in tensors} >= {*wide, *narrow, "Q5_0", "Q8_0"}
    for t in tensors:
        expected = gguf.dequantize(t.data, t.tensor_type).view(np.uint32)
        assert np.array_equal(load_npy(mounted, "m.gguf", t.name).view(np.uint32), expected), t.name

    prompt = ["-n", "6", "The capital of France is"]
    answer = run("llama-simple", "-m", fresh / "aligned/m.gguf", *prompt)
    status = json.loads(weightfsctl("status", "--json", fresh).stdout)
    # With passthrough no page goes through the daemon, and so none is cached twice.
    assert (status["counters"]["reads"] == 0) == status["read_path"].startswith("passthrough")
    assert "Paris" in answer
    assert answer == run("llama-simple", "-m", source / "m.gguf", *prompt)


def test_a_cast_model_runs_and_says_its_type(unquantised, source, mount, weightfsctl, tmp_path):
    (source / "m.gguf").symlink_to(unquantised)
    edit = derive(source / "e.gguf", {"add": "m.gguf"}, {"cast": "*.weight", "to": "BF16"})
    weightfsctl("export", edit, tmp_path / "out.gguf")
    for path in tmp_path / "out.gguf", mount(source) / "aligned/e.gguf":
        command = ["llama-simple", "-m", path, "-n", "2", "The capital of France is"]
        result = subprocess.run(
            command, check=True, capture_output=True, text=True, errors="replace"
        )
        assert "Paris" in result.stdout
        assert re.search(r"file type\s*= BF16\n", result.stderr)


def test_a_replaced_chat_template_is_used_from_aligned_and_from_exported_splits(
    unquantised, source, mount, weightfsctl, tmp_path
):
    (source / "m.gguf").symlink_to(unquantised)
    template = "{% for m in messages %}The capital of {{ m.content }} is{% endfor %}"
    steps = {"add": "m.gguf"}, {"metadata": {"tokenizer.chat_template": template}}
    weightfsctl(
        "export", "--shard-size", "200M", derive(source / "e.gguf", *steps), tmp_path / "s.gguf"
    )
    chat = ["--jinja", "--conversation", "--single-turn", "--temp", "0", "-n", "3", "-p", "France"]
    for path in mount(source) / "aligned/e.gguf", tmp_path / "s-00001-of-00002.gguf":
        assert "The capital of France is Paris" in run("llama-completion", "-m", path, *chat)
