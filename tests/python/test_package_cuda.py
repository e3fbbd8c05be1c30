"""The Python package on a real GPU."""

import gc
import os
import re
import subprocess
import sys
import time

import pytest
from package import (
    MIB,
    assert_same,
    built,
    eventually,
    holders,
    logits,
    need,
    run,
    sample,
    save_model,
    write_sparse,
)

weightfs = built()
torch = need("torch")
reference = need("safetensors.torch")

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")
GPU = "cuda:0"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A directory with a checkpoint of three slabs, and its tensors."""
    directory = tmp_path_factory.mktemp("saved")
    generator = torch.Generator().manual_seed(2)
    tensors = sample() | {
        f"large{size}": torch.randn((size, MIB // 4 + 1), generator=generator)
        for size in (40, 130, 260)
    }
    reference.save_file(tensors, directory / "model.safetensors")
    return directory, tensors


@pytest.fixture(params=["plain", "mounted"])
def path(request, saved):
    return saved[0] if request.param == "plain" else request.getfixturevalue("mount")(saved[0]).path


def test_a_forked_worker_does_not_keep_a_released_lease(path, saved):
    tensors = weightfs.attach(path, GPU)
    assert_same(tensors, saved[1])
    loader = iter(
        torch.utils.data.DataLoader(range(9), num_workers=2, multiprocessing_context="fork")
    )
    next(loader)
    del tensors
    eventually(lambda: holders(path) == [])
    assert weightfs.evict(path) > 0 and len(list(loader)) == 8


def lies_in_torchs_memory(tensor):
    segments = torch.cuda.memory_snapshot()
    return any(0 <= tensor.data_ptr() - s["address"] < s["total_size"] for s in segments)


def test_load_iterate_cast_and_slice(path, saved):
    expected = saved[1]
    loaded = weightfs.load(path, GPU)
    assert {str(tensor.device) for tensor in loaded.values()} == {GPU}
    assert_same(loaded, expected)
    assert loaded["a.f32"].fill_(2).sum().item() == 2 * 33 * 7
    assert_same(dict(weightfs.iterate(path, "cuda")), expected)
    slices = {"large130": (1, 5, 1000), "large260": (0, 3, 200)}
    parts = weightfs.load(path, 0, prefix="large", dtype=torch.bfloat16, slices=slices)
    cut = {"large40": ..., "large130": (slice(None), slice(5, 1000)), "large260": slice(3, 200)}
    assert_same(parts, {name: expected[name][part].bfloat16() for name, part in cut.items()})


def test_slabs_give_the_same_tensors(path, saved):
    assert_same(dict(weightfs.iterate(path, GPU, own_storage=False)), saved[1])
    loaded = weightfs.load(path, GPU, own_storage=False)
    assert_same(loaded, saved[1])
    assert not loaded["large40"].untyped_storage().resizable()


def test_a_tensors_storage_can_be_resized(path, saved):
    loaded = weightfs.load(path, GPU)
    assert_same(loaded, saved[1])
    before = torch.cuda.memory_allocated()
    loaded["large40"].untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() <= before - saved[1]["large40"].nbytes


@pytest.mark.parametrize("get", [weightfs.load, weightfs.iterate])
def test_record_stream_keeps_a_tensors_memory_from_being_used_again(saved, get):
    tensor = dict(get(saved[0], GPU, prefix="large"))["large130"]
    expected = saved[1]["large130"]
    expected.to(GPU).max()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        largest = tensor.max()
    tensor.record_stream(side)
    del tensor
    memory = torch.cuda.memory_stats()
    held_back = memory["active_bytes.all.current"] - memory["allocated_bytes.all.current"]
    assert held_back >= expected.nbytes
    torch.full(expected.shape, 99.0, device=GPU)
    side.synchronize()
    assert largest.item() == expected.max().item()


def test_tensors_and_a_models_parameters_pass_to_another_process(source, saved, tmp_path):
    need("transformers")
    (tmp_path / "receiver.py").write_text(
        "def add_up(tensors, sums):\n    sums.put([t.double().sum().item() for t in tensors])\n"
    )
    script = """
    import torch, transformers
    sys.path.append(sys.argv[3])
    from receiver import add_up
    model = weightfs.from_pretrained(transformers.AutoModelForCausalLM, sys.argv[2], 0)
    tensors = [*weightfs.load(sys.argv[1], 0, prefix="a.").values()]
    tensors += [parameter.data for parameter in model.parameters()]
    assert all(tensor.untyped_storage().resizable() for tensor in tensors)
    spawn = torch.multiprocessing.get_context("spawn")
    sums = spawn.Queue()
    child = spawn.Process(target=add_up, args=(tensors, sums))
    child.start()
    assert sums.get(timeout=60) == [tensor.double().sum().item() for tensor in tensors]
    child.join()
    """
    run(script, saved[0], save_model(source, "llama"), tmp_path)


def test_releasing_a_loads_pages_does_not_spoil_a_graph_capture(saved):
    loaded = weightfs.load(saved[0], GPU, options="copy=mapped")["large40"]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        time.sleep(0.3)
        doubled = loaded * 2
        graph.capture_end()
    graph.replay()
    assert torch.equal(doubled.cpu(), saved[1]["large40"] * 2)


def test_the_process_makes_its_own_copies_whatever_a_mounts_options(saved, mount):
    mounted = mount(saved[0], "threads=4")
    assert_same(weightfs.load(mounted, GPU), saved[1])
    counters = weightfs.status(mounted)["counters"]
    assert counters["staged_bytes"] + counters["mapped_bytes"] == 0


@pytest.mark.parametrize("own_storage", [True, False])
def test_memory_goes_back_to_torch_with_the_last_tensor(saved, own_storage):
    gc.collect()
    before = torch.cuda.memory_allocated()
    last = weightfs.load(saved[0], GPU, own_storage=own_storage)["large260"]
    assert last.nbytes <= torch.cuda.memory_allocated() - before < last.nbytes + 4 * MIB
    del last
    assert torch.cuda.memory_allocated() == before


def test_work_queued_on_the_stream_does_not_overwrite_the_load(path, saved):
    expected = {"large40": saved[1]["large40"]}
    weightfs.load(path, GPU, names=expected)
    with torch.cuda.stream(torch.cuda.Stream()):
        earlier = torch.empty(expected["large40"].nbytes, dtype=torch.uint8, device=GPU)
        address = earlier.fill_(1).data_ptr()
        torch.cuda._sleep(10**9)
        earlier.fill_(7)
        del earlier
        loaded = weightfs.load(path, GPU, names=expected)
        assert loaded["large40"].data_ptr() == address
        assert_same(loaded, expected)


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_allocators_without_handles(saved, mount, allocator):
    script = """
    import torch
    expected = weightfs.load(sys.argv[1], prefix="large")
    for path in sys.argv[1:]:
        loaded = weightfs.load(path, "cuda:0", prefix="large")
        assert all(torch.equal(loaded[name].cpu(), tensor) for name, tensor in expected.items())
    """
    run(script, saved[0], mount(saved[0]), env={"PYTORCH_CUDA_ALLOC_CONF": allocator})


def test_attach_shares_one_copy_and_waits_for_kernels_before_letting_go(saved, mount):
    mounted = mount(saved[0])
    tensors = weightfs.attach(mounted, GPU)
    assert_same(tensors, saved[1])
    assert holders(mounted) == [os.getpid()]
    tensors["large260"].max()
    torch.cuda._sleep(10**9)
    largest = tensors["large260"].max()
    del tensors
    assert largest.item() == saved[1]["large260"].max().item()
    eventually(lambda: holders(mounted) == [])
    writer = "weightfs.attach(sys.argv[1], 0)['a.f32'].zero_().cpu()"
    assert "CUDA error" in run(writer, mounted, status=None).stderr
    assert_same(weightfs.attach(mounted, GPU), saved[1])
    assert weightfs.status(mounted)["counters"]["loads"] == 1


def test_a_full_gpu_evicts_idle_copies(source, mount):
    write_sparse(source / "model.safetensors", [256 * MIB] * 8)
    mounted = mount(source)
    weightfs.attach(mounted, GPU)
    eventually(lambda: holders(mounted) == [])
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - 1024 * MIB, dtype=torch.uint8, device=GPU)
    try:
        assert [t[0].item() for t in weightfs.load(mounted, GPU).values()] == list(range(1, 9))
        assert weightfs.status(mounted)["resident"] == []
    finally:
        del ballast
        torch.cuda.empty_cache()


@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_dlpack_reaches_other_libraries(saved, mount, library):
    pytest.importorskip(library.partition(".")[0])
    script = """
    import importlib, numpy
    library = importlib.import_module(sys.argv[2])
    expected = weightfs.load(sys.argv[1], framework="numpy", names=["a.f32"])["a.f32"]
    for get in (weightfs.load, weightfs.attach):
        array = library.from_dlpack(get(sys.argv[1], "cuda:0", framework="dlpack")["a.f32"])
        assert array.tolist() == expected.tolist()
    """
    run(script, mount(saved[0]), library, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})


def test_nccl_with_one_rank(saved, tmp_path):
    script = """
    import torch, torch.distributed as dist
    dist.init_process_group("nccl", "file://" + sys.argv[2], rank=0, world_size=1)
    expected = weightfs.load(sys.argv[1], prefix="large")
    loaded = weightfs.load(sys.argv[1], "cuda:0", prefix="large", group=dist.group.WORLD)
    assert all(torch.equal(loaded[name].cpu(), tensor) for name, tensor in expected.items())
    dist.destroy_process_group()
    """
    run(script, saved[0], tmp_path / "store", env={"NCCL_SOCKET_IFNAME": "lo"})


def test_a_real_model_gives_the_same_logits_loaded_and_shared(hub_model, mount):
    auto = need("transformers").AutoModelForCausalLM
    snapshot = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    mounted = mount(snapshot.parents[1])
    expected = logits(auto.from_pretrained(snapshot, device_map=GPU))
    for path, shared in ((snapshot, False), (mounted, False), (mounted, True)):
        model = weightfs.from_pretrained(auto, path, GPU, shared=shared)
        assert torch.equal(logits(model), expected)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert {lies_in_torchs_memory(p) for p in model.parameters()} == {not shared}

    # Each parameter is as far from one base as its tensor is from the start of the resident copy.
    meta = mounted.meta(f"snapshots/{snapshot.name}/model.safetensors")
    offsets = {tensor["name"]: tensor["layout_offset"] for tensor in meta["tensors"]}
    assert len({p.data_ptr() - offsets[name] for name, p in model.named_parameters()}) == 1
    assert holders(mounted) == [os.getpid()]
    del model
    gc.collect()
    eventually(lambda: holders(mounted) == [])


@pytest.mark.parametrize("tied", [False, True])
def test_a_llama_gives_the_same_logits_loaded_and_shared(source, mount, tied):
    auto = need("transformers").AutoModelForCausalLM
    mounted = mount(save_model(source, "llama", torch.bfloat16, tie_word_embeddings=tied))
    expected = logits(auto.from_pretrained(source, device_map=GPU))
    for path in (source, mounted):
        assert torch.equal(logits(weightfs.from_pretrained(auto, path, GPU)), expected)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = weightfs.from_pretrained(auto, mounted, GPU, shared=True)
    size = sum(parameter.nbytes for parameter in model.parameters())
    assert torch.cuda.max_memory_allocated() - before < size / 4
    assert torch.equal(logits(model), expected)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert not any(parameter.requires_grad for parameter in model.parameters())


def test_a_mixtral_gives_the_same_logits_loaded_and_shared(source, mount):
    auto = need("transformers").AutoModelForCausalLM
    mounted = mount(save_model(source, "mixtral", torch.bfloat16))
    expected = logits(auto.from_pretrained(source, device_map=GPU))
    for arguments in ({"shared": True}, {"shared": True, "allow_copy": True}, {}):
        model = weightfs.from_pretrained(auto, mounted, GPU, **arguments)
        assert torch.equal(logits(model), expected)


STOCK = """
import sys, torch, safetensors, safetensors.torch, transformers
top, weights = sys.argv[1], sys.argv[1] + "/model.safetensors"
found = {
    "load_file": safetensors.torch.load_file(weights, device="cuda"),
    "torch.load": torch.load(top + "/model.pt", mmap=True, map_location="cuda"),
    "device_map": transformers.AutoModel.from_pretrained(top, device_map="cuda").state_dict(),
    "to": transformers.AutoModel.from_pretrained(top).to("cuda").state_dict(),
}
with safetensors.safe_open(weights, "pt", 0) as file:
    found["safe_open"] = {name: file.get_tensor(name) for name in file.keys()}
    found["slice"] = {"rows": file.get_slice("lm_head.weight")[5:]}
changed = safetensors.torch.load_file(weights)
changed["lm_head.weight"][9000] += 1
found["changed"] = {"head": changed["lm_head.weight"].cuda()}
assert all(t.is_cuda for tensors in found.values() for t in tensors.values())
torch.save({how: [(n, t.cpu()) for n, t in ts.items()] for how, ts in found.items()}, sys.argv[2])
"""


def test_stock_programs_get_the_same_tensors_under_run(source, tmp_path, build):
    need("transformers")
    save_model(source, "llama", vocab_size=20_000)
    torch.save(reference.load_file(source / "model.safetensors"), source / "model.pt")
    prefixes = {"plain": [], "run": [build / "src/ctl/weightfsctl", "run", "-v", "--"]}
    programs = [
        subprocess.Popen(
            [*prefix, sys.executable, "-c", STOCK, source, tmp_path / name], stderr=subprocess.PIPE
        )
        for name, prefix in prefixes.items()
    ]
    said = [program.communicate()[1].decode() for program in programs]
    assert [program.returncode for program in programs] == [0, 0], said
    # The embedding and the head three times, and the embedding alone twice.
    assert int(re.search(r"accelerated .* in (\d+) copies", said[1])[1]) >= 8, said[1]
    plain, accelerated = (torch.load(tmp_path / name) for name in prefixes)
    for how, tensors in plain.items():
        assert [name for name, _ in accelerated[how]] == [name for name, _ in tensors]
        assert_same(dict(accelerated[how]), dict(tensors))
