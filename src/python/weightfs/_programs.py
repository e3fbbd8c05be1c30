"""The commands that pip installs. Each becomes the program of that name in this directory."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _become(name: str) -> NoReturn:
    # Python ignores these, and exec would pass that on.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(Path(__file__).with_name(name), [name, *sys.argv[1:]])


def weightfs() -> NoReturn:
    _become("weightfs")


def weightfsctl() -> NoReturn:
    _become("weightfsctl")
