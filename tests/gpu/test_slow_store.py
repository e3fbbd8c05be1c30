"""Every format, view and back end over a store that has no descriptors, and is slow or faulty.

tests/faulty/slowstore.c is the store, and compares it with the same files read locally.
"""

import json
import os
import subprocess
import zipfile

import numpy as np
import onnx
import operands
import pytest
import rawfiles
import stwriter
import torch
import writers
from derivations import derive
from rig import paths
from rig.paths import MIB

CHECKPOINTS = [
    "one.safetensors",
    "sharded",
    "packed",
    "one.gguf",
    "stored.pt",
    "deflated.pt",
    "distributed",
    "arrays.npz",
    "array.npy",
    "exported",
    "ollama",
    "edits/cast.safetensors",
    "edits/decoded.safetensors",
    "combined",
    "step",
]


def write_edits(top):
    derive(
        top / "edits/cast.safetensors",
        {"add": "../one.safetensors"},
        {"add": "../sharded"},
        {"cast": "half", "to": "F32"},
    )
    scale = stwriter.Tensor("F32", (2, 2), np.arange(1, 5, dtype="<f4").tobytes())
    layer = {"k.weight": stwriter.tensor("F8_E4M3", (8, 8)), "k.weight_scale_inv": scale}
    stwriter.write(top / "fp8/model.safetensors", layer)
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 4]}}
    (top / "fp8/config.json").write_text(json.dumps(config))
    steps = {"add": "../fp8"}, {"dequantize": "*", "to": "F32"}
    derive(top / "edits/decoded.safetensors", *steps)


def write_onnx(path, values):
    weights = [onnx.numpy_helper.from_array(values, "w")]
    model = onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], [], weights))
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="w.data", size_threshold=0)


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    top = tmp_path_factory.mktemp("store")
    values = np.arange(6000, dtype="<f4").reshape(60, 100)
    tensors = {"half": stwriter.tensor("BF16", (30, 50)), "bytes": stwriter.tensor(shape=(1001,))}
    stwriter.write(top / "one.safetensors", tensors)
    stwriter.write_shards(top / "sharded", [{f"t{i}": stwriter.tensor(seed=i)} for i in range(3)])
    subprocess.run([paths.CTL, "pack", top / "sharded", top / "packed"], check=True)
    gguf = rawfiles.gguf_file([("w", (100, 60), 0, 0)], data=values.tobytes())
    (top / "one.gguf").write_bytes(gguf)
    writers.write_ollama(top / "ollama", "model/latest", model=gguf)
    body = rawfiles.py_dict(w=rawfiles.py_tensor((2, 2), (1, 2)))
    rawfiles.write_torch_zip(top / "stored.pt", body)
    rawfiles.write_torch_zip(top / "deflated.pt", body, compression=zipfile.ZIP_DEFLATED)
    boxes = writers.cut(values.shape, [[], [30]])
    writers.write_distributed(top / "distributed", {"w": (torch.from_numpy(values), boxes)}, 2)
    np.savez_compressed(top / "arrays.npz", strided=values.T, swapped=values.astype(">f4"))
    np.save(top / "array.npy", values)
    write_onnx(top / "exported/model.onnx", values)
    write_edits(top)
    operands.write_combined(top, 5, 20)
    operands.write_step(top, 5000)
    subprocess.run(
        [paths.CTL, "pack", top / "tuned", top / "step", "--base", top / "base"], check=True
    )
    shards = [{f"t{i}": stwriter.tensor(shape=(2 * MIB + i,), seed=i)} for i in range(6)]
    stwriter.write_shards(top / "large", shards)
    return top


def check(top, name, what, device="cpu"):
    command = [paths.BUILD / "tests/faulty/slowstore", top, name, what, device]
    env = os.environ | {"PATH": f"{paths.DAEMON.parent}:{os.environ['PATH']}"}
    result = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    assert result.returncode == 0, f"{name}: {result.stderr}"
    return result.stdout


@pytest.mark.seconds(120)  # each checkpoint starts CUDA anew
def test_every_view_copy_and_resident_copy_has_the_local_bytes(top, service, device):
    for name in [*CHECKPOINTS, "large"]:
        check(top, name, "bytes", device.name)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_fault_in_any_call_gives_an_error_or_the_right_bytes(top, name):
    check(top, name, "faults")


def test_reads_are_announced_made_at_once_and_interrupted(top, service, device):
    check(top, "large", "waiting", device.name)


@pytest.mark.parametrize("is_absolute", [False, True])
def test_an_edit_in_a_store_cannot_name_a_local_file(top, tmp_path, is_absolute):
    outside = top / "one.safetensors"
    path = outside if is_absolute else os.path.relpath(outside, tmp_path)
    derive(tmp_path / "edit.safetensors", {"add": str(path)})
    assert "Permission denied" in check(tmp_path, "edit.safetensors", "refusal")
