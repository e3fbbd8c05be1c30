"""from_pretrained: the library chooses the files and builds the model, and we supply the bytes."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from .._load.checkpoint import Path
from .._load.frameworks import choose, device_name
from .._load.paths import path_text, scheme_of, without_secrets
from .._share.publishing import Unshareable
from .hooks import supplying
from .model_path import DIFFUSERS, TRANSFORMERS, model_path
from .remote_model import remote_model_path, small_files
from .sharing import MAX_COPIED
from .supply import Publish, Supply


def _is_from(cls: Any, library: str) -> bool:
    return any(base.__module__.partition(".")[0] == library for base in cls.__mro__)


def _is_pipeline(cls: Any) -> bool:
    return _is_from(cls, "diffusers") and "Pipeline" in str(cls.__mro__)


def _model(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result  # with output_loading_info


def _modules_of(result: Any, arguments: dict[str, Any]) -> list[Any]:
    """The model, or those of a pipeline that the caller has not given among the ARGUMENTS."""
    import torch

    model = _model(result)
    parts = [model] if isinstance(model, torch.nn.Module) else model.components.values()
    given = set(map(id, arguments.values()))
    return [part for part in parts if isinstance(part, torch.nn.Module) and id(part) not in given]


def _place(cls: Any, device: object, arguments: dict[str, Any]) -> Any:
    """Puts DEVICE among the ARGUMENTS. Returns the context in which they mean it."""
    import torch

    if device_name(device) == "cpu":
        return contextlib.nullcontext()
    if arguments.get("device_map") is not None:
        raise ValueError("give device= or device_map=, not both")
    target = choose("torch", device)
    arguments["device_map"] = "cuda" if _is_pipeline(cls) else {"": target.device}
    return torch.cuda.device(target.ordinal)


def _read_config(cls: Any, arguments: dict[str, Any]) -> None:
    """Reads a config= that is a path, which an Auto class of transformers would pass over."""
    is_path = isinstance(arguments.get("config"), str | os.PathLike)
    if not is_path or not _is_from(cls, "transformers"):
        return
    import transformers

    trust = arguments.get("trust_remote_code")
    reader = getattr(cls, "config_class", None) or transformers.AutoConfig
    path = path_text(arguments["config"])
    if scheme_of(path):
        path = str(small_files(path)[0])
    config = reader.from_pretrained(path, trust_remote_code=trust)
    for name in [name for name in arguments if hasattr(config, name)]:
        if name not in ("dtype", "torch_dtype", "quantization_config"):
            setattr(config, name, arguments.pop(name))
    arguments["config"] = config


def _copied_share(modules: list[Any], supply: Supply) -> float:
    """The part of the parameters' bytes that is this process's own."""
    from .._share.pickling import tensors_inside

    raw = {t.data_ptr() for tensors in supply.in_place.values() for t in tensors.values()}
    copied = total = 0
    weights = (weight for module in modules for weight in module.parameters())
    for tensor in (inner for weight in weights for inner in tensors_inside(weight).values()):
        address = tensor.data_ptr()
        is_shared = address in raw or any(address in span for span in supply.published)
        total += tensor.nbytes
        copied += 0 if is_shared else tensor.nbytes
    return copied / max(total, 1)


def _leave_stand_in(model: Any, name: str) -> None:
    places = getattr(model, "hf_device_map", None)  # a pipeline's may be one device's name
    if isinstance(places, dict) and "disk" in places.values():
        raise ValueError(f"{name}: to offload to disk, give a local directory with the usual names")
    if hasattr(model, "register_to_config"):
        model.register_to_config(_name_or_path=name)
    else:
        model.name_or_path = model.config.name_or_path = name


def _share(
    load: Callable[[Publish], tuple[Any, Supply]], name: str, arguments: dict[str, Any]
) -> Any:
    """The library's result, with its parameters in the raw copy or in published ones."""
    result, supply = load("if need be")
    copied = _copied_share(_modules_of(result, arguments), supply)
    if copied > MAX_COPIED and supply.in_place and supply.seen:
        # The shapes were the stored ones, but the library has made other tensors all the same.
        del result, supply
        result, supply = load("always")
        copied = _copied_share(_modules_of(result, arguments), supply)
    if copied > MAX_COPIED:
        raise Unshareable(
            f"{name}: {copied:.0%} of the model would be this process's own copy, because its "
            "library initialises that much, spreads it over devices, or reads the files by itself"
        )
    return result


def from_pretrained(
    cls: Any,
    path: Path,
    device: object = "cpu",
    *,
    shared: bool = False,
    allow_copy: bool = False,
    writable: bool = True,
    progress: bool = False,
    **arguments: Any,
) -> Any:
    """cls.from_pretrained(path, **arguments), with the weights' bytes supplied by weightfs.

    Args:
        cls: A model class or an Auto class of transformers, or a model or pipeline of diffusers.
        path: What `cls` takes, or what `load` takes, with config.json beside the checkpoint.
        device: The device that the model is put on, in place of `device_map`.
        shared: Use one copy of the parameters for all processes. They come frozen.
        allow_copy: With `shared`, publish nothing: what the library converts is a private copy.
        writable: With `shared`, whether a write on a GPU makes that parameter the process's own.
            Otherwise it is a CUDA error, but compiling, saving and CUDA graphs copy nothing.
        progress: Whether to draw a bar on stderr.
    """
    if not (writable or shared):
        raise ValueError("writable=False needs shared=True")
    given = path_text(path)
    names = DIFFUSERS if _is_from(cls, "diffusers") else TRANSFORMERS
    _read_config(cls, arguments)
    may_map = not arguments.get("disable_mmap")

    def load(publish: Publish) -> tuple[Any, Supply]:
        passed = dict(arguments)
        if scheme_of(given):
            finding = remote_model_path(given, names, _is_pipeline(cls), passed)
        else:
            finding = model_path(given, names, passed)
        with (
            _place(cls, device, passed),
            finding as found,
            Supply(found, shared, publish, progress, may_map) as supply,
            supplying(supply),
        ):
            result = cls.from_pretrained(found.given, **passed)
        if found.checkpoints:
            _leave_stand_in(_model(result), found.name)
        for part in map(os.path.basename, found.checkpoints.keys() - {found.given}):
            if getattr(result, part, None) is not None:
                _leave_stand_in(getattr(result, part), f"{found.name}/{part}")
        return result, supply

    try:
        if shared and not allow_copy:
            result = _share(load, without_secrets(given), arguments)
        else:
            result = load("never")[0]
    except Unshareable as error:
        raise ValueError(f"{error}. allow_copy=True accepts a private copy") from error
    modules = _modules_of(result, arguments) if shared else []
    for module in modules:
        module.requires_grad_(False)
    if writable and any(weight.is_cuda for module in modules for weight in module.parameters()):
        from .._cow.models import let_write

        let_write(modules)
    return result
