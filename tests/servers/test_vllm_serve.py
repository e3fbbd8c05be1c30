"""`vllm serve` itself on a GPU, with its engine in a process of its own."""

import pytest
import torch
import weightfs
from conftest import SIZES, save
from urls import BUCKET, HUB
from vllm_serve import Server, save_tokenizer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")

OURS = ["--load-format", "weightfs"]
SHARED = [*OURS, "--model-loader-extra-config", '{"shared": true}']


@pytest.fixture
def model(tmp_path):
    model = save(tmp_path / "model", "mixtral", num_local_experts=4)
    save_tokenizer(model, SIZES["vocab_size"])
    return model


@pytest.fixture
def serve(model, tmp_path):
    servers = []

    def start(arguments, model=model):
        servers.append(Server(model, tmp_path / str(len(servers)), arguments))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


def test_replicas_and_a_restart_answer_as_the_default_loader_does(serve):
    default, ours, *replicas = map(serve, [[], OURS, SHARED, SHARED])
    expected = default.answer()
    assert expected["tokens"]
    assert [server.answer() for server in (ours, *replicas)] == [expected] * 3
    assert "weightfs moved" in ours.log.read_text()
    assert sorted("copied none" in server.log.read_text() for server in replicas) == [False, True]
    (copy,) = weightfs.status()["resident"]
    holders = {holder["pid"] for holder in copy["holders"]}
    assert len(holders) == 2 and holders.isdisjoint(server.process.pid for server in replicas)
    for server in replicas:
        server.kill()
    restarted = serve(SHARED)
    assert restarted.answer() == expected and "copied none" in restarted.log.read_text()


def test_a_model_at_a_url_answers_as_its_files_do(serve, model, store):
    store.show(model)
    default, *remote = serve([]), serve(OURS, BUCKET), serve(OURS, HUB)
    expected = default.answer()
    assert expected["tokens"]
    for url, server in zip((BUCKET, HUB), remote, strict=True):
        assert server.answer() == expected and "weightfs moved" in server.log.read_text()
        (served,) = server.client.get("http://localhost/v1/models").json()["data"]
        assert served["id"] == url
