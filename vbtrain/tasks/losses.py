"""Load a loss, check what it returns, and compute the loss of a `causal-lm`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from vbtrain.engine.whole_batch import WholeBatch, whole_batch
from vbtrain.errors import InputError, suggest
from vbtrain.tasks.balancing import RouterSums
from vbtrain.tasks.classification import IGNORED as IGNORED
from vbtrain.tasks.classification import cross_entropy as cross_entropy
from vbtrain.usercode import check_arguments, load_function

Loss = Callable[[nn.Module, Any], Any]
_Result = tuple[Tensor, Tensor, dict[str, Any]]


def load_loss(loss: Loss | str) -> Loss:
    if loss == "cross-entropy":
        return cross_entropy
    if isinstance(loss, str) and ":" not in loss:
        raise InputError(f"'{loss}' is not known. {suggest(loss, ['cross-entropy'])} Your own is file.py:function.")
    function = load_function(loss) if isinstance(loss, str) else loss
    check_arguments(function, 2, {})
    return function


def language_loss(model: nn.Module, batch: Any) -> _Result | WholeBatch:
    """Return the model's own loss, summed over the tokens. Under `causal-lm`, `cross-entropy` stands for this."""
    inputs = _language_inputs(batch)
    sources = inputs.pop("sources", {})
    losses, correct, auxiliary = model(**inputs)
    counted = inputs["targets"] != IGNORED
    total = losses.sum()
    count = counted.sum()
    metrics: dict[str, Any] = {} if model.training else {"accuracy": correct.sum()}
    for name, rows in sources.items():
        metrics[f"loss_{name}"] = (losses.sum(1) * rows).sum(), (counted.sum(1) * rows).sum()
    if not isinstance(auxiliary, RouterSums):
        return _with_auxiliary(total, count, metrics, auxiliary)
    # The balancing loss is a product of means over the whole batch, so each micro-batch hands on one row of sums.
    sums, structure = tree_flatten((total, count, metrics, auxiliary))
    return whole_batch(partial(_with_balancing, structure), *(value[None] for value in sums))


def _with_balancing(structure: TreeSpec, *rows: Tensor) -> _Result:
    total, count, metrics, router = tree_unflatten([column.sum(0) for column in rows], structure)
    return _with_auxiliary(total, count, metrics, router.loss())


def _with_auxiliary(total: Tensor, count: Tensor, metrics: dict[str, Any], auxiliary: Tensor | None) -> _Result:
    """Add a term that the model adds to its mean over the tokens."""
    if auxiliary is None:
        return total, count, metrics
    return total + auxiliary * count, count, metrics | {"aux_loss": auxiliary * count}


def _language_inputs(batch: Any) -> dict[str, Any]:
    """Return the model's arguments, with the next token of each position as `targets`."""
    if isinstance(batch, (list, tuple)) and len(batch) == 2:
        batch = {"input_ids": batch[0], "targets": batch[1]}
    if not (isinstance(batch, Mapping) and "input_ids" in batch and ("targets" in batch or "labels" in batch)):
        raise InputError("causal-lm takes (inputs, targets), or `input_ids` with `labels`. For others, set `loss`.")
    inputs = dict(batch)
    inputs["not_padding"] = inputs.get("attention_mask")
    if "labels" in inputs:  # as transformers has them
        inputs["targets"] = nn.functional.pad(inputs.pop("labels")[:, 1:], (0, 1), value=IGNORED)
    elif inputs["not_padding"] is None:
        inputs["not_padding"] = _up_to_last_target(inputs["targets"])
    return inputs


def _up_to_last_target(targets: Tensor) -> Tensor:
    """Return a mask without the padding at the end of each row. It keeps at least the first position."""
    places = torch.arange(targets.shape[1], device=targets.device)
    last = (places * (targets != IGNORED)).amax(1, keepdim=True)
    return (places <= last).long()


def is_known_to_add_up(loss: Loss, model: nn.Module) -> bool:
    """Return whether this is the language loss, without a term that the model itself computes on each micro-batch."""
    return loss is language_loss and not any(getattr(module, "adds_own_term", False) for module in model.modules())


def is_built_in(loss: Loss) -> bool:
    return loss in (cross_entropy, language_loss)
