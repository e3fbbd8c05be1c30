"""Lets the models of `weightfs.from_pretrained(shared=True)` write, in a program under --share.

They are shared as ever, and then get storages that copy on write. Without `run` they stay
read-only, since only its library can make that copy safe on every stream (shared_ranges.h).
"""

from typing import Any

import torch

from .._integrations.pretrained import modules_of
from .._load.frameworks import Slab
from .._share.pickling import move_into, tensors_inside
from . import holdings
from .holdings import Holding
from .loads import this_thread
from .report import tolerated


def _let_write(model: torch.nn.Module) -> None:
    by_storage: dict[torch.UntypedStorage, list[torch.Tensor]] = {}
    for weight in model.parameters():
        for tensor in tensors_inside(weight).values():
            if tensor.is_cuda and tensor.numel() and not tensor.untyped_storage().resizable():
                by_storage.setdefault(tensor.untyped_storage(), []).append(tensor)
    for device in {storage.device for storage in by_storage}:
        holdings.check(device)
        storages = [storage for storage in by_storage if storage.device == device]
        start = min(storage.data_ptr() for storage in storages)
        end = max(storage.data_ptr() + storage.nbytes() for storage in storages)
        holding = Holding(Slab(storages, start), end - start, device)
        for storage in storages:
            own = holding.storage(storage.data_ptr() - start, storage.nbytes())
            for tensor in by_storage[storage]:
                move_into(tensor, own, int(tensor.storage_offset()))


def from_pretrained(real: Any, *given: Any, **named: Any) -> Any:
    if not named.get("shared"):
        return real(*given, **named)
    was_loading, this_thread.is_loading = this_thread.is_loading, True
    try:
        result = real(*given, **named)
    finally:
        this_thread.is_loading = was_loading
    with tolerated():
        for model in modules_of(result, named):
            _let_write(model)
    return result
