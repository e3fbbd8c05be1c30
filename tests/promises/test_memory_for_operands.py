"""The promise that any allocation may fail, for checkpoints that are made from others."""

import itertools

import pytest

pytest.importorskip("torch")
import operands

pytestmark = pytest.mark.unsanitized("a sanitizer replaces the allocator")


def assert_any_allocation_may_fail(build, weightfsctl, *arguments):
    expected = weightfsctl(*arguments).stdout
    env = {"LD_PRELOAD": str(build / "tests/faulty/libfailmalloc.so")}
    for number in itertools.count(1):
        result = weightfsctl(*arguments, env=env | {"FAIL_ALLOCATION": str(number)}, status=None)
        if "failmalloc: now" not in result.stderr:
            break
        if result.returncode == 0:
            assert result.stdout == expected, number
        else:
            assert result.returncode > 0 and "memory" in result.stderr, (number, result.stderr)
    assert number > 20


def test_in_an_average_with_merged_adapters(source, build, weightfsctl):
    operands.write_combined(source, 2, 3)
    assert_any_allocation_may_fail(build, weightfsctl, "stats", source / "combined")


def test_in_a_difference(source, build, weightfsctl):
    operands.write_step(source, 5000)
    weightfsctl("pack", source / "tuned", source / "step", "--base", source / "base")
    assert_any_allocation_may_fail(build, weightfsctl, "stats", source / "step")
