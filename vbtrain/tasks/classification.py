"""The default loss, `cross-entropy`, for each form of labels and of batches that it takes."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from vbtrain.errors import InputError

IGNORED = -100
Result = tuple[Tensor, Tensor, dict[str, Tensor]]

_OWN_LOSS = "Give a loss of your own, as `loss: file.py:function`."


def cross_entropy(model: nn.Module, batch: Any) -> Result:
    """Return the summed cross-entropy of a batch, the number of labels in it, and the number that were predicted."""
    if isinstance(batch, Mapping) and ("labels" in batch or "label" in batch):
        return _of_dictionary(model, batch)
    if not isinstance(batch, (list, tuple)) or len(batch) != 2:  # torch 2.9 cannot compile a union
        raise InputError(
            f"The loss `cross-entropy` takes (inputs, targets) samples, or dictionaries with `labels`. {_OWN_LOSS}"
        )
    inputs, targets = batch
    output = model(inputs)
    return _of_logits(model, getattr(output, "logits", output), targets)


def _require(model: nn.Module, tensor: Tensor, holds: Callable[[], Tensor], problem: str) -> None:
    """Refuse with `problem` unless `holds()` is true throughout. On an accelerator, only evaluation waits for that."""
    if torch.compiler.is_compiling() or tensor.is_meta or (model.training and not tensor.is_cpu):
        return
    if not holds().all():
        raise InputError(f"{problem} {_OWN_LOSS}")


def _of_logits(model: nn.Module, logits: Tensor, targets: Tensor) -> Result:
    # With one logit for each label, there are two classes, unless the labels are distributions over a dimension.
    if logits.numel() == targets.numel() and (logits.dim() == 1 or _has_one_class(logits, targets)):
        return _binary(model, logits.reshape(-1), targets.reshape(-1))
    if targets.is_floating_point() and targets.shape == logits.shape:
        return _with_soft_labels(model, logits, targets)
    if targets.is_floating_point():
        problem = "The loss `cross-entropy` takes class numbers, and these labels have fractions, as in a regression."
        _require(model, targets, lambda: targets == targets.round(), problem)
    if logits.dim() == targets.dim() == 2 and targets.shape[1] == 1:
        targets = targets[:, 0]
    # Classes may be the last dimension, as in a language model, or the second, as in a segmenter.
    if logits.shape[:-1] == targets.shape and (logits.dim() < 4 or logits.shape[2:] != targets.shape[1:]):
        logits = logits.reshape(-1, logits.shape[-1])
        targets = targets.reshape(-1)
    elif logits.dim() > 2 and not logits.is_cpu:  # CUDA has a deterministic kernel only for two dimensions
        logits = logits.movedim(1, -1).flatten(0, -2)
        targets = targets.reshape(-1)
    total = nn.functional.cross_entropy(logits, targets.long(), ignore_index=IGNORED, reduction="sum")
    with torch.no_grad():
        return total, (targets != IGNORED).sum(), {"accuracy": (logits.max(1).indices == targets).sum()}


def _has_one_class(logits: Tensor, targets: Tensor) -> bool:
    """Return whether the logits' class dimension has size 1. [batch, 1, classes] is taken for a sequence of one."""
    return logits.shape[-1] == 1 or (logits.shape[1] == 1 and (logits.dim() != 3 or targets.dim() == 2))


def _binary(model: nn.Module, logits: Tensor, targets: Tensor) -> Result:
    """Return the binary cross-entropy. Each logit is that of class 1."""
    counted = targets != IGNORED
    labels = torch.where(counted, targets, 0).to(torch.promote_types(logits.dtype, torch.float32))
    problem = (
        "The model has one output, so `cross-entropy` needs labels from 0 to 1. These are not, as in a regression."
    )
    _require(model, labels, lambda: (labels >= 0) & (labels <= 1), problem)
    losses = nn.functional.binary_cross_entropy_with_logits(logits.to(labels.dtype), labels, reduction="none")
    correct = ((logits > 0) == (labels > 0.5)) & counted
    return torch.where(counted, losses, 0).sum(), counted.sum(), {"accuracy": correct.sum()}


def _with_soft_labels(model: nn.Module, logits: Tensor, targets: Tensor) -> Result:
    """The classes are the dimension over which the labels sum to one: the second, as in torch, or else the last."""
    second, last = ((targets.sum(dim) - 1).abs().mean() for dim in (1, -1))
    dim = -1 if logits.dim() > 2 and last < second else 1
    logits, targets = (each.movedim(dim, -1).flatten(0, -2) for each in (logits, targets))
    problem = (
        "The loss `cross-entropy` takes soft labels that are probabilities, and these are negative or sum to more than "
        "1, as in a regression or with several labels for a sample."
    )
    _require(model, targets, lambda: ~((targets.amin(1) < 0) | (targets.sum(1) > 1.02)), problem)
    total = nn.functional.cross_entropy(logits, targets, reduction="sum")
    with torch.no_grad():
        return total, torch.tensor(len(targets)), {"accuracy": (logits.argmax(1) == targets.argmax(1)).sum()}


def _of_dictionary(model: nn.Module, batch: Mapping[str, Any]) -> Result:
    """Call the model with the batch's items as keywords, as transformers does."""
    inputs = dict(batch)
    labels = inputs.pop("labels" if "labels" in inputs else "label")
    if hasattr(model, "save_pretrained") or "labels" in inspect.signature(model.forward).parameters:
        inputs["labels"] = labels
    output = model(**inputs)
    if isinstance(output, Mapping):
        logits = output.get("logits")
        mean = output.get("loss")
    else:
        logits = getattr(output, "logits", output)
        mean = getattr(output, "loss", None)
    if not isinstance(logits, Tensor):
        raise InputError(f"The loss `cross-entropy` needs a model that returns logits, or has `logits`. {_OWN_LOSS}")
    if mean is None:
        return _of_logits(model, logits, labels)
    if logits.dim() <= 2 and (labels.is_floating_point() or logits.numel() == labels.numel()):
        # For a regression, or several labels for a sample, the model's loss is a mean over the samples.
        return mean * len(labels), torch.tensor(len(labels)), {}
    if _predicts_next_token(model) and labels.dim() == 2:
        labels = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    problem = (
        "The model's own loss is not the mean cross-entropy of its logits and `labels`, so it is not known how to sum "
        "it over a batch. A language model can be given as `model.name: causal-lm`."
    )
    if logits.shape[:-1].numel() != labels.numel() and logits.shape[2:] != labels.shape[1:]:
        raise InputError(f"{problem} {_OWN_LOSS}")
    total, count, metrics = _of_logits(model, logits, labels)
    tolerance = max(1e-5, 4 * torch.finfo(logits.dtype).eps)
    _require(model, total, lambda: ~((total / count - mean).abs() > tolerance * (1 + mean)), problem)
    return total, count, metrics


def _predicts_next_token(model: nn.Module) -> bool:
    """Return whether the model is or holds a causal language model, which shifts `labels` by itself."""
    for module in model.modules():
        if hasattr(module, "generate") and hasattr(module, "config"):
            return not getattr(module.config, "is_encoder_decoder", False)
    return False
