"""Define the `sync` section, which has different keys for each backend."""

from typing import Annotated, Literal

from pydantic import Field

from vbtrain.fields import ON_OR_OFF, Auto, Count, Positive, Seconds, Section, default
from vbtrain.membership.swarm.options import TrainingSwarmOptions
from vbtrain.strategies.diloco.options import DilocoOptions
from vbtrain.strategies.gossip.options import MixingOptions, RoundOptions


class AllReduceSync(Section):
    """The default backend, in which all workers sum their gradients in every step."""

    backend: Literal["all-reduce"] = "all-reduce"
    """The name of the backend."""
    overlap: Auto | bool = "auto"
    """Whether to communicate during the backward and forward passes. `auto` does so across hosts, and on CUDA."""
    timeout: Seconds = default("10 minutes")
    """The longest wait for another worker, and the longest time without progress. It may be at most 720 hours."""
    diloco: Annotated[DilocoOptions | None, ON_OR_OFF] = None


class Compressor(Section):
    """How `choco` and `deepsqueeze` compress their messages. `compressor: sign` is short for `{name: sign}`."""

    name: Literal["identity", "sign", "top-k", "random-k", "svd"] = "sign"
    """The kind of compression."""
    ratio: Annotated[float, Field(gt=0, le=1)] | None = None
    """For `top-k` and `random-k`: the share of the values that is sent. By default it is 0.01."""
    rank: Count | None = None
    """For `svd`: the rank of the approximation. By default it is 1."""


class GossipSync(Section, RoundOptions, MixingOptions):
    """The gossip backend, in which each worker mixes its own replica with those of a few neighbours."""

    backend: Literal["gossip"]
    """The name of the backend."""
    compressor: Compressor | None = None
    only_large: bool | None = None
    """Whether to compress only tensors with two or more dimensions, and mix the others with `simple`. By default only
    `power` does so.
    """
    theta: Positive | None = None
    """For `moniqua`: the bound on the distance between neighbours' weights. By default it is 0.25. An evaluation warns
    if the distance has reached it.
    """
    rank: Count | None = None
    """For `power`: the rank of the approximation. By default it is 1."""
    iterations: Count | None = None
    """For `power`: the number of power iterations for each edge and step. By default it is 1."""
    warm_start: bool | None = None
    """For `power`: whether each step starts from the previous vectors. By default it does."""
    shared_randomness: bool | None = None
    """For `power`: whether all edges draw the same vectors. By default they do not."""
    sign_vectors: bool | None = None
    """For `power` with rank 1: whether the vectors are rounded to their signs. By default they are not."""
    timeout: Seconds = default("10 minutes")
    """The longest wait for another worker, and the longest time without progress. It may be at most 720 hours."""


class SwarmSync(Section, TrainingSwarmOptions):
    """The backend of a swarm, whose peers come and go and need no shared disk. It needs the extra `dht`."""

    backend: Literal["dht"]
    """The name of the backend."""
    # The library takes these two as numbers of seconds.
    timeout: Seconds = default(f"{TrainingSwarmOptions.timeout} seconds")  # type: ignore[assignment]
    """The swarm continues without a member that is silent for this long."""
    patience: Seconds = default(f"{TrainingSwarmOptions.patience} seconds")  # type: ignore[assignment]
    """How long to wait for `min_peers` before saving and failing."""
    diloco: Annotated[DilocoOptions | None, ON_OR_OFF] = None


SECTIONS: dict[str, type[Section]] = {"all-reduce": AllReduceSync, "gossip": GossipSync, "dht": SwarmSync}
Sync = Annotated[AllReduceSync | GossipSync | SwarmSync, Field(discriminator="backend")]
