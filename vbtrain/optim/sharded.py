"""Run an optimizer that updates each element or tensor independently on this worker's shard of the parameters."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from vbtrain.comm.group import WorkerGroup
from vbtrain.errors import UsageError
from vbtrain.optim.kinds import Group
from vbtrain.optim.labels import is_moment, labels_by_parameter, read_labels, write_labels
from vbtrain.optim.placeholder import StatePlaceholder
from vbtrain.params.base import ParamShard, Weights
from vbtrain.params.shards import gather_shards
from vbtrain.requirements import Requirements
from vbtrain.schedule.rules import Scaling

History = tuple[int, float, float]  # a parameter's number of updates, and the products of their beta1 and beta2 values

_FUSED = (optim.SGD, optim.Adam, optim.AdamW)
_ENGINE_SET_KEYS = ("params", "lr", "fused", "weight_decay", "betas", "eps")
_NO_HISTORY = (0, 1.0, 1.0)
_GATHER_SECONDS = 30.0  # how long a worker that uses `optimizer.state` waits for the others to do the same


class ShardedOptimizer:
    """Steps a user's optimizer on this worker's shards.

    The user's parameter groups keep their values. Each update temporarily swaps in copies that hold the step's learning
    rate and this worker's shards.
    """

    def __init__(
        self,
        optimizer: optim.Optimizer,
        requirements: Requirements,
        state_dtype: torch.dtype | None,
        history: dict[str, History],
        group: WorkerGroup,
    ) -> None:
        self._group = group
        self.optimizer = optimizer
        self._requirements = requirements
        self._state_dtype = state_dtype
        self._history = history
        # Fused kernels round differently at the ends of a slice, which exact mode cannot allow.
        self._fuse = type(optimizer) in _FUSED and not requirements.exact
        self._private_state: dict[Tensor, Any] | None = None
        self._placeholder: StatePlaceholder | None = None
        self.state_was_used = False  # by other code, while it was private
        self._hooks: list[Any] = []

    def attach(self, weights: Weights) -> None:
        """Bind to the layout of `weights`, and keep this worker's shard of any state that the optimizer has."""
        optimizer = self.optimizer
        self._weights = weights
        self._names = list(weights.trained)
        self._parameters = list(weights.trained.values())
        self._fuse &= self._parameters[0].device.type != "xla"  # XLA's compiler fuses by itself
        self._fuse &= not any(parameter.is_complex() for parameter in self._parameters)  # the kernels are real
        existing = {name: optimizer.state.pop(parameter, {}) for name, parameter in weights.trained.items()}
        if weights.reducer.shards > 1 or self._requirements.parameter_dtype:
            self._private_state = defaultdict(dict)
            self._placeholder = optimizer.state = StatePlaceholder(dict, optimizer.state)
            self._placeholder.fetch = self._lend_state
            self._hooks = [
                optimizer.register_state_dict_pre_hook(_refuse_state_dict),
                optimizer.register_load_state_dict_pre_hook(_refuse_state_dict),
            ]
        for shard, group in self._shards():
            values = existing[shard.slot.name]
            parameter = self._parameters[shard.index]
            self._set_state(shard, group, values, {key for key in values if is_moment(parameter, key, values[key])})

    def _lend_state(self) -> dict[Tensor, Any]:
        """Give the optimizer its full state until the next update, and return it. All workers must call this."""
        if self.optimizer.state is not self._placeholder:
            return self.optimizer.state
        if self._weights.lockstep:
            raise UsageError("A sharded model's optimizer has no whole `state` to read or edit. Set `model.shards: 1`.")
        self._weights.reducer.wait()
        patience = min(_GATHER_SECONDS, self._group.timeout)
        if self._weights.reducer.shards > 1 and not self._group.try_barrier("optimizer.state", patience):
            raise UsageError(
                "Each worker holds a shard of `optimizer.state`, and not all of them have come to use it. Use it on "
                "every worker, or pass shards=1 (`optimizer.shards: 1`)."
            )
        self._gather_state()
        self.state_was_used = True
        return self.optimizer.state

    def _take_state_back(self) -> None:
        """Make the state private again, if it has been lent, or other code has assigned to `optimizer.state`."""
        if self._placeholder is not None and self.optimizer.state is not self._placeholder:
            self._remove_hooks()
            self.attach(self._weights)

    def for_replica(self, weights: Weights, history: dict[str, History]) -> "ShardedOptimizer":
        """Return a copy that steps the same optimizer with a state of its own."""
        replica = copy.copy(self)
        replica._weights = weights
        replica._history = history
        replica._private_state = defaultdict(dict)
        replica._hooks = []
        return replica

    @property
    def state(self) -> dict[Tensor, Any]:
        """Return the optimizer state, keyed by each shard's master weights."""
        return self.optimizer.state if self._private_state is None else self._private_state

    def _groups_by_index(self) -> dict[int, Group]:
        """Return the group of each trained parameter in this optimizer, keyed by the parameter's index."""
        groups = {id(parameter): group for group in self.optimizer.param_groups for parameter in group["params"]}
        return {
            index: groups[id(parameter)] for index, parameter in enumerate(self._parameters) if id(parameter) in groups
        }

    def _shards(self) -> list[tuple[ParamShard, Group]]:
        """Return this worker's shards of this optimizer's parameters, each with its group."""
        groups = self._groups_by_index()
        return [(shard, groups[shard.index]) for shard in self._weights.local_shards if shard.index in groups]

    def _set_state(self, shard: ParamShard, group: Group, values: Mapping[str, Any], moments: set[str]) -> None:
        """Set a shard's optimizer state from the state of the full parameter."""
        dtype = self._state_dtype if shard.low_precision else None
        values = {key: shard.cut(value) if key in moments else value for key, value in values.items()}
        self.state.pop(shard.master, None)
        if values:
            self.state[shard.master] = _copy_state(values, moments, shard.master, dtype, self._is_fused(group), group)

    def _is_fused(self, group: Group) -> bool:
        """Return whether to fuse: if the group asks for it or leaves it to us, but never in exact mode."""
        fuse_by_default = self._fuse and group.get("fused") is None and group.get("foreach") is None
        return not self._requirements.exact and (fuse_by_default or bool(group.get("fused")))

    @torch.no_grad()
    def step(self, used: int, scaling: Scaling) -> None:
        """Update the parameters whose bit is set in `used`."""
        self._take_state_back()
        optimizer = self.optimizer
        groups = self._groups_by_index()
        shards = [
            (shard, groups[shard.index])
            for shard in self._weights.local_shards
            if used >> shard.index & 1 and shard.index in groups
        ]
        bare_step = getattr(type(optimizer).step, "__wrapped__", type(optimizer).step)  # without the step hooks

        def one_at_a_time(_: optim.Optimizer) -> None:
            """Step each shard separately, so that the whole state is never in float32 at once."""
            self._take_state_back()  # from a step hook
            for shard, group in shards:
                self._convert_state(shard, shard.master.dtype)
                self._step([(shard, group)], scaling, lambda: bare_step(optimizer))
                self._convert_state(shard, self._state_dtype)

        if self._state_dtype:
            optim.Optimizer.profile_hook_step(one_at_a_time)(optimizer)
            vars(optimizer)["_opt_called"] = True  # torch's schedulers check this flag
        else:
            self._step(shards, scaling, optimizer.step)
        betas = {id(group): _betas(group, scaling) for group in optimizer.param_groups}
        for index, group in groups.items():
            if used >> index & 1:
                updates, beta1_product, beta2_product = self._history_of(index)
                beta1, beta2 = betas[id(group)]
                self._history[self._names[index]] = (updates + 1, beta1_product * beta1, beta2_product * beta2)

    def _history_of(self, index: int) -> History:
        return self._history.get(self._names[index], _NO_HISTORY)

    def _convert_state(self, shard: ParamShard, dtype: torch.dtype | None) -> None:
        """Cast a shard's moments to `dtype`, unless `keep_fp32` exempts it."""
        state = self.state.get(shard.master, {}) if shard.low_precision else {}
        state.update({key: value.to(dtype) for key, value in state.items() if is_moment(shard.master, key, value)})

    def _step(self, shards: Sequence[tuple[ParamShard, Group]], scaling: Scaling, step: Callable[[], object]) -> None:
        """Call `step` while the optimizer holds temporary groups with these shards and the scaled settings."""
        optimizer = self.optimizer
        state = self.state
        originals = optimizer.param_groups, optimizer.state
        user_groups = {id(group): group for group in originals[0]}
        # Parameters with different histories cannot share a group: fused SGD and the bias correction in
        # `_scaled_group` assume a single history.
        batches: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
        for shard, group in shards:
            shard.master.grad = shard.gradient.to(shard.master.device)
            history = self._history_of(shard.index) if scaling.betas else None
            batches[id(group), history, bool(state.get(shard.master))].append(shard.master)
        groups = [
            self._scaled_group(user_groups[key], history, scaling) | {"params": masters}
            for (key, history, _), masters in batches.items()
        ]
        optimizer.param_groups = groups
        optimizer.state = state  # type: ignore[assignment]
        try:
            step()
        finally:
            optimizer.param_groups, optimizer.state = originals
            for shard, _ in shards:
                shard.master.grad = None
        for (key, _, _), group in zip(batches, groups, strict=True):  # some optimizers keep counters in their groups
            user_groups[key].update({name: value for name, value in group.items() if name not in _ENGINE_SET_KEYS})

    def _scaled_group(self, user_group: Group, history: History | None, scaling: Scaling) -> Group:
        """Return a copy of the user's group with this step's scaling applied to its hyperparameters."""
        group = user_group | {"lr": float(user_group["lr"]) * scaling.rate}
        if "fused" in group:
            group["fused"] = self._is_fused(user_group) or None
        if scaling.gradient * scaling.decay != 1 and "weight_decay" in user_group:
            group["weight_decay"] = user_group["weight_decay"] * scaling.gradient * scaling.decay
        if scaling.betas and history:
            # torch's bias correction assumes beta**t, but the betas have varied from step to step. The difference is
            # folded into the learning rate and epsilon.
            updates, beta1_product, beta2_product = history
            beta1, beta2 = _betas(user_group, scaling)
            group["betas"] = (beta1, beta2)
            root = math.sqrt((1 - beta2_product * beta2) / (1 - beta2 ** (updates + 1)))
            correction = root * (1 - beta1 ** (updates + 1)) / (1 - beta1_product * beta1)
            group["lr"] *= correction
            group["eps"] = user_group["eps"] / math.sqrt(scaling.betas) * root
            if user_group.get("decoupled_weight_decay"):
                group["weight_decay"] = group["weight_decay"] / correction
        return group

    def state_dict(self, names: Mapping[int, str]) -> dict[str, Any]:
        self._take_state_back()
        labelled = [write_labels(shard, self.state.get(shard.master, {})) for shard, _ in self._shards()]
        return {label: value for shard_state in labelled for label, value in shard_state.items()}

    def load_state_dict(self, state: Mapping[str, Any], parameters: Mapping[str, Tensor]) -> None:
        self._take_state_back()
        labels = labels_by_parameter(state)
        for shard, group in self._shards():
            self._set_state(shard, group, *read_labels(state, labels[shard.slot.name]))

    def release(self) -> None:
        """Give the optimizer its full state in torch's usual form. If it is sharded, all workers must call this."""
        self._take_state_back()
        self._gather_state()
        self._placeholder = None

    @torch.no_grad()
    def _gather_state(self) -> None:
        shards = {shard.index: shard for shard, _ in self._shards()}
        state = self.state
        if isinstance(self.optimizer.state, StatePlaceholder):
            self.optimizer.state = defaultdict(dict, dict.items(self.optimizer.state))
        for index, group in self._groups_by_index().items():
            parameter = self._parameters[index]
            shard = shards.get(index)
            local = state.pop(shard.master, {}) if shard else {}
            if self._private_state is None:
                values = local
                moments = {key for key, value in local.items() if is_moment(parameter, key, value)}
            else:
                whole = gather_shards(self._weights.reducer, write_labels(shard, local) if shard else {})
                values, moments = read_labels(whole, whole)
            if values:
                self.optimizer.state[parameter] = _copy_state(
                    values, moments, parameter, None, group.get("fused"), group
                )
        self._private_state = None
        self._remove_hooks()

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _copy_state(
    values: Mapping[str, Any], moments: set[str], like: Tensor, dtype: torch.dtype | None, fused: object, group: Group
) -> dict[str, Any]:
    """Copy a parameter's optimizer state, with each tensor on the device where torch expects it."""
    state = {}
    for key, value in values.items():
        if key in moments:
            value = torch.empty_like(like, dtype=dtype).copy_(value)
        elif isinstance(value, Tensor):
            on_host = key == "step" and not (fused or group.get("capturable"))
            value = value.to("cpu" if on_host else like.device, copy=True)
        state[key] = value
    return state


def _betas(group: Group, scaling: Scaling) -> tuple[float, float]:
    """Return the group's two betas, raised to the power that `scaling` gives."""
    beta1, beta2 = (float(beta) ** (scaling.betas or 1) for beta in group.get("betas", (1, 1))[:2])
    return beta1, beta2


def _refuse_state_dict(*_: object) -> None:
    raise UsageError(
        "The engine holds the optimizer's state in shards, until all workers call engine.close(). "
        "Use engine.save() and engine.load(), or pass shards=1."
    )
