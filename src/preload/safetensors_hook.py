"""Amends safetensors under `weightfsctl run`, in whatever Python the program has.

For a GPU, safetensors first copies each tensor into pinned memory, where the preloaded library
cannot tell it from any other data. Here it gives a view of its mapping instead, which torch moves.

And torch.asarray, with which it makes that view, reads the tensor's first byte. In a mount that
would fetch a whole read-ahead through FUSE, so there it is given a tensor and not a storage.
"""

from __future__ import annotations

import functools
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any


class _Handle:
    """The handle for a GPU, with its tensors taken from one for the CPU."""

    def __init__(self, real: Any, mapped: Any, device: str) -> None:
        self._real, self._mapped, self._device = real, mapped, device

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._real, name)
        if name not in ("get_tensor", "get_tensors"):
            return method

        def moved(*arguments: Any, **keywords: Any) -> Any:
            try:
                found = getattr(self._mapped, name)(*arguments, **keywords)
            except Exception:
                found = None
            if found is None:
                return method(*arguments, **keywords)
            if isinstance(found, dict):
                return {key: tensor.to(self._device) for key, tensor in found.items()}
            return found.to(self._device)

        return moved

    def __enter__(self) -> _Handle:
        self._real.__enter__()
        return self

    def __exit__(self, *details: object) -> Any:
        self._mapped.__exit__(*details)
        return self._real.__exit__(*details)


@functools.cache
def _untouching_mode() -> Any:
    import torch

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, function: Any, types: Any, given: Any = (), named: Any = None
        ) -> Any:
            if function is torch.asarray and isinstance(given[0], torch.UntypedStorage):
                given = (torch.empty(0, dtype=torch.uint8, device="cpu").set_(given[0]),)
            return function(*given, **named or {})

    return Mode


class _Untouching:
    """A handle, or a slice of one, that reads none of the tensors that it gives."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._real, name)
        if name not in ("get_tensor", "get_tensors", "get_slice"):
            return method

        def untouched(*arguments: Any, **keywords: Any) -> Any:
            with _untouching_mode()():
                found = method(*arguments, **keywords)
            return _Untouching(found) if name == "get_slice" else found

        return untouched

    def __getitem__(self, index: object) -> Any:
        with _untouching_mode()():
            return self._real[index]

    def __enter__(self) -> _Untouching:
        self._real.__enter__()
        return self

    def __exit__(self, *details: object) -> Any:
        return self._real.__exit__(*details)


def _is_mounted(filename: Any) -> bool:
    try:
        device = os.stat(filename).st_dev
        with open("/proc/self/mountinfo", "rb") as mounts:
            number = b"%d:%d" % (os.major(device), os.minor(device))
            return any(b" - fuse.weightfs " in m and m.split()[2] == number for m in mounts)
    except OSError:
        return False


def _maps_for_torch(framework: str, options: dict[str, object]) -> bool:
    return framework in ("pt", "torch", "pytorch") and options in ({}, {"backend": "mmap"})


def _gpu(device: object) -> str | None:
    # To safetensors, "cuda" is the first GPU and not the current one.
    name = f"cuda:{device}" if isinstance(device, int) else "cuda:0" if device == "cuda" else device
    return name if isinstance(name, str) and name.startswith("cuda:") else None


def _replace_safe_open(module: Any) -> None:
    real = module.safe_open

    class Opener(type):
        def __call__(cls, filename: Any, framework: str, device: Any = "cpu", **rest: Any) -> Any:
            opened = real(filename, framework, device, **rest)
            if not _maps_for_torch(framework, rest):
                return opened
            wrap: Any = _Untouching if _is_mounted(filename) else lambda handle: handle
            if gpu := _gpu(device):
                return _Handle(wrap(opened), wrap(real(filename, framework)), gpu)
            return wrap(opened)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, (real, _Handle, _Untouching))

        def __getattr__(cls, name: str) -> Any:
            return getattr(real, name)

    module.safe_open = Opener(
        "safe_open", (), {"__doc__": real.__doc__, "__module__": module.__name__}
    )


def find(ours: object) -> ModuleSpec | None:
    """Finds safetensors as the other finders would, with a loader that then amends it."""
    others = (f for f in sys.meta_path if f is not ours and hasattr(f, "find_spec"))
    spec = next(filter(None, (f.find_spec("safetensors", None) for f in others)), None)
    loader: Any = spec and spec.loader
    if isinstance(loader, SourceFileLoader):

        def execute(module: ModuleType) -> None:
            SourceFileLoader.exec_module(loader, module)
            if hasattr(module, "safe_open"):
                _replace_safe_open(module)

        vars(loader)["exec_module"] = execute
    return spec
