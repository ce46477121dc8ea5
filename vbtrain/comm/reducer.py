"""What the engine asks of a backend. The defaults are those of a worker on its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from vbtrain.comm.communicator import Traffic
from vbtrain.comm.group import WorkerGroup, find_group
from vbtrain.comm.stats import StepStats
from vbtrain.errors import InputError
from vbtrain.schedule.plan import RankAssignment, part


@dataclass(frozen=True)
class Bucket:
    """A stretch of the flat buffers that travels as one message."""

    span: range
    sharded: bool = True  # false for the model's buffers, whose sums every worker needs
    low_precision: bool = True  # whether narrow wire types apply

    def owned(self, shard: int, shards: int) -> slice:
        owned = part(self.span, shards, shard) if self.sharded else self.span
        return slice(owned.start, owned.stop)

    @property
    def whole(self) -> slice:
        return self.owned(0, 1)


@dataclass(frozen=True)
class Requirements:
    """What a run asks for, before any memory is laid out. A backend refuses what it cannot give."""

    device: torch.device
    shards: int | str = "auto"
    exact: bool = False
    fp16: bool = False
    noise: bool = False
    timed: bool = False
    gradient_dtype: torch.dtype | None = None
    parameter_dtype: torch.dtype | None = None


@dataclass
class Snapshot:
    """A worker's whole state, as JSON and tensors."""

    state: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)


class Replica(Protocol):
    """This worker's copy of the training state, for backends that mix it or hand it over."""

    parameters: list[Tensor]

    @property
    def step(self) -> int: ...
    def float_buffers(self) -> list[Tensor]: ...
    def identity(self) -> dict[str, Any]: ...
    def checksum(self) -> str: ...
    def export(self) -> Snapshot: ...
    def adopt(self, snapshot: Snapshot) -> None: ...


class Backend:
    """One step is `begin`, the micro-batches, `reduce`, the update and `mix`."""

    replicas_equal = True  # false: each worker updates from its own gradient, and tallies stay local
    elastic = False  # whether the members may change from step to step
    overlaps = False  # whether `send` is worth calling during the backward pass
    shards, shard = 1, 0
    group: WorkerGroup

    def check(self, requirements: Requirements, workers: int | None) -> None:
        """Refuse what this backend cannot give, without speaking to anyone. The workers may not be known yet."""
        if requirements.timed:
            raise InputError("A batch set by seconds needs the dht backend, which measures its members' speeds.")

    def find_group(self, process_group: ProcessGroup | None) -> WorkerGroup:
        return find_group(process_group)

    def connect(self, group: WorkerGroup, requirements: Requirements) -> int:
        """Return the most shards there may be."""
        self.group, self.requirements = group, requirements
        return 1

    @property
    def traffic(self) -> Traffic:
        return self.group.traffic

    def allocate(self, buckets: Sequence[Bucket], weights: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        """Return zeroed flat buffers like these meta tensors, and settle `shards` and `shard`."""
        self.buckets = list(buckets)
        self.weights = torch.zeros_like(weights, device=self.requirements.device)
        self.sums = torch.zeros_like(sums, device=self.requirements.device)
        return self.weights, self.sums

    def attach(self, replica: Replica) -> None:
        self.replica = replica

    def ready(self) -> None:
        """The data is known, and with it the replica's whole identity."""

    def pulse(self) -> None:
        """This worker has made progress within a step."""

    def begin(self) -> RankAssignment:
        """This worker's seat for the next step. The replica may be brought forward first."""
        return RankAssignment(self.group.rank, self.group.size)

    def send(self, bucket: Bucket) -> None:
        """Start summing a bucket. Called for all of them, in the same order on all workers, if `overlaps`."""

    def reduce(self, stats: StepStats) -> StepStats:
        """Leave the sums in this worker's slices, and return everyone's tally. A REDO vote in it voids the step."""
        return stats

    def spread(self) -> None:
        """After `reduce`: fetch the sums of the other shards too."""

    def mix(self) -> None:
        """After the update: exchange weights. Some may still be on their way, until `wait`."""

    def should_agree(self) -> bool:
        """Whether the step just done ends a stretch whose tallies `agree` must now merge."""
        return True

    def agree(self, all_stats: list[StepStats]) -> list[StepStats]:
        """Everyone's tallies for the steps since the last call, from what `reduce` returned for them."""
        return all_stats

    def pending(self) -> Sequence[Bucket]:
        """The buckets whose weights are still on their way."""
        return ()

    def wait(self, bucket: Bucket | None = None) -> None:
        """Wait for the weights of one bucket, or of all."""

    @contextmanager
    def consensus(self) -> Iterator[dict[str, float]]:
        """Within the block the model is the one to evaluate and publish. Yields metrics about it."""
        self.wait()
        yield {}

    def describe(self, requirements: Requirements, workers: int, parameters: Sequence[Tensor]) -> dict[str, str]:
        """Lines for the plan of a dry run."""
        return {}

    def report(self) -> dict[str, Any]:
        """More fields for the row of the last step."""
        return {}

    def state(self) -> dict[str, Tensor]:
        """Per-replica tensors for a checkpoint. They are loaded in place."""
        return {}

    def close(self) -> None:
        self.group.close()


def refuse_sharding(backend: str, requirements: Requirements, reason: str) -> None:
    if requirements.shards not in ("auto", 1) or requirements.parameter_dtype:
        raise InputError(f"The {backend} backend cannot shard the optimizer, as {reason}. Use `shards: 1`.")
