"""A resident copy is known by its content, in a mount and in the user's service alike."""

import ctypes
import errno
import mmap
import os
import shutil
import time
import types
import zlib

import pytest
from rig.checks import refused
from rig.library import Checkpoint
from rig.models import Model
from rig.mount import eventually
from rig.paths import MIB


@pytest.fixture(params=["service", "mount"])
def place(request, bench, service, tmp_path):
    """`top` is the directory of the files, and `seen` is where clients find them."""
    top = tmp_path / "top"
    (top / "sub").mkdir(parents=True)
    if request.param == "mount":
        seen = bench.mount("host_limit=5M,refresh=0", source=top).path / "tensors"
    else:
        seen = top
        service.serve("host_limit=5M")
    return types.SimpleNamespace(
        top=top,
        seen=seen,
        load=lambda name: service.ctl("load", seen / name, "--device", "cpu"),
        evict=lambda name, **keys: service.ctl("evict", seen / name, **keys),
        resident=lambda: service.resident(seen),
    )


def test_one_file_under_several_names_is_resident_once(place):
    model = Model(place.top, "first", {"w": 3 * MIB})
    place.load(model.name)
    os.link(model.path, place.top / "hard.safetensors")
    for name in "sub/soft.safetensors", "never.safetensors":
        (place.top / name).symlink_to(model.path)
    place.load("hard.safetensors")
    place.load("sub")
    (copy,) = place.resident()
    assert [name.rpartition("/")[2] for name in copy["names"]] == [
        model.name,
        "hard.safetensors",
        "soft.safetensors",
    ]
    assert "freed" in place.evict("never.safetensors")
    assert place.resident() == []


def test_a_replaced_model_gives_way_to_its_successor(place):
    versions = set()
    for seed in range(4):
        place.load(Model(place.top, "model", {"w": 3 * MIB}, seed=seed).name)
        (copy,) = place.resident()
        assert copy["kept"]
        versions.add(copy["version"])
    assert len(versions) == 4


def test_a_replaced_model_stays_while_it_is_held_or_has_another_name(bench, place):
    model = Model(place.top, "model", {"w": MIB})
    os.link(model.path, place.top / "old.safetensors")
    place.load("old.safetensors")
    place.load(model.name)
    place.load(Model(place.top, "model", {"w": MIB}, seed=1).name)
    client = bench.client()
    client.call("attach", place.seen / model.name, "cpu")
    before = client.call("checksum")
    place.load(Model(place.top, "model", {"w": MIB}, seed=2).name)
    assert [copy["kept"] for copy in place.resident()] == [True, False, True]
    assert client.call("checksum") == before
    client.call("release")
    eventually(lambda: len(place.resident()) == 2)


@pytest.mark.parametrize(
    ("removed", "named"),
    [
        ("files", "sub/m.safetensors"),
        ("files", "sub/m-00002-of-00002.safetensors"),
        ("files", "sub"),
        ("directory", "sub/"),
        ("directory", "sub/m.safetensors"),
        ("bytes", "sub/m.safetensors"),
    ],
)
def test_a_deleted_checkpoint_is_evicted_by_name(place, removed, named):
    place.load("sub/" + Model(place.top / "sub", "m", {"a": 5}, {"b": 7}).name)
    place.load(Model(place.top, "subtle", {"w": 9}).name)
    for file in (place.top / "sub").iterdir():
        file.write_bytes(b"\xff" * 99) if removed == "bytes" else file.unlink()
    if removed == "directory":
        shutil.rmtree(place.top / "sub")
    assert "freed" in place.evict(named)
    assert [copy["checkpoint"].rpartition("/")[2] for copy in place.resident()] == [
        "subtle.safetensors"
    ]
    place.evict(named, status=1)


def test_a_new_file_with_a_deleted_ones_inode_size_and_time_is_new(bench, service, tmp_path):
    client = bench.client()
    sums, inodes = set(), set()
    for seed in range(4):
        model = Model(tmp_path, "model", {"w": 999}, seed=seed)
        os.utime(model.path, (1, 1))
        inodes.add(model.path.stat().st_ino)
        client.call("attach", model.path, "cpu")
        sums.add(client.call("checksum"))
        client.call("release")
        model.path.unlink()
        service.status()
    if len(inodes) == 4:
        pytest.skip("this file system did not use an inode again")
    assert len(sums) == 4


def let_the_clock_tick():
    time.sleep(0.02)


def dated_model(directory, name="model", seed=0):
    model = Model(directory, name, {"w": MIB}, seed=seed)
    os.utime(model.path, (1, 1))
    let_the_clock_tick()
    return model


def overwrite_as_cp_p(model, tmp_path):
    """Returns the new bytes. The file keeps its inode, size and mtime."""
    other = dated_model(tmp_path, "other", seed=1)
    shutil.copy2(other.path, model.path)
    return other.tensors["w"]


def attached(path, device="cpu"):
    with Checkpoint(path) as checkpoint, checkpoint.attach(device) as lease:
        return lease.read()


def is_published(path):
    with Checkpoint(path) as checkpoint, checkpoint.claim("key", "cpu") as lease:
        if lease.note() is not None:
            return True
        lease.grow(1, 1)
        lease.publish(b"")
        return False


@pytest.mark.parametrize("mode", [0o644, 0o600])
def test_a_rewrite_that_keeps_size_and_mtime_is_new(place, tmp_path, mode):
    model = dated_model(place.top)
    path = place.seen / model.name
    assert attached(path) == model.tensors["w"]
    assert [is_published(path), is_published(path)] == [False, True]
    new = overwrite_as_cp_p(model, tmp_path)
    model.path.chmod(mode)
    assert not is_published(path)
    assert attached(path) == new


def test_a_rewritten_file_is_kept_under_none_of_its_names(place, tmp_path):
    model = dated_model(place.top)
    os.link(model.path, place.top / "hard.safetensors")
    place.load("hard.safetensors")
    overwrite_as_cp_p(model, tmp_path)
    place.load(model.name)
    assert len(place.resident()) == 1


def test_the_service_sees_stores_through_a_mapping_once_it_is_closed(service, tmp_path):
    model = dated_model(tmp_path)
    with model.path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[-1] = 1
        assert attached(model.path)[-1] == 1
        mapped[-1] = 2  # the page is dirty already, so no time changes
    assert attached(model.path)[-1] == 2


def test_a_chmod_costs_no_second_copy(place):
    model = dated_model(place.top)
    place.load(model.name)
    model.path.chmod(model.path.stat().st_mode)
    assert attached(place.seen / model.name) == model.tensors["w"]
    assert [copy["kept"] for copy in place.resident()] == [True]


def test_an_open_checkpoint_outlasts_new_attributes_but_not_new_bytes(tmp_path):
    model = dated_model(tmp_path)
    whole = ctypes.create_string_buffer(MIB)
    with Checkpoint(model.path) as checkpoint:
        for change in (
            lambda: model.path.chmod(0o600),
            lambda: os.link(model.path, tmp_path / "b"),
        ):
            change()
            checkpoint.copy_whole(ctypes.addressof(whole), to="host")
            assert whole.raw == model.tensors["w"]
        other = dated_model(tmp_path, "other", seed=1)
        other.path.chmod(0o600)
        shutil.copy2(other.path, model.path)
        with refused(errno.ESTALE, model.name):
            checkpoint.copy_whole(ctypes.addressof(whole), to="host")


def test_a_mount_loads_onto_a_gpu_just_after_a_chmod(bench, gpu, tmp_path):
    model = dated_model(tmp_path)
    path = bench.mount("refresh=1000", source=tmp_path).checkpoint(model)
    model.path.chmod(0o644)
    assert attached(path, gpu.name) == model.tensors["w"]


def test_pinned_pages_of_a_rewritten_file_are_not_sent(bench, gpu, tmp_path):
    (tmp_path / "top").mkdir()
    model = dated_model(tmp_path / "top")
    path = bench.mount("pin,copy=mapped,refresh=0", source=tmp_path / "top").checkpoint(model)
    client = bench.client(gpu.name)
    assert client.call("copy", path) == zlib.crc32(model.tensors["w"])
    new = overwrite_as_cp_p(model, tmp_path)
    assert client.call("copy", path) == zlib.crc32(new)
