"""Runs a server's real loader on the processor, in a process for each rank.

usage: loading.py SERVER RANK RANKS DIRECTORY, which has the loads and gets the outcomes
"""

import functools
import hashlib
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import traceback
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_USE_CPU_ENGINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}


def load(server, *loads, ranks=1):
    """For each rank, the outcome of each of LOADS, which are the server's arguments."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "loads").write_text(json.dumps(loads, default=str))
        commands = [
            [sys.executable, __file__, server, rank, ranks, directory] for rank in range(ranks)
        ]
        processes = [subprocess.Popen(map(str, c), env=os.environ | ENVIRONMENT) for c in commands]
        try:
            assert [process.wait(600) for process in processes] == [0] * ranks
        finally:
            for process in processes:
                process.kill()
        return [json.loads(Path(directory, str(rank)).read_text()) for rank in range(ranks)]


def moved(outcome):
    """The share of the checkpoint's bytes."""
    part, whole = re.search(r"moved (\d+) bytes, of (\d+)", outcome["log"]).groups()
    return int(part) / int(whole)


def fingerprint(tensor):
    import torch

    if tensor.is_meta:
        return "meta"
    data = tensor.detach().to_dense().flatten().contiguous().view(torch.uint8).numpy()
    return [str(tensor.dtype), tensor.shape, tensor.stride(), hashlib.sha256(data).hexdigest()]


def describe(model):
    """Every tensor of every module, the plain values beside them, and the classes of the rest."""
    import torch

    found = {}
    for path, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        own = vars(module) | module._parameters | module._buffers
        own |= {f"method.{name}": value for name, value in getattr(method, "__dict__", {}).items()}
        for name, value in own.items():
            if isinstance(value, torch.Tensor):
                found[f"{path}:{name}"] = fingerprint(value)
            elif name not in ("load_weights", "_is_hf_initialized"):
                is_plain = isinstance(value, int | float | None)
                found[f"{path}:{name}"] = repr(value) if is_plain else type(value).__name__
    return found


def shared_bytes(model):
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [
        [int(end, 16) for end in line.split()[0].split("-")]
        for line in lines
        if "memfd:weightfs" in line
    ]
    return sum(p.nbytes for p in model.parameters() if any(a <= p.data_ptr() < b for a, b in spans))


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@functools.cache
def fit_vllm_to_the_processor():
    """The wheel is for GPUs, and lacks these operators. Both loaders get the same stand-ins."""
    import torch
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    operators = torch.ops._C
    operators.silu_and_mul = operators.gelu_new = None
    operators.static_scaled_fp8_quant = lambda to, x, scale, _: to.copy_(
        (x.float() / scale).clamp(-448, 448)
    )
    operators.prepack_moe_weight = lambda weight, to, _: to.copy_(weight.flip(-1))
    base = "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
    CpuPlatform.get_device_communicator_cls = staticmethod(lambda: base)
    CpuPlatform.is_sleep_mode_available = lambda _: True  # or vLLM would refuse it first
    vllm.platforms._current_platform = CpuPlatform()
    import vllm.triton_utils
    from vllm.model_executor.layers import utils

    # It would keep each weight in a closure or in oneDNN, which cannot be shared.
    state = (lambda: None) if os.environ.get("KERNELS_KEEP_CLOSURES") else None
    utils.dispatch_cpu_unquantized_gemm = lambda layer, **_: setattr(layer, "cpu_linear", state)
    check = CpuPlatform.check_and_update_config
    CpuPlatform.check_and_update_config = mock.patch.object(vllm.triton_utils, "HAS_TRITON", True)(
        lambda _, config: check(config)
    )


def sglang(arguments, rank, ranks, store):
    from sglang.srt import distributed, plugins, runtime_context
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.model_loader.loader import get_model_loader
    from sglang.srt.server_args import prepare_server_args

    plugins.load_plugins()
    given = [f"--{name.replace('_', '-')}={value}" for name, value in arguments.items()]
    server = prepare_server_args([*given, "--device=cpu", f"--tp-size={ranks}"])
    runtime_context.publish(
        server, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=rank)
    )
    if not distributed.model_parallel_is_initialized():
        distributed.init_distributed_environment(ranks, rank, store, rank, "gloo")
        with mock.patch("sglang.srt.distributed.device_communicators.pynccl.PyNcclCommunicator"):
            distributed.initialize_model_parallel()
    initialize_dp_attention(server)
    config = ModelConfig.from_server_args(server)
    loader = get_model_loader(LoadConfig(load_format=server.load_format, tp_rank=rank), config)
    figures = {"served": runtime_context.get_serving().served_model_name}
    device = DeviceConfig("cpu")
    return lambda: (loader.load_model(model_config=config, device_config=device), figures)


def vllm(arguments, rank, ranks, store):
    fit_vllm_to_the_processor()
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs

    fixed = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 256}
    amendments = arguments.pop("amendments", {})
    config = EngineArgs(**fixed | arguments, tensor_parallel_size=ranks).create_engine_config()
    from vllm.model_executor.model_loader import get_model_loader

    with set_current_vllm_config(config):
        distributed.destroy_model_parallel()  # only a mixture gets a group for its experts
        distributed.init_distributed_environment(ranks, rank, store, rank, "gloo")
        distributed.ensure_model_parallel_initialized(ranks, 1)
        for path, value in amendments.items():  # past the checks of vLLM's platform
            *sections, name = path.split(".")
            vars(functools.reduce(getattr, sections, config))[name] = value
        loader = get_model_loader(config.load_config)
        counted = getattr(loader, "get_external_weight_memory", lambda _: 0)(config)
    figures = {"counted": counted, "served": config.model_config.served_model_name}

    def load_model():
        with set_current_vllm_config(config):
            return loader.load_model(config, config.model_config), figures

    return load_model


class AbsentKernels:
    """SGLang imports its kernels, which need a GPU, though loading calls none."""

    def find_spec(self, name, *_):
        if name.partition(".")[0] == "sgl_kernel":
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec, __version__="0")

    def exec_module(self, module):
        pass


def main(server, rank, ranks, directory):
    if server == "sglang":
        sys.meta_path.insert(0, AbsentKernels())
    from weightfs._integrations import head_start
    from weightfs._load.prefetching import start_reading

    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    log = logging.getLogger(f"{server}.weightfs")
    outcomes = []
    for arguments in json.loads(Path(directory, "loads").read_text()):
        messages.clear()
        try:
            with mock.patch.object(head_start, "start_reading", wraps=start_reading) as started:
                prepared = globals()[server](
                    arguments, int(rank), int(ranks), f"file://{directory}/store"
                )
            log.addHandler(handler)
            log.setLevel(logging.INFO)
            before = bytes_read()
            model, figures = prepared()
        except ValueError as error:
            traceback.print_exc()
            outcomes.append({"error": str(error)})
            continue
        figures |= {"read": bytes_read() - before, "shared": shared_bytes(model)}
        figures["ahead"] = [str(path) for call in started.call_args_list for path in call.args[1]]
        figures["size"] = sum(parameter.nbytes for parameter in model.parameters())
        outcomes.append(figures | {"state": describe(model), "log": "\n".join(messages)})
    Path(directory, rank).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
