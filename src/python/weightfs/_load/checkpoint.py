"""An open checkpoint, and the choice of tensors and of their parts."""

import contextlib
import functools
import json
import operator
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from .. import _native
from .._native import Entry as Entry
from .dtypes import DTYPES, byte_shape
from .paths import Path as Path
from .paths import path_bytes, scheme_of
from .waiting import interruptibly

Slice = tuple[int, int, int]

# An engine keeps its pinned buffers from one load to the next, but does not survive a fork.
_engine = functools.cache(_native.engine)
os.register_at_fork(after_in_child=_engine.cache_clear)


def name_set(names: Iterable[str] | None) -> set[str] | None:
    return None if names is None else {names} if isinstance(names, str) else set(names)


def _encode(names: Iterable[object]) -> Iterator[bytes]:
    """Passes over what can be no tensor's name."""
    for name in names:
        if isinstance(name, str):
            with contextlib.suppress(UnicodeEncodeError):
                yield name.encode(errors="surrogateescape")


def describe(path: Path) -> dict[str, Any]:
    """What a mount shows under meta/ for the checkpoint at PATH, without reading any tensor.

    If the checkpoint is damaged, the member "error" says how.
    """
    encoded = path_bytes(path)
    document: dict[str, Any] = json.loads(interruptibly(lambda: _native.describe_path(encoded)))
    return document


class Checkpoint:
    def __init__(
        self, path: Path, options: str = "", to_copy: Collection[str] | None = None
    ) -> None:
        """TO_COPY says that those tensors, or any if it is empty, are about to be copied.

        Other tensors may then be missing, and the checkpoint is not for attaching.
        """
        engine, encoded = _engine(options), path_bytes(path)
        names = None if to_copy is None else tuple(_encode(to_copy))
        self.handle, location, self.mounted = interruptibly(
            lambda: _native.open(engine, encoded, names)
        )
        self.location = os.fsdecode(location)
        self.is_remote = scheme_of(self.location) is not None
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
        """Those of its files that lie in its own directory, as aligned/ shows them."""
        files = [file.removesuffix(".packed") for file in self.meta()["files"]]
        return {name for at, name in map(os.path.split, files) if at == os.path.dirname(files[-1])}

    def select(
        self,
        names: Iterable[str] | None = None,
        prefix: str | tuple[str, ...] | None = None,
        slices: Mapping[str, Slice] | None = None,
    ) -> list[Entry]:
        """The chosen tensors, in the order of their bytes."""
        wanted = name_set(names)
        found = self._find({*(wanted or ()), *(slices or ())})
        if wanted is None:
            entries = _native.entries(self.handle)
        else:
            entries = sorted(map(found.__getitem__, wanted), key=operator.attrgetter("number"))
        if prefix is not None:
            entries = [entry for entry in entries if entry.name.startswith(prefix)]
        if slices:
            entries = [_slice(e, slices[e.name]) if e.name in slices else e for e in entries]
        return entries

    def _find(self, names: set[str]) -> dict[str, Entry]:
        entries = (_native.find(self.handle, name) for name in _encode(names))
        found = {entry.name: entry for entry in entries if entry}
        if missing := sorted(names.difference(found), key=str):
            others = f", nor {len(missing) - 1} more of those named" if missing[1:] else ""
            raise KeyError(f"{self.location} has no tensor {missing[0]!r}{others}")
        return found


class Checkpoints:
    """Opens each checkpoint once, by whichever of its shards is named first."""

    def __init__(self) -> None:
        self._opened: dict[str, dict[str, Checkpoint]] = {}

    def of(self, file: str) -> Checkpoint:
        directory, name = os.path.split(file)
        opened = self._opened.setdefault(directory, {})
        if name not in opened:
            holders = (earlier for earlier in opened.values() if name in earlier.file_names)
            opened[name] = next(holders, None) or Checkpoint(file)
        return opened[name]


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
    return entry.sliced(dim, start, stop)
