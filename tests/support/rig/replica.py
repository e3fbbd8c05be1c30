"""Runs torch_program.py by itself or under `weightfsctl run`, on a GPU or on the fake runtime."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap

import pytest

from . import fixtures, paths, stock

FAKE_RUNTIME = paths.FAKE_DRIVER.with_name("libcudart.so")
SHARE = "run", "-v", "--share"


class Replica:
    def __init__(self, *command, arguments=()):
        """COMMAND is weightfsctl's, if there is to be one."""
        places = paths.BUILD / "src/python", paths.SUPPORT, os.environ.get("PYTHONPATH")
        variables = {"PYTHONPATH": ":".join(map(str, filter(None, places)))}
        variables["PYTHONFAULTHANDLER"] = "1"
        # Where transformers sees a GPU, it would download kernels.
        variables |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
        if fixtures.FAKE_DRIVER and FAKE_RUNTIME.exists():
            variables |= {"LD_PRELOAD": str(FAKE_RUNTIME), "CUDA_VISIBLE_DEVICES": "0"}
        elif not fixtures.REAL:
            pytest.skip("this needs a GPU, or the fake runtime, which is built with CUDA 13")
        program = [sys.executable, "-m", "rig.torch_program", *arguments]
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self._heard = 0
        self.process = subprocess.Popen(
            [paths.CTL, *command, "--", *program] if command else program,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=os.environ | variables,
        )
        self.pid = self.process.pid

    def send(self, code, **names):
        stock.settle()
        code = code and textwrap.dedent(code)
        request = {"code": code, "names": names, "runtime": os.environ["XDG_RUNTIME_DIR"]}
        print(json.dumps(request, default=str), file=self.process.stdin, flush=True)

    def receive(self):
        line = self.process.stdout.readline()
        assert line, f"it ended with {self.process.wait()}: {self.said()}"
        answer = json.loads(line)
        assert "value" in answer, answer["error"] + self.said()
        return answer["value"]

    def __call__(self, code, **names):
        """The value of the last statement. None for CODE frees all that the program has."""
        self.send(code, **names)
        return self.receive()

    def said(self):
        """Its stderr since the last call."""
        text = os.pread(self._log.fileno(), 1 << 20, self._heard)
        self._heard += len(text)
        return text.decode()

    def end(self):
        self.process.communicate()
        assert self.process.returncode == 0, self.said()
        return self.said()

    def kill(self):
        self.process.kill()
        self.process.communicate()
