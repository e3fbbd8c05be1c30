#!/usr/bin/env python3
"""Measures from_pretrained(shared=True) on a mixture of experts of 6.6 GB, which it generates.

Each process is forked after the imports, and has made its CUDA context. Memory is what the GPU has
less free, as another process sees it each millisecond.
"""

import argparse
import contextlib
import hashlib
import multiprocessing
import os
import statistics
import sys
import time
from pathlib import Path

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking for a GPU would spoil the forks

import torch
import transformers
from loaders import PACKAGE, own_service
from loaders_data import Workload
from transformers import AutoModelForCausalLM, MixtralForCausalLM  # noqa: F401 (slow to import)

sys.path.insert(0, PACKAGE)
import weightfs

DEVICE = os.environ.get("WEIGHTFS_BENCH_DEVICE", "cuda:0")


def synchronize():
    torch.ones(1).to(DEVICE).cpu()


class Worker:
    """The methods run in the child."""

    def warm_up(self, path):
        """Starts the service and its context, and loads the kernels that loading uses."""
        ones = torch.ones(2, 2, dtype=torch.bfloat16, device=DEVICE)
        weightfs.publish(path, "warm-up", lambda: {"x": torch.stack([ones, ones])}, DEVICE)

    def load(self, path, how):
        start = time.perf_counter()
        if how == "transformers":
            self.model = AutoModelForCausalLM.from_pretrained(path, device_map=DEVICE)
        else:
            shared = how == "shared"
            self.model = weightfs.from_pretrained(AutoModelForCausalLM, path, DEVICE, shared=shared)
        synchronize()
        return time.perf_counter() - start

    def logits(self):
        with torch.no_grad():
            logits = self.model(torch.arange(16, device=DEVICE)[None]).logits
        assert logits.isfinite().all() and logits.std() > 0
        return hashlib.sha256(logits.float().cpu().numpy()).hexdigest()

    def free(self):
        return torch.cuda.mem_get_info(DEVICE)[0] if DEVICE != "cpu" else 0

    def least_free(self):
        """Until the next request comes."""
        least = self.free()
        while not self.pipe.poll(1e-3):
            least = min(least, self.free())
        return least


class Process:
    def __init__(self, stack):
        self.pipe, theirs = multiprocessing.Pipe()
        self.child = multiprocessing.get_context("fork").Process(target=self.serve, args=[theirs])
        self.child.start()
        theirs.close()
        stack.callback(self.child.join)
        stack.callback(self.child.kill)

    @staticmethod
    def serve(pipe):
        worker = Worker()
        worker.pipe = pipe
        synchronize()
        while True:
            name, *arguments = pipe.recv()
            pipe.send(getattr(worker, name)(*arguments))

    def call(self, *request):
        return together([self], *request)[0]


def together(processes, *request):
    for process in processes:
        process.pipe.send(request)
    return [process.pipe.recv() for process in processes]


def alone(path, how):
    with contextlib.ExitStack() as stack:
        process = Process(stack)
        return process.call("load", path, how), process.call("logits")


def measure(path, size, runs):
    seconds, expected = alone(path, "transformers")
    print(f"transformers: {seconds:.3f} s; weightfs, not shared: {alone(path, 'own')[0]:.3f} s")
    with contextlib.ExitStack() as stack:
        watcher, *eight = (Process(stack) for _ in range(9))
        together(eight, "warm_up", path)
        before = watcher.call("free")
        watcher.pipe.send(["least_free"])
        seconds = together(eight, "load", path, "shared")
        least, after = watcher.call("free"), watcher.pipe.recv()
        print(f"eight at once: {max(seconds):.3f} s, and a peak of {(before - least) / size:.3f}")
        print(f"they hold {(before - after) / size:.3f} copies (targets: 1.15 and 1.05)")
        assert set(together(eight, "logits")) == {expected}
    later = [alone(path, "shared") for _ in range(runs)]
    assert {logits for _, logits in later} == {expected}
    assert weightfs.status()["counters"]["loads"] == 2
    print(f"a later process: {statistics.median(s for s, _ in later):.3f} s (target: 0.2)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="for the model")
    parser.add_argument("--runs", type=int, default=3, help="of the later process (3)")
    parser.add_argument("--scale", type=float, default=1, help="of the model, for a trial (1)")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    workload = Workload(arguments.directory.resolve(), "experts", arguments.scale)
    workload.generate()
    workload.set_cached(True)
    with own_service():
        measure(workload.directory, workload.size, arguments.runs)


if __name__ == "__main__":
    main()
