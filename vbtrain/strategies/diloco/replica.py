"""A worker may hold several DiLoCo replicas. They take turns in the user's model, which is pointed at their weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Reducer
from vbtrain.errors import UsageError
from vbtrain.optim.parameters import special_parameters
from vbtrain.params.buffers import Buffers
from vbtrain.params.flat import FlatWeights
from vbtrain.params.model_buffers import find_buffers
from vbtrain.replica import Replica
from vbtrain.strategies.base import StrategyContext
from vbtrain.strategies.diloco.options import DilocoOptions
from vbtrain.strategies.diloco.wire import Contribution, decode, encode


class ReplicaState:
    """This holds a replica together with its values of the model's buffers, so that the model can be switched to it.

    The shared weights are one such state, and each local replica is another.
    """

    def __init__(self, model: nn.Module, replica: Replica) -> None:
        assert isinstance(replica.weights, FlatWeights)
        self.replica = replica
        self.flat_weights = replica.weights
        self._buffer_refs = {name: ref for name, ref in find_buffers(model, {}).items() if ref.current is not None}
        self.weights = replica.weights.flat()
        self.buffers = {name: buffer.clone() for name, buffer in self._model_buffers().items()}

    def _model_buffers(self) -> dict[str, Any]:
        """Return the buffers that are in the model now, by name."""
        return {name: ref.current for name, ref in self._buffer_refs.items()}

    @torch.no_grad()
    def deactivate(self) -> None:
        """Save the model's buffers here, before the model is switched to another state."""
        for name, buffer in self._model_buffers().items():
            if buffer is None or buffer.shape != self.buffers[name].shape:
                raise UsageError(f"The buffer '{name}' changes its shape, so DiLoCo's replicas cannot average it.")
            self.buffers[name].copy_(buffer)

    @torch.no_grad()
    def activate(self) -> None:
        """Point the model at these weights, and copy these buffers into it."""
        self.flat_weights.point_model_here()
        for name, buffer in self._model_buffers().items():
            buffer.copy_(self.buffers[name])


class LocalReplica(ReplicaState):
    """A replica that takes local steps with its own weights and optimizer state, and sends its change in each round."""

    def __init__(self, context: StrategyContext, options: DilocoOptions, delay: int) -> None:
        """Start from the model's current weights and buffers. Afterwards, the model points at this replica."""
        model = context.model
        shared = context.replica
        trained = dict(shared.weights.trained)
        device = shared.device
        dtype = next(iter(trained.values())).dtype.to_real()
        buffers = Buffers(model, device, dtype, {}, separate_slots=context.options.exact)
        buffers.add_rules(shared.weights.buffers.rules())
        requirements = replace(context.requirements, shards=1, whole_batch_norm=False)  # its batch is one local pass
        weights = FlatWeights(model, buffers, Reducer(device), WorkerGroup(), requirements)
        weights.bind(trained, special_parameters(model, shared.optimizers.given, context.options))
        super().__init__(model, Replica(weights, shared.optimizers.for_replica(weights), device))
        self._bits = options.bits
        self._round_state: dict[str, Tensor] = {}
        if options.bits < 32:
            # The quantization error is carried over, and added to the next change.
            self._round_state["error"] = torch.zeros_like(self.weights)
        if delay:
            self._round_state["sent"] = self.weights.clone()  # each fragment as it was when it was last sent
        # For each fragment, the loss's count and the number of samples since it was last sent.
        self.counted = [[0.0, 0] for _ in range(options.fragments)]

    def count_step(self) -> None:
        """Add the local step that has just committed to each fragment's counts."""
        stats = self.replica.stats
        for counted in self.counted:
            counted[0] += stats.total_count * self.replica.has_gradient  # a skipped update adds no weight
            counted[1] += stats.samples

    def contribute(self, fragment: int, span: slice, shared: ReplicaState) -> tuple[Contribution, Tensor | None]:
        """Return this replica's contribution to a fragment's round, and its new quantization error, if any.

        This changes no state until `mark_sent` is called, because a swarm's round may fail.
        """
        count, samples = self.counted[fragment]
        change = shared.weights[span] - self.weights[span]
        corrected = self._round_state["error"][span] + change if "error" in self._round_state else None
        message = encode(change if corrected is None else corrected, self._bits)
        changed_buffers = {}
        if fragment == 0:  # buffers are averaged with the first fragment
            for name, buffer in self.buffers.items():
                if not buffer.equal(shared.buffers[name]):
                    changed_buffers[name] = buffer.to("cpu", copy=True)
        contribution = Contribution(count, int(samples), message.cpu(), changed_buffers)
        if corrected is None or not count:
            return contribution, None
        return contribution, corrected - decode(message, self._bits, corrected.dtype)

    def mark_sent(self, fragment: int, span: slice, error: Tensor | None) -> None:
        """Record that the contribution was sent: reset the fragment's counts, and keep its error and weights."""
        self.counted[fragment] = [0.0, 0]
        if error is not None:
            self._round_state["error"][span] = error
        if "sent" in self._round_state:
            self._round_state["sent"][span] = self.weights[span]

    def apply_outer_update(self, span: slice, shared: Tensor) -> None:
        """Take the new shared weights, plus the local progress made since this fragment was sent."""
        progress = self.weights[span] - self._round_state["sent"][span] if "sent" in self._round_state else 0
        self.weights[span] = shared[span] + progress

    def state_dict(self) -> dict[str, Any]:
        """Return this replica's state. The model must point at it. Frozen parameters are shared, and so left out."""
        trained = {f"model/{name}" for name in self.flat_weights.trained}
        state = {key: value for key, value in self.replica.model_state().items() if key in trained or "/" not in key}
        state |= {
            f"model/{name}": buffer for name, buffer in self.buffers.items()
        } | self.replica.optimizers.parameter_state()
        tensors = {key: value.detach() for key, value in state.items() if isinstance(value, Tensor)}
        return state | tensors | self._round_state | {"counted": self.counted}

    def load_state_dict(self, state: Mapping[str, Any], with_weights: bool) -> None:
        """Load the optimizer state, and if `with_weights` also the weights and the state of the open round."""
        self.replica.optimizers.load_parameter_state(state)
        if with_weights:
            self.replica.load_model_state(state)
            self.counted = [list(counts) for counts in state["counted"]]
            for name, tensor in self._round_state.items():
                tensor.copy_(state[name])
