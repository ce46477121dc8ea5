"""Define the `sync` section, which has different keys for each backend."""

from typing import Annotated, Literal

from pydantic import Field

from vbtrain.fields import ON_OR_OFF, Auto, Count, Positive, Seconds, Section, default
from vbtrain.membership.swarm.options import TrainingSwarmOptions
from vbtrain.strategies.diloco.options import DilocoOptions
from vbtrain.strategies.gossip.options import MixingOptions, RoundOptions


class AllReduceSync(Section):
    """The settings of the all-reduce backend."""

    backend: Literal["all-reduce"] = "all-reduce"
    overlap: Auto | bool = "auto"
    """Communicate during the backward and forward passes. auto: across hosts, and on CUDA."""
    timeout: Seconds = default("10 minutes")
    """The longest wait for another worker, and the longest time without progress."""
    diloco: Annotated[DilocoOptions | None, ON_OR_OFF] = None


class Compressor(Section):
    """How gossip messages are compressed."""

    name: Literal["identity", "sign", "top-k", "random-k", "svd"] = "sign"
    ratio: Annotated[float, Field(gt=0, le=1)] | None = None
    """top-k and random-k: the share of values kept. Default 0.01."""
    rank: Count | None = None
    """svd: default 1."""


class GossipSync(Section, RoundOptions, MixingOptions):
    """The settings of the gossip backend."""

    backend: Literal["gossip"]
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


class SwarmSync(Section, TrainingSwarmOptions):
    """The settings of the dht backend, which trains in a swarm of peers."""

    backend: Literal["dht"]
    # The library takes these two as numbers of seconds.
    timeout: Seconds = default(f"{TrainingSwarmOptions.timeout} seconds")  # type: ignore[assignment]
    patience: Seconds = default(f"{TrainingSwarmOptions.patience} seconds")  # type: ignore[assignment]
    """How long to wait for `min_peers` before saving and failing."""
    diloco: Annotated[DilocoOptions | None, ON_OR_OFF] = None


SECTIONS: dict[str, type[Section]] = {"all-reduce": AllReduceSync, "gossip": GossipSync, "dht": SwarmSync}
Sync = Annotated[AllReduceSync | GossipSync | SwarmSync, Field(discriminator="backend")]
