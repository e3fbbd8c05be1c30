"""attach, status, evict and from_pretrained on the CPU."""

import errno
import gc
import os
import warnings

import pytest
from package import assert_same, built, eventually, holders, logits, need, run, sample, save_model

weightfs = built()
torch = need("torch")
reference = need("safetensors.torch")
Auto = need("transformers").AutoModelForCausalLM


def lies_in_a_resident_copy(tensor):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:" in line]
    return any(int(low, 16) <= tensor.data_ptr() < int(high, 16) for low, high in spans)


@pytest.fixture(params=["plain", "mounted"])
def served(request):
    """Gives the path under which a directory is shared."""
    return request.getfixturevalue("mount") if request.param == "mounted" else lambda path: path


def test_attached_tensors_are_copy_on_write_and_hold_one_lease(source, served):
    expected = sample()
    reference.save_file(expected, source / "model.safetensors")
    mounted = served(source)
    tensors = weightfs.attach(mounted)
    assert_same(tensors, expected)
    last = tensors["a.f32"].zero_()
    assert_same(weightfs.attach(mounted), expected)
    assert weightfs.status(mounted)["counters"]["loads"] == 1
    del tensors
    eventually(lambda: holders(mounted) == [os.getpid()])
    with pytest.raises(OSError, match=str(os.getpid())) as raised:
        weightfs.evict(mounted)
    assert raised.value.errno == errno.EBUSY
    assert weightfs.evict(mounted, all=True) == 0
    del last
    eventually(lambda: holders(mounted) == [])
    assert weightfs.evict(mounted, "cpu") > 0
    assert weightfs.status(mounted)["resident"] == []


def test_every_checkpoint_of_the_corpus_attaches_as_it_loads(corpus):
    compared = 0
    for path in sorted(p for p in (corpus / "files").rglob("*") if p.is_file()):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                loaded = weightfs.load(path)
            except (OSError, ValueError, TypeError):
                continue
            assert_same(weightfs.attach(path), loaded)
        compared += 1
    assert compared > 20 and weightfs.evict(all=True) > 0


def test_a_process_that_reaps_no_child_starts_the_service(source):
    reference.save_file({"x": torch.ones(3)}, source / "model.safetensors")
    script = """
    import os, signal
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.close(0), os.close(2)
    held = weightfs.attach(sys.argv[1], framework="numpy")
    assert held["x"].sum() == 3 and weightfs.status()["resident"][0]["holders"]
    """
    run(script, source)


def test_what_cannot_fit_is_a_memory_error(source, mount):
    reference.save_file({"x": torch.zeros(1 << 20)}, source / "model.safetensors")
    with pytest.raises(MemoryError, match="headroom"):
        weightfs.attach(mount(source, "host_limit=1M"))


def test_a_real_model_gives_the_same_logits_loaded_and_shared(hub_model, served):
    snapshot = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    expected = logits(Auto.from_pretrained(snapshot))
    model = weightfs.from_pretrained(Auto, snapshot)
    assert torch.equal(logits(model), expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert all(p.requires_grad for p in model.parameters())

    mounted = served(snapshot.parents[1])
    model = weightfs.from_pretrained(Auto, mounted, shared=True)
    assert torch.equal(logits(model), expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert all(lies_in_a_resident_copy(p) and not p.requires_grad for p in model.parameters())
    del model
    gc.collect()
    eventually(lambda: holders(mounted) == [])


def test_only_a_shared_model_can_be_read_only(source):
    with pytest.raises(ValueError, match="writable=False needs shared=True"):
        weightfs.from_pretrained(Auto, source, writable=False)


def test_arguments_reach_the_config_and_the_model(source):
    save_model(source, "llama")
    (source / "generation_config.json").write_text('{"max_new_tokens": 3}')
    arguments = {"dtype": torch.bfloat16, "attn_implementation": "eager", "rms_norm_eps": 0.5}
    own = Auto.from_pretrained(source, **arguments)
    for cls in (Auto, type(own)):
        model = weightfs.from_pretrained(cls, source, **arguments)
        assert torch.equal(logits(model), logits(own))
        assert model.config._attn_implementation == "eager"
        assert model.generation_config.max_new_tokens == 3
        assert model.name_or_path == str(source)


def test_a_missing_config_is_named(source):
    (save_model(source, "llama") / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        weightfs.from_pretrained(Auto, source)
