"""Requests to a web server that misbehaves: the right bytes, or an error that names the cause."""

import email.utils
import errno
import threading
import time

import pytest
from stores import Reply

MIB = 1 << 20


@pytest.fixture
def url(server, small):
    server.files["a b+c.bin"] = small
    return f"{server.url}/web/a%20b+c.bin"


def opened(reader, url, **env):
    started = reader(url, **env)
    started("open")
    return started


def test_a_file_arrives_on_several_connections_and_each_byte_once(server, reader, large):
    server.files["x"] = large
    server.fail_reads(3, lambda reply: setattr(reply, "pause", 0.002))
    reader(f"{server.url}/web/x").load(large)
    assert server.bytes_asked == len(large)
    assert len({read.connection for read in server.reads}) > 1


def test_an_empty_file(server, reader):
    server.files["x"] = b""
    reader(f"{server.url}/web/x").load(b"")


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504])
def test_a_passing_status_is_retried_on_a_new_connection(server, reader, url, small, status):
    server.fail_reads(2, lambda reply: Reply(status, b"x" * 100))
    opened(reader, url).expect(small, 0, MIB)
    assert len({read.connection for read in server.reads}) == 3


def test_a_cut_answer_is_taken_up_where_it_stopped(server, reader, url, small):
    server.fail_reads(2, lambda reply: setattr(reply, "cut_after", 1000))
    opened(reader, url).expect(small, 0, MIB)
    assert [read.range for read in server.reads] == [(0, MIB), (1000, MIB), (2000, MIB)]


def test_retry_after_is_obeyed(server, reader, url, small):
    server.fail_reads(1, lambda reply: Reply(429, headers={"Retry-After": "1"}))
    began = time.monotonic()
    reader(url).load(small)
    assert time.monotonic() - began >= 1


@pytest.mark.parametrize(
    "headers",
    [
        {"Retry-After": "300"},
        {"Retry-After": email.utils.formatdate(time.time() + 86400, usegmt=True)},
        {"RateLimit": '"api";r=0;t=300'},
    ],
    ids=["seconds", "date", "hub"],
)
def test_a_wait_past_the_deadline_is_not_begun(server, refusal, url, headers):
    server.fault = lambda *_: Reply(429, headers=headers)
    assert "HTTP 429, and the server asks for a wait" in str(refusal(url))
    assert len(server.requests) == 1


def test_retries_back_off_and_end_at_the_deadline(server, refusal, url):
    server.fault = lambda *_: Reply(503)
    assert "gave up after 1 s: HTTP 503" in str(refusal(url, WEIGHTFS_NETWORK_TIMEOUT="1"))
    assert 2 <= len(server.requests) <= 8


@pytest.fixture
def hedging(monkeypatch):
    monkeypatch.delenv("WEIGHTFS_NO_HEDGING")


@pytest.mark.usefixtures("hedging")
@pytest.mark.parametrize(
    ("fault", "value", "rest"), [("stalls", True, 0), ("stall_after", MIB // 2, MIB // 2)]
)
def test_a_stalled_request_is_asked_again(server, reader, url, small, fault, value, rest):
    server.fail_reads(1, lambda reply: setattr(reply, fault, value))
    opened(reader, url).expect(small, 0, MIB)
    assert [read.range for read in server.reads[:2]] == [(0, MIB), (rest, MIB)]


def test_without_hedging_a_stalled_request_is_waited_for(server, reader, url, small):
    server.fail_reads(1, lambda reply: setattr(reply, "stalls", True))
    started = opened(reader, url)
    threading.Timer(1.5, server.released.set).start()
    started.expect(small, 0, MIB)
    assert len(server.reads) == 1


@pytest.mark.usefixtures("hedging")
def test_a_trickling_request_is_asked_again(server, reader, large):
    server.files["x"] = large
    started = opened(reader, f"{server.url}/web/x")
    started.expect(large, 0, 8 * MIB)
    server.requests.clear()
    server.fail_reads(1, lambda reply: setattr(reply, "pause", 0.15))
    started("announce", 8 * MIB, 8 * MIB)
    started.expect(large, 8 * MIB, 16 * MIB)
    assert len(server.reads) > 1


def test_an_interrupt_ends_a_wait_and_the_next_read_works(server, reader, url, small):
    server.fail_reads(100, lambda reply: setattr(reply, "stalls", True))
    started = opened(reader, url)
    started("interrupt", 50)
    assert started.refusal("read", 0, 10).errno == errno.ECANCELED
    started("interrupt", 0)
    server.released.set()
    started.expect(small)


@pytest.mark.parametrize(
    ("header", "value", "message"),
    [
        ("Content-Range", f"bytes 1-{MIB}/{MIB + 77}", "other bytes"),
        ("Content-Range", None, "other bytes"),
        ("Content-Range", f"bytes 0-{MIB - 1}/*", "other bytes"),
        ("Content-Range", f"bytes 0-9/{MIB + 77}", "disagree"),
        ("Content-Range", f"bytes 0-{MIB - 1}/{2 * MIB}", "replaced"),
        ("ETag", '"another"', "replaced"),
        ("ETag", None, "replaced"),
        ("Content-Encoding", "gzip", "Content-Encoding gzip"),
        ("Padding", "x" * 70000, "longer than the limit"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_doubtful_answer_gives_no_byte(server, reader, url, header, value, message):
    server.fail_reads(1, lambda reply: reply.headers.update({header: value}))
    assert message in str(opened(reader, url).refusal("read", 0, MIB))


def test_a_replaced_file_is_an_error_and_the_next_load_has_the_new_one(server, reader, url, small):
    started = opened(reader, url)
    started.expect(small, 0, 100)
    started("check")
    server.files["a b+c.bin"] = small[::-1]
    assert started.refusal("read", 0, len(small)).errno == errno.ESTALE
    assert started.refusal("check").errno == errno.ESTALE
    reader(url).load(small[::-1])


def test_a_server_that_ignores_range(server, reader, small, large):
    server.files = {"small": small, "large": large}
    server.fault = lambda request, _: Reply(200, server.files[request.path[5:]], {"ETag": '"1"'})
    opened(reader, f"{server.url}/web/small").expect(small, 600000, 600100)
    refused = opened(reader, f"{server.url}/web/large").refusal("read", 0, 1)
    assert "ignores Range" in str(refused)


def test_without_an_etag_a_past_date_is_the_version(server, reader, refusal, url, small):
    headers = {"ETag": 'W/"weak"'}
    server.fault = lambda _, reply: reply.headers.update(headers)
    assert "neither an ETag" in str(refusal(url))
    headers["Last-Modified"] = "Wed, 01 May 2024 12:00:00 GMT"
    started = opened(reader, url)
    started.expect(small, 0, 100)
    headers["Last-Modified"] = "Wed, 01 May 2024 12:00:01 GMT"
    assert started.refusal("read", 0, len(small)).errno == errno.ESTALE


def test_a_password_stays_with_its_origin(server, servers, reader, url, small):
    other = servers()
    other.files["x"] = small
    targets = {"/web/a b+c.bin": "../here", "/here": f"{other.url}/web/x"}
    server.fault = lambda request, _: Reply(302, headers={"Location": targets[request.path]})
    reader(url.replace("//", "//user:secret@")).load(small)
    assert all("Authorization" in request.headers for request in server.requests)
    assert not any("Authorization" in request.headers for request in other.requests)


@pytest.mark.parametrize(
    ("location", "message"), [("/web/again", "more than 10 times"), ("file:///nothing", "no HTTP")]
)
def test_redirects_that_are_not_followed(server, refusal, url, location, message):
    server.fault = lambda *_: Reply(302, headers={"Location": location})
    assert message in str(refusal(url))


def test_tls_is_verified_and_never_given_up(server, servers, certificate, reader, refusal, small):
    path, context = certificate
    secure = servers(context)
    secure.files["x"] = server.files["x"] = small
    url = f"{secure.url}/web/x"
    assert "cannot verify the certificate of 127.0.0.1" in str(refusal(url))
    assert "cannot verify" in str(
        refusal(url.replace("127.0.0.1", "localhost"), SSL_CERT_FILE=path)
    )
    reader(url, SSL_CERT_FILE=path).load(small)
    secure.fault = lambda *_: Reply(302, headers={"Location": f"{server.url}/web/x"})
    assert "from https to http" in str(refusal(url, SSL_CERT_FILE=path))
    assert not server.requests


def test_a_proxy_is_used_unless_the_host_is_exempt(server, servers, reader, url, small):
    proxy = servers()
    proxy.files = server.files
    reader(url, http_proxy=proxy.url).load(small)
    assert proxy.reads and not server.requests
    opened(reader, url, http_proxy=proxy.url, no_proxy="127.0.0.1")
    assert server.requests


@pytest.mark.parametrize("status", [403, 404, 418])
def test_no_secret_is_shown(server, reader, refusal, url, small, cache, status):
    signed = url.replace("//", "//user:secret@") + "?signature=secret"
    started = reader(signed).load(small)
    assert started.path == f"{server.url}/web/a b+c.bin"
    assert server.reads[0].query == {"signature": "secret"}
    assert not list(cache.glob("*secret*"))
    server.fault = lambda *_: Reply(status, b"secret")
    message = str(refusal(signed))
    assert message.startswith(started.path)
    assert f"HTTP {status}" in message
    assert "secret" not in message


@pytest.mark.parametrize(
    "start", ["hf://user:secret@", "s3://user:secret@", "http://user:secret/@"]
)
def test_a_malformed_urls_password_is_not_shown(refusal, start):
    refused = refusal(f"{start}127.0.0.1/x")
    assert refused.errno == errno.EINVAL
    assert "secret" not in str(refused)


def test_a_url_may_be_typed_without_escapes(server, reader, small):
    server.files["é b"] = small
    reader(f"{server.url}/web/é b#fragment".replace("http", "HTTP")).load(small)


def test_a_neighbour_gets_no_signature_and_none_lies_outside(server, reader, url, small):
    server.files["d/é.bin"] = small[:10]
    started = reader(url + "?signature=secret").load(small[:10], "../d/é.bin")
    assert [request.query for request in server.requests] == [{}, {}]
    assert started.refusal("open", "../../../x").errno == errno.EACCES


@pytest.mark.parametrize(
    ("path", "message"),
    [("/web/", "cannot be listed"), ("/web/../x", "'..'"), ("/a%00", "no valid URL")],
)
def test_urls_that_name_no_file(server, refusal, path, message):
    assert message in str(refusal(server.url + path))
    assert not server.requests


@pytest.mark.parametrize(
    "name", ["WEIGHTFS_CACHE_LIMIT", "WEIGHTFS_CONNECTIONS", "WEIGHTFS_NETWORK_TIMEOUT"]
)
@pytest.mark.parametrize("value", ["-1", "lots", "9" * 20])
def test_a_bad_setting_is_named(refusal, url, name, value):
    assert f"{name}={value}: expected" in str(refusal(url, **{name: value}))


@pytest.mark.unsanitized("a forked child may find its allocator locked")
def test_a_forked_child_has_connections_of_its_own(server, reader, large):
    server.files["x"] = large
    started = opened(reader, f"{server.url}/web/x")
    started.expect(large, 0, MIB)
    parents = {request.connection for request in server.requests}
    server.requests.clear()
    started("fork")
    started.expect(large, 0, 3 * MIB)
    assert not parents & {request.connection for request in server.requests}
    assert started("exit") == "0"
    started.expect(large)
