"""from_pretrained(shared=True) where the raw copy will not do: the loaded model is published.

Both libraries build an empty model, and then call one private method that loads its weights. One
process runs that. The others repeat what it did to the model, and the library goes on as ever.
"""

import collections
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from ._checkpoint import Checkpoint
from ._dtypes import DTYPES
from ._supply import Supply

# The part of a model's bytes that may be copies before it no longer counts as shared.
MAX_COPIED = 0.05

# Arguments of that method which say where the files are, or how to read them.
NOT_SHAPING = {
    "cls", "model", "state_dict", "checkpoint_files", "resolved_model_file", "load_config",
    "pretrained_model_name_or_path", "download_kwargs", "sharded_metadata", "use_safetensors",
    "loaded_keys", "device_map", "disk_offload_folder", "offload_folder", "disable_mmap",
    "is_parallel_loading_enabled", "hf_quantizer",
}  # fmt: skip


class _Loading(NamedTuple):
    model: Any
    files: list[str]
    device: str
    quantizer: Any
    arguments: dict[str, Any]


def _understand(call: dict[str, Any]) -> _Loading | None:
    """None for a load that cannot be published: one to several devices, or not from files."""
    call = call | getattr(call.get("load_config"), "__dict__", {})
    files = call.get("checkpoint_files") or call.get("resolved_model_file")
    places = set(map(str, (call.get("device_map") or {"": "cpu"}).values()))
    is_split = len(places) > 1 or call.get("device_mesh") or call.get("tp_config")
    if "model" not in call or not files or is_split:
        return None
    place = places.pop()
    device = f"cuda:{place}" if place.isdigit() else place
    if not device.startswith(("cpu", "cuda")):
        return None
    shaping = {name: value for name, value in call.items() if name not in NOT_SHAPING}
    files = list(map(os.fspath, files))
    return _Loading(call["model"], files, device, call.get("hf_quantizer"), shaping)


def _is_stored_as_wanted(loading: _Loading, checkpoint: Checkpoint) -> bool:
    """By types and shapes alone, since the library renames tensors."""
    if loading.quantizer:
        return False
    stored = collections.Counter(
        (f"torch.{DTYPES[e.dtype].name}", e.shape) for e in checkpoint.select() if e.dtype in DTYPES
    )
    tied = getattr(loading.model, "all_tied_weights_keys", None) or ()
    copied = total = 0
    for name, parameter in loading.model.named_parameters():
        if name not in tied:
            form = str(parameter.dtype), tuple(parameter.shape)
            stored[form] -= 1
            total += parameter.nbytes
            copied += parameter.nbytes if stored[form] < 0 else 0
    return copied <= MAX_COPIED * total


def _key(loading: _Loading, other_files: list[str]) -> str:
    from ._keys import libraries, source_of, spell, versions_of

    model = loading.model
    config = model.config.to_dict() if hasattr(model.config, "to_dict") else dict(model.config)
    config = {name: config[name] for name in sorted(config) if not name.startswith("_")}
    structure = [type(module).__name__ for module in model.modules()]
    forms = [f"{name}{p.dtype}{p.shape}" for name, p in model.named_parameters()]
    return spell(
        [
            libraries(),
            type(model),
            source_of(type(model)),
            config,
            getattr(model.config, "_experts_implementation", None),
            " ".join(structure + forms),
            loading.arguments,
            getattr(loading.quantizer, "quantization_config", None),
            [os.path.basename(file) for file in loading.files],
            versions_of(other_files),
        ]
    )


def load_or_attach(supply: Supply, call: dict[str, Any], load: Callable[[], Any]) -> Any:
    """Stands for LOAD, which is the library's method with the arguments CALL."""
    from ._changes import Snapshot, replay
    from ._publishing import Claim

    loading = _understand(call)
    # The second time that a model comes, it is for an adapter.
    if not loading or id(loading.model) in supply.seen:
        return load()
    supply.seen[id(loading.model)] = model = loading.model
    checkpoint = supply.open(loading.files[0])
    if supply.publish != "always" and _is_stored_as_wanted(loading, checkpoint):
        return load()
    others = [file for file in loading.files if supply.open(file) is not checkpoint]
    with Claim(checkpoint, type(model).__name__, _key(loading, others), loading.device) as claim:
        if claim.is_published:
            result = replay(claim, model)
        else:
            snapshot = Snapshot(model)
            with supply.building():
                result = load()
            result = snapshot.publish(claim, result)
        supply.published.append(claim.addresses)
        return result
