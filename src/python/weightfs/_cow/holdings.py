"""The resident copies that this process holds, and the storages that share them.

A storage keeps its holding alive, and so the lease. One that has been written no longer needs it,
which only a sweep finds out. Whatever ends a holding waits for the GPU's work.
"""

import atexit
import functools
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from .._load.frameworks import Slab, Torch
from .._share.pickling import bytes_in, view_like, view_of
from . import first_write, lazy
from .first_write import MOST_RANGES
from .report import Unshared, say, size_text

# A smaller tensor is not worth a look at /proc, and is often written or given to Triton.
LEAST = 32 << 10
# Libraries choose their kernels by the alignment of an address, up to this.
ALIGNMENT = 256

_SHARE = "_weightfs_share"  # the attribute of a storage


class _Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.has_stopped = ""  # why nothing more is shared
        self.shared = 0  # bytes, ever
        self.made_private = 0


_process = _Process()


def _forget_after_fork() -> None:
    """The child cannot use the GPU. Its storages keep what they have, and are left alone."""
    global _process
    _process = _Process()


os.register_at_fork(after_in_child=_forget_after_fork)


def locked() -> AbstractContextManager[bool]:
    """Guards all the state of sharing. The garbage collector may take it at any moment."""
    return _process.lock


def _say_end(reason: str) -> None:
    say(f"no longer shared: {reason}")


class Holding:
    """SIZE bytes of GPU memory that storages can share. ON_STOP hears why all of that ends."""

    def __init__(
        self, slab: Slab, size: int, device: torch.device, on_stop: Callable[[str], None] = _say_end
    ) -> None:
        self.slab, self.size, self.device, self.on_stop = slab, size, device, on_stop
        self._anchors: list[torch.Tensor] = []
        self._typed: dict[torch.dtype, torch.Tensor] = {}
        table = first_write.ranges()
        with _process.lock:
            place = next((i for i in range(MOST_RANGES) if not table.ranges[i][1]), None)
            if place is None:
                raise Unshared(f"a process can hold {MOST_RANGES} copies")
            table.ranges[place][:] = slab.address, size
            table.count = max(table.count, place + 1)
        weakref.finalize(self, table.ranges[place].__setitem__, 1, 0).atexit = False

    def storage(self, at: int, size: int) -> torch.UntypedStorage:
        with _process.lock:
            if _process.has_stopped:
                raise Unshared(_process.has_stopped)
            storage, state, anchor = lazy.storage_at(self.slab.address + at, size, self.device)
            self._anchors.append(anchor)
            setattr(storage, _SHARE, _Share(self, state, size))
            _process.storages.add(storage)
            _process.shared += size
        return storage

    @functools.cached_property
    def whole(self) -> torch.UntypedStorage:
        """The memory as it is: a write to it does not copy."""
        return Torch(str(self.device), None).bytes_at(self.slab, 0, self.size).untyped_storage()

    def plain(self, at: int, size: int) -> torch.Tensor:
        return bytes_in(self.whole, at, size)

    def alias(self, like: torch.Tensor, at: int) -> torch.Tensor:
        """LIKE, with its storage at AT. This is on the way to each token, so it is one call."""
        dtype = like.dtype
        if (typed := self._typed.get(dtype)) is None:
            form = dtype, 0, (self.size // dtype.itemsize,), (1,)
            typed = self._typed[dtype] = view_of(self.whole, form)
        start = at // dtype.itemsize + like.storage_offset()
        return typed.as_strided(like.shape, like.stride(), start)


class _Share(NamedTuple):
    holding: Holding
    state: lazy.Lazy
    size: int


def _share_of(storage: torch.UntypedStorage) -> _Share | None:
    share: _Share | None = getattr(storage, _SHARE, None)
    return share if share and share.state.holds_for(storage) else None


def address_of(storage: torch.UntypedStorage) -> int | None:
    """None unless it is shared."""
    share = _share_of(storage)
    return share.state.address if share else None


def is_shared(tensor: torch.Tensor) -> bool:
    return _share_of(tensor.untyped_storage()) is not None


def plain_alias(tensor: torch.Tensor) -> torch.Tensor:
    """For an operator that only reads TENSOR, but asks for a pointer to write through."""
    share = _share_of(tensor.untyped_storage()) if tensor.layout == torch.strided else None
    if not share:
        return tensor
    return share.holding.alias(tensor, share.state.address - share.holding.slab.address)


def before_writing(tensors: list[torch.Tensor]) -> None:
    """For an operator that writes to TENSORS, but asks only for pointers to read through."""
    for tensor in tensors if _process.storages else ():
        if tensor.layout == torch.strided and is_shared(tensor):
            lazy.make_private(tensor.untyped_storage())


def sweep() -> None:
    """Ends the holdings that only written storages have."""
    ended = []  # outside the lock
    with _process.lock:
        for storage in list(_process.storages):
            # The garbage collector may start another sweep in the middle of this one.
            if not _share_of(storage) and (share := vars(storage).pop(_SHARE, None)):
                _process.storages.discard(storage)
                _process.made_private += share.size
                ended.append(share)


def make_private(holding: Holding | None = None) -> None:
    """The storages of HOLDING, or all."""
    with _process.lock:
        for storage in list(_process.storages):
            if (share := _share_of(storage)) and holding in (None, share.holding):
                lazy.make_private(storage)
    sweep()


def stop(reason: str) -> None:
    """From here on, every tensor is the process's own."""
    with _process.lock:
        _process.has_stopped = _process.has_stopped or reason
        shares = filter(None, map(_share_of, list(_process.storages)))
        listeners = {share.holding.on_stop for share in shares}
    for listener in listeners:
        listener(reason)
    make_private()


def _try_sharing(device: torch.device) -> bool:
    """Shares a tensor of torch's own, and writes to that through another."""
    values = torch.arange(1024, dtype=torch.int32, device="cpu")
    original = values.to(device)
    holding = Holding(Slab(original, original.data_ptr()), original.nbytes, device)
    tensor = view_like(holding.storage(0, original.nbytes), original)
    is_read = tensor.untyped_storage().nbytes() == values.nbytes and tensor.cpu().equal(values)
    if not (is_read and is_shared(tensor)):
        return False
    table = first_write.ranges()
    waits, writes = table.waits, first_write.count()
    tensor[:1].copy_(values[-1:])
    written = torch.cat([values[-1:], values[1:]])
    is_own = not is_shared(tensor) and table.waits > waits and first_write.count() > writes
    return is_own and tensor.cpu().equal(written) and original.cpu().equal(values)


@functools.cache
def _misfit(device: torch.device) -> str:
    counts = _process.shared, _process.made_private
    try:
        if _try_sharing(device):
            return ""
        cause = "a write does not go as it should"
    except (AttributeError, TypeError, RuntimeError, Unshared) as error:
        cause = str(error)
    finally:
        _process.shared, _process.made_private = counts
    return f"torch {torch.__version__} fails the check of copying on write: {cause}"


def check(device: torch.device) -> None:
    """Raises Unshared unless this process can share on DEVICE."""
    with _process.lock:
        if obstacle := _process.has_stopped or _misfit(device):
            raise Unshared(obstacle)


def gpu_of(device: Any) -> torch.device | None:
    """With its number, or None for another kind of device."""
    found = torch.device(device)
    if found.type != "cuda" or not torch.cuda.is_available():
        return None
    return found if found.index is not None else torch.device("cuda", torch.cuda.current_device())


@atexit.register
def _report() -> None:
    if not _process.shared or "WEIGHTFS_RUN_STATS" not in os.environ:
        return
    sweep()
    with _process.lock:
        still = sum(storage.nbytes() for storage in _process.storages)
    private = _process.made_private
    say(
        f"pid {os.getpid()} shared {size_text(_process.shared)}: {size_text(still)} is still "
        f"shared, {size_text(private)} became its own, and "
        f"{size_text(_process.shared - still - private)} was freed"
    )
