"""Lets Python load the libraries of a sanitized build, whose runtime a process must start with."""

import functools
import os
import re
import subprocess
import sys

# The variable that names the runtime, which only Python processes preload.
PYTHON_PRELOAD = "WFS_PYTHON_PRELOAD"
# Python leaks by design.
NO_LEAK_CHECK = ":detect_leaks=0"


@functools.cache
def runtime_of(build):
    program = build / "src/fs/weightfs"
    linked = subprocess.run(["ldd", program], capture_output=True, text=True, check=False)
    found = re.search(r"/\S*lib[at]san\S*", linked.stdout)
    return found[0] if found else None


def for_python(build):
    """What a new Python needs in its environment."""
    if not runtime_of(build):
        return {}
    # The runtime looks for __cxa_throw as it starts, long before torch would load it.
    libraries = f"{runtime_of(build)} libstdc++.so.6"
    return {
        "LD_PRELOAD": libraries,
        PYTHON_PRELOAD: libraries,
        "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + NO_LEAK_CHECK,
    }


def restart_with_runtime(config, build, **more):
    """Replaces this pytest with one that has the runtime and MORE variables, if there is one."""
    if PYTHON_PRELOAD in os.environ:
        # Other programs either link the runtime, or are not ours to check.
        os.environ.pop("LD_PRELOAD", None)
    elif runtime_of(build):
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        environment = os.environ | for_python(build) | more
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def options_for_programs():
    """ASAN_OPTIONS as pytest was given them."""
    return os.environ.get("ASAN_OPTIONS", "").removesuffix(NO_LEAK_CHECK)
