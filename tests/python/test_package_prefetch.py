"""weightfs.prefetch, and the plug-ins' use of it. test_head_start.py has the reading itself."""

import subprocess
import sys
import threading
import types

import pytest
import sanitizers
import stwriter
from package import built
from rig.models import cached_fraction, drop_cache
from rig.mount import eventually

weightfs = built()


def cold(path):
    stwriter.write(path, {"w": stwriter.tensor(shape=(4 << 20,))})
    drop_cache(path)
    if cached_fraction(path):
        pytest.skip("the temporary directory is in memory")
    return path


def assert_reads(start, files, *numbers):
    """Of FILES, just those with these NUMBERS. It tries again, since pages may be evicted."""

    def has_read():
        for file in files:
            drop_cache(file)
        start()
        for thread in threading.enumerate():
            if thread.name == "weightfs-prefetch":
                thread.join()
        found = {number for number, file in enumerate(files) if cached_fraction(file) == 1}
        assert found <= set(numbers)
        return found == set(numbers)

    eventually(has_read)


def test_it_reads_each_model_and_warns_of_one_that_it_cannot(tmp_path):
    first, second = (cold(tmp_path / name / "model.safetensors") for name in "ab")
    with pytest.warns(RuntimeWarning, match="absent: No such file"):
        paths = first.parent, tmp_path / "absent", bytes(second)
        assert_reads(lambda: weightfs.prefetch(*paths), [first, second], 0, 1)
    for wrong in None, [first], "a\0b":
        with pytest.raises((TypeError, ValueError)):
            weightfs.prefetch(wrong)


def test_it_imports_no_framework_and_a_hung_mount_holds_up_no_exit(faultyfs, source, build):
    cold(source / "model.safetensors")
    (source / "model.safetensors.stall").touch()
    script = """if True:
        import sys, time, weightfs
        thread = weightfs.prefetch(sys.argv[1])
        while "+" not in open(sys.argv[2]).read():
            time.sleep(0.005)
        assert thread.is_alive() and not {"torch", "numpy", "huggingface_hub"} & set(sys.modules)
        weightfs._load.prefetching.ENDING = 0
    """
    arguments = faultyfs.path, source / "model.safetensors.stall"
    environment = sanitizers.for_python(build) | {"PYTHONPATH": str(build / "src/python")}
    command = [sys.executable, "-c", script, *arguments]
    subprocess.run(command, env=environment, check=True, timeout=120)


def test_a_server_reads_the_revision_and_the_files_that_it_will_load(tmp_path):
    from weightfs._integrations.head_start import start_sglang, start_vllm

    repository = tmp_path / "models--org--name"
    files = [
        cold(repository / "snapshots/c1/model.safetensors"),
        cold(repository / "snapshots/c2/model.safetensors"),
        cold(repository / "snapshots/c2/consolidated.safetensors"),
        cold(tmp_path / "draft/model.safetensors"),
    ]
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("c1")

    def vllm(model="org/name", revision=None, draft=None):
        arguments = types.SimpleNamespace(model=model, revision=revision, download_dir=tmp_path)
        arguments.model_loader_extra_config, arguments.speculative_config = {}, draft
        return lambda: start_vllm(arguments)

    assert_reads(vllm(draft={"model": tmp_path / "draft"}), files, 0, 3)
    assert_reads(vllm(revision="c2"), files, 2)
    assert_reads(vllm("org/absent"), files)
    settings = types.SimpleNamespace(model_path="org/name", revision="c2", download_dir=tmp_path)
    settings.speculative_draft_model_path = tmp_path / "draft"
    settings.speculative_draft_model_revision = None
    assert_reads(lambda: start_sglang(settings), files, 1, 3)
