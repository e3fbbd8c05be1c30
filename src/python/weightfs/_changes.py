"""What loading did to a model, in a form that another process can do to its own empty one.

A library's loading sets parameters, but also attributes, kernels and whole modules. So the model's
dictionaries, lists and sets are compared before and after. An object that was there before is named
by its path from the model, and each process uses its own.
"""

import collections
import enum
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ._publishing import Claim

_Path = tuple[str | int | None, ...]  # None goes into an object's attributes
_VALUES = (str, bytes, int, float, type(None), type, enum.Enum, torch.dtype, torch.device)
_ABSENT = object()


class _Change(NamedTuple):
    container: Any
    content: Any  # of a dictionary, only the new values
    keys: list[Any] | None = None  # all of them, if they are not those that it had


def _is_placed(value: Any) -> bool:
    """Whether an empty model, which is on the meta device, has something else in VALUE's place."""
    if isinstance(value, tuple):
        return any(map(_is_placed, value))
    return isinstance(value, torch.device | torch.Tensor) and not getattr(value, "is_meta", False)


def _remembered(value: Any) -> Any:
    """Leaves a tensor free to go, if loading replaces it."""
    return _ABSENT if _is_placed(value) else value


def _compare(container: Any, before: Any) -> _Change | None:
    if isinstance(container, dict):
        new = {k: v for k, v in container.items() if v is not before.get(k, _ABSENT)}
        keys = None if list(container) == list(before) else list(container)
        return _Change(container, new, keys) if new or keys is not None else None
    is_same = list(map(id, container)) == list(map(id, before))
    return None if is_same else _Change(container, [*container])


def _apply(container: Any, content: Any, keys: list[Any] | None) -> None:
    if keys is not None:
        content = {key: content[key] if key in content else container[key] for key in keys}
    if keys is not None or not isinstance(container, dict):
        container.clear()
    (container.extend if isinstance(container, list) else container.update)(content)


def _take_on(claim: Claim, find: Callable[[_Path], Any]) -> Any:
    changes, classes, result = claim.read(find)
    for value, cls in classes:
        value.__class__ = cls
    for change in changes:
        _apply(*change)
    return result


class Snapshot:
    """MODEL before it is loaded. IS_PART tells the other objects whose attributes are its state."""

    def __init__(
        self, model: torch.nn.Module, is_part: Callable[[Any], bool] | None = None
    ) -> None:
        self._model = model
        self._paths: dict[int, _Path] = {}
        self._types: list[tuple[Any, type]] = []  # which also keeps each id its own
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: set[int] = set()
        waiting: collections.deque[tuple[Any, _Path]] = collections.deque([(model, ())])
        while waiting:
            value, path = waiting.popleft()
            if not isinstance(value, _VALUES) and id(value) not in self._paths:
                waiting.extend((v, (*path, step)) for step, v in self._visit(value, path, is_part))

    def _visit(
        self, value: Any, path: _Path, is_part: Callable[[Any], bool] | None
    ) -> Iterable[tuple[str | int | None, Any]]:
        if isinstance(value, tuple):
            return enumerate(value)
        if isinstance(value, torch.Tensor):  # it is made anew, but its attributes need not be
            is_new = id(value) not in self._tensors
            self._tensors.add(id(value))
            return [(None, types.MappingProxyType(vars(value)))] * is_new
        if isinstance(value, types.MappingProxyType):
            return value.items()
        self._paths[id(value)] = path
        self._types.append((value, type(value)))
        if isinstance(value, dict):
            self._containers.append((value, {k: _remembered(v) for k, v in value.items()}))
            return [(key, item) for key, item in value.items() if type(key) in (str, int)]
        if isinstance(value, list | set):
            self._containers.append((value, list(map(_remembered, value))))
            return enumerate(value) if isinstance(value, list) else []
        is_open = isinstance(value, torch.nn.Module) or (is_part and is_part(value))
        return [(None, vars(value))] if is_open and hasattr(value, "__dict__") else []

    def publish(self, claim: Claim, result: Any = None, least: int = 0) -> Any:
        """Publishes the changes and RESULT, and ends as `replay` does in the other processes.

        Buffers, and parameters of fewer than LEAST bytes, are each process's own.
        """
        changes = [change for pair in self._containers if (change := _compare(*pair))]
        classes = [(value, type(value)) for value, was in self._types if type(value) is not was]
        self._containers.clear()
        parameters = [p for p in self._model.parameters() if not p.is_meta]
        written = [*self._model.buffers(), *(p for p in parameters if p.nbytes < least)]
        claim.publish((changes, classes, result), parameters, written, self._paths)
        return _take_on(claim, {self._paths[id(value)]: value for value, _ in self._types}.get)


def replay(claim: Claim, model: torch.nn.Module) -> Any:
    """Makes the published changes to MODEL, which is as the builder's was. Returns their result."""

    def find(path: _Path) -> Any:
        value: Any = model
        for step in path:
            value = vars(value) if step is None else value[step]
        return value

    return _take_on(claim, find)
