"""from_pretrained: the library chooses the files and builds the model, and we supply the bytes."""

import contextlib
import os
from typing import Any

from ._checkpoint import Path
from ._frameworks import choose, device_name
from ._hooks import supplying
from ._model_path import DIFFUSERS, TRANSFORMERS, ModelPath, model_path
from ._supply import Supply

# The part of a model's bytes that may be copies before it no longer counts as shared.
MAX_COPIED = 0.05


def _is_from(cls: Any, library: str) -> bool:
    return any(base.__module__.partition(".")[0] == library for base in cls.__mro__)


def _modules(model: Any) -> list[Any]:
    """The model, or a pipeline's."""
    import torch

    parts = [model] if isinstance(model, torch.nn.Module) else model.components.values()
    return [part for part in parts if isinstance(part, torch.nn.Module)]


def _place(cls: Any, device: object, arguments: dict[str, Any]) -> Any:
    """Puts DEVICE among the ARGUMENTS. Returns the context in which they mean it."""
    import torch

    if device_name(device) == "cpu":
        return contextlib.nullcontext()
    if arguments.get("device_map") is not None:
        raise ValueError("give device= or device_map=, not both")
    target = choose("torch", device)
    is_pipeline = _is_from(cls, "diffusers") and "Pipeline" in str(cls.__mro__)
    arguments["device_map"] = "cuda" if is_pipeline else {"": target.device}
    return torch.cuda.device(target.ordinal)


def _read_config(cls: Any, arguments: dict[str, Any]) -> None:
    """Reads a config= that is a path, which an Auto class of transformers would pass over."""
    is_path = isinstance(arguments.get("config"), str | os.PathLike)
    if not is_path or not _is_from(cls, "transformers"):
        return
    import transformers

    trust = arguments.get("trust_remote_code")
    reader = getattr(cls, "config_class", None) or transformers.AutoConfig
    config = reader.from_pretrained(arguments["config"], trust_remote_code=trust)
    for name in [name for name in arguments if hasattr(config, name)]:
        if name not in ("dtype", "torch_dtype", "quantization_config"):
            setattr(config, name, arguments.pop(name))
    arguments["config"] = config


def _refuse_copies(modules: list[Any], supply: Supply, path: str) -> None:
    stored = {n: t for tensors in supply.in_place.values() for n, t in tensors.items()}
    addresses = {t.data_ptr() for tensors in supply.in_place.values() for t in tensors.values()}
    parameters = [pair for module in modules for pair in module.named_parameters()]
    copies = [(name, p) for name, p in parameters if p.data_ptr() not in addresses]
    copied = sum(parameter.nbytes for _, parameter in copies)
    total = sum(parameter.nbytes for _, parameter in parameters)
    if copied <= MAX_COPIED * total:
        return
    name, largest = max(copies, key=lambda pair: pair[1].nbytes)
    why = f"builds tensors such as {name} anew, as when it fuses the experts of a mixture"
    if not stored:
        why = "has read the files by itself"
    elif (like := stored.get(name, max(stored.values(), key=_size))).dtype != largest.dtype:
        why = f"casts {like.dtype} to {largest.dtype}; give dtype={like.dtype}"
    raise ValueError(
        f"{path}: {copied / total:.0%} of the model would be this process's own copy, because "
        f"its library {why}. allow_copy=True accepts that"
    )


def _size(tensor: Any) -> int:
    return int(tensor.nbytes)


def _leave_stand_in(model: Any, path: ModelPath) -> None:
    if "disk" in (getattr(model, "hf_device_map", None) or {}).values():
        raise ValueError(f"{path.name}: to offload to disk, give a directory with the usual names")
    if hasattr(model, "register_to_config"):
        model.register_to_config(_name_or_path=path.name)
    else:
        model.name_or_path = model.config.name_or_path = path.name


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
    """cls.from_pretrained(path, **arguments), with the weights' bytes supplied by weightfs.

    Args:
        cls: A model class or an Auto class of transformers, or a model or pipeline of diffusers.
        path: What `cls` takes, or what `load` takes, with config.json beside the checkpoint.
        device: The device that the model is put on, in place of `device_map`.
        shared: Use the resident copy, as `attach` does. The parameters come frozen.
        allow_copy: With `shared`, accept that the library copies more than 5% of the bytes.
        progress: Whether to draw a bar on stderr.
    """
    given = os.fsdecode(path)
    names = DIFFUSERS if _is_from(cls, "diffusers") else TRANSFORMERS
    _read_config(cls, arguments)
    with (
        _place(cls, device, arguments),
        model_path(given, names, arguments) as found,
        Supply(found, shared, progress) as supply,
        supplying(supply),
    ):
        result = cls.from_pretrained(found.given, **arguments)
    model = result[0] if isinstance(result, tuple) else result  # with output_loading_info
    if found.checkpoint:
        _leave_stand_in(model, found)
    if shared:
        for module in _modules(model):
            module.requires_grad_(False)
        if not allow_copy:
            _refuse_copies(_modules(model), supply, given)
    return result
