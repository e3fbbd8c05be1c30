"""Runs `vllm serve` on a GPU, and asks it one question."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import httpx
import tokenizers
import transformers
from loading import ENVIRONMENT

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
        raise AssertionError(self.log.read_text())

    def kill(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


def save_tokenizer(model, count):
    """Its words are the numbers of its tokens."""
    words = tokenizers.models.WordLevel({str(n): n for n in range(count)}, "0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(model)
