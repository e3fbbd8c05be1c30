"""Many readers, in every view and by every system call, while sources change and readers die.

Whatever comes through one descriptor must belong to one version of the file. WEIGHTFS_OPERATIONS
sets the length of the run and WEIGHTFS_SEED its choices, though not their interleaving.
"""

import errno
import itertools
import json
import mmap
import multiprocessing
import os
import random
import select
import signal
import time
from collections import defaultdict

import pytest
from observe import descriptors, eventually, is_sanitized, resident_kib
from stwriter import tensor, write

OPERATIONS = int(os.environ.get("WEIGHTFS_OPERATIONS", "8000"))
SEED = int(os.environ.get("WEIGHTFS_SEED", "1"))
READERS = 64
VERSIONS = 3
MAX_READ = 1 << 18
BLOCK = 4096
# What a changing source may cause. EFAULT is the SIGBUS of a mapping that the kernel reads for us.
ALLOWED = {errno.EIO, errno.ENOENT, errno.ESTALE, errno.EFAULT}


def random_tensors(chance, dtypes):
    return {
        f"t{n}": tensor(
            chance.choice(dtypes),
            [chance.randrange(1 << chance.randrange(1, 16))],
            chance.random(),
        )
        for n in chance.sample(range(8), 6)
    }


def verified_files(root, name, tensors):
    """{path: bytes} of a checkpoint at rest, with generated headers checked against TENSORS."""
    aligned = (root / "aligned" / name).read_bytes()
    start = 8 + int.from_bytes(aligned[:8], "little")
    header = json.loads(aligned[8:start])
    files = {f"aligned/{name}": aligned}
    for key, (_, _, data) in tensors.items():
        begin, end = header[key]["data_offsets"]
        assert aligned[start + begin : start + end] == data
        files[f"tensors/{name}/{key}"] = data
        files[f"npy/{name}/{key}.npy"] = (root / f"npy/{name}/{key}.npy").read_bytes()[:4096] + data
    return files


class World:
    """A random tree of checkpoints, and every version that each path of the mount may have."""

    def __init__(self, chance, source, mount, tmp_path):
        self.source = source
        self.checkpoints = {
            f"{chance.choice(['', 'a/', 'a/b/', 'c/'])}m{n}.safetensors": [
                # Bytes alone are aligned anywhere, so aligned/ leaves the first one unchanged.
                random_tensors(chance, ["U8", "F16", "F32", "I64"] if n else ["U8"])
                for _ in range(VERSIONS)
            ]
            for n in range(8)
        }
        self.files, self.listings = defaultdict(list), defaultdict(list)
        self.originals = defaultdict(list)  # aligned/ leaves a truncated file as it is
        self.may_truncate = {}
        for version in range(VERSIONS):
            at_rest = tmp_path / f"version{version}"
            for name, versions in self.checkpoints.items():
                original = write(at_rest / name, versions[version]).read_bytes()
                self.originals[f"aligned/{name}"].append(original)
            mounted = mount(at_rest)
            for name, versions in self.checkpoints.items():
                for path, data in verified_files(mounted, name, versions[version]).items():
                    self.files[path].append(data)
                self.listings[f"tensors/{name}"].append(sorted(versions[version]))
                self.listings[f"npy/{name}"].append(sorted(f"{k}.npy" for k in versions[version]))
        self.restore()

    def replace(self, name, version):
        write(self.source / "partial", self.checkpoints[name][version])
        (self.source / name).parent.mkdir(parents=True, exist_ok=True)
        (self.source / "partial").replace(self.source / name)
        # An unchanged file follows its source, so there a truncation rightly shows as an early end.
        path = f"aligned/{name}"
        self.may_truncate[name] = self.files[path][version] != self.originals[path][version]

    def restore(self):
        for name in self.checkpoints:
            self.replace(name, 0)

    def disturb(self, chance):
        name = chance.choice(list(self.checkpoints))
        if chance.random() < 0.2 and self.may_truncate[name]:
            os.truncate(self.source / name, chance.randrange((self.source / name).stat().st_size))
            self.may_truncate[name] = False
        else:
            self.replace(name, chance.randrange(VERSIONS))


def by_pread(fd, offset, length, _):
    return os.pread(fd, length, offset)


def by_direct_read(fd, offset, length, _):
    with mmap.mmap(-1, MAX_READ) as buffer, memoryview(buffer)[:length] as window:
        return buffer[: os.preadv(fd, [window], offset)]


def by_sendfile(fd, offset, length, scratch):
    os.lseek(scratch, 0, os.SEEK_SET)
    return os.pread(scratch, os.sendfile(scratch, fd, offset, length), 0)


def by_mmap(fd, offset, length, scratch):
    with mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as mapped:
        with memoryview(mapped)[offset : offset + length] as window:
            copied = os.pwrite(scratch, window, 0)
        return os.pread(scratch, copied, 0)


def read_one_file(world, root, chance, scratch):
    """Yields after each read that gave right bytes."""
    path = chance.choice(list(world.files))
    way = chance.choice([by_pread, by_direct_read, by_sendfile, by_mmap])
    fd = os.open(root / path, os.O_RDONLY | (os.O_DIRECT if way is by_direct_read else 0))
    try:
        size = os.fstat(fd).st_size
        versions = [data for data in world.files[path] if len(data) == size]
        versions += [data[:size] for data in world.originals[path] if len(data) > size]
        assert versions, f"{path}: no version has {size} bytes"
        for _ in range(chance.randrange(1, 10) if size else 0):
            offset, length = chance.randrange(size), chance.randrange(1, MAX_READ)
            if way is by_direct_read:  # passthrough has the alignment rules of the source
                offset, length = offset - offset % BLOCK, length + -length % BLOCK
            got = way(fd, offset, length, scratch)
            versions = [data for data in versions if got and data.startswith(got, offset)]
            assert versions, f"{path}: {way.__name__} gave {len(got)} wrong bytes at {offset}"
            yield
    finally:
        os.close(fd)


def read_for_ever(world, root, seed, turns, counts, slot):
    chance = random.Random(seed)
    scratch = os.memfd_create("scratch")
    while os.read(turns, 1):
        try:
            if chance.random() < 0.1:
                path = chance.choice(list(world.listings))
                assert sorted(os.listdir(root / path)) in world.listings[path], path
                counts[slot] += 1
            for _ in read_one_file(world, root, chance, scratch):
                counts[slot] += 1
        except OSError as error:
            if error.errno not in ALLOWED:
                raise


def kill(reader):
    reader.kill()
    reader.join()
    return reader.exitcode


def exercise(world, root, chance, operations):
    context = multiprocessing.get_context("fork")
    counts = context.RawArray("q", READERS)
    # Readers wait for a byte before each file, or they would starve what disturbs them.
    turns, grant = os.pipe()

    def start(slot):
        arguments = (world, root, chance.random(), turns, counts, slot)
        reader = context.Process(target=read_for_ever, args=arguments)
        reader.start()
        return reader

    readers = [start(slot) for slot in range(READERS)]
    try:
        for batch in itertools.count():
            if sum(counts) >= operations:
                break
            assert batch < 100 + sum(counts), "nearly every read fails"
            os.write(grant, bytes(READERS))
            world.disturb(chance)
            if chance.random() < 0.3:
                slot = chance.randrange(READERS)
                assert kill(readers[slot]) == -signal.SIGKILL, "a reader failed; see its stderr"
                readers[slot] = start(slot)
            eventually(lambda: not select.select([turns], [], [], 0)[0])
    finally:
        endings = {kill(reader) for reader in readers}
        os.close(turns)
        os.close(grant)
    assert endings == {-signal.SIGKILL}, "a reader failed; see its stderr"


def settle(world, root):
    """With the sources at rest, nothing may fail any more."""
    world.restore()
    time.sleep(0.2)
    for name, versions in world.checkpoints.items():
        for path, data in verified_files(root, name, versions[0]).items():
            assert (root / path).read_bytes() == data


@pytest.mark.parametrize("options", [[], ["preload", "keep=0"]], ids=["defaults", "preload"])
def test_no_wrong_byte_under_churn(source, mount, build, tmp_path, options):
    chance = random.Random(SEED)
    world = World(chance, source, mount, tmp_path)
    mounted = mount(source, "refresh=0.02", *options)
    settle(world, mounted)
    idle = descriptors(mounted.process)
    memory = []
    for _ in range(2):
        exercise(world, mounted, chance, OPERATIONS // 2)
        settle(world, mounted)
        eventually(lambda: descriptors(mounted.process) <= idle)
        memory.append(resident_kib(mounted.process))
    print(f"{idle} descriptors; KiB after each half: {memory}")
    # Sanitizers hold on to freed memory.
    assert is_sanitized(build / "src/fs/weightfs") or memory[1] < 1.5 * memory[0] + 16384
