"""Takes over a server's copies from a checkpoint's tensors into its parameters.

The server's own iterator gives views of mapped files, and its own code narrows them to the rank.
Only the final `copy_` is ours. So just that part moves, straight into its place, and anything that
is not understood happens as it would have. Copies are gathered and run behind the server's code,
until it does something else to a parameter that is waiting for one. For a model at a URL, the
tensors are those of remote_tensor.py.
"""

import bisect
import contextlib
import errno
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import _native
from .._load.checkpoint import Checkpoint, Checkpoints, Entry
from .._load.plan import LAYOUT, PERIOD, Piece
from .._share.pickling import bytes_of, is_wrapper
from .remote_tensor import RemoteTensor, all_filled, filled, unfilled
from .supply import is_same
from .views import ORIGIN, Origin, extent, is_basic, is_harmless

# Bytes that are gathered before an idle link is given them.
MIN_BATCH = 32 << 20
# Shorter rows are gathered faster by torch.
MIN_ROW = 256
# Bytes of a tensor that are on a GPU at once, on their way to another dtype.
MAX_CAST = 128 << 20


class _Batch:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint = checkpoint
        self.device = device
        self.size = 0
        self.pieces: list[Piece] = []
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._copy: _native.Copy | None = None

    def start(self) -> None:
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.current_stream(self.device).synchronize()
        self._copy = _native.start(self.checkpoint.handle, sorted(self.pieces), on_gpu, self.copies)

    def has_ended(self, seconds: float) -> bool:
        try:
            return not self._copy or _native.wait(self._copy, seconds) is None
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        # An offloaded parameter may claim to be on the GPU.
        self.size = 0
        for to, source in self.copies:
            to.copy_(filled(source))
        return True

    def stop(self) -> None:
        if self._copy:
            _native.stop(self._copy)


def _storage(tensor: Any) -> torch.UntypedStorage | None:
    is_plain = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    return tensor.untyped_storage() if is_plain else None


def _pieces(to: torch.Tensor, source: torch.Tensor, entry: Entry) -> list[Piece]:
    """The rows that lie in order in both. None if they are too short."""
    steps = [s for s in zip(source.shape, source.stride(), to.stride(), strict=True) if s[0] != 1]
    row, width = 1, source.element_size()
    while steps and steps[-1][1:] == (row, row):
        row *= steps.pop()[0]
    if steps and (row * width < MIN_ROW or min(step[2] for step in steps) < row):
        return []
    places = [(entry.offset + int(source.storage_offset()) * width, to.data_ptr())]
    for count, here, there in steps:
        places = [
            (a + i * here * width, b + i * there * width) for a, b in places for i in range(count)
        ]
    return [(LAYOUT, offset, row * width, address) for offset, address in places]


def _origins(files: list[str]) -> dict[str, Origin]:
    """Leaves out every tensor whose name could mean another."""
    checkpoints = set(map(Checkpoints().of, files))
    if any(checkpoint.omissions for checkpoint in checkpoints):
        return {}
    found = [Origin(c, entry) for c in checkpoints for entry in c.select()]
    found.sort(key=lambda origin: origin.entry.name)
    groups = (list(same) for _, same in itertools.groupby(found, lambda o: o.entry.name))
    return {origin.entry.name: origin for origin, *others in groups if not others}


class Redirection(TorchFunctionMode):  # type: ignore[misc]
    """`offered` counts the bytes of the tensors that the server has taken, and `moved` ours."""

    def __init__(self) -> None:
        super().__init__()
        self.offered = self.moved = 0
        self._parameters: set[int] = set()
        self._gathering: _Batch | None = None
        self._running: _Batch | None = None
        # For each storage that waits, the addresses at which its copies start and end, in order.
        self._awaited: dict[int, list[int]] = {}

    def mark(
        self, weights: Iterable[tuple[str, Any]], files: list[str], prefix: str
    ) -> Iterator[tuple[str, Any]]:
        """Passes on WEIGHTS, which are those of the safetensors FILES, behind PREFIX."""
        origins = _origins(files)
        for name, tensor in weights:
            with torch._C.DisableTorchFunction():
                origin = origins.pop(name.removeprefix(prefix), None)
                if origin and is_same(tensor, origin.entry) and tensor.is_cpu:
                    storage = tensor.untyped_storage()
                    if storage.nbytes() == origin.entry.size:
                        setattr(storage, ORIGIN, origin)
                self.offered += unfilled(tensor).nbytes
            yield name, tensor
        with torch._C.DisableTorchFunction():
            self._finish()

    @contextlib.contextmanager
    def into(self, model: torch.nn.Module) -> Iterator[None]:
        """For the call that loads MODEL's weights."""
        # Other memory may be handed to a kernel in ways that cannot be seen from here.
        storages = [_storage(parameter) for parameter in model.parameters()]
        self._parameters = {id(storage) for storage in storages if storage is not None}
        del storages
        try:
            with self:
                yield
            self._finish()
        finally:
            if self._running:
                self._running.stop()
            self._running = self._gathering = None
            self._awaited.clear()

    def _advance(self, seconds: float) -> None:
        if self._running and self._running.has_ended(seconds):
            self.moved += self._running.size
            self._running = None
        if not self._running and self._gathering and (seconds or self._gathering.size >= MIN_BATCH):
            self._running, self._gathering = self._gathering, None
            self._running.start()

    def _finish(self) -> None:
        while self._running or self._gathering:
            self._advance(PERIOD)
        self._awaited.clear()

    def _clear(self, to: torch.Tensor) -> tuple[list[int], int]:
        """Waits if a copy is on its way into TO. Returns its storage's bounds, and its place."""
        start, end = extent(to)
        bounds = self._awaited.get(id(to.untyped_storage()), [])
        place = bisect.bisect_right(bounds, start)
        if place % 2 or (place < len(bounds) and bounds[place] < end):
            self._finish()
            return [], 0
        return bounds, place

    def _cast(self, to: torch.Tensor, source: torch.Tensor) -> None:
        rows = max(MAX_CAST * len(source) // source.nbytes, 1)
        for there, here in zip(to.split(rows), source.split(rows), strict=True):
            arrived = torch.empty(here.shape, dtype=here.dtype, device=to.device)
            is_ours = self._take(arrived, here)
            self._finish()
            there.copy_(arrived if is_ours else filled(here))

    def _take(self, to: Any, source: Any) -> bool:
        """Sees to it that TO gets SOURCE, unless that is left to torch."""
        source = unfilled(source)
        origin = getattr(_storage(source), ORIGIN, None)
        if not origin or _storage(to) is None or to.shape != source.shape or not to.numel():
            return False
        is_watched = torch._C._len_torch_dispatch_stack() or to.requires_grad or is_wrapper(to)
        if is_watched or not (to.is_cuda or to.is_cpu):
            return False
        if to.dtype != source.dtype:
            if not to.is_cuda or not to.dim():
                return False
            self._cast(to, source)
            return True
        if not (pieces := _pieces(to, source, origin.entry)):
            return False
        batch = self._gathering
        if batch and (batch.checkpoint, batch.device) != (origin.checkpoint, to.device):
            self._finish()
        bounds, place = self._clear(to)
        bounds[place:place] = extent(to)
        self._awaited[id(to.untyped_storage())] = bounds
        batch = self._gathering = self._gathering or _Batch(origin.checkpoint, to.device)
        batch.pieces += pieces
        batch.copies.append((to, source))
        batch.size += to.nbytes
        if id(to.untyped_storage()) in self._parameters:
            self._advance(0)
        else:
            self._finish()
        return True

    def _expose(self, values: Iterable[Any]) -> None:
        """Prepares VALUES for any use."""
        for value in values:
            if isinstance(value, list | tuple):
                self._expose(value)
            elif not isinstance(value, RemoteTensor) and (storage := _storage(value)) is not None:
                if id(storage) in self._awaited:
                    self._finish()
                vars(storage).pop(ORIGIN, None)

    def __torch_function__(
        self, function: Any, types: Any, given: Any = (), named: dict[str, Any] | None = None
    ) -> Any:
        if is_harmless(function, given):
            return function(*given, **named or {})
        views_bytes = function is torch.asarray and (named or {}).get("dtype") is torch.uint8
        if views_bytes and given and isinstance(given[0], torch.UntypedStorage):
            # Of a storage it would read the first byte, and the kernel all that lies around it.
            given = (bytes_of(given[0]),)
        with torch._C.DisableTorchFunctionSubclass():
            if function is torch.Tensor.copy_ and len(given) > 1:
                if self._take(*given[:2]):
                    return given[0]
                if not given[0].is_meta:
                    self._expose(given)
            elif function is torch.Tensor.__setitem__ and is_basic(given[1]):
                if not is_wrapper(given[0]) and self._take(given[0][given[1]], given[2]):
                    return None
                self._expose(given)
            elif function is torch.Tensor.fill_ and id(_storage(given[0])) in self._awaited:
                if given[0].numel():  # padding, beside what has just been asked for
                    self._clear(given[0])
                self._expose(given[1:])
            else:
                self._expose([given, *(named or {}).values()])
        # `parameter.data = tensor` would not ask the tensor's class.
        if function == torch.Tensor.data.__set__:
            given = all_filled(given)
        return function(*given, **named or {})
