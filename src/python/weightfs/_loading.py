"""load and iterate: tensors that are the caller's own."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from . import _native
from ._checkpoint import Checkpoint, Entry, Path, Slice
from ._dtypes import BYTE, DTYPES
from ._frameworks import Framework, FrameworkName, Slab, choose
from ._group import Alone, Group
from ._plan import ALIGNMENT, SLAB_SIZE, Batch, Piece, plan
from ._progress import Bar
from ._waiting import interruptibly

# Seconds between looks at Ctrl-C and redrawings of the bar.
PERIOD = 0.05

T = TypeVar("T")


class Loader:
    """Fills slabs of one framework from one checkpoint."""

    def __init__(self, checkpoint: Checkpoint, framework: Framework, ranks: Alone) -> None:
        self.checkpoint = checkpoint
        self.framework = framework
        self.ranks = ranks

    def plan(self, entries: list[Entry], slab_size: int = SLAB_SIZE) -> list[Batch]:
        # A slab is padded to equal parts, and must stay within the size all the same.
        limit = slab_size - slab_size % (self.ranks.size * ALIGNMENT)
        return plan(entries, not self.framework.can_convert, limit)

    def with_room(self, take: Callable[[], T]) -> T:
        """Tries TAKE once more if the GPU is full and idle resident copies can give way."""
        try:
            return take()
        except self.framework.out_of_memory:
            if not self._evict():
                raise
        return take()

    def _evict(self) -> int:
        if self.framework.on_gpu:
            with contextlib.suppress(OSError):
                path = os.fsencode(self.checkpoint.location)
                return _native.evict(path, self.framework.device, True, True)
        return 0

    def convert(self, entry: Entry, tensor: Any) -> Any:
        if not self.framework.converts(entry):
            return tensor
        return self.with_room(lambda: self.framework.convert(entry, tensor))

    def start(self, batches: list[Batch]) -> tuple[list[Slab], _native.Copy]:
        slabs = []
        pieces: list[Piece] = []
        for batch in batches:
            low, high, size = self.ranks.part(batch.size)
            slabs.append(self.with_room(functools.partial(self.framework.allocate, size)))
            pieces += batch.pieces_within(low, high, slabs[-1].address)
        self.framework.synchronize()
        return slabs, _native.start(self.checkpoint.handle, pieces, self.framework.on_gpu, slabs)

    def finish(
        self, batches: list[Batch], slabs: list[Slab], copy: _native.Copy, bar: Bar
    ) -> list[Any]:
        """Makes the tensors while their bytes are on the way."""
        try:
            tensors = self.framework.tensors(
                (entry, slab, at)
                for batch, slab in zip(batches, slabs, strict=True)
                for entry, at in zip(batch.entries, batch.places, strict=True)
            )
            while (done := _native.wait(copy, PERIOD)) is not None:
                bar.update(done * self.ranks.size)
        finally:
            _native.stop(copy)
        bar.finish_step(sum(batch.size for batch in batches))
        return tensors

    def read(self, batches: list[Batch], bar: Bar) -> list[Any]:
        """The tensors of BATCHES, in one copy."""
        with self.ranks.together():
            slabs, copy = self.start(batches)
            tensors = self.finish(batches, slabs, copy, bar)
        for slab in slabs:
            self.ranks.gather(slab)
        self.framework.synchronize()
        return tensors

    def _read_ahead(self, batches: list[Batch], bar: Bar) -> Iterator[list[Any]]:
        ahead = self.start(batches[:1])
        try:
            for index, batch in enumerate(batches):
                tensors = self.finish([batch], *ahead, bar)
                ahead = self.start(batches[index + 1 : index + 2])
                yield tensors
        finally:
            _native.stop(ahead[1])

    def stream(self, batches: list[Batch], bar: Bar) -> Iterator[tuple[str, Any]]:
        """The finished tensors of BATCHES, a slab at a time."""
        if not batches:
            return
        # Ranks keep in step, which leaves no room for reading ahead.
        in_step = (self.read([batch], bar) for batch in batches)
        arriving = in_step if self.ranks.size > 1 else self._read_ahead(batches, bar)
        for batch, tensors in zip(batches, arriving, strict=True):
            tensors.reverse()
            with self.ranks.together():
                for entry in batch.entries:
                    yield entry.name, self.convert(entry, tensors.pop())

    def views(self, entries: list[Entry]) -> dict[str, Any]:
        """Those of ENTRIES that lie in their files as they are wanted, and aligned."""
        handle = self.checkpoint.handle
        origins = interruptibly(lambda: _native.origins(handle))
        mapped = functools.cache(lambda n: Slab(*interruptibly(lambda: _native.map(handle, n))))
        views = {}
        for entry in entries:
            origin = origins[entry.number]
            if origin and entry.size and not entry.cut and not self.framework.casts(entry):
                source, offset = origin
                if offset % (DTYPES.get(entry.dtype, BYTE).bits // 8) == 0:
                    at = offset + entry.skipped
                    views[entry.name] = self.framework.tensor(entry, mapped(source), at)
        return views

    def load(self, entries: list[Entry], progress: bool) -> dict[str, Any]:
        converts = self.framework.converts
        casting = self.framework.cast is not None
        converted = [entry for entry in entries if (casting or entry.cut) and converts(entry)]
        plain = [entry for entry in entries if not converts(entry)] if converted else entries
        first, second = self.plan(plain), self.plan(converted)
        with Bar(progress, sum(batch.size for batch in first + second)) as bar:
            tensors = dict(zip([e.name for e in plain], self.read(first, bar), strict=True))
            tensors.update(self.stream(second, bar))
        return _in_order(entries, tensors) if converted else tensors

    def map(self, entries: list[Entry], progress: bool) -> dict[str, Any]:
        """Views where there can be any, and copies of the rest."""
        views = self.views(entries)
        copies = self.load([entry for entry in entries if entry.name not in views], progress)
        return _in_order(entries, views | copies)


def _in_order(entries: list[Entry], tensors: dict[str, Any]) -> dict[str, Any]:
    return {entry.name: tensors[entry.name] for entry in entries}


def load(
    path: Path,
    device: object = "cpu",
    *,
    framework: FrameworkName = "torch",
    names: Iterable[str] | None = None,
    prefix: str | tuple[str, ...] | None = None,
    dtype: Any = None,
    slices: Mapping[str, Slice] | None = None,
    mmap: bool = False,
    group: Any = None,
    progress: bool = False,
    options: str = "",
) -> dict[str, Any]:
    """Loads a checkpoint's tensors, which are the caller's own and writable.

    Args:
        path: A checkpoint file, an index, or a directory with one model, in a mount or not.
        device: "cpu", "cuda", "cuda:N", a GPU's number, or a torch.device.
        framework: "torch", "numpy", or "dlpack" for objects that any from_dlpack takes.
        names: Only these tensors, each of which must exist.
        prefix: Only the tensors whose names start so.
        dtype: What floating-point tensors of 16 bits or more are cast to, a slab at a time.
        slices: For a tensor's name, the (dim, start, stop) to take of it.
        mmap: On "cpu", copy-on-write views of the files, which must then not be overwritten.
        group: A torch.distributed group, whose ranks all call this and each read a part.
        progress: Whether to draw a bar on stderr.
        options: For copies that run in this process, as in "threads=8,io=direct".
    """
    target = choose(framework, device, dtype)
    if mmap and (target.on_gpu or group is not None):
        raise ValueError('mmap=True needs device="cpu", and no group')
    ranks = Alone() if group is None else Group(group, target)
    with ranks.together():
        loader = Loader(Checkpoint(path, options), target, ranks)
        entries = loader.checkpoint.select(names, prefix, slices)
        loader.checkpoint.warn()
    ranks.agree(entries)
    return loader.map(entries, progress) if mmap else loader.load(entries, progress)


def iterate(
    path: Path,
    device: object = "cpu",
    *,
    framework: FrameworkName = "torch",
    names: Iterable[str] | None = None,
    prefix: str | tuple[str, ...] | None = None,
    dtype: Any = None,
    slices: Mapping[str, Slice] | None = None,
    progress: bool = False,
    options: str = "",
) -> Iterator[tuple[str, Any]]:
    """Yields (name, tensor) in the order of the files, reading one slab ahead.

    The arguments are those of `load`. A tensor stays valid for as long as it is kept.
    """
    target = choose(framework, device, dtype)
    loader = Loader(Checkpoint(path, options), target, Alone())
    loader.checkpoint.warn()
    batches = loader.plan(loader.checkpoint.select(names, prefix, slices))

    def tensors() -> Iterator[tuple[str, Any]]:
        with Bar(progress, sum(batch.size for batch in batches)) as bar:
            yield from loader.stream(batches, bar)

    return tensors()
