#!/usr/bin/env python3
"""Starts three replicas of a stock transformers program: alone, under `run`, and with --share.

Each starts when the one before has its model, which is in the page cache. The wait runs from the
end of the imports until the model is on the GPU. Memory is what the whole GPU has in use, less the
replicas' CUDA contexts, in copies of the weights. The peak is the most while the first one loads.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
from loaders import CTL, own_service, program_environment
from loaders_data import Workload

# It answers each line of its stdin with the tokens a second of one generation, a digest, and the
# memory that torch has reserved.
PROGRAM = """
import hashlib, json, sys, time
import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM, MixtralForCausalLM

torch.zeros(1, device="cuda")
imported = time.monotonic()
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map="cuda")
torch.cuda.synchronize()
print(json.dumps(time.monotonic() - imported), flush=True)
for line in sys.stdin:
    count, words = int(line), torch.arange(1, 5, device="cuda")[None]
    settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    start = time.monotonic()
    made = model.generate(words, output_logits=True, return_dict_in_generate=True, **settings)
    logits = torch.cat(made.logits).float().cpu().numpy()
    speed = count / (time.monotonic() - start)
    digest = hashlib.sha256(logits.tobytes()).hexdigest()
    print(json.dumps([speed, digest, torch.cuda.memory_reserved()]), flush=True)
"""
WAYS = {"stock": [], "run": [CTL, "run", "--"], "run --share": [CTL, "run", "-v", "--share", "--"]}
# The bytes of each model at scale 1.
MODELS = {"dense": 6.43e9, "experts": 6.6e9}
REPLICAS = 3


def used():
    free, total = torch.cuda.mem_get_info()
    return total - free


@contextlib.contextmanager
def watching(peaks):
    ended = threading.Event()

    def watch():
        while not ended.wait(0.002):
            peaks.append(used())

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def answer(process):
    return json.loads(process.stdout.readline() or sys.exit(f"{process.args[0]} has failed"))


def generate(process, tokens):
    print(tokens, file=process.stdin, flush=True)
    return answer(process)


def measure(way, workload, arguments, environment):
    with own_service(), contextlib.ExitStack() as stack:
        environment = environment | {"WEIGHTFS_SOCKET": os.environ["WEIGHTFS_SOCKET"]}
        command = [*WAYS[way], sys.executable, "-c", PROGRAM, workload.directory]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        before, peaks, waits, reserved = used(), [], [], 0
        for number in range(REPLICAS):
            with watching(peaks) if number == 0 else contextlib.nullcontext():
                process = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
                waits.append(answer(process))
            reserved += generate(process, arguments.tokens)[2]
        found = {"waits": waits, "peak": max(peaks) - before, "used": used() - before}
        runs = [generate(process, arguments.tokens) for _ in range(arguments.runs)]
    time.sleep(1)  # until the driver has the memory back
    speed = statistics.median(run[0] for run in runs)
    return found | {"speed": speed, "digest": runs[0][1], "reserved": reserved}


def compare(name, arguments, environment):
    workload = Workload(arguments.directory, name, arguments.gigabytes * 1e9 / MODELS[name])
    workload.generate()
    with workload.kept_cached():
        found = {way: measure(way, workload, arguments, environment) for way in WAYS}
    context = (found["stock"]["used"] - found["stock"]["reserved"]) / REPLICAS
    print(f"\n{name}, {workload.size / 1e9:.2f} GB; a context takes {context / 1e9:.2f} GB\n")
    print("| | copies | the peak | first wait s | later wait s | tokens a second |")
    print("| --- " * 6 + "|")
    for way, figures in found.items():
        first, *later = figures["waits"]
        copies = (figures["used"] - REPLICAS * context) / workload.size
        peak = (figures["peak"] - context) / workload.size
        cells = copies, peak, first, statistics.median(later), figures["speed"]
        print(f"| {way} |", *(f"{cell:.2f} |" for cell in cells), flush=True)
    assert len({figures["digest"] for figures in found.values()}) == 1, "the logits differ"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("directory", type=lambda path: Path(path).resolve(), help="where the models are generated")
    add("--gigabytes", type=float, default=15, help="of each model, roughly (15)")
    add("--only", nargs="+", choices=MODELS, default=list(MODELS), help="these models")
    add("--tokens", type=int, default=64, help="in each generation (64)")
    add("--runs", type=int, default=5, help="generations for the median (5)")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with program_environment() as environment:
        for name in arguments.only:
            compare(name, arguments, environment | {"USE_HUB_KERNELS": "0"})


if __name__ == "__main__":
    main()
