"""Checkpoints that are made from several others, read from a URL."""

import pytest
from derivations import load
from package import assert_same, need

need("torch")
import operands  # noqa: E402
from test_formats_by_url import publish  # noqa: E402


@pytest.fixture(params=["hf", "s3", "web"])
def root(request, server):
    return {"hf": "hf://org/model", "s3": "s3://bucket", "web": f"{server.url}/web"}[request.param]


def test_an_average_with_merged_adapters(server, tmp_path, root):
    expected = operands.write_combined(tmp_path / "top")
    publish(server, tmp_path / "top")
    assert_same(load(f"{root}/combined/model.safetensors.derive.json"), expected)
