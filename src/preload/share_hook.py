"""Brings the Python package into a program under `weightfsctl run --share`, from Python 3.7 on.

The package gets another name there, so the program may still import its own release of it.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec

NAME = "_weightfs_run"


def _find_package() -> str:
    """The wheel has this file inside it. Otherwise it is the one that the program could import."""
    above = os.path.dirname(os.path.dirname(__file__))
    if os.path.isdir(os.path.join(above, "_unedited")):
        return above
    spec = importlib.util.find_spec("weightfs")
    if not spec or not spec.submodule_search_locations:
        raise ImportError(f"{sys.executable} has no package weightfs; install the wheel there")
    return next(iter(spec.submodule_search_locations))


def _start() -> None:
    if sys.hexversion < 0x030A0000:
        raise ImportError("that needs Python 3.10 or later")
    spec = ModuleSpec(NAME, None, is_package=True)
    spec.submodule_search_locations = [_find_package()]
    sys.modules[NAME] = importlib.util.module_from_spec(spec)
    importlib.import_module(NAME + "._unedited.start").start()


def find(ours: object, name: str) -> ModuleSpec | None:
    """Finds NAME as the other finders do, once the package's are among them."""
    try:
        _start()
    except ImportError as error:
        if "WEIGHTFS_RUN_STATS" in os.environ:
            with contextlib.suppress(OSError):
                os.write(2, f"weightfs: not shared: {error}\n".encode(errors="replace"))
    return importlib.util.find_spec(name)
