"""The places where transformers and diffusers open a file, and where they read a tensor from it.

These are private to the libraries. Where one is missing, the library reads by itself, which is
slower and gives the same model, and a warning says so.
"""

import contextlib
import functools
import importlib
import inspect
import os
import pickle
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from .sharing import load_or_attach
from .supply import Supply

# The libraries' own loading changes global state too, such as torch's default dtype.
_patching = threading.RLock()
# A wrapper finds its supply here, so one that a module has imported meanwhile keeps none.
_this_thread = threading.local()


def _unlock_after_fork() -> None:
    global _patching
    _patching = threading.RLock()


os.register_at_fork(after_in_child=_unlock_after_fork)


def _warn_of_misfit(module: str, name: str) -> None:
    library = module.partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", "of this version")
    warnings.warn(
        f"{library} {version} has no {module}.{name} as weightfs knows it, so loading may be no "
        "faster than without weightfs. Upgrade weightfs",
        stacklevel=2,
    )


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
        # diffusers may make parameters of the tensors themselves.
        may_wait = original.__module__.startswith("transformers")
        tensors = supply.read(file, may_wait) if is_empty else original(file, *rest, **named)
    except pickle.UnpicklingError:  # it holds objects too, which weightfs passes over unrun
        tensors = supply.read(file)
    supply.offer(file, tensors)
    return tensors


def _spawn_materialize(supply: Supply, original: Any, *given: Any, **named: Any) -> Any:
    """transformers takes a function for a future, and calls it once it has asked for all."""
    call = _signature(original).bind(*given, **named).arguments
    if not {"thread_pool", "tensor"} <= call.keys():
        _warn_of_misfit("transformers.core_model_loading", "spawn_materialize")
        return original(*given, **named)
    if not supply or call.get("sharding_op"):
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
    if not place or rest:
        _warn_of_misfit("diffusers.models.model_loading_utils", "load_model_dict_into_meta")
    elif not named.get("hf_quantizer"):  # which looks up tensors by itself, and on the CPU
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
def _hooked(module: Any, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    *classes, name = name.split(".")
    owner = functools.reduce(getattr, classes, module)
    found = inspect.getattr_static(owner, name)
    is_method = isinstance(found, staticmethod | classmethod)
    original = found.__func__ if is_method else found
    if getattr(original, "weightfs_hook", None) is hook:  # by a load that this one is a part of
        yield
        return

    def call(*given: Any, **named: Any) -> Any:
        supply = getattr(_this_thread, "supply", None)
        if supply is None:
            return original(*given, **named)
        return hook(supply, original, *given, **named)

    vars(call)["weightfs_hook"] = hook
    wrapper = type(found)(call) if is_method else call
    try:
        setattr(owner, name, wrapper)
        yield
    finally:
        if inspect.getattr_static(owner, name, None) is wrapper:  # or else another's patch is kept
            setattr(owner, name, found)


@contextlib.contextmanager
def supplying(supply: Supply) -> Iterator[None]:
    """Within this, the calling thread's loads take their bytes from SUPPLY."""
    with _patching, contextlib.ExitStack() as stack:
        for module, name, hook in HOOKS:
            if module.partition(".")[0] in sys.modules:
                try:
                    stack.enter_context(_hooked(importlib.import_module(module), name, hook))
                except (ImportError, AttributeError):
                    _warn_of_misfit(module, name)
        stack.callback(setattr, _this_thread, "supply", getattr(_this_thread, "supply", None))
        _this_thread.supply = supply
        yield
