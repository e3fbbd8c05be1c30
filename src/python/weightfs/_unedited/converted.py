"""Weights that loading converts, and that are in no file: they are shared by their bytes.

The program makes each tensor as ever. The first process publishes them at the end of its load. The
others wait for that, compare each of their own as it arrives, and keep the published one if it is
equal. So a key only chooses the copy to compare with, and no key can give a wrong byte.
"""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .._cow import holdings, lazy
from .._cow.holdings import ALIGNMENT, LEAST, Holding
from .._cow.report import Unshared, say_unshared, size_text, tolerated
from .._share.pickling import bytes_in, is_wrapper, move_into, tensors_inside
from .._share.publishing import Claim
from .stored import Stored

# Seconds for which a process waits for another to publish, which may have been stopped.
PATIENCE = 600
# A process that could use less than this part of a copy would need more memory with it.
LEAST_USE = 0.5


def _weights_of(module: torch.nn.Module) -> dict[str, Any]:
    """Its own parameters and buffers, without those of its children."""
    return {name: t for name, t in (module._parameters | module._buffers).items() if t is not None}


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    start = int(tensor.storage_offset()) * tensor.element_size()
    return bytes_in(tensor.untyped_storage(), start, tensor.nbytes)


def _are_equal(own: torch.Tensor, published: torch.Tensor) -> bool:
    """In words, since torch takes a byte of memory for each comparison."""
    word = torch.uint8 if own.nbytes % 8 else torch.int64
    return bool(own.view(word).equal(published.view(word)))


class Conversion:
    """The weights that MODEL is about to get on DEVICE. Those that are there already stay."""

    def __init__(
        self, model: torch.nn.Module, stored: Stored, device: torch.device, key: str
    ) -> None:
        self._stored, self._device = stored, device
        self._label, self._key = type(model).__name__, key
        self._paths = {id(module): (path, module) for path, module in model.named_modules()}
        # The program may know their addresses. These keep each number from being used again.
        self._earlier = [
            StorageWeakRef(tensor.untyped_storage())
            for _, module in self._paths.values()
            for weight in _weights_of(module).values()
            for tensor in tensors_inside(weight).values()
            if tensor.is_cuda and not is_wrapper(tensor) and tensor.layout == torch.strided
        ]
        self._known = {earlier.cdata for earlier in self._earlier}
        self._holding: Holding | None = None
        self._places: dict[str, list[int]] = {}  # of the tensors that are still to be compared
        self._used = 0

    @property
    def is_published(self) -> bool:
        return self._holding is not None

    def _arrived(self, module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        path = self._paths[id(module)][0]
        for own_name, weight in _weights_of(module).items():
            for name, tensor in tensors_inside(weight, f"{path}.{own_name}").items():
                if (
                    tensor.device == self._device
                    and not is_wrapper(tensor)
                    and lazy.is_dense(tensor)
                    and tensor.untyped_storage().resizable()  # and so torch's own
                    and tensor.nbytes >= LEAST
                    and tensor.storage_offset() * tensor.element_size() % ALIGNMENT == 0
                    and tensor.untyped_storage()._cdata not in self._known
                    and not holdings.is_shared(tensor)
                    # Parts of one storage may have to stay together, as cuDNN's do.
                    and not isinstance(module, torch.nn.RNNBase)
                ):
                    yield name, tensor

    def _all_arrived(self) -> list[tuple[str, torch.Tensor]]:
        """A tied one comes once, under its first name."""
        modules = (module for _, module in reversed(self._paths.values()))
        return list({id(pair[1]): pair for m in modules for pair in self._arrived(m)}.values())

    def private_size(self) -> int:
        """The bytes that have arrived, could be shared, and are not."""
        return sum(tensor.nbytes for _, tensor in self._all_arrived())

    def compare(self, module: torch.nn.Module) -> None:
        """Shares those of MODULE's own weights that have arrived, and equal the published ones."""
        if not self._holding or id(module) not in self._paths:
            return
        with tolerated():
            for name, tensor in self._arrived(module):
                at, size = self._places.pop(name, (0, 0))
                if size == tensor.nbytes and _are_equal(
                    _bytes_of(tensor), self._holding.plain(at, size)
                ):
                    move_into(tensor, self._holding.storage(at, size), 0)
                    self._used += size

    def _publish(self, claim: Claim) -> None:
        # In the order of addresses, torch's segments empty soon.
        named = sorted(self._all_arrived(), key=lambda pair: pair[1].data_ptr())
        if not named:
            return

        def move(index: int, at: int) -> None:
            tensor = named[index][1]
            self._holding = self._holding or Holding(claim.slab, claim.size, self._device)
            self._holding.plain(at, tensor.nbytes).copy_(_bytes_of(tensor))
            move_into(tensor, self._holding.storage(at, tensor.nbytes), 0)

        places = claim.fill([tensor.nbytes for _, tensor in named], move)
        note = {name: (at, t.nbytes) for (name, t), at in zip(named, places, strict=True)}
        claim.finish(json.dumps(note).encode())

    def _finish_comparing(self, published: int) -> None:
        location = self._stored.checkpoint.location
        for _, module in self._paths.values():
            self.compare(module)
        torch.cuda.empty_cache()  # or torch would keep the memory of those that were replaced
        if self._used < published * LEAST_USE:
            holdings.make_private(self._holding)
            raise Unshared(f"{location}: another process has made other weights from it")
        if self._used < published:
            say_unshared(f"{location}: {size_text(published - self._used)} differs from the copy")

    @contextlib.contextmanager
    def sharing(self) -> Iterator[None]:
        """Around the loading."""
        deadline = time.monotonic() + PATIENCE

        def wait(*_: int) -> None:
            if time.monotonic() > deadline:
                raise Unshared(f"another process has been loading the model for {PATIENCE} s")

        with contextlib.ExitStack() as stack:
            stack.enter_context(self._stored.converted())
            claim = None
            with tolerated():
                holdings.check(self._device)
                holdings.sweep()
                made = Claim(self._stored.checkpoint, self._label, self._key, self._device, wait)
                stack.enter_context(made)
                if made.note is not None:
                    self._places = json.loads(made.note)
                    self._holding = Holding(made.slab, made.size, self._device)
                claim = made
            published = sum(size for _, size in self._places.values())
            yield
            with tolerated():
                if claim and claim.is_published:
                    self._finish_comparing(published)
                elif claim:
                    self._publish(claim)
