"""Native calls that Ctrl-C can leave behind."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

from .. import _native

T = TypeVar("T")


def interruptibly(call: Callable[[], T], stop: bytearray | None = None) -> T:
    """Makes CALL on another thread: in a source that stalls, no signal but SIGKILL would end it.

    If it is left behind, the byte STOP is set, and it stops waiting for the network.
    """
    flag = stop or bytearray(1)
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            _native.stop_when(flag)
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, daemon=True).start()  # which waits too
        return future.result()
    finally:
        flag[0] = 1
