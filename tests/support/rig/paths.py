"""Where the built programs are, and the sizes that the tests are made from."""

import os
import re
from pathlib import Path

TOP = Path(__file__).resolve().parents[3]
SUPPORT = TOP / "tests/support"
BUILD = Path(os.environ.get("WEIGHTFS_BUILD", TOP / "build")).resolve()
DAEMON = BUILD / "src/fs/weightfs"
CTL = BUILD / "src/ctl/weightfsctl"
LIBRARY = BUILD / "src/lib/libweightfs.so"
PRELOAD = BUILD / "src/preload/$PLATFORM/libweightfs-run.so"
FAKE_DRIVER = BUILD / "tests/gpu/fake_driver/libcuda.so.1"

KIB = 1 << 10
MIB = 1 << 20

_kernel_header = (TOP / "src/backend/cuda/upload/copy_kernel.h").read_text()
MAPPED_CHUNK = int(re.search(r"WFS_MAPPED_CHUNK \((\d+) << 20\)", _kernel_header)[1]) * MIB
# Every size that the staged path may choose for its chunks.
STAGED_CHUNKS = (128 * KIB, 256 * KIB, 512 * KIB, MIB, 2 * MIB - 64 * KIB, 2 * MIB, 4 * MIB)
CHUNK = max(MAPPED_CHUNK, *STAGED_CHUNKS)
# Shorter ranges take the staged path, whatever the options say.
MIN_MAPPED = 256 * KIB
# Tuning under which little is in flight at once, so that a copy of a few windows has many steps.
SMALL_STEPS = "staged_ring=8M,mapped_chunk=4M"
