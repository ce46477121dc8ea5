"""Run an optimizer that updates each element or tensor independently on this worker's shard of the parameters."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from vbtrain.comm.group import WorkerGroup
from vbtrain.errors import UsageError
from vbtrain.optim.fused import FUSED_KINDS, can_step, fused_step, has_global_hooks, is_torchs_step
from vbtrain.optim.groups import NO_HISTORY, History, UsedGroup, extend_histories, scaled_group
from vbtrain.optim.kinds import Group, has_own_step
from vbtrain.optim.labels import is_moment, labels_by_parameter, read_labels, write_labels
from vbtrain.optim.placeholder import StatePlaceholder
from vbtrain.params.base import ParamShard, Weights
from vbtrain.params.shards import gather_shards
from vbtrain.requirements import Requirements
from vbtrain.schedule.rules import Scaling

_ENGINE_SET_KEYS = ("params", "lr", "fused", "weight_decay", "betas", "eps")
_GATHER_SECONDS = 30.0  # how long a worker that uses `optimizer.state` waits for the others to do the same


class _Batch(NamedTuple):
    """Shards that are updated together, as one temporary group."""

    group: Group  # the user's
    scaled: Group
    shards: list[ParamShard]
    states: list[dict[str, Any]]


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
        engine_hook: object,
    ) -> None:
        """`engine_hook` is the step hook that the engine itself has registered."""
        self._engine_hook = engine_hook
        self._group = group
        self.optimizer = optimizer
        self._requirements = requirements
        self._state_dtype = state_dtype
        self._history = history
        # Fused kernels round differently at the ends of a slice, which exact mode cannot allow.
        self._fuse = type(optimizer) in FUSED_KINDS and not requirements.exact
        self._private_state: dict[Tensor, Any] | None = None
        self._placeholder: StatePlaceholder | None = None
        self._attached_state: object = None  # `optimizer.state` as `attach` left it
        self.state_was_used = False  # by other code, while it was private
        self._hooks: list[Any] = []

    def attach(self, weights: Weights) -> None:
        """Bind to the layout of `weights`, and keep this worker's shard of any state that the optimizer has."""
        optimizer = self.optimizer
        self._weights = weights
        self._names = list(weights.trained)
        self._parameters = list(weights.trained.values())
        self._sorted_for: object = None
        self._has_torchs_step = type(optimizer) in FUSED_KINDS and is_torchs_step(type(optimizer).step)
        self._has_torchs_step &= self._parameters[0].device == weights.sums.buffer.means.device
        self._fuse &= self._parameters[0].device.type != "xla"  # XLA's compiler fuses by itself
        self._fuse &= not any(parameter.is_complex() for parameter in self._parameters)  # the kernels are real
        existing = {name: optimizer.state.pop(parameter, {}) for name, parameter in weights.trained.items()}
        if weights.reducer.shards > 1 or self._requirements.parameter_dtype:
            self._private_state = defaultdict(dict)
            self._placeholder = optimizer.state = StatePlaceholder(dict, optimizer.state)
            self._placeholder.fetch = self._expose_full_state
            self._hooks = [
                optimizer.register_state_dict_pre_hook(_refuse_state_dict),
                optimizer.register_load_state_dict_pre_hook(_refuse_state_dict),
            ]
        self._attached_state = optimizer.state
        for shard, group in self._shards():
            values = existing[shard.slot.name]
            parameter = self._parameters[shard.index]
            self._set_state(shard, group, values, {key for key in values if is_moment(parameter, key, values[key])})

    def _expose_full_state(self) -> dict[Tensor, Any]:
        """Give the optimizer its full state until the next update, and return it. All workers must call this."""
        if self.optimizer.state is not self._placeholder:
            return self.optimizer.state
        if self._weights.shards_model:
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

    def _reshard_state(self) -> None:
        """If `optimizer.state` was gathered, assigned or loaded since `attach`, take this worker's shard of it again.

        The fused kernels need each moment in its parameter's memory format, and the step counts on the device.
        """
        owns_user_state = (
            self._placeholder is not None or self._private_state is None
        )  # a replica has a state of its own
        if owns_user_state and self._attached_state is not None and self.optimizer.state is not self._attached_state:
            self._remove_hooks()
            self.attach(self._weights)

    def for_replica(self, weights: Weights, history: dict[str, History]) -> "ShardedOptimizer":
        """Return a copy that steps the same optimizer with a state of its own."""
        replica = copy.copy(self)
        replica._weights = weights
        replica._history = history
        replica._private_state = defaultdict(dict)
        replica._hooks = []
        replica._sorted_for = None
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

    def _used_groups(self, used: int) -> list[UsedGroup]:
        """Sort the parameters in the mask `used` by group. The result is kept until the mask or a group changes."""
        user_groups = self.optimizer.param_groups
        key = (used, [(id(group), *map(id, group["params"])) for group in user_groups])
        if key != self._sorted_for:
            self._sorted_for = key
            groups = {index: group for index, group in self._groups_by_index().items() if used >> index & 1}
            names: dict[int, list[str]] = defaultdict(list)
            shards: dict[int, list[ParamShard]] = defaultdict(list)
            for index, group in groups.items():
                names[id(group)].append(self._names[index])
            for shard in self._weights.local_shards:
                if shard.index in groups:
                    shards[id(groups[shard.index])].append(shard)
            self._sorted = [UsedGroup(group, names[id(group)], shards[id(group)]) for group in user_groups]
        return self._sorted

    def step(self, used: int, scaling: Scaling) -> None:
        """Update the parameters whose bit is set in `used`. Autograd must be off."""
        self._reshard_state()
        optimizer = self.optimizer
        used_groups = self._used_groups(used)
        if self._state_dtype:
            optim.Optimizer.profile_hook_step(lambda _: self._step_each_shard(used_groups, scaling))(optimizer)
        else:
            batches = [batch for each in used_groups for batch in self._batches(each.group, each.shards, scaling)]
            if self._may_call_kernels(batches):
                for batch in batches:
                    fused_step(batch.scaled, [shard.gradient for shard in batch.shards], batch.states)
            else:
                self._step(batches, optimizer.step)
        vars(optimizer)["_opt_called"] = True  # torch's schedulers check this flag
        for each in used_groups:
            extend_histories(self._history, each, scaling)

    def _batches(self, group: Group, shards: Sequence[ParamShard], scaling: Scaling) -> list[_Batch]:
        """Divide a group's shards by their histories, since fused SGD and the bias correction assume a single one."""
        state = self.state
        batches: dict[tuple[History | None, bool], _Batch] = {}
        for shard in shards:
            own_state = state.get(shard.master, {})
            history = self._history.get(self._names[shard.index], NO_HISTORY) if scaling.betas else None
            batch = batches.get((history, bool(own_state)))
            if batch is None:
                scaled: Group = scaled_group(group, history, scaling, self._is_fused(group)) | {"params": []}
                batch = batches[history, bool(own_state)] = _Batch(group, scaled, [], [])
            batch.scaled["params"].append(shard.master)
            batch.shards.append(shard)
            batch.states.append(own_state)
        return list(batches.values())

    def _may_call_kernels(self, batches: Sequence[_Batch]) -> bool:
        """Return whether `optimizer.step` would do nothing but call the fused kernels."""
        if not self._has_torchs_step or has_global_hooks() or has_own_step(self.optimizer, self._engine_hook):
            return False
        return all(can_step(batch.scaled, batch.states[0]) for batch in batches)

    def _step_each_shard(self, used_groups: Sequence[UsedGroup], scaling: Scaling) -> None:
        """Step each shard separately, so that the whole state is never in float32 at once."""
        self._reshard_state()  # a step hook may have just gathered it
        kind = type(self.optimizer)
        bare_step = getattr(kind.step, "__wrapped__", kind.step)  # without the step hooks
        for used in used_groups:
            for shard in used.shards:
                self._convert_state(shard, shard.master.dtype)
                self._step(self._batches(used.group, [shard], scaling), lambda: bare_step(self.optimizer))
                self._convert_state(shard, self._state_dtype)

    def _convert_state(self, shard: ParamShard, dtype: torch.dtype | None) -> None:
        """Cast a shard's moments to `dtype`, unless `keep_fp32` exempts it."""
        state = self.state.get(shard.master, {}) if shard.low_precision else {}
        state.update({key: value.to(dtype) for key, value in state.items() if is_moment(shard.master, key, value)})

    def _step(self, batches: Sequence[_Batch], step: Callable[[], object]) -> None:
        """Call `step` while the optimizer holds the batches' temporary groups."""
        optimizer = self.optimizer
        state = self.state
        originals = optimizer.param_groups, optimizer.state
        shards = [shard for batch in batches for shard in batch.shards]
        for shard in shards:
            shard.master.grad = shard.gradient.to(shard.master.device)
        optimizer.param_groups = [batch.scaled for batch in batches]
        optimizer.state = state  # type: ignore[assignment]
        try:
            step()
        finally:
            optimizer.param_groups, optimizer.state = originals
            for shard in shards:
                shard.master.grad = None
        for batch in batches:  # some optimizers keep counters in their groups
            batch.group.update({name: value for name, value in batch.scaled.items() if name not in _ENGINE_SET_KEYS})

    def state_dict(self, names: Mapping[int, str]) -> dict[str, Any]:
        self._reshard_state()
        labelled = [write_labels(shard, self.state.get(shard.master, {})) for shard, _ in self._shards()]
        return {label: value for shard_state in labelled for label, value in shard_state.items()}

    def load_state_dict(self, state: Mapping[str, Any], parameters: Mapping[str, Tensor]) -> None:
        self._reshard_state()
        labels = labels_by_parameter(state)
        for shard, group in self._shards():
            self._set_state(shard, group, *read_labels(state, labels[shard.slot.name]))

    def release(self) -> None:
        """Give the optimizer its full state in torch's usual form. If it is sharded, all workers must call this."""
        self._reshard_state()
        self._gather_state()
        self._placeholder = None
        self._attached_state = None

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


def _refuse_state_dict(*_: object) -> None:
    raise UsageError(
        "The engine holds the optimizer's state in shards, until all workers call engine.close(). "
        "Use engine.save() and engine.load(), or pass shards=1."
    )
