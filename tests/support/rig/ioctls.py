"""<weightfs/ioctl.h> in ctypes, written from the header so that it checks the ABI too."""

import ctypes
import json
import os
import socket
from ctypes import Structure, c_char, c_uint8, c_uint32, c_uint64

THIS = 0xFFFFFFFF
MAX_BUFFERS = 64
MAX_PIECES = 256
ATTACH_KEEP = 1
EVICT_ALL = 1
EVICT_SPARE_KEPT = 2

_libc = ctypes.CDLL(None, use_errno=True)


def _fields(kind, names):
    return [(name, kind) for name in names.split()]


class Header(Structure):
    _fields_ = (
        *_fields(c_uint32, "flags reserved"),
        ("version", c_uint64),
        ("message", c_char * 1024),
    )


class Device(Structure):
    _fields_ = (*_fields(c_uint32, "type reserved"), ("uuid", c_uint8 * 16))

    @classmethod
    def gpu(cls, uuid):
        return cls(2, 0, (c_uint8 * 16)(*uuid))


ANY = Device(0)
CPU = Device(1)


class Info(Structure):
    NUMBER = 1
    _fields_ = (
        ("header", Header),
        *_fields(c_uint32, "abi kind"),
        *_fields(c_uint64, "size count index layout_offset rank"),
        ("shape", c_uint64 * 32),
        ("dtype", c_char * 64),
        ("reserved", c_uint64 * 3),
        ("features", c_uint64),
    )


class Piece(Structure):
    _fields_ = (*_fields(c_uint32, "tensor buffer"), *_fields(c_uint64, "offset length to"))


class GpuCopy(Structure):
    NUMBER = 2
    _fields_ = (
        ("header", Header),
        ("device", Device),
        *_fields(c_uint32, "buffer_count piece_count"),
        ("done", c_uint64),
        ("slice_ms", c_uint32),
        ("reserved", c_uint32 * 7),
        ("buffers", c_uint8 * 64 * MAX_BUFFERS),
        ("pieces", Piece * MAX_PIECES),
    )


class Attach(Structure):
    NUMBER = 3
    _fields_ = (
        ("header", Header),
        ("device", Device),
        *_fields(c_uint32, "node slice_ms"),
        *_fields(c_uint64, "done total size"),
        ("token", c_uint8 * 16),
        ("socket", c_char * 1024),
        ("reserved", c_uint64 * 4),
    )


class Evict(Structure):
    NUMBER = 4
    _fields_ = (
        ("header", Header),
        ("device", Device),
        ("freed", c_uint64),
        ("reserved", c_uint64 * 4),
    )


class Usage(Structure):
    _fields_ = _fields(c_uint64, "limit active mapped headroom")


class Stats(Structure):
    NUMBER = 5
    _fields_ = (
        ("header", Header),
        ("device", Device),
        *_fields(c_uint64, "reads read_bytes gpu_copies staged_bytes mapped_bytes kernel_bytes"),
        *_fields(c_uint64, "direct_bytes loads evictions errors resident leases workers staging"),
        *_fields(Usage, "host gpu"),
        ("reserved", c_uint64 * 8),
    )


class Describe(Structure):
    NUMBER = 6
    _fields_ = (
        ("header", Header),
        *_fields(c_uint32, "subject length"),
        *_fields(c_uint64, "offset total"),
        ("reserved", c_uint64 * 2),
        ("data", c_uint8 * 14336),
    )


class Extent(Structure):
    NUMBER = 8
    _fields_ = (
        ("header", Header),
        *_fields(c_uint64, "offset length source_offset source_device source_inode source_size"),
        *_fields(ctypes.c_int64, "source_seconds source_nanoseconds"),
        ("original_size", c_uint64),
        ("reserved", c_uint64 * 3),
        ("source", c_char * 4096),
    )


class LeaseReply(Structure):
    _fields_ = (*_fields(c_uint32, "error reserved"), ("message", c_char * 248))


class Node:
    """An open file or directory of a mount. A failed request raises OSError with its message."""

    def __init__(self, path):
        self.fd = os.open(path, os.O_RDONLY)

    def close(self):
        os.close(self.fd)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def send(self, request, size=None):
        size = ctypes.sizeof(request) if size is None else size
        command = 3 << 30 | size << 16 | 0xBF << 8 | request.NUMBER
        if _libc.ioctl(self.fd, ctypes.c_ulong(command), ctypes.byref(request)) < 0:
            raise OSError(ctypes.get_errno(), request.header.message.decode())
        return request

    def info(self):
        return self.send(Info())

    def header(self, flags=0):
        return Header(flags, 0, self.info().header.version)

    def copy_request(self, device, handles, pieces):
        request = GpuCopy(self.header(), device, len(handles), len(pieces))
        for index, handle in enumerate(handles):
            request.buffers[index][:] = handle
        request.pieces[: len(pieces)] = pieces
        return request

    def whole_request(self, device, memory):
        return self.copy_request(device, [memory.handle()], [Piece(THIS, 0, 0, self.info().size)])

    def attach(self, device, flags=0):
        return self.send(Attach(self.header(flags), device))

    def evict(self, device=ANY, flags=0):
        header = Header(flags) if flags & EVICT_ALL else self.header(flags)
        return self.send(Evict(header, device)).freed

    def stats(self, device=ANY):
        return self.send(Stats(Header(), device))

    def status(self):
        text = b""
        while True:
            page = self.send(Describe(subject=1, offset=len(text)))
            text += bytes(page.data)[: page.length]
            if len(text) >= page.total:
                return json.loads(text)


def connect(grant):
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(grant.socket)
    return connection


class RawLease:
    """What the token of an attach is traded for: a descriptor, held while the connection lasts."""

    def __init__(self, grant):
        self.size = grant.size
        self.connection = connect(grant)
        self.connection.send(bytes(grant.token))
        data, fds, _, _ = socket.recv_fds(self.connection, ctypes.sizeof(LeaseReply), 1)
        reply = LeaseReply.from_buffer_copy(data)
        if reply.error:
            self.connection.close()
            assert not fds, "a refusal came with a descriptor"
            raise OSError(reply.error, reply.message.decode())
        (self.fd,) = fds

    def close(self):
        os.close(self.fd)
        self.connection.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
