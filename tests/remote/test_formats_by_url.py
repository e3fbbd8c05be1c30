"""Every format at a URL is what it is on a disk, and no file's content leads out of its store."""

import json
import subprocess
from pathlib import Path

import gguf
import numpy as np
import onnx
import pytest
import torch
from derivations import derive
from safetensors.numpy import save_file
from stores import Reply
from writers import cut, write_distributed

ARRAYS = {f"w{n}": np.random.default_rng(n).normal(size=(300, 256)).astype("f4") for n in range(4)}
TENSORS = {name: torch.from_numpy(array) for name, array in ARRAYS.items()}


def write_gguf_splits(directory):
    writer = gguf.GGUFWriter(directory / "m.gguf", "test", split_max_tensors=2)
    for name, array in ARRAYS.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_onnx(path, tensors=None, **options):
    tensors = tensors or [onnx.numpy_helper.from_array(a, name) for name, a in ARRAYS.items()]
    graph = onnx.helper.make_graph([], "g", [], [], tensors)
    path.parent.mkdir(exist_ok=True)
    onnx.save(onnx.helper.make_model(graph), path, **options)


# The file that a web server's URL names, below its format's directory.
HEADS = [
    "zip/model.pt",
    "legacy/model.pt",
    "gguf/m-00002-of-00002.gguf",
    "onnx/model.onnx",
    "external/model.onnx",
    "npz/model.npz",
    "deflated/model.npz",
    "distributed/.metadata",
    "packed/model.safetensors.packed",
    "edit/model.safetensors.derive.json",
]


@pytest.fixture(scope="module")
def files(tmp_path_factory, weightfsctl):
    top = tmp_path_factory.mktemp("formats")
    for name in {head.partition("/")[0] for head in HEADS} | {"plain"}:
        (top / name).mkdir()
    torch.save(TENSORS, top / "zip/model.pt")
    torch.save(TENSORS, top / "legacy/model.pt", _use_new_zipfile_serialization=False)
    write_gguf_splits(top / "gguf")
    write_onnx(top / "onnx/model.onnx")
    write_onnx(top / "external/model.onnx", save_as_external_data=True, location="model.onnx_data")
    np.savez(top / "npz/model.npz", **ARRAYS)
    np.savez_compressed(top / "deflated/model.npz", **ARRAYS)
    boxes = cut((300, 256), [[100], [7]])
    write_distributed(top / "distributed", {name: (t, boxes) for name, t in TENSORS.items()})
    save_file(ARRAYS, top / "plain/model.safetensors")
    weightfsctl("pack", top / "plain", top / "packed")
    steps = {"add": "../packed/model.safetensors"}, {"cast": "w1", "to": "F64"}
    derive(top / "edit/model.safetensors", *steps)
    return top


def publish(server, top):
    paths = (path for path in top.rglob("*") if path.is_file())
    server.files = {str(path.relative_to(top)): path.read_bytes() for path in paths}


@pytest.fixture(params=["hf", "s3", "web"])
def root(request, server):
    return {"hf": "hf://org/model", "s3": "s3://bucket", "web": f"{server.url}/web"}[request.param]


@pytest.mark.parametrize("head", HEADS)
def test_a_format(server, weightfsctl, files, root, head):
    publish(server, files)
    url = f"{root}/{head}" if "web" in root else f"{root}/{Path(head).parent}"
    assert weightfsctl("ls", url).stdout == weightfsctl("ls", files / head).stdout
    assert "4 equal in value" in weightfsctl("diff", url, files / "plain").stdout
    weightfsctl("check", url)
    if "hf" in root and "edit" in head:
        return  # the server's hashes of small files are not git's
    fetched = weightfsctl("fetch", url).stdout.rstrip("\n")
    assert "4 equal in value" in weightfsctl("diff", fetched, files / "plain").stdout


@pytest.mark.parametrize(
    "name", ["zip/model.pt", "npz/model.npz", "legacy/model.pt", "distributed"]
)
def test_scattered_headers_are_asked_for_together(server, build, tmp_path, eventually, name):
    """While the first that lies amid the data stalls, the others are on their way."""
    tensors = {f"w{n}": torch.zeros(1 << 18) for n in range(6)}
    (tmp_path / "top" / name.partition("/")[0]).mkdir(parents=True)
    path = tmp_path / "top" / name
    if name == "distributed":
        write_distributed(path, {n: (t, cut(t.shape, [[]])) for n, t in tensors.items()}, ranks=1)
    elif "npz" in name:
        np.savez(path, **{n: t.numpy() for n, t in tensors.items()})
    else:
        torch.save(tensors, path, _use_new_zipfile_serialization="zip" in name)
    publish(server, tmp_path / "top")

    def is_amid(request):
        return request.is_read and 1 << 19 < request.range[0] < 9 << 19

    server.fault = lambda request, reply: setattr(reply, "stalls", is_amid(request))
    command = [build / "src/ctl/weightfsctl", "ls", f"s3://bucket/{name}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: len({r.range[0] >> 20 for r in server.reads if is_amid(r)}) >= 4)
        finally:
            server.released.set()
        assert "6 tensors" in process.stdout.read()
    assert server.bytes_asked < 4 << 20


@pytest.fixture
def outside(servers, files, tmp_path):
    """A second server, and ways to name a sound file that lies on it, on the disk or in a cache."""
    other = servers()
    local = files / "plain/model.safetensors"
    other.files = {local.name: local.read_bytes()}
    repository = tmp_path / "cache/huggingface/hub/models--cached--model"
    (repository / "snapshots/0").mkdir(parents=True)
    (repository / "snapshots/0" / local.name).symlink_to(local)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0")
    url = f"{other.url}/web/{local.name}"
    climbs = ["../" * n + url.removeprefix("http://") for n in range(1, 5)]
    yield [str(local), "../" * 20 + str(local), f"file://{local}", "cached/model", url, *climbs]
    assert not other.requests


def test_a_remote_file_names_nothing_outside(server, weightfsctl, root, outside, tmp_path):
    top = tmp_path / "top"
    for n, name in enumerate(outside):
        tensor = onnx.TensorProto(name="w0", data_type=1, dims=[1], data_location=1)
        tensor.external_data.add(key="location", value=name)
        (top / str(n)).mkdir(parents=True)
        write_onnx(top / f"{n}/m.onnx", [tensor])
        derive(top / f"{n}/e", {"add": name})
        index = {"weight_map": dict.fromkeys(ARRAYS, name)}
        (top / f"{n}/m.safetensors.index.json").write_text(json.dumps(index))
    publish(server, top)
    for name in server.files:
        assert not weightfsctl("ls", f"{root}/{name}", status=1).stdout
    weightfsctl("ls", top / "3/e.derive.json")  # on the disk, an edit may name a cached model


def test_a_local_edit_cannot_name_a_url(server, weightfsctl, files, root, tmp_path):
    publish(server, files)
    edit = tmp_path / "e.derive.json"
    derive(tmp_path / "e", {"add": f"{root}/plain/model.safetensors"})
    assert "an edit cannot name a URL" in weightfsctl("ls", edit, status=1).stderr
    assert not server.requests


def test_a_bare_id_asks_nobody(server, weightfsctl, files):
    publish(server, files)
    server.fault = lambda *_: Reply(500)
    weightfsctl("ls", "org/model/plain", status=1)
    assert not server.requests
