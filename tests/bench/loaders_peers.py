"""The loaders that loaders.py compares.

Each function does its imports and set-up, and returns the call that is timed.
"""

import functools
import os
from typing import NamedTuple


class Task(NamedTuple):
    files: list  # the shards
    directory: str
    mounted: str | None  # the same directory in a mount
    device: str
    cached: bool


def weightfs_mount(task):
    import weightfs

    return lambda: weightfs.load(task.mounted, task.device)


def weightfs_alone(task):
    import weightfs

    return lambda: weightfs.load(task.directory, task.device)


def weightfs_attach(task):
    import weightfs

    return lambda: weightfs.attach(task.mounted, task.device)


def safetensors(task, backend):
    from safetensors.torch import load_file

    def load():
        shards = [load_file(file, task.device, backend=backend) for file in task.files]
        return {name: tensor for shard in shards for name, tensor in shard.items()}

    return load


def instanttensor(task):
    """All files in one call; buffered I/O for repeated loads, and its default otherwise."""
    from instanttensor import BackendPolicy, safe_open

    backend = BackendPolicy.BUFFERED if task.cached else None

    def load():
        with safe_open(task.files, framework="pt", device=task.device, backend=backend) as opened:
            return dict(opened.tensors())

    return load


def fastsafetensors(task):
    """Without GPUDirect Storage; O_DIRECT, its default, only for files that are not cached."""
    os.environ["FASTSAFETENSORS_ODIRECT"] = "0" if task.cached else "1"
    from fastsafetensors import fastsafe_open

    def load():
        with fastsafe_open(task.files, device=task.device, nogds=True) as opened:
            return {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118

    return load


def runai(task):
    """All files in one call, streamed to the device."""
    from runai_model_streamer import SafetensorsStreamer

    def load():
        with SafetensorsStreamer() as streamer:
            streamer.stream_files(task.files, device=task.device)
            return dict(streamer.get_tensors())

    return load


LOADERS = {
    "weightfs-mount": weightfs_mount,
    "weightfs": weightfs_alone,
    "weightfs-attach": weightfs_attach,
    "safetensors": functools.partial(safetensors, backend="mmap"),
    "safetensors-pread": functools.partial(safetensors, backend="pread"),
    "instanttensor": instanttensor,
    "fastsafetensors": fastsafetensors,
    "runai-model-streamer": runai,
}
PACKAGES = [
    "torch",
    "transformers",
    "safetensors",
    "instanttensor",
    "fastsafetensors",
    "runai-model-streamer",
]

# A whole program, from its start to its first token: PATH DEVICE HOW. It prints the clock, which
# all processes share, after its imports, with the model, and with the token.
FIRST_TOKEN = """
import sys, time
import torch, weightfs
from transformers import AutoModelForCausalLM as Auto, LlamaForCausalLM

path, device, how = sys.argv[1:]
imported = time.monotonic()
if how == "transformers":
    model = Auto.from_pretrained(path, device_map=device)
else:
    model = weightfs.from_pretrained(Auto, path, device, shared=how == "weightfs-attach")
loaded = time.monotonic()
with torch.no_grad():
    token = model(torch.arange(16, device=device)[None]).logits[0, -1].argmax().item()
print(imported, loaded, time.monotonic(), token)
"""
