"""What `weightfsctl run -v` says about sharing. Each process speaks for itself."""

import contextlib
import os
from collections.abc import Iterator

_said: set[str] = set()


class Unshared(Exception):
    """Something stays the process's own; the message says why."""


def say(message: str) -> None:
    if "WEIGHTFS_RUN_STATS" in os.environ and message not in _said:
        _said.add(message)
        with contextlib.suppress(OSError):
            os.write(2, f"weightfs: {message}\n".encode(errors="replace"))


def say_unshared(cause: object) -> None:
    say(f"not shared: {getattr(cause, 'strerror', None) or cause}")


@contextlib.contextmanager
def tolerated() -> Iterator[None]:
    """Around our own work. Nothing that goes wrong there is a reason to fail the program's load."""
    try:
        yield
    except Exception as error:
        say_unshared(error)


def size_text(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
