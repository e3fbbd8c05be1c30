"""Measures checkpoints that are made from others: differences, merged LoRAs and averages.

usage: python tests/bench/combined.py DIRECTORY [PART...] [--layers N] [--device DEVICE]

The parts are sizes, load, merge and average. The model is a Llama of seeded BF16 values, with
90 MB in each of its 12 layers, and DIRECTORY needs six times its size. Files are cached unless a
row says otherwise. Each time is the best of 3, and the sides take turns. The target of `load` is
for a GPU and 16 cores. The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from derive import CTL, missed, report, run, timed, weightfs
from safetensors.torch import load_file, save_file

RUNS = range(3)
FILE = "model.safetensors"


def write_base(path, layers):
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=layers,
        num_key_value_heads=4,
    )
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(config).state_dict()
    torch.manual_seed(0)
    config.save_pretrained(path)
    save_file({n: (torch.randn(t.shape) / 50).bfloat16() for n, t in shapes.items()}, path / FILE)


def write_tuned(top, name, share):
    """That SHARE of the values takes a step about as large as they are, so both bytes change."""

    def step(tensor):
        moved = (tensor + torch.randn(tensor.shape) / 50).bfloat16()
        return torch.where(torch.rand(tensor.shape) < share, moved, tensor)

    (top / name).mkdir(exist_ok=True)
    save_file({n: step(t) for n, t in load_file(top / "base" / FILE).items()}, top / name / FILE)
    return top / name


def packed_size(top, path, *options):
    shutil.rmtree(top / "packed", ignore_errors=True)
    run(CTL, "pack", path, top / "packed", *options)
    return sum(file.stat().st_size for file in (top / "packed").iterdir())


def report_most(title, figure, target):
    print(f"{title:52}{figure:9.4f}  (target at most {target})", flush=True)
    missed.extend([title] * (figure > target))


def best_of(*sides):
    os.sync()
    return map(min, zip(*([side() for side in sides] for _ in RUNS), strict=True))


def export(top, edit):
    (top / "out.safetensors").unlink(missing_ok=True)
    return run(CTL, "export", edit, top / "out.safetensors")


def write_edit(top, *steps):
    (top / "edit.derive.json").write_text(json.dumps({"version": 1, "steps": steps}))
    return top / "edit.derive.json"


def sizes(top, _):
    for title, share, target in ("frozen layers", 0, 0.001), ("1% changed", 0.01, 0.02):
        tuned = write_tuned(top, "tuned", share)
        size = packed_size(top, tuned, "--base", top / "base")
        report_most(f"size, {title}", size / (tuned / FILE).stat().st_size, target)
    tuned = write_tuned(top, "tuned", 1)
    size = packed_size(top, tuned, "--base", top / "base")
    report_most("size, all changed, to that without a base", size / packed_size(top, tuned), 1)


def load(top, device):
    tuned = write_tuned(top, "tuned", 0.01)
    packed_size(top, tuned, "--base", top / "base")
    run("cat", *(top / "packed").iterdir())  # pack drops what it has written from the cache
    theirs, ours = best_of(
        lambda: timed(lambda: weightfs.load(tuned, device=device)),
        lambda: timed(lambda: weightfs.load(top / "packed", device=device)),
    )
    speed = f"{(tuned / FILE).stat().st_size / 1e9 / ours:.2f} GB/s"
    target = 0 if device == "cpu" else 0.7
    report(f"load of a difference onto {device}, to the original's", theirs / ours, target, speed)


def merge(top, _):
    def read_base():
        return transformers.LlamaForCausalLM.from_pretrained(top / "base", dtype=torch.bfloat16)

    def with_peft():
        model = peft.PeftModel.from_pretrained(read_base(), top / "adapter")
        model.merge_and_unload().save_pretrained(top / "peft")
        # As export does.
        run("sync", *(top / "peft").iterdir())

    def time_peft():
        shutil.rmtree(top / "peft", ignore_errors=True)
        return timed(with_peft)

    settings = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(read_base(), settings).save_pretrained(top / "adapter")
    edit = write_edit(top, {"add": "base"}, {"merge": "adapter"})
    theirs, ours = best_of(time_peft, lambda: export(top, edit))
    beside = f"{ours:.2f} s beside {theirs:.2f}, without its imports"
    report("export with a LoRA of rank 16, to peft's speed", theirs / ours, 2, beside)
    # A child's peak starts at its parent's size, so a small program starts it.
    command = ["time", "-f", "%M", CTL, "export", "--force", edit, top / "out.safetensors"]
    peak = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()[-1]
    report_most("its memory, in MiB", int(peak) / 1024, 512)


def average(top, _):
    names = ["base", *(write_tuned(top, name, 1).name for name in "abc")]
    edit = write_edit(top, {"average": names})
    files = [top / name / FILE for name in names]

    def prepare(is_cached):
        for path in [] if is_cached else files:
            with path.open() as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    for title, is_cached in ("from the disk", False), ("cached", True):
        theirs, ours = best_of(
            lambda cached=is_cached: prepare(cached) or run("cat", *files),
            lambda cached=is_cached: prepare(cached) or export(top, edit),
        )
        beside = f"{ours:.2f} s beside {theirs:.2f}"
        report(f"export of an average of four, to cat, {title}", theirs / ours, 0.7, beside)


def main():
    parts = {part.__name__: part for part in (sizes, load, merge, average)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("directory")
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
            write_base(Path(directory) / "base", arguments.layers)
            parts[name](Path(directory), arguments.device)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
