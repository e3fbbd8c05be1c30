"""Checkpoints that are made from several others, read from a URL."""

import pytest
from derivations import load
from package import assert_same, need

need("torch")
import operands  # noqa: E402
import safetensors.torch  # noqa: E402
from test_formats_by_url import publish  # noqa: E402


@pytest.fixture(params=["hf", "s3", "web"])
def root(request, server):
    return {"hf": "hf://org/model", "s3": "s3://bucket", "web": f"{server.url}/web"}[request.param]


def test_an_average_with_merged_adapters(server, tmp_path, root):
    expected = operands.write_combined(tmp_path / "top")
    publish(server, tmp_path / "top")
    assert_same(load(f"{root}/combined/model.safetensors.derive.json"), expected)


def test_only_the_difference_travels_once_its_base_is_cached(server, weightfsctl, tmp_path, root):
    top = tmp_path / "top"
    expected = operands.write_step(top, 400_000)
    weightfsctl("pack", top / "tuned", top / "step", "--base", top / "base")
    publish(server, top)
    load(f"{root}/base/model.safetensors")
    known = len(server.reads)
    url = f"{root}/step/model.safetensors.packed"
    assert_same(load(url), expected)
    assert server.reads[known:] and all("/step/" in read.path for read in server.reads[known:])
    weightfsctl("unpack", url, tmp_path / "out")
    assert_same(load(tmp_path / "out"), expected)


def test_a_difference_is_fetched_with_its_base_and_stays_in_its_store(
    server, weightfsctl, tmp_path
):
    top = tmp_path / "top"
    expected = operands.write_step(top)
    weightfsctl("pack", top / "tuned", top / "step", "--base", top / "base")
    publish(server, top)
    assert_same(load(weightfsctl("fetch", "s3://bucket/step").stdout.rstrip("\n")), expected)
    server.files["step/weightfs-base.txt"] = bytes(top / "base")
    assert "the base that it names" in weightfsctl("ls", "s3://bucket/step", status=1).stderr


def test_both_are_in_a_mount_of_a_url(server, weightfsctl, tmp_path, mount):
    top = tmp_path / "top"
    expected = {"combined": operands.write_combined(top), "step": operands.write_step(top)}
    weightfsctl("pack", top / "tuned", top / "step", "--base", top / "base")
    publish(server, top)
    mounted = mount("s3://bucket")
    for name, tensors in expected.items():
        # load_file would hold the interpreter's lock, which the server needs.
        content = (mounted / "aligned" / name / "model.safetensors").read_bytes()
        assert_same(safetensors.torch.load(content), tensors)
