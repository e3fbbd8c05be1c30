"""Lets a model of `from_pretrained(shared=True)` write: its storages then copy on write."""

import warnings
from collections.abc import Iterable

import torch

from .._load.frameworks import Slab
from .._share.pickling import move_into
from . import guards, holdings
from .holdings import Holding
from .report import Unshared


def _may_be_written(weight: torch.Tensor) -> bool:
    """The kernels for a quantised weight ask for its address, which would make it private."""
    is_plain = type(weight) is torch.nn.Parameter and weight.is_floating_point()
    return is_plain and weight.element_size() > 1


def _is_resident(weight: torch.Tensor) -> bool:
    return weight.is_cuda and weight.numel() > 0 and not weight.untyped_storage().resizable()


def _warn_of_end(reason: str) -> None:
    warnings.warn(
        f"a shared model now has its own copy: {reason}. "
        "With writable=False, from_pretrained's models are read-only and stay shared",
        stacklevel=1,
    )


def _let_write(model: torch.nn.Module) -> None:
    by_storage: dict[torch.UntypedStorage, list[torch.Tensor]] = {}
    for weight in filter(_is_resident, filter(_may_be_written, model.parameters())):
        by_storage.setdefault(weight.untyped_storage(), []).append(weight)
    for device in {storage.device for storage in by_storage}:
        guards.install()
        holdings.check(device)
        holdings.sweep()
        storages = [storage for storage in by_storage if storage.device == device]
        start = min(storage.data_ptr() for storage in storages)
        end = max(storage.data_ptr() + storage.nbytes() for storage in storages)
        holding = Holding(Slab(storages, start), end - start, device, _warn_of_end)
        for storage in storages:
            own = holding.storage(storage.data_ptr() - start, storage.nbytes())
            for weight in by_storage[storage]:
                move_into(weight, own, int(weight.storage_offset()))


def let_write(models: Iterable[torch.nn.Module]) -> None:
    try:
        for model in models:
            _let_write(model)
    except Unshared as error:
        warnings.warn(
            f"this shared model is read-only, so a write to it is a CUDA error: {error}. "
            "writable=False asks for that",
            stacklevel=3,
        )
