"""Publishing: one process fills a copy under a key, and the others attach it."""

import errno
import json
import os
import select
import signal
import types
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import stwriter
from rig import cuda, library
from rig.checks import refused
from rig.library import Checkpoint
from rig.models import Model
from rig.mount import eventually
from rig.paths import MIB

# Of three chunks, the last of them short.
LARGE = 130 * MIB + 5


@pytest.fixture(params=["the user's", "a mount's"])
def served(request, bench, service, source):
    """A checkpoint's path, and the arguments that name its service."""
    if request.param == "the user's":
        return types.SimpleNamespace(path=source.mixed.path, where=())
    mount = bench.shared()
    return types.SimpleNamespace(path=mount.checkpoint(source.mixed), where=(mount.path,))


def claim(path, device, key="key"):
    with Checkpoint(path) as checkpoint:
        return checkpoint.claim(key, device.name)


def published(path, device, value, key="key", size=4096):
    with claim(path, device, key) as lease:
        if lease.note() is None:
            lease.grow(size, size)
            lease.fill(0, size, value)
            lease.publish(b"made")
        return set(lease.read(size))


def test_what_one_has_filled_in_steps_all_get_read_only(bench, service, served, device):
    with claim(served.path, device) as lease:
        assert lease.note() is None
        lease.grow(1, LARGE)
        address = lease.address
        lease.fill(0, MIB, 1)
        (copy,) = service.resident(*served.where)
        assert (copy["state"], copy["key"], copy["size"]) == ("loading", "key", 64 * MIB)
        assert [holder["pid"] for holder in copy["holders"]] == [os.getpid()]
        lease.grow(LARGE, LARGE)
        lease.fill(63 * MIB, LARGE - 63 * MIB, 2)
        lease.publish(b"a\0note")
        expected = b"\1" * MIB + bytes(62 * MIB) + b"\2" * (LARGE - 63 * MIB)
        assert (lease.address, lease.note()) == (address, b"a\0note")
        assert lease.read(LARGE) == expected
    with claim(served.path, device) as lease:
        assert lease.note() == b"a\0note" and lease.read(LARGE) == expected
    assert "published as key" in service.ctl("status", *served.where)
    for builds in (False, True):
        writer = bench.client(device.name)
        assert writer.call("claim", served.path, f"key{'2' * builds}", device.name) == builds
        if builds:
            writer.call("build", 7)
        with pytest.raises(ChildProcessError if device.name == "cpu" else cuda.CudaError):
            writer.call("write")


@pytest.mark.seconds(90)
def test_of_eight_one_builds_and_if_it_dies_another(bench, service, served, device):
    clients = [bench.client(device.name) for _ in range(8)]
    for client in clients:
        client.receive()
        client.send("claim", served.path, "key", device.name)

    def next_builder():
        (pipe,), _, _ = select.select([client.process.stdout for client in clients], [], [])
        builder = next(client for client in clients if client.process.stdout is pipe)
        clients.remove(builder)
        assert builder.receive() is True
        return builder

    doomed = next_builder()
    doomed.call("half_build", 1)
    doomed.kill()
    next_builder().call("release")
    next_builder().call("build", 3)
    assert [client.receive() for client in clients] == [False] * 5
    assert [client.call("values") for client in clients] == [[3]] * 5
    (copy,) = service.resident(*served.where)
    assert len(copy["holders"]) == 6


def test_a_killed_builders_child_does_not_block_its_key(bench, service, served, device):
    builder = bench.client(device.name)
    assert builder.call("claim", served.path, "key", device.name)
    builder.call("half_build", 1)
    child = builder.call("fork")
    try:
        builder.kill()
        eventually(lambda: service.resident(*served.where) == [])
        assert published(served.path, device, 2) == {2}
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.unsanitized("a forked child may find its allocator locked")
def test_a_builders_child_that_releases_the_lease_keeps_its_own_memory(bench, service, source):
    builder = bench.client()
    assert builder.call("claim", source.mixed.path, "key", "cpu")
    builder.call("half_build", 1)
    assert builder.call("release_in_child") == 0
    builder.call("build", 2)
    assert 2 in builder.call("values")


def test_a_claim_that_would_wait_for_its_own_thread_is_refused(bench, service, source):
    path = source.mixed.path
    first, second = bench.client(), bench.client()
    assert first.call("claim", path, "one", "cpu") and second.call("claim", path, "two", "cpu")
    with refused(errno.EDEADLK, "one"):
        first.call("claim", path, "one", "cpu")
    first.send("claim", path, "two", "cpu")
    second.send("claim", path, "one", "cpu")
    (pipe,), _, _ = select.select([first.process.stdout, second.process.stdout], [], [])
    last, waiting = (first, second) if pipe is first.process.stdout else (second, first)
    with refused(errno.EDEADLK, "one", "two"):
        last.receive()
    last.call("build", 5)
    assert (waiting.receive(), waiting.call("values")) == (False, [5])


def test_a_thread_that_gave_a_claim_up_may_make_it_again_at_once(service, source):
    with library.Checkpoint(source.mixed.path) as checkpoint:
        for _ in range(500):
            with checkpoint.claim("key", "cpu") as lease:
                assert lease.note() is None


def test_another_thread_of_the_builder_waits(service, source):
    cpu = types.SimpleNamespace(name="cpu")
    with ThreadPoolExecutor() as pool, claim(source.mixed.path, cpu) as lease:
        other = pool.submit(published, source.mixed.path, cpu, 2)
        assert not wait([other], 0.1).done
        lease.grow(4096, 4096)
        lease.write(1)
        lease.publish(b"")
        assert other.result() == {1}


def test_the_key_and_the_checkpoints_version_choose_the_copy(service, tmp_path, device):
    model = Model(tmp_path, "model", {"w": 4096})
    assert published(model.path, device, 1) == published(model.path, device, 2) == {1}
    assert published(model.path, device, 3, "other") == {3}
    with Checkpoint(model.path) as checkpoint, checkpoint.attach(device.name) as raw:
        assert (raw.note(), raw.read()) == (None, model.tensors["w"])
    assert sorted(str(copy["key"]) for copy in service.resident()) == ["None", "key", "other"]
    Model(tmp_path, "model", {"w": 4096}, seed=1)
    assert published(model.path, device, 4) == {4}
    eventually(lambda: len(service.resident()) == 1)


@pytest.mark.parametrize("mounted", [False, True])
@pytest.mark.parametrize("step", ["rename", "metadata"])
def test_a_copy_is_built_again_after_an_edit_of_no_bytes(bench, service, tmp_path, step, mounted):
    cpu = types.SimpleNamespace(name="cpu")
    top = tmp_path / "source"
    stwriter.write(top / "base/model.safetensors", {"w": stwriter.tensor("U8", (4,))})
    edit = top / "new.safetensors.derive.json"
    path, where = edit, ()
    if mounted:
        mount = bench.mount("refresh=0", source=top)
        path, where = mount.path / "tensors/new.safetensors", (mount.path,)
    for value, name in enumerate(["a", "bb"]):
        change = {"rename": "w", "to": name} if step == "rename" else {"metadata": {"scale": name}}
        steps = [{"add": "base"}, change]
        edit.write_text(json.dumps({"version": 1, "steps": steps}))
        assert published(path, cpu, value) == published(path, cpu, 9) == {value}
    eventually(lambda: len(service.resident(*where)) == 1)


def test_what_is_built_while_the_checkpoint_changes_is_not_published(service, tmp_path, device):
    model = Model(tmp_path, "model", {"w": 4096})
    with claim(model.path, device) as lease:
        lease.grow(1, 1)
        Model(tmp_path, "model", {"w": 4096}, seed=1)
        with refused(errno.ESTALE, model.name):
            lease.publish(b"")
        eventually(lambda: service.resident() == [])


def test_what_is_built_while_only_the_index_changes_is_not_published(service, tmp_path):
    stwriter.write_shards(tmp_path, [{name: stwriter.tensor("U8", (4,))} for name in "ab"])
    index = tmp_path / "model.safetensors.index.json"
    with Checkpoint(index) as checkpoint, checkpoint.claim("key", "cpu") as lease:
        lease.grow(1, 1)
        index.write_text('{"weight_map": {"a": "model-00001-of-00002.safetensors"}}')
        with refused(errno.ESTALE, index.name):
            lease.publish(b"")


def test_an_evicted_copy_is_built_again_and_one_in_the_making_stays(service, served, device):
    assert published(served.path, device, 1) == {1}
    assert service.ctl("evict", served.path, "--json")["freed"] >= 4096
    with claim(served.path, device) as lease:
        assert lease.note() is None
        assert str(os.getpid()) in service.ctl("evict", served.path, status=1)
    assert published(served.path, device, 2) == {2}


def test_it_counts_against_the_limit_and_idle_copies_give_way(service, source, device):
    service.serve(f"{device.limit}=200M")
    path = source.mixed.path
    published(path, device, 1, "idle", 100 * MIB)
    with claim(path, device, "too large") as lease:
        with refused(errno.ENOMEM, device.limit, path.name):
            lease.grow(1, 201 * MIB)
        assert published(path, device, 2, "too large") == {2}
    with claim(path, device) as lease:
        lease.grow(LARGE, LARGE)
        assert "idle" not in [copy["key"] for copy in service.resident()]
        with claim(path, device, "beside") as other, refused(errno.ENOMEM, os.getpid()):
            other.grow(1, 100 * MIB)
    service.ctl("evict", "--all")
    assert {entry["active"] for entry in service.status()["devices"]} == {0}


def test_misuse_is_refused(service, source, device):
    for key in "", "k" * 256:
        with refused(errno.EINVAL, "key"):
            claim(source.mixed.path, device, key)
    with claim(source.mixed.path, device, "k" * 255) as lease:
        for size, total in (0, 1), (2, 1):
            with refused(errno.EINVAL, "total"):
                lease.grow(size, total)
        with refused(errno.EINVAL, "whole size"):
            lease.publish(b"")
        lease.grow(1, LARGE)
        with refused(errno.EINVAL, "same total"):
            lease.grow(2, 2)
        with refused(errno.EINVAL, "whole size"):
            lease.publish(b"")
        lease.grow(LARGE, LARGE)
        with refused(errno.EINVAL, "note"):
            library.call("publish", lease.pointer, b"", (64 << 20) + 1)
        lease.publish(b"")
        assert lease.note() == b""
        with refused(errno.EPERM, "not building"):
            lease.grow(1, LARGE)
    with claim(source.mixed.path, device) as lease, refused(errno.EINVAL, "cannot have"):
        lease.grow(1, 2**63)


def test_the_services_end_fails_the_builder_and_harms_no_holder(service, source, device):
    process = service.serve()
    published(source.mixed.path, device, 1)
    with claim(source.mixed.path, device) as held, claim(source.mixed.path, device, "2") as lease:
        process.terminate()
        assert process.wait() == 0
        with refused(errno.EPIPE, "ended"):
            lease.grow(1, 1)
        assert set(held.read(4096)) == {1}
