"""This module defines the options that every gossip algorithm has. It does not import torch."""

from dataclasses import dataclass
from typing import Literal

from vbtrain.fields import Auto, Count, Positive, Whole


@dataclass(kw_only=True)
class MixingOptions:
    """These options say how one round mixes the replicas."""

    algorithm: Literal["simple", "average", "choco", "deepsqueeze", "moniqua", "power"] = "simple"
    """The gossip algorithm, which decides what a worker sends to its neighbours."""
    topology: str | list[tuple[Whole, Whole]] = "ring"
    """Which workers are neighbours: `ring`, `torus`, `complete`, `exponential`, or a list of edges such as `[[0, 1],
    [1, 2]]`. A list gets Metropolis weights, and must connect all workers. The algorithm `simple` also takes
    `directed-ring`, `directed-exponential` and `one-peer`.
    """
    rate: Auto | Positive = "auto"
    """The diffusion rate, which sets how far a replica moves towards its neighbours. A rate at which mixing is unstable
    is refused.
    """


@dataclass(kw_only=True)
class RoundOptions:
    """These options say when a training run mixes its replicas."""

    overlap: bool = True
    """Whether messages travel while the gradient is computed. If not, a step updates the weights and then mixes."""
    every: Count = 1
    """The replicas mix once in this many steps. With the algorithm `average`, that is local SGD."""
