#!/usr/bin/env python3
"""Starts a stock transformers program: alone, under `run`, and three replicas with --share.

All import together, and each loads when the one before has its model, which is in the page cache.
The wait runs from then until the model is on the GPU. Memory is what the whole GPU has in use for
a way, less its programs' CUDA contexts, in copies of the weights. The peak is the most while its
first program loads. Last, they generate in short turns, in a random order and on one core, since
Python sets the pace and cores differ. Each turn is compared with the stock program's of that round.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
from loaders import CTL, own_service, program_environment
from loaders_data import Workload

# It makes its context at the first line of its stdin, and loads at the second. It answers each
# later one with the tokens a second of one generation, a digest, and the memory that torch has.
PROGRAM = """
import hashlib, json, sys, time
import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM, MixtralForCausalLM

print("null", flush=True)
sys.stdin.readline()
torch.zeros(1, device="cuda")
print("null", flush=True)
sys.stdin.readline()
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
SHARE = "run --share"
WAYS = {"stock": [], "run": [CTL, "run", "--"], SHARE: [CTL, "run", "-v", "--share", "--"]}
# The bytes of each model at scale 1.
MODELS = {"wide": 15e9, "experts": 6.6e9}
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


def ask(process, line):
    print(line, file=process.stdin, flush=True)
    return answer(process)


def start(stack, way, workload, environment):
    """The programs last as long as STACK."""
    environment = environment | {"WEIGHTFS_SOCKET": os.environ["WEIGHTFS_SOCKET"]}
    command = [*WAYS[way], sys.executable, "-c", PROGRAM, workload.directory]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return [
        stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
        for _ in range(REPLICAS if way == SHARE else 1)
    ]


def load(programs, ahead):
    """AHEAD is the memory that the head start has taken for them."""
    for program in programs:
        ask(program, "context")
    before, peaks = used() - ahead, []
    with watching(peaks):
        waits = [ask(programs[0], "load")]
    waits += [ask(program, "load") for program in programs[1:]]
    _, digests, reserved = zip(*(ask(program, 4) for program in programs), strict=True)
    time.sleep(1)  # until second contexts have ended
    memory = {"peak": max(peaks) - before, "used": used() - before, "reserved": sum(reserved)}
    return memory | {"waits": waits, "digests": digests}


def print_loads(programs, ahead, size):
    print("| | programs | copies | the peak | waits s |")
    print("| --- " * 5 + "|")
    found = {}
    for way, each in programs.items():
        row = found[way] = load(each, ahead if way == SHARE else 0)
        kernels = found["stock"]["used"] - found["stock"]["reserved"]
        copies, peak = (row["used"] - len(each) * kernels) / size, row["peak"] / size
        waits = ", ".join(f"{wait:.2f}" for wait in row["waits"])
        print(f"| {way} | {len(each)} | {copies:.2f} | {peak:.2f} | {waits} |", flush=True)
    assert len({d for row in found.values() for d in row["digests"]}) == 1, "the logits differ"


def print_speeds(programs, arguments):
    """Plain `run` shares nothing, so its row shows how much two processes differ anyway."""
    takers = [(way, program) for way, each in programs.items() for program in each]
    for _, program in takers:
        os.sched_setaffinity(program.pid, {max(os.sched_getaffinity(0))})
        ask(program, arguments.tokens)
    speeds, order = {program: [] for _, program in takers}, random.Random(0)
    for _ in range(arguments.runs):
        for _, program in order.sample(takers, len(takers)):
            speeds[program].append(ask(program, arguments.tokens)[0])
    stock = speeds[programs["stock"][0]]
    print("\n| | tokens a second | of stock | quartiles |")
    print("| --- " * 4 + "|")
    for way, program in takers:
        ratios = [own / other for own, other in zip(speeds[program], stock, strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        speed = statistics.median(speeds[program])
        print(f"| {way} | {speed:.1f} | {middle:.3f} | {low:.3f} to {high:.3f} |", flush=True)


def compare(name, arguments, environment):
    workload = Workload(arguments.directory, name, arguments.gigabytes * 1e9 / MODELS[name])
    workload.generate()
    print(f"\n{name}, {workload.size / 1e9:.2f} GB in {len(workload.shapes)} tensors\n")
    with workload.kept_cached(), own_service(), contextlib.ExitStack() as stack:
        before = used()
        programs = {way: start(stack, way, workload, environment) for way in WAYS}
        everyone = [program for each in programs.values() for program in each]
        for program in everyone:
            answer(program)
        print_loads(programs, used() - before, workload.size)
        print_speeds(programs, arguments)
        for program in everyone:
            program.stdin.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("directory", type=lambda path: Path(path).resolve(), help="where the models are generated")
    add("--gigabytes", type=float, default=15, help="of each model, roughly (15)")
    add("--only", nargs="+", choices=MODELS, default=list(MODELS), help="these models")
    add("--tokens", type=int, default=8, help="in each turn (8)")
    add("--runs", type=int, default=30, help="rounds of turns, two or more (30)")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    settings = {"USE_HUB_KERNELS": "0", "TQDM_DISABLE": "1", "PYTHONHASHSEED": "0"}
    with program_environment() as environment:
        for name in arguments.only:
            compare(name, arguments, environment | settings)


if __name__ == "__main__":
    main()
