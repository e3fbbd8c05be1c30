"""from_pretrained: a transformers model around tensors that are already in place."""

import contextlib
import copy
import itertools
import json
import os
import pathlib
import threading
from collections.abc import Iterator
from typing import Any

from . import _native
from ._checkpoint import Checkpoint, Path
from ._frameworks import choose
from ._group import Alone
from ._loading import Loader
from ._resident import share

# The part of a model's bytes that may be copies before it no longer counts as in place.
MOST_COPIED = 0.05

_building = threading.Lock()


def _directories(checkpoint: Checkpoint) -> Iterator[pathlib.Path]:
    """Where the files beside the checkpoint may be found."""
    location = pathlib.Path(checkpoint.location)
    if not checkpoint.mounted:
        yield location.parent
        return
    top = next(parent for parent in location.parents if os.path.ismount(parent))
    yield top.joinpath("aligned", *location.relative_to(top).parts[1:-1])
    yield pathlib.Path(json.loads(_native.describe(checkpoint.handle))["files"][-1]).parent


def _configure(
    cls: Any, checkpoint: Checkpoint, directory: str | None, arguments: dict[str, Any]
) -> tuple[Any, Any, dict[str, Any]]:
    """The model's own class, its config, and the arguments that the config did not take."""
    import torch
    import transformers

    config = arguments.pop("config", None) or directory
    trust = {key: arguments.pop(key) for key in ["trust_remote_code"] if key in arguments}
    if config is None:
        raise FileNotFoundError(f"{checkpoint.location}: no config.json beside it; give config=")
    if isinstance(config, str | os.PathLike):
        passed = {k: arguments.pop(k) for k in ["dtype", "quantization_config"] if k in arguments}
        reader = getattr(cls, "config_class", None) or transformers.AutoConfig
        config, rest = reader.from_pretrained(
            config, return_unused_kwargs=True, **trust, **arguments
        )
        arguments = {key: rest[key] for key in arguments if key in rest} | passed
    if issubclass(cls, transformers.PreTrainedModel):
        return cls, config, arguments
    # An Auto class cannot be given tensors in place of a path, but it can say what it stands for.
    with torch.device("meta"):
        empty = cls.from_config(copy.deepcopy(config), **trust)
    if type(empty.config) is not type(config):
        whole, config = config, config.get_text_config()
        if quantization := getattr(whole, "quantization_config", None):
            config.quantization_config = quantization
    return type(empty), config, arguments


def _early_cast(cls: Any, config: Any, arguments: dict[str, Any]) -> Any:
    """The dtype to cast to while loading, unless the model wants some tensors in another."""
    mixed = (
        getattr(cls, "_keep_in_fp32_modules", None)
        or getattr(cls, "_keep_in_fp32_modules_strict", None)
        or getattr(config, "quantization_config", None)
        or arguments.get("quantization_config")
    )
    dtype = arguments.get("dtype")
    return None if mixed or dtype == "auto" or isinstance(dtype, dict) else dtype


@contextlib.contextmanager
def _without_warmup() -> Iterator[None]:
    """transformers reserves the model's size on the GPU before it loads; here that is twice."""
    from transformers import modeling_utils

    name = "caching_allocator_warmup"
    with _building:
        warmup = getattr(modeling_utils, name, None)
        setattr(modeling_utils, name, lambda *arguments, **keywords: None)
        try:
            yield
        finally:
            setattr(modeling_utils, name, warmup)


def _lies_in(tensor: Any, addresses: set[int]) -> bool:
    return tensor.untyped_storage().data_ptr() in addresses


def _refuse_copies(model: Any, tensors: dict[str, Any], location: str) -> None:
    addresses = {tensor.data_ptr() for tensor in tensors.values()}
    copies = {n: p for n, p in model.named_parameters() if not _lies_in(p, addresses)}
    copied = sum(parameter.nbytes for parameter in copies.values())
    total = sum(parameter.nbytes for parameter in model.parameters())
    if copied <= MOST_COPIED * total:
        return
    name = max(copies, key=lambda name: copies[name].nbytes)
    dtype = copies[name].dtype
    stored = (tensors[name] if name in tensors else max(tensors.values(), key=_size)).dtype
    why = (
        f"casts {stored} to {dtype}; give dtype={stored}"
        if stored != dtype
        else f"builds tensors such as {name} anew, as when it fuses the experts of a mixture"
    )
    raise ValueError(
        f"{location}: {copied / total:.0%} of the model would be this process's own copy, because "
        f"transformers {why}. allow_copy=True accepts that"
    )


def _size(tensor: Any) -> int:
    return int(tensor.nbytes)


def _leave_slabs(model: Any, tensors: dict[str, Any]) -> None:
    """Where transformers replaced much, copies the rest too, so that the slabs can end."""
    addresses = {tensor.data_ptr() for tensor in tensors.values()}
    loaded = sum(map(_size, tensors.values()))
    tensors.clear()
    held = itertools.chain(model.parameters(), model.buffers())
    kept = [tensor for tensor in held if _lies_in(tensor, addresses)]
    if sum(map(_size, kept)) < (1 - MOST_COPIED) * loaded:
        for tensor in kept:
            tensor.data = tensor.data.clone()


def from_pretrained(
    cls: Any,
    path: Path,
    device: object = "cpu",
    *,
    shared: bool = False,
    allow_copy: bool = False,
    progress: bool = False,
    **arguments: Any,
) -> Any:
    """Like cls.from_pretrained(path, **arguments), with the weights loaded by weightfs.

    Args:
        cls: A model class of transformers, or an Auto class.
        path: As for `load`, with config.json beside the checkpoint.
        device: The one device that the model is put on.
        shared: Use the mount's resident copy, as `attach` does. The parameters come frozen.
        allow_copy: With `shared`, accept that transformers copies more than 5% of the bytes.
        progress: Whether to draw a bar on stderr.
    """
    import transformers

    if "device_map" in arguments:
        raise ValueError("give device= rather than device_map=: the model goes on one device")
    if "torch_dtype" in arguments:
        arguments.setdefault("dtype", arguments.pop("torch_dtype"))
    checkpoint = Checkpoint(path)
    if checkpoint.location.endswith(".gguf"):
        raise ValueError(f"{checkpoint.location}: its tensors do not have transformers' names")
    directory = next(
        (str(d) for d in _directories(checkpoint) if os.path.exists(d / "config.json")), None
    )
    cls, config, arguments = _configure(cls, checkpoint, directory, arguments)
    if directory and os.path.exists(os.path.join(directory, "generation_config.json")):
        generation = transformers.GenerationConfig.from_pretrained(directory)
        arguments.setdefault("generation_config", generation)

    target = choose("torch", device, None if shared else _early_cast(cls, config, arguments))
    if shared:
        tensors = share(checkpoint, checkpoint.select(), target, progress)
    else:
        tensors = Loader(checkpoint, target, Alone()).load(checkpoint.select(), progress)
    if target.on_gpu:
        arguments["device_map"] = {"": target.device}
    with _without_warmup():
        result = cls.from_pretrained(None, config=config, state_dict=dict(tensors), **arguments)

    model = result[0] if isinstance(result, tuple) else result  # with output_loading_info
    model.name_or_path = model.config.name_or_path = directory or checkpoint.location
    if not shared:
        _leave_slabs(model, tensors)
        return result
    model.requires_grad_(False)
    if not allow_copy:
        _refuse_copies(model, tensors, checkpoint.location)
    return result
