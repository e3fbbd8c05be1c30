"""A daemon goes on working when its files are replaced, as installing another release does."""

import os
import shutil
from pathlib import Path

from rig import paths
from rig.checks import copy_whole


def test_a_worker_starts_after_the_library_was_replaced(bench, gpu, source, tmp_path):
    library = Path(shutil.copy(paths.LIBRARY, tmp_path / "libweightfs.so.0"))
    env = {
        "LD_LIBRARY_PATH": f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":"),
        "ASAN_OPTIONS": "verify_asan_link_order=0",
    }
    mount = bench.mount(env=env)
    assert str(library) in Path(f"/proc/{mount.daemon.pid}/maps").read_text()
    library.unlink()
    library.write_text("the library of another build, which the loader refuses as it does this")
    copy_whole(mount, source.mixed, gpu)
