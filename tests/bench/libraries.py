#!/usr/bin/env python3
"""Times sentence-transformers, timm, ONNX Runtime and llama.cpp with and without `weightfsctl run`.

Each run is a new process. It prints the seconds of the whole program and of its load, what the load
itself had to read from the disk, and the share of the weights that lie in a mapping of their file
before they go to the device, which is what `run` can accelerate. All ways must give one output.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
import zlib
from pathlib import Path

from loaders import CTL, program_environment

# Each defines load(), which returns the model, and use(model), which returns an array.
SENTENCE_TRANSFORMERS = """
from sentence_transformers import SentenceTransformer
def load(): return note_mapped(SentenceTransformer(path, device="cpu")).to(device)
def use(model): return model.encode(["The capital of France is"])
"""
TIMM = """
import timm, torch
def use(model): return model.eval()(torch.ones(1, 3, 64, 64, device=device)).detach().cpu().numpy()
def create(**more): return timm.create_model(f"local-dir:{path}", **more)
"""
TIMM_STOCK = TIMM + "def load(): return note_mapped(create(pretrained=True)).to(device)"
TIMM_ON_DEVICE = f"""{TIMM}
def load():
    with torch.device(device):
        return create(pretrained=True)
"""
TIMM_ASSIGNED = f"""{TIMM}
import weightfs
def load():
    with torch.device("meta"):
        model = create(pretrained=False)
    model.load_state_dict(weightfs.load(path, device), assign=True)
    return model
"""
ONNX_RUNTIME = """
import numpy, onnxruntime
providers = ["CPUExecutionProvider" if device == "cpu" else "CUDAExecutionProvider"]
def load(): return onnxruntime.InferenceSession(path, providers=providers)
def use(model):
    return model.run(None, {i.name: numpy.ones((1, 8), numpy.int64) for i in model.get_inputs()})[0]
"""
PROGRAM = """
import json, resource, sys, time, zlib
path, device = sys.argv[1:]
found = {{}}
def note_mapped(model):
    rows = [line.split() for line in open("/proc/self/maps") if " /" in line]
    spans = [range(*(int(end, 16) for end in row[0].split("-"))) for row in rows]
    tensors = list(model.parameters())
    inside = sum(t.nbytes for t in tensors if any(t.data_ptr() in span for span in spans))
    found["mapped"] = inside / sum(t.nbytes for t in tensors)
    return model
{}
if device != "cpu" and "torch" in sys.modules:
    sys.modules["torch"].zeros(1, device=device)
began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF)
output = use(load())
found["load"] = time.perf_counter() - began
found["read"] = (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before.ru_inblock) * 512
print(json.dumps(found | {{"output": zlib.crc32(output.tobytes())}}))
"""
RUN = [CTL, "run", "--"]


def ways(arguments):
    """Yields a library's name, its model, and a command for each way."""

    def python(code, path):
        return [sys.executable, "-c", PROGRAM.format(code), path, arguments.device]

    def both(command):
        return {"stock": command, "run": [*RUN, *command]}

    if path := arguments.sentence_transformers:
        yield "sentence-transformers", path, both(python(SENTENCE_TRANSFORMERS, path))
    if path := arguments.timm:
        others = {
            "run, built on the device": [*RUN, *python(TIMM_ON_DEVICE, path)],
            "weightfs.load": python(TIMM_ASSIGNED, path),
        }
        yield "timm", path, both(python(TIMM_STOCK, path)) | others
    if path := arguments.onnx:
        yield "ONNX Runtime", path, both(python(ONNX_RUNTIME, path))
    if path := arguments.gguf:
        layers = "0" if arguments.device == "cpu" else "999"
        yield "llama.cpp", path, both(["llama-simple", "-m", path, "-n", "1", "-ngl", layers, "Hi"])


def uncache(model):
    for path in filter(Path.is_file, [model, *model.rglob("*")]):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(command, environment):
    began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, env=environment, capture_output=True, check=False)
    if done.returncode:
        sys.exit(done.stderr.decode(errors="replace"))
    found = {"whole": time.perf_counter() - began, "output": zlib.crc32(done.stdout)}
    # A Python program has figures of its own, which leave out its imports.
    found["read"] = (
        resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - before.ru_inblock
    ) * 512
    return found | (json.loads(done.stdout) if sys.executable in command else {})


def median(runs, key, unit):
    return f"{statistics.median(run[key] for run in runs) / unit:.2f}" if key in runs[0] else "-"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentence-transformers", type=Path, help="a model's directory")
    parser.add_argument("--timm", type=Path, help="a model's directory")
    parser.add_argument("--onnx", type=Path, help="a text encoder's .onnx file")
    parser.add_argument("--gguf", type=Path, help="a file for llama-simple, which is on PATH")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--cold", action="store_true", help="drop the model from the page cache")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    columns = {"whole": 1, "load": 1, "read": 1 << 20, "mapped": 1}
    print("library, way: whole s, load and first output s, read MiB, mapped share")
    with program_environment() as environment:
        for library, model, commands in ways(arguments):
            expected = measure(commands["stock"], environment)["output"]
            found = {way: [] for way in commands}
            for way in [*commands] * arguments.runs:
                if arguments.cold:
                    uncache(model)
                found[way].append(measure(commands[way], environment))
                assert found[way][-1]["output"] == expected, f"{library}, {way}: another output"
            for way, runs in found.items():
                figures = ", ".join(median(runs, *column) for column in columns.items())
                print(f"{library}, {way}: {figures}", flush=True)


if __name__ == "__main__":
    main()
