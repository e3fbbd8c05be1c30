"""What vLLM can share, and under which key."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from vllm import __version__, envs
from vllm.distributed import get_world_group

from ._changes import Snapshot
from ._checkpoint import Checkpoint
from ._keys import libraries, spell, versions_of
from ._plugins import TESTED, fitting
from ._publishing import Claim, Unshareable

# Other kernels may keep addresses, or state outside the model, that another process could not use.
QUANTIZATIONS = (None, "fp8")
READ_ONLY = "shared weights are read-only"
RELOAD_MODE = "VLLM_RELOAD_MODE"
# Each process has its own of these, and loading does not change them.
OUTSIDE = ("vllm.config", "vllm.distributed", "vllm.platforms", "vllm.compilation")

NOT_SHAPING = ("_", "served_model_name", "hf_token", "seed")
SHAPING_PARALLEL = "parallel_size$|^enable_|^data_parallel_rank$|^expert_|^all2all_"
SHAPING_CACHE = "dtype|scales|skip_layers|kv_sharing"
SHAPING_SECTIONS = ("attention", "kernel", "mamba", "lora", "quant", "additional")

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


def _settings(config: Any) -> list[Any]:
    """A setting that is in doubt is taken to shape the weights. Of `parallel_config` most are
    addresses, and of `cache_config` sizes of memory, in which replicas differ."""
    parallel, scheduler = vars(config.parallel_config), config.scheduler_config
    return [
        {k: v for k, v in vars(config.model_config).items() if not k.startswith(NOT_SHAPING)},
        {k: v for k, v in parallel.items() if re.search(SHAPING_PARALLEL, k)},
        {k: v for k, v in vars(config.cache_config).items() if re.search(SHAPING_CACHE, k)},
        [getattr(config, f"{name}_config") for name in SHAPING_SECTIONS],
        [
            getattr(config.speculative_config, name, None)
            for name in ("method", "num_speculative_tokens")
        ],
        [scheduler.max_num_batched_tokens, scheduler.max_num_seqs],
        sorted(config.compilation_config.custom_ops),
        envs.compile_factors(),
    ]


def claim_for(config: Any, files: list[str]) -> Claim:
    with fitting("vllm"):
        rank = get_world_group().rank_in_group
        if id(config) not in _spelt:
            _spelt[id(config)] = config, spell([libraries(), rank, _settings(config)])
        device = torch.device(config.load_config.device or config.device_config.device)
        model = config.model_config
    label = f"vLLM {model.architecture}, rank {rank}"
    return Claim(
        Checkpoint(files[0]), label, _spelt[id(config)][1] + spell(versions_of(files)), device
    )


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Around loading and publishing. In any other mode vLLM leaves records in the model for
    reloading it in place, which would not hold in another process."""
    vars(envs)[RELOAD_MODE] = "layerwise"
    try:
        yield
    except Unshareable as error:
        tested = f"This is vLLM {__version__}, and sharing was tested with {TESTED['vllm']}"
        raise Unshareable(f'{error}. {tested}. Leave out "shared"') from error
    finally:
        del vars(envs)[RELOAD_MODE]


def snapshot_of(model: torch.nn.Module) -> Snapshot:
    def is_part(value: Any) -> bool:
        home = type(value).__module__
        return home.startswith("vllm.") and not home.startswith(OUTSIDE)

    return Snapshot(model, is_part)


def refuse_updates(model: Any) -> None:
    def refuse(*given: Any, **named: Any) -> None:
        raise RuntimeError(f"weightfs cannot load other weights into this model: {READ_ONLY}")

    model.load_weights = refuse
