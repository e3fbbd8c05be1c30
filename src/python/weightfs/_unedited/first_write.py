"""Loads the library of src/python/first_write.c, which has to come before torch's."""

import ctypes
import functools
from pathlib import Path


@functools.cache
def load() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(__file__).with_name("_first_write.so")), ctypes.RTLD_GLOBAL)


def count() -> int:
    """Of the first writes that have gone through it."""
    return ctypes.c_uint64.in_dll(load(), "wfs_first_writes").value
