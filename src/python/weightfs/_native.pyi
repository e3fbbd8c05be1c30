from collections.abc import Callable, Mapping
from typing import Any, NewType, final

Engine = NewType("Engine", object)
Handle = NewType("Handle", object)
Copy = NewType("Copy", object)
_Piece = tuple[int, int, int, int]

VERSION: str

@final
class Entry:
    """A tensor, or the one range of it that a slice needs. Read-only."""

    number: int
    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    offset: int  # in the checkpoint's layout
    skipped: int  # bytes of the tensor before this range
    cut: tuple[int, int, int] | None  # a slice that is not one range, and is still to be taken

    def sliced(self, dim: int, start: int, stop: int, /) -> Entry: ...

def engine(options: str, /) -> Engine: ...
def open(
    engine: Engine, path: bytes, to_copy: tuple[bytes, ...] | None, /
) -> tuple[Handle, bytes, bool]: ...
def entries(handle: Handle, /) -> list[Entry]: ...
def find(handle: Handle, name: bytes, /) -> Entry | None: ...
def names(entries: list[Entry], /) -> tuple[str, ...]: ...
def pack(
    entries: list[Entry], first: int, limit: int, cut_by_rows: bool, /
) -> tuple[int, list[Entry], list[int], list[_Piece]]: ...
def omissions(handle: Handle, /) -> tuple[str, ...]: ...
def describe(handle: Handle, /) -> str: ...
def describe_path(path: bytes, /) -> str: ...
def origins(handle: Handle, /) -> tuple[tuple[int, int] | None, ...]: ...
def allocate(device: str, size: int, /) -> tuple[object, int]: ...
def attach(
    handle: Handle, device: str, progress: Callable[[int, int], None], /
) -> tuple[object, int]: ...
def map(handle: Handle, source: int, /) -> tuple[object, int]: ...
def start(handle: Handle, pieces: list[_Piece], to_gpu: bool, owners: object, /) -> Copy: ...
def wait(copy: Copy, seconds: float, /) -> int | None: ...
def stop(copy: Copy, /) -> None: ...
def export(
    owner: object,
    address: int,
    device_type: int,
    device_id: int,
    code: int,
    bits: int,
    versioned: bool,
    shape: tuple[int, ...],
    /,
) -> Any: ...
def exchange(
    api: object,
    types: Mapping[str, tuple[str, int, int]],
    slab: tuple[object, int],
    device: tuple[int, int],
    entries: list[Entry],
    places: list[int] | None,
    otherwise: Callable[[Entry, int], Any],
    /,
) -> list[Any] | None: ...
def status(path: bytes | None, /) -> str: ...
def evict(path: bytes | None, device: str | None, all: bool, spare_kept: bool, /) -> int: ...
