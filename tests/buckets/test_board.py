import pytest

from vbtrain.launcher.bucket_board import BucketBoard

FIRST, SECOND = "a" * 30, "b" * 30


def test_a_poll_is_one_request_while_nothing_changes(bucket, proxied):
    (bucket / "rendezvous/notes.json").put(b"{}")
    first, second = BucketBoard(bucket), BucketBoard(bucket)
    first.write(FIRST, 1, {"at": 1})
    second.write(SECOND, 1, {"at": 2})
    assert sorted(entry["at"] for entry in first.read()) == [1, 2]
    proxied.requests.clear()
    assert len(first.read()) == 2 and len(proxied.requests) == 1
    second.write(SECOND, 2, {"at": 3})
    first.remove(FIRST)
    first.remove("notes")
    assert first.read() == [{"at": 3}]
    assert list(bucket.list()) == [f"rendezvous/{SECOND}.json", "rendezvous/notes.json"]
    proxied.fault = lambda method, path: "fail"
    with pytest.raises(OSError, match="not available"):
        first.read()
