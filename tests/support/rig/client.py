"""A client in a process of its own, which runs the methods of Actions as they are asked for."""

import ctypes
import json
import mmap
import os
import resource
import signal
import subprocess
import sys
import time
import zlib
from pathlib import Path

from sanitizers import PYTHON_PRELOAD

from . import cuda, ioctls, library


class Actions:
    def use(self, device):
        if device != "cpu":
            self.gpu = cuda.Gpu(int(device.partition(":")[2]))

    def attach(self, path, device):
        with library.Checkpoint(path) as checkpoint:
            self.lease = checkpoint.attach(device)

    def claim(self, path, key, device):
        """Whether this process is to build the copy."""
        with library.Checkpoint(path) as checkpoint:
            self.lease = checkpoint.claim(key, device)
        return self.lease.note() is None

    def half_build(self, value):
        self.lease.grow(self.lease.size, self.lease.size)
        self.lease.write(value)

    def build(self, value):
        self.half_build(value)
        self.lease.publish(b"")

    def values(self):
        return sorted(set(self.lease.read()))

    def release(self):
        self.lease.close()

    def fork(self):
        """Leaves a child that waits to be killed."""
        return os.fork() or signal.pause()

    def release_in_child(self):
        """The exit code of a child that maps a page where the lease was, and releases that."""
        address = self.lease.address
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_void_p
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        page = libc.mmap(ctypes.c_void_p(address), mmap.PAGESIZE, mmap.PROT_READ, flags, -1, None)
        self.lease.close()
        os._exit(libc.msync(ctypes.c_void_p(page), mmap.PAGESIZE, 0) != 0)

    def timed(self, action, *arguments):
        library.load()
        start = time.perf_counter()
        getattr(self, action)(*arguments)
        return time.perf_counter() - start

    def checksum(self):
        return zlib.crc32(self.lease.read())

    def write(self):
        self.lease.write(0x5A)

    def load(self, path):
        with library.Checkpoint(path) as checkpoint:
            self.memory = cuda.Memory(checkpoint.size)
            checkpoint.copy_whole(self.memory.address)

    def copy(self, path):
        with library.Checkpoint(path) as checkpoint, cuda.Memory(checkpoint.size) as memory:
            checkpoint.copy_whole(memory.address)
            return zlib.crc32(memory.read())

    def copy_by_daemon(self, path):
        with ioctls.Node(path) as node, cuda.Memory(node.info().size) as memory:
            node.send(node.whole_request(ioctls.Device.gpu(self.gpu.uuid), memory))
            return zlib.crc32(memory.read())

    def request(self, path, name):
        """Sends one raw request that concerns a checkpoint, and needs no CUDA here."""
        gpu = ioctls.Device.gpu(bytes(16))
        with ioctls.Node(path) as node:
            if name == "copy":
                node.send(node.copy_request(gpu, [bytes(64)], [ioctls.Piece(ioctls.THIS, 0, 0, 1)]))
            elif name == "attach":
                node.attach(gpu)
            else:
                node.evict()

    def become(self, uid):
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)

    def exists(self, path):
        return os.path.exists(path)

    def pid(self):
        return os.getpid()

    def headroom(self, device):
        return library.headroom(device)


class Client:
    """`call` waits for the result. `send` and `receive` let several clients work at once."""

    def __init__(self, device="cpu", wrapper=(), env=None):
        preload = f"LD_PRELOAD={os.environ.get(PYTHON_PRELOAD, '')}"
        # Without `site` and NumPy, a client starts in a few hundredths of a second.
        self.process = subprocess.Popen(
            [*wrapper, "env", preload, sys.executable, "-S", "-m", "rig.client"],
            cwd=Path(__file__).parents[1],
            env={**os.environ, **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.unanswered = 0
        self.send("use", device)

    def send(self, action, *arguments):
        print(json.dumps([action, *arguments], default=str), file=self.process.stdin, flush=True)
        self.unanswered += 1

    def receive(self):
        """The result of the last action; raises the error of any."""
        while self.unanswered:
            self.unanswered -= 1
            line = self.process.stdout.readline()
            if not line:
                raise ChildProcessError(f"the client ended with status {self.process.wait()}")
            kind, result = json.loads(line)
            if kind != "ok":
                raise {"os": OSError, "cuda": cuda.CudaError}[kind](*result)
        return result

    def call(self, action, *arguments):
        self.send(action, *arguments)
        return self.receive()

    def kill(self):
        self.process.kill()

    def close(self):
        self.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()


def serve():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A test expects the fault of a write to read-only memory, which a sanitizer would report.
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    actions = Actions()
    for line in sys.stdin:
        action, *arguments = json.loads(line)
        try:
            reply = "ok", getattr(actions, action)(*arguments)
        except OSError as error:
            reply = "os", error.args
        except cuda.CudaError as error:
            reply = "cuda", error.args
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve()
