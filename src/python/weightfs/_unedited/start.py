"""What the `sitecustomize` of `run` calls when the program first looks for torch or the like."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from .._cow.report import Unshared, say, say_unshared
from .._cow.wrapping import wrap
from .._integrations.after_import import after_import
from .moves import wrap_moves


def _load_model(real: Any, *given: Any, **named: Any) -> Any:
    from .loads import by_library, loading

    with loading(by_library, inspect.signature(real).bind(*given, **named).arguments):
        return real(*given, **named)


def _warm_up(real: Any, *given: Any, **named: Any) -> None:
    """The libraries reserve the model's size on the GPU first, which a shared one never uses."""
    from .loads import this_thread

    if not this_thread.is_loading:
        real(*given, **named)


def _set_weight(real: Any, model: Any, name: str, *given: Any, **named: Any) -> Any:
    """Comparing each weight as it arrives spares the memory for a whole second model."""
    from .loads import this_thread

    result = real(model, name, *given, **named)
    if this_thread.conversion:
        this_thread.conversion.compare(model.get_submodule(name.rpartition(".")[0]))
    return result


def _materialize(real: Any, thread_pool: Any, *given: Any, **named: Any) -> Any:
    """Its threads would bring the whole model to the GPU before the first weight is compared."""
    from .loads import this_thread

    is_compared = this_thread.conversion and this_thread.conversion.is_published
    return real(None if is_compared else thread_pool, *given, **named)


# For each module, the paths of its functions. Without one, a model only needs more memory.
HOOKS: dict[str, dict[str, Callable[..., Any]]] = {
    "transformers.modeling_utils": {
        "PreTrainedModel._load_pretrained_model": _load_model,
        "caching_allocator_warmup": _warm_up,
    },
    "transformers.core_model_loading": {
        "set_param_for_module": _set_weight,
        "spawn_materialize": _materialize,
    },
    "diffusers.models.modeling_utils": {
        "ModelMixin._load_pretrained_model": _load_model,
        "_caching_allocator_warmup": _warm_up,
    },
    "diffusers.models.model_loading_utils": {"set_module_tensor_to_device": _set_weight},
}

_fits = False


def _amend_torch(torch: Any) -> None:
    global _fits
    if not getattr(torch.version, "cuda", None):
        say_unshared("this torch was built without CUDA")
        return
    try:
        from .torch_hooks import install

        install()
        _fits = True
    except Unshared as error:
        say_unshared(error)
    except (AttributeError, ImportError) as error:
        say_unshared(f"torch {torch.__version__} is not as weightfs knows it: {error}")


def _amend_library(module: Any) -> None:
    for path, hook in HOOKS[module.__name__].items() if _fits else ():
        *classes, name = path.split(".")
        try:
            wrap(functools.reduce(getattr, classes, module), name, hook)
        except AttributeError:
            say(f"{module.__name__} has no {path}, so a shared model may need more memory")


def _from_pretrained(real: Any, *given: Any, **named: Any) -> Any:
    """A model that is shared on request must not be shared once more."""
    if not _fits or not named.get("shared"):
        return real(*given, **named)
    from .loads import this_thread

    was_loading, this_thread.is_loading = this_thread.is_loading, True
    try:
        return real(*given, **named)
    finally:
        this_thread.is_loading = was_loading


def _lend_storages(programs_own: Any) -> None:
    """The program's package is another than this one, and torch can have only one's guards."""
    from .._cow.models import let_write

    programs_own.let_write = let_write


def start() -> None:
    own = functools.partial(wrap, name="from_pretrained", hook=_from_pretrained)
    after_import("weightfs", own)
    after_import("weightfs._cow.models", _lend_storages)
    after_import("torch._tensor", wrap_moves)
    after_import("torch", _amend_torch)
    for module in HOOKS:
        after_import(module, _amend_library)
