"""A resident copy is known by its content, in a mount and in the user's service alike."""

import os
import shutil
import types

import pytest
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
