"""The functions of torch that are wrapped. Each wrapper gives what the function would have."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from .._cow import guards, holdings
from .._cow.report import tolerated
from .._cow.wrapping import wrap
from .._share.attach import status
from . import loads, moves, stored

_PLAIN = torch.Tensor, torch.nn.Parameter
# The methods of a module whose function may be tried on an empty tensor.
_CONVERSIONS = tuple(f"Module.{name}." for name in ("to", "cuda", "half", "bfloat16", "float"))

_unpickling: set[int] = set()  # the threads that are in torch.load

_is_compiling = torch.compiler.is_compiling
_is_overridden = torch._C._has_torch_function_unary


def _is_plain(tensor: Any) -> bool:
    """Under a mode of torch's, the wrapper is called once more from inside that."""
    return not _is_compiling() and type(tensor) in _PLAIN and not _is_overridden(tensor)


def _is_watched(tensor: torch.Tensor) -> bool:
    """Whether autograd, a transformation or a tracer has to see what is done with it."""
    return bool(
        (tensor.requires_grad and torch.is_grad_enabled())
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch.jit.is_tracing()
    )


def _moved(tensor: Any, given: tuple[Any, ...], named: dict[str, Any]) -> torch.Tensor | None:
    if not (_is_plain(tensor) and tensor.is_cpu and moves.is_wanted):
        return None
    try:
        target, dtype, _, order = torch._C._nn._parse_to(*given, **named)
    except (TypeError, RuntimeError):  # it does not know copy=
        return None
    if target is None or dtype not in (None, tensor.dtype):
        return None
    with tolerated():
        if order in (None, torch.preserve_format) and not _is_watched(tensor):
            device = holdings.gpu_of(target)
            return stored.moved(tensor, device) if device else None
    return None


def _from_file(real: Any, filename: Any, *given: Any, **named: Any) -> Any:
    storage = real(filename, *given, **named)
    stored.note_mapping(os.fsdecode(filename), storage)
    return storage


def _move_storage(real: Any, storage: Any, *, device: Any, **named: Any) -> Any:
    """As torch.load does for its map_location."""
    if not _is_compiling() and storage.device.type == "cpu":
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        if (moved := _moved(whole, (device,), named)) is not None:
            return moved.untyped_storage()
    return real(storage, device=device, **named)


def _unpickle(real: Any, *given: Any, **named: Any) -> Any:
    _unpickling.add(threading.get_ident())
    try:
        return real(*given, **named)
    finally:
        _unpickling.discard(threading.get_ident())


def _typed_address(real: Any, typed: Any) -> Any:
    """Older releases of torch.load ask each storage for a pointer, only to compare it with 0."""
    address = threading.get_ident() in _unpickling and holdings.address_of(typed._untyped_storage)
    return address or real(typed)


def _apply(real: Any, module: Any, fn: Callable[..., Any], *given: Any, **named: Any) -> Any:
    if _is_compiling():
        return real(module, fn, *given, **named)
    is_load = loads.has_origin(module) and getattr(fn, "__qualname__", "").startswith(_CONVERSIONS)
    with loads.loading(loads.by_module, module, fn) if is_load else contextlib.nullcontext():
        result = real(module, fn, *given, **named)
        if loads.this_thread.conversion:
            loads.this_thread.conversion.compare(module)
    return result


def _load_state_dict(real: Any, module: Any, state_dict: Any, *given: Any, **named: Any) -> Any:
    result = real(module, state_dict, *given, **named)
    with tolerated():
        tensors = [tensor for tensor in state_dict.values() if _is_plain(tensor) and tensor.is_cpu]
        file = stored.file_of(max(tensors, key=torch.Tensor.numel)) if tensors else None
        if file and not loads.has_origin(module):
            loads.note_origin(module, file)
    return result


def _mem_get_info(real: Any, device: Any = None) -> tuple[int, int]:
    """An idle copy goes when its memory is needed, so it must not make a program offload."""
    free, total = real(device)
    with tolerated():
        name = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
        copies = [copy for copy in status()["resident"] if copy["device"] == name]
        free += sum(copy["size"] for copy in copies if not copy["holders"] and not copy["kept"])
    return min(free, total), total


def install() -> None:
    """Raises Unshared or AttributeError for a torch that lacks what is needed to share safely."""
    guards.install()
    for module in torch.cuda, torch.cuda.memory:
        wrap(module, "mem_get_info", _mem_get_info)
    wrap(torch.UntypedStorage, "to", _move_storage)
    wrap(torch.serialization, "_load", _unpickle)
    wrap(torch.TypedStorage, "_data_ptr", _typed_address)
    wrap(torch.nn.Module, "_apply", _apply)
    wrap(torch.nn.Module, "load_state_dict", _load_state_dict)
    guards.leave_uncompiled(torch.Tensor.to, torch.Tensor.cuda)
    moves.intercept(torch, _moved)
    # This comes last, since the others share nothing until a file has been mapped.
    wrap(torch.UntypedStorage, "from_file", _from_file)
