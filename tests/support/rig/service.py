"""A user's service in a directory of its own, and its protocol without the library."""

import contextlib
import json
import os
import signal
import socket
import struct
import subprocess

from . import paths
from .mount import eventually, has_ended

ATTACH, KEEP, EVICT, STATUS, CLAIM = 1, 2, 3, 4, 5
PLAIN = 2**32 - 1
CAST, SCALE = 2, 3
F32 = 18


class Service:
    def __init__(self, runtime):
        self.socket = runtime / "weightfs/service-1.sock"
        self.by_hand = []

    def ctl(self, *arguments, status=0, env=None):
        command = [paths.CTL, *map(str, arguments)]
        done = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | (env or {}), check=False
        )
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout) if "--json" in arguments else done.stdout + done.stderr

    def status(self, *path):
        return self.ctl("status", "--json", *path)

    def resident(self, *path):
        return self.status(*path)["resident"]

    def holders(self):
        return sorted(holder["pid"] for copy in self.resident() for holder in copy["holders"])

    def processes(self):
        """Every service that was started on demand for this socket, reachable or not."""
        found = subprocess.run(
            ["pgrep", "-f", f"serve-on-demand {self.socket}$"], capture_output=True, check=False
        )
        return [int(pid) for pid in found.stdout.split()]

    def serve(self, options=""):
        process = subprocess.Popen([paths.DAEMON, "--serve", "-o", options], stderr=subprocess.PIPE)
        self.by_hand.append(process)
        assert b"serving at" in process.stderr.readline()
        return process

    def close(self):
        for process in self.by_hand:
            process.terminate()
            process.communicate()
        if pid := self.status()["pid"]:
            os.kill(pid, signal.SIGTERM)
            eventually(lambda: has_ended(pid))


def request(ask=ATTACH, protocol=4, flags=0, device=1, name=b"/raw", key=b""):
    return struct.pack("<6I16xQ16x4336s288s", protocol, ask, flags, 0, device, 0, 0, name, key)


def _strides(strides, rank=None):
    counts, steps = ([pair[i] for pair in strides] + [0] * (8 - len(strides)) for i in (0, 1))
    return struct.pack("<17Q", len(strides) if rank is None else rank, *counts, *steps)


def decoder(
    size, offset=0, deflated=0, start=0, strides=(), rank=None, unit=1, dtype=0, word=0, bits=0,
    coding=(0, 0, 0, 0, 0, 0), operation=(0, 0, 0), scaling=(0,) * 9, cast_from=F32,
):  # fmt: skip
    """CODING is (encoding, width, tag, outer size, offset, length), and OPERATION is (which, the
    first operand, their count)."""
    kind, *operands = operation
    if kind:
        member = struct.pack("<3Q", size, *operands)
    else:
        member = struct.pack("<4QIHH3QQ", offset, size, deflated, 0, *coding, start)
        member += _strides(strides, rank)
    if kind == CAST:
        member += struct.pack("<H", cast_from)
    if kind == SCALE:
        member += struct.pack("<4Q4BI", *scaling)
    return struct.pack("<QIHBB208s", kind, unit, dtype, word, bits, member)


def operand(decoded, size, at, place, source=0):
    return decoded + struct.pack("<3Q", source, size, at) + _strides(place)


def ask(path, head, fd=None, ranges=(), decoders=(), length=None, stamp=None, operands=()):
    """Sends a request whose layout has one source, and ranges of (offset, length, from, source,
    decoder). Returns the copy's bytes, or raises the refusal."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(str(path))
        connection.send(head)
        code, message = struct.unpack("<I4x248s", connection.recv(256))
        if code:
            raise OSError(code, message.rstrip(b"\0").decode())
        length = sum(ranges[-1][:2]) if length is None and ranges else length or 0
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # the reason follows
            _send_layout(connection, fd, ranges, decoders, operands, length, stamp)
        return _await_copy(connection, length)


def _send_layout(connection, fd, ranges, decoders, operands, length, stamp):
    connection.send(struct.pack("<5Q", length, 1, len(decoders), len(ranges), len(operands)))
    status = stamp or os.fstat(fd)
    times = divmod(status.st_mtime_ns, 10**9)
    header = struct.pack(
        "<3Q2q2Q", status.st_dev, status.st_ino, status.st_size, *times, status.st_ctime_ns, 4
    )
    socket.send_fds(connection, [header], [] if fd is None else [fd])
    packed = [struct.pack("<3Q2I", *r) for r in ranges]
    for packet in map(b"".join, ([b"/raw"], operands, decoders, packed)):
        if packet:
            connection.send(packet)


def _await_copy(connection, length):
    while True:
        try:
            report, fds, _, _ = socket.recv_fds(connection, 2048, 1)
        except ConnectionResetError:
            continue
        is_final, code, message = struct.unpack_from("<Q24xi1024s", report)
        if code:
            raise OSError(code, message.split(b"\0")[0].decode())
        if is_final:
            with os.fdopen(fds[0], "rb") as copy:
                return os.pread(copy.fileno(), length, 0)
