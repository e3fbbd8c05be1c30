#!/usr/bin/env python3
"""Times stock programs from exec to their first result, with and without `weightfsctl run`.

Cold means that the model is not in the page cache; Python's own files always are. The wait runs
from the end of the imports until the model is on the GPU. On the processor it runs until the
result, since the libraries only map the weights there, and read them as they compute.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from loaders import CTL, measure_disk, program_environment
from loaders_data import Workload

# Each takes MODEL and DEVICE, and prints the clock, which all processes share, after its imports,
# with the model and with the result; and then a digest of that.
TRANSFORMERS = """
import hashlib, sys, time
import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM

path, device = sys.argv[1:]
imported = time.monotonic()
model = AutoModelForCausalLM.from_pretrained(path, device_map=device)
loaded = time.monotonic()
with torch.no_grad():
    result = model(torch.arange(4, device=device)[None]).logits[0, -1].float().cpu().numpy()
print(imported, loaded, time.monotonic(), hashlib.sha256(result.tobytes()).hexdigest())
"""
DIFFUSERS = """
import hashlib, sys, time
import torch
from diffusers import AutoencoderKL, DDIMScheduler, DiTPipeline, DiTTransformer2DModel

path, device = sys.argv[1:]
imported = time.monotonic()
pipeline = DiTPipeline.from_pretrained(path, torch_dtype=torch.bfloat16).to(device)
loaded = time.monotonic()
settings = {"guidance_scale": 1, "num_inference_steps": 1, "output_type": "np"}
result = pipeline([0], generator=torch.manual_seed(0), **settings).images
print(imported, loaded, time.monotonic(), hashlib.sha256(result.tobytes()).hexdigest())
"""
WAYS = {"stock": [], "run": [CTL, "run", "--"]}
CASES = [(state, way) for state in ("cold", "warm") for way in WAYS]
# The bytes of a layer of each model, and of the language model at scale 1.
DIFFUSION_LAYER = 162e6
DENSE = 6.43e9


def language_model(directory, size):
    workload = Workload(directory, "dense", size / DENSE)
    workload.generate()
    return workload.directory, workload


def diffusion_pipeline(directory, size):
    """The transformer has nearly all the bytes, and draws a picture of 4 by 4."""
    from diffusers import AutoencoderKL, DDIMScheduler, DiTTransformer2DModel

    top = directory / "pipeline"
    shape = {"num_attention_heads": 16, "attention_head_dim": 128, "sample_size": 4}
    shape["out_channels"] = 4
    with torch.device("meta"):
        model = DiTTransformer2DModel(num_layers=max(1, round(size / DIFFUSION_LAYER)), **shape)
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    workload = Workload(top, "transformer", 1, shapes)
    workload.files = [str(workload.directory / "diffusion_pytorch_model.safetensors")]
    model.save_config(workload.directory)
    workload.write(workload.files[0], shapes)
    torch.manual_seed(0)
    AutoencoderKL().save_pretrained(top / "vae")
    DDIMScheduler().save_pretrained(top / "scheduler")
    parts = {"transformer": type(model), "vae": AutoencoderKL, "scheduler": DDIMScheduler}
    index = {name: ["diffusers", kind.__name__] for name, kind in parts.items()}
    (top / "model_index.json").write_text(json.dumps(index | {"_class_name": "DiTPipeline"}))
    return top, workload


PROGRAMS = {
    "transformers": (TRANSFORMERS, language_model),
    "diffusers": (DIFFUSERS, diffusion_pipeline),
}


def measure(command, environment):
    start = time.monotonic()
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    *clocks, digest = done.stdout.split()[-4:]
    imported, loaded, answered = map(float, clocks)
    wait = (answered if command[-1] == "cpu" else loaded) - imported
    return {"imports": imported - start, "wait": wait, "total": answered - start, "digest": digest}


def compare(name, arguments, environment):
    """The medians of each case. The cases take turns, in an order that changes."""
    script, generate = PROGRAMS[name]
    path, workload = generate(arguments.directory, arguments.gigabytes * 1e9)
    command = [sys.executable, "-c", script, path, arguments.device]
    expected = measure(command, environment)["digest"]  # which also compiles the libraries
    runs = {case: [] for case in CASES}
    chance = random.Random(0)
    for _ in range(arguments.runs):
        for state, way in chance.sample(CASES, len(CASES)):
            # What the last program left may be in pages of another size than a read gives.
            workload.set_cached(False)
            with workload.kept_cached() if state == "warm" else contextlib.nullcontext():
                runs[state, way].append(measure([*WAYS[way], *command], environment))
            assert runs[state, way][-1]["digest"] == expected, f"{name}: the results differ"
    workload.set_cached(False)
    disk = measure_disk(workload)
    reading = disk.get("error") or f"the disk alone takes {disk['seconds']:.2f} s"
    print(f"\n{name} on {arguments.device}, {workload.size / 1e9:.2f} GB; {reading}\n")
    return runs


def print_tables(runs):
    def median(state, way, figure):
        return statistics.median(run[figure] for run in runs[state, way])

    print("| | imports s | wait s | its range | from exec to the first result s |")
    print("| --- " * 5 + "|")
    for case in CASES:
        imports, wait, total = (median(*case, figure) for figure in ("imports", "wait", "total"))
        waits = [run["wait"] for run in runs[case]]
        spread = f"{min(waits):.2f} to {max(waits):.2f}"
        print(f"| {': '.join(case)} | {imports:.2f} | {wait:.2f} | {spread} | {total:.2f} |")
    ratios = {
        "the cold wait, stock over run": ("cold", "stock", "wait"),
        "the wait under run, warm over cold": ("warm", "run", "wait"),
        "cold, from exec to the first result, stock over run": ("cold", "stock", "total"),
    }
    print("\n| ratio | |\n| --- | --- |")
    for title, above in ratios.items():
        print(f"| {title} | {median(*above) / median('cold', 'run', above[2]):.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("directory", type=lambda path: Path(path).resolve(), help="where the models are generated")
    add("--gigabytes", type=float, default=15, help="of each model, roughly (15)")
    add("--device", default="cuda:0")
    add("--only", nargs="+", choices=PROGRAMS, default=list(PROGRAMS), help="these programs")
    add("--runs", type=int, default=3, help="for each median (3)")
    arguments = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores, Linux {os.uname().release}")
    with program_environment() as environment:
        for name in arguments.only:
            print_tables(compare(name, arguments, environment))


if __name__ == "__main__":
    main()
