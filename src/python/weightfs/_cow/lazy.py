"""Storages that read memory which torch has not allocated, and copy it at their first write.

Torch has such storages (`_lazy_clone`), but only over its own memory. Its memory pools could bring
other memory in, but newer releases clone that at once. So a little of torch's is cloned, and the
clone is then given another address and size. Those are two words of the storage's C++ object, which
are found by their values in each one, so nothing is assumed of its layout.

The original, its anchor, must outlive the clone, since the last owner would take the memory over.
"""

import ctypes
from typing import Any, NamedTuple

import torch

from .report import Unshared

# The address and the size are among the first words of an object that is longer than this.
_WORDS = 9
# No count, flag or pointer among those has this value.
_ANCHOR_SIZE = 509


class Lazy(NamedTuple):
    """What tells whether a storage still reads the other memory."""

    word: int
    address: int

    def holds_for(self, storage: torch.UntypedStorage) -> bool:
        return ctypes.c_uint64.from_address(storage._cdata + 8 * self.word).value == self.address


def _words_of(storage: torch.UntypedStorage) -> Any:
    return (ctypes.c_uint64 * _WORDS).from_address(storage._cdata)


def _find(words: list[int], value: int) -> int:
    if words.count(value) != 1:
        raise Unshared(f"the storages of torch {torch.__version__} are not as weightfs knows them")
    return words.index(value)


def storage_at(
    address: int, size: int, device: torch.device
) -> tuple[torch.UntypedStorage, Lazy, torch.Tensor]:
    """A storage of SIZE bytes at ADDRESS, and last its anchor."""
    anchor = torch.empty(_ANCHOR_SIZE, dtype=torch.uint8, device=device)
    own_address = anchor.data_ptr()
    clone = anchor._lazy_clone()
    if not torch._C._is_cow_tensor(clone):
        raise Unshared("torch copies at once here, as it does in a memory pool")
    storage = clone.untyped_storage()
    words = _words_of(storage)
    address_word, size_word = _find(words[:], own_address), _find(words[:], _ANCHOR_SIZE)
    words[address_word], words[size_word] = address, size
    return storage, Lazy(address_word, address), anchor


def make_private(storage: torch.UntypedStorage) -> None:
    storage.data_ptr()  # for writing, as far as torch can tell


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is one run of bytes, which are its values, in any order of its dimensions."""
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    if is_special or tensor.layout != torch.strided:
        return False
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return bool(tensor.is_contiguous() or tensor.detach().permute(order).is_contiguous())
