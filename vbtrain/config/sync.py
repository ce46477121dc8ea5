"""The `sync` section, which has different keys for each backend."""

from typing import Annotated, Literal

from pydantic import Field

from vbtrain.fields import Auto, Count, Positive, Seconds, Section, Texts, Whole, default


class AllReduceSync(Section):
    backend: Literal["all-reduce"] = "all-reduce"
    overlap: Auto | bool = "auto"
    """Communicate during the backward and forward passes. auto: across hosts, and on CUDA."""
    timeout: Seconds = default("10 minutes")
    """The longest wait for another worker, and the longest time without progress."""


class Compressor(Section):
    name: Literal["identity", "sign", "top-k", "random-k", "svd"] = "sign"
    ratio: Annotated[float, Field(gt=0, le=1)] | None = None
    """top-k and random-k: the share of values kept. Default 0.01."""
    rank: Count | None = None
    """svd: default 1."""


class GossipSync(Section):
    backend: Literal["gossip"]
    algorithm: Literal["simple", "average", "choco", "deepsqueeze", "moniqua", "power"] = "simple"
    topology: str | list[tuple[Whole, Whole]] = "ring"
    """ring, torus, complete, exponential, directed-exponential, one-peer, directed-ring, or a list of edges."""
    overlap: bool = True
    """false: update first, then mix."""
    rate: Auto | Positive = "auto"
    every: Count = 1
    compressor: Compressor | None = None
    """choco and deepsqueeze. Default: sign."""
    only_large: bool | None = None
    """Compress only tensors of two or more dimensions. Default: true for power, else false."""
    theta: Positive | None = None
    """moniqua: the bound on the distance between neighbours. Default 0.25."""
    rank: Count | None = None
    iterations: Count | None = None
    warm_start: bool | None = None
    shared_randomness: bool | None = None
    sign_vectors: bool | None = None
    timeout: Seconds = default("10 minutes")


class SwarmSync(Section):
    backend: Literal["dht"]
    swarm: str = Field("vbtrain", min_length=1)
    """Peers with the same name train together."""
    peers: Texts = []
    """The address of any member; empty starts a new swarm."""
    listen: str = "127.0.0.1"
    """An IP address of this machine, with an optional :port."""
    announce: str | None = None
    """The address, with an optional :port, at which others reach this peer."""
    min_peers: Count = 1
    timeout: Seconds = default("30 seconds")
    patience: Seconds = default("1 hour")
    """How long to wait for `min_peers` before saving and failing."""
    accumulate: Literal["device", "cpu"] = "device"
    transport: Literal["gloo", "p2p"] = "gloo"
    client: bool = False
    """p2p only: accept no connections."""
    compression: Literal["none", "fp16", "8bit"] = "none"
    identity: str | None = None
    """A key file, made if missing, that keeps this peer's address the same."""
    relays: Texts = []
    relay: bool = False
    """Serve as a relay for others."""
    port_mapping: bool = False


SECTIONS: dict[str, type[Section]] = {"all-reduce": AllReduceSync, "gossip": GossipSync, "dht": SwarmSync}
Sync = Annotated[AllReduceSync | GossipSync | SwarmSync, Field(discriminator="backend")]
