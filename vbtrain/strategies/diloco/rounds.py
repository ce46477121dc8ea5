"""DiLoCo's outer loop ends each fragment's round, averages the replicas' changes, and takes the outer step."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vbtrain.comm.communicator import Communicator
from vbtrain.comm.thread import CommThread, PendingOp
from vbtrain.devices.base import Device
from vbtrain.membership.base import Membership
from vbtrain.names import under
from vbtrain.schedule.plan import part
from vbtrain.strategies.diloco.options import DilocoOptions
from vbtrain.strategies.diloco.replica import LocalReplica, ReplicaState
from vbtrain.strategies.diloco.wire import ROW, Mean, average

log = logging.getLogger(__name__)


class Rounds:
    """This class holds the outer optimizer's momentum and the state of each fragment's round.

    No replica state is active while `advance` runs, so each has its current buffers in its own tensors.
    """

    def __init__(
        self, options: DilocoOptions, delay: int, shared: ReplicaState, membership: Membership, step: int, samples: int
    ) -> None:
        self._options = options
        self._delay = delay
        self._shared = shared
        self._membership = membership
        row_ranges = [part(range(len(shared.weights) // ROW), options.fragments, n) for n in range(options.fragments)]
        self._spans = [slice(rows.start * ROW, rows.stop * ROW) for rows in row_ranges]
        self._momentum = torch.zeros_like(shared.weights)
        self._thread = CommThread(Device()) if delay else None
        self.due: list[int] = []  # fragments whose round has ended, and that have not been sent yet
        self._apply_at: dict[int, int] = {}  # for each fragment in flight, the step at which its update is applied
        self._pending: dict[int, PendingOp] = {}
        self._means: dict[int, Mean] = {}
        self._samples_before = samples  # the run's sample count when the first fragment was last sent
        self.lost_samples = 0
        self.included = [step] * options.fragments  # the last step that each fragment of the shared weights includes

    def mark_due(self, local_steps: int, all_fragments: bool) -> None:
        """Mark the fragments whose round ends after this many local steps as due. With `all_fragments`, mark all."""
        every = self._options.every
        fragments = self._options.fragments
        ended = [n for n in range(fragments) if all_fragments or local_steps % every == n * every // fragments]
        self.due += [fragment for fragment in ended if fragment not in self.due]

    def advance(self, replicas: Mapping[int, LocalReplica], step: int, samples: int, ignore_delay: bool) -> bool:
        """Apply the outer updates whose delay has elapsed, and send the fragments that are due.

        With `ignore_delay`, apply every update now. Return False if a swarm's exchange failed; that fragment then stays
        due.
        """
        self._apply_updates(replicas, step, ignore_delay)
        while self.due:
            if not self._send(self.due[0], replicas, step, samples):
                return False
            self.due.pop(0)
            self._apply_updates(replicas, step, ignore_delay)
        return True

    def _send(self, fragment: int, replicas: Mapping[int, LocalReplica], step: int, samples: int) -> bool:
        """Average one fragment, in the background if there is a delay. Return False if a swarm's exchange failed."""
        span = self._spans[fragment]
        shared = self._shared
        contributions = {}
        errors = {}
        for number, replica in replicas.items():
            contributions[number], errors[number] = replica.contribute(fragment, span, shared)
        buffers = {}
        if fragment == 0:
            buffers = {name: buffer.to("cpu", copy=True) for name, buffer in shared.buffers.items()}

        def exchange(comm: Communicator | None) -> None:
            size = span.stop - span.start
            self._means[fragment] = average(
                comm, contributions, size, self._options.bits, shared.weights.dtype, buffers
            )

        if self._thread:
            self._pending[fragment] = self._thread.start(partial(self._membership.transact, exchange))
        elif not self._membership.transact(exchange):
            self._means.pop(fragment, None)
            return False
        elif fragment == 0:
            self._count_lost_samples(step, samples)
        for number, error in errors.items():
            replicas[number].mark_sent(fragment, span, error)
        self._apply_at[fragment] = step + self._delay
        if fragment == 0:
            self._samples_before = samples
        return True

    def _count_lost_samples(self, step: int, samples: int) -> None:
        """Count and log the samples that the run has consumed in this round, but that no contribution includes."""
        lost = samples - self._samples_before - self._means[0].samples
        if lost > 0:
            self.lost_samples += lost
            log.warning(f"The round that ends at step {step:,} lacks {lost:,} samples, of peers that were lost in it.")

    def _apply_updates(self, replicas: Mapping[int, LocalReplica], step: int, ignore_delay: bool) -> None:
        """Take the outer step for each fragment whose delay has elapsed, and update the replicas."""
        ready = [fragment for fragment, apply_at in self._apply_at.items() if ignore_delay or apply_at <= step]
        for fragment in ready:
            self._wait([fragment])
            mean = self._means.pop(fragment)
            span = self._spans[fragment]
            weights = self._shared.weights
            self.included[fragment] = self._apply_at.pop(fragment) - self._delay
            if mean.change is None:
                continue
            # This is Nesterov momentum. Unfused operations round the same way wherever a fragment begins.
            change = mean.change.to(weights.device)
            momentum = self._options.outer_momentum
            velocity = self._momentum[span].mul_(momentum).add_(change)
            weights[span] -= (change + velocity * momentum) * self._options.outer_lr
            for replica in replicas.values():
                replica.apply_outer_update(span, weights)
            for name, values in mean.buffers.items():
                for replica_state in (self._shared, *replicas.values()):
                    replica_state.buffers[name].copy_(values)

    def _wait(self, fragments: list[int]) -> None:
        """Wait for the background exchanges of these fragments."""
        for fragment in fragments:
            if pending := self._pending.pop(fragment, None):
                pending.wait()

    def state_dict(self) -> dict[str, Any]:
        """Return the state with the results in flight, so that they are applied at the same step after a resume."""
        self._wait(list(self._pending))
        tensors: dict[str, Tensor] = {"momentum": self._momentum}
        for fragment, mean in self._means.items():
            if mean.change is not None:
                tensors[f"change/{fragment}"] = mean.change
            tensors |= {f"buffer/{name}": buffer for name, buffer in mean.buffers.items()}
        bookkeeping = [list(self.due), list(self._apply_at.items()), self._samples_before, self.lost_samples]
        return tensors | {"rounds": bookkeeping, "included": list(self.included)}

    def load_state_dict(self, state: Mapping[str, Any], with_in_flight: bool) -> None:
        """Load the outer momentum if its shape fits, and if `with_in_flight` also the rounds that are open."""
        due, apply_at, samples_before, self.lost_samples = state["rounds"]
        if state["momentum"].shape == self._momentum.shape:
            self._momentum.copy_(state["momentum"])
        if not with_in_flight:
            self.included = [min(state["included"])] * len(self.included)
            return
        self.included = list(state["included"])
        self.due = list(due)
        self._apply_at = dict(apply_at)
        self._samples_before = samples_before
        buffers = {name: buffer.clone() for name, buffer in under("buffer/", state).items()}
        for fragment in self._apply_at:
            change = state[f"change/{fragment}"].clone() if f"change/{fragment}" in state else None
            self._means[fragment] = Mean(change, {} if fragment else buffers, 0)

    def close(self) -> None:
        if self._thread:
            self._thread.close()
