"""Time and memory, within 1 GiB of addresses, to read 10,000 to 1,000,000 tensors, and to refuse
each of the tests' bad files.

usage: python tests/bench/parse.py [FILE...]

FILE is a name from the table. A distributed checkpoint, .metadata, has 4 GiB.
"""

import io
import json
import os
import pickle
import resource
import struct
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(TOP / "tests" / folder) for folder in ("support", "formats", "promises")]

import numpy as np  # noqa: E402
import onnx  # noqa: E402
import stwriter  # noqa: E402
import test_gguf  # noqa: E402
import test_hostile_files  # noqa: E402
import test_numpy  # noqa: E402
import test_pytorch  # noqa: E402
import torch  # noqa: E402
from rawfiles import gguf_file, py_dict, py_string, write_torch_zip  # noqa: E402
from writers import write_distributed, write_tar  # noqa: E402

BUILD = Path(os.environ.get("WEIGHTFS_BUILD", TOP / "build"))


def names(count):
    return (f"layers.{i // 1000}.experts.{i % 1000}.weight" for i in range(count))


def write_safetensors(path, count):
    stwriter.write(path, dict.fromkeys(names(count), stwriter.tensor("F32", (2, 4))))


def write_gguf(path, count):
    table = [(name, [4, 2], 0, 32 * i) for i, name in enumerate(names(count))]
    path.write_bytes(gguf_file(table, data=struct.pack("<f", 1) * 8 * count))


def write_zip(path, count):
    torch.save({name: torch.ones(2, 4) for name in names(count)}, path)


def write_legacy(path, count):
    tensors = {name: torch.ones(2, 4) for name in names(count)}
    torch.save(tensors, path, _use_new_zipfile_serialization=False)


def write_npz(path, count):
    np.save(array := io.BytesIO(), np.ones((2, 4), np.float32))
    with zipfile.ZipFile(path, "w") as archive:
        for name in names(count):
            archive.writestr(f"{name}.npy", array.getvalue())


def write_arrays(path, count):
    path.write_bytes(pickle.dumps({name: np.ones((2, 4), np.float32) for name in names(count)}))


def write_plain(path, count):
    path.write_bytes(pickle.dumps({name: torch.ones(2, 4) for name in names(count)}))


def write_old_tar(path, count):
    keys = {name: py_string(str(count + i)) + b"Q" for i, name in enumerate(names(count))}
    storages = dict.fromkeys(range(count), np.ones(8, np.float32))
    tensors = {count + i: (i, (2, 4), (4, 1), 0) for i in range(count)}
    write_tar(path, storages, [], tensors, py_dict(**keys))


def write_export(path, count):
    numbers = {
        "sizes": [{"as_int": 8}],
        "strides": [{"as_int": 1}],
        "storage_offset": {"as_int": 0},
    }
    table = {
        name: {"path_name": f"weight_{i}", "tensor_meta": {"dtype": 7} | numbers}
        for i, name in enumerate(names(count))
    }
    with zipfile.ZipFile(path, "w") as archive:
        for i in range(count):
            archive.writestr(f"m/data/weights/weight_{i}", bytes(32))
        archive.writestr("m/data/weights/model_weights_config.json", json.dumps({"config": table}))
        archive.writestr("m/models/model.json", "{}")
        archive.writestr("m/archive_format", "pt2")


def write_onnx(path, count):
    tensors = [
        onnx.numpy_helper.from_array(np.ones((2, 4), np.float32), name) for name in names(count)
    ]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], tensors)), path)


def write_chunks(path, count):
    tensors = dict.fromkeys(names(count), (torch.ones(2, 4), [([0, 0], [2, 4])]))
    write_distributed(path.parent, tensors)


WRITERS = {
    "m.safetensors": write_safetensors,
    "m.gguf": write_gguf,
    "zip.pt": write_zip,
    "legacy.pt": write_legacy,
    "m.npz": write_npz,
    "arrays.pkl": write_arrays,
    "plain.pkl": write_plain,
    "tar.pth": write_old_tar,
    "m.pt2": write_export,
    "m.onnx": write_onnx,
    ".metadata": write_chunks,
}


def bad_files(directory):
    """Writes each in turn, and yields its path and what is wrong with it."""
    for what in test_hostile_files.PAST_A_LIMIT:
        yield test_hostile_files.write_past_a_limit(directory, what), what
    for what, body in test_pytorch.REFUSED.items():
        yield write_torch_zip(directory / "m.pt", body(), compression=zipfile.ZIP_DEFLATED), what
    for name, cases in ("m.gguf", test_gguf.REFUSED), ("m.npz", test_numpy.REFUSED):
        for what, content in cases.items():
            (directory / name).write_bytes(content)
            yield directory / name, what


def measure(path, status):
    """Removes PATH too. GNU time reports the peak, since a child would inherit this process's."""
    command = ["/usr/bin/time", "-f", "%e %M", BUILD / "src/ctl/weightfsctl", "ls", path]
    limit = 2**32 if path.name == ".metadata" else 2**30
    result = subprocess.run(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (limit, limit)),
    )
    path.unlink()
    if result.returncode != status or b"out of memory" in result.stderr:
        sys.exit(f"{path}: status {result.returncode}: {result.stderr.decode()}")
    seconds, peak = map(float, result.stderr.split()[-2:])
    return seconds, peak / 1024


def main():
    with tempfile.TemporaryDirectory() as directory:
        refusals = [(*measure(p, 1), p.name, what) for p, what in bad_files(Path(directory))]
        print(f"{len(refusals)} bad files; the slowest:")
        for seconds, peak, name, what in sorted(refusals, reverse=True)[:3]:
            print(f"{seconds:6.2f} s{peak:6.0f} MiB  {name}: {what}")
        print("file            tensors  seconds  peak MiB")
        for name in sys.argv[1:] or WRITERS:
            for count in [10**4, 10**5, 10**6]:
                WRITERS[name](Path(directory, name), count)
                seconds, peak = measure(Path(directory, name), 0)
                print(f"{name:13}{count:10}{seconds:9.2f}{peak:10.0f}", flush=True)


if __name__ == "__main__":
    main()
