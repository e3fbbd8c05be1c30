"""How the library gets from a PATH to a checkpoint and its bytes, seen through weightfsctl."""

import json
import os
import pty
import pwd
import runpy
import subprocess
from pathlib import Path

import pytest
import stwriter


def write(path, name):
    return stwriter.write(path, {name: stwriter.tensor("U8", (5000,))})


@pytest.fixture
def listed(weightfsctl):
    def names(path):
        return [t["name"] for t in json.loads(weightfsctl("ls", path, "--json").stdout)["tensors"]]

    return names


def test_a_hub_repository_stands_for_its_main_revision(source, mount, weightfsctl, listed):
    for revision in ("old", "new"):
        write(source / f"repo/snapshots/{revision}/model.safetensors", revision)
    assert "snapshots/new, snapshots/old" in weightfsctl("stats", source / "repo", status=1).stderr
    (source / "repo/refs").mkdir()
    (source / "repo/refs/main").write_text("old")
    mounted = mount(source)
    for path in (source, source / "repo", mounted, mounted / "tensors/repo", mounted / "meta/repo"):
        assert listed(path) == ["old"]


def test_a_broken_model_is_never_passed_over_for_another(source, mount, weightfsctl):
    write(source / "a/model.safetensors", "x")
    os.truncate(write(source / "b/model.safetensors", "x"), 100)
    mounted = mount(source)
    for path in (source, mounted.path):
        assert "name one of a, b" in weightfsctl("stats", path, status=1).stderr
    assert (
        weightfsctl("ls", mounted / "tensors/b", status=1).stderr
        == weightfsctl("ls", source / "b", status=1).stderr
    )


def test_check_visits_each_checkpoint_once_from_any_view(source, mount, weightfsctl):
    for name in ("x", "y", "deep/er/x"):
        write(source / f"{name}.safetensors", name)
    (source / "deep/loop").symlink_to(source)
    mounted = mount(source)
    for path, count in {
        source: 3,
        mounted: 3,
        mounted / "meta": 3,
        mounted / "tensors/deep": 1,
        mounted / "tensors/x.safetensors": 1,
    }.items():
        assert len(json.loads(weightfsctl("check", path, "--json").stdout)["checkpoints"]) == count


def in_namespace(script, *arguments):
    if os.geteuid():
        pytest.skip("a mount namespace needs root")
    command = ["unshare", "--mount", "sh", "-ec", script, "sh", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_source_out_of_reach_is_read_through_the_mount(source, mount, build, weightfsctl):
    write(source / "model.safetensors", "x")
    mounted = mount(source)

    def read_bytes():
        return json.loads(weightfsctl("status", mounted, "--json").stdout)["counters"]["read_bytes"]

    weightfsctl("check", mounted)
    assert read_bytes() == 0
    hidden = 'mount -t tmpfs none "$1"; "$2" check "$3"'
    assert "ok, 1 tensor" in in_namespace(hidden, source, build / "src/ctl/weightfsctl", mounted)
    assert read_bytes() == 5000


@pytest.mark.parametrize("inside", ["aligned/sub", "tensors/sub", "tensors/sub/model.safetensors"])
def test_a_bind_mounted_subdirectory_works(source, mount, build, tmp_path, inside):
    write(source / "sub/model.safetensors", "x")
    (tmp_path / "bound").mkdir()
    script = 'mount --bind "$1" "$2"; "$3" ls "$2"; "$3" check "$2"'
    found = in_namespace(
        script, mount(source) / inside, tmp_path / "bound", build / "src/ctl/weightfsctl"
    )
    assert "[5000]" in found
    assert "ok, 1 tensor" in found


def test_a_bar_is_drawn_on_a_terminal_only(source, build, weightfsctl):
    write(source / "model.safetensors", "x")
    assert weightfsctl("check", source).stderr == ""
    screen, terminal = pty.openpty()
    try:
        subprocess.run(
            [build / "src/ctl/weightfsctl", "check", source], stderr=terminal, check=True
        )
        os.write(terminal, b".")  # so that reading cannot block
        assert b"0%" in os.read(screen, 1000)
    finally:
        os.close(screen)
        os.close(terminal)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("HF_HOME", "$SCRATCH/a b"),
        ("HF_HOME", "${SCRATCH}x/$UNSET/${UNSET}/$/${/'$NAME'"),
        ("HF_HOME", "$INDIRECT"),
        ("HF_HOME", "~/$NAME.d"),
        ("HF_HUB_CACHE", "~/$NAME"),
        ("HF_HUB_CACHE", "~USER/../../../../../..$SCRATCH/c"),
        ("HUGGINGFACE_HUB_CACHE", "$SCRATCH/old"),
        ("XDG_CACHE_HOME", "~/${NAME}"),
    ],
)
def test_the_cache_is_where_huggingface_hub_has_it(tmp_path, monkeypatch, listed, variable, value):
    constants = pytest.importorskip("huggingface_hub.constants")
    for name in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "UNSET"):
        monkeypatch.delenv(name, raising=False)
    settings = {"HOME": tmp_path, "SCRATCH": tmp_path / "s", "NAME": "n", "INDIRECT": "$SCRATCH/i"}
    settings[variable] = value.replace("USER", pwd.getpwuid(os.getuid()).pw_name)
    for name, setting in settings.items():
        monkeypatch.setenv(name, str(setting))
    cache = Path(runpy.run_path(constants.__file__)["HF_HUB_CACHE"]).resolve()
    assert cache.is_relative_to(tmp_path.resolve())
    write(cache / "models--org--name/snapshots/abc/model.safetensors", "x")
    assert listed("org/name") == ["x"]
