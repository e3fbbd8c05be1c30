"""Views of a checkpoint's tensors, and what can be done to them without touching their bytes."""

from typing import Any, NamedTuple

import torch

from .._load.checkpoint import Checkpoint, Entry

# What neither reads nor writes a tensor's elements, nor tells where they are.
_GETTERS = "data shape device dtype ndim T mT is_cuda is_cpu is_meta requires_grad nbytes itemsize"
_METHODS = """size dim numel nelement stride element_size is_contiguous is_floating_point __len__
    __hash__ detach narrow select view view_as t transpose permute squeeze unsqueeze chunk split
    unbind"""
HARMLESS = {getattr(torch.Tensor, name) for name in _METHODS.split()} | {
    getattr(torch.Tensor, name).__get__ for name in _GETTERS.split()
}
HARMLESS_IF_CONTIGUOUS = {torch.Tensor.reshape, torch.Tensor.contiguous, torch.Tensor.flatten}

# On a storage whose bytes are still those of its file.
ORIGIN = "_weightfs_origin"


class Origin(NamedTuple):
    checkpoint: Checkpoint
    entry: Entry


def is_basic(index: Any) -> bool:
    """Whether indexing with it gives a view."""
    parts = index if type(index) is tuple else (index,)
    return all(part is None or part is ... or type(part) in (int, slice) for part in parts)


def is_harmless(function: Any, given: Any) -> bool:
    if function is torch.Tensor.__getitem__:
        return is_basic(given[1])
    if function in HARMLESS_IF_CONTIGUOUS:
        return bool(given[0].is_contiguous())
    return function in HARMLESS


def extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses at which its elements start and end."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((count - 1) * step for count, step in steps)
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
