"""Swarms of real processes."""

import asyncio
import json
import shlex
import shutil
import signal
import socket
import struct
import subprocess
import time

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from lab import chaos
from lab.processes import last_step, on_ranks, rows, summary, wait_until
from tests.support import faulty
from vbtrain import SwarmAverager
from vbtrain.comm.communicator import Traffic
from vbtrain.errors import PeerLost
from vbtrain.membership.swarm.streams import StreamCommunicator

SECRET = {"VBTRAIN_SWARM_SECRET": "correct horse battery staple"}


def members(run):
    return [len(row["members"]) for row in rows(run, "members", "events.jsonl")]


@pytest.mark.parametrize("transport", ["gloo", "p2p"])
def test_four_peers_started_at_once_form_one_swarm_with_one_workers_bits(hard, transport):
    hard.run("alone")
    hard.run(
        "swarm",
        "workers=4",
        "sync.backend=dht",
        f"sync.transport={transport}",
        "sync.accumulate=cpu",
        "--stop-after",
        7,
    )
    assert members(hard / "swarm") == [4]
    hard.vbtrain("resume", "swarm/peers/2", "sync.backend=all-reduce", "workers=2")
    assert summary(hard / "swarm/peers/2")["weights_sha256"] == summary(hard / "alone")["weights_sha256"]


@pytest.mark.slow
def test_a_peers_checkpoint_restarts_the_swarm_and_a_timed_batch_replays(hard):
    settings = ["stop=1500 samples", "lr.warmup=0", "lr.reference_batch=16"]
    hard.run("swarm", "workers=2", "sync.backend=dht", "batch.seconds=0.03", *settings, "--stop-after", 5)
    assert "starts the swarm again" in hard.vbtrain("resume", "swarm/peers/1", "workers=1").stderr
    hard.run("replay", "batch.trace=swarm/peers/1/trace.csv", *settings)
    assert len({row["batch_size"] for row in rows(hard / "replay")}) > 1
    assert summary(hard / "replay")["weights_sha256"] == summary(hard / "swarm/peers/1")["weights_sha256"]


@pytest.mark.slow
def test_joining_by_the_printed_command_being_turned_away_and_leaving(project):
    expected = chaos.unbroken_hash(project.path, 300)
    (project / "slow").write_text("0.05")
    first = project.start("run", "config.yaml", "sync.backend=dht", "sync.min_peers=2", "output=first", env=SECRET)
    wait_until(lambda: "Waiting for peers" in first.stderr, "the first peer to wait")
    join = shlex.split(first.stderr.partition("To add a peer: vbtrain ")[2].splitlines()[0])
    refusals = [
        (
            project.start(*join, "optimizer.lr=0.5", "output=no", env=SECRET),
            "optimizer lr is [0.01] in the swarm and [0.5] here",
        ),
        (project.start(*join, "output=never", env={"VBTRAIN_SWARM_SECRET": "wrong"}), "has another secret"),
    ]
    for command, message in refusals:
        assert message in command.wait(2).stderr
    assert last_step(project / "first") == 0 and not (project / "no").exists() and not (project / "never").exists()
    second = project.start(*join, "output=second", env=SECRET)
    wait_until(lambda: last_step(project / "second") >= 5, "two peers")
    third = project.start(*join, "output=third", env=SECRET)
    wait_until(lambda: last_step(project / "third"), "the third peer")
    first.signal_all(signal.SIGINT)
    first.wait(130)
    (project / "slow").write_text("0")
    assert "fetched from a member" in third.wait().stderr and rows(project / "third")[0]["step"] > 5
    second.wait()
    assert summary(project / "second")["weights_sha256"] == summary(project / "third")["weights_sha256"] == expected
    assert (project / "third/trace.csv").read_text() == (project / "unbroken/trace.csv").read_text()
    written = b"".join(path.read_bytes() for path in project.path.rglob("*") if path.is_file())
    assert b"correct horse" not in written + first.stderr.encode()


def test_a_killed_local_peer_is_replaced_alone(project):
    project.write(faulty.CONFIG | {"exact": True, "stop": 150, "sync": {"backend": "dht", "min_peers": 2}})
    assert "Peer 0 was killed" in project.run("swarm", env={"FAULT": "killed:0:6"}).stderr
    project.run("alone", "sync.backend=all-reduce", "workers=1", "checkpoint.every=1000")
    assert summary(project / "swarm")["weights_sha256"] == summary(project / "alone")["weights_sha256"]
    assert not rows(project / "swarm/peers/1", "restart", "events.jsonl")


def test_an_unreachable_peer_list(hard):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = (
            f"/ip4/127.0.0.1/tcp/{closed.getsockname()[1]}/p2p/12D3KooWEXCrDx3KyzXiagt2Sn3MmTd44MmtHzQNV8wJQ6rHUkjQ"
        )
        assert (
            "No peer answers"
            in hard.run("run", "sync.backend=dht", "sync.timeout=1", f"sync.peers={address}", status=1).stderr
        )


@pytest.mark.parametrize(("transport", "mid_round"), [("gloo", False), ("p2p", True)])
@pytest.mark.slow
def test_chaos(tmp_path, transport, mid_round):
    assert len(chaos.churn_swarm(tmp_path, 4, 0, transport, mid_round)["kill"]) >= 3


@pytest.mark.slow
def test_a_partition_heals(project, namespaces):
    expected = chaos.unbroken_hash(project.path, 400)
    (project / "slow").write_text("0.08")
    with namespaces(3) as network, chaos.Swarm(project.path) as swarm:
        for host in range(3):
            swarm.advance(
                [swarm.add(f"sync.listen={network.address(host)}", env=SECRET, namespace=network.names[host])], 1
            )
        peers = list(swarm.peers)
        network.cut_off(0)
        wait_until(lambda: [members(peer)[-1] for peer in peers] == [1, 2, 2], "both sides to go on")
        network.heal()
        wait_until(lambda: [members(peer)[-1] for peer in peers] == [3, 3, 3], "one swarm again")
        assert swarm.finish() == {expected}


LEAKY = """
import torch
def model():
    return torch.nn.Linear(4000, 1)
def data(split):
    return [torch.full((4000,), 0.123456)] * 64 if split == "train" else None
def loss(model, batch):
    return model(batch).sum() + (model.bias**2).sum() * len(batch), len(batch)
"""


@pytest.mark.parametrize("transport", ["p2p", "gloo"])
def test_a_client_behind_a_firewall_trains_and_only_gloo_shows_gradients(project, namespaces, transport):
    if not (shutil.which("nft") and shutil.which("tcpdump")):
        pytest.skip("needs nftables and tcpdump")
    project.write(LEAKY, "leaky.py")
    project.write(
        {
            "model": "leaky.py:model",
            "data": "leaky.py:data",
            "loss": "leaky.py:loss",
            "batch": {"size": 12, "micro": 2},
            "stop": 6,
        }
    )
    project.run("alone")
    with (
        namespaces(3) as network,
        chaos.Swarm(project.path, f"sync.transport={transport}", "sync.min_peers=3") as swarm,
    ):
        if transport == "p2p":
            network.drop_inbound(2)
        listen = [
            "ip",
            "netns",
            "exec",
            network.names[2],
            "tcpdump",
            "-i",
            "eth0",
            "-U",
            "--immediate-mode",
            "-B",
            "30000",
            "-Z",
            "root",
        ]
        with subprocess.Popen([*listen, "-w", project / "capture", "tcp"], stderr=subprocess.PIPE) as capture:
            try:
                capture.stderr.readline()
                for host in range(3):
                    place = "sync.client=true" if (host, transport) == (2, "p2p") else "sync.listen=0.0.0.0"
                    peer = swarm.add(place, env=SECRET, namespace=network.names[host])
                    wait_until((peer / "metrics.jsonl").exists, "a peer to be let in")
                assert len(swarm.finish()) == 1
            finally:
                capture.terminate()
    assert_close(load_file(peer / "model.safetensors"), load_file(project / "alone/model.safetensors"))
    captured, gradient = (project / "capture").read_bytes(), (torch.full((8,), 0.123456) * 4).numpy().tobytes()
    assert len(captured) > 50_000 and b"correct horse" not in captured
    assert (gradient in captured) == (transport == "gloo")


def test_a_peer_behind_a_firewall_is_reached_through_a_relay(hard, namespaces):
    if not shutil.which("nft"):
        pytest.skip("needs nftables")
    hard.run("alone")
    with namespaces(3) as network, chaos.Swarm(hard.path, "sync.transport=p2p", "sync.min_peers=3") as swarm:
        network.drop_inbound(1)
        network.drop_inbound(2)
        known = ["sync.listen=0.0.0.0:4001", f"sync.announce={network.address(0)}", "sync.identity=peer.key"]
        relay = swarm.add(*known, "sync.relay=true", env=SECRET, namespace=network.names[0])
        wait_until((relay / "peer.txt").exists, "the relay")
        address = (relay / "peer.txt").read_text().strip()
        swarm.add(f"sync.relays=[{address}]", env=SECRET, namespace=network.names[1])
        swarm.add("sync.client=true", f"sync.peers={address}", env=SECRET, namespace=network.names[2])
        assert swarm.finish() == {summary(hard / "alone")["weights_sha256"]}
        hard.run("again", "sync.backend=dht", *known, "--stop-after", 1, env=SECRET, namespace=network.names[0])
    assert address.startswith(f"/ip4/{network.address(0)}/tcp/4001/")
    assert (hard / "again/peer.txt").read_text().strip() == address


def averaged(group, compression):
    """Ranks 2 and 3 are clients, with no connection between them."""
    values = torch.randn(40_000, generator=torch.Generator().manual_seed(group.rank))
    tensors = [values[:-1].view(3, -1), values[-1]]
    peers = [group.store.get("address").decode()] if group.rank else []
    averager = SwarmAverager(
        tensors, peers=peers, min_peers=4, transport="p2p", client=group.rank > 1, compression=compression
    )
    if group.rank == 0:
        group.store.set("address", averager.address)
    averager.start(weight=group.rank)
    assert averager.wait() == 6
    result = values.clone()
    assert averager.average(0) == 0 and values.equal(result)
    values[7] = torch.inf if group.rank == 3 else 0
    averager.average()
    assert not values.isfinite().all()
    group.gather(None)
    averager.close()
    return result


@pytest.mark.parametrize(("compression", "error"), [("none", 1e-6), ("fp16", 1e-3), ("8bit", 0.04)])
def test_weighted_averaging_alone_gives_everyone_the_same_bits(compression, error):
    expected = sum(rank * torch.randn(40_000, generator=torch.Generator().manual_seed(rank)) for rank in range(4)) / 6
    first, *others = on_ranks(averaged, 4, compression)
    assert (first - expected).norm() / expected.norm() < error and all(first.equal(other) for other in others)


def pestered(group):
    from vbtrain.membership.swarm.node import Node
    from vbtrain.membership.swarm.options import SwarmOptions
    from vbtrain.membership.swarm.streams import PROTOCOL

    value = torch.tensor([float(group.rank)])
    averager = SwarmAverager(
        [value], peers=[group.store.get("address").decode()] if group.rank else [], min_peers=2, transport="p2p"
    )
    if group.rank == 0:
        group.store.set("address", averager.address)
        stranger = Node(SwarmOptions())

        async def pester():
            _, reader, writer = await stranger.p2p.call_binary_stream_handler(
                await stranger.dial([averager.address]), PROTOCOL
            )
            writer.write(b"\xff" * 64)
            stranger.signatures._key = b"another key"
            while not averager._session.directory.node.signatures.rejected:  # a DHT call is given up after a second
                await stranger.contact([averager.address])
                await stranger.dht.store("vbtrain/vbtrain", json.dumps({"record": 1}), time.time() + 60, "junk")
                await asyncio.sleep(0.05)
            return await reader.read()

        assert stranger.call(pester(), 30) == b"" and averager._session.directory.node.signatures.rejected
        stranger.close()
    group.gather(None)
    averager.average()
    group.gather(None)
    averager.close()
    return value.item()


def test_a_strangers_stream_and_records_are_dropped():
    assert on_ranks(pestered, 2) == [0.5, 0.5]


@pytest.mark.parametrize(
    "message",
    [
        struct.pack("<QQ", 1, 1 << 60),
        struct.pack("<QQ", 7, 1024),
        struct.pack("<QQ", 1, 1024) + b"\xff" * 1024,
        struct.pack("<QQQ", 1, 1024, 3) + b"{" * 1016,
    ],
    ids=["oversized", "out of turn", "oversized value", "not JSON"],
)
def test_a_malformed_message_voids_the_round(message):
    ours, theirs = socket.socketpair()
    theirs.sendall(message)
    with ours, theirs, pytest.raises(PeerLost, match=r"malformed|oversized"):
        StreamCommunicator(0, [False, False], {1: ours}, Traffic(), 5).gather(None)
