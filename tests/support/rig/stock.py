"""A program that knows nothing of weightfs, and finds its copies as a CUDA runtime does."""

import ctypes
import functools
import mmap
import os
import time
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from . import cuda

PER_THREAD = 2
_libc = ctypes.CDLL(None)
_libc.mmap.restype = c_void_p
_libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_size_t]
_MAP_FIXED = 0x10


@functools.cache
def function(name, flags=0, version=12000):
    found = c_void_p()
    cuda.call("cuGetProcAddress_v2", b"cuGetProcAddress", byref(found), version, 0, None)
    finder = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_int, c_uint64, c_void_p)(found.value)
    assert finder(name.encode(), byref(found), version, flags, None) == 0
    return ctypes.CFUNCTYPE(c_int, c_uint64, c_void_p, c_size_t, c_void_p)(found.value)


def map_file(path, flags=mmap.MAP_PRIVATE, offset=0, length=None, at=None):
    """The address of a new mapping, which is writable if it is private."""
    with open(path, "rb") as file:
        length = length or os.fstat(file.fileno()).st_size - offset
        rights = mmap.PROT_READ | (mmap.PROT_WRITE if flags == mmap.MAP_PRIVATE else 0)
        address = _libc.mmap(
            at, length, rights, flags | _MAP_FIXED * bool(at), file.fileno(), offset
        )
    assert address != c_void_p(-1).value
    return address


def stream():
    return cuda.ask(c_void_p, "cuStreamCreate", 1)


def upload(address, length, name="cuMemcpyHtoDAsync"):
    """What arrives on the GPU; nothing may arrive beside it."""
    with cuda.Memory(length + 2) as memory:
        assert function(name)(memory.address + 1, address, length, None) == 0
        found = memory.read()
    assert found[0] == found[-1] == memory.GUARD
    return found[1:-1]


def check(address, length, name="cuMemcpyHtoDAsync"):
    assert upload(address, length, name) == ctypes.string_at(address, length)


def settle():
    """Until a change to a file lies more than a tick of the clock back."""
    time.sleep(0.05)
