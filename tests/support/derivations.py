"""Writes X.derive.json, and reads what it gives."""

import json
import subprocess
import tempfile
from pathlib import Path

import package


def derive(path, *steps):
    """Writes the derivation of the checkpoint PATH, and gives its file."""
    file = Path(f"{path}.derive.json")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"version": 1, "steps": steps}))
    return file


def derived(directory, tensors, *steps, config=None):
    """The derivation that does STEPS to the torch TENSORS."""
    (directory / "base").mkdir(exist_ok=True)
    save_file = package.need("safetensors.torch").save_file
    save_file({n: t.contiguous() for n, t in tensors.items()}, directory / "base/model.safetensors")
    if config is not None:
        (directory / "base/config.json").write_text(json.dumps({"quantization_config": config}))
    return derive(directory / "out.safetensors", {"add": "base"}, *steps)


def load(path):
    """By way of export, since the Python package cannot be imported from a sanitized build."""
    with tempfile.TemporaryDirectory() as directory:
        out = f"{directory}/out.safetensors"
        command = [package.DIRECTORY.parent / "ctl/weightfsctl", "export", path, out]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode in (0, 1), result.stderr
        if result.returncode:
            raise OSError(result.stderr)
        return package.need("safetensors.torch").load_file(out)
