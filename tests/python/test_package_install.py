"""The wheel, in a new virtual environment outside the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from package import TOP, built, need


def output(*command, **keywords):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **keywords)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_wheel_holds_the_package_alone_and_loads_a_real_model(tmp_path, hub_model):
    built()
    need("mesonpy")
    model = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    settings = [
        f"--config-settings=build-dir={tmp_path / 'build'}",
        "--config-settings=setup-args=-Doptimization=0",
    ]
    tools = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output(*pip, "wheel", "--no-build-isolation", *settings, "-w", tmp_path, TOP, env=tools)
    (wheel,) = tmp_path.glob("weightfs-*-abi3-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"weightfs"}
    assert "weightfs/py.typed" in names

    python = tmp_path / "venv/bin/python"
    output(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    output(*pip, "--python", python, "install", "--no-index", wheel)
    script = """if True:
        import sys, weightfs
        assert weightfs.__file__.startswith(sys.prefix)
        sys.path.append(sys.argv[2])
        from safetensors.numpy import load_file
        found, expected = weightfs.load(sys.argv[1], framework="numpy"), load_file(sys.argv[1])
        print(sum((found[name] == array).all() for name, array in expected.items()))
    """
    references = Path(need("safetensors").__file__).parents[1]
    assert output(python, "-Ic", script, model / "model.safetensors", references) == "104\n"
