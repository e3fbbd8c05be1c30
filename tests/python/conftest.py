"""These tests load the package into pytest's own process."""

import os

import sanitizers
from package import BUILD


def pytest_configure(config):
    # Python's own allocator would hide where each of the extension's objects ends.
    sanitizers.restart_with_runtime(config, BUILD, PYTHONMALLOC="malloc")
    if sanitizers.runtime_of(BUILD):
        os.environ["ASAN_OPTIONS"] = sanitizers.options_for_programs()
