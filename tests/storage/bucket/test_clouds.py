"""What the real clouds do and their emulators do not."""

import itertools
import os
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client import CollectorRegistry

from promlake.common.errors import DataDirectoryError
from promlake.common.units import HOUR_MS, MINUTE_MS, SECOND_MS, now_ms
from promlake.storage.bucket.object_store import bucket as bucket_module
from promlake.storage.bucket.object_store.bucket import Bucket, BucketError, LostRaceError
from promlake.storage.bucket.writer import claim
from tests.storage.bucket.stand_in import SECRET, StandIn, refusal
from tests.storage.bucket.support import files_in, hours_of
from tests.storage.helpers import MIDNIGHT_MS, keyed, open_store, read, series, write
from tests.support.requirements import require_program

# With both set, the library asks no other address for Google's credentials.
GOOGLE_METADATA_VARIABLES = ("GCE_METADATA_HOST", "GCE_METADATA_IP")


@pytest.fixture
def cloud(monkeypatch):
    with StandIn() as cloud:
        for name in GOOGLE_METADATA_VARIABLES:
            monkeypatch.setenv(name, cloud.address)
        yield cloud


@pytest.mark.parametrize(
    ("scheme", "reply", "said"),
    [
        (
            "s3",
            refusal(400, "ExpiredToken", "The token has expired.", f"<Token-0>{SECRET}</Token-0>"),
            "400 Bad Request: ExpiredToken: The token has expired.",
        ),
        (
            "az",
            refusal(403, "AuthorizationFailure", "Not authorized.", f"<Detail>{SECRET}</Detail>"),
            "403 Forbidden: AuthorizationFailure: Not authorized.",
        ),
        (
            "gs",
            refusal(403, "AccessDenied", "Denied.", "<Details>me@x.iam lacks &apos;get&apos;.</Details>"),
            "403 Forbidden: AccessDenied: Denied. me@x.iam lacks 'get'.",
        ),
        ("az", (401, f"A proxy repeats the request: sig={SECRET}".encode()), "401 Unauthorized"),
    ],
)
def test_an_error_has_the_stores_code_and_reason_and_no_more(cloud, scheme, reply, said):
    cloud.intercept, opened = lambda _: reply, Bucket(cloud.settings(scheme))
    for ask in (opened.get, opened.keys, lambda key: opened.put(key, b"")):
        with pytest.raises(BucketError) as raised:
            ask("key")
        assert str(raised.value) == f"The object store failed on {scheme}://metrics/key: {said}"


def test_brief_throttling_is_outlasted(cloud):
    def ask(scheme, status):
        key, until = f"{scheme}{status}", time.monotonic() + 1.5
        throttled[key] = lambda: refusal(status, "SlowDown", "Later.") if time.monotonic() < until else None
        cloud.objects[key] = b"content"
        opened = Bucket(cloud.settings(scheme))
        return opened.get_range(key, 0, 3) if status == 429 else opened.put(key, b"con") or opened.get(key)

    throttled = {}
    cloud.intercept = lambda request: throttled[request.key]()
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(ask, ["s3", "az", "gs"] * 2, [429] * 3 + [503] * 3)) == {b"con"}


@pytest.mark.parametrize(
    ("status", "code"), [(409, "BlobArchived"), (409, "BlobImmutableDueToPolicy"), (412, "LeaseIdMissing")]
)
def test_a_conflict_that_is_no_lost_race_is_named_and_counted(cloud, status, code):
    opened = Bucket(cloud.settings("az"), registry := CollectorRegistry())
    cloud.intercept = lambda _: refusal(status, code, "Not permitted.")
    asks = [
        lambda: opened.get_range("a/key", 0, 1),
        lambda: opened.put("a/key", b""),
        lambda: opened.create("a/key", b""),
        lambda: opened.update("a/key", b"", {"e_tag": "1"}),
    ]
    for ask in asks:
        with pytest.raises(BucketError, match=f"az://metrics/a/key: {status} .*: {code}: Not permitted"):
            ask()
    assert registry.get_sample_value("promlake_object_store_refused_objects_total") == len(asks)
    assert not opened.is_failing
    cloud.intercept = lambda _: refusal(409, "BlobAlreadyExists", "It exists.")
    with pytest.raises(LostRaceError):
        opened.create("a/key", b"")


def test_the_source_of_a_pending_copy_stays_until_the_copy_is_whole(cloud, monkeypatch):
    def copy_later(request):
        if "x-ms-copy-source" in request.headers:
            cloud.objects["target"] = b""
            return 202, b""

    deleted, cloud.intercept, cloud.objects["source"] = [], copy_later, b"content"
    opened = Bucket(cloud.settings("az"))
    monkeypatch.setattr(opened, "delete", lambda key: deleted.append((key, cloud.objects["target"])))
    with (
        monkeypatch.context() as patch,
        pytest.raises(BucketError, match="not finished copying az://metrics/source"),
    ):
        patch.setattr(bucket_module, "COPY_WAIT_SECONDS", 0)
        opened.move("source", "target", lambda: None)
    opened.move("source", "target", checkpoint=lambda: cloud.objects.update(target=b"content"))
    assert deleted == [("source", b"content")]
    assert {request.method for request in cloud.requests} == {"HEAD", "PUT"}


def test_no_object_on_gcs_is_written_twice_in_a_second(cloud, tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "LISTING_SECONDS", 1.0)
    with open_store(tmp_path / "data", lake=cloud.settings("gs")) as store:
        write(store, hours_of("up", [0]))
        before = len(cloud.writes_of("writer.json"))
        store.flush()
        assert len(cloud.writes_of("writer.json")) - before <= 3
        assert read(store) == keyed(hours_of("up", [0]))
    for key in cloud.objects:
        assert all(
            later.at - earlier.at >= 1 for earlier, later in itertools.pairwise(cloud.writes_of(key))
        ), key


def test_an_hour_of_heartbeats_makes_few_versions(cloud, tmp_path, clock):
    clock.set(MIDNIGHT_MS + 30 * MINUTE_MS)
    with open_store(tmp_path / "data", lake=cloud.settings("s3")) as store:
        for beat in range(HOUR_MS // (15 * SECOND_MS)):
            clock.let_pass(15 * SECOND_MS)
            write(store, [(series("up", pod=beat), now_ms(), 1.0)])
            store.bucket_link.publisher.heartbeat()
            assert now_ms() - store.bucket_link.current_document().written_ms < 10 * SECOND_MS
        assert 12 <= len(cloud.writes_of("writer.json")) <= 18


def test_a_live_writer_with_nothing_to_write_keeps_its_name(cloud, tmp_path, monkeypatch):
    def beat():
        while not is_over.wait(0.02):
            first.bucket_link.publisher.heartbeat()

    monkeypatch.setattr(claim, "HEARTBEAT_SECONDS", 2.0)
    is_over = threading.Event()
    with open_store(tmp_path / "first", lake=cloud.settings("s3")) as first, ThreadPoolExecutor() as pool:
        beating = pool.submit(beat)
        try:
            with pytest.raises(DataDirectoryError, match="Another server"):
                open_store(tmp_path / "second", lake=cloud.settings("s3"))
        finally:
            is_over.set()
        beating.result()
        write(first, hours_of("up", [0]))
        first.flush()


def bearers(cloud):
    return {request.headers.get("authorization") for request in cloud.requests}


def test_an_eks_pod_needs_no_keys(cloud, tmp_path, monkeypatch):
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=sts -keyout key.pem -out cert.pem"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run(
        [require_program("openssl"), *request.split(), *extensions.split()], cwd=tmp_path, check=True
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    (tmp_path / "token").write_text("of-the-pod")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::1:role/promlake")
    fields = {
        "AccessKeyId": "LENT",
        "SecretAccessKey": "b",
        "SessionToken": "c",
        "Expiration": "2999-01-01T00:00:00Z",
    }
    lent = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
    for tag in ("Credentials", "AssumeRoleWithWebIdentityResult", "AssumeRoleWithWebIdentityResponse"):
        lent = f"<{tag}>{lent}</{tag}>"
    with StandIn(tls) as sts:
        sts.intercept = lambda _: (200, lent.encode())
        options = {"aws_endpoint_url_sts": sts.url}
        Bucket(cloud.settings("s3", has_keys=False, options=options)).put("key", b"")
    assert "Credential=LENT/" in bearers(cloud).pop()


def test_an_aks_pod_needs_no_keys(cloud, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("of-the-pod")
    for name, value in {
        "CLIENT_ID": "c",
        "TENANT_ID": "t",
        "FEDERATED_TOKEN_FILE": tmp_path / "token",
    }.items():
        monkeypatch.setenv(f"AZURE_{name}", str(value))
    with StandIn() as entra:
        settings = cloud.settings("az", has_keys=False, options={"authority_host": entra.url})
        entra.intercept = lambda _: (
            400,
            {"error": "invalid_client", "error_description": "No such identity."},
        )
        with pytest.raises(BucketError, match="400 Bad Request: invalid_client: No such identity"):
            Bucket(settings).put("key", b"")
        entra.intercept = lambda _: (200, {"access_token": "lent", "expires_in": 3600})
        Bucket(settings).put("key", b"")
    assert b"of-the-pod" in entra.requests[-1].body and bearers(cloud) == {"Bearer lent"}


def test_a_gke_pod_needs_no_keys_nor_does_a_query_of_its_directory(cloud, tmp_path, bucket, monkeypatch):
    def query(**variables):
        command = [sys.executable, "-m", "promlake.server", "query", "-d", tmp_path / "data", "count(up)"]
        command += ["--time", str(MIDNIGHT_MS // 1000), "--format", "csv"]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    monkeypatch.setitem(bucket_module.SECONDS_BETWEEN_UPDATES, "gs", 0)
    with StandIn() as metadata:
        metadata.intercept = lambda _: (200, {"access_token": "lent", "expires_in": 3600})
        for name in GOOGLE_METADATA_VARIABLES:
            monkeypatch.setenv(name, metadata.address)
        monkeypatch.setenv("HOME", str(tmp_path))
        settings = cloud.settings("gs", has_keys=False, object_store_instance_credentials=True)
        with open_store(tmp_path / "data", lake=settings) as store:
            write(store, hours_of("up", [0]))
            store.flush()
            store.maintain()
        assert not files_in(tmp_path / "data", "samples/*/*/*.parquet")
        assert "PROMLAKE_OBJECT_STORE_INSTANCE_CREDENTIALS=true" in query().stderr
        answered = query(PROMLAKE_OBJECT_STORE_INSTANCE_CREDENTIALS="true")
    assert answered.returncode == 0 and answered.stdout.rstrip().endswith((",3", ",3.0")), answered
    assert bearers(cloud) == {"Bearer lent"}
