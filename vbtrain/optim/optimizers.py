"""Step the user's optimizers, each with its own learning-rate rule."""

import copy
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn, optim

from vbtrain.checkpoint import jsonable
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.stats import Finding, Retry, StepStats
from vbtrain.errors import InputError, UsageError, WarnOnce
from vbtrain.names import listed
from vbtrain.optim.groups import History
from vbtrain.optim.kinds import Group, groups_of, has_own_step, is_shardable, parameters_of, with_wrapped
from vbtrain.optim.sharded import ShardedOptimizer
from vbtrain.optim.whole import WholeOptimizer, plain_values
from vbtrain.params.base import Weights
from vbtrain.params.watch import named_parameters
from vbtrain.requirements import Requirements
from vbtrain.schedule.rules import Scaling


class Optimizers:
    """Holds all of the user's optimizers, and steps, saves and loads them together."""

    def __init__(
        self,
        model: nn.Module,
        given: Sequence[Any],
        rules: Sequence[str],
        requirements: Requirements,
        state_dtype: torch.dtype | None,
        group: WorkerGroup,
    ) -> None:
        self._may_choose_shards = requirements.shards == "auto"
        self.given = given
        self.rules = rules
        self._model = model
        self.name = " + ".join(type(optimizer).__name__ for optimizer in given)
        self._members = [with_wrapped(optimizer) for optimizer in given]
        self._all = list(itertools.chain(*self._members))
        self._history: dict[str, History] = {}
        self.parts = [
            ShardedOptimizer(optimizer, requirements, state_dtype, self._history, group, self._refuse_step)
            if is_shardable(type(optimizer))
            else WholeOptimizer(optimizer, f"optimizer/{number}")
            for number, optimizer in enumerate(given)
        ]
        # Whether a step may draw random numbers, as an unknown optimizer's might.
        self.may_use_randomness = any(isinstance(part, WholeOptimizer) for part in self.parts)
        self._with_modes = [optimizer for optimizer in given if _has_modes(optimizer)]
        self._initial_group_counts = [len(getattr(optimizer, "param_groups", ())) for optimizer in given]
        self._initial_groups = self._group_values()
        self._trained_group_indices = [
            number
            for number, group in enumerate(self.groups)
            if any(parameter.requires_grad for parameter in group["params"])
        ]
        first_groups = groups_of(self._members[0])
        # The indices of the groups that the setting `optimizer.lr` controls. A run from a config replaces this guess.
        self.main_groups = [
            number for number, group in enumerate(first_groups) if _rate(group) == _rate(first_groups[0])
        ]
        self._stepping = threading.Event()  # set during `step`; the copies made by `for_replica` share it
        self._warn = WarnOnce()
        self._first_rates = dict[int, float]()
        self._hooks = [
            optimizer.register_step_pre_hook(self._refuse_step)
            for optimizer in self._all
            if hasattr(optimizer, "_optimizer_step_pre_hooks") and hasattr(optimizer, "register_step_pre_hook")
        ]

    @property
    def groups(self) -> list[Group]:
        return groups_of(self._all)

    def parameters(self, number: int) -> dict[int, Tensor]:
        """Return the parameters of the optimizer with this index, keyed by `id`."""
        return parameters_of(groups_of(self._members[number]))

    def attach(self, weights: Weights) -> None:
        """Bind the optimizers to the current layout of `weights`."""
        self._weights = weights
        self._trained = set(map(id, weights.trained.values()))
        for part in self.parts:
            part.attach(weights)

    def for_replica(self, weights: Weights) -> "Optimizers":
        """Return a copy for a replica, which shares the user's parameter groups but has its own state."""
        replica = copy.copy(self)
        replica._weights = weights
        replica._history = {}
        replica._hooks = []
        replica.parts = [
            part.for_replica(weights, replica._history) for part in self.parts if isinstance(part, ShardedOptimizer)
        ]
        return replica

    def forget_state(self) -> None:
        """Clear the optimizers' state, after the replicas have taken it over."""
        self._history.clear()
        for optimizer in self.given:
            optimizer.state.clear()

    def rename(self, renames: Mapping[str, str]) -> None:
        """Move each parameter's update history from its old name to its new one."""
        history = {renames.get(name, name): entry for name, entry in self._history.items()}
        self._history.clear()
        self._history.update(history)

    def unfrozen(self) -> list[str]:
        """Return the names of the optimizers' parameters that require a gradient but are not in the layout yet."""
        trained = self._trained
        groups = [group for group in self.groups if not trained.issuperset(map(id, group["params"]))]
        found = {id(each) for group in groups for each in group["params"] if each.requires_grad} - trained
        if not found:
            return []
        names = [name for name, parameter in named_parameters(self._model).items() if id(parameter) in found]
        if len(names) < len(found):
            raise UsageError("The optimizer has parameters that the model lacks. Put them all in one nn.Module.")
        return names

    def _refuse_step(self, *_: object) -> None:
        """Raise UsageError if an optimizer is stepped by anything other than the engine."""
        if not self._stepping.is_set():
            raise UsageError("engine.update() steps the optimizer. Remove the call to optimizer.step().")

    @property
    def lr(self) -> float:
        """Return the learning rate of the first group that has one, before the rule and the schedule apply."""
        return next((float(group["lr"]) for group in self.groups if group.get("lr") is not None), float("nan"))

    @property
    def main_lr(self) -> float | None:
        """Return the learning rate of the main groups, or None if there is none."""
        return _rate(self.groups[self.main_groups[0]]) if self.main_groups else None

    def set_main_lr(self, rate: float) -> None:
        """Set the learning rate of the main groups, as if the optimizer had been created with it."""
        groups = self.groups
        for number in self.main_groups:
            groups[number]["lr"] = rate
            self._initial_groups[number] = jsonable.encode(jsonable.decode(self._initial_groups[number]) | {"lr": rate})

    def initial_rates(self) -> list[float | None]:
        """Return the initial learning rate of each group that had a trainable parameter at the start."""
        return [_rate(jsonable.decode(self._initial_groups[number])) for number in self._trained_group_indices]

    @property
    def have_modes(self) -> bool:
        """Return whether any optimizer has `train()` and `eval()` methods."""
        return bool(self._with_modes)

    def begin_step(self, stats: StepStats) -> None:
        """Prepare for an attempt at a step, and have the sharding undone if other code needs a whole optimizer."""
        self.train()
        if self._weights.reducer.shards == 1:
            return
        for part in self.parts:
            name = type(part.optimizer).__name__
            is_hooked = has_own_step(part.optimizer, self._refuse_step)
            is_used = isinstance(part, ShardedOptimizer) and part.state_was_used
            if self._weights.shards_model:
                if is_hooked:
                    self._warn(f"{name} has a step hook or a patched `step`, which sees no `.grad` in a sharded model.")
            elif is_hooked or (is_used and self._may_choose_shards):
                stats.add_finding(Finding.UNSHARD, [name])
                stats.retry(Retry.LAYOUT)

    def train(self) -> None:
        """Put the optimizers into training mode.

        A schedule-free optimizer keeps different weights in the model for training and for evaluation.
        """
        for optimizer in self._with_modes:
            optimizer.train()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put the optimizers into evaluation mode within the block.

        Switching back is not exact, so the weights are restored from a copy.
        """
        self.train()
        copies = {
            parameter: parameter.detach().clone() for parameter in self._weights.trained.values() if self._with_modes
        }
        for optimizer in self._with_modes:
            optimizer.eval()
        try:
            yield
        finally:
            self.train()
            for parameter, values in copies.items():
                parameter.detach().copy_(values)

    def step(self, used: int, scaling_of: Callable[[str], Scaling]) -> None:
        """Update the parameters in the mask `used`. `scaling_of` gives the scaling for a rule's name.

        The gradient must already be multiplied by the factor of the first optimizer's rule.
        """
        scalings = list(map(scaling_of, self.rules))
        self._stepping.set()
        try:
            for number, (part, scaling) in enumerate(zip(self.parts, scalings, strict=True)):
                factor = scaling.gradient / scalings[0].gradient
                if factor != 1:
                    parameters = list(self._weights.trained.values())
                    optimized = self.parameters(number)
                    for shard in self._weights.local_shards:
                        if id(parameters[shard.index]) in optimized:
                            shard.gradient.mul_(factor)
                self._check_rate(number, scaling.rate)
                part.step(used, scaling)
        finally:
            self._stepping.clear()

    def _check_rate(self, number: int, rate: float) -> None:
        """Warn if the optimizer with this index would ignore the learning-rate factor `rate`."""
        members = self._members[number]
        name = type(self.given[number]).__name__
        rates = [group.get("lr") for group in groups_of(members)]
        if all(group_rate is None for group_rate in rates):
            if rate != 1:
                self._warn(
                    f"{name} has no `lr`, so the rule and the schedule do not reach it. Use the rule `constant`."
                )
        elif any(isinstance(member, optim.Rprop) for member in members):
            rate *= float(rates[0] or 0)
            if self._first_rates.setdefault(number, rate) != rate:
                self._warn(
                    "Rprop takes only its first step size from the rate, and ignores the changes that the log shows. "
                    "Use the rule and the schedule `constant`, or another optimizer."
                )

    def _group_values(self) -> list[Any]:
        """Return each group's hyperparameters, encoded for JSON."""
        try:
            return [jsonable.encode(plain_values(group)) for group in self.groups]
        except InputError as error:
            raise InputError(f"A setting of {self.name}: {error}") from None

    def state_dict(self) -> dict[str, Any]:
        names = {id(parameter): name for name, parameter in named_parameters(self._model).items()}
        added = [
            [number, position, [names[id(parameter)] for parameter in group["params"]]]
            for number, (optimizer, count) in enumerate(zip(self.given, self._initial_group_counts, strict=True))
            for position, group in enumerate(getattr(optimizer, "param_groups", ()))
            if position >= count
        ]
        state = {"optimizer": self.name, "added_groups": added}
        return (
            state
            | {"groups": self._group_values(), "initial_groups": list(self._initial_groups)}
            | self.parameter_state()
        )

    def parameter_state(self) -> dict[str, Any]:
        """Return the optimizers' state without the hyperparameters of their groups."""
        names = {id(parameter): name for name, parameter in named_parameters(self._model).items()}
        state: dict[str, Any] = {"history": dict(self._history)}
        for part in self.parts:
            state |= part.state_dict(names)
        return state

    def load_parameter_state(self, state: Mapping[str, Any]) -> None:
        """Load what `parameter_state` returned."""
        for part in self.parts:
            part.load_state_dict(state, named_parameters(self._model))
        self._history.clear()
        self._history.update({name: tuple(entry) for name, entry in state["history"].items()})

    def restore_groups(self, state: Mapping[str, Any]) -> None:
        """Add the parameter groups that were added during the saved run."""
        parameters = named_parameters(self._model) if state["added_groups"] else {}
        for number, position, names in state["added_groups"]:
            if missing := [name for name in names if name not in parameters]:
                raise InputError(f"The checkpoint trains {listed(missing)}, which the model lacks. Add it first.")
            if len(self.given[number].param_groups) == position:
                self.given[number].add_param_group({"params": [parameters[name] for name in names]})

    def load_state_dict(self, state: Mapping[str, Any], hyperparameters: bool) -> None:
        """Load the optimizers' state and their groups' hyperparameters.

        Unless `hyperparameters` is set, a setting that the user has changed since the saved run began is kept.
        """
        groups = self.groups
        present = [dict(group) for group in groups]
        self.load_parameter_state(state)
        saved = jsonable.decode(state["groups"])
        initial = state["initial_groups"]
        settings = {key for optimizer in self._all for key in inspect.signature(type(optimizer)).parameters}
        for number, (group, values) in enumerate(zip(groups, saved, strict=False)):
            if hyperparameters or number >= len(self._initial_groups):
                kept = set()
            elif len(initial) != len(self._initial_groups):  # it is not known what the user has changed
                kept = settings
            else:
                saved_initial = dict(initial[number]["dict"])
                current_initial = dict(self._initial_groups[number]["dict"])
                kept = {
                    key
                    for key in current_initial
                    if current_initial[key] != saved_initial.get(key, current_initial[key])
                }
            group.update(present[number] | {key: value for key, value in values.items() if key not in kept})

    def release(self) -> None:
        """Give each optimizer its full state back. If the state is sharded, all workers must call this."""
        for part in self.parts:
            part.release()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _has_modes(optimizer: Any) -> bool:
    return all(callable(getattr(optimizer, method, None)) for method in ("train", "eval"))


def _rate(group: Group) -> float | None:
    return None if group.get("lr") is None else float(group["lr"])
