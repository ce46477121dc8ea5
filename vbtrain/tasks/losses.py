"""Load a loss, check what it returns, and compute the loss of a `causal-lm`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from vbtrain.errors import InputError, suggest
from vbtrain.tasks.classification import IGNORED as IGNORED
from vbtrain.tasks.classification import cross_entropy as cross_entropy
from vbtrain.usercode import check_arguments, load_function

Loss = Callable[[nn.Module, Any], Any]


def load_loss(loss: Loss | str) -> Loss:
    if loss == "cross-entropy":
        return cross_entropy
    if isinstance(loss, str) and ":" not in loss:
        raise InputError(f"'{loss}' is not known. {suggest(loss, ['cross-entropy'])} Your own is file.py:function.")
    function = load_function(loss) if isinstance(loss, str) else loss
    check_arguments(function, 2, {})
    return function


def language_loss(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor, dict[str, Any]]:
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
    if auxiliary is not None:  # it is a mean, which the model adds to the mean over the tokens
        metrics["aux_loss"] = auxiliary * count
        total = total + metrics["aux_loss"]
    return total, count, metrics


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


def is_built_in(loss: Loss) -> bool:
    return loss in (cross_entropy, language_loss)


def unpack(result: Any) -> tuple[Tensor, float | Tensor, Mapping[str, Any]]:
    if isinstance(result, tuple | list) and len(result) in (2, 3) and isinstance(result[0], Tensor):
        total, count, *more = result
        if total.numel() == 1 and all(isinstance(metrics, Mapping) for metrics in more):
            return total, count, more[0] if more else {}
    raise InputError(
        "A loss returns (the SUM of the losses as a tensor, how many were summed), and may add a dictionary of "
        f"further sums. This one returned a {type(result).__name__} of another form."
    )
