"""Reading a model into the page cache while the program does something else."""

import atexit
import threading
import warnings
from collections.abc import Iterable

from .. import _native
from .paths import Path, path_bytes

# Seconds. The thread notices a stop well within that, unless its file system hangs.
ENDING = 1.0


def start_reading(models: Iterable[Path], possible: Iterable[Path]) -> threading.Thread:
    """Of the POSSIBLE ones, any that is no local model is passed over in silence."""
    lists = [tuple(map(path_bytes, paths)) for paths in (models, possible)]
    if any(b"\0" in path for paths in lists for path in paths):
        raise ValueError("a path cannot have a NUL in it")
    stop = bytearray(1)

    def read() -> None:
        try:
            _native.prefetch(lists[0], lists[1], stop)
        except (OSError, MemoryError) as error:
            if not stop[0]:
                warnings.warn(f"weightfs cannot read ahead: {error}", RuntimeWarning, stacklevel=1)

    def end() -> None:
        stop[0] = 1
        thread.join(ENDING)

    thread = threading.Thread(target=read, name="weightfs-prefetch", daemon=True)
    thread.start()
    atexit.register(end)
    return thread


def prefetch(*paths: Path) -> threading.Thread:
    """Starts to read models into the page cache, and returns at once.

    Call it before the slow imports, so that any loader finds the weights in memory. An hf:// URL is
    first fetched into the Hub's cache. A failure is only a warning, since the loader will meet it
    too. The thread that is returned ends with the program, and need not be joined.
    """
    return start_reading(paths, ())
