"""A swarm goes on, or says why not."""

import json

import torch

from lab import chaos
from lab.processes import last_step, rows, summary, wait_until
from tests.support import faulty
from vbtrain.comm.stats import StepStats
from vbtrain.membership.swarm.codecs import CompressedCodec
from vbtrain.membership.swarm.directory import _read_entry

EXACT = faulty.CONFIG | {"exact": True, "workers": 1, "eval": {"every": 1000}}


def test_micro_batches_far_longer_than_the_timeout(project):
    project.write(EXACT | {"workers": 2, "stop": 3, "sync": {"backend": "dht", "timeout": 1}})
    project.run("run", env={"FAULT": "ponder:1:1"})
    assert [len(row["members"]) for row in rows(project / "run", "members", "events.jsonl")] == [2]
    assert summary(project / "run")["redone_steps"] <= 1  # exact mode's first


def test_a_peer_that_joins_during_the_last_evaluation_is_handed_the_model(project):
    project.write(EXACT | {"sync": {"backend": "dht"}})
    first = project.start("run", "config.yaml", "output=first", env={"FAULT": "ponder-in-eval:all:6"})
    wait_until((project / "evaluating").exists, "the last evaluation")
    late = project.run("late", f"sync.peers={(project / 'first/peer.txt').read_text().strip()}")
    assert first.wait(0) and "fetched from a member" in late.stderr and not rows(project / "late")
    assert summary(project / "late")["weights_sha256"] == summary(project / "first")["weights_sha256"]
    assert (project / "late/trace.csv").read_text() == (project / "first/trace.csv").read_text()


def test_peers_that_were_all_killed_find_each_other_again(project):
    expected = chaos.unbroken_hash(project.path, 150)
    (project / "slow").write_text("0.08")
    with chaos.Swarm(project.path) as swarm:
        for _ in range(2):
            swarm.advance([swarm.add("checkpoint.every=2")], 3)
        swarm.kill_and_resume_all()
        assert swarm.finish() == {expected}
    assert all(len(rows(peer, "members", "events.jsonl")[-1]["members"]) == 2 for peer in swarm.peers)
    assert last_step(project / "peer-0") == 150


def test_records_and_statistics_may_have_fields_that_this_release_does_not_know():
    entry = {"identity": {}, "peer_id": "a", "addresses": [], "notes": {}, "later": 1}
    record = _read_entry(json.dumps(entry | {"record": {"name": "b", "group": [["b", 1]], "later": 1}}))["record"]
    assert (record.name, record.group) == ("b", (("b", 1),))
    assert _read_entry(json.dumps(entry)) is None and _read_entry("[") is None
    assert StepStats.merge([StepStats(samples=3).pack() | {"later": 1}]).samples == 3


def test_8_bit_compression_is_hiveminds_without_its_deprecated_operation(recwarn):
    from hivemind.compression import Uniform8BitQuantization

    values = torch.randn(5000, generator=torch.Generator().manual_seed(0))
    codec = CompressedCodec("8bit")
    recwarn.clear()
    decoded = codec.decode(codec.encode(values))
    assert not recwarn.list
    bins, codebook = Uniform8BitQuantization().quantize(values)
    assert (decoded - torch.from_numpy(codebook[bins])).abs().mean() < 1e-4
