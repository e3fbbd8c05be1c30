"""s3:// against MinIO, which checks every signature, and against a store with faults."""

import concurrent.futures
import datetime
import errno
import io
import json
import os
import shutil
import socket
import subprocess
import types
import urllib.request
from urllib.parse import parse_qsl

import pytest
from stores import Reply, s3_error

KEYS = ["a b", "a+b", "a=b&c", "é模", "100%25", "q?x#y", "~(*)!'"]
SECRET = "a-secret+for/tests"


@pytest.fixture(scope="module")
def minio(tmp_path_factory, eventually):
    program = shutil.which(os.environ.get("WEIGHTFS_MINIO", "minio"))
    if not program:
        assert not os.environ.get("WEIGHTFS_MINIO")
        pytest.skip("no minio; set WEIGHTFS_MINIO")
    client = pytest.importorskip("minio")
    directory = tmp_path_factory.mktemp("minio")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    env = {
        "HOME": str(directory),
        "MINIO_ROOT_USER": "tester",
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_SITE_REGION": "eu-test-1",
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    command = [program, "server", "--quiet", "--address", address, directory / "data"]
    process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_ready():
        assert process.poll() is None
        try:
            return direct.open(f"http://{address}/minio/health/cluster").status == 200
        except OSError:
            return False

    try:
        eventually(is_ready)
        store = client.Minio(
            endpoint=address,
            access_key="tester",
            secret_key=SECRET,
            secure=False,
            region="eu-test-1",
        )
        store.make_bucket(bucket_name="models")

        def put(key, content):
            store.put_object(
                bucket_name="models", object_name=key, data=io.BytesIO(content), length=len(content)
            )

        keys = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": SECRET}
        endpoint = {"AWS_ENDPOINT_URL_S3": f"http://{address}"}
        yield types.SimpleNamespace(put=put, store=store, endpoint=endpoint, env=keys | endpoint)
    finally:
        process.kill()
        process.wait()


def test_awkward_keys_are_signed_listed_and_read(minio, reader):
    """The region is not set, so it is found too."""
    for key in KEYS:
        minio.put(f"keys/{key}/{key}", key.encode())
    assert reader("s3://models/keys/", **minio.env).names() == sorted(f"{key}/" for key in KEYS)
    for key in KEYS:
        listed = reader(f"s3://models/keys/{key}", **minio.env)
        assert listed.names() == [key]
        listed.load(key.encode(), key)
        reader(f"s3://models/keys/{key}/{key}", WEIGHTFS_CACHE_LIMIT="0", **minio.env).load(
            key.encode()
        )


def test_minios_pages(minio, reader):
    names = [f"{number:04} +é" for number in range(1001)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: minio.put(f"many/{name}", b""), names))
    assert reader("s3://models/many", **minio.env).names() == names


def test_an_object_that_is_replaced(minio, reader, large):
    minio.put("replaced/x", large)
    started = reader("s3://models/replaced", **minio.env)
    assert started.names() == ["x"]
    started("open", "x")
    started.expect(large, 0, 100)
    minio.put("replaced/x", large[::-1])
    assert started.refusal("read", 0, len(large)).errno == errno.ESTALE
    reader("s3://models/replaced/x", **minio.env).load(large[::-1])


def test_minios_refusals(minio, refusal):
    assert "no bucket 'absent'" in str(refusal("s3://absent/x", **minio.env))
    assert "no such key or prefix" in str(refusal("s3://models/absent", **minio.env))
    assert "no credentials were found" in str(refusal("s3://models/x", **minio.endpoint))
    wrong = minio.env | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    assert "SignatureDoesNotMatch" in str(refusal("s3://models/x", **wrong))


def test_a_session_token_and_a_presigned_url(minio, reader, small):
    from minio.credentials import AssumeRoleProvider

    minio.put("session", small)
    url = minio.endpoint["AWS_ENDPOINT_URL_S3"]
    session = AssumeRoleProvider(
        sts_endpoint=url, access_key="tester", secret_key=SECRET, region="eu-test-1"
    ).retrieve()
    reader(
        "s3://models/session",
        AWS_ACCESS_KEY_ID=session.access_key,
        AWS_SECRET_ACCESS_KEY=session.secret_key,
        AWS_SESSION_TOKEN=session.session_token,
        **minio.endpoint,
    ).load(small)
    signed = minio.store.presigned_get_object(bucket_name="models", object_name="session")
    reader(signed).load(small)


@pytest.fixture
def bucket(server, small):
    server.files["x"] = small
    return "s3://bucket/x"


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home/.aws").mkdir(parents=True)
    return tmp_path / "home/.aws"


def signers(server):
    """The key and the session token of each request to the bucket."""
    return [
        (
            request.headers.get("Authorization", "=").split("=")[1].split("/")[0],
            request.headers.get("x-amz-security-token"),
        )
        for request in server.requests
        if request.path.startswith("/bucket")
    ]


def temporary(key, token_name, seconds=3600):
    zone = datetime.timezone(datetime.timedelta(hours=-7))
    expiry = datetime.datetime.now(zone) + datetime.timedelta(seconds=seconds)
    return {
        "AccessKeyId": key,
        "SecretAccessKey": SECRET,
        token_name: "session",
        "Expiration": expiry.isoformat(),
    }


def test_without_credentials_it_is_anonymous(server, reader, bucket, small):
    reader(bucket).load(small)
    assert set(signers(server)) == {("", None)}


@pytest.mark.parametrize(
    ("env", "key"),
    [
        ({}, "plain"),
        ({"AWS_PROFILE": "two words"}, "configured"),
        ({"AWS_PROFILE": "both"}, "first"),
        ({"AWS_PROFILE": "both", "AWS_ACCESS_KEY_ID": "env", "AWS_SECRET_ACCESS_KEY": "s"}, "env"),
    ],
)
def test_profiles(server, reader, bucket, home, env, key):
    keys = "aws_access_key_id = {}\r\nAWS_Secret_Access_Key=s\r\n".format
    credentials = f"\ufeff[default]\r\n; note = 1\r\n{keys('plain')}[both]\r\n{keys('first')}"
    (home / "credentials").write_text(credentials)
    config = f'[profile "two words"]\n{keys("configured")}[profile both]\n{keys("second")}'
    (home / "config").write_text(config)
    reader(bucket, **env)("open")
    assert signers(server) == [(key, None)]


def test_a_profiles_endpoint_region_and_style(server, servers, reader, bucket, home):
    """The proxy, which is on loopback, shows the host without a name being looked up."""
    proxy = servers()
    proxy.fault = lambda *_: Reply(200, b"x", {"ETag": '"1"'})
    (home / "config").write_text(
        "[default]\nregion = eu-2\nservices = mine\naws_access_key_id=k\naws_secret_access_key=s\n"
        "s3 =\n  addressing_style = virtual\n"
        f"[services mine]\ns3 =\n  endpoint_url = http://localhost:{server.server_port}\n"
    )
    reader(bucket, AWS_ENDPOINT_URL="", http_proxy=proxy.url)("open")
    [request] = proxy.requests
    assert (request.headers["Host"], request.path) == (
        f"bucket.localhost:{server.server_port}",
        "/x",
    )
    assert "/eu-2/s3/" in request.headers["Authorization"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("[profile other]", "no such profile"),
        ("[profile p]\nsso_session = s", "credential_process = aws configure export-credentials"),
        ("[profile p]\nrole_arn = r\nsource_profile = default", "assumes a role"),
        ("[profile p]\naws_access_key_id = k", "no access key with its secret"),
        ("[profile p]\ncredential_process = echo hush; false", "credential_process failed"),
        ("[profile p]\ncredential_process = echo hush", "no access key"),
        ("[profile p]\ncredential_process = exec yes hush", "more than the limit"),
        ("[profile p]\nregion = a.b/", "is no region"),
    ],
)
def test_a_profile_that_cannot_be_used(server, refusal, bucket, home, setting, message):
    (home / "config").write_text(setting)
    text = str(refusal(bucket, AWS_PROFILE="p"))
    assert message in text
    assert "hush" not in text
    assert not server.requests


@pytest.mark.parametrize(("seconds", "second_key"), [(3600, "first"), (-1, "second")])
def test_a_process_is_asked_again_only_at_expiry(
    server, reader, bucket, home, small, seconds, second_key
):
    answer = home / "answer"
    (home / "config").write_text(f"[default]\ncredential_process = cat '{answer}'")
    answer.write_text(json.dumps(temporary("first", "SessionToken", seconds)))
    started = reader(bucket)
    started("open")
    answer.write_text(json.dumps(temporary("second", "SessionToken")))
    started.expect(small, 0, 10)
    assert signers(server) == [("first", "session"), (second_key, "session")]


def test_a_web_identity(server, servers, reader, refusal, bucket, tmp_path):
    sts = servers()
    members = "".join(f"<{k}>{v}</{k}>" for k, v in temporary("web", "SessionToken").items())
    sts.fault = lambda *_: Reply(200, f"<R><Credentials>{members}</Credentials></R>".encode())
    (tmp_path / "token").write_text("a+b.c\n")
    env = {
        "AWS_ENDPOINT_URL_STS": sts.url,
        "AWS_WEB_IDENTITY_TOKEN_FILE": str(tmp_path / "token"),
        "AWS_ROLE_ARN": "arn:aws:iam::1:role/r",
    }
    reader(bucket, **env)("open")
    form = dict(parse_qsl(sts.requests[0].body.decode()))
    assert (form["WebIdentityToken"], form["RoleArn"]) == ("a+b.c", env["AWS_ROLE_ARN"])
    assert signers(server) == [("web", "session")]
    sts.fault = lambda *_: Reply(400, s3_error("InvalidIdentityToken", Message="a+b.c"))
    assert str(refusal(bucket, **env)).endswith("(HTTP 400 InvalidIdentityToken)")


def test_a_containers_agent_and_a_token_that_expires_early(
    server, servers, reader, refusal, bucket, small, tmp_path
):
    agent = servers()
    keys = iter(["first", "second"])
    agent.fault = lambda *_: Reply(200, json.dumps(temporary(next(keys), "Token")).encode())
    (tmp_path / "token").write_text("pass\n")
    server.fail_reads(1, lambda _: Reply(400, s3_error("ExpiredToken")))
    reader(
        bucket,
        AWS_CONTAINER_CREDENTIALS_FULL_URI=agent.url,
        AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=str(tmp_path / "token"),
    ).load(small)
    assert [request.headers["Authorization"] for request in agent.requests] == ["pass"] * 2
    assert [key for key, _ in signers(server)] == ["first", "first", "second"]
    # This name is loopback too, but not one that is allowed.
    elsewhere = f"http://agent.localhost:{agent.server_port}"
    assert "must be https" in str(refusal(bucket, AWS_CONTAINER_CREDENTIALS_FULL_URI=elsewhere))


KEYED = {"AWS_ACCESS_KEY_ID": "k", "AWS_SECRET_ACCESS_KEY": "s", "AWS_SESSION_TOKEN": "t"}


def test_the_buckets_region_is_learnt_once(server, reader, bucket, small):
    def fault(request, _):
        if "/ap-3/" not in request.headers["Authorization"]:
            return Reply(301, headers={"x-amz-bucket-region": "ap-3"})
        return None

    server.fault = fault
    reader(bucket, **KEYED).load(small)
    assert len(server.requests) == 3


def test_a_redirect_carries_no_credential_and_is_still_checked(
    server, servers, reader, bucket, small
):
    other = servers()
    other.files["x"] = small
    server.fail_reads(9, lambda _: Reply(307, headers={"Location": f"{other.url}/bucket/x"}))
    started = reader(bucket, **KEYED)
    started("open")
    started.expect(small, 0, 10)
    assert signers(other) == [("", None)]
    other.files["x"] = small[::-1]
    assert started.refusal("read", 0, len(small)).errno == errno.ESTALE


def test_aws_ca_bundle(servers, certificate, reader, small):
    secure = servers(certificate[1])
    secure.files["x"] = small
    reader("s3://bucket/x", AWS_ENDPOINT_URL=secure.url, AWS_CA_BUNDLE=certificate[0]).load(small)


def test_pages_folders_and_keys_that_are_no_paths(server, reader, tmp_path):
    server.page_size = 2
    names = ["d/", "d/a b+", "d/e/", "d/f/g", "d/../../up", "d//h", "d/both", "d/both/i", "d/z"]
    server.files = dict.fromkeys(names, b"1") | {"d/": b"", "d/e/": b""}
    started = reader("s3://bucket/d")
    assert started.names() == ["a b+", "both", "e/", "f/", "z"]
    server.requests.clear()
    assert started.refusal("open", "absent").errno == errno.ENOENT
    assert not server.requests
    started.load(b"1", "f/g")


@pytest.mark.parametrize(
    "body",
    [
        "<html>Welcome</html>",
        "<ListBucketResult><Contents>",
        "<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>",
        "<ListBucketResult><Contents><Key>x</Key><Size>1</Size></Contents></ListBucketResult>",
        '<!DOCTYPE a [<!ENTITY e "e">]><ListBucketResult>&e;</ListBucketResult>',
    ],
)
def test_what_is_no_listing_is_not_an_empty_one(server, reader, body):
    server.fault = lambda *_: Reply(200, body.encode())
    assert "check the endpoint" in str(reader("s3://bucket").refusal("list"))


def test_a_listing_without_an_end(server, reader):
    page = "<IsTruncated>true</IsTruncated><NextContinuationToken>+/=0</NextContinuationToken>"
    server.fault = lambda *_: Reply(200, f"<ListBucketResult>{page}</ListBucketResult>".encode())
    assert "limit of 2000 pages" in str(reader("s3://bucket").refusal("list"))
