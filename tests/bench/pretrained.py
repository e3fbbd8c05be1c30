#!/usr/bin/env python3
"""Times from_pretrained beside transformers' own, and measures the memory of both.

Each figure comes from a process that is forked after the imports, and has made its CUDA context.
The memory is the GPU's peak, or on the CPU what all workers' proportional sets have grown by.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401 (it is slow to import)

TOP = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("WEIGHTFS_BUILD", TOP / "build")).resolve()


def proportional_mib():
    return int(Path("/proc/self/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024


def work(arguments, path, how, package, barrier, results):
    sys.path.insert(0, package)
    import weightfs

    device, dtype = arguments.device, arguments.dtype
    on_gpu = device != "cpu"
    torch.zeros(1, device=device)
    barrier.wait()
    before, start = proportional_mib(), time.monotonic()
    if how == "transformers":
        placed = {"device_map": device} if on_gpu else {}
        model = AutoModelForCausalLM.from_pretrained(path, dtype=dtype, **placed)
    else:
        model = weightfs.from_pretrained(AutoModelForCausalLM, path, device, dtype=dtype)
    if on_gpu:
        torch.cuda.synchronize()
    seconds = time.monotonic() - start
    peak = on_gpu and torch.cuda.max_memory_allocated() / 2**20
    with torch.no_grad():
        total = model(torch.arange(16, device=device)[None]).logits.double().sum().item()
    barrier.wait()
    results.put({"s": seconds, "MiB": peak or proportional_mib() - before, "total": total})
    barrier.wait()


def measure(arguments, path, how, package):
    forking = multiprocessing.get_context("fork")
    barrier, queue = forking.Barrier(arguments.workers), forking.Queue()
    task = (arguments, path, how, package, barrier, queue)
    workers = [forking.Process(target=work, args=task) for _ in range(arguments.workers)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0
    results = [queue.get() for _ in workers]
    return results[0] | {"MiB": sum(result["MiB"] for result in results)}


def main():
    transformers.logging.disable_progress_bar()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", help="a causal language model's directory")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--workers", type=int, default=1, help="processes that load at once")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--against", help="the directory of another build's package, to time too")
    arguments = parser.parse_args()
    package = str(BUILD / "src/python")
    ways = {"transformers": package, "weightfs": package, "the other build": arguments.against}
    for path in arguments.paths:
        results = {how: [] for how in ways if ways[how]}
        for _ in range(arguments.runs):
            for how, found in results.items():
                found.append(measure(arguments, path, how, ways[how]))
        assert len({run["total"] for found in results.values() for run in found}) == 1, results
        for how, found in results.items():
            seconds, mib = (statistics.median(run[key] for run in found) for key in ("s", "MiB"))
            print(f"| {path} | {how} | {seconds:.3f} s | {mib:.0f} MiB |", flush=True)


if __name__ == "__main__":
    main()
