"""The outer loop: when each fragment's round ends, its exchange, and the outer step."""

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
from vbtrain.strategies.diloco.replica import Occupant, Replica
from vbtrain.strategies.diloco.wire import ROW, Mean, average

log = logging.getLogger(__name__)


class Rounds:
    """The model is empty while its methods run: every occupant has its own buffers."""

    def __init__(
        self, options: DilocoOptions, delay: int, shared: Occupant, membership: Membership, step: int, samples: int
    ) -> None:
        self._options, self._delay, self._shared, self._membership = options, delay, shared, membership
        rows = [part(range(len(shared.weights) // ROW), options.fragments, n) for n in range(options.fragments)]
        self._spans = [slice(each.start * ROW, each.stop * ROW) for each in rows]
        self._momentum = torch.zeros_like(shared.weights)
        self._thread = CommThread(Device()) if delay else None
        self.due: list[int] = []  # fragments whose round has ended, and that have not left yet
        self._landing: dict[int, int] = {}  # the step of each that has left
        self._pending: dict[int, PendingOp] = {}
        self._means: dict[int, Mean] = {}
        self._samples_before = samples  # when the first fragment last left
        self.lost_samples = 0
        self.included = [step] * options.fragments  # the last step that each fragment of the shared weights has seen

    def note_due(self, local_steps: int, everything: bool) -> None:
        every, fragments = self._options.every, self._options.fragments
        ended = [n for n in range(fragments) if everything or local_steps % every == n * every // fragments]
        self.due += [fragment for fragment in ended if fragment not in self.due]

    def advance(self, replicas: Mapping[int, Replica], step: int, samples: int, at_once: bool) -> bool:
        """Land what has had its time, and send what is due. False if a swarm's round was void, and is still due."""
        self._land(replicas, step, at_once)
        while self.due:
            if not self._send(self.due[0], replicas, step, samples):
                return False
            self.due.pop(0)
            self._land(replicas, step, at_once)
        return True

    def _send(self, fragment: int, replicas: Mapping[int, Replica], step: int, samples: int) -> bool:
        span, shared = self._spans[fragment], self._shared
        offers = {number: each.contribute(fragment, span, shared) for number, each in replicas.items()}
        own = {number: contribution for number, (contribution, _) in offers.items()}
        buffers = {name: each.to("cpu", copy=True) for name, each in shared.buffers.items() if not fragment}

        def exchange(comm: Communicator | None) -> None:
            size, dtype = span.stop - span.start, shared.weights.dtype
            self._means[fragment] = average(comm, own, size, self._options.bits, dtype, buffers)

        if self._thread:
            self._pending[fragment] = self._thread.start(partial(self._membership.transact, exchange))
        elif not self._membership.transact(exchange):
            self._means.pop(fragment, None)
            return False
        elif not fragment and (lost := samples - self._samples_before - self._means[0].samples) > 0:
            self.lost_samples += lost
            log.warning(f"The round that ends at step {step:,} lacks {lost:,} samples, of peers that were lost in it.")
        for number, (_, error) in offers.items():
            replicas[number].sent(fragment, span, error)
        self._landing[fragment] = step + self._delay
        self._samples_before = self._samples_before if fragment else samples
        return True

    def _land(self, replicas: Mapping[int, Replica], step: int, at_once: bool) -> None:
        for fragment in [fragment for fragment, when in self._landing.items() if at_once or when <= step]:
            self._wait([fragment])
            mean, span, weights = self._means.pop(fragment), self._spans[fragment], self._shared.weights
            self.included[fragment] = self._landing.pop(fragment) - self._delay
            if mean.change is None:
                continue
            # Nesterov momentum, in single operations, which round alike wherever a fragment begins.
            change, momentum = mean.change.to(weights.device), self._options.outer_momentum
            velocity = self._momentum[span].mul_(momentum).add_(change)
            weights[span] -= (change + velocity * momentum) * self._options.outer_lr
            for replica in replicas.values():
                replica.land(span, weights)
            for name, values in mean.buffers.items():
                for occupant in (self._shared, *replicas.values()):
                    occupant.buffers[name].copy_(values)

    def _wait(self, fragments: list[int]) -> None:
        for fragment in fragments:
            if pending := self._pending.pop(fragment, None):
                pending.wait()

    def state_dict(self) -> dict[str, Any]:
        """With the results that are on their way, so that they land at the same step after a resume."""
        self._wait(list(self._pending))
        tensors: dict[str, Tensor] = {"momentum": self._momentum}
        for fragment, mean in self._means.items():
            tensors |= {} if mean.change is None else {f"change/{fragment}": mean.change}
            tensors |= {f"buffer/{name}": each for name, each in mean.buffers.items()}
        facts = [list(self.due), list(self._landing.items()), self._samples_before, self.lost_samples]
        return tensors | {"rounds": facts, "included": list(self.included)}

    def load_state_dict(self, state: Mapping[str, Any], in_flight_too: bool) -> None:
        due, landing, samples_before, self.lost_samples = state["rounds"]
        if state["momentum"].shape == self._momentum.shape:
            self._momentum.copy_(state["momentum"])
        if not in_flight_too:
            self.included = [min(state["included"])] * len(self.included)
            return
        self.included = list(state["included"])
        self.due, self._landing, self._samples_before = list(due), dict(landing), samples_before
        buffers = {name: each.clone() for name, each in under("buffer/", state).items()}
        for fragment in self._landing:
            change = state[f"change/{fragment}"].clone() if f"change/{fragment}" in state else None
            self._means[fragment] = Mean(change, {} if fragment else buffers, 0)

    def close(self) -> None:
        if self._thread:
            self._thread.close()
