"""tiny_llama.py DIRECTORY: writes the files that the guides in docs/guides use."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from stwriter import Tensor, write

WIDTH, HEADS, KV_HEADS = 64, 4, 2
HEAD = WIDTH // HEADS
LAYER = "model.layers.0."
SHAPES = {
    "model.embed_tokens": (96, WIDTH),
    "lm_head": (96, WIDTH),
    **{f"{LAYER}self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qo"},
    **{f"{LAYER}self_attn.{name}_proj": (KV_HEADS * HEAD, WIDTH) for name in "kv"},
    **{f"{LAYER}mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")},
    **{f"{LAYER}{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")},
    "model.norm": (WIDTH,),
}


def save(path, arrays):
    write(
        path, {f"{name}.weight": Tensor("F32", a.shape, a.tobytes()) for name, a in arrays.items()}
    )


def with_halves_interleaved(array):
    rows = range(len(array))
    return array[[r // HEAD * HEAD + r % HEAD // 2 + r % 2 * HEAD // 2 for r in rows]]


def convert(path, arrays):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    writer = gguf.GGUFWriter(path, "llama")
    for name, array in arrays.items():
        if name.endswith(("q_proj", "k_proj")):
            array = with_halves_interleaved(array)
        kind = gguf.GGMLQuantizationType["Q8_0" if array.ndim > 1 else "F32"]
        writer.add_tensor(f"{names[name]}.weight", gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


models = Path(sys.argv[1])
chance = np.random.default_rng(0)
base = {name: chance.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
save(models / "base/model.safetensors", base)
save(models / "tuned/model.safetensors", base | {f"{LAYER}mlp.up_proj": base["lm_head"][:WIDTH]})
convert(models / "base/model-q8_0.gguf", base)
config = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
(models / "base/config.json").write_text(json.dumps(config))
