"""What verbose says that a copy has waited for. A busy machine only lengthens a wait."""

import re

from stwriter import tensor, write

NAME = "model.safetensors"


def waits(weightfsctl, path):
    said = weightfsctl("check", "-o", "verbose", path).stderr
    assert "4.0 MiB to host memory in " in said
    return {what: float(seconds) for seconds, what in re.findall(r"(\S+) s for the (\w+)", said)}


def test_a_slow_disk_is_named(weightfsctl, source, faultyfs):
    write(source / NAME, {"w": tensor("U8", (4 << 20,))})
    (source / f"{NAME}.slow").touch()
    found = waits(weightfsctl, faultyfs.path / NAME)
    assert found["disk"] >= 0.01 and found["network"] == 0


def test_a_slow_network_is_named(weightfsctl, source, server):
    server.files[NAME] = write(source / NAME, {"w": tensor("U8", (4 << 20,))}).read_bytes()
    server.fault = lambda request, reply: setattr(reply, "pause", 0.05 * request.is_read)
    found = waits(weightfsctl, f"{server.url}/web/{NAME}")
    assert found["network"] >= 0.01 and found["disk"] == 0


def test_several_models_at_a_url_are_listed(weightfsctl, source, server):
    for name in "a.safetensors", "b.safetensors":
        server.files[name] = write(source / name, {"w": tensor("F16", (8,))}).read_bytes()
    for url in "hf://org/model", "s3://bucket":
        lines = weightfsctl("ls", url).stdout.splitlines()
        assert [line.split()[:5] for line in lines[1:3]] == [
            ["safetensors", "16", "B", "8", "F16"]
        ] * 2
        assert weightfsctl("ls", lines[2].split()[5]).stdout.endswith("1 tensor, 16 B\n")
