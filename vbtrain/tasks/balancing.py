"""The balancing loss of a mixture of experts (Fedus et al. 2021), computed from sums that add up over micro-batches."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class RouterSums(NamedTuple):
    """Sums over the tokens of all layers."""

    assignments: Tensor  # for each expert, how many tokens went to it
    probabilities: Tensor  # for each expert, the sum of its probabilities, times the loss's weight
    tokens: Tensor

    def loss(self) -> Tensor:
        tokens = self.tokens.clamp(min=1)
        return len(self.assignments) * (self.assignments / tokens * (self.probabilities / tokens)).sum()


def router_sums(logits_by_layer: Sequence[Tensor], top_k: int, weight: float, not_padding: Tensor | None) -> RouterSums:
    """Return one micro-batch's sums. A layer's logits have a row for each token, and a column for each expert."""
    first = logits_by_layer[0]
    mask = first.new_ones(len(first), dtype=torch.long) if not_padding is None else not_padding.reshape(-1).long()
    assignments = mask.new_zeros(first.shape[1])
    probabilities = first.new_zeros(first.shape[1], dtype=torch.promote_types(first.dtype, torch.float32))
    for logits in logits_by_layer:
        routing = logits.softmax(-1)
        chosen = routing.topk(top_k).indices
        assignments = assignments.scatter_add(0, chosen.flatten(), mask.repeat_interleave(top_k))
        probabilities = probabilities + (routing.to(probabilities.dtype) * mask[:, None]).sum(0)
    return RouterSums(assignments, weight * probabilities, mask.sum() * len(logits_by_layer))
