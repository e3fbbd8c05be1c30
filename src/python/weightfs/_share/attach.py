"""attach, status and evict: the copies that a service keeps, and processes share."""

import json
from collections.abc import Iterable
from typing import Any

from .. import _native
from .._load.checkpoint import Checkpoint, Entry, Path
from .._load.frameworks import Framework, FrameworkName, Slab, choose, device_name, uncollected
from .._load.paths import path_bytes
from .._load.progress import Bar
from .._load.waiting import interruptibly


def share(
    checkpoint: Checkpoint, entries: list[Entry], framework: Framework, progress: bool
) -> dict[str, Any]:
    size = sum(entry.size for entry in entries) if progress else 0
    with Bar(progress, size) as bar:

        def report(done: int, total: int) -> None:
            bar.update(size * done // max(total, 1))

        lease = Slab(*_native.attach(checkpoint.handle, framework.device, report))
        bar.finish_step(size)
    with uncollected():
        return dict(zip(_native.names(entries), framework.tensors(entries, lease), strict=True))


def attach(
    path: Path,
    device: object = "cpu",
    *,
    framework: FrameworkName = "torch",
    names: Iterable[str] | None = None,
    prefix: str | tuple[str, ...] | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """The tensors of the resident copy, which is loaded first if there is none.

    The copy is kept by PATH's mount or, outside one, by the user's service, which starts on demand.

    On a GPU they are read-only, and a write is a CUDA error in this process. On "cpu" they are
    copy-on-write. The lease ends with the last tensor. The arguments are those of `load`.
    """
    target = choose(framework, device)
    checkpoint = Checkpoint(path)
    checkpoint.warn()
    return share(checkpoint, checkpoint.select(names, prefix), target, progress)


def status(path: Path | None = None) -> dict[str, Any]:
    """The state of PATH's mount, or else of the user's service, as `weightfsctl status --json`."""
    encoded = None if path is None else path_bytes(path)
    state: dict[str, Any] = json.loads(interruptibly(lambda: _native.status(encoded)))
    return state


def evict(path: Path | None = None, device: object = None, *, all: bool = False) -> int:
    """Drops a checkpoint's resident copies, on DEVICE or everywhere; returns the bytes freed.

    A copy that a process holds gives EBUSY. With `all`, drops every copy that no process holds, in
    PATH's mount or else in the user's service.
    """
    encoded = None if path is None else path_bytes(path)
    name = None if device is None else device_name(device)
    return interruptibly(lambda: _native.evict(encoded, name, all, False))
