"""What was written against the last release keeps working. The file `commit` names that release."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from stwriter import tensor, write, write_shards

HERE = Path(__file__).parent
TOP = HERE.parents[1]
DAEMON, CTL = "src/fs/weightfs", "src/ctl/weightfsctl"
TENSORS = {"a/b": tensor("F32", [300, 1000]), "c": tensor("BF16", [7], seed=1), "d": tensor()}


def library_of(build):
    (library,) = build.glob("src/*/libweightfs.so")
    return library


def fake_driver(build):
    """The directory of a build's fake libcuda, or None if it has no CUDA."""
    return next((path.parent for path in build.glob("tests/gpu/*/libcuda.so.1")), None)


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="session")
def release(build):
    """The release's build directory, inside its source."""
    commit = (HERE / "commit").read_text().strip()
    top = build / f"release-{commit[:12]}"
    if not top.exists():
        git = ["git", "-c", f"safe.directory={TOP}", "-C", TOP]
        archive = subprocess.run([*git, "archive", commit], capture_output=True, check=False)
        if archive.returncode:
            give_up = pytest.fail if os.environ.get("WEIGHTFS_MUST_COMPARE") else pytest.skip
            give_up(f"git does not have the release: {archive.stderr.decode()}")
        top.mkdir()
        subprocess.run(["tar", "-x", "-C", top], input=archive.stdout, check=True)
    if not (top / "build/build.ninja").exists():
        cuda = "enabled" if fake_driver(build) else "disabled"
        options = [f"-Dcuda={cuda}", "-Dtests=enabled", "-Doptimization=0"]
        run("meson", "setup", top / "build", top, *options)
    run("ninja", "-C", top / "build")
    return top / "build"


@pytest.fixture
def environment():
    """environment(build) has that build's fake driver, which knows what it needs and gets wrong."""
    machine = os.urandom(8).hex()
    machines = {"WFS_FAKE_MACHINE": machine, "WFS_DOUBLE_MACHINE": machine}
    return lambda top: {"LD_LIBRARY_PATH": str(fake_driver(top))} | machines


@pytest.fixture
def devices(build):
    return ["cpu", "cuda:0"] if fake_driver(build) else ["cpu"]


@pytest.fixture
def models(source):
    write_shards(source / "model", [{name: content} for name, content in TENSORS.items()])
    write(source / "other.safetensors", TENSORS | {"c": tensor("BF16", [7], seed=2)})
    return source


@pytest.fixture(params=["released client", "released daemon"])
def pair(request, build, release, models, mount, environment):
    """A client's build directory, and a mount by the other build's daemon."""
    client, daemon = (release, build) if request.param == "released client" else (build, release)
    return client, mount(models, env=environment(daemon), build=daemon)


def test_abidiff_finds_no_break(build, release, tmp_path):
    if not shutil.which("abidiff"):
        pytest.skip("abidiff is missing")
    headers = ["--hd1", release.parent / "src/include", "--hd2", TOP / "src/include"]
    # abidiff tells a public header by its name alone, which a private one may share.
    opaque = tmp_path / "opaque"
    opaque.write_text("[suppress_type]\ntype_kind = struct\nname = wfs_checkpoint\n")
    run(
        "abidiff",
        "--suppressions",
        opaque,
        "--no-added-syms",
        "--fail-no-debug-info",
        *headers,
        library_of(release),
        library_of(build),
    )


def test_the_released_pins_hold_for_todays_headers(release, tmp_path):
    unit = release.parent / "tests/unit"
    flags = ["-D_GNU_SOURCE", "-I", TOP / "src/include", "-I", release.parent / "src"]
    run("cc", *flags, unit / "test_abi.c", "-lcmocka", "-o", tmp_path / "pins")
    run(tmp_path / "pins")


def test_a_c_program_runs_with_either_library(pair, release, environment, devices, tmp_path):
    client, mounted = pair
    flags = ["-I", release.parent / "src/include", "-L", library_of(release).parent]
    run("cc", *flags, HERE / "program.c", "-lweightfs", "-o", tmp_path / "program")
    search = f"{library_of(client).parent}:{fake_driver(client)}"
    for device in devices:
        env = os.environ | environment(client) | {"LD_LIBRARY_PATH": search}
        lines = run(tmp_path / "program", mounted / "tensors/model", device, env=env)
        assert lines.split() == [word for n, t in TENSORS.items() for word in (n, t.data.hex())]


def test_the_package_works(pair, environment, devices):
    client, mounted = pair
    script = """if True:
        import ctypes, sys, weightfs
        path, *devices = sys.argv[1:]
        for function in (weightfs.load, weightfs.attach):
            tensors = function(path, framework="numpy", names=["a/b"])
            print(tensors["a/b"].tobytes().hex())
        del tensors
        for device in devices:
            assert len(weightfs.load(path, device, framework="dlpack")) == 3
            assert len(weightfs.attach(path, device, framework="dlpack")) == 3
        assert len(weightfs.status(path)["resident"]) == len(devices)
        assert weightfs.evict(path) > 0"""
    env = os.environ | environment(client) | {"PYTHONPATH": str(client / "src/python")}
    output = run(sys.executable, "-c", script, mounted / "aligned/model", *devices, env=env)
    assert output.split() == [TENSORS["a/b"].data.hex()] * 2


def test_a_service_of_another_protocol_is_refused_with_advice(build, release, models, tmp_path):
    env = os.environ | {"WEIGHTFS_SOCKET": str(tmp_path)}
    protocols = {
        re.search(r"define WFS_PROTOCOL (\d+)", header.read_text())[1]
        for top in (TOP, release.parent)
        for header in top.glob("src/service/**/protocol.h")
    }
    for client, daemon in (build, release), (release, build):
        with subprocess.Popen(
            [daemon / DAEMON, "--serve"], env=env, stderr=subprocess.PIPE
        ) as service:
            service.stderr.readline()
            load = [client / CTL, "load", models / "model", "--device", "cpu"]
            result = subprocess.run(load, env=env, capture_output=True, text=True, check=False)
            service.terminate()
        assert result.returncode == len(protocols) - 1
        assert not result.returncode or re.search(
            "upgrade the one|client is the older", result.stderr
        )


def test_a_daemon_that_is_too_old_to_publish_is_named(build, release, models, mount):
    script = """if True:
        import ctypes, sys
        library = ctypes.CDLL(sys.argv[1])
        library.wfs_checkpoint_open.restype = library.wfs_claim_copy.restype = ctypes.c_void_p
        checkpoint = ctypes.c_void_p(library.wfs_checkpoint_open(None, sys.argv[2].encode(), None))
        error = ctypes.create_string_buffer(4096)
        assert not library.wfs_claim_copy(checkpoint, b"key", b"cpu", 0, None, None, error)
        print(ctypes.c_int.from_buffer(error).value, error.raw[4:].rstrip(bytes(1)).decode())"""
    path = mount(models, build=release) / "tensors/model"
    said = run(sys.executable, "-c", script, library_of(build), path)
    assert said.startswith(f"{errno.EPROTO} {path}") and "the mount's daemon is too old" in said


def test_a_mount_does_without_a_service_of_another_protocol(build, release, models, mount):
    with subprocess.Popen([release / DAEMON, "--serve"], stderr=subprocess.PIPE) as service:
        try:
            service.stderr.readline()
            mounted = mount(models)
            run(build / CTL, "load", mounted / "tensors/model", "--device", "cpu")
        finally:
            service.terminate()
    assert len(json.loads(run(build / CTL, "status", mounted, "--json"))["resident"]) == 1
    assert "of another release" in mounted.log


def documents(client, mounted, environment, devices):
    """The JSON of each command of weightfsctl."""
    model, other = mounted / "tensors/model", mounted / "tensors/other.safetensors"
    commands = [["ls", model], ["check", mounted], ["check", "--values", model]]
    commands += [["diff", model, other]]
    for device in devices:
        commands += [["bench", model, "--runs", "1", "--device", device]]
        commands += [["load", model, "--device", device]]
    commands += [["status", mounted], ["evict", model], ["evict", "--all", mounted]]
    found = []
    for command in commands:
        result = subprocess.run(
            [client / CTL, *command, "--json"],
            capture_output=True,
            env=os.environ | environment(client),
            check=False,
        )
        found.append({"exit": result.returncode, "json": json.loads(result.stdout)})
    return found


def members(value, path=""):
    """The path and the type of everything in a document."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in members(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {(path, "list")} | {found for item in value for found in members(item, f"{path}[]")}
    return {(path, type(value).__name__)}


def test_weightfsctl_works_and_keeps_its_members(
    pair, build, release, models, mount, environment, devices
):
    expected = documents(
        release, mount(models, env=environment(release), build=release), environment, devices
    )
    assert [document["exit"] for document in expected].count(1) == 2  # a NaN, a difference
    for client, mounted in (pair, (build, mount(models, env=environment(build)))):
        for old, new in zip(
            expected, documents(client, mounted, environment, devices), strict=True
        ):
            assert new["exit"] == old["exit"]
            assert members(old["json"]) - members(new["json"]) == set()


def test_the_tree_keeps_its_paths_attributes_and_bytes(release, models, mount):
    def tree(mounted):
        return {
            path.relative_to(mounted): (
                {name: os.getxattr(path, name) for name in os.listxattr(path)}.items(),
                members(json.loads(path.read_text())) if "meta" in path.parts and path.is_file()
                else {path.is_file() and path.read_bytes()},
            )
            for path in mounted.path.rglob("*")
        }  # fmt: skip

    old, new = tree(mount(models, build=release)), tree(mount(models))
    assert len(old) > 25
    for path, (attributes, content) in old.items():
        assert attributes <= new[path][0] and content <= new[path][1], path


def test_every_option_is_still_taken(build, release, models, mount):
    values = {"SIZE": ["1G"], "SECONDS": ["5"], "N": ["2"], "PATH": [str(models.parent)]}
    options = []
    for name, kind, text in re.findall(r"^  (\w+)=?(\w*) +(.*)", run(release / DAEMON, "-h"), re.M):
        choices = values.get(kind) or re.split(", | or ", re.split(r":| \(", text)[0])
        options += [f"{name}={choice}" for choice in choices] if kind else [name]
    assert len(options) > 20
    mount(models, *(option for option in options if os.geteuid() == 0 or option != "allow_other"))
    for program in (DAEMON, CTL):
        old, new = (
            set(re.findall(r"(?<![\w-])--?[a-zA-Z][\w-]*", run(top / program, "--help")))
            for top in (release, build)
        )
        assert old and old <= new


def test_the_package_keeps_its_arguments(build, release):
    script = """if True:
        import inspect, json, weightfs
        print(json.dumps({
            name: [
                [p.name, p.kind.name, repr(p.default)]
                for p in inspect.signature(function).parameters.values()
            ]
            for name in weightfs.__all__ if callable(function := getattr(weightfs, name))
        }))"""
    old, new = (
        json.loads(run(sys.executable, "-c", script, env={"PYTHONPATH": str(top / "src/python")}))
        for top in (release, build)
    )
    for name, parameters in old.items():
        for at, (parameter, kind, default) in enumerate(parameters):
            [(now, found)] = [(i, p) for i, p in enumerate(new[name]) if p[0] == parameter]
            assert found[1] == kind and (now == at or kind != "POSITIONAL_OR_KEYWORD")
            is_announced = (parameter, default, found[2]) == ("own_storage", "False", "None")
            assert found[2] == default or "_empty" in default or is_announced
