"""Amends safetensors under `weightfsctl run`, in whatever Python the program has.

For a GPU, safetensors first copies each tensor into pinned memory, where the preloaded library
cannot tell it from any other data. Here it gives a view of its mapping instead, which torch moves.
"""

from __future__ import annotations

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


def _gpu(framework: str, device: object, options: dict[str, object]) -> str | None:
    if framework not in ("pt", "torch", "pytorch") or options not in ({}, {"backend": "mmap"}):
        return None
    # To safetensors, "cuda" is the first GPU and not the current one.
    name = f"cuda:{device}" if isinstance(device, int) else "cuda:0" if device == "cuda" else device
    return name if isinstance(name, str) and name.startswith("cuda:") else None


def _replace_safe_open(module: Any) -> None:
    real = module.safe_open

    class Opener(type):
        def __call__(cls, filename: Any, framework: str, device: Any = "cpu", **rest: Any) -> Any:
            opened = real(filename, framework, device, **rest)
            gpu = _gpu(framework, device, rest)
            return _Handle(opened, real(filename, framework), gpu) if gpu else opened

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, (real, _Handle))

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
