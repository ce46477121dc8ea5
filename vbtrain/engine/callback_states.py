"""Saves and loads the states of a Trainer's callbacks as a part of the training state."""

from collections.abc import Mapping
from typing import Any, Protocol

from vbtrain.checkpoint import jsonable
from vbtrain.checkpoint.slices import TensorSlice
from vbtrain.errors import InputError


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class CallbackStates:
    """The callbacks that have a state, by name."""

    def __init__(self) -> None:
        self._callbacks: Mapping[str, Stateful] = {}
        self._unclaimed: dict[str, dict[str, Any]] = {}  # states that were loaded before their callbacks came

    def track(self, callbacks: Mapping[str, Stateful]) -> None:
        """Include these callbacks from now on, and give them any state that has been loaded for them."""
        self._callbacks = callbacks
        self._distribute(self._unclaimed)
        self._unclaimed = {}

    def untrack(self) -> None:
        self._callbacks = {}

    def state_dict(self, is_first_shard: bool = True) -> dict[str, Any]:
        """Return the JSON values under `callbacks`, and the tensors beside it. Later shards return only slices."""
        states = self._unclaimed | {name: callback.state_dict() for name, callback in self._callbacks.items()}
        joined: dict[str, Any] = {"callbacks": {}}
        for name, state in states.items():
            try:
                joined["callbacks"][name], tensors = jsonable.split(state, f"callback/{name}")
            except InputError as error:
                raise InputError(f"The state of the callback {name}: {error}") from None
            joined |= {key: value for key, value in tensors.items() if is_first_shard or isinstance(value, TensorSlice)}
        return joined

    def load_state_dict(self, joined: Mapping[str, Any]) -> None:
        self._distribute({name: jsonable.decode(values, joined) for name, values in joined["callbacks"].items()})

    def _distribute(self, states: Mapping[str, dict[str, Any]]) -> None:
        self._unclaimed = {name: state for name, state in states.items() if name not in self._callbacks}
        for name, callback in self._callbacks.items():
            if name in states:
                callback.load_state_dict(states[name])
