"""One writer at a time, also when an old one wakes."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from vbtrain.checkpoint import write
from vbtrain.checkpoint.manifest import list_steps
from vbtrain.comm.group import WorkerGroup
from vbtrain.errors import FolderTaken, LeaseLost
from vbtrain.trainer import lease
from vbtrain.trainer.folder import RunFolder
from vbtrain.trainer.lease import Lease, LeaseRequest


@pytest.fixture
def claim(tmp_path):
    folders = []

    def claim(holder, *predecessors, **options):
        folders.append(folder := RunFolder(tmp_path))
        folder.claim(LeaseRequest(holder, predecessors, **options))
        return folder

    yield claim
    for folder in folders:
        folder.release()


def test_a_writer_that_wakes_changes_nothing(tmp_path, claim):
    old = claim("old")
    old.open(0, False, None)
    old.logs.log_row({"kind": "train", "step": 1})
    new = claim("new", "old")
    new.open(1, False, None)
    new.write_summary({"by": "new"})
    before = {path.name: path.read_bytes() for path in tmp_path.glob("[!.]*")}

    old.logs.log_row({"kind": "train", "step": 2})
    for attempt in (lambda: old.write_summary({"by": "old"}), lambda: old.open(0, False, None)):
        with pytest.raises(LeaseLost):
            attempt()
    old.release()
    assert {path.name: path.read_bytes() for path in tmp_path.glob("[!.]*")} == before
    assert new.lease.generation == 2 and not new.lease.is_taken()


@pytest.mark.parametrize("frozen", ["before its check", "after its check"])
def test_a_checkpoint_of_an_old_generation_is_not_committed(claim, frozen):
    old = claim("old")
    writer = write.Writer(WorkerGroup())
    taken = []

    def freeze_and_check():
        if frozen == "after its check" or taken:
            old.require_lease()
        taken.append(claim("new", "old"))
        if frozen == "before its check":
            old.require_lease()

    writer.guard = freeze_and_check
    writer.start(old.checkpoints / "step-00000001", {"a": torch.ones(1)}, {"step": 1, "per_replica": False})
    with pytest.raises(LeaseLost):
        writer.wait()
    assert not list_steps(old.checkpoints)


def test_of_several_successors_one_takes_the_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_LIVE_HOLDER_SECONDS", 0)
    first = Lease(tmp_path, LeaseRequest("first"))
    with ThreadPoolExecutor(6) as pool:
        attempts = [pool.submit(Lease, tmp_path, LeaseRequest(f"next{number}", ["first"])) for number in range(6)]
    winners = [attempt.result() for attempt in attempts if not isinstance(attempt.exception(), FolderTaken)]
    assert [winner.generation for winner in winners] == [2] and first.is_taken()
    for held in (first, *winners):
        held.release()


@pytest.mark.parametrize(
    ("host", "elastic", "is_replaced"), [("far", False, True), (None, True, True), (None, False, False)]
)
def test_a_silent_holder_is_replaced_unless_it_may_be_suspended_here(claim, monkeypatch, host, elastic, is_replaced):
    monkeypatch.setattr(lease, "_BEAT_SECONDS", 1000)
    monkeypatch.setattr(lease, "_LIVE_HOLDER_SECONDS", 0)
    monkeypatch.setattr(lease, "SILENT_HOLDER_SECONDS", 0.1)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", (lambda: host) if host else socket.gethostname)
        old = claim("old")
    if is_replaced:
        claim("new", elastic=elastic)
    else:
        with pytest.raises(FolderTaken):
            claim("new", elastic=elastic)
    assert old.lease.is_taken() == is_replaced


def test_a_live_holder_is_not_replaced(claim, monkeypatch):
    monkeypatch.setattr(lease, "_LIVE_HOLDER_SECONDS", 0)
    claim("live")
    with pytest.raises(FolderTaken, match="Another run is writing"):
        claim("other", "unrelated", elastic=True)
