"""The simplest upload that uses both paths, as a yardstick for ours: it has no rule but this one.

Each thread takes the next window of the file. The first registers its windows, and the GPU reads
them from the page cache. Each of the others reads into two pinned buffers in turn, and sends those.
It calls the driver itself, which leaves the GIL free.
"""

import ctypes
import functools
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

WINDOW = 16 << 20
BUFFER = 2 << 20
NON_BLOCKING, NO_TIMING, READ_ONLY = 1, 2, 8
MADV_POPULATE_READ = 22

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_size_t] * 6
libc.madvise.argtypes = [ctypes.c_size_t] * 3
libc.munmap.argtypes = [ctypes.c_size_t] * 2
libc.pread.argtypes = [ctypes.c_size_t] * 4


@functools.cache
def driver():
    return ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    if result := getattr(driver(), name)(*map(ctypes.c_size_t, arguments)):
        raise RuntimeError(f"{name} gave {result}")


def ask(name, *arguments):
    result = ctypes.c_size_t()
    call(name, ctypes.addressof(result), *arguments)
    return result.value


def send_mapped(windows, stream):
    """Unregistering would wait for the link, so it comes last."""
    mapped = []
    for fd, offset, length, to in windows:
        address = libc.mmap(0, length, mmap.PROT_READ, mmap.MAP_SHARED, fd, offset)
        libc.madvise(address, length, MADV_POPULATE_READ)
        call("cuMemHostRegister_v2", address, length + -length % mmap.PAGESIZE, READ_ONLY)
        call("cuMemcpyHtoDAsync_v2", to, address, length, stream)
        mapped.append((address, length))
    return mapped


def send_staged(windows, stream):
    private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    memory = libc.mmap(0, 3 * BUFFER, mmap.PROT_READ | mmap.PROT_WRITE, private, -1, 0)
    pinned = memory + -memory % BUFFER
    for advice in mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK:
        libc.madvise(pinned, 2 * BUFFER, advice)
    call("cuMemHostRegister_v2", pinned, 2 * BUFFER, 0)
    buffers = [(pinned + n * BUFFER, ask("cuEventCreate", NO_TIMING)) for n in range(2)]
    for fd, offset, length, to in windows:
        for at in range(0, length, BUFFER):
            buffers.reverse()
            (buffer, sent), part = buffers[0], min(BUFFER, length - at)
            call("cuEventSynchronize", sent)
            assert libc.pread(fd, buffer, part, offset + at) == part
            call("cuMemcpyHtoDAsync_v2", to + at, buffer, part, stream)
            call("cuEventRecord", sent, stream)
    return [(pinned, 2 * BUFFER)]


def upload(places, threads):
    """Copies each file of PLACES to its address in the current context.

    Returns the call that unregisters, which `load` too leaves until after it has returned.
    """
    descriptors = {os.open(path, os.O_RDONLY): to for path, to in places.items()}
    sizes = {fd: os.fstat(fd).st_size for fd in descriptors}
    windows = iter(
        [
            (fd, at, min(WINDOW, sizes[fd] - at), to + at)
            for fd, to in descriptors.items()
            for at in range(0, sizes[fd], WINDOW)
        ]
    )
    context = ask("cuCtxGetCurrent")

    def work(rank):
        call("cuCtxSetCurrent", context)
        stream = ask("cuStreamCreate", NON_BLOCKING)
        registered = (send_staged if rank else send_mapped)(windows, stream)
        call("cuStreamSynchronize", stream)
        return registered

    with ThreadPoolExecutor(threads) as pool:
        registered = [region for each in pool.map(work, range(threads)) for region in each]

    def release():
        call("cuCtxSetCurrent", context)
        for address, length in registered:
            call("cuMemHostUnregister", address)
            libc.munmap(address, length)
        for fd in descriptors:
            os.close(fd)

    return release
