"""Tensors that go to a GPU as a checkpoint stores them: they become parts of its resident copy.

Loaders map a file, and move views of the mapping. The library proves for each that the program has
not changed its bytes, and that the file is the version that is resident.
"""

import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Iterator

import torch

from .. import _native
from .._cow import holdings, lazy
from .._cow.holdings import ALIGNMENT, LEAST, Holding
from .._cow.report import Unshared, say_unshared
from .._load.checkpoint import Checkpoint
from .._load.frameworks import Slab
from .._share.keys import versions_of
from .._share.pickling import view_like
from . import moves

# A program that drops a mapping's tensors more often than this is streaming or offloading them.
MOST_ATTACHMENTS = 2


class Stored:
    """One version of a checkpoint. It lasts while the program maps it or shares it."""

    def __init__(self, file: str) -> None:
        self.checkpoint = Checkpoint(file)
        self.size = sum(entry.size for entry in self.checkpoint.select())
        names = self.checkpoint.file_names | {os.path.basename(file)}
        files = (os.path.join(os.path.dirname(file), name) for name in names)
        self._versions = {file: versions_of([file]) for file in files if os.path.exists(file)}
        self._attaching = threading.Lock()  # never taken inside the lock of `holdings`
        self._holdings: dict[torch.device, weakref.ref[Holding]] = {}
        self._attachments: collections.Counter[torch.device] = collections.Counter()
        self._refused: set[torch.device | None] = set()  # None stands for every device
        self._conversions = 0

    def has(self, file: str) -> bool:
        return file in self._versions and self._versions[file] == versions_of([file])

    def refuse(self, reason: str) -> None:
        self._refused.add(None)
        say_unshared(f"{self.checkpoint.location}: {reason}")

    @contextlib.contextmanager
    def converted(self) -> Iterator[None]:
        """Within this, most tensors go into another copy, so the few others must not need this."""
        self._conversions += 1
        try:
            yield
        finally:
            self._conversions -= 1

    def _attach(self, device: torch.device) -> Holding:
        holdings.check(device)
        holdings.sweep()
        self._attachments[device] += 1
        if self._attachments[device] > MOST_ATTACHMENTS:
            raise Unshared(f"{self.checkpoint.location}: the program does not keep its tensors")
        slab = Slab(*_native.attach(self.checkpoint.handle, str(device), lambda *_: None))
        size = _native.note(slab.owner)[1]
        return Holding(Slab((slab.owner, self), slab.address), size, device)

    def _holding(self, device: torch.device) -> Holding:
        with self._attaching:
            known = self._holdings.get(device)
            if holding := known and known():
                return holding
            try:
                holding = self._attach(device)
            except Exception:
                self._refused.add(device)
                raise
            self._holdings[device] = weakref.ref(holding)
            return holding

    def moved(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor | None:
        if self._conversions or self._refused & {None, device}:
            return None
        at = _native.find_mapped(self.checkpoint.handle, tensor.data_ptr(), tensor.nbytes)
        if at % ALIGNMENT:
            return None
        return view_like(self._holding(device).storage(at, tensor.nbytes), tensor)


class _Mapping:
    def __init__(self, file: str, storage: torch.UntypedStorage) -> None:
        self.file = file
        self.addresses = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        self.stored: Stored | None = None
        self.is_no_checkpoint = False


# The lock of `holdings` guards these two.
_mappings: weakref.WeakKeyDictionary[torch.UntypedStorage, _Mapping] = weakref.WeakKeyDictionary()
_open: weakref.WeakSet[Stored] = weakref.WeakSet()


def _forget_after_fork() -> None:
    _open.clear()
    _mappings.clear()


os.register_at_fork(after_in_child=_forget_after_fork)


def _note_unmapping() -> None:
    with holdings.locked():
        moves.is_wanted = any(True for _ in _mappings)  # which leaves out those that have gone


def note_mapping(file: str, storage: torch.UntypedStorage) -> None:
    with holdings.locked():
        _mappings[storage] = _Mapping(os.path.abspath(file), storage)
        moves.is_wanted = True
    weakref.finalize(storage, _note_unmapping).atexit = False


def stored_in(file: str) -> Stored:
    """The checkpoint that FILE, an absolute path, is a part of."""
    with holdings.locked():
        stored = next((stored for stored in _open if stored.has(file)), None) or Stored(file)
        _open.add(stored)
        return stored


def _mapping_of(tensor: torch.Tensor) -> _Mapping | None:
    if not (_mappings and tensor.is_cpu and lazy.is_dense(tensor)):
        return None
    address = tensor.data_ptr()
    with holdings.locked():
        return next((found for found in _mappings.values() if address in found.addresses), None)


def file_of(tensor: torch.Tensor) -> str | None:
    mapping = _mapping_of(tensor)
    return mapping.file if mapping else None


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor | None:
    """What `tensor.to(device)` gives, but shared; or None. It raises what is worth saying."""
    mapping = _mapping_of(tensor)
    if not mapping or mapping.is_no_checkpoint or tensor.nbytes < LEAST:
        return None
    try:
        mapping.stored = mapping.stored or stored_in(mapping.file)
    except OSError:
        mapping.is_no_checkpoint = True
        raise
    return mapping.stored.moved(tensor, device)
