"""The ranks that share a load: each reads its part of every slab, and gathers the others'."""

import contextlib
import ctypes
import hashlib
import os
import random
from collections.abc import Iterator
from typing import Any

from .checkpoint import Checkpoint, Entry, Path
from .frameworks import Framework, Slab, Torch
from .paths import scheme_of
from .plan import ALIGNMENT, LAYOUT, read_to_host

# Ranks compare this many bytes of this many tensors. That tells a model from its fine-tune, which
# has the same shapes, and on a cold disk it takes few seeks.
SAMPLE_SIZE = 256
MAX_SAMPLES = 512


def _samples(checkpoint: Checkpoint, entries: list[Entry]) -> bytes:
    """From the middle of each tensor, or of a choice that is the same on every rank."""
    chosen = random.Random(0).sample(entries, min(len(entries), MAX_SAMPLES))
    memory = ctypes.create_string_buffer(len(chosen) * SAMPLE_SIZE)
    pieces = []
    for index, entry in enumerate(chosen):
        if size := min(entry.size, SAMPLE_SIZE):
            address = ctypes.addressof(memory) + index * SAMPLE_SIZE
            pieces.append((LAYOUT, entry.offset + (entry.size - size) // 2, size, address))
    read_to_host(checkpoint, sorted(pieces), memory)
    return memory.raw


def _remote_version(checkpoint: Checkpoint) -> str | None:
    if scheme_of(checkpoint.location) == "hf":
        return checkpoint.location  # it holds the commit
    return checkpoint.meta()["version"] if checkpoint.is_remote else None


class Alone:
    """A process that reads everything itself."""

    size = 1

    def part(self, size: int) -> tuple[int, int, int]:
        """Of SIZE bytes: where this rank's part starts and ends, and how much to allocate."""
        return 0, size, size

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Fails on every rank if the block fails on one, so that none waits for ever."""
        yield

    def pin(self, path: Path, checkpoint: Checkpoint) -> str:
        """What to open in place of CHECKPOINT, so that all who gave PATH have one version."""
        return checkpoint.location

    def agree(self, checkpoint: Checkpoint, entries: list[Entry]) -> None:
        """Fails unless every rank is about to load the same."""

    def gather(self, slab: Slab) -> None:
        """Fills in the other ranks' parts."""


class Group(Alone):
    def __init__(self, group: Any, framework: Framework) -> None:
        if not isinstance(framework, Torch):
            raise ValueError('group= needs framework="torch"')
        import torch.distributed

        self._torch = torch
        self._group = group
        self._framework = framework
        self._rank = torch.distributed.get_rank(group)
        if self._rank < 0:
            raise ValueError("this process is not in the group")
        self.size = torch.distributed.get_world_size(group)

    def part(self, size: int) -> tuple[int, int, int]:
        each = -(-size // (self.size * ALIGNMENT)) * ALIGNMENT
        return self._rank * each, (self._rank + 1) * each, self.size * each

    def _exchange(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        with contextlib.ExitStack() as stack:
            if self._framework.on_gpu:  # NCCL sends objects from the current device
                stack.enter_context(self._torch.cuda.device(self._framework.ordinal))
            self._torch.distributed.all_gather_object(values, value, group=self._group)
        return values

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._exchange(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self._exchange(None)):
            if failure:
                raise RuntimeError(f"rank {rank} could not load its part: {failure}")

    def pin(self, path: Path, checkpoint: Checkpoint) -> str:
        if not checkpoint.is_remote:
            self._exchange((None, None))
            return checkpoint.location
        url = hashlib.sha256(os.fsencode(path)).digest()  # it may hold a password
        found = self._exchange((url, _remote_version(checkpoint)))
        versions = [version for given, version in found if given == url]
        if scheme_of(checkpoint.location) == "hf":
            return str(versions[0])
        if len(set(versions)) > 1:
            raise ValueError(f"{checkpoint.location}: it was replaced while the ranks opened it")
        return checkpoint.location

    def agree(self, checkpoint: Checkpoint, entries: list[Entry]) -> None:
        parts = [(e.name, e.dtype, e.shape, e.size, e.skipped, e.cut) for e in entries]
        digest = hashlib.sha256(ascii((self._framework.cast_name, parts)).encode()).hexdigest()
        if len(set(self._exchange(digest))) > 1:
            raise ValueError(
                "with group=, every rank must name the same checkpoint, tensors, slices and dtype"
            )
        versions = set(self._exchange(_remote_version(checkpoint)))
        if len(versions) == 1 and checkpoint.is_remote:
            return  # and no sample has to travel to every rank
        with self.together():
            samples = _samples(checkpoint, entries) if self.size > 1 else b""
        if len(set(self._exchange(hashlib.sha256(samples).hexdigest()))) > 1:
            raise ValueError(
                f"{checkpoint.location}: with group=, another rank's checkpoint has other values"
            )

    def gather(self, slab: Slab) -> None:
        distributed = self._torch.distributed
        # torch is renaming it.
        gather = (
            getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor
        )
        if slab.owner.numel():
            gather(slab.owner, slab.owner.chunk(self.size)[self._rank], group=self._group)
