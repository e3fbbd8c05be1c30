"""The loaders that loaders.py compares.

Each function does its imports and set-up, and returns the call that is timed. A peer has several
settings, of which the fastest counts.
"""

import contextlib
import json
import os
import threading
from functools import partial
from pathlib import Path
from typing import NamedTuple


class Task(NamedTuple):
    files: list  # the shards
    directory: str
    mounted: str | None  # the same directory in a mount
    device: str
    cached: bool
    names: list | None  # or all
    cores: int

    def needed_files(self):
        """No peer reads an index, so its user has to."""
        if not self.names:
            return self.files
        index = json.loads(Path(self.directory, "model.safetensors.index.json").read_bytes())
        return list({f"{self.directory}/{index['weight_map'][name]}" for name in self.names})


def weightfs_load(task, mounted=False, tuning="", **arguments):
    import weightfs

    os.environ["WEIGHTFS_TUNING"] = tuning
    path = task.mounted if mounted else task.directory
    return lambda: weightfs.load(path, task.device, names=task.names, **arguments)


def weightfs_attach(task):
    import weightfs

    return lambda: weightfs.attach(task.mounted, task.device, names=task.names)


def safetensors(task):
    from safetensors import safe_open

    def load():
        tensors = {}
        for file in task.needed_files():
            with safe_open(file, "pt", task.device) as opened:
                tensors |= {name: opened.get_tensor(name) for name in task.names or opened.keys()}
        return tensors

    return load


def prefetch(task, threads, together):
    """Of safetensors 0.9: one file after another, or all at once."""
    from safetensors import safe_open

    def start(stack, file):
        opened = stack.enter_context(safe_open(file, "pt", task.device))
        plan = task.names and dict.fromkeys(task.names)
        return stack.enter_context(opened.prefetch(plan, threads=threads or task.cores))

    def load():
        with contextlib.ExitStack() as stack:
            loaders = (start(stack, file) for file in task.needed_files())
            return dict(pair for each in (list(loaders) if together else loaders) for pair in each)

    return load


def instanttensor(task, mmap):
    """All files in one call; buffered I/O for repeated loads, and its default otherwise."""
    from instanttensor import Backend, BackendPolicy, safe_open

    settings = {"backend": BackendPolicy.BUFFERED if task.cached else None}
    if mmap:
        settings = {"backend": Backend.MMAP, "concurrency": task.cores}
    if task.names:
        settings |= {"tensor_filter": task.names, "tensor_name_match_mode": "exact"}

    def load():
        with safe_open(task.needed_files(), "pt", task.device, **settings) as opened:
            return dict(opened.tensors())

    return load


def fastsafetensors(task, threads):
    """Without GPUDirect Storage; O_DIRECT, its default, only for files that are not cached."""
    os.environ["FASTSAFETENSORS_ODIRECT"] = "0" if task.cached else "1"
    from fastsafetensors import SafeTensorsFileLoader

    def load():
        most = threads or task.cores
        loader = SafeTensorsFileLoader(None, task.device, nogds=True, max_threads=most)
        loader.add_filenames({0: task.needed_files()})
        buffer = loader.copy_files_to_device()
        return {name: buffer.get_tensor(name) for name in task.names or loader.get_keys()}

    return load


def simple_loop(task):
    """Whole files of BF16 into one buffer each, of which the tensors are views."""
    import loaders_loop
    import torch

    if task.device == "cpu":
        raise ValueError("it needs a GPU")

    def load():
        tensors, places = {}, {}
        for file in task.needed_files():
            with open(file, "rb") as opened:
                header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
                start = opened.tell()
            shift = -start % 256
            size = shift + os.path.getsize(file)
            buffer = torch.empty(size, dtype=torch.uint8, device=task.device)
            places[file] = buffer.data_ptr() + shift
            data = buffer[shift + start :]
            for name in task.names or header.keys() - {"__metadata__"}:
                part = data[slice(*header[name]["data_offsets"])]
                tensors[name] = part.view(torch.bfloat16).view(header[name]["shape"])
        # Soon enough to count as its CPU time, as with weightfs.
        release = loaders_loop.upload(places, task.cores)
        threading.Timer(0.05, release).start()
        return tensors

    return load


LOADERS = {
    "weightfs": {"": weightfs_load},
    "weightfs-mount": {"": partial(weightfs_load, mounted=True)},
    "weightfs-slabs": {"": partial(weightfs_load, own_storage=False)},
    "weightfs-attach": {"": weightfs_attach},
    "simple-loop": {"": simple_loop},
    "safetensors": {"": safetensors},
    "safetensors-prefetch": {
        "16 threads": partial(prefetch, threads=16, together=False),
        "a thread a core": partial(prefetch, threads=None, together=False),
        "8 threads a file, all at once": partial(prefetch, threads=8, together=True),
    },
    "instanttensor": {
        "its own choice": partial(instanttensor, mmap=False),
        "mmap, a thread a core": partial(instanttensor, mmap=True),
    },
    "fastsafetensors": {
        "16 threads": partial(fastsafetensors, threads=16),
        "a thread a core": partial(fastsafetensors, threads=None),
    },
}
PACKAGES = ["torch", "transformers", "safetensors", "instanttensor", "fastsafetensors"]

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
