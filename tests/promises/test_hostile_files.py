"""Each test is a promise of SECURITY.md, under the same name."""

import json
import os
import random
import re
import resource
import subprocess

import pytest
from observe import is_sanitized
from stwriter import tensor, write, write_raw

EMPTY = '{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
CONTROL = re.compile("[\0-\t\v-\x1f\x7f-\x9f]")


def header_of(count):
    return "{" + ",".join(f'"{n:x}":{EMPTY}' for n in range(count)) + "}"


def metadata_of(count):
    return '{"__metadata__":{' + ",".join(f'"{n}":""' for n in range(count)) + "}}"


def index_of(count, shard):
    return '{"weight_map":{' + ",".join(f'"{n}":"{shard(n)}"' for n in range(count)) + "}}"


PAST_A_LIMIT = {
    "name": lambda: f'{{"{"x" * 65536}":{EMPTY}}}',
    "dimensions": lambda: '{"w":' + EMPTY.replace("[0]", str([0] * 1_000_000)) + "}",
    "nesting": lambda: '{"__metadata__":{"k":' + "[" * 10_000_000,
    "metadata keys": lambda: metadata_of(1_000_001),
    "indexed tensors": lambda: index_of(2_000_001, lambda n: "a"),
    "shards": lambda: index_of(200_000, str),
}


def write_past_a_limit(directory, what):
    text = PAST_A_LIMIT[what]()
    if not text.startswith('{"weight_map"'):
        return write_raw(directory / "m.safetensors", text)
    path = directory / "m.safetensors.index.json"
    path.write_text(text)
    return path


@pytest.fixture
def check_in_1_gib(build):
    """Runs `weightfsctl check` with 1 GiB of address space, unless a sanitizer needs terabytes."""
    program = build / "src/ctl/weightfsctl"
    limit = resource.RLIM_INFINITY if is_sanitized(program) else 1 << 30
    return lambda path: subprocess.run(
        [program, "check", path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (limit, limit)),
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.parametrize("what", PAST_A_LIMIT)
def test_past_a_limit_is_refused(source, check_in_1_gib, what):
    write_past_a_limit(source, what)
    result = check_in_1_gib(source)
    assert result.returncode == 1
    assert re.search(r"m\.safetensors.*(the limit of \d+|more than 128 deep)", result.stdout)


def test_a_million_tensors_are_served(source, check_in_1_gib):
    write_raw(source / "m.safetensors", header_of(1_000_000))
    assert "ok, 1000000 tensors" in check_in_1_gib(source).stdout


def test_damage_never_crashes(source, weightfsctl):
    chance = random.Random(1)
    tensors = {"a": tensor("F32", [2, 3]), "b": tensor("F4", [8])}
    whole = write(source / "m.safetensors", tensors, {"k": "v"}).read_bytes()
    for n in range(2000):
        damaged = bytearray(whole)
        for _ in range(chance.randrange(1, 4)):
            damaged[chance.randrange(len(whole))] = chance.choice(b'{}[]",:\\-.e0129\0\xff')
        (source / f"{n}.safetensors").write_bytes(damaged)
    found = json.loads(weightfsctl("check", "--json", source, status=1).stdout)["checkpoints"]
    assert len(found) == 2001
    assert all(c["error"] is None or c["path"] in c["error"] for c in found)


def test_names_stay_text(source, mount, weightfsctl):
    evil = "\x1b]0;title\x07\x9b2J\r\x7f"
    write(source / f"{evil}.safetensors", {evil: tensor()._replace(dtype=evil)}, {evil: [evil]})
    write_raw(source / "sub/bytes.safetensors", b'{"\xff\x9b":%s}' % EMPTY.encode())
    write_raw(source / f"twice{evil}.safetensors", f'{{"\\u001b":{EMPTY},"\\u001b":{EMPTY}}}')
    mounted = mount(source)
    documents = [path.read_text() for path in (mounted / "meta").rglob("*.json")]
    documents.append(weightfsctl("check", "--json", source, status=1).stdout)
    assert [bool(json.loads(document)) for document in documents] == [True] * 4
    weightfsctl("load", mounted / f"tensors/{evil}.safetensors", "--device", "cpu")
    printed = [
        mounted.log,
        weightfsctl("check", source, status=1).stdout,
        weightfsctl("ls", source / f"{evil}.safetensors").stdout,
        weightfsctl("ls", source, status=1).stdout,
        weightfsctl("status", mounted).stdout,
    ]
    assert all("\\x1b" in text for text in printed)
    assert not CONTROL.search("".join(printed + documents))


def test_names_stay_in_their_directory(source, mount):
    names = [".", "..", "../../escape", "/etc/passwd", "a/../b", "a\0/b", "%2E."]
    write(source / "m.safetensors", {name: tensor(seed=name) for name in names})
    directory = mount(source) / "tensors/m.safetensors"
    found = {os.getxattr(p, "user.weightfs.name"): p.read_bytes() for p in directory.iterdir()}
    assert found == {name.encode(): tensor(seed=name).data for name in names}
