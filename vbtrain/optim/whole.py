"""Run an unknown optimizer as a plain training loop would, on the model's own parameters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vbtrain.checkpoint import jsonable
from vbtrain.errors import InputError
from vbtrain.optim.kinds import Group, groups_of, parameters_of, with_wrapped
from vbtrain.optim.labels import labels_by_parameter, read_labels
from vbtrain.params.base import Weights
from vbtrain.schedule.rules import Scaling


class WholeOptimizer:
    """Steps, saves and loads an optimizer that cannot be sharded. `label` is its key in a checkpoint."""

    def __init__(self, optimizer: Any, label: str) -> None:
        self.optimizer = optimizer
        self._members = with_wrapped(optimizer)
        self._label = label
        self._initial_attributes = list(map(_attributes, self._members))

    def attach(self, weights: Weights) -> None:
        self._weights = weights

    def step(self, used: int, scaling: Scaling) -> None:
        """Update the parameters whose bit is set in `used`."""
        groups = groups_of(self._members)
        parameters = list(self._weights.trained.values())
        optimized = parameters_of(groups)
        shards = [
            shard
            for shard in self._weights.local_shards
            if used >> shard.index & 1 and id(parameters[shard.index]) in optimized
        ]
        for shard in shards:
            shard.master.grad = shard.gradient.to(shard.master.device)
        try:
            with _scaled(groups, "lr", scaling.rate), _scaled(groups, "weight_decay", scaling.gradient * scaling.decay):
                self.optimizer.step()
        finally:
            for shard in shards:
                shard.master.grad = None

    def _members_with_state(self) -> list[Any]:
        """Return the optimizer and those it wraps, if they have a `state_dict`. A wrapper's may omit the others."""
        return [member for member in self._members if hasattr(member, "state_dict")]

    def _parameter_order(self, optimizer: Any, names: Mapping[int, str]) -> list[str]:
        return [names[id(parameter)] for group in groups_of([optimizer]) for parameter in group["params"]]

    def state_dict(self, names: Mapping[int, str]) -> dict[str, Any]:
        """Return the optimizer's checkpoint entries. `names` maps each parameter's `id` to its name."""
        states = [member.state_dict() for member in self._members_with_state()]
        for state in states:
            if "param_groups" in state:
                state["param_groups"] = [plain_values(group, with_params=True) for group in state["param_groups"]]
        references = {key: f"parameter/{name}" for key, name in names.items()}
        try:
            values, tensors = jsonable.split(states, self._label, references)
        except InputError as error:
            raise InputError(f"The state of {type(self.optimizer).__name__}: {error}") from None
        order = [self._parameter_order(member, names) for member in self._members_with_state()]
        # Some optimizers keep a counter or their mode in an attribute, outside their `state_dict`.
        changed = [
            {key: value for key, value in _attributes(member).items() if value != initial.get(key)}
            for member, initial in zip(self._members, self._initial_attributes, strict=True)
        ]
        return tensors | {self._label: {"states": values, "parameters": order, "attributes": jsonable.encode(changed)}}

    def load_state_dict(self, state: Mapping[str, Any], parameters: Mapping[str, Tensor]) -> None:
        if self._label not in state:
            return self._load_by_parameter(state)
        saved = state[self._label]
        names = {id(parameter): name for name, parameter in parameters.items()}
        states = jsonable.decode(saved["states"], _SavedTensors(state, parameters))
        group_lists = [
            (member, member.param_groups)
            for member in self._members
            if "param_groups" in getattr(member, "__dict__", ())
        ]
        attributes = jsonable.decode(saved["attributes"])
        if len(attributes) != len(self._members):
            raise InputError(
                f"{type(self.optimizer).__name__} wrapped other optimizers when it was saved. Resume with the same "
                "ones."
            )
        for optimizer, initial, changed in zip(self._members, self._initial_attributes, attributes, strict=True):
            vars(optimizer).update(initial | changed)
        loads = zip(self._members_with_state(), states, saved["parameters"], strict=True)
        for optimizer, values, order in reversed(list(loads)):
            current_order = self._parameter_order(optimizer, names)
            if current_order != order:
                values = self._reordered(optimizer, values, order, current_order)
            optimizer.load_state_dict(values)
        for optimizer, groups in group_lists:  # torch has made new lists, which a wrapper would no longer share
            optimizer.param_groups = groups

    def _reordered(
        self, optimizer: Any, values: dict[str, Any], saved_order: list[str], current_order: list[str]
    ) -> dict[str, Any]:
        """Renumber a saved `state_dict` to match the current order of the parameters."""
        if values.keys() != {"state", "param_groups"} or not all(isinstance(key, int) for key in values["state"]):
            raise InputError(
                f"{type(optimizer).__name__} was saved with other parameters or groups, and its state does not say "
                "which part belongs to which. Resume with the same ones."
            )
        by_name = {saved_order[number]: entry for number, entry in values["state"].items()}
        state = {number: by_name[name] for number, name in enumerate(current_order) if name in by_name}
        return {"state": state, "param_groups": optimizer.state_dict()["param_groups"]}

    @torch.no_grad()
    def _load_by_parameter(self, state: Mapping[str, Any]) -> None:
        """Load a state that was saved for each parameter, as that of a shardable optimizer is."""
        for name, labels in labels_by_parameter(state).items():
            parameter = self._weights.trained.get(name)
            if parameter is not None:
                values, moments = read_labels(state, labels)
                for key, value in values.items():
                    if key in moments:
                        values[key] = torch.empty_like(parameter).copy_(value)
                    elif isinstance(value, Tensor):
                        values[key] = value.to("cpu" if key == "step" else parameter.device, copy=True)
                self.optimizer.state[parameter] = values

    def release(self) -> None:
        """Do nothing, because the optimizer has always held its own state."""


class _SavedTensors:
    """Looks up the tensors and parameters that a saved state refers to. Each tensor is loaded only once."""

    def __init__(self, state: Mapping[str, Any], parameters: Mapping[str, Tensor]) -> None:
        self._state = state
        self._loaded = {f"parameter/{name}": parameter for name, parameter in parameters.items()}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._loaded:
            self._loaded[name] = self._state[name].clone()
        return self._loaded[name]


def _attributes(optimizer: Any) -> dict[str, Any]:
    """Return the optimizer's attributes that are plain numbers or booleans."""
    return {key: value for key, value in vars(optimizer).items() if isinstance(value, bool | int | float)}


def plain_values(group: Group, with_params: bool = False) -> Group:
    """Return a group's settings without its functions, which the resuming program provides itself."""
    return {key: value for key, value in group.items() if not callable(value) and (with_params or key != "params")}


@contextmanager
def _scaled(groups: list[Group], key: str, factor: float) -> Iterator[None]:
    """Multiply the setting `key` of each group by `factor` within the block."""
    changes = [
        (group, group[key], group[key] * factor) for group in groups if factor != 1 and group.get(key) is not None
    ]
    for group, _, scaled in changes:
        group[key] = scaled
    try:
        yield
    finally:
        for group, value, scaled in changes:  # the optimizer may have changed the value itself in the meantime
            group[key] = value if group[key] is scaled or not factor else group[key] / factor
