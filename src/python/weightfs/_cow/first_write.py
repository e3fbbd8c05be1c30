"""The library of src/python/first_write/, which stands before torch's copy on write."""

import ctypes
import functools
from pathlib import Path

MOST_RANGES = 256


class Ranges(ctypes.Structure):
    """Of waits.c."""

    _fields_ = (
        ("waits", ctypes.c_uint64),
        ("count", ctypes.c_uint64),
        ("ranges", ctypes.c_uint64 * 2 * MOST_RANGES),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    """Libraries that come later find it first. Its calls keep the GIL, so none comes meanwhile."""
    return ctypes.PyDLL(str(Path(__file__).with_name("_first_write.so")), ctypes.RTLD_GLOBAL)


def install() -> None:
    _library().wfs_install_turns()
    _library().wfs_install_waits()


def ranges() -> Ranges:
    return Ranges.in_dll(_library(), "wfs_shared")


def count() -> int:
    """Of the first writes that have gone through it."""
    return ctypes.c_uint64.in_dll(_library(), "wfs_first_writes").value
