"""A URL as a PATH: what the tools show for one is what they show for the same files on a disk."""

import json
import signal
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save

MIB = 1 << 20
INDEX = "model.safetensors.index.json"


@pytest.fixture
def tensors(large):
    values = np.frombuffer(large, np.uint8)
    return {f"t{n}": values[n * 4 * MIB : (n + 1) * 4 * MIB] for n in range(4)}


def publish(server, source):
    files = (path for path in source.rglob("*") if path.is_file())
    server.files = {f"m/{path.relative_to(source)}": path.read_bytes() for path in files}


@pytest.fixture
def model(server, source, tensors):
    shards = {
        name: f"model-0000{n // 2 + 1}-of-00002.safetensors" for n, name in enumerate(tensors)
    }
    for shard in set(shards.values()):
        held = {name: tensors[name] for name in tensors if shards[name] == shard}
        (source / shard).write_bytes(save(held))
    (source / INDEX).write_text(json.dumps({"weight_map": shards}))
    publish(server, source)
    return source


@pytest.fixture(params=["hf://org/model/m", "hf://org/model", "s3://bucket/m", f"/web/m/{INDEX}"])
def url(request, server, model):
    return server.url + request.param if request.param[0] == "/" else request.param


def cat(build, *arguments):
    command = [build / "src/ctl/weightfsctl", "cat", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


def test_ls_reads_headers(server, weightfsctl, url, model):
    assert weightfsctl("ls", url).stdout == weightfsctl("ls", model).stdout
    assert server.bytes_asked < MIB


def test_cat_reads_its_tensor(server, build, url, tensors):
    assert cat(build, url, "t1") == tensors["t1"].tobytes()
    assert server.bytes_asked < 6 * MIB


def test_a_packed_model(server, weightfsctl, build, model, tensors, tmp_path):
    weightfsctl("pack", model, tmp_path / "packed")
    publish(server, tmp_path / "packed")
    assert any(name.endswith(".packed") for name in server.files)
    assert cat(build, "s3://bucket/m", "t2") == tensors["t2"].tobytes()


def test_a_remote_index_opens_no_local_file(server, weightfsctl, model):
    shard = model / "model-00001-of-00002.safetensors"
    for name in (str(shard), "../" * 20 + str(shard)):
        server.files = {f"m/{INDEX}": json.dumps({"weight_map": {"t0": name, "t1": name}}).encode()}
        result = weightfsctl("ls", f"s3://bucket/m/{INDEX}", status=None)
        assert result.returncode != 0
        assert "t0" not in result.stdout


@pytest.mark.parametrize("command", ["ls", "check", "stats", "load"])
@pytest.mark.parametrize("name", ["absent.safetensors", "garbage.safetensors"])
def test_no_message_shows_a_signature(server, weightfsctl, command, name):
    server.files["garbage.safetensors"] = b"garbage" * 10
    url = f"{server.url}/web/{name}?signature=secret".replace("//", "//user:secret@")
    result = weightfsctl(command, url, status=None)
    assert result.returncode != 0
    assert name in result.stdout + result.stderr
    assert "secret" not in result.stdout + result.stderr


def test_ctrl_c_ends_a_stalled_command(server, build, model, eventually):
    server.fail_reads(100, lambda reply: setattr(reply, "stalls", True))
    with subprocess.Popen([build / "src/ctl/weightfsctl", "ls", "s3://bucket/m"]) as process:
        eventually(lambda: server.reads)
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == -signal.SIGINT
