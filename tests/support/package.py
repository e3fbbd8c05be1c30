"""The weightfs package of the build directory, and what its tests share."""

import importlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import sanitizers

TOP = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("WEIGHTFS_BUILD", TOP / "build")).resolve()
DIRECTORY = BUILD / "src/python"
MIB = 1 << 20
PATIENCE = 120  # seconds, for a process that imports torch on a busy machine


def need(module):
    if os.environ.get("WEIGHTFS_MUST_IMPORT") == "1":
        return importlib.import_module(module)
    return pytest.importorskip(module)


def built():
    """The package; without Python.h the build has none."""
    if str(DIRECTORY) not in sys.path:
        sys.path.insert(0, str(DIRECTORY))
    return need("weightfs")


def run(script, *arguments, env=None, status=0):
    """Runs SCRIPT in a new Python that has imported sys and weightfs."""
    path = os.pathsep.join(filter(None, [str(DIRECTORY), os.environ.get("PYTHONPATH")]))
    source = "import sys, weightfs\n" + textwrap.dedent(script)
    result = subprocess.run(
        [sys.executable, "-c", source, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | sanitizers.for_python(BUILD) | {"PYTHONPATH": path} | (env or {}),
        timeout=PATIENCE,
        check=False,
    )
    assert status is None or result.returncode == status, result.stdout + result.stderr
    return result


def eventually(condition):
    deadline = time.monotonic() + PATIENCE / 4
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)


def holders(mounted):
    resident = built().status(mounted)["resident"]
    return [holder["pid"] for copy in resident for holder in copy["holders"]]


def raw(tensor):
    """The bytes of a torch tensor on any device."""
    torch = need("torch")
    return tensor.detach().reshape(-1).view(torch.uint8).cpu().numpy().tobytes()


def assert_same(found, expected):
    assert set(found) == set(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert not tensor.numel() or raw(found[name]) == raw(tensor.contiguous()), name


def sample():
    """Seeded tensors of many types and shapes."""
    torch = need("torch")
    generator = torch.Generator().manual_seed(1)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    return {
        "a.f32": normal(33, 7),
        "a.bf16": normal(4, 6, 10).bfloat16(),
        "a.f16": normal(1, 9, 2).half(),
        "b.f64": normal(5).double(),
        "b.f8": normal(8, 6).to(torch.float8_e4m3fn),
        "b.i64": (normal(3, 4) * 1000).long(),
        "b.bool": normal(13) > 0,
        "scalar": normal(),
        "empty": normal(0, 3),
        "odd/né": (normal(301) * 50).to(torch.int8),
    }


def write_sparse(path, sizes):
    """U8 tensors t0, t1, ... that take no room: zeros, after a byte of 1, 2, ..."""
    import stwriter

    starts = [sum(sizes[:i]) for i in range(len(sizes))]
    header = {
        f"t{i}": {"dtype": "U8", "shape": [size], "data_offsets": [start, start + size]}
        for i, (start, size) in enumerate(zip(starts, sizes, strict=True))
    }
    data = stwriter.write_raw(path, header).stat().st_size
    os.truncate(path, data + sum(sizes))
    with open(path, "r+b") as file:
        for i, start in enumerate(starts):
            os.pwrite(file.fileno(), bytes([i + 1]), data + start)
    return path


def save_model(directory, family, dtype=None, **overrides):
    """Saves a small, seeded Llama or Mixtral."""
    torch, transformers = need("torch"), need("transformers")
    sizes = {
        "vocab_size": 128,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | overrides)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(directory)
    return directory


def logits(model):
    torch = need("torch")
    with torch.no_grad():
        return model(torch.tensor([[1, 5, 9, 100, 7]], device=model.device)).logits
