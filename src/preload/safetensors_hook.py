"""Amends safetensors under `weightfsctl run`, in whatever Python the program has, from 3.7 on.

For a GPU, get_tensor first copies the tensor into pinned memory, where the preloaded library cannot
tell it from any other data. Here it takes a slice of the whole instead, which is moved from the
mapping.

And torch.asarray, with which safetensors views the mapping, reads the tensor's first byte. In a
mount that would fetch a whole read-ahead through FUSE, so it is given a tensor and not a storage.

Only methods are replaced, so every object keeps its type.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

# Handles and slices take neither attributes nor weak references, so these hold their ids. An id
# that is used again is entered again, and a wrong entry would change no result.
_for_gpu: set[int] = set()
_mounted: set[int] = set()
_said: set[str] = set()


def _enter(ids: set[int], thing: object, belongs: bool) -> None:
    if belongs:
        ids.add(id(thing))
    else:
        ids.discard(id(thing))


def _say_slow(cause: object) -> None:
    message = f"weightfs: safetensors is left as it is, and may load slowly: {cause}\n"
    if "WEIGHTFS_RUN_STATS" in os.environ and message not in _said:
        _said.add(message)
        with contextlib.suppress(OSError):
            os.write(2, message.encode(errors="replace"))


@functools.lru_cache(maxsize=None)  # noqa: UP033 (3.9)
def _untouching_mode() -> Any:
    """A context that takes further arguments for torch.asarray."""
    import torch

    try:
        base, storage = torch.overrides.TorchFunctionMode, torch.UntypedStorage
    except AttributeError as error:
        _say_slow(error)
        return contextlib.nullcontext

    class Mode(base):  # type: ignore[misc,valid-type]
        def __init__(self, more: dict[str, object]) -> None:
            super().__init__()
            self.more = more

        def __torch_function__(
            self, function: Any, types: Any, given: Any = (), named: Any = None
        ) -> Any:
            named = named or {}
            if function is torch.asarray and isinstance(given[0], storage):
                given = (torch.empty(0, dtype=torch.uint8, device="cpu").set_(given[0]),)
                named = {**named, **self.more}
            return function(*given, **named)

    return Mode


def _is_mounted(filename: Any) -> bool:
    try:
        device = os.stat(filename).st_dev
        with open("/proc/self/mountinfo", "rb") as mounts:
            number = b"%d:%d" % (os.major(device), os.minor(device))
            return any(b" - fuse.weightfs " in m and m.split()[2] == number for m in mounts)
    except OSError:
        return False


def _is_gpu(device: object) -> bool:
    return isinstance(device, int) or (isinstance(device, str) and device.startswith("cuda"))


def _note(handle: Any, filename: Any, framework: str, device: Any = "cpu", **rest: Any) -> None:
    maps = framework in ("pt", "torch", "pytorch") and rest in ({}, {"backend": "mmap"})
    _enter(_for_gpu, handle, maps and _is_gpu(device))
    _enter(_mounted, handle, maps and _is_mounted(filename))


def _untouched(real: Any, owner: Any, *given: Any, **named: Any) -> Any:
    if id(owner) not in _mounted:
        return real(owner, *given, **named)
    with _untouching_mode()({}):
        return real(owner, *given, **named)


def _get_tensor(real: Any, handle: Any, *given: Any, **named: Any) -> Any:
    if id(handle) not in _for_gpu:
        return _untouched(real, handle, *given, **named)
    try:
        # A slice would otherwise pass through torch's default device.
        with _untouching_mode()({"device": "cpu"}):
            return handle.get_slice(*given, **named)[...]
    except Exception as error:
        cause = str(error)
    found = real(handle, *given, **named)
    _say_slow(cause)
    return found


def _get_tensors(real: Any, handle: Any, *given: Any, **named: Any) -> Any:
    if id(handle) not in _for_gpu or given or named:
        return _untouched(real, handle, *given, **named)
    return {name: handle.get_tensor(name) for name in handle.offset_keys()}


def _get_slice(real: Any, handle: Any, *given: Any, **named: Any) -> Any:
    found = real(handle, *given, **named)
    _enter(_mounted, found, id(handle) in _mounted)
    if id(handle) in _mounted:
        try:
            _wrap(type(found), "__getitem__", _untouched)
        except TypeError as error:
            _say_slow(error)
    return found


def _wrap(kind: type, name: str, wrapper: Callable[..., Any]) -> None:
    real = getattr(kind, name)
    if hasattr(real, "__wrapped__"):
        return

    @functools.wraps(real)
    def method(self: Any, *given: Any, **named: Any) -> Any:
        return wrapper(real, self, *given, **named)

    setattr(kind, name, method)


def _amend(safe_open: Any) -> None:
    # The handle is whole by then: safetensors does all in __new__.
    def initialise(handle: Any, *given: Any, **named: Any) -> None:
        with contextlib.suppress(TypeError):
            _note(handle, *given, **named)

    # inspect takes a class's signature from here, and libraries look for `backend` in it.
    if safe_open.__text_signature__:
        vars(initialise)["__text_signature__"] = "($self, " + safe_open.__text_signature__[1:]
    if "__init__" not in vars(safe_open):
        safe_open.__init__ = initialise
    _wrap(safe_open, "get_slice", _get_slice)
    _wrap(safe_open, "get_tensor", _get_tensor)
    if hasattr(safe_open, "get_tensors"):
        _wrap(safe_open, "get_tensors", _get_tensors)


def find(ours: object, name: str) -> ModuleSpec | None:
    """Finds safetensors as the other finders would, with a loader that then amends it."""
    others = (f for f in sys.meta_path if f is not ours and hasattr(f, "find_spec"))
    spec = next(filter(None, (f.find_spec(name, None) for f in others)), None)
    loader: Any = spec and spec.loader
    if isinstance(loader, SourceFileLoader):

        def execute(module: ModuleType) -> None:
            type(loader).exec_module(loader, module)
            try:
                _amend(module.safe_open)
            except (AttributeError, TypeError) as error:
                _say_slow(error)

        vars(loader)["exec_module"] = execute
    elif spec:
        _say_slow(f"it is loaded by {type(loader).__name__}")
    return spec
