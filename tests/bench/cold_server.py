#!/usr/bin/env python3
"""Starts `vllm serve` with each loader, on a model that is not in the page cache.

It needs vLLM, and weightfs installed. The time for the model is the one that vLLM logs, which
includes building it. vLLM's own files are cached, since one server runs before any is timed.
"""

import argparse
import re
import sys
import tempfile
import time
from pathlib import Path

from loaders_data import Workload

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "servers"))
from vllm_serve import Server, save_tokenizer

WAYS = {"default": [], "weightfs": ["--load-format", "weightfs"]}
LIMITS = ["--max-model-len", "256", "--max-num-seqs", "4"]


def measure(model, arguments):
    """The seconds for the model and until the first answer, and that answer."""
    with tempfile.TemporaryDirectory() as directory:
        start = time.monotonic()
        server = Server(model, Path(directory, "server"), [*LIMITS, *arguments])
        try:
            answer = server.answer()
            total = time.monotonic() - start
        finally:
            server.kill()
        took = re.search(r"Model loading took .* and ([\d.]+) seconds", server.log.read_text())
    return float(took[1]), total, answer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("directory", type=lambda path: Path(path).resolve(), help="where the model is generated")
    add("--gigabytes", type=float, default=15, help="of the model, roughly (15)")
    arguments = parser.parse_args()
    workload = Workload(arguments.directory, "wide", arguments.gigabytes / 15)
    workload.generate()
    save_tokenizer(workload.directory, workload.config["vocab_size"])
    expected = measure(workload.directory, WAYS["weightfs"])[2]
    print(f"{workload.size / 1e9:.2f} GB\n\n| loader | the model s | from exec to an answer s |")
    print("| --- " * 3 + "|")
    for way, options in WAYS.items():
        workload.set_cached(False)
        loading, total, answer = measure(workload.directory, options)
        print(f"| {way} | {loading:.2f} | {total:.1f} |", flush=True)
        assert answer == expected, "the answers differ"


if __name__ == "__main__":
    main()
