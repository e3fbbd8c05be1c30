"""weightfsctl ls of a directory with several models, and the hints for a newcomer."""

import itertools
import json
import os
import re
import subprocess

import pytest
from stwriter import tensor, write, write_shards

M = "model.safetensors"


def rows(weightfsctl, *arguments, status=0):
    return json.loads(weightfsctl("ls", "--json", *arguments, status=status).stdout)["checkpoints"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "hub"


def add_to_cache(cache, name, revision="main1"):
    """Returns the blob."""
    repository = cache / f"models--{name.replace('/', '--')}"
    blob = write(repository / "blobs" / revision, {"w": tensor("F16", (3, 5))})
    (repository / "snapshots" / revision).mkdir(parents=True)
    (repository / "snapshots" / revision / M).symlink_to(f"../../blobs/{revision}")
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text("main1")
    return blob


def test_several_models_are_listed_with_their_figures(source, mount, weightfsctl):
    write(source / "a" / M, {"n": tensor("F32", (7,)), "w": tensor("BF16", (30, 50))})
    write_shards(source / "b/deep", [{"x": tensor("F4", (4, 4))}, {"y": tensor("F4", (2,))}])
    for top in source, mount(source) / "tensors":
        assert weightfsctl("ls", top).stdout.splitlines() == [
            "FORMAT             SIZE PARAMETERS  TYPES          NAME",
            "safetensors     3.0 KiB      1.51K  BF16,F32       a/model.safetensors",
            "safetensors         9 B         18  F4             b/deep/model.safetensors",
            "2 checkpoints",
        ]
        assert rows(weightfsctl, top)[0] == {
            "path": str(top / "a" / M),
            "id": None,
            "format": "safetensors",
            "tensors": 2,
            "size": 3028,
            "parameters": 1507,
            "dtypes": {"BF16": 1500, "F32": 7},
            "error": None,
        }
    assert "name one of a, b" in weightfsctl("ls", "--tree", source, status=1).stderr
    weightfsctl("ls", "--tree", "--all", source, status=2)


def test_all_lists_a_directory_that_stands_for_one_model(source, weightfsctl):
    write(source / M, {"w": tensor()})
    write(source / "other.safetensors", {"w": tensor()})
    assert weightfsctl("ls", source).stdout.endswith("1 tensor, 16 B\n")
    assert len(rows(weightfsctl, "--all", source)) == 2
    assert "No such file" in weightfsctl("ls", "--all", source / "absent", status=1).stderr


def test_a_damaged_model_is_listed_with_its_cause(source, mount, weightfsctl):
    write(source / "sound" / M, {"w": tensor()})
    os.truncate(write(source / "cut\x1b[2J" / M, {"w": tensor("U8", (5000,))}), 100)
    cause = weightfsctl("ls", source / "cut\x1b[2J", status=1).stderr.partition(": ")[2].strip()
    (source / "sound/tf_model.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99))
    for top in source, mount(source).path:
        printed = weightfsctl("ls", top, status=1).stdout
        assert f"cut\\x1b[2J/{M}\n  error: {cause}\n" in printed and "\x1b" not in printed
        assert "sound/tf_model.h5: not read: " in printed
        assert printed.endswith("2 checkpoints, of which 1 cannot be read\n")
        cut, sound = rows(weightfsctl, top, status=1)
        assert (cut["error"], cut["size"], sound["error"]) == (cause, None, None)


def test_the_hugging_face_cache_is_listed_by_id(cache, weightfsctl):
    add_to_cache(cache, "org/name")
    assert [row["id"] for row in rows(weightfsctl, cache)] == [f"org/name/{M}"]
    add_to_cache(cache, "org/name", "older")
    add_to_cache(cache, "gpt2")
    add_to_cache(cache, "org/lost").unlink()
    (cache / "models--org--coming/blobs").mkdir(parents=True)
    (cache / "models--org--coming/blobs/abc.incomplete").touch()
    # More than a search for one model would enter.
    for number in range(501):
        (cache / f"datasets--org--{number}").mkdir()
    found = rows(weightfsctl, "--all", status=1)
    assert found == rows(weightfsctl, cache, status=1)
    assert [(row["id"], row["parameters"]) for row in found] == [
        (f"gpt2/{M}", 15),
        (f"org/lost/{M}", None),
        (f"org/name/{M}", 15),
        (None, 15),
    ]
    assert weightfsctl("ls", found[2]["id"]).stdout.endswith("1 tensor, 30 B\n")
    printed = weightfsctl("ls", cache, status=1).stdout
    assert f" org/name/{M}\n" in printed and f" models--org--name/snapshots/older/{M}\n" in printed
    assert "models--org--coming/blobs/abc.incomplete: not read: an unfinished download" in printed


def test_an_id_that_is_not_in_the_cache_suggests_the_url(cache, build, weightfsctl):
    def said(*arguments):
        done = weightfsctl(*arguments, status=1)
        return done.stdout + done.stderr

    for command in "ls", "check", "stats":
        assert "give hf://org/name\n" in said(command, "org/name")
    done = subprocess.run(
        [build / "src/fs/weightfs", "org/name", "."], capture_output=True, text=True, check=False
    )
    assert "give hf://org/name\n" in done.stderr
    add_to_cache(cache, "org/name")
    assert "give hf://org/name/other.gguf\n" in said("ls", "org/name/other.gguf")
    for path in "absent.gguf", "hub/absent", "./org/absent", "/org/absent", "my models/absent":
        assert "No such file" in said("ls", path) and "hf://" not in said("ls", path)


def test_weightfs_points_to_weightfsctl_for_each_of_its_commands(cache, build, weightfsctl):
    def said(*arguments):
        command = [build / "src/fs/weightfs", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False).stderr

    commands = re.findall(r"^  ([a-z]+) ", weightfsctl("--help").stdout, re.MULTILINE)
    assert "ls" in commands
    for command in commands:
        assert f"run `weightfsctl {command} ...`" in said(command, "--json", "model")
    os.mkdir("export")
    assert "absent: No such file" in said("export", "absent")


@pytest.mark.unsanitized("a sanitizer replaces the allocator")
@pytest.mark.parametrize("command", ["ls --all", "ls --all --json", "status --prometheus"])
def test_any_allocation_may_fail_in_a_list_or_the_metrics(cache, build, weightfsctl, command):
    write(cache / "a" / M, {"w": tensor()})
    env = {"XDG_CACHE_HOME": str(cache / "empty")}
    expected = weightfsctl(*command.split(), env=env).stdout
    env["LD_PRELOAD"] = str(build / "tests/faulty/libfailmalloc.so")
    for number in itertools.count(1):
        done = weightfsctl(
            *command.split(), env=env | {"FAIL_ALLOCATION": str(number)}, status=None
        )
        if "failmalloc: now" not in done.stderr:
            break
        if done.returncode == 0:
            assert done.stdout == expected, number
        else:
            assert done.returncode > 0 and "memory" in done.stdout + done.stderr, number
    assert number > 20
