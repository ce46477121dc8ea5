"""Runs the user's stock torch optimizer on this worker's slices of the parameters."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from vbtrain.checkpoint import jsonable
from vbtrain.comm.communicator import as_tensor
from vbtrain.errors import InputError, UsageError
from vbtrain.params.base import Parameters, ParamShard
from vbtrain.requirements import Requirements
from vbtrain.schedule.rules import Scaling

# Those whose update of one element reads no other element. A subclass may, so types are compared exactly.
ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)
_FUSED = (optim.SGD, optim.Adam, optim.AdamW)
_COUNTERS = ("step", "eta", "mu", "mu_product")


def is_elementwise(kind: type) -> bool:
    return kind in ELEMENTWISE or getattr(kind, "elementwise", False) is True


def check_optimizer(kind: type, rule: str, shards: int | str, low_precision_state: bool) -> None:
    name = kind.__name__
    if issubclass(kind, optim.LBFGS | optim.SparseAdam):
        raise InputError(f"{name} needs a closure or sparse gradients, and a step has neither. Use another optimizer.")
    if rule == "linear-momentum" and not issubclass(kind, optim.SGD):
        raise InputError(f"The rule `linear-momentum` is for SGD, not {name}. Use `root` or `adam`.")
    if rule == "adam" and kind not in (optim.Adam, optim.AdamW):
        raise InputError(f"The rule `adam` is for Adam and AdamW, not {name}. Use `root`.")
    if not is_elementwise(kind) and (shards not in ("auto", 1) or low_precision_state):
        raise InputError(f"{name} is not elementwise, so its state cannot be sharded or narrowed. Use `shards: 1`.")


class ShardedOptimizer:
    """The user's groups keep their values. Each update swaps in copies, with that step's rate and our shards."""

    def __init__(
        self,
        optimizer: optim.Optimizer,
        params: Parameters,
        requirements: Requirements,
        state_dtype: torch.dtype | None,
    ) -> None:
        self.optimizer, self._state_dtype = optimizer, state_dtype
        self._names, self._shards, parameters = list(params.trained), params.local_shards, list(params.trained.values())
        group_of = {id(p): number for number, group in enumerate(optimizer.param_groups) for p in group["params"]}
        self._groups, self._group_count = [group_of[id(p)] for p in parameters], len(optimizer.param_groups)
        # Fused kernels round differently at the ends of a slice, which exact mode cannot have.
        self._fuse = type(optimizer) in _FUSED and not requirements.exact
        self._exact = requirements.exact
        # For each parameter: updates so far, and the products of the betas that they used.
        self.history: list[tuple[int, float, float]] = [(0, 1.0, 1.0)] * len(parameters)
        self._stepping = False
        self._hooks = [optimizer.register_step_pre_hook(self._refuse_step)]
        self._own_state: dict[Tensor, Any] | None = None
        existing = {index: dict(optimizer.state.get(p, {})) for index, p in enumerate(parameters)}
        if params.shards > 1 or requirements.parameter_dtype:
            self._own_state = defaultdict(dict)
            optimizer.state.clear()
            self._hooks.append(optimizer.register_state_dict_pre_hook(_refuse_state_dict))
        for shard in self._shards:
            state = existing[shard.index]
            moments = {
                key for key, v in state.items() if key not in _COUNTERS and getattr(v, "shape", 0) == shard.slot.shape
            }
            self._set_state(shard, state, moments)

    @property
    def state(self) -> dict[Tensor, Any]:
        return self.optimizer.state if self._own_state is None else self._own_state

    def _set_state(self, shard: ParamShard, values: Mapping[str, Any], moments: set[str]) -> None:
        """Take this shard's share of a whole parameter's state."""
        state = {}
        for key, value in values.items():
            if key in moments:
                dtype = self._state_dtype if shard.low_precision else None
                value = torch.empty_like(shard.master, dtype=dtype).copy_(shard.cut(value))
            elif isinstance(value, Tensor):
                group = self.optimizer.param_groups[self._groups[shard.index]]
                on_host = key == "step" and not (self._is_fused(group) or group.get("capturable"))
                value = value.to("cpu" if on_host else shard.master.device, copy=True)
            state[key] = value
        self.state.pop(shard.master, None)
        if state:
            self.state[shard.master] = state

    def _is_fused(self, group: dict[str, Any]) -> bool:
        free = self._fuse and group.get("fused") is None and group.get("foreach") is None
        return not self._exact and (free or bool(group.get("fused")))

    @torch.no_grad()
    def step(self, used: int, scaling: Scaling) -> None:
        """Update the parameters whose bit is set in `used`."""
        if len(self.optimizer.param_groups) != self._group_count:
            raise UsageError("The optimizer has a new parameter group. Create the engine after the last one is added.")
        shards = [shard for shard in self._shards if used >> shard.index & 1]
        if self._state_dtype and shards:
            for shard in shards:  # one at a time, so that the state is never all in float32
                self._convert_state(shard, shard.master.dtype)
                self._step([shard], scaling)
                self._convert_state(shard, self._state_dtype)
        else:
            self._step(shards, scaling)
        betas = [_betas(group, scaling) for group in self.optimizer.param_groups]
        for index, (updates, first, second) in enumerate(self.history):
            if used >> index & 1:
                beta1, beta2 = betas[self._groups[index]]
                self.history[index] = (updates + 1, first * beta1, second * beta2)

    def _convert_state(self, shard: ParamShard, dtype: torch.dtype) -> None:
        state = self.state.get(shard.master, {}) if shard.low_precision else {}
        state.update({key: value.to(dtype) for key, value in state.items() if _is_moment(shard, key, value)})

    def _step(self, shards: Sequence[ParamShard], scaling: Scaling) -> None:
        optimizer, state = self.optimizer, self.state
        # Parameters with different pasts cannot share a call: fused SGD and the folded bias correction assume one.
        alike: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
        for shard in shards:
            shard.master.grad = shard.gradient.to(shard.master.device)
            past = self.history[shard.index] if scaling.betas else None
            alike[self._groups[shard.index], past, bool(state.get(shard.master))].append(shard.master)
        theirs = optimizer.param_groups, optimizer.state
        groups = [
            self._group(theirs[0][number], past, scaling) | {"params": m} for (number, past, _), m in alike.items()
        ]
        optimizer.param_groups, optimizer.state, self._stepping = groups, state, True  # type: ignore[assignment]
        try:
            optimizer.step()
        finally:
            optimizer.param_groups, optimizer.state = theirs
            self._stepping = False
            for shard in shards:
                shard.master.grad = None
        for (number, _, _), group in zip(alike, groups, strict=True):  # some optimizers count in their groups
            theirs[0][number].update({key: value for key, value in group.items() if key not in _OURS})

    def _group(self, given: dict[str, Any], past: tuple[int, float, float] | None, scaling: Scaling) -> dict[str, Any]:
        group = given | {"lr": float(given["lr"]) * scaling.rate}
        if "fused" in group:
            group["fused"] = self._is_fused(given) or None
        if scaling.gradient != 1:
            group["weight_decay"] = given["weight_decay"] * scaling.gradient
        if scaling.betas and past:
            # torch corrects for beta**t, but the betas have varied. The difference folds into the rate and epsilon.
            updates, first, second = past
            beta1, beta2 = group["betas"] = _betas(given, scaling)
            root = math.sqrt((1 - second * beta2) / (1 - beta2 ** (updates + 1)))
            fold = root * (1 - beta1 ** (updates + 1)) / (1 - first * beta1)
            group["lr"] *= fold
            group["eps"] = given["eps"] / math.sqrt(scaling.betas) * root
            if given.get("decoupled_weight_decay"):
                group["weight_decay"] = given["weight_decay"] / fold
        return group

    def _refuse_step(self, *_: object) -> None:
        if not self._stepping:
            raise UsageError("engine.update() steps the optimizer. Remove the call to optimizer.step().")

    @property
    def lr(self) -> float:
        """The first group's, before the rule and the schedule."""
        return float(self.optimizer.param_groups[0]["lr"])

    def state_dict(self) -> dict[str, Any]:
        groups = [{k: v for k, v in group.items() if k != "params"} for group in self.optimizer.param_groups]
        state: dict[str, Any] = {
            "optimizer": type(self.optimizer).__name__,
            "groups": jsonable.encode(groups),
            "history": dict(zip(self._names, self.history, strict=True)),
        }
        for shard in self._shards:
            name = shard.slot.name
            for key, value in self.state.get(shard.master, {}).items():
                if _is_moment(shard, key, value):
                    state[f"moment/{key}/{name}"] = shard.for_saving(value)
                elif not shard.start and isinstance(value, Tensor):
                    state[f"tensor/{key}/{name}"] = value
                elif not shard.start:
                    state[f"json/{key}/{name}"] = as_tensor(json.dumps(jsonable.encode(value)).encode())
        return state

    def load_state_dict(self, state: Mapping[str, Any], hyperparameters: bool) -> None:
        if hyperparameters:
            for group, saved_group in zip(self.optimizer.param_groups, jsonable.decode(state["groups"]), strict=False):
                group.update(saved_group)
        saved = defaultdict(list)
        for label in state:
            if label.startswith(("moment/", "tensor/", "json/")):
                kind, key, name = label.split("/", 2)
                saved[name].append((kind, key, label))
        for shard in self._shards:
            labels = saved[shard.slot.name]
            values = {
                key: jsonable.decode(json.loads(state[label].numpy().tobytes())) if kind == "json" else state[label]
                for kind, key, label in labels
            }
            self._set_state(shard, values, {key for kind, key, _ in labels if kind == "moment"})
        self.history = [tuple(state["history"].get(name, (0, 1.0, 1.0))) for name in self._names]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


_OURS = ("params", "lr", "fused", "weight_decay", "betas", "eps")


def _betas(group: dict[str, Any], scaling: Scaling) -> tuple[float, float]:
    beta1, beta2 = (float(beta) ** (scaling.betas or 1) for beta in group.get("betas", (1, 1))[:2])
    return beta1, beta2


def _refuse_state_dict(_: optim.Optimizer) -> None:
    raise UsageError("The engine holds the optimizer's state in shards. Use engine.save(), or pass shards=1.")


def _is_moment(shard: ParamShard, key: str, value: object) -> bool:
    """Whether an entry of the optimizer's state has one value for each element."""
    return isinstance(value, Tensor) and value.shape == shard.master.shape and key not in _COUNTERS
