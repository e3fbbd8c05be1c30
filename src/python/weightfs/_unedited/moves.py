"""Wraps `Tensor.to` and `Tensor.cuda`, as soon as torch has defined that class.

Subclasses of tensors know a method by its identity, and some of torch's own note it while torch is
being imported. So this needs nothing else of torch, and does nothing until `intercept` is called.
"""

from collections.abc import Callable
from typing import Any

# Gets the tensor and the arguments of `to`, and gives the result, or None to leave it to torch.
Interceptor = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def _leave(tensor: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return None


_interceptor: Interceptor = _leave
_is_compiling: Callable[[], bool] = bool
# Whether any tensor could be shared. A running model calls `to` often, and is spared the rest.
is_wanted = False


def intercept(torch: Any, interceptor: Interceptor) -> None:
    """Once torch has been imported, and has documented its methods."""
    global _interceptor, _is_compiling
    _interceptor, _is_compiling = interceptor, torch.compiler.is_dynamo_compiling
    for name in "to", "cuda":
        getattr(torch.Tensor, name).__doc__ = getattr(torch.Tensor, f"_unwrapped_{name}").__doc__


def wrap_moves(module: Any) -> None:
    real_to, real_cuda = module.Tensor.to, module.Tensor.cuda

    def to(self: Any, *given: Any, **named: Any) -> Any:
        # In this order, a compiled graph does not depend on the second.
        moved = None if _is_compiling() or not is_wanted else _interceptor(self, given, named)
        return real_to(self, *given, **named) if moved is None else moved

    def cuda(self: Any, *given: Any, **named: Any) -> Any:
        moved = None
        if "memory_format" not in named:
            rest = {name: value for name, value in named.items() if name != "device"}
            device = given[0] if given else named.get("device")
            moved = _interceptor(self, ("cuda" if device is None else device, *given[1:]), rest)
        return real_cuda(self, *given, **named) if moved is None else moved

    for wrapper, real in (to, real_to), (cuda, real_cuda):
        wrapper.__module__, wrapper.__qualname__ = "torch", f"Tensor.{wrapper.__name__}"
        setattr(module.Tensor, wrapper.__name__, wrapper)
        # torch.compile knows a method of tensors by finding it there, under any name.
        setattr(module.Tensor, f"_unwrapped_{wrapper.__name__}", real)
