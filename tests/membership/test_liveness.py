"""A swarm goes on, or says why not."""

import json

import pytest
import torch

from lab import chaos
from lab.processes import last_step, on_ranks, rows, summary, wait_until
from tests.support import faulty
from vbtrain import SwarmAverager
from vbtrain.errors import InputError
from vbtrain.membership.matchmaking import Record
from vbtrain.membership.swarm.codecs import CompressedCodec
from vbtrain.membership.swarm.directory import _read_entry
from vbtrain.membership.swarm.options import VERSION_KEY
from vbtrain.version import VERSION

EXACT = faulty.CONFIG | {"exact": True, "workers": 1, "eval": {"every": 1000}}


def test_micro_batches_far_longer_than_the_timeout(project):
    project.write(EXACT | {"workers": 2, "stop": 3, "sync": {"backend": "dht", "timeout": 1}})
    project.run("run", env={"FAULT": "ponder:1:1"})
    assert [len(row["members"]) for row in rows(project / "run", "members", "events.jsonl")] == [2]
    assert summary(project / "run")["redone_steps"] <= 1  # exact mode's first


def test_a_peer_that_joins_during_the_last_evaluation_is_handed_the_model(project):
    project.write(EXACT | {"sync": {"backend": "dht"}})
    first = project.start("run", "config.yaml", "output=first", env={"FAULT": "await-peer-in-eval:all:1"})
    wait_until((project / "struck").exists, "the last evaluation")
    late = project.run("late", f"sync.peers={(project / 'first/peer.txt').read_text().strip()}")
    assert first.wait(0) and "fetched from a member" in late.stderr and not rows(project / "late")
    assert summary(project / "late")["weights_sha256"] == summary(project / "first")["weights_sha256"]
    assert (project / "late/trace.csv").read_text() == (project / "first/trace.csv").read_text()


@pytest.mark.slow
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


def test_an_entry_of_another_version_is_read_only_to_refuse_it():
    def read(version, **more):
        record = {"name": "b", "beat": 1, "ticket": 1, "gone": False, "group": [["b", 1]]} | more
        entry = {"identity": {VERSION_KEY: version}, "peer_id": "a", "addresses": [], "notes": {}, "record": record}
        return _read_entry(json.dumps(entry))

    assert read(VERSION)["record"].group == (("b", 1),)
    assert read("99.0", later=1)["record"] == Record("b", beat=1, ticket=1)
    assert read(VERSION, later=1) is None and _read_entry("{}") is None and _read_entry("[") is None


def refusal_by_another_version(group, published):
    """Rank 0 founds a swarm and publishes the version `published`, or none. Rank 1 tries to join."""
    if group.rank == 0:
        founder = SwarmAverager([torch.zeros(1)])
        directory = founder._session.directory
        identity = {key: value for key, value in directory.identity.items() if key != VERSION_KEY}
        directory.identity = identity | published
        founder.average()
        polls = directory.polls
        wait_until(lambda: directory.polls > polls + 2, "the changed identity to be published")
        group.store.set("address", founder.address)
        group.gather(None)
        founder.close()
        return None
    with pytest.raises(InputError) as refusal:
        SwarmAverager([torch.zeros(1)], peers=[group.store.get("address").decode()])
    group.gather(None)
    return str(refusal.value)


@pytest.mark.parametrize(("published", "named"), [({VERSION_KEY: "99.0"}, "99.0"), ({}, "an earlier one")])
def test_a_peer_of_another_version_is_turned_away_with_the_cause(published, named):
    _, message = on_ranks(refusal_by_another_version, 2, published)
    assert f"turned this peer away: the vbtrain version is {named} in the swarm and {VERSION} here" in message


def test_8_bit_compression_is_hiveminds_without_its_deprecated_operation(recwarn):
    from hivemind.compression import Uniform8BitQuantization

    values = torch.randn(5000, generator=torch.Generator().manual_seed(0))
    codec = CompressedCodec("8bit")
    recwarn.clear()
    decoded = codec.decode(codec.encode(values))
    assert not recwarn.list
    bins, codebook = Uniform8BitQuantization().quantize(values)
    assert (decoded - torch.from_numpy(codebook[bins])).abs().mean() < 1e-4
