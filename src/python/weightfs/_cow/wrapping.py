"""Replacing another library's function for the rest of the process."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """HOOK gets the real function, and then its arguments."""
    found = inspect.getattr_static(owner, name)
    is_decorated = isinstance(found, staticmethod | classmethod)
    real = found.__func__ if is_decorated else found

    @functools.wraps(real)
    def wrapper(*given: Any, **named: Any) -> Any:
        return hook(real, *given, **named)

    if is_decorated:
        setattr(owner, name, type(found)(wrapper))
    elif isinstance(owner, type) and isinstance(found, types.BuiltinFunctionType):
        setattr(owner, name, staticmethod(wrapper))
    else:
        setattr(owner, name, wrapper)
