"""load and iterate: tensors that are the caller's own."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from .. import _native
from .checkpoint import Checkpoint, Entry, Path, Slice, name_set
from .dtypes import BYTE, DTYPES
from .frameworks import Framework, FrameworkName, Slab, Torch, choose, uncollected
from .group import Alone, Group
from .plan import ALIGNMENT, LAYOUT, PERIOD, SLAB_SIZE, Batch, Piece, plan
from .progress import Bar
from .waiting import interruptibly

# Batches whose memory is taken from the driver at once, which takes as long as for one. It goes
# back to the driver only as a whole, so more would let one kept tensor keep too much from others.
RESERVED_TOGETHER = 4
# torch cuts tensors of up to this size from blocks of their own kind.
SMALL_TENSOR = 1 << 20

T = TypeVar("T")


class _Underway(NamedTuple):
    batches: list[Batch]
    slabs: list[Slab]
    copy: _native.Copy


class Loader:
    """Fills slabs of one framework from one checkpoint.

    With `own_storage`, each tensor is an allocation of torch's. It is read straight into that
    where it can be, and else copied out of its slab.
    """

    def __init__(
        self, checkpoint: Checkpoint, framework: Framework, ranks: Alone, own_storage: bool = False
    ) -> None:
        self.checkpoint = checkpoint
        self.framework = framework
        self.ranks = ranks
        self._copies_out = own_storage and isinstance(ranks, Group)
        alone = own_storage and not self._copies_out
        self._allocator = framework if alone and isinstance(framework, Torch) else None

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
                is_local = not self.checkpoint.is_remote
                path = os.fsencode(self.checkpoint.location) if is_local else None
                return _native.evict(path, self.framework.device, True, True)
        return 0

    def convert(self, entry: Entry, tensor: Any) -> Any:
        if not (self._copies_out or self.framework.converts(entry)):
            return tensor
        return self.with_room(lambda: self.framework.convert(entry, tensor))

    def _allocate(self, batch: Batch, slabs: list[Slab], pieces: list[Piece]) -> None:
        if not self._allocator:
            low, high, size = self.ranks.part(batch.size)
            slabs.append(self.with_room(functools.partial(self.framework.allocate, size)))
            pieces += batch.pieces_within(low, high, slabs[-1].address)
            return
        for entry in batch.entries:
            slabs.append(self.with_room(functools.partial(self._allocator.empty, entry)))
            pieces.append((LAYOUT, entry.offset, entry.size, slabs[-1].address))

    def _reserve(self, batches: list[Batch]) -> None:
        if self._allocator:
            sizes = [e.size for batch in batches for e in batch.entries if e.size > SMALL_TENSOR]
        else:
            sizes = [self.ranks.part(batch.size)[2] for batch in batches]
        if len(sizes) > 1:
            self.framework.reserve(sum(size + -size % 512 for size in sizes))

    def start(self, batches: list[Batch]) -> _Underway:
        slabs: list[Slab] = []
        pieces: list[Piece] = []
        with uncollected():
            for index, batch in enumerate(batches):
                if index % RESERVED_TOGETHER == 0:
                    self._reserve(batches[index : index + RESERVED_TOGETHER])
                self._allocate(batch, slabs, pieces)
        self.framework.synchronize()
        copy = _native.start(self.checkpoint.handle, pieces, self.framework.on_gpu, slabs)
        return _Underway(batches, slabs, copy)

    def _tensors(self, batches: list[Batch], slabs: list[Slab]) -> dict[str, Any]:
        names = [name for batch in batches for name in _native.names(batch.entries)]
        if self._allocator:
            return dict(zip(names, (slab.owner for slab in slabs), strict=True))
        tensors = []
        for batch, slab in zip(batches, slabs, strict=True):
            tensors += self.framework.tensors(batch.entries, slab, batch.places)
        return dict(zip(names, tensors, strict=True))

    def finish(self, underway: _Underway, bar: Bar) -> dict[str, Any]:
        """Makes the tensors while their bytes are on the way."""
        batches, slabs, copy = underway
        try:
            with uncollected():
                tensors = self._tensors(batches, slabs)
            while (done := _native.wait(copy, PERIOD)) is not None:
                bar.update(done * self.ranks.size)
        finally:
            _native.stop(copy)
        bar.finish_step(sum(batch.size for batch in batches))
        return tensors

    def read(self, batches: list[Batch], bar: Bar) -> dict[str, Any]:
        """The tensors of BATCHES, in one copy."""
        with self.ranks.together():
            underway = self.start(batches)
            tensors = self.finish(underway, bar)
        for slab in underway.slabs:
            self.ranks.gather(slab)
        self.framework.synchronize()
        return tensors

    def _read_ahead(self, batches: list[Batch], bar: Bar) -> Iterator[dict[str, Any]]:
        ahead = self.start(batches[:1])
        try:
            for index in range(len(batches)):
                tensors = self.finish(ahead, bar)
                ahead = self.start(batches[index + 1 : index + 2])
                yield tensors
        finally:
            _native.stop(ahead.copy)

    def stream(self, batches: list[Batch], bar: Bar) -> Iterator[tuple[str, Any]]:
        """The finished tensors of BATCHES, a slab at a time."""
        if not batches:
            return
        # Ranks keep in step, which leaves no room for reading ahead.
        in_step = (self.read([batch], bar) for batch in batches)
        arriving = in_step if self.ranks.size > 1 else self._read_ahead(batches, bar)
        for batch, tensors in zip(batches, arriving, strict=True):
            with self.ranks.together():
                for name, entry in zip(list(tensors), batch.entries, strict=True):
                    yield name, self.convert(entry, tensors.pop(name))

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

    def load(self, entries: list[Entry], progress: bool, sliced: bool) -> dict[str, Any]:
        """SLICED is false only if no entry is a slice, which spares a look at each."""
        converts = self.framework.converts
        plain, converted = entries, []
        if self._copies_out:
            plain, converted = [], entries
        elif sliced or self.framework.cast is not None:
            converted = [entry for entry in entries if converts(entry)]
            plain = [entry for entry in entries if not converts(entry)]
        first, second = self.plan(plain), self.plan(converted)
        with Bar(progress, sum(batch.size for batch in first + second)) as bar:
            tensors = self.read(first, bar)
            tensors.update(self.stream(second, bar))
        return _in_order(entries, tensors) if converted else tensors

    def map(self, entries: list[Entry], progress: bool) -> dict[str, Any]:
        """Views where there can be any, and copies of the rest."""
        views = self.views(entries)
        copies = self.load([entry for entry in entries if entry.name not in views], progress, True)
        return _in_order(entries, views | copies)


def _in_order(entries: list[Entry], tensors: dict[str, Any]) -> dict[str, Any]:
    return {entry.name: tensors[entry.name] for entry in entries}


def _owns_storage(asked: bool | None, target: Framework) -> bool:
    """On a GPU it is the default, since record_stream would not protect a tensor in a slab."""
    if asked is None:
        return isinstance(target, Torch) and target.on_gpu
    if asked and not isinstance(target, Torch):
        raise ValueError('own_storage=True needs framework="torch"')
    return asked


def _open(
    path: Path,
    options: str,
    names: Iterable[str] | None,
    prefix: str | tuple[str, ...] | None,
    slices: Mapping[str, Slice] | None,
) -> tuple[Checkpoint, list[Entry]]:
    wanted = name_set(names)
    checkpoint = Checkpoint(path, options, wanted.union(slices or ()) if wanted else ())
    return checkpoint, checkpoint.select(wanted, prefix, slices)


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
    own_storage: bool | None = None,
    group: Any = None,
    progress: bool = False,
    options: str = "",
) -> dict[str, Any]:
    """Loads a checkpoint's tensors, which are the caller's own and writable.

    Args:
        path: A checkpoint file, an index, or a directory with one model: a local one or a URL.
        device: "cpu", "cuda", "cuda:N", a GPU's number, or a torch.device.
        framework: "torch", "numpy", or "dlpack" for objects that any from_dlpack takes.
        names: Only these tensors, each of which must exist.
        prefix: Only the tensors whose names start so.
        dtype: What floating-point tensors of 16 bits or more are cast to, a slab at a time.
        slices: For a tensor's name, the (dim, start, stop) to take of it.
        mmap: On "cpu", copy-on-write views of the files, which must then not be overwritten.
        own_storage: Allocate each tensor as torch.empty does, which torch.multiprocessing,
            record_stream and resizing a storage need. Slower for very many tensors. It is the
            default with torch on a GPU.
        group: A torch.distributed group, whose ranks all call this and each read a part.
        progress: Whether to draw a bar on stderr.
        options: For copies that run in this process, as in "threads=8,io=direct".
    """
    target = choose(framework, device, dtype)
    own_storage = _owns_storage(own_storage, target)
    if mmap and (target.on_gpu or group is not None or own_storage):
        raise ValueError('mmap=True needs device="cpu", and no group or own_storage')
    ranks = Alone() if group is None else Group(group, target)
    with ranks.together():
        names = name_set(names)
        checkpoint, entries = _open(path, options, names, prefix, slices)
    with ranks.together():
        pinned = ranks.pin(path, checkpoint)
        if pinned != checkpoint.location:
            checkpoint, entries = _open(pinned, options, names, prefix, slices)
        checkpoint.warn()
    ranks.agree(checkpoint, entries)
    loader = Loader(checkpoint, target, ranks, own_storage)
    return loader.map(entries, progress) if mmap else loader.load(entries, progress, bool(slices))


def iterate(
    path: Path,
    device: object = "cpu",
    *,
    framework: FrameworkName = "torch",
    names: Iterable[str] | None = None,
    prefix: str | tuple[str, ...] | None = None,
    dtype: Any = None,
    slices: Mapping[str, Slice] | None = None,
    own_storage: bool | None = None,
    progress: bool = False,
    options: str = "",
) -> Iterator[tuple[str, Any]]:
    """Yields (name, tensor) in the order of the files, reading one slab ahead.

    The arguments are those of `load`. A tensor stays valid for as long as it is kept.
    """
    target = choose(framework, device, dtype)
    own_storage = _owns_storage(own_storage, target)
    checkpoint, entries = _open(path, options, names, prefix, slices)
    checkpoint.warn()
    loader = Loader(checkpoint, target, Alone(), own_storage)
    batches = loader.plan(entries)

    def tensors() -> Iterator[tuple[str, Any]]:
        with Bar(progress, sum(batch.size for batch in batches)) as bar:
            yield from loader.stream(batches, bar)

    return tensors()
