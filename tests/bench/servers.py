#!/usr/bin/env python3
"""Runs the whole of vLLM on a GPU with each loader, and compares tokens and log-probabilities.

It needs vLLM, and weightfs installed. Each engine is forked after the imports, runs eagerly in its
process, and is ended by SIGKILL. The models are generated, and take 22 GB. Under `weightfsctl run`,
the way "default" times a stock server.
"""

import argparse
import hashlib
import json
import os
import tempfile
import time
from pathlib import Path

os.environ.update(
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    NCCL_SOCKET_IFNAME="lo",
    PYTORCH_NVML_BASED_CUDA_CHECK="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
)
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import torch
from loaders import CTL, control, in_child, measure_link, mounted, name_gpu, own_service
from loaders_data import Packed, Workload
from processors import confinement
from safetensors.torch import load_file, save_file
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models import registry
from vllm.v1.executor import uniproc_executor
from weightfs._integrations.vllm import Loader

ENGINE = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 256,
    "gpu_memory_utilization": 0.2,
    "use_tqdm_on_load": False,
}
OURS = {"load_format": "weightfs"}
SHARED = OURS | {"model_loader_extra_config": {"shared": True}}
WAYS = {"default": {}, "weightfs": OURS, "publishes": SHARED, "attaches": SHARED}
MODELS = ["dense", "experts", "fp8", "quantised", "packed"]


def time_method(cls, name, figures):
    method = getattr(cls, name)

    def timed(*given, **named):
        before, start = torch.cuda.mem_get_info()[0], time.perf_counter()
        result = method(*given, **named)
        torch.cuda.synchronize()
        figures[name] = time.perf_counter() - start
        figures[f"{name} took"] = before - torch.cuda.mem_get_info()[0]
        return result

    setattr(cls, name, timed)


def run_engine(arguments, confine):
    confine()
    figures = {}
    for name in "load_weights", "load_model":
        time_method(Loader if "load_format" in arguments else DefaultModelLoader, name, figures)
    # These spare a second import of vLLM, and a port.
    registry._run_in_subprocess = lambda inspect: inspect()
    with tempfile.TemporaryDirectory() as directory:
        uniproc_executor.get_distributed_init_method = lambda *_: f"file://{directory}/store"
        llm = LLM(**ENGINE | arguments)
        greedy = SamplingParams(
            temperature=0, max_tokens=12, ignore_eos=True, detokenize=False, logprobs=5
        )
        (result,) = llm.generate({"prompt_token_ids": [1, 50, 60, 70, 80]}, greedy, use_tqdm=False)
    steps = result.outputs[0].logprobs
    answer = [[(token, p.logprob) for token, p in step.items()] for step in steps]
    return figures | {
        "answer": answer,
        "blocks": llm.llm_engine.vllm_config.cache_config.num_gpu_blocks,
    }


def generate_fp8(dense, directory):
    """The dense model's projections in FP8, with a scale each."""
    directory.mkdir()
    for file in dense.files:
        tensors = load_file(file)
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            scale = tensors[f"{name}_scale"] = torch.tensor(2.0**-11)
            tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        save_file(tensors, directory / Path(file).name)
    method = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    (directory / "config.json").write_text(
        json.dumps(dense.config | {"quantization_config": method})
    )
    return {}


def prepare(name, arguments, mount):
    """The model's path for the default loader and for ours, and its bytes."""
    top = arguments.directory
    workload = Workload(top, "experts" if name == "experts" else "dense", arguments.scale)
    workload.generate()
    workload.set_cached(True)
    if name == "packed":
        packed = Packed(top, arguments.scale, CTL)
        packed.generate()
        packed.set_cached(True)
        return workload.directory, Path(mount, "aligned/packed/dense"), workload.size
    if name == "fp8":
        if not (top / name).exists():
            assert not in_child(300, generate_fp8, workload, top / name)
            os.sync()
        return top / name, top / name, sum(map(os.path.getsize, (top / name).iterdir()))
    return workload.directory, workload.directory, workload.size


def compare(case, arguments, mount):
    name, cores, state = (*case.split(":"), "", "")[:3]
    if state not in ("", "aligned"):
        raise SystemExit(f"{case}: there is no state {state}")
    usual, ours, size = prepare(name, arguments, mount)
    if state == "aligned":
        usual = ours = ours if name == "packed" else Path(mount, "aligned", ours.name)
    link = in_child(60, measure_link, "cuda", size)["seconds"]
    answers = set()
    with own_service(), confinement(cores) as confine:
        for way in arguments.ways:
            model = {"model": str(ours if WAYS[way] else usual)}
            model |= {"quantization": "fp8"} if name == "quantised" else {}
            served = control("status", mount)["counters"]["read_bytes"]
            found = in_child(200, run_engine, model | WAYS[way] | arguments.engine, confine)
            if "error" in found:
                print(f"| {case} | {way} | did not run: {found['error']} |", flush=True)
                continue
            served = control("status", mount)["counters"]["read_bytes"] - served
            answers.add(answer := hashlib.sha256(repr(found["answer"]).encode()).hexdigest()[:8])
            seconds, more = found.get("load_weights"), found.get("load_weights took", 0) >> 20
            loading = f"{seconds:.3f} | {link / seconds:.2f} | {more}" if seconds else "| |"
            rest = f"{found['load_model']:.3f} | {found['blocks']} | {served >> 20} | {answer}"
            print(f"| {case} | {way} | {loading} | {rest} |", flush=True)
    return len(answers) == 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("directory", type=lambda path: Path(path).resolve(), help="for the models")
    add(
        "--models",
        nargs="+",
        default=MODELS,
        metavar="MODEL[:CORES[:aligned]]",
        help=f"of {', '.join(MODELS)}; quantised: to FP8, as it loads",
    )
    add("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    add("--engine", type=json.loads, default={}, help="more of the engine's arguments, as JSON")
    add("--scale", type=float, default=1, help="of the models, for a trial (1)")
    arguments = parser.parse_args()
    print(in_child(60, name_gpu, "cuda"))
    heads = "model, loader, weights s, of the link, more MiB, model s, KV blocks, FUSE MiB, answer"
    print("|", heads.replace(",", " |"), "|")
    if unknown := {case.partition(":")[0] for case in arguments.models} - set(MODELS):
        parser.error(f"there is no model {unknown.pop()}")
    arguments.directory.mkdir(exist_ok=True)
    with mounted(arguments.directory, None) as mount:
        are_equal = [compare(name, arguments, mount) for name in arguments.models]
    return None if all(are_equal) else "the answers differ"


if __name__ == "__main__":
    raise SystemExit(main())
