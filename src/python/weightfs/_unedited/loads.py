"""A model's way onto a GPU, and which kind of copy it shares there.

A model whose weights are nearly all of a checkpoint, as that stores them, uses the checkpoint's
copy. Any other has all of its weights in a published one, so that no model needs two.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._cow import holdings
from .._cow.report import tolerated
from .._integrations.sharing import MAX_COPIED, is_stored_as_wanted, understand
from .converted import Conversion
from .stored import Stored, file_of, stored_in

# A model that needs less than this part of its checkpoint is better off with a copy of its own.
LEAST_PART = 0.8

# The models that were loaded from a checkpoint, each with one of its files.
_origins: Any = WeakIdKeyDictionary()
# Keeps the refusal of a checkpoint for as long as its model may move tensors.
_refused: Any = WeakIdKeyDictionary()


class _Thread(threading.local):
    is_loading = False  # a model onto a GPU, to be shared
    conversion: Conversion | None = None


this_thread = _Thread()


class Plan(NamedTuple):
    model: torch.nn.Module
    stored: Stored
    device: torch.device
    is_as_stored: bool
    settings: object  # what tells it from other conversions of the same model


def note_origin(model: torch.nn.Module, file: str) -> None:
    # Its weights outlast this for a moment, so what became of them can still be counted.
    weakref.finalize(model, holdings.sweep).atexit = False
    _origins[model] = file


def has_origin(model: torch.nn.Module) -> bool:
    return model in _origins


def _size_of(weights: Any) -> int:
    return sum(weight.numel() * weight.element_size() for weight in weights)


def by_library(call: dict[str, Any]) -> Plan | None:
    """For the method with which transformers or diffusers loads weights, with its arguments."""
    model, files = call["model"], call.get("checkpoint_files") or call.get("resolved_model_file")
    # The second time that a model comes, it is for an adapter.
    if not files or has_origin(model):
        return None
    note_origin(model, os.path.abspath(files[0]))
    if not (found := understand(call)):
        _refused[model] = stored_in(_origins[model])
        _refused[model].refuse("the model is spread over several devices")
        return None
    if not (device := holdings.gpu_of(found.device)):
        return None
    stored = stored_in(_origins[model])
    is_whole = _size_of(model.parameters()) >= LEAST_PART * stored.size
    is_as_stored = is_whole and is_stored_as_wanted(found, stored.checkpoint)
    quantisation = getattr(found.quantizer, "quantization_config", None)
    return Plan(model, stored, device, is_as_stored, str(quantisation))


def by_module(
    model: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]
) -> Plan | None:
    """For `model.to(...)` or the like, which gives each weight to CONVERT."""
    weights = list(model.parameters())
    kinds = {(weight.dtype, weight.device) for weight in weights}
    if model in _refused or any(device.type not in ("cpu", "cuda") for _, device in kinds):
        return None
    results = {kind: convert(torch.empty(0, dtype=kind[0], device=kind[1])) for kind in kinds}
    targets = {kind: (result.dtype, result.device) for kind, result in results.items()}
    devices = {device for _, device in targets.values()}
    device = holdings.gpu_of(devices.pop()) if len(devices) == 1 else None
    if not device and any(weight.is_cuda for weight in weights):
        _refused[model] = None  # it is being offloaded, and will be back often
    changed = (w for w in weights if targets[w.dtype, w.device] != (w.dtype, w.device))
    size = _size_of(weights)
    if not device or _size_of(changed) <= MAX_COPIED * size:
        return None
    stored = stored_in(_origins[model])
    plain = (weight for weight in weights if type(weight) is torch.nn.Parameter)
    mapped = _size_of(w for w in plain if targets[w.dtype, w.device][0] == w.dtype and file_of(w))
    is_as_stored = mapped >= max((1 - MAX_COPIED) * size, LEAST_PART * stored.size)
    return Plan(model, stored, device, is_as_stored, sorted(str(t[0]) for t in targets.values()))


@contextlib.contextmanager
def loading(make_plan: Callable[..., Plan | None], *arguments: Any) -> Iterator[None]:
    """Around the load for which MAKE_PLAN(*ARGUMENTS) plans."""
    plan = conversion = None
    with tolerated():
        if not this_thread.is_loading and (plan := make_plan(*arguments)):
            forms = [(name, t.dtype, t.shape) for name, t in plan.model.named_parameters()]
            key = repr((forms, plan.settings))
            conversion = Conversion(plan.model, plan.stored, plan.device, key)
    if not plan or not conversion:
        yield
        return
    this_thread.is_loading = True
    try:
        if not plan.is_as_stored:
            this_thread.conversion = conversion
            with conversion.sharing():
                yield
            return
        yield
        # The files could not be mapped, as when they are packed, or the library made other tensors.
        with tolerated():
            if conversion.private_size() > LEAST_PART * _size_of(plan.model.parameters()):
                with conversion.sharing():
                    pass
    finally:
        vars(this_thread).clear()
