"""This module defines the options that every gossip algorithm has. It does not import torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from vbtrain.fields import Auto, Count, Positive, Whole

_TOPOLOGY = "ring, torus, complete, exponential, directed-exponential, one-peer, directed-ring, or a list of edges."


@dataclass(kw_only=True)
class MixingOptions:
    """These options say how one round mixes the replicas."""

    algorithm: Literal["simple", "average", "choco", "deepsqueeze", "moniqua", "power"] = "simple"
    topology: Annotated[str | list[tuple[Whole, Whole]], Field(description=_TOPOLOGY)] = "ring"
    rate: Auto | Positive = "auto"


@dataclass(kw_only=True)
class RoundOptions:
    """These options say when a training run mixes its replicas."""

    overlap: Annotated[bool, Field(description="false: update first, then mix.")] = True
    every: Count = 1
