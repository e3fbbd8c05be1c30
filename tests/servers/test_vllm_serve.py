"""`vllm serve` itself on a GPU, with its engine in a process of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import httpx
import pytest
import tokenizers
import torch
import transformers
import weightfs
from conftest import SIZES, save
from loading import ENVIRONMENT
from urls import BUCKET, HUB

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")

OURS = ["--load-format", "weightfs"]
SHARED = [*OURS, "--model-loader-extra-config", '{"shared": true}']
# With its size given, the cache does not depend on what the other servers take meanwhile.
SMALL = ["--enforce-eager", "--gpu-memory-utilization", "0.05", "--kv-cache-memory-bytes", "64M"]
QUESTION = {"prompt": "1 50 60", "max_tokens": 12, "temperature": 0, "logprobs": 5}
PATIENCE = 300


class Server:
    def __init__(self, model, home, arguments):
        self.log, socket = home.with_suffix(".log"), str(home.with_suffix(".sock"))
        self.client = httpx.Client(transport=httpx.HTTPTransport(uds=socket), timeout=PATIENCE)
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "--uds", socket, *SMALL, *arguments],
                env=os.environ | ENVIRONMENT | {"VLLM_TARGET_DEVICE": "cuda"},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def answer(self):
        deadline = time.monotonic() + PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.ConnectError):
                reply = self.client.post("http://localhost/v1/completions", json=QUESTION)
                assert reply.is_success, reply.text
                return reply.json()["choices"][0]["logprobs"]
            time.sleep(0.2)
        pytest.fail(self.log.read_text())

    def kill(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


@pytest.fixture
def model(tmp_path):
    model = save(tmp_path / "model", "mixtral", num_local_experts=4)
    words = tokenizers.models.WordLevel({str(n): n for n in range(SIZES["vocab_size"])}, "0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(model)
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
