"""This module implements synchronous data parallelism."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vbtrain.comm.stats import StepStats
from vbtrain.errors import PeerLost
from vbtrain.replica import Replica
from vbtrain.requirements import Requirements
from vbtrain.strategies.base import Reduction, Strategy


class Synchronous(Strategy):
    """There is one replica, whose workers sum their gradients in every step."""

    shards_optimizer = True
    workers_hold_copies = True

    def describe(self, requirements: Requirements, workers: int, parameters: Sequence[Tensor]) -> dict[str, str]:
        value_bytes = 8 if requirements.exact else (requirements.gradient_dtype or torch.float32).itemsize
        size = sum(parameter.numel() for parameter in parameters) * value_bytes
        if requirements.model_shards != 1:
            shards = f"{requirements.count_model_shards(workers)} of the model"
            return {"gradient": f"{size:,} bytes a micro-batch from each worker", "shards": shards}
        return {"gradient": f"{size:,} bytes a step from each worker", "shards": str(requirements.shards)}

    def reduce(self, stats: StepStats, replicas: Sequence[Replica]) -> Reduction:
        (replica,) = replicas
        stats.add(replica.stats)
        replica.weights.reducer.wait()  # buckets sent during the backward pass may still be using the same connections
        membership = self.context.membership
        total = membership.exchange(stats, replica.all_reduce)
        buffer = replica.weights.sums.buffer
        exponents = list(buffer.exponents)
        try:
            replica.accept(total)
            if total.total_count and not total.redo:
                replica.average()
            if membership.group.has_aborted_nccl:
                raise PeerLost("A worker was lost while the gradients were summed.")
        except PeerLost:
            buffer.exponents = exponents  # the survivors take the step again, with the same scales for their sums
            raise
        return Reduction(total, replica.has_gradient, replica.square_norm)
