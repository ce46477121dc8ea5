"""Checks and converts what the user hands to `Engine.backward`."""

import math
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from vbtrain.devices.base import Number
from vbtrain.engine.whole_batch import RETURN_IT_ALONE, WholeBatch
from vbtrain.errors import InputError, UsageError

MEAN_FOR_SUM = (
    "The loss is a mean, and would be divided by its count a second time. It must be the SUM: pass reduction='sum', or "
    "multiply the mean by the count."
)
OTHER_TOKENS = (
    "The loss counts other tokens than the batch is measured in, as when prompts are masked. The learning-rate rule "
    "and the schedule follow the batch's tokens. To measure the batch in the loss's tokens, give the data set "
    "`counts`: the number of tokens that the loss counts in each sample."
)
TWO_CALLS = (
    "engine.backward() was called twice in one micro-batch, and the counts add up, so two terms over the same "
    "samples each get half their weight. Add such terms, and call it once."
)
_MEAN_REDUCTION, _SUM_REDUCTION = 1, 2  # in torch's enum


def unpack(result: Any) -> tuple[Tensor, float | Tensor, Mapping[str, Any]]:
    """Return the sum, the count and the metrics in a loss's result. A `WholeBatch` is computed on its own rows."""
    if isinstance(result, WholeBatch):
        result = result.function(*result.tensors)
    if isinstance(result, tuple | list) and len(result) in (2, 3) and isinstance(result[0], Tensor):
        total, count, *more = result
        if total.numel() == 1 and all(isinstance(metrics, Mapping) for metrics in more):
            return total, count, more[0] if more else {}
    if isinstance(result, tuple | list) and any(isinstance(part, WholeBatch) for part in result):
        raise InputError(RETURN_IT_ALONE)
    found = "only a tensor" if isinstance(result, Tensor) else f"a {type(result).__name__} of another form"
    raise InputError(
        "A loss returns (the SUM of the losses as a tensor, how many were summed), and may add a dictionary of "
        f"further sums. This one returned {found}. For example: `return cross_entropy(logits, targets, "
        "reduction='sum'), len(targets)`. A loss that is one number for the whole batch, such as Dice, needs "
        "`vbtrain.whole_batch`, whose function then returns a count of 1."
    )


def read_count(count: Any, leave_on_device: bool) -> Number:
    """Return the count as a float. With `leave_on_device`, a tensor on an accelerator stays there."""
    if not _is_number(count):
        raise UsageError(f"The count says how many losses were summed, so it is one number, not {_describe(count)}.")
    if leave_on_device and isinstance(count, Tensor) and not count.is_cpu:
        return count
    if not 0 <= (value := float(count.detach() if isinstance(count, Tensor) else count)) < math.inf:
        raise UsageError(f"The count says how many losses were summed, so it cannot be {value}.")
    return value


def read_metrics(metrics: Mapping[str, Any], reserved: Collection[str]) -> tuple[dict[str, Number], dict[str, Number]]:
    """Return each metric's sum, and the counts of the metrics that have their own."""
    sums: dict[str, Number] = {}
    counts: dict[str, Number] = {}
    for name, value in metrics.items():
        if name in reserved:
            raise UsageError(f"'{name}' is already a field of the metrics. Give yours another name.")
        parts = value if isinstance(value, tuple) and len(value) == 2 else (value,)
        if not isinstance(name, str) or not all(map(_is_number, parts)):
            raise UsageError(
                f"The metric {name!r} is {_describe(value)}. A metric has a name and is one sum, or a tuple of a sum "
                "and its own count. Give each value a name of its own."
            )
        for found, part in zip((sums, counts), parts, strict=False):
            found[name] = part.detach() if isinstance(part, Tensor) else float(part)
    return sums, counts


def is_mean_over_samples(loss: Tensor, count: float, samples: int) -> bool:
    """Return whether the loss's graph shows that it is a mean over the samples, although its count is above 1."""
    return count > 1 and loss.dim() == 0 and _is_mean(loss.grad_fn, samples)


def _is_mean(node: Any, samples: int) -> bool:
    """Return whether a node of autograd takes a mean over the samples, or adds or averages only such means."""
    name = type(node).__name__
    if name == "MeanBackward0":
        return samples > 1 and node._saved_self_sym_sizes[:1] == (samples,) and not _sums_over(node, samples)
    if name in ("AddBackward0", "DivBackward0"):
        terms = [term for term, _ in node.next_functions]
        is_linear = name == "AddBackward0" or terms[1] is None
        return is_linear and all(_is_mean(term, samples) for term in terms[: 2 if name == "AddBackward0" else 1])
    return getattr(node, "_saved_reduction", None) == _MEAN_REDUCTION


def _sums_over(mean: Any, samples: int) -> bool:
    """Return whether the samples may have been summed before this mean, which then has their number by chance."""
    nodes = [mean]
    seen = {mean}
    for node in nodes:  # the list grows during the loop
        if getattr(node, "_saved_reduction", None) == _SUM_REDUCTION or type(node).__name__ == "SumBackward0":
            return True
        if type(node).__name__ == "SumBackward1":
            sizes = node._saved_self_sym_sizes
            if any(sizes[dim if dim < len(sizes) else dim - 2**64] % samples == 0 for dim in node._saved_dim):
                return True
        earlier = [each for each, _ in node.next_functions if each is not None and each not in seen]
        seen.update(earlier)
        nodes += earlier
    return False


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (hasattr(value, "shape") and math.prod(value.shape) == 1)


def _describe(value: Any) -> str:
    return f"of shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"


def counts_other_tokens(count: float, tokens: int, samples: int) -> bool:
    """Return whether a loss counts tokens, but not the batch's. Counting samples or summing weights is fine."""
    return count not in (tokens, samples) and count == int(count)
