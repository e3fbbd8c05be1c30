"""A lack of memory inside jansson or minizip is called that, and is never taken for damage."""

import itertools
import json

import numpy as np
import pytest
from stwriter import tensor, write


def escaped_names(directory):
    """Long enough that jansson has to grow the buffer of a string."""
    path = directory / "model.safetensors"
    write(path, {'a "quoted" name of more than sixteen bytes': tensor()})
    return path


def zipped(directory):
    path = directory / "arrays.npz"
    np.savez(path, a=np.arange(3))
    return path


@pytest.mark.parametrize("make", [escaped_names, zipped])
@pytest.mark.unsanitized("a sanitizer replaces the allocator")
def test_a_sound_file_is_not_blamed(make, tmp_path, build, weightfsctl):
    path = make(tmp_path)
    expected = json.loads(weightfsctl("ls", "--json", path).stdout)
    env = {"LD_PRELOAD": str(build / "tests/faulty/libfailmalloc.so")}
    for number in itertools.count(1):
        env["FAIL_ALLOCATION"] = str(number)
        result = weightfsctl("ls", "--json", path, env=env, status=None)
        if "failmalloc: now" not in result.stderr:
            break
        if result.returncode == 0:
            assert json.loads(result.stdout) == expected, number
        else:
            assert "memory" in result.stderr.replace(str(path), ""), (number, result.stderr)
            assert "damaged" not in result.stderr, (number, result.stderr)
    assert number > 20
