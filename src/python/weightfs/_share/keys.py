"""The text of a key, which differs between two processes that could build different bytes.

An object is told by all that pickle would keep of it. Code that belongs to a library is told by
its name and its file, and the program's own by its instructions and all that they refer to.
Whatever hides its state is refused.
"""

import collections
import contextlib
import copyreg
import functools
import hashlib
import os
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from .pickling import is_wrapper
from .publishing import Unshareable

_PLAIN = {str, bytes, int, float, complex, bool, type(None), torch.dtype, torch.device}
_MAPPINGS = {dict, collections.OrderedDict, types.MappingProxyType}
_IMMUTABLE_TYPE = 1 << 8  # the flag of a class that is written in C
# Libraries wherever they lie. The last two hold the code that comes with a checkpoint.
_LIBRARIES = {
    "torch", "vllm", "transformers", "diffusers", "transformers_modules", "diffusers_modules",
}  # fmt: skip


def _file_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__file__", None) or ""


def _is_library(module: str) -> bool:
    top = module.partition(".")[0]
    return top in _LIBRARIES or top in sys.stdlib_module_names or "-packages/" in _file_of(module)


@functools.cache
def _source_of(module: str) -> str:
    """No version covers a checkpoint's code, or a library that is being edited."""
    if not _file_of(module).endswith(".py"):
        return ""
    with contextlib.suppress(OSError), open(_file_of(module), "rb") as file:
        return hashlib.sha256(file.read()).hexdigest()
    return ""


def home_of(value: Any) -> str:
    """The module that defines a function or a class, or else VALUE's class."""
    if isinstance(value, types.FunctionType):  # a wrapper's __module__ is the wrapped function's
        return str(value.__globals__.get("__name__"))
    return str((value if isinstance(value, type) else type(value)).__module__)


def _is_named(value: Any) -> bool:
    """Whether it is a library's, and its name means this very function or class."""
    if isinstance(value, type) and value.__flags__ & _IMMUTABLE_TYPE:
        return True
    found = sys.modules.get(home_of(value))
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value and _is_library(home_of(value))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _members(space: Any) -> dict[str, Any]:
    """Of a class or a module, without Python's own notes."""
    return {
        name: member
        for name, member in vars(space).items()
        if name != "_abc_impl" and (callable(member) or not name.startswith("__"))
    }


def _function_parts(function: types.FunctionType) -> Any:
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    names = () if _is_library(home_of(function)) else _names_in(function.__code__)
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    defaults = function.__defaults__, function.__kwdefaults__
    return home_of(function), function.__code__, defaults, closure, used, vars(function)


def _tensor_parts(tensor: torch.Tensor) -> Any:
    form = tensor.dtype, tuple(tensor.shape), tensor.stride(), vars(tensor)
    if tensor.is_meta:
        return form
    values = tensor.detach().resolve_conj().resolve_neg().cpu()
    flat = values.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    return form, hashlib.sha256(flat.numpy()).hexdigest()


def _pickled_parts(value: Any) -> Any:
    reduce = copyreg.dispatch_table.get(type(value))
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return getattr(value, "__module__", None), reduced, getattr(value, "__wrapped__", None)
    make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    return make, arguments, state, list(items or ()), dict(pairs or ())


def _parts(value: Any) -> Any:
    """What tells VALUE from another of its class."""
    if isinstance(value, type | types.FunctionType) and _is_named(value):
        return home_of(value), value.__qualname__, _source_of(home_of(value))
    if isinstance(value, type):
        return value.__qualname__, value.__bases__, _members(value)
    if isinstance(value, types.ModuleType):
        name = value.__name__
        return name, _source_of(name) if _is_library(name) else _members(value)
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, types.CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars
        return value.co_code, value.co_consts, names, value.co_argcount, value.co_flags
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, functools.cached_property):
        return value.func
    if isinstance(value, torch.nn.Module):  # the numbers of its hooks count those of the process
        return {
            name: list(item.values()) if "_hooks" in name and isinstance(item, dict) else item
            for name, item in vars(value).items()
        }
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        is_plain = not (is_wrapper(value) or value.is_quantized)
        return _tensor_parts(value) if is_plain else _pickled_parts(value)
    return _pickled_parts(value)


class _Speller:
    def __init__(self, ignored: Collection[str], is_known: Callable[[Any], bool]) -> None:
        self._ignored = ignored
        self._is_known = is_known
        # Each object has a number, and is kept, so that its id stays its own.
        self._seen: dict[int, tuple[int, Any]] = {}
        self.trail: list[Any] = []  # the keys on the way to the present value

    def _items(self, mapping: Any) -> Iterator[str]:
        for key, item in mapping.items():
            if not (isinstance(key, str) and key in self._ignored):
                self.trail.append(key)
                yield f"{self.spell(key)}:{self.spell(item)}"
                self.trail.pop()

    def _member(self, value: Any) -> str:
        """A set's order differs between processes, so no member may number objects for the next."""
        speller = _Speller(self._ignored, self._is_known)
        if type(value) not in _PLAIN:
            speller._seen = dict(self._seen)
        return speller.spell(value)

    def spell(self, value: Any) -> str:
        cls = type(value)
        if cls in _PLAIN:
            return repr(value)
        if cls is tuple:
            return f"({','.join(map(self.spell, value))})"
        if cls in _MAPPINGS and not value:
            return "{}"
        if id(value) in self._seen:
            return f"#{self._seen[id(value)][0]}"
        if self._is_known(value):
            return "known"
        self._seen[id(value)] = len(self._seen), value
        if cls is list:
            return f"[{','.join(map(self.spell, value))}]"
        if cls in _MAPPINGS:
            return f"{{{','.join(self._items(value))}}}"
        if cls is set or cls is frozenset:
            return f"set({','.join(sorted(map(self._member, value)))})"
        return f"{self.spell(cls)}<{self.spell(_parts(value))}>"


def spell(
    value: Any, ignored: Collection[str] = (), is_known: Callable[[Any], bool] = lambda _: False
) -> str:
    """Like repr, but whole, without addresses, and with sets in order.

    It leaves out the attributes and items called IGNORED, at any depth, and what IS_KNOWN.
    """
    speller = _Speller(ignored, is_known)
    try:
        return speller.spell(value)
    except Exception as error:  # an object that will not be pickled may raise anything
        where = ".".join(key for key in speller.trail[:12] if isinstance(key, str)) or "a value"
        raise Unshareable(f"{where} cannot be compared with another process's: {error}") from error


def libraries() -> list[str]:
    """Every installed package with its version, since any may have a hand in quantising."""
    found: set[str] = set()
    for directory in sys.path:
        with contextlib.suppress(OSError):
            names = os.listdir(directory or ".")
            found.update(name for name in names if name.endswith((".dist-info", ".egg-info")))
    return [sys.version, str(torch.__version__), *sorted(found)]


def versions_of(files: list[str]) -> list[tuple[int, ...]]:
    found = map(os.stat, files)
    return [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in found]
