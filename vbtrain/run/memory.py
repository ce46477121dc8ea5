"""What a worker needs, for each way to shard the model. It is worked out on a model without weights."""

from contextlib import suppress
from typing import Any

import torch
from rich.filesize import decimal
from torch import Tensor, nn

from vbtrain.config.schema import Config
from vbtrain.data.batches import Batches
from vbtrain.nested import map_tensors
from vbtrain.params.fsdp.wrap import find_units
from vbtrain.run.task import Task
from vbtrain.run.weightless import assuming_checks_pass
from vbtrain.tasks.lm.next_token import CHUNK_LOGITS
from vbtrain.tasks.losses import language_loss, unpack
from vbtrain.trainer.evaluator import evaluation_cut

_MOMENTS = {"Adam": 2, "AdamW": 2, "Adamax": 2, "NAdam": 2, "RAdam": 2, "Adadelta": 2, "Rprop": 2, "Adafactor": 0}
_LARGEST_HOLE = 128 << 20  # large tensors are mapped one by one, and leave none


def estimate(
    task: Task, config: Config, optimizers: list[Any], workers: int, device: str
) -> tuple[dict[int, int], bool]:
    """Bytes by the number of shards, and whether they include the activations. The model loses its weights."""
    model, found = task.model, {}
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    weights = sum(each.nbytes for each in model.parameters())
    sums = trained * (12 if config.exact else 4)
    moments = sum(map(_moments, optimizers)) * (4 if config.optimizer.state_dtype == "fp32" else 2)
    *blocks, outermost = _unit_sizes(model, config.model.units)
    activations = _activations(task, config)
    shardable = config.sync.backend == "all-reduce" and not config.sync.diloco and device != "xla"
    for shards in (count for count in range(1, workers + 1 if shardable else 2) if workers % count == 0):
        if shards == 1:  # gradients pass through in pieces, unless they are rounded or measured whole
            passing = 4 * trained if config.exact else max(each.nbytes for each in model.parameters())
            optimizer_shards = workers if config.optimizer.shards == "all" else config.optimizer.shards
            state = weights + sums + moments // (1 if optimizer_shards == "auto" else int(optimizer_shards))
        else:  # a unit is there whole as weights, as a gradient, and in a buffer of each collective
            block = max(blocks, default=0)
            passing = 7 * block + 5 * outermost if config.exact else 5 * block + 3 * outermost
            if device == "cpu":  # the heap's holes, between two releases of them
                passing += min(len(blocks), 6) * min(block, _LARGEST_HOLE)
            state = (weights + sums + moments) // shards
        found[shards] = state + passing + (activations or 0)
    return found, activations is not None


def describe_memory(task: Task, config: Config, optimizers: list[Any], workers: int, device: str) -> dict[str, str]:
    found, whole = estimate(task, config, optimizers, workers, device)
    layouts = ", ".join(f"{decimal(size)} on {shards} shard{'s' * (shards > 1)}" for shards, size in found.items())
    layouts += " of the model" * (len(found) > 1)
    return {"memory": f"for each worker, about {layouts}" + ("" if whole else "; activations come on top")}


def _moments(optimizer: Any) -> int:
    """Their number of elements."""
    name, total = type(optimizer).__name__, 0
    for group in getattr(optimizer, "param_groups", ()):
        each = bool(group["momentum"]) if name == "SGD" else _MOMENTS.get(name, 1) + bool(group.get("amsgrad"))
        total += each * sum(parameter.numel() for parameter in group["params"] if parameter.requires_grad)
    return total


def _unit_sizes(model: nn.Module, patterns: list[str]) -> list[int]:
    *blocks, everything = [sum(each.nbytes for each in unit.parameters()) for unit in find_units(model, patterns)]
    return [*blocks, everything - sum(blocks)]


def _activations(task: Task, config: Config) -> int | None:
    """What autograd keeps of the largest micro-batch. None if the pass needs real values."""
    model, saved = task.model.to("meta"), dict[int, Tensor]()
    own = {each.untyped_storage()._cdata for each in model.parameters()}  # noqa: SLF001

    def note(tensor: Tensor) -> Tensor:
        if (key := tensor.untyped_storage()._cdata) not in own:  # noqa: SLF001
            saved[key] = tensor
        return tensor

    with suppress(Exception), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        first = evaluation_cut(task.examples, config.batch.micro)[0]
        batch = map_tensors(Batches(task.examples, 0, False, task.collate)[first], lambda each: each.to("meta"))
        with assuming_checks_pass(model):
            unpack(task.loss(model, batch))
        size = sum(each.untyped_storage().nbytes() for each in saved.values()) // (1 + (config.precision != "fp32"))
        return size + (4 * min(size, CHUNK_LOGITS) if task.loss is language_loss else 0)
    return None
