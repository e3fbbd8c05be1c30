"""Each command of weightfsctl gives for a URL what it gives for the same files on a disk."""

import json
import signal
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save
from stores import Reply

MIB = 1 << 20
INDEX = "model.safetensors.index.json"
S3 = "s3://bucket/m"
TINY = np.arange(4, dtype=np.float32)


def publish(server, directory, prefix="m"):
    files = (path for path in directory.rglob("*") if path.is_file())
    server.files |= {f"{prefix}/{p.relative_to(directory)}": p.read_bytes() for p in files}


def contents(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


@pytest.fixture
def model(server, source):
    values = np.random.default_rng(0).normal(size=(2, 3 * MIB // 2)).astype(np.float32)
    shards = {f"t{n}": f"model-0000{n + 1}-of-00002.safetensors" for n in range(2)}
    for row, (name, shard) in zip(values, shards.items(), strict=True):
        (source / shard).write_bytes(save({name: row}))
    (source / INDEX).write_text(json.dumps({"weight_map": shards}))
    (source / "more").mkdir()
    (source / "more/notes.txt").write_text("notes")
    publish(server, source)
    return source


@pytest.mark.parametrize(
    "command",
    [
        ["check", "{}"],
        ["check", "--values", "{}"],
        ["stats", "{}"],
        ["diff", "{}", "{local}"],
        ["diff", "{local}", "{}"],
        ["cat", "{}", "t1"],
        ["cat", "--npy", "{}", "t1"],
        ["export", "{}", "{out}/all.safetensors"],
        ["pack", "{}", "{out}"],
    ],
    ids=" ".join,
)
def test_the_same_result_from_few_requests(server, build, model, tmp_path, command):
    def run(path, out):
        out.mkdir()
        words = (word.format(path, local=model, out=out) for word in command)
        shown = subprocess.check_output([build / "src/ctl/weightfsctl", *words])
        shown = shown.replace(bytes(out), b"OUT").replace(str(path).encode(), b"PATH")
        return shown, contents(out)

    assert run(S3, tmp_path / "remote") == run(model, tmp_path / "local")
    assert server.bytes_asked <= sum(map(len, server.files.values()))
    # One for each small file and each header, and one or two for the rest of each shard.
    assert len(server.reads) <= 8


def test_stats_fetches_only_what_matches(server, weightfsctl, model):
    weightfsctl("stats", S3, "t1")
    assert server.bytes_asked < 7 * MIB


def test_unpack(server, weightfsctl, model, tmp_path):
    weightfsctl("pack", model, tmp_path / "packed")
    publish(server, tmp_path / "packed", "p")
    weightfsctl("unpack", "hf://org/model/p", tmp_path / "all")
    assert contents(tmp_path / "all") == contents(model)
    assert len([read for read in server.reads if "/cdn/" in read.path]) <= 8
    shard = "model-00001-of-00002.safetensors"
    weightfsctl("unpack", f"{server.url}/web/p/{shard}.packed", tmp_path / "one")
    assert contents(tmp_path / "one") == {shard: (model / shard).read_bytes()}


def test_pack_writes_nothing_if_a_file_is_added(server, weightfsctl, model, tmp_path):
    server.fail_reads(1, lambda _: server.files.update({"m/new.json": b"{}"}))
    assert "new.json: it was added" in weightfsctl("pack", S3, tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out").exists()


def test_hashes_are_those_of_the_hubs_listing(server, weightfsctl, model):
    url = "hf://org/model/m"

    def spoil(request, reply):
        if request.is_read and reply.status == 206 and request.range[0] > 0:
            reply.body = bytes(len(reply.body))

    server.fault = spoil
    assert "which the Hub gives" in weightfsctl("check", "--hashes", url, status=1).stdout
    server.fault = lambda *_: None
    found = json.loads(weightfsctl("check", "--hashes", "--json", url).stdout)
    assert [each["hashed"] for each in found["checkpoints"]] == [2]
    assert [each["path"].rpartition("/")[2] for each in found["files"]] == ["notes.txt"]


def test_bench(weightfsctl, model):
    found = json.loads(weightfsctl("bench", S3, "--device=cpu", "--runs=1", "--json").stdout)
    assert (found["verified"], found["size"]) == (True, 12 * MIB)


@pytest.mark.parametrize(
    "words", [["check", "--hashes"], ["bench", "--cold"], ["unpack", "--keep-going", "out"]]
)
def test_what_cannot_work_is_refused_before_any_request(server, weightfsctl, words):
    assert words[1] in weightfsctl(words[0], S3, *words[1:], status=1).stderr
    assert not server.requests


COMMANDS = [
    ["ls"],
    ["cat", "t0"],
    ["stats"],
    ["check"],
    ["diff", S3],
    ["export", "{}.safetensors"],
    ["pack", "{}"],
    ["unpack", "{}"],
    ["bench", "--device=cpu"],
    ["fetch"],
]


@pytest.mark.parametrize("words", COMMANDS, ids=lambda words: words[0])
def test_no_credential_is_shown(server, weightfsctl, tmp_path, words):
    server.files = {"empty.safetensors": save({})}
    rest = [word.format(tmp_path / "out") for word in words[1:]]
    for user, name in [("u:secret", "absent"), ("u:secret", "empty"), ("u:secret/secret", "empty")]:
        url = f"{server.url}/web/{name}.safetensors?secret".replace("//", f"//{user}@")
        result = weightfsctl(words[0], url, *rest, status=None)
        assert "secret" not in result.stdout + result.stderr
        assert result.returncode == 1 or (user, name) == ("u:secret", "empty")
    assert not list(tmp_path.rglob("*secret*"))


@pytest.mark.parametrize("words", COMMANDS[1:7], ids=lambda words: words[0])
def test_ctrl_c_ends_it_amid_the_data(server, build, model, tmp_path, eventually, words):
    def is_data(request):
        return request.is_read and request.range[0] > 0

    server.fault = lambda request, _: Reply(stalls=True) if is_data(request) else None
    rest = [word.format(tmp_path / "out") for word in words[1:]]
    command = [build / "src/ctl/weightfsctl", words[0], S3, *rest]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        eventually(lambda: any(map(is_data, server.requests)))
        process.send_signal(signal.SIGINT)
        assert process.wait(5) == -signal.SIGINT
    assert not list(tmp_path.glob("out*"))


def test_status_shows_the_cache_with_no_service(weightfsctl, model, cache):
    assert "cache of remote files is empty" in weightfsctl("status").stdout
    assert "files is off" in weightfsctl("status", env={"WEIGHTFS_CACHE_LIMIT": "0"}).stdout
    weightfsctl("check", S3)
    limit = {"WEIGHTFS_CACHE_LIMIT": "1G"}
    assert f"of at most 1.0 GiB, in {cache}" in weightfsctl("status", env=limit).stdout
    status = json.loads(weightfsctl("status", "--json", env=limit).stdout)
    assert 12 * MIB < status["cache"].pop("size") < 13 * MIB
    assert status["cache"] == {"path": str(cache), "files": 3, "limit": 1 << 30}
    assert status["pid"] is None


def test_a_web_servers_shards_are_asked_about_together(server, weightfsctl, build, eventually):
    shards = {f"t{n}": f"s{n}.safetensors" for n in range(20)}
    server.files = {shard: save({name: TINY}) for name, shard in shards.items()}
    server.files[INDEX] = json.dumps({"weight_map": shards}).encode()
    server.fault = lambda request, reply: setattr(reply, "stalls", "/web/s" in request.path)
    command = [build / "src/ctl/weightfsctl", "ls", f"{server.url}/web/{INDEX}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: len({r.path for r in server.requests if "/web/s" in r.path}) == 20)
        finally:
            server.released.set()
        assert "20 tensors" in process.stdout.read()


@pytest.mark.parametrize("absent", [404, 403])
@pytest.mark.parametrize(
    ("pattern", "numbers", "index"),
    [
        ("m-{:05}-of-00003.safetensors", range(1, 4), None),
        ("m-{:05}-of-00003.safetensors", range(3), "m.safetensors.index.json"),
        ("m-{}-of-11.safetensors", range(1, 12), None),
        ("m-{:02}-of-11.safetensors", range(1, 12), None),
        ("m.fp16-{:05}-of-00002.safetensors", range(1, 3), "m.safetensors.index.fp16.json"),
    ],
)
def test_one_shards_url_finds_the_rest(
    server, weightfsctl, source, absent, pattern, numbers, index
):
    shards = {f"t{n}": pattern.format(n) for n in numbers}
    for name, shard in shards.items():
        (source / shard).write_bytes(save({name: TINY}))
    if index:
        (source / index).write_text(json.dumps({"weight_map": shards}))
    publish(server, source)
    server.fault = lambda _, reply: Reply(absent) if reply.status == 404 else None
    last = pattern.format(numbers[-1])
    remote = weightfsctl("ls", "--json", f"{server.url}/web/m/{last}").stdout
    local = weightfsctl("ls", "--json", source / last).stdout
    for member in "tensors", "warnings", "files":
        found = json.dumps(json.loads(remote)[member]).replace(f"{server.url}/web/m", str(source))
        assert json.loads(found) == json.loads(local)[member]
    del server.files[f"m/{pattern.format(2)}"]
    assert pattern.format(2) in weightfsctl("ls", f"{server.url}/web/m/{last}", status=1).stderr
