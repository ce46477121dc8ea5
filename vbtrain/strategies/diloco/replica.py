"""One replica on this worker. Several take turns in the user's one model, which is pointed at their weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Reducer
from vbtrain.engine.checks import treatment_of
from vbtrain.errors import UsageError
from vbtrain.optim.optimizers import Optimizers
from vbtrain.params.base import Parameters
from vbtrain.params.buffers import Buffers, find_buffers
from vbtrain.params.flat import FlatParameters
from vbtrain.strategies.diloco.options import DilocoOptions
from vbtrain.strategies.diloco.wire import Contribution, decode, encode

if TYPE_CHECKING:
    from vbtrain.engine.state import TrainingState


class Occupant:
    """Weights and buffers that the model can be given. The shared ones are such too."""

    def __init__(self, state: "TrainingState", params: Parameters, optimizers: Optimizers) -> None:
        self.params, self.optimizers = params, optimizers
        self._places = {name: each for name, each in find_buffers(state.model, {}).items() if each.current is not None}
        (self.weights,) = params.weight_tensors()
        self.buffers = {name: each.clone() for name, each in self._in_model().items()}

    def _in_model(self) -> dict[str, Any]:
        return {name: place.current for name, place in self._places.items()}

    @torch.no_grad()
    def leave(self) -> None:
        for name, now in self._in_model().items():
            if now is None or now.shape != self.buffers[name].shape:
                raise UsageError(f"The buffer '{name}' changes its shape, so DiLoCo's replicas cannot average it.")
            self.buffers[name].copy_(now)

    @torch.no_grad()
    def enter(self) -> None:
        self.params.occupy_model()
        for name, now in self._in_model().items():
            now.copy_(self.buffers[name])


class Replica(Occupant):
    def __init__(self, state: "TrainingState", options: DilocoOptions, delay: int) -> None:
        """It starts from what the model holds now, and the model then holds it."""
        trained, model = dict(state.params.trained), state.model
        dtype = next(iter(trained.values())).dtype
        buffers = Buffers(model, state.device, dtype, {}, separate_slots=state.options.exact)
        requirements = replace(state.requirements, shards=1)
        params = FlatParameters(model, buffers, Reducer(state.device), WorkerGroup(), requirements)
        params.lay_out(trained, treatment_of(model, state.optimizers.given, state.options))
        super().__init__(state, params, state.optimizers.for_replica(params))
        self._bits, self._kept = options.bits, dict[str, Tensor]()
        if options.bits < 32:
            self._kept["error"] = torch.zeros_like(self.weights)  # what rounding has left out so far
        if delay:
            self._kept["sent"] = self.weights.clone()  # each fragment as it was when it last left
        self.counted = [[0.0, 0] for _ in range(options.fragments)]  # since then: by the loss, and in samples

    def contribute(self, fragment: int, span: slice, shared: Occupant) -> tuple[Contribution, Tensor | None]:
        """Also returns the new error. Nothing changes until `sent`, as a swarm may void the round."""
        (count, samples), change = self.counted[fragment], shared.weights[span] - self.weights[span]
        error = self._kept["error"][span] + change if "error" in self._kept else None
        message = encode(change if error is None else error, self._bits)
        moved = {
            name: each for name, each in self.buffers.items() if not (fragment or each.equal(shared.buffers[name]))
        }
        contribution = Contribution(
            count, int(samples), message.cpu(), {n: t.to("cpu", copy=True) for n, t in moved.items()}
        )
        return contribution, error - decode(message, self._bits, error.dtype) if error is not None and count else None

    def sent(self, fragment: int, span: slice, error: Tensor | None) -> None:
        self.counted[fragment] = [0.0, 0]
        if error is not None:
            self._kept["error"][span] = error
        if "sent" in self._kept:
            self._kept["sent"][span] = self.weights[span]

    def land(self, span: slice, shared: Tensor) -> None:
        """It takes the new shared weights, and keeps the steps that it has made since it sent its own."""
        since = self.weights[span] - self._kept["sent"][span] if "sent" in self._kept else 0
        self.weights[span] = shared[span] + since

    def state_dict(self) -> dict[str, Any]:
        """It must be in the model. Frozen parameters are the shared ones, and stay out."""
        own = {f"model/{name}" for name in self.params.trained}
        state = {key: each for key, each in self.params.state_dict().items() if key in own or "/" not in key}
        state |= {f"model/{name}": each for name, each in self.buffers.items()} | self.optimizers.parts_state()
        tensors = {key: each.detach() for key, each in state.items() if isinstance(each, Tensor)}
        return state | tensors | self._kept | {"counted": self.counted}

    def load_state_dict(self, state: Mapping[str, Any], weights_too: bool) -> None:
        self.optimizers.load_parts_state(state)
        if weights_too:
            self.params.load_state_dict(state)
            self.counted = [list(each) for each in state["counted"]]
            for name, tensor in self._kept.items():
                tensor.copy_(state[name])
