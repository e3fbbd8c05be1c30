"""The CUDA driver through ctypes: as much as a client of weightfs needs."""

import ctypes
import functools
import os
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

OUT_OF_MEMORY = 2
ILLEGAL_ADDRESS = 700
NOT_SUPPORTED = 801
UNKNOWN = 999

GRANULE = 2 << 20
_USES_HOST_PAGE_TABLES = 100


class CudaError(Exception):
    pass


def has_real_gpu():
    """WEIGHTFS_GPU=real or fake overrides what the machine seems to have."""
    choice = os.environ.get("WEIGHTFS_GPU")
    return choice == "real" if choice else any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))


@functools.cache
def load(path="libcuda.so.1"):
    """Once a library is loaded by its path, its soname finds it too."""
    return ctypes.CDLL(path)


def call(name, *arguments):
    """Integers are passed as 64 bits, which suits every parameter used here."""
    wide = [c_uint64(a) if isinstance(a, int) else a for a in arguments]
    if result := getattr(load(), name)(*wide):
        raise CudaError(f"{name} gave {result}")


def ask(kind, name, *arguments):
    """Calls a function whose first parameter is its result."""
    result = kind()
    call(name, byref(result), *arguments)
    return getattr(result, "value", result)


def gpu_count():
    call("cuInit", 0)
    return ask(c_int, "cuDeviceGetCount")


def read(address, size):
    data = bytearray(size)
    if size:
        call("cuMemcpyDtoH_v2", (ctypes.c_char * size).from_buffer(data), address, size)
    return data


def fill(address, size, value):
    call("cuMemsetD8Async", address, value, size, None)
    call("cuCtxSynchronize")


class Gpu:
    """A GPU's primary context, which is made current on this thread."""

    def __init__(self, ordinal=0):
        call("cuInit", 0)
        self.ordinal = ordinal
        self.name = f"cuda:{ordinal}"
        self.uuid = bytes(ask(ctypes.c_uint8 * 16, "cuDeviceGetUuid_v2", ordinal))
        self.context = ask(c_void_p, "cuDevicePrimaryCtxRetain", ordinal)
        self.enter()

    def enter(self):
        call("cuCtxSetCurrent", self.context)

    @property
    def model(self):
        return ask(ctypes.c_char * 128, "cuDeviceGetName", 128, self.ordinal).decode()

    @property
    def uses_host_page_tables(self):
        return bool(ask(c_int, "cuDeviceGetAttribute", _USES_HOST_PAGE_TABLES, self.ordinal))

    def free_memory(self):
        return ask(c_size_t, "cuMemGetInfo_v2", byref(c_size_t()))


class Memory:
    """An ordinary allocation in the current context, every byte of which starts as GUARD."""

    GUARD = 0xA5

    def __init__(self, size):
        self.size = size
        self.address = self.allocate()
        self.clear()

    def allocate(self):
        return ask(c_uint64, "cuMemAlloc_v2", self.size)

    def free(self):
        call("cuMemFree_v2", self.address)

    def clear(self):
        fill(self.address, self.size, self.GUARD)

    def read(self):
        return read(self.address, self.size)

    def handle(self):
        return bytes(ask(ctypes.c_uint8 * 64, "cuIpcGetMemHandle", self.address))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.free()


class PoolMemory(Memory):
    """From a stream-ordered pool, which has no IPC handle."""

    def allocate(self):
        return ask(c_uint64, "cuMemAllocAsync", self.size, None)


class SegmentedMemory(Memory):
    """Granules of GPU 0 mapped side by side, as PyTorch's expandable segments are."""

    def allocate(self):
        self.span = -(-self.size // GRANULE) * GRANULE
        address = ask(c_uint64, "cuMemAddressReserve", self.span, 0, 0, 0)
        pinned_on_gpu_0 = (c_int * 8)(1, 0, 1, 0)
        for at in range(0, self.span, GRANULE):
            handle = ask(c_uint64, "cuMemCreate", GRANULE, pinned_on_gpu_0, 0)
            call("cuMemMap", address + at, GRANULE, 0, handle, 0)
            call("cuMemRelease", handle)
        read_write_on_gpu_0 = (c_int * 3)(1, 0, 3)
        call("cuMemSetAccess", address, self.span, read_write_on_gpu_0, 1)
        return address

    def free(self):
        for at in range(0, self.span, GRANULE):
            call("cuMemUnmap", self.address + at, GRANULE)
        call("cuMemAddressFree", self.address, self.span)
