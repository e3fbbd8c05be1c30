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

weightfs = built()


def cold(path):
    stwriter.write(path, {"w": stwriter.tensor(shape=(1 << 20,))})
    drop_cache(path)
    if cached_fraction(path):
        pytest.skip("the temporary directory is in memory")
    return path


def read_by(start, *files):
    """Whether the end of each file is read, which no look at its header does."""
    start()
    for thread in threading.enumerate():
        if thread.name == "weightfs-prefetch":
            thread.join()
    found = [cached_fraction(file) > 0.6 for file in files]
    for file in files:
        drop_cache(file)
    return found


def test_it_reads_each_model_and_warns_of_one_that_it_cannot(tmp_path):
    first, second = (cold(tmp_path / name / "model.safetensors") for name in "ab")
    with pytest.warns(RuntimeWarning, match="absent: No such file"):
        paths = first.parent, tmp_path / "absent", bytes(second)
        assert read_by(lambda: weightfs.prefetch(*paths), first, second) == [True, True]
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
        return read_by(lambda: start_vllm(arguments), *files)

    assert vllm(draft={"model": tmp_path / "draft"}) == [True, False, False, True]
    assert vllm(revision="c2") == [False, False, True, False]
    assert vllm("org/absent") == [False] * 4
    settings = types.SimpleNamespace(model_path="org/name", revision="c2", download_dir=tmp_path)
    settings.speculative_draft_model_path = tmp_path / "draft"
    settings.speculative_draft_model_revision = None
    assert read_by(lambda: start_sglang(settings), *files) == [False, True, False, True]
