"""Writes the first inputs of the file formats' fuzz targets, with the reference libraries."""

import argparse
import collections
import json
import pickle
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from onnx import TensorProto, helper, numpy_helper

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from rawfiles import py_dict, py_string
from writers import cut, write_distributed, write_tar

MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4)


def seed_safetensors(directory):
    tensors = {"a/b": MATRIX, "": np.zeros((0, 2), np.int8), "é": np.array(True)}
    safetensors.numpy.save_file(tensors, directory / "plain", {"format": "pt"})
    header = b' {"__metadata__":{"n":[1.5e3,null,{"x":"\\u001b\\ud83d\\ude00"}]},'
    header += b'"w":{"dtype":"F4","shape":[2,2],"data_offsets":[1,3]}}'
    (directory / "odd").write_bytes(len(header).to_bytes(8, "little") + header + bytes(5))


def seed_index(directory):
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    index = {"metadata": {"total_size": 5009}, "weight_map": {"a": first, "b": first, "c": second}}
    (directory / "index").write_text(json.dumps(index))


def seed_gguf(directory):
    for order in gguf.GGUFEndian:
        writer = gguf.GGUFWriter(directory / order.name, "llama", endianess=order)
        writer.add_array("tokens", ["a", "bc"])
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_float32("scale", 0.5)
        writer.add_bool("flag", True)
        writer.add_custom_alignment(16)
        writer.add_tensor("plain", MATRIX.copy())
        writer.add_tensor("q", np.ones((1, 34), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def torch_state():
    matrix = torch.from_numpy(MATRIX)
    views = [matrix.T, matrix[1:, ::2], matrix[0].expand(2, 4), torch.tensor([1j]).conj()]
    weights = collections.OrderedDict(w=torch.nn.Parameter(matrix), h=matrix.bfloat16())
    weights["w"].scale = np.ma.array(MATRIX.T, mask=MATRIX.T > 3)
    views += [
        matrix.to_sparse(),
        torch.quantize_per_tensor(matrix, 0.5, 1, torch.qint8),
        matrix.to("meta"),
    ]
    return {"model": weights, 7: views, "args": argparse.Namespace(rate=0.1), "step": 2**40}


def seed_pickle(directory):
    for protocol in 2, 4:
        path = directory / f"protocol-{protocol}"
        torch.save(
            torch_state(), path, pickle_protocol=protocol, _use_new_zipfile_serialization=False
        )

        plain = {
            "t": torch.ones(2),
            "a": np.ones((1, 2, 3)).transpose(1, 0, 2),
            "m": np.ones(1, "M8[s]"),
        }
        (directory / f"plain-{protocol}").write_bytes(pickle.dumps(plain, protocol + protocol // 4))


def seed_tar(directory):
    body = py_dict(w=py_string("3") + b"Q")
    write_tar(directory / "tar", {1: MATRIX}, [(2, 1, 2, 8)], {3: (2, (2, 2), (1, 2), 1)}, body)
    weights = directory / "weights"
    torch.save({"w": torch.from_numpy(MATRIX)}, weights)
    with tarfile.open(directory / "nemo", "w") as archive:
        archive.add(weights, "./model_weights.ckpt")
    weights.unlink()


def seed_export(directory):
    torch.export.save(
        torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)), directory / "m.pt2"
    )


def seed_distributed(directory):
    matrix = torch.from_numpy(MATRIX)
    tensors = {
        "w": (matrix, cut(matrix.shape, [[1], [2]])),
        "r": (matrix, cut(matrix.shape, [[1], []])),
    }
    companions = write_distributed(directory.parent / "companions", tensors, ranks=1)
    (companions / ".metadata").rename(directory / "metadata")


def seed_derived(directory):
    companions = directory.parent / "companions"
    companions.mkdir(exist_ok=True)
    words, halves = torch.arange(64, dtype=torch.int32).reshape(8, 8), torch.ones(8, 8).half()
    tensors = {
        "f.weight": halves.to(torch.float8_e4m3fn),
        "f.weight_scale": halves[:2, :4],
        "g.qweight": words,
        "g.qzeros": words[:2, :1],
        "g.scales": halves[:2],
        "m.weight": words[:, :3].contiguous().view(torch.uint32),
        "m.scales": halves[:, :1],
        "m.biases": halves[:, :1],
        "x_blocks": words.view(torch.uint8).reshape(2, 4, 2, 16),
        "x_scales": words.to(torch.uint8)[:2].reshape(2, 4, 2),
    }
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, companions / "quantised.safetensors")
    # Any method or setting would contradict all but one of the schemes.
    config = {"quantization_config": {}, "limit": float("inf")}
    (companions / "config.json").write_text(json.dumps(config))
    seed_gguf(companions)
    (companions / "LITTLE").rename(companions / "typed.gguf")
    steps = [
        {"add": "typed.gguf"},
        {"add": "./quantised.safetensors", "match": "[!y]*"},
        {"rename": "f.*e*", "to": "h.*e*"},
        {"dequantize": "*", "to": "BF16"},
        {"cast": "?.weight", "to": "F16"},
        {"drop": "pl\\ain"},
        {"metadata": {"tokens": ["x"], "nested": [[4]], "scale": 2, "flag": None, "n": 1.5}},
    ]
    (directory / "steps").write_text(json.dumps({"version": 1, "steps": steps}))


def seed_packed(directory):
    for version in 1, 2:
        samples = Path(__file__).parents[1] / f"release/packed-{version}"
        shutil.copy(
            samples / "small.safetensors.packed", directory / f"{version}.safetensors.packed"
        )


def seed_block(directory):
    for width, spare in (1, 4), (2, 0), (2, 3), (4, 0):
        values = np.random.default_rng(width).integers(60, 64, 400, np.uint8)
        (directory / f"{width}-{spare}").write_bytes(
            bytes([width, spare, 1, 7, 99, 0, 0]) + values.tobytes()
        )


def seed_onnx(directory):
    raw, external = (
        numpy_helper.from_array(MATRIX, "raw"),
        TensorProto(name="x", data_type=1, dims=[2]),
    )
    external.data_location = TensorProto.EXTERNAL
    for key, value in {"location": "w.data", "offset": "4", "length": "8"}.items():
        external.external_data.add(key=key, value=value)
    typed = [helper.make_tensor(f"t{code}", code, [3], [1, -2, 3]) for code in (1, 3, 7, 10, 22)]
    values = {
        "value_ints": [1, -1],
        "value_floats": [1.0],
        "value_int": 1,
        "sparse_value": helper.make_sparse_tensor(raw, raw, [9]),
    }
    nodes = [
        helper.make_node("Constant", [], [key], **{key: value}) for key, value in values.items()
    ]
    branch = helper.make_node(
        "If", [], ["o"], then_branch=helper.make_graph(nodes, "b", [], [], typed)
    )
    model = helper.make_model(helper.make_graph([branch], "g", [], [], [raw, external]))
    (directory / "model").write_bytes(model.SerializeToString())


def seed_ollama(directory):
    digest = "sha256:" + "0123456789abcdef" * 4
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{k}", "digest": digest}
        for k in ("model", "adapter")
    ]
    (directory / "manifest").write_text(json.dumps({"layers": layers}))


def seed_torch(directory):
    stored = directory / "stored"
    torch.save({**torch_state(), "f8": torch.zeros(3, dtype=torch.float8_e5m2)}, stored)
    with (
        zipfile.ZipFile(stored) as source,
        zipfile.ZipFile(directory / "deflated", "w", zipfile.ZIP_DEFLATED) as copy,
    ):
        for name in source.namelist():
            copy.writestr(name, source.read(name))


def seed_numpy(directory):
    arrays = {"c": MATRIX, "f": np.asfortranarray(MATRIX), "big": MATRIX.astype(">c8")}
    for name, array in arrays.items():
        np.save(directory / name, array)
    arrays["objects"] = {"a": MATRIX}
    np.savez(directory / "stored", **arrays)
    np.savez_compressed(directory / "deflated", **arrays)


if __name__ == "__main__":
    for seed in [function for name, function in globals().items() if name.startswith("seed_")]:
        target = Path(sys.argv[1]) / seed.__name__.removeprefix("seed_")
        target.mkdir(parents=True, exist_ok=True)
        seed(target)
