"""Each allocation fails in turn: the bytes are right or there is an error, and nothing crashes."""

import itertools
import os
import subprocess
import zlib

import pytest

# libcurl and its TLS library make thousands as they start, so a sample of the numbers is taken.
STRIDE = int(os.environ.get("WEIGHTFS_ALLOCATION_STRIDE", "307"))


@pytest.mark.parametrize("url", ["hf://org/model", "s3://bucket"])
@pytest.mark.unsanitized("a sanitizer replaces the allocator")
def test_a_failed_allocation_gives_no_wrong_answer(server, build, small, tmp_path, url):
    program = build / "tests/remote/reader"
    server.files["a b"] = small
    first = int(os.environ.get("WEIGHTFS_FIRST_ALLOCATION", "1"))
    for number in itertools.count(first, STRIDE):
        env = {
            "LD_PRELOAD": str(build / "tests/faulty/libfailmalloc.so"),
            "FAIL_ALLOCATION": str(number),
            "XDG_CACHE_HOME": str(tmp_path / str(number)),
            "AWS_ACCESS_KEY_ID": "k",
            "AWS_SECRET_ACCESS_KEY": "s",
        }
        result = subprocess.run(
            [program, url],
            input=f"list\nopen a b\nread 0 {len(small)}\n",
            capture_output=True,
            text=True,
            env=os.environ | env,
            timeout=60,
            check=False,
        )
        assert result.returncode == 0, (number, result)
        right = ["ok a b\t", f"ok {len(small)} remote", f"ok {zlib.crc32(small)}"]
        for line, expected in zip(result.stdout.splitlines()[1:], right, strict=False):
            assert line == expected or line.startswith("error"), number
        if "failmalloc: now" not in result.stderr:
            assert result.stdout.splitlines()[1:] == right
            break
