"""What vLLM can share, and under which key."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm import __version__, envs
from vllm.distributed import get_world_group

from .._load.checkpoint import Checkpoint
from .._share.changes import replay
from .._share.keys import libraries, spell, versions_of
from .._share.publishing import Claim, Unshareable
from .fit import TESTED, fitting
from .remote_serving import is_served, served_checkpoint

# Other kernels may keep addresses, or state outside the model, that another process could not use.
QUANTIZATIONS = (None, "fp8")
READ_ONLY = "shared weights are read-only"
RELOAD_MODE = "VLLM_RELOAD_MODE"
# Each process has its own of these, and loading does not change them.
OUTSIDE = ("vllm.config", "vllm.distributed", "vllm.platforms", "vllm.compilation")

# Every setting is taken to shape the weights but these, in which replicas differ.
NOT_SHAPING = {
    # Names, addresses and places.
    "instance_id", "engine_id", "served_model_name", "hf_token", "mm_shm_cache_buffer_name",
    "master_addr", "master_port", "data_parallel_master_ip", "data_parallel_master_port",
    "data_parallel_rpc_port", "_data_parallel_master_port_list", "_coord_store_port",
    "_api_process_count", "_api_process_rank", "kv_ip", "kv_port", "kv_connector_extra_config",
    "ec_ip", "ec_port", "ec_connector_extra_config", "placement_group", "ray_runtime_env",
    "assigned_physical_gpu_ids", "numa_bind_nodes", "numa_bind_cpus",
    "download_dir", "cache_dir", "local_cache_dir", "debug_dump_path",
    # Memory beside the weights.
    "gpu_memory_utilization", "kv_cache_memory_bytes", "kv_offloading_size",
    "num_gpu_blocks_override", "num_gpu_blocks", "num_cpu_blocks",
    # What watches the server, or parses its text.
    "observability_config", "profiler_config", "logging_config", "watchdog_config",
    "kv_events_config", "ec_events_config", "use_tqdm_on_load", "shutdown_timeout",
    "structured_outputs_config",
    # What vLLM notes of a model's class, and while it builds and compiles the model.
    "_model_info", "static_forward_context", "static_all_moe_layers", "enabled_custom_ops",
    "disabled_custom_ops", "traced_files", "compilation_time", "encoder_compilation_time",
}  # fmt: skip

# The engine amends its configuration between the accounting and the loading, which need one key.
_spelt: dict[int, tuple[Any, str]] = {}


def check_shareable(config: Any) -> None:
    with fitting("vllm"):
        model, parallel, offload = (
            config.model_config,
            config.parallel_config,
            config.offload_config,
        )
        obstacles = {
            "sleep mode frees the weights' memory, which is the service's": model.enable_sleep_mode,
            f"weight updates write to them, and {READ_ONLY}": config.weight_transfer_config,
            f"{RELOAD_MODE}=direct writes to the weights, and {READ_ONLY}": (
                getattr(envs, RELOAD_MODE, None) == "direct"
            ),
            f"balancing moves experts, and {READ_ONLY}": parallel.enable_eplb,
            "offloading moves the weights": offload.uva.cpu_offload_gb
            or offload.prefetch.offload_group_size,
            f"{model.quantization} quantisation is untested; fp8 and none are": (
                model.quantization not in QUANTIZATIONS
            ),
        }
    for reason, holds in obstacles.items():
        if holds:
            raise ValueError(f'weightfs cannot share this model: {reason}. Leave out "shared"')


def is_target(config: Any, model_config: Any, prefix: str) -> bool:
    """A draft model is loaded with the same format, but is each server's own."""
    return (
        model_config is config.model_config and model_config.runner_type != "draft" and not prefix
    )


def settings_of(config: Any) -> str:
    with _explained():
        return spell({"config": config, "variables": envs.compile_factors()}, NOT_SHAPING)


def claim_for(config: Any, files: list[str], is_for_loading: bool) -> Claim:
    with fitting("vllm"):
        rank = get_world_group().rank_in_group
        if id(config) not in _spelt:
            _spelt[id(config)] = config, settings_of(config)
        _, settings = _spelt.pop(id(config)) if is_for_loading else _spelt[id(config)]
        device = torch.device(config.load_config.device or config.device_config.device)
        model = config.model_config
    if is_served(model.model):  # its FILES only stand for the checkpoint
        checkpoint, versions = served_checkpoint(model.model), []
    else:
        checkpoint, versions = Checkpoint(files[0]), versions_of(files)
    key = settings + spell([libraries(), rank, versions])
    return Claim(checkpoint, f"vLLM {model.architecture}, rank {rank}", key, device)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Unshareable as error:
        tested = f"This is vLLM {__version__}, and sharing was tested with {TESTED['vllm']}"
        raise Unshareable(f'{error}. {tested}. Leave out "shared"') from error


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Around loading and publishing. In any other mode vLLM leaves records in the model for
    reloading it in place, which would not hold in another process."""
    before = vars(envs).get(RELOAD_MODE)
    try:
        vars(envs)[RELOAD_MODE] = "layerwise"
        with _explained():
            yield
    finally:
        vars(envs).pop(RELOAD_MODE, None)
        if before is not None:
            vars(envs)[RELOAD_MODE] = before


def attach_to(claim: Claim, model: torch.nn.Module) -> None:
    with _explained():
        replay(claim, model)


def refuse_updates(model: Any) -> None:
    def refuse(*given: Any, **named: Any) -> None:
        raise RuntimeError(f"weightfs cannot load other weights into this model: {READ_ONLY}")

    model.load_weights = refuse
