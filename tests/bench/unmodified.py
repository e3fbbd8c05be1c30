#!/usr/bin/env python3
"""Times stock programs with and without `weightfsctl run`, in turns, and compares their tensors.

Each load is the first of a new process, which has made its imports and its CUDA context.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from loaders import BUILD, CTL, control, in_child, measure_disk, measure_link, mounted, name_gpu
from loaders_data import Packed, Workload

RUN = [CTL, "run", "-v", "--"]
PROGRAMS = Path(__file__).with_name("unmodified_programs.py")
# Each program's least gain. The last two are C, with a piece of so many MiB for each call.
TARGETS = {
    "device_map": 4,
    "transformers_to": 4,
    "torch_load": 4,
    "diffusers_to": 4,
    "safetensors_load_file": 5,
    "training": 0.98,
    "c_32": None,
    "c_100000": None,
}
CASES = ["", "4", ":aligned", ":packed", ":cold"]
# The others have files of their own, which stay cached.
DENSE = {"device_map", "safetensors_load_file"}


def generate_pickle(dense, directory):
    from safetensors.torch import load_file

    tensors = {name: tensor for file in dense.files for name, tensor in load_file(file).items()}
    torch.save(tensors, directory / "model.pt")


def generate_diffusion(dense, directory):
    from diffusers import DiTTransformer2DModel

    layers = max(1, round(dense.size / 152e6))
    with torch.device("meta"):
        model = DiTTransformer2DModel(
            num_attention_heads=16, attention_head_dim=128, num_layers=layers
        )
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    workload = Workload(directory.parent, directory.name, 1, shapes)
    workload.write(directory / "diffusion_pytorch_model.safetensors", shapes)
    model.save_config(directory)


def generate_gguf(dense, directory):
    """One tensor of BF16, which holds the dense model's files."""
    size = sum(map(os.path.getsize, dense.files)) // 2
    header = b"GGUF" + struct.pack("<IQQQ1sIQIQ", 3, 1, 0, 1, b"w", 1, size, 30, 0)
    with (directory / "model.gguf").open("wb") as file:
        file.write(header.ljust(64, b"\0"))
        for shard in dense.files:
            with open(shard, "rb") as source:
                shutil.copyfileobj(source, file, 8 << 20)


def generate(top, scale, programs):
    dense = Workload(top, "dense", scale)
    dense.generate()
    makers = {"torch_load": generate_pickle, "diffusers_to": generate_diffusion}
    makers |= {name: generate_gguf for name in TARGETS if name.startswith("c_")}

    def make(maker):
        directory = top / maker.__name__.removeprefix("generate_")
        if not directory.exists():
            directory.mkdir()
            maker(dense, directory)

    with ThreadPoolExecutor() as threads:
        list(threads.map(make, {makers[name] for name in programs if name in makers}))
    os.sync()
    return dense


class Way:
    """With or without `run`."""

    def __init__(self, stack, prefix):
        self.prefix = prefix
        command = [*prefix, sys.executable, PROGRAMS]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.server = stack.enter_context(subprocess.Popen(command, **pipes))

    def measure(self, program, top, cores):
        if not program.startswith("c_"):
            print(json.dumps([program, str(top), cores]), file=self.server.stdin, flush=True)
            return json.loads(self.server.stdout.readline())
        piece = str(int(program[2:]) << 20)
        command = [
            *self.prefix,
            BUILD / "tests/bench/bench-mapping",
            top / "gguf/model.gguf",
            piece,
        ]
        confine = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))]
        done = subprocess.run([*confine, *command], capture_output=True, text=True, check=False)
        return {"error": done.stderr} if done.returncode else {"seconds": float(done.stdout)}


def applies(program, case):
    return (
        program in DENSE if case.endswith(("cold", "packed")) else program != "training" or not case
    )


def compare(arguments, ways, dense, mount, program, case):
    cores, _, state = case.partition(":")
    cores = int(cores or len(os.sched_getaffinity(0)))
    tops = {"aligned": Path(mount, "aligned"), "packed": Path(mount, "aligned/packed")}
    top = tops.get(state, arguments.directory)
    if state == "packed":
        packed = Packed(arguments.directory, arguments.scale, CTL)
        packed.generate()
        packed.set_cached(True)
    served = control("status", mount)["counters"]["read_bytes"]
    results = [[], []]
    for turn in range(arguments.runs):
        for n in range(turn >= arguments.stock_runs, 2):
            dense.set_cached(state != "cold")
            # Without `run`, reading through the mount would be a slower baseline.
            results[n].append(ways[n].measure(program, top if n else arguments.directory, cores))
    runs = results[0] + results[1]
    if errors := [run["error"] for run in runs if "error" in run]:
        return [program, cores, state, f"did not run: {errors[0]}"]
    assert len({run.get("fingerprint") for run in runs}) == 1, f"{program}: the tensors differ"
    stock, ours = (statistics.median(run["seconds"] for run in each) for each in results)
    served = control("status", mount)["counters"]["read_bytes"] - served
    figures = [f"{stock:.3f}", f"{ours:.3f}", f"{stock / ours:.2f}", TARGETS[program] or ""]
    return [program, cores, state, *figures, f"{served / 2**20:.0f}"]


def start_up():
    """Without `run` and with it, in turns."""

    def once(prefix):
        start = time.perf_counter()
        subprocess.run([*prefix, sys.executable, "-c", ""], check=True)
        return time.perf_counter() - start

    turns = [(once([]), once([CTL, "run", "--"])) for _ in range(25)]
    return map(statistics.median, zip(*turns, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("directory", type=lambda path: Path(path).resolve(), help="for 31 GB of checkpoints")
    add("--only", nargs="+", choices=TARGETS, default=list(TARGETS), help="these programs")
    add(
        "--cases",
        nargs="+",
        default=CASES,
        metavar="CORES[:aligned|packed|cold]",
        help="'' is all cores",
    )
    add("--runs", type=int, default=3, help="for each median (3)")
    add("--stock-runs", type=int, default=3, help="the same without `run`, if that is fewer")
    add("--scale", type=float, default=1, help="of the checkpoints, for a trial (1)")
    arguments = parser.parse_args()
    device = os.environ.get("WEIGHTFS_BENCH_DEVICE", "cuda")
    # Or an import that asks whether there is a GPU would leave a forked child unable to use it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    with contextlib.ExitStack() as stack:
        ways = [Way(stack, prefix) for prefix in ([], RUN)]
        dense = generate(arguments.directory, arguments.scale, arguments.only)
        print(
            in_child(60, name_gpu, device), "link:", in_child(60, measure_link, device, dense.size)
        )
        mount = stack.enter_context(mounted(arguments.directory, None))
        print("| program | cores | files | stock s | run s | gain | target | MiB through FUSE |")
        print("| --- " * 8 + "|")
        for case in arguments.cases:
            for program in (name for name in arguments.only if applies(name, case)):
                cells = compare(arguments, ways, dense, mount, program, case)
                print("|", " | ".join(map(str, cells)), "|", flush=True)
            if case.endswith("cold"):
                dense.set_cached(False)
                print("disk:", measure_disk(dense))
        print("Python starts in {:.4f} s, and under run in {:.4f} s".format(*start_up()))


if __name__ == "__main__":
    main()
