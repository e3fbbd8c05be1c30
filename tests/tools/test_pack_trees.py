"""pack and unpack lose nothing: of a cache, of a directory that changes, of one that is damaged."""

import itertools
import json
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest
import stwriter
import unpacker
from unpacker import BLOCK

REVISION = "0123456789" * 4


def write_model(path, seed=0, count=40000):
    """Six tensors, each of somewhat more than a block."""
    values = np.random.default_rng(seed).standard_normal((6, count), np.float32)
    rows = (values.view(np.uint32) >> 16).astype("<u2")
    tensors = {f"t{i}": stwriter.Tensor("BF16", (count,), r.tobytes()) for i, r in enumerate(rows)}
    return stwriter.write(path, tensors)


def files_in(top):
    return {str(p.relative_to(top)): p.is_file() and p.read_bytes() for p in top.rglob("*")}


def stored_size(top):
    statuses = (path.stat() for path in top.rglob("*") if path.is_file())
    return sum({status.st_ino: status.st_size for status in statuses}.values())


@pytest.fixture
def preloaded(build):
    return {
        "LD_PRELOAD": str(build / "tests/faulty/libjournal.so"),
        "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
    }


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """org/model in a Hub's cache, with its weights in a subfolder."""
    top = tmp_path / "hub/models--org--model"
    write_model(top / "blobs/aaaa")
    (top / "blobs/bbbb").write_text("{}")
    snapshot = top / "snapshots" / REVISION
    (snapshot / "unet").mkdir(parents=True)
    (snapshot / "unet/model.safetensors").symlink_to("../../../blobs/aaaa")
    (snapshot / "model_index.json").symlink_to("../../blobs/bbbb")
    (top / "refs").mkdir()
    (top / "refs/main").write_text(REVISION)
    monkeypatch.setenv("HF_HUB_CACHE", str(top.parent))
    return top


def test_an_id_stands_for_all_of_its_snapshot(repository, tmp_path, weightfsctl):
    everything = {"model_index.json", "unet", "unet/model.safetensors.packed"}
    weightfsctl("pack", "org/model", tmp_path / "main")
    assert files_in(tmp_path / "main").keys() == everything
    weightfsctl("pack", "org/model/unet", tmp_path / "part")
    assert files_in(tmp_path / "part").keys() == {"model.safetensors.packed"}
    (repository / "refs/main").unlink()
    weightfsctl("pack", "org/model", tmp_path / "pinned")
    assert files_in(tmp_path / "pinned").keys() == everything


@pytest.mark.parametrize("system", ["JOURNAL_LOCAL", "JOURNAL_NFS", "JOURNAL_FAT"])
def test_a_file_with_several_names_is_stored_once(
    repository, tmp_path, weightfsctl, preloaded, system
):
    hub, packed, back = repository.parent, tmp_path / "packed", tmp_path / "back"
    os.link(repository / "blobs/aaaa", hub / "hard.safetensors")
    env = preloaded | {system: "1"}
    report = json.loads(weightfsctl("pack", "--json", hub, packed, env=env).stdout)
    assert (report["read"], report["size"]) == (stored_size(hub), stored_size(packed))
    copies = 3 if system == "JOURNAL_FAT" else 1
    assert report["size"] / report["read"] == pytest.approx(0.705 * copies, rel=0.01)
    weightfsctl("diff", "org/model", packed / repository.name)
    weightfsctl("unpack", packed, back, env=env)
    assert files_in(back) == files_in(hub)
    assert copies > 1 or stored_size(back) == stored_size(hub)


def test_what_pack_accepts_unpack_gives_back(source, tmp_path, weightfsctl):
    model = write_model(source / "m.safetensors")
    weightfsctl("pack", source, tmp_path / "first")
    packed = (tmp_path / "first/m.safetensors.packed").read_bytes()
    os.link(model, source / "alias")
    for name, content, cause in (
        ("stray.safetensors.packed", b"junk", "would not give it back"),
        ("good.safetensors.packed", packed, "would not give it back"),
        ("blob.packed", packed, "would not give it back"),
        ("alias.packed", b"junk", "move one of them"),
        ("m.safetensors.packed/file", b"", "move one of them"),
    ):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(content)
        assert cause in weightfsctl("pack", source, tmp_path / "out", status=1).stderr
        (source / name).unlink()
    (source / "m.safetensors.packed").rmdir()
    for name in ".packed", "..packed", "...packed", "renamed.safetensors":
        (source / name).write_bytes(packed)
    (source / "notes.packed").write_text("not a packed file")
    os.link(model, source / "...")
    before = files_in(source)
    (source / "inside").mkdir()
    weightfsctl("pack", source, source / "inside")
    weightfsctl("unpack", source / "inside", tmp_path / "back")
    assert files_in(tmp_path / "back") == before


@pytest.mark.parametrize("name", ["m.safetensors", "pytorch_model.bin"])
def test_an_unfinished_download_is_not_packed(source, tmp_path, weightfsctl, name):
    write_model(source / "m.safetensors")
    (source / "pytorch_model.bin").write_bytes(bytes(999))
    (source / f"{name}.aria2").write_bytes(b"\0\1")
    message = weightfsctl("pack", source, tmp_path / "out", status=1).stderr
    assert f"{name}: an unfinished download" in message


def test_another_group_gains_no_access(source, tmp_path, weightfsctl):
    if os.geteuid():
        pytest.skip("only root can give a file to any group")
    for path, mode in (write_model(source / "sub/m.safetensors"), 0o640), (source / "sub", 0o750):
        os.chown(path, -1, 4242)
        path.chmod(mode)
    weightfsctl("pack", source, tmp_path / "out")
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "out").rglob("*")} == {0o600, 0o700}


def rewrite(path):
    """As cp -p does, with a file of the same size and time."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        write_model(path, seed=1)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "a.safetensors: it was changed": lambda top: write_model(top / "new", 1).replace(
        top / "a.safetensors"
    ),
    "a.safetensors": lambda top: rewrite(top / "a.safetensors"),
    "b.json: it was added": lambda top: (top / "b.json").touch(),
    "zz: it was added": lambda top: (top / "zz").mkdir(),
    "sub: it was removed": lambda top: (top / "sub").rmdir(),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_a_change_meanwhile_is_a_failure(source, tmp_path, build, preloaded, cause):
    write_model(source / "a.safetensors")
    (source / "config.json").write_text("{}")
    (source / "sub").mkdir()
    command = [build / "src/ctl/weightfsctl", "pack", source, tmp_path / "out"]
    env = os.environ | preloaded | {"JOURNAL_STOP": "sync"}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        try:
            CHANGES[cause](source)
        finally:
            process.send_signal(signal.SIGCONT)
        message = process.communicate()[1]
    assert process.returncode == 1 and not (tmp_path / "out").exists()
    assert cause in message


@pytest.fixture
def packed(source, tmp_path, weightfsctl):
    write_model(source / "m.safetensors")
    write_model(source / "other/m.safetensors", seed=1)
    (source / "config.json").write_text("{}")
    weightfsctl("pack", source, tmp_path / "packed")
    return tmp_path / "packed"


def zeroed(data, start, end):
    return data[:start] + bytes(end - start) + data[end:]


# Each gives the damaged file, from the sound one and its offsets; and the runs of blocks it loses.
DAMAGE = {
    "a block": (lambda d, at: zeroed(d, at[2] + 99, at[2] + 199), [(2, 3)]),
    "several": (
        lambda d, at: zeroed(zeroed(d, at[2] - 9, at[2] + 9), at[5], at[6]), [(1, 3), (5, 6)]
    ),
    "the header": (lambda d, at: zeroed(d, at[0], at[0] + 99), [(0, 1)]),
    "the end": (lambda d, at: d[: at[6] + 99], [(6, 8)]),
    "the table": (lambda d, at: zeroed(d, at[0] - 8 * len(at), at[0]), []),
    "an offset and a block": (
        lambda d, at: zeroed(zeroed(d, at[0] - 8 * 5, at[0] - 8 * 4), at[2], at[3]), [(2, 3)]
    ),
    "the magic": (lambda d, at: zeroed(d, 0, 8), []),
    "more bytes": (lambda d, at: d + b"more", []),
}  # fmt: skip


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("what", DAMAGE)
def test_keep_going_recovers_all_else(source, packed, tmp_path, weightfsctl, what, version):
    damage, runs = DAMAGE[what]
    path, out = packed / "m.safetensors.packed", tmp_path / "out"
    sound = path.read_bytes() if version == 2 else unpacker.as_version_1(path.read_bytes())
    path.write_bytes(damage(sound, unpacker.offsets_of(sound)[1]))
    assert "unpack --keep-going" in weightfsctl("unpack", packed, out, status=1).stderr
    result = weightfsctl("unpack", "--keep-going", "--json", packed, out, status=1)

    expected = files_in(source)
    data = expected.pop("m.safetensors")
    lost = [[first * BLOCK, min(end * BLOCK, len(data))] for first, end in runs]
    starts = [len(data) - (6 - i) * 80000 for i in range(6)]
    hit = [
        f"t{i}" for i, at in enumerate(starts) if any(at - b < 0 < at + 80000 - a for a, b in lost)
    ]
    for start, end in lost:
        data = zeroed(data, start, end)
    name = "m.safetensors.damaged" if lost or version == 1 else "m.safetensors"
    assert files_in(out) == expected | {name: data}
    (found,) = json.loads(result.stdout)["damaged"]
    assert found.pop("error").startswith(str(path))
    assert found == {
        "output": str(out / name),
        "uncertain": version == 1,
        "lost": lost,
        "tensors": None if what == "the header" else hit,
    }


def test_keep_going_tells_of_all_that_it_leaves_out(source, packed, tmp_path, weightfsctl):
    weightfsctl("unpack", "--keep-going", packed, tmp_path / "sound")
    assert files_in(tmp_path / "sound") == files_in(source)
    path = packed / "m.safetensors.packed"
    sound = path.read_bytes()
    path.write_bytes(zeroed(sound, *unpacker.offsets_of(sound)[1][3:5]))
    (packed / "m.safetensors.damaged").write_text("from an earlier recovery")
    (packed / "headless.safetensors.packed").write_bytes(zeroed(sound, 0, 4096))
    (packed / "link").symlink_to("nothing")
    shutil.rmtree(packed / "other")
    out = tmp_path / "out"
    text = weightfsctl("unpack", "--keep-going", packed, out, status=1).stdout
    assert set(os.listdir(out)) == {
        "config.json",
        "m.safetensors.damaged",
        "m.safetensors.damaged.damaged",
    }
    assert text.count("Nothing of it is recovered") == 2 and "link: a dangling link" in text
    in_t2 = (source / "m.safetensors").stat().st_size - 3 * 80000 - 3 * BLOCK
    assert (
        f"    bytes {3 * BLOCK} to {4 * BLOCK - 1}\n"
        f"    tensor t2: {in_t2} of its 80000 bytes\n"
        f"    tensor t3: {BLOCK - in_t2} of its 80000 bytes\n"
    ) in text
    assert "holds no checkpoint" in weightfsctl("ls", out, status=1).stderr


def test_keep_going_passes_a_file_that_cannot_be_read(source, faultyfs, tmp_path, weightfsctl):
    model = write_model(tmp_path / "m.safetensors")
    weightfsctl("pack", model, source / "packed")
    (source / "packed/config.json").write_text("{}")
    (source / "packed/config.json.fail").touch()
    weightfsctl("unpack", "--keep-going", faultyfs.path / "packed", tmp_path / "out", status=1)
    assert files_in(tmp_path / "out") == {
        "m.safetensors": model.read_bytes(),
        "config.json.damaged": bytes(2),
        "config.json.fail": b"",
    }


@pytest.mark.parametrize("command", ["pack", "unpack"])
@pytest.mark.unsanitized("a sanitizer replaces the allocator")
def test_any_allocation_may_fail(source, tmp_path, build, weightfsctl, command):
    os.link(write_model(source / "sub/m.safetensors", count=9000), source / "blob")
    words, status = [command, source], 0
    if command == "unpack":
        weightfsctl("pack", source, tmp_path / "packed")
        os.truncate(tmp_path / "packed/blob.packed", 60000)
        words, status = [command, "--keep-going", tmp_path / "packed"], 1
    out = tmp_path / "out"
    expected = weightfsctl(*words, out, status=status).stdout, files_in(out)
    env = {"LD_PRELOAD": str(build / "tests/faulty/libfailmalloc.so")}
    env["LD_PRELOAD"] += f" {build}/tests/faulty/libjournal.so"  # which does not wait for the disk
    for number in itertools.count(1):
        shutil.rmtree(out, ignore_errors=True)
        result = weightfsctl(*words, out, env=env | {"FAIL_ALLOCATION": str(number)}, status=None)
        if "failmalloc: now" not in result.stderr:
            break
        if result.stdout:
            assert (result.stdout, files_in(out)) == expected, number
        else:
            assert result.returncode > 0 and "memory" in result.stderr, (number, result.stderr)
            assert not out.exists()
    assert number > 50
