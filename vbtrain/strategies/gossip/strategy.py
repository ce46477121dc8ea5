"""D-PSGD (Lian et al. 2017) as a backend."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vbtrain.comm.reducer import Backend, Replica, Requirements, refuse_sharding
from vbtrain.comm.stats import REDO, StepStats, from_fixed, to_fixed
from vbtrain.errors import InputError
from vbtrain.schedule.plan import RankAssignment
from vbtrain.strategies.gossip.method import Method
from vbtrain.strategies.gossip.mixer import Mixer
from vbtrain.strategies.gossip.topology import Edges

log = logging.getLogger(__name__)

_AGREE_SECONDS, _AGREE_STEPS = 2.0, 100  # workers agree after whichever comes first


class Gossip(Backend):
    """Each worker updates its own replica, and every `every` steps mixes it with its neighbours'.

    With `overlap`, messages travel while the gradient is computed; without, mixing follows the update.
    """

    replicas_equal = False

    def __init__(
        self,
        algorithm: str = "simple",
        *,
        topology: str | Edges = "ring",
        rate: float | str = "auto",
        overlap: bool = True,
        every: int = 1,
        **options: Any,
    ) -> None:
        if every < 1:
            raise InputError(f"`every` counts steps, and cannot be {every}.")
        self._method = Method(algorithm, topology, rate, options)
        self._options = {"algorithm": algorithm, "topology": topology, "rate": rate, **options}
        self._overlap, self._every = overlap, every
        self._agreed_at, self._stretch, self._steps_since = time.monotonic(), 1, 0

    def check(self, requirements: Requirements, workers: int | None) -> None:
        super().check(requirements, workers)
        refuse_sharding("gossip", requirements, "each worker has its own weights and moments")
        refusals = {
            "`exact`: replicas differ by design, so the result depends on the workers": requirements.exact,
            "fp16: its loss scale needs all workers to agree in every step; bf16 works": requirements.fp16,
            "AdaScale, an adaptive batch or the noise scale: they need each mean gradient": requirements.noise,
            "`gradient_dtype`: it sends weights, and no gradients": requirements.gradient_dtype,
        }
        for what in filter(refusals.get, refusals):
            raise InputError(f"Gossip cannot have {what}. Turn it off, or use all-reduce.")
        if workers:
            self._method.topology(workers)

    def describe(self, requirements: Requirements, workers: int, parameters: Sequence[Tensor]) -> dict[str, str]:
        topology, shapes = self._method.topology(workers), [tuple(parameter.shape) for parameter in parameters]
        sent = sum(
            operator.bytes_per_round()
            for rank in range(workers)
            for _, operator in self._method.operators(shapes, torch.float32, rank, topology, 0)
        )
        order = "overlapped" if self._overlap else "sequential"
        return {
            "mixing": f"{self._method.algorithm} at rate {self._method.rate(topology):.4g}, {order}",
            "spectral gap": f"{topology.gap():.4f}",
            "bytes per step": f"{sent / workers / self._every:,.0f} from each worker",
        }

    def attach(self, replica: Replica) -> None:
        super().attach(replica)
        options: Any = self._options
        self.mixer = Mixer(replica.parameters, **options, seed=replica.identity()["seed"], group=self.group)

    def begin(self) -> RankAssignment:
        if self.mixer._pending_op is None:  # else this is a second try at the step, and its round is under way
            self._due = (self.replica.step + 1) % self._every == 0
            self.mixer.rounds = self.replica.step // self._every
            if self._due and self._overlap:
                self.mixer.start()
        return RankAssignment(self.group.rank, self.group.size, rotate=True)

    def reduce(self, stats: StepStats) -> StepStats:
        if REDO not in stats.votes:
            self.mixer.wait()
        return stats

    def mix(self) -> None:
        self._steps_since += 1
        if self._due and not self._overlap:
            self.mixer.mix()

    def should_agree(self) -> bool:
        return self._steps_since >= self._stretch

    def agree(self, all_stats: list[StepStats]) -> list[StepStats]:
        # Only what the log needs travels: beside a compressed round, whole tallies would be large.
        rows = [
            [each.count, {name: from_fixed(total) for name, total in each.sums.items()}, each.votes]
            for each in all_stats
        ]
        pace = (time.monotonic() - self._agreed_at) / len(all_stats)
        paces, all_rows = zip(*self.group.gather([pace, rows]), strict=True)
        self._stretch = max(1, min(int(_AGREE_SECONDS / max(paces)), 4 * self._stretch, _AGREE_STEPS))
        self._agreed_at, self._steps_since = time.monotonic(), 0
        return [
            StepStats.merge(
                StepStats(count=count, sums={name: to_fixed(total) for name, total in sums.items()}, votes=votes).pack()
                for count, sums, votes in step
            )
            for step in zip(*all_rows, strict=True)
        ]

    @contextmanager
    def consensus(self) -> Iterator[dict[str, float]]:
        self.mixer.wait()
        tensors = [tensor.detach() for tensor in (self.weights, *self.replica.float_buffers())]
        own = [tensor.clone() for tensor in tensors]
        mean = torch.cat([tensor.reshape(-1).to("cpu", self.weights.dtype) for tensor in own])
        metrics = self._check_theta() if self._method.algorithm == "moniqua" else {}
        self.mixer._comm.all_reduce(mean)
        _fill(tensors, mean.div_(self.group.size).split([tensor.numel() for tensor in tensors]))
        distance = float((own[0] - self.weights).double().square().sum())
        try:
            yield metrics | {"consensus_distance": sum(self.group.gather(distance)) / self.group.size}
        finally:
            _fill(tensors, own)

    def _check_theta(self) -> dict[str, float]:
        """Moniqua decodes wrongly, with no other sign of it, once neighbours are further apart than theta."""
        neighbours, own = self.mixer._topology.neighbours(self.group.rank), self.weights.cpu()
        received = {source: torch.empty_like(own) for source in neighbours.sources}
        self.mixer._comm.exchange(dict.fromkeys(neighbours.targets, own), received)
        gap = max(
            self.group.gather(max((float((theirs - own).abs().max()) for theirs in received.values()), default=0.0))
        )
        if gap >= self._method.theta:
            log.warning(
                f"Replicas are further apart than theta ({self._method.theta}). Raise it, or lower optimizer.lr."
            )
        return {"neighbour_gap": gap}

    def state(self) -> dict[str, Tensor]:
        self.mixer.wait()
        return {
            f"{self._method.algorithm}/{name}": tensor
            for _, operator in self.mixer._operators
            for name, tensor in operator.state.items()
        }

    def close(self) -> None:
        self.mixer.close()


def _fill(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value.view(tensor.shape))
