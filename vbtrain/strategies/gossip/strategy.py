"""This module implements decentralised SGD (Lian et al. 2017) as a strategy."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vbtrain.comm.stats import StepStats, Votes, from_fixed, merge_votes
from vbtrain.data.plan import StepPlan
from vbtrain.errors import InputError, refuse
from vbtrain.fields import take_options
from vbtrain.params.flat import FlatWeights
from vbtrain.params.layout import as_real
from vbtrain.replica import Replica
from vbtrain.requirements import Requirements
from vbtrain.schedule.plan import RankAssignment
from vbtrain.strategies.base import MicroBatch, Reduction, Share, StateOrigin, Strategy, StrategyContext
from vbtrain.strategies.gossip.algorithm import Algorithm
from vbtrain.strategies.gossip.mixer import Mixer
from vbtrain.strategies.gossip.options import RoundOptions
from vbtrain.strategies.gossip.weighting import Weighting

log = logging.getLogger(__name__)

# Workers agree after about this many seconds or this many steps, whichever comes first.
_AGREE_SECONDS = 2.0
_AGREE_STEPS = 100


class GossipStrategy(Strategy):
    """Every worker is a replica, and mixes its weights with those of its neighbours.

    Workers share their statistics and votes only every few steps, in `agree`.
    """

    reduces_gradients = False

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._due = False  # whether the running step has a round of mixing
        self._round_options, self._options = take_options(RoundOptions, options)
        if self._round_options.every < 1:
            raise InputError(f"`every` counts steps, and cannot be {self._round_options.every}. Use 1 or more.")
        self._algorithm = Algorithm(self._options)
        self._votes: Votes = {}  # this worker's votes, held until the next agreement
        self._orders: dict[str, Any] = {}  # requested changes to the live run, held in the same way
        self._agreed_at = time.monotonic()
        self._steps_between_agreements = 1

    def check(self, requirements: Requirements, workers: int | None) -> None:
        requirements.require_flat_weights("gossip", "each worker has its own weights and moments")
        refusals = {
            "`exact`: replicas differ by design, so the result depends on the workers": requirements.exact,
            "fp16: its loss scale needs all workers to agree in every step; bf16 works": requirements.fp16,
            "AdaScale, an adaptive batch or the noise scale: they need each step's mean gradient": requirements.noise,
            "`gradient_dtype`: it sends weights, and no gradients": requirements.gradient_dtype,
            "`buffers`: each replica keeps its own, and evaluation takes their mean": requirements.buffer_rules,
        }
        refuse("Gossip cannot have {}. Turn it off, or use all-reduce.", refusals)
        if requirements.token_counts:
            raise InputError(
                "Gossip workers do not know each other's token counts. Give durations in samples, "
                "or the batch in tokens."
            )
        if workers:
            self._algorithm.topology(workers)

    def describe(self, requirements: Requirements, workers: int, parameters: Sequence[Tensor]) -> dict[str, str]:
        topology = self._algorithm.topology(workers)
        shapes = [tuple(as_real(parameter).shape) for parameter in parameters]
        sent = sum(
            operator.bytes_per_round()
            for rank in range(workers)
            for _, operator in self._algorithm.operators(shapes, torch.float32, rank, topology, 0)
        )
        order = "overlapped" if self._round_options.overlap else "sequential"
        return {
            "mixing": f"{self._algorithm.name} at rate {self._algorithm.rate(topology):.4g}, {order}",
            "spectral gap": f"{topology.gap():.4f}",
            "bytes per step": f"{sent / workers / self._round_options.every:,.0f} from each worker",
        }

    def bind(self, context: StrategyContext) -> None:
        super().bind(context)
        assert isinstance(context.replica.weights, FlatWeights)
        self._weights = context.replica.weights
        self._group = context.membership.group
        self.replica_index = self._group.rank
        self.replica_count = self._group.size
        if hasattr(self, "mixer"):
            self.mixer._retire()
        else:
            self._weighting = Weighting(self._group)
        self.mixer: Mixer = Mixer(self._weights.views(), **self._options, seed=context.options.seed, group=self._group)

    def begin_step(self, assignment: RankAssignment) -> RankAssignment:
        if not self.mixer.in_flight:  # otherwise the step is being retried, and its round is already under way
            done = self.context.progress.step
            self._due = (done + 1) % self._round_options.every == 0
            self.mixer.rounds = done // self._round_options.every
            if self._due and self._round_options.overlap:
                self.mixer.start()
        return RankAssignment(assignment.rank, assignment.size, rotate=True)

    def assign(self, micro_batches: list[MicroBatch], plan: StepPlan) -> list[Share]:
        self._batch_size = plan.size
        return super().assign(micro_batches, plan)

    def reduce(self, stats: StepStats, replicas: Sequence[Replica]) -> Reduction:
        (replica,) = replicas
        stats.add(replica.stats)
        self._votes = merge_votes([self._votes, stats.votes])
        stats.votes = {}
        self._orders = self._orders | stats.orders
        stats.orders = {}
        if not stats.redo:
            self.mixer.wait()
        # Mark every trainable parameter as used, as a neighbour may have a gradient where this worker has none.
        parameters = self._weights.trained.values()
        stats.used = sum(parameter.requires_grad << index for index, parameter in enumerate(parameters))
        replica.accept(stats)
        if not stats.redo:
            replica.average(self._gradient_weight(stats, replica))
        return Reduction(stats, replica.has_gradient, replica.square_norm, covers_batch=False)

    def _gradient_weight(self, stats: StepStats, replica: Replica) -> float:
        """Weight this replica by its part of the batch, so that the replicas' mean follows the whole batch's gradient.

        A worker with no samples steps too, with a gradient of zero.
        """
        size = stats.tokens or stats.samples
        is_whole_batch = any(record.share is not None for record in replica.records)  # its count is no sum over samples
        count = size if is_whole_batch else stats.total_count
        return self._weighting.weight(self.context.progress.step + 1, count, size, self._batch_size)

    def after_update(self, last: bool) -> None:
        if self._due and not self._round_options.overlap:
            self.mixer.mix()
        self._due = False

    def agree(self, steps: Sequence[StepStats], now: bool) -> Sequence[StepStats]:
        if not now and len(steps) < self._steps_between_agreements:
            return ()
        rows = list(map(_pack_row, steps))
        step_seconds = (time.monotonic() - self._agreed_at) / len(steps)
        gathered = self._group.gather([step_seconds, self._votes, self._orders, rows])
        all_step_seconds, all_votes, all_orders, all_rows = zip(*gathered, strict=True)
        steps_in_time = int(_AGREE_SECONDS / max(all_step_seconds))
        self._steps_between_agreements = max(1, min(steps_in_time, 4 * self._steps_between_agreements, _AGREE_STEPS))
        self._agreed_at = time.monotonic()
        self._votes = {}
        self._orders = {}
        agreed = [_merge_rows(step) for step in zip(*all_rows, strict=True)]
        agreed[-1].votes = merge_votes(all_votes)
        agreed[-1].orders = {key: change for orders in all_orders for key, change in orders.items()}
        return agreed

    @contextmanager
    def eval_model(self) -> Iterator[dict[str, float]]:
        self.mixer.wait()
        weights = [self._weights.flat()]
        tensors = [tensor.detach() for tensor in (*weights, *self._weights.buffers.floats())]
        originals = [tensor.clone() for tensor in tensors]
        metrics = self._check_theta(weights) if self._algorithm.name == "moniqua" else {}
        _copy_all(tensors, self.mean(originals))
        pairs = zip(originals, weights, strict=False)  # the buffers at the end are left out
        distance = sum(float((before - after).double().square().sum()) for before, after in pairs)
        try:
            yield metrics | {"consensus_distance": sum(self._group.gather(distance)) / self.replica_count}
        finally:
            _copy_all(tensors, originals)

    def mean(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if not tensors:
            return tensors
        self.mixer.wait()
        reals = [as_real(tensor) for tensor in tensors]
        joined = torch.cat([real.reshape(-1).to("cpu", reals[0].dtype) for real in reals])
        self.mixer.comm.all_reduce(joined)
        parts = joined.div_(self.replica_count).split([real.numel() for real in reals])
        means = [part.view(real.shape) for part, real in zip(parts, reals, strict=True)]
        pairs = zip(means, tensors, strict=True)
        return [torch.complex(*mean.unbind(-1)) if tensor.is_complex() else mean for mean, tensor in pairs]

    def _check_theta(self, weights: Sequence[Tensor]) -> dict[str, float]:
        """Measure the largest difference between neighbours, and warn if it reaches theta.

        Beyond theta, Moniqua decodes wrong values and gives no other sign of it.
        """
        neighbours = self.mixer.topology.neighbours(self.replica_index)
        local = torch.cat([tensor.reshape(-1).cpu() for tensor in weights])
        received = {source: torch.empty_like(local) for source in neighbours.sources}
        self.mixer.comm.exchange(dict.fromkeys(neighbours.targets, local), received)
        gaps = [float((remote - local).abs().max()) for remote in received.values()]
        gap = max(self._group.gather(max(gaps, default=0.0)))
        if gap >= self._algorithm.theta:
            log.warning(
                f"Replicas are further apart than theta ({self._algorithm.theta}). Raise it, or lower optimizer.lr."
            )
        return {"neighbour_gap": gap}

    def state_dict(self) -> dict[str, Any]:
        self.mixer.wait()
        return {f"backend/{self._algorithm.name}/{name}": tensor for name, tensor in self.mixer.state().items()}

    def load_state_dict(self, state: Mapping[str, Any], origin: StateOrigin) -> None:
        super().load_state_dict(state, origin)
        self.mixer._discard()  # a round that an abandoned step began has mixed the weights from before the load
        for name, tensor in self.state_dict().items():
            if origin.same_replicas and name in state and state[name].shape == tensor.shape:
                tensor.copy_(state[name])

    def close(self) -> None:
        self.mixer.close()


def _pack_row(stats: StepStats) -> list[Any]:
    """Return only the statistics that the log needs. All of them would be large compared with a compressed round."""
    sums = {name: from_fixed(value) for name, value in stats.sums.items()}
    counts = {name: from_fixed(value) for name, value in stats.counts.items()}
    row = [stats.total_count, stats.not_finite, sums]
    if counts:
        row.append(counts)
    return row


def _merge_rows(rows: Sequence[list[Any]]) -> StepStats:
    """Merge the workers' results of `_pack_row` for one step."""
    total = StepStats()
    for count, not_finite, sums, *counts in rows:
        total.add_micro_batch(count, 0.0, sums, *counts)
        total.not_finite |= not_finite
    return total


def _copy_all(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value.view(tensor.shape))
