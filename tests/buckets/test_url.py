import multiprocessing
import os
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from lab import stores
from vbtrain.buckets.errors import BucketError, Conflict
from vbtrain.buckets.url import Url, is_url
from vbtrain.errors import InputError


def test_a_url_survives_being_a_path():
    assert str(Url.parse(Path("s3://b/runs/a/"))) == "s3://b/runs/a"
    assert str(Url.parse("GS://b") / "x" / "y") == "gs://b/x/y"
    assert is_url("az://c/x") and not is_url("runs/s3://x") and not is_url("https://example.org") and not is_url(3)


@pytest.mark.parametrize("text", ["s3://", "s3://key:hunter2@b/x", "s3://b/../x", "gs://b/a\nb"])
def test_a_bad_url_is_refused(text):
    with pytest.raises(InputError) as refusal:
        Url.parse(text)
    assert "hunter2" not in str(refusal.value)


def test_objects_are_what_boto3_sees(bucket, tmp_path):
    client = pytest.importorskip("boto3").Session().client("s3")
    large = random.Random(0).randbytes(17 << 20)
    (tmp_path / "large").write_bytes(large)
    (bucket / "deep/large").upload(tmp_path / "large")
    (bucket / "é #?*%41").put(b"")
    client.put_object(Bucket=bucket.bucket, Key=f"{bucket.key}-neighbour", Body=b"x")
    assert client.get_object(Bucket=bucket.bucket, Key=f"{bucket.key}/deep/large")["Body"].read() == large
    listing = bucket.list()
    assert {name: stat.size for name, stat in listing.items()} == {"deep/large": len(large), "é #?*%41": 0}

    arrived = []
    (bucket / "deep/large").download(tmp_path / "copy", listing["deep/large"], arrived.append)
    assert (tmp_path / "copy").read_bytes() == large and sum(arrived) == len(large)
    (bucket / "deep/large").put(b"other")
    with pytest.raises(Conflict):
        (bucket / "deep/large").download(tmp_path / "stale", listing["deep/large"])
    assert sorted(os.listdir(tmp_path)) == ["copy", "large"]

    bucket.delete([*listing, "missing"])
    assert bucket.list() == {} and (bucket / "missing").get() is None and (bucket / "missing").stat() is None


def test_conditional_writes(bucket):
    bucket.require_writable()
    assert bucket.list() == {}
    lease = bucket / "lease"
    lease.create(b"a")
    lease.create(b"a")  # as after a lost reply
    _, first = lease.get()
    lease.swap(b"b", first)
    for late in (lambda: lease.create(b"c"), lambda: lease.swap(b"c", first)):
        with pytest.raises(Conflict):
            late()
    assert lease.get()[0] == b"b"


def test_a_forked_process_can_use_the_bucket(bucket):
    (bucket / "parent").put(b"")
    child = multiprocessing.get_context("fork").Process(target=(bucket / "child").put, args=(b"",), daemon=True)
    child.start()
    child.join(120)
    assert list(bucket.list()) == ["child", "parent"]


def test_a_missing_bucket_is_named(bucket):
    missing = Url("s3", "no-such-bucket", "a")
    for request in (missing.list, missing.get, missing.require_writable):
        with pytest.raises(BucketError, match="the bucket 'no-such-bucket' does not exist"):
            request()


@pytest.fixture
def no_credentials(monkeypatch):
    """A loopback server plays each cloud's metadata address, and has nothing to give. Yield the paths asked for."""
    pytest.importorskip("obstore")
    asked = []

    class Nothing(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_PUT = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Nothing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name, value in stores.without_cloud(f"http://127.0.0.1:{server.server_port}").items():
            monkeypatch.setenv(name, value)
        yield asked
        server.shutdown()


@pytest.mark.parametrize(
    ("scheme", "advice"), [("s3", "AWS_ACCESS_KEY_ID"), ("gs", "GOOGLE_APPLICATION"), ("az", "AZURE_STORAGE_KEY")]
)
def test_missing_credentials_are_named(no_credentials, monkeypatch, tmp_path, scheme, advice):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "account")
    with pytest.raises(BucketError, match=f"no credentials were found.*{advice}"):
        Url(scheme, "bucket", "a").list()
    assert no_credentials and not any("bucket" in path for path in no_credentials)
