"""A kernel that runs until a later launch ends it, as a collective does."""

import ctypes
import time
from ctypes import byref, c_uint64, c_void_p

from . import cuda

_PTX = b""".version 7.0
.target sm_70
.address_size 64
.visible .entry spin(.param .u64 flag)
{
    .reg .u64 %address;
    .reg .u32 %value;
    .reg .pred %is_clear;
    ld.param.u64 %address, [flag];
again:
    ld.volatile.global.u32 %value, [%address];
    setp.eq.u32 %is_clear, %value, 0;
    @%is_clear bra again;
    st.volatile.global.u32 [%address], 0;
}
.visible .entry release(.param .u64 flag)
{
    .reg .u64 %address;
    ld.param.u64 %address, [flag];
    st.volatile.global.u32 [%address], 1;
}
"""


class Spinner:
    """One kernel spins inside the `with`, and another, on another stream, ends it."""

    def __init__(self):
        module = cuda.ask(c_void_p, "cuModuleLoadData", _PTX)
        self.kernels = [
            cuda.ask(c_void_p, "cuModuleGetFunction", module, name)
            for name in (b"spin", b"release")
        ]
        self.streams = [cuda.ask(c_void_p, "cuStreamCreate", 1) for _ in self.kernels]
        self.flag = c_uint64(cuda.Memory(4).address)
        cuda.fill(self.flag.value, 4, 0)

    def _launch(self, which):
        parameters = (c_void_p * 1)(ctypes.cast(byref(self.flag), c_void_p))
        shape = [1] * 6
        cuda.call(
            "cuLaunchKernel", self.kernels[which], *shape, 0, self.streams[which], parameters, None
        )

    def __enter__(self):
        self._launch(0)

    def __exit__(self, *_):
        self._launch(1)
        cuda.call("cuCtxSynchronize")

    def spin_for(self, seconds):
        with self:
            time.sleep(seconds)
