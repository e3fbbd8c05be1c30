"""The bytes of the tensors that a library asks for, from the files that it has opened itself.

The library's own lazy tensors stay the reference. One is replaced only by a tensor of the same
file, name, type and shape, so whatever weightfs cannot serve is read as it would have been anyway.
"""

import contextlib
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from .._load.checkpoint import Checkpoint, Checkpoints, Entry
from .._load.dtypes import DTYPES
from .._load.frameworks import Framework, choose
from .._load.group import Alone
from .._load.loading import Loader
from .._load.plan import SLAB_SIZE
from .._load.progress import Bar
from .._share.attach import share
from .model_path import ModelPath

Publish = Literal["never", "if need be", "always"]


class _Offer(NamedTuple):
    stored: Any  # the library's; kept, so that its id stays its own
    checkpoint: Checkpoint
    entry: Entry


class _Stream:
    """Tensors on their way to one device, in the order in which they were asked for.

    They are ordinary tensors, and come a batch at a time, so that a cast or a quantisation never
    needs room for the whole checkpoint.
    """

    def __init__(self, loader: Loader, progress: bool, is_frugal: bool) -> None:
        self._is_frugal = is_frugal
        self._loader = loader
        self._progress = progress
        self._waiting: dict[str, tuple[Entry, Any]] = {}
        self._arriving: Generator[tuple[str, Any], None, None] | None = None
        self._coming: set[str] = set()
        self._arrived: dict[str, Any] = {}

    def want(self, entry: Entry, dtype: Any) -> None:
        self._waiting[entry.name] = entry, dtype

    def _run(self, wanted: dict[str, tuple[Entry, Any]]) -> Generator[tuple[str, Any], None, None]:
        entries = [entry for entry, _ in wanted.values()]
        # The link rests between batches, and beside a large model longer ones take little room.
        is_large = sum(entry.size for entry in entries) > 16 * SLAB_SIZE
        size = SLAB_SIZE // 4 if self._is_frugal else 2 * SLAB_SIZE if is_large else SLAB_SIZE
        batches = self._loader.plan(entries, size)
        with Bar(self._progress, sum(batch.size for batch in batches)) as bar:
            for name, tensor in self._loader.stream(batches, bar):
                yield name, tensor.to(wanted[name][1] or tensor.dtype)

    def take(self, name: str) -> Any:
        """None if the GPU has no room for a batch, or NAME has been taken before."""
        if name in self._waiting:
            self.close()
            self._coming = set(self._waiting)
            self._arriving, self._waiting = self._run(self._waiting), {}
        try:
            while name in self._coming and self._arriving:
                arrived, tensor = next(self._arriving)
                self._coming.remove(arrived)
                self._arrived[arrived] = tensor
        except self._loader.framework.out_of_memory:
            self.close()
        if not self._coming:
            self.close()
        return self._arrived.pop(name, None)

    def close(self) -> None:
        if self._arriving:
            self._arriving.close()
        self._arriving = None


def is_same(stored: Any, entry: Entry) -> bool:
    import torch

    from .remote_tensor import unfilled

    if entry.dtype not in DTYPES:
        return False
    stored = unfilled(stored)
    if not isinstance(stored, torch.Tensor):  # a slice of safetensors
        return (stored.get_dtype(), tuple(stored.get_shape())) == (entry.dtype, entry.shape)
    return (
        type(stored) in (torch.Tensor, torch.nn.Parameter)
        and not stored.is_meta
        and stored.layout == torch.strided
        and (str(stored.dtype), stored.shape) == (f"torch.{DTYPES[entry.dtype].name}", entry.shape)
        and stored.is_contiguous()
    )


def _is_read(stored: Any) -> bool:
    """Whether it lies in memory of torch's own, as a tensor does from a pickle that is no zip."""
    return hasattr(stored, "untyped_storage") and stored.untyped_storage().resizable()


def _attribute(item: tuple[str, Any]) -> str | None:
    """Names an attribute of a pickled tensor that is more than a plain value."""
    name, stored = item
    for key, value in getattr(stored, "__dict__", {}).items():
        if not isinstance(value, str | int | float | None):
            return f"{name} has the attribute {key}"
    return None


class Supply:
    def __init__(
        self, path: ModelPath, shared: bool, publish: Publish, progress: bool, may_map: bool
    ) -> None:
        self._may_map = may_map
        self._wants_shared = shared
        self.is_building = False
        self.publish = publish
        self.seen: dict[int, Any] = {}  # the models that have been loaded
        self.published: list[range] = []
        self.in_place: dict[tuple[Checkpoint, str], dict[str, Any]] = {}
        self._path = path
        self._progress = progress
        self._entries: dict[Checkpoint, dict[str, Entry]] = {}
        self._checkpoints = Checkpoints()
        self._offers: dict[int, _Offer] = {}
        self._targets: dict[object, Framework | None] = {}
        self._streams: dict[tuple[Checkpoint, str], _Stream] = {}

    def __enter__(self) -> "Supply":
        return self

    def __exit__(self, *exception: object) -> None:
        for stream in self._streams.values():
            stream.close()

    def __bool__(self) -> bool:
        return bool(self._offers)

    @property
    def shared(self) -> bool:
        """Whether the tensors are those of the raw resident copy."""
        return self._wants_shared and not self.is_building

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Within this the tensors are the process's own, and nothing of them is kept here."""
        before = self.in_place
        self.is_building, self.in_place = True, {}
        try:
            yield
        finally:
            self.__exit__()
            self._streams.clear()
            self.is_building, self.in_place = False, before

    def stands_in(self, file: str) -> bool:
        return os.path.dirname(file) in self._path.checkpoints

    def open(self, file: str) -> Checkpoint:
        return self._path.checkpoints.get(os.path.dirname(file)) or self._checkpoints.of(file)

    def read(self, file: str, may_wait: bool = False) -> dict[str, Any]:
        """All tensors of a file that the library cannot read.

        If they MAY_WAIT, remote ones are fetched only when they are used.
        """
        from .remote_tensor import remote_tensors

        checkpoint = self.open(file)
        checkpoint.warn()
        for tensor in checkpoint.meta()["tensors"]:
            if "part_of" in tensor:
                raise ValueError(
                    f"{checkpoint.location}: {tensor['name']} is only a part of a "
                    f"{tensor['part_of']} tensor; give the file its library's usual name"
                )
        if checkpoint.is_remote and may_wait:
            return dict(remote_tensors(checkpoint))
        loader = Loader(checkpoint, choose("torch", "cpu"), Alone())
        if self._may_map:
            return loader.map(checkpoint.select(), False)
        return loader.load(checkpoint.select(), False, False)

    def offer(self, file: str, tensors: Mapping[str, Any]) -> None:
        """Notes that the library has TENSORS from FILE."""
        try:
            checkpoint = self.open(file)
        except OSError:
            if self.shared:
                raise
            return
        # A name might then stand for another shard's tensor, or a tensor would lose its attributes.
        obstacles = [*checkpoint.omissions, *filter(None, map(_attribute, tensors.items()))]
        if obstacles and not self.stands_in(file):
            if self.shared:
                raise ValueError(f"it cannot be shared: {obstacles[0]}")
            if os.path.splitext(file)[1] != os.path.splitext(checkpoint.location)[1]:
                checkpoint.warn()  # FILE is a pickle's conversion, which lacks them too
            return
        if checkpoint not in self._entries:
            self._entries[checkpoint] = {entry.name: entry for entry in checkpoint.select()}
        for name, stored in tensors.items():
            entry = self._entries[checkpoint].get(name)
            if entry and is_same(stored, entry):
                self._offers[id(stored)] = _Offer(stored, checkpoint, entry)

    def _target(self, device: object) -> Framework | None:
        if device not in self._targets:
            known = isinstance(device, int) or str(device).startswith(("cpu", "cuda"))
            self._targets[device] = choose("torch", device) if known else None
        return self._targets[device]

    def _in_place(self, checkpoint: Checkpoint, target: Framework) -> dict[str, Any]:
        key = checkpoint, target.device
        if key not in self.in_place:
            entries = list(self._entries[checkpoint].values())
            if self.shared:
                self.in_place[key] = share(checkpoint, entries, target, self._progress)
            else:
                with Bar(self._progress, sum(entry.size for entry in entries)) as bar:
                    self.in_place[key] = Loader(checkpoint, target, Alone()).views(entries)
                    bar.finish_step(sum(entry.size for entry in entries))
        return self.in_place[key]

    def want(self, stored: Any, device: object, dtype: Any = None) -> Callable[[], Any]:
        """A function that gives STORED's tensor on DEVICE, perhaps already in DTYPE; or STORED.

        Ask for all before calling the first, so that they travel together.
        """
        from .remote_tensor import RemoteTensor, all_filled

        offer = self._offers.get(id(stored))
        target = self._target(device) if offer else None
        if not offer or not target:
            return lambda: all_filled(stored)
        has_arrived = offer.checkpoint.is_remote and not isinstance(stored, RemoteTensor)
        if has_arrived and not self.shared:
            return lambda: stored  # without a cache, it would be fetched again
        is_view = not (self.shared or target.on_gpu or offer.checkpoint.is_remote)
        if is_view and (not self._may_map or _is_read(stored)):
            return lambda: stored  # where the library's would outlive its file, a view would not
        name = offer.entry.name
        if self.shared or is_view:
            tensors = self._in_place(offer.checkpoint, target)
            return lambda: tensors.get(name, stored)
        key = offer.checkpoint, target.device
        if key not in self._streams:
            loader = Loader(offer.checkpoint, target, Alone(), own_storage=True)
            self._streams[key] = _Stream(loader, self._progress, self.is_building)
        stream = self._streams[key]
        stream.want(offer.entry, dtype)
        return lambda: all_filled(stored) if (tensor := stream.take(name)) is None else tensor
