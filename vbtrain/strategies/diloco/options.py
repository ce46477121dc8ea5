"""This module defines the keys of `sync.diloco`. It does not import torch."""

from typing import Literal, Self

from pydantic import Field, model_validator

from vbtrain.errors import InputError
from vbtrain.fields import MAX_PROCESSES, Auto, Count, LengthOrZero, Positive, Section, Whole


class DilocoOptions(Section):
    """DiLoCo's local steps. `true` takes all the defaults."""

    every: Count = 30
    """The number of local steps in a round."""
    replicas: Count | None = Field(None, le=MAX_PROCESSES)
    """The number of replicas. By default it is the number of workers at the first launch. It cannot be set in a swarm,
    where each peer is one replica.
    """
    after: Auto | LengthOrZero = "auto"
    """How long the run takes ordinary synchronous steps before local steps begin. `auto` is a quarter of the run, in
    whole rounds, or zero if the run has no end.
    """
    outer_lr: Positive = 1.0
    """The outer step's learning rate. The default suits short runs, and the paper uses 0.7 for long ones."""
    outer_momentum: float = Field(0.7, ge=0, lt=1)
    """The outer step's Nesterov momentum. The default suits short runs, and the paper uses 0.9 for long ones."""
    bits: Literal[4, 8, 16, 32] = 32
    """The bits in which each value of a replica's change is sent. Below 32, there is one scale for every 64 values, and
    the quantisation error is sent in the next round.
    """
    fragments: Count = 1
    """The number of parts into which the model is split. Their rounds end at different steps (Douillard et al. 2025).
    """
    delay: Whole | None = None
    """How many steps training continues while a fragment is being sent. By default it is `every` / `fragments`, or 0
    with one fragment. A swarm allows no delay.
    """

    @model_validator(mode="after")
    def _check_round_length(self) -> Self:
        if self.fragments > self.every or (self.delay or 0) >= self.every:
            raise InputError(f"`fragments` may be at most `every` ({self.every}), and `delay` must be below it.")
        return self
