"""What loading did to a model, in a form that another process can do to its own empty one.

A library's loading sets parameters, but also attributes, kernels and whole modules. So the model's
dictionaries, lists and sets are compared before and after. An object that was there before is named
by its path from the model, and each process uses its own. One that keeps its state elsewhere than
in such containers cannot be brought up to date, so it is an error if loading changes it.
"""

import collections
import enum
import itertools
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from .keys import home_of, spell
from .publishing import Claim, Unshareable

_Path = tuple[str | int | None, ...]  # None goes into an object's attributes
_VALUES = (str, bytes, int, float, type(None), type, enum.Enum, torch.dtype, torch.device)
_ABSENT = object()
# Modules whose objects are the process's rather than a model's, such as its compilers' caches.
_OUTSIDE = (
    "logging", "threading", "triton", "torch._dynamo", "torch._library", "torch._ops", "torch.cuda",
    "torch.distributed",
)  # fmt: skip


class _Change(NamedTuple):
    container: Any
    content: Any  # of a dictionary, only the new values
    keys: list[Any] | None = None  # all of them, if they are not those that it had


class _Plain:
    """A class whose objects are larger has slots, or state in C."""


def _is_plain(value: Any) -> bool:
    """Whether its __dict__ is all of its state."""
    if isinstance(value, torch.nn.Module | types.SimpleNamespace):
        return True
    return hasattr(value, "__dict__") and type(value).__basicsize__ <= _Plain.__basicsize__


def _forms(model: torch.nn.Module) -> list[str]:
    """The parts of an empty model, which have to be the builder's if its changes are to fit."""
    forms = []
    for path, module in model.named_modules():
        forms.append(f"{path or 'a model'} of class {type(module).__name__}")
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                forms.append(f"{path}.{name} of {tensor.dtype} {list(tensor.shape)}".lstrip("."))
    return forms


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
        new = {
            key: value
            for key, value in container.items()
            if value is not before.get(key, _ABSENT) or _is_placed(value)
        }
        keys = None if list(container) == list(before) else list(container)
        return _Change(container, new, keys) if new or keys is not None else None
    is_same = list(map(id, container)) == list(map(id, before))
    return (
        None
        if is_same and not any(map(_is_placed, container))
        else _Change(container, [*container])
    )


def _apply(container: Any, content: Any, keys: list[Any] | None) -> None:
    if keys is not None:
        content = {key: content[key] if key in content else container[key] for key in keys}
    if keys is not None or not isinstance(container, dict):
        container.clear()
    (container.extend if isinstance(container, list) else container.update)(content)


def _take_on(changes: list[_Change], classes: list[tuple[Any, type]], result: Any) -> Any:
    for value, cls in classes:
        value.__class__ = cls
    for change in changes:
        _apply(*change)
    return result


class Snapshot:
    """MODEL before it is loaded. OUTSIDE names more modules whose objects are no part of it."""

    def __init__(self, model: torch.nn.Module, outside: tuple[str, ...] = ()) -> None:
        self._model = model
        self._outside = _OUTSIDE + outside
        self._forms = _forms(model)
        self._paths: dict[int, _Path] = {}
        self._types: list[tuple[Any, type]] = []  # which also keeps each id its own
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: set[int] = set()
        self._closed: list[tuple[Any, _Path]] = []  # the objects that no path leads into
        waiting: collections.deque[tuple[Any, _Path]] = collections.deque([(model, ())])
        while waiting:
            value, path = waiting.popleft()
            if not isinstance(value, _VALUES) and id(value) not in self._paths:
                waiting.extend((v, (*path, step)) for step, v in self._visit(value, path))
        self._closed_states = [self._state_of(value) for value, _ in self._closed]

    def _is_outside(self, value: Any) -> bool:
        if isinstance(value, torch.nn.Module):
            return False
        return isinstance(value, types.ModuleType) or home_of(value).startswith(self._outside)

    def _visit(self, value: Any, path: _Path) -> Iterable[tuple[str | int | None, Any]]:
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
        if isinstance(value, dict | list | set):
            return self._visit_container(value, path)
        if self._is_outside(value):
            return []
        if _is_plain(value):
            return [(None, vars(value))]
        self._closed.append((value, path))
        return []

    def _visit_container(self, value: Any, path: _Path) -> Iterable[tuple[str | int | None, Any]]:
        steps: list[tuple[str | int | None, Any]] = []
        if isinstance(value, dict):
            self._containers.append((value, {k: _remembered(v) for k, v in value.items()}))
            steps += [(key, item) for key, item in value.items() if type(key) in (str, int)]
            self._closed += [(v, path) for key, v in value.items() if type(key) not in (str, int)]
        elif isinstance(value, list):
            self._containers.append((value, list(map(_remembered, value))))
            steps += enumerate(value)
        else:
            self._containers.append((value, list(map(_remembered, value))))
            self._closed += [(item, path) for item in value if not isinstance(item, _VALUES)]
        if type(value) is not collections.OrderedDict and hasattr(value, "__dict__"):
            steps.append((None, vars(value)))
        return steps

    def _state_of(self, closed: Any) -> str | None:
        """Without the parts that have paths of their own. None if it cannot be read."""

        def is_known(value: Any) -> bool:
            if isinstance(value, torch.Tensor):
                return id(value) in self._tensors
            if value is closed:  # it may lie in a set, and also where a path leads into it
                is_open = isinstance(value, dict | list | set) or _is_plain(value)
                return is_open and id(value) in self._paths
            return id(value) in self._paths or isinstance(value, type) or self._is_outside(value)

        try:
            return spell(closed, (), is_known)
        except Unshareable:
            return None

    def publish(self, claim: Claim, result: Any = None, least: int = 0) -> Any:
        """Publishes the changes and RESULT, and ends as `replay` does in the other processes.

        Buffers, and parameters of fewer than LEAST bytes, are each process's own.
        """
        for (value, path), state in zip(self._closed, self._closed_states, strict=True):
            if self._state_of(value) != state:
                place = ".".join(str(step) for step in path if step not in (None, "_modules"))
                raise claim.refusal(f"loading changes the {type(value).__name__} in {place}")
        changes = [change for pair in self._containers if (change := _compare(*pair))]
        classes = [(value, type(value)) for value, was in self._types if type(value) is not was]
        self._containers.clear()
        parameters = [p for p in self._model.parameters() if not p.is_meta]
        written = [*self._model.buffers(), *(p for p in parameters if p.nbytes < least)]
        claim.publish((changes, classes, result), parameters, written, self._paths, self._forms)
        own = {self._paths[id(value)]: value for value, _ in self._types}
        return _take_on(*claim.read(own.get))


def replay(claim: Claim, model: torch.nn.Module) -> Any:
    """Makes the published changes to MODEL, which is as the builder's was. Returns their result."""
    for own, built in itertools.zip_longest(_forms(model), claim.forms, fillvalue="nothing"):
        if own != built:
            raise claim.refusal(f"this process has {own} where the publisher had {built}")

    def find(path: _Path) -> Any:
        value: Any = model
        try:
            for step in path:
                value = vars(value) if step is None else value[step]
        except (LookupError, TypeError) as error:
            raise claim.refusal(f"this process's model lacks the publisher's {path}") from error
        return value

    return _take_on(*claim.read(find))
