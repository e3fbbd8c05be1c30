"""Torch copies a shared storage when a kernel asks for a pointer that it could write through.

Some kernels ask for the wrong kind. Ours go before those, below autograd and all that Python can
override, so nothing else sees them.
"""

from collections.abc import Iterator
from typing import Any

import torch

from . import holdings

# These ask for pointers to write through, though they only read. That would give each process its
# own experts, or quantised weights.
_ONLY_READING = (
    "_grouped_mm",
    "_int_mm",
    "_scaled_grouped_mm",
    "_scaled_mm",
    "_weight_int4pack_mm",
    "_weight_int8pack_mm",
)

_SELECT = torch._C.DispatchKey.BackendSelect
_kernels = torch.library.Library("aten", "IMPL")


def _let_only_read(operator: Any) -> None:
    def kernel(keys: Any, *given: Any, **named: Any) -> Any:
        aliases = [holdings.plain_alias(v) if isinstance(v, torch.Tensor) else v for v in given]
        return operator.redispatch(keys.remove(_SELECT), *aliases, **named)

    _kernels.impl(operator, kernel, _SELECT.name, with_keyset=True)


def _writing_to_lists() -> Iterator[Any]:
    """Those of the optimisers, for example. They write through pointers that are for reading."""
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        packet, _, overload = name.partition(".")
        if packet.startswith("aten::") and "!)[]" in str(torch._C._get_schema(packet, overload)):
            overloads = getattr(torch.ops.aten, packet.removeprefix("aten::"))
            yield getattr(overloads, overload or "default")


def _copy_before_writing(operator: Any) -> None:
    written = [(n, a.name) for n, a in enumerate(operator._schema.arguments) if a.is_write]

    def kernel(keys: Any, *given: Any, **named: Any) -> Any:
        for place, name in written:
            value = named[name] if name in named else given[place]
            holdings.before_writing(value if isinstance(value, list) else [value])
        return operator.redispatch(keys.remove(_SELECT), *given, **named)

    _kernels.impl(operator, kernel, _SELECT.name, with_keyset=True)


def correct() -> None:
    for name in _ONLY_READING:
        if hasattr(torch.ops.aten, name):
            _let_only_read(getattr(torch.ops.aten, name).default)
    for operator in _writing_to_lists():
        _copy_before_writing(operator)
