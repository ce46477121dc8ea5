"""Estimates a worker's memory for each way to shard the model, from a pass on the meta device."""

from contextlib import suppress
from typing import Any

import torch
from rich.filesize import decimal
from torch import Tensor, nn

from vbtrain.config.schema import Config
from vbtrain.data.batches import Batches
from vbtrain.engine.losses import unpack
from vbtrain.nested import map_tensors
from vbtrain.params.fsdp.wrap import find_units
from vbtrain.run.task import Task
from vbtrain.run.weightless import assuming_checks_pass
from vbtrain.tasks.lm.head import CHUNK_LOGITS
from vbtrain.tasks.losses import language_loss
from vbtrain.trainer.evaluator import evaluation_cut

# The number of state tensors that an optimizer keeps for each parameter. Any other is taken to keep one.
_MOMENTS = {"Adam": 2, "AdamW": 2, "Adamax": 2, "NAdam": 2, "RAdam": 2, "Adadelta": 2, "Rprop": 2, "Adafactor": 0}
_LARGEST_HEAP_HOLE = 128 << 20  # a larger tensor gets its own mapping, so freeing it does not fragment the heap


def estimate(
    task: Task, config: Config, optimizers: list[Any], workers: int, device: str
) -> tuple[dict[int, int], bool]:
    """Return the bytes by the number of shards, and whether they include the activations.

    This moves the model to the meta device, so it has no weights afterwards.
    """
    model = task.model
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    weights = sum(each.nbytes for each in model.parameters())
    sums = trained * (12 if config.exact else 4)
    moments = sum(map(_moments, optimizers)) * (4 if config.optimizer.state_dtype == "fp32" else 2)
    *blocks, outermost = _unit_sizes(model, config.model.units)
    activations = _activations(task, config)
    shardable = config.sync.backend == "all-reduce" and not config.sync.diloco and device != "xla"
    by_shards = {}
    for shards in (count for count in range(1, workers + 1 if shardable else 2) if workers % count == 0):
        if shards == 1:  # gradients are added to the sums one by one, but exact mode holds them all first
            temporary = 4 * trained if config.exact else max(each.nbytes for each in model.parameters())
            optimizer_shards = workers if config.optimizer.shards == "all" else config.optimizer.shards
            state = weights + sums + moments // (1 if optimizer_shards == "auto" else int(optimizer_shards))
        else:  # a unit is held in full as weights, as a gradient, and in the buffer of each collective
            block = max(blocks, default=0)
            temporary = 7 * block + 5 * outermost if config.exact else 5 * block + 3 * outermost
            if device == "cpu":  # freed units fragment the heap until it is next trimmed
                temporary += min(len(blocks), 6) * min(block, _LARGEST_HEAP_HOLE)
            state = (weights + sums + moments) // shards
        by_shards[shards] = state + temporary + (activations or 0)
    return by_shards, activations is not None


def describe_memory(task: Task, config: Config, optimizers: list[Any], workers: int, device: str) -> dict[str, str]:
    """Return the plan's line on memory."""
    sizes, has_activations = estimate(task, config, optimizers, workers, device)
    layouts = ", ".join(f"{decimal(size)} on {shards} shard{'s' * (shards > 1)}" for shards, size in sizes.items())
    if len(sizes) > 1:
        layouts += " of the model"
    return {"memory": f"for each worker, about {layouts}" + ("" if has_activations else "; activations come on top")}


def _moments(optimizer: Any) -> int:
    """Return the number of elements in an optimizer's state."""
    name = type(optimizer).__name__
    total = 0
    for group in getattr(optimizer, "param_groups", ()):
        tensors = bool(group["momentum"]) if name == "SGD" else _MOMENTS.get(name, 1) + bool(group.get("amsgrad"))
        total += tensors * sum(parameter.numel() for parameter in group["params"] if parameter.requires_grad)
    return total


def _unit_sizes(model: nn.Module, patterns: list[str]) -> list[int]:
    """Return the bytes of each block that FSDP gathers as a unit, and last those of the remaining parameters."""
    *blocks, everything = [sum(each.nbytes for each in unit.parameters()) for unit in find_units(model, patterns)]
    return [*blocks, everything - sum(blocks)]


def _activations(task: Task, config: Config) -> int | None:
    """Return the bytes that autograd saves for a full micro-batch, or None if the pass needs real values."""
    model = task.model.to("meta")
    saved: dict[int, Tensor] = {}
    weights = {each.untyped_storage()._cdata for each in model.parameters()}  # noqa: SLF001

    def record(tensor: Tensor) -> Tensor:
        if (key := tensor.untyped_storage()._cdata) not in weights:  # noqa: SLF001
            saved[key] = tensor
        return tensor

    with suppress(Exception), torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        first = evaluation_cut(task.examples, config.engine_options().micro)[0]
        batch = map_tensors(Batches(task.examples, 0, False, task.collate)[first], lambda each: each.to("meta"))
        with assuming_checks_pass(model):
            unpack(task.loss(model, batch))
        size = sum(each.untyped_storage().nbytes() for each in saved.values()) // (1 + (config.precision != "fp32"))
        return size + (4 * min(size, CHUNK_LOGITS) if task.loss is language_loss else 0)
    return None
