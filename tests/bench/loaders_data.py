"""The checkpoints that loaders.py loads: making them, checking a load, and the page cache.

Every tensor is cut from one pool of seeded random weights, so a load is compared byte for byte with
what was written, without reading the files again.
"""

import contextlib
import ctypes
import functools
import json
import math
import mmap
import os
import random
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

POOL = 32 << 20  # elements of bf16
SHARD = 5 * 10**9  # bytes, as is usual on the Hub
MILLION_SHARD = 5000  # tensors
GROUP = 128 << 20  # elements compared at a time


@functools.cache
def pool():
    values = np.random.default_rng(0).standard_normal(POOL, np.float32) * np.float32(0.02)
    return (values.view(np.uint32) >> 16).astype(np.int16)


def llama(scale, width=3072, inner=8192, layers=28):
    """The config and shapes of Llama 3.2 3B: 6.4 GB in 254 tensors at scale 1."""
    narrow = 1024
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": width // 128,
        "num_key_value_heads": 8,
        "num_hidden_layers": max(1, round(layers * scale)),
        "vocab_size": max(256, round(128256 * scale)),
        "tie_word_embeddings": True,
    }
    layer = {
        "input_layernorm": [width],
        "self_attn.q_proj": [width, width],
        "self_attn.k_proj": [narrow, width],
        "self_attn.v_proj": [narrow, width],
        "self_attn.o_proj": [width, width],
        "post_attention_layernorm": [width],
        "mlp.gate_proj": [inner, width],
        "mlp.up_proj": [inner, width],
        "mlp.down_proj": [width, inner],
    }
    shapes = {"model.embed_tokens.weight": [config["vocab_size"], width]}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}.weight": shape for name, shape in layer.items()}
    return config, shapes | {"model.norm.weight": [width]}


def wide_llama(scale):
    """Those of Llama 3.1 8B, with tied embeddings: 15 GB in 290 tensors at scale 1."""
    return llama(scale, 4096, 14336, 32)


def mixtral(scale):
    """A mixture of eight experts, each stored by itself: 6.6 GB at scale 1."""
    width, narrow, inner, words = 2048, 512, 4096, 32000
    config = {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "dtype": "bfloat16",
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "num_hidden_layers": max(1, round(15 * scale)),
        "vocab_size": words,
    }
    layer = {"input_layernorm": [width], "post_attention_layernorm": [width]}
    layer |= {f"self_attn.{x}_proj": [narrow if x in "kv" else width, width] for x in "qkvo"}
    layer["block_sparse_moe.gate"] = [8, width]
    for expert in range(8):
        parts = {"w1": [inner, width], "w2": [width, inner], "w3": [inner, width]}
        layer |= {f"block_sparse_moe.experts.{expert}.{n}": shape for n, shape in parts.items()}
    shapes = {"lm_head.weight": [words, width], "model.embed_tokens.weight": [words, width]}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}.weight": shape for name, shape in layer.items()}
    return config, shapes | {"model.norm.weight": [width]}


class Workload:
    def __init__(self, directory, name, scale, shapes=None):
        self.name = name
        self.directory = directory / name
        self.config, self.shapes = {"experts": mixtral, "wide": wide_llama}.get(name, llama)(scale)
        self.shapes = shapes or self.shapes
        if name == "small":
            self.shapes = {f"experts.{i}.weight": [96, 256] for i in range(round(40_000 * scale))}
        if name == "million":
            numbers = (divmod(i, MILLION_SHARD) for i in range(round(10**6 * scale)))
            self.shapes = {f"model.layers.{a}.mlp.experts.{b}.weight": [32] for a, b in numbers}
        # What is loaded: one of a million, and else all.
        self.names = [list(self.shapes)[len(self.shapes) // 2]] if name == "million" else None
        self.size = 2 * sum(math.prod(self.shapes[name]) for name in self.names or self.shapes)
        chance = random.Random(name)
        self.cuts = {name: self._cuts(shape, chance) for name, shape in self.shapes.items()}
        self.shards = [[]]
        filled = 0
        for tensor, shape in self.shapes.items():
            filled += 2 * math.prod(shape)
            if filled > SHARD or (self.names and len(self.shards[-1]) == MILLION_SHARD):
                self.shards.append([])
                filled = 2 * math.prod(shape)
            self.shards[-1].append(tensor)
        count = len(self.shards)
        self.files = [
            str(self.directory / f"model-{number:05}-of-{count:05}.safetensors")
            for number in range(1, count + 1)
        ]

    @staticmethod
    def _cuts(shape, chance):
        total, most = math.prod(shape), POOL // 2
        lengths = [min(most, total - at) for at in range(0, total, most)]
        return [slice(start := chance.randrange(most), start + length) for length in lengths]

    def _header(self, names):
        header, end = {"__metadata__": {"format": "pt"}}, 0
        for name in names:
            offsets = [end, end := end + 2 * math.prod(self.shapes[name])]
            header[name] = {"dtype": "BF16", "shape": self.shapes[name], "data_offsets": offsets}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (((self.name == "misaligned") - len(text)) % 8)
        return struct.pack("<Q", len(text)) + text

    def write(self, path, names):
        # The page cache keeps a file in pieces as large as those that it was written in.
        with open(path, "wb", buffering=mmap.PAGESIZE if self.name == "paged" else 8 << 20) as file:
            file.write(self._header(names))
            for data in (pool()[cut].data.cast("B") for name in names for cut in self.cuts[name]):
                step = mmap.PAGESIZE if self.name == "paged" else len(data)
                file.writelines(data[at : at + step] for at in range(0, len(data), step))
            file.flush()
            os.fsync(file.fileno())  # writing back would compete with what is timed

    def generate(self):
        """Writes the files, unless an earlier run has. The index comes last."""
        index = self.directory / "model.safetensors.index.json"
        shards = zip(self.files, self.shards, strict=True)
        weights = {name: os.path.basename(file) for file, names in shards for name in names}
        text = json.dumps({"metadata": {"total_size": self.size}, "weight_map": weights})
        if self.name != "paged" and index.exists() and index.read_text() == text:
            return
        self.directory.mkdir(parents=True, exist_ok=True)
        for stale in [index, *self.directory.glob("model-*-of-*.safetensors")]:
            stale.unlink(missing_ok=True)
        pool()
        with ThreadPoolExecutor() as threads:
            list(threads.map(self.write, self.files, self.shards))
        if self.name not in ("small", "million"):
            (self.directory / "config.json").write_text(json.dumps(self.config))
        index.write_text(text)

    def verify(self, tensors, device):
        shapes = {name: self.shapes[name] for name in self.names or self.shapes}
        assert tensors.keys() == shapes.keys(), "the names differ"
        source = torch.from_numpy(pool()).to(device)
        found, expected, count = [], [], 0
        for left, (name, shape) in enumerate(shapes.items(), 1 - len(shapes)):
            tensor = tensors[name]
            kind = (tensor.dtype, list(tensor.shape), tensor.device)
            assert kind == (torch.bfloat16, shape, source.device), f"{name} is {kind}"
            found.append(tensor.reshape(-1))
            expected += [source[cut] for cut in self.cuts[name]]
            count += tensor.numel()
            if count >= GROUP or not left:
                same = torch.equal(torch.cat(found).view(torch.int16), torch.cat(expected))
                assert same, f"the bytes differ, at or before {name}"
                found, expected, count = [], [], 0

    def cached_part(self):
        states = np.concatenate([_page_states(file) for file in self.files])
        return np.count_nonzero(states & 1) / len(states)

    def set_cached(self, cached):
        if cached and self.cached_part() > 0.999:
            return
        with ThreadPoolExecutor() as threads:
            list(threads.map(_read if cached else _drop, self.files))
        if abs((part := self.cached_part()) - cached) > 0.01:
            raise OSError(f"{part:.0%} of {self.directory} is in the page cache")

    @contextlib.contextmanager
    def kept_cached(self):
        """Locked there if that is allowed, since some virtual machines evict idle pages."""
        mappings = []
        for file in self.files:
            _read(file)
            mappings.append(mapping := np.memmap(file, mode="r"))
            ctypes.CDLL(None).mlock(*map(ctypes.c_size_t, (mapping.ctypes.data, mapping.size)))
        del mapping
        self.set_cached(True)
        yield
        mappings.clear()


class Packed(Workload):
    """The dense one, packed by the program CTL."""

    def __init__(self, directory, scale, ctl):
        super().__init__(directory / "packed", "dense", scale)
        self.name, self.files = "packed", [f"{file}.packed" for file in self.files]
        self.original, self.ctl = Workload(directory, "dense", scale), ctl

    def generate(self):
        self.original.generate()
        newest = os.path.getmtime(self.original.files[-1])
        if not os.path.exists(self.files[-1]) or os.path.getmtime(self.files[-1]) < newest:
            shutil.rmtree(self.directory, ignore_errors=True)
            self.directory.parent.mkdir(exist_ok=True)
            subprocess.run([self.ctl, "pack", self.original.directory, self.directory], check=True)


def _page_states(path):
    states = np.zeros(-(-os.path.getsize(path) // mmap.PAGESIZE), np.uint8)
    mapping = np.memmap(path, mode="r")
    arguments = map(ctypes.c_size_t, (mapping.ctypes.data, mapping.size, states.ctypes.data))
    if ctypes.CDLL(None, use_errno=True).mincore(*arguments):
        raise OSError(ctypes.get_errno(), "mincore failed", path)
    return states


def _read(path):
    buffer = bytearray(16 << 20)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def _drop(path):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
