"""This module defines the keys of `sync.diloco`. It does not import torch."""

from typing import Literal, Self

from pydantic import Field, model_validator

from vbtrain.errors import InputError
from vbtrain.fields import MAX_PROCESSES, Auto, Count, LengthOrZero, Positive, Section, Whole


class DilocoOptions(Section):
    every: Count = 30
    """Local steps in a round."""
    replicas: Count | None = Field(None, le=MAX_PROCESSES)
    """Default: the workers of the first launch. In a swarm each peer is one."""
    after: Auto | LengthOrZero = "auto"
    """Ordinary synchronous steps come first. auto: a quarter of the run."""
    outer_lr: Positive = 1.0
    outer_momentum: float = Field(0.7, ge=0, lt=1)
    bits: Literal[4, 8, 16, 32] = 32
    fragments: Count = 1
    """Parts of the model, whose rounds end at different steps."""
    delay: Whole | None = None
    """Steps until a fragment's result lands. Default: until the next fragment leaves, or 0 with one fragment."""

    @model_validator(mode="after")
    def _check_round_length(self) -> Self:
        if self.fragments > self.every or (self.delay or 0) >= self.every:
            raise InputError(f"`fragments` may be at most `every` ({self.every}), and `delay` must be below it.")
        return self
