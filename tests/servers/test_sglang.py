"""--load-format weightfs beside SGLang's default loader."""

from loading import load, moved
from urls import BUCKET, HUB

OURS = {"load_format": "weightfs"}


def test_each_model_loads_as_with_the_default_loader(models, packed):
    cases = [{"model_path": m} for m in (models.dense, models.tied, models.experts)]
    loads = [case | how for case in cases for how in ({}, OURS)]
    more = {"model_path": packed} | OURS, cases[0] | {"load_format": "dummy"}
    ((*outcomes, unpacked, control),) = load("sglang", *loads, *more)
    for default, ours in zip(outcomes[::2], outcomes[1::2], strict=True):
        assert ours["state"] == default["state"] and moved(ours) > 0.999
    assert [outcome["ahead"] for outcome in outcomes[:2]] == [[], [str(models.dense)]]
    assert unpacked["state"] == outcomes[0]["state"] != control["state"] and moved(unpacked) == 1


def test_a_rank_moves_only_its_own_part(models):
    case = {"model_path": models.dense}
    first, second = load("sglang", case, case | OURS, ranks=2)
    for default, ours in first, second:
        assert ours["state"] == default["state"] and 0.5 <= moved(ours) < 0.502
    assert first[1]["state"] != second[1]["state"]


def test_a_url_loads_as_its_files_do(models, store):
    store.show(models.dense)
    index = f"{store.url}/web/model.safetensors.index.json"
    urls = [{"model_path": url} | OURS for url in (HUB, BUCKET, index)]
    ((default, *remote),) = load("sglang", {"model_path": models.dense}, *urls)
    for ours in remote:
        assert ours["state"] == default["state"] and moved(ours) == 1
    assert remote[0]["served"] == "org/model"
