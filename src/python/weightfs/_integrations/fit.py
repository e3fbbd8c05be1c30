"""Whether a server's private interface is still the one that its plug-in was written for."""

import contextlib
import inspect
import sys
from collections.abc import Iterator

NAME = "weightfs"
TESTED = {"vllm": "0.26 and 0.36", "sglang": "0.5.23 and 1.0.1"}


class Misfit(RuntimeError):
    def __init__(self, server: str, why: object) -> None:
        version = getattr(sys.modules[server], "__version__", "of this version")
        super().__init__(
            f"--load-format {NAME} does not fit {server} {version}, whose private interface has "
            f"changed ({why}). It was tested with {TESTED[server]}; upgrade weightfs, or use "
            "another load format"
        )


@contextlib.contextmanager
def fitting(server: str) -> Iterator[None]:
    """For looking up what is private to SERVER."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise Misfit(server, error) from error


def expect(cls: type, **methods: str) -> None:
    """Each of METHODS has to start with those parameters."""
    for name, words in methods.items():
        found = list(inspect.signature(getattr(cls, name)).parameters)
        if found[: len(words.split())] != words.split():
            raise TypeError(f"{cls.__name__}.{name} takes {', '.join(found)}")
