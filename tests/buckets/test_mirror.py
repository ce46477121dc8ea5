"""The protocol by which a run commits to a bucket, without any training."""

import json
import random
import shutil

import pytest

from vbtrain.buckets.errors import BucketError
from vbtrain.buckets.index import INDEX, Record, download_record, read_index, upload_record
from vbtrain.buckets.local import local_copy
from vbtrain.buckets.mirror import Mirror
from vbtrain.buckets.pull import pulled
from vbtrain.errors import FolderTaken, LeaseLost, TrainingError
from vbtrain.trainer.bucket_mailbox import BucketMailbox
from vbtrain.trainer.control import Mailbox

_SEVERAL_PIECES = 9 << 20


@pytest.fixture
def writer(bucket, tmp_path, monkeypatch):
    """Start mirrors of one run, each as if on a machine of its own. Only the test makes them commit."""
    monkeypatch.setattr("vbtrain.buckets.mirror.COMMIT_SECONDS", 1000)
    mirrors = []

    def start(holder, predecessors=()):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / holder))
        run = local_copy(str(bucket))
        mirror = Mirror(run, (run / "metrics.jsonl").exists, lambda commit: commit() and False, seconds=30)
        mirror.acquire(holder, predecessors, yields_to=lambda index: False)
        mirrors.append(mirror)
        return mirror, run

    yield start
    for mirror in mirrors:
        mirror.close()


@pytest.mark.parametrize("seed", range(2))
def test_a_log_that_grows_and_is_cut_arrives_whole_in_few_segments(bucket, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("vbtrain.buckets.index._MAX_TAIL_BYTES", 40)
    chance, content, record = random.Random(seed), b"", Record()
    for _ in range(25):
        if chance.random() < 0.2:
            content = content[: chance.randint(0, len(content))]
        content += chance.randbytes(chance.choice([5, 50, 50]))
        (tmp_path / "metrics.jsonl").write_bytes(content)
        record = upload_record(bucket, tmp_path / "metrics.jsonl", record)
        download_record(bucket, record, tmp_path / "copy")
        assert (tmp_path / "copy").read_bytes() == content
        assert len(record.segments) <= 6


def test_a_writer_that_was_replaced_changes_nothing(writer, bucket):
    old, old_run = writer("old")
    (old_run / "metrics.jsonl").write_text("old 1\n")
    old.publish(lambda: None)
    new, new_run = writer("new", ["old"])
    assert (new_run / "metrics.jsonl").read_text() == "old 1\n"
    (new_run / "model.safetensors").write_bytes(b"n" * _SEVERAL_PIECES)
    new.publish(lambda: None)
    before = bucket.list()

    (old_run / "model.safetensors").write_bytes(b"o" * _SEVERAL_PIECES)
    with pytest.raises(LeaseLost, match="taken over"):
        old.publish(lambda: None)
    (old_run / "metrics.jsonl").write_text("old 1\nold 2\n")
    with pytest.raises(LeaseLost, match="taken over"):
        old.commit()
    assert bucket.list() == before and before["model.safetensors"].size == _SEVERAL_PIECES
    assert read_index(bucket)[0].generation == 2


def test_a_second_launch_is_refused_once_the_lease_is_renewed(writer, monkeypatch):
    first, _ = writer("first")
    monkeypatch.setattr("vbtrain.buckets.index.LEASE_SECONDS", 1000)
    monkeypatch.setattr("vbtrain.buckets.mirror.log.info", lambda _: first.commit())  # when it begins to wait
    with pytest.raises(FolderTaken, match="Another run is writing"):
        writer("second")
    first.commit()


def test_a_lease_that_has_run_out_is_taken(writer, monkeypatch):
    first, _ = writer("first")
    monkeypatch.setattr("vbtrain.buckets.index.LEASE_SECONDS", -5)
    writer("second")
    with pytest.raises(LeaseLost):
        first.commit()


@pytest.mark.slow
def test_commits_survive_lost_replies(writer, proxied, bucket):
    replies = iter(["lose", "pass"] * 1000)
    proxied.fault = lambda method, path: next(replies) if method == "PUT" else "pass"
    mirror, run = writer("only")
    (run / "metrics.jsonl").write_text("1\n")
    mirror.commit()

    # A write that lands, while all of its repeats fail.
    outage = iter(["lose", *["fail"] * 5])
    proxied.fault = lambda method, path: next(outage, "pass")
    with pytest.raises(BucketError):
        mirror.commit()
    (run / "metrics.jsonl").write_text("1\n2\n")
    mirror.commit()
    index, _ = read_index(bucket)
    assert index.generation == 1 and index.records["metrics.jsonl"].tail == "1\n2\n"


def test_the_summary_is_committed_after_the_model(writer, bucket):
    mirror, run = writer("only")
    for name in ("metrics.jsonl", "summary.json", "model.safetensors"):
        (run / name).write_text("{}")
    assert "summary.json" not in mirror.commit().records
    mirror.finish(30)
    assert {"model.safetensors", "summary.json"} < bucket.list().keys() and read_index(bucket)[0].released


def test_a_deleted_local_copy_does_not_empty_the_bucket(writer, bucket):
    mirror, run = writer("only")
    (run / "metrics.jsonl").write_text("1\n")
    mirror.commit()
    shutil.rmtree(run)
    with pytest.raises(TrainingError, match="was deleted"):
        mirror.commit()
    assert list(read_index(bucket)[0].records) == ["metrics.jsonl"]


@pytest.mark.parametrize("name", ["../escape.json", "/tmp/escape/manifest.json", "a/../../manifest.json", "task.py"])
def test_an_index_cannot_name_files_outside_the_records(writer, bucket, name):
    mirror, _ = writer("only")
    mirror.close()
    content = json.loads((bucket / INDEX).get()[0])
    content["records"] = {name: {"segments": [], "tail": "x", "parts": None, "token": ""}}
    (bucket / INDEX).put(json.dumps(content).encode())
    with pytest.raises(BucketError, match="is damaged"):
        pulled(str(bucket))


def test_a_request_is_either_taken_or_withdrawn(bucket, tmp_path):
    command, run, local = BucketMailbox(bucket), BucketMailbox(bucket), Mailbox(tmp_path)
    withdrawn, taken = command.post({"set": 1}), command.post({"set": 2})
    assert command.withdraw(withdrawn)
    assert run.relay(local, lambda: None)
    assert local.collect() == {taken: {"set": 2}} and not command.withdraw(taken)
    local.answer(taken, {"step": 3})
    assert not run.relay(local, lambda: None)
    assert command.take_answer(taken) == {"step": 3} and bucket.list() == {}


def test_a_store_that_wants_etags_without_quotes_will_do(proxied, bucket):
    proxied.fault = lambda method, path: "unquoted"
    bucket.require_writable()


@pytest.mark.parametrize("fault", ["ignore", pytest.param("reject", marks=pytest.mark.slow)])
def test_a_store_without_conditional_writes_is_refused(proxied, bucket, fault):
    proxied.fault = lambda method, path: fault if method == "PUT" else "pass"
    with pytest.raises(BucketError, match="has no conditional writes"):
        bucket.require_writable()
    assert bucket.list() == {}
