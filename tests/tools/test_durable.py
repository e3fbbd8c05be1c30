"""What export, pack and unpack leave after a power cut, judged by the order of their calls."""

import itertools
import os
import stat
import types
from pathlib import Path

import pytest
import stwriter


def contents(top):
    return {path.name: path.read_bytes() for path in top.iterdir()}


def write_model(path, seed):
    tensors = {name: stwriter.Tensor("I8", (999,), bytes([seed]) * 999) for name in "abc"}
    return stwriter.write(path, tensors)


@pytest.fixture(params=[{}, {"JOURNAL_NFS": "1"}], ids=["local", "nfs"])
def journaled(request, build, weightfsctl, tmp_path):
    """Runs weightfsctl under tests/faulty/journal.c, and gives its exit status and its calls."""

    def run(*arguments, status=0, **env):
        journal = tmp_path / "journal"
        journal.write_text("")
        env |= {"LD_PRELOAD": str(build / "tests/faulty/libjournal.so"), "JOURNAL": str(journal)}
        env["ASAN_OPTIONS"] = os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
        result = weightfsctl(*arguments, status=status, env=env | request.param)
        rows = (line.split("\t") for line in journal.read_text().splitlines())
        return result.returncode, [
            types.SimpleNamespace(
                name=name, inode=int(inode), mode=int(mode, 8), path=Path(path), to=Path(to)
            )
            for name, inode, mode, path, to in rows
        ]

    return run


def is_visible(path):
    return bool(path.name) and not path.name.startswith(".weightfs-")


def assert_durable(calls):
    """No name comes before its data, and nothing is left for the kernel to write."""
    unsynced = set()
    for call in calls:
        if call.name == "write":
            unsynced.add(call.inode)
        elif call.name == "sync":
            unsynced.discard(call.inode)
        elif is_visible(call.to):
            assert call.inode not in unsynced, f"{call.to} is named before its data is safe"
            unsynced.add(call.to.parent.stat().st_ino)
        elif call.name == "unlink" and is_visible(call.path):
            unsynced.add(call.path.parent.stat().st_ino)
    assert any(call.name == "write" for call in calls) and not unsynced


def states_after_a_cut(top, before, calls):
    """Each {name: inode} that TOP may hold: any of the changes since its last sync may be lost."""

    def applied(state, changes):
        state = dict(state)
        for call in changes:
            if call.name != "link":
                state.pop(call.path, None)
            if call.name != "unlink":
                state[call.to] = call.inode
        return state

    safe, pending = before, []
    for call in calls:
        if call.name == "sync" and call.inode == top.stat().st_ino:
            safe, pending = applied(safe, pending), []
        elif is_visible(call.to) or (call.name in ("rename", "unlink") and is_visible(call.path)):
            pending.append(call)
            for kept in itertools.product([False, True], repeat=len(pending)):
                state = applied(safe, itertools.compress(pending, kept))
                yield {path: inode for path, inode in state.items() if is_visible(path)}


def test_data_and_then_names_reach_the_disk(source, tmp_path, journaled):
    model = write_model(source / "sub/deeper/m.safetensors", 1)
    (source / "empty").mkdir()
    (source / "config.json").write_text("{}")
    for command in (
        ["pack", source, tmp_path / "packed"],
        ["unpack", tmp_path / "packed", tmp_path / "back"],
        ["export", model, tmp_path / "x.safetensors"],
        ["export", "--force", model, tmp_path / "x.safetensors"],
        ["export", "--shard-size", "999", model, tmp_path / "m.safetensors"],
    ):
        assert_durable(journaled(*command)[1])


def test_a_private_file_is_never_readable_by_others(source, tmp_path, journaled):
    write_model(source / "m.safetensors", 1).chmod(0o600)
    write_model(source / "private/m.safetensors", 2).chmod(0o644)
    (source / "private").chmod(0o700)
    _, calls = journaled("pack", source, tmp_path / "out")
    own = (tmp_path / "out/m.safetensors.packed").stat()
    assert {stat.S_IMODE(call.mode) for call in calls if call.inode == own.st_ino} == {0o600}
    sheltered = (tmp_path / "out/private/m.safetensors.packed").stat()
    umask = os.umask(0)
    os.umask(umask)
    assert stat.S_IMODE(sheltered.st_mode) == 0o644 & ~umask
    for call in calls:
        if call.inode == sheltered.st_ino and call.name in ("link", "rename") and call.mode & 0o77:
            assert call.to.parent.name == "private"
            assert call.path.parent.name in ("private", "fd")


def test_superseded_shards_go_only_once_the_new_ones_are_safe(
    source, tmp_path, journaled, weightfsctl
):
    out, name = tmp_path / "out", "m.safetensors"
    out.mkdir()
    model = write_model(source / "m.safetensors", 1)
    weightfsctl("export", "--shard-size", "999", model, out / name)
    before = {path: path.stat().st_ino for path in out.iterdir()}
    _, calls = journaled("export", "--force", "--shard-size", "1998", model, out / name)
    after = {path: path.stat().st_ino for path in out.iterdir()}
    assert len(after) == len(before) - 1
    assert_durable(calls)
    for state in states_after_a_cut(out, before, calls):
        assert state.items() >= before.items() or state.items() >= after.items()


def test_replaced_shards_never_mix_and_a_failure_keeps_a_whole_set(
    source, tmp_path, journaled, weightfsctl
):
    out = tmp_path / "out"
    out.mkdir()
    old, new = (
        ["export", "--force", "--shard-size", "999", model, out / "m.safetensors"]
        for model in (write_model(source / f"{seed}.safetensors", seed) for seed in (1, 2))
    )
    weightfsctl(*old)
    old_files = contents(out)
    before = {path: path.stat().st_ino for path in out.iterdir()}
    _, calls = journaled(*new)
    new_files = contents(out)
    assert new_files.keys() == old_files.keys() and new_files != old_files
    assert_durable(calls)
    for state in states_after_a_cut(out, before, calls):
        ages = {inode in before.values() for inode in state.values()}
        assert len(ages) <= 1
        if ages == {False} and out / "m.safetensors.index.json" in state:
            assert state.keys() == before.keys()
    for number in range(1, 1 + sum(call.name != "write" for call in calls)):
        for path in out.iterdir():
            path.unlink()
        for name, data in old_files.items():
            (out / name).write_bytes(data)
        status, _ = journaled(*new, status=None, JOURNAL_FAIL=str(number))
        left = {name: data for name, data in contents(out).items() if is_visible(Path(name))}
        assert left == new_files or (status == 1 and left == old_files), number


@pytest.mark.unsanitized("a sanitizer replaces the allocator")
def test_a_lack_of_memory_leaves_no_hidden_file(source, tmp_path, build, weightfsctl):
    out = tmp_path / "out"
    out.mkdir()
    model = write_model(source / "m.safetensors", 1)
    command = ["export", "--force", "--shard-size", "1998", model, out / "m.safetensors"]
    weightfsctl(*command)
    expected = contents(out)
    shims = f"{build}/tests/faulty/libfailmalloc.so {build}/tests/faulty/libjournal.so"
    for number in itertools.count(1):
        env = {"LD_PRELOAD": shims, "FAIL_ALLOCATION": str(number)}
        if "failmalloc: now" not in weightfsctl(*command, env=env, status=None).stderr:
            break
        assert contents(out) == expected, number
    assert number > 50
