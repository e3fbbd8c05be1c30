"""Directories at URLs on loopback, for the tests outside tests/remote."""

import os
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).resolve().parents[1] / "remote"))
import stores

HUB, BUCKET = "hf://org/model", "s3://bucket"


class Store(stores.Server):
    def is_large(self, name):
        return True

    def show(self, directory):
        files = (path for path in directory.rglob("*") if path.is_file())
        self.files = {str(path.relative_to(directory)): path.read_bytes() for path in files}
        self.requests.clear()

    @property
    def size(self):
        return sum(map(len, self.files.values()))


@pytest.fixture
def store(monkeypatch, tmp_path):
    """What it shows is at HUB, at BUCKET, and under its own /web/. The caches are empty."""
    server = Store()
    for name in list(os.environ):
        if name.startswith(("AWS_", "HF_", "HUGGING", "WEIGHTFS_CACHE")) or "proxy" in name.lower():
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    yield server
    server.stop()
