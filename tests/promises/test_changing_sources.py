"""Each test is a promise of docs/semantics.md, under the same name."""

import errno
import json
import mmap
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from observe import PATIENCE, eventually, fails_with
from stwriter import tensor, write, write_shards

M = "model.safetensors"
OLD, NEW = (tensor("U8", [3 << 20], seed) for seed in (1, 2))


def replace(path, tensors):
    write(path.with_name("partial"), tensors).replace(path)


def rewrite_in_place(path):
    """Gives every tensor byte another value. The mtime is set, as the clock may not have ticked."""
    with path.open("r+b") as file:
        file.seek(-len(NEW.data), os.SEEK_END)
        file.write(NEW.data)
    os.utime(path, (1, 1))


def truncate(path):
    os.truncate(path, 1000)


def test_changes_show_within_refresh(source, mount):
    mounted = mount(source, "refresh=0.2")
    views = [mounted / view for view in ("tensors", "npy", "aligned")]

    def seen():
        time.sleep(0.3)
        assert all(os.listdir(view) == os.listdir(source) for view in views)
        path = mounted / f"tensors/{M}/w"
        return path.read_bytes() if path.exists() else None

    assert seen() is None
    write(source / M, {"w": OLD})
    assert seen() == OLD.data
    version = mounted.meta(M)["version"]
    replace(source / M, {"w": NEW})
    assert seen() == NEW.data
    assert mounted.meta(M)["version"] != version
    (source / M).unlink()
    assert seen() is None


def test_half_written_appears_when_whole(source, mount, tmp_path):
    mounted = mount(source, "refresh=0.05")
    write_shards(tmp_path / "whole", [{"a": OLD}, {"b": NEW}], index=False)
    first, second = sorted((tmp_path / "whole").iterdir())
    first.rename(source / first.name)
    eventually(lambda: "missing" in (mounted.meta(M)["error"] or ""))
    with (source / second.name).open("wb", buffering=0) as download:
        download.write(second.read_bytes()[:5000])
        eventually(lambda: "truncated" in (mounted.meta(M)["error"] or ""))
        with fails_with(errno.EIO):
            os.listdir(mounted / "tensors" / M)
        download.write(second.read_bytes()[5000:])
    assert sorted(eventually(lambda: os.listdir(mounted / "tensors" / M))) == ["a", "b"]
    assert (mounted / f"tensors/{M}/b").read_bytes() == NEW.data


@pytest.mark.parametrize("name", [f"tensors/{M}/w", f"npy/{M}/w.npy", f"aligned/{M}"])
def test_open_file_keeps_its_version(source, mount, name):
    write(source / M, {"w": OLD})
    path = mount(source, "refresh=0.05") / name
    with path.open("rb") as opened:
        replace(source / M, {"w": NEW})
        eventually(lambda: path.read_bytes().endswith(NEW.data))
        assert opened.read().endswith(OLD.data)


@pytest.mark.parametrize("io", ["buffered", "direct"])
@pytest.mark.parametrize("change", [truncate, rewrite_in_place])
def test_change_in_place_gives_eio(source, mount, change, io):
    write(source / M, {"w": OLD})
    mounted = mount(source, f"io={io}", "refresh=1000")
    with (mounted / f"tensors/{M}/w").open("rb") as opened:
        change(source / M)
        with fails_with(errno.EIO):
            os.pread(opened.fileno(), 4096, 2 << 20)
        # The reader's own mapping faults, as a mapping of the source would; it never shows zeros.
        touch = "import mmap; print(mmap.mmap(0, 0, access=mmap.ACCESS_READ)[2 << 20])"
        reader = subprocess.run([sys.executable, "-c", touch], stdin=opened, check=False)
    assert reader.returncode == -signal.SIGBUS
    assert mounted.process.poll() is None
    assert "changed" in mounted.log


def test_unchanged_file_behaves_as_its_source(source, mount):
    write(source / M, {"w": tensor()})
    (source / "notes.txt").write_bytes(b"old")
    path = mount(source, "refresh=0.05") / "aligned/notes.txt"
    with path.open("rb") as opened:
        (source / "next").write_bytes(b"newer")
        (source / "next").replace(source / "notes.txt")
        eventually(lambda: path.read_bytes() == b"newer")
        assert mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)[:] == b"old"
    with (source / "notes.txt").open("ab") as log:
        log.write(b" still")
    eventually(lambda: path.read_bytes() == b"newer still")


@pytest.mark.parametrize("change", [truncate, rewrite_in_place])
def test_load_never_mixes_versions(source, faultyfs, mount, weightfsctl, build, change):
    """The file changes while the load is reading it, after every check that precedes the reads."""
    write(source / M, {"w": OLD})
    mounted = mount(faultyfs.path, "refresh=1000")
    assert mounted.meta(M)["tensors"]
    stall = source / f"{M}.stall"
    stall.touch()
    command = [build / "src/ctl/weightfsctl", "load", mounted, "--device", "cpu"]
    loader = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    eventually(stall.read_text)
    change(source / M)
    stall.unlink()
    complaint = loader.communicate(timeout=PATIENCE)[1]
    assert loader.returncode != 0
    assert f"{M}: changed" in complaint
    assert json.loads(weightfsctl("status", mounted, "--json").stdout)["resident"] == []


@pytest.mark.parametrize("change", [truncate, rewrite_in_place])
def test_load_never_takes_a_version_that_has_gone(source, mount, weightfsctl, change):
    write(source / M, {"w": OLD})
    mounted = mount(source, "refresh=1000")
    version = mounted.meta(M)["version"]
    change(source / M)
    result = weightfsctl("load", mounted, "--device", "cpu", status=None)
    assert result.returncode == 0 or M in result.stderr
    assert version not in weightfsctl("status", mounted, "--json").stdout


@pytest.mark.parametrize("below", ["", "sub", "model.safetensors"])
def test_a_source_that_is_a_link_is_followed(tmp_path, mount, weightfsctl, below):
    versions = {name: tensor(seed=seed) for seed, name in enumerate(["v1", "v2"])}
    for name, content in versions.items():
        for directory in (name, f"{name}/sub"):
            write(tmp_path / directory / "model.safetensors", {"w": content})
    (tmp_path / "current").symlink_to("v1")
    mounted = mount(tmp_path / "current" / below, "refresh=0.05")
    paths = list((mounted / "tensors").rglob("w"))
    assert len(paths) == (1 if below else 2)
    with open(paths[0], "rb") as old:
        (tmp_path / "next").symlink_to("v2")
        (tmp_path / "next").rename(tmp_path / "current")
        eventually(lambda: all(path.read_bytes() == versions["v2"].data for path in paths))
        assert old.read() == versions["v1"].data
    assert str(tmp_path / "v2") in weightfsctl("status", mounted).stdout


def test_a_version_that_has_gone_is_forgotten_unless_it_is_open(source, mount):
    many = {f"t{n}": tensor(shape=[1], seed=n) for n in range(20_000)}
    mounted = mount(source, "refresh=0")
    for name in ("open", "closed", "next"):
        write(source / f"{name}.safetensors", many)
    place = os.open(mounted / "tensors/closed.safetensors/t1", os.O_PATH)
    with open(mounted / "tensors/open.safetensors/t1", "rb") as file:
        (source / "open.safetensors").unlink()
        (source / "closed.safetensors").unlink()

        def is_forgotten():
            write(source / "next.safetensors", many)
            assert (mounted / "tensors/next.safetensors/t1").read_bytes() == many["t1"].data
            try:
                os.getxattr(f"/proc/self/fd/{place}", "user.weightfs.name")
            except OSError as error:
                return error.errno == errno.ESTALE

        eventually(is_forgotten)
        assert os.getxattr(file.fileno(), "user.weightfs.name") == b"t1"
        assert file.read() == many["t1"].data
    os.close(place)


def write_dated(path, content):
    """With a fixed mtime, as in an image. The clock has ticked when it returns."""
    os.utime(write(path, {"w": content}), (1, 1))
    time.sleep(0.02)
    return path


@pytest.mark.parametrize("name", [f"tensors/{M}/w", f"aligned/{M}"])
def test_a_rewrite_that_keeps_size_and_mtime_shows(source, mount, tmp_path, name):
    write_dated(source / M, OLD)
    path = mount(source, "refresh=0") / name
    assert path.read_bytes().endswith(OLD.data)
    before = path.stat().st_ctime_ns
    shutil.copy2(write_dated(tmp_path / "new", NEW), source / M)
    assert path.read_bytes().endswith(NEW.data)
    assert path.stat().st_ctime_ns > before


def test_open_file_outlasts_a_rename_a_link_and_a_chmod_but_no_rewrite(source, mount, tmp_path):
    file = write_dated(source / M, OLD)
    changes = [
        lambda: file.chmod(0o600),
        lambda: file.chmod(0o600),
        lambda: os.link(file, tmp_path / "link"),
        lambda: (tmp_path / "link").rename(tmp_path / "moved"),
        lambda: file.rename(source / "aside"),
    ]
    with (mount(source, "refresh=1000", "io=direct") / f"tensors/{M}/w").open("rb") as opened:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for step, change in enumerate(changes):
            change()
            at = step << 19
            assert os.pread(opened.fileno(), 4096, at) == OLD.data[at : at + 4096]
            time.sleep(0.02)
        shutil.copy2(write_dated(tmp_path / "new", NEW), source / "aside")
        with fails_with(errno.EIO):
            os.pread(opened.fileno(), 4096, 5 << 19)
