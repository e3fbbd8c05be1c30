"""The package's GPU paths, on the fake driver."""

import re
from pathlib import Path

import pytest
from package import DIRECTORY, MIB, built, need, run, write_sparse

built()
FAKE_DRIVER = DIRECTORY.parents[1] / "tests/gpu/fake_driver"
pytestmark = pytest.mark.skipif(
    not (FAKE_DRIVER / "libcuda.so.1").exists(), reason="built without CUDA"
)

PRELUDE = """
    import ctypes, time
    cuda = ctypes.CDLL("libcuda.so.1")
    context = ctypes.c_void_p()
    assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    assert not cuda.cuCtxPushCurrent_v2(context)

    def first_bytes(tensors):
        pointer = ctypes.pythonapi.PyCapsule_GetPointer
        pointer.argtypes, pointer.restype = [ctypes.py_object, ctypes.c_char_p], ctypes.c_void_p
        for tensor in tensors.values():
            assert tensor.__dlpack_device__() == (2, 0)
            capsule, byte = tensor.__dlpack__(), ctypes.c_uint8()
            data = ctypes.c_uint64.from_address(pointer(capsule, b"dltensor"))
            assert not cuda.cuMemcpyDtoH_v2(ctypes.byref(byte), data, ctypes.c_size_t(1))
            yield byte.value
"""


@pytest.fixture
def machine(tmp_path):
    """The environment of a machine whose GPU has 1 GiB."""
    yield {
        "LD_LIBRARY_PATH": str(FAKE_DRIVER),
        "WFS_FAKE_MEMORY": str(1024 * MIB),
        "WFS_FAKE_MACHINE": f"{tmp_path.parent.name}-{tmp_path.name}",
        "WFS_FAKE_CONTROL": str(tmp_path),
    }
    assert not (tmp_path / "violations").exists()


@pytest.mark.parametrize("options", ["copy=auto", "copy=staged"])
def test_load_iterate_and_attach_reach_the_gpu(source, mount, machine, options):
    write_sparse(source / "model.safetensors", [3 * MIB, 1, 70_001])
    script = """
    for path in sys.argv[1:]:
        for get in (weightfs.load, weightfs.iterate):
            assert list(first_bytes(dict(get(path, 0, framework="dlpack")))) == [1, 2, 3]
    assert list(first_bytes(weightfs.attach(path, "cuda", framework="dlpack"))) == [1, 2, 3]
    print(weightfs.status(path)["counters"]["gpu_copies"])
    """
    mounted = mount(source, options, env=machine)
    assert int(run(PRELUDE + script, source, mounted, env=machine).stdout) == 0


def test_a_full_gpu_evicts_idle_copies_but_not_kept_ones(source, mount, machine, weightfsctl):
    write_sparse(source / "model.safetensors", [200 * MIB] * 3)
    mounted = mount(source, env=machine)
    script = (
        PRELUDE
        + """
    assert list(first_bytes(weightfs.load(sys.argv[1], 0, framework="dlpack"))) == [1, 2, 3]
    """
    )
    weightfsctl("load", mounted, env=machine)
    assert "MemoryError" in run(script, mounted, env=machine, status=1).stderr
    weightfsctl("evict", mounted, env=machine)
    run("weightfs.attach(sys.argv[1], 0, framework='dlpack')", mounted, env=machine)
    run(script, mounted, env=machine)
    assert built().status(mounted)["resident"] == []


@pytest.mark.unsanitized("they spend their time in torch")
def test_the_libraries_models_load_onto_the_gpu(machine, tmp_path):
    """Runs those cases of the other tests that only a torch which sees a GPU has."""
    if need("torch").cuda.is_available():
        pytest.skip("they run on the real GPU")
    if not (runtime := FAKE_DRIVER / "libcudart.so").exists():
        pytest.skip("the fake runtime is built with CUDA 13")
    here = Path(__file__).parent
    files = [here / f"test_package_{name}.py" for name in ("pretrained", "publishing", "urls")]
    options = ["-q", "-prig.fake_kernels", "-pno:cacheprovider", f"--basetemp={tmp_path}/t"]
    variables = {"LD_PRELOAD": str(runtime), "USE_HUB_KERNELS": "0", "WFS_FAKE_GPUS": "1"}
    variables["WFS_FAKE_MEMORY"] = str(8 << 30)  # transformers leaves 1.2 GiB free
    script = "import pytest; sys.exit(pytest.main(sys.argv[1:]))"
    done = run(script, *options, "-k", "cuda and not _hub", *files, env=machine | variables)
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 20
