"""The text of a key: the same in two processes if, and only if, they would build the same bytes."""

import contextlib
import enum
import functools
import inspect
import os
import re
import sys
import types
from typing import Any

import torch

_PLAIN = (str, bytes, int, float, type(None), enum.Enum, torch.dtype, torch.device, os.PathLike)


def _name(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"


def _attributes(value: Any) -> dict[str, Any]:
    slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()))
    found = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return found | getattr(value, "__dict__", {})


def _parts(value: Any) -> Any:
    """What tells VALUE from another of its class."""
    if isinstance(value, types.FunctionType):
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        return _name(value), value.__code__, value.__defaults__, closure
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.is_meta or value.tolist()
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    return _attributes(value) or re.sub(r" at 0x\w+", "", repr(value))


def spell(value: Any, above: tuple[int, ...] = ()) -> str:
    """Like repr, but whole, without addresses, and with sets in order."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, type):
        return _name(value)
    if id(value) in above or isinstance(value, torch.nn.Module | types.ModuleType):
        return _name(type(value))
    above = (*above, id(value))
    if isinstance(value, dict):
        items = [f"{spell(key, above)}:{spell(item, above)}" for key, item in value.items()]
    elif isinstance(value, set | frozenset):
        items = sorted(spell(item, above) for item in value)
    elif isinstance(value, list | tuple):
        items = [spell(item, above) for item in value]
    else:
        items = [spell(_parts(value), above)]
    return f"{type(value).__qualname__}({','.join(items)})"


def libraries() -> list[str]:
    """Every installed package with its version, since any may have a hand in quantising."""
    found: set[str] = set()
    for directory in sys.path:
        with contextlib.suppress(OSError):
            names = os.listdir(directory or ".")
            found.update(name for name in names if name.endswith((".dist-info", ".egg-info")))
    return [sys.version, str(torch.__version__), *sorted(found)]


def source_of(cls: type) -> bytes:
    """The file that defines CLS, for code that belongs to a checkpoint and not to a package."""
    try:
        with open(inspect.getfile(cls), "rb") as file:
            return file.read()
    except (OSError, TypeError):
        return b""


def versions_of(files: list[str]) -> list[tuple[int, ...]]:
    return [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns) for s in map(os.stat, files)]
