"""Runs an optimizer that treats each element or tensor on its own, on this worker's shard of the parameters."""

import copy
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from vbtrain.errors import UsageError
from vbtrain.optim.kinds import Group
from vbtrain.optim.labels import is_moment, labels_by_parameter, read_labels, write_labels
from vbtrain.params.base import Parameters, ParamShard
from vbtrain.requirements import Requirements
from vbtrain.schedule.rules import Scaling

log = logging.getLogger(__name__)

History = tuple[int, float, float]  # a parameter's updates so far, and the products of the betas that they used

_FUSED = (optim.SGD, optim.Adam, optim.AdamW)
_OURS = ("params", "lr", "fused", "weight_decay", "betas", "eps")
_NO_HISTORY = (0, 1.0, 1.0)


class ShardedOptimizer:
    """The user's groups keep their values. Each update swaps in copies, with that step's rate and our shards."""

    def __init__(
        self,
        optimizer: optim.Optimizer,
        requirements: Requirements,
        state_dtype: torch.dtype | None,
        history: dict[str, History],
    ) -> None:
        self.optimizer = optimizer
        self._requirements = requirements
        self._state_dtype = state_dtype
        self._history = history
        # Fused kernels round differently at the ends of a slice, which exact mode cannot have.
        self._fuse = type(optimizer) in _FUSED and not requirements.exact
        self._own_state: dict[Tensor, Any] | None = None
        self._hooks: list[Any] = []

    def attach(self, params: Parameters) -> None:
        """Take this worker's share of whatever state the optimizer has."""
        optimizer = self.optimizer
        self._params = params
        self._names = list(params.trained)
        self._parameters = list(params.trained.values())
        self._fuse &= self._parameters[0].device.type != "xla"  # its compiler does that
        existing = {name: optimizer.state.pop(each, {}) for name, each in params.trained.items()}
        if params.shards > 1 or self._requirements.parameter_dtype:
            self._own_state = defaultdict(dict)
            optimizer.state = _Elsewhere(dict, optimizer.state)
            self._hooks = [
                optimizer.register_state_dict_pre_hook(_refuse_state_dict),
                optimizer.register_load_state_dict_pre_hook(_refuse_state_dict),
            ]
        for shard, group in self._shards():
            values = existing[shard.slot.name]
            parameter = self._parameters[shard.index]
            self._set_state(shard, group, values, {key for key in values if is_moment(parameter, key, values[key])})

    def for_replica(self, params: Parameters, history: dict[str, History]) -> "ShardedOptimizer":
        """The same optimizer, with a state of its own."""
        twin = copy.copy(self)
        twin._params = params
        twin._history = history
        twin._own_state = defaultdict(dict)
        twin._hooks = []
        return twin

    @property
    def state(self) -> dict[Tensor, Any]:
        return self.optimizer.state if self._own_state is None else self._own_state

    def _group_of(self) -> dict[int, Group]:
        """By the number of each trained parameter that this optimizer has."""
        groups = {id(parameter): group for group in self.optimizer.param_groups for parameter in group["params"]}
        return {index: groups[id(each)] for index, each in enumerate(self._parameters) if id(each) in groups}

    def _shards(self) -> list[tuple[ParamShard, Group]]:
        groups = self._group_of()
        return [(shard, groups[shard.index]) for shard in self._params.local_shards if shard.index in groups]

    def _set_state(self, shard: ParamShard, group: Group, values: Mapping[str, Any], moments: set[str]) -> None:
        """Take this shard's share of a whole parameter's state."""
        dtype = self._state_dtype if shard.low_precision else None
        values = {key: shard.cut(value) if key in moments else value for key, value in values.items()}
        self.state.pop(shard.master, None)
        if values:
            self.state[shard.master] = _placed(values, moments, shard.master, dtype, self._is_fused(group), group)

    def _is_fused(self, group: Group) -> bool:
        free = self._fuse and group.get("fused") is None and group.get("foreach") is None
        return not self._requirements.exact and (free or bool(group.get("fused")))

    @torch.no_grad()
    def step(self, used: int, scaling: Scaling) -> None:
        """Update the parameters whose bit is set in `used`."""
        optimizer = self.optimizer
        groups = self._group_of()
        shards = [
            (each, groups[each.index])
            for each in self._params.local_shards
            if used >> each.index & 1 and each.index in groups
        ]
        bare_step = getattr(type(optimizer).step, "__wrapped__", type(optimizer).step)  # without the step hooks

        def one_at_a_time(_: optim.Optimizer) -> None:
            """So that the state is never all in float32."""
            for shard, group in shards:
                self._convert_state(shard, shard.master.dtype)
                self._step([(shard, group)], scaling, lambda: bare_step(optimizer))
                self._convert_state(shard, self._state_dtype)

        if self._state_dtype:
            optim.Optimizer.profile_hook_step(one_at_a_time)(optimizer)
            vars(optimizer)["_opt_called"] = True  # a scheduler looks for this
        else:
            self._step(shards, scaling, optimizer.step)
        betas = {id(group): _betas(group, scaling) for group in optimizer.param_groups}
        for index, group in groups.items():
            if used >> index & 1:
                (updates, first, second) = self._past(index)
                (beta1, beta2) = betas[id(group)]
                self._history[self._names[index]] = (updates + 1, first * beta1, second * beta2)

    def _past(self, index: int) -> History:
        return self._history.get(self._names[index], _NO_HISTORY)

    def _convert_state(self, shard: ParamShard, dtype: torch.dtype | None) -> None:
        state = self.state.get(shard.master, {}) if shard.low_precision else {}
        state.update({key: value.to(dtype) for key, value in state.items() if is_moment(shard.master, key, value)})

    def _step(self, shards: Sequence[tuple[ParamShard, Group]], scaling: Scaling, step: Callable[[], object]) -> None:
        optimizer = self.optimizer
        state = self.state
        theirs = optimizer.param_groups, optimizer.state
        given = {id(group): group for group in theirs[0]}
        # Parameters with different pasts cannot share a call: fused SGD and the folded bias correction assume one.
        alike: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
        for shard, group in shards:
            shard.master.grad = shard.gradient.to(shard.master.device)
            past = self._past(shard.index) if scaling.betas else None
            alike[id(group), past, bool(state.get(shard.master))].append(shard.master)
        groups = [self._group(given[key], past, scaling) | {"params": each} for (key, past, _), each in alike.items()]
        optimizer.param_groups = groups
        optimizer.state = state  # type: ignore[assignment]
        try:
            step()
        finally:
            optimizer.param_groups, optimizer.state = theirs
            for shard, _ in shards:
                shard.master.grad = None
        for (key, _, _), group in zip(alike, groups, strict=True):  # some optimizers count in their groups
            given[key].update({name: value for name, value in group.items() if name not in _OURS})

    def _group(self, given: Group, past: History | None, scaling: Scaling) -> Group:
        group = given | {"lr": float(given["lr"]) * scaling.rate}
        if "fused" in group:
            group["fused"] = self._is_fused(given) or None
        if scaling.gradient * scaling.decay != 1 and "weight_decay" in given:
            group["weight_decay"] = given["weight_decay"] * scaling.gradient * scaling.decay
        if scaling.betas and past:
            # torch corrects for beta**t, but the betas have varied. The difference folds into the rate and epsilon.
            updates, first, second = past
            beta1, beta2 = group["betas"] = _betas(given, scaling)
            root = math.sqrt((1 - second * beta2) / (1 - beta2 ** (updates + 1)))
            fold = root * (1 - beta1 ** (updates + 1)) / (1 - first * beta1)
            group["lr"] *= fold
            group["eps"] = given["eps"] / math.sqrt(scaling.betas) * root
            if given.get("decoupled_weight_decay"):
                group["weight_decay"] = group["weight_decay"] / fold
        return group

    def state_dict(self, names: Mapping[int, str]) -> dict[str, Any]:
        labelled = [write_labels(shard, self.state.get(shard.master, {})) for shard, _ in self._shards()]
        return {label: value for each in labelled for label, value in each.items()}

    def load_state_dict(self, state: Mapping[str, Any], parameters: Mapping[str, Tensor]) -> None:
        labels = labels_by_parameter(state)
        for shard, group in self._shards():
            self._set_state(shard, group, *read_labels(state, labels[shard.slot.name]))

    @torch.no_grad()
    def release(self) -> None:
        """Give the optimizer the whole state in its own form. With shards, all workers must call this."""
        shards = {shard.index: shard for shard, _ in self._shards()}
        state = self.state
        if isinstance(self.optimizer.state, _Elsewhere):
            self.optimizer.state = defaultdict(dict, dict.items(self.optimizer.state))
        for index, group in self._group_of().items():
            parameter = self._parameters[index]
            shard = shards.get(index)
            own = state.pop(shard.master, {}) if shard else {}
            if self._own_state is None:
                values = own
                moments = {key for key, value in own.items() if is_moment(parameter, key, value)}
            else:
                whole = self._params.gather(write_labels(shard, own) if shard else {})
                values, moments = read_labels(whole, whole)
            if values:
                self.optimizer.state[parameter] = _placed(values, moments, parameter, None, group.get("fused"), group)
        self._own_state = None
        while self._hooks:
            self._hooks.pop().remove()


def _noting(name: str) -> Callable[..., Any]:
    def method(self: "_Elsewhere", *arguments: Any) -> Any:
        if not self.noted:
            self.noted = True
            log.warning(
                "optimizer.state is empty, and a change to it does nothing, as the engine holds that state in shards. "
                "Pass shards=1."
            )
        return getattr(defaultdict, name)(self, *arguments)

    return method


class _Elsewhere(defaultdict[Tensor, Any]):
    """Stands in `optimizer.state` while the engine holds that."""

    noted = False
    __getitem__, __contains__, __iter__ = map(_noting, ("__getitem__", "__contains__", "__iter__"))
    get, pop, clear, values, items = map(_noting, ("get", "pop", "clear", "values", "items"))


def _placed(
    values: Mapping[str, Any], moments: set[str], like: Tensor, dtype: torch.dtype | None, fused: object, group: Group
) -> dict[str, Any]:
    """Copies, where torch keeps them."""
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
    beta1, beta2 = (float(beta) ** (scaling.betas or 1) for beta in group.get("betas", (1, 1))[:2])
    return beta1, beta2


def _refuse_state_dict(*_: object) -> None:
    raise UsageError(
        "The engine holds the optimizer's state in shards, until all workers call engine.close(). "
        "Use engine.save() and engine.load(), or pass shards=1."
    )
