"""--load-format weightfs beside vLLM's default loader."""

import subprocess
import sys
from importlib.metadata import version

import pytest
import weightfs
from loading import ENVIRONMENT, load, moved
from urls import BUCKET, HUB

OURS = {"load_format": "weightfs"}
SHARED = OURS | {"model_loader_extra_config": {"shared": True}}
HUB_ID = "distilbert/distilgpt2"
FOR_RELOADING = {":_ckpt_modules", ":_ckpt_owner", ":_ckpt_param_names", ":_required_params"}


def as_shared(outcome):
    """The state without vLLM's records for reloading in place, which a shared model lacks."""
    return {name: value for name, value in outcome["state"].items() if name not in FOR_RELOADING}


def test_each_model_loads_as_with_the_default_loader(models):
    cases = [{"model": m} for m in (models.dense, models.tied, models.experts, models.fp8)]
    loads = [case | how for case in cases for how in ({}, OURS)]
    ((*outcomes, control),) = load("vllm", *loads, cases[0] | {"load_format": "dummy"})
    for default, ours in zip(outcomes[::2], outcomes[1::2], strict=True):
        assert ours["state"] == default["state"] and moved(ours) > 0.999
    assert [outcome["ahead"] for outcome in outcomes[:2]] == [[], [str(models.dense)]]
    assert control["state"] != outcomes[0]["state"]


def test_a_hub_id_loads_as_with_the_default_loader():
    case = {"model": HUB_ID, "dtype": "float32"}
    ((default, ours),) = load("vllm", case, case | OURS)
    assert ours["state"] == default["state"]
    assert 0.44 < moved(ours) < 0.45, "the rest is transposed matrices, and masks that vLLM skips"


def test_a_cast_and_a_packed_model_load_as_with_the_default_loader(models, packed):
    cast = {"model": models.dense, "dtype": "float16"}
    (outcomes,) = load("vllm", cast, cast | OURS, {"model": models.dense}, {"model": packed} | OURS)
    assert outcomes[0]["state"] == outcomes[1]["state"] != outcomes[2]["state"]
    assert outcomes[2]["state"] == outcomes[3]["state"] and moved(outcomes[3]) == 1


def test_a_rank_moves_only_its_own_part(models):
    cases = [{"model": models.dense}, {"model": models.experts}]
    ranks = load("vllm", *(case | how for case in cases for how in ({}, OURS, SHARED)), ranks=2)
    for outcomes in ranks:
        for default, ours, shared in (outcomes[:3], outcomes[3:]):
            assert default["state"] == ours["state"] and as_shared(default) == shared["state"]
            assert 0.5 <= moved(ours) < 0.502
            assert 1 <= ours["read"] / ours["size"] < 1.05, "as the kernel counts"
    assert ranks[0][1]["state"] != ranks[1][1]["state"]
    assert len(weightfs.status()["resident"]) == 4


def test_a_url_loads_as_its_files_do(models, store):
    store.show(models.dense)
    index = f"{store.url}/web/model.safetensors.index.json"
    urls = [{"model": HUB, "revision": "a/b"}, {"model": BUCKET}, {"model": index}]
    more = [SHARED | urls[1], SHARED | urls[1], OURS | urls[1] | {"download_dir": "elsewhere"}]
    ((default, *remote, built, attached, refused),) = load(
        "vllm", {"model": models.dense}, *(url | OURS for url in urls), *more
    )
    for url, ours in zip(urls, remote, strict=True):
        assert ours["state"] == default["state"] and moved(ours) == 1
        assert ours["served"] == url["model"]
    assert built["state"] == attached["state"] == as_shared(default)
    assert "copied none" in attached["log"]
    assert "--download-dir does not work with a URL" in refused["error"]


def test_a_rank_fetches_only_its_own_rows(models, store, monkeypatch):
    monkeypatch.setenv("WEIGHTFS_CACHE_LIMIT", "0")
    store.show(models.wide)
    for default, ours in load("vllm", {"model": models.wide}, {"model": BUCKET} | OURS, ranks=2):
        assert ours["state"] == default["state"]
    assert store.size < store.bytes_asked < 1.35 * store.size


def test_a_later_server_copies_nothing_and_counts_what_it_shares(models):
    cases = [
        {"model": m} for m in (models.dense, models.tuned, models.tied, models.experts, models.fp8)
    ]
    (first,) = load("vllm", *(case | how for case in cases for how in (SHARED, {})))
    (later,) = load("vllm", *(case | SHARED | {"gpu_memory_utilization": 0.3} for case in cases))
    for builder, default, attached in zip(first[::2], first[1::2], later, strict=True):
        assert builder["state"] == as_shared(default) == attached["state"]
        assert "published" in builder["log"] and "copied none" in attached["log"]
        assert builder["counted"] == 0 and attached["counted"] >= attached["size"]
        assert builder["shared"] == attached["shared"] > 0.99 * attached["size"]
    assert later[0]["state"] != later[1]["state"]


def test_servers_share_unless_they_differ_in_what_could_shape_the_weights(models, monkeypatch):
    usual = SHARED | {"model": models.dense}
    replica = {
        "served_model_name": "other",
        "master_port": 29999,
        "data_parallel_rpc_port": 29998,
        "kv_cache_memory_bytes": 1 << 26,
    }
    others = [
        {"amendments": {"parallel_config.dcp_q_replicate": True}},
        {"amendments": {"engram_config": {"cpu_offload": True}}},
        {"amendments": {"cache_config.of_a_later_version": 1}},
        {"hf_overrides": {"rms_norm_eps": 0.5}},
    ]
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    (first,) = load("vllm", usual, *(usual | other for other in others))
    assert all("published" in outcome["log"] for outcome in first)
    monkeypatch.setenv("PYTHONHASHSEED", "2")
    monkeypatch.setenv("VLLM_PORT", "29997")
    (later,) = load("vllm", *(usual | other | replica for other in reversed([{}, *others])))
    assert all("copied none" in outcome["log"] for outcome in later)


def test_what_cannot_be_honoured_is_refused_at_the_start(models):
    refusals = {
        "sleep mode frees": SHARED | {"enable_sleep_mode": True},
        "weight updates": SHARED | {"weight_transfer_config": {"backend": "ipc"}},
        "offloading": SHARED | {"cpu_offload_gb": 1},
        "true or false": OURS | {"model_loader_extra_config": {"shared": "yes"}},
        "Unexpected": OURS | {"model_loader_extra_config": {"shard": True}},
    }
    (outcomes,) = load("vllm", *(how | {"model": models.dense} for how in refusals.values()))
    for words, outcome in zip(refusals, outcomes, strict=True):
        assert words in outcome["error"]


def test_reloading_in_place_is_refused(models, monkeypatch):
    if "VLLM_RELOAD_MODE" not in pytest.importorskip("vllm.envs").environment_variables:
        pytest.skip("this vLLM has no modes of reloading")
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    ((outcome,),) = load("vllm", SHARED | {"model": models.dense})
    assert "VLLM_RELOAD_MODE=direct writes to the weights" in outcome["error"]


def test_state_that_cannot_be_passed_on_is_refused_with_the_versions(models, monkeypatch):
    monkeypatch.setenv("KERNELS_KEEP_CLOSURES", "1")
    ((outcome,),) = load("vllm", SHARED | {"model": models.dense})
    assert "it cannot be shared" in outcome["error"]
    assert f"This is vLLM {version('vllm')}, and sharing was tested with" in outcome["error"]
    assert not weightfs.status()["resident"]


@pytest.mark.parametrize("later", ["", "import vllm.model_executor.model_loader"])
def test_a_server_that_does_not_use_it_imports_nothing_for_it(later, monkeypatch):
    script = f"""
import sys, vllm.engine.arg_utils, vllm.plugins
before = set(sys.modules)
vllm.plugins.load_general_plugins()
assert "weightfs._integrations.plugins" in sys.modules
assert "vllm.model_executor.model_loader" not in set(sys.modules) - before
{later}
assert "weightfs._integrations.vllm" not in sys.modules
"""
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    subprocess.run([sys.executable, "-c", script], check=True)
