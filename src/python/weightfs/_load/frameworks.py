"""What differs between torch, NumPy and bare DLPack: taking memory, and making tensors in it."""

import contextlib
import errno
import gc
import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from .. import _native
from .checkpoint import Entry
from .dtypes import BYTE, CASTABLE, DTYPES, Dtype, byte_shape

FrameworkName = Literal["torch", "numpy", "dlpack"]

_DLPACK_CPU, _DLPACK_CUDA = 1, 2


class Slab(NamedTuple):
    owner: Any  # the memory lasts as long as this does
    address: int


def device_name(device: object) -> str:
    """One of cpu, cuda and cuda:N, from such a string, a GPU's number or a torch.device."""
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    if not re.fullmatch(r"cpu(:0)?|cuda(:[0-9]{1,4})?", name):
        raise ValueError(f"{device!r} is no device: give cpu, cuda or cuda:N")
    return "cpu" if name.startswith("cpu") else name


# The threads that have turned the garbage collector off. Each turns it on again.
_uncollecting: set[int] = set()


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """For making many tensors, which would set off a full and futile garbage collection."""
    if not gc.isenabled():  # whoever turned it off may turn it on at any moment
        yield
        return
    try:
        _uncollecting.add(threading.get_ident())
        gc.disable()
        yield
    finally:
        gc.enable()
        _uncollecting.discard(threading.get_ident())


def _collect_after_fork() -> None:
    """The child lacks the threads that would have turned it on."""
    if _uncollecting:
        _uncollecting.clear()
        gc.enable()


os.register_at_fork(after_in_child=_collect_after_fork)


def _form(entry: Entry) -> tuple[Dtype, tuple[int, ...]]:
    if known := DTYPES.get(entry.dtype):
        return known, entry.shape
    return BYTE, byte_shape(entry.shape, entry.size)


class Framework(ABC):
    """One framework on one device. `cast` is the dtype that floating-point tensors become."""

    can_convert = True
    out_of_memory: tuple[type[Exception], ...] = (MemoryError,)
    cast: Any = None
    cast_name = ""

    def __init__(self, device: str) -> None:
        self.device = device
        self.on_gpu = device != "cpu"
        self.device_type = _DLPACK_CUDA if self.on_gpu else _DLPACK_CPU
        self.ordinal = int(device.partition(":")[2] or 0)

    @abstractmethod
    def allocate(self, size: int) -> Slab: ...

    @abstractmethod
    def tensor(self, entry: Entry, slab: Slab, at: int) -> Any:
        """A tensor at AT in SLAB, which it keeps alive. The bytes need not have arrived."""

    def tensors(
        self, entries: list[Entry], slab: Slab, places: list[int] | None = None
    ) -> list[Any]:
        """The same for many. Without PLACES, SLAB holds the checkpoint's layout."""
        if places is None:
            places = [entry.offset for entry in entries]
        return [self.tensor(e, slab, at) for e, at in zip(entries, places, strict=True)]

    def reserve(self, size: int) -> None:  # noqa: B027
        """Prepares for allocations of SIZE bytes in all."""

    def synchronize(self) -> None:  # noqa: B027
        """Waits for the queued work that may still use newly allocated memory."""

    def copy(self, tensor: Any, dtype: Any) -> Any:
        """A contiguous copy, in DTYPE unless that is None."""
        return tensor.astype(dtype or tensor.dtype, order="C")

    def casts(self, entry: Entry) -> bool:
        return (
            self.cast is not None
            and entry.dtype in CASTABLE
            and DTYPES[entry.dtype].name != self.cast_name
        )

    def converts(self, entry: Entry) -> bool:
        """Whether the result is made from the bytes that are read, rather than being them."""
        return (entry.cut is not None and self.can_convert) or self.casts(entry)

    def convert(self, entry: Entry, tensor: Any) -> Any:
        if entry.cut:
            dim, start, stop = entry.cut
            tensor = tensor[(*[slice(None)] * dim, slice(start, stop))]
        return self.copy(tensor, self.cast if self.casts(entry) else None)


def _keeps_blocks_whole() -> bool:
    names = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
    return any("max_split_size_mb" in os.environ.get(name, "") for name in names)


class Torch(Framework):
    def __init__(self, device: str, dtype: Any) -> None:
        import torch

        if device != "cpu" and not (torch.cuda.is_initialized() or torch.cuda.is_available()):
            raise OSError(errno.ENODEV, f"{device}: torch sees no GPU")
        super().__init__(f"cuda:{torch.cuda.current_device()}" if device == "cuda" else device)
        self._torch = torch
        # The public function spends as long again on finding out that it was given a capsule.
        self._from_dlpack = getattr(torch._C, "_from_dlpack", torch.from_dlpack)
        self._exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        self._device = torch.device(self.device)
        self.out_of_memory = (MemoryError, torch.cuda.OutOfMemoryError)
        if dtype is not None:
            self.cast = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
            if not (isinstance(self.cast, torch.dtype) and self.cast.is_floating_point):
                raise ValueError(f"dtype={dtype!r}: give a floating-point dtype of torch")
            self.cast_name = str(self.cast).removeprefix("torch.")

    def allocate(self, size: int) -> Slab:
        memory = self._torch.empty(size, dtype=self._torch.uint8, device=self._device)
        return Slab(memory, memory.data_ptr())

    def reserve(self, size: int) -> None:
        """torch keeps a block that is freed, and cuts the next allocations from it.

        That spares a call of the driver for each, unless it is set up to keep blocks whole.
        """
        if self.on_gpu and not _keeps_blocks_whole():
            with contextlib.suppress(*self.out_of_memory):
                self.allocate(size)

    def empty(self, entry: Entry) -> Slab:
        """A tensor for ENTRY that is its own slab."""
        dtype, shape = _form(entry)
        narrow = getattr(self._torch, "float4_e2m1fn_x2", None) if entry.dtype == "F4" else None
        known = narrow or getattr(self._torch, dtype.name, self._torch.uint8)
        tensor = self._torch.empty(shape, dtype=known, device=self._device)
        return Slab(tensor, tensor.data_ptr())

    def tensors(
        self, entries: list[Entry], slab: Slab, places: list[int] | None = None
    ) -> list[Any]:
        device = self.device_type, self.ordinal
        made = _native.exchange(
            self._exchange,
            DTYPES,
            slab,
            device,
            entries,
            places,
            lambda e, at: self.tensor(e, slab, at),
        )
        return super().tensors(entries, slab, places) if made is None else made

    def bytes_at(self, slab: Slab, at: int, size: int) -> Any:
        """SIZE bytes of SLAB, as a tensor with a storage of just those."""
        where = slab.address + at if size else 0, self.device_type, self.ordinal
        return self._from_dlpack(_native.export(slab.owner, *where, *BYTE[1:], False, (size,)))

    def synchronize(self) -> None:
        if self.on_gpu:
            self._torch.cuda.current_stream(self.ordinal).synchronize()

    def tensor(self, entry: Entry, slab: Slab, at: int) -> Any:
        (name, code, bits), shape = _form(entry)
        narrow = None
        if bits == 8 and (name.startswith("float8") or entry.dtype == "F4"):
            # torch has had these types for longer than its DLPack has.
            narrow = getattr(self._torch, name if name != BYTE.name else "float4_e2m1fn_x2", None)
            code = BYTE.code
        address = slab.address + at if entry.size else 0
        tensor = self._from_dlpack(
            _native.export(
                slab.owner, address, self.device_type, self.ordinal, code, bits, False, shape
            )
        )
        return tensor.view(narrow) if narrow else tensor

    def copy(self, tensor: Any, dtype: Any) -> Any:
        if dtype is None and tensor.element_size() == 1:  # some narrow types have no copy kernel
            return self.copy(tensor.view(self._torch.uint8), self._torch.uint8).view(tensor.dtype)
        contiguous = self._torch.contiguous_format
        return tensor.to(dtype or tensor.dtype, copy=True, memory_format=contiguous)


class _Bytes:
    """A window of a slab, as NumPy's array interface."""

    def __init__(self, slab: Slab, at: int, size: int) -> None:
        self.owner = slab.owner
        data = (slab.address + at, False)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}


class NumPy(Framework):
    def __init__(self, device: str, dtype: Any) -> None:
        import numpy

        if device != "cpu":
            raise ValueError('NumPy has no GPU arrays; for CuPy or JAX, give framework="dlpack"')
        super().__init__(device)
        self._numpy = numpy
        if dtype is not None:
            self.cast = self._dtype(dtype)
            self.cast_name = self.cast.name
            if "float" not in self.cast_name:
                raise ValueError(f"dtype={dtype!r}: give a floating-point dtype")

    def _dtype(self, name: Any) -> Any:
        with contextlib.suppress(TypeError):
            return self._numpy.dtype(name)
        try:
            import ml_dtypes  # noqa: F401  (it adds its types to NumPy)
        except ImportError:
            raise ImportError(f"NumPy has no {name} without the package ml_dtypes") from None
        return self._numpy.dtype(name)

    def allocate(self, size: int) -> Slab:
        memory = self._numpy.empty(size, self._numpy.uint8)
        return Slab(memory, memory.ctypes.data)

    def tensor(self, entry: Entry, slab: Slab, at: int) -> Any:
        dtype, shape = _form(entry)
        if not entry.size:
            return self._numpy.empty(shape, self._dtype(dtype.name))
        data = self._numpy.asarray(_Bytes(slab, at, entry.size))
        return data.view(self._dtype(dtype.name)).reshape(shape)


class Exported:
    """A tensor for any library's from_dlpack. Its bytes have arrived, so every stream may read."""

    def __init__(self, entry: Entry, slab: Slab, at: int, device: tuple[int, int]) -> None:
        self._type, self.shape = _form(entry)
        self.dtype = self._type.name
        self._owner = slab.owner
        self._address = slab.address + at if entry.size else 0
        self._device = device

    def __repr__(self) -> str:
        return f"<DLPack tensor {self.dtype}{list(self.shape)}>"

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self._device):
            raise BufferError("this tensor can only be shared where it lies; copy the result")
        versioned = max_version is not None and max_version[0] >= 1
        _, code, bits = self._type
        return _native.export(
            self._owner, self._address, *self._device, code, bits, versioned, self.shape
        )


class DLPack(Framework):
    can_convert = False

    def __init__(self, device: str, dtype: Any) -> None:
        if dtype is not None:
            raise ValueError('dtype= needs a framework to cast with: "torch" or "numpy"')
        super().__init__(device)

    def allocate(self, size: int) -> Slab:
        return Slab(*_native.allocate(self.device, size))

    def tensor(self, entry: Entry, slab: Slab, at: int) -> Any:
        return Exported(entry, slab, at, (self.device_type, self.ordinal))


def choose(name: str, device: object, dtype: Any = None) -> Framework:
    frameworks: dict[str, Callable[[str, Any], Framework]] = {
        "torch": Torch,
        "numpy": NumPy,
        "dlpack": DLPack,
    }
    if name not in frameworks:
        raise ValueError(f"framework={name!r}: choose one of {', '.join(frameworks)}")
    return frameworks[name](device_name(device), dtype)
