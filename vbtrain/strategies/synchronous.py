"""This module implements synchronous data parallelism."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import StepStats
from vbtrain.devices.base import Device
from vbtrain.membership.base import Membership
from vbtrain.requirements import Requirements
from vbtrain.strategies.base import Strategy


class Synchronous(Strategy):
    """There is one replica, whose workers sum their gradients in every step."""

    def describe(self, requirements: Requirements, workers: int, parameters: Sequence[Tensor]) -> dict[str, str]:
        value_bytes = 8 if requirements.exact else (requirements.gradient_dtype or torch.float32).itemsize
        size = sum(parameter.numel() for parameter in parameters) * value_bytes
        if requirements.model_shards != 1:
            shards = f"{requirements.count_model_shards(workers)} of the model"
            return {"gradient": f"{size:,} bytes a micro-batch from each worker", "shards": shards}
        return {"gradient": f"{size:,} bytes a step from each worker", "shards": str(requirements.shards)}

    def make_reducer(self, membership: Membership, device: Device, requirements: Requirements) -> Reducer:
        return membership.make_reducer(device, requirements)

    def reduce(self, stats: StepStats) -> StepStats:
        self.weights.wait()  # buckets sent during the backward pass may still be using the same connections
        return self.membership.exchange(stats, self.weights.reduce)
