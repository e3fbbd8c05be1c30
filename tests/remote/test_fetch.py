"""`weightfsctl fetch`, with huggingface_hub as the judge of its cache."""

import errno
import hashlib
import itertools
import json
import os
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import filelock
import numpy as np
import pytest
import sanitizers
from huggingface_hub import hf_hub_download, scan_cache_dir
from safetensors.numpy import save
from stores import COMMIT, Reply

MIB = 1 << 20
URL = "hf://org/model"
WEIGHTS = "model.safetensors"
TINY = save({"t": np.arange(4, dtype=np.float32)})
BESIDE = {"config.json": b"{}", "tokenizer.model": b"pieces", "merges.txt": b""}
OTHER_FORMATS = "pytorch_model.bin tf_model.h5 rust_model.ot model.onnx_data onnx/model.onnx"


def with_git_hashes(server):
    """A fault that gives the small files the hashes that git would."""

    def fault(request, reply):
        if "/tree/" in request.path and reply.status == 200:
            entries = json.loads(reply.body)
            for entry in entries:
                content = server.files[entry["path"]]
                entry["oid"] = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
            reply.body = json.dumps(entries).encode()

    return fault


@pytest.fixture
def fault(server):
    """Sets the server's fault."""

    def use(change):
        hashes = with_git_hashes(server)
        server.fault = lambda request, reply: hashes(request, reply) or change(request, reply)

    use(lambda *_: None)
    return use


@pytest.fixture(autouse=True)
def model(server, fault, large):
    wanted = BESIDE | {WEIGHTS: save({"t": np.frombuffer(large, np.uint8)})}
    server.files = wanted | dict.fromkeys(OTHER_FORMATS.split(), b"other")
    return wanted


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache/huggingface/hub/models--org--model"


@pytest.fixture
def fetch(weightfsctl):
    return lambda url, **more: Path(weightfsctl("fetch", url, **more).stdout.rstrip("\n"))


@pytest.fixture
def start(build, request):
    def started(url):
        command = [build / "src/ctl/weightfsctl", "fetch", url]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        request.addfinalizer(lambda: (process.kill(), process.wait()))
        return process

    return started


@pytest.fixture(params=["hf", "s3", "web"])
def url(request, server):
    return {"hf": URL, "s3": "s3://bucket", "web": f"{server.url}/web/{WEIGHTS}"}[request.param]


def contents(directory):
    files = (path for path in directory.rglob("*") if not path.is_dir())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def disk_use(directory):
    return sum(path.lstat().st_blocks * 512 for path in directory.rglob("*"))


def weights_asked(server):
    reads = (read for read in server.reads if read.path.endswith(WEIGHTS))
    return sum(read.range[1] - read.range[0] for read in reads)


def has_begun(server, folder):
    """Only the weights are looked at, since the small files are renamed at any moment."""
    partial = folder / "blobs" / f"{server.sha256(WEIGHTS)}.weightfs.incomplete"
    return partial.exists() and partial.stat().st_size > MIB


def test_one_format_comes_once_and_is_kept_once(server, fetch, weightfsctl, model, url, tmp_path):
    directory = fetch(url)
    assert contents(directory) == model
    assert weights_asked(server) == len(model[WEIGHTS])
    assert json.loads(weightfsctl("fetch", "--json", url).stdout) == {"directory": str(directory)}
    weightfsctl("check", url if "web" in url else f"{url}/{WEIGHTS}")
    assert weights_asked(server) == len(model[WEIGHTS])
    assert disk_use(tmp_path / "cache") < len(model[WEIGHTS]) + MIB


def test_what_a_load_has_cached_moves(server, fetch, weightfsctl, model, tmp_path):
    weightfsctl("check", f"{URL}/{WEIGHTS}")
    asked = weights_asked(server)
    assert contents(fetch(URL)) == model
    assert weights_asked(server) == asked
    assert disk_use(tmp_path / "cache") < len(model[WEIGHTS]) + MIB


def test_damage_in_the_cache_is_fetched_again(fetch, weightfsctl, model, cache):
    weightfsctl("check", f"{URL}/{WEIGHTS}")
    with max(cache.iterdir(), key=lambda path: path.stat().st_size).open("r+b") as file:
        file.seek(MIB)
        file.write(b"damage")
    assert contents(fetch(URL)) == model


def test_huggingface_hub_finds_it_and_would_write_the_same(server, fetch, model, folder):
    directory = fetch(URL)
    assert directory == folder / "snapshots" / COMMIT
    for name in model:
        found = hf_hub_download("org/model", name, cache_dir=folder.parent, local_files_only=True)
        assert found == str(directory / name)
    scanned = scan_cache_dir(folder.parent)
    assert not scanned.warnings
    assert [set(repository.refs) for repository in scanned.repos] == [{"main"}]
    assert str((directory / WEIGHTS).readlink()) == f"../../blobs/{server.sha256(WEIGHTS)}"
    server.requests.clear()
    assert fetch(URL, env={"HF_HUB_OFFLINE": "1"}) == directory
    assert fetch(URL, env={"HF_HUB_OFFLINE": "1", "WEIGHTFS_CACHE_LIMIT": "0"}) == directory
    assert not server.requests


def test_it_waits_for_the_caches_lock(server, start, model, folder, eventually):
    name = server.sha256(WEIGHTS)
    with filelock.FileLock(folder.parent / ".locks" / folder.name / f"{name}.lock"):
        process = start(URL)
        eventually(lambda: len(list(folder.glob("blobs/" + "[0-9a-f]" * 40))) == 1)
        (folder / "blobs" / name).write_bytes(model[WEIGHTS])
    assert process.wait(30) == 0
    assert weights_asked(server) == 0


@pytest.mark.parametrize("name", [WEIGHTS, "config.json"])
def test_damage_is_not_kept(server, weightfsctl, fault, folder, name):
    def spoil(request, reply):
        if request.path.endswith(name) and reply.status == 206:
            reply.body = bytes(len(reply.body))

    fault(spoil)
    assert f"{name}: what arrived does not" in weightfsctl("fetch", URL, status=1).stderr
    assert [path.name for path in folder.iterdir()] == ["blobs"]
    whole = (path for path in folder.glob("blobs/*") if not path.suffix)
    assert all(path.read_bytes() in server.files.values() for path in whole)
    assert not list(folder.glob(f"blobs/{server.sha256(name)}*"))


def test_it_resumes_from_what_was_flushed(server, weightfsctl, fetch, fault, model, url, tmp_path):
    def refuse_the_end(request, _):
        return Reply(404) if request.is_read and request.range[1] > 17 * MIB else None

    fault(refuse_the_end)
    weightfsctl("fetch", url, status=1)
    assert not list(tmp_path.rglob("snapshots"))
    (partial,) = tmp_path.rglob("*.weightfs.incomplete")
    mark = int.from_bytes(partial.read_bytes()[-8:], sys.byteorder)
    assert mark >= 8 * MIB
    with partial.open("r+b") as file:  # as a power cut may leave what was not flushed
        file.seek(mark)
        file.write(b"never flushed")
    fault(lambda *_: None)
    server.requests.clear()
    assert contents(fetch(url)) == model
    assert weights_asked(server) == len(model[WEIGHTS]) - mark


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_kill_leaves_nothing_that_passes_for_whole(
    server, start, fetch, fault, model, folder, eventually, ending
):
    def stall(request, reply):
        reply.stalls = request.is_read and request.range[1] > 17 * MIB

    fault(stall)
    process = start(URL)
    eventually(lambda: has_begun(server, folder))
    process.send_signal(ending)
    assert process.wait(5) == -ending
    assert [path.name for path in folder.iterdir()] == ["blobs"]
    assert not (folder / "blobs" / server.sha256(WEIGHTS)).exists()
    fault(lambda *_: None)
    assert contents(fetch(URL)) == model


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_load_waits_for_a_file_that_is_being_fetched(
    server, start, reader, fault, model, folder, eventually, is_killed
):
    def stall(request, reply):
        reply.stalls = request.is_read and request.range[1] > 17 * MIB

    fault(stall)
    fetcher = start(URL)
    eventually(lambda: weights_asked(server) >= len(model[WEIGHTS]))
    eventually(lambda: has_begun(server, folder))
    fault(lambda *_: None)
    server.requests.clear()
    loader = reader(URL)
    loader("open", WEIGHTS)
    loader.expect(model[WEIGHTS], 0, 100)  # a part does not wait
    loader("announce", 0, len(model[WEIGHTS]))
    loader.send("read", 0, len(model[WEIGHTS]))
    if is_killed:
        fetcher.kill()
    server.released.set()
    assert int(loader.receive()) == zlib.crc32(model[WEIGHTS])
    assert (weights_asked(server) > MIB) == is_killed


@pytest.mark.parametrize("url", [URL, "s3://bucket"])
def test_a_pipelines_components(server, fetch, url):
    index = {"_class_name": "P", "unet": ["d", "U"], "tokenizer": ["t", "T"], "checker": [None]}
    wanted = {
        "model_index.json": json.dumps(index | {"../up": ["d", "U"]}).encode(),
        "unet/config.json": b"{}",
        "unet/diffusion_pytorch_model.safetensors": TINY,
        "tokenizer/vocab.json": b"[]",
    }
    others = ["all.safetensors", "unet/diffusion_pytorch_model.fp16.safetensors", "checker/a.json"]
    server.files = wanted | dict.fromkeys(others, TINY)
    assert contents(fetch(url)) == wanted
    assert sorted(contents(fetch(f"{url}/unet"))) == sorted(n[5:] for n in wanted if "unet/" in n)


@pytest.mark.parametrize("url", [URL, "s3://bucket"])
def test_keys_with_dots_stay_inside(server, fetch, weightfsctl, tmp_path, url):
    server.files = {WEIGHTS: TINY} | {"../" * n + "out.json": b"{}" for n in range(1, 6)}
    assert contents(fetch(url)) == {WEIGHTS: TINY}
    index = json.dumps({"weight_map": {"t": "../../../out.safetensors"}}).encode()
    server.files = {f"{WEIGHTS}.index.json": index, "../../../out.safetensors": TINY}
    server.commit = "c1" * 20
    weightfsctl("fetch", url, status=1)
    assert not list(tmp_path.rglob("out.*"))


def test_a_replaced_object_gets_another_private_directory(server, fetch, model, tmp_path):
    first = fetch("s3://bucket")
    server.files[WEIGHTS] = TINY
    assert contents(fetch("s3://bucket")) == model | {WEIGHTS: TINY}
    assert contents(first) == model
    assert (tmp_path / "cache/weightfs/fetched").stat().st_mode & 0o77 == 0


def test_what_cannot_be_fetched_is_named(server, weightfsctl, folder):
    server.files = {"m/model-00001-of-00002.safetensors": TINY, "empty/config.json": b"{}"}
    for path, cause in [
        (f"{URL}/m", "model-00002-of-00002.safetensors"),
        (f"{URL}/empty", "holds no checkpoint"),
        ("org/model", "only a URL"),
    ]:
        assert cause in weightfsctl("fetch", path, status=1).stderr
    assert not folder.exists()


def test_a_model_of_the_real_hub(weightfsctl, hub_model, outer_environment, monkeypatch, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    with monkeypatch.context() as outside:
        outside.setattr("os.environ", outer_environment)
        theirs = hub_model(name)
    env = outer_environment | {
        "HF_ENDPOINT": outer_environment.get("HF_ENDPOINT", ""),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }
    ours = Path(weightfsctl("fetch", f"hf://{name}", env=env).stdout.rstrip("\n"))
    assert (ours / "1_Pooling/config.json").is_file()
    assert not list(ours.rglob("*.onnx")) + list(ours.rglob("*.bin"))
    for file in WEIGHTS, "config.json":
        found = hf_hub_download(name, file, cache_dir=tmp_path / "hub", local_files_only=True)
        assert Path(found).readlink() == (theirs / file).readlink()
        assert Path(found).read_bytes() == (theirs / file).read_bytes()


CALL = """
import ctypes as c, sys
directory, pinned = c.c_char_p(), c.c_char_p()
stop = c.CFUNCTYPE(c.c_int, c.c_void_p, c.c_uint64, c.c_uint64)(lambda *_: len(sys.argv) > 3)
arguments = sys.argv[2].encode(), 1, stop, None, c.byref(directory), c.byref(pinned), None
result = c.CDLL(sys.argv[1]).wfs_fetch(*arguments)
print(result, *(x.value.decode() for x in [directory, pinned] if x))
"""


@pytest.fixture
def small_files(build, server):
    def call(*arguments):
        command = [sys.executable, "-c", CALL, build / "src/lib/libweightfs.so", *arguments]
        env = os.environ | sanitizers.for_python(build)
        return subprocess.check_output(command, env=env, text=True, timeout=15).split()

    return call


def test_the_small_files_alone(server, small_files, url, folder):
    (folder / "refs").mkdir(parents=True)
    (folder / "refs/main").write_text("01" * 20)
    result, directory, pinned = small_files(url)
    assert result == "0"
    assert contents(Path(directory)) == BESIDE
    assert pinned == (f"{URL}@{COMMIT}" if url == URL else url)
    assert weights_asked(server) == 0
    assert (folder / "refs/main").read_text() == "01" * 20


def test_progress_stops_it_while_the_url_is_opened(small_files, fault):
    fault(lambda _, reply: setattr(reply, "stalls", True))
    assert small_files(URL, "stop") == [str(-errno.ECANCELED)]


@pytest.mark.unsanitized("a sanitizer replaces the allocator")
def test_a_failed_allocation_gives_no_wrong_directory(server, build, weightfsctl, tmp_path):
    index = json.dumps({"unet": ["d", "U"]}).encode()
    server.files = {"model_index.json": index, f"unet/{WEIGHTS}": TINY, "unet/config.json": b"{}"}
    first = int(os.environ.get("WEIGHTFS_FIRST_ALLOCATION", "1"))
    for number in itertools.count(first, int(os.environ.get("WEIGHTFS_ALLOCATION_STRIDE", "307"))):
        env = {
            "LD_PRELOAD": str(build / "tests/faulty/libfailmalloc.so"),
            "FAIL_ALLOCATION": str(number),
            "XDG_CACHE_HOME": str(tmp_path / str(number)),
        }
        result = weightfsctl("fetch", URL, status=None, env=env)
        assert result.returncode in (0, 1, 2), (number, result)
        if result.returncode == 0:
            assert contents(Path(result.stdout.rstrip("\n"))) == server.files, number
        if "failmalloc: now" not in result.stderr:
            assert result.returncode == 0
            break
