"""A library that meets a daemon too old for it says which to upgrade."""

import os
import subprocess

import stwriter


def test_a_daemon_without_the_needed_features_is_refused(source, mount, build):
    stwriter.write(source / "model.safetensors", {"w": stwriter.tensor()})
    command = [build / "src/ctl/weightfsctl", "ls", mount(source) / "tensors/model.safetensors"]
    env = os.environ | {
        "LD_PRELOAD": str(build / "tests/faulty/libolddaemon.so"),
        "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
    }
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "too old for this library" in result.stderr
    assert "upgrade the daemon" in result.stderr
