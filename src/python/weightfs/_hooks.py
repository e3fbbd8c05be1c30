"""The places where transformers and diffusers open a file, and where they read a tensor from it.

These are private to the libraries. Where one is missing, the library reads by itself, which is
slower and gives the same model.
"""

import contextlib
import functools
import importlib
import inspect
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ._sharing import load_or_attach
from ._supply import Supply

# The libraries' own loading changes global state too, such as torch's default dtype.
_patching = threading.RLock()


class _OpenFile:
    """What safe_open gives, telling the supply of each slice that is taken."""

    def __init__(self, supply: Supply, file: str, opened: Any) -> None:
        self._opened = opened
        self._slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
        supply.offer(file, self._slices)

    def get_slice(self, name: str) -> Any:
        return self._slices[name]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened, name)

    def __enter__(self) -> Any:  # only a look at the header is made this way
        return self._opened.__enter__()

    def __exit__(self, *exception: object) -> Any:
        return self._opened.__exit__(*exception)


def _safe_open(supply: Supply, original: Any, file: Any, *rest: Any, **named: Any) -> Any:
    return _OpenFile(supply, os.fspath(file), original(file, *rest, **named))


def _load_state_dict(supply: Supply, original: Any, file: Any, *rest: Any, **named: Any) -> Any:
    if not isinstance(file, str | os.PathLike):
        return original(file, *rest, **named)
    file = os.fspath(file)
    try:
        is_empty = supply.stands_in(file) and not os.path.islink(file)
        tensors = supply.read(file) if is_empty else original(file, *rest, **named)
    except pickle.UnpicklingError:  # it holds objects too, which weightfs passes over unrun
        tensors = supply.read(file)
    supply.offer(file, tensors)
    return tensors


def _spawn_materialize(supply: Supply, original: Any, *given: Any, **named: Any) -> Any:
    """transformers takes a function for a future, and calls it once it has asked for all."""
    call = _signature(original).bind(*given, **named).arguments
    if not supply or call.get("sharding_op") or not {"thread_pool", "tensor"} <= call.keys():
        return original(*given, **named)
    take = supply.want(call["tensor"], call.get("device"), call.get("dtype"))
    return lambda: original(**call | {"thread_pool": None, "tensor": take()})()


_signature = functools.cache(inspect.signature)


class _Arriving(dict[str, Any]):
    """A state dict of diffusers whose tensors are supplied as it goes through them."""

    takers: dict[str, Callable[[], Any]]

    def items(self) -> Any:
        return ((name, self.takers[name]() if name in self.takers else self[name]) for name in self)


def _load_into_meta(
    supply: Supply, original: Any, model: Any, state_dict: Any, *rest: Any, **named: Any
) -> Any:
    place = original.__globals__.get("_determine_param_device")
    # Its quantizers look up tensors by themselves, and expect them on the CPU.
    if place and not rest and not named.get("hf_quantizer"):
        wanted = model.state_dict().keys()
        state_dict = _Arriving(state_dict)
        state_dict.takers = {
            name: supply.want(state_dict[name], place(name, named.get("device_map")))
            for name in state_dict
            if name in wanted
        }
    return original(model, state_dict, *rest, **named)


def _warm_up(supply: Supply, original: Any, *given: Any, **named: Any) -> None:
    """The libraries reserve the model's size on the GPU first, which a shared one never uses."""
    if not supply.shared and not supply.is_building:
        original(*given, **named)


def _load_model(supply: Supply, original: Any, *given: Any, **named: Any) -> Any:
    load = functools.partial(original, *given, **named)
    if supply.publish == "never":
        return load()
    return load_or_attach(supply, _signature(original).bind(*given, **named).arguments, load)


HOOKS: list[tuple[str, str, Callable[..., Any]]] = [
    ("transformers.modeling_utils", "safe_open", _safe_open),
    ("transformers.modeling_utils", "load_state_dict", _load_state_dict),
    ("transformers.modeling_utils", "caching_allocator_warmup", _warm_up),
    ("transformers.modeling_utils", "PreTrainedModel._load_pretrained_model", _load_model),
    ("transformers.core_model_loading", "spawn_materialize", _spawn_materialize),
    ("diffusers.models.modeling_utils", "load_state_dict", _load_state_dict),
    ("diffusers.models.modeling_utils", "_caching_allocator_warmup", _warm_up),
    ("diffusers.models.modeling_utils", "ModelMixin._load_pretrained_model", _load_model),
    ("diffusers.models.model_loading_utils", "load_state_dict", _load_state_dict),
    ("diffusers.models.model_loading_utils", "load_model_dict_into_meta", _load_into_meta),
]


@contextlib.contextmanager
def _hooked(module: Any, name: str, hook: Callable[..., Any], supply: Supply) -> Iterator[None]:
    *classes, name = name.split(".")
    owner = functools.reduce(getattr, classes, module)
    found = inspect.getattr_static(owner, name)
    is_method = isinstance(found, staticmethod | classmethod)
    original = found.__func__ if is_method else found
    thread = threading.get_ident()

    def call(*given: Any, **named: Any) -> Any:
        is_ours = threading.get_ident() == thread
        return hook(supply, original, *given, **named) if is_ours else original(*given, **named)

    setattr(owner, name, type(found)(call) if is_method else call)
    try:
        yield
    finally:
        setattr(owner, name, found)


@contextlib.contextmanager
def supplying(supply: Supply) -> Iterator[None]:
    """Within this, the calling thread's loads take their bytes from SUPPLY."""
    with _patching, contextlib.ExitStack() as stack:
        for module_name, name, hook in HOOKS:
            if module_name.partition(".")[0] in sys.modules:
                with contextlib.suppress(ImportError, AttributeError):
                    module = importlib.import_module(module_name)
                    stack.enter_context(_hooked(module, name, hook, supply))
        yield
