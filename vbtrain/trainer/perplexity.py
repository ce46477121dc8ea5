"""Finds out whether a loss is a cross-entropy, since only then is its exponential a perplexity."""

import math
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from vbtrain.engine.losses import unpack
from vbtrain.schedule.order import Positions
from vbtrain.tasks.losses import is_built_in
from vbtrain.trainer.preflight.trials import Trials


def is_cross_entropy(trials: Trials, dataset: Any, positions: Positions) -> bool:
    """Return whether the loss of these samples is what torch's cross-entropy has returned, and nothing else."""
    if is_built_in(trials.loss):
        return True
    with trials.isolated(), trials.autocast(), _CrossEntropies() as calls:
        total, count, _ = unpack(trials.call_loss(dataset, positions))
    as_sum_or_mean = (calls.total, calls.total * float(count))
    return calls.made and any(math.isclose(float(total), value, rel_tol=1e-2) for value in as_sum_or_mean)


class _CrossEntropies(TorchFunctionMode):
    """Adds up the results of `cross_entropy` and `nll_loss`."""

    made = False
    total = 0.0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (nn.functional.cross_entropy, nn.functional.nll_loss):
            self.made = True
            self.total += float(result.sum())
        return result
