"""The functions of torch that are wrapped. Each wrapper gives what the function would have."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._share.attach import status
from . import holdings, loads, moves, operators, stored
from .report import tolerated
from .wrapping import wrap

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
    if not (_is_plain(tensor) and tensor.is_cpu and stored.has_mappings()):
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


def _empty_cache(real: Any) -> Any:
    holdings.sweep()
    return real()


def _after_step(*_: object) -> None:
    if not _is_compiling():
        holdings.sweep()


def _before_graphs(real: Any, *given: Any, **named: Any) -> Any:
    holdings.stop("a CUDA graph needs weights whose addresses never change")
    return real(*given, **named)


def _mem_get_info(real: Any, device: Any = None) -> tuple[int, int]:
    """An idle copy goes when its memory is needed, so it must not make a program offload."""
    free, total = real(device)
    with tolerated():
        name = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
        copies = [copy for copy in status()["resident"] if copy["device"] == name]
        free += sum(copy["size"] for copy in copies if not copy["holders"] and not copy["kept"])
    return min(free, total), total


def _leave_uncompiled(*functions: Any) -> None:
    """Between the graphs of a compiled function, torch.compile would make more of these."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


def install() -> None:
    """Raises AttributeError for a torch that lacks what is needed to share safely."""
    wrap(torch.cuda.CUDAGraph, "capture_begin", _before_graphs)
    # Inductor has its first run of a graph allocate in the graph's pool, and checks what is there.
    wrap(torch._C, "_cuda_beginAllocateCurrentThreadToPool", _before_graphs)
    wrap(torch._C, "_cuda_emptyCache", _empty_cache)
    register_optimizer_step_post_hook(_after_step)
    for module in torch.cuda, torch.cuda.memory:
        wrap(module, "mem_get_info", _mem_get_info)
    operators.correct()
    wrap(torch.UntypedStorage, "to", _move_storage)
    wrap(torch.serialization, "_load", _unpickle)
    wrap(torch.TypedStorage, "_data_ptr", _typed_address)
    wrap(torch.nn.Module, "_apply", _apply)
    wrap(torch.nn.Module, "load_state_dict", _load_state_dict)
    # The first stands for all that `wrap` has made.
    _leave_uncompiled(torch.nn.Module._apply, _after_step, torch.Tensor.to, torch.Tensor.cuda)
    moves.intercept(torch.Tensor, _moved)
    # This comes last, since the others share nothing until a file has been mapped.
    wrap(torch.UntypedStorage, "from_file", _from_file)
