"""An open checkpoint, and the choice of tensors and of their parts."""

import functools
import json
import math
import operator
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from . import _native
from ._dtypes import DTYPES, byte_shape
from ._waiting import interruptibly

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Slice = tuple[int, int, int]


class Entry(NamedTuple):
    """A tensor, or the one range of it that a slice needs. native/checkpoint.c fills these in."""

    number: int
    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    offset: int  # in the checkpoint's layout
    skipped: int = 0  # bytes of the tensor before this range
    cut: Slice | None = None  # a slice that is not one range, and is still to be taken


# An engine keeps its pinned buffers from one load to the next, but does not survive a fork.
_engine = functools.cache(_native.engine)
os.register_at_fork(after_in_child=_engine.cache_clear)


class Checkpoint:
    def __init__(self, path: Path, options: str = "") -> None:
        engine, encoded = _engine(options), os.fsencode(path)
        self.handle, location, self.mounted = interruptibly(lambda: _native.open(engine, encoded))
        self.location = os.fsdecode(location)
        self.omissions = _native.omissions(self.handle)

    def warn(self) -> None:
        """Tells the caller of a public function what the files hold and the result will lack."""
        for omission in self.omissions:
            warnings.warn(omission, stacklevel=3)

    def meta(self) -> dict[str, Any]:
        document: dict[str, Any] = json.loads(_native.describe(self.handle))
        return document

    @functools.cached_property
    def file_names(self) -> set[str]:
        """Those of its files that lie in its own directory."""
        files = self.meta()["files"]
        return {name for at, name in map(os.path.split, files) if at == os.path.dirname(files[-1])}

    def select(
        self,
        names: Iterable[str] | None = None,
        prefix: str | tuple[str, ...] | None = None,
        slices: Mapping[str, Slice] | None = None,
    ) -> list[Entry]:
        """The chosen tensors, in the order of their bytes."""
        entries = list(_native.entries(self.handle, Entry))
        wanted = None if names is None else {names} if isinstance(names, str) else set(names)
        if wanted or slices:
            self._check_names({*(wanted or ()), *(slices or ())}, entries)
        if wanted is not None:
            entries = [entry for entry in entries if entry.name in wanted]
        if prefix is not None:
            entries = [entry for entry in entries if entry.name.startswith(prefix)]
        if slices:
            entries = [_slice(e, slices[e.name]) if e.name in slices else e for e in entries]
        return entries

    def _check_names(self, names: set[str], entries: list[Entry]) -> None:
        if missing := sorted(names.difference(entry.name for entry in entries), key=str):
            others = f", nor {len(missing) - 1} more of those named" if missing[1:] else ""
            raise KeyError(f"{self.location} has no tensor {missing[0]!r}{others}")


def _slice(entry: Entry, wanted: Slice) -> Entry:
    shape = entry.shape
    try:
        dim, start, stop = map(operator.index, wanted)
    except (TypeError, ValueError):
        raise TypeError(f"{entry.name}: a slice is (dim, start, stop), not {wanted!r}") from None
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"{entry.name}: its shape {list(shape)} has no dimension {dim}")
    dim %= len(shape)
    if not 0 <= start <= stop <= shape[dim]:
        raise ValueError(f"{entry.name}: {start}:{stop} is not within dimension {dim} of {shape}")
    if stop - start == shape[dim]:
        return entry
    if entry.dtype not in DTYPES and dim >= len(byte_shape(shape, entry.size)) - 1:
        raise ValueError(f"{entry.name}: {entry.dtype} is packed, so a slice must take whole rows")
    if math.prod(shape[:dim]) > 1 and start < stop and entry.size:
        return entry._replace(cut=(dim, start, stop))
    step = entry.size // shape[dim]
    return entry._replace(
        shape=(*shape[:dim], stop - start, *shape[dim + 1 :]),
        size=(stop - start) * step,
        offset=entry.offset + start * step,
        skipped=start * step,
    )
