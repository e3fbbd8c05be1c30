"""What a copy asks of a server, or of another FUSE file system: all at once, in long runs."""

import collections
import concurrent.futures
import ctypes
import json
import subprocess
import sys

import numpy as np
import pytest
import stwriter
from derivations import derive
from rig import cuda, paths
from rig.library import Checkpoint
from rig.mount import eventually
from rig.paths import KIB, MIB

sys.path.append(str(paths.TOP / "tests/remote"))
from stores import Server

BLOCK = 256 * KIB


def copied(path, device="cpu", options="", progress=None):
    with Checkpoint(path, options) as checkpoint:
        if device == "cpu":
            memory = ctypes.create_string_buffer(checkpoint.size)
            checkpoint.copy_whole(ctypes.addressof(memory), progress, to="host")
            return memory.raw
        cuda.Gpu().enter()
        with cuda.Memory(checkpoint.size) as memory:
            checkpoint.copy_whole(memory.address, progress)
            return bytes(memory.read())


def weights(size, seed):
    values = np.random.default_rng(seed).standard_normal(size // 2, np.float32)
    return stwriter.Tensor("BF16", (size // 2,), values.view("<u2")[1::2].tobytes())


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    top = tmp_path_factory.mktemp("distant")
    stwriter.write(top / "plain.safetensors", {f"t{i}": weights(4 * MIB, i) for i in range(6)})
    subprocess.run([paths.CTL, "pack", top / "plain.safetensors", top / "packed"], check=True)
    derive(top / "cast.safetensors", {"add": "plain.safetensors"}, {"cast": "*", "to": "F16"})
    np.save(top / "strided.npy", np.arange(3 * MIB, dtype=">f4").reshape(1024, -1).T)
    layer = {
        "k.weight": stwriter.tensor("F8_E4M3", (2048, 2048)),
        "k.weight_scale_inv": stwriter.Tensor("F32", (16, 16), np.ones(256, "<f4").tobytes()),
    }
    stwriter.write(top / "fp8/model.safetensors", layer)
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    (top / "fp8/config.json").write_text(json.dumps(config))
    derive(top / "decoded.safetensors", {"add": "fp8"}, {"dequantize": "*", "to": "F32"})
    return top


@pytest.fixture
def server(top, tmp_path, monkeypatch):
    server = Server()
    files = (path for path in top.rglob("*") if path.is_file())
    server.files = {str(path.relative_to(top)): path.read_bytes() for path in files}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("no_proxy", "*")
    for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    yield server
    server.stop()


def stall(server, condition):
    server.fault = lambda request, reply: setattr(
        reply, "stalls", request.is_read and reply.status == 206 and condition(*request.range)
    )


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("plain.safetensors", "plain.safetensors"),
        ("packed", "packed/plain.safetensors.packed"),
        ("cast.safetensors", "plain.safetensors"),
        ("strided.npy", "strided.npy"),
        ("decoded.safetensors", "fp8/model.safetensors"),
    ],
)
def test_all_is_asked_for_before_any_of_it_has_come(top, server, device, name, stored):
    def asked():
        ranges = (read.range for read in server.reads if read.path == f"/cdn/{stored}")
        return {block for first, end in ranges for block in range(first, end, BLOCK)}

    stall(server, lambda first, end: first >= BLOCK)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        copy = pool.submit(copied, f"hf://org/model/{name}", device.name, "threads=1")
        try:
            everything = set(range(0, len(server.files[stored]), BLOCK))
            eventually(lambda: copy.done() or asked() == everything)
        finally:
            server.released.set()
        assert copy.result() == copied(top / name)
    assert len({read.range[1] for read in server.reads if read.path == f"/cdn/{stored}"}) <= 4


@pytest.mark.parametrize("name", ["plain.safetensors", "packed"])
def test_bytes_reach_the_gpu_while_others_are_still_to_come(top, server, gpu, name):
    arrived = []

    def progress(done, total):
        if done >= 4 * MIB and not server.released.is_set():
            arrived.append(done / total)
            server.released.set()
        return 0

    stall(server, lambda first, end: first >= 16 * MIB)
    assert copied(f"hf://org/model/{name}", gpu.name, "", progress) == copied(top / name)
    assert 0 < arrived[0] < 1


@pytest.fixture
def source(tmp_path):
    """What `faultyfs` serves."""
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


def long_runs(source, faultyfs, device, options=""):
    """Copies 80 MiB, and gives the lengths of the runs of each handle that has read much."""
    name = "m.safetensors"
    tensors = {f"t{i}": stwriter.tensor(shape=(4 * MIB + i,), seed=i) for i in range(20)}
    stwriter.write(source / name, tensors)
    (source / f"{name}.log").touch()
    assert copied(faultyfs.path / name, device.name, options) == copied(source / name)

    ends = {}
    runs = collections.defaultdict(list)
    for line in (source / f"{name}.log").read_text().splitlines():
        handle, offset, length = map(int, line.split())
        if ends.get(handle) != offset:
            runs[handle].append(0)
        runs[handle][-1] += length
        ends[handle] = offset + length
    assert sum(map(sum, runs.values())) < 81 * MIB
    return [lengths for lengths in runs.values() if sum(lengths) > MIB]


def test_a_fuse_mount_is_read_in_long_runs_each_with_a_handle(source, faultyfs, device):
    long = long_runs(source, faultyfs, device)
    # A reader that overtakes the others starts a run where it is, so the number of runs varies.
    assert all(len(lengths) == 1 for lengths in long)
    assert max(map(sum, long)) >= 16 * MIB


def test_one_reader_takes_the_fewest_runs_of_a_fuse_mount(source, faultyfs, device):
    long = long_runs(source, faultyfs, device, "threads=1")
    assert [[length // MIB for length in lengths] for lengths in long] == [[64], [16]]


def test_a_streamed_file_that_fails_gives_an_error(source, faultyfs):
    stwriter.write(source / "m.safetensors", {"w": stwriter.tensor(shape=(9 * MIB,))})
    (source / "m.safetensors.short").touch()
    assert copied(faultyfs.path / "m.safetensors") == copied(source / "m.safetensors")
    with Checkpoint(faultyfs.path / "m.safetensors") as checkpoint:
        (source / "m.safetensors.fail").touch()
        memory = ctypes.create_string_buffer(checkpoint.size)
        with pytest.raises(OSError, match=r"m\.safetensors: cannot read at byte"):
            checkpoint.copy_whole(ctypes.addressof(memory), to="host")
