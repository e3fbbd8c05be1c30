"""Stock programs, for unmodified.py. This imports their libraries once, and forks for each load.

Each function prepares, and returns the call that is timed, which gives tensors by name.
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

import torch
import transformers
from loaders import in_child
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401 (it is slow to import)

with contextlib.suppress(ImportError):
    import diffusers
    from diffusers import DiTTransformer2DModel

    diffusers.logging.disable_progress_bar()

DEVICE = os.environ.get("WEIGHTFS_BENCH_DEVICE", "cuda")


def device_map(top):
    auto = AutoModelForCausalLM
    return lambda: auto.from_pretrained(top / "dense", device_map=DEVICE).state_dict()


def transformers_to(top):
    return lambda: AutoModelForCausalLM.from_pretrained(top / "dense").to(DEVICE).state_dict()


def torch_load(top):
    return lambda: torch.load(top / "pickle/model.pt", mmap=True, map_location=DEVICE)


def diffusers_to(top):
    model = DiTTransformer2DModel.from_pretrained(top / "diffusion", torch_dtype=torch.bfloat16)
    return lambda: model.to(DEVICE).state_dict()


def safetensors_load_file(top):
    files = sorted(top.glob("dense/*.safetensors"))
    return lambda: {n: t for file in files for n, t in load_file(file, device=DEVICE).items()}


def training(_):
    """A small model's steps, each with a batch of 3 MiB and labels, from pageable memory."""
    torch.manual_seed(0)
    model = torch.nn.Linear(3072, 10).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    batch, labels = torch.randn(256, 3072), torch.randint(10, (256,))

    def train(steps=500):
        for _ in range(steps):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch.to(DEVICE)), labels.to(DEVICE)).backward()
            optimizer.step()
        return model.state_dict()

    train(20)
    return train


def fingerprint(tensors):
    """A sum that every byte and its place in its tensor enter."""
    total = 0
    for _, tensor in sorted(tensors.items()):
        assert tensor.device.type == DEVICE
        words = tensor.reshape(-1).view(torch.int16)
        for part in words.split(1 << 26):
            total = (3 * total + (part.cumsum(0) * part).sum().item()) % 2**64
    return total


def measure(program, top, cores):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    torch.set_num_threads(cores)
    torch.ones(1).to(DEVICE).cpu()
    load = globals()[program](Path(top))
    start = time.perf_counter()
    tensors = load()
    torch.ones(1, device=DEVICE).cpu()
    return {"seconds": time.perf_counter() - start, "fingerprint": fingerprint(tensors)}


def serve():
    transformers.logging.disable_progress_bar()
    # Only once the child has gone, and its mappings with it, may the next load begin.
    for line in sys.stdin:
        print(json.dumps(in_child(120, measure, *json.loads(line))), flush=True)


if __name__ == "__main__":
    serve()
