"""Pickles whose tensors lie outside them, each storage as a block of a published copy."""

import io
import pickle
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

Form = tuple[torch.dtype, int, tuple[int, ...], tuple[int, ...]]

# Stands for the copy's device, which may have another number in each process.
_OWN_DEVICE = "device"


class Block:
    """One storage, and all the tensors that were seen in it."""

    def __init__(self, number: int, size: int) -> None:
        self.number = number
        self.size = size
        self.tensors: list[torch.Tensor] = []


def form_of(tensor: torch.Tensor) -> Form:
    return tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()


def view_of(storage: torch.UntypedStorage, form: Form) -> torch.Tensor:
    return torch.empty(0, dtype=form[0], device=storage.device).set_(storage, *form[1:])


def view_like(storage: torch.UntypedStorage, like: torch.Tensor, offset: int = 0) -> torch.Tensor:
    return view_of(storage, (like.dtype, offset, tuple(like.shape), like.stride()))


def move_into(tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int) -> None:
    """Whoever has TENSOR then reads STORAGE, from that element on."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = view_like(storage, tensor, offset)


def bytes_in(storage: torch.UntypedStorage, at: int, size: int) -> torch.Tensor:
    return view_of(storage, (torch.uint8, at, (size,), (1,)))


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return bytes_in(storage, 0, storage.nbytes())


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that keeps its bytes in other tensors."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def tensors_inside(tensor: Any, name: str = "") -> dict[str, Any]:
    """The tensors that hold the bytes of one that may be a quantised wrapper, named after NAME."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return {name: tensor}
    parts = [part for part in tensor.__tensor_flatten__()[0] if getattr(tensor, part) is not None]
    found = (tensors_inside(getattr(tensor, part), f"{name}/{part}") for part in parts)
    return {path: inner for inside in found for path, inner in inside.items()}


def _tensor(cls: type, storage: torch.UntypedStorage, form: Form, requires_grad: bool) -> Any:
    plain = view_of(storage, form)
    return plain if cls is torch.Tensor else torch.Tensor._make_subclass(cls, plain, requires_grad)


def _host_storage(data: bytes, is_pinned: bool) -> torch.UntypedStorage:
    memory = torch.empty(len(data), dtype=torch.uint8, pin_memory=is_pinned)
    if data:
        memory.copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    return memory.untyped_storage()


def _restore(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _bind(function: Callable[..., Any], owner: object) -> types.MethodType:
    return types.MethodType(function, owner)


class _OnHost:
    """A storage that is not on the copy's device, and so goes into the pickle."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        data = bytes_of(self._tensor.untyped_storage()).numpy().tobytes()
        return _host_storage, (data, self._tensor.is_pinned())


class Packer(pickle.Pickler):
    """Gathers the storages on DEVICE. An object whose id is in KNOWN becomes what that gives."""

    def __init__(self, device: str, known: Mapping[int, Any]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)
        self.blocks: dict[tuple[int, int], Block] = {}
        self._on_host: dict[tuple[int, int], _OnHost] = {}
        self._device = torch.device(device)
        self._known = known

    def persistent_id(self, value: Any) -> Any:
        if type(value) is torch.device and value == self._device:
            return _OWN_DEVICE
        return value.number if type(value) is Block else self._known.get(id(value))

    def _home(self, tensor: torch.Tensor) -> Block | _OnHost:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise pickle.PicklingError("a tensor is sparse, nested, or of torch's quantised types")
        if tensor.is_conj() or tensor.is_neg():
            raise pickle.PicklingError("a tensor is a conjugated or negated view")
        storage = tensor.untyped_storage()
        place = storage.data_ptr(), storage.nbytes()
        if tensor.device == self._device:
            block = self.blocks.setdefault(place, Block(len(self.blocks), place[1]))
            block.tensors.append(tensor)
            return block
        if not tensor.is_cpu:
            raise pickle.PicklingError(f"a tensor is on {tensor.device}, not on {self._device}")
        return self._on_host.setdefault(place, _OnHost(tensor))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not (value.is_meta or is_wrapper(value)):
            made = type(value), self._home(value), form_of(value), value.requires_grad
            return _tensor, made, dict(vars(value)) or None, None, None, _restore
        if isinstance(value, types.MethodType):
            name = getattr(value, "__name__", "")
            if getattr(value.__self__, name, None) != value:  # pickle would look it up so
                return _bind, (value.__func__, value.__self__)
        return NotImplemented


class Unpacker(pickle.Unpickler):
    def __init__(
        self,
        data: bytes,
        device: str,
        storages: list[torch.UntypedStorage],
        find: Callable[[Any], Any] | None,
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._device = torch.device(device)
        self._storages = storages
        self._find = find

    def load(self) -> Any:
        """A torch.load that failed has left its map_location, where quantised weights would go."""
        of_thread = vars(torch.serialization._serialization_tls)
        left, of_thread["map_location"] = of_thread.get("map_location"), None
        try:
            return super().load()
        finally:
            of_thread["map_location"] = left

    def persistent_load(self, name: Any) -> Any:
        if name == _OWN_DEVICE:
            return self._device
        return self._find(name) if self._find and type(name) is tuple else self._storages[name]
