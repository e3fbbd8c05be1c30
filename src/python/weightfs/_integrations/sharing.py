"""from_pretrained(shared=True) where the raw copy will not do: the loaded model is published.

Both libraries build an empty model, and then call one private method that loads its weights. One
process runs that. The others repeat what it did to the model, and the library goes on as ever.
"""

import collections
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from .._load.checkpoint import Checkpoint
from .._load.dtypes import DTYPES
from .supply import Supply

# The part of a model's bytes that may be copies before it no longer counts as shared.
MAX_COPIED = 0.05

# Arguments of that method which say where the files are, or how to read them.
NOT_SHAPING = {
    "cls", "model", "state_dict", "checkpoint_files", "resolved_model_file", "load_config",
    "pretrained_model_name_or_path", "download_kwargs", "sharded_metadata", "use_safetensors",
    "loaded_keys", "device_map", "disk_offload_folder", "offload_folder", "disable_mmap",
    "is_parallel_loading_enabled",
}  # fmt: skip
# Where the model came from, and the libraries' notes that differ with a process's hash seed.
NOT_SHAPING_ATTRIBUTES = {
    "name_or_path", "_name_or_path", "_commit_hash", "_use_default_values", "_original_object_hash",
}  # fmt: skip


class _Loading(NamedTuple):
    model: Any
    files: list[str]
    device: str
    quantizer: Any
    arguments: dict[str, Any]


def understand(call: dict[str, Any]) -> _Loading | None:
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
    shaping["dtype_plan"] = sorted((call.get("dtype_plan") or {}).items())  # made from a set
    files = list(map(os.fspath, files))
    return _Loading(call["model"], files, device, call.get("hf_quantizer"), shaping)


def is_stored_as_wanted(loading: _Loading, checkpoint: Checkpoint) -> bool:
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


def _key(loading: _Loading, checkpoint: Checkpoint, other_files: list[str]) -> str:
    """The empty model holds all that its class, its config and its constructor's arguments did."""
    from .._share.keys import libraries, spell, versions_of

    # diffusers may have filled these with random values, which the stored ones replace.
    stored = {entry.name: entry.shape for entry in checkpoint.select()}
    state = loading.model.state_dict(keep_vars=True)
    loaded = {name: t for name, t in state.items() if stored.get(name) == getattr(t, "shape", 0)}
    ids = set(map(id, loaded.values()))
    parts = {
        "libraries": libraries(),
        "model": loading.model,
        "loaded": [(name, type(t), t.dtype, vars(t)) for name, t in loaded.items()],
        "arguments": loading.arguments,
        "files": [[os.path.basename(file) for file in loading.files], versions_of(other_files)],
    }
    return spell(parts, NOT_SHAPING_ATTRIBUTES, lambda value: id(value) in ids)


def load_or_attach(supply: Supply, call: dict[str, Any], load: Callable[[], Any]) -> Any:
    """Stands for LOAD, which is the library's method with the arguments CALL."""
    from .._share.changes import Snapshot, replay
    from .._share.publishing import Claim, Unshareable

    loading = understand(call)
    # The second time that a model comes, it is for an adapter.
    if not loading or id(loading.model) in supply.seen:
        return load()
    supply.seen[id(loading.model)] = model = loading.model
    checkpoint = supply.open(loading.files[0])
    if supply.publish != "always" and is_stored_as_wanted(loading, checkpoint):
        return load()
    others = [file for file in loading.files if supply.open(file) is not checkpoint]
    try:
        key = _key(loading, checkpoint, others)
    except Unshareable as error:
        raise Unshareable(f"{checkpoint.location}: it cannot be shared: {error}") from error
    with Claim(checkpoint, type(model).__name__, key, loading.device) as claim:
        if claim.is_published:
            result = replay(claim, model)
        else:
            snapshot = Snapshot(model)
            with supply.building():
                result = load()
            result = snapshot.publish(claim, result)
        supply.published.append(claim.addresses)
        return result
