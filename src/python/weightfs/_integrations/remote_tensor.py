"""Tensors whose bytes are still on the network, for a library that expects those of a mapped file.

Each hides an ordinary tensor that has not been filled, and so takes no memory. Asking for its shape
or for a view fetches nothing. Any other use, on any thread, first fetches the bytes that the view
spans. The subclass has no data of its own, so code that gets round it fails rather than reads them.
"""

import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from .._load.checkpoint import Checkpoint, Entry
from .._load.frameworks import Torch
from .._load.plan import LAYOUT, read_to_host
from .views import ORIGIN, Origin, extent, is_harmless

# On the storage of a hidden tensor.
MISSING = "_weightfs_missing"


class _Missing:
    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._lock = threading.Lock()
        self._gaps = [(0, origin.entry.size)]

    def fill(self, view: torch.Tensor) -> None:
        """Each byte is filled once, since the library may have changed it afterwards."""
        checkpoint, entry = self._origin
        address = view.untyped_storage().data_ptr()
        start, end = (bound - address for bound in extent(view))
        with self._lock:
            parts = [(max(low, start), min(high, end)) for low, high in self._gaps]
            pieces = [(LAYOUT, entry.offset + a, b - a, address + a) for a, b in parts if a < b]
            if pieces:
                read_to_host(checkpoint, pieces, view)
            before = [(low, min(high, start)) for low, high in self._gaps]
            after = [(max(low, end), high) for low, high in self._gaps]
            self._gaps = [(low, high) for low, high in before + after if low < high]


def unfilled(value: Any) -> Any:
    """The tensor that VALUE hides, if any. Its elements may be used only through `filled`."""
    return value.hidden if isinstance(value, RemoteTensor) else value


def filled(tensor: Any) -> Any:
    """An ordinary tensor with TENSOR's bytes."""
    tensor = unfilled(tensor)
    with torch._C.DisableTorchFunction():
        storage = tensor.untyped_storage()
        if hasattr(storage, MISSING) and tensor.numel():
            vars(storage).pop(ORIGIN, None)
            getattr(storage, MISSING).fill(tensor)
    return tensor


def all_filled(values: Any) -> Any:
    """VALUES, with ordinary tensors in place of remote ones at any depth."""
    return tree_map(lambda v: filled(v) if isinstance(v, RemoteTensor) else v, values)


def _hide(value: Any) -> Any:
    return RemoteTensor(value) if isinstance(value, torch.Tensor) else value


class RemoteTensor(torch.Tensor):  # type: ignore[misc]
    hidden: torch.Tensor

    def __new__(cls, hidden: torch.Tensor) -> Any:
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            hidden.shape,
            hidden.stride(),
            hidden.storage_offset(),
            dtype=hidden.dtype,
            device="cpu",
        )
        self.hidden = hidden
        return self

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, given: Any = (), named: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            if given and isinstance(given[0], cls):
                hidden = tuple(map(unfilled, given))
                # contiguous() copies for another memory format.
                if is_harmless(function, hidden) and "memory_format" not in (named or {}):
                    result = function(hidden[0], *all_filled(given[1:]), **all_filled(named or {}))
                    if type(result) in (tuple, list):
                        return type(result)(map(_hide, result))
                    return _hide(result)
        return function(*all_filled(given), **all_filled(named or {}))

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, given: Any = (), named: dict[str, Any] | None = None
    ) -> Any:
        return function(*all_filled(given), **all_filled(named or {}))


def remote_tensors(checkpoint: Checkpoint) -> Iterable[tuple[str, Any]]:
    host = Torch("cpu", None)
    for entry in checkpoint.select():
        yield entry.name, _remote_tensor(host, checkpoint, entry)


def _remote_tensor(host: Torch, checkpoint: Checkpoint, entry: Entry) -> Any:
    with torch._C.DisableTorchFunction():
        hidden = host.empty(entry).owner
        origin = Origin(checkpoint, entry)
        vars(hidden.untyped_storage()).update({ORIGIN: origin, MISSING: _Missing(origin)})
        return RemoteTensor(hidden)
