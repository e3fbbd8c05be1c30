"""The wheel, in a new virtual environment outside the checkout."""

import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import stwriter
from package import DIRECTORY, TOP, need

pytestmark = pytest.mark.unsanitized("the wheel is a build of its own")

# glibc, and for a program with torch the compiler's runtime, which that needs too.
SYSTEMS = re.compile(r"(lib(c|m|dl|rt|pthread|resolv|gcc_s)\.so\.\d|ld-linux.*)")
FAKE_DRIVER = DIRECTORY.parents[1] / "tests/gpu/fake_driver"


def output(*command, **keywords):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **keywords)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    if given := os.environ.get("WEIGHTFS_WHEEL"):
        return Path(given)
    if not shutil.which("micromamba"):
        pytest.skip("building the wheel needs micromamba")
    directory = tmp_path_factory.mktemp("dist")
    output(TOP / "scripts/build-wheel", directory)
    (built,) = directory.iterdir()
    return built


@pytest.fixture(scope="module")
def venv(wheel, tmp_path_factory):
    top = tmp_path_factory.mktemp("venv")
    output(sys.executable, "-m", "venv", "--without-pip", top)
    output(
        sys.executable, "-m", "pip", "--python", top / "bin/python", "install", "--no-index", wheel
    )
    return top


def binaries_in(venv):
    return [
        path
        for pattern in ("lib/*/site-packages/weightfs*/**/*", "bin/weightfs*")
        for path in venv.glob(pattern)
        if path.is_file() and path.read_bytes()[:4] == b"\x7fELF"
    ]


def test_it_needs_only_glibc_and_has_a_licence_for_the_rest(wheel, venv):
    assert wheel.name.endswith(f"-cp310-abi3-manylinux_2_28_{platform.machine()}.whl")
    names = zipfile.ZipFile(wheel).namelist()
    tops = {name.split("/")[0] for name in names if "dist-info" not in name}
    assert tops == {"weightfs", "weightfs.libs", wheel.name.split("-cp")[0] + ".data"}
    assert "weightfs/py.typed" in names
    (site,) = venv.glob("lib/*/site-packages")
    bundled = {path.name for path in (site / "weightfs.libs").iterdir()}
    binaries = binaries_in(venv)
    # libweightfs, its transport, the extension, two programs, their launchers, the library for
    # torch's first writes, and a preloaded library for each platform.
    platforms = {"x86_64": 4, "aarch64": 1}[platform.machine()]
    assert len(binaries) == len(bundled) + 8 + platforms
    (library,) = site.glob("weightfs/libexec/libweightfs-[0-9]*.so")
    large = {*bundled, library.name, "libweightfs-curl.so"}
    others = [path for path in binaries if path.name not in large]
    assert sum(path.stat().st_size for path in others) < library.stat().st_size
    needed = set(re.findall(r"NEEDED.*\[(.*)\]", output("readelf", "-d", *binaries)))
    assert {name for name in needed if not SYSTEMS.fullmatch(name)} == {*bundled, library.name}
    needing = [p.name for p in binaries if "libgcc_s" in output("readelf", "-d", p)]
    assert needing == ["_first_write.so"]
    licensed = {path.name.removeprefix("lib") for path in site.glob("*.dist-info/licenses/*/")}
    packages = dict.fromkeys(["com_err", "gssapi_krb5", "k5crypto", "krb5support"], "krb5")
    packages |= {"crypto": "openssl", "ssl": "openssl", "expatlib": "expat"}
    stems = {re.match(r"lib(\w+)", name)[1] for name in bundled} | {"curl"}
    assert {packages.get(stem, stem) for stem in stems} <= licensed


@pytest.mark.skipif(platform.machine() != "aarch64", reason="only Arm has pages of several sizes")
def test_it_can_be_mapped_in_pages_of_64_kib(venv):
    for binary in binaries_in(venv):
        lines = output("readelf", "--wide", "--segments", binary).splitlines()
        segments = [line.split() for line in lines if line.startswith("  LOAD")]
        assert segments
        for _, offset, address, *_, alignment in segments:
            assert int(alignment, 16) % 65536 == 0, binary
            assert (int(address, 16) - int(offset, 16)) % 65536 == 0, binary


@pytest.mark.skipif(not shutil.which("man"), reason="there is no man")
@pytest.mark.parametrize("page", ["weightfs.1", "weightfsctl.1", "weightfs.5"])
def test_man_finds_its_pages_from_the_path(venv, page):
    name, section = page.split(".")
    found = output("man", "--where", section, name, env={"PATH": f"{venv}/bin:/usr/bin:/bin"})
    assert found == f"{venv}/share/man/man{section}/{page}\n"
    assert f'.TH "{name}" "{section}"'.lower() in Path(found.strip()).read_text().lower()


def test_three_processes_share_a_real_model(venv, hub_model):
    model = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    script = """if True:
        import sys, weightfs
        assert weightfs.__file__.startswith(sys.prefix)
        sys.path.append(sys.argv[2])
        from safetensors.numpy import load_file
        found, expected = weightfs.attach(sys.argv[1], framework="numpy"), load_file(sys.argv[1])
        print(sum((found[name] == array).all() for name, array in expected.items()), flush=True)
        sys.stdin.read()
    """
    references = Path(need("safetensors").__file__).parents[1]
    command = [venv / "bin/python", "-Ic", script, model / "model.safetensors", references]
    holders = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(3)
    ]
    try:
        assert [holder.stdout.readline() for holder in holders] == [b"104\n"] * 3
        status = json.loads(output(venv / "bin/weightfsctl", "status", "--json"))
        assert [len(copy["holders"]) for copy in status["resident"]] == [3]
        assert Path(f"/proc/{status['pid']}/exe").resolve().is_relative_to(venv)
    finally:
        for holder in holders:
            holder.communicate()


def test_it_mounts(venv, can_mount, source, tmp_path):
    tensor = stwriter.tensor(shape=(99_999,))
    stwriter.write(source / "model.safetensors", {"w": tensor})
    (tmp_path / "mnt").mkdir()
    output(venv / "bin/weightfs", source, tmp_path / "mnt")
    try:
        assert (tmp_path / "mnt/tensors/model.safetensors/w").read_bytes() == tensor.data
        assert (
            output("stat", "-c", "%F %w", tmp_path / "mnt/tensors", timeout=30) == "directory -\n"
        )
    finally:
        output("fusermount3", "-u", tmp_path / "mnt")


@pytest.mark.skipif(not (FAKE_DRIVER / "libcuda.so.1").exists(), reason="no fake driver is built")
def test_it_has_gpu_support(venv, source):
    stwriter.write(source / "model.safetensors", {"w": stwriter.tensor()})
    env = os.environ | {
        "LD_LIBRARY_PATH": str(FAKE_DRIVER),
        "WFS_FAKE_MACHINE": os.urandom(8).hex(),
    }
    assert "resident on cuda:0" in output(venv / "bin/weightfsctl", "load", source, env=env)


@pytest.mark.skipif(not (FAKE_DRIVER / "libcuda.so.1").exists(), reason="no fake driver is built")
@pytest.mark.parametrize("steps", ["{}", "{}; import weightfs", "import weightfs; {}"])
def test_it_accelerates_a_programs_copies_with_one_library(venv, source, steps):
    path = stwriter.write(source / "model.safetensors", {"w": stwriter.tensor(shape=(4 << 20,))})
    copy = "from rig.stock import *; cuda.Gpu(); settle(); check(map_file(sys.argv[1]), 2 << 20)"
    script = f"import sys; {steps.format(copy)}; print(open('/proc/self/maps').read())"
    env = os.environ | {
        "LD_LIBRARY_PATH": str(FAKE_DRIVER),
        "WFS_FAKE_MACHINE": os.urandom(8).hex(),
        "PYTHONPATH": str(TOP / "tests/support"),
        "WEIGHTFS_NO_PREFETCH": "1",  # whose report depends on what is cached
    }
    program = [venv / "bin/python", "-c", script, path]
    command = [venv / "bin/weightfsctl", "run", "-v", "--", *program]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    said = [line for line in done.stderr.splitlines() if "read ahead" not in line]
    assert (done.returncode, said) == (0, ["weightfs: accelerated 2.0 MiB in 1 copy"])
    assert len(re.findall(r" r-xp .*/libweightfs(?!-run)", done.stdout)) == 1


def test_it_works_from_a_target_directory_that_has_moved(wheel, source, tmp_path):
    output(sys.executable, "-m", "pip", "install", "--no-index", "--target", tmp_path / "a", wheel)
    target = (tmp_path / "a").rename(tmp_path / "odd [name]*")
    path = stwriter.write(source / "model.safetensors", {"w": stwriter.tensor()})
    script = "import sys, weightfs as w; print(w.__file__, w.describe(sys.argv[1])['format'])"
    program = [sys.executable, "-c", script, path]
    env = os.environ | {"PYTHONPATH": str(target)}
    said = output(target / "bin/weightfsctl", "run", "--", *program, env=env)
    assert said == f"{target}/weightfs/__init__.py safetensors\n"

    shutil.rmtree(next(target.glob("*.dist-info")))
    done = subprocess.run([target / "bin/weightfs"], capture_output=True, text=True, check=False)
    assert done.returncode == 127 and "install weightfs again" in done.stderr


def test_a_closed_pipe_ends_a_command_quietly(venv):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([venv / "bin/weightfsctl", "--help"], stdout=writing, check=False)
    os.close(writing)
    assert done.returncode == -signal.SIGPIPE


def test_run_hands_a_program_its_environment_and_signals_as_they_were(venv):
    """Python would add LC_CTYPE, reset SIGPIPE, and die of another one's PYTHONHOME."""
    start = ["env", "-i", "--ignore-signal=PIPE", "PYTHONHOME=/absent"]
    program = ["/bin/sh", "-c", "echo $LC_CTYPE; grep SigIgn /proc/self/status"]
    assert output(*start, venv / "bin/weightfsctl", "run", *program) == output(*start, *program)
