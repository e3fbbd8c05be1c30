"""libweightfs through ctypes. A failure raises OSError with the library's message."""

import ctypes
import functools
import os
from ctypes import Structure, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from . import cuda, paths

LAYOUT = HEADROOM_NONE = 2**64 - 1
COPY_ON_WRITE = 1

Progress = ctypes.CFUNCTYPE(c_int, c_void_p, c_uint64, c_uint64)


class Error(Structure):
    _fields_ = (("code", c_int), ("message", ctypes.c_char * 1024))


class Piece(Structure):
    _fields_ = tuple((name, c_uint64) for name in ("tensor", "offset", "length", "to"))


@functools.cache
def load():
    library = ctypes.CDLL(paths.LIBRARY)
    p = c_void_p
    for name, result, parameters in (
        ("engine_new", p, [c_char_p, p]),
        ("engine_unref", None, [p]),
        ("engine_headroom", c_uint64, [p, c_char_p]),
        ("checkpoint_open", p, [p, c_char_p, p]),
        ("checkpoint_close", None, [p]),
        ("checkpoint_layout_size", c_uint64, [p]),
        ("copy_to_host", c_int, [p, p, c_size_t, p, p, p]),
        ("copy_to_gpu", c_int, [p, p, c_size_t, p, p, p]),
        ("copy_from_mapping", c_int, [p, p, p, c_uint64, p, p]),
        ("attach", p, [p, c_char_p, c_uint, p, p, p]),
        ("claim_copy", p, [p, c_char_p, c_char_p, c_uint, p, p, p]),
        ("lease_note", p, [p, p]),
        ("lease_grow", c_int, [p, c_uint64, c_uint64, p]),
        ("publish", c_int, [p, c_char_p, c_size_t, p]),
        ("lease_data", p, [p]),
        ("lease_release", None, [p]),
    ):
        function = getattr(library, f"wfs_{name}")
        function.restype, function.argtypes = result, parameters
    return library


def call(name, *arguments):
    function = getattr(load(), f"wfs_{name}")
    error = Error()
    result = function(*arguments, byref(error))
    if result is None or (function.restype is c_int and result < 0):
        raise OSError(error.code, error.message.decode())
    return result


def headroom(device, options=""):
    engine = call("engine_new", options.encode())
    found = load().wfs_engine_headroom(engine, device.encode())
    load().wfs_engine_unref(engine)
    return found


def _callback(progress):
    return Progress(lambda _, done, total: int(progress(done, total))) if progress else None


class Checkpoint:
    def __init__(self, path, options=""):
        engine = call("engine_new", options.encode())
        try:
            self.pointer = call("checkpoint_open", engine, os.fsencode(path))
        finally:
            load().wfs_engine_unref(engine)
        self.size = load().wfs_checkpoint_layout_size(self.pointer)

    def close(self):
        load().wfs_checkpoint_close(self.pointer)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def copy(self, pieces, progress=None, to="gpu"):
        array = (Piece * len(pieces))(*pieces)
        call(f"copy_to_{to}", self.pointer, array, len(pieces), _callback(progress), None)

    def copy_whole(self, address, progress=None, to="gpu"):
        self.copy([Piece(LAYOUT, 0, self.size, address)], progress, to)

    def attach(self, device, flags=0, progress=None):
        pointer = call("attach", self.pointer, device.encode(), flags, _callback(progress), None)
        return Lease(pointer, device, self.size)

    def claim(self, key, device):
        pointer = call("claim_copy", self.pointer, key.encode(), device.encode(), 0, None, None)
        return Lease(pointer, device, 4096)


class Lease:
    def __init__(self, pointer, device, size):
        self.pointer, self.device, self.size = pointer, device, size

    @property
    def address(self):
        return load().wfs_lease_data(self.pointer)

    def read(self, size=None):
        reader = ctypes.string_at if self.device == "cpu" else cuda.read
        return reader(self.address, size or self.size)

    def fill(self, at, size, value):
        if self.device == "cpu":
            ctypes.memset(self.address + at, value, size)
        else:
            cuda.fill(self.address + at, size, value)

    def write(self, value):
        self.fill(0, 4096, value)

    def note(self):
        size = c_size_t()
        address = load().wfs_lease_note(self.pointer, byref(size))
        return address and ctypes.string_at(address, size.value)

    def grow(self, size, total):
        call("lease_grow", self.pointer, size, total)

    def publish(self, note):
        call("publish", self.pointer, note, len(note))

    def close(self):
        load().wfs_lease_release(self.pointer)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
