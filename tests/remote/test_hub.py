"""hf:// against a small imitation of the Hub, and against the real one."""

import errno
import json

import pytest
from stores import COMMIT, Reply

URL = "hf://org/model"
MIB = 1 << 20


@pytest.fixture
def cdn(server, servers, small):
    other = servers()
    server.files = other.files = {"config.json": b"{}", "sub dir/é+.bin": small, "model.bin": small}
    server.cdn = other.url
    return other


pytestmark = pytest.mark.usefixtures("cdn")


def test_a_paged_tree_is_pinned_to_its_commit(server, reader, small):
    server.page_size = 1
    started = reader(URL)
    assert started.path == f"{URL}@{COMMIT}"
    assert started.names() == ["config.json", "model.bin", "sub dir/"]
    started.load(b"{}", "config.json").load(small, "sub dir/é+.bin")
    assert [request.path for request in server.requests if "main" in request.path] == [
        "/api/models/org/model/revision/main"
    ]


@pytest.mark.parametrize("revision", ["refs/pr/7", "a%2Fb", COMMIT])
def test_revisions(reader, revision):
    started = reader(f"hf://models/org/model@{revision}/sub dir/")
    assert started.path == f"{URL}@{COMMIT}/sub dir"
    assert started.names() == ["é+.bin"]


@pytest.mark.parametrize("url", ["hf://gpt2", "hf://../x", "hf://a/b@", "hf://a/b@..%2Fx", "hf://"])
def test_a_malformed_url_asks_nothing(server, refusal, url):
    assert refusal(url).errno == errno.EINVAL
    assert not server.requests


@pytest.mark.parametrize("place", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "file", "disabled"])
def test_the_token_goes_to_the_endpoint_alone(server, cdn, reader, small, tmp_path, place):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    env = {
        "file": {"HF_HOME": str(tmp_path)},
        "disabled": {"HF_TOKEN": "secret", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "True"},
    }.get(place, {place: "secret"})
    reader(URL, **env).load(small, "model.bin").load(b"{}", "config.json")
    sent = {request.headers.get("Authorization") for request in server.requests}
    assert sent == {None if place == "disabled" else "Bearer secret"}
    assert {request.headers.get("Authorization") for request in cdn.requests} == {None}


def test_the_token_does_not_follow_a_small_files_redirect(server, cdn, reader):
    def fault(request, reply):
        if reply.status == 307:
            reply.headers["Location"] = f"{cdn.url}/web/config.json"

    server.fault = fault
    reader(URL, HF_TOKEN="secret").load(b"{}", "config.json")
    assert [request.headers.get("Authorization") for request in cdn.requests] == [None]


def test_an_expired_address_is_asked_for_once_more(server, cdn, reader, large):
    server.files["model.bin"] = large
    started = reader(f"{URL}/model.bin")
    started("open")
    started.expect(large, 0, 10)
    server.signature = cdn.signature = "second-signature"
    started("announce", 0, len(large))
    started.expect(large)
    resolved = [request for request in server.requests if "/resolve/" in request.path]
    assert [(request.method, request.range) for request in resolved] == [("HEAD", None)] * 2


def test_an_address_that_is_always_refused(cdn, reader):
    cdn.signature = "another"
    started = reader(f"{URL}/model.bin")
    started("open")
    message = str(started.refusal("read", 0, 1))
    assert "forbids access" in message
    assert "signature" not in message


@pytest.mark.parametrize(
    ("status", "code", "token", "message"),
    [
        (401, "GatedRepo", "", "gated; ask for access on its page at the Hub, and set HF_TOKEN"),
        (403, "GatedRepo", "secret", "gated"),
        (401, None, "", "no such repository, or it is private"),
        (404, "RepoNotFound", "secret", "no such repository, or it is private"),
        (401, None, "secret", "does not accept your token"),
        (404, "RevisionNotFound", "", "no revision 'main'"),
        (200, None, "", "not the Hub's"),
    ],
)
def test_a_refusal_says_which(server, refusal, status, code, token, message):
    server.fault = lambda *_: Reply(status, b"secret", {"X-Error-Code": code})
    text = str(refusal(URL, HF_TOKEN=token))
    assert text.startswith(f"{URL}: ")
    assert message in text
    assert "secret" not in text


def test_a_second_start_checks_the_revision_and_offline_not_even_that(server, cdn, reader, small):
    reader(URL).load(small, "model.bin").close()
    server.requests.clear()
    cdn.requests.clear()
    reader(URL).load(small, "model.bin")
    assert len(server.requests) == 1
    offline = reader(URL, HF_HUB_OFFLINE="1").load(small, "model.bin")
    offline("open", "config.json")
    assert "HF_HUB_OFFLINE" in str(offline.refusal("read", 0, 1))
    assert (len(server.requests), cdn.requests) == (1, [])


def test_a_new_commit_brings_only_what_has_changed(server, cdn, reader, small):
    reader(URL).load(small, "model.bin").load(b"{}", "config.json").close()
    cdn.requests.clear()
    server.commit = "d1" * 20
    server.files["config.json"] = b"[]"
    reader(URL).load(small, "model.bin").load(b"[]", "config.json")
    assert not cdn.requests


def test_what_the_hubs_cache_has_is_not_fetched(server, cdn, reader, small, tmp_path):
    blob = tmp_path / "hub/models--org--model/blobs" / server.sha256("model.bin")
    blob.parent.mkdir(parents=True)
    blob.write_bytes(small)
    reader(URL, HF_HUB_CACHE=str(tmp_path / "hub")).load(small, "model.bin")
    assert not cdn.requests
    blob.write_bytes(small[:-1])
    reader(URL, HF_HUB_CACHE=str(tmp_path / "hub")).load(small, "model.bin")
    assert cdn.reads


def test_offline_the_hubs_snapshot_stands_for_the_repository(server, reader, refusal, tmp_path):
    assert "not in the cache, and HF_HUB_OFFLINE" in str(refusal(URL, HF_HUB_OFFLINE="1"))
    repository = tmp_path / "cache/huggingface/hub/models--org--model"
    (repository / "snapshots" / COMMIT).mkdir(parents=True)
    (repository / "snapshots" / COMMIT / "config.json").write_bytes(b"{}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    reader(URL, HF_HUB_OFFLINE="1").load(b"{}", "config.json")
    assert not server.requests


def test_a_damaged_listing_in_the_cache_is_asked_for_again(reader, cache):
    reader(URL).close()
    for path in cache.glob("*.document"):
        path.write_bytes(path.read_bytes().replace(b"model.bin", b"other.bin"))
    assert "model.bin" in reader(URL).names()


def test_a_listing_leads_nowhere_else(server, cdn, reader, tmp_path):
    """Neither by its link, nor by a path or a hash."""
    entries = [
        {"type": "file", "path": "../../outside", "size": 2, "oid": "0" * 40},
        {"type": "file", "path": "config.json", "size": 2, "oid": "../../outside"},
    ]
    (tmp_path / "hub/models--org--model/blobs").mkdir(parents=True)
    (tmp_path / "hub/outside").write_bytes(b"no")

    def fault(request, reply):
        if "/tree/" in request.path and "cursor" not in request.query:
            link = f'<{cdn.url}/web/x?cursor=9>; rel="next"'
            return Reply(200, json.dumps(entries).encode(), {"Link": link})
        return None

    server.fault = fault
    started = reader(URL, HF_HUB_CACHE=str(tmp_path / "hub")).load(b"{}", "config.json")
    assert started.names() == ["config.json"]
    assert not cdn.requests


def test_an_answer_has_a_limit(server, refusal):
    server.fault = lambda *_: Reply(200, b" " * (17 * MIB))
    assert "longer than the limit of 16" in str(refusal(URL))


def test_the_real_hub(reader, hub_model, outer_environment, monkeypatch, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    with monkeypatch.context() as outside:
        outside.setattr("os.environ", outer_environment)
        snapshot = hub_model(name)
    env = outer_environment | {
        "HF_ENDPOINT": outer_environment.get("HF_ENDPOINT", ""),
        "HF_HUB_CACHE": str(tmp_path / "empty"),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }
    started = reader(f"hf://{name}", **env)
    assert {"config.json", "model.safetensors", "1_Pooling/"} <= set(started.names())
    started.load((snapshot / "config.json").read_bytes(), "config.json")
    weights = (snapshot / "model.safetensors").read_bytes()
    assert started("open", "model.safetensors") == f"{len(weights)} remote"
    started.expect(weights, 50 * MIB + 1, 52 * MIB)
